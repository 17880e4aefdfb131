"""One run of one cell, from its order to its trace."""
