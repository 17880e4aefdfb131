"""The data viewer. Only `lookup` is light: the other modules import pyarrow and DuckDB."""
