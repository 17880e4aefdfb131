"""The parent that imports a notebook's modules once and forks its kernels. Linux only.

The server sends `{"modules": [...]}`, answered when they are imported, or a kernel's order with
its lifeline attached, which is served between two imports.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import socket
import sys
import warnings
from contextlib import suppress
from typing import Any, NoReturn

from strata_kernel import preimport, reaper, startup

_PATIENCE_SECONDS = 5  # How long one import may keep a request for a kernel waiting.
_FORK_SAFE_THREADS = ("jemalloc",)
_FIT, _THREADED, _UNFIT = b"f", b"t", b"u"


def serve(kernel: Any, requests: socket.socket) -> NoReturn:
    requests.set_inheritable(False)
    pending: list[str] | None = None
    after_fork: list[str] = []
    while True:
        if pending is None or _readable([requests], 0):
            data, descriptors, _, _ = socket.recv_fds(requests, 1 << 18, 1)
            if not data:
                os._exit(0)
            order = json.loads(data)
            if descriptors:
                lifeline = socket.socket(fileno=descriptors[0])
                _fork_kernel(
                    kernel, requests, lifeline, order, after_fork if order["spare"] else []
                )
            else:
                pending = order["modules"]
        elif pending:
            module = pending.pop(0)
            if preimport.is_candidate(module) and _try(module, kernel, requests) == _THREADED:
                after_fork.append(module)
        else:
            pending = None
            kernel.shell.rehearse()
            requests.send(b"{}")


def _fork_kernel(
    kernel: Any,
    requests: socket.socket,
    lifeline: socket.socket,
    order: dict[str, Any],
    modules: list[str],
) -> None:
    gc.freeze()  # So that collections in the kernels do not copy the pages they share.
    if middle := _fork():
        lifeline.close()
        os.waitpid(middle, 0)
        return
    if _fork():  # Forking twice leaves the kernel's reaper to ours, so we never wait for it.
        os._exit(0)
    requests.close()
    for pipe in kernel.ward.pipes.values():
        os.close(pipe)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ward = reaper.guard(lifeline, order["directory"])
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Python's own `random` does this by itself.
    startup.run_kernel(kernel, ward, order, modules)


def _try(module: str, kernel: Any, requests: socket.socket) -> bytes:
    """Import a module, and go back to how things were if that went badly.

    A copy of this process stands by, and returns in its place if the import fails, prints,
    crashes, hangs or starts a thread, which no fork would have.
    """
    hear, tell = socket.socketpair()
    importer = os.getpid()
    if standby := _fork():
        hear.close()
        if not preimport.import_quietly(module, kernel.shell, kernel.ward):
            os._exit(0)
        if _has_threads():
            tell.send(_THREADED)
            os._exit(0)
        os.kill(standby, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(standby, 0)
        tell.close()
        return _FIT
    tell.close()
    with hear:
        _readable([hear, requests], None)
        if _readable([hear], _PATIENCE_SECONDS):
            return hear.recv(1) or _UNFIT
    with suppress(ProcessLookupError):
        os.kill(importer, signal.SIGKILL)
    return _UNFIT


def _has_threads() -> bool:
    """Whether threads remain that do not, like OpenBLAS's, stop for a fork and start after it."""
    if not _other_threads():
        return False
    if not (child := _fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return bool(_other_threads())


def _other_threads() -> list[str]:
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            names.append(name.read())
    return [name for name in names if not name.startswith(_FORK_SAFE_THREADS)]


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About threads, which we have looked at.
        return os.fork()


def _readable(sockets: list[socket.socket], seconds: float | None) -> bool:
    events = select.poll()
    for each in sockets:
        events.register(each, select.POLLIN)
    return bool(events.poll(seconds and seconds * 1000))
