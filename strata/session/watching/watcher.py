"""Finds a notebook's files, and turns hints that they changed into reloads, jobs and runs."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

from strata.cache.file_states import FileUse
from strata.notebook import locations
from strata.notebook.document import Notebook
from strata.notebook.errors import NotANotebook
from strata.notebook.folder import language_of
from strata.notebook.git import find_repository
from strata.session import events
from strata.session.environment import EnvironmentChange
from strata.session.errors import SessionError
from strata.session.session import Session
from strata.session.watching.autorun import Autorun
from strata.session.watching.monitor import POLL_SECONDS, WatchTargets, shared_monitor
from strata_kernel.common.disk import MIRRORS, OUR_OWN, is_our_own, signature

PathRole = Literal["document", "environment", "data", "results"]

_MAX_DATA_FOLDERS = 100  # With a watch each. The rest are only polled.
_MAX_TREE_ENTRIES = 2000
_NOT_ENTERED = OUR_OWN | {".git"}
log = logging.getLogger(__name__)

_DEBOUNCE_SECONDS = 0.05
_LONGEST_DEBOUNCE_SECONDS = 1.0  # Files that never rest are still read.
_LONGEST_GIT_SECONDS = 10.0
_PROJECT_DEBOUNCE_SECONDS = 0.3
_PATH_UPDATE_SECONDS = 0.25
_EXPECT_RESULTS_SECONDS = 10.0
_OBJECT_STORE_POLL_SECONDS = 5.0
_NOW = "now"
# For how many seconds after its last change each marker means that git is busy. A lock outlives a
# crash, and a rebase that has stopped is waiting for the user's edits.
_GIT_MARKERS = {"index.lock": 5.0, "rebase-merge": 0.4, "rebase-apply": 0.4}


class WatchedPaths:
    """The paths to watch for one notebook. Data files outside `root` are left out.

    Making one reads the disk, so do it in a thread.
    """

    def __init__(
        self,
        notebook: Notebook,
        uses: Iterable[FileUse],
        environment: Iterable[str],
        index: Path,
        root: Path | None,
    ) -> None:
        top = str(notebook.folder)
        stored, folders = notebook.storage.paths()
        self._cells = os.path.join(notebook.path, locations.CELLS)
        document = stored | folders
        self._document = document | {top}
        self._own_file = None if notebook.path == notebook.folder else str(notebook.path)
        self._environment = set(environment)
        self._results = {str(index), f"{index}-wal"}

        real = cache(os.path.realpath)  # Most files share a few folders.
        used = _paths_of(use for use in uses if _may_follow(use.path, top, root, real))
        self._data = {path for path, _ in used}
        for path in {path for path, is_deep in used if is_deep}:
            self._data.update(islice(_below(path), _MAX_TREE_ENTRIES))
        parents = {path if os.path.isdir(path) else os.path.dirname(path) for path in self._data}
        nearest = sorted(parents, key=lambda path: (not path.startswith(top), len(path), path))
        self.targets = WatchTargets(
            frozenset({top, *folders, *nearest[:_MAX_DATA_FOLDERS]}),
            sorted(document | self._environment | self._results),
            sorted(self._data - document),
        )

    def may_lack(self, changed: Iterable[str]) -> bool:
        """Whether changes to these paths may have added others to watch."""
        return not all(path in self._data and os.path.isfile(path) for path in changed)

    def roles_of(self, path: str) -> Iterator[PathRole]:
        """Swap files, backups and the like have no role, unless a cell lists their folder."""
        folder, name = os.path.split(path)
        looks_like_cell = folder == self._cells and language_of(name) and name[0] not in ".#"
        if path in self._document or looks_like_cell:
            yield "document"
        if path in self._environment:
            yield "environment"
        if path == self._own_file:
            return  # As data, saving outputs into it would set off run-on-save again.
        if path in self._results:
            yield "results"
        elif path in self._data or (folder in self._data and name not in OUR_OWN):
            yield "data"


def _paths_of(uses: Iterable[FileUse]) -> set[tuple[str, bool]]:
    return {(use.path, use.is_deep) for use in uses}


def _may_follow(path: str, top: str, root: Path | None, real: Callable[[str], str]) -> bool:
    if "\0" in path or MIRRORS.search(path) or is_our_own(path, top):
        return False
    if root is None:
        return True
    folder, name = os.path.split(path)
    resolved = real(path) if os.path.islink(path) else os.path.join(real(folder), name)
    return os.path.join(resolved, "").startswith(os.path.join(root, ""))


def _below(top: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(top):
        subfolders[:] = sorted(set(subfolders) - _NOT_ENTERED)
        yield from (os.path.join(folder, name) for name in (*subfolders, *names))


class PathQueue:
    """Changed paths that wait for one worker task."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.arrived = asyncio.Event()

    def put(self, *paths: str) -> None:
        self.paths.update(paths)
        self.arrived.set()

    def take(self) -> set[str]:
        self.arrived.clear()
        paths, self.paths = self.paths, set()
        return paths

    async def debounce(self, quiet: float = _DEBOUNCE_SECONDS) -> None:
        """Wait until nothing has arrived for `quiet` seconds."""
        deadline = time.monotonic() + _LONGEST_DEBOUNCE_SECONDS
        with suppress(TimeoutError):
            while time.monotonic() < deadline:
                self.arrived.clear()
                async with asyncio.timeout(quiet):
                    await self.arrived.wait()


