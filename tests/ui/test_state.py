"""Runs the unit tests of the UI's state, which are in static/tests."""

import shutil
import subprocess
from pathlib import Path

from tests.support.kernels import missing

STATIC = Path(__file__).parents[2] / "static"


def test_the_unit_tests_pass():
    npm = shutil.which("npm") or missing("npm")
    installed, lock = STATIC / "node_modules" / ".package-lock.json", STATIC / "package-lock.json"
    if not installed.exists() or installed.stat().st_mtime < lock.stat().st_mtime:
        # Vitest is a development dependency, which NODE_ENV=production would leave out.
        subprocess.run([npm, "ci", "--include=dev"], cwd=STATIC, check=True)
    subprocess.run([npm, "test"], cwd=STATIC, check=True)
