"""What a cell had done when it was stopped or failed: Inspect, the debugger and Keep."""

import asyncio
import json

import pytest

from tests.support.api import OpenNotebook, until
from tests.support.cli import Cli
from tests.support.server import ok

STUDY = """\
import os, time
trials = []
for n in range(20):
    while n == 12 and not os.environ.get('GO_ON') and not os.path.exists('go'):
        print('twelve', flush=True)
        time.sleep(60)
    trials.append(n * seed)
"""
CELLS = {"seed": "seed = 2", "study": STUDY, "count": "n = len(trials)", "show": "print(n)"}
CATCHES = """\
import time
epochs = 3
try:
    print('go', flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    {}
"""
FAILS = """\
def fit(rate):
    steps = [1, 2, 3]
    return steps[rate]
table.append('touched')
model = 'trained'
lazy = (n for n in [4, 5])
fit(7)
"""


async def stop(nb, cell_id, how="notebook_interrupt", background=True):
    ws = await nb.connect()
    ws.send("notebook_run_all", background=background)
    await ws.expect("cell_console", cell_id=cell_id)
    ws.send(how, cell_id=cell_id)
    await ws.expect("run_finished")
    return ws


async def reopen(nb):
    await nb.post("/close")
    opened = ok(await nb.api.request("POST", "/open", {"path": str(nb.path)}))
    return OpenNotebook(nb.api, nb.path, opened, None)


async def evaluate(ws, cell_id, expr, **where):
    ws.send("inspect_open", cell_id=cell_id, **where)
    ws.send("inspect_eval", cell_id=cell_id, expr=expr, **where)
    answer = await ws.expect("inspect_result", action="eval")
    return answer.get("result", answer.get("error"))


async def marks(nb):
    return {c["id"]: c.get("partial", c["status"]) for c in (await nb.get("/cells"))["cells"]}


@pytest.mark.parametrize("restart_first", [False, True])
async def test_a_stopped_study_keeps_its_trials_through_a_restart(serve, restart_first):
    nb = await serve().notebook(CELLS)
    await stop(nb, "study")
    nb = await reopen(nb) if restart_first else nb
    stopped = await nb.cell("study")
    assert (stopped["status"], stopped["interruption"]["can_keep"]) == ("idle", True)
    assert (
        await evaluate(await nb.connect(), "study", "len(trials), seed", at="failure") == "(12, 2)"
    )
    await nb.post("/cells/study/keep")
    nb = await reopen(nb)
    assert (await nb.run("show"))["stdout"] == "12\n"
    assert await marks(nb) == {"seed": "ready", "study": True, "count": True, "show": True}
    assert nb.session.runs.stats.executions["study"] == 0
    export = await nb.request("GET", "/export", params={"fmt": "markdown"})
    assert export.text.count("Partial: ") == 3


async def test_a_partial_result_does_not_satisfy_strata_run_even_if_cached_forever(serve):
    nb = await serve().notebook(CELLS | {"study": "# @cache forever\n" + STUDY})
    await stop(nb, "study")
    cli = Cli(nb.path)
    await asyncio.to_thread(cli, "cell", "keep", ".", "study")
    assert "partial" in (await asyncio.to_thread(cli, "status", ".", "--format", "human")).out
    done = await asyncio.to_thread(cli, "run", ".", "--format", "json", GO_ON="1")
    assert done.json["cells"][-1]["stdout"] == "20\n"


async def test_the_mark_goes_when_the_whole_run_gives_the_same_values(serve):
    nb = await serve().notebook({"a": "x = 1\n" + STUDY.replace("seed", "1"), "b": "print(x)"})
    await stop(nb, "a")
    await nb.post("/cells/a/keep")
    await nb.run("b")
    assert await marks(nb) == {"a": True, "b": True}
    (nb.path / "go").touch()
    await nb.run("a")
    assert await marks(nb) == {"a": "ready", "b": "ready"}


