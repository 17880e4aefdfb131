"""Changes to an installed distribution's code that its version does not show.

Its `RECORD` file lists each file with a size and a hash. That tells one build from another, and
an edited file from one that is as it was installed.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress

from strata_kernel.common.disk import Signature, is_settled, plain_stat, version_at
from strata_kernel.common.records import digest

# A module's path, hash and size. No path with a dot in a folder's name is one, so none leads out.
_CODE = re.compile(rb"^((?:\w+/)*\w+(?:\.py|[\w.-]*\.so)),(?:sha256=([\w-]+))?,(\d*)\r?$", re.M)
_CHECK_FACTOR = 50  # So checking takes at most a fiftieth of the time.


class InstalledCode:
    """The modules of one distribution, given by its `.dist-info` folder. `read` never raises."""

    def __init__(self, metadata: str, read: Callable[[str], bytes]) -> None:
        self._record, self._read = os.path.join(metadata, "RECORD"), read
        self._wheel = os.path.join(metadata, "WHEEL")
        self._site = os.path.join(os.path.dirname(metadata), "")
        self._record_version: object = object()
        self._files: list[tuple[str, bytes, int]] = []
        self._build, self._installed_ns = "", 0
        self._hashes: dict[str, tuple[Signature, bytes]] = {}
        self.edited_ns = 0  # When the last edit that `fingerprint` found was made.

    def fingerprint(self) -> str:
        """The same on every machine that has the same build, unedited."""
        if (version := version_at(self._record)) != self._record_version:
            self._record_version = version
            self._read_record()
        edits, self.edited_ns = [], 0
        for path, recorded, size in self._files:
            try:
                status = plain_stat(path)
            except OSError:
                edits.append((path.removeprefix(self._site), b""))
                continue
            if status.st_size == size and status.st_mtime_ns <= self._installed_ns:
                continue  # Installers write the record last.
            if (now := self._hash(path, status, recorded, size)) != recorded:
                edits.append((path.removeprefix(self._site), now))
                self.edited_ns = max(self.edited_ns, status.st_mtime_ns)
        return digest(self._build, edits)[:16]

    def _read_record(self) -> None:
        lines = sorted(each for each in _CODE.findall(self._read(self._record)) if each[1])
        lines = [each for each in lines if b"/tests/" not in each[0] and each[2]]
        self._files = [(self._site + os.fsdecode(p), hashed, int(n)) for p, hashed, n in lines]
        # Each platform has its own build of native code, and they share results.
        is_pure = b"Root-Is-Purelib: true" in self._read(self._wheel)
        is_pure = is_pure and not any(path.endswith(b".so") for path, _, _ in lines)
        self._build = digest(lines) if is_pure else ""
        with suppress(OSError):
            self._installed_ns = plain_stat(self._record).st_mtime_ns

    def _hash(self, path: str, status: os.stat_result, recorded: bytes, size: int) -> bytes:
        if path.endswith(".so"):  # It may be huge, and nobody edits one and keeps its size.
            return recorded if status.st_size == size else b"%d" % status.st_size
        signature = status.st_size, status.st_mtime_ns, status.st_ino
        if (known := self._hashes.get(path)) and known[0] == signature:
            return known[1]
        found = base64.urlsafe_b64encode(hashlib.sha256(self._read(path)).digest()).rstrip(b"=")
        if is_settled(status.st_mtime_ns):
            self._hashes[path] = signature, found
        return found


def next_check_after(began: float) -> float:
    """When to repeat a check of files that began then and has just ended, by `time.monotonic`."""
    return began + (time.monotonic() - began) * _CHECK_FACTOR
