"""Loop cells. Each pass is traced and stored like a cell, so a loop goes on where it stopped."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dependencies import After, File, NotebookClass
from strata.cache.store import artifact_uri
from strata.cache.symbols import Binding, Changes, SymbolTable
from strata.cache.trace import AliasGroup, Failure, Trace
from strata.cache.trace_cache import TraceCache
from strata.cache.validator import CacheValidator
from strata.kernels.executor import CANCELLED
from strata.kernels.outputs import Output, OutputCleared, OutputCollector, OutputEvent
from strata.kernels.requests import NeedsReplay
from strata.notebook.annotations import Loop
from strata.scheduler.execution import CellExecutor, Execution, Outcome
from strata.scheduler.parts import PartTraces, part_holds
from strata_kernel.common.records import SUMMARIES, digest

_PASSES_PER_YIELD = 64  # Reusing stored passes awaits nothing, and must not block the event loop.


class Pass(Struct, frozen=True):
    """A stored pass, and one variable as it left it."""

    number: int
    trace: Trace
    group: AliasGroup | None  # None if the pass did not change the variable.


def stored_passes(traces: TraceCache, loop: Trace, variable: str, last: int = 0) -> Iterator[Pass]:
    """The passes of a loop's run, or its `last` few, that have not been evicted."""
    for number, input_key in list(enumerate(loop.notes.get("passes", ())))[-last:]:
        stored = traces.under(digest(loop.notes["series"], number))
        if trace := next((each for each in stored if each.input_key == input_key), None):
            group = next((each for each in trace.groups if variable in each.hashes), None)
            yield Pass(number, trace, group)


