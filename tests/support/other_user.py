"""Calls made by another OS user of this machine."""

import json
import os
import subprocess
import sys

from tests.support.kernels import missing
from tests.support.server import PATIENCE

_CALL = """\
import http.client, json, os, sys, encodings.idna
port, method, path, headers = json.loads(sys.argv[1])
os.setuid(65534)
connection = http.client.HTTPConnection("127.0.0.1", port)
connection.request(method, path, headers=headers)
print(connection.getresponse().status)
"""
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def status_for_nobody(port, path, method="GET", **headers):
    if os.geteuid() != 0:
        missing("root, to act as another user,")
    command = [sys.executable, "-c", _CALL, json.dumps([port, method, path, headers])]
    return int(subprocess.run(command, capture_output=True, timeout=PATIENCE, check=True).stdout)
