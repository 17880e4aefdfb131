"""A folder of notebooks, and what can be done in it before a notebook is open."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath

from msgspec import Struct

from strata.notebook.discovery import is_notebook
from strata.notebook.errors import InvalidEdit
from strata.notebook.scaffold import folder_name
from strata.session.holds import Holds


class Library(Struct, frozen=True):
    """`root` is a real path. No method accepts a path that leads outside it."""

    root: Path
    holds: Holds

    def resolve(self, path: str) -> Path:
        """The real path. A relative one starts at the root."""
        if ".." in PurePath(path).parts:
            raise InvalidEdit("a path cannot have a `..` part")
        try:
            real = Path(os.path.realpath(self.root / path))
        except ValueError:
            raise InvalidEdit("this path holds a character that no path can") from None
        if not real.is_relative_to(self.root):
            raise InvalidEdit(f"a path must be inside {self.root}")
        return real

    def place_for(self, parent: str, name: str) -> Path:
        """Where a new notebook with this name goes."""
        target = self.resolve(parent) / folder_name(name)
        self.holds.check_writable(target)
        return target

    def notebooks_among(self, paths: Iterable[str]) -> list[str]:
        found = []
        for path in paths:
            with suppress(InvalidEdit):
                if is_notebook(self.resolve(path)):
                    found.append(path)
        return found
