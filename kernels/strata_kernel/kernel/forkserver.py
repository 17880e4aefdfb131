"""The parent that imports a notebook's modules once and forks its kernels. Linux only.

The server sends `{"modules": [...]}`, answered when they are imported, or a kernel's order with
its lifeline attached.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import Any, NoReturn

from strata_kernel.kernel import preimport, startup, supervisor

_PATIENCE_SECONDS = 1.5  # The cell that waits for a kernel probably wants this very import.
_IMPORT_SECONDS = 120
_FORK_SAFE_THREADS = ("jemalloc",)
_FIT, _THREADED, _UNFIT = b"f", b"t", b"u"


class ForkServer:
    def __init__(self, kernel: Any, requests: socket.socket) -> None:
        self._kernel, self._requests = kernel, requests
        self._private = [requests]  # What kernels must not inherit.
        self._pending: list[str] | None = None  # None when the server awaits no answer.
        self._after_fork: list[str] = []  # Modules that start threads, which no fork would have.
        requests.set_inheritable(False)

    def serve(self) -> NoReturn:
        while True:
            if self._pending is None or _readable([self._requests], 0):
                self._take_request()
            elif self._pending:
                module = self._pending.pop(0)
                if preimport.is_candidate(module) and self._try(module) == _THREADED:
                    self._after_fork.append(module)
            else:
                self._pending = None
                self._kernel.shell.rehearse()
                self._requests.send(b"{}")

    def _take_request(self) -> None:
        data, descriptors, _, _ = socket.recv_fds(self._requests, 1 << 18, 1)
        if not data:
            os.killpg(0, signal.SIGKILL)  # This process and any import under way, but no kernel.
        order = json.loads(data)
        if descriptors:
            self._fork_kernel(socket.socket(fileno=descriptors[0]), order)
        else:
            self._pending = order["modules"]

    def _fork_kernel(self, lifeline: socket.socket, order: dict[str, Any]) -> None:
        gc.freeze()  # So that collections in the kernels do not copy the pages they share.
        if middle := _fork():
            lifeline.close()
            os.waitpid(middle, 0)
            return
        os.setsid()
        if _fork():  # Forking twice leaves the kernel's reaper to ours, so we never wait for it.
            os._exit(0)
        for each in self._private:
            each.close()
        for pipe in self._kernel.ward.pipes.values():
            os.close(pipe)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ward = supervisor.guard(lifeline, order["directory"])
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # Python's own `random` does this by itself.
        startup.run_kernel(self._kernel, ward, order, self._after_fork if order["spare"] else ())

    def _try(self, module: str) -> bytes:
        """Import a module, and go back to how things were if that went badly.

        A copy of this process stands by. It makes the kernels that cannot wait, and returns in
        this one's place if the import fails, prints, crashes, hangs or starts a thread.
        """
        hear, tell = socket.socketpair()
        importer = os.getpid()
        standby = _fork()
        if not standby:
            tell.close()
            with hear:
                verdict = self._stand_by(importer, hear)
            if verdict == _FIT:
                os._exit(0)
            return verdict
        hear.close()
        verdict = _UNFIT
        if preimport.import_quietly(module, self._kernel.shell, self._kernel.ward):
            verdict = _THREADED if _has_threads() else _FIT
        with tell:
            tell.send(verdict)
        if verdict != _FIT:
            os._exit(0)
        with suppress(ChildProcessError):
            os.waitpid(standby, 0)
        return verdict

    def _stand_by(self, importer: int, hear: socket.socket) -> bytes:
        self._private = [self._requests, hear]
        deadline = time.monotonic() + _IMPORT_SECONDS
        _readable([hear], _PATIENCE_SECONDS)
        while _readable([hear, self._requests], max(deadline - time.monotonic(), 0)):
            if _readable([hear], 0):
                return hear.recv(1) or _UNFIT
            self._take_request()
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


def _readable(sockets: list[socket.socket], seconds: float) -> bool:
    events = select.poll()
    for each in sockets:
        events.register(each, select.POLLIN)
    return bool(events.poll(seconds * 1000))
