"""The packages that a kernel needs, in a folder that it appends to `sys.path`.

This keeps them out of a notebook's pyproject.toml and lock. One overlay serves every notebook
with the same Python, but for those that lock a version which its packages cannot work with.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

from strata.environments.environment import (
    UNKNOWN_PATCH,
    Environment,
    SyncError,
    normalize,
    own_abi,
    own_environment,
    uv_binary,
)
from strata_kernel.fallback_packages import COMMANDS
from strata_kernel.fallback_packages import FOLDER as FALLBACK_FOLDER
from strata_kernel.finish_sync import PIP

# The kernel overrides private methods of ipykernel and IPython, so both are capped, as they are in
# pyproject.toml. Python 3.10 gets IPython 8. Release 8.23 does not declare all that it needs.
_REQUIREMENTS = (
    "ipykernel>=6.29,<7.5",
    "ipython>=8.10,!=8.23.*,<10",
    "cloudpickle>=3",
    "xxhash",
    "nbformat",  # plotly and `%run other.ipynb` count on it wherever Jupyter runs.
)
_REPLACEABLE = ("ipykernel", "IPython")
_UNUSED = {"debugpy"}
_INSTALL_SECONDS = 600
_NEEDS = ".needs.json"  # In an overlay: for each package, the versions that it needs of others.

log = logging.getLogger(__name__)
_unavailable: set[Path] = set()  # Overlays for a lock that this process has failed to build.


def overlay_path(environment: Environment) -> Path | None:
    """Where the environment's overlay is or will be. The server's own Python needs none."""
    if environment.own:
        return None
    usual = _path(environment)
    pins = _pins(usual, environment) if usual.exists() else ()
    return path if pins and (path := _path(environment, pins)) not in _unavailable else usual


def _path(environment: Environment, pins: Sequence[str] = ()) -> Path:
    recipe = [*_REQUIREMENTS, *pins, _NEEDS, sysconfig.get_platform(), _pip_script()]
    if environment.abi == own_abi() and not pins:  # It links to the server's, which may change.
        packages = sysconfig.get_path("purelib")
        recipe += [packages, str(os.stat(packages).st_mtime_ns)]
    digest = hashlib.sha256(os.fsencode(" ".join(recipe))).hexdigest()[:12]
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "strata" / "overlays" / f"{environment.abi}-{digest}"


def ensure_overlay(environment: Environment) -> Path | None:
    """Build the overlay unless it exists. Blocks. Of several builds at once, the first is kept."""
    if environment.own:
        return None
    usual = _build(_path(environment), environment, _REQUIREMENTS)
    if (path := overlay_path(environment)) and path != usual:
        try:
            return _build(
                path, environment, [*_REQUIREMENTS, *_pins(usual, environment)], link=False
            )
        except SyncError as error:  # The usual packages may work all the same.
            log.warning("no kernel packages suit the lock: %s", error)
            _unavailable.add(path)
    return usual


def ensure_tool(environment: Environment, package: str) -> Path | None:
    """A folder with a package that scratch kernels need, or None if the environment has it.

    It lies inside the overlay, where a sandbox can read it and no import finds it. Blocks.
    """
    if _name(package) in environment.packages:
        return None
    overlay = ensure_overlay(environment)
    return overlay and _build(
        overlay / FALLBACK_FOLDER / normalize(_name(package)), environment, [package]
    )


def ensure_tools(environment: Environment, packages: Sequence[str]) -> list[str]:
    """Folders with those of the server's packages that the environment lacks. Blocks."""
    have = own_environment().packages
    folders = (ensure_tool(environment, each) for each in packages if _name(each) in have)
    return [str(folder) for folder in folders if folder]


def _name(package: str) -> str:
    return package.partition("[")[0]  # Without its extras.


@lru_cache(maxsize=64)
def replaced_modules(environment: Environment) -> list[str]:
    """The kernel's modules to take from the overlay, as the environment's versions will not do."""
    present = [name for name in _REPLACEABLE if normalize(name) in environment.packages]
    if environment.own or not present:
        return []
    from packaging.requirements import Requirement

    wanted = {each.name: each.specifier for each in map(Requirement, _REQUIREMENTS)}
    versions = ((name, environment.packages[normalize(name)]) for name in present)
    return [n for n, v in versions if not any(wanted[normalize(n)].filter([v], prereleases=True))]


