"""An environment for each system, with the same Python and libraries, compiled to bytecode."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from strata.environments.environment import search_path, uv_binary

CHECKOUT = Path(__file__).resolve().parents[2]
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("BENCHMARK_CACHE") or _USER_CACHE / "strata-benchmarks")
PYTHON = "3.13"  # The reference needs 3.12 or later.

_DROPPED = ("STRATA_", "XDG_", "PYTHON", "JUPYTER", "MARIMO", "VIRTUAL_ENV", "UV_COMPILE_BYTECODE")


def pinned(*names: str) -> list[str]:
    """Requirements for the versions that this checkout is tested with."""
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()
    return [line for line in lines if re.match(r"[\w-]*", line)[0] in names]


LIBRARIES = pinned("matplotlib", "numpy", "pandas", "pyarrow", "scikit-learn", "scipy")


@cache
def variables() -> dict[str, str]:
    """The caller's environment, less whatever would change a system's defaults."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_DROPPED) and not name.endswith("_API_KEY")
    }
    for name, topic in (("UV_CACHE_DIR", "cache"), ("UV_PYTHON_INSTALL_DIR", "python")):
        kept[name] = subprocess.check_output([uv_binary(), topic, "dir"], text=True).strip()
    (CACHE / "home").mkdir(parents=True, exist_ok=True)
    return kept | {
        "HOME": str(CACHE / "home"),
        "PATH": os.pathsep.join([*search_path(), str(Path(uv_binary()).parent)]),
        "MARIMO_SKIP_UPDATE_CHECK": "1",
        "DO_NOT_TRACK": "1",
        "OTEL_SDK_DISABLED": "true",
    }


def uv(*arguments: object, cwd: Path = CHECKOUT) -> None:
    command = [uv_binary(), "--quiet", *map(str, arguments)]
    subprocess.run(command, cwd=cwd, env=variables() | {"STRATA_SKIP_UI_BUILD": "1"}, check=True)


def install(name: str, requirements: Sequence[str], again: bool = False) -> Path:
    """Make the environment unless it is as wanted, and return the folder of its programs."""
    folder = CACHE / name
    stamp, wanted = folder / "installed", "\n".join([PYTHON, *requirements])
    if again or not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {name} into {folder}", file=sys.stderr)
        uv("venv", "--allow-existing", "--no-project", "--python", PYTHON, folder)
        uv("pip", "install", "--compile-bytecode", "--python", folder, *requirements)
        stamp.write_text(wanted)
    return folder / "bin"
