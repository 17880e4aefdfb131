"""The kernel's side: choosing the blobs to write in the background, and handing them over."""

from __future__ import annotations

import itertools
import json
import os
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from strata_kernel import system
from strata_kernel.background.writer import WriterChannel
from strata_kernel.common import drafts
from strata_kernel.common.blobs import Bytes, size_of
from strata_kernel.tracing import memory

_FEWEST_BYTES = 16 << 20  # A smaller value is written in the time that freezing takes.
_FEWEST_BLOB_BYTES = 1 << 18
_BYTES_PER_OBJECT = 64
_WRITTEN_BYTES_PER_SECOND = 1e9
_SMALL_CHUNK_BYTES = 1 << 16
_MOST_DRAFTS = 256  # Each holds one of the supervisor's descriptors.


class _Job(NamedTuple):
    """Blobs that were handed over together."""

    blobs: list[Path]  # In the order in which they are written.
    memory: int  # The most that their frozen copy can come to hold alone.
    is_frozen: bool = True
    framing: Sequence[Bytes] = ()  # With no copy, this keeps the pickle's own chunks in place.


class WriterClient:
    """A kernel's handle on its supervisor's `BlobWriter`."""

    def __init__(self, channel: WriterChannel) -> None:
        self._channel, self._answers = channel, channel.kernel_end.makefile("rb")
        self._process, self._lock = os.getpid(), threading.Lock()
        self._jobs: list[_Job] = []
        self._numbers = itertools.count()
        setting = os.environ.get("STRATA_BACKGROUND_WRITE_BYTES", "")
        is_given = setting.isdecimal() or setting == "never"
        self._threshold = float(setting.replace("never", "inf")) if is_given else None

    def write(
        self, folder: Path, contents: Mapping[str, Sequence[Bytes]], seconds_to_remake: float
    ) -> Collection[str]:
        """Returns the blobs that will be written. The caller must write the others."""
        size = sum(map(size_of, contents.values()))
        is_cheap = size >= max(_FEWEST_BYTES, seconds_to_remake * _WRITTEN_BYTES_PER_SECOND)
        if os.getpid() != self._process or not (names := self._worth_it(contents, is_cheap)):
            return ()
        with self._lock, suppress(OSError):
            self._jobs = [j for j in self._jobs if drafts.size_to_come(j.blobs[-1]) is not None]
            names = names[: _MOST_DRAFTS - sum(len(job.blobs) for job in self._jobs)]
            taken = {name: contents[name] for name in names}
            hand_over = self._hand_over_in_place if is_cheap else self._hand_over_frozen
            if taken and (job := hand_over(folder, taken)):
                self._jobs.append(job)
                return names
        return ()

    def has_frozen(self, blob: Path) -> bool:
        return any(job.is_frozen and blob in job.blobs for job in self._jobs)

    def _worth_it(self, contents: Mapping[str, Sequence[Bytes]], is_cheap: bool) -> list[str]:
        sizes = {name: size_of(chunks) for name, chunks in contents.items()}
        if self._threshold is not None:
            return [n for n in sizes if sizes[n]] if sum(sizes.values()) >= self._threshold else []
        names = [name for name, size in sizes.items() if size >= _FEWEST_BLOB_BYTES]
        size = sum(map(sizes.__getitem__, names))
        # Merely using an object writes its reference count, after which its page must be copied.
        is_large = size >= _FEWEST_BYTES and size >= sys.getallocatedblocks() * _BYTES_PER_OBJECT
        return names if is_large or is_cheap else []

    @cached_property
    def _freezer(self) -> system.Freezer:
        return system.Freezer(self._channel.pipe)

    def _hand_over_in_place(
        self, folder: Path, contents: Mapping[str, Sequence[Bytes]]
    ) -> _Job | None:
        if not self._ask(self._process, folder, contents):
            return None
        chunks = (chunk for each in contents.values() for chunk in each)
        framing = [each for each in chunks if size_of([each]) < _SMALL_CHUNK_BYTES]
        return _Job([folder / name for name in contents], 0, False, framing)

    def _hand_over_frozen(
        self, folder: Path, contents: Mapping[str, Sequence[Bytes]]
    ) -> _Job | None:
        held = memory.resident_bytes()
        if 2 * (held + sum(job.memory for job in self._jobs)) >= memory.spare_bytes():
            return None
        copy, is_taken = self._freezer.copy(), False
        try:
            is_taken = self._ask(copy, folder, contents)
        finally:
            if not is_taken:
                system.kill(copy)
        return _Job([folder / name for name in contents], held) if is_taken else None

    def _ask(self, process: int, folder: Path, contents: Mapping[str, Sequence[Bytes]]) -> bool:
        """Whether the supervisor will write them from that process's memory."""
        blobs = {
            name: [
                (system.address_of(chunk), size) for chunk in chunks if (size := size_of([chunk]))
            ]
            for name, chunks in contents.items()
        }
        number = next(self._numbers)
        request = json.dumps([number, process, str(folder), blobs]).encode()
        self._channel.kernel_end.sendall(request + b"\n")
        # An earlier answer is still there if its request was interrupted.
        answers = (line for line in self._answers if line.startswith(b"%d " % number))
        return next(answers, b"").endswith(b"yes\n")
