"""Stand-ins for cloud services, on loopback, and variables that keep clients from the real ones."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import boto3
from moto.server import ThreadedMotoServer

AWS_KEY, AWS_SECRET, REGION = "dummy-key-id", "dummy-secret-access-key", "us-east-1"
NO_REAL_CLOUDS = {
    "AWS_ACCESS_KEY_ID": AWS_KEY,
    "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
    "AWS_DEFAULT_REGION": REGION,
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "SNOWFLAKE_DISABLE_PLATFORM_DETECTION": "true",
    "NO_PROXY": "127.0.0.1",
}


class Aws:
    def __init__(self, url):
        self.url = url

    def client(self, service):
        session = boto3.Session(AWS_KEY, AWS_SECRET, region_name=REGION)
        return session.client(service, endpoint_url=self.url)


@contextlib.contextmanager
def aws():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        yield Aws(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    finally:
        server.stop()


@contextlib.contextmanager
def json_service(answer):
    """`answer(request)` gives a status, a body and perhaps headers. The server keeps `requests`.

    A body of bytes is sent as it is.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            parts = urlsplit(self.path)
            self.route, self.query = parts.path, dict(parse_qsl(parts.query))
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(self)
            status, body, *more = answer(self)
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            headers = {"Content-Type": "application/json", "Content-Length": len(content)}
            for name, value in (headers | dict(*more)).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_HEAD = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
