"""Running cells. One run at a time holds a session. Those that wait are in `queue`."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from strata.kernels.executor import Stop
from strata.scheduler.runner import Results, Runner
from strata.scheduler.statuses import CellFinished, CellResult, CellStarted
from strata.session import events
from strata.session.environment import EnvironmentManager
from strata.session.errors import EnvironmentBusy, Forbidden, NotebookBusy, SessionError
from strata.session.event_bus import EventBus
from strata.session.open_document import OpenDocument
from strata.session.options import SessionOptions
from strata.session.runtime_notes import RuntimeNotes

if TYPE_CHECKING:
    from strata.notebook.protocol.base import RunMode

STOPPED = "It was stopped."
_DEBUGGER_PROMPT = re.compile(r"\(*(ipdb>|Pdb\S*\))\)* $")
_CONSOLE_PROMPT = re.compile(r"(>>>|\.\.\.) $")


class CascadePlan(Struct, frozen=True):
    """A cascade that waits for the user's consent. The target is the last of `cell_ids`."""

    cell_ids: Sequence[str]
    mode: RunMode
    side_effects: Mapping[str, str] = {}  # By cell: what its replay would repeat.
    force_would_fail: bool = False
    id: str = field(default_factory=lambda: os.urandom(8).hex())


class Run:
    """A run in progress. `cell_ids` are those expected, and `target` the one asked for."""

    task: asyncio.Task[Results]  # It ends with each cell's result.

    def __init__(
        self, cell_ids: Sequence[str], target: str | None = None, plan_id: str | None = None
    ) -> None:
        self.cell_ids, self.target, self.plan_id = cell_ids, target, plan_id
        self.began = time.monotonic()
        self.is_background = False  # It goes on when its clients have left.
        self.stop: Stop | None = None
        self.interrupt: Callable[[], Coroutine[Any, Any, None]] | None = None

    @property
    def cancelled(self) -> bool:
        return self.stop is not None


class RunStats(Struct):
    """Totals of what a session's runs have cost and saved."""

    executions: Counter[str] = field(default_factory=Counter)
    hits: int = 0
    misses: int = 0
    spent_ms: float = 0.0
    saved_ms: float = 0.0