class SessionWatcher:
    """The feature that follows a session's files. `session.feature(SessionWatcher)` starts it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.autorun = Autorun(session, self._has_unread_saves)
        self._paths: WatchedPaths | None = None
        self._paths_key: object = None  # What `_paths` was made from.
        self._uses: list[FileUse] = []
        self._used: set[tuple[str, bool]] = set()  # Their paths, and whether each is deep.
        self._git = repository[1] if (repository := find_repository(session.folder)) else None
        self._last_read: tuple[set[str], float] = (set(), 0.0)
        self._tried_inputs = session.environment.inputs()
        self._expected_until = 0.0
        self._queues: dict[PathRole, PathQueue] = {
            "document": self._start_worker(self._on_document_changed),
            "environment": self._start_worker(self._on_project_changed),
            "data": self._start_worker(self._on_data_changed),
            "results": self._start_worker(self._on_results_changed),
        }
        self._path_updates = self._start_worker(self._update_paths)
        self._retries = self._start_worker(self._retry_while_broken)
        self._result_polls = self._start_worker(self._poll_results)
        self._named_checks = self._start_worker(self._follow_named_results)
        self._watch = shared_monitor().add(self._on_paths_changed)
        subscribe = session.events.subscribe
        affect_paths = (
            events.NotebookChanged,
            events.GraphChanged,
            events.FilesUsed,
            events.JobFinished,
        )
        subscribe(lambda _: self._path_updates.put(), *affect_paths)
        subscribe(lambda _: self._retries.put(), events.DiagnosticsChanged)
        subscribe(lambda _: self._queues["environment"].put(), events.NotebookChanged)
        subscribe(self._on_saved_outside, events.SavedOutside)
        subscribe(self._follow_named_if_used, events.RunFinished, *affect_paths)
        self._path_updates.put()
        self._named_checks.put()
        session.others.named.on_unknown = self.check_named_results

    def check_named_results(self) -> None:
        """Look now, as this server has just changed one, or a cell reads one that is not known."""
        self._named_checks.put(_NOW)

    async def close(self) -> None:
        shared_monitor().remove(self._watch)

    def _start_worker(self, work: Callable[[PathQueue], Awaitable[None]]) -> PathQueue:
        async def serve() -> None:
            while await queue.arrived.wait() and not self._session.document.closed:
                try:
                    await work(queue)
                except Exception:  # The next save must still be seen.
                    log.exception("cannot take up a change on disk")
                    queue.take()

        queue = PathQueue()
        self._session.tasks.start(serve())
        return queue

    def _on_paths_changed(self, paths: Collection[str]) -> None:
        for path in paths:
            for part in self._paths.roles_of(path) if self._paths else ():
                self._queues[part].put(path)

    def _follow_named_if_used(self, _: events.Event) -> None:
        if self._session.others.named.is_used:
            self._named_checks.put()

    def _on_saved_outside(self, _: events.SavedOutside) -> None:
        self._session.document.touch()
        self._start_expecting_results()

    async def _update_paths(self, queue: PathQueue) -> None:
        """Find out again which paths matter. `queue` has any that may have gained subfolders."""
        session = self._session
        notebook, uses = session.notebook, session.runner.used_files.uses()
        if uses != self._uses:  # That is quick, as an unchanged use is the same object.
            self._uses = uses
            self._used = await asyncio.to_thread(_paths_of, uses) if uses else set()
        key = (
            [(cell.id, cell.file, bool(cell.test_source)) for cell in notebook.cells],
            self._used,
            environment := session.environment.watched_paths(),
        )
        changed, paths = queue.take(), self._paths
        is_same = key == self._paths_key
        if is_same and changed and paths:
            is_same = not await asyncio.to_thread(paths.may_lack, changed)
        if not is_same:
            index, self._paths_key = session.runner.store.index.path, key
            self._paths = await asyncio.to_thread(
                WatchedPaths, notebook, uses, environment, index, session.options.root
            )
            shared_monitor().set_paths(self._watch, self._paths.targets)
        await asyncio.sleep(_PATH_UPDATE_SECONDS)

    async def _retry_while_broken(self, queue: PathQueue) -> None:
        """Poll a broken notebook, since the fix may be in a file that is not being watched."""
        queue.take()
        spent = 0.0
        while self._session.document.fault:
            await asyncio.sleep(max(POLL_SECONDS, spent * 100))
            if not self._has_unread_saves():
                started = time.thread_time()
                self._session.document.reload()
                spent = time.thread_time() - started

    def _has_unread_saves(self) -> bool:
        return bool(self._queues["document"].paths)

    async def _on_document_changed(self, queue: PathQueue) -> None:
        if not self._is_one_whole_save(queue.paths):
            deadline = time.monotonic() + _LONGEST_GIT_SECONDS
            await queue.debounce()
            while _is_git_busy(self._git) and time.monotonic() < deadline:
                await queue.debounce()
        await self._session.document.wait_for_saves()
        _parsed = await self._session.document.read_ahead()  # Held until the reload below.
        await self._session.document.wait_for_saves()
        before, paths = self._session.notebook, queue.take()
        if len(paths) == 1:
            self._session.document.reload_file(*paths)
        else:
            self._session.document.reload()
        if self._session.notebook is not before:
            self._last_read = paths, time.monotonic()
        self._path_updates.put()  # A changed setting can bring back a result that used other files.

    def _is_one_whole_save(self, paths: set[str]) -> bool:
        last_paths, last_time = self._last_read
        follows_another = paths != last_paths and time.monotonic() - last_time < _DEBOUNCE_SECONDS
        if len(paths) > 1 or follows_another or _is_git_busy(self._git):
            return False
        # An editor moves the file away, or empties it, before it writes.
        return all(os.path.isfile(path) and (signature(path) or (0,))[0] for path in paths)

    async def _on_project_changed(self, queue: PathQueue) -> None:
        session = self._session
        await queue.debounce(_PROJECT_DEBOUNCE_SECONDS)
        await self.autorun.wait_until_idle()
        queue.take()
        if isinstance(session.document.fault, NotANotebook):
            return
        session.environment.refresh()
        self._path_updates.put()
        tried, self._tried_inputs = self._tried_inputs, session.environment.inputs()
        if session.environment.needs_sync and tried != self._tried_inputs:
            with suppress(SessionError):  # The operator lets nothing be built.
                session.environment.start(EnvironmentChange("sync"))
                self.autorun.after_sync()

    async def _on_data_changed(self, queue: PathQueue) -> None:
        await queue.debounce()
        paths = queue.take()
        started = time.monotonic()
        await self._session.runner.check_files()
        spent = time.monotonic() - started
        if run := self._session.runs.current:
            queue.put(*paths)
            await asyncio.wait([run.task])  # Its cells may be halfway through writing these.
        elif queue.paths and spent > _DEBOUNCE_SECONDS:
            queue.put(*paths)  # Something big is still being written, and the loop would read it.
        else:
            self._session.runner.update()
            self.autorun.after_files(paths)
            self._path_updates.put(*paths)
            self._start_expecting_results()
        await asyncio.sleep(spent * 4)  # A file that keeps growing must not take a whole core.

    async def _on_results_changed(self, queue: PathQueue) -> None:
        """Show what another process, such as `strata run --watch`, has stored."""
        if run := self._session.runs.current:
            await asyncio.wait([run.task])
            return
        queue.take()
        self._session.runner.take_in_stored()
        self._path_updates.put()

    async def _follow_named_results(self, queue: PathQueue) -> None:
        """Poll the references that cells load, since a store may be on another machine."""
        session = self._session
        is_folder = session.options.named_results.is_folder
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS if is_folder else _OBJECT_STORE_POLL_SECONDS):
                while _NOW not in queue.take() and session.others.named.is_used:
                    await queue.arrived.wait()
        if not session.others.named.is_used:
            return
        queue.put()  # For the next round.
        if await session.others.named.refresh():
            while run := session.runs.current:
                await asyncio.wait([run.task])
            if not session.document.closed:
                session.runner.update()

    def _start_expecting_results(self) -> None:
        self._expected_until = time.monotonic() + _EXPECT_RESULTS_SECONDS
        self._result_polls.put()

    async def _poll_results(self, queue: PathQueue) -> None:
        """.strata has no watch, so it is polled faster while a terminal may be running a save."""
        queue.take()
        await asyncio.sleep(_DEBOUNCE_SECONDS)
        if self.autorun.is_run_elsewhere():
            while time.monotonic() < self._expected_until:
                self._queues["results"].put()
                await asyncio.sleep(_DEBOUNCE_SECONDS)


def _is_git_busy(folder: Path | None) -> bool:
    for name, seconds in _GIT_MARKERS.items() if folder else ():
        with suppress(OSError, ValueError):
            if abs(time.time() - os.stat(f"{folder}/{name}").st_mtime) < seconds:
                return True
    return False
