"""Running cells: results, cache, cascade, run-all, busy states, cancel and inspect."""

from tests.support.server import by_id, eventually


def test_a_run_is_broadcast_as_running_then_output_then_ready(nb):
    cell = nb.add("import sys\nprint('out')\nprint('err', file=sys.stderr)\n6 * 7")
    watcher, runner = nb.connect(), nb.connect()
    runner.send("cell_execute", cell_id=cell)
    for ws in (runner, watcher):
        ws.expect("cell_status", cell_id=cell, status="running")
        output = ws.expect("cell_output", cell_id=cell, cache_hit=False)
        ws.expect("cell_status", cell_id=cell, status="ready")
        assert (output["stdout"], output["stderr"]) == ("out\n", "err\n")
        assert output["displays"][-1]["preview"] == output["display"]["preview"] == 42
        chunks = ws.seen("cell_console", cell_id=cell, stream="stdout")
        assert "".join(chunk["text"] for chunk in chunks) == "out\n"


def test_a_failure_is_broadcast_and_kept_in_the_snapshot(nb):
    cell = nb.add("print('before')\nraise ValueError('it broke')")
    ws = nb.connect()
    ws.send("cell_execute", cell_id=cell)
    failure = ws.expect("cell_error", cell_id=cell)
    ws.expect("cell_status", cell_id=cell, status="error")
    assert "it broke" in failure["error"]
    assert failure["stdout"] == "before\n"
    snapshot = by_id(ws.sync())[cell]
    assert snapshot["status"] == "error"
    assert "it broke" in snapshot["error"]


def test_an_unchanged_cell_is_a_cache_hit_until_rerun(nb, tally):
    cell = nb.add(tally.source + "cached = 1\nprint('said once')")
    nb.add("print(cached)")
    assert nb.run(cell)["cache_hit"] is False
    ws = nb.connect()
    ws.send("cell_execute", cell_id=cell)
    assert ws.expect("cell_output", cell_id=cell, cache_hit=True)["stdout"] == "said once\n"
    ws.expect("cell_status", cell_id=cell, status="ready")
    assert tally.count == 1
    assert nb.run(cell, mode="rerun")["cache_hit"] is False
    assert tally.count == 2


def test_upstreams_that_are_not_ready_prompt_for_a_cascade(nb, tally):
    sources = (tally.source + "seed = 2", "doubled = seed * 2", "print(doubled)")
    cells = [nb.add(source) for source in sources]
    ws = nb.connect()
    ws.send("cell_execute", cell_id=cells[-1])
    prompt = ws.expect("cascade_prompt", cell_id=cells[-1], cells_to_run=cells)
    assert tally.count == 0
    ws.send("cell_execute_cascade", cell_id=cells[-1], plan_id=prompt["plan_id"])
    for done, cell in enumerate(cells):
        progress = {"current_cell_id": cell, "completed": done, "total": 3}
        ws.expect("cascade_progress", plan_id=prompt["plan_id"], **progress)
        output = ws.expect("cell_output", cell_id=cell)
        ws.expect("cell_status", cell_id=cell, status="ready")
    assert output["stdout"] == "4\n"


def test_an_edit_makes_what_depends_on_it_stale(nb):
    top, bottom = nb.add("base = 1"), nb.add("print(base + 1)")
    assert nb.run(bottom)["stdout"] == "2\n", "a REST run brings its upstreams up to date"
    ws = nb.connect()
    ws.send("cell_source_update", cell_id=top, source="base = 10")
    ws.expect("cell_status", cell_id=bottom, status="stale", staleness_reasons=["upstream"])
    edited = nb.cell(top)
    assert edited["status"] in ("idle", "stale")
    assert edited["causality"]["reason"] == "self"
    assert nb.run(bottom)["stdout"] == "11\n"


def test_run_all_goes_on_past_a_failure_but_not_below_it(notebook, tally):
    nb = notebook({"bad": "x = 1 / 0", "below": tally.source + "print(x)", "apart": "print('ok')"})
    ws = nb.connect()
    ws.send("notebook_run_all")
    ws.expect("cell_error", cell_id="bad")
    assert ws.expect("cell_output", cell_id="apart")["stdout"] == "ok\n"
    ws.expect("cell_status", cell_id="apart", status="ready")
    assert nb.cell("bad")["status"] == "error"
    assert nb.cell("below")["status"] in ("idle", "stale")
    assert tally.count == 0


