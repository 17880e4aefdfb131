"""Widget cells: controls whose values are runtime state."""

import pytest

from strata.languages.widget import current_values, read_controls
from strata.session.errors import SessionError
from tests.support.cli import Cli
from tests.support.folders import contents

CONTROLS = """\
rate = slider(0, 1, step=0.25, default=0.5)
count = number(default=3, min=1, max=9)
shape = dropdown(["round", "square", 4])
loud = checkbox()
label = text(default="é")
"""
SHOW = "print([rate, count, shape, loud, label])"


async def choose(nb, cell_id, **values):
    return await nb.session.controls.update(cell_id, values).task


async def test_values_reach_cells_as_typed_data_and_last_over_a_reopen(study):
    nb = await study({"w": CONTROLS, "show": SHOW}, w="widget")
    assert await nb.printed("show") == "[0.5, 3, 'round', False, 'é']"
    files = contents(nb.path / "cells"), (nb.path / "notebook.toml").read_bytes()
    text = "'\n!ls # %time"
    assert list(await choose(nb, "w", rate=1, count=4.0, shape=4.0, loud=True, label=text)) == ["w"]
    assert nb.status("show") == "stale"
    await nb.close()
    assert repr([1.0, 4, 4, True, text]) in Cli(nb.path)("run", ".").out
    assert files == (contents(nb.path / "cells"), (nb.path / "notebook.toml").read_bytes())


async def test_only_readers_of_a_changed_value_go_stale_and_going_back_is_free(study):
    nb = await study({"w": CONTROLS, "r": "print(rate)", "c": "print(count)"}, w="widget")
    await nb.session.runs.run_all()
    await choose(nb, "w", rate=0.25)
    assert (nb.status("r"), nb.status("c")) == ("stale", "ready")
    await choose(nb, "w", rate=0.5)
    assert nb.status("r") == "ready"


async def test_a_value_that_an_edit_rules_out_gives_way_to_the_default(study):
    nb = await study({"w": "n = slider(0, 10)", "show": "print(n)"}, w="widget")
    await choose(nb, "w", n=8)
    nb.edit("w", "n = slider(0, 5, default=2)")
    assert await nb.printed("show") == "2"


async def test_wrong_values_are_refused_and_change_nothing(study):
    nb = await study({"w": CONTROLS, "show": SHOW}, w="widget")
    wrong = [("rate", 2), ("rate", "1"), ("rate", float("nan")), ("count", True), ("shape", [])]
    for name, value in [*wrong, ("loud", 1), ("label", "x" * 100_001), ("other", 1)]:
        with pytest.raises(SessionError, match=name):
            await choose(nb, "w", **{"loud": True} | {name: value})
    with pytest.raises(SessionError, match="not a widget cell"):
        await choose(nb, "show")
    assert await nb.printed("show") == "[0.5, 3, 'round', False, 'é']"


async def test_a_live_cell_runs_its_cheap_dependants_only(study, models, monkeypatch):
    monkeypatch.setattr("strata.session.controls._CHEAP_MS", 1000)
    cells = {
        "w": "# @live\nn = slider(0, 9)\nextra = number()",
        "base": "k = 2",
        "cheap": "m = n * k",
        "next": "print(m)",
        "slow": "import time\ntime.sleep(1)\nlate = n",
        "below": "print(late + extra)",
        "ask": "Say {{ n }}",
        "apart": "print('apart')",
    }
    nb = await study(cells, w="widget", ask="prompt")
    await nb.printed("below")
    results = await choose(nb, "w", extra=1)
    assert sorted(results) == ["base", "below", "cheap", "next", "w"]
    results = await choose(nb, "w", n=4)
    assert sorted(results) == ["cheap", "next", "w"]
    assert results["next"].console("stdout") == "8\n"
    assert (nb.status("slow"), nb.status("below"), models.asked) == ("stale", "stale", [])


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("import os", "each line is NAME = CONTROL"),
        ("x = slider(0, open('f', 'w'))", "takes literals for min, max, step, default"),
        ("x = slider(0)", "takes literals"),
        ("x = slider(3, 1)", "min below max"),
        ("x = slider(0, 1, step=0)", "a step above 0"),
        ("x = number(default=5, max=2)", "a number from"),
        ("x = dropdown([])", "a list of strings or numbers"),
        ("x = dropdown(['a'], default='b')", "one of its options"),
        ("ok = checkbox()", "has a control already"),
        ("x = slider(", "never closed"),
    ],
)
def test_a_bad_line_is_a_diagnostic(line, advice):
    (fault,) = read_controls(f"ok = text()\n{line}")[1]
    assert (fault.line, fault.severity) == (2, "error")
    assert advice in fault.message


def test_defaults_lie_within_the_limits():
    controls, _ = read_controls("a = slider(0, 1)\nb = number(min=5)\nc = slider(-4, 4)")
    assert current_values(controls, {}) == {"a": 0.0, "b": 5, "c": -4}
    assert [controls[name].params["step"] for name in "ac"] == [0.01, 1]


async def test_an_update_over_the_socket_reaches_every_client(served):
    nb = await served({"w": "# @live\nn = slider(0, 9)", "show": "print(n)"}, w="widget")
    params = {"min": 0, "max": 9, "step": 1}
    described = {"name": "n", "kind": "slider", "params": params, "default": 0}
    assert (await nb.cell("w"))["widget"] == {"descriptors": [described], "values": {"n": 0}}
    assert "widget" not in await nb.cell("show")
    sender, other = await nb.connect(), await nb.connect()
    sender.send("widget_update", cell_id="w", values={"n": 7})
    assert (await other.expect("dag_update"))["cells"][0]["widget"]["values"] == {"n": 7}
    assert (await other.expect("cell_output", cell_id="show"))["stdout"] == "7\n"
    assert (await nb.cell("w"))["widget"]["values"] == {"n": 7}
    await sender.expect("run_finished")
    sender.send("widget_update", cell_id="w", values={"n": 70})
    assert (await sender.expect("error"))["cell_id"] == "w"
