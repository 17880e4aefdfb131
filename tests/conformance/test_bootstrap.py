"""Opening a notebook, the cold-start payload, and the WebSocket handshake."""

import json
from pathlib import Path

import pytest

from tests.support.server import LISTED_ORIGIN, Notebook, by_id, ok, write_notebook

STATE_FIELDS = {
    *("id", "name", "worker", "timeout", "env", "created_at", "updated_at"),
    *("env_sources", "env_fetch_error", "env_fetched_at", "secret_manager_config"),
    *("workers", "mounts", "connections", "malformed_connections", "catalogs", "r"),
    *("variant_groups", "cells", "r_environment"),
    *("environment", "environment_job", "environment_job_history"),
}
RUNTIME_CONFIG = {
    *("deployment_mode", "default_parent_path", "registry_enabled", "team_store_configured"),
    *("available_python_versions", "default_python_version", "python_selection_fixed"),
}
CELL_FIELDS = {
    *("id", "source", "language", "order", "status", "staleness_reasons"),
    *("defines", "references", "upstream_ids", "downstream_ids"),
    *("display_outputs", "console_stdout", "console_stderr", "error"),
    *("worker_override", "timeout_override", "env_overrides", "mount_overrides"),
}


@pytest.fixture(scope="module")
def chain(module_notebook):
    return module_notebook({"a": "x = 1", "b": "y = x + 1", "c": "print(y)"}, name="Chain")


def test_open_returns_the_cold_start_payload(server, chain):
    state = chain.opened
    assert state.keys() >= STATE_FIELDS | RUNTIME_CONFIG | {"session_id", "path", "dag"}
    assert (state["id"], state["name"]) == (chain.toml["notebook_id"], "Chain")
    assert Path(state["path"]).parent == Path(state["default_parent_path"]) == server.storage
    assert state["deployment_mode"] == "personal"
    assert state["default_python_version"] in state["available_python_versions"]
    assert all(cell.keys() >= CELL_FIELDS for cell in state["cells"])
    assert [(cell["id"], cell["source"], cell["status"]) for cell in state["cells"]] == [
        ("a", "x = 1", "idle"),
        ("b", "y = x + 1", "idle"),
        ("c", "print(y)", "idle"),
    ]


def test_open_waits_for_the_environment(chain):
    environment = chain.opened["environment"]
    assert environment["sync_state"] == "ready"
    assert environment["python_version"]
    assert environment["lockfile_hash"]
    assert isinstance(environment["resolved_package_count"], int)


def test_the_dag_comes_with_open_and_from_its_route(chain):
    for dag in (chain.opened["dag"], chain.get("/dag")):
        edges = {(e["from_cell_id"], e["to_cell_id"], e["variable"]) for e in dag["edges"]}
        assert edges == {("a", "b", "x"), ("b", "c", "y")}
        assert dag["topological_order"] == ["a", "b", "c"]
        assert (dag["roots"], dag["leaves"]) == (["a"], ["c"])
        assert dag["variable_producer"] == {"x": "a", "y": "b"}


def test_a_dag_that_cannot_be_built_is_reported_as_an_error(notebook):
    assert notebook({"a": "# @after b\nx = 1", "b": "y = x"}).opened["dag"]["error"]


def test_a_personal_server_finds_the_open_session_again(server, chain):
    again = ok(server.request("GET", f"/sessions/{chain.id}"))
    assert again.keys() >= STATE_FIELDS | RUNTIME_CONFIG | {"dag"}
    assert (again["session_id"], again["path"]) == (chain.id, str(chain.path))
    listed = ok(server.request("GET", "/sessions"))["sessions"]
    assert chain.id in [session["session_id"] for session in listed]
    assert server.open(chain.path.name).id == chain.id, "a relative path starts at the storage"