class RunManager(Struct, eq=False):
    """A session's runs: it starts one at a time, cancels it, and relays its `input()`.

    The `start_` methods return at once. With `interactive`, a client may answer `input()`.
    """

    _document: OpenDocument
    _runner: Runner
    _events: EventBus
    _notes: RuntimeNotes
    _options: SessionOptions
    _environment: EnvironmentManager
    _uses_files: bool = False  # Whether any run has used files yet.
    _plan: CascadePlan | None = None
    _input_reply: asyncio.Future[str] | None = None
    current: Run | None = None
    pending_input: events.InputRequested | None = None
    stats: RunStats = field(default_factory=RunStats)

    def __post_init__(self) -> None:
        self._events.subscribe(self._on_event, CellStarted, CellFinished)
        self._events.subscribe(self._forget_deleted, events.NotebookChanged)

    async def run_cell(
        self, cell_id: str, mode: RunMode = "normal", replay: bool = False
    ) -> Results:
        """Run a cell and, unless `mode` is "force", whatever it needs."""
        return await asyncio.shield(self.start_cell(cell_id, mode, replay=replay).task)

    async def run_all(self, rerun: bool = False) -> Results:
        return await asyncio.shield(self.start_all(rerun).task)

    def start_cell(
        self,
        cell_id: str,
        mode: RunMode = "normal",
        interactive: bool = False,
        replay: bool = False,
    ) -> Run:
        """With `replay`, cells that have side effects may be replayed for it."""
        self.prepare(cell_id)
        plan = CascadePlan(self._runner.planner.plan(cell_id, mode), mode)
        approved = self._document.notebook.positions if replay else ()
        return self._start_plan(plan, interactive, approved)

    def start_or_propose(self, cell_id: str, mode: RunMode = "normal") -> Run | CascadePlan:
        """Run a cell, or return a plan for the user to accept first.

        A normal run asks if any other cell must run. A rerun asks only to repeat side effects.
        """
        self.prepare(cell_id)
        plan = self.plan(cell_id, mode)
        return self.propose(plan) or self._start_plan(plan, interactive=True, approved=())

    def plan(self, cell_id: str, mode: RunMode, leave_out: Collection[str] = ()) -> CascadePlan:
        """What running a cell takes, less the cells that will have run by then."""
        *above, _ = self._runner.planner.plan(cell_id, mode)
        return CascadePlan([*(each for each in above if each not in leave_out), cell_id], mode)

    def propose(self, plan: CascadePlan) -> CascadePlan | None:
        """The plan as the user is to see it, if it needs their consent."""
        effects = self._runner.planner.repeated_side_effects(plan.cell_ids)
        if len(plan.cell_ids) == 1 or (plan.mode != "normal" and not effects):
            return None
        would_fail = self._runner.planner.force_would_fail(plan.cell_ids[-1])
        self._plan = CascadePlan(plan.cell_ids, plan.mode, effects, would_fail)
        return self._plan

    def accept(self, cell_id: str, plan_id: str) -> CascadePlan:
        """Take the proposed plan, which only one client can do."""
        if not self._plan or (self._plan.id, self._plan.cell_ids[-1]) != (plan_id, cell_id):
            raise SessionError("that plan is not the latest one; run the cell again", cell_id)
        accepted, self._plan = self._plan, None
        return accepted

    def start_accepted(self, plan: CascadePlan) -> Run:
        self.prepare(cell_id := plan.cell_ids[-1])
        run = Run(self._runner.planner.plan(cell_id, plan.mode), cell_id, plan.id)
        return self._start_cell(run, plan.mode, True, plan.cell_ids)

    def start_all(
        self,
        rerun: bool = False,
        continue_on_error: bool = True,
        only: Collection[str] | None = None,
        interactive: bool = False,
    ) -> Run:
        """Every cell, or `only` these and what they need."""
        self.prepare()
        return self._start_all(rerun, continue_on_error, only, interactive)

    def start_custom(
        self,
        cell_id: str | None,
        work: Callable[[], Awaitable[Results]],
        expected: Sequence[str] | None = None,
    ) -> Run:
        """Start a run in which `work` decides what follows this cell. Call `prepare` first."""
        return self._start(Run([cell_id or ""] if expected is None else expected, cell_id), work)

    def start_stale(self, continue_on_error: bool = True, interactive: bool = False) -> Run:
        self.prepare()
        return self._start_all(False, continue_on_error, set(self.not_ready()), interactive)

    def start_with_followup(
        self, cell_id: str, followup: Callable[[Run, Results], Awaitable[None]]
    ) -> Run:
        """Run a cell unless it is ready, then await `followup` as part of the same run."""
        self.prepare(cell_id)

        def is_ready() -> bool:
            return self._runner.state(cell_id).status == "ready"

        async def work() -> Results:
            results = {} if is_ready() else await self._runner.run(cell_id)
            await followup(run, results)
            return results

        run = Run([] if is_ready() else self._runner.planner.plan(cell_id), cell_id)
        return self._start(run, work)

    def not_ready(self) -> list[str]:
        state = self._runner.state
        return [cell_id for cell_id in self._runnable() if state(cell_id).status != "ready"]

    def prepare(self, cell_id: str | None = None) -> None:
        """Raise unless code may run now, and bring the session up to date with the disk."""
        self._document.check_open()
        if cell_id is not None:
            self._document.find_cell(cell_id)
        self.check_idle(cell_id)
        self.check_allowed(cell_id)
        if fault := self._document.reload():
            raise fault  # Running the last good state would not be running what is on disk.
        if cell_id is not None:
            self._document.notebook.cell(cell_id)
        self._environment.refresh()
        self._runner.update()  # Files that cells read, and results that others have stored.

    def check_allowed(self, cell_id: str | None = None) -> None:
        """Raise if no code may run at all, even in a scratch kernel beside a run."""
        self._document.check_open()
        if self._options.holds.is_held(self._document.path):
            raise EnvironmentBusy("the notebook is quiesced, so nothing runs until it is released")
        if self._options.refusal:
            raise Forbidden(self._options.refusal, cell_id)

    def check_idle(self, cell_id: str | None = None) -> None:
        if job := self._environment.job:
            raise EnvironmentBusy("the environment is changing; retry when the job ends", job)
        if self.current:
            raise NotebookBusy("another run is in progress; retry when it ends", cell_id)

    async def cancel(self, cell_id: str | None = None, reason: str = STOPPED) -> bool:
        """Stop the whole run, if `cell_id` is None, its current cell or its target.

        A cell that does not end soon after the interrupt has its kernel killed.
        """
        run = self.current
        if run is None or cell_id not in (None, run.target, self._runner.running):
            if cell_id is not None:
                self._document.notebook.cell(cell_id)  # A running cell may be gone from the disk.
            return False
        run.stop = Stop(reason, keeps_result=run.is_background)
        if run.interrupt:
            await run.interrupt()
        await asyncio.wait([run.task])
        return True

    def interrupt(self) -> Coroutine[Any, Any, None] | None:
        """Stop the run as Jupyter does: its cell may take as long as it needs to end."""
        if (run := self.current) is None or run.cancelled:
            return None
        run.stop = Stop(STOPPED, is_patient=True, keeps_result=True)
        return run.interrupt() if run.interrupt else None

    def keep(self, cell_id: str) -> None:
        """Make what a cell had done when it was stopped its result, marked as partial."""
        self._document.check_writable()
        self._document.find_cell(cell_id)
        if not self.current:
            self._document.reload()
            self._runner.update()
        interruption = self._runner.state(cell_id).interruption
        if not (interruption and interruption.can_keep):
            raise SessionError(
                "there is nothing to keep: that needs a Python cell that was stopped or timed out, "
                "and whose code and inputs have not changed since",
                cell_id,
            )
        self._runner.stopped_runs.keep(cell_id)

    def reply_to_input(self, cell_id: str, value: str, from_app: bool = False) -> None:
        """Reply to the `input()` that a cell is waiting in."""
        asked = self.pending_input is not None and self.pending_input.cell_id == cell_id
        if not asked or self._input_reply is None or self._input_reply.done():
            raise SessionError("this cell is not waiting for input", cell_id)
        if from_app and self.pending_input and _takes_code(self.pending_input.prompt):
            raise Forbidden("the app view cannot answer a debugger", cell_id)
        self._input_reply.set_result(value)

    async def request_input_from_app(self, prompt: str, password: bool) -> str | None:
        """Ask for `input()` in a run that a control or the app started, which skips debuggers."""
        if _takes_code(prompt):
            return "continue" if _DEBUGGER_PROMPT.match(prompt) else None
        return await self._request_input(prompt, password)

    def _on_event(self, event: CellStarted | CellFinished) -> None:
        if isinstance(event, CellStarted):
            if self.current and (plan_id := self.current.plan_id):
                progress = events.CascadeProgressed(plan_id, event.cell_id, event.done, event.total)
                self._events.emit(progress)
        else:
            self._clear_pending_input()
            if event.result.outcome in ("ok", "error"):
                self._record(event.result)

    def _runnable(self) -> list[str]:
        return [cell.id for cell in self._document.notebook.cells if cell.has_code]

    def _start_plan(self, plan: CascadePlan, interactive: bool, approved: Collection[str]) -> Run:
        is_cascade = interactive and len(plan.cell_ids) > 1
        run = Run(plan.cell_ids, plan.cell_ids[-1], plan.id if is_cascade else None)
        return self._start_cell(run, plan.mode, interactive, approved)

    def _start_cell(
        self, run: Run, mode: RunMode, interactive: bool, approved: Collection[str]
    ) -> Run:
        on_input = self._request_input if interactive else None
        work = partial(self._runner.run, run.cell_ids[-1], mode, on_input, approved)
        return self._start(run, work)

    def _start_all(
        self, rerun: bool, continue_on_error: bool, only: Collection[str] | None, interactive: bool
    ) -> Run:
        on_input = self._request_input if interactive else None
        run = Run([cell_id for cell_id in self._runnable() if only is None or cell_id in only])
        work = partial(self._runner.run_all, rerun, continue_on_error, only, on_input)
        return self._start(run, work)

    def _start(self, run: Run, work: Callable[[], Awaitable[Results]]) -> Run:
        self.current, self._environment.is_run_active = run, True
        run.task = asyncio.create_task(self._execute(run, work))  # `cancel` awaits it.
        self._events.emit(events.RunStarted(run.cell_ids))
        return run

    async def _execute(self, run: Run, work: Callable[[], Awaitable[Results]]) -> Results:
        results: Results = {}
        success, reason = False, ""
        try:
            if not run.cancelled and self._environment.needs_sync:
                run.interrupt = self._environment.cancel
                await self._environment.sync_for_run()
            if not run.cancelled:
                self._environment.check_usable()
                run.interrupt = lambda: self._runner.cancel(run.stop)
                results = await work()
                success = all(result.outcome == "ok" for result in results.values())
                self._uses_files = self._uses_files or bool(self._runner.used_files.uses())
                if self._uses_files:
                    self._events.emit(events.FilesUsed())
            return results
        except SessionError as error:
            reason = str(error)
            raise
        finally:
            self.current, self._environment.is_run_active = None, False
            self._clear_pending_input()
            self._document.touch()
            success = success and not run.cancelled
            if success and run.plan_id and run.target:
                total = len(results)
                self._events.emit(events.CascadeProgressed(run.plan_id, run.target, total, total))
            took = (time.monotonic() - run.began) * 1000
            reason = run.stop.reason if run.stop else reason
            self._events.emit(events.RunFinished(results, success, run.cancelled, took, reason))

    async def _request_input(self, prompt: str, password: bool) -> str:
        self.pending_input = events.InputRequested(self._runner.running or "", prompt, password)
        self._input_reply = answer = asyncio.get_running_loop().create_future()
        self._events.emit(self.pending_input)
        try:
            return await answer
        finally:
            if self._input_reply is answer:
                self._clear_pending_input()

    def _clear_pending_input(self) -> None:
        self.pending_input = self._input_reply = None

    def _forget_deleted(self, _: events.NotebookChanged) -> None:
        known = self.stats.executions.keys() | self._notes.table("updated_by").keys()
        for cell_id in known - self._document.notebook.positions.keys():
            self.stats.executions.pop(cell_id, None)
            self._notes.forget_cell(cell_id)

    def _record(self, result: CellResult) -> None:
        stats = self.stats
        stats.executions[result.cell_id] += 1
        stats.spent_ms += result.duration_ms
        if result.cache_hit:
            stats.hits += 1
            stats.saved_ms += result.compute_ms
        else:
            stats.misses += 1
        if not self._options.is_detached:
            self._notes.set("provenance", result.cell_id, result.provenance or "")
            self._notes.note_run_here()


def _takes_code(prompt: str) -> bool:
    return bool(_DEBUGGER_PROMPT.match(prompt) or _CONSOLE_PROMPT.match(prompt))
