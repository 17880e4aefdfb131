"""Who may call a personal server, and what an owner or a reader sees."""

import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from strata import system
from strata.server.apikeys import KeyStore
from tests.support.other_user import UPGRADE, status_for_nobody
from tests.support.server import EXECUTE, READ, WRITE, ok


async def test_another_os_user_needs_the_token_everywhere(serve):
    api = serve(mcp_enabled=True)
    nb = await api.notebook({"a": "1"})
    bearer = {"Authorization": f"Bearer {api.context.authenticator.token}"}
    socket_path, run = f"/v1/notebooks/ws/{nb.id}", f"/v1/notebooks/{nb.id}/cells/a/execute"

    async def status(*arguments, **headers):
        return await asyncio.to_thread(status_for_nobody, api.port, *arguments, **headers)

    assert await status(run, "POST") == await status("/mcp", "POST") == 401
    assert await status(run, "POST", Authorization="Bearer wrong") == 401
    assert await status(socket_path, **UPGRADE) == 403
    assert (await nb.cell("a"))["status"] == "idle"
    assert await status("/health") == await status(run, "POST", **bearer) == 200
    assert await status(socket_path, **UPGRADE, **bearer) == 101


def test_a_worker_on_loopback_refuses_another_os_user(tmp_path):
    command = [Path(sys.executable).with_name("strata-worker"), "--port", "0", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            port = int(worker.stdout.readline().rpartition(":")[2])
            bearer = {"Authorization": f"Bearer {worker.stdout.readline().split()[-1]}"}
            assert status_for_nobody(port, "/v1/execute", **UPGRADE) == 401
            assert status_for_nobody(port, "/v1/execute", **UPGRADE, **bearer) == 101
        finally:
            worker.terminate()


@pytest.mark.parametrize("portable", [False, True])
def test_a_connection_has_an_owner_only_while_its_other_end_is_open(monkeypatch, portable):
    if portable:
        monkeypatch.setattr(system, "_socket_owner", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        with listener.accept()[0] as accepted:
            assert system.is_from_own_user(accepted)
            client.close()
            assert not system.is_from_own_user(accepted)


async def test_the_token_becomes_a_cookie_only_for_those_who_need_one(serve, monkeypatch):
    api = serve()
    token = {"key": api.context.authenticator.token}
    assert "set-cookie" not in (await api.http.post("/v1/auth", json=token)).headers
    monkeypatch.setattr("strata.server.handlers.BaseHandler.is_own_user", lambda _: False)
    assert (await api.request("GET", "/discover")).status_code == 401
    assert (await api.http.post("/v1/auth", json={"key": "wrong é"})).status_code == 401
    cookie = (await api.http.post("/v1/auth", json=token)).headers["set-cookie"]
    assert "HttpOnly" in cookie and token["key"] not in cookie
    ok(await api.request("GET", "/discover"))
    foreign = {"Origin": "http://127.0.0.1:1"}
    assert (await api.request("POST", "/open", {"path": "x"}, headers=foreign)).status_code == 403
    await api.http.delete("/v1/auth")
    assert (await api.request("GET", "/discover")).status_code == 401


async def test_another_owners_notebook_is_hidden_and_refused(serve):
    api = serve(personal_mode_user_header="X-User")
    ann, bob = {"X-User": "ann"}, {"X-User": "bob"}
    nb = await api.notebook({"a": "1"}, 'owner = "ann"', name="hers", headers=ann)
    await api.notebook({"a": "1"}, name="shared")

    async def listed(route, key, headers):
        found = ok(await api.request("GET", route, headers=headers))[key]
        return sorted(Path(each["path"]).name for each in found)

    for route, key in (("/discover", "notebooks"), ("/sessions", "sessions")):
        assert await listed(route, key, bob) == ["shared"]
        assert await listed(route, key, ann) == await listed(route, key, {}) == ["hers", "shared"]
    path = {"path": str(nb.path)}
    for method, route in [
        *(("POST", route) for route in ("/open", "/view", "/delete-by-path")),
        *(("DELETE", f"/{nb.id}"), ("POST", f"/{nb.id}/cells/a/execute")),
    ]:
        assert (await api.request(method, route, path, headers=bob)).status_code in (400, 404)
    recents = await api.request("POST", "/recents/validate", {"paths": ["hers"]}, headers=bob)
    assert ok(recents)["valid"] == []
    ok(await api.request("POST", "/delete-by-path", path, headers=ann))


async def test_a_reader_sees_results_starts_no_code_and_loses_the_cookie_with_the_key(
    serve, tmp_path
):
    nb = await serve().notebook({"a": "print('hello')"})
    await nb.run("a")
    keys = KeyStore(tmp_path / "keys")
    settings = {"deployment_mode": "service", "auth_mode": "api_key", "notebook_warm_pool_size": 1}
    api = serve(**settings, artifact_dir=tmp_path / "keys")
    ok(await api.http.post("/v1/auth", json={"key": keys.create("ann", scopes=[READ])}))
    assert (await api.request("POST", "/open", {"path": "study"})).status_code == 403
    opened = ok(await api.request("POST", "/view", {"path": "study"}))
    assert (opened["principal"], opened["cells"][0]["console_stdout"]) == ("ann", "hello\n")
    assert not api.context.broadcasters[opened["session_id"]].session.runner.kernels.live
    keys.revoke(keys.list()[0].key_id)
    assert (await api.request("GET", "/discover")).status_code == 401


@pytest.mark.parametrize("ending", ["sign out", "revoke"])
async def test_an_ended_sign_in_leaves_no_way_in(serve, tmp_path, ending):
    keys = KeyStore(tmp_path / "keys")
    api = serve(deployment_mode="service", auth_mode="api_key", artifact_dir=tmp_path / "keys")
    key = keys.create("ann", scopes=[READ, WRITE, EXECUTE])

    async def sign_in():
        cookie = (await api.http.post("/v1/auth", json={"key": key})).headers["set-cookie"]
        api.http.cookies.clear()
        return {"Cookie": cookie.partition(";")[0]}

    here, elsewhere = await sign_in(), await sign_in()
    nb = await api.notebook({"a": "1"}, headers=here)
    await nb.run("a")
    (nb.path / "data.csv").write_text("1,2")
    socket, file = await nb.connect(), (await nb.get("/files-address"))["url"] + "data.csv"
    assert (await api.http.get(file)).text == "1,2"
    if ending == "revoke":
        keys.revoke(keys.list()[0].key_id)
    else:
        ok(await api.http.delete("/v1/auth", headers=here))
        ok(await api.request("GET", "/discover", headers=elsewhere))
    assert (await nb.request("GET", "/cells")).status_code == 401
    assert (await api.http.get(file)).status_code == 404
    socket.send("cell_source_update", cell_id="a", source="2")
    with pytest.raises(ConnectionError, match="1008"):
        await socket.expect("dag_update")
    assert (nb.path / "cells" / "a.py").read_text() == "1"
