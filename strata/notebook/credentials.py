"""Named credentials: logins that mounts and connections name, kept outside every notebook."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from strata.notebook import decoding, files
from strata.notebook.errors import CellError, NotebookError, choices
from strata.notebook.models import NotebookToml
from strata.notebook.secrets import Confidential
from strata.notebook.toml_text import parse_toml

FILE_NAME = "credentials.toml"


class Credentials(Confidential, frozen=True):
    """The credentials that one notebook names, or for each that cannot be had, the reason."""

    tables: Mapping[str, Mapping[str, Any]] = {}
    problems: Mapping[str, str] = {}

    @classmethod
    def read(cls, path: Path | None, names: Collection[str]) -> Credentials:
        """`path` is None on a server that keeps none."""
        if not names:
            return cls()
        # Only the user's own file is named in full. Tenants must not learn a server's paths.
        shown = path if path is None or path == users_file() else path.name
        try:
            defined = _read_tables(path)
        except NotebookError as error:
            fault = NotebookError(error.message, shown, error.line)
            return cls({}, {n: f"The credential {n!r} cannot be read: {fault}." for n in names})
        problems = {
            name: f"No credential is named {name!r} in {shown}; {choices(name, defined)}."
            for name in names
            if name not in defined
        }
        return cls({name: defined[name] for name in names if name in defined}, problems)

    def get(self, name: str | None) -> Mapping[str, Any]:
        """The keys of a credential, or none for no name. Raises `CellError`."""
        if name and name in self.problems:
            raise CellError(self.problems[name])
        return self.tables.get(name or "", {})


def names_in(manifest: NotebookToml) -> frozenset[str]:
    mounts = chain(manifest.mounts, *(entry.mounts for entry in manifest.cells))
    names = [*(each.credential for each in mounts), *(c.credential for c in manifest.connections)]
    return frozenset(filter(None, names))


def users_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(folder, "strata", FILE_NAME)


def _read_tables(path: Path | None) -> dict[str, Any]:
    if path is None:
        raise NotebookError("this server keeps credentials only if it has a STRATA_ARTIFACT_DIR")
    try:
        if path.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
            raise NotebookError("every user can read or change it, so run chmod 600 on it", path)
        tables = parse_toml(decoding.decode(files.read_bytes(path), path), path)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise NotebookError(str(error.strerror), path) from None
    if not all(isinstance(table, dict) for table in tables.values()):
        raise NotebookError("every key must be under a credential's name, such as [team]", path)
    return tables
