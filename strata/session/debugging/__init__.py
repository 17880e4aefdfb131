"""Running a cell under debugpy, with breakpoints and stepping."""
