"""Walks the notebook from the top, and finds for each cell whether a stored trace still holds."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress, count, islice, takewhile
from operator import is_, is_not

from strata.cache import sweeps
from strata.cache.dependencies import (
    ANY_FILE,
    ANY_STATE,
    ANY_VARIABLE,
    ANY_WRITTEN_FILE,
    HISTORY,
    LOCATION,
    VARIABLE_NAMES,
    VISIBLE_CONFIGS,
    After,
    Aggregate,
    File,
    Import,
    LastExpression,
    LibraryConfig,
    Name,
    Package,
    ProcessState,
)
from strata.cache.file_states import FileStateCache
from strata.cache.file_validator import FileValidator, differs
from strata.cache.prediction import CONFIGS_OF_EVERY_CELL, PredictedEffects
from strata.cache.shadows import ShadowingModules
from strata.cache.symbols import (
    IMPORTED,
    NO_FILE,
    Binding,
    Changes,
    History,
    Node,
    Parameters,
    SymbolTable,
    configs_hash,
    visible_configs,
)
from strata.cache.trace import Trace
from strata.cache.trace_cache import TraceCache
from strata.cache.validity import CellValidity
from strata.environments import distributions
from strata_kernel.common.records import LOCAL, Trait, digest

_NO_HISTORY = History()
_MOST_CHANGES = 200  # Of one cell's inputs. They only serve to explain why it is stale.


class CacheValidator:
    """The judge of which cells are ready.

    A cell is validated against the symbol table that the cells above it leave. If it is ready, it
    adds its trace's writes to the table. If not, it adds predicted writes, and every cell that
    reads one of those is blocked by it. After a change, only the cells that looked up a changed
    name are validated again, and only once someone asks.
    """

    def __init__(self, traces: TraceCache, files: FileStateCache) -> None:
        self.traces, self.files, self.shadows = traces, files, ShadowingModules()
        self.nodes: Sequence[Node] = ()
        self.positions: dict[str, int] = {}
        self.refusals: dict[str, Trace] = {}  # Unrecorded, by cache key. Kept until any cell runs.
        self._parameters = Parameters()
        self._symbols = SymbolTable()
        self._undo: list[Changes] = []  # One for each cell that `_symbols` has been moved past.
        self._results: list[CellValidity | None] = []
        self._up_to_date = 0  # The results from this position on may be outdated.
        self._dirty: set[Name] = set()  # The names that have changed since those were made.
        self._invalid: set[str] = set()  # Cells to validate again, whatever they looked up.
        self._replaced: dict[str, CellValidity | None] = {}
        self._file_validator = FileValidator(traces, files)
        self._supposed_stale: Collection[str] = ()

    # What has changed

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        """Take the notebook's cells, in running order. An unchanged one is the same object."""
        old = self.nodes
        self.nodes = self._file_validator.nodes = nodes
        edited = list(compress(count(), map(is_not, old, nodes)))
        if len(old) == len(nodes) and all(old[i].id == nodes[i].id for i in edited):
            for index in edited:
                self.invalidate(nodes[index].id)
            return
        self.positions = {node.id: index for index, node in enumerate(nodes)}
        if len(old) == len(nodes) and (others := _without_moved(old, nodes, edited)):
            # As a deletion and an insertion, so that the cells in between keep their results.
            self._rearrange(old, others)
            old = others
        self._rearrange(old, nodes)
        self._invalidate_files()

    def set_parameters(self, parameters: Parameters) -> None:
        old, self._parameters = self._parameters, parameters
        if parameters.at_start() != old.at_start():
            self._symbols, self._undo = SymbolTable(), []
            self._symbols.apply(parameters.at_start())
            self.invalidate_all()
        elif parameters != old:
            self.invalidate(old.cell)
            self.invalidate(parameters.cell)

    def record(self, trace: Trace) -> None:
        """Take a cell's new trace, and make it what the cell shows."""
        if (last := self.traces.last(trace.cell)) and last.files_written:
            self._invalidate_files()  # A writer above may have been ready thanks to that run.
        self.traces.show(trace)
        self.traces.add(trace)
        self.refusals.clear()
        self.invalidate(trace.cell)

    def refresh(self, may_put_off: bool = False) -> None:
        """Notice others' results and changed files. See `FileStateCache.refresh`."""
        if self.traces.refresh() | self.shadows.refresh(self.files.disk):
            self.invalidate_all()
        if self.files.refresh(may_put_off) | self.files.forget_unused(self.traces.in_use()):
            self._invalidate_files()

    def invalidate(self, cell: str) -> None:
        """A cell's source or traces have changed."""
        if (index := self.positions.get(cell)) is None:
            return
        self._invalid.add(cell)
        self._dirty.add(After(cell))
        self._up_to_date = min(self._up_to_date, index)
        old = self._results[index]
        if old and any(isinstance(name, File) for name in old.changes.values):
            self._invalidate_files()  # A writer above may have been ready thanks to this one.

    def invalidate_all(self) -> None:
        self._invalid.update(self.positions)
        self._up_to_date = 0

    def accept(self, trace: Trace) -> None:
        """Ignore changes to the files that a trace read, so that a run cannot loop on them."""
        if trace.files_read or trace.files_written:
            self._file_validator.accepted.add(trace.input_key)

    def withdraw(self, trace: Trace) -> None:
        self._file_validator.accepted.discard(trace.input_key)

    def withdraw_all(self) -> None:
        """Undo every `accept`, as the run has ended."""
        if self._file_validator.accepted:
            self._file_validator.accepted.clear()
            self.files.refresh(may_put_off=True)
            self._invalidate_files()

    def validate_in_steps(self, size: int) -> Iterator[list[str]]:
        """Validate `size` cells at each step, and yield those whose results were replaced."""
        for start in range(self._up_to_date, len(self.nodes), size):
            nodes = self.nodes[start : start + size]
            self._validate_up_to(min(start + size, len(self.nodes)))
            yield [node.id for node in nodes if node.id in self._replaced]

    def take_replaced(self) -> dict[str, CellValidity | None]:
        """Validate all cells. Returns the former result of each one redone since the last call."""
        self._validate_up_to(len(self.nodes))
        replaced, self._replaced = self._replaced, {}
        return replaced

    # Questions

    @property
    def has_accepted(self) -> bool:
        return bool(self._file_validator.accepted)

    def validate(self, cell: str) -> CellValidity:
        index = self.positions[cell]
        if index >= self._up_to_date:
            self._validate_up_to(index + 1)
        validity = self._results[index]
        assert validity is not None
        return validity

    def ready_trace(self, cell: str) -> Trace | None:
        """The trace that holds for a cell, if the cell still exists and is ready."""
        return self.validate(cell).trace if cell in self.positions else None

    def symbols_before(self, cell: str) -> SymbolTable:
        """Valid only until the validator is next used. To keep it, copy it."""
        return self._symbols_at(self.positions[cell])

    def symbols_after(self, cell: str) -> SymbolTable:
        return self._symbols_at(self.positions[cell] + 1)

    def symbols_at_end(self) -> SymbolTable:
        return self._symbols_at(len(self.nodes))

    def holds(self, trace: Trace, symbols: SymbolTable | None = None) -> bool:
        """Whether a trace holds, provided that the cells which block its own change nothing."""
        index = self.positions.get(trace.cell)
        if index is None or self.nodes[index].key != trace.key:
            return False
        symbols = symbols or self.symbols_before(trace.cell)
        return self._matches(trace, index, symbols)

    def history(self, cell: str) -> History:
        return self._history(self.positions[cell], self.symbols_before(cell))

    def aggregate_hash(
        self, cell: str, name: Aggregate | After, trace: Trace | None = None
    ) -> str | None:
        """`trace` says which libraries' configuration counts."""
        return self._aggregate_hash(name, self.positions[cell], self.symbols_before(cell), trace)

    def standing_trace(self, cell: str) -> Trace | None:
        """The run whose writes the cells below see: a ready cell's, or one that failed part-way."""
        if cell not in self.positions:
            return None
        validity = self.validate(cell)
        return validity.trace or (validity.failure if validity.publishes_failure else None)

    def would_wait_for(self, cell: str, others: Collection[str]) -> bool:
        """Whether running a cell would take running one of `others`, if those were stale."""
        positions = self.positions
        above = {other for other in others if positions[other] < positions[cell]}
        if cell in others or not above:
            return cell in others
        self._suppose_stale(above)
        try:
            needed, stack = {cell}, [cell]
            while stack and above.isdisjoint(needed):
                stack += (blockers := self.validate(stack.pop()).blockers.keys() - needed)
                needed |= blockers
            return not above.isdisjoint(needed)
        finally:
            self._suppose_stale(())

    def other_packages(self, cell: str) -> dict[str, str]:
        """The present pins of the packages that were different for a stored run of the cell."""
        node = self.nodes[self.positions[cell]]
        changed = (_changed_pins(node, each) for each in self.traces.under(node.key))
        return {name: now for pins in changed for name, now in pins.items()}

    def replays_needed(self, cell: str, resident: Collection[str]) -> set[str]:
        """The ready cells that must run again before `cell`, because what they made is lost.

        `resident` holds the ids of the unstored alias groups that the cell's kernel still has.
        """
        symbols = self.symbols_before(cell)
        if not symbols.has_files and not symbols.has_unstored:
            return set()
        predicted = self._predict(self.nodes[self.positions[cell]], symbols)
        names = (*predicted.names, *symbols.globals_of(ProcessState))
        values = [v for name in names if not symbols.pending(name) and (v := symbols.value(name))]
        values += visible_configs(symbols.globals_of(LibraryConfig), predicted.packages)
        lost = (v for v in values if v.group.stored is None and v.group.id not in resident)
        return {value.cell for value in lost} | self.overwritten_writers(cell)

    def overwritten_writers(self, cell: str) -> set[str]:
        """The cells above that wrote a file which `cell` may read, and that has since changed."""
        symbols, writers = self.symbols_before(cell), set[str]()
        if symbols.has_files:
            for file in self._predict(self.nodes[self.positions[cell]], symbols).files:
                written = None if symbols.pending(file) else symbols.value(file)
                if written and differs(self.files.fingerprint(file) or NO_FILE, written.hash):
                    writers.add(written.cell)
        return writers

    # Keeping the results up to date

    def _suppose_stale(self, cells: Collection[str]) -> None:
        for cell in (*self._supposed_stale, *cells):
            self.invalidate(cell)
        self._supposed_stale = cells

    def _invalidate_files(self) -> None:
        self._dirty.add(ANY_FILE)
        self._up_to_date = 0

    def _rearrange(self, old: Sequence[Node], nodes: Sequence[Node]) -> None:
        """Cells came, went or moved in one stretch. Those below it keep their results."""
        first = sum(takewhile(bool, map(is_, old, nodes)))
        kept = sum(takewhile(bool, map(is_, reversed(old[first:]), reversed(nodes[first:]))))
        self._seek(min(first, len(self._undo)))
        moved, below = nodes[first : len(nodes) - kept], nodes[len(nodes) - kept :]
        span = slice(first, len(old) - kept)
        for gone in filter(None, self._results[span] if kept else ()):
            self._mark_dirty(gone, CellValidity(gone.node), below)
        # An empty result stands in for each moved cell, so that all it writes counts as a change.
        self._results[span] = [CellValidity(node) if kept else None for node in moved]
        self._dirty.update(After(node.id) for node in (*old[span], *moved))
        positional = (node for node in below if node.analysis.recalls or node.sweep)
        self._invalid.update(node.id for node in (*moved, *positional))
        self._invalid.intersection_update(self.positions)

    def _symbols_at(self, index: int) -> SymbolTable:
        self._validate_up_to(index)
        self._seek(index)
        self._symbols.looked_up = set()
        return self._symbols

    def _seek(self, index: int) -> None:
        """Move the symbol table to just above the cell at `index`."""
        while len(self._undo) > index:
            self._symbols.apply(self._undo.pop())
        for validity in self._results[len(self._undo) : index]:
            assert validity is not None
            self._undo.append(self._symbols.apply(validity.changes))

    def _validate_up_to(self, end: int) -> None:
        for index in range(self._up_to_date, end):
            old = self._results[index]
            if old is None or old.node.id in self._invalid or self._is_outdated(old):
                self._seek(index)
                new = self._results[index] = self._validate(index)
                for module in new.node.analysis.bare_imports:
                    new.changes.values[Import(module)] = Binding(IMPORTED.id, IMPORTED, "")
                self._invalid.discard(new.node.id)
                self._replaced.setdefault(new.node.id, old)
                if sweep := new.node.sweep:
                    self._hold_back(new, sweep.cells)
                if new.node.id == self._parameters.cell:
                    self._parameters.add_to(new.changes)
                if old:  # Otherwise there are no old results below it either.
                    self._mark_dirty(old, new, islice(self.nodes, index + 1, None))
            self._up_to_date = index + 1
        if self._up_to_date == len(self.nodes):
            self._dirty.clear()

    def _is_outdated(self, validity: CellValidity) -> bool:
        names = validity.looked_up
        return bool(self._dirty) and (ANY_VARIABLE in names or not names.isdisjoint(self._dirty))

    def _mark_dirty(self, old: CellValidity, new: CellValidity, below: Iterable[Node]) -> None:
        names = old.changes.differences(new.changes)
        self._dirty |= names
        if old.trace is not new.trace:
            self._dirty.add(After(new.node.id))
        if ANY_VARIABLE in names:
            self._invalid.update(node.id for node in below)
        if any(isinstance(name, (ProcessState, LibraryConfig)) for name in names):
            self._dirty.add(ANY_STATE)
        if any(isinstance(name, File) for name in names):
            self._dirty.add(ANY_WRITTEN_FILE)

    def _hold_back(self, validity: CellValidity, cells: Sequence[str]) -> None:
        """Hide a variant's writes from the other variants. The last of `cells` publishes all."""
        failure = validity.failure.failure if validity.failure else None
        has_run = failure is not None and failure.code not in ("cancelled", "refused")
        validity.variant = sweeps.VariantResult(
            validity.node, validity.changes, validity.trace, has_run and not validity.blockers
        )
        validity.changes = sweeps.shared_changes(validity.changes)
        if validity.node.id == cells[-1]:
            validity.looked_up.add(ANY_VARIABLE)  # Whatever concerns a variant concerns this cell.
            others = (self._results[self.positions[cell]] for cell in cells)
            results = [other.variant for other in others if other and other.variant]
            validity.gathered = sweeps.gather(results, validity.changes)

    # Validating one cell

    def _validate(self, index: int) -> CellValidity:
        node, symbols = self.nodes[index], self._symbols
        validity = CellValidity(node)
        symbols.looked_up = validity.looked_up
        last, match = self.traces.last(node.id), None
        if node.id in self._supposed_stale:
            last = None
        elif last and last.failure and last.key == node.key and self._matches(last, index, symbols):
            validity.failure = last
        else:
            stored = self.traces.under(node.key)
            match = next((each for each in stored if self._matches(each, index, symbols)), None)
        if match:
            self._find_inputs(validity, index, _dependencies_of(match, symbols))
            if not validity.blockers:
                validity.trace = match
                validity.is_partial |= match.is_partial
                validity.changes = Changes.of(match, node.id, validity.is_partial)
                return validity
        predicted = self._predict(node, symbols)
        self._find_inputs(validity, index, predicted.reads(), predicted.reads_anything)
        if last and last is not match and last.key == node.key:
            validity.changed = list(islice(self._differences(last, index, symbols), _MOST_CHANGES))
        failure = validity.failure
        would_fail_alike = failure and not failure.interrupted and not validity.blockers
        validity.changes = predicted.changes(failure if would_fail_alike else None)
        if failure and validity.publishes_failure:
            _publish(failure, validity.changes)
        return validity

    def _predict(self, node: Node, symbols: SymbolTable) -> PredictedEffects:
        return PredictedEffects(node, symbols, self.traces.last_success(node.id))

    def _find_inputs(
        self, validity: CellValidity, index: int, reads: Iterable[Name], anything: bool = False
    ) -> None:
        """Fill in which cell each read comes from, and which cells must run first."""
        symbols, names = self._symbols, list(reads)
        if anything or VARIABLE_NAMES in names:
            names += [*symbols.variables(with_pending=True), ANY_VARIABLE]
        if (history := self._history(index, symbols)) is not _NO_HISTORY:
            names += [*history.results.values(), *history.pending]
        wildcard = symbols.wildcard()
        for name in names if wildcard else symbols.known(names):
            value, write = symbols.value(name), symbols.pending(name)
            if source := (write and write.definer) or (value and value.cell):
                validity.inputs[name] = source
            if value and value.is_partial:
                validity.is_partial = True
            if write:
                for cell in write.cells:  # The name is shown as the reason, so prefer data's.
                    if not (cell in validity.blockers and self.is_import(validity, name)):
                        validity.blockers[cell] = name
                validity.surely_blocked |= write.definer is not None
            if wildcard and (isinstance(name, str) or name is ANY_VARIABLE):
                since = self.positions.get(value.cell, -1) if value and not write else -1
                later = [cell for cell in wildcard.cells if self.positions[cell] > since]
                validity.blockers.update(dict.fromkeys(later, name))
                validity.surely_blocked |= bool(later)
        for after in map(After, validity.node.after):
            if self.positions.get(after.cell, index) < index:
                validity.inputs[after] = after.cell
                if self._aggregate_hash(after, index, symbols) is None:
                    validity.blockers[after.cell], validity.surely_blocked = after, True

    def is_import(self, reader: CellValidity, name: Name) -> bool:
        """Whether one of a cell's inputs comes from an import statement."""
        position = self.positions.get(reader.inputs.get(name, ""))
        return position is not None and name in self.nodes[position].analysis.imported

    def _history(self, index: int, symbols: SymbolTable) -> History:
        if not self.nodes[index].analysis.recalls:
            return _NO_HISTORY
        return symbols.history(self.nodes[: index + 1])

    def _aggregate_hash(
        self,
        name: Aggregate | After,
        index: int,
        symbols: SymbolTable,
        trace: Trace | None = None,
    ) -> str | None:
        if isinstance(name, After):
            symbols.looked_up.add(name)
            position = self.positions.get(name.cell, index)
            above = self._results[position] if position < index else None
            return above.trace.id if above and above.trace else None
        if name is VISIBLE_CONFIGS and trace:
            return configs_hash(symbols.globals_of(LibraryConfig), trace.packages, trace.libraries)
        if name is LOCATION:
            return digest(self.files.disk.root)
        if name is HISTORY:
            return self._history(index, symbols).hash
        return digest(sorted(symbols.variables()))

    def _matches(self, trace: Trace, index: int, symbols: SymbolTable) -> bool:
        return next(self._differences(trace, index, symbols), None) is None

    def _differences(self, trace: Trace, index: int, symbols: SymbolTable) -> Iterator[Name]:
        """What the trace read, and the files that it used, that are no longer the same."""
        yield from _changed_packages(self.nodes[index], trace)
        for file in self.shadows.of(trace.packages, self.files.disk):
            if file not in trace.files_read:
                yield file
        groups: set[str] = set()
        for name, then in trace.reads.items():
            if isinstance(name, (Aggregate, After)):
                if self._aggregate_hash(name, index, symbols, trace) != then:
                    yield name
            elif (value := symbols.value(name)) is None:
                if then is not None:
                    yield name
            elif value.hash != then:
                if symbols.group_hash(value) != then:
                    yield name
            elif len(value.group.hashes) > 1 and Trait.MUTABLE in value.group.traits:
                # A value read by its own hash shared nothing with other inputs. It does now.
                if value.group.id in groups:
                    yield name
                groups.add(value.group.id)
        if trace.files_read or trace.files_written:
            symbols.looked_up.add(ANY_FILE)
            yield from self._file_validator.changed_files(trace, index, symbols)