class LoopRun:
    """One run of a loop cell."""

    def __init__(
        self, execution: Execution, loop: Loop, executor: CellExecutor, validator: CacheValidator
    ) -> None:
        self._execution, self._loop = execution, loop
        self._executor, self._validator, self._traces = executor, validator, validator.traces
        self._cell, self._outputs = execution.cell, execution.outputs
        self._id = execution.cell.node.id
        self._parts = PartTraces(execution, executor, validator)
        self._start = self._parts.start.copy()
        # Like the cell's key but without the limit, so that raising that keeps the passes.
        identity, context = self._cell.program.identity, self._cell.node.context
        self._key = digest(self._id, identity, context, replace(loop, max_iter=0))
        self._passes: list[Trace] = []

    async def run(self) -> Outcome:
        if self._loop.start_from_cell and (early := self._start_from(self._loop.start_from_cell)):
            return early
        stored = await self._stored_passes() if self._execution.may_reuse_parts else []
        outcome = await self._run_after(stored)
        if stored and self._needs_own_passes(outcome):
            outcome = await self._run_after([])
        if isinstance(outcome, NeedsReplay):
            self._outputs.clear()
        if self._needs_own_passes(outcome):
            return self._end(Failure("A value of the last pass was lost.", code="internal"))
        return outcome

    def _needs_own_passes(self, outcome: Outcome) -> bool:
        """Whether a pass lacks a value that an earlier pass made and could not store."""
        return isinstance(outcome, NeedsReplay) and outcome.cell == self._id

    def _start_from(self, source: str) -> Outcome | None:
        """Take the carry from a pass of another loop. Returns an outcome if that cannot be done."""
        carry, number = self._loop.carry, self._loop.start_from_iter or 0
        trace = self._validator.ready_trace(source)
        count = len(trace.notes.get("passes", ())) if trace else 0
        if trace is None or number >= count:
            has = f"has passes 0 to {count - 1}" if count else "is not a loop that has run"
            return self._end(
                Failure(f"start_from asks for pass {number}, and cell {source} {has}.")
            )
        passes = [p for p in stored_passes(self._traces, trace, carry) if p.number <= number]
        if len(passes) <= number:
            return NeedsReplay(source)
        group = next((each.group for each in reversed(passes) if each.group), None)
        if group is None or group.stored is None:
            why = "cannot be stored" if group else "is not among what it sets"
            return self._end(
                Failure(f"start_from needs the {carry} of cell {source}, which {why}.")
            )
        self._start.apply(Changes({carry: Binding(group.hashes[carry], group, source)}))
        return None

    async def _stored_passes(self) -> list[Trace]:
        """The longest row of stored passes that holds, and whose files are as it left them."""
        symbols, fingerprint = self._start.copy(), self._validator.files.fingerprint
        row: list[Trace] = []
        changed_files: set[File] = set()
        usable = 0
        while not self._is_finished(row) and self._may_go_on():
            stored = self._traces.under(digest(self._key, len(row)))
            if not (trace := next((each for each in stored if self._holds(each, symbols)), None)):
                break
            row.append(trace)
            symbols.apply(Changes.of(trace, self._id))
            written = trace.files_written
            changed_files -= written.keys()
            changed_files |= {file for file, then in written.items() if fingerprint(file) != then}
            if not changed_files:
                usable = len(row)
            if len(row) % _PASSES_PER_YIELD == 0:
                await asyncio.sleep(0)
        return row[:usable]

    def _holds(self, trace: Trace, symbols: SymbolTable) -> bool:
        cell, finished = self._cell, self._traces.last_success(self._id)
        # The volatile passes of an unfinished run are reused, or it could never be resumed.
        is_resumed = not cell.cache and (finished is None or finished.created < trace.created)
        is_allowed = is_resumed or cell.may_reuse(trace, self._traces.opened)
        return is_allowed and part_holds(self._validator, cell, trace, symbols)

    def _is_finished(self, passes: list[Trace]) -> bool:
        return len(passes) >= self._loop.max_iter or bool(passes and passes[-1].notes.get("done"))

    def _may_go_on(self) -> bool:
        return self._executor.is_current(self._cell) and not self._execution.kernel.stopped

    async def _run_after(self, stored: list[Trace]) -> Outcome:
        if self._passes:
            self._outputs.clear()
        self._parts.clear()
        self._passes, symbols = [], self._start.copy()
        for trace in stored:
            self._show_again(trace)
            self._add_pass(trace, symbols)
            if len(self._passes) % _PASSES_PER_YIELD == 0:
                await asyncio.sleep(0)
        while not self._is_finished(self._passes):
            if not self._may_go_on():
                return self._end(CANCELLED)
            outcome = await self._run_pass(symbols)
            if isinstance(outcome, NeedsReplay):
                return outcome
            if outcome.failure:
                self._parts.add(outcome)
                return self._end(outcome.failure)
            self._traces.add(outcome)
            self._report(outcome)
            self._add_pass(outcome, symbols)
        for output in filter(_is_result, self._passes[-1].outputs):
            self._outputs.add(output)
        return await self._end_variant(symbols) if self._cell.node.sweep else self._end(None)

    async def _run_pass(self, symbols: SymbolTable) -> Outcome:
        was_cleared = False

        def on_event(event: OutputEvent) -> None:
            nonlocal was_cleared
            was_cleared |= isinstance(event, OutputCleared)

        own = OutputCollector(self._id, on_event)
        own.forward_to(self._outputs, results_as=None)
        unseen = self._passes[-1].unseen if self._passes else ()
        outcome = await self._executor.execute(
            self._execution, own, symbols=symbols, also=unseen, is_pass=True
        )
        if isinstance(outcome, NeedsReplay):
            return outcome
        # Of the loop that this one started from, only the carry matters, and that is a read.
        source = After(self._loop.start_from_cell or "")
        return replace(
            outcome,
            key=digest(self._key, len(self._passes)),
            source="",
            reads={name: then for name, then in outcome.reads.items() if name != source},
            notes={**outcome.notes, "cleared": was_cleared},
        )

    def _add_pass(self, trace: Trace, symbols: SymbolTable) -> None:
        self._passes.append(trace)
        self._parts.add(trace)
        symbols.apply(Changes.of(trace, self._id))

    def _show_again(self, trace: Trace) -> None:
        if trace.notes.get("cleared"):
            self._outputs.clear()
        for output in trace.outputs:
            if not _is_result(output):
                self._outputs.add(output)

    def _report(self, trace: Trace) -> None:
        from strata.notebook.ws_payloads import CellIterationProgressPayload

        stored = trace.notes.get("table") or trace.writes.get(self._loop.carry)
        self._outputs.emit(
            CellIterationProgressPayload(
                cell_id=self._id,
                iteration=len(self._passes),
                max_iter=self._loop.max_iter,
                artifact_uri=stored and artifact_uri(stored),
                content_type=trace.notes.get("content_type"),
                until_reached=bool(trace.notes.get("done")),
                duration_ms=round(trace.duration_ms),
            )
        )

    async def _end_variant(self, symbols: SymbolTable) -> Outcome:
        """In a sweep, one more request turns what the passes left into the variant's own values."""
        if not self._may_go_on():
            return self._end(CANCELLED)
        written = self._parts.variables_written
        outcome = await self._executor.execute(
            self._execution, OutputCollector(), symbols=symbols, only_keep=written
        )
        if isinstance(outcome, NeedsReplay):
            return outcome
        self._parts.add(outcome)
        trace = self._end(outcome.failure)
        classes = [g for g in trace.groups if any(isinstance(n, NotebookClass) for n in g.hashes)]
        notes = {**trace.notes, "changed": written}
        return replace(trace, groups=[*classes, *outcome.groups], mutated=(), notes=notes)

    def _end(self, failure: Failure | None) -> Trace:
        passes = self._passes
        notes = {
            "series": self._key,
            "passes": [trace.input_key for trace in passes],
            "done": bool(passes and passes[-1].notes.get("done")),
            SUMMARIES: {n: s for each in passes for n, s in each.notes.get(SUMMARIES, {}).items()},
        }
        return self._parts.combined(failure, notes)


def _is_result(output: Output) -> bool:
    return bool(output["output_type"] == "execute_result")
