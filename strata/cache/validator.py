"""Walks the notebook from the top, and finds for each cell whether a stored trace still holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, islice, repeat, takewhile
from operator import is_, is_not

from msgspec import Struct, field

from strata.cache import history, sweeps
from strata.cache.node import OUT_OF_SIGHT, Node, Records
from strata.cache.prediction import Guess, setups_seen_by
from strata.cache.state import ANY_NAME, NO_FILE, SETTINGS, Changes, State
from strata.cache.trace import AFAR, Trace
from strata_kernel.common import disk
from strata_kernel.common.records import FILE, SETUP, STATE, digest

# Reads that stand for more than one name.
AFTER = "@after:"
ALL_NAMES = "@names"
HISTORY = "@history"
SETUPS = "@setups"
DISK = "@disk"


def is_derived(name: str) -> bool:
    return name in (SETUPS, ALL_NAMES, HISTORY) or name.startswith(AFTER)


class CellValidity(Struct):
    node: Node
    trace: Trace | None = None  # Set when the cell is ready.
    failure: Trace | None = None  # Its last run, if that failed and its inputs have not changed.
    blockers: dict[str, str] = {}  # Cells to run first, and for what name.
    surely_blocked: bool = False  # One of them visibly changes an input, not merely could.
    inputs: dict[str, str] = {}  # Each name it reads, and from which cell.
    changed: list[str] = []  # What differs from its last run's reads.
    changes: Changes = field(default_factory=Changes)
    looked: set[str] = set()
    share: sweeps.Share | None = None  # In a sweep, where `changes` holds this back.
    gathered: sweeps.Gathered = {}  # For the last cell of a sweep.


class CacheValidator:
    """Judges cells on demand, and judges again only those that a change concerns."""

    def __init__(self, records: Records) -> None:
        self.nodes: Sequence[Node] = ()
        self.positions: dict[str, int] = {}
        self._records = records
        self._state = State()
        self._undo: list[Changes] = []  # One for each cell above the state's position.
        self._verdicts: list[CellValidity | None] = []
        self._judged = 0  # The verdicts from here on are left over, and may be out of date.
        self._dirty: set[str] = set()  # Names that have changed since those were made.
        self._suspect: set[str] = set()  # Cells to judge again, whatever they looked at.
        self._replaced: dict[str, CellValidity | None] = {}

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        old, self.nodes = self.nodes, nodes
        replaced = list(compress(count(), map(is_not, old, nodes)))
        if len(old) == len(nodes) and all(old[i].id == nodes[i].id for i in replaced):
            for index in replaced:
                self.reconsider(nodes[index].id)
            return
        self.positions = {node.id: index for index, node in enumerate(nodes)}
        self._rearrange(old, first=min([*replaced[:1], len(old), len(nodes)]))
        self.reconsider_files()

    def _rearrange(self, old: Sequence[Node], first: int) -> None:
        """The cells below those that came, went or moved keep their verdicts, if unconcerned."""
        nodes = self.nodes
        same = takewhile(bool, map(is_, reversed(old[first:]), reversed(nodes[first:])))
        kept = sum(same)
        self._seek(min(first, len(self._undo)))
        moved, below = nodes[first : len(nodes) - kept], nodes[len(nodes) - kept :]
        span = slice(first, len(old) - kept)
        for gone in filter(None, self._verdicts[span] if kept else ()):
            self._note_changes(gone, CellValidity(gone.node), below)
        # One that changes nothing stands in, so that all that the real one changes is noted.
        self._verdicts[span] = [CellValidity(node) if kept else None for node in moved]
        self._dirty.update(AFTER + node.id for node in (*old[span], *moved))
        placed = (node for node in below if node.analysis.recalls or node.sweep)
        self._suspect.update(node.id for node in (*moved, *placed))
        self._suspect.intersection_update(self.positions)

    def reconsider(self, cell: str) -> None:
        """A cell's source or traces have changed."""
        if (index := self.positions.get(cell)) is not None:
            self._suspect.add(cell)
            self._dirty.add(AFTER + cell)
            self._judged = min(self._judged, index)
            old = self._verdicts[index]
            if old and any(name.startswith(FILE) for name in old.changes.values):
                self.reconsider_files()  # A file's writer is judged by the writers below it.

    def reconsider_all(self) -> None:
        self._suspect.update(self.positions)
        self._judged = 0

    def reconsider_files(self) -> None:
        self._dirty.add(DISK)
        self._judged = 0

    def take_replaced(self) -> dict[str, CellValidity | None]:
        """Judge all. Returns the former verdicts of the cells judged since the last call."""
        self._judge_up_to(len(self.nodes))
        replaced, self._replaced = self._replaced, {}
        return replaced

    def verdict(self, cell: str) -> CellValidity:
        index = self.positions[cell]
        if index >= self._judged:
            self._judge_up_to(index + 1)
        verdict = self._verdicts[index]
        assert verdict is not None
        return verdict

    def state_before(self, cell: str, after: bool = False) -> State:
        """Or the state after it. Valid until the survey is next used."""
        index = self.positions[cell] + after
        self._judge_up_to(index)
        self._seek(index)
        self._state.looked = set()
        return self._state

    def guess(self, cell: str) -> Guess:
        return self._guess(self.nodes[self.positions[cell]], self.state_before(cell))

    def would_hold(self, cell: str) -> bool:
        """Whether a stored trace holds if the cells that block this one change nothing."""
        return any(map(self.holds, self._records.traces(self.nodes[self.positions[cell]].key)))

    def holds(self, trace: Trace, state: State | None = None) -> bool:
        index = self.positions.get(trace.cell)
        if index is None or self.nodes[index].key != trace.key:
            return False
        return not any(self._differences(trace, index, state or self.state_before(trace.cell)))

    def recall(self, cell: str, names: Iterable[str]) -> history.History:
        return self._recall(names, self.positions[cell], self.state_before(cell))

    def derived(self, cell: str, name: str) -> str | None:
        """The hash of a read that stands for more than one name."""
        return self._derived(name, self.positions[cell], self.state_before(cell))

    def _seek(self, index: int) -> None:
        while len(self._undo) > index:
            self._state.apply(self._undo.pop())
        for verdict in self._verdicts[len(self._undo) : index]:
            assert verdict is not None
            self._undo.append(self._state.apply(verdict.changes))

    def _judge_up_to(self, end: int) -> None:
        for index in range(self._judged, end):
            old = self._verdicts[index]
            if old is None or old.node.id in self._suspect or self._concerns(old):
                self._seek(index)
                new = self._verdicts[index] = self._judge(index)
                self._suspect.discard(new.node.id)
                self._replaced.setdefault(new.node.id, old)
                if sweep := new.node.sweep:
                    self._set_apart(new, sweep.cells)
                if old:  # Otherwise there is no verdict left over below it either.
                    self._note_changes(old, new, islice(self.nodes, index + 1, None))
            self._judged = index + 1
        if self._judged == len(self.nodes):
            self._dirty.clear()

    def _set_apart(self, verdict: CellValidity, cells: Sequence[str]) -> None:
        failure = verdict.failure.failure if verdict.failure else None
        has_run = failure is not None and failure.get("code") not in ("cancelled", "refused")
        failed = has_run and not verdict.blockers
        verdict.share = sweeps.Share(verdict.node, verdict.changes, verdict.trace, failed)
        verdict.changes = sweeps.outward(verdict.changes)
        if verdict.node.id == cells[-1]:
            verdict.looked.add(ANY_NAME)  # Whatever concerns the others concerns this one.
            others = (self._verdicts[self.positions[cell]] for cell in cells)
            shares = [other.share for other in others if other and other.share]
            verdict.gathered = sweeps.gather(shares, verdict.changes)

    def _concerns(self, verdict: CellValidity) -> bool:
        looked = verdict.looked
        return bool(self._dirty) and (ANY_NAME in looked or not looked.isdisjoint(self._dirty))

    def _note_changes(self, old: CellValidity, new: CellValidity, below: Iterable[Node]) -> None:
        names = old.changes.differences(new.changes)
        self._dirty |= names
        if old.trace is not new.trace:
            self._dirty.add(AFTER + new.node.id)
        if ANY_NAME in names:
            self._suspect.update(node.id for node in below)
        if any(map(str.startswith, names, repeat((STATE, SETUP)))):
            self._dirty.add(SETTINGS)

    def _judge(self, index: int) -> CellValidity:
        node, state = self.nodes[index], self._state
        verdict = CellValidity(node)
        state.looked = verdict.looked
        last = self._records.last(node.id)
        if last and last.failure and last.key == node.key:
            verdict.failure = None if any(self._differences(last, index, state)) else last
        holding = None
        for trace in () if verdict.failure else self._records.traces(node.key):
            if not any(self._differences(trace, index, state)):
                self._find_sources(verdict, index, self._read_by(holding := trace))
                if not verdict.blockers:
                    verdict.trace, verdict.changes = trace, Changes.of(trace, node.id)
                    return verdict
                break
        guess = self._guess(node, state)
        self._find_sources(verdict, index, guess.reads(), guess.anything)
        if last and last is not holding and last.key == node.key:
            verdict.changed = list(self._differences(last, index, state))
        failure = verdict.failure
        known = failure and not failure.interrupted and not verdict.blockers
        verdict.changes = guess.changes(failure if known else None)
        return verdict

    def _guess(self, node: Node, state: State) -> Guess:
        last = self._records.last_success(node.id)
        return Guess(node.id, node.analysis, state, last, bool(last and last.source == node.source))

    @staticmethod
    def _read_by(trace: Trace) -> Iterator[str]:
        yield from trace.reads
        yield from setups_seen_by(trace.packages)
        for view in trace.files_read:
            path = disk.path_of(view)
            if path.startswith(AFAR):  # A cell that has yet to run knows it by its plain name.
                yield FILE + path
                path = path.removeprefix(AFAR).partition("/")[2]
            yield FILE + path
            if view.startswith(disk.GLOB):
                yield FILE + (path.rpartition("/")[0] or ".")
        if trace.packages or trace.files_read or trace.files_written:
            yield SETTINGS

    def _find_sources(
        self, verdict: CellValidity, index: int, names: Iterable[str], anything: bool = False
    ) -> None:
        """Note which cell each name comes from, and which cells must run before that is known."""
        state, names = self._state, list(names)
        if anything or ALL_NAMES in names:
            names += [*state.variables(doubted=True), ANY_NAME]
        if verdict.node.analysis.recalls:
            recalled = self._recall(verdict.node.analysis.reads, index, state)
            names += [*recalled.results.values(), *recalled.doubted]
        wild = state.wildcard()
        for name in names:
            value, doubt = state.value(name), state.doubt(name)
            if not (value or doubt or wild):
                continue
            source = (doubt.definer if doubt else None) or (value.cell if value else None)
            if source:
                verdict.inputs[name] = source
            if doubt:
                verdict.blockers.update(dict.fromkeys(doubt.cells, name))
                verdict.surely_blocked |= doubt.definer is not None
            if wild and name[0] != "@":
                since = self.positions[value.cell] if value and not doubt else -1
                later = [cell for cell in wild.cells if self.positions[cell] > since]
                verdict.blockers.update(dict.fromkeys(later, name))
                verdict.surely_blocked |= bool(later)
        for cell in verdict.node.after:
            if self.positions.get(cell, index) < index:
                verdict.inputs[AFTER + cell] = cell
                if self._derived(AFTER + cell, index, state) is None:
                    verdict.blockers[cell], verdict.surely_blocked = AFTER + cell, True

    def _recall(self, names: Iterable[str], index: int, state: State) -> history.History:
        if not self.nodes[index].analysis.recalls:
            return history.NOTHING
        return history.recall(names, self.nodes[: index + 1], state)

    def _derived(
        self, name: str, index: int, state: State, packages: Sequence[str] = ()
    ) -> str | None:
        if name == SETUPS:
            return state.setup_hash(packages)
        if name == ALL_NAMES:
            return digest(sorted(state.variables()))
        if name == HISTORY:
            return self._recall(self.nodes[index].analysis.reads, index, state).hash
        state.looked.add(name)
        position = self.positions.get(name.removeprefix(AFTER), index)
        above = self._verdicts[position] if position < index else None
        return above.trace.id if above and above.trace else None

    def _differences(self, trace: Trace, index: int, state: State) -> Iterator[str]:
        """The names that the trace read, and the files it used, that are no longer the same."""
        apart: set[str] = set()  # The groups of the values that shared nothing when it ran.
        for name, then in trace.reads.items():
            if is_derived(name):
                if self._derived(name, index, state, trace.packages) != then:
                    yield name
            elif (value := state.value(name)) is None:
                if then is not None:
                    yield name
            elif value.hash != then:
                if state.group_hash(value) != then:
                    yield name
            elif len(value.group.get("hashes", ())) > 1 and value.has("mutable"):
                if value.group["id"] in apart:
                    yield name
                apart.add(value.group["id"])
        if trace.files_read or trace.files_written:
            state.looked.add(DISK)
            yield from (FILE + view for view in self._changed_files(trace, index, state))

    def _changed_files(self, trace: Trace, index: int, state: State) -> Iterator[str]:
        records = self._records
        settled = records.is_settled(trace)
        for view, then in trace.files_read.items():
            if writer := state.value(FILE + view):
                if writer.hash != (then or NO_FILE):
                    yield view
            elif (
                not settled
                and view not in trace.files_written
                and _differs(now := records.on_disk(view), then)
                # The cells below may use its connection to change the database.
                and not (
                    trace.keeps_open(view) and self._was_left_by_a_later_cell(view, now, index)
                )
            ):
                yield view
        for path, then in () if trace.failure else trace.files_written.items():
            now = records.on_disk(path)
            if _differs(now, then) and not self._was_left_by_a_later_cell(path, now, index):
                yield path

    def _was_left_by_a_later_cell(self, path: str, now: str | None, index: int) -> bool:
        """Which may have failed afterwards."""
        runs = self._records.last_success, self._records.last
        later = (run(node.id) for node in self.nodes[index + 1 :] for run in runs)
        return any(trace and trace.files_written.get(path, ...) == now for trace in later)


def _differs(now: str | None, then: str | None) -> bool:
    return now not in (then, OUT_OF_SIGHT)
