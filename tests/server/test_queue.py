"""Background runs: the server's queue, and what outlasts its clients."""

import asyncio
import itertools

import pytest

from strata.session import open_document
from strata.session.watching.watcher import SessionWatcher
from tests.support.api import until
from tests.support.server import by_id, ok

ids = map("r{}".format, itertools.count())


async def queue(ws, kind="cell_execute", **payload):
    """Ask for a background run, and return its id once the server has it."""
    ws.send(kind, background=True, request_id=(request_id := next(ids)), **payload)
    while True:
        view = await ws.expect("run_queue")
        if request_id in [run["request_id"] for run in (view["current"], *view["waiting"]) if run]:
            return request_id


async def start(nb, gate, cell_id="slow"):
    ws = await nb.connect()
    await queue(ws, cell_id=cell_id)
    await asyncio.to_thread(gate.await_entry)
    return ws


async def statuses(nb):
    await until(lambda: not nb.session.queue.is_busy)
    return {cell_id: cell["status"] for cell_id, cell in by_id(await nb.get("/cells")).items()}


async def waiting(nb):
    return [run["cell_id"] for run in (await nb.get("/queue"))["waiting"]]


async def test_a_run_and_the_cell_behind_it_outlast_clients_and_the_sessions_lifetime(serve, gate):
    api = serve(notebook_grace_seconds=0)
    nb = await api.notebook({"slow": gate.source + "model = 7", "save": "print(model)"})
    heard = []
    nb.session.events.subscribe(lambda event: heard.append(type(event).__name__))
    ws = await start(nb, gate)
    await queue(ws, cell_id="save")
    ws.connection.close()
    await until(lambda: "Abandoned" in heard)
    nb.session.document.last_used = -(10**9)
    await api.context.registry.sweep()
    gate.release()
    assert await statuses(nb) == {"slow": "ready", "save": "ready"}
    assert (await nb.cell("save"))["console_stdout"] == "7\n"


async def test_a_client_without_the_flag_is_refused_and_told_why_its_run_ended(serve, gate):
    nb = await serve(notebook_grace_seconds=0).notebook({"slow": gate.source, "b": "1"})
    ws = await nb.connect()
    ws.send("cell_execute", cell_id="slow")
    await asyncio.to_thread(gate.await_entry)
    ws.send("cell_execute", cell_id="b")
    await ws.expect("error", code="notebook_busy")
    assert not ws.seen("run_queue")
    ws.connection.close()
    assert await statuses(nb) == {"slow": "idle", "b": "idle"}
    reason = "It was stopped because no client was connected for 0 s."
    assert (await nb.cell("slow"))["interruption"]["reason"] == reason
    assert (await nb.get("/queue"))["last_ending"]["reason"] == reason


async def test_there_is_no_timeout_unless_one_is_set(serve):
    nb = await serve().notebook({"a": "1", "b": "# @timeout 5\n2"})
    executor = nb.session.runner._executor
    assert [executor.inputs.before(cell).request.timeout for cell in "ab"] == [None, 5]


@pytest.mark.parametrize("how", ["frame", "route", "cancel", "delete", "disk"])
async def test_any_client_takes_a_cell_off_the_queue_and_the_rest_run(serve, gate, how):
    nb = await serve().notebook({"slow": gate.source, "b": "print(1)", "c": "print(2)"})
    ws, other = await start(nb, gate), await nb.connect()
    for cell_id in "bc":
        ws.send("cell_execute_force", cell_id=cell_id, background=True, request_id=cell_id)
    await ws.sync()
    shown = (await other.sync())["run_queue"]
    assert [run["cell_id"] for run in (shown["current"], *shown["waiting"])] == ["slow", "b", "c"]
    if how == "frame":
        other.send("run_dequeue", request_id="b")
        await other.sync()
    elif how == "disk":
        manifest = nb.path / "notebook.toml"
        parts = manifest.read_text().split("[[cells]]")
        manifest.write_text("[[cells]]".join(part for part in parts if '"b"' not in part))
        await other.sync()
    else:
        routes = {"route": "/queue/b", "cancel": "/cells/b/cancel", "delete": "/cells/b"}
        ok(await nb.request("POST" if how == "cancel" else "DELETE", routes[how]))
    assert await waiting(nb) == ["c"]
    gate.release()
    found = await statuses(nb)
    assert (found["c"], found.get("b", "idle")) == ("ready", "idle")


