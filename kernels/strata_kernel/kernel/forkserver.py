"""The process that imports a notebook's modules once and forks its kernels. Linux only.

The server sends `{"modules": [...]}`, which is answered when they are imported, or else the options
of a new kernel, along with the socket for that kernel's supervisor. A kernel that is wanted before
those imports are done pauses them, until the next message, which may be just `{}`.
"""

from __future__ import annotations

import gc
import json
import os
import socket
import sys
import time
from enum import Enum
from typing import Any, NoReturn

from strata_kernel import system
from strata_kernel.kernel import startup
from strata_kernel.kernel.supervisor import fork_under_supervisor

# How long a request for a kernel waits for the import under way, which its cell probably needs.
_IMPORT_GRACE_SECONDS = 1.5
_IMPORT_TIMEOUT_SECONDS = 120
# At most. That kernel imports the same libraries, and takes a third longer if we do so meanwhile.
_PAUSE_SECONDS = 3
_FORK_SAFE_THREADS = ("jemalloc",)


class _ImportOutcome(Enum):
    """How an import went, as the byte that the importer sends to its standby."""

    CLEAN, STARTED_THREADS, FAILED = b"c", b"t", b"f"


class ForkServer:
    """A kernel that is built but never run, and that forks a copy of itself on request."""

    def __init__(self, kernel: Any, requests: socket.socket) -> None:
        self._kernel, self._requests = kernel, requests
        self._close_in_kernels = [requests]
        self._to_import: list[str] | None = None  # None when the server awaits no answer.
        self._import_after_fork: list[str] = []  # These start threads, which a fork would lose.
        self._is_paused = False
        requests.set_inheritable(False)

    def serve(self) -> NoReturn:
        while True:
            seconds, self._is_paused = _PAUSE_SECONDS if self._is_paused else 0, False
            if self._to_import is None or _readable([self._requests], seconds):
                self._handle_request()
            elif not self._to_import:
                self._to_import = None
                self._kernel.shell.warm_up()
                self._requests.send(b"{}")
            elif startup.can_preimport(module := self._to_import.pop(0)):
                outcome = self._try_import(module)
                if outcome is _ImportOutcome.STARTED_THREADS:
                    self._import_after_fork.append(module)

    def _handle_request(self) -> None:
        data, server = system.receive_with_socket(self._requests)
        if not data:
            system.kill_group(0)  # This process and any import under way, but no kernel.
        options = json.loads(data)
        if server:
            self._fork_kernel(server, options)
            self._is_paused = bool(self._to_import) and not options["spare"]
        elif "modules" in options:
            self._to_import = options["modules"]

    def _fork_kernel(self, server: socket.socket, options: dict[str, Any]) -> None:
        gc.freeze()  # So that collections in the kernels do not copy the pages they share.
        if not system.fork_detached():  # Our own supervisor reaps the new one.
            server.close()
            return
        for each in self._close_in_kernels:
            each.close()
        for pipe in self._kernel.supervisor.pipes.values():
            os.close(pipe)
        self._kernel.supervisor = fork_under_supervisor(server, options["directory"])
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # Python's own `random` reseeds itself after a fork.
        modules = self._import_after_fork if options["spare"] else ()
        startup.run_kernel(self._kernel, options["directory"], options["key"], modules)

    def _try_import(self, module: str) -> _ImportOutcome:
        """Import a module, and go back to the state before the import if it went badly.

        A fork of this process stands by. It makes the kernels that cannot wait, and returns in
        the importer's place if the import fails, prints, crashes, hangs or starts a thread.
        """
        receiver, sender = socket.socketpair()
        importer = os.getpid()
        if not (standby := system.fork()):
            sender.close()
            with receiver:
                outcome = self._stand_by(importer, receiver)
            if outcome is _ImportOutcome.CLEAN:
                os._exit(0)
            return outcome
        receiver.close()
        outcome = _ImportOutcome.FAILED
        if startup.import_quietly(module, self._kernel.shell, self._kernel.supervisor):
            outcome = _ImportOutcome.STARTED_THREADS if _has_threads() else _ImportOutcome.CLEAN
        with sender:
            sender.send(outcome.value)
        if outcome is not _ImportOutcome.CLEAN:
            os._exit(0)
        system.wait_for_child(standby)
        return outcome

    def _stand_by(self, importer: int, receiver: socket.socket) -> _ImportOutcome:
        self._close_in_kernels = [self._requests, receiver]
        deadline = time.monotonic() + _IMPORT_TIMEOUT_SECONDS
        _readable([receiver], _IMPORT_GRACE_SECONDS)
        while _readable([receiver, self._requests], max(deadline - time.monotonic(), 0)):
            if _readable([receiver], 0):
                return _ImportOutcome(receiver.recv(1) or _ImportOutcome.FAILED)
            self._handle_request()
        system.kill(importer)
        return _ImportOutcome.FAILED


def _has_threads() -> bool:
    """Whether threads outlast a trial fork. OpenBLAS's stop for one, and restart when needed."""
    if not _unsafe_threads():
        return False
    if not (child := system.fork()):
        os._exit(0)
    system.wait_for_child(child)
    return bool(_unsafe_threads())


def _unsafe_threads() -> list[str]:
    return [name for name in system.other_thread_names() if not name.startswith(_FORK_SAFE_THREADS)]


def _readable(sockets: list[socket.socket], seconds: float) -> bool:
    return bool(system.poller(sockets).poll(seconds * 1000))
