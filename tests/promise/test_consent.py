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
