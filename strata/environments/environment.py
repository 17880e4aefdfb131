"""The Python that a notebook runs in, what is installed there, and which others it could use."""

from __future__ import annotations

import hashlib
import json
import os
import re
import site
import subprocess
import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from strata import system
from strata.environments.edits import FollowedCode
from strata.notebook import decoding, files
from strata.notebook.errors import NotebookError
from strata_kernel.common.disk import version_at

# Every run calls these functions. Each takes its files' versions, so a change is a cache miss.
_cached = lru_cache(maxsize=256)

OLDEST = (3, 10)
UNKNOWN_PATCH = ".x"  # Ends the version of a Python that could not be asked for it.
_LISTING_SECONDS = 30
_EDITABLE = "editable"
_ORIGIN = "direct_url.json"  # In the metadata of a package from a path or URL.
_Versions = tuple[tuple[str, Hashable], ...]  # Paths, each with its version.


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
    packages_fingerprint: str = ""  # The part of `fingerprint` that leaves out `.pth` files.
    import_folders: tuple[str, ...] = ()  # What its `.pth` files add to `sys.path`.
    linked_sites: tuple[str, ...] = ()  # Other environments' package folders, which those add.
    path_code: str = ""  # A digest of the code in those files that changes `sys.path`.
    editables: tuple[tuple[str, str], ...] = ()  # Each editable package, and its source folder.
    watched: tuple[str, ...] = field(default=(), compare=False)  # These change when it does.
    within: Path | None = field(default=None, compare=False)  # Look in no folder outside this.
    project: str = ""  # See `in_project`.
    revision: int = 0  # It rises when the files of a package change. See `FollowedCode`.

    def portable(self, folder: str) -> str:
        """A folder's path, written the same in two checkouts that each have their environment."""
        if self.project and Path(folder).is_relative_to(self.project):
            return os.path.join(os.sep, os.path.relpath(folder, self.project))
        return os.path.relpath(folder, self.python.parent)


def in_project(environment: Environment, root: str) -> Environment:
    """The environment with its folders inside a project named from there, wherever it is itself."""
    folders = *environment.import_folders, *(folder for _, folder in environment.editables)
    if not any(each == root or each.startswith(root + os.sep) for each in folders):
        return environment
    placed = replace(environment, project=root)
    parts = placed.packages_fingerprint, placed.path_code, *map(placed.portable, folders)
    return replace(placed, fingerprint=_digest(parts))


def own_abi() -> str:
    return f"{sys.implementation.cache_tag}{sys.abiflags}"


def own_environment() -> Environment:
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders = [site.getusersitepackages(), *folders]
    version = ".".join(map(str, sys.version_info[:3]))
    return describe(Path(sys.executable), version, own_abi(), folders, own=True)


def site_folder(venv: Path, version: str, abi: str) -> str:
    """Where a virtual environment keeps its packages."""
    name = f"python{version.rpartition('.')[0]}{'t' if abi.endswith('t') else ''}"
    return f"{venv}/lib/{name}/site-packages"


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
    sites, path_files = _versions_of(folders)
    environment = _from_folders(python, version, abi, own, sites, path_files)
    revision = max((code_in(os.path.normpath(each)).revision() for each, _ in sites), default=0)
    return replace(environment, revision=revision) if revision else environment


@cache
def code_in(folder: str) -> FollowedCode:
    return FollowedCode(read_or_empty)


def describe_with_links(
    python: Path, version: str, abi: str, folders: Sequence[str]
) -> Environment:
    """`describe`, with the packages of any other environment that a `.pth` file leads to."""
    linked = tuple(each for each in _linked_sites(_versions_of(folders)[1]) if each not in folders)
    environment = describe(python, version, abi, [*folders, *linked])
    return replace(environment, linked_sites=linked) if linked else environment


def _versions_of(folders: Iterable[str]) -> tuple[_Versions, _Versions]:
    """Those of package folders, and of their `.pth` files, which can be edited in place."""
    sites = tuple((folder, version_at(folder)) for folder in folders)
    return sites, tuple((path, version_at(path)) for path in _path_files(sites))


@_cached
def _linked_sites(path_files: _Versions) -> list[str]:
    folders, code = _read_path_files(path for path, _ in path_files)
    added = (path for line in code for path in re.findall(r"""addsitedir\(["'](/[^"']+)""", line))
    named = dict.fromkeys(map(os.path.normpath, (*folders, *added)))
    return [each for each in named if os.path.basename(each) in ("site-packages", "dist-packages")]


@_cached
def _path_files(sites: _Versions) -> list[str]:
    names = ((folder, name) for folder, _ in sites for name in sorted(files.names_in(folder)))
    return [f"{folder}/{name}" for folder, name in names if name.endswith(".pth")]


@_cached
def _from_folders(
    python: Path, version: str, abi: str, own: bool, sites: _Versions, path_files: _Versions
) -> Environment:
    """Read names and versions from the metadata folders' names: opening each would take 50 ms."""
    found: dict[str, Distribution] = {}
    for folder, _ in sites:
        for entry in sorted(files.names_in(folder)):
            match = re.fullmatch(r"([^-]+)-?([^-]*).*\.(dist|egg)-info", entry)
            if match and (name := normalize(match[1])) not in found:
                metadata = os.path.join(folder, entry)
                found[name] = Distribution(match[2], _content_digest(metadata), metadata)
    lines = sorted(f"{name}=={each.version} {each.content}" for name, each in found.items())
    fingerprint = _digest([abi, version, *lines])
    folders, code = _read_path_files(path for path, _ in path_files)
    editables = [(n, _source_of(each)) for n, each in found.items() if each.content == _EDITABLE]
    environment = Environment(
        python,
        version,
        {name: each.version for name, each in found.items()},
        fingerprint,
        own,
        abi,
        found,
        packages_fingerprint=fingerprint,
        import_folders=tuple(folders),
        path_code=_digest(code) if code else "",
        editables=tuple(editables),
        watched=tuple(path for path, _ in (*sites, *path_files)),
    )
    if not (folders or code or editables):
        return environment
    places = map(environment.portable, [*folders, *(folder for _, folder in editables)])
    return replace(environment, fingerprint=_digest([fingerprint, *code, *places]))


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:32]


def _read_path_files(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """The folders that `.pth` files add to `sys.path`, and their code that may add more."""
    folders, code = [], []
    for path in paths:
        for line in decoding.normalize(os.fsdecode(read_or_empty(path))).split("\n"):
            if line.startswith(("import ", "import\t")):
                code += [line] if re.search(r"sys\.path\b|addsitedir", line) else []
            elif line.strip() and not line.startswith("#") and "\0" not in line:
                folders.append(os.path.normpath(os.path.join(os.path.dirname(path), line.rstrip())))
    return folders, code


def _source_of(editable: Distribution) -> str:
    url = re.search(rb'"url":\s*"file://([^"]+)', read_or_empty(f"{editable.metadata}/{_ORIGIN}"))
    return os.fsdecode(url[1]) if url else os.sep


def _content_digest(metadata: str) -> str:
    """A digest of a package from a path or URL, whose version says little about its code.

    An editable package has only a pointer here; its files are traced as local modules.
    """
    if not os.path.exists(f"{metadata}/{_ORIGIN}"):
        return ""
    if re.search(rb'"editable":\s*true', read_or_empty(Path(metadata, _ORIGIN))):
        return _EDITABLE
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
