"""Several clients on one session: presence, soft locks, broadcasts and error frames."""

import re

from tests.support.server import by_id, eventually, seats


def test_connections_with_one_identity_are_one_entry(nb):
    nb.connect().expect("presence")
    presence = nb.connect().expect("presence")
    assert presence["you"] == "local"
    (entry,) = [entry for entry in presence["principals"] if entry["principal"] == "local"]
    assert isinstance(entry["since"], int | float)


def test_focus_and_leaving_are_announced(nb):
    cell = nb.add("")
    watcher, ada = nb.connect(), nb.connect()
    ada.send("cell_focus", cell_id=cell, author="ada")
    assert watcher.expect("presence", lambda p: seats(p).get("ada") == cell)["you"] == "local"
    ada.expect("presence", you="ada")
    ada.send("cell_focus", cell_id=None, author="ada")
    watcher.expect("presence", lambda p: seats(p).get("ada", cell) is None)
    ada.close()
    watcher.expect("presence", lambda p: "ada" not in seats(p))


def test_an_edit_focuses_the_cell_and_reaches_other_clients(nb):
    cell = nb.post("/cells")["id"]
    watcher, editor = nb.connect(), nb.connect()
    editor.send("cell_source_update", cell_id=cell, source="edited = 1", author="bea")
    update = by_id(watcher.expect("dag_update"))[cell]
    assert (update["source"], update["defines"]) == ("edited = 1", ["edited"])
    editor.expect("presence", lambda p: seats(p).get("bea") == cell)
    (entry,) = [entry for entry in nb.toml["cells"] if entry["id"] == cell]
    assert (nb.path / "cells" / entry["file"]).read_text() == "edited = 1"


def test_a_rest_editor_is_shown_on_its_cell(nb):
    cell = nb.post("/cells")["id"]
    watcher = nb.connect()
    nb.put(f"/cells/{cell}", source="1", author="script")
    watcher.expect("presence", lambda p: seats(p).get("script") == cell)


def test_soft_lock_over_the_socket(nb):
    cell = nb.post("/cells")["id"]
    nb.put(f"/cells/{cell}", source="# first", author="cy")
    ws = nb.connect()
    ws.send("cell_source_update", cell_id=cell, source="# second", author="di")
    assert ws.expect("error", code="cell_locked", cell_id=cell, held_by="cy")["error"]
    assert nb.cell(cell)["source"] == "# first"
    ws.send("cell_source_update", cell_id=cell, source="# second", author="di", force=True)
    ws.expect("dag_update")
    assert nb.cell(cell)["source"] == "# second"


def test_soft_lock_over_rest(nb):
    route = f"/cells/{(cell := nb.post('/cells')['id'])}"
    nb.put(route, source="# first", author="ed")
    nb.put(route, source="# an identity never contends with itself", author="ed")
    refused = nb.request("PUT", route, {"source": "# second", "author": "flo"})
    assert refused.status_code == 409
    expected = {"code": "cell_locked", "cell_id": cell, "held_by": "ed"}
    assert refused.json()["detail"].items() >= expected.items()
    taken = nb.put(route, source="# second", author="flo", force=True)
    assert taken["cell"]["source"] == "# second"


def test_a_soft_lock_lapses(start_server):
    server = start_server(STRATA_NOTEBOOK_CELL_LOCK_SECONDS=1)
    nb = server.open(server.write({"a": ""}))
    nb.put("/cells/a", source="# first", author="gus")
    edit = {"source": "# second", "author": "hal"}
    eventually(lambda: nb.request("PUT", "/cells/a", edit).is_success, "the lock to lapse")


def test_a_zero_window_turns_soft_locks_off(start_server):
    server = start_server(STRATA_NOTEBOOK_CELL_LOCK_SECONDS=0)
    nb = server.open(server.write({"a": ""}))
    for author in ("ivy", "jon", "ivy"):
        nb.put("/cells/a", source=f"# {author}", author=author)


def test_cell_edits_over_rest_rebroadcast_the_notebook(notebook):
    nb = notebook({"a": "x = 1"})
    ws = nb.connect()
    ws.expect("presence")
    new = nb.post("/cells", after_cell_id="a")["id"]
    assert re.fullmatch("[0-9a-f]{8}", new)
    ws.expect("notebook_state", lambda state: list(by_id(state)) == ["a", new])
    nb.put(f"/cells/{new}", source="y = 2")
    ws.expect("notebook_state", lambda state: by_id(state)[new]["source"] == "y = 2")
    nb.put("/cells/reorder", cell_ids=[new, "a"])
    ws.expect("notebook_state", lambda state: list(by_id(state)) == [new, "a"])
    nb.put("/cells/a/tests", source="def test_it(): pass")
    ws.expect("notebook_state", lambda state: "test_it" in by_id(state)["a"]["test_source"])
    assert nb.request("DELETE", f"/cells/{new}").is_success
    ws.expect("notebook_state", lambda state: list(by_id(state)) == ["a"])


def test_saved_settings_show_in_another_clients_next_sync(notebook, tmp_path):
    nb = notebook()
    ws = nb.connect()
    nb.put("/env", env={"STAGE": "dev"})
    nb.put("/timeout", timeout=90)
    nb.put("/mounts", mounts=[{"name": "data", "uri": tmp_path.as_uri()}])
    nb.put("/workers", workers=[{"name": "here", "backend": "local"}])
    nb.put("/worker", worker="here")
    state = ws.sync()
    assert (state["env"], state["timeout"], state["worker"]) == ({"STAGE": "dev"}, 90, "here")
    assert [(mount["name"], mount["mode"]) for mount in state["mounts"]] == [("data", "ro")]
    assert [worker["name"] for worker in state["workers"]] == ["here"]


def test_a_plain_failure_has_no_code_and_keeps_the_socket(nb):
    ws = nb.connect()
    for kind, payload in (("no_such_frame", {}), ("cell_execute", {"cell_id": "no_such_cell"})):
        ws.send(kind, **payload)
        failure = ws.expect("error")
        assert failure["error"]
        assert "code" not in failure
    assert ws.sync()["id"] == nb.opened["id"]


def test_the_app_view_is_read_only(nb, tally):
    cell = nb.add(tally.source)
    viewer = nb.connect(query="?role=viewer")
    viewer.send("cell_source_update", cell_id=cell, source="")
    viewer.expect("error", code="read_only")
    viewer.send("cell_execute", cell_id=cell)
    viewer.expect("error", code="read_only")
    viewer.send("notebook_sync")
    assert by_id(viewer.expect("notebook_state"))[cell]["source"] == tally.source
    assert tally.count == 0