def test_the_toml_id_is_not_a_session_id(server, chain):
    toml_id = chain.toml["notebook_id"]
    for route in (f"/{toml_id}/cells", f"/{toml_id}/dag", f"/sessions/{toml_id}"):
        assert server.request("GET", route).status_code == 404
    assert server.upgrade_status(toml_id) == 403


def test_paths_outside_the_storage_directory_are_refused(server):
    outside = write_notebook(server.root, server.template)
    (server.storage / "shortcut").symlink_to(outside)
    for path in (str(outside), f"../{outside.name}", "shortcut"):
        assert server.request("POST", "/open", {"path": path}).status_code == 400
        assert server.request("POST", "/delete-by-path", {"path": path}).status_code == 400
    (server.storage / "shortcut").unlink()
    create = {"parent_path": str(server.root), "name": "stray"}
    assert server.request("POST", "/create", create).status_code == 400
    assert (outside / "notebook.toml").exists()
    assert server.request("POST", "/open", {"path": "no_such_notebook"}).status_code == 404


def test_a_created_notebook_is_discovered_and_not_created_twice(server):
    made = server.create("Fresh One")
    assert made.path == server.storage / "fresh_one"
    found = {entry["path"]: entry for entry in ok(server.request("GET", "/discover"))["notebooks"]}
    assert found[str(made.path)]["name"] == made.toml["name"] == "Fresh One"
    assert found[str(made.path)]["notebook_id"] == made.toml["notebook_id"]
    again = server.request("POST", "/create", {"parent_path": ".", "name": "Fresh One"})
    assert again.status_code == 409
    made.close()


def test_import_turns_an_ipynb_into_an_open_notebook(server):
    code = {"cell_type": "code", "metadata": {}, "execution_count": None, "outputs": []}
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": "# Title"},
        code | {"source": "print(6 * 7)"},
    ]
    document = json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})
    state = ok(server.request("POST", "/import", files={"file": ("brought.ipynb", document)}))
    imported = Notebook(server, state)
    assert [cell["language"] for cell in state["cells"]] == ["markdown", "python"]
    imported.await_environment()
    assert imported.run(state["cells"][1]["id"])["stdout"] == "42\n"
    imported.close()


def test_presence_comes_first_and_sync_returns_the_state(chain):
    ws = chain.connect()
    assert ws.receive()["type"] == "presence"
    ws.send("notebook_sync")
    state = ws.expect("notebook_state")
    assert state.keys() >= STATE_FIELDS
    assert not state.keys() & (RUNTIME_CONFIG | {"session_id"})
    assert state["dag"].keys() == {"edges", "roots", "leaves", "topological_order"}
    assert by_id(state)["b"]["source"] == "y = x + 1"


def test_only_the_servers_own_and_listed_origins_may_upgrade(server, chain):
    assert server.upgrade_status(chain.id, origin="http://unlisted.test") == 403
    for origin in (None, server.url, LISTED_ORIGIN):
        assert server.upgrade_status(chain.id, origin=origin) == 101


def test_seq_keeps_counting_across_reconnects(chain):
    numbers = []
    for _ in range(3):
        ws = chain.connect()
        ws.sync()
        numbers += [ws.frames[0]["seq"], ws.frames[-1]["seq"]]
        chain.disconnect()
    assert numbers == sorted(set(numbers))


def test_the_lazily_fetched_panels_answer(chain):
    assert "local" in [worker["name"] for worker in chain.get("/workers")["workers"]]
    assert chain.get("/dependencies").keys() >= {"dependencies", "resolved_dependencies"}
    assert chain.get("/environment")["environment"]["sync_state"] == "ready"
    profiles = chain.connect().catch_up()["cell_profiles"]
    assert [profile["cell_id"] for profile in profiles] == ["a", "b", "c"]


def test_the_api_describes_itself(server):
    assert "post" in ok(server.http.get("/openapi.json"))["paths"]["/v1/notebooks/open"]
    assert server.http.get("/docs").status_code == 200
