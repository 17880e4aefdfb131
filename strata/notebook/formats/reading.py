"""The choice of a file's format, which its name makes."""

from __future__ import annotations

from pathlib import Path

from strata.notebook import locations
from strata.notebook.formats.document import Document
from strata.notebook.limits import MAX_FILE_BYTES, MAX_IPYNB_BYTES


def read_document(raw: bytes, path: Path, previous: Document | None = None) -> Document:
    """Raises `NotebookError` with the line. What is unchanged since `previous` is reused."""
    if _is_script(path):  # A command imports only the format that it needs.
        from strata.notebook.formats.script import Script

        return Script(raw, path, previous)
    from strata.notebook.formats.ipynb import read_ipynb

    return read_ipynb(raw, path, previous)


def size_limit(path: Path) -> int:
    return MAX_FILE_BYTES if _is_script(path) else MAX_IPYNB_BYTES


def _is_script(path: Path) -> bool:
    return path.suffix.lower() in locations.SCRIPT_LANGUAGES
