"""An open notebook: every operation on it, written once."""
