"""The tables of names and patterns that decide what a cell may have done. Data only."""