@lru_cache(maxsize=64)
def _pins(overlay: Path, environment: Environment) -> Sequence[str]:
    """The environment's versions of the overlay's packages, if one of them does not suit it."""
    needs: dict[str, dict[str, str]] = json.loads((overlay / _NEEDS).read_text())
    used = needs.keys() - set(map(normalize, replaced_modules(environment)))
    own = {name: version for name, version in environment.packages.items() if name in used}
    if not own:
        return ()
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:  # A cell can make up a version, and this one goes to uv.
        versions = {name: Version(each) for name, each in sorted(own.items())}
    except InvalidVersion:
        return ()
    if all(
        SpecifierSet(wanted).contains(versions[name], prereleases=True)
        for package in needs.keys() - own.keys()
        for name, wanted in needs[package].items()
        if name in own
    ):
        return ()
    return [f"{name}=={version.public}" for name, version in versions.items()]


def _needs_in(folder: Path, python_version: str) -> dict[str, dict[str, str]]:
    from importlib import metadata

    from packaging.requirements import Requirement

    python = {"python_version": python_version.rpartition(".")[0], "extra": ""}
    needs = {}
    for distribution in metadata.distributions(path=[str(folder)]):
        lines = (
            Requirement(each) for each in distribution.requires or () if "extra ==" not in each
        )
        wanted = (each for each in lines if not each.marker or each.marker.evaluate(python))
        needs[normalize(distribution.name)] = {normalize(r.name): str(r.specifier) for r in wanted}
    return needs


def _build(
    path: Path, environment: Environment, requirements: Sequence[str], link: bool = True
) -> Path:
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=path.parent, prefix=".draft-"))
        try:
            draft.chmod(0o755)
            if link and environment.abi == own_abi():
                _link(draft, requirements)
            else:
                _install(draft, environment.python_version, requirements)
            if path.parent.name != FALLBACK_FOLDER:
                _write_pip(draft / COMMANDS)
            (draft / _NEEDS).write_text(json.dumps(_needs_in(draft, environment.python_version)))
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except (OSError, ImportError, subprocess.TimeoutExpired) as error:
        if not path.exists():
            raise SyncError(f"Could not set up the kernel's packages: {error}") from error
    return path


@cache
def _pip_script() -> str:
    return "#!/usr/bin/env python\n" + PIP.format(uv=uv_binary())


def _write_pip(folder: Path) -> None:
    folder.mkdir()
    for name in ("pip", "pip3"):
        (folder / name).write_text(_pip_script(), "utf-8")
        (folder / name).chmod(0o755)


def _link(target: Path, requirements: Sequence[str]) -> None:
    """Link to the server's copies of the required packages and their dependencies, and no more."""
    from importlib import metadata

    from packaging.requirements import Requirement

    wanted = list(map(Requirement, requirements))
    seen = _UNUSED - {each.name for each in wanted}
    while wanted:
        requirement = wanted.pop()
        if (name := normalize(requirement.name)) in seen:
            continue
        seen.add(name)
        distribution = metadata.distribution(name)
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        lines = distribution.requires or []
        if not requirement.extras:  # Most lines are for extras, and parsing them is slow.
            lines = [line for line in lines if "extra ==" not in line]
        needs = map(Requirement, lines)
        wanted += [r for r in needs if not r.marker or any(map(r.marker.evaluate, extras))]
        record = (distribution.read_text("RECORD") or "").splitlines()
        for entry in {line.partition(",")[0].partition("/")[0] for line in record}:
            if entry not in ("", "..", "__pycache__") and not (target / entry).is_symlink():
                (target / entry).symlink_to(str(distribution.locate_file(entry)))


def _install(target: Path, python_version: str, requirements: Sequence[str]) -> None:
    # uv gets only the version: the interpreter may be a tenant's file, not to be run unconfined.
    command = [uv_binary(), "pip", "install", "--quiet", "--only-binary=:all:"]
    python_version = python_version.removesuffix(UNKNOWN_PATCH)
    command += [f"--python={sys.executable}", f"--python-version={python_version}"]
    done = subprocess.run(
        [*command, f"--target={target}", *requirements],
        cwd=target,
        env={**os.environ, "UV_REQUIRE_HASHES": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_INSTALL_SECONDS,
    )
    if done.returncode:
        reason = done.stderr.strip()
        raise SyncError(f"Could not install the kernel for Python {python_version}: {reason}")
