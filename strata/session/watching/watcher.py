"""Turns hints that files changed into reloads, staleness, environment jobs and runs."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

from strata.environments.environment import sync_inputs
from strata.scheduler.statuses import CellChanged
from strata.session.environment import EnvironmentChange
from strata.session.errors import SessionError
from strata.session.events import (
    DiagnosticsChanged,
    Event,
    GraphChanged,
    NotebookChanged,
    RunFinished,
    SavedOutside,
)
from strata.session.watching import git
from strata.session.watching.autorun import Autorun
from strata.session.watching.lookout import POLL_SECONDS, shared_lookout
from strata.session.watching.territory import Part, Territory
from strata_kernel.common.disk import signature

if TYPE_CHECKING:
    from strata.session.session import Session

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.05
_LONGEST_SETTLE_SECONDS = 1.0  # Files that never rest are still read.
_LONGEST_GIT_SECONDS = 10.0
_PROJECT_SETTLE_SECONDS = 0.3
_SURVEY_EVERY_SECONDS = 0.25
_EXPECT_RESULTS_SECONDS = 10.0


class Inbox:
    """Paths that wait for one task's attention."""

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

    async def settle(self, quiet: float = _SETTLE_SECONDS) -> None:
        """Wait until nothing has arrived for `quiet` seconds."""
        deadline = time.monotonic() + _LONGEST_SETTLE_SECONDS
        with suppress(TimeoutError):
            while time.monotonic() < deadline:
                self.arrived.clear()
                async with asyncio.timeout(quiet):
                    await self.arrived.wait()


