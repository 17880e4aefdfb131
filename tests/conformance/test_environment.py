"""Environment jobs and dependency changes."""

import shutil

import pytest

from tests.conformance.local_package import local_package


def test_a_job_is_broadcast_and_holds_the_notebook(notebook, gate, tmp_path):
    nb = notebook({"a": "import localpkg\nprint(localpkg.ANSWER)"})
    ws = nb.connect()
    ws.expect("presence")
    job = {"action": "add", "package": local_package(tmp_path / "pkg", gate.source)}
    assert nb.request("POST", "/environment/jobs", job).status_code == 202
    started = ws.expect("environment_job_started")["environment_job"]
    assert (started["action"], started["status"]) == ("add", "running")
    gate.await_entry()

    ws.send("cell_execute", cell_id="a")
    ws.expect("error", code="ENVIRONMENT_BUSY")
    for route in ("/cells/a/execute", "/close"):
        refused = nb.request("POST", route)
        assert (refused.status_code, refused.json()["detail"]["code"]) == (409, "ENVIRONMENT_BUSY")
    assert ws.sync()["environment_job"]["id"] == started["id"]

    gate.release()
    finished = ws.expect("environment_job_finished")["environment_job"]
    assert (finished["id"], finished["status"]) == (started["id"], "completed")
    assert started["id"] in [job["id"] for job in ws.sync()["environment_job_history"]]
    assert "localpkg" in [package["name"] for package in nb.get("/dependencies")["dependencies"]]
    assert nb.run("a")["stdout"] == "42\n"


@pytest.mark.reference_differs
def test_a_change_through_the_dependencies_route_is_broadcast_too(notebook, tmp_path):
    nb = notebook()
    ws = nb.connect()
    ws.expect("presence")
    assert nb.post("/dependencies", package=local_package(tmp_path / "pkg"))["success"]
    ws.expect("environment_job_finished", timeout=10)


def test_connected_sockets_see_the_sync_of_a_reopen(server, notebook):
    nb = notebook({"a": "print('runs')"})
    ws = nb.connect()
    ws.expect("presence")
    shutil.rmtree(nb.path / ".venv")
    assert server.open(nb.path).id == nb.id
    ws.expect("environment_job_started")
    assert ws.expect("environment_job_finished")["environment_job"]["status"] == "completed"
    assert nb.run("a")["stdout"] == "runs\n"
