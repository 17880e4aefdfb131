"""Running cells. One run at a time holds a session, and nothing is queued."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, field

from strata.scheduler.statuses import CellFinished, CellResult, CellStarted, RunEvent
from strata.session.errors import EnvironmentBusy, Forbidden, NotebookBusy, SessionError
from strata.session.events import CascadeProgressed, InputRequested, RunFinished, RunStarted

if TYPE_CHECKING:
    from strata.notebook.protocol.base import RunMode
    from strata.session.session import Session

Results = dict[str, CellResult]


class Plan(Struct, frozen=True):
    """A cascade that waits for the user's consent. The target is the last of `cell_ids`."""

    cell_ids: Sequence[str]
    id: str = field(default_factory=lambda: os.urandom(8).hex())


class Run:
    task: asyncio.Task[Results]  # It ends with each cell's result.

    def __init__(
        self, cell_ids: Sequence[str], target: str | None = None, plan_id: str | None = None
    ) -> None:
        self.cell_ids, self.target, self.plan_id = cell_ids, target, plan_id
        self.cancelled = False
        self.interrupt: Callable[[], Awaitable[None]] | None = None


class Tally(Struct):
    """What this session's runs have cost and saved."""

    executions: Counter[str] = field(default_factory=Counter)
    hits: int = 0
    misses: int = 0
    spent_ms: float = 0.0
    saved_ms: float = 0.0


