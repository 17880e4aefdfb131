"""The pictures that a cell names by path, for the web UI and for exports alike."""

from __future__ import annotations

import os
from contextlib import suppress

from strata import system
from strata.notebook import files
from strata.notebook.document import Notebook
from strata.notebook.errors import NotebookError

# By suffix. An export shows the first of these that an output has.
PICTURE_TYPES = {
    ".svg": "image/svg+xml",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
}


def local_picture(notebook: Notebook, relative: str) -> tuple[bytes, str] | None:
    """Its bytes and type, if it lies in the working folder or the notebook, and is not hidden.

    The real path is judged, so a link cannot pass off another file as a picture.
    """
    for folder, start in (
        (notebook.working_dir, ""),
        (notebook.path, ""),
        (notebook.path, files.CELLS),
    ):
        with suppress(OSError, ValueError, NotebookError):
            path = files.inside(folder, os.path.join(start, relative))
            is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
            if (mime := PICTURE_TYPES.get(path.suffix.lower())) and not is_hidden:
                return files.read_bytes(path, system.NO_FOLLOW), mime
    return None
