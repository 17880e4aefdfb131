"""Frames beyond those that the conformance tests cover, and clients that misbehave."""

import asyncio
import base64
import os

import pytest
from tornado.tcpclient import TCPClient

from strata.notebook import locking
from tests.support.api import until
from tests.support.editors import commit_all
from tests.support.server import by_id

WRONG_FRAMES = [
    "not json",
    "[]",
    "{}",
    '{"type": 3}',
    '{"type": "presence"}',
    '{"type": "cell_execute"}',
    '{"type": "cell_execute", "payload": []}',
    '{"type": "cell_focus", "payload": {"cell_id": "nobody"}}',
    '{"type": "cell_cancel", "payload": {"cell_id": "nobody"}}',
    '{"type": "impact_preview_request", "payload": {"cell_id": "nobody"}}',
    '{"type": "cell_source_update", "payload": {"cell_id": "a", "source": "\\ud800"}}',
    '{"type": "cell_execute_cascade", "payload": {"cell_id": "a", "plan_id": "old"}}',
    '{"type": "input_reply", "payload": {"cell_id": "a", "value": "unasked"}}',
    '{"type": "variant_set_active", "payload": {"group": "none", "name": "x"}}',
    '{"type": "dependency_add", "payload": {"package": "--upgrade"}}',
]


async def test_a_wrong_frame_gets_a_plain_error_and_the_socket_stays(serve):
    ws = await (await serve().notebook({"a": "x = 1"})).connect()
    for frame in WRONG_FRAMES:
        ws.connection.write_message(frame)
        failure = await ws.expect("error")
        assert "code" not in failure, frame
        assert "see its log" not in failure["error"], frame
    assert by_id(await ws.sync())["a"]["source"] == "x = 1"


async def test_a_run_is_framed_by_started_and_finished(serve):
    ws = await (await serve().notebook({"a": "print(1)\n2"})).connect()
    ws.send("cell_execute", cell_id="a")
    finished = await ws.expect("run_finished")
    assert finished == {"success": True, "cancelled": False, "cell_ids": ["a"]}
    assert [frame["type"] for frame in ws.frames[1:]] == [
        *("run_started", "cell_status", "cell_console", "cell_display"),
        *("cell_output", "cell_status", "run_finished"),
    ]
    order = [{"kind": "stdout", "length": 2}, {"kind": "display", "index": 0}]
    assert ws.seen("cell_output")[0]["output_order"] == order


async def test_the_notebook_is_free_as_soon_as_a_cell_is_ready(serve):
    ws = await (await serve().notebook({"a": ""})).connect()
    for number in range(30):
        ws.send("cell_source_update", cell_id="a", source=f"print({number})")
        ws.send("cell_execute", cell_id="a")
        assert (await ws.expect("cell_output"))["stdout"] == f"{number}\n"
        await ws.expect("cell_status", status="ready")


async def test_an_edit_sends_statuses_only_for_the_cells_it_changes(serve):
    nb = await serve().notebook({"a": "x = 1", "b": "x + 1", "apart": "y = 1"})
    editor, other = await nb.connect(), await nb.connect()
    editor.send("notebook_run_all")
    await editor.expect("run_finished")
    editor.frames.clear()
    editor.send("cell_source_update", cell_id="a", source="# @name first\nx = 2")
    await editor.sync()
    statuses = [(each["cell_id"], each["status"]) for each in editor.seen("cell_status")]
    assert statuses == [("a", "idle"), ("b", "stale")]
    own = by_id(editor.seen("dag_update")[0])["a"]
    assert (own["source"], own["annotations"]["name"]) == (None, "first")
    assert by_id(await other.expect("dag_update"))["a"]["source"].endswith("x = 2")


async def test_undoing_an_edit_brings_the_old_result_back(serve):
    nb = await serve().notebook({"a": "print('old')"})
    ws = await nb.connect()
    await nb.run("a")
    await nb.put("/cells/a", source="print('new')")
    await nb.run("a")
    await ws.sync()
    ws.send("cell_source_update", cell_id="a", source="print('old')")
    assert (await ws.expect("cell_restored"))["cell"]["console_stdout"] == "old\n"
    await ws.expect("cell_status", cell_id="a", status="ready")


