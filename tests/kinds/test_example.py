"""The example that has every kind, run from the command line with a loopback model."""

import shutil
from pathlib import Path

from tests.support.cli import Cli
from tests.support.models import Says

EXAMPLE = Path(__file__).parents[2] / "examples" / "curve-fitting"


def test_the_example_runs_and_then_is_cached_without_loading_an_sdk(tmp_path, models):
    notebook = shutil.copytree(EXAMPLE, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    strata = Cli(notebook)
    assert strata("validate", ".", "--format", "json").json["summary"]["warnings"] == 0
    models.script = [Says('{"summary": "It curves upwards."}')]
    first = strata("run", ".").out
    for expected in ("[wave]", "best shape: parabola", "about **2.2**", "It curves upwards."):
        assert expected in first
    assert '{"line": ' in models.asked[0].prompt

    second = strata("run", ".", PYTHONPROFILEIMPORTTIME="1")
    assert ("It curves upwards." in second.out, len(models.asked)) == (True, 1)
    imported = {line.rpartition("|")[2].strip() for line in second.err.splitlines()}
    assert "strata.scheduler.loops" in imported
    assert not imported & {"anthropic", "openai", "zmq"}
