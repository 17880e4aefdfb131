"""What a cell does beyond the process: the files it reads and writes, the network, commands."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from strata_kernel.common import disk
from strata_kernel.common.disk import Fingerprinter
from strata_kernel.common.records import RAN_A_COMMAND
from strata_kernel.installed import is_installed

_NETWORK = ("socket.getaddrinfo", "socket.sendto", "http.client.send")
_COMMANDS = ("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.forkpty")
_RUN_COMMANDS_FOR_CELLS = frozenset({"IPython", "ipykernel", "pexpect", "ptyprocess", "decorator"})
_SYSTEM = ("/proc", "/sys", "/dev", "/etc/ssl", "/usr/share", "/usr/lib", "/usr/local/share")
_CACHES = (".cache", ".config/matplotlib", ".matplotlib", ".ipython", ".fonts", "Library/Caches")
# Events that change files, and for each the places of a path and of the folder that it is in.
_CHANGES: dict[str, tuple[tuple[int, int | None], ...]] = {
    **dict.fromkeys(("open", "os.truncate"), ((0, None),)),
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), ((0, 1),)),
    **dict.fromkeys(("os.mkdir", "os.chmod"), ((0, 2),)),
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
    "os.utime": ((0, 3),),
}
_SEARCHES = frozenset({"glob", "pathlib", "shutil", "tempfile"})
_MOST_HASHED = 200  # Files that were only named are judged by size and time past this many.


@dataclass
class IOActivity:
    """By absolute path, except `read`, which is by view."""

    read: dict[str, str | None] = field(default_factory=dict)
    named: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # With its signature.
    changing: dict[str, bool] = field(default_factory=dict)  # With whether it existed before.
    extended: set[str] = field(default_factory=set)  # Added to, rather than replaced.
    held_open: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # By a library.
    variables: set[str] = field(default_factory=set)  # Environment variables, by name.
    volatile: str = ""
    is_pinned: Callable[[str], bool] = lambda path: False  # Reading such a path does not count.
    check_write: Callable[[str], None] | None = None  # Raises to keep a path from being changed.


class IOTracer:
    """Watches through audit hooks. Native code raises no events, so named paths count too."""

    def __init__(self) -> None:
        self.disk = Fingerprinter(os.getcwd())
        self.activity: IOActivity | None = None
        self._busy = threading.local()
        self._folder = self.disk.root + os.sep
        self._not_data = _as_prefixes([*_SYSTEM, *_cache_folders()])
        self._install()

    def in_notebook(self, folder: str) -> None:
        self._folder = folder + os.sep

    @contextmanager
    def recording(self, activity: IOActivity | None) -> Iterator[None]:
        outer, self.activity = self.activity, activity
        try:
            yield
        finally:
            self.activity = outer

    def name(self, activity: IOActivity, candidates: Iterable[str]) -> None:
        """Note paths that the cell could pass to native code, before it runs."""
        candidates = list(candidates)
        folders = [each for each in candidates[:_MOST_HASHED] if "*" not in each]
        folders = [each for each in folders if disk.signature(each) == ()][:8]
        joined = (os.path.join(f, c) for f in folders for c in candidates[:_MOST_HASHED])
        for candidate in itertools.chain(candidates, joined):
            path = os.path.abspath(os.path.expanduser(candidate))
            if self.is_data(path) and not activity.is_pinned(path):
                activity.named.setdefault(path, disk.signature(path))

    def watch_open(self, activity: IOActivity, paths: Iterable[str]) -> None:
        """Note files that are open already, so that adding to them raises no event."""
        activity.held_open = {path: disk.signature(path) for path in paths if self.is_data(path)}

    def conclude(
        self, activity: IOActivity, native: bool
    ) -> tuple[dict[str, str | None], dict[str, str | None]]:
        """The views that were read and the files that were written, each with its fingerprint.

        `native` says whether the cell used a library that may open files without Python.
        """
        relative, fingerprint = self.disk.relative, self.disk.fingerprint
        read = dict(activity.read)
        existed = dict(activity.changing)
        for path, before in activity.held_open.items():
            if path not in existed and disk.signature(path) != before:
                existed[path] = True
                activity.extended.add(path)
        named = self._with_journals(activity.named)
        for path, before in named.items():
            if path not in existed and disk.signature(path) != before:
                existed[path] = before is not None
                if before and disk.is_database(path):
                    activity.extended.add(path)
        unseen = [path for path in named if path not in existed and relative(path) not in read]
        for view in self._views_of_named(unseen, read, existed) if native else ():
            read.setdefault(view, fingerprint(view))
        written = {relative(path): fingerprint(relative(path)) for path in existed}
        for path in existed:
            read.pop(disk.STAT + relative(path), None)
            if written[relative(path)] is None and not existed[path]:  # A temporary file.
                del written[relative(path)]
                read.pop(relative(path), None)
        for view in list(read):
            read.pop(disk.STAT + view, None)
            if existed and view.startswith((disk.LIST, disk.GLOB, disk.TREE)):
                read[view] = fingerprint(view)  # Its own files must not make it stale.
        return read, written

    @staticmethod
    def _with_journals(named: dict[str, Any]) -> dict[str, Any]:
        journals = [
            p + end for p in named if p.endswith(disk.DATABASES) for end in ("-wal", ".wal")
        ]
        return {path: disk.signature(path) for path in journals} | named

    def _views_of_named(
        self, paths: list[str], read: Collection[str], written: Collection[str]
    ) -> Iterator[str]:
        files = [path for path in paths if disk.signature(path)]
        for path in files:
            yield ("" if len(files) <= _MOST_HASHED else disk.STAT) + self.disk.relative(path)
        seen = [*map(self.disk.absolute, map(disk.path_of, read)), *written]
        for path in paths:
            if "*" in path:
                matches = [m for m in sorted(disk.matches(path)) if self.is_data(m)]
                if matches and set(seen).isdisjoint(matches):
                    yield disk.GLOB + self.disk.relative(path)
                    yield from (disk.STAT + self.disk.relative(match) for match in matches)
            elif disk.signature(path) == () and not self._folder.startswith(path + os.sep):
                inside = path.rstrip(os.sep) + os.sep
                above_us = (os.getcwd() + os.sep).startswith(inside)
                if not above_us and not any(each.startswith(inside) for each in (*seen, *files)):
                    yield disk.TREE + self.disk.relative(path)

    def is_data(self, path: str) -> bool:
        if disk.is_our_own(path, self.disk.root):
            return False
        if path.startswith(self._folder):
            return not path.startswith(f"{self._folder}cells{os.sep}") or not path.endswith(".py")
        return not (path + os.sep).startswith(self._not_data) and not is_installed(path)

    def _install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "glob.glob/2": self._globbed,
            "pathlib.Path.glob": lambda top, pattern: self._globbed(f"{top}/{pattern}"),
            "pathlib.Path.rglob": lambda top, pattern: self._globbed(f"{top}/**/{pattern}"),
            "sqlite3.connect": self._connected_to_file,
            "os.remove": self._altered,
            "os.rmdir": self._altered,
            "shutil.rmtree": self._altered,
            "os.mkdir": lambda path, mode, dir_fd: self._altered(path, dir_fd),
            "os.truncate": lambda path, length: self._altered(path),
            "os.rename": self._renamed,
            "socket.connect": self._connected,
            **dict.fromkeys(_NETWORK, self._used_network),
            **dict.fromkeys(_COMMANDS, self._started_command),
        }

        heard = frozenset({*handlers, *_CHANGES})

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event not in heard:  # Such as the one that every call of `id` raises.
                return
            if event in _CHANGES and self.activity and self.activity.check_write:
                for path in _changed_by(event, arguments):
                    self.activity.check_write(path)
            if event in handlers and self.activity is not None:
                self._quietly(handlers[event], *arguments)

        sys.addaudithook(audit)
        # Asking whether a file exists raises no event, nor does a library preparing a path.
        self._wrap(os, "stat", lambda path: self._saw(disk.STAT, path))
        self._wrap(os.path, "expanduser", self._prepared)
        self._watch_environment()

    def _watch_environment(self) -> None:
        kind: Any = type(os.environ)
        look_up = kind.__getitem__

        def watched(environ: Any, name: Any) -> Any:
            if self.activity is not None and isinstance(name, str) and _is_the_notebooks_doing():
                self.activity.variables.add(name)
            return look_up(environ, name)

        kind.__getitem__ = watched

    def _wrap(self, module: Any, name: str, handler: Callable[[Any], None]) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def watched(path: Any, **options: Any) -> Any:
            if self.activity is not None and options.get("dir_fd") is None:
                self._quietly(handler, path)
            return original(path, **options)

        watched.__module__ = module.__name__
        for supporters in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original in supporters:
                supporters.add(watched)
        setattr(module, name, watched)

    def _quietly(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Run a handler unobserved. The call that it watches reports any bad argument itself."""
        if getattr(self._busy, "now", False):
            return
        self._busy.now = True
        try:
            handler(*arguments)
        except (OSError, TypeError, ValueError, AttributeError):
            pass
        finally:
            self._busy.now = False

    def _data_path(self, path: Any) -> str | None:
        if isinstance(path, int):
            return None
        absolute = os.path.abspath(os.fsdecode(os.curdir if path is None else path))
        return absolute if self.is_data(absolute) else None

    def _saw(self, prefix: str, given: Any) -> None:
        activity, path = self.activity, self._data_path(given)
        if (
            activity is None
            or path is None
            or path in activity.changing
            or activity.is_pinned(path)
        ):
            return
        view = prefix + self.disk.relative(path)
        # Of a cell that waits for a file to appear, the last look is the one that counts.
        if (prefix or view not in activity.read) and not _is_for_a_traceback():
            activity.read[view] = self.disk.fingerprint(view)

    def _opened(self, path: Any, mode: Any, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._saw("", path)
        if flags & (os.O_WRONLY | os.O_RDWR) and not os.path.isdir(path):
            if flags & os.O_APPEND and self.activity:
                self.activity.extended |= {
                    self._data_path(path) or ""
                } - self.activity.changing.keys()
            self._altered(path)

    def _altered(self, given: Any, dir_fd: int | None = None) -> None:
        path = self._data_path(given) if dir_fd in (None, -1) else None
        if path and self.activity:
            self.activity.changing.setdefault(path, disk.signature(path) is not None)

    def _renamed(self, source: Any, target: Any, source_fd: int, target_fd: int) -> None:
        self._altered(source, source_fd)
        self._altered(target, target_fd)

    def _listed(self, path: Any) -> None:
        caller = _package_of(next(_callers()))
        takes_all = next(_callers()).f_code.co_name in ("iterdir", "copytree")
        if takes_all or (caller not in _SEARCHES and "importlib" not in caller):
            self._saw(disk.LIST, path)

    def _globbed(
        self, pattern: Any, recursive: bool = True, root: Any = None, dir_fd: Any = None
    ) -> None:
        self._saw(disk.GLOB, os.path.join(os.fsdecode(root or ""), os.fsdecode(pattern)))

    def _prepared(self, path: Any) -> None:
        if self.activity and not str(path).startswith("~") and "://" not in str(path):
            self.name(self.activity, [os.fsdecode(path)])

    def _connected_to_file(self, database: Any) -> None:
        path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
        if path not in ("", ":memory:"):
            self._saw("", path)
            self._prepared(path)

    def _connected(self, socket: Any, address: Any) -> None:
        if isinstance(address, tuple):
            self._used_network()

    def _used_network(self, *_: Any) -> None:
        if self.activity:
            self.activity.volatile = "it used the network"

    def _started_command(self, *_: Any) -> None:
        """A command that a library starts for its own ends, such as a font search, is no input."""
        for frame in _callers():
            package = _package_of(frame)
            if package in sys.stdlib_module_names or package in _RUN_COMMANDS_FOR_CELLS:
                continue
            if is_installed(frame.f_code.co_filename):
                return
            break
        if self.activity:
            self.activity.volatile = RAN_A_COMMAND


def _changed_by(event: str, arguments: tuple[Any, ...]) -> Iterator[str]:
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
        return
    for place, folder in _CHANGES[event]:
        is_plain = folder is None or folder >= len(arguments) or arguments[folder] in (None, -1)
        if is_plain and isinstance(arguments[place], (str, bytes, os.PathLike)):
            path = os.path.abspath(os.fsdecode(arguments[place]))
            if event != "os.mkdir" or not os.path.lexists(path):
                yield path


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_the_notebooks_doing() -> bool:
    """Libraries look up terminals, locales and homes, which differ from run to run."""
    for frame in _callers():
        if _package_of(frame) not in ("os", "collections", "_collections_abc", "posixpath"):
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
    return any(module in ("linecache", "inspect") for module in modules)


def _as_prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(folder.rstrip(os.sep) + os.sep for folder in folders)


def _cache_folders() -> list[str]:
    folders = [os.path.expanduser(f"~/{name}") for name in _CACHES]
    variables = ("XDG_CACHE_HOME", "MPLCONFIGDIR", "IPYTHONDIR")
    return folders + [os.environ[name] for name in variables if os.environ.get(name)]
