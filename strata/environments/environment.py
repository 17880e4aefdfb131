"""The Python that a notebook runs in, what is installed there, and which others it could use."""

from __future__ import annotations

import hashlib
import json
import os
import re
import site
import subprocess
import sys
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from strata import system
from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata_kernel.common.disk import version_at

VENV = ".venv"
STAMP = "strata-sync.json"
"""Written in a virtual environment after a sync: what it was synced from, and its Python."""

SYNC_INPUTS = ("pyproject.toml", "uv.lock", "uv.toml", ".python-version")
# Every run calls these functions. Each takes its files' versions, so a change is a cache miss.
_cached = lru_cache(maxsize=256)

OLDEST = (3, 10)
_LISTING_SECONDS = 30


class SyncError(Exception):
    """An environment could not be read, made or changed."""

    def __init__(self, message: str, file: Path | str | None = None, line: int | None = None):
        location = f"{file}:{line}" if line else file
        super().__init__(f"{location}: {message}" if file else message)
        self.message, self.file, self.line = message, file, line


class Distribution(NamedTuple):
    """One installed package."""

    version: str
    content: str  # See `_content_digest`.
    metadata: str  # The path of its `.dist-info` folder.


@dataclass(frozen=True, slots=True)
class Environment:
    """A Python interpreter, and the packages that it has at one moment."""

    python: Path
    python_version: str  # "3.13.0"
    packages: Mapping[str, str] = field(compare=False)  # Normalised name to version.
    fingerprint: str  # The same wherever the same Python has the same packages.
    own: bool = False  # It is the server's own Python.
    abi: str = ""  # What compiled modules must be built for: "cpython-313".
    distributions: Mapping[str, Distribution] = field(default_factory=dict, compare=False)


def own_abi() -> str:
    return f"{sys.implementation.cache_tag}{sys.abiflags}"


def own_environment() -> Environment:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders = [site.getusersitepackages(), *folders]
    version = ".".join(map(str, sys.version_info[:3]))
    return describe(Path(sys.executable), version, own_abi(), folders, own=True)


def current_environment(notebook_dir: Path) -> Environment | None:
    """The notebook's environment as it is now, or None when it needs a sync."""
    if not has_project(notebook_dir):
        return own_environment()
    return last_environment(notebook_dir, inputs=sync_inputs(notebook_dir))


def has_project(notebook_dir: Path) -> bool:
    """Whether there is a pyproject.toml that holds more than other tools' settings."""
    path = f"{notebook_dir}/pyproject.toml"
    return _is_project(path, version_at(path))


@_cached
def _is_project(path: str, _version: Hashable) -> bool:
    content = read_or_empty(path)
    if not content or re.search(rb"(?m)^\[project\]", content):
        return os.path.exists(path)
    import tomllib

    try:
        tables = tomllib.loads(content.decode("utf-8-sig"))
        tools = set(tables.get("tool", ()))
    except (ValueError, TypeError, RecursionError):
        return True  # A sync will say what is wrong with it.
    return bool(tables.keys() - {"tool", "build-system"} or tools & {"uv", "poetry"})


def last_environment(notebook_dir: Path, inputs: str | None = None) -> Environment | None:
    """The environment that the last sync left. Given `inputs`, only if it was synced from those."""
    venv, python = _venv_of(notebook_dir.absolute())
    path = f"{venv}/{STAMP}"
    stamp = _stamp(path, version_at(path))
    if stamp is None or not python.exists():
        return None
    synced_from, version, abi = stamp
    if inputs not in (None, synced_from):
        return None
    folder = f"python{version.rpartition('.')[0]}{'t' if abi.endswith('t') else ''}"
    return describe(python, version, abi, [f"{venv}/lib/{folder}/site-packages"])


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
def _venv_of(notebook_dir: Path) -> tuple[Path, Path]:
    return notebook_dir / VENV, notebook_dir / VENV / system.SCRIPTS / "python"


def sync_inputs(notebook_dir: Path) -> str:
    """A digest of all that decides a sync, including the folder's path, which scripts hold."""
    versions = tuple(version_at(f"{notebook_dir}/{name}") for name in SYNC_INPUTS)
    return _digest_of_inputs(notebook_dir.absolute(), versions)


