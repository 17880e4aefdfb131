"""Service mode: credentials, scopes, tenants and the personal-only routes."""

import subprocess
from pathlib import Path

import pytest

from tests.support.notebook_files import add_saved_output, write_ipynb
from tests.support.server import EXECUTE, READ, WRITE, cli_command, ok, proxy_headers, seats

ANN = proxy_headers("ann", "acme")
ABE = proxy_headers("abe", "acme")
ZOE = proxy_headers("zoe", "zenith")
ADMIN = proxy_headers("root", "zenith", ["admin:*"])


@pytest.fixture(scope="module")
def anns(service):
    cells = {"a": "print('ran')", "b": "", "c": ""}
    return service.open(service.write(cells, under="acme"), ANN)


def test_missing_or_wrong_credentials_are_refused(service, anns):
    no_token, no_principal = (
        {name: value for name, value in ANN.items() if name != left_out}
        for left_out in ("X-Strata-Proxy-Token", "X-Strata-Principal")
    )
    for headers in ({}, no_token, no_principal, ANN | {"X-Strata-Proxy-Token": "wrong"}):
        assert anns.seen_by(headers).request("GET", "/cells").status_code == 401
        assert service.upgrade_status(anns.id, headers) == 403
    assert service.upgrade_status(anns.id, ANN) == 101


def test_open_returns_a_principals_own_session_and_never_anothers(service, anns):
    assert anns.opened["deployment_mode"] == "service"
    assert service.open(anns.path, ANN).id == anns.id
    abes = service.open(anns.path, ABE)
    assert abes.id != anns.id
    abes.close()


def test_delete_and_session_routes_are_personal_only(service, anns):
    for headers in (ANN, ADMIN):
        for method, route, body in (
            ("GET", "/sessions", None),
            ("GET", f"/sessions/{anns.id}", None),
            ("DELETE", f"/{anns.id}", None),
            ("POST", "/delete-by-path", {"path": str(anns.path)}),
        ):
            assert service.request(method, route, body, headers).status_code == 403, route
    assert anns.is_open()


def test_another_tenants_session_looks_missing_except_to_an_admin(service, anns):
    for method, route in (("GET", "/cells"), ("POST", "/cells/a/execute"), ("POST", "/close")):
        assert anns.seen_by(ZOE).request(method, route).status_code == 404
    assert service.upgrade_status(anns.id, ZOE) == 403
    for headers in (ABE, ADMIN):
        assert anns.seen_by(headers).is_open()
        assert service.upgrade_status(anns.id, headers) == 101


def test_a_tenant_is_confined_to_its_own_folder(service, anns):
    def discovered(headers):
        listing = ok(service.request("GET", "/discover", headers=headers))
        return {Path(entry["path"]) for entry in listing["notebooks"]}

    zoes = service.create("hers", ZOE)
    assert zoes.path == service.storage / "zenith" / "hers"
    assert discovered(ZOE) == {zoes.path}
    assert discovered(ADMIN) >= {zoes.path, anns.path}
    assert service.request("POST", "/open", {"path": str(anns.path)}, ZOE).status_code == 400
    create = {"parent_path": str(anns.path.parent), "name": "stray"}
    assert service.request("POST", "/create", create, ZOE).status_code == 400


def test_scopes_gate_rest_routes(service, anns):
    routes = {
        READ: ("GET", "/cells", None),
        WRITE: ("PUT", "/timeout", {"timeout": 120}),
        EXECUTE: ("POST", "/cells/a/execute", None),
    }
    for needed, call in routes.items():
        others = [scope for scope in routes if scope != needed]
        without = anns.seen_by(proxy_headers("ann", "acme", others))
        assert without.request(*call).status_code == 403, needed
        ok(anns.seen_by(proxy_headers("ann", "acme", [needed])).request(*call))
    reader = proxy_headers("ann", "acme", [READ])
    quiesce = service.http.post(f"/v1/projects/{anns.path.name}/quiesce", headers=reader)
    assert quiesce.status_code == 403


def test_scopes_gate_frames(anns):
    reader = anns.seen_by(proxy_headers("rae", "acme", [READ])).connect()
    reader.send("cell_source_update", cell_id="b", source="# by a reader")
    reader.expect("error", code="insufficient_scope")
    assert reader.sync()["cells"][1]["source"] == ""
    writer = anns.seen_by(proxy_headers("wes", "acme", [READ, WRITE])).connect()
    for kind in ("cell_execute", "notebook_run_all", "inspect_open"):
        writer.send(kind, cell_id="a")
        writer.expect("error", code="insufficient_scope")
    writer.send("cell_source_update", cell_id="b", source="# by a writer")
    writer.expect("dag_update")


def test_identity_is_the_principal_whatever_author_is_declared(anns):
    ann = anns.connect()
    ann.expect("presence", you="ann")
    abe = anns.seen_by(ABE).connect()
    ann.expect("presence", lambda presence: "abe" in seats(presence))
    anns.put("/cells/c", source="# mine", author="someone else")
    abe.send("cell_source_update", cell_id="c", source="# no, mine", author="ann")
    abe.expect("error", code="cell_locked", held_by="ann")


def test_revoking_an_api_key_closes_its_socket(start_server):
    server = start_server(STRATA_DEPLOYMENT_MODE="service", STRATA_AUTH_MODE="api_key")

    def apikey(*arguments):
        command = [*cli_command(), "apikey", *arguments]
        return subprocess.check_output(command, env=server.env, cwd=server.root, text=True)

    key = apikey("create", "kay", "--scope", READ, "--scope", WRITE).strip()
    nb = server.open(server.write({"a": "x = 1"}), {"Authorization": f"Bearer {key}"})
    assert server.upgrade_status(nb.id) == 403
    ws = nb.connect()
    ws.expect("presence", you="kay")

    apikey("revoke", key.split("_")[1])
    assert nb.request("GET", "/cells").status_code == 401
    assert server.upgrade_status(nb.id, nb.headers) == 403
    if ws.connection.close_code is None:  # a server may notice before the next frame
        ws.send("cell_source_update", cell_id="a", source="x = 2")
    assert ws.close_code() == 1008
    assert (nb.path / "cells" / "a.py").read_text() == "x = 1"


def test_a_tenant_runs_and_edits_a_file_that_no_other_can_open(service):
    path = add_saved_output(write_ipynb(service.storage / "acme/team/a.ipynb", {"a": ""}))
    assert service.request("POST", "/open", {"path": str(path)}, ZOE).is_error
    notebook = service.open(path, ANN)
    notebook.put("/cells/a", source="x = [1]\nprint('ran')")
    assert notebook.run("a")["stdout"] == "ran\n"
    notebook.close()
    assert "from Jupyter" not in path.read_text()
