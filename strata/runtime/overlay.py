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
from pathlib import Path

from strata.runtime.environment import Environment, SyncError, normalize, own_abi
from strata.runtime.pythons import uv_binary

_REQUIREMENTS = ("ipykernel>=6.29,<8", "cloudpickle>=3", "xxhash")
_UNUSED = {"debugpy"}
_INSTALL_SECONDS = 600


def overlay_path(environment: Environment) -> Path | None:
    """Where the environment's overlay is or will be. The server's own Python needs none."""
    if environment.own:
        return None
    recipe = [*_REQUIREMENTS, sysconfig.get_platform()]
    if environment.abi == own_abi():  # Links, which hold only until the server's packages change.
        packages = sysconfig.get_path("purelib")
        recipe += [packages, str(os.stat(packages).st_mtime_ns)]
    digest = hashlib.sha256(os.fsencode(" ".join(recipe))).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "strata" / "overlays" / f"{environment.abi}-{digest}"


def ensure_overlay(environment: Environment) -> Path | None:
    """Build the overlay unless it exists. Blocks. Of several builds at once, the first is kept."""
    path = overlay_path(environment)
    if path is None or path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=path.parent, prefix=".draft-"))
        try:
            draft.chmod(0o755)
            if environment.abi == own_abi():
                _link(draft)
            else:
                _install(draft, environment.python_version)
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    except (OSError, subprocess.TimeoutExpired) as error:
        if not path.exists():
            raise SyncError(f"Could not set up the kernel's packages: {error}") from error
    return path


def _link(target: Path) -> None:
    """Link to the server's copies of the required packages and their dependencies, and no more."""
    from importlib import metadata

    from packaging.requirements import Requirement

    wanted, seen = list(_REQUIREMENTS), set(_UNUSED)
    while wanted:
        requirement = Requirement(wanted.pop())
        name, marker = normalize(requirement.name), requirement.marker
        if name in seen or (marker and not marker.evaluate({"extra": ""})):
            continue
        seen.add(name)
        distribution = metadata.distribution(name)
        wanted += [each for each in distribution.requires or () if "extra ==" not in each]
        record = (distribution.read_text("RECORD") or "").splitlines()
        for entry in {line.partition(",")[0].partition("/")[0] for line in record}:
            if entry not in ("", "..", "__pycache__") and not (target / entry).is_symlink():
                (target / entry).symlink_to(str(distribution.locate_file(entry)))


def _install(target: Path, python_version: str) -> None:
    # By version: the notebook's interpreter may be a tenant's file, never to be run unconfined.
    command = [uv_binary(), "pip", "install", "--quiet", "--only-binary=:all:"]
    command += [f"--python={sys.executable}", f"--python-version={python_version}"]
    done = subprocess.run(
        [*command, f"--target={target}", *_REQUIREMENTS],
        cwd=target,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_INSTALL_SECONDS,
    )
    if done.returncode:
        reason = done.stderr.strip()
        raise SyncError(f"Could not install the kernel for Python {python_version}: {reason}")
