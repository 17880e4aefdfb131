"""How sessions end, and what is left afterwards."""

import sys

import pytest

from tests.support.server import NEXT_SWEEP, by_id


def assert_ended(nb, ws, reason):
    assert ws.expect("session_closed", timeout=NEXT_SWEEP)["reason"] == reason
    assert ws.frames[-1]["payload"]["message"]
    assert ws.close_code() == 1000
    assert nb.request("GET", "/dag").status_code == 404
    assert nb.server.upgrade_status(nb.id) == 403


def watch(nb):
    ws = nb.connect()
    ws.expect("presence")
    return ws


def test_close_tells_every_client_and_leaves_the_notebook(notebook):
    nb = notebook({"a": "x = 1"})
    before, sockets = nb.toml_text, [watch(nb), watch(nb)]
    nb.close()
    for ws in sockets:
        assert_ended(nb, ws, "closed")
    assert nb.toml_text == before


def test_delete_closes_the_session_and_removes_the_directory(notebook):
    nb = notebook()
    ws = watch(nb)
    assert nb.request("DELETE").json()["deleted"] is True
    assert_ended(nb, ws, "deleted")
    assert not nb.path.exists()


def test_reopening_restores_every_result(notebook, tally):
    nb = notebook({"a": tally.source + "x = 20", "b": "print('shown')\nx + 1", "c": "print(x)"})
    nb.run("a")
    nb.run("b")
    again = nb.reopen()
    cells = by_id(again.opened)
    assert again.id != nb.id
    assert [cell["status"] for cell in cells.values()] == ["ready", "ready", "idle"]
    assert cells["b"]["console_stdout"] == "shown\n"
    assert cells["b"]["display_outputs"][-1]["preview"] == 21
    assert again.run("c")["stdout"] == "20\n"
    assert tally.count == 1


def test_over_the_limit_the_least_recently_used_goes(start_server):
    server = start_server(STRATA_NOTEBOOK_MAX_SESSIONS=2)
    older, newer = (server.open(server.write({"a": ""})) for _ in range(2))
    ws = watch(newer)
    older.put("/timeout", timeout=30)
    ws.sync()  # reading is not use
    third = server.open(server.write())
    assert_ended(newer, ws, "session_limit")
    assert older.is_open()
    assert third.is_open()


@pytest.mark.reference_differs
def test_opening_an_open_notebook_at_the_limit_closes_nothing(start_server):
    server = start_server(STRATA_NOTEBOOK_MAX_SESSIONS=1)
    nb = server.open(server.write())
    assert server.open(nb.path).id == nb.id


@pytest.mark.skipif(sys.platform != "linux", reason="the memory floor is Linux only")
def test_low_memory_closes_idle_sessions_but_not_locked_or_held_ones(start_server):
    server = start_server(
        STRATA_NOTEBOOK_SESSION_MIN_AVAILABLE_MB=10**9, STRATA_NOTEBOOK_CELL_LOCK_SECONDS=600
    )
    locked = server.open(server.write({"a": ""}))
    locked.put("/cells/a", source="x = 1")
    held = server.open(server.write())
    held.post("/quiesce")
    idle = server.open(server.write())
    ws = watch(idle)
    server.open(server.write())
    assert_ended(idle, ws, "memory")
    assert locked.is_open()
    assert held.is_open()


def test_a_graceful_stop_says_shutdown_and_stops_the_cell(start_server, gate):
    server = start_server(STRATA_NOTEBOOK_WARM_POOL_SIZE=1)
    nb = server.open(server.write({"a": gate.source}))
    ws = nb.connect()
    ws.send("cell_execute", cell_id="a")
    gate.await_entry()
    server.process.terminate()
    ws.expect("session_closed", reason="shutdown")
    assert ws.close_code() == 1000
    gate.await_exit()


def test_a_killed_server_takes_its_cells_and_sessions_with_it(start_server, gate):
    server = start_server(STRATA_NOTEBOOK_WARM_POOL_SIZE=1)
    child = f"import subprocess, sys\nsubprocess.run([sys.executable, {str(gate.script)!r}])"
    nb = server.open(server.write({"done": "print('kept')", "spawner": child}))
    nb.run("done")
    nb.connect().send("cell_execute", cell_id="spawner")
    gate.await_entry()
    server.process.kill()
    gate.await_exit()

    server.stop()
    server.start()
    assert server.upgrade_status(nb.id) == 403
    assert nb.request("GET", "/dag").status_code == 404
    cells = by_id(server.open(nb.path).opened)
    assert (cells["done"]["status"], cells["done"]["console_stdout"]) == ("ready", "kept\n")
    assert cells["spawner"]["status"] != "running"