class Runs:
    """The `start_` methods return at once. With `interactive`, a client may answer `input()`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._plan: Plan | None = None
        self._answer: asyncio.Future[str] | None = None
        self.current: Run | None = None
        self.question: InputRequested | None = None
        self.tally = Tally()

    async def run_cell(self, cell_id: str, mode: RunMode = "normal") -> Results:
        """Run a cell and, unless `mode` is "force", whatever it needs."""
        return await asyncio.shield(self.start_cell(cell_id, mode).task)

    async def run_all(
        self,
        rerun: bool = False,
        continue_on_error: bool = True,
        only: Collection[str] | None = None,
    ) -> Results:
        return await asyncio.shield(self.start_all(rerun, continue_on_error, only).task)

    def start_cell(self, cell_id: str, mode: RunMode = "normal", interactive: bool = False) -> Run:
        self.admit(cell_id)
        plan = Plan(self._session.runner.plan(cell_id, mode))
        is_cascade = interactive and len(plan.cell_ids) > 1
        run = Run(plan.cell_ids, cell_id, plan.id if is_cascade else None)
        return self._start_cell(run, mode, interactive)

    def start_or_propose(self, cell_id: str) -> Run | Plan:
        """Run a cell if nothing else must run first. Otherwise return what would."""
        self.admit(cell_id)
        plan = Plan(self._session.runner.plan(cell_id))
        if len(plan.cell_ids) > 1:
            self._plan = plan
            return plan
        return self._start_cell(Run(plan.cell_ids, cell_id), "normal", True, plan.cell_ids)

    def start_proposed(self, cell_id: str, plan_id: str) -> Run:
        self.admit(cell_id)
        if not self._plan or (self._plan.id, self._plan.cell_ids[-1]) != (plan_id, cell_id):
            raise SessionError("that plan is not the latest one; run the cell again", cell_id)
        approved, self._plan = self._plan.cell_ids, None
        run = Run(self._session.runner.plan(cell_id), cell_id, plan_id)
        return self._start_cell(run, "normal", True, approved)

    def start_all(
        self,
        rerun: bool = False,
        continue_on_error: bool = True,
        only: Collection[str] | None = None,
        interactive: bool = False,
    ) -> Run:
        """Every cell, or `only` these and what they need."""
        self.admit()
        return self._start_all(rerun, continue_on_error, only, interactive)

    def start_with(self, cell_id: str, work: Callable[[], Awaitable[Results]]) -> Run:
        """A run that begins with this cell and decides the rest as it goes. Call `admit` first."""
        return self._start(Run([cell_id], cell_id), work)

    def start_stale(self, continue_on_error: bool = True, interactive: bool = False) -> Run:
        self.admit()
        return self._start_all(False, continue_on_error, set(self.not_ready()), interactive)

    def start_then(self, cell_id: str, then: Callable[[Run, Results], Awaitable[None]]) -> Run:
        """Run a cell unless it is ready, and hold the session while `then` works on the outcome."""
        self.admit(cell_id)
        runner = self._session.runner

        def is_ready() -> bool:
            return runner.state(cell_id).status == "ready"

        async def work() -> Results:
            results = {} if is_ready() else await runner.run(cell_id)
            await then(run, results)
            return results

        run = Run([] if is_ready() else runner.plan(cell_id), cell_id)
        return self._start(run, work)

    def not_ready(self) -> list[str]:
        state = self._session.runner.state
        return [cell_id for cell_id in self._runnable() if state(cell_id).status != "ready"]

    def admit(self, cell_id: str | None = None) -> None:
        """Raise unless code may run now, and bring the session up to date with the disk."""
        session = self._session
        session.check_open()
        if cell_id is not None:
            session.cells.find(cell_id)
        self.check_free(cell_id)
        self.check_allowed(cell_id)
        if fault := session.reload():
            raise fault  # Running the last good state would not be running what is on disk.
        if cell_id is not None:
            session.notebook.cell(cell_id)
        session.environment.refresh()
        session.runner.update()  # Files that cells read, and results that others have stored.

    def check_allowed(self, cell_id: str | None = None) -> None:
        """Raise unless code may run at all, be it beside a run."""
        session = self._session
        session.check_open()
        if session.options.holds.covering(session.path):
            raise EnvironmentBusy("the notebook is quiesced, so nothing runs until it is released")
        if session.options.refusal:
            raise Forbidden(session.options.refusal, cell_id)

    def check_free(self, cell_id: str | None = None) -> None:
        if job := self._session.environment.job:
            raise EnvironmentBusy("the environment is changing; retry when the job ends", job)
        if self.current:
            raise NotebookBusy("another run is in progress; retry when it ends", cell_id)

    async def cancel(self, cell_id: str | None = None) -> bool:
        """Stop the whole run, if `cell_id` is None, its current cell or its target."""
        run = self.current
        if run is None or cell_id not in (None, run.target, self._session.runner.running):
            if cell_id is not None:
                self._session.notebook.cell(cell_id)  # A running cell may be gone from the disk.
            return False
        run.cancelled = True
        if run.interrupt:
            await run.interrupt()
        await asyncio.wait([run.task])
        return True

    def answer(self, cell_id: str, value: str) -> None:
        """Reply to the `input()` that a cell is waiting in."""
        asked = self.question is not None and self.question.cell_id == cell_id
        if not asked or self._answer is None or self._answer.done():
            raise SessionError("this cell is not waiting for input", cell_id)
        self._answer.set_result(value)

    def observe(self, event: RunEvent) -> None:
        if isinstance(event, CellStarted):
            if self.current and (plan_id := self.current.plan_id):
                progress = CascadeProgressed(plan_id, event.cell_id, event.done, event.total)
                self._session.emit(progress)
        elif isinstance(event, CellFinished):
            self._forget_question()
            if event.result.outcome in ("ok", "error"):
                self._count(event.result)

    def _runnable(self) -> list[str]:
        cells = self._session.notebook.cells
        return [c.id for c in cells if c.active and c.language != "markdown" and c.source.strip()]

    def _start_cell(
        self, run: Run, mode: RunMode, interactive: bool, approved: Sequence[str] | None = None
    ) -> Run:
        """With `approved`, no other cell that has effects outside the kernel is replayed."""
        on_input = self._ask if interactive else None
        runner = self._session.runner
        return self._start(run, lambda: runner.run(run.cell_ids[-1], mode, on_input, approved))

    def _start_all(
        self, rerun: bool, continue_on_error: bool, only: Collection[str] | None, interactive: bool
    ) -> Run:
        on_input = self._ask if interactive else None
        run = Run([cell_id for cell_id in self._runnable() if only is None or cell_id in only])
        runner = self._session.runner
        return self._start(run, lambda: runner.run_all(rerun, continue_on_error, only, on_input))

    def _start(self, run: Run, work: Callable[[], Awaitable[Results]]) -> Run:
        self.current = run
        run.task = self._session.spawn(self._perform(run, work))
        self._session.emit(RunStarted(run.cell_ids))
        return run

    async def _perform(self, run: Run, work: Callable[[], Awaitable[Results]]) -> Results:
        session = self._session
        results: Results = {}
        success = False
        try:
            if not run.cancelled and session.environment.needs_sync:
                run.interrupt = session.environment.cancel
                await session.environment.sync_for_run()
            if not run.cancelled:
                session.environment.check_usable()
                run.interrupt = session.runner.cancel
                results = await work()
                success = all(result.outcome == "ok" for result in results.values())
            return results
        finally:
            self.current = None
            self._forget_question()
            session.touch()
            success = success and not run.cancelled
            if success and run.plan_id and run.target:
                total = len(results)
                session.emit(CascadeProgressed(run.plan_id, run.target, total, total))
            session.emit(RunFinished(results, success, run.cancelled))

    async def _ask(self, prompt: str, password: bool) -> str:
        self.question = InputRequested(self._session.runner.running or "", prompt, password)
        self._answer = answer = asyncio.get_running_loop().create_future()
        self._session.emit(self.question)
        try:
            return await answer
        finally:
            if self._answer is answer:
                self._forget_question()

    def _forget_question(self) -> None:
        self.question = self._answer = None

    def _count(self, result: CellResult) -> None:
        tally = self.tally
        tally.executions[result.cell_id] += 1
        tally.spent_ms += result.duration_ms
        if result.cache_hit:
            tally.hits += 1
            tally.saved_ms += result.compute_ms
        else:
            tally.misses += 1
        self._session.memory.note("provenance", result.cell_id, result.provenance or "")
