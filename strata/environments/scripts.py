"""A copy of a script's inline metadata for uv to work on, while people go on editing its cells."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import SpecifierSet

from strata import system
from strata.environments.environment import Environment, SyncError
from strata.environments.projects import table, tables_in
from strata.notebook import atomic, decoding, files, locking
from strata.notebook.script_metadata import as_block, block_toml, find_block


class ScriptDraft:
    """A file that holds only a script's metadata block, and a copy of the script's lock.

    It lies beside the script, since paths in the block are relative to that folder.
    """

    def __init__(self, script: Path, lock: Path) -> None:
        self._script, self._script_lock = script, lock
        text = _text(script)
        if not (block := find_block(text)):
            raise SyncError("it has no `# /// script` block", script)
        self._original, self._lines_above = block[0], text.count("\n", 0, block.start())
        self.is_outdated = False  # Whether `commit` found that the script's block had changed.
        self.path = script.with_name(f".{os.urandom(6).hex()}{atomic.TEMPORARY_SUFFIX}")
        self.lock = Path(f"{self.path}.lock")
        if lock.exists():
            atomic.write_atomically(self.lock, _read(lock))
        atomic.write_atomically(self.path, f"{self._original}\n".encode())

    def toml(self) -> str:
        return block_toml(self._block())

    def set_toml(self, toml: str) -> None:
        atomic.write_atomically(self.path, f"{as_block(toml)}\n".encode())

    def as_in_script(self) -> str:
        """The TOML, with each line at the number that it has in the script."""
        return "\n" * (self._lines_above + 1) + self.toml()

    def allows(self, environment: Environment | None) -> bool:
        """Whether an environment's Python is one that the metadata asks for."""
        with suppress(ValueError):
            wanted = SpecifierSet(str(table(tables_in(self.path)).get("requires-python", "")))
            return environment is not None and environment.python_version in wanted
        return False

    def commit(self) -> None:
        """Put a changed block into the script as it is now. No other line changes."""
        with locking.locked_notebook(self._script):
            raw, new = _read(self._script), self._block()
            block = find_block(text := decoding.decode(raw, self._script))
            self.is_outdated = block is None or block[0] != self._original
            if new != self._original:
                if block is None or self.is_outdated:
                    raise SyncError("its metadata was edited meanwhile; try again", self._script)
                first, last = (text.count("\n", 0, at) for at in block.span())
                lines = raw.splitlines(keepends=True)
                style = decoding.TextStyle.of(b"".join(lines[first : last + 1]))
                lines[first : last + 1] = [style.encode(new + text[block.end() :][:1])]
                atomic.write_atomically(self._script, b"".join(lines))
        if self._script_lock.exists() and (lock := _read(self.lock)) != _read(self._script_lock):
            atomic.write_atomically(self._script_lock, lock)

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.lock.unlink(missing_ok=True)

    def _block(self) -> str:
        if block := find_block(_text(self.path)):
            return block[0]
        raise SyncError("uv left no metadata for it", self._script)


def _read(path: Path) -> bytes:
    return files.read_bytes(path, system.NO_FOLLOW)


def _text(path: Path) -> str:
    return decoding.decode(_read(path), path)
