"""The packages that a kernel needs, in a folder that it appends to `sys.path`.

This keeps them out of a notebook's pyproject.toml and lock. One overlay serves every notebook
with the same Python.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from strata.environments.environment import (
    Environment,
    SyncError,
    normalize,
    own_abi,
    own_environment,
    uv_binary,
)
from strata_kernel.fallback_packages import FOLDER as FALLBACK_FOLDER

# The kernel overrides private methods of ipykernel and IPython, so both are capped, as they are in
# pyproject.toml. Python 3.10 gets IPython 8.
_REQUIREMENTS = ("ipykernel>=6.29,<7.5", "ipython>=8.10,<10", "cloudpickle>=3", "xxhash")
_UNUSED = {"debugpy"}
_INSTALL_SECONDS = 600


def overlay_path(environment: Environment) -> Path | None:
    """Where the environment's overlay is or will be. The server's own Python needs none."""
    if environment.own:
        return None
    recipe = [*_REQUIREMENTS, sysconfig.get_platform()]
    if environment.abi == own_abi():  # It links to the server's packages, which may change.
        packages = sysconfig.get_path("purelib")
        recipe += [packages, str(os.stat(packages).st_mtime_ns)]
    digest = hashlib.sha256(os.fsencode(" ".join(recipe))).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "strata" / "overlays" / f"{environment.abi}-{digest}"


def ensure_overlay(environment: Environment) -> Path | None:
    """Build the overlay unless it exists. Blocks. Of several builds at once, the first is kept."""
    path = overlay_path(environment)
    return path and _build(path, environment, _REQUIREMENTS)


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


def _build(path: Path, environment: Environment, requirements: Sequence[str]) -> Path:
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=path.parent, prefix=".draft-"))
        try:
            draft.chmod(0o755)
            if environment.abi == own_abi():
                _link(draft, requirements)
            else:
                _install(draft, environment.python_version, requirements)
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except (OSError, ImportError, subprocess.TimeoutExpired) as error:
        if not path.exists():
            raise SyncError(f"Could not set up the kernel's packages: {error}") from error
    return path


def _link(target: Path, requirements: Sequence[str]) -> None:
    """Link to the server's copies of the required packages and their dependencies, and no more."""
    from importlib import metadata

    from packaging.requirements import Requirement

    wanted, seen = list(map(Requirement, requirements)), set(_UNUSED)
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
