"""Run on save: what was saved from outside, and the cells that this left out of date."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePath

from strata import system
from strata.cache.file_states import FileUse
from strata.notebook import locations
from strata.notebook.errors import NotebookError
from strata.scheduler.statuses import CellStarted
from strata.session import events
from strata.session.errors import SessionError
from strata.session.runs import Run
from strata.session.session import Session

log = logging.getLogger(__name__)

_COALESCE_SECONDS = 0.02
_SUPERSEDED_GRACE_SECONDS = 0.3  # A superseded cell that ends within this is not interrupted.
_HOLD_CHECK_SECONDS = 0.25
_LOCK = "autorun.lock"


class Autorun:
    """The scheduler of run-on-save for one session.

    `has_unread_saves` tells whether a save has begun that the session has not read yet.
    """

    def __init__(self, session: Session, has_unread_saves: Callable[[], bool]) -> None:
        self._session = session
        self._has_unread_saves = has_unread_saves
        self._forced = False
        self._since = time.time()
        self._saved: set[str] = set()  # These run, with their dependants.
        self._maybe_stale: set[str] = set()  # These run if the saves left them out of date.
        self._failed: set[str] = set()  # These run if the saves make their failures out of date.
        self._started: set[str] = set()  # Cells that have started since the last save.
        self._handled: dict[FileUse, str | None] = {}  # So that a change is run only once.
        self._is_due = False
        self._task: asyncio.Task[None] | None = None
        self._run: Run | None = None
        self._is_superseded = False
        self._follows_runs = False
        session.events.subscribe(
            self._on_event, events.SavedOutside, events.DiagnosticsChanged, events.JobFinished
        )

    @property
    def enabled(self) -> bool:
        """Always false in service mode, where one user's edit would run as another user."""
        session = self._session
        is_on = session.notebook.manifest.run_on_save and session.options.may_run_on_save
        return self._forced or is_on

    @contextmanager
    def forced(self) -> Iterator[None]:
        """Run on save whatever the manifest says, and keep servers from doing so as well."""
        with self._lock(system.SHARED):
            self._forced = True
            try:
                yield
            finally:
                self._forced = False

    def supervise(self, run: Run) -> None:
        """Let a save stop `run` when the cell that it is running no longer matters."""
        self._run = run
        self._follow_runs()

    def is_run_elsewhere(self) -> bool:
        if self._forced or not (locations.state_folder(self._session.path) / _LOCK).exists():
            return False
        with self._lock(system.EXCLUSIVE) as is_ours:
            return not is_ours and self._run is None

    def after_files(self, paths: Collection[str]) -> None:
        """Run the readers of those of `paths` that someone other than a cell has changed."""
        if not self.enabled:
            self._since = time.time()
            return
        runner = self._session.runner
        uses = runner.used_files.uses()
        changed = _last_changes(set(paths) - {use.path for use in uses if use.is_written})
        self._handled = {use: self._handled[use] for use in uses if use in self._handled}
        readers = set()
        for use in uses:
            if changed.get(use.path, 0) >= max(self._since, use.may_have_written_until):
                now = runner.used_files.fingerprint_now(use)
                if now != self._handled.get(use, use.fingerprint):
                    self._handled[use] = now
                    readers.add(use.cell_id)
        if readers:
            self._schedule(readers)

    def after_sync(self) -> None:
        """Call when a saved project file has started a job."""
        if self.enabled:
            self._maybe_stale |= self._with_status("ready", "error")
            self._schedule(())

    async def wait_until_idle(self) -> None:
        session = self._session
        while True:
            run = session.runs.current
            if work := run.task if run else session.environment.task:
                await asyncio.wait([work])
            elif session.options.holds.is_held(session.path):
                await asyncio.sleep(_HOLD_CHECK_SECONDS)
            else:
                return

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.SavedOutside(cell_ids) if self.enabled:
                self._maybe_stale |= self._with_status("ready", "running")
                self._failed |= self._with_status("error")
                if not cell_ids:  # The save may have raised the timeout, which no cache key holds.
                    self._maybe_stale.update(filter(self._timed_out, self._failed))
                self._schedule(cell_ids)
            case CellStarted(cell_id) if self._is_due:
                self._started.add(cell_id)
            case events.RunFinished(results, _, cancelled) if self._run:
                if cancelled and self._is_superseded:
                    ended = {c for c, result in results.items() if result.outcome != "cancelled"}
                    self._maybe_stale |= set(self._run.cell_ids) - ended
                    self._started &= ended
                self._run, self._is_superseded = None, False
            case events.DiagnosticsChanged() | events.JobFinished() if self._is_due:
                self._ensure_worker()

    def _follow_runs(self) -> None:
        """Only from the first save on, so that notebooks without run-on-save pay nothing."""
        if not self._follows_runs:
            self._follows_runs = True
            self._session.events.subscribe(self._on_event, CellStarted, events.RunFinished)

    def _schedule(self, cell_ids: Collection[str]) -> None:
        self._follow_runs()
        self._saved.update(cell_ids)
        self._started.clear()
        self._is_due = True
        self._ensure_worker()
        if self._run:
            self._session.tasks.start(self._stop_if_superseded(self._run))

    def _ensure_worker(self) -> None:
        if self._task is None or self._task.done():
            self._task = self._session.tasks.start(self._work())

    async def _work(self) -> None:
        while self._is_due:
            await asyncio.sleep(_COALESCE_SECONDS)
            await self.wait_until_idle()
            await self._session.queue.check_files()
            if self._has_unread_saves() or self._session.runs.current:
                continue
            try:
                await self._run_due()
            except (NotebookError, SessionError) as error:
                # If the files are at fault, the saves stay due until they make sense again.
                if not self._session.document.fault and not self._session.document.closed:
                    log.warning("cannot run what was saved: %s", error)
                return
            except Exception:
                log.exception("cannot run what was saved")
                return

    async def _run_due(self) -> None:
        session = self._session
        session.runs.prepare()
        due = self._take_due()
        if not self.enabled:
            return
        if not due:
            session.events.emit(events.NothingToRun())
            return
        with self._lock(system.SHARED if self._forced else system.EXCLUSIVE) as is_ours:
            if is_ours or self._forced:
                self._run = run = session.runs.start_all(only=due, interactive=not self._forced)
                await asyncio.shield(run.task)

    def _take_due(self) -> set[str]:
        runner = self._session.runner
        below: set[str] = set()
        # In notebook order, so that a long chain is walked once.
        for cell_id in self._session.notebook.positions:
            if cell_id in self._saved and cell_id not in below:
                below.update((cell_id, *runner.planner.descendants(cell_id)))
        failing = self._with_status("error")
        due = (below | self._maybe_stale | (self._failed - failing)) - (self._started & failing)
        for cells in (self._saved, self._maybe_stale, self._failed, self._started):
            cells.clear()
        self._is_due = False
        return due.intersection(self._session.runs.not_ready())

    def _timed_out(self, cell_id: str) -> bool:
        session = self._session
        result = cell_id in session.notebook.positions and session.runner.state(cell_id).result
        return bool(result and result.failure and result.failure.code == "timeout")

    async def _stop_if_superseded(self, run: Run) -> None:
        await asyncio.sleep(_SUPERSEDED_GRACE_SECONDS)
        if run is self._run and not run.cancelled and self._session.runner.is_superseded():
            self._is_superseded = True
            await self._session.runs.cancel(reason="It was stopped by a newer save.")

    def _with_status(self, *statuses: str) -> set[str]:
        session = self._session
        return {c for c in session.notebook.positions if session.runner.state(c).status in statuses}

    @contextmanager
    def _lock(self, kind: int) -> Iterator[bool]:
        """Lock the folder, so only one session runs each save. Yields whether this one may."""
        with ExitStack() as stack:
            is_ours = True
            with suppress(OSError, NotebookError):  # Without locks, everyone runs it.
                locations.make_runtime_folder(self._session.path)
                path = locations.runtime_path(self._session.path, _LOCK)
                descriptor = os.open(path, system.READ | os.O_CREAT, 0o644)
                stack.callback(os.close, descriptor)
                try:
                    system.lock(descriptor, kind)
                except BlockingIOError:
                    is_ours = False
            yield is_ours


def _last_changes(paths: Collection[str]) -> dict[str, float]:
    """When each path, and anything of `paths` below each of their folders, last changed."""
    found: dict[str, float] = {}
    for path in paths:
        with suppress(OSError):
            moment = os.stat(path).st_ctime
            for each in (path, *map(str, PurePath(path).parents)):
                found[each] = max(moment, found.get(each, 0))
    return found
