"""The examples that are plain Python. The others are run beside the tests of their cell kinds."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.server import cli_command

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["start-here", "handwritten-digits"])
def test_an_example_runs_and_then_comes_from_the_cache(name, tmp_path):
    # Without its project file it runs in this Python, which has its packages.
    ignored = shutil.ignore_patterns("pyproject.toml", "uv.lock", ".venv", ".strata")
    folder = shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=ignored)
    for is_cached in (False, True):
        printed = subprocess.check_output([*cli_command(), "run", folder, "--format", "json"])
        ran = [cell for cell in json.loads(printed)["cells"] if "reason" not in cell]
        assert len(ran) >= 5
        assert {(cell["status"], cell["cache_hit"]) for cell in ran} == {("ok", is_cached)}
