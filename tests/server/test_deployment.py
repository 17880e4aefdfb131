"""The shipped nginx configuration, on loopback, in front of a service with keys."""

import contextlib
import shutil
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from strata.server.apikeys import KeyStore
from tests.support.kernels import missing
from tests.support.server import EXECUTE, PATIENCE, READ, WRITE, Socket, eventually, free_port, ok

SITE = Path(__file__).parents[2] / "deploy" / "nginx.conf"


@contextlib.contextmanager
def nginx(folder, upstream_port):
    """Gives the port of an nginx that has the shipped site, with only its addresses changed."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not (program and shutil.which("openssl") and shutil.which("bwrap")):
        missing("nginx, openssl or bubblewrap")
    certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    certificate += " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    certificate += " -keyout key.pem -out fullchain.pem"
    subprocess.run(certificate.split(), cwd=folder, check=True, capture_output=True)
    port, site = free_port(), SITE.read_text()
    for shipped, ours in (
        ("listen 443", f"listen 127.0.0.1:{port}"),
        ("127.0.0.1:8765", f"127.0.0.1:{upstream_port}"),
        ("/etc/strata/tls", str(folder)),
    ):
        assert shipped in site
        site = site.replace(shipped, ours)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    top = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{top} http {{ access_log off; {paths}\n{site} }}")
    with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: (folder / "nginx.pid").exists() or process.poll(), "nginx")
            yield port
        finally:
            process.terminate()


def test_a_user_signs_in_and_runs_a_cell_over_tls(start_server, tmp_path):
    server = start_server(
        STRATA_DEPLOYMENT_MODE="service",
        STRATA_AUTH_MODE="api_key",
        STRATA_MULTI_TENANT_ENABLED="true",
    )
    with contextlib.closing(KeyStore(server.root / "artifacts")) as keys:
        key = keys.create("ann", "acme", [READ, WRITE, EXECUTE])
    path = server.write({"a": "print(6 * 7)"}, under="acme")
    with nginx(tmp_path, server.port) as port:
        origin = f"https://127.0.0.1:{port}"
        tls = ssl.create_default_context(cafile=tmp_path / "fullchain.pem")
        options = {"verify": tls, "trust_env": False, "timeout": PATIENCE}
        with httpx.Client(base_url=origin, headers={"Origin": origin}, **options) as browser:
            assert browser.get("/v1/notebooks/discover").status_code == 401
            cookie = browser.post("/v1/auth", json={"key": key}).headers["Set-Cookie"]
            assert "; Secure" in cookie
            session = ok(browser.post("/v1/notebooks/open", json={"path": str(path)}))["session_id"]
            # More than nginx takes by default.
            padded = b'{"source": "print(6 * 9)"}' + b" " * 2**21
            ok(browser.put(f"/v1/notebooks/{session}/cells/a", content=padded))
        url = f"wss://127.0.0.1:{port}/v1/notebooks/ws/{session}"
        # This client reads and writes in two threads, and now and then hangs under TLS 1.3.
        tls.maximum_version = ssl.TLSVersion.TLSv1_2
        options = {"ssl": tls, "proxy": None, "origin": origin}
        with pytest.raises(InvalidStatus, match="403"):
            connect(url, **options)
        headers = {"Cookie": cookie.partition(";")[0]}
        with connect(url, additional_headers=headers, **options) as connection:
            ws = Socket(connection)
            ws.expect("presence", you="ann")
            ws.send("cell_execute", cell_id="a")
            assert ws.expect("cell_output", cell_id="a")["stdout"] == "54\n"
