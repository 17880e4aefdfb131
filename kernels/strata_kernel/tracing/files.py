"""What a cell does beyond the process: the files it reads and writes, the network, commands."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from strata_kernel.common import disk
from strata_kernel.common.disk import Aspect, Fingerprinter, PathView, Signature
from strata_kernel.common.records import RAN_A_COMMAND, is_third_party
from strata_kernel.installed import is_installed
from strata_kernel.rules import calls, libraries, text

_NETWORK_EVENTS = ("socket.getaddrinfo", "socket.sendto", "http.client.send")
_COMMAND_EVENTS = ("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.forkpty")
# Audit events that change files. For each path among an event's arguments: the path's position,
# and the position of the `dir_fd` that it is relative to.
_WRITE_EVENTS: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("open", "os.truncate"), ((0, None),)),
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), ((0, 1),)),
    **dict.fromkeys(("os.mkdir", "os.chmod"), ((0, 2),)),
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
    "os.utime": ((0, 3),),
}
_MOST_HASHED = 200  # Files that were only named are judged by size and time past this many.

Reads = dict[PathView, str | None]  # With each view's fingerprint.


def opens_files_natively(packages: Collection[str]) -> bool:
    return any(is_third_party(p) or p in libraries.OPEN_FILES_NATIVELY for p in packages)


@dataclass
class IOActivity:
    """The I/O of one cell, or of one import. Paths are absolute, except in `reads`."""

    reads: Reads = field(default_factory=dict)
    changed: dict[str, bool] = field(default_factory=dict)  # With whether it existed before.
    extended: set[str] = field(default_factory=set)  # Added to, rather than replaced.
    # Paths that native code could use unseen, and files already open, with their first signatures.
    named: dict[str, Signature | None] = field(default_factory=dict)
    held_open: dict[str, Signature | None] = field(default_factory=dict)
    variables: set[str] = field(default_factory=set)  # The environment variables that it read.
    volatile: str = ""  # Why its result cannot be reused, if it cannot.
    is_pinned: Callable[[str], bool] = lambda path: False  # Reading such a path does not count.
    check_write: Callable[[str], None] | None = None  # Raises to keep a path from being changed.


class IOTracer:
    """The audit hooks that record a cell's I/O in `activity`.

    Native code raises no audit events, so the paths that a cell merely names are watched too.
    """

    def __init__(self) -> None:
        self.fingerprinter = Fingerprinter(os.getcwd())
        self.activity: IOActivity | None = None
        self._in_handler = threading.local()
        self._folder = self.fingerprinter.root + os.sep
        self._not_data = _system_and_cache_folders()
        self._install()

    def set_notebook_folder(self, folder: str) -> None:
        self._folder = folder + os.sep

    @contextmanager
    def recording(self, activity: IOActivity | None) -> Iterator[None]:
        outer, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = outer

    def record_read(self, activity: IOActivity, path: str, aspect: Aspect = "content") -> None:
        view = self._view(path, aspect)
        activity.reads[view] = self.fingerprinter.fingerprint(view)

    def watch_named(self, activity: IOActivity, candidates: Sequence[str]) -> None:
        """Note paths that the cell could pass to native code, alone or joined to a folder."""
        first = candidates[:_MOST_HASHED]
        folders = [each for each in first if "*" not in each and disk.signature(each) == ()][:8]
        joined = (os.path.join(folder, each) for folder in folders for each in first)
        for candidate in itertools.chain(candidates, joined):
            path = os.path.abspath(os.path.expanduser(candidate))
            if self.is_data(path) and not activity.is_pinned(path):
                activity.named.setdefault(path, disk.signature(path))

    def watch_open(self, activity: IOActivity, paths: Iterable[str]) -> None:
        """Note files that are open already, because writing to them raises no event."""
        activity.held_open = {path: disk.signature(path) for path in paths if self.is_data(path)}

    def summarise(self, activity: IOActivity, native: bool) -> tuple[Reads, dict[str, str | None]]:
        """The views that were read and the files that were written, each with its fingerprint.

        `native` says whether the cell used a library that may open files without Python.
        """
        fingerprint = self.fingerprinter.fingerprint
        reads, changed = dict(activity.reads), dict(activity.changed)
        for path, before in activity.held_open.items():
            if path not in changed and disk.signature(path) != before:
                changed[path] = True
                activity.extended.add(path)
        named = _journals_of(activity.named) | activity.named
        for path, before in named.items():
            if path not in changed and disk.signature(path) != before:
                changed[path] = before is not None
                if before and disk.is_database(path):
                    activity.extended.add(path)
        if native:
            unseen = [
                path for path in named if path not in changed and self._view(path) not in reads
            ]
            for view in self._possible_reads(unseen, reads, changed):
                reads.setdefault(view, fingerprint(view))
        written = {}
        for path, existed in changed.items():
            view = self._view(path)
            reads.pop(PathView(view.path, "stat"), None)
            written[view.path] = fingerprint(view)
            if written[view.path] is None and not existed:  # A temporary file.
                del written[view.path]
                reads.pop(view, None)
        for view in list(reads):
            if view.aspect == "content":
                reads.pop(PathView(view.path, "stat"), None)
            elif changed and view.lists_files:
                reads[view] = fingerprint(view)  # The cell's own files must not make it stale.
        return reads, written

    def _view(self, path: str, aspect: Aspect = "content") -> PathView:
        return PathView(self.fingerprinter.relative(path), aspect)

    def _possible_reads(
        self, paths: list[str], reads: Reads, written: Collection[str]
    ) -> Iterator[PathView]:
        """What native code may have read through the named files, patterns and folders."""
        files = [path for path in paths if disk.signature(path)]
        for path in files:
            yield self._view(path, "content" if len(files) <= _MOST_HASHED else "stat")
        seen = [*(self.fingerprinter.absolute(view.path) for view in reads), *written]
        for path in paths:
            if "*" in path:
                matches = [m for m in sorted(disk.matches(path)) if self.is_data(m)]
                if matches and set(seen).isdisjoint(matches):
                    yield self._view(path, "glob")
                    yield from (self._view(match, "stat") for match in matches)
            elif disk.signature(path) == () and not self._folder.startswith(path + os.sep):
                inside = path.rstrip(os.sep) + os.sep
                above_us = (os.getcwd() + os.sep).startswith(inside)
                if not above_us and not any(each.startswith(inside) for each in (*seen, *files)):
                    yield self._view(path, "tree")

    def is_data(self, path: str) -> bool:
        """Whether a cell can depend on this path: cell sources, packages and caches are no data."""
        if disk.is_our_own(path, self.fingerprinter.root):
            return False
        if path.startswith(self._folder):
            return not path.startswith(f"{self._folder}cells{os.sep}") or not path.endswith(".py")
        return not (path + os.sep).startswith(self._not_data) and not is_installed(path)

    def _install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.listdir": self._on_list,
            "os.scandir": self._on_list,
            "glob.glob/2": self._on_glob,
            "pathlib.Path.glob": lambda top, pattern: self._on_glob(f"{top}/{pattern}"),
            "pathlib.Path.rglob": lambda top, pattern: self._on_glob(f"{top}/**/{pattern}"),
            "sqlite3.connect": self._on_sqlite_connect,
            "os.remove": self._on_change,
            "os.rmdir": self._on_change,
            "shutil.rmtree": self._on_change,
            "os.mkdir": lambda path, mode, dir_fd: self._on_change(path, dir_fd),
            "os.truncate": lambda path, length: self._on_change(path),
            "os.rename": self._on_rename,
            "socket.connect": self._on_socket_connect,
            **dict.fromkeys(_NETWORK_EVENTS, self._on_network),
            **dict.fromkeys(_COMMAND_EVENTS, self._on_command),
        }

        events = frozenset({*handlers, *_WRITE_EVENTS})

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event not in events:  # The common case: even a call of `id` raises an event.
                return
            if event in _WRITE_EVENTS and self.activity and self.activity.check_write:
                for path in _paths_changed_by(event, arguments):
                    self.activity.check_write(path)
            if event in handlers and self.activity is not None:
                self._call_untraced(handlers[event], *arguments)

        sys.addaudithook(audit)
        # Asking whether a file exists raises no event, and libraries expand a path before
        # they pass it to native code.
        self._wrap(os, "stat", lambda path: self._on_read(path, "stat"))
        self._wrap(os.path, "expanduser", self._on_path_named)
        self._watch_environment()

    def _watch_environment(self) -> None:
        environ_type: Any = type(os.environ)
        look_up = environ_type.__getitem__

        def watched(environ: Any, name: Any) -> Any:
            if self.activity is not None and isinstance(name, str) and _is_called_by_user_code():
                self.activity.variables.add(name)
            return look_up(environ, name)

        environ_type.__getitem__ = watched

    def _wrap(self, module: Any, name: str, handler: Callable[[Any], None]) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(path: Any, **options: Any) -> Any:
            if self.activity is not None and options.get("dir_fd") is None:
                self._call_untraced(handler, path)
            return original(path, **options)

        watched.__module__ = module.__name__
        for supporters in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original in supporters:
                supporters.add(watched)
        setattr(module, name, watched)

    def _call_untraced(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Run a handler unobserved. The call that it watches reports any bad argument itself."""
        if getattr(self._in_handler, "now", False):
            return
        self._in_handler.now = True
        try:
            handler(*arguments)
        except (OSError, TypeError, ValueError, AttributeError):
            pass
        finally:
            self._in_handler.now = False

    def _data_path(self, path: Any) -> str | None:
        if isinstance(path, int):
            return None
        absolute = os.path.abspath(os.fsdecode(os.curdir if path is None else path))
        return absolute if self.is_data(absolute) else None

    def _on_read(self, given: Any, aspect: Aspect = "content") -> None:
        activity, path = self.activity, self._data_path(given)
        if activity is None or path is None or path in activity.changed or activity.is_pinned(path):
            return
        view = self._view(path, aspect)
        # For content the first read counts. Otherwise the last does, since a cell may poll a path.
        if (aspect != "content" or view not in activity.reads) and not _is_for_a_traceback():
            activity.reads[view] = self.fingerprinter.fingerprint(view)

    def _on_open(self, given: Any, mode: Any, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._on_read(given)
        if flags & (os.O_WRONLY | os.O_RDWR) and not os.path.isdir(given):
            appended = self._data_path(given) if flags & os.O_APPEND else None
            if appended and self.activity and appended not in self.activity.changed:
                self.activity.extended.add(appended)
            self._on_change(given)

    def _on_change(self, given: Any, dir_fd: int | None = None) -> None:
        path = self._data_path(given) if dir_fd in (None, -1) else None
        if path and self.activity:
            self.activity.changed.setdefault(path, disk.signature(path) is not None)

    def _on_rename(self, source: Any, target: Any, source_fd: int, target_fd: int) -> None:
        self._on_change(source, source_fd)
        self._on_change(target, target_fd)

    def _on_list(self, path: Any) -> None:
        frame = next(_callers())
        caller = _package_of(frame)
        is_a_search = caller in libraries.SEARCH_FOLDERS or "importlib" in caller
        if not is_a_search or frame.f_code.co_name in calls.LIST_WHOLE_FOLDER:
            self._on_read(path, "listing")

    def _on_glob(
        self, pattern: Any, recursive: bool = True, root: Any = None, dir_fd: Any = None
    ) -> None:
        self._on_read(os.path.join(os.fsdecode(root or ""), os.fsdecode(pattern)), "glob")

    def _on_path_named(self, path: Any) -> None:
        if self.activity and not str(path).startswith("~") and "://" not in str(path):
            self.watch_named(self.activity, [os.fsdecode(path)])

    def _on_sqlite_connect(self, database: Any) -> None:
        path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if path not in ("", ":memory:"):
            self._on_read(path)
            self._on_path_named(path)

    def _on_socket_connect(self, socket: Any, address: Any) -> None:
        if isinstance(address, tuple):
            self._on_network()

    def _on_network(self, *_: Any) -> None:
        if self.activity:
            self.activity.volatile = "it used the network"

    def _on_command(self, *_: Any) -> None:
        """A command that a library starts for its own ends, such as a font search, is no input."""
        for frame in _callers():
            package = _package_of(frame)
            if package in sys.stdlib_module_names or package in libraries.RUN_COMMANDS_FOR_CELLS:
                continue
            if is_installed(frame.f_code.co_filename):
                return
            break
        if self.activity:
            self.activity.volatile = RAN_A_COMMAND


def _paths_changed_by(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return
    for position, fd_position in _WRITE_EVENTS[event]:
        dir_fd = None
        if fd_position is not None and fd_position < len(arguments):
            dir_fd = arguments[fd_position]
        if dir_fd in (None, -1) and isinstance(arguments[position], (str, bytes, os.PathLike)):
            path = os.path.abspath(os.fsdecode(arguments[position]))
            if event != "os.mkdir" or not os.path.lexists(path):
                yield path


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_called_by_user_code() -> bool:
    """A library's lookups do not count: it reads terminals and locales, which vary between runs."""
    for frame in _callers():
        if _package_of(frame) not in libraries.FORWARD_ENVIRON_LOOKUPS:
            file = frame.f_code.co_filename
            return not is_installed(file) and not file.startswith("<frozen")
    return False


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def _is_for_a_traceback() -> bool:
    """Showing a warning or a traceback looks for source files, which are not the cell's data."""
    modules = (frame.f_globals.get("__name__") for frame in itertools.islice(_callers(), 4))
    return any(module in libraries.READ_SOURCE_FILES for module in modules)


def _journals_of(paths: Iterable[str]) -> dict[str, Signature | None]:
    databases = [path for path in paths if path.endswith(text.DATABASE_SUFFIXES)]
    journals = [path + suffix for path in databases for suffix in text.JOURNAL_SUFFIXES]
    return {path: disk.signature(path) for path in journals}


def _system_and_cache_folders() -> tuple[str, ...]:
    folders = [*text.SYSTEM_FOLDERS, *(os.path.expanduser(f"~/{f}") for f in text.CACHE_FOLDERS)]
    folders += filter(None, map(os.environ.get, text.CACHE_VARIABLES))
    return tuple(folder.rstrip(os.sep) + os.sep for folder in folders)
