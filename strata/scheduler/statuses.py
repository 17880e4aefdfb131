"""Each cell's state as clients see it, and the events that tell them when it changes."""

from __future__ import annotations

import builtins
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dag import Dag, build_dag
from strata.cache.explain import Cause, PackagesOf, label
from strata.cache.origins import Explainer, Explanation
from strata.cache.trace import Failure, Trace
from strata.cache.validator import CacheValidator
from strata.cache.validity import CellValidity
from strata.kernels.executor import NEXT_INPUT
from strata.kernels.outputs import (
    Displayed,
    DisplayUpdated,
    LateOutput,
    Output,
    OutputCollector,
    OutputEvent,
    display_id,
    without_updates,
)
from strata.languages.compiler import CompiledNotebook
from strata.languages.kinds import PROSE
from strata.notebook.annotations import Diagnostic
from strata.notebook.protocol.base import CellStatus
from strata.notebook.redaction import Redactor
from strata.scheduler.displays import Revision, SharedDisplays
from strata.scheduler.late import LateOutputs
from strata_kernel.common.records import SUMMARIES

REFUSED_REPLAY = "refused_replay"  # In the notes of a failed trace: the cell that lacked consent.
CELLS_PER_STEP = 200  # Their states take about 10 ms to work out.
PREDEFINED = frozenset(vars(builtins)) | {"display", "Markdown", "get_ipython"}


class CellResult(Struct, frozen=True):
    """The outcome of a cell in a run, or the stored result that it shows now."""

    cell_id: str
    outcome: Literal["ok", "error", "cancelled", "skipped"]
    outputs: Sequence[Output] = ()
    cache_hit: bool = False
    duration_ms: float = 0.0  # What it took now; little for a hit.
    compute_ms: float = 0.0  # What it took when it really ran.
    failure: Failure | None = None
    provenance: str | None = None
    values: Mapping[str, str] = {}  # Stored variables and their hashes.
    mutated: Sequence[str] = ()
    volatile: bool = False
    method: str = "warm"  # The protocol's word for how it ran.
    worker: Sequence[str] = ()  # Its name and transport, if it ran on one.
    described: Mapping[str, Any] = {}  # Previews of its variables, which are never stored.
    summaries: Mapping[str, Any] = {}  # A line about each of them, which is.
    next_input: Mapping[str, Any] | None = None  # Source that it proposes, as `%load` does.
    revision: Revision = ()  # Set if other cells have updated its displays.
    refused_replay: str | None = None  # The cell that it needed, and had no consent to replay.
    left_values: bool = False  # It failed or was stopped, and its state at that moment is stored.
    repeat_reason: str = ""  # Why it ran, if it was ready or had already had its turn in this run.

    def console(self, stream: str) -> str:
        """All that the cell wrote to "stdout" or "stderr"."""
        return "".join(output["text"] for output in self.outputs if output.get("name") == stream)

    def masked(self, redactor: Redactor) -> CellResult:
        """This result as it may leave the session."""
        failure = self.failure and self.failure.masked(redactor)
        outputs, described = redactor.outputs(self.outputs), redactor.data(self.described)
        return replace(self, outputs=outputs, failure=failure, described=described)

    @property
    def displays(self) -> list[Output]:
        return [output for output in self.outputs if "data" in output]


class Interruption(Struct, frozen=True):
    """The stop or timeout that ended a cell's last run, while its code and inputs are the same."""

    reason: str
    duration_ms: float
    can_keep: bool
    unstored: list[str]  # Its variables that only the kernel has.


class CellState(Struct, frozen=True, gc=False):
    """All that is known of a cell now. `result` is the last one, or so far while it runs."""

    status: CellStatus
    causes: Sequence[Cause] = ()
    result: CellResult | None = None
    defines: Sequence[str] = ()
    references: Sequence[str] = ()
    mutates: Sequence[str] = ()
    builtins: Sequence[str] = ()
    exports: Mapping[str, str] = {}  # Name to "function" or "class".
    diagnostics: Sequence[Diagnostic] = ()  # For its code. Annotations have their own.
    is_partial: bool = False
    interruption: Interruption | None = None
    run_discards: str = ""  # See `Trace.partial_work`.
    began: float | None = None  # While it runs, by `time.monotonic`.

    @property
    def label(self) -> str:
        """The status, with partial results told apart from whole ones."""
        return "partial" if self.is_partial else self.status


class CellStarted(Struct, frozen=True):
    """The start of a cell. `done` cells of this run came before it, of `total` as now planned."""

    cell_id: str
    done: int
    total: int


class CellFinished(Struct, frozen=True):
    """The end of a cell: it ran, was a hit, failed or was skipped. A `CellChanged` follows."""

    result: CellResult


