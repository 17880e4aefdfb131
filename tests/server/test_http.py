"""What holds for every request: origins, hosts, limits, errors and the server's own pages."""

import json
import logging

import pytest
from tornado.httpclient import HTTPClientError
from tornado.tcpclient import TCPClient

from strata.server.main import LogFormatter
from tests.support.server import ok


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:1", 200), ("Desk.test", 200), ("rebound.test", 400)],
)
async def test_only_known_hosts_are_served(serve, host, status):
    api = serve(allowed_hosts=["desk.test"])
    for path in ("/v1/notebooks/discover", "/health", "/"):
        assert (await api.http.get(path, headers={"Host": host})).status_code == status


async def test_a_socket_from_a_rebound_name_is_refused(serve):
    nb = await serve().notebook({"a": ""})
    with pytest.raises(HTTPClientError, match="403"):
        await nb.api.connect(nb.id, {"Host": "rebound.test", "Origin": "http://rebound.test"})


async def test_a_foreign_origin_can_neither_write_nor_read(serve):
    api = serve(cors_allow_origins=["http://listed.test"])
    for origin, allowed in (("http://listed.test", True), (api.url, True), ("null", False)):
        headers = {"Origin": origin}
        for method in ("POST", "OPTIONS"):
            reply = await api.request(method, "/recents/validate", {"paths": []}, headers=headers)
            assert reply.status_code == (200 if allowed else 403)
        read = await api.request("GET", "/discover", headers=headers)
        assert read.headers.get("Access-Control-Allow-Origin") == (origin if allowed else None)


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b'{"path": 3}', b"", b"[" * 100_000])
async def test_a_malformed_body_is_a_422_that_says_where(serve, body):
    reply = await serve().http.post("/v1/notebooks/open", content=body)
    assert reply.status_code == 422
    (fault,) = reply.json()["detail"]
    assert fault.keys() == {"type", "loc", "msg", "input"}
    assert fault["loc"][0] == "body"


@pytest.mark.parametrize("path", ["a/../b", "nul\0", "/", "x" * 4000])
async def test_a_bad_path_is_refused(serve, path):
    assert (await serve().request("POST", "/open", {"path": path})).status_code in (400, 404)


async def test_unknown_routes_and_methods_answer_in_json(serve):
    api = serve()
    for method, path, status in (("GET", "/v1/nothing", 404), ("PUT", "/v1/notebooks/open", 405)):
        reply = await api.http.request(method, path)
        assert (reply.status_code, list(reply.json())) == (status, ["detail"])


async def test_a_body_over_the_limit_is_refused_before_it_is_sent(serve):
    stream = await TCPClient().connect("127.0.0.1", serve().port)
    head = "POST /v1/notebooks/import HTTP/1.1\r\nHost: localhost\r\nContent-Length: 60000000"
    await stream.write(f"{head}\r\n\r\n".encode())
    reply = await stream.read_until_close()
    assert reply.startswith(b"HTTP/1.1 413")
    assert b"50 MiB" in reply


async def test_a_client_over_its_rate_is_told_when_to_retry(serve):
    api = serve(rate_limit_enabled=True, rate_limit_client_rps=0.001, rate_limit_client_burst=2)
    replies = [await api.request("GET", "/discover") for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert int(replies[-1].headers["Retry-After"]) > 0
    assert replies[-1].headers["Content-Type"].startswith("text/plain")
    assert (await api.http.get("/health/ready")).json()["status"] == "ready"


async def test_metrics_count_requests_by_route_and_name_no_session(serve):
    nb = await serve().notebook({"a": ""})
    await nb.get("/cells")
    text = (await nb.api.http.get("/metrics")).text
    labels = 'method="GET",route="/v1/notebooks/{notebook_id}/cells",status="200"'
    assert f"strata_request_seconds_count{{{labels}}} 1.0" in text
    assert "strata_sessions 1.0" in text
    assert nb.id not in text


async def test_logs_are_json_and_hold_no_secret_or_session_id(serve, caplog):
    caplog.set_level(logging.DEBUG, "strata")
    nb = await serve().notebook({"a": ""})
    await nb.put("/env", env={"API_KEY": "hunter2"})
    await nb.request("PUT", "/env", {"env": {"API_KEY": "hunter2\n"}}, params={"q": "hunter2"})
    ours = [record for record in caplog.records if record.name.startswith("strata")]
    lines = [LogFormatter(as_json=True).format(record) for record in ours]
    assert [json.loads(line).get("status") for line in lines[-2:]] == [200, 422]
    assert not any("hunter2" in line or nb.id in line for line in lines)


async def test_pages_are_served_from_the_build_and_nowhere_else(serve, tmp_path, monkeypatch):
    build = tmp_path / "build"
    monkeypatch.setattr("strata.server.app.BUILD", build)
    api = serve(embed_frame_ancestors=["https://wiki.test"], public_base_path="nb/")
    assert "build-ui" in (await api.http.get("/")).text
    (build / "assets").mkdir(parents=True)
    (build / "index.html").write_text("the page")
    (tmp_path / "private.txt").write_text("private")
    for path in ("/", "/nb/"):
        page = await api.http.get(path)
        assert page.text == "the page"
        assert "frame-ancestors 'self' https://wiki.test" in page.headers["Content-Security-Policy"]
    assert (await api.http.get("/nb")).headers["Location"] == "/nb/"
    assert (await api.http.get("/assets/%2e%2e/%2e%2e/private.txt")).status_code == 403
    assert ok(await api.http.get("/nb/openapi.json"))["servers"] == [{"url": "/nb"}]
