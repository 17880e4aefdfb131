"""The choice of a file's format, which its name makes."""

from __future__ import annotations

from pathlib import Path

from strata.notebook import files
from strata.notebook.errors import TooLarge
from strata.notebook.formats.document import Document
from strata.notebook.formats.ipynb import read_ipynb
from strata.notebook.formats.script import Script
from strata.notebook.limits import MAX_CELLS


def read_document(raw: bytes, path: Path, previous: Document | None = None) -> Document:
    """Raises `NotebookError` with the line. What is unchanged since `previous` is reused."""
    is_script = path.suffix.lower() in files.SCRIPT_LANGUAGES
    document = Script(raw, path, previous) if is_script else read_ipynb(raw, path, previous)
    if len(document.cells) > MAX_CELLS:
        raise TooLarge(f"a notebook may have at most {MAX_CELLS:,} cells", path)
    return document
