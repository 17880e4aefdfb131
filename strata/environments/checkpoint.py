"""Undoing a job that failed."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from strata import system
from strata.environments.projects import VENV
from strata.notebook import atomic, decoding, files
from strata_kernel.installed import STAMP


class Checkpoint:
    """The project's files and environment as a job found them, to restore if it fails."""

    def __init__(self, paths: Sequence[Path], venv: Path | None) -> None:
        """The project's own file is the first of `paths`. `venv` is None unless Strata made it."""
        self._is_new = venv is not None and not os.path.lexists(venv)
        self._project, self._venv = paths[0], venv
        self._contents = {path: _content(path) for path in paths}
        self.old_venv: Path | None = None
        self._last_seen: bytes | None = None
        self._times_before = self._package_times()

    def accept_user_edits(self) -> bool:
        """Keep edits to pyproject.toml since the last call. True if any, or on the first call."""
        before, self._last_seen = self._last_seen, _content(self._project)
        if before not in (None, self._last_seen):
            self._contents[self._project] = self._last_seen
        return before != self._last_seen

    def move_venv_aside(self) -> None:
        assert self._venv
        name = f"{VENV}-{os.urandom(4).hex()}"
        self.old_venv = self._venv.rename(self._venv.with_name(name))

    def restore_style(self) -> None:
        """Give pyproject.toml back its line ends and byte order mark, which uv drops."""
        old, new = self._contents[self._project], _content(self._project)
        if old and new and new != old:
            styled = decoding.TextStyle.of(old).encode(decoding.decode(new, self._project))
            if styled != new:
                atomic.write_atomically(self._project, styled)

    def restore(self) -> bool:
        """Put everything back. True if packages were changed too, and must be reinstalled."""
        if self._last_seen is not None:
            self.accept_user_edits()
        for path, content in self._contents.items():
            if content is None:
                path.unlink(missing_ok=True)
            elif _content(path) != content:
                atomic.write_atomically(path, content)
        if self._venv and self._is_new and not (self._venv / STAMP).exists():
            remove_folder(self._venv)  # With no stamp, it would be taken for someone else's.
        if self._venv and self.old_venv:
            remove_folder(self._venv)
            self.old_venv.rename(self._venv)
        return bool(self._times_before) and self._times_before != self._package_times()

    def _package_times(self) -> list[int]:
        folders = self._venv.glob("lib/*/site-packages") if self._venv else ()
        return [folder.stat().st_mtime_ns for folder in folders]


def _content(path: Path) -> bytes | None:
    try:
        return files.read_bytes(path, system.NO_FOLLOW)
    except FileNotFoundError:
        return None


def remove_folder(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)
