"""Diagnostics, hover, definitions, rename and formatting across cells, from ty and ruff."""
