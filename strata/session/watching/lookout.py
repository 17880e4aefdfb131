"""Says which paths may have changed. These are only hints: what did change is decided by content.

A process has one lookout, so any number of notebooks share one inotify instance and two threads.
One thread relays the system's events. The other polls, always, since a disk that sends no events
does not say so.
"""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from watchfiles._rust_notify import RustNotify

log = logging.getLogger(__name__)

POLL_SECONDS = 1.5
_STEP_MS = 3  # watchfiles hands events over after one to two steps. Each step is a wake-up.
_DATA_PATHS_PER_POLL = 500
_COARSEST_CLOCK_NS = 2_000_000_000  # FAT's. A file this young may change again at the same time.
_UNSETTLED: tuple[int, ...] = ()

Signature = tuple[int, ...] | None


@dataclass(frozen=True, slots=True)
class Targets:
    """Nothing is recursive, which is what keeps watches out of .venv and .strata."""

    folders: frozenset[str] = frozenset()  # Events come for these and their entries.
    polled: Sequence[str] = ()
    polled_in_turns: Sequence[str] = ()  # There may be very many.


@dataclass(eq=False)
class Watch:
    """`notice` is called on `loop`. A path that is new in `targets` is reported once."""

    notice: Callable[[Collection[str]], None]
    loop: asyncio.AbstractEventLoop
    targets: Targets = Targets()
    _signatures: dict[str, Signature] = field(default_factory=dict)
    _turn: int = 0

    def report(self, paths: Collection[str]) -> None:
        if paths:
            with suppress(RuntimeError):  # The loop has closed.
                self.loop.call_soon_threadsafe(self.notice, paths)

    def poll(self) -> None:
        always, rest = self.targets.polled, self.targets.polled_in_turns
        if len(self._signatures) > len(always) + len(rest):
            kept = self._signatures.keys() & {*always, *rest}
            self._signatures = {path: self._signatures[path] for path in kept}
        start = self._turn if self._turn < len(rest) else 0
        self._turn = start + _DATA_PATHS_PER_POLL
        self.report([*filter(self._has_changed, (*always, *rest[start : self._turn]))])

    def _has_changed(self, path: str) -> bool:
        signature = _signature(path)
        if signature == self._signatures.get(path, _UNSETTLED):
            return False
        is_coarse = signature and not signature[0] % 10_000_000
        is_young = signature and abs(time.time_ns() - signature[0]) < _COARSEST_CLOCK_NS
        self._signatures[path] = _UNSETTLED if is_coarse and is_young else signature
        return True


class Lookout:
    """Its threads run only while it has watches."""

    def __init__(self) -> None:
        self._watches: tuple[Watch, ...] = ()  # Replaced, never changed: the threads read it.
        self._has_warned = False
        self._rearm = threading.Event()
        self._poll_now = threading.Event()
        self._stop = threading.Event()
        self._relay: threading.Thread | None = None
        self._armed: dict[str, int] = {}

    def add(self, notice: Callable[[Collection[str]], None]) -> Watch:
        watch = Watch(notice, asyncio.get_running_loop())
        self._watches += (watch,)
        if self._relay is None:
            self._stop = threading.Event()
            self._relay = self._start(self._relay_events)
            self._start(self._poll)
        return watch

    def aim(self, watch: Watch, targets: Targets) -> None:
        before, watch.targets = watch.targets, targets
        if targets.folders != before.folders:
            self._rearm.set()
        elif targets != before:
            self._poll_now.set()

    def remove(self, watch: Watch) -> None:
        self._watches = tuple(each for each in self._watches if each is not watch)
        self._rearm.set()
        if not self._watches:
            self.stop()

    def stop(self) -> None:
        """Waits for the relay, as Python must not exit while a thread is in native code."""
        for event in (self._stop, self._rearm, self._poll_now):
            event.set()
        if relay := self._relay:
            self._relay = None
            relay.join(POLL_SECONDS)

    def _start(self, work: Callable[[threading.Event], None]) -> threading.Thread:
        thread = threading.Thread(target=work, args=[self._stop], name="lookout", daemon=True)
        thread.start()
        return thread

    def _poll(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._poll_now.wait(POLL_SECONDS)
            self._poll_now.clear()
            for watch in self._watches:
                watch.poll()
            if _inodes(self._folders()) != self._armed:
                self._rearm.set()

    def _relay_events(self, stop: threading.Event) -> None:
        while True:
            self._rearm.clear()
            if stop.is_set():
                return
            folders = self._folders()
            self._armed = _inodes(folders)
            try:
                with _notifier(self._armed) as notifier:
                    self._poll_now.set()  # For what happened while nothing was watching.
                    self._pass_on(notifier, folders)
            except (OSError, RuntimeError) as error:
                if _inodes(folders) != self._armed:
                    continue  # A folder went just now.
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("cannot watch files (%s); polling them instead", error)
                self._poll_now.set()
                self._rearm.wait()

    def _pass_on(self, notifier: RustNotify, folders: Collection[str]) -> None:
        from watchfiles import Change

        while not self._rearm.is_set():
            try:
                changes = notifier.watch(0, _STEP_MS, 0, self._rearm)
            except RuntimeError:  # Such as a file name that is not UTF-8. The notifier is spent.
                return
            if isinstance(changes, str):
                return
            by_folder: dict[str, set[str]] = {}
            for kind, path in changes:
                by_folder.setdefault(os.path.dirname(path), set()).add(path)
                if path in folders and kind != Change.modified:
                    by_folder.setdefault(path, set()).add(path)
                    self._rearm.set()  # A watch stays with the old folder, not with its name.
            for watch in self._watches:
                heard = by_folder.keys() & watch.targets.folders
                watch.report({path for folder in heard for path in by_folder[folder]})

    def _folders(self) -> set[str]:
        return {folder for watch in self._watches for folder in watch.targets.folders}


@cache
def shared_lookout() -> Lookout:
    lookout = Lookout()
    atexit.register(lookout.stop)
    return lookout


def _notifier(folders: Iterable[str]) -> RustNotify:
    """watchfiles' lower level, since `watch()` does not say when its watches are in place."""
    from watchfiles._rust_notify import RustNotify

    watchable = [folder for folder in folders if _is_utf8(folder) and os.access(folder, os.R_OK)]
    return RustNotify(watchable, False, False, 0, False, False)


def _is_utf8(path: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in path)


def _inodes(folders: Iterable[str]) -> dict[str, int]:
    found = {}
    for folder in folders:
        with suppress(OSError, ValueError):
            if stat.S_ISDIR((status := os.stat(folder)).st_mode):
                found[folder] = status.st_ino
    return found


def _signature(path: str) -> Signature:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
