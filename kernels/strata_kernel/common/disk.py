"""Fingerprints of what a cell can see on disk.

A *view* is a path, for a file's content, or a path behind one of the prefixes below. Paths are
relative to the notebook's working folder unless they lie far from it. None means "not there".
"""

from __future__ import annotations

import glob
import itertools
import os
import stat
import time
from collections.abc import Callable, Hashable, Iterator
from os import stat as plain_stat  # The kernel replaces `os.stat` to watch cells.
from typing import Literal, NamedTuple

import xxhash

from strata_kernel.common.records import digest

STAT = "stat:"  # Whether it exists, and a file's size and time.
LIST = "list:"  # The names in a folder.
GLOB = "glob:"  # The names that match a pattern.
TREE = "tree:"  # Names, sizes and times of all below a folder.
PREFIXES = (STAT, LIST, GLOB, TREE)

DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".ddb")
FOLDER = "folder"
OUR_OWN = frozenset({".strata", ".venv", "__pycache__"})
MIRRORS = os.path.join(".strata", "mounts", "")  # In our own folder, but they hold cells' data.
_STORAGE = os.path.join(".strata", "notebooks", "")  # Where a server keeps notebooks by default.

_LARGEST_HASHED = 1 << 30  # Past this, size and time stand for the content.
_MOST_ENTRIES = 100_000
_CLOCK_TICK_NS = 20_000_000
_COARSEST_TICK_NS = 3_000_000_000  # FAT counts in two seconds.


Aspect = Literal["content", "stat", "listing", "glob", "tree"]
_PREFIXES: dict[Aspect, str] = {"stat": STAT, "listing": LIST, "glob": GLOB, "tree": TREE}


class PathView(NamedTuple):
    """A path, and which aspect of it a cell looked at."""

    path: str
    aspect: Aspect = "content"

    def encode(self) -> str:
        """Its form in reports and stored traces."""
        return _PREFIXES.get(self.aspect, "") + self.path

    @classmethod
    def decode(cls, text: str) -> PathView:
        for aspect, prefix in _PREFIXES.items():
            if text.startswith(prefix):
                return cls(text.removeprefix(prefix), aspect)
        return cls(text)


def path_of(view: str) -> str:
    return view[len(STAT) :] if view.startswith(PREFIXES) else view


def is_our_own(path: str, working_dir: str) -> bool:
    """The folders above `working_dir` do not count, whatever their names."""
    if OUR_OWN.isdisjoint(path.split(os.sep)):
        return False
    path = os.path.relpath(os.path.join(working_dir, path), working_dir)
    return not OUR_OWN.isdisjoint(path.replace(MIRRORS, "").replace(_STORAGE, "").split(os.sep))


def is_database(path: str) -> bool:
    """Such a file, or its journal, is added to by whoever changes it."""
    return path.removesuffix("-wal").removesuffix(".wal").endswith(DATABASES)


def matches(pattern: str, root: str | None = None) -> set[str]:
    """Hidden files included, as pathlib and DuckDB find them."""
    folder, name = os.path.split(pattern)
    hidden = [os.path.join(folder, f".{name}")] if name[:1] in "*?[" and name != "**" else []
    return {
        m for each in (pattern, *hidden) for m in glob.iglob(each, root_dir=root, recursive=True)
    }


def signature(path: str) -> tuple[int, ...] | None:
    """What changes whenever a regular file does."""
    try:
        status = plain_stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return ()
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def is_settled(changed_ns: int) -> bool:
    """Whether a file that last changed then would get a new time if it changed now."""
    is_coarse = not changed_ns % 10_000_000
    return time.time_ns() - changed_ns > (_COARSEST_TICK_NS if is_coarse else _CLOCK_TICK_NS)


def version(status: os.stat_result) -> Hashable:
    """Equal at two moments only if the file or folder has not changed between them."""
    if not is_settled(changed := status.st_ctime_ns):
        return object()
    return status.st_size, status.st_mtime_ns, changed, status.st_ino


def version_at(path: str) -> Hashable:
    try:
        return version(plain_stat(path))
    except OSError:
        return None


class Fingerprinter:
    """Fingerprints views under one working folder, hashing a file only when it has changed.

    With `within`, whatever leads outside that folder counts as not there.
    """

    def __init__(self, root: str, within: str | None = None) -> None:
        self.root, self.within = root, within
        self.hashed: dict[str, tuple[tuple[int, ...], str]] = {}

    def relative(self, absolute: str) -> str:
        """The name under which a path is recorded, so that a project can be moved."""
        plain, inside = os.path.normpath(absolute), self.root + os.sep
        if plain.startswith(inside) and not (path := plain[len(inside) :]).startswith(PREFIXES):
            return path
        path = os.path.relpath(absolute, self.root)
        shared = os.path.commonpath([absolute, self.root])
        if path.count(os.pardir + os.sep) > 2 or shared == os.path.dirname(shared):
            return absolute
        return os.path.join(os.curdir, path) if path.startswith(PREFIXES) else path

    def absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.root, path))

    def may_see(self, path: str) -> bool:
        if self.within is None:
            return True
        real = "" if "\0" in path else os.path.realpath(self.absolute(path))
        return os.path.join(real, "").startswith(os.path.join(self.within, ""))

    def fingerprint_of(self, view: PathView) -> str | None:
        return self.fingerprint(view.encode())

    def fingerprint(self, view: str) -> str | None:
        if not self.may_see(path_of(view)):
            return None
        path = self.absolute(path_of(view))
        try:
            if view.startswith(GLOB):
                found = matches(path_of(view), self.root)
                theirs = (match for match in found if not is_our_own(match, self.root))
                return digest(sorted(filter(self.may_see, theirs)))
            if view.startswith(LIST):
                return digest(sorted(set(os.listdir(path)) - OUR_OWN))
            if view.startswith(TREE):
                return digest(sorted(itertools.islice(_walk(path, self.may_see), _MOST_ENTRIES)))
            current = signature(path)
            if not current:
                return None if current is None else FOLDER
            if not current[0] and path.endswith("-wal"):  # Even a reader may leave an empty log.
                return None
            if view.startswith(STAT) or current[0] > _LARGEST_HASHED:
                return digest(current[:2])
            return self._content(view, path, current)
        except OSError:
            return None

    def _content(self, view: str, path: str, current: tuple[int, ...]) -> str:
        known = self.hashed.get(view)
        if known and known[0] == current:
            return known[1]
        settled = is_settled(current[2])
        hasher = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(1 << 20):
                hasher.update(chunk)
        if settled:
            self.hashed[view] = (current, hasher.hexdigest())
        return hasher.hexdigest()


def _walk(top: str, may_see: Callable[[str], bool]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(set(subfolders) - OUR_OWN)
        for name in sorted(names):
            path = os.path.join(folder, name)
            yield os.path.relpath(path, top), (signature(path) or ())[:2] if may_see(path) else ()
