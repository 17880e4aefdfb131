"""Pure analysis: the names a cell uses, which results still hold, and what to run."""