class CellChanged(Struct, frozen=True):
    """A change in a cell's status, or in its causes."""

    cell_id: str
    status: CellStatus
    causes: Sequence[Cause]
    result: CellResult | None = None
    is_partial: bool = False
    interruption: Interruption | None = None
    run_discards: str = ""

    @classmethod
    def of(cls, cell_id: str, state: CellState) -> CellChanged:
        marks = state.is_partial, state.interruption, state.run_discards
        return cls(cell_id, state.status, state.causes, state.result, *marks)


class OutputAdded(Struct, frozen=True):
    """A cell that has ended shows more than it did, from a thread or a widget's callback."""

    cell_id: str


RunEvent = CellStarted | OutputEvent | OutputAdded | CellFinished | CellChanged
Listener = Callable[[RunEvent], None]


_PROSE, _SWITCHED_OFF = CellState("ready"), CellState("idle")


def result_of(trace: Trace, cache_hit: bool, duration_ms: float) -> CellResult:
    failure = trace.failure
    return CellResult(
        cell_id=trace.cell,
        outcome="cancelled" if trace.cancelled else "error" if failure else "ok",
        outputs=without_updates(trace.outputs),
        cache_hit=cache_hit,
        duration_ms=duration_ms,
        compute_ms=trace.duration_ms,
        failure=failure,
        provenance=None if failure else trace.id,
        values=trace.stored_variables,
        mutated=[] if failure else [label(name) for name in trace.mutated],
        volatile=bool(trace.volatile),
        method=trace.notes.get("method", "warm"),
        worker=trace.notes.get("worker", ()),
        summaries=trace.notes.get(SUMMARIES, {}),
        next_input=trace.notes.get(NEXT_INPUT),
        refused_replay=trace.notes.get(REFUSED_REPLAY),
        left_values=trace.left_values,
    )


