"""Each cell's state as clients see it, and the events that tell them when it changes."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.causes import Cause, Status
from strata.cache.dag import Dag, build_dag, defined_by, same_links
from strata.cache.explain import explain, label, upstream_causes
from strata.cache.trace import Trace
from strata.cache.validator import CellValidity
from strata.kernels.outputs import Failure, Output, OutputCollector, OutputEvent
from strata.languages.kinds import PROSE
from strata.notebook.annotations import Diagnostic

if TYPE_CHECKING:
    from strata.scheduler.workbench import Workbench

_PROVIDED = frozenset(vars(builtins)) | {"display", "Markdown", "get_ipython"}


class CellResult(Struct, frozen=True):
    """One cell's part in a run, or the stored result that it shows now."""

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
    described: Mapping[str, Any] = {}  # Its variables. Never stored.

    def console(self, stream: str) -> str:
        """All that the cell wrote to "stdout" or "stderr"."""
        return "".join(output["text"] for output in self.outputs if output.get("name") == stream)

    @property
    def displays(self) -> list[Output]:
        return [output for output in self.outputs if "data" in output]


class CellState(Struct, frozen=True, gc=False):
    """All that is known of a cell now. `result` is the last one, or so far while it runs."""

    status: Status
    causes: Sequence[Cause] = ()
    result: CellResult | None = None
    defines: Sequence[str] = ()
    references: Sequence[str] = ()
    mutates: Sequence[str] = ()
    builtins: Sequence[str] = ()
    exports: Mapping[str, str] = {}  # Name to "function" or "class".
    diagnostics: Sequence[Diagnostic] = ()  # Of its code; annotations carry their own.


class CellStarted(Struct, frozen=True):
    """`done` cells of this run came before it, out of `total` as now planned."""

    cell_id: str
    done: int
    total: int


class CellFinished(Struct, frozen=True):
    """A cell ran, was a hit, failed or was skipped. A `CellChanged` for it follows."""

    result: CellResult


class CellChanged(Struct, frozen=True):
    """A cell's status, or the cause of it, is no longer what was last reported."""

    cell_id: str
    status: Status
    causes: Sequence[Cause]
    result: CellResult | None = None


RunEvent = CellStarted | OutputEvent | CellFinished | CellChanged
Listener = Callable[[RunEvent], None]


_PROSE, _SWITCHED_OFF = CellState("ready"), CellState("idle")


def result_of(trace: Trace, cache_hit: bool, duration_ms: float | None = None) -> CellResult:
    failure = Failure(**trace.failure) if trace.failure else None
    stored = (group["hashes"] for group in trace.groups if "stored" in group)
    return CellResult(
        trace.cell,
        "ok" if failure is None else "cancelled" if failure.code == "cancelled" else "error",
        trace.outputs,
        cache_hit,
        trace.duration_ms if duration_ms is None else duration_ms,
        trace.duration_ms,
        failure,
        None if failure else trace.id,
        {name: each for hashes in stored for name, each in hashes.items() if name[0] != "@"},
        [] if failure else [label(name) for name in trace.mutated],
        bool(trace.volatile),
        trace.notes.get("method", "warm"),
        trace.notes.get("worker", ()),
    )


