"""One module per cell kind."""
