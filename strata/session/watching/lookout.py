"""Says which paths may have changed. These are only hints: what did change is decided by content.

A process has one lookout, so any number of notebooks share one notifier and one thread. That
thread polls, always, since a disk that sends no events does not say so.
"""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache

from msgspec import Struct

from strata.session.watching.notifiers import Notifier, make_notifier
from strata_kernel.common.disk import is_settled

log = logging.getLogger(__name__)

POLL_SECONDS = 1.5
_DATA_PATHS_PER_POLL = 500
_UNSETTLED: tuple[int, ...] = ()

Signature = tuple[int, ...] | None


class Targets(Struct, frozen=True):
    """Nothing is recursive, which is what keeps watches out of .venv and .strata."""

    folders: frozenset[str] = frozenset()  # Events come for these and their entries.
    polled: Sequence[str] = ()
    polled_in_turns: Sequence[str] = ()  # There may be very many.


class Watch(Struct, eq=False):
    """`notice` is called on `loop`. A path that is new in `targets` is reported once."""

    notice: Callable[[Collection[str]], None]
    loop: asyncio.AbstractEventLoop
    targets: Targets = Targets()
    _signatures: dict[str, Signature] = {}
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
        self._signatures[path] = (
            signature if not signature or is_settled(signature[1]) else _UNSETTLED
        )
        return True


class Lookout:
    """It has a notifier and a thread only while it has watches."""

    def __init__(self) -> None:
        self._watches: tuple[Watch, ...] = ()  # Replaced, never changed: threads read it.
        self._has_warned = False
        self._poll_now = threading.Event()
        self._stop = threading.Event()
        self._notifier: Notifier | None = None
        self._armed: dict[str, int] = {}

    def add(self, notice: Callable[[Collection[str]], None]) -> Watch:
        watch = Watch(notice, asyncio.get_running_loop())
        self._watches += (watch,)
        if len(self._watches) == 1:
            self._stop = stop = threading.Event()
            threading.Thread(target=self._poll, args=[stop], name="lookout", daemon=True).start()
            try:
                self._notifier = make_notifier(self._pass_on, self._on_armed)
            except OSError as error:
                self._on_armed(error)
        return watch

    def aim(self, watch: Watch, targets: Targets) -> None:
        before, watch.targets = watch.targets, targets
        if targets.folders != before.folders:
            self._rearm()
        if targets != before:
            self._poll_now.set()

    def remove(self, watch: Watch) -> None:
        self._watches = tuple(each for each in self._watches if each is not watch)
        if self._watches:
            self._rearm()
        else:
            self.stop()

    def stop(self) -> None:
        self._stop.set()
        self._poll_now.set()
        notifier, self._notifier, self._armed = self._notifier, None, {}
        if notifier:
            notifier.close()

    def _rearm(self) -> None:
        self._armed = _inodes(self._folders())
        if self._notifier:
            self._notifier.aim(self._armed)

    def _rearm_soon(self) -> None:
        for watch in self._watches[:1]:
            with suppress(RuntimeError):  # The loop has closed.
                watch.loop.call_soon_threadsafe(self._rearm)

    def _on_armed(self, trouble: Exception | None) -> None:
        if trouble and not self._has_warned:
            self._has_warned = True
            log.warning("cannot watch files (%s); polling them instead", trouble)
        self._poll_now.set()  # For what happened while nothing was watching.

    def _poll(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._poll_now.wait(POLL_SECONDS)
            self._poll_now.clear()
            for watch in self._watches:
                watch.poll()
            if _inodes(self._folders()) != self._armed:
                self._rearm_soon()

    def _pass_on(self, paths: Collection[str]) -> None:
        by_folder: dict[str, set[str]] = {}
        for path in paths:
            by_folder.setdefault(os.path.dirname(path), set()).add(path)
        for watch in self._watches:
            folders = watch.targets.folders
            # A watch stays with the old folder, not with its name.
            if replaced := folders.intersection(paths):
                self._rearm_soon()
            watch.report(replaced.union(*(by_folder[each] for each in by_folder.keys() & folders)))

    def _folders(self) -> set[str]:
        return {folder for watch in self._watches for folder in watch.targets.folders}


@cache
def shared_lookout() -> Lookout:
    lookout = Lookout()
    atexit.register(lookout.stop)
    return lookout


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
