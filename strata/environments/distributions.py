"""Which installed distributions a cell's imports came from, and whether those have changed."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

from strata.environments.edits import FollowedCode
from strata.environments.environment import Environment, code_in, normalize, read_or_empty
from strata.notebook import files
from strata_kernel.common.disk import version_at
from strata_kernel.common.records import LOCAL

EVERYTHING = "*"  # Pins the whole environment.
_MODULE = "import "  # Starts the pin of an import name, which says what provides it, if anything.
CODE = "code of "  # Starts the pin of a distribution's files, which can change in one version.
_TOP_LEVEL = re.compile(rb"^(\w+)(?:/|\.py,|\.[\w.-]*(?:so|pyd),)", re.MULTILINE)
_REQUIREMENT = re.compile(rb"^Requires-Dist: *([\w.-]+)(?!.*\bextra *==)", re.MULTILINE)


@lru_cache(maxsize=256)
def pins_of(environment: Environment, modules: frozenset[str]) -> Mapping[str, str]:
    """What code that imported these top-level modules depends on. An absent thing's pin is "".

    Requirements count although they were not imported: they may hold native libraries or data.
    For a local module, given by its label, the pin says only how the environment leads to it.
    """
    used = versions_of(environment, modules).keys() - dict(environment.editables).keys()
    code = {CODE + name: _pin(environment, CODE + name) for name in sorted(used)}
    if EVERYTHING in modules:
        return {EVERYTHING: environment.fingerprint} | code
    names = _with_requirements(environment, modules, {"ipython"})  # It formats every output.
    names.update(_MODULE + each for each in modules if each not in _providers(environment))
    return {name: _pin(environment, name) for name in sorted(names)} | code


def follow_code(environment: Environment, modules: Iterable[str]) -> None:
    """Notice from now on any edit to what importing these modules may load. It blocks."""
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    for name in _with_requirements(environment, packages, set()) if packages else ():
        _pin(environment, CODE + name)


def _with_requirements(
    environment: Environment, modules: Iterable[str], names: set[str]
) -> set[str]:
    stack = [each for module in modules for each in _providers(environment).get(module, ())]
    while stack:
        if (name := stack.pop()) not in names:
            names.add(name)
            stack += _requirements(environment, name)
    return names


def changed_pins(
    environment: Environment, pins: Mapping[str, str], fingerprint: str
) -> Iterator[tuple[str, str]]:
    """Each with its present value. `fingerprint` is that of the environment that they are from."""
    only_code = fingerprint == environment.fingerprint
    for name, then in pins.items():
        if (not only_code or name.startswith(CODE)) and (now := _pin(environment, name)) != then:
            yield name, now


def nonce_for(environment: Environment, changed: Mapping[str, str]) -> str:
    """What tells a run from the earlier ones whose pins have changed to these."""
    code = sorted(now for name, now in changed.items() if name.startswith(CODE))
    return " ".join([environment.fingerprint, *code])


def _pin(environment: Environment, name: str) -> str:
    if name == EVERYTHING:
        return environment.fingerprint
    if name.startswith(_MODULE):
        return _origin(environment, name.removeprefix(_MODULE).removeprefix(LOCAL))
    found = environment.distributions.get(name.removeprefix(CODE))
    if found and found.metadata and name.startswith(CODE):
        code = _code_beside(found.metadata).fingerprint(found.metadata, environment.revision)
        return f"{found.version} {code}"
    return f"{found.version} {found.content}".strip() if found else ""


@lru_cache(maxsize=1024)
def _code_beside(metadata: str) -> FollowedCode:
    return code_in(os.path.normpath(os.path.dirname(metadata)))


def _origin(environment: Environment, module: str) -> str:
    """What provides a module: distributions, or a folder that the environment points to."""
    names = _providers(environment).get(module, [])
    places = [folder for name, folder in environment.editables if name in names]
    for folder in environment.import_folders:
        if environment.within and not Path(os.path.realpath(folder)).is_relative_to(
            environment.within
        ):
            continue
        if module in _modules_in(folder, version_at(folder)):
            places.append(folder)
    return " ".join(
        filter(None, [*names, *map(environment.portable, places), environment.path_code])
    )


@lru_cache(maxsize=64)
def _modules_in(folder: str, _version: Hashable) -> set[str]:
    return {name.partition(".")[0] for name in files.names_in(folder)}


def distribution_of(environment: Environment, pinned: str) -> str:
    """The distribution to name when a pin has changed."""
    if pinned.startswith(_MODULE):
        return _pin(environment, pinned).partition(" ")[0]
    return pinned.removeprefix(CODE)


@lru_cache(maxsize=16)
def _providers(environment: Environment) -> Mapping[str, list[str]]:
    """The distributions that install each top-level module."""
    found: dict[str, list[str]] = {}
    for name, distribution in environment.distributions.items():
        listed = read_or_empty(os.path.join(distribution.metadata, "top_level.txt")).split()
        listed = listed or _TOP_LEVEL.findall(read_or_empty(f"{distribution.metadata}/RECORD"))
        for module in {*map(os.fsdecode, listed), name.replace("-", "_")}:
            found.setdefault(module.partition("/")[0], []).append(name)
    return found


@lru_cache(maxsize=1024)
def _requirements(environment: Environment, name: str) -> list[str]:
    found = environment.distributions.get(name)
    metadata = read_or_empty(f"{found.metadata}/METADATA") if found else b""
    return [normalize(each.decode()) for each in _REQUIREMENT.findall(metadata)]


def versions_of(environment: Environment, modules: Iterable[str]) -> dict[str, str]:
    """The distributions that install these top-level modules, with their versions."""
    names = (name for module in modules for name in _providers(environment).get(module, ()))
    return {name: environment.distributions[name].version for name in names}


def required_versions(environment: Environment, modules: Iterable[str]) -> dict[str, str]:
    """`versions_of`, with the installed distributions that those require."""
    names = _with_requirements(environment, modules, set()) & environment.distributions.keys()
    return {name: environment.distributions[name].version for name in sorted(names)}
