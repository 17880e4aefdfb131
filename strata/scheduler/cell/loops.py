"""Loop cells. Each pass is traced and stored like a cell, so a loop goes on where it stopped."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.caches import Ledger
from strata.cache.state import Binding, Changes, State
from strata.cache.trace import Trace
from strata.cache.validator import AFTER
from strata.kernels.executor import CANCELLED
from strata.kernels.outputs import Failure, Output, OutputCleared, OutputCollector
from strata.notebook.annotations import Loop
from strata.scheduler.cell.execution import Execution, Outcome
from strata.scheduler.cell.series import Series, failure_of
from strata.scheduler.reuse import is_reusable
from strata.scheduler.statuses import RunEvent
from strata_kernel.common.records import CLASS, Group, digest

_PASSES_PER_TURN = 64  # Of the event loop, while stored ones are taken up.


class Pass(Struct, frozen=True):
    """A stored pass, and one variable as it left it."""

    number: int
    trace: Trace
    group: Group | None  # None if the pass did not change the variable.


def stored_passes(ledger: Ledger, loop: Trace, variable: str) -> Iterator[Pass]:
    """Those of a loop's run that have not been evicted."""
    for number, slot in enumerate(loop.notes.get("passes", ())):
        traces = ledger.traces(digest(loop.notes["series"], number))
        if trace := next((each for each in traces if each.slot == slot), None):
            group = next((each for each in trace.groups if variable in each["hashes"]), None)
            yield Pass(number, trace, group)


async def run_loop(execution: Execution, loop: Loop) -> Outcome:
    return await _LoopRun(execution, loop).run()


