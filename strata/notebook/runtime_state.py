"""`.strata/runtime.json`: the small state of a notebook that outlives a session."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from strata.notebook import files
from strata.notebook.errors import NotebookError

_FILE = "runtime.json"


class RuntimeState:
    """A runtime writer: it never touches notebook.toml or cells/."""

    def __init__(self, path: Path) -> None:
        self._notebook = Path(os.path.realpath(path))

    def read(self) -> dict[str, Any]:
        """The state. It can be deleted at any time, so a missing or damaged one is empty."""
        try:
            state = json.loads(files.read_bytes(files.runtime_path(self._notebook, _FILE)))
        except (OSError, ValueError, RecursionError, NotebookError):
            return {}
        return state if isinstance(state, dict) else {}

    def update(self, **keys: Any) -> None:
        """Replace these top-level keys, and keep the others, whoever wrote them."""
        path = files.runtime_path(self._notebook, _FILE)
        with files.reporting("save", path), files.locked(files.make_runtime_folder(self._notebook)):
            old = self.read()
            if old | keys != old or not path.exists():
                files.write_atomically(path, json.dumps(old | keys).encode())
