"""The small process above each kernel, which sees that nothing outlives the kernel or the server.

It holds one end of a *lifeline*, a socket whose other end only the server has. The server writes
the number of a request to interrupt it, or 0 for whatever runs, and hangs up, or dies, to end
everything. The reaper writes how the kernel ended.

Being a separate process, it works while a cell holds the GIL, and the server never needs a process
id, which would mean nothing across a sandbox.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import mmap
import os
import selectors
import shutil
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

libc = ctypes.CDLL(None)

_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PIPE_BYTES = 1 << 20
_LAST_WORDS_BYTES = 4000
_RUNNING, _CANCELLED = 0, 1


class SupervisorHandle:
    """What a guarded process shares with its reaper."""

    def __init__(self, lifeline: socket.socket) -> None:
        self.lifeline = lifeline
        self.pipes = {"stdout": _redirect(1), "stderr": _redirect(2)}
        # In shared memory, so that an interrupt neither misses a request that has not begun nor
        # hits the one after it.
        self._requests = memoryview(mmap.mmap(-1, 16)).cast("Q")

    def report(self, **facts: Any) -> None:
        with suppress(OSError):
            self.lifeline.sendall(json.dumps(facts).encode() + b"\n")

    def begin(self, request: int) -> None:
        self._requests[_RUNNING] = request

    def cancel(self, request: int) -> bool:
        """Cancel every request up to this one, and say whether the running one is among them."""
        self._requests[_CANCELLED] = request
        return self.cancelled

    @property
    def cancelled(self) -> bool:
        return 0 < self._requests[_RUNNING] <= self._requests[_CANCELLED]


def guard(
    lifeline: socket.socket, directory: str, parent_of_kernels: socket.socket | None = None
) -> SupervisorHandle:
    """Fork, and return in the child. This process stays as its reaper, and removes `directory`.

    The end of a kernel ends all that it started. The kernels of a parent, which is known by the
    socket that it takes requests from, live on after it.
    """
    lifeline.set_inheritable(False)
    ward = SupervisorHandle(lifeline)
    if _LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Adopt what leaves the process group.
    child = os.fork()
    if not child:
        os.setsid()
        if _LINUX:
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        return ward
    try:
        if parent_of_kernels:
            parent_of_kernels.close()
        code = _watch(ward, child, ends_with_child=not parent_of_kernels)
        if code is None:
            os.kill(child, signal.SIGKILL)  # It may not lead its group yet.
        _kill_descendants(child)
        shutil.rmtree(directory, ignore_errors=True)
        ward.report(exit=code, output=_last_words(ward.pipes["stderr"]))
    finally:
        os._exit(0)


def _redirect(descriptor: int) -> int:
    """Point a descriptor at a new pipe, and return the end to read from."""
    source, sink = os.pipe()
    if sys.platform == "linux":
        with suppress(OSError):  # Native code that fills the pipe while it holds the GIL blocks.
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    os.set_blocking(source, False)
    os.dup2(sink, descriptor)
    os.close(sink)
    return source


def _watch(ward: SupervisorHandle, child: int, ends_with_child: bool) -> int | None:
    """Pass on interrupts until it is time to end. Returns the child's exit code, if it has one."""
    signals, wakeup = os.pipe()  # Never closed, since signals still come while it cleans up.
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    selector = selectors.DefaultSelector()
    selector.register(signals, selectors.EVENT_READ)
    selector.register(ward.lifeline, selectors.EVENT_READ)
    code = None
    while True:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return code
        if code is not None and ends_with_child:
            return code
        for key, _ in selector.select():
            try:
                data = os.read(key.fd, 4096)
            except ConnectionError:
                return code
            if key.fd == signals:
                if signal.SIGTERM in data or signal.SIGHUP in data:
                    return code
            elif not data:
                return code
            elif not (request := int(data.split()[-1])) or ward.cancel(request):
                with suppress(OSError):
                    os.killpg(child, signal.SIGINT)


def _kill_descendants(child: int) -> None:
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            # Each death may leave this process more orphans.
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():
                    with suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
                os.wait()


def _children() -> list[int]:
    """This process's children. Only Linux gives it any but the one that it forked."""
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc") if _LINUX else ()):
        with suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry))
    return found


def _last_words(pipe: int) -> str:
    """What was written to standard error and never sent: often the reason for a crash."""
    try:
        return os.read(pipe, _PIPE_BYTES)[-_LAST_WORDS_BYTES:].decode(errors="replace")
    except BlockingIOError:
        return ""
