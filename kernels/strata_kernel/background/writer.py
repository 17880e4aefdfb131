"""The supervisor's side: writing blobs from the memory of a kernel or its frozen copies."""

from __future__ import annotations

import _thread
import json
import os
import socket
import time
from collections.abc import Container
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from strata_kernel import system
from strata_kernel.common.drafts import Draft

Spans = list[tuple[int, int]]  # The address and size of each chunk of a blob.

_PIECE_BYTES = 1 << 20
_PAUSE_SECONDS, _LONGEST_WAIT_SECONDS = 0.15, 2.0


class WriterChannel:
    """What joins a kernel to its writer, made before the supervisor forks the kernel."""

    def __init__(self) -> None:
        self.kernel_end, self.supervisor_end = socket.socketpair()
        # Frozen copies wait on a pipe that nobody writes to, so they end if the supervisor does.
        self.pipe, self._pipe_sink = os.pipe()

    def keep_kernel_side(self) -> None:
        self.supervisor_end.close()
        os.close(self._pipe_sink)

    def keep_supervisor_side(self) -> None:
        self.kernel_end.close()
        os.close(self.pipe)


@dataclass
class _Pending:
    """A blob on its way. If one job finds its memory changed, another may still write it."""

    draft: Draft
    jobs: int = 0


class BlobWriter:
    """The threads that take a kernel's requests, and write one value at a time."""

    def __init__(self, channel: WriterChannel, kernel: int) -> None:
        channel.keep_supervisor_side()
        self._socket, self._kernel = channel.supervisor_end, kernel
        self._accepting, self._writing = _thread.allocate_lock(), _thread.allocate_lock()
        self._jobs: dict[int, _thread.LockType] = {}  # By request. Locked until it is done.
        self._copies: set[int] = set()
        self._pending: dict[Path, _Pending] = {}
        self._claiming = _thread.allocate_lock()  # Guards `_pending`.
        self._last_request = 0.0
        system.start_hidden_thread(self._serve)

    @property
    def copies(self) -> Container[int]:
        """A live view of the frozen copies' process ids."""
        return self._copies

    def stop_accepting(self) -> list[int]:
        """Returns the frozen copies that are still needed."""
        self._accepting.acquire()
        return list(self._copies)

    def wait(self) -> None:
        for unfinished in list(self._jobs.values()):
            unfinished.acquire()

    def _serve(self) -> None:
        with suppress(OSError, ValueError), self._socket, self._socket.makefile("rb") as lines:
            for number, process, folder, blobs in map(json.loads, lines):
                self._last_request = time.monotonic()
                try:
                    with self._accepting:
                        self._start(number, process, Path(folder), blobs)
                except (OSError, RuntimeError, MemoryError):  # The kernel then writes them itself.
                    self._socket.sendall(b"%d no\n" % number)
                else:
                    self._socket.sendall(b"%d yes\n" % number)

    def _start(self, number: int, process: int, folder: Path, blobs: dict[str, Spans]) -> None:
        with ExitStack() as stack:
            (unfinished := _thread.allocate_lock()).acquire()
            self._jobs[number] = unfinished
            stack.callback(unfinished.release)
            stack.callback(self._jobs.pop, number)
            memory = stack.enter_context(open(f"/proc/{process}/mem", "rb", buffering=0)).fileno()
            if process != self._kernel:
                every_span = [span for spans in blobs.values() for span in spans]
                _require_frozen(process, memory, every_span, folder)
                system.end_first_if_memory_runs_out(process)
                self._copies.add(process)
                stack.callback(self._copies.discard, process)
            folder.mkdir(parents=True, exist_ok=True)
            drafts = {}
            for name, spans in blobs.items():
                drafts[self._claim(folder / name, sum(size for _, size in spans))] = spans
                stack.callback(self._let_go, folder / name)
            cleanup = stack.pop_all()
            try:
                _thread.start_new_thread(self._write, (process, memory, drafts, cleanup))
            except RuntimeError:
                cleanup.close()
                raise

    def _claim(self, blob: Path, size: int) -> Draft:
        with self._claiming:
            if blob not in self._pending:
                self._pending[blob] = _Pending(Draft(blob, size))
            pending = self._pending[blob]
            if not pending.draft.is_in_place():
                raise OSError("the draft was just finished or deleted")
            pending.jobs += 1
            return pending.draft

    def _let_go(self, blob: Path) -> None:
        with self._claiming:
            self._pending[blob].jobs -= 1
            if not self._pending[blob].jobs:
                self._pending.pop(blob).draft.close()

    def _write(
        self, process: int, memory: int, drafts: dict[Draft, Spans], cleanup: ExitStack
    ) -> None:
        """A failure costs a replay, as if the blob had been evicted."""
        is_frozen = process != self._kernel
        if not is_frozen:
            self._wait_for_a_pause()
        with cleanup, self._writing:
            for draft, spans in drafts.items():
                with suppress(OSError, MemoryError):
                    if draft.is_in_place():
                        _fill(draft, memory, spans, is_frozen)
            if is_frozen:
                system.kill_child(process)

    def _wait_for_a_pause(self) -> None:
        """Cells that make large values quickly need all the memory's bandwidth themselves."""
        latest = time.monotonic() + _LONGEST_WAIT_SECONDS
        while (left := min(self._last_request + _PAUSE_SECONDS, latest) - time.monotonic()) > 0:
            time.sleep(left)


def _require_frozen(copy: int, memory: int, spans: Spans, folder: Path) -> None:
    """Memory that is shared goes on changing, and a driver may keep its own out of a copy."""
    shared = system.shared_memory_of(copy, folder)
    for address, size in spans:
        is_shared = any(address < each.stop and each.start < address + size for each in shared)
        if is_shared or not os.pread(memory, 1, address + size // 2):
            raise OSError("the memory is not frozen")


def _fill(draft: Draft, memory: int, spans: Spans, is_frozen: bool) -> None:
    """What is read from a running kernel counts only if it has the hash that names the blob."""
    buffer, hasher = memoryview(bytearray(_PIECE_BYTES)), xxhash.xxh3_128()
    draft.file.seek(0)
    for address, size in spans:
        end = address + size
        while address < end:
            if not (count := os.preadv(memory, [buffer[: end - address]], address)):
                raise ProcessLookupError("the process was killed")
            if not is_frozen:
                hasher.update(buffer[:count])
            draft.file.write(buffer[:count])
            address += count
    if is_frozen or hasher.hexdigest() == draft.blob.name:
        draft.finish()