async def test_an_unstored_partial_value_never_passes_for_the_whole_one(serve):
    cells = {"a": CATCHES.format("pass") + "lazy = (n for n in [epochs])", "b": "print(list(lazy))"}
    nb = await serve().notebook(cells)
    hashes = []
    for _ in range(2):
        await stop(nb, "a")
        hashes.append(nb.session.runner.stored_runs.last_success("a").writes["lazy"])
    assert hashes[0] != hashes[1]


async def test_a_kept_cell_is_not_run_again_for_a_lost_value_without_consent(serve):
    source = "lazy = (n for n in [4])\n" + STUDY
    nb = await serve().notebook({"seed": "seed = 2", "study": source, "b": "print(list(lazy))"})
    await stop(nb, "study")
    await nb.post("/cells/study/keep")
    nb = await reopen(nb)
    assert "discards what was kept when it was stopped" in (await nb.run("b"))["error"]
    assert (await nb.cell("study"))["run_discards"] == "what was kept when it was stopped"


async def test_the_stopped_state_outlasts_other_runs_and_an_earlier_result(serve):
    nb = await serve().notebook(CELLS | {"study": "trials = []", "other": "1"})
    await nb.run("study")
    await nb.put("/cells/study", source=STUDY)
    await stop(nb, "study")
    await nb.run("other")
    nb = await reopen(nb)
    await nb.post("/cells/study/keep")
    assert (await nb.run("show"))["stdout"] == "12\n"


@pytest.mark.parametrize(("pauses", "expected"), [((0, 0.7), "idle"), ((0.7, 0), True)])
async def test_of_a_kept_run_and_a_later_stopped_one_the_longer_stays(serve, pauses, expected):
    nb = await serve().notebook({"a": "import time\nx = 1\nprint(flush=True)\ntime.sleep(60)"})
    for number, pause in enumerate(pauses):
        ws = await nb.connect()
        ws.send("cell_execute", cell_id="a", background=True)
        await ws.expect("cell_console")
        await asyncio.sleep(pause)
        ws.send("notebook_interrupt")
        await ws.expect("run_finished")
        if number == 0:
            await nb.post("/cells/a/keep")
    nb = await reopen(nb)
    assert await marks(nb) == {"a": expected}
    assert expected is True or (await nb.cell("a"))["interruption"]["can_keep"]


async def test_keep_is_refused_once_the_inputs_have_changed(serve):
    nb = await serve().notebook(CELLS)
    await stop(nb, "study")
    await nb.put("/cells/seed", source="seed = 3")
    await nb.run("seed")
    for cell_id in ("study", "seed", "show"):
        assert "nothing to keep" in (await nb.request("POST", f"/cells/{cell_id}/keep")).text


async def test_a_timeout_can_be_kept(serve):
    nb = await serve().notebook(CELLS | {"study": "# @timeout 0.5\n" + STUDY})
    assert (await nb.run("study"))["error_code"] == "timeout"
    await nb.post("/cells/study/keep")
    assert (await nb.run("show"))["stdout"] == "12\n"


@pytest.mark.parametrize(
    ("how", "background", "handler", "expected"),
    [
        ("notebook_interrupt", True, "time.sleep(2.5)", True),  # Longer than a cancel waits.
        ("cell_cancel", True, "pass", True),
        ("cell_cancel", False, "pass", "idle"),
    ],
)
async def test_a_cell_that_catches_the_interrupt(serve, how, background, handler, expected):
    nb = await serve().notebook({"a": CATCHES.format(handler), "b": "epochs"})
    await stop(nb, "a", how, background)
    assert await marks(nb) == {"a": expected, "b": "idle"}


async def test_a_cancel_after_an_interrupt_kills_a_cell_that_ignores_both(serve):
    deaf = (
        "import signal, time\nsignal.signal(2, signal.SIG_IGN)\nprint(flush=True)\ntime.sleep(60)"
    )
    ws = await (await serve().notebook({"a": deaf})).connect()
    ws.send("cell_execute", cell_id="a", background=True)
    await ws.expect("cell_console")
    ws.send("notebook_interrupt")
    await ws.expect("run_queue", is_stopping=True)
    ws.send("notebook_cancel")
    stopped = (await ws.expect("cell_status", status="idle"))["interruption"]
    assert not stopped["can_keep"] and stopped["duration_ms"] > 1000