def _without_moved(old: Sequence[Node], new: Sequence[Node], differing: list[int]) -> list[Node]:
    """The other cells, if all but one are the same and in the same order. Otherwise none."""
    for moved in (old[differing[0]].id, old[differing[-1]].id):
        others = [node for node in old if node.id != moved]
        if others == [node for node in new if node.id != moved]:
            return others
    return []


def _changed_packages(node: Node, trace: Trace) -> Iterator[Package]:
    if node.environment and (pins := _changed_pins(node, trace)):
        names = (distributions.distribution_of(node.environment, pinned) for pinned in pins)
        yield from map(Package, dict.fromkeys(names))


def _changed_pins(node: Node, trace: Trace) -> dict[str, str]:
    if not (node.environment and trace.environment):
        return {}
    return dict(
        distributions.changed_pins(node.environment, trace.distributions, trace.environment)
    )


def _publish(failure: Trace, changes: Changes) -> None:
    """Put a failed run's writes over its predicted ones. What it never got to set stays pending."""
    for name in list(changes.pending):
        if name is ANY_STATE or isinstance(name, (ProcessState, LibraryConfig, LastExpression)):
            del changes.pending[name]
            changes.values.pop(name, None)
    for name, value in Changes.of(failure, failure.cell, failure.is_partial).values.items():
        if not isinstance(name, File):  # Nothing checks that a failed run's files are unchanged.
            changes.values[name], changes.pending[name] = value, None


def _dependencies_of(trace: Trace, symbols: SymbolTable) -> Iterator[Name]:
    """The names whose pending writes keep a matching trace from making its cell ready."""
    yield from trace.reads
    yield from CONFIGS_OF_EVERY_CELL
    yield from (LibraryConfig(each) for each in trace.packages if each.startswith(LOCAL))
    for file in symbols.files_concerned(trace):
        if isinstance(file, File):
            yield file.content
            if file.worker:  # A cell that has yet to run knows the file only by its path.
                yield File(file.path)
            if file.aspect == "glob":
                yield File(file.path.rpartition("/")[0] or ".")
    if trace.packages or trace.files_read or trace.files_written:
        yield ANY_STATE
