"""A program that joins listeners in a tenant's network to the same ports of the host's loopback.

Its arguments are the listeners' descriptors. It ends when its standard input does.
"""

from __future__ import annotations

import socket
import sys
import threading
import time
from contextlib import suppress

_MOST_CONNECTIONS = 256  # For each port. Further ones wait.


def _accept_forever(listener: socket.socket) -> None:
    free = threading.Semaphore(_MOST_CONNECTIONS)
    while free.acquire():
        try:
            inside, _ = listener.accept()
        except OSError:  # Out of descriptors, until another connection ends.
            free.release()
            time.sleep(0.1)
        else:
            threading.Thread(target=_relay, args=(inside, free), daemon=True).start()


def _relay(inside: socket.socket, free: threading.Semaphore) -> None:
    with suppress(OSError), inside:
        address = "localhost", inside.getsockname()[1]
        with socket.create_connection(address) as outside:
            replies = threading.Thread(target=_copy, args=(outside, inside), daemon=True)
            replies.start()
            _copy(inside, outside)
            replies.join()
    free.release()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(2**16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    for descriptor in sys.argv[1:]:
        listening = socket.socket(fileno=int(descriptor))
        threading.Thread(target=_accept_forever, args=(listening,), daemon=True).start()
    sys.stdin.read()
