"""One run: bringing cells up to date in order, and planning again after each of them."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from strata.cache import plan
from strata.cache.trace import Trace
from strata.environments.environment import current_environment
from strata.kernels.executor import OnInput
from strata.kernels.outputs import Failure, OutputCollector
from strata.scheduler.ahead import Ahead
from strata.scheduler.cell.execution import Execution
from strata.scheduler.cell.perform import perform
from strata.scheduler.reuse import is_reusable
from strata.scheduler.statuses import (
    CellFinished,
    CellResult,
    CellStarted,
    Listener,
    Statuses,
    result_of,
)
from strata.scheduler.workbench import Workbench
from strata_kernel.common.records import FILE, RAN_A_COMMAND, STATE

_MOST_TRIES = 12  # Of one cell for one target. Only values that never settle come near it.
_STEPS_PER_PLAN = 50  # A long cascade is planned again about this many times, not at each cell.
_ANNOUNCE_AFTER_SECONDS = 0.25


class _Errand(Struct):
    """How far a run has got with making one cell ready."""

    target: str
    fresh: bool  # A stored result will not do.
    force: bool  # Nothing else may run first.
    goals: list[str]  # The target, then the replays that each needs in turn.
    queue: list[str] = []  # A part of the last plan, to follow as it is.
    tries: dict[str, int] = {}
    vouched: bool = False  # For the buckets that the target's result came from.


class Run:
    """`expected` holds the cells that it is thought to involve, in order.

    If `approved` is given, a cell that reached outside the kernel is replayed only if it is there.
    """

    def __init__(
        self,
        bench: Workbench,
        statuses: Statuses,
        listener: Listener,
        expected: Sequence[str],
        on_input: OnInput | None,
        approved: Collection[str] | None = None,
    ) -> None:
        self._bench, self._statuses, self._listener = bench, statuses, listener
        self._on_input, self._approved = on_input, approved
        self._waiting = dict.fromkeys(expected)
        self._ahead = Ahead(bench)
        bench.mirrors.forget()
        if bench.sharing:
            bench.sharing.forget()
        self._stuck: set[str] = set()  # Failed or skipped.
        self._parts: dict[str, dict[str, Trace]] = {}  # Of cells that wait for a replay midway.
        self._furthest = 0
        self._describes_variables = True
        self._announced = time.monotonic()
        self.results: dict[str, CellResult] = {}
        self.current: str | None = None
        self.cancelled = False
        self._began_as: tuple[str, set[str]] = "", set()  # Its key, and its unready ancestors.

    async def cancel(self) -> None:
        self.cancelled = True
        hosts = self._bench.places.hosts
        await asyncio.gather(*(host.stop() for host in hosts), self._ahead.stop())

    def is_superseded(self) -> bool:
        survey, (key, blockers) = self._bench.survey, self._began_as
        if self.current is None or self.current not in survey.positions:
            return self.current is not None
        verdict = survey.verdict(self.current)
        return verdict.node.key != key or not blockers.issuperset(verdict.blockers)

    async def close(self) -> None:
        self._bench.options.limiter.release(self)
        await self._ahead.close()

    async def bring_all(self, cells: Sequence[str], fresh: bool, continue_on_error: bool) -> None:
        survey = self._bench.survey
        self._describes_variables = False
        for cell in cells:
            await self.bring(cell, fresh)
            if self.cancelled or (self._stuck and not continue_on_error):
                return
        # A replay that gave other values, or an installed package, can undo what came before.
        for cell in cells:
            if cell in survey.positions and cell not in self._stuck and self._was_undone(cell):
                await self.bring(cell, fresh=False)

    def _was_undone(self, cell: str) -> bool:
        verdict, last = self._bench.survey.verdict(cell), self._bench.ledger.last(cell)
        return not verdict.trace and last is not None and last.source == verdict.node.source

    async def bring(self, target: str, fresh: bool, force: bool = False) -> None:
        """Make a cell ready, running first whatever it needs unless `force`."""
        errand, survey = _Errand(target, fresh, force, [target]), self._bench.survey
        while True:
            await self._bench.options.limiter.acquire(self)
            is_wanted = not self.cancelled and all(g in survey.positions for g in errand.goals)
            if not (is_wanted and await self._advance(errand)):
                return

    async def _advance(self, errand: _Errand) -> bool:
        """Deal with one cell. This and its parts return whether there is more to do."""
        target, goal = errand.target, errand.goals[-1]
        ancestor = None if errand.force else self._next_ancestor(goal, errand.queue)
        if ancestor in self._stuck:
            self._skip_all(target)
            return False
        may_reuse = not (ancestor or errand.fresh) and len(errand.goals) == 1
        if may_reuse and (trace := self._reusable(target)):
            return await self._reuse(errand, trace)
        cell = ancestor or goal
        forced = errand.fresh and cell == target
        replay = await self._execute(cell, forced, self._count_try(errand, cell))
        if replay and errand.force:
            self._refuse(target, f"It needs a value that only running cell {replay} can give.")
        elif replay and self._needs_consent(replay):
            self._refuse(cell, f"Cell {replay} must run again first. Run this cell once more.")
        elif replay:
            errand.goals += [replay] if cell == goal else [cell, replay]
            errand.queue.clear()
            return True
        return self._take_stock(errand, cell)

    async def _reuse(self, errand: _Errand, trace: Trace) -> bool:
        if self._bench.steps.mirrored and not errand.vouched and errand.target not in self.results:
            errand.vouched, errand.fresh = True, not await self._bench.mirrors.vouch_for(trace)
            return True  # The notebook may have changed meanwhile.
        self._report_hits_above(errand.target)
        await self._report_hit(trace)
        return False

    def _count_try(self, errand: _Errand, cell: str) -> int:
        """Since the last progress, as each variant of a sweep may need the same replay."""
        if (done := len(self.results) + sum(map(len, self._parts.values()))) > self._furthest:
            self._furthest, errand.tries = done, {}
        errand.tries[cell] = errand.tries.get(cell, 0) + 1
        return errand.tries[cell]

    def _take_stock(self, errand: _Errand, cell: str) -> bool:
        """After `cell` has run or been refused."""
        target = errand.target
        if cell in self._stuck and cell == target:
            return False
        if cell in self._stuck and not self._is_dispensable(cell):
            self._skip_all(target)
            return False
        if cell == errand.goals[-1] and len(errand.goals) > 1:
            errand.goals.pop()
        elif cell == target:
            errand.fresh = False  # If it goes on, the run just made may hold after all.
            return not errand.force and self._ran_too_soon(target)
        return True

    def _is_dispensable(self, cell: str) -> bool:
        """A sweep goes on without a variant that failed."""
        survey = self._bench.survey
        share = survey.verdict(cell).share if cell in survey.positions else None
        return share is not None and share.failed

    def _next_ancestor(self, goal: str, queue: list[str]) -> str | None:
        """What `goal` needs next. It takes from `queue`, and refills that."""
        survey = self._bench.survey
        while queue and (cell := queue.pop(0)) in survey.positions:
            verdict = survey.verdict(cell)
            if not verdict.trace and not verdict.blockers and not self._is_dispensable(cell):
                return cell
        blockers = survey.verdict(goal).blockers
        if stuck := self._stuck.intersection(blockers):
            return stuck.pop()
        if not blockers:
            return None
        ancestors = plan.unready_ancestors(survey, goal)
        queue[:] = ancestors[1 : len(ancestors) // _STEPS_PER_PLAN]
        return next((cell for cell in ancestors if cell in self._stuck), ancestors[0])

    def _reusable(self, cell: str) -> Trace | None:
        trace = self._bench.survey.verdict(cell).trace
        has_run = cell in self.results and not self.results[cell].cache_hit
        return (
            trace
            if trace
            and (has_run or is_reusable(self._bench.steps.by_id[cell], trace, self._bench.since))
            else None
        )

    def _ran_too_soon(self, cell: str) -> bool:
        """Whether running it showed that it needs a file or a state that was not yet in place."""
        bench = self._bench
        if cell not in bench.survey.positions or bench.survey.verdict(cell).trace:
            return False
        blockers = bench.survey.verdict(cell).blockers
        # Its run can also undo a cell above, whose file only its last run accounted for.
        undone = bool(blockers) and all(map(self._was_undone, blockers))
        if undone or any(name.startswith((FILE, STATE)) for name in blockers.values()):
            if last := bench.ledger.last(cell):
                bench.ledger.settled.discard(last.slot)
            return True
        return any(plan.overwritten(bench.survey, bench.ledger, cell))

    def _needs_consent(self, cell: str) -> bool:
        last = self._bench.ledger.last_success(cell)
        if self._approved is None or cell in self._approved:
            return False
        return bool(last and last.reaches_outside)

    async def _execute(self, cell: str, forced: bool, tries: int) -> str | None:
        """Run a cell, or return another that must be replayed first."""
        bench = self._bench
        step, verdict = bench.steps.by_id[cell], bench.survey.verdict(cell)
        if step.refusal or tries > _MOST_TRIES:
            self._refuse(cell, step.refusal or "What it reads changes each time it is made again.")
            return None
        if bench.sharing and not (forced or verdict.trace or verdict.blockers):
            if shared := await bench.sharing.take(cell, self._waiting):
                self._report_hits_above(cell)
                await self._report_hit(shared)
                return None
            if self.cancelled or cell not in bench.survey.positions:
                return None
            step, verdict = bench.steps.by_id[cell], bench.survey.verdict(cell)
        host = bench.host_of(cell)
        needed = bench.replays(cell, host.resident)
        if needed:
            return min(needed, key=bench.survey.positions.__getitem__)
        self._report_hits_above(cell)
        if not forced and (early := self._ahead.claim(cell)):
            collector = self._start(cell)
            if trace := await early.finish(collector):
                self._finish(trace)
                return None
        if self.cancelled:
            return None
        is_replay = verdict.trace is not None and not forced and not verdict.trace.volatile
        nonce = verdict.trace.nonce if is_replay and verdict.trace else ""
        nonce = os.urandom(8).hex() if verdict.trace and not is_replay else nonce
        self._ahead.start_beside(cell, self._waiting)
        collector = self._start(cell)
        parts = self._parts.pop(cell, {})
        outcome = await perform(
            Execution(bench, step, host, collector, self._on_input, nonce, is_replay, forced, parts)
        )
        if isinstance(outcome, str):
            self._parts[cell] = parts
            del self._statuses.running[cell]
            self.current = None
            self._announce(cell)
            return outcome
        self._finish(outcome)
        return None

    def _start(self, cell: str) -> OutputCollector:
        self.current = cell
        if cell in self._bench.survey.positions:
            verdict = self._bench.survey.verdict(cell)
            self._began_as = verdict.node.key, set(verdict.blockers)
        collector = self._statuses.running[cell] = OutputCollector(cell, self._listener)
        collector.variables = {} if self._describes_variables else None
        done = len(self.results) - (cell in self.results)
        self._listener(
            CellStarted(cell, done, done + len(self._waiting) + (cell not in self._waiting))
        )
        self._announce(cell)
        return collector

    def _finish(self, trace: Trace, hit_ms: float | None = None) -> None:
        bench, cell = self._bench, trace.cell
        result = result_of(trace, hit_ms is not None, hit_ms)
        collector = self._statuses.running.pop(cell, None)
        if collector and collector.variables and not trace.failure:
            result = replace(result, described=collector.variables)
        self.current = None
        self._waiting.pop(cell, None)
        self.results[cell] = result
        self._listener(CellFinished(result))
        if trace.files_read or trace.files_written:
            bench.ledger.settled.add(trace.slot)
        if hit_ms is None:
            bench.record(trace)
            if trace.files_written or trace.files_read or trace.volatile:
                self._take_in_side_effects(trace)
        if bench.sharing:
            bench.sharing.give(trace, is_hit=hit_ms is not None)
        if trace.failure:
            self._stuck.add(cell)
        self._statuses.note_result(trace, result)
        self._announce(cell, always=True)
        if (
            time.monotonic() - self._announced > _ANNOUNCE_AFTER_SECONDS
            and result.duration_ms > 100
        ):
            self._statuses.announce_all()
            self._announced = time.monotonic()

    def _take_in_side_effects(self, trace: Trace) -> None:
        bench = self._bench
        if trace.volatile:
            bench.mirrors.forget()
        if trace.files_written or trace.volatile:
            bench.look_again()
        if trace.volatile == RAN_A_COMMAND:  # Which may have been pip.
            environment = current_environment(bench.notebook.path)
            if environment and environment != bench.environment:
                bench.update(environment=environment)

    async def _report_hit(self, trace: Trace) -> None:
        if trace.cell not in self.results or self.results[trace.cell].provenance != trace.id:
            self._start(trace.cell)
            self._finish(trace, hit_ms=0.0)
        if len(self.results) % 32 == 0:
            await asyncio.sleep(0)  # A long row of hits must not hold up the event loop.

    def _report_hits_above(self, cell: str) -> None:
        """Planned cells that turned out not to need running."""
        survey = self._bench.survey
        while (other := next(iter(self._waiting), cell)) != cell:
            if survey.positions.get(other, -1) > survey.positions[cell]:
                return
            del self._waiting[other]
            if other in survey.positions and (trace := survey.verdict(other).trace):
                self._start(other)
                self._finish(trace, hit_ms=0.0)

    def _refuse(self, cell: str, message: str) -> None:
        self._start(cell)
        self._finish(self._bench.order(cell).trace({}, [], 0.0, Failure(message, code="refused")))

    def _skip_all(self, target: str) -> None:
        survey = self._bench.survey
        if self.cancelled or target not in survey.positions:
            return
        blockers = survey.verdict(target).blockers
        above = [] if self._stuck.issuperset(blockers) else plan.unready_ancestors(survey, target)
        for cell in (*above, target):
            if cell not in self._stuck:
                self._stuck.add(cell)
                self._waiting.pop(cell, None)
                self.results[cell] = CellResult(cell, "skipped")
                self._statuses.note_skipped(cell)
                self._listener(CellFinished(self.results[cell]))
                self._announce(cell, always=True)

    def _announce(self, cell: str, always: bool = False) -> None:
        if cell in self._bench.notebook.positions:
            self._statuses.announce(cell, always)
