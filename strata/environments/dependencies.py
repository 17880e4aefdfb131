"""A notebook's requirements: what pyproject.toml and uv.lock say, and what an import would change.

People write them one at a time, in requirements.txt or in environment.yaml.
"""

from __future__ import annotations

import hashlib
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct
from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement

from strata.environments.environment import SyncError, normalize
from strata.environments.projects import PIN, Project, table, tables_in
from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata.notebook.protocol.environment import Dependency

_LONGEST_REQUIREMENT = 2000
_MOST_REQUIREMENTS = 5000
_LOCATION = re.compile(r"((git\+)?(https?|ssh|file)://|\.{0,2}/)[^\x00-\x1f]+")
_INDEX_OPTION = re.compile(
    r"-[if]|--(extra-)?index-url|--(find-links|trusted-host|no-index|pre|require-hashes)"
    r"|--(no|only|prefer)-binary"
)
_CONDA_SPEC = re.compile(r"(?:\S+::)?([\w.-]+)\s*(==|[<>!~]=|[=<>])?\s*([^\s=].*)?")
_CONDA_NAMES = {
    "matplotlib-base": "matplotlib",
    "msgpack-python": "msgpack",
    "opencv": "opencv-python",
    "py-opencv": "opencv-python",
    "py-xgboost": "xgboost",
    "pytables": "tables",
    "python-duckdb": "duckdb",
    "python-graphviz": "graphviz",
    "pytorch": "torch",
    "seaborn-base": "seaborn",
}
_NOT_PYTHON = re.compile(
    r"_.*|r-.*|xorg-.*|cuda(toolkit|-.*)|cudnn|cpuonly|pytorch-cuda|(open)?blas|bzip2|conda|git"
    r"|ca-certificates|ld[-_]impl.*|ncurses|nodejs|openssl|python[-_]abi|readline|sqlite|tk|xz"
    r"|zlib|lib(blas|cblas|cxx|expat|ffi|gcc|gfortran|gomp|lapack|lzma|nsl|openblas|sqlite"
    r"|stdcxx|uuid|xcrypt|zlib).*"
)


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
    return _preview(project, _read_environment_yaml(text))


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
        return files.read_bytes(files.inside(path.parent.resolve(), path.name))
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


class ParsedRequirements(Struct, frozen=True):
    """The requirements that were read from a file, and warnings about what was skipped."""

    requirements: list[Requirement] = []
    warnings: list[str] = []


def check_requirement(text: str) -> str:
    """`text`, trimmed, if it is one requirement, URL or path. Raises SyncError."""
    text = text.strip()
    if not (text.isprintable() and len(text) <= _LONGEST_REQUIREMENT and _LOCATION.fullmatch(text)):
        parse_requirement(text)
    return text


def read_requirements(text: str) -> ParsedRequirements:
    parsed = ParsedRequirements()
    for number, line in _logical_lines(text):
        _add_pip_line(parsed, line, "requirements.txt", number)
    return parsed


def _read_environment_yaml(text: str) -> ParsedRequirements:
    import yaml

    name = "environment.yaml"
    try:
        # Nodes keep their lines, and a version such as 3.10 stays text.
        root = yaml.compose(files.normalize(text), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "it cannot be read"
        line = mark and mark.line + 1
        raise SyncError(f"this is not valid YAML: {problem}", name, line) from None
    entries = _yaml_list(root, "dependencies")
    if entries is None:
        raise SyncError("it has no `dependencies` list", name)
    parsed = ParsedRequirements()
    if _yaml_list(root, "channels"):
        parsed.warnings.append("Conda channels are ignored: packages come from uv's index.")
    for entry in dict.fromkeys(entries):  # An alias can repeat a node any number of times.
        lines = _yaml_list(entry, "pip")
        for node in [entry] if lines is None else lines:
            number = node.start_mark.line + 1
            if node.id != "scalar":
                raise SyncError("expected a package or a `pip` list", name, number)
            add = _add_conda_spec if lines is None else _add_pip_line
            add(parsed, node.value.strip(), name, number)
    return parsed


def _yaml_list(node: Any, key: str) -> list[Any] | None:
    pairs = node.value if node and node.id == "mapping" else ()
    return next((v.value for k, v in pairs if k.value == key and v.id == "sequence"), None)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    start, parts = 1, []
    for number, line in enumerate([*files.normalize(text).split("\n"), ""], 1):
        line = re.split(r"(?:^|\s)#", line, maxsplit=1)[0].strip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := " ".join(parts).strip():
                yield start, whole
            start, parts = number + 1, []


def _add_pip_line(parsed: ParsedRequirements, line: str, file: str, number: int) -> None:
    if option := _INDEX_OPTION.match(line):
        # Not the whole line: an index's URL may hold a password.
        parsed.warnings.append(f"Line {number} is ignored: set {option[0]} under [tool.uv].")
        return
    line = re.sub(r"^(-e|--editable)[ =]+(?=git\+)", "", line.partition(" --hash")[0].strip())
    if line.startswith("-"):
        option_name = line.split()[0][:40]
        raise SyncError(f"{option_name} cannot be imported; list the packages", file, number)
    if _LOCATION.fullmatch(line) and (egg := re.search(r"[#&]egg=([\w.-]+)", line)):
        line = f"{egg[1]} @ {line}"
    _add(parsed, line, file, number)


def _add_conda_spec(parsed: ParsedRequirements, spec: str, file: str, number: int) -> None:
    match = _CONDA_SPEC.fullmatch(spec) if len(spec) <= _LONGEST_REQUIREMENT else None
    if not match:
        raise SyncError(f"{spec[:80]!r} is not a conda package", file, number)
    name, operator, version = match[1].lower(), match[2] or "=", match[3] or ""
    if name == "python":
        parsed.warnings.append(f"{spec} is ignored: change the notebook's Python separately.")
    elif _NOT_PYTHON.fullmatch(name):
        parsed.warnings.append(f"{spec} is ignored: it is not a Python package.")
    elif name != "pip":
        version = re.sub(r"(?<=[\d*a-z])(=|\s+)[\w*]+$", "", version)  # Drop its build string.
        if version in ("", "*"):
            operator = version = ""
        elif "|" in version:
            parsed.warnings.append(f"{spec}: the choice of versions is ignored.")
            operator = version = ""
        elif operator == "=":  # To conda, 1.2 means any 1.2.x.
            operator, version = "==", f"{version.rstrip('.*')}.*"
        _add(parsed, _CONDA_NAMES.get(name, name) + operator + version, file, number)


def _add(parsed: ParsedRequirements, text: str, file: str, number: int) -> None:
    if len(parsed.requirements) >= _MOST_REQUIREMENTS:
        raise SyncError(f"a file may list at most {_MOST_REQUIREMENTS:,} packages", file)
    parsed.requirements.append(parse_requirement(text, file, number))


def parse_requirement(
    text: str, file: Path | str | None = None, line: int | None = None
) -> Requirement:
    try:
        if len(text) <= _LONGEST_REQUIREMENT and text.replace("\t", " ").isprintable():
            return Requirement(text)
    except (InvalidRequirement, RecursionError):
        pass
    examples = "pandas, pandas>=2 or name @ https://…"
    raise SyncError(f"{text[:80]!r} is not a requirement such as {examples}", file, line)
