"""One use of a path, as seen just before it happens, by an audit hook or by the supervisor."""

from __future__ import annotations

import os
from enum import Enum
from typing import NamedTuple

from strata_kernel.common import disk
from strata_kernel.common.disk import Aspect, Fingerprinter, PathView, Signature
from strata_kernel.rules import text

SHARED_MEMORY = "/dev/shm/"  # The one place below /dev that holds ordinary files.
# A fingerprint that no file has, so no trace with it holds.
CHANGED_MEANWHILE = "changed meanwhile"
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Access(Enum):
    """A way to use a path."""

    READ = 1
    UPDATE = 2  # Opened so that it can be both read and changed.
    APPEND = 3
    REPLACE = 4  # Created, truncated, renamed or removed.
    LOOK = 5  # Asked whether it exists, or for its size.
    LINK = 6  # Asked where it points.
    LIST = 7
    SEARCH = 8  # Listed in the way that Python looks for modules: right after a `stat` of it.
    UNSEEN = 9  # A process used a path, and would not let us see which.
    PRIVILEGED = 10  # Executed, and it needs privileges that the seccomp filter has cost it.
    NETWORK = 11  # A process connected to an IP address or to a service's socket. It has no path.


ASPECTS: dict[Access, Aspect] = {
    Access.LOOK: "stat",
    Access.LINK: "link",
    Access.LIST: "names",
    Access.SEARCH: "names",
}


class Sighting(NamedTuple):
    """An access, and the state of its path at that moment."""

    kind: Access
    path: str
    signature: Signature | None
    fingerprint: str | None  # Left out for content that can still be hashed later.


class AccessFilter:
    """A maker of sightings, for those accesses that tell something new."""

    def __init__(self, files: Fingerprinter) -> None:
        self._files = files
        self._seen: dict[tuple[Access, str], Signature | None] = {}

    def observe(self, kind: Access, path: str) -> Sighting | None:
        if kind is Access.LINK and not disk.link_target(path):
            return None
        key, now = (kind, path), disk.signature(path)
        # For content the first access counts. For a lookup the last does, since a cell may poll.
        if key in self._seen and (
            self._seen[key] == now if kind is Access.LOOK else kind not in ASPECTS
        ):
            return None
        self._seen[key] = now
        fingerprint = None
        if kind in ASPECTS:
            fingerprint = self._files.fingerprint(PathView(path, ASPECTS[kind]))
        elif kind is Access.UPDATE or (
            kind is not Access.READ and (Access.READ, path) in self._seen
        ):
            fingerprint = self._files.fingerprint(PathView(self._files.relative(path)))
        return Sighting(kind, path, now, fingerprint)


def kind_of_open(flags: int) -> Access:
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return Access.UPDATE if flags & os.O_CREAT else Access.READ
    if flags & (os.O_TRUNC | os.O_EXCL):
        return Access.REPLACE
    return Access.APPEND if flags & os.O_APPEND and flags & os.O_WRONLY else Access.UPDATE


def absolute(path: str, folder: str) -> str:
    """Like `abspath`, but right when `..` follows a symbolic link."""
    joined = os.path.join(folder, path)
    if "/../" in path.lstrip("./"):
        head, _, tail = joined.rpartition("/../")
        joined = os.path.join(os.path.realpath(head), os.pardir, tail)
    return os.path.normpath(joined)


def is_service(address: str) -> bool:
    """Whether a Unix socket may lead to data. Its address is absolute, or starts with a NUL."""
    is_there = address.startswith("\0") or disk.exists(address)
    return is_there and not text.PLUMBING_SOCKET.search(address)
