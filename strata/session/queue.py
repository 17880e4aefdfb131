"""The queue of background runs, which the server holds so that they need no client."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from msgspec import Struct, field

from strata.notebook.errors import NotebookError
from strata.scheduler.runner import Results, Runner
from strata.session import events
from strata.session.environment import EnvironmentManager
from strata.session.errors import NotebookBusy, SessionError
from strata.session.event_bus import EventBus
from strata.session.holds import QuiesceHolds
from strata.session.open_document import OpenDocument
from strata.session.runs import CascadePlan, Run, RunManager
from strata.tasks import BackgroundTasks

if TYPE_CHECKING:
    from strata.notebook.protocol.base import RunKind, RunMode, RunOutcome

MAX_WAITING = 1000
_RETRY_SECONDS = 0.1

Started = TypeVar("Started")


def new_request_id() -> str:
    return os.urandom(8).hex()


class RunRequest(Struct, frozen=True):
    """A client's request for a run. Without `background` it is refused if the session is busy."""

    kind: RunKind
    cell_id: str | None = None
    owner: str = ""
    background: bool = False
    id: str = field(default_factory=new_request_id)


class Submission(Generic[Started]):
    """A request that was taken. `start` begins its run, and `started` is what that returned."""

    def __init__(
        self,
        request: RunRequest,
        start: Callable[[], Started],
        covers: Collection[str],
        key: Hashable,
    ) -> None:
        self.request, self.start, self.covers, self.key = request, start, covers, key
        self.counts_on: Collection[str] = ()  # Cells that it needs, and that runs ahead cover.
        self.run: Run | None = None  # Stays None if it is taken off the queue.
        self.started: Started | None = None
        self.ended: asyncio.Future[Results] = asyncio.get_running_loop().create_future()

    def follow(self, task: asyncio.Task[Results]) -> None:
        if task.cancelled():
            self.ended.cancel()
        elif error := task.exception():
            self.ended.set_exception(error)
        else:
            self.ended.set_result(task.result())


class RunEnding(Struct, frozen=True):
    """How a run ended, for clients that were not there to see it."""

    outcome: RunOutcome
    reason: str = ""
    cell_id: str | None = None  # The first that failed, or the one that was stopped.
    duration_ms: float = 0.0
    not_run: list[RunRequest] = []  # What was taken off the queue because of it.
    finished_at: float = field(default_factory=time.time)


