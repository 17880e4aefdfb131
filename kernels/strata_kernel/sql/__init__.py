"""SQL cells: connecting, running statements, and turning rows into a table."""
