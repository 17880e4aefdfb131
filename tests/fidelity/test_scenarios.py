"""The promise, scenario by scenario, through a real server."""

import pytest

from tests.fidelity.play import play
from tests.fidelity.scenarios import load_scenarios
from tests.fidelity.selection import HERE, SHORTFALLS, select
from tests.support.oracle import Oracle

SCENARIOS = load_scenarios(HERE / "cases")
SAMPLES = {
    "rules": [
        "aliasing/second-name-for-a-list",
        "files/one-cell-writes-what-another-reads",
        "process/random-seed-in-an-earlier-cell",
        "unpicklable/generator-consumed-across-cells",
    ],
    "syscalls": [
        "files/one-cell-writes-what-another-reads",
        "effects/file-saved-while-its-reader-runs",
    ],
}


@pytest.fixture(scope="module")
def oracle():
    oracle = Oracle()
    yield oracle
    oracle.close()


@pytest.mark.parametrize(("scenario", "without"), select(SCENARIOS, SAMPLES))
def test_ready_cells_show_a_fresh_run_and_only_what_had_to_ran(
    scenario, without, server_without, oracle, tmp_path
):
    play(scenario, server_without(without), oracle, tmp_path, allow_needless=without == "rules")


def test_a_server_without_rules_has_kernels_without_them(server_without):
    server = server_without("rules")
    source = (
        "from strata_kernel.rules import calls, text\n"
        "tables = [v for m in (calls, text) for k, v in vars(m).items() if k.isupper()]\n"
        "print({t.pattern[:4] if hasattr(t, 'pattern') else len(t) for t in tables} - {0})"
    )
    notebook = server.open(server.write({"look": source}))
    notebook.run("look")
    assert notebook.cell("look")["console_stdout"] == "{'(?!)'}\n"


def test_every_shortfall_names_a_scenario():
    names = {scenario.name for scenario in SCENARIOS + load_scenarios(HERE / "libraries")}
    listed = {
        n.removesuffix("-without-rules").removesuffix("-without-syscalls") for n in SHORTFALLS
    }
    assert listed <= names
