"""The data viewer. Only `finding` is light: the other modules import pyarrow and DuckDB."""
