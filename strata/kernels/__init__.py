"""Kernel processes: choosing and starting them, executing code in them, and their outputs."""
