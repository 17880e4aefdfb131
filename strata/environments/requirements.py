"""Requirements as people write them: one at a time, in requirements.txt or in environment.yaml."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement

from strata.environments.environment import SyncError
from strata.notebook import decoding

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


def read_environment_yaml(text: str) -> ParsedRequirements:
    import yaml

    name = "environment.yaml"
    try:
        # Nodes keep their lines, and a version such as 3.10 stays text.
        root = yaml.compose(decoding.normalize(text), yaml.BaseLoader)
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
    for number, line in enumerate([*decoding.normalize(text).split("\n"), ""], 1):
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
