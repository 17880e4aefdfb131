"""Pure static analysis: from the source of a cell to the names and effects that it may have."""
