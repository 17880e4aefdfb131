"""The small process above each kernel, which sees that nothing outlives the kernel or the server.

It holds one end of a socket whose other end only the server has. To interrupt a request, the
server writes its number, or 0 for whatever is running. To end everything, the server closes the
socket or dies. The supervisor writes back how the kernel ended. Any other word from the server is
a question: see `strata_kernel.common.usage`.

Being a separate process, it works while a cell holds the GIL, and the server never needs a process
id, which would mean nothing across a sandbox. For the same reason it is what answers a kernel's
system calls, and writes its large values: see `strata_kernel.syscalls` and `.background`.
"""

from __future__ import annotations

import json
import mmap
import os
import selectors
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from strata_kernel import USES_LINUX, system

if TYPE_CHECKING:
    from strata_kernel.background.writer import BlobWriter, WriterChannel
    from strata_kernel.syscalls.log import SyscallLog

Answer = Callable[[str], Any]

_STDERR_TAIL_BYTES = 4000
_RUNNING, _CANCELLED, _INTERRUPTED = 0, 1, 2
_SHARED_BYTES = 24
_REMINDER_SECONDS = 0.25  # See `interrupts.StopGuard`.


class SupervisorHandle:
    """What a kernel shares with its supervisor: a socket, output pipes and request numbers."""

    def __init__(self, server: socket.socket, pipes: dict[str, int], memory: int) -> None:
        self.server, self.pipes, self._memory = server, pipes, memory
        self.writer: WriterChannel | None = None
        # In shared memory, so that an interrupt neither misses a request that has not begun nor
        # hits the one after it.
        self._requests = memoryview(mmap.mmap(memory, _SHARED_BYTES)).cast("Q")

    @classmethod
    def create(cls, server: socket.socket) -> SupervisorHandle:
        pipes = {"stdout": system.redirect_to_pipe(1), "stderr": system.redirect_to_pipe(2)}
        return cls(server, pipes, -1 if USES_LINUX else system.unnamed_file(bytes(_SHARED_BYTES)))

    def hand_over(self) -> list[int]:
        """Descriptors that outlast an exec, from which `take_over` makes this handle again."""
        descriptors = [self.server.fileno(), *self.pipes.values(), self._memory]
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        return descriptors

    @classmethod
    def take_over(cls, descriptors: list[int]) -> SupervisorHandle:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        server, stdout, stderr, memory = descriptors
        handle = cls(socket.socket(fileno=server), {"stdout": stdout, "stderr": stderr}, memory)
        os.close(memory)
        return handle

    def report(self, **status: Any) -> None:
        with suppress(OSError):
            self.server.sendall(json.dumps(status).encode() + b"\n")

    def begin(self, request: int) -> None:
        """0 stands for no request, or for one that has no number."""
        self._requests[_RUNNING] = request

    def cancel_up_to(self, request: int) -> None:
        self._requests[_CANCELLED] = request

    @property
    def cancelled(self) -> bool:
        """Whether the running request has been cancelled."""
        return 0 < self._requests[_RUNNING] <= self._requests[_CANCELLED]

    @property
    def had_interrupt(self) -> bool:
        """Whether the running request is known to have handled the last interrupt."""
        return self._requests[_INTERRUPTED] == self._requests[_RUNNING]

    @had_interrupt.setter
    def had_interrupt(self, had: bool) -> None:
        self._requests[_INTERRUPTED] = self._requests[_RUNNING] if had else 0


def fork_under_supervisor(
    server: socket.socket,
    directory: str,
    fork_requests: socket.socket | None = None,
    is_traced: bool = True,
) -> SupervisorHandle:
    """Fork, and return in the child. This process supervises it, and then removes `directory`.

    When a kernel ends, all that it started is killed. With `fork_requests` the child is a fork
    server that reads that socket, and its kernels live on after it.
    """
    server.set_inheritable(False)
    handle = SupervisorHandle.create(server)
    runs_cells = is_traced and not fork_requests
    if runs_cells:  # These need xxhash, and the supervisor of any other program has no packages.
        from strata_kernel.background.writer import BlobWriter, WriterChannel
        from strata_kernel.syscalls import log
    syscalls = log.SyscallLog.create() if runs_cells else None
    handle.writer = WriterChannel() if runs_cells and USES_LINUX else None
    if not (child := system.fork_supervised()):
        if handle.writer:
            handle.writer.keep_kernel_side()
        if syscalls:
            syscalls.supervisor_end.close()
            log.current = syscalls
        return handle
    try:
        if fork_requests:
            fork_requests.close()
        writer = BlobWriter(handle.writer, child) if handle.writer else None
        answer = _watch(syscalls, directory, child, writer) if syscalls else None
        code = _supervise(handle, child, answer, ends_with_child=not fork_requests)
        if code is None:
            system.kill(child)  # It may not lead its group yet.
        if copies := writer.stop_accepting() if writer else ():
            system.kill_children_except(copies)
        else:
            system.kill_group(child)
            system.kill_children()
        shutil.rmtree(directory, ignore_errors=True)
        handle.report(exit=code, output=_unsent_text(handle.pipes["stderr"]))
        if writer:
            writer.wait()
    finally:
        os._exit(0)


def _watch(
    syscalls: SyscallLog, directory: str, child: int, writer: BlobWriter | None
) -> Answer | None:
    """Start answering the kernel's system calls. Returns what answers the server's questions."""
    syscalls.kernel_end.close()
    try:
        from strata_kernel.kernel.usage import KernelMonitor
        from strata_kernel.syscalls.gate import Gate
        from strata_kernel.syscalls.listener import listen
    except ImportError:  # The kernel then does without.
        syscalls.supervisor_end.close()
        return None
    gate = Gate(syscalls, directory, child)
    system.start_hidden_thread(partial(listen, syscalls, gate, directory))
    return KernelMonitor(gate, writer.copies if writer else ()).answer


def _supervise(
    handle: SupervisorHandle, child: int, answer: Answer | None, ends_with_child: bool
) -> int | None:
    """Pass on interrupts until it is time to end. Returns the child's exit code, if it has one."""
    signals = system.signal_pipe()
    selector = selectors.DefaultSelector()
    selector.register(signals, selectors.EVENT_READ)
    selector.register(handle.server, selectors.EVENT_READ)
    codes: dict[int, int | None] = {child: None}
    next_reminder = 0.0
    while system.reap_children(codes) and not (ends_with_child and codes[child] is not None):
        if (is_stopping := handle.cancelled) and time.monotonic() > next_reminder:
            if not handle.had_interrupt:
                system.remind(child)
            next_reminder = time.monotonic() + _REMINDER_SECONDS
        for key, _ in selector.select(_REMINDER_SECONDS if is_stopping else None):
            try:
                data = os.read(key.fd, 4096)
            except ConnectionError:
                data = b""
            if not data or (key.fd == signals and system.asks_to_terminate(data)):
                return codes[child]
            for word in data.split() if key.fd != signals else ():
                if not word.isdigit():
                    handle.report(answer=answer and answer(word.decode()))
                    continue
                if request := int(word):
                    handle.cancel_up_to(request)
                if not request or handle.cancelled:
                    handle.had_interrupt = False
                    system.interrupt_group(child)
                    next_reminder = time.monotonic() + _REMINDER_SECONDS
    return codes[child]


def _unsent_text(pipe: int) -> str:
    """The end of what the kernel wrote but never published: often the reason for a crash."""
    try:
        return os.read(pipe, system.PIPE_BYTES)[-_STDERR_TAIL_BYTES:].decode(errors="replace")
    except BlockingIOError:
        return ""