def test_a_running_cell_makes_the_notebook_and_itself_busy(nb, gate):
    slow, other = nb.add(gate.source), nb.add("'other'")
    ws = nb.connect()
    ws.send("cell_execute", cell_id=slow)
    gate.await_entry()
    ws.send("cell_execute", cell_id=other)
    ws.expect("error", code="notebook_busy", cell_id=other)
    ws.send("notebook_run_all")
    assert "cell_id" not in ws.expect("error", code="notebook_busy")
    ws.send("cell_source_update", cell_id=slow, source="")
    ws.expect("error", code="cell_busy", cell_id=slow)
    for route in (f"/cells/{other}/execute", "/close"):
        assert nb.request("POST", route).status_code == 409
    gate.release()
    ws.expect("cell_status", cell_id=slow, status="ready")
    assert nb.cell(slow)["source"] == gate.source
    nb.run(other)


def test_cancel_stops_the_code_and_frees_the_notebook(nb, gate):
    slow = nb.add(gate.source)
    ws = nb.connect()
    ws.send("cell_execute", cell_id=slow)
    gate.await_entry()
    ws.expect("cell_status", cell_id=slow, status="running")
    ws.send("cell_cancel", cell_id=slow)
    ws.expect("cell_status", cell_id=slow, status="idle")
    gate.await_exit()
    assert nb.post(f"/cells/{slow}/cancel")["cancelled"] is False
    assert nb.run(nb.add("print('next')"))["stdout"] == "next\n"


def test_a_run_survives_a_reconnect_and_its_result_is_in_the_snapshot(nb, gate):
    slow = nb.add(gate.source + "print('finished')\n'value'")
    nb.connect().send("cell_execute", cell_id=slow)
    gate.await_entry()
    nb.disconnect()
    assert by_id(nb.connect().sync())[slow]["status"] == "running"
    nb.disconnect()
    gate.release()
    eventually(lambda: nb.cell(slow)["status"] == "ready", "the run to finish")
    cell = by_id(nb.connect().sync())[slow]
    assert cell["console_stdout"] == "finished\n"
    assert cell["display_outputs"][-1]["preview"] == "value"


def test_inspect_evaluates_against_a_cells_inputs(nb):
    nb.add("numbers = [3, 4]")
    cell = nb.add("print(numbers)")
    nb.run(cell)
    ws = nb.connect()
    ws.send("inspect_open", cell_id=cell)
    assert ws.expect("inspect_result", cell_id=cell, action="open")["ok"]
    ws.send("inspect_eval", cell_id=cell, expr="sum(numbers)")
    ws.expect("inspect_result", action="eval", ok=True, result="7", type="int")
    ws.send("inspect_eval", cell_id=cell, expr="1 / 0")
    assert "ZeroDivisionError" in ws.expect("inspect_result", action="eval", ok=False)["error"]
    ws.send("inspect_close", cell_id=cell)
    ws.expect("inspect_result", action="close", ok=True)


def test_a_table_output_can_be_paged(nb):
    cell = nb.add("import pyarrow\npyarrow.table({'n': list(range(50))})")
    display = nb.run(cell)["display"]
    assert (display["content_type"], display["rows"]) == ("arrow/ipc", 50)
    query = {"artifact_uri": display["artifact_uri"], "sort_by": "n", "sort_dir": "desc"}
    page = nb.get(f"/cells/{cell}/data", offset=1, limit=2, **query)
    assert (page["columns"], page["rows"], page["total"]) == (["n"], [[48], [47]], 50)


def test_a_quiesce_hold_refuses_runs_and_edits_until_released(notebook):
    nb = notebook({"a": "x = 1"})
    nb.post("/quiesce")
    try:
        edit = nb.request("PUT", "/cells/a", {"source": "x = 2"})
        assert (edit.status_code, edit.json()["detail"]["code"]) == (409, "NOTEBOOK_QUIESCED")
        assert nb.request("POST", "/cells/a/execute").status_code == 409
    finally:
        assert nb.post("/release")["released"] is True
    nb.put("/cells/a", source="x = 2")