SLOW_TO_STORE = """\
import os, time
class Big:
    def __init__(self, seconds):
        self.seconds = seconds
    def __getstate__(self):
        if not os.path.exists('storing'):
            os.mkdir('storing')
            time.sleep(self.seconds)
        return vars(self)
"""


async def test_a_cancel_waits_for_the_state_to_be_stored(serve):
    source = "import big, time\nvalue = big.Big(2.3)\nprint(flush=True)\ntime.sleep(60)"
    nb = await serve().notebook({"a": source})
    (nb.path / "big.py").write_text(SLOW_TO_STORE)
    await stop(nb, "a", "cell_cancel")
    assert (await nb.cell("a"))["interruption"]["can_keep"] and (nb.path / "storing").exists()


async def test_a_stop_that_comes_while_a_finished_cell_is_stored_loses_nothing(serve):
    nb = await serve().notebook({"a": "import big\nvalue = big.Big(0.8)"})
    (nb.path / "big.py").write_text(SLOW_TO_STORE)
    ws = await nb.connect()
    ws.send("cell_execute", cell_id="a", background=True)
    await until((nb.path / "storing").exists)
    ws.send("notebook_interrupt")
    await ws.expect("run_finished", cancelled=True)
    assert await marks(nb) == {"a": "ready"}


async def test_a_partial_result_and_what_follows_from_it_are_not_shared(serve, tmp_path):
    nb = await serve(notebook_shared_cache=str(tmp_path / "shared")).notebook(CELLS)
    await stop(nb, "study")
    await nb.post("/cells/study/keep")
    await nb.run("show")
    await nb.post("/close")
    files = (path for path in (tmp_path / "shared").rglob("*") if path.is_file())
    assert [json.loads(json.loads(path.read_text())["trace"])["cell"] for path in files] == ["seed"]


@pytest.mark.parametrize("others_ran", [False, True])
async def test_the_debugger_has_the_frames_and_changes_no_result(serve, others_ran):
    cells = {"data": "table = []", "a": FAILS, "other": "model = 0", "b": "print(table)"}
    nb = await serve().notebook(cells)
    await nb.run("a")
    if others_ran:
        await nb.run("other")
    ws = await nb.connect()
    ws.send("inspect_open", cell_id="a", at="frames")
    opened = await ws.expect("inspect_result", ok=True)
    stack = [(each["function"], each["line"], each["code"]) for each in opened["frames"]]
    assert stack == [("<module>", 7, "fit(7)"), ("fit", 3, "return steps[rate]")]
    assert (opened["frame"], opened["variables"]) == (1, {"rate": "7", "steps": "[1, 2, 3]"})
    assert await evaluate(ws, "a", "[s * rate for s in steps]", at="frames") == "[7, 14, 21]"
    assert "NameError" in await evaluate(ws, "a", "steps", at="frames", frame=0)
    code = "table.append('debugged')\nmodel, next(lazy)"
    assert await evaluate(ws, "a", code, at="frames", frame=0) == "('trained', 4)"
    assert "0 to 1" in await evaluate(ws, "a", "1", at="frames", frame=5)
    assert (await nb.run("b"))["stdout"] == "['touched']\n"
    assert "no longer has the frames" in await evaluate(ws, "a", "rate", at="frames")
    assert await evaluate(ws, "a", "model", at="failure") == "'trained'"


async def test_the_state_at_an_error_outlasts_an_edit_and_a_restart(serve):
    nb = await serve().notebook({"data": "table = []", "a": "display('plot')\n" + FAILS})
    await nb.run("a")
    nb = await reopen(nb)
    assert (await nb.cell("a"))["displays_before_failure"][0]["preview"] == "plot"
    await nb.put("/cells/a", source="pass")
    ws = await nb.connect()
    assert await evaluate(ws, "a", "model, table", at="failure") == "('trained', ['touched'])"
    assert "Left out: lazy" in ws.seen("inspect_result")[-1]["stdout"]
    assert "no variables" in await evaluate(ws, "data", "1", at="failure")