async def test_input_is_asked_again_after_a_reconnect_and_fails_without_a_socket(serve):
    nb = await serve().notebook({"a": "print('so far')\nprint('hello', input('Name? '))"})
    headless = await nb.run("a")
    assert (headless["status"], "input" in headless["error"]) == ("error", True)
    first = await nb.connect()
    first.send("cell_execute", cell_id="a")
    await first.expect("input_request", cell_id="a", prompt="Name? ", password=False)
    first.connection.close()
    second = await nb.connect()
    state = await second.sync()
    assert (state["running_cell_ids"], state["cells"][0]["console_stdout"]) == (["a"], "so far\n")
    await second.expect("input_request", cell_id="a")
    second.send("input_reply", cell_id="a", value="Ada")
    assert (await second.expect("cell_output"))["stdout"].endswith("hello Ada\n")


async def test_cancel_stops_run_all_even_in_input(serve):
    nb = await serve().notebook({"a": "input()", "b": "print('never')"})
    ws = await nb.connect()
    ws.send("notebook_run_all")
    await ws.expect("input_request")
    ws.send("notebook_cancel")
    await ws.expect("run_finished", success=False, cancelled=True)
    assert ws.seen("cell_error") == ws.seen("cell_output") == []
    assert [cell["status"] for cell in (await ws.sync())["cells"]] == ["idle", "idle"]


async def test_a_cascade_that_fails_leaves_the_rest_stale_without_final_progress(serve):
    ws = await (await serve().notebook({"a": "x = 1 / 0", "b": "print(x)"})).connect()
    ws.send("cell_execute_rerun", cell_id="b")
    await ws.expect("cell_error", cell_id="a")
    await ws.expect("cell_status", cell_id="b", status="stale")
    await ws.expect("run_finished", success=False, cancelled=False)
    assert [each["completed"] for each in ws.seen("cascade_progress")] == [0]


async def test_run_stale_impact_and_profiling(serve):
    nb = await serve().notebook({"a": "x = 1", "b": "y = x + 1", "c": "print(y)", "apart": "1"})
    ws = await nb.connect()
    ws.send("impact_preview_request", cell_id="b")
    upstream = (await ws.expect("impact_preview"))["upstream"]
    assert [(each["cell_name"], each["reason"]) for each in upstream] == [
        ("x", "missing"),
        ("y", "target"),
    ]
    ws.send("notebook_run_all")
    await ws.expect("run_finished")
    ws.send("impact_preview_request", cell_id="a")
    impact = await ws.expect("impact_preview", upstream=[])
    assert [each["cell_id"] for each in impact["downstream"]] == ["b", "c"]
    ws.send("cell_source_update", cell_id="b", source="y = x + 2")
    ws.send("notebook_run_stale")
    await ws.expect("run_finished", cell_ids=["b", "c"])
    await nb.run("a")
    ws.send("profiling_request")
    summary = await ws.expect("profiling_summary", cache_hits=1, cache_misses=6)
    assert [each["execution_count"] for each in summary["cell_profiles"]] == [2, 2, 2, 1]
    assert summary["total_artifact_bytes"] > 0


@pytest.mark.parametrize("finishes", [False, True])
async def test_a_setting_lets_an_abandoned_run_finish(serve, gate, finishes):
    api = serve(notebook_grace_seconds=0, notebook_finish_abandoned_runs=finishes)
    nb = await api.notebook({"a": "print('in', flush=True)\n" + gate.source})
    heard = []
    nb.session.events.subscribe(lambda event: heard.append(type(event).__name__))
    ws = await nb.connect()
    ws.send("cell_execute", cell_id="a")
    await ws.expect("cell_console")
    ws.connection.close()
    await until(lambda: "Abandoned" in heard)
    if finishes:
        gate.release()
    await until(lambda: "RunFinished" in heard)
    assert (await nb.cell("a"))["status"] == ("ready" if finishes else "idle")