@_cached
def _digest_of_inputs(notebook_dir: Path, _versions: Hashable) -> str:
    digest = hashlib.sha256(os.fsencode(os.path.realpath(notebook_dir)))
    for name in SYNC_INPUTS:
        digest.update(b"\0" + read_or_empty(f"{notebook_dir}/{name}"))
    return digest.hexdigest()


def normalize(name: str) -> str:
    """A package's name as indexes compare it."""
    return re.sub(r"[-_.]+", "-", name).lower()


def read_or_empty(path: Path | str) -> bytes:
    try:
        return files.read_bytes(path)
    except (OSError, NotebookError):
        return b""


def describe(
    python: Path, version: str, abi: str, folders: Iterable[str], own: bool = False
) -> Environment:
    """The environment of a Python whose packages are in `folders`."""
    versions = tuple((folder, version_at(folder)) for folder in folders)
    return _from_folders(python, version, abi, own, versions)


@_cached
def _from_folders(
    python: Path, version: str, abi: str, own: bool, folders: tuple[tuple[str, Hashable], ...]
) -> Environment:
    """Read names and versions from the metadata folders' names: opening each would take 50 ms."""
    found: dict[str, Distribution] = {}
    for folder, _ in folders:
        for entry in sorted(files.names_in(folder)):
            match = re.fullmatch(r"([^-]+)-?([^-]*).*\.(dist|egg)-info", entry)
            if match and (name := normalize(match[1])) not in found:
                metadata = os.path.join(folder, entry)
                found[name] = Distribution(match[2], _content_digest(metadata), metadata)
    lines = sorted(f"{name}=={each.version} {each.content}" for name, each in found.items())
    fingerprint = hashlib.sha256("\n".join([abi, version, *lines]).encode()).hexdigest()[:32]
    packages = {name: each.version for name, each in found.items()}
    return Environment(python, version, packages, fingerprint, own, abi, found)


def _content_digest(metadata: str) -> str:
    """A digest of a package from a path or URL, whose version says little about its code.

    An editable package has only a pointer here; its files are traced as local modules.
    """
    if not os.path.exists(f"{metadata}/direct_url.json"):
        return ""
    if re.search(rb'"editable":\s*true', read_or_empty(Path(metadata, "direct_url.json"))):
        return "editable"
    record = read_or_empty(Path(metadata, "RECORD")).splitlines()
    portable = (line for line in record if not re.search(rb"^\.\./|\.dist-info/|\.pyc,", line))
    return hashlib.sha256(b"\n".join(sorted(portable))).hexdigest()


def uv_binary() -> str:
    from uv import find_uv_bin

    return find_uv_bin()


def search_path() -> list[str]:
    """Where uv should look, the server's own Python first.

    pyenv's shims are slow and hide every version but the active one, so look behind them.
    """
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    versions = [path for path in pyenv.glob("versions/*/bin") if _version_tuple(path.parent.name)]
    versions.sort(key=lambda path: _version_tuple(path.parent.name), reverse=True)
    folders = [
        Path(sys.base_prefix, system.SCRIPTS),
        *(path for path in versions if _version_tuple(path.parent.name) >= OLDEST),
        *(Path(folder) for folder in os.get_exec_path() if not Path(folder).is_relative_to(pyenv)),
    ]
    return [str(folder) for folder in dict.fromkeys(folders) if folder.is_absolute()]


@cache
def installed_pythons() -> dict[str, Path]:
    """Interpreters by version, such as "3.13": the server's own, then the newest first. Blocks."""
    own = "{}.{}".format(*sys.version_info)
    found = {own: Path(sys.executable).resolve()}
    try:
        listing = subprocess.run(
            [uv_binary(), "python", "list", "--only-installed", "--output-format=json"],
            env={**os.environ, "UV_PYTHON_SEARCH_PATH": os.pathsep.join(search_path())},
            cwd="/",
            capture_output=True,
            check=True,
            timeout=_LISTING_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return found
    for entry in json.loads(listing.stdout):
        version = _version_tuple(entry["version"])[:2]
        usual = (entry["implementation"], entry["variant"]) == ("cpython", "default")
        if usual and version >= OLDEST:
            found.setdefault("{}.{}".format(*version), Path(entry["path"]).resolve())
    return found


def _version_tuple(version: str) -> tuple[int, ...]:
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
