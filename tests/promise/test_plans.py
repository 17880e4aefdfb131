"""Which cells a run drags in, judged from their sources before any has run."""

import pytest

MAKE = "import numpy as np\ndata = [1]"


@pytest.mark.parametrize(
    ("between", "needed"),
    [
        ("other = 2", False),
        ("print(data, len(data))", False),
        ("print(np.mean(data))", False),
        ("copy = sorted(data)", False),
        ("def grow():\n    data.append(1)", False),
        ("np.zeros(2).fill(1)", False),
        ("other = (", False),
        ("data = [2]", True),
        ("data.append(2)", True),
        ("data[0] = 2", True),
        ("np.random.shuffle(data)", True),
        ("alias = data\nalias += [2]", True),
        ("for row in [data]:\n    row.clear()", True),
        ("def grow():\n    data.append(1)\ngrow()", True),
        ("import helpers\nhelpers.clean(data)", True),
        ("from math import *", True),
        ("np.set_printoptions(precision=1)", True),
        ("open('given.csv', 'w').write('1')", True),
        ("open('other.csv', 'w').write('1')", False),
    ],
)
def test_a_cell_is_an_ancestor_only_if_it_could_matter(drive, between, needed):
    notebook = drive({"make": MAKE, "between": between, "show": "np.loadtxt('given.csv') + data"})
    assert ("between" in notebook.runner.planner.plan("show")) is needed


def test_a_name_may_be_defined_again(drive):
    notebook = drive({"a": "x = 1", "b": "print(x)", "c": "x = 2", "d": "print(x)"})
    assert notebook.runner.dag().edges == [("a", "b", "x"), ("c", "d", "x")]
    assert notebook.runner.planner.plan("d") == ["c", "d"]


def test_after_may_name_a_later_cell_but_not_close_a_circle(drive):
    notebook = drive({"a": "# @after b\nprint('a')", "b": "print('b')"})
    assert list(notebook.run()) == ["b", "a"]
    notebook.edit("b", "# @after a")
    assert "wait for each other" in notebook.runner.dag().error


def test_a_syntax_error_stops_only_what_needs_that_cell(drive):
    notebook = drive({"broken": "\nrate = (", "uses": "print(rate)", "apart": "print('fine')"})
    (diagnostic,) = notebook.runner.state("broken").diagnostics
    assert (diagnostic.code, diagnostic.line) == ("syntax_error", 2)
    assert [result.outcome for result in notebook.run().values()] == ["error", "skipped", "ok"]
    assert notebook.statuses() == "error stale ready"


def test_a_replay_is_in_the_plan_and_one_with_outside_effects_needs_consent(drive):
    make = "open('made.txt', 'w').close()\nnumbers = (n for n in range(9))"
    notebook = drive({"make": make, "show": "print(next(numbers))"})
    notebook.run()
    assert notebook.runner.planner.plan("show") == ["show"]
    assert notebook.runner.planner.plan("show", "rerun") == ["make", "show"]
    refused = notebook.run("show", "rerun", approved=["show"])
    assert list(refused) == ["show"]
    assert "make must run again" in refused["show"].failure.message
    assert notebook.executed("show") == []
    assert notebook.executed("show", "rerun") == ["make", "show"]
    assert notebook.shown("show") == "0"


def test_force_runs_on_whatever_is_stored(drive):
    notebook = drive({"a": "x = 1", "b": "print(x)"})
    notebook.run()
    notebook.edit("a", "x = 2")
    assert notebook.run("b", "force")["b"].console("stdout") == "1\n"
    assert notebook.statuses() == "idle stale"


def test_slow_independent_cells_run_at_once(drive, monkeypatch):
    monkeypatch.setattr("strata.system.usable_cores", lambda: 2)
    slow = "import os, time\ntime.sleep(0.5)\nprint(size, os.getpid())"
    notebook = drive({"size": "size = 1", "one": slow, "two": slow}, pool_size=1)
    notebook.run()
    notebook.edit("size", "size = 2")
    assert notebook.executed() == ["size", "one", "two"]
    one, two = (notebook.shown(cell).split() for cell in ("one", "two"))
    assert one[0] == two[0] == "2"
    assert one[1] != two[1]


def test_an_early_run_is_dropped_when_a_cell_above_changes_its_input_after_all(drive, monkeypatch):
    monkeypatch.setattr("strata.system.usable_cores", lambda: 2)
    cells = {
        "make": "import time\nsize, data = 1, []\ndef grow(rows):\n    rows.append(0)",
        "one": "time.sleep(0.5)\nif size > 1:\n    grow(data)",
        "two": "time.sleep(0.5)\nprint(size, data)",
    }
    notebook = drive(cells, pool_size=1)
    notebook.run()
    notebook.edit("make", cells["make"].replace("= 1,", "= 2,"))
    notebook.run()
    assert notebook.shown("two") == "2 [0]"
