"""A cell in the user's editor. It edits a copy, so that saving obeys the server's rules."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from strata.client import RemoteSession, ServerError
from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata.notebook.models import EXTENSIONS
from strata.notebook.protocol.cells import CellView


def edit(session: RemoteSession, cell: CellView) -> str | None:
    """Blocks until the editor ends. Returns what went wrong; typing is then kept in a file."""
    descriptor, name = tempfile.mkstemp(EXTENSIONS.get(cell.language, ".txt"), "strata-cell-")
    os.close(descriptor)
    copy, text = Path(name), None
    copy.write_text(cell.source, encoding="utf-8")
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    problem = None
    try:
        # The variable is a command line, as it is for git.
        status = subprocess.call(f"{editor} {shlex.quote(name)}", shell=True)
        text = files.decode(copy.read_bytes(), copy)
        if status:
            problem = f"{editor} ended with status {status}"
        elif text != cell.source:
            session.edit_cell(cell.id, text, base_hash=cell.source_hash)
    except (ServerError, NotebookError, OSError) as error:
        problem = str(error)
    if problem and text != cell.source:
        return f"Not saved: {problem}. Your text is in {copy}"
    copy.unlink(missing_ok=True)
    return problem