async def test_a_client_that_stops_reading_is_dropped_and_slows_nobody(serve, monkeypatch):
    monkeypatch.setattr("strata.server.socket.MAX_UNSENT_BYTES", 2**20)
    nb = await serve().notebook({"a": ""})
    stalled = await TCPClient().connect("127.0.0.1", nb.api.port)
    await stalled.write(
        f"GET /v1/notebooks/ws/{nb.id} HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
        f"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        f"Sec-WebSocket-Key: {base64.b64encode(os.urandom(16)).decode()}\r\n\r\n".encode()
    )
    await stalled.read_until(b"\r\n\r\n")
    connections = nb.api.context.broadcasters[nb.id].connections
    stalled.io_loop.remove_handler(stalled.socket)  # So that not even Tornado reads ahead.
    ws = await nb.connect()
    assert len(connections) == 2
    for number in range(200):
        ws.send("cell_source_update", cell_id="a", source=f"#{number}" + "." * 500_000)
        await ws.expect("dag_update")
        if len(connections) == 1:
            break
    assert (len(connections), nb.api.context.metrics.sockets_dropped) == (1, 1)
    stalled.close()


async def test_a_cycle_is_reported_as_it_comes_and_goes(serve):
    ws = await (await serve().notebook({"a": "x = 1", "b": "y = x"})).connect()
    ws.send("cell_source_update", cell_id="a", source="# @after b\nx = 1")
    assert (await ws.expect("notebook_diagnostics"))["diagnostics"]
    ws.send("cell_source_update", cell_id="a", source="x = 1")
    await ws.expect("notebook_diagnostics", diagnostics=[])


async def test_frames_keep_their_order_across_a_save(serve):
    cells = {"a": "# @variant m one\nx = 1", "b": "# @variant m two\nx = 2", "c": "print(x)"}
    ws = await (await serve().notebook(cells)).connect()
    for _ in range(2):  # The second changes nothing, and is answered all the same.
        ws.send("variant_set_active", group="m", name="two")
        ws.send("cell_execute_rerun", cell_id="c")
        await ws.expect("dag_update", topological_order=["b", "c"])
        await ws.expect("cell_output", cell_id="c", stdout="2\n")
        await ws.expect("run_finished")


async def test_stop_works_during_an_endless_print(serve):
    ws = await (await serve().notebook({"a": "while True: print('again' * 20)"})).connect()
    ws.send("cell_execute", cell_id="a")
    await ws.expect("cell_console")
    ws.send("cell_cancel", cell_id="a")
    await ws.expect("run_finished", cancelled=True)


async def test_a_run_that_follows_an_edit_needs_that_edit_to_be_saved(serve):
    ws = await (await serve().notebook({"a": "print('old')"})).connect()
    ws.send("cell_source_update", cell_id="a", source="print('new')", base_hash="another")
    ws.send("cell_execute", cell_id="a", if_source="print('new')")
    assert (await ws.expect("error"))["code"] == "cell_conflict"
    assert (await ws.expect("error"))["error"].startswith("Not run")
    ws.send("cell_source_update", cell_id="a", source="print('new')\r\n")
    ws.send("cell_execute", cell_id="a", if_source="print('new')\r\n")
    assert (await ws.expect("cell_output"))["stdout"] == "new\n"


async def test_an_edit_that_must_wait_for_the_folders_lock_is_saved_before_its_run(serve):
    nb = await serve().notebook({"a": "print(1)"})
    ws = await nb.connect()
    with locking.locked(nb.path):
        ws.send("cell_source_update", cell_id="a", source="print(2)")
        ws.send("cell_execute", cell_id="a")
        await until(lambda: nb.session.document.is_saving)
    assert (await ws.expect("cell_output"))["stdout"] == "2\n"


async def test_a_quick_edit_and_run_outside_git_hand_nothing_to_a_thread(serve, monkeypatch):
    nb = await serve().notebook({"a": "print(1)"})
    await nb.run("a")
    ws, handed, to_thread = await nb.connect(), [], asyncio.to_thread

    def spy(work, *arguments, **options):
        handed.append(getattr(work, "__module__", None))
        return to_thread(work, *arguments, **options)

    monkeypatch.setattr(asyncio, "to_thread", spy)
    ws.send("cell_source_update", cell_id="a", source="print(2)")
    ws.send("cell_execute", cell_id="a")
    await ws.expect("run_finished")
    assert not {"strata.session.cells", "strata.environments.work_tree"}.intersection(handed)
    commit_all(nb.path)
    ws.send("cell_execute_rerun", cell_id="a")
    await ws.expect("run_finished")
    assert "strata.environments.work_tree" in handed