class _LoopRun:
    def __init__(self, execution: Execution, loop: Loop) -> None:
        self._execution, self._loop = execution, loop
        self._bench, self._step = execution.bench, execution.step
        self._cell, self._collector = execution.step.cell.id, execution.collector
        self._series = Series(execution)
        self._first = self._series.start.copy()
        # All that the cell's key has but the limit, so that raising it keeps the passes.
        shape = replace(loop, max_iter=0)
        self._key = digest(self._cell, self._step.program.identity, self._step.node.context, shape)
        self._passes: list[Trace] = []

    async def run(self) -> Outcome:
        execution = self._execution
        if self._loop.start_from_cell and (obstacle := self._fork(self._loop.start_from_cell)):
            return obstacle if isinstance(obstacle, str) else self._end(obstacle)
        stored = await self._stored() if execution.may_reuse else []
        outcome = await self._run_after(stored)
        if (
            outcome == self._cell and stored
        ):  # A stored pass made something that it could not store.
            outcome = await self._run_after([])
        if isinstance(outcome, str):
            self._collector.clear()
        if outcome == self._cell:
            return self._end(Failure("A value of the last pass was lost.", code="internal"))
        return outcome

    def _fork(self, source: str) -> Failure | str | None:
        """Start the carry where a pass of another loop left it."""
        survey, carry, number = (
            self._bench.survey,
            self._loop.carry,
            self._loop.start_from_iter or 0,
        )
        trace = survey.verdict(source).trace if source in survey.positions else None
        count = len(trace.notes.get("passes", ())) if trace else 0
        if trace is None or number >= count:
            has = f"has passes 0 to {count - 1}" if count else "is not a loop that has run"
            return Failure(f"start_from asks for pass {number}, and cell {source} {has}.")
        passes = [p for p in stored_passes(self._bench.ledger, trace, carry) if p.number <= number]
        if len(passes) <= number:
            return source
        group = next((each.group for each in reversed(passes) if each.group), None)
        if group is None or "stored" not in group:
            why = "cannot be stored" if group else "is not among what it sets"
            return Failure(f"start_from needs the {carry} of cell {source}, which {why}.")
        self._first.apply(Changes({carry: Binding(group["hashes"][carry], group, source)}))
        return None

    async def _stored(self) -> list[Trace]:
        """The longest row of stored passes that holds, and whose files are as it left them."""
        bench, state = self._bench, self._first.copy()
        row: list[Trace] = []
        altered: set[str] = set()
        length = 0
        while not self._is_over(row) and self._may_go_on():
            traces = bench.ledger.traces(digest(self._key, len(row)))
            if not (trace := next((t for t in traces if self._holds(t, state)), None)):
                break
            row.append(trace)
            state.apply(Changes.of(trace, self._cell))
            altered -= trace.files_written.keys()
            altered |= {
                p for p, then in trace.files_written.items() if bench.ledger.on_disk(p) != then
            }
            length = length if altered else len(row)
            if len(row) % _PASSES_PER_TURN == 0:
                await asyncio.sleep(0)
        return row[:length]

    def _holds(self, trace: Trace, state: State) -> bool:
        bench = self._bench
        finished = bench.ledger.last_success(self._cell)
        # What an unfinished run fetched from outside stands, or it could never be resumed.
        is_unfinished = finished is None or finished.created < trace.created
        if not (
            is_reusable(self._step, trace, bench.since) or (is_unfinished and not self._step.cache)
        ):
            return False
        as_the_cell = replace(trace, key=self._step.node.key, files_written={})
        return bench.survey.holds(as_the_cell, state)

    def _is_over(self, passes: list[Trace]) -> bool:
        return len(passes) >= self._loop.max_iter or bool(passes and passes[-1].notes.get("done"))

    def _may_go_on(self) -> bool:
        return self._execution.is_current and not self._execution.host.stopped

    async def _run_after(self, stored: list[Trace]) -> Outcome:
        if self._passes:
            self._collector.clear()
        self._series.clear()
        self._passes, state = [], self._first.copy()
        for trace in stored:
            self._show_again(trace)
            self._take_up(trace, state)
            if len(self._passes) % _PASSES_PER_TURN == 0:
                await asyncio.sleep(0)
        while not self._is_over(self._passes):
            if not self._may_go_on():
                return self._end(CANCELLED)
            outcome = await self._run_pass(state)
            if isinstance(outcome, str):
                return outcome
            if outcome.failure:
                self._series.add(outcome)
                return self._end(failure_of(outcome))
            self._bench.keep(outcome)
            self._report(outcome)
            self._take_up(outcome, state)
        for output in filter(_is_result, self._passes[-1].outputs):
            self._collector.take("execute_result", output, {}, ())
        return await self._set_apart(state) if self._step.node.sweep else self._end(None)

    async def _run_pass(self, state: State) -> Outcome:
        events: list[RunEvent] = []
        own = OutputCollector(
            self._cell, lambda e: events.append(e) if type(e) is OutputCleared else None
        )
        own.follow_with(self._collector, results_as=None)
        also = self._passes[-1].unseen if self._passes else ()
        outcome = await self._execution.carry_out(own, state=state, also=also, is_pass=True)
        if isinstance(outcome, str):
            return outcome
        # The carry's hash says all that matters of the loop that this one started from.
        forked = AFTER + (self._loop.start_from_cell or "")
        return replace(
            outcome,
            key=digest(self._key, len(self._passes)),
            source="",
            reads={name: then for name, then in outcome.reads.items() if name != forked},
            notes={**outcome.notes, "cleared": bool(events)},
        )

    def _take_up(self, trace: Trace, state: State) -> None:
        self._passes.append(trace)
        self._series.add(trace)
        state.apply(Changes.of(trace, self._cell))

    def _show_again(self, trace: Trace) -> None:
        if trace.notes.get("cleared"):
            self._collector.clear()
        for output in trace.outputs:
            if not _is_result(output):
                kind = "update_display_data" if "transient" in output else output["output_type"]
                self._collector.take(kind, output, {}, ())

    def _report(self, trace: Trace) -> None:
        from strata.notebook.files import artifact_uri
        from strata.notebook.ws_payloads import CellIterationProgressPayload

        stored = trace.notes.get("table") or trace.writes.get(self._loop.carry)
        self._collector.emit(
            CellIterationProgressPayload(
                cell_id=self._cell,
                iteration=len(self._passes),
                max_iter=self._loop.max_iter,
                artifact_uri=stored and artifact_uri(stored),
                content_type=trace.notes.get("content_type"),
                until_reached=bool(trace.notes.get("done")),
                duration_ms=round(trace.duration_ms),
            )
        )

    async def _set_apart(self, state: State) -> Outcome:
        """In a sweep, what the passes left becomes the variant's own."""
        if not self._may_go_on():
            return self._end(CANCELLED)
        written = self._series.written
        silent = OutputCollector(self._cell, lambda event: None)
        outcome = await self._execution.carry_out(silent, state=state, only_keep=written)
        if isinstance(outcome, str):
            return outcome
        self._series.add(outcome)
        trace = self._end(failure_of(outcome))
        classes = [g for g in trace.groups if any(n.startswith(CLASS) for n in g["hashes"])]
        notes = {**trace.notes, "changed": written}
        return replace(trace, groups=[*classes, *outcome.groups], mutated=(), notes=notes)

    def _end(self, failure: Failure | None) -> Trace:
        notes = {"series": self._key, "passes": [trace.slot for trace in self._passes]}
        return self._series.trace(failure, notes)


def _is_result(output: Output) -> bool:
    return bool(output["output_type"] == "execute_result")
