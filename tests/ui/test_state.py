"""Runs the unit tests of the UI's state, which are in static/tests."""

import subprocess
from pathlib import Path

STATIC = Path(__file__).parents[2] / "static"


def test_the_unit_tests_pass(build):
    subprocess.run(["npm", "test"], cwd=STATIC, check=True)
