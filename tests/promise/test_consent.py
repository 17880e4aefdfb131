"""A replay repeats a side effect only with the user's consent, through every interface."""

import pytest

CELLS = {
    "make": "open('log.txt', 'a').write('x')\nnumbers = (n for n in range(9))",
    "show": "print(next(numbers))",
}


@pytest.fixture
def notebook(start_server):
    server = start_server()
    notebook = server.open(server.write(CELLS))
    assert notebook.run("show")["stdout"] == "0\n"
    return notebook


def times_run(notebook):
    return len((notebook.path / "log.txt").read_text())


def test_rest_needs_the_replay_option(notebook):
    refused = notebook.execute("show", mode="rerun")
    assert "Cell make must run again first, and it writes files" in refused["error"]
    assert "--replay" in refused["error"] and "replay=true" in refused["error"]
    assert (times_run(notebook), notebook.cell("make")["status"]) == (1, "ready")
    assert notebook.run("show", mode="rerun", replay=True)["stdout"] == "0\n"
    assert times_run(notebook) == 2


def test_a_rerun_on_the_socket_asks_first(notebook):
    socket = notebook.connect()
    socket.send("cell_execute_rerun", cell_id="show")
    prompt = socket.expect("cascade_prompt")
    assert (prompt["cells_to_run"], times_run(notebook)) == (["make", "show"], 1)
    socket.send("cell_execute_cascade", cell_id="show", plan_id=prompt["plan_id"])
    output = socket.expect("cell_output", cell_id="show")
    assert (output["stdout"], output["cache_hit"], times_run(notebook)) == ("0\n", False, 2)


def test_a_replay_that_only_the_kernel_foresaw_is_in_the_next_prompt(start_server):
    server = start_server()
    make = "open('log.txt', 'a').write('x')\nbig = bytes(100_000)"
    notebook = server.open(server.write({"make": make, "show": "print(len(big))"}))
    notebook.run("make")
    notebook = notebook.reopen()
    for blob in (notebook.path / ".strata" / "artifacts" / "blobs").iterdir():
        blob.unlink()
    socket = notebook.connect()
    socket.send("cell_execute", cell_id="show")
    assert "make must run again" in socket.expect("cell_error")["error"]
    socket.expect("run_finished")
    socket.send("cell_execute", cell_id="show")
    prompt = socket.expect("cascade_prompt")
    assert (prompt["cells_to_run"], times_run(notebook)) == (["make", "show"], 1)
    socket.send("cell_execute_cascade", cell_id="show", plan_id=prompt["plan_id"])
    assert socket.expect("cell_output", cell_id="show")["stdout"] == "100000\n"
    assert times_run(notebook) == 2


def prompt_for(notebook, frame, cell_id):
    socket = notebook.connect()
    socket.send(frame, cell_id=cell_id)
    return socket.expect("cascade_prompt")


def test_a_prompt_names_the_side_effects_that_it_would_repeat(notebook):
    prompt = prompt_for(notebook.reopen(), "cell_execute_rerun", "show")
    assert prompt["side_effects"] == [{"cell_id": "make", "reason": "it writes files"}]
    assert prompt["force_would_fail"] is True


def test_an_ordinary_prompt_says_only_whether_its_cell_could_run_alone(start_server):
    server = start_server()
    notebook = server.open(server.write({"a": "x = 1", "b": "print(x)"}))
    prompt = prompt_for(notebook, "cell_execute", "b")
    assert prompt["force_would_fail"] and "side_effects" not in prompt
    notebook.run("b")
    notebook.put("/cells/a", source="x = 2")
    prompt = prompt_for(notebook, "cell_execute", "b")
    assert set(prompt) == {"cell_id", "plan_id", "cells_to_run", "estimated_duration_ms"}


@pytest.mark.parametrize("mode", ["rerun", "force"])
def test_a_refusal_leaves_the_stored_result_standing(notebook, mode):
    refused = notebook.execute("show", mode=mode)
    assert (refused["status"], refused["error_code"]) == ("error", "refused")
    for _ in range(2):
        shown = notebook.cell("show")
        assert (shown["status"], shown["console_stdout"], shown["error"]) == ("ready", "0\n", None)
        notebook = notebook.reopen()
    assert (notebook.run("show")["cache_hit"], times_run(notebook)) == (True, 1)


def test_a_refusal_does_not_hide_the_result_that_an_undo_brings_back(start_server):
    server = start_server()
    cells = {"make": CELLS["make"], "k": "k = 2", "show": "print(next(numbers), k)"}
    notebook = server.open(server.write(cells))
    notebook.run("show")
    notebook.put("/cells/k", source="k = 3")
    assert notebook.execute("show", mode="force")["error_code"] == "refused"
    notebook.put("/cells/k", source="k = 2")
    assert notebook.cell("show")["status"] == "ready"


def test_a_ready_cell_is_prompted_for_a_replay_that_only_the_kernel_foresaw(start_server):
    server = start_server()
    make = "open('log.txt', 'a').write('x')\nbig = bytes(100_000)"
    notebook = server.open(server.write({"make": make, "show": "print(len(big))"}))
    notebook.run("show")
    notebook = notebook.reopen()
    for blob in (notebook.path / ".strata" / "artifacts" / "blobs").iterdir():
        blob.unlink()
    socket = notebook.connect()
    socket.send("cell_execute_rerun", cell_id="show")
    assert socket.expect("cell_error")["refused_replay"] == "make"
    socket.expect("run_finished")
    assert notebook.cell("show")["status"] == "ready"
    assert prompt_for(notebook, "cell_execute_rerun", "show")["cells_to_run"] == ["make", "show"]


def test_a_cancelled_rerun_is_idle_until_the_notebook_is_reopened(start_server):
    server = start_server()
    slow = "import time\nprint('started', flush=True)\ntime.sleep(1.5)\nx = 1"
    notebook = server.open(server.write({"a": slow, "b": "print(x)"}))
    notebook.run("b")
    socket = notebook.connect()
    socket.send("cell_execute_rerun", cell_id="a")
    socket.expect("cell_console")
    socket.send("cell_cancel", cell_id="a")
    socket.expect("run_finished")
    assert [notebook.cell(each)["status"] for each in "ab"] == ["idle", "stale"]
    notebook = notebook.reopen()
    assert [notebook.cell(each)["status"] for each in "ab"] == ["ready", "ready"]
