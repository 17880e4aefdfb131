"""What a notebook's pyproject.toml and uv.lock say, and what an import would change."""

from __future__ import annotations

import hashlib
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement

from strata.environments.environment import normalize
from strata.environments.requirements import (
    ParsedRequirements,
    read_environment_yaml,
    read_requirements,
)
from strata.notebook import files
from strata.notebook.errors import NotebookError


class Dependency(Struct, frozen=True):
    """A package that a project declares or locks."""

    name: str
    version: str | None = None
    specifier: str | None = None


class ImportPreview(Struct, frozen=True):
    """What importing a file would change. A changed specifier is an addition and a removal."""

    requirements: list[str]
    dependencies: list[Dependency]
    additions: list[Dependency]
    removals: list[Dependency]
    unchanged: list[Dependency]
    warnings: list[str]


def declared(notebook_dir: Path) -> list[Dependency]:
    """The project's dependencies. A broken file counts as empty here: a sync reports it."""
    versions = {each.name: each.version for each in resolved(notebook_dir)}
    return [
        Dependency(each.name, versions.get(normalize(each.name)), str(each.specifier) or None)
        for each in _requirements(notebook_dir)
    ]


def resolved(notebook_dir: Path) -> list[Dependency]:
    """Every package in the lock, except the project itself."""
    packages = _list(_table(notebook_dir, "uv.lock").get("package"), dict)
    return [
        Dependency(str(package.get("name")), package.get("version") and str(package["version"]))
        for package in packages
        if "." not in _dict(package.get("source")).values()
    ]


def requested_python(notebook_dir: Path) -> str | None:
    """The version that `.python-version` names, or else the lowest that the project allows."""
    pinned = re.search(rb"^[^#\n]*?(3\.\d+)", _read(notebook_dir, ".python-version"), re.MULTILINE)
    if pinned:
        return pinned[1].decode()
    allowed = str(_project(notebook_dir).get("requires-python"))
    lowest = re.search(r"(?:==|>=?|~=)\s*(3\.\d+)", allowed)
    return lowest[1] if lowest else None


def lockfile_hash(notebook_dir: Path) -> str:
    content = _read(notebook_dir, "uv.lock")
    return hashlib.sha256(content).hexdigest() if content else ""


def export_requirements(notebook_dir: Path) -> str:
    """The declared requirements, with the URLs from `[tool.uv.sources]` put back."""
    uv = _dict(_dict(_table(notebook_dir, "pyproject.toml").get("tool")).get("uv"))
    sources = {normalize(name): source for name, source in _dict(uv.get("sources")).items()}
    lines = []
    for requirement in _requirements(notebook_dir):
        source = _applicable_source(sources.get(normalize(requirement.name)))
        if url := _source_url(notebook_dir, source):
            requirement.url = url
            requirement.specifier = type(requirement.specifier)()
        lines.append(f"{requirement}\n")
    return "".join(lines)


def preview_requirements(notebook_dir: Path, text: str) -> ImportPreview:
    """Raises SyncError for a line that cannot be imported."""
    return _preview(notebook_dir, read_requirements(text))


def preview_environment_yaml(notebook_dir: Path, text: str) -> ImportPreview:
    """Raises SyncError for a file that cannot be imported."""
    return _preview(notebook_dir, read_environment_yaml(text))


def _preview(notebook_dir: Path, parsed: ParsedRequirements) -> ImportPreview:
    def keyed(dependencies: Sequence[Dependency]) -> dict[tuple[str, str | None], Dependency]:
        return {(normalize(each.name), each.specifier): each for each in dependencies}

    wanted = [Dependency(r.name, None, str(r.specifier) or None) for r in parsed.requirements]
    old, new = keyed(declared(notebook_dir)), keyed(wanted)
    return ImportPreview(
        requirements=[str(each) for each in parsed.requirements],
        dependencies=wanted,
        additions=[each for key, each in new.items() if key not in old],
        removals=[each for key, each in old.items() if key not in new],
        unchanged=[each for key, each in old.items() if key in new],
        warnings=parsed.warnings,
    )


def _applicable_source(sources: Any) -> dict[str, Any]:
    """A package has one source, or a list of them among which markers choose."""
    for source in _list(sources, dict):
        with suppress(ValueError):
            if "marker" not in source or Marker(str(source["marker"])).evaluate():
                return source
    return _dict(sources)


def _source_url(notebook_dir: Path, source: dict[str, Any]) -> str | None:
    if "path" in source:
        return Path(notebook_dir.absolute(), str(source["path"])).as_uri()
    url = f"git+{source['git']}" if "git" in source else source.get("url")
    if url and (revision := source.get("rev") or source.get("tag") or source.get("branch")):
        url = f"{url}@{revision}"
    return f"{url}#subdirectory={source['subdirectory']}" if "subdirectory" in source else url


def _requirements(notebook_dir: Path) -> list[Requirement]:
    lines = _list(_project(notebook_dir).get("dependencies"), str)
    try:
        return [Requirement(line) for line in lines]
    except InvalidRequirement:
        return []


def _project(notebook_dir: Path) -> dict[str, Any]:
    return _dict(_table(notebook_dir, "pyproject.toml").get("project"))


def _table(notebook_dir: Path, name: str) -> dict[str, Any]:
    return _parse(_read(notebook_dir, name), name == "uv.lock")


def _read(notebook_dir: Path, name: str) -> bytes:
    try:
        return files.read_bytes(files.inside(notebook_dir.resolve(), name))
    except (OSError, NotebookError):
        return b""


@lru_cache(maxsize=128)
def _parse(content: bytes, is_lock: bool) -> dict[str, Any]:
    if is_lock:  # Nine tenths of it lists wheels, which would make parsing stall the event loop.
        content = re.sub(rb"(?m)^(    |sdist = )\{ url = .*\n", b"", content)
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any, kind: type) -> list[Any]:
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []
