"""What a notebook's pyproject.toml and uv.lock say, and what an import would change."""

from __future__ import annotations

import hashlib
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement

from strata.environments.environment import normalize
from strata.environments.projects import PIN, Project, table, tables_in
from strata.environments.requirements import (
    ParsedRequirements,
    read_environment_yaml,
    read_requirements,
)
from strata.notebook import files, locations
from strata.notebook.errors import NotebookError
from strata.notebook.protocol.environment import Dependency


class ImportPreview(Struct, frozen=True):
    """What importing a file would change. A changed specifier is an addition and a removal."""

    requirements: list[str]
    dependencies: list[Dependency]
    additions: list[Dependency]
    removals: list[Dependency]
    unchanged: list[Dependency]
    warnings: list[str]


def declared(project: Project | None) -> list[Dependency]:
    """The project's dependencies. A broken file counts as empty here: a sync reports it."""
    versions = {each.name: each.version for each in resolved(project)}
    return [
        _dependency(each, versions.get(normalize(each.name))) for each in _requirements(project)
    ]


def resolved(project: Project | None) -> list[Dependency]:
    """Every package in the lock, except the project itself."""
    return [
        Dependency(name=str(package.get("name")), version=str(package.get("version") or "") or None)
        for package in _locked(project)
        if "." not in table(package, "source").values()
    ]


def locked_versions(project: Project) -> str:
    """Constraints for the packages from an index of which the lock has one version."""
    packages = _locked(project)
    counts = Counter(str(each.get("name")) for each in packages)
    return "".join(
        f"{each['name']}=={each['version']}\n"
        for each in packages
        if "registry" in table(each, "source") and counts[each["name"]] == 1
    )


def requested_python(project: Project | None) -> str | None:
    """The version that `.python-version` names, or else the lowest that the project allows."""
    if project is None:
        return None
    if pinned := re.search(rb"^[^#\n]*?(3\.\d+)", _read(project.folder / PIN), re.MULTILINE):
        return pinned[1].decode()
    allowed = str(_metadata(project).get("requires-python"))
    lowest = re.search(r"(?:==|>=?|~=)\s*(3\.\d+)", allowed)
    return lowest[1] if lowest else None


def lockfile_hash(project: Project | None) -> str:
    content = _read(project.lock) if project else b""
    return hashlib.sha256(content).hexdigest() if content else ""


def export_requirements(project: Project) -> str:
    """The declared requirements, with the URLs from `[tool.uv.sources]` put back."""
    listed = table(_tables(project), "tool", "uv", "sources")
    sources = {normalize(name): source for name, source in listed.items()}
    lines = []
    for requirement in _requirements(project):
        source = _applicable_source(sources.get(normalize(requirement.name)))
        if url := _source_url(project.folder, source):
            requirement.url = url
            requirement.specifier = type(requirement.specifier)()
        lines.append(f"{requirement}\n")
    return "".join(lines)


def preview_requirements(project: Project | None, text: str) -> ImportPreview:
    """Raises SyncError for a line that cannot be imported."""
    return _preview(project, read_requirements(text))


def preview_environment_yaml(project: Project | None, text: str) -> ImportPreview:
    """Raises SyncError for a file that cannot be imported."""
    return _preview(project, read_environment_yaml(text))


def _preview(project: Project | None, parsed: ParsedRequirements) -> ImportPreview:
    def keyed(dependencies: Sequence[Dependency]) -> dict[tuple[str, str | None], Dependency]:
        return {(normalize(each.name), each.specifier): each for each in dependencies}

    requirements = list(dict.fromkeys(parsed.requirements))
    wanted = [_dependency(each) for each in requirements]
    old, new = keyed(declared(project)), keyed(wanted)
    return ImportPreview(
        requirements=[str(each) for each in requirements],
        dependencies=wanted,
        additions=[each for key, each in new.items() if key not in old],
        removals=[each for key, each in old.items() if key not in new],
        unchanged=[each for key, each in old.items() if key in new],
        warnings=parsed.warnings,
    )


def _dependency(requirement: Requirement, version: str | None = None) -> Dependency:
    specifier = str(requirement.specifier) or None
    return Dependency(name=requirement.name, version=version, specifier=specifier)


def _applicable_source(sources: Any) -> dict[str, Any]:
    """A package has one source, or a list of them among which markers choose."""
    for source in _list(sources, dict):
        with suppress(ValueError):
            if "marker" not in source or Marker(str(source["marker"])).evaluate():
                return source
    return table(sources)


def _source_url(folder: Path, source: dict[str, Any]) -> str | None:
    if "path" in source:
        return Path(folder.absolute(), str(source["path"])).as_uri()
    url = f"git+{source['git']}" if "git" in source else source.get("url")
    if url and (revision := source.get("rev") or source.get("tag") or source.get("branch")):
        url = f"{url}@{revision}"
    return f"{url}#subdirectory={source['subdirectory']}" if "subdirectory" in source else url


def _requirements(project: Project | None) -> list[Requirement]:
    lines = _list(_metadata(project).get("dependencies"), str) if project else []
    try:
        return [Requirement(line) for line in lines]
    except InvalidRequirement:
        return []


def _metadata(project: Project) -> dict[str, Any]:
    return _tables(project) if project.is_script else table(_tables(project), "project")


def _tables(project: Project) -> dict[str, Any]:
    return table(tables_in(project.file)) if _read(project.file) else {}


def _locked(project: Project | None) -> list[dict[str, Any]]:
    return _list(_parse_lock(_read(project.lock)).get("package"), dict) if project else []


def _read(path: Path) -> bytes:
    """Nothing if it is a link out of its folder, as clients are shown what it holds."""
    try:
        return files.read_bytes(locations.inside(path.parent.resolve(), path.name))
    except (OSError, NotebookError):
        return b""


@lru_cache(maxsize=128)
def _parse_lock(content: bytes) -> dict[str, Any]:
    # Nine tenths of it lists wheels, which would make parsing stall the event loop.
    content = re.sub(rb"(?m)^(    |sdist = )\{ url = .*\n", b"", content)
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}


def _list(value: Any, kind: type) -> list[Any]:
    return [item for item in value if isinstance(item, kind)] if isinstance(value, list) else []