class Statuses:
    def __init__(self, bench: Workbench, listener: Listener) -> None:
        self._bench, self._listener = bench, listener
        self.running: dict[str, OutputCollector] = {}
        self._skipped: dict[str, str] = {}  # Cells left out of a run, with their keys then.
        self._results: dict[str, tuple[Trace, CellResult]] = {}
        self._states: dict[str, tuple[CellValidity, Trace | None, CellState]] = {}
        self._reported: dict[str, CellState] = {}
        self._due: set[str] = set()  # The cells whose states may differ from those reported.
        self._layout: tuple[object, object] = None, None
        self._dag: Dag | None = None

    def state(self, cell_id: str) -> CellState:
        bench = self._bench
        if cell_id not in bench.survey.positions:
            is_prose = bench.notebook.cell(cell_id).language == PROSE
            return _PROSE if is_prose else _SWITCHED_OFF
        verdict = bench.survey.verdict(cell_id)
        last = bench.ledger.last(cell_id)
        if verdict.trace and verdict.trace is not last:
            bench.ledger.show(last := verdict.trace)
        known = self._states.get(cell_id)
        if known is None or known[0] is not verdict or known[1] is not last:
            known = self._states[cell_id] = verdict, last, self._describe(verdict, last)
        if collector := self.running.get(cell_id):
            so_far = CellResult(cell_id, "ok", collector.outputs)
            return replace(known[2], status="running", causes=(), result=so_far)
        return known[2]

    def states(self) -> list[CellState]:
        """Of all cells, in order. That of a running cell may lack its latest output."""
        self._catch_up()
        due, reported = self._due, self._reported
        return [self.state(c) if c in due else reported[c] for c in self._bench.notebook.positions]

    def _describe(self, verdict: CellValidity, last: Trace | None) -> CellState:
        node, analysis = verdict.node, verdict.node.analysis
        status, causes = self._status(verdict, last)
        unused = analysis.mentions - verdict.inputs.keys()
        reads = sorted(name for name in analysis.reads.keys() - unused if name[0] != "@")
        provided = [name for name in reads if name in _PROVIDED and name not in verdict.inputs]
        mutates = (
            verdict.trace.mutated if verdict.trace else analysis.mutates & verdict.inputs.keys()
        )
        # A failure is shown only until its source changes.
        shown = None if last is None or (last.failure and last.source != node.source) else last
        return CellState(
            status,
            tuple(causes),
            self._result(shown) if shown else None,
            defined_by(verdict),
            [name for name in reads if name not in provided],
            sorted(map(label, mutates)),
            provided,
            {name: each.kind for name, each in analysis.definitions.items()},
            self._bench.steps.by_id[node.id].program.diagnostics,
        )

    def _status(self, verdict: CellValidity, last: Trace | None) -> tuple[Status, list[Cause]]:
        node = verdict.node
        if self._skipped.get(node.id) == node.key and not verdict.trace:
            return "stale", upstream_causes(verdict)
        return explain(verdict, last, self._bench.ledger.packages)

    def _result(self, trace: Trace) -> CellResult:
        known = self._results.get(trace.cell)
        if known is None or known[0] is not trace:
            known = self._results[trace.cell] = trace, result_of(trace, not trace.failure)
        return known[1]

    def note_result(self, trace: Trace, result: CellResult) -> None:
        self._results[trace.cell] = trace, result
        self._skipped.pop(trace.cell, None)
        self._states.pop(trace.cell, None)

    def note_skipped(self, cell_id: str) -> None:
        self._skipped[cell_id] = self._bench.steps.by_id[cell_id].node.key
        self._states.pop(cell_id, None)

    def abandon_running(self) -> None:
        self._due.update(self.running)
        self.running.clear()

    def announce(self, cell_id: str, always: bool = False) -> None:
        state, before = self.state(cell_id), self._reported.get(cell_id)
        if state is before and not always:
            return
        self._reported[cell_id] = state
        if always or before is None or _gist(before) != _gist(state):
            self._listener(CellChanged(cell_id, state.status, state.causes, state.result))

    def announce_all(self) -> None:
        self._catch_up()
        cells, due, self._due = self._bench.notebook.positions, self._due, set()
        for cell_id in sorted(cells.keys() & due, key=cells.__getitem__):
            self.announce(cell_id)
        if len(self._reported) > len(cells):
            for table in (self._reported, self._states, self._results, self._skipped):
                for gone in table.keys() - cells.keys():
                    del table[gone]

    def dag(self) -> Dag:
        survey = self._bench.survey
        if error := self._bench.steps.error:
            return Dag(error=error)
        self._catch_up()
        if self._dag is None:
            verdicts = [survey.verdict(node.id) for node in survey.nodes]
            self._dag = build_dag(verdicts, list(self._order()))
        return self._dag

    def _catch_up(self) -> None:
        """Look only at the cells that were judged again, unless cells came, went or moved."""
        survey, cells = self._bench.survey, self._bench.notebook.positions
        replaced = survey.take_replaced()
        self._due.update(replaced)
        if not all(map(is_, self._layout, (survey.positions, cells))):
            self._layout, self._dag = (survey.positions, cells), None
            self._due.update(cells)
        elif not all(old and same_links(old, survey.verdict(n)) for n, old in replaced.items()):
            self._dag = None

    def _order(self) -> Iterable[str]:
        """The running order, with prose where it stands."""
        nodes = iter(self._bench.survey.nodes)
        for cell in self._bench.notebook.cells:
            if cell.active:
                yield cell.id if cell.language == PROSE else next(nodes).id


def _gist(state: CellState) -> object:
    return state.status, state.causes, state.result and state.result.provenance
