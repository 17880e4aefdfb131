"""Records the result of each cell of a build, and announces it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from strata.cache.trace import Failure, Trace
from strata.cache.validator import CacheValidator
from strata.kernels.executor import Stop
from strata.kernels.outputs import OutputCollector
from strata.kernels.requests import CellReport, Completed
from strata.scheduler.batch import BatchMember
from strata.scheduler.execution import CellExecutor
from strata.scheduler.late_changes import LateChanges
from strata.scheduler.plans import plan
from strata.scheduler.statuses import REFUSED_REPLAY, CellResult, CellStarted, Statuses, result_of
from strata_kernel.common.records import CAUGHT_INTERRUPT

if TYPE_CHECKING:
    from strata.scheduler.sharing import ResultSharing

_ANNOUNCE_AFTER_SECONDS = 0.25


class BuildResults:
    """The results of one build so far. It records each one, and tells whoever needs to know.

    `expected` is the plan that clients were shown. `on_side_effects` is called after a cell that
    may have changed something outside its kernel.
    """

    def __init__(
        self,
        validator: CacheValidator,
        executor: CellExecutor,
        statuses: Statuses,
        late: LateChanges,
        sharing: ResultSharing | None,
        member: BatchMember | None,
        expected: Sequence[str],
        on_side_effects: Callable[[Trace], None],
    ) -> None:
        self._validator, self._traces, self._executor = validator, validator.traces, executor
        self._statuses, self._late, self._sharing, self._member = statuses, late, sharing, member
        self._on_side_effects = on_side_effects
        self.by_cell: dict[str, CellResult] = {}
        self.current: str | None = None
        self.upcoming = dict.fromkeys(expected)
        self.failed: set[str] = set()  # Or skipped.
        self.stop: Stop | None = None  # Set once the build is cancelled.
        self.describes_variables = True
        self.replay_reasons: dict[str, str] = {}  # For the replays that are due, by cell.
        self._repeat_reason = ""  # The current cell's.
        self._announced = time.monotonic()
        self._started_as: tuple[str, set[str]] = "", set()  # The current cell's key and blockers.

    def is_superseded(self) -> bool:
        """Whether edits have made the running cell's result worthless."""
        if self.current is None or self.current not in self._validator.positions:
            return self.current is not None
        validity, (key, blockers) = self._validator.validate(self.current), self._started_as
        return validity.node.key != key or not blockers.issuperset(validity.blockers)

    def start(self, cell: str) -> OutputCollector:
        self.current, self._repeat_reason = cell, self.replay_reasons.get(cell, "")
        if cell in self._validator.positions:
            if cell in self.by_cell and (causes := self._statuses.state(cell).causes):
                self._repeat_reason = f"Ran again. {causes[0].message}"
            validity = self._validator.validate(cell)
            self._started_as = validity.node.key, set(validity.blockers)
        done = len(self.by_cell) - 1 if cell in self.by_cell else len(self.by_cell)
        left = len(self.upcoming) if cell in self.upcoming else len(self.upcoming) + 1
        outputs = self._statuses.start(CellStarted(cell, done, done + left))
        outputs.variables = {} if self.describes_variables else None
        return outputs

    def abandon(self, cell: str) -> None:
        self.current = None
        self._statuses.abandon(cell)

    async def prepared(self, trace: Trace) -> Trace:
        """A trace for `finish`. The slow part of storing a large one is done first."""
        if trace.is_large:
            trace = _as_stopped(trace, self.stop) if self.stop and trace.cancelled else trace
            await self._traces.prepare(trace)
        elif trace.has_side_effects and self._validator.files.is_slow_to_refresh:
            await self._validator.files.check_in_thread()  # For `on_side_effects`.
        return trace

    def finish(
        self, trace: Trace, is_hit: bool = False, record: bool = True, is_shared: bool = False
    ) -> None:
        if self.stop and trace.cancelled:
            trace = _as_stopped(trace, self.stop)
        cell, outputs = trace.cell, self._statuses.running.pop(trace.cell, None)
        result = result_of(trace, is_hit, 0.0 if is_hit else trace.duration_ms)
        if outputs and outputs.variables and not trace.failure:
            result = replace(result, described=outputs.variables)
        if self._repeat_reason and not is_hit:
            result = replace(result, repeat_reason=self._repeat_reason)
        self.replay_reasons.pop(cell, None)
        self.current = None
        self.upcoming.pop(cell, None)
        self.by_cell[cell] = result = self._statuses.finish(result, trace)
        self._validator.accept(trace)
        if record and not is_hit:
            self._validator.record(trace)
            self._late.note_run(cell)
            if trace.has_side_effects:
                self._on_side_effects(trace)
        if self._member:
            self._member.add(self._validator, trace, has_run=not (is_hit or is_shared))
        if self._sharing:
            self._sharing.publish(trace, is_hit)
        if trace.failure:
            self.failed.add(cell)
        self._statuses.announce(cell, always=True)
        is_due = time.monotonic() - self._announced > _ANNOUNCE_AFTER_SECONDS
        if is_due and result.duration_ms > 100:  # In a slow run, keep the other cells current too.
            self._statuses.announce_all()
            self._announced = time.monotonic()

    async def report_hit(self, trace: Trace) -> None:
        self.report_hits_above(trace.cell)
        if trace.cell not in self.by_cell or self.by_cell[trace.cell].provenance != trace.id:
            self.start(trace.cell)
            self.finish(trace, is_hit=True)
        if len(self.by_cell) % 32 == 0:
            await asyncio.sleep(0)  # A long row of hits must not hold up the event loop.

    def report_hits_above(self, cell: str) -> None:
        """Report the expected cells above this one that turned out not to need running."""
        positions = self._validator.positions
        while (other := next(iter(self.upcoming), cell)) != cell:
            if positions.get(other, -1) > positions[cell]:
                return
            del self.upcoming[other]
            if trace := self._validator.ready_trace(other):
                self.start(other)
                self.finish(trace, is_hit=True)

    async def report_shared(self, trace: Trace) -> None:
        """Take a result that another member of the batch made."""
        self._validator.accept(trace)
        self._validator.record(trace)
        if trace.failure:
            self.start(trace.cell)
            self.finish(trace, record=False, is_shared=True)
        else:
            await self.report_hit(trace)
            if self._member:  # It may have been reported before.
                self._member.add(self._validator, trace, has_run=False)

    def refuse(
        self, cell: str, message: str, needs_replay: str | None = None, keep_result: bool = False
    ) -> None:
        """Fail a cell unrun. With `keep_result`, the failure does not hide a trace that holds."""
        if cell in self._validator.positions:
            self.start(cell)
            notes = {REFUSED_REPLAY: needs_replay} if needs_replay else {}
            refused = Completed(Failure(message, code="refused"), CellReport(notes=notes))
            trace = self._executor.trace_builder.build(self._executor.inputs.before(cell), refused)
            is_kept = keep_result and any(map(self._validator.holds, self._traces.under(trace.key)))
            if is_kept and needs_replay:
                self._validator.refusals[trace.key] = trace
            self.finish(trace, record=not is_kept)

    def skip(self, target: str) -> None:
        """Report a target as skipped, with the unready cells that it was still waiting for."""
        validator = self._validator
        if self.stop is not None or target not in validator.positions:
            return
        all_failed = self.failed.issuperset(validator.validate(target).blockers)
        for cell in [target] if all_failed else plan(validator, target, resident=None):
            if cell not in self.failed:
                self.failed.add(cell)
                self.upcoming.pop(cell, None)
                self.by_cell[cell] = CellResult(cell, "skipped")
                self._statuses.finish(self.by_cell[cell])
                self._statuses.announce(cell, always=True)


def _as_stopped(trace: Trace, stop: Stop) -> Trace:
    if stop.keeps_result and trace.left_values and trace.notes.get(CAUGHT_INTERRUPT):
        return trace.kept()
    failure = Failure(stop.reason, code="cancelled")
    return trace if trace.failure == failure else replace(trace, failure=failure)
