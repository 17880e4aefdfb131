"""The files that declare a notebook's packages, and the environment that Strata makes from them."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Hashable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata.environments.environment import Environment, describe, read_or_empty, site_folder
from strata.environments.interpreters import is_environment, python_in
from strata.notebook import decoding
from strata.notebook.script_metadata import block_toml, find_block
from strata_kernel.common.disk import exists, version_at
from strata_kernel.installed import STAMP

VENV, PYPROJECT, LOCK, PIN = ".venv", "pyproject.toml", "uv.lock", ".python-version"
_SYNC_INPUTS = (PYPROJECT, LOCK, "uv.toml", PIN)
# Every run calls these functions. Each takes its files' versions, so a change is a cache miss.
_cached = lru_cache(maxsize=256)


class Project(Struct, frozen=True, dict=True):
    """A pyproject.toml or a script with inline metadata, and where its environment is."""

    file: Path
    root: Path  # The folder of its lock: its own, or its uv workspace's.
    venv: Path
    is_shared: bool = False  # It is a repository's, not the notebook's own.

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_script(self) -> bool:
        return self.file.name != PYPROJECT

    @property
    def lock(self) -> Path:
        return Path(f"{self.file}.lock") if self.is_script else self.root / LOCK

    @property
    def unfinished_marker(self) -> Path:
        """A file that exists while a job makes `venv`, which has no stamp until the job ends."""
        return self.venv.with_name(f"{VENV}.unfinished")

    @cached_property
    def input_files(self) -> tuple[str, ...]:
        """The files that decide a sync."""
        if self.is_script:
            return str(self.file), str(self.lock)
        folders = dict.fromkeys((self.folder, self.root))
        return tuple(f"{folder}/{name}" for folder in folders for name in _SYNC_INPUTS)

    def inputs(self) -> str:
        """A digest of all that decides a sync, including the folder's path, which scripts hold."""
        return _digest_of_inputs(self, tuple(map(version_at, self.input_files)))

    def is_managed(self) -> bool:
        """Whether `venv` is Strata's to make and sync, as nobody else has made it."""
        return (
            os.path.exists(f"{self.venv}/{STAMP}")
            or not is_environment(self.venv)
            or self.unfinished_marker.exists()
        )

    def environment(self, must_be_current: bool = False) -> Environment | None:
        """The environment that the last sync left."""
        path, python = f"{self.venv}/{STAMP}", python_in(self.venv)
        stamp = _stamp(path, version_at(path))
        if stamp is None or not exists(python):
            return None
        synced_from, version, abi = stamp
        if must_be_current and synced_from != self.inputs():
            return None
        return describe(python, version, abi, [site_folder(self.venv, version, abi)])


@_cached
def _stamp(path: str, _version: Hashable) -> tuple[str, str, str] | None:
    with suppress(ValueError, KeyError, TypeError):
        stamp = json.loads(read_or_empty(path))
        version, abi = stamp["python_version"], stamp["abi"]
        # Cells can write the stamp, and its fields end up in paths and commands.
        if re.fullmatch(r"\d+\.\d+\.\d+", version) and re.fullmatch(r"[\w-]+", abi):
            return stamp["inputs"], version, abi
    return None


@_cached
def _digest_of_inputs(project: Project, _versions: Hashable) -> str:
    contents = list(map(read_or_empty, project.input_files))
    if project.is_script:  # Its cells and Strata's settings change no package.
        tables = tables_in(project.file) or {}
        wanted = tables.get("dependencies"), tables.get("requires-python"), uv_table(tables)
        contents[0] = repr(wanted).encode()
    return hashlib.sha256(b"\0".join([bytes(project.folder.resolve()), *contents])).hexdigest()


def tables_in(file: Path | str) -> dict[str, Any] | None:
    """The TOML of a pyproject.toml or a script. Empty if there is none, and None if it is bad."""
    return _tables_in(str(file), version) if (version := version_at(str(file))) else {}


@_cached
def _tables_in(path: str, _version: Hashable) -> dict[str, Any] | None:
    try:
        text = decoding.normalize(read_or_empty(path).decode())
        if os.path.basename(path) != PYPROJECT:
            text = block_toml(block[0]) if (block := find_block(text)) else ""
        return tomllib.loads(text)
    except (ValueError, RecursionError):
        return None


def table(tables: Any, *keys: str) -> dict[str, Any]:
    """The table under these keys. Anything that is not a table counts as an empty one."""
    for key in keys:
        tables = tables.get(key) if isinstance(tables, dict) else None
    return tables if isinstance(tables, dict) else {}


def uv_table(tables: Any) -> dict[str, Any]:
    return table(tables, "tool", "uv")


def has_project(folder: Path | str) -> bool:
    """Whether there is a pyproject.toml that holds more than other tools' settings."""
    if not (tables := tables_in(path := f"{folder}/{PYPROJECT}")):
        return os.path.exists(path)  # A sync will say what is wrong with it.
    tools = table(tables, "tool").keys()
    return bool(tables.keys() - {"tool", "build-system"} or tools & {"uv", "poetry"})


def workspace_root(folder: Path, above: Iterable[Path]) -> Path:
    """The root of the uv workspace that a project belongs to, or else its own folder."""
    if "workspace" in uv_table(tables_in(f"{folder}/{PYPROJECT}")):
        return folder
    for parent in above:
        tables = tables_in(f"{parent}/{PYPROJECT}") or {}
        if "workspace" in uv_table(tables):
            workspace, path = table(uv_table(tables), "workspace"), folder.relative_to(parent)
            included, excluded = (_matches(path, workspace.get(k)) for k in ("members", "exclude"))
            return parent if included and not excluded else folder
        if "project" in tables:
            break
    return folder


def _matches(path: Path, globs: Any) -> bool:
    for glob in map(Path, map(str, globs if isinstance(globs, list) else ())):
        is_as_deep = "**" in glob.parts or len(glob.parts) == len(path.parts)
        if is_as_deep and fnmatchcase(str(path), str(glob).replace("**/", "*")):
            return True
    return False
