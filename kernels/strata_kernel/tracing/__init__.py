"""The parts of the tracer: inputs, outputs, files, imports, library state and pickling."""
