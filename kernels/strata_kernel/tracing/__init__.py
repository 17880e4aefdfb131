"""The parts of the tracer: values, process state, modules and the world outside."""
