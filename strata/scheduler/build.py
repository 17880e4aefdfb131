"""The build loop: bringing cells up to date in order, and planning again after each one."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import nullcontext
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct, field

from strata.backends.backends import Backends
from strata.cache.dependencies import File, ProcessState
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.environments.distributions import nonce_for
from strata.kernels.executor import KernelExecutor, Stop
from strata.kernels.requests import NeedsReplay, OnInput
from strata.kernels.start_limiter import StartLimiter
from strata.languages.compiler import CompiledCell, CompiledNotebook
from strata.scheduler.batch import BatchMember
from strata.scheduler.build_results import BuildResults
from strata.scheduler.dispatch import CellDispatcher
from strata.scheduler.early import EarlyCells
from strata.scheduler.execution import CellExecutor, Execution
from strata.scheduler.late_changes import LateChanges
from strata.scheduler.mounts import BucketMirrors
from strata.scheduler.plans import outdated_timer, plan, with_ancestors
from strata.scheduler.replay import ConsentMissing, ReplayFailed, replay, replay_reason
from strata.scheduler.statuses import Statuses
from strata.scheduler.upgrade import upgrade_trace

if TYPE_CHECKING:
    from strata.scheduler.sharing import ResultSharing

_MOST_TRIES = 12  # Of one cell for one target. Only values that never settle come near it.
_PLANS_PER_CASCADE = 50  # A long cascade is planned again about this often, not at each cell.


class Target(Struct):
    """A cell that a build is to make ready, and how far that has got."""

    cell: str
    rerun: bool  # It must run, even if a stored trace holds.
    force: bool  # Nothing else may run first.
    queue: list[str] = []  # The start of the last plan, to be followed without planning again.
    tries: Counter[str] = field(default_factory=Counter)
    mounts_checked: bool = False


class Progress(Enum):
    """Where a target stands after one step."""

    CONTINUE = auto()
    FINISHED = auto()  # It is ready, or has failed by itself.
    BLOCKED = auto()  # A cell that it needs has failed.


class Build:
    """One run of one or more cells, with whatever they need.

    `expected` is the plan that clients were shown, and is used only to report progress. `approved`
    holds the cells whose side effects may be repeated by a replay. `on_side_effects` is called
    after a cell that may have changed something outside its kernel, and `check_files` around
    each step towards a cell. `member` is set while other combinations of parameters run
    beside this one.
    """

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        executor: CellExecutor,
        statuses: Statuses,
        mirrors: BucketMirrors,
        sharing: ResultSharing | None,
        limiter: StartLimiter,
        late: LateChanges,
        *,
        expected: Sequence[str],
        approved: Collection[str],
        on_input: OnInput | None,
        on_side_effects: Callable[[Trace], None],
        check_files: Callable[[str], Awaitable[None]],
        member: BatchMember | None = None,
    ) -> None:
        self._member, self._check_files, self._late = member, check_files, late
        self._has_stepped = False
        self._cells, self._validator, self._traces = cells, validator, validator.traces
        self._backends, self._executor = backends, executor
        self._mirrors, self._sharing, self._limiter = mirrors, sharing, limiter
        self._approved, self._on_input, self._on_side_effects = approved, on_input, on_side_effects
        self.results = BuildResults(
            validator, executor, statuses, late, sharing, member, expected, self._note_side_effects
        )
        self._failed = self.results.failed
        self._parts: dict[str, dict[str, Trace]] = {}  # See `Execution.parts`.
        self._run_cell = CellDispatcher(cells, validator, backends, executor, mirrors).run
        upcoming = self.results.upcoming
        self._early = EarlyCells(
            cells, validator, backends, executor, limiter, self._run_cell, upcoming, on_input
        )
        self._most_done = 0

    @property
    def cancelled(self) -> bool:
        return self.results.stop is not None

    @property
    def early_executors(self) -> list[KernelExecutor]:
        return self._early.executors

    async def build(self, cell: str, rerun: bool = False, force: bool = False) -> None:
        """Make a cell ready, running first whatever it needs unless `force`."""
        target, progress = Target(cell, rerun, force), Progress.CONTINUE
        while progress is Progress.CONTINUE and await self._may_continue(cell):
            progress = await self._step(target)
        if progress is Progress.BLOCKED:
            self.results.skip(cell)

    async def build_all(self, cells: Sequence[str], rerun: bool, continue_on_error: bool) -> None:
        self.results.describes_variables = False
        for cell in cells:
            await self.build(cell, rerun)
            if self.cancelled or (self._failed and not continue_on_error):
                return
        # A replay that gave other values, or an installed package, can undo what came before.
        # So can making up for that. Each cell gets one more turn, as some never settle.
        while len(left := await self._build_outdated(cells)) < len(cells):
            cells = left

    async def _build_outdated(self, cells: Sequence[str]) -> list[str]:
        """Build those of these cells that have gone stale since they ran, and return the others."""
        others = []
        for cell in cells:
            is_candidate = cell in self._validator.positions and cell not in self._failed
            if is_candidate and self._went_stale(cell):
                await self.build(cell)
            else:
                others.append(cell)
        return others

    async def cancel(self, stop: Stop) -> None:
        self.results.stop = stop
        if self._member:
            self._member.wake()
        stopping = [each.stop(is_patient=stop.is_patient) for each in self._backends.executors]
        await asyncio.gather(*stopping, self._early.stop(stop.is_patient))

    async def close(self) -> None:
        self._limiter.release(self)
        if self._member:
            self._member.close()
        await self._early.close()

    # Deciding what to do next

    async def _may_continue(self, cell: str) -> bool:
        await self._limiter.acquire(self)
        await self._check_files(cell)
        return not self.cancelled and cell in self._validator.positions

    async def _step(self, target: Target) -> Progress:
        """Reuse the target's trace, or run the target, one ancestor, or the replays for one."""
        if await self._collect_late_changes():
            target.queue.clear()
            if self.cancelled or target.cell not in self._validator.positions:
                return Progress.FINISHED
        if self._member and self._member.catch_up(self._validator):
            target.queue.clear()
        if self._cells.with_tables and await self._check_tables(target.cell):
            target.queue.clear()
            return Progress.CONTINUE
        ancestor = None if target.force else self._next_ancestor(target.cell, target.queue)
        if ancestor in self._failed:
            return Progress.BLOCKED
        if (ancestor or not target.rerun) and await self._check_load(ancestor or target.cell):
            target.queue.clear()
            return Progress.CONTINUE
        if not (ancestor or target.rerun) and (trace := self._reusable_trace(target.cell)):
            return await self._reuse(target, trace)
        cell = ancestor or target.cell
        if self._member and (shared := self._member.take_shared(self._validator, cell)):
            await self.results.report_shared(shared)
            return self._after_cell(target, cell)
        if await self._wait_for_turn(cell):
            return Progress.CONTINUE
        needed = await self._execute_in_turn(target, cell)
        if needed and target.force:
            message = f"It needs a value that only running cell {needed.cell} can give."
            self.results.refuse(cell, message, keep_result=True)
        elif needed:
            target.queue.clear()
            run = partial(self._replay, target)
            failed = await replay(needed, run, self._validator, self._approved)
            if not isinstance(failed, ConsentMissing):
                return Progress.BLOCKED if failed else Progress.CONTINUE
            self.results.refuse(
                cell, _consent_message(failed), failed.needed.cell, keep_result=True
            )
        else:
            await self._check_files(cell)  # Its run may have shown that it needs further cells.
        return self._after_cell(target, cell)

    async def _check_tables(self, cell_id: str) -> bool:
        """Look up the tables that a cell rests on, and say whether there were any."""
        tables, own = self._executor.tables, self._backends.own.executor
        due = tables.unchecked(self._cells.with_tables)
        if due := due and tables.unchecked(with_ancestors(self._validator, [cell_id])):
            await own.resume_and_supervise(tables.check(due), None)
        return bool(due)

    async def _replay(
        self, target: Target, needed: NeedsReplay
    ) -> NeedsReplay | ReplayFailed | None:
        """Run a cell again, as an ordinary run: its values may turn out different this time."""
        while await self._may_continue(needed.cell):
            cell = self._next_ancestor(needed.cell, []) or needed.cell
            if cell not in self._failed and await self._wait_for_turn(cell):
                continue
            known = self._validator.validate(cell).publishes_failure and cell not in self._failed
            if cell not in self._failed and (earlier := await self._execute_in_turn(target, cell)):
                return earlier
            if known and self._validator.standing_trace(cell):
                self._failed.discard(cell)  # It failed as it did before, having remade its values.
            if self._blocks(cell):
                break
            if cell == needed.cell:
                return None
        return ReplayFailed(needed, "it failed or was cancelled")

    def _after_cell(self, target: Target, cell: str) -> Progress:
        if cell != target.cell:
            return Progress.BLOCKED if self._blocks(cell) else Progress.CONTINUE
        target.rerun = False
        if cell in self._failed or target.force or not self._ran_too_soon(cell):
            return Progress.FINISHED
        return Progress.CONTINUE

    def _blocks(self, cell: str) -> bool:
        return cell in self._failed and not self._is_failed_variant(cell)

    def _is_failed_variant(self, cell: str) -> bool:
        """A sweep goes on without such a cell."""
        validator = self._validator
        variant = validator.validate(cell).variant if cell in validator.positions else None
        return variant is not None and variant.failed

    def _next_ancestor(self, cell: str, queue: list[str]) -> str | None:
        """The unready ancestor to deal with next, a failed one first. This refills `queue`."""
        validator = self._validator
        while queue and (queued := queue.pop(0)) in validator.positions:
            validity = validator.validate(queued)
            if not (validity.trace or validity.blockers or self._is_failed_variant(queued)):
                return self._failed_input(queued) or queued
        if failed := self._failed_input(cell):
            return failed
        if not validator.validate(cell).blockers:
            return None
        ancestors = plan(validator, cell, resident=None)[:-1]
        queue[:] = ancestors[1 : len(ancestors) // _PLANS_PER_CASCADE]
        failed = next((each for each in ancestors if each in self._failed), None)
        return failed or self._failed_input(ancestors[0]) or ancestors[0]

    def _failed_input(self, cell: str) -> str | None:
        """A cell that this one needs, and that failed in this run. Its partial work is not used."""
        if not self._failed:
            return None
        validity = self._validator.validate(cell)
        writers = () if validity.trace else self._failed.intersection(validity.inputs.values())
        partial = (each for each in writers if self._validator.validate(each).publishes_failure)
        return next(iter(self._failed.intersection(validity.blockers)), next(partial, None))

    def _reusable_trace(self, cell: str) -> Trace | None:
        trace = self._validator.validate(cell).trace
        has_just_run = cell in self.results.by_cell and not self.results.by_cell[cell].cache_hit
        if trace and (
            has_just_run or self._cells.by_id[cell].may_reuse(trace, self._traces.opened)
        ):
            return trace
        return None

    def _went_stale(self, cell: str) -> bool:
        validity, last = self._validator.validate(cell), self._traces.last(cell)
        return not validity.trace and last is not None and last.source == validity.node.source

    def _ran_too_soon(self, cell: str) -> bool:
        """Whether its run showed that it needs something that was not yet in place."""
        validator = self._validator
        if cell not in validator.positions or validator.validate(cell).trace:
            return False
        blockers = validator.validate(cell).blockers
        unseen = last.unseen if (last := self._traces.last(cell)) else ()
        # A cell above may have been ready only because this one's last run explained its file.
        made_them_stale = bool(blockers) and all(map(self._went_stale, blockers))
        if made_them_stale or any(
            isinstance(n, (File, ProcessState)) or n in unseen for n in blockers.values()
        ):
            if last:
                validator.withdraw(last)
            return True
        return bool(validator.overwritten_writers(cell))

    async def _collect_late_changes(self) -> bool:
        """Store what widgets and threads changed since their cells ended. False if none is due.

        Only the first step looks at threads: after it they go on as they would in a fresh run.
        """
        with_threads, self._has_stepped = not self._has_stepped, True
        for executor in (due := self._late.due(with_threads)):
            await executor.resume_and_supervise(self._late.collect(executor, with_threads), None)
        return bool(due)

    async def _check_load(self, cell: str) -> bool:
        """Bring up to date a value that a cell took from another notebook. False if none is due."""
        loads = self._executor.loads
        if not (loads and (wanted := loads.next_to_check(cell))):
            return False
        own = self._backends.own.executor
        await own.resume_and_supervise(
            loads.check(wanted), self._executor.timeout_of(self._cells.by_id[cell])
        )
        return True

    async def _wait_for_turn(self, cell: str) -> bool:
        """Wait if another member of the batch is in the way. If so, the caller plans again."""
        if self._member is None or self._member.try_start(self._validator, cell):
            return False
        await self._member.wait()
        return True

    # Running one cell

    async def _execute_in_turn(self, target: Target, cell: str) -> NeedsReplay | None:
        with self._member.running(self._validator, cell) if self._member else nullcontext():
            needed = await self._execute(target, cell)
        if needed:
            self.results.replay_reasons[needed.cell] = replay_reason(self._validator, needed, cell)
        return needed

    async def _reuse(self, target: Target, trace: Trace) -> Progress:
        is_unchecked = not target.mounts_checked and target.cell not in self.results.by_cell
        if is_unchecked and self._cells.bucket_mounts:
            target.mounts_checked = True
            target.rerun = not await self._mirrors.are_current(trace)
            return Progress.CONTINUE  # The notebook may have changed meanwhile.
        await self.results.report_hit(trace)
        return Progress.FINISHED

    async def _execute(self, target: Target, cell_id: str) -> NeedsReplay | None:
        """Run a cell and record its trace, unless another must be replayed first."""
        validator, is_rerun = self._validator, target.rerun and cell_id == target.cell
        refusal = self._cells.by_id[cell_id].refusal
        if self._count_try(target, cell_id) > _MOST_TRIES or refusal:
            self.results.refuse(
                cell_id, refusal or "What it reads changes each time it is made again."
            )
            return None
        validity = validator.validate(cell_id)
        may_be_stored = not (is_rerun or validity.trace or validity.blockers)
        if may_be_stored and (kept := upgrade_trace(validator, self._cells, cell_id)):
            await self.results.report_hit(kept)
            return None
        if self._sharing and may_be_stored:
            if shared := await self._sharing.fetch(cell_id, self.results.upcoming):
                await self.results.report_hit(shared)
                return None
            if self.cancelled or cell_id not in validator.positions:
                return None
        cell, ready = self._cells.by_id[cell_id], validator.validate(cell_id).trace
        kernel = self._backends.of(cell).executor
        if needed := self._planned_replay(cell, kernel.resident):
            return needed
        if not target.force and (
            needed := outdated_timer(self._cells, validator, cell_id, self._approved)
        ):
            return needed
        self.results.report_hits_above(cell_id)
        outputs = self.results.start(cell_id)
        if run := self._early.claim(cell_id, is_rerun):
            if trace := await self._early.result(cell, run, outputs):
                self.results.finish(await self.results.prepared(trace))
                return None
            if self.cancelled or not self._executor.is_current(cell):
                self.results.abandon(cell_id)
                return None
        if not is_rerun:
            self._early.start_beside(cell, only_variants=self._member is not None)

        # Unstored values are identified by their inputs and a nonce. A replay keeps the nonce, so
        # the cells below stay ready. Any other run of a ready cell makes them stale.
        is_replay, nonce = bool(ready and not is_rerun and not ready.volatile), ""
        if ready:
            nonce = ready.nonce if is_replay else os.urandom(8).hex()
        elif failed := validator.standing_trace(cell_id):
            nonce = failed.nonce
        elif cell.node.environment and (pins := validator.other_packages(cell_id)):
            nonce = nonce_for(cell.node.environment, pins)
        parts = self._parts.pop(cell_id, {})
        outcome = await self._run_cell(
            Execution(cell, kernel, outputs, self._on_input, nonce, is_replay, is_rerun, parts)
        )
        if isinstance(outcome, NeedsReplay):
            self._parts[cell_id] = parts
            self.results.abandon(cell_id)
            return outcome
        self.results.finish(await self.results.prepared(outcome))
        return None

    def _count_try(self, target: Target, cell: str) -> int:
        """Progress resets the count, as each variant of a sweep may need the same replay."""
        done = len(self.results.by_cell) + sum(map(len, self._parts.values()))
        if done > self._most_done:
            self._most_done = done
            target.tries.clear()
        target.tries[cell] += 1
        return target.tries[cell]

    def _planned_replay(self, cell: CompiledCell, resident: Collection[str]) -> NeedsReplay | None:
        """The first replay known to be needed in its backend. The executor sees to the others."""
        needed = self._validator.replays_needed(cell.node.id, resident)
        here = [other for other in needed if self._cells.by_id[other].backend == cell.backend]
        return NeedsReplay(min(here, key=self._validator.positions.__getitem__)) if here else None

    def _note_side_effects(self, trace: Trace) -> None:
        self._early.note_side_effects(trace)
        self._on_side_effects(trace)


def _consent_message(missing: ConsentMissing) -> str:
    return (
        f"Cell {missing.needed.cell} must run again first, and {missing.reason}. To allow that, "
        "run this cell by itself in the web UI and accept the prompt, or pass --replay on the "
        "command line, or replay=true over REST or MCP."
    )
