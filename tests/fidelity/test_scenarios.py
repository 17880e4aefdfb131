"""The promise, scenario by scenario, through a real server."""

from pathlib import Path

import pytest

from tests.fidelity.play import play
from tests.fidelity.scenarios import load_scenarios

SCENARIOS = load_scenarios(Path(__file__).with_name("cases"))


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_ready_cells_show_a_fresh_run_and_only_what_had_to_ran(scenario, server, oracle, tmp_path):
    play(scenario, server, oracle, tmp_path)
