"""What a notebook remembers between sessions, apart from its results."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from strata.notebook.atomic import (
    write_atomically,
)
from strata.notebook.errors import NotebookError
from strata.notebook.files import read_bytes, reporting
from strata.notebook.locations import (
    make_runtime_folder,
    real_notebook_path,
    runtime_path,
)
from strata.notebook.locking import locked

_STATE_FILE = "runtime.json"


class RuntimeState:
    """The file `runtime.json`: the small part of a notebook's state that outlives a session."""

    def __init__(self, path: Path) -> None:
        self._notebook = real_notebook_path(path)

    def read(self) -> dict[str, Any]:
        """The file can be deleted at any time, so a missing or damaged one reads as empty."""
        try:
            state = json.loads(read_bytes(runtime_path(self._notebook, _STATE_FILE)))
        except (OSError, ValueError, RecursionError, NotebookError):
            return {}
        return state if isinstance(state, dict) else {}

    def update(self, timeout: float = 2, /, **keys: Any) -> None:
        """Replace these top-level keys, and keep the others, whoever wrote them."""
        path = runtime_path(self._notebook, _STATE_FILE)
        with reporting("save", path), locked(make_runtime_folder(self._notebook), timeout):
            old = self.read()
            if old | keys != old or not path.exists():
                write_atomically(path, json.dumps(old | keys).encode())