class RunQueue(Struct, eq=False):
    """The way in for every run that a client asks for. Background ones wait here, in order."""

    _document: OpenDocument
    _runner: Runner
    _runs: RunManager
    _environment: EnvironmentManager
    _events: EventBus
    _tasks: BackgroundTasks
    _holds: QuiesceHolds
    _timer: asyncio.TimerHandle | None = None
    _cleared: list[RunRequest] = []  # By a stop of the run in progress.
    waiting: list[Submission] = []
    current: Submission | None = None  # Only a background run.
    last_ending: RunEnding | None = None

    def __post_init__(self) -> None:
        self._events.subscribe(self._on_run_finished, events.RunFinished)
        self._events.subscribe(self._drop_deleted, events.NotebookChanged)
        self._events.subscribe(lambda _: self._drop(self.waiting), events.SessionClosed)

    @property
    def is_busy(self) -> bool:
        return bool(self._runs.current or self._environment.job or self.waiting)

    async def check_files(self, cell_id: str | None = None) -> None:
        """Await this just before `submit`, to keep a look at many files off the event loop."""
        if self._runner.has_many_files and not self.is_busy:
            await self._document.wait_for_saves()
            await self._runner.check_files(cell_id)
            await self._document.wait_for_saves()

    def submit(
        self,
        request: RunRequest,
        start: Callable[[], Started],
        *,
        covers: Collection[str] | None = None,
        options: Hashable = None,
    ) -> Submission[Started]:
        """Call `start` now or, for a background run in a busy session, when its turn comes.

        `covers` are the cells that it will make ready, by default its one cell or all. If the
        same owner's equal request is waiting, the two share one run, at the end of the queue.
        """
        if covers is None:
            covers = [request.cell_id] if request.cell_id else self._document.notebook.positions
        key = request.kind, request.cell_id, request.owner, options
        submission = Submission(request, start, covers, key)
        if not (request.background and self.is_busy):
            self._start(submission)
            return submission
        self._check(request)
        if earlier := next((each for each in self.waiting if each.key == key), None):
            self.waiting.remove(submission := earlier)
            earlier.request, earlier.start, earlier.covers = request, start, covers
        elif len(self.waiting) >= MAX_WAITING:
            raise NotebookBusy(f"{MAX_WAITING:,} runs are queued already", request.cell_id)
        self.waiting.append(submission)
        self._events.emit(events.QueueChanged())
        self._advance_after(0)
        return submission

    def submit_or_propose(self, request: RunRequest, mode: RunMode) -> Submission | CascadePlan:
        """Run a cell, unless other cells must run first and the user is to be asked.

        That is asked now, even for a run that has to wait, since the user may leave meanwhile.
        """
        cell_id, runs = request.cell_id or "", self._runs
        if not (request.background and self.is_busy):
            taken = self.submit(request, partial(runs.start_or_propose, cell_id, mode))
            return taken.started if isinstance(taken.started, CascadePlan) else taken
        self._check(request)
        covered = {cell for each in self.waiting for cell in each.covers}
        covered.update(runs.current.cell_ids if runs.current else ())
        start = partial(runs.start_cell, cell_id, mode, interactive=True)
        proposed = runs.propose(runs.plan(cell_id, mode, leave_out=covered))
        return proposed or self._note_needs(self.submit(request, start, options=mode), mode)

    def submit_proposed(self, request: RunRequest, plan_id: str) -> Submission:
        if not request.background:
            self._runs.check_idle(request.cell_id)  # Before the plan is used up.
        plan = self._runs.accept(request.cell_id or "", plan_id)
        start = partial(self._runs.start_accepted, plan)
        submission = self.submit(request, start, covers=plan.cell_ids, options=plan.mode)
        return self._note_needs(submission, plan.mode)

    def remove(self, request_id: str) -> bool:
        """Take a run off the queue. False if it is not waiting, as when it has just begun."""
        return self._take_off([each for each in self.waiting if each.request.id == request_id])

    async def cancel_cell(self, cell_id: str) -> bool:
        """Take a cell off the queue, and stop the run that it is the target or current cell of."""
        dropped = self._take_off([each for each in self.waiting if each.request.cell_id == cell_id])
        return await self._runs.cancel(cell_id) or dropped

    async def cancel_all(self) -> bool:
        had_any = self._clear()
        return await self._runs.cancel() or had_any

    def interrupt(self) -> None:
        """Empty the queue, and interrupt the run without waiting for it to end."""
        self._clear()
        if stopping := self._runs.interrupt():
            self._tasks.start(stopping)
        self._events.emit(events.QueueChanged())

    def _note_needs(self, submission: Submission, mode: RunMode) -> Submission:
        if submission in self.waiting:
            needed = self._runner.planner.plan(submission.request.cell_id or "", mode)
            submission.counts_on = set(needed).difference(submission.covers)
        return submission

    def _take_off(self, chosen: list[Submission]) -> bool:
        """Drop these runs, and any behind them that would then have to run those cells itself."""
        covered = set(self._runs.current.cell_ids if self._runs.current else ())
        unwanted, dropped = set[str](), []
        for each in self.waiting:
            if each in chosen or (unwanted - covered).intersection(each.counts_on):
                dropped.append(each)
                unwanted.update(each.covers)
            else:
                covered.update(each.covers)
        return bool(self._drop(dropped))

    def _check(self, request: RunRequest) -> None:
        self._runs.check_allowed(request.cell_id)
        if request.cell_id is not None:
            self._document.find_cell(request.cell_id)

    def _start(self, submission: Submission) -> None:
        submission.started = submission.start()
        if run := self._runs.current:
            submission.run = run
            run.task.add_done_callback(submission.follow)
            if submission.request.background:
                run.is_background, self.current = True, submission
                self._events.emit(events.QueueChanged())

    def _advance_after(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._advance)

    async def _check_files_and_advance(self) -> None:
        await self._runner.check_files(self.waiting[0].request.cell_id if self.waiting else None)
        self._advance(has_checked_files=True)

    def _advance(self, has_checked_files: bool = False) -> None:
        document = self._document
        if self._runs.current or not self.waiting:
            return
        is_held = self._environment.job or self._holds.is_held(document.path)
        if is_held or document.is_saving or document.reload():  # Such as half-way through a merge.
            self._advance_after(_RETRY_SECONDS)
        elif self._runner.has_many_files and not has_checked_files:
            self._tasks.start(self._check_files_and_advance())
        elif self.waiting:  # The reload may have found their cells deleted.
            submission = self.waiting.pop(0)
            try:
                with document.just_read():
                    self._start(submission)
            except (SessionError, NotebookError) as error:
                submission.ended.set_exception(error)
                self.last_ending = RunEnding("failed", str(error), submission.request.cell_id)
                self._events.emit(events.QueueChanged())
                self._advance_after(0)

    def _on_run_finished(self, run: events.RunFinished) -> None:
        ended, self.current = self.current, None
        not_run, self._cleared = self._cleared, []
        failed = [c for c, each in run.results.items() if each.outcome in ("error", "cancelled")]
        doomed = [] if run.success or not self.waiting else self._behind_failure(ended, failed)
        not_run += (each.request for each in doomed)
        outcome: RunOutcome = "stopped" if run.cancelled else "ok" if run.success else "failed"
        cell_id = (failed[-1] if run.cancelled else failed[0]) if failed else None
        failure = run.results[cell_id].failure if cell_id else None
        reason = run.reason or (failure.message if failure else "")
        self.last_ending = RunEnding(outcome, reason, cell_id, run.duration_ms, not_run)
        if not self._drop(doomed) and (ended or not_run):
            self._events.emit(events.QueueChanged())
        if self.waiting:
            self._advance_after(0)

    def _behind_failure(self, ended: Submission | None, failed: list[str]) -> list[Submission]:
        """As in Jupyter, what the same person queued does not run. Nor does what needs the cell."""
        below = {cell for each in failed for cell in self._runner.planner.descendants(each)}
        owner = ended.request.owner if ended else None
        return [s for s in self.waiting if s.request.owner == owner or s.request.cell_id in below]

    def _drop_deleted(self, _: events.NotebookChanged) -> None:
        cells = self._document.notebook.positions
        on_cells = (each for each in self.waiting if each.request.cell_id)
        self._drop([each for each in on_cells if each.request.cell_id not in cells])

    def _clear(self) -> bool:
        dropped = self._drop(self.waiting)
        if self._runs.current:
            self._cleared += (each.request for each in dropped)
        return bool(dropped)

    def _drop(self, dropped: list[Submission]) -> list[Submission]:
        if dropped:
            self.waiting = [each for each in self.waiting if each not in dropped]
            for each in dropped:
                each.ended.set_result({})
            self._events.emit(events.QueueChanged())
        return dropped