class Watcher:
    """A session's feature: `session.feature(Watcher)` starts it, and it ends with the session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.autorun = Autorun(session, self._is_settling)
        self._territory: Territory | None = None
        self._basis: object = None  # What the territory was made from.
        self._git = git.git_folder(session.path)
        self._last_read: tuple[set[str], float] = (set(), 0.0)
        self._tried_inputs = sync_inputs(session.path)
        self._expected_until = 0.0
        self._inboxes: dict[Part, Inbox] = {
            "document": self._serve(self._take_up_document),
            "environment": self._serve(self._take_up_project),
            "data": self._serve(self._take_up_data),
            "results": self._serve(self._take_up_results),
        }
        self._surveys = self._serve(self._survey)
        self._retries = self._serve(self._retry_while_broken)
        self._expectations = self._serve(self._expect_results)
        self._watch = shared_lookout().add(self._notice)
        session.subscribe(self._hear)
        self._surveys.put()

    async def close(self) -> None:
        shared_lookout().remove(self._watch)

    def _serve(self, work: Callable[[Inbox], Awaitable[None]]) -> Inbox:
        async def serve() -> None:
            while await inbox.arrived.wait() and not self._session.closed:
                try:
                    await work(inbox)
                except Exception:  # The next save must still be seen.
                    log.exception("cannot take up a change on disk")
                    inbox.take()

        inbox = Inbox()
        self._session.spawn(serve())
        return inbox

    def _notice(self, paths: Collection[str]) -> None:
        for path in paths:
            for part in self._territory.runtime_folders(path) if self._territory else ():
                self._inboxes[part].put(path)

    def _hear(self, event: Event) -> None:
        if isinstance(event, NotebookChanged | GraphChanged | RunFinished | CellChanged):
            self._surveys.put()
        elif isinstance(event, DiagnosticsChanged):
            self._retries.put()
        elif isinstance(event, SavedOutside):
            self._session.touch()
            self._expect()

    async def _survey(self, inbox: Inbox) -> None:
        """Find out again which paths matter. `inbox` has any that may have gained subfolders."""
        session = self._session
        notebook, uses = session.notebook, session.runner.file_uses()
        basis = (
            [(cell.id, cell.file, bool(cell.test_source)) for cell in notebook.cells],
            {(use.path, use.is_deep) for use in uses},
        )
        if inbox.take() or basis != self._basis:
            index, self._basis = session.runner.store.index.path, basis
            self._territory = await asyncio.to_thread(
                Territory, notebook, uses, index, session.options.root
            )
            shared_lookout().aim(self._watch, self._territory.targets)
        await asyncio.sleep(_SURVEY_EVERY_SECONDS)

    async def _retry_while_broken(self, inbox: Inbox) -> None:
        """The cure may be in a file that the last good state knows nothing of."""
        inbox.take()
        spent = 0.0
        while self._session.disk.fault:
            await asyncio.sleep(max(POLL_SECONDS, spent * 100))
            if not self._is_settling():
                started = time.thread_time()
                self._session.disk.reload()
                spent = time.thread_time() - started

    def _is_settling(self) -> bool:
        return bool(self._inboxes["document"].paths)

    async def _take_up_document(self, inbox: Inbox) -> None:
        if not self._is_one_whole_save(inbox.paths):
            deadline = time.monotonic() + _LONGEST_GIT_SECONDS
            await inbox.settle()
            while git.is_at_work(self._git) and time.monotonic() < deadline:
                await inbox.settle()
        await self._session.disk.settle()
        before, paths = self._session.notebook, inbox.take()
        if len(paths) == 1:
            self._session.disk.reload_file(*paths)
        else:
            self._session.disk.reload()
        if self._session.notebook is not before:
            self._last_read = paths, time.monotonic()

    def _is_one_whole_save(self, paths: set[str]) -> bool:
        last_paths, last_time = self._last_read
        follows_another = paths != last_paths and time.monotonic() - last_time < _SETTLE_SECONDS
        if len(paths) > 1 or follows_another or git.is_at_work(self._git):
            return False
        # An editor moves the file away, or empties it, before it writes.
        return all(os.path.isfile(path) and (signature(path) or (0,))[0] for path in paths)

    async def _take_up_project(self, inbox: Inbox) -> None:
        session = self._session
        await inbox.settle(_PROJECT_SETTLE_SECONDS)
        await self.autorun.until_free()
        inbox.take()
        inputs, tried = sync_inputs(session.path), self._tried_inputs
        if inputs == tried or session.disk.is_gone:
            return
        self._tried_inputs = inputs
        session.environment.refresh()
        if session.environment.needs_sync:
            with suppress(SessionError):  # The operator lets nothing be built.
                session.environment.start(EnvironmentChange("sync"))
                self.autorun.after_sync()

    async def _take_up_data(self, inbox: Inbox) -> None:
        await inbox.settle()
        paths = inbox.take()
        started = time.monotonic()
        await self._session.runner.hash_files()
        spent = time.monotonic() - started
        if run := self._session.runs.current:
            inbox.put(*paths)
            await asyncio.wait([run.task])  # Its cells may be halfway through writing these.
        elif inbox.paths and spent > _SETTLE_SECONDS:
            inbox.put(*paths)  # Something big is still being written, and the loop would read it.
        else:
            self._session.runner.update()
            self.autorun.after_files(paths)
            self._surveys.put(*paths)
            self._expect()
        await asyncio.sleep(spent * 4)  # A file that keeps growing must not take a whole core.

    async def _take_up_results(self, inbox: Inbox) -> None:
        """Show what another process, such as `strata run --watch`, has stored."""
        if run := self._session.runs.current:
            await asyncio.wait([run.task])
            return
        inbox.take()
        self._session.runner.take_in_stored()

    def _expect(self) -> None:
        self._expected_until = time.monotonic() + _EXPECT_RESULTS_SECONDS
        self._expectations.put()

    async def _expect_results(self, inbox: Inbox) -> None:
        """.strata has no watch, so it is polled faster while a terminal may be running a save."""
        inbox.take()
        await asyncio.sleep(_SETTLE_SECONDS)
        if self.autorun.is_done_elsewhere():
            while time.monotonic() < self._expected_until:
                self._inboxes["results"].put()
                await asyncio.sleep(_SETTLE_SECONDS)
