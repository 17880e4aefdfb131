"""The Python interpreters on this machine that a notebook can use."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from strata import system

OLDEST = (3, 10)
_LISTING_SECONDS = 30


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
    """Versions such as "3.13" and their interpreters: the server's own, then the newest first."""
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


def available_python_versions() -> list[str]:
    """Versions such as "3.13". The first call blocks."""
    return list(installed_pythons())


def _version_tuple(version: str) -> tuple[int, ...]:
    match = re.match(r"(\d+)\.(\d+)\.(\d+)", version)
    return tuple(map(int, match.groups())) if match else ()
