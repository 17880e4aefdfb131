"""What a cell does beyond the process: the files it reads and writes, the network, commands."""

from __future__ import annotations

import functools
import importlib._bootstrap_external
import importlib.machinery
import itertools
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import get_native_id
from typing import Any

from strata_kernel import system
from strata_kernel.common import disk
from strata_kernel.common.accesses import (
    Access,
    AccessFilter,
    Sighting,
    absolute,
    is_service,
    kind_of_open,
)
from strata_kernel.common.disk import Aspect, Fingerprinter
from strata_kernel.common.records import RAN_A_COMMAND, USED_THE_NETWORK
from strata_kernel.installed import is_installed, leads_to_installed
from strata_kernel.rules import calls, libraries
from strata_kernel.syscalls import log, seccomp
from strata_kernel.tracing.activity import FileRecorder, IOActivity
from strata_kernel.tracing.audit_events import (
    CHANGE_NO_CONTENT,
    COMMAND_EVENTS,
    NETWORK_EVENTS,
    WRITE_EVENTS,
    is_effect,
    paths_changed_by,
)
from strata_kernel.tracing.connections import OpenConnections
from strata_kernel.tracing.data_paths import DataPaths
from strata_kernel.tracing.frames import callers, is_user_code, package_of_frame
from strata_kernel.tracing.open_files import OpenHandles
from strata_kernel.tracing.project_files import ProjectHooks

Opened = dict[str, disk.Signature | None]  # Absolute paths, as they were just before.