async def test_a_failure_drops_its_owners_runs_and_those_that_need_it(serve, gate):
    cells = {"own": "1", "other": "2", "slow": "x = 1\n" + gate.source + "1 / 0", "uses": "x"}
    nb = await serve().notebook(cells)
    for cell_id in ("own", "other"):
        await nb.run(cell_id)
    ws, agent = await start(nb, gate), await nb.connect()
    agent.send("cell_focus", author="agent")
    await queue(ws, "cell_execute_rerun", cell_id="own")
    await queue(agent, cell_id="uses")
    await queue(agent, "cell_execute_rerun", cell_id="other")
    gate.release()
    ending = (await ws.expect("run_queue", current=None))["last_ending"]
    assert (ending["outcome"], ending["cell_id"]) == ("failed", "slow")
    assert [run["cell_id"] for run in ending["not_run"]] == ["own", "uses"]
    await ws.expect("run_finished", cell_ids=["other"])


async def test_the_prompt_comes_when_a_cell_is_queued_and_leaves_out_what_runs_anyway(serve, gate):
    nb = await serve().notebook({"slow": gate.source + "m = 1", "p": "n = 2", "z": "print(m + n)"})
    ws = await start(nb, gate)
    ws.send("cell_execute", cell_id="z", background=True)
    prompt = await ws.expect("cascade_prompt", cells_to_run=["p", "z"])
    await queue(ws, "cell_execute_cascade", cell_id="z", plan_id=prompt["plan_id"])
    gate.release()
    assert set((await statuses(nb)).values()) == {"ready"}


async def test_a_route_waits_its_turn_and_equal_requests_share_one_run(serve, gate, tally):
    nb = await serve().notebook({"b": tally.source + "print('b')", "slow": gate.source})
    await start(nb, gate)
    query = {"background": "true", "mode": "rerun"}
    calls = [nb.request("POST", "/cells/b/execute", params=query) for _ in range(2)]
    replies = asyncio.gather(*calls)
    await until(lambda: nb.session.queue.waiting)
    assert (await nb.request("POST", "/cells/b/execute")).status_code == 409
    assert await waiting(nb) == ["b"]
    gate.release()
    assert [ok(reply)["stdout"] for reply in await replies] == ["b\n", "b\n"]
    assert tally.count == 1


async def test_the_queue_waits_while_the_files_are_unusable(serve, gate):
    nb = await serve().notebook({"slow": gate.source + "m = 1", "b": "print(m)"})
    ws = await start(nb, gate)
    await queue(ws, cell_id="b")
    manifest = nb.path / "notebook.toml"
    good = manifest.read_text()
    manifest.write_text("<<<<<<< ours\n" + good)
    gate.release()
    await ws.expect("run_finished")
    assert await waiting(nb) == ["b"]
    manifest.write_text(good)
    assert (await statuses(nb))["b"] == "ready"


async def test_stop_empties_the_queue_and_says_what_did_not_run(serve, gate):
    nb = await serve().notebook({"slow": gate.source + "m = 1", "b": "print(m)"})
    ws = await start(nb, gate)
    await queue(ws, cell_id="b")
    ws.send("notebook_interrupt")
    ending = (await ws.expect("run_queue", current=None))["last_ending"]
    assert (ending["outcome"], [run["cell_id"] for run in ending["not_run"]]) == ("stopped", ["b"])
    assert await statuses(nb) == {"slow": "idle", "b": "idle"}


@pytest.mark.parametrize("by_cell", [False, True])
async def test_a_cell_taken_off_the_queue_is_not_run_for_those_behind_it(serve, gate, by_cell):
    cells = {"slow": gate.source, "send": "sent = 1", "log": "n = sent", "show": "n", "other": "2"}
    nb = await serve().notebook(cells)
    ws = await start(nb, gate)
    send, *_ = [await queue(ws, cell_id=cell_id) for cell_id in list(cells)[1:]]
    ws.send("cell_cancel", cell_id="send") if by_cell else ws.send("run_dequeue", request_id=send)
    await ws.expect("run_queue")
    assert await waiting(nb) == ["other"]
    gate.release()
    assert [c for c, status in (await statuses(nb)).items() if status == "ready"] == [
        "slow",
        "other",
    ]


async def test_a_queued_run_reads_the_notebook_once_when_its_turn_comes(serve, gate, monkeypatch):
    nb = await serve().notebook({"slow": gate.source, "b": "print(1)"})
    ws = await start(nb, gate)
    await queue(ws, cell_id="b")
    await nb.session.feature(SessionWatcher).close()
    (nb.path / "cells" / "b.py").write_text("print(2)")
    loads, load = [], open_document.load_confined
    monkeypatch.setattr(open_document, "load_confined", lambda *a: loads.append(a) or load(*a))
    gate.release()
    assert (await ws.expect("cell_output", cell_id="b"))["stdout"] == "2\n"
    assert len(loads) == 1