class Statuses:
    """The states of a notebook's cells. It tells the listener of each that has changed."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        packages_of: PackagesOf,
        listener: Listener,
    ) -> None:
        self._cells, self._validator, self._traces = cells, validator, validator.traces
        self._explainer, self._listener = Explainer(validator, packages_of, self._title), listener
        self.running: dict[str, OutputCollector] = {}
        self._began: dict[str, float] = {}
        self._announced: dict[str, CellState] = {}
        self._due: set[str] = set()  # The cells whose states may differ from those announced.
        self._displays = SharedDisplays()
        self._late = LateOutputs(self._announce_late)
        # Memos, each with what it was made from.
        self._results: dict[str, tuple[Trace, CellResult]] = {}
        self._states: dict[str, tuple[Explanation, CellState]] = {}
        self._layout: tuple[object, object] = None, None
        self._dag: Dag | None = None

    def state(self, cell_id: str) -> CellState:
        if cell_id not in self._validator.positions:
            is_prose = self._cells.notebook.cell(cell_id).language == PROSE
            return _PROSE if is_prose else _SWITCHED_OFF
        explanation, known = self._explainer.explain(cell_id), self._states.get(cell_id)
        if known is None or known[0] is not explanation:
            known = self._states[cell_id] = explanation, self._describe(explanation)
        if outputs := self.running.get(cell_id):
            so_far = CellResult(cell_id, "ok", without_updates(outputs.outputs))
            state = replace(known[1], status="running", causes=(), result=so_far, run_discards="")
            return replace(state, is_partial=False, interruption=None, began=self._began[cell_id])
        return known[1]

    def states(self) -> list[CellState]:
        """Of all cells, in order. That of a running cell may lack its latest output."""
        self._collect_due()
        due, announced = self._due, self._announced
        return [self.state(c) if c in due else announced[c] for c in self._cells.notebook.positions]

    def outputs(self) -> Iterator[Output]:
        """All that cells show or are about to, and what switched-off variants last showed."""
        results = [state.result for state in self.states()]
        for result in filter(None, [*results, *(each for _, each in self._results.values())]):
            yield from result.outputs
        yield from self._displays.outputs()
        yield from self._late.outputs()

    def dag(self) -> Dag:
        if error := self._cells.error:
            return Dag(error=error)
        self._collect_due()
        if self._dag is None:
            validities = [self._validator.validate(node.id) for node in self._validator.nodes]
            self._dag = build_dag(validities, list(self._order_with_prose()))
        return self._dag

    def start(self, event: CellStarted) -> OutputCollector:
        outputs = self.running[event.cell_id] = OutputCollector(event.cell_id, self.relay)
        self._began[event.cell_id] = time.monotonic()
        self._forget_late(event.cell_id)
        self._listener(event)
        self.announce(event.cell_id)
        return outputs

    def relay(self, event: OutputEvent) -> None:
        """Pass on a cell's output, and show an update in the cells that have that display."""
        if isinstance(event, LateOutput):
            self._late.add(event)
        elif isinstance(event, DisplayUpdated):
            self._late.update(event.output)
        else:
            self._listener(event)
        if isinstance(event, (Displayed, DisplayUpdated)) and "transient" in event.output:
            for cell_id in self._displays.add(event.cell_id, event.output) - self.running.keys():
                self._states.pop(cell_id, None)
                self.announce(cell_id)
                self._send_display(cell_id, event.output)

    def finish(self, result: CellResult, trace: Trace | None = None) -> CellResult:
        """Report a result, and return it as shown. The caller records it and calls `announce`."""
        cell_id = result.cell_id
        if result.cache_hit:
            self._forget_late(cell_id)
        self._listener(CellFinished(shown := self._with_updates(result)))
        self._explainer.note_run(cell_id, trace)
        if trace:
            self._results[cell_id] = trace, result
        elif result.outcome == "skipped":
            self._explainer.note_skip(cell_id, self._cells.by_id[cell_id].node.key)
        return shown

    def abandon(self, cell_id: str) -> None:
        """A cell that had started is no longer running, and has no new result."""
        del self.running[cell_id]
        self.announce(cell_id)

    def announce(self, cell_id: str, always: bool = False) -> None:
        """Tell the listener of a cell's state if it has changed. A ready cell shows its trace."""
        if cell_id not in self._cells.notebook.positions:
            return
        trace = self._validator.ready_trace(cell_id)
        if trace and trace is not self._traces.last(cell_id):
            self._traces.show(trace)
        for other in self._share_displays(cell_id):
            self.announce(other)
        state, before = self.state(cell_id), self._announced.get(cell_id)
        self._announced[cell_id] = state
        if always or before is None or _summary(before) != _summary(state):
            self._listener(CellChanged.of(cell_id, state))

    def announce_all(self) -> None:
        for _ in self.announce_in_steps():
            pass

    def prepare_in_steps(self) -> Iterator[None]:
        """Work out the states that have changed, and the graph if it is in use. Announce nothing.

        This and `announce_in_steps` yield after each few cells, so that the caller can serve
        others. Any other method may be called between steps.
        """
        had_dag, count = self._dag is not None, 0
        for replaced in self._validator.validate_in_steps(CELLS_PER_STEP):
            for cell_id in replaced:
                self.state(cell_id)
            if (count := count + len(replaced)) >= CELLS_PER_STEP:
                count = 0
                yield
        self._collect_due()
        if had_dag and self._dag is None and len(self._validator.nodes) > CELLS_PER_STEP:
            yield
            self.dag()
            yield

    def announce_in_steps(self) -> Iterator[None]:
        self._collect_due()
        cells = self._cells.notebook.positions
        self._due = cells.keys() & self._due
        for count, cell_id in enumerate(sorted(self._due, key=cells.__getitem__), start=1):
            if cell_id in self._due:
                self._due.remove(cell_id)
                self.announce(cell_id)
            if count % CELLS_PER_STEP == 0:
                yield
        cells = self._cells.notebook.positions
        if len(self._announced) > len(cells):
            for deleted in self._announced.keys() - cells.keys():
                self._explainer.forget(deleted)
                self._late.forget(deleted)
                for table in (self._announced, self._states, self._results, self._began):
                    table.pop(deleted, None)

    def close(self) -> None:
        """Announce no more late output."""
        self._late.clear()

    def _announce_late(self, cell_id: str) -> None:
        if cell_id in self.running:
            self._late.announce_soon(cell_id)
        elif cell_id in self._cells.notebook.positions:
            self._states.pop(cell_id, None)
            self.announce(cell_id)
            self._listener(OutputAdded(cell_id))

    def _forget_late(self, cell_id: str) -> None:
        if self._late.forget(cell_id):
            self._states.pop(cell_id, None)

    def _shown_result(self, trace: Trace) -> CellResult:
        result = self._with_updates(self._stored_result(trace))
        if trace.cell in self.running or not (late := self._late.after(trace.cell, trace.created)):
            return result
        return replace(result, outputs=[*result.outputs, *late])

    def _share_displays(self, cell_id: str) -> set[str]:
        """Take a cell's displays if its result is current. Returns the cells that this affects."""
        if cell_id in self.running:
            return set()
        validator, trace = self._validator, None
        if cell_id in validator.positions:
            validity = validator.validate(cell_id)
            trace = validity.trace or validity.failure
        if trace and not trace.cancelled:
            affected = self._displays.set_result(cell_id, trace.created, trace.outputs)
        elif cell_id in self._displays:
            affected = self._displays.set_result(cell_id, -1.0, ())
        else:
            return set()
        for each in affected:
            self._states.pop(each, None)
        return affected

    def _with_updates(self, result: CellResult) -> CellResult:
        if not any("transient" in output for output in result.outputs):
            return result
        if self._layout[0] is None:  # The cells below have not been looked at yet.
            self._collect_due()
        positions = self._validator.positions
        outputs, revision = self._displays.updated(result.cell_id, result.outputs, positions)
        return replace(result, outputs=outputs, revision=revision)

    def _send_display(self, cell_id: str, update: Output) -> None:
        state = self._announced.get(cell_id)
        for index, output in enumerate(state.result.displays if state and state.result else ()):
            if display_id(output) == display_id(update) and output["data"] is update["data"]:
                self._listener(Displayed(cell_id, index, output))

    def _title(self, cell_id: str) -> str:
        """What a message calls a cell: its `@name`, else its id."""
        name = self._cells.by_id[cell_id].cell.annotations.name or cell_id
        return f"“{name}”" if " " in name else name

    def _describe(self, explanation: Explanation) -> CellState:
        validity, last = explanation.validity, explanation.last
        node, analysis, inputs = validity.node, validity.node.analysis, validity.inputs
        reads = sorted(n for n in analysis.reads if n in inputs or n not in analysis.mentions)
        predefined = [name for name in reads if name in PREDEFINED and name not in inputs]
        mutates = validity.trace.mutated if validity.trace else inputs.keys() & analysis.mutates
        # A stopped run's work is of no use once it is outdated. What a person clicked may still be.
        discards = last.partial_work if last and (validity.trace or last.changed_late) else ""
        if last and last.failure and last.source != node.source:
            last = None  # An error is shown only until its source changes.
        causes = explanation.causes
        if explanation.status == "idle" and not self._cells.by_id[node.id].cell.has_code:
            last, causes = None, ()  # An emptied cell never runs, so nothing would replace these.
        return CellState(
            status=explanation.status,
            causes=causes,
            result=self._shown_result(last) if last else None,
            defines=validity.defines,
            references=[name for name in reads if name not in predefined],
            mutates=sorted(map(label, mutates)),
            builtins=predefined,
            exports={name: each.kind for name, each in analysis.definitions.items()},
            diagnostics=self._cells.by_id[node.id].program.diagnostics,
            is_partial=validity.trace is not None and validity.is_partial,
            interruption=_interruption(validity.failure),
            run_discards=discards,
        )

    def _stored_result(self, trace: Trace) -> CellResult:
        known = self._results.get(trace.cell)
        if known is None or known[0] is not trace:
            result = result_of(trace, not trace.failure, trace.duration_ms)
            known = self._results[trace.cell] = trace, result
        return known[1]

    def _collect_due(self) -> None:
        """Of the cells that can run, only those that were validated again are due."""
        validator, cells = self._validator, self._cells.notebook.positions
        replaced = validator.take_replaced()
        self._due.update(replaced, self._explainer.refresh(replaced))
        if not all(map(is_, self._layout, (validator.positions, cells))):
            self._layout, self._dag = (validator.positions, cells), None
            self._due.update(cells.keys() - validator.positions.keys(), self._displays.cells)
            for cell_id in self._displays.cells:  # An updater may have moved or gone.
                self._states.pop(cell_id, None)
                self._share_displays(cell_id)
        elif not all(_same_edges(old, validator.validate(c)) for c, old in replaced.items()):
            self._dag = None
        for cell_id in replaced:
            self._due |= self._share_displays(cell_id)

    def _order_with_prose(self) -> Iterable[str]:
        nodes = iter(self._validator.nodes)
        for cell in self._cells.notebook.cells:
            if cell.active:
                yield cell.id if cell.language == PROSE else next(nodes).id


def _interruption(trace: Trace | None) -> Interruption | None:
    if trace and trace.failure and trace.was_stopped:
        names = (name for group in trace.groups if group.stored is None for name in group.hashes)
        unstored = sorted(name for name in names if isinstance(name, str))
        return Interruption(trace.failure.message, trace.duration_ms, trace.left_values, unstored)
    return None


def _same_edges(old: CellValidity | None, new: CellValidity) -> bool:
    return old is not None and old.inputs == new.inputs and old.defines == new.defines


def _summary(state: CellState) -> object:
    """The part of a state that a `CellChanged` event is sent for."""
    result = state.result
    version = result and (result.provenance, result.revision)
    return state.status, state.causes, version, state.is_partial, state.interruption