class IOTracer:
    """The hooks that record a cell's I/O in `activity`.

    Files are seen in the log of system calls if there is one, and Python's audit events only say
    what a call is for. Without the log they are all that is seen, and `unseen.py` adds the rest.
    """

    def __init__(self) -> None:
        self.fingerprinter = Fingerprinter(os.getcwd())
        self.recorder = FileRecorder(self.fingerprinter)
        self.paths = DataPaths(self.fingerprinter.root)
        self.handles = OpenHandles(self.fingerprinter, self.paths.is_data)
        self.connections = OpenConnections()
        self.syscalls: log.SyscallLog | None = None
        self.project: ProjectHooks | None = None
        self.has_lost_privileges = False
        self.ends_at_effect = False  # The cell is early, and nothing can hold its effects back.
        self._activity: IOActivity | None = None
        self._by_thread: dict[int, IOActivity | None] = {}  # These come before `_activity`.
        self._lock = threading.RLock()
        self._is_fork = False
        self._opened: dict[int, Opened] = {}  # By thread. See `noting_opens`.
        # More audit events to handle while a cell runs. A second hook would slow every event.
        self.listeners: dict[str, Callable[[], None]] = {}
        self._install()

    @property
    def activity(self) -> IOActivity | None:
        """Where this thread's I/O is recorded. Setting it applies to all threads and children."""
        if self._by_thread:
            return self._by_thread.get(get_native_id(), self._activity)
        return self._activity

    @activity.setter
    def activity(self, activity: IOActivity | None) -> None:
        self._activity = activity
        self._begin_era()

    def observe_syscalls(self, early_blobs: str | None, is_in_copy: bool) -> None:
        """Start the log of system calls, if this kernel can have one. There is no way back."""
        offered, log.current = log.current, None
        if offered and offered.connect(early_blobs, is_in_copy):
            self.syscalls, self.has_lost_privileges = offered, seccomp.gives_up_privileges()
            _keep_imports_unwatched()

    def wait_for_turn(self) -> None:
        """Call this before an effect that system calls do not show, such as a prompt."""
        if self.ends_at_effect:
            os._exit(1)  # The server runs the cell again, in its turn.
        if self.syscalls:
            with self.recording(None):
                self.syscalls.wait_for_turn()

    @contextmanager
    def recording(self, activity: IOActivity | None) -> Iterator[None]:
        """Record this thread's I/O elsewhere, or with None not at all."""
        thread = get_native_id()
        if activity:
            self.catch_up()
        was_set, outer = thread in self._by_thread, self._by_thread.get(thread)
        self._by_thread[thread] = activity
        try:
            if self.syscalls:
                self.syscalls.mute(thread, activity is None)
            if activity:
                self._begin_era()
            yield
        finally:
            try:
                if activity:
                    self.catch_up()
                    self.settle(activity)
            finally:
                self._by_thread[thread] = outer
                if not was_set:
                    del self._by_thread[thread]
                if self.syscalls:
                    self.syscalls.mute(thread, was_set and outer is None)
                if activity:
                    self._begin_era()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Record the I/O of no thread, for code that reports its own."""
        outer, self.activity = self._activity, None
        try:
            yield
        finally:
            self.activity = outer
            self.connections.remember()

    @contextmanager
    def noting_opens(self) -> Iterator[Opened]:
        """Note the data files that this thread opens between cells, with no log of system calls."""
        opened = self._opened[get_native_id()] = {}
        try:
            yield opened
        finally:
            self._opened.clear()

    def record_read(self, activity: IOActivity, path: str, aspect: Aspect = "content") -> None:
        view = self.recorder.view(path, aspect)
        activity.reads[view] = self.fingerprinter.fingerprint(view)

    def still_has(self, view: disk.PathView, fingerprint: str | None) -> bool:
        """Whether a file is unchanged. For one that is, this seldom waits for the supervisor."""
        files = self.fingerprinter
        # The supervisor fetches a worker's files, and notes what an early cell has looked at.
        must_be_seen = self.project or (self.syscalls and self.syscalls.is_early)
        if view.aspect == "content" and not must_be_seen:
            with suppress(OSError):
                now = disk.signature_of(seccomp.unwatched_stat(files.absolute(view.path)))
                if files.hashed.get(view.path) == (now, fingerprint):
                    return True
        return files.fingerprint(view) == fingerprint

    def catch_up(self) -> None:
        """Add what has been logged so far to the activities that it belongs to."""
        self._take_logged(self._activity)

    def settle(self, activity: IOActivity, may_have_opened: bool = False) -> None:
        """Bring an activity's `reads` and `changed` up to date."""
        if self._is_fork:
            return
        with self.recording(None):
            self._take_logged(self._activity or activity)
            used = [
                *activity.unhashed,
                *activity.updatable,
                *activity.appendable,
                *activity.changed,
            ]
            if used or activity.reads or may_have_opened:
                self.handles.scan(used)
            self.recorder.settle(activity)

    def _begin_era(self) -> None:
        """Have the supervisor log again the accesses that it already has, for another activity."""
        if self.syscalls and not self._is_fork:
            self.syscalls.set_logging(bool(self._activity) or any([*self._by_thread.values()]))

    def _take_logged(self, default: IOActivity | None) -> None:
        if not self.syscalls or self._is_fork:
            return
        with self._lock:
            for thread, kind, *rest in self.syscalls.take():
                if activity := self._by_thread.get(thread) or default:
                    self._add(activity, Sighting(Access(kind), *rest))

    def _add(self, activity: IOActivity, seen: Sighting) -> None:
        if seen.kind is Access.UNSEEN:
            activity.volatile = activity.volatile or "it used files that could not be seen"
        elif seen.kind is Access.NETWORK:
            activity.volatile = activity.volatile or USED_THE_NETWORK
        elif seen.kind is Access.PRIVILEGED:
            activity.needed_privileges = True
        elif self.paths.is_data(seen.path) and not self.paths.is_on_the_way(seen):
            self.recorder.add(activity, seen)

    def _install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "os.listdir": self._on_list,
            "os.scandir": self._on_list,
            "glob.glob/2": self._on_glob,
            "pathlib.Path.glob": lambda to, top, text: self._on_glob(to, f"{top}/{text}"),
            "pathlib.Path.rglob": lambda to, top, text: self._on_glob(to, f"{top}/**/{text}"),
            "pickle.find_class": lambda to, module, _: to.unpickled.add(module.partition(".")[0]),
            "sqlite3.connect": self._on_sqlite_connect,
            "socket.connect": self._on_socket_connect,
            **dict.fromkeys(NETWORK_EVENTS, self._on_network),
            **dict.fromkeys(COMMAND_EVENTS, self._on_command),
            **dict.fromkeys(("os.fork", "os.posix_spawn"), self._on_child),
        }
        events, listeners = frozenset({"open", *handlers, *WRITE_EVENTS}), self.listeners

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            # The common case comes first: even a call of `id` raises an event.
            if event not in events:
                if event in listeners and self.activity and (listener := listeners.get(event)):
                    listener()
                return
            if (activity := self.activity) is None:
                if self._opened and event in ("open", "sqlite3.connect"):
                    self._note_open(event, arguments[0])
                return
            if self.ends_at_effect and is_effect(event, arguments):
                self.wait_for_turn()
            is_change = not self.syscalls and event not in CHANGE_NO_CONTENT
            if event in WRITE_EVENTS and (activity.check_write or is_change):
                for path in paths_changed_by(event, arguments):
                    if activity.check_write and not (event == "os.mkdir" and os.path.lexists(path)):
                        activity.check_write(path)
                    if is_change:
                        self._call_untraced(self._on_access, Access.REPLACE, path)
            if event == "open":
                self._call_path_handler(self._on_open, activity, *arguments)
            elif event in handlers:
                self._call_untraced(handlers[event], *arguments)

        sys.addaudithook(audit)
        system.after_fork_in_child(lambda: setattr(self, "_is_fork", True))
        # Lookups raise no event, and libraries expand a path before they pass it to native code.
        self._wrap(os, "stat", self._on_stat)
        self._wrap(os, "access", self._on_stat)
        self._wrap(os, "lstat", self._on_lstat)
        self._wrap(os, "readlink", lambda to, path: self._on_access(to, Access.LINK, path))
        self._wrap(os.path, "expanduser", self._on_path_named)
        self._watch_environment()
        self._watch_module_searches()

    def _watch_environment(self) -> None:
        environ_type: Any = type(os.environ)
        look_up = environ_type.__getitem__

        def watched(environ: Any, name: Any) -> Any:
            if (activity := self.activity) and isinstance(name, str) and _is_called_by_user_code():
                activity.variables.add(name)
            return look_up(environ, name)

        environ_type.__getitem__ = watched

    def _watch_module_searches(self) -> None:
        """The import system caches listings, so a search that fails may make no call at all."""
        finder: Any = importlib.machinery.PathFinder
        find = finder.find_spec.__func__

        @functools.wraps(find)
        def watched(cls: type, fullname: str, path: Any = None, target: Any = None) -> Any:
            spec = find(cls, fullname, path, target)
            if spec is None and self.activity:
                self._call_untraced(self._on_missing_module, fullname, path)
            return spec

        finder.find_spec = classmethod(watched)

    def _wrap(self, module: Any, name: str, handler: Callable[..., None]) -> None:
        original = getattr(module, name)
        takes_dir_fd, is_stat = module is os, name == "stat"

        @functools.wraps(original)
        def watched(path: Any, *arguments: Any, **options: Any) -> Any:
            is_plain = takes_dir_fd and not options and type(path) is str
            if is_plain and self.syscalls and leads_to_installed(path):
                # The first traceback alone resolves every module's path: thousands of calls.
                return original(path, *arguments, dir_fd=seccomp.UNWATCHED_FD)
            if (activity := self.activity) is not None and options.get("dir_fd") is None:
                if is_stat and (tested := self._path_if_only_tested(path, options)):
                    return self._test_existence(activity, tested, path)
                self._call_path_handler(handler, activity, path)
            while True:
                try:
                    return original(path, *arguments, **options)
                except InterruptedError:  # A signal came while the call waited for the supervisor.
                    continue

        watched.__module__ = module.__name__
        for kind in ("fd", "dir_fd", "follow_symlinks", "effective_ids"):
            if original in (supporters := getattr(os, f"supports_{kind}")):
                supporters.add(watched)
        setattr(module, name, watched)

    def _path_if_only_tested(self, given: Any, options: dict[str, Any]) -> str | None:
        """The data path of an `os.stat` whose caller only tests for it, as `exists` does."""
        if not self.syscalls or self._is_fork or not options.get("follow_symlinks", True):
            return None
        frame = sys._getframe(2)
        if frame.f_code.co_name == "stat" and package_of_frame(frame) == "pathlib":
            frame = frame.f_back or frame
        is_test = frame.f_code.co_name in calls.TEST_EXISTENCE
        if not is_test or package_of_frame(frame) not in ("genericpath", "pathlib"):
            return None
        with suppress(OSError, TypeError, ValueError):
            name = os.fsdecode(os.fsencode(given))
            # For anything but a plain path, the log knows better what the system made of it.
            is_plain = "\0" not in name and "/.." not in name.lstrip("./") and name[-1:] not in "/."
            path = self._data_path(name) if is_plain else None
            if path:
                as_folder = Sighting(Access.LOOK, path, (), None)
                as_absent = Sighting(Access.LOOK, path, None, None)
                is_step = self.paths.is_on_the_way(as_folder) or self.paths.is_on_the_way(as_absent)
                return None if is_step else path
        return None

    def _test_existence(self, activity: IOActivity, path: str, given: Any) -> os.stat_result:
        """`os.stat`, without depending on the size and time, which differ between checkouts."""
        assert self.syscalls
        found = None
        try:
            while True:
                self.syscalls.excuse_next_call()
                with suppress(InterruptedError):
                    status = disk.plain_stat(given)
                    break
            found = disk.A_FILE if stat.S_ISREG(status.st_mode) else disk.FOLDER
            return status
        finally:
            self.recorder.add_existence(activity, path, found)

    def _call_path_handler(
        self, handler: Callable[..., None], activity: IOActivity, *arguments: Any
    ) -> None:
        """With the log, such a handler makes no call of its own, so it need not be hidden."""
        if self.syscalls:
            handler(activity, *arguments)
        else:
            self._call_untraced(handler, *arguments)

    def _call_untraced(self, handler: Callable[..., None], *arguments: Any) -> None:
        """Run a handler unobserved. The call that it watches reports any bad argument itself."""
        if activity := self.activity:
            with self.recording(None), suppress(OSError, TypeError, ValueError, AttributeError):
                handler(activity, *arguments)

    def _data_path(self, given: Any) -> str | None:
        if isinstance(given, int):
            return None
        path = absolute(os.fsdecode(os.curdir if given is None else given), os.getcwd())
        return path if self.paths.is_data(path) else None

    def _note_open(self, event: str, given: Any) -> None:
        opened = self._opened.get(get_native_id())
        if opened is None or package_of_frame(next(callers(globals()))) == "strata_kernel":
            return
        with suppress(OSError, TypeError, ValueError):
            names = [given] if event == "open" else _sqlite_files(given)
            for path in filter(None, map(self._data_path, names)):
                opened.setdefault(path, disk.signature(path))

    def _on_access(self, activity: IOActivity, kind: Access, given: Any) -> None:
        if self.syscalls or self._is_fork or not (path := self._data_path(given)):
            return
        activity.filter = activity.filter or AccessFilter(self.fingerprinter)
        if seen := activity.filter.observe(kind, path):
            self._add(activity, seen)
            if activity.unhashed.pop(path, ...) is not ...:  # Native code may replace it unseen.
                self.record_read(activity, path)

    def _on_open(self, activity: IOActivity, given: Any, mode: Any, flags: int) -> None:
        if not isinstance(given, int) and not self._excuses_traceback():
            self._on_access(activity, kind_of_open(flags), given)

    def _on_stat(self, activity: IOActivity, given: Any) -> None:
        if not isinstance(given, int) and not self._excuses_traceback():
            self._on_access(activity, Access.LOOK, given)

    def _on_lstat(self, activity: IOActivity, given: Any) -> None:
        self._on_access(activity, Access.LINK, given)
        self._on_stat(activity, given)

    def _excuses_traceback(self) -> bool:
        """Whether this is a traceback or warning finding its source. If so, the log skips it."""
        modules = (
            frame.f_globals.get("__name__") for frame in itertools.islice(callers(globals()), 4)
        )
        is_excused = any(module in libraries.READ_SOURCE_FILES for module in modules)
        if is_excused and self.syscalls:
            self.syscalls.excuse_next_call()
        return is_excused

    def _on_list(self, activity: IOActivity, given: Any) -> None:
        frame = next(callers(globals()))
        caller, path = package_of_frame(frame), self._data_path(given)
        if "importlib" not in caller:
            if self._is_fork or isinstance(given, int):
                return  # Only the log can record it.
            is_a_search = caller in libraries.SEARCH_FOLDERS
            if path and (not is_a_search or frame.f_code.co_name in calls.LIST_WHOLE_FOLDER):
                self._record_names(activity, path, "listing")
        if self.syscalls:
            self.syscalls.excuse_listing(is_for_modules="importlib" in caller)

    def _on_glob(
        self, activity: IOActivity, pattern: Any, _: bool = True, root: Any = None, fd: Any = None
    ) -> None:
        if path := self._data_path(os.path.join(os.fsdecode(root or ""), os.fsdecode(pattern))):
            self._record_names(activity, path, "glob")

    def _record_names(self, activity: IOActivity, path: str, aspect: Aspect) -> None:
        if path not in activity.changed and not activity.is_pinned(path):
            self.record_read(activity, path, aspect)

    def _on_missing_module(self, activity: IOActivity, name: str, folders: Any) -> None:
        for folder in sys.path if folders is None else folders:
            if isinstance(folder, str):
                stem = os.path.join(folder, name.rpartition(".")[2])
                for path in filter(None, map(self._data_path, (stem, f"{stem}.py"))):
                    if not activity.is_pinned(path):
                        self.record_read(activity, path, "stat")

    def _on_path_named(self, activity: IOActivity, given: Any) -> None:
        if self.syscalls or str(given).startswith("~") or "://" in str(given):
            return
        if (path := self._data_path(given)) and not activity.is_pinned(path):
            activity.named.setdefault(path, disk.signature(path))

    def _on_sqlite_connect(self, activity: IOActivity, database: Any) -> None:
        for path in _sqlite_files(database):
            self._on_access(activity, Access.UPDATE, path)

    def _on_socket_connect(self, activity: IOActivity, socket: Any, address: Any) -> None:
        if isinstance(address, tuple):
            self._on_network(activity)
        elif not self.syscalls and package_of_frame(next(callers(globals()))) != "strata_kernel":
            name = os.fsdecode(address)
            if is_service(name if name.startswith("\0") else os.path.abspath(name)):
                self._on_network(activity)

    def _on_network(self, activity: IOActivity, *_: Any) -> None:
        activity.volatile = USED_THE_NETWORK

    def _on_child(self, activity: IOActivity, *_: Any) -> None:
        if not activity.has_children:
            activity.has_children = True
            activity.before_children()

    def _on_command(self, activity: IOActivity, *_: Any) -> None:
        """A command that a library starts for its own ends, such as a font search, is no input."""
        self._on_child(activity)
        for frame in callers(globals()):
            package = package_of_frame(frame)
            if package in sys.stdlib_module_names or package in libraries.RUN_COMMANDS_FOR_CELLS:
                continue
            if is_installed(frame.f_code.co_filename):
                return
            break
        activity.volatile = RAN_A_COMMAND


def _sqlite_files(database: Any) -> list[str]:
    path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
    return [] if path in ("", ":memory:") else [path, f"{path}-wal"]


def _keep_imports_unwatched() -> None:
    """Spare the import system's thousands of calls their round trips to the supervisor."""
    external: Any = importlib._bootstrap_external
    get_data = external.FileLoader.get_data

    def get_installed_data(loader: Any, path: Any) -> bytes:
        if not isinstance(path, str) or not is_installed(path):
            return get_data(loader, path)
        with open(os.open(path, os.O_RDONLY, dir_fd=seccomp.UNWATCHED_FD), "rb", 0) as file:
            return file.read()

    external._path_stat, external.FileLoader.get_data = seccomp.unwatched_stat, get_installed_data


def _is_called_by_user_code() -> bool:
    """A library's lookups do not count: it reads terminals and locales, which vary between runs."""
    for frame in callers(globals()):
        if package_of_frame(frame) not in libraries.FORWARD_ENVIRON_LOOKUPS:
            return is_user_code(frame)
    return False
