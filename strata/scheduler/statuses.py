"""Each cell's state as clients see it, and the events that tell them when it changes."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dag import Dag, build_dag
from strata.cache.explain import Cause, PackagesOf, explain, label, upstream_causes
from strata.cache.trace import Failure, Trace
from strata.cache.validator import CacheValidator, CellValidity
from strata.kernels.outputs import Output, OutputCollector, OutputEvent
from strata.languages.compiler import CompiledNotebook
from strata.languages.kinds import PROSE
from strata.notebook.annotations import Diagnostic
from strata.notebook.protocol.base import CellStatus

REFUSED_REPLAY = "refused_replay"  # In the notes of a failed trace: the cell that lacked consent.
_PREDEFINED = frozenset(vars(builtins)) | {"display", "Markdown", "get_ipython"}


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
    refused_replay: str | None = None  # The cell that it needed, and had no consent to replay.

    def console(self, stream: str) -> str:
        """All that the cell wrote to "stdout" or "stderr"."""
        return "".join(output["text"] for output in self.outputs if output.get("name") == stream)

    @property
    def displays(self) -> list[Output]:
        return [output for output in self.outputs if "data" in output]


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


RunEvent = CellStarted | OutputEvent | CellFinished | CellChanged
Listener = Callable[[RunEvent], None]


_PROSE, _SWITCHED_OFF = CellState("ready"), CellState("idle")


def result_of(trace: Trace, cache_hit: bool, duration_ms: float) -> CellResult:
    failure = trace.failure
    return CellResult(
        cell_id=trace.cell,
        outcome="cancelled" if trace.cancelled else "error" if failure else "ok",
        outputs=trace.outputs,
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
        refused_replay=trace.notes.get(REFUSED_REPLAY),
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
        self._packages_of, self._listener = packages_of, listener
        self.running: dict[str, OutputCollector] = {}
        self._skipped: dict[str, str] = {}  # Cells left out of a run, with their keys then.
        self._announced: dict[str, CellState] = {}
        self._due: set[str] = set()  # The cells whose states may differ from those announced.
        # Memos, each with what it was made from.
        self._results: dict[str, tuple[Trace, CellResult]] = {}
        self._states: dict[str, tuple[CellValidity, Trace | None, CellState]] = {}
        self._layout: tuple[object, object] = None, None
        self._dag: Dag | None = None

    def state(self, cell_id: str) -> CellState:
        if cell_id not in self._validator.positions:
            is_prose = self._cells.notebook.cell(cell_id).language == PROSE
            return _PROSE if is_prose else _SWITCHED_OFF
        validity = self._validator.validate(cell_id)
        last = validity.trace or self._traces.last(cell_id)
        known = self._states.get(cell_id)
        if known is None or known[0] is not validity or known[1] is not last:
            known = self._states[cell_id] = validity, last, self._describe(validity, last)
        if outputs := self.running.get(cell_id):
            so_far = CellResult(cell_id, "ok", outputs.outputs)
            return replace(known[2], status="running", causes=(), result=so_far)
        return known[2]

    def states(self) -> list[CellState]:
        """Of all cells, in order. That of a running cell may lack its latest output."""
        self._collect_due()
        due, announced = self._due, self._announced
        return [self.state(c) if c in due else announced[c] for c in self._cells.notebook.positions]

    def dag(self) -> Dag:
        if error := self._cells.error:
            return Dag(error=error)
        self._collect_due()
        if self._dag is None:
            validities = [self._validator.validate(node.id) for node in self._validator.nodes]
            self._dag = build_dag(validities, list(self._order_with_prose()))
        return self._dag

    def start(self, event: CellStarted) -> OutputCollector:
        outputs = self.running[event.cell_id] = OutputCollector(event.cell_id, self._listener)
        self._listener(event)
        self.announce(event.cell_id)
        return outputs

    def finish(self, result: CellResult, trace: Trace | None = None) -> None:
        """Report a cell's result. The caller records the trace, and then calls `announce`."""
        cell_id = result.cell_id
        self._listener(CellFinished(result))
        self._states.pop(cell_id, None)
        self._skipped.pop(cell_id, None)
        if trace:
            self._results[cell_id] = trace, result
        elif result.outcome == "skipped":
            self._skipped[cell_id] = self._cells.by_id[cell_id].node.key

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
        state, before = self.state(cell_id), self._announced.get(cell_id)
        self._announced[cell_id] = state
        if always or before is None or _summary(before) != _summary(state):
            self._listener(CellChanged(cell_id, state.status, state.causes, state.result))

    def announce_all(self) -> None:
        self._collect_due()
        cells, due, self._due = self._cells.notebook.positions, self._due, set()
        for cell_id in sorted(cells.keys() & due, key=cells.__getitem__):
            self.announce(cell_id)
        if len(self._announced) > len(cells):
            for table in (self._announced, self._states, self._results, self._skipped):
                for deleted in table.keys() - cells.keys():
                    del table[deleted]

    def _describe(self, validity: CellValidity, last: Trace | None) -> CellState:
        node, analysis, inputs = validity.node, validity.node.analysis, validity.inputs
        status: CellStatus
        if validity.trace:
            status, causes = "ready", list[Cause]()
        elif self._skipped.get(node.id) == node.key:
            status, causes = "stale", upstream_causes(validity)
        else:
            status, causes = explain(validity, last, self._packages_of)
        reads = sorted(n for n in analysis.reads if n in inputs or n not in analysis.mentions)
        predefined = [name for name in reads if name in _PREDEFINED and name not in inputs]
        mutates = validity.trace.mutated if validity.trace else inputs.keys() & analysis.mutates
        if last and last.failure and last.source != node.source:
            last = None  # An error is shown only until its source changes.
        return CellState(
            status=status,
            causes=tuple(causes),
            result=self._stored_result(last) if last else None,
            defines=validity.defines,
            references=[name for name in reads if name not in predefined],
            mutates=sorted(map(label, mutates)),
            builtins=predefined,
            exports={name: each.kind for name, each in analysis.definitions.items()},
            diagnostics=self._cells.by_id[node.id].program.diagnostics,
        )

    def _stored_result(self, trace: Trace) -> CellResult:
        known = self._results.get(trace.cell)
        if known is None or known[0] is not trace:
            result = result_of(trace, not trace.failure, trace.duration_ms)
            known = self._results[trace.cell] = trace, result
        return known[1]

    def _collect_due(self) -> None:
        """Only cells that were validated again are due, unless cells came, went or moved."""
        validator, cells = self._validator, self._cells.notebook.positions
        replaced = validator.take_replaced()
        self._due.update(replaced)
        if not all(map(is_, self._layout, (validator.positions, cells))):
            self._layout, self._dag = (validator.positions, cells), None
            self._due.update(cells)
        elif not all(_same_edges(old, validator.validate(c)) for c, old in replaced.items()):
            self._dag = None

    def _order_with_prose(self) -> Iterable[str]:
        nodes = iter(self._validator.nodes)
        for cell in self._cells.notebook.cells:
            if cell.active:
                yield cell.id if cell.language == PROSE else next(nodes).id


def _same_edges(old: CellValidity | None, new: CellValidity) -> bool:
    return old is not None and old.inputs == new.inputs and old.defines == new.defines


def _summary(state: CellState) -> object:
    """The part of a state that a `CellChanged` event is sent for."""
    return state.status, state.causes, state.result and state.result.provenance
