"""What a cell is to see when it runs, and the request that gives it that."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct

from strata.cache import sweeps
from strata.cache.dependencies import (
    HISTORY,
    VARIABLE_NAMES,
    After,
    Import,
    LibraryConfig,
    Name,
    ProcessState,
    encode,
    encode_names,
)
from strata.cache.symbols import Binding, Changes, Node, SymbolTable
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.kernels.requests import CellReport, ExecuteRequest
from strata.languages.compiler import CompiledCell, CompiledNotebook
from strata.languages.mounts import Mount
from strata.notebook.document import Cell
from strata.notebook.locations import CELLS
from strata.notebook.project import usual_root
from strata.scheduler.outline import ENVIRON, Outline, import_environs
from strata_kernel.common.records import Hints, Request, Trait, digest


class CellInputs(Struct, frozen=True):
    """A snapshot of what a cell is to see, so that edits during the run cannot alter its trace."""

    cell: CompiledCell
    request: ExecuteRequest
    hashes: Mapping[Name, str | None]  # Of all that it may read. None: not bound.
    group_hashes: Mapping[Name, str]  # Of the alias group of each mutable one.
    aggregates: Mapping[Name, str | None]
    unseen: Sequence[str]
    mentioned: Mapping[Name, str | None]  # The hashes of what it reads if a library looks it up.
    mounts: Sequence[Mount]
    symbols: SymbolTable | None  # The table that it came from, if that is not the validator's.

    @property
    def volatile_reason(self) -> str:
        """Why these inputs make the run volatile, if they do."""
        values = self.request.values.items()
        if any(name in self.hashes and value.has(Trait.VOLATILE) for name, value in values):
            return "it uses a widget, a connection, or code that asks for today's date"
        return ""

    def had_side_effects(self, report: CellReport) -> bool:
        return bool(report.volatile or report.files_written or self.volatile_reason)

    def table(self, validator: CacheValidator) -> SymbolTable:
        return self.symbols or validator.symbols_before(self.cell.node.id)


class InputResolver:
    """The maker of `CellInputs`, from the symbol table at a cell."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        timeout_of: Callable[[CompiledCell], float | None],
    ) -> None:
        self._cells, self._validator, self._traces = cells, validator, validator.traces
        self._timeout_of = timeout_of
        self._outline = Outline(())

    def before(
        self,
        cell_id: str,
        *,
        also: Iterable[Any] = (),
        nonce: str = "",
        keep_result: bool = False,
        symbols: SymbolTable | None = None,
        variant: str | None = None,
        is_pass: bool = False,
        only_keep: Sequence[str] | None = None,
    ) -> CellInputs:
        """Work out what a cell is to see, and make its request.

        `also` names further inputs, which its source does not show. A cell that runs in parts
        gives each part its own `symbols`, and says what it is: a `variant`, a pass of a loop, or
        a request that runs no code and reports the variables in `only_keep` as written.
        """
        validator, cell = self._validator, self._cells.by_id[cell_id]
        node, program = cell.node, cell.program
        runs = filter(None, (self._traces.last_success(cell_id), self._traces.last(cell_id)))
        known = (name for run in runs if run.source == node.source for name in run.unseen)
        unseen = list(dict.fromkeys([*also, *known]))
        history = validator.history(cell_id)
        aggregates: dict[Name, str | None] = {
            after: validator.aggregate_hash(cell_id, after) for after in map(After, node.after)
        }
        table = symbols or validator.symbols_before(cell_id)
        names, anything = table.reachable(
            node, [*unseen, *(only_keep or ()), *history.results.values()]
        )
        provided = {n: each for n, each in program.provides.items() if anything or n in names}
        found = {name: table.value(name) for name in sorted(names - provided.keys(), key=encode)}
        values = {name: value for name, value in found.items() if value}
        hashes = {name: value.hash if value else None for name, value in found.items()}
        group_hashes = {n: table.group_hash(v) for n, v in values.items() if v.has(Trait.MUTABLE)}
        shared = (value for value in values.values() if len(value.group.hashes) > 1)
        live = {value.group.id: list(map(encode, table.members(value))) for value in shared}
        state, configs = table.globals_of(ProcessState), table.globals_of(LibraryConfig)
        if node.analysis.recalls:
            aggregates[HISTORY] = history.hash
        if anything:
            aggregates[VARIABLE_NAMES] = validator.aggregate_hash(cell_id, VARIABLE_NAMES)

        if self._outline.nodes is not self._cells.nodes:
            self._outline = Outline(self._cells.nodes, self._outline)
        outline, index = self._outline, validator.positions[cell_id]
        pairs = [(encode(name), value.hash) for name, value in values.items()]
        options = self._cell_options(cell, index)
        options["lineage"] = digest(node.key, pairs, encode_names(aggregates) if aggregates else {})
        options["absent"] = [encode(name) for name, value in found.items() if not value]
        options["nonce"], options["inputs"], options["live"] = nonce, history.sources, live
        options["keep_result"] = keep_result or index < outline.last_history_reader
        code = program.code if only_keep is None else ""
        request = ExecuteRequest(
            cell_id, code, self._timeout_of(cell), values | state, configs, history.results, options
        )
        request.positions, mounts = validator.positions, []
        mentioned = _add_mentioned(request, node, table, names) if node.analysis.words else {}
        if program.mounts or self._cells.bucket_mounts:
            mounts = self._cells.mounts_used(cell, provided, request.groups)
        if mounts:
            options["mounts"] = [mount.use for mount in mounts]
        if program.arguments or program.services or provided:
            options["arguments"], options["provided"] = dict(program.arguments), provided
            options["services"] = list(program.services)
        if is_pass and cell.loop:
            options["loop"] = cell.loop.carry, cell.loop.until_expr
        elif node.sweep:
            options["variant"] = variant or node.sweep.variant or ""
            options["kept"] = [*node.sweep.kept, *(only_keep or ())]
        if last := self._traces.last_success(cell_id):
            imports = (name for name in last.reads if isinstance(name, Import))
            if removed := [each.module for each in imports if not table.value(each)]:
                options["removed_imports"] = removed
        sets_environ = ENVIRON in state or node.analysis.imported_after_environ
        if sets_environ and (environs := import_environs(validator, index)):
            options["import_environs"] = environs
        return CellInputs(
            cell, request, hashes, group_hashes, aggregates, unseen, mentioned, mounts, symbols
        )

    def after(self, cell_id: str, also: Iterable[Name] = ()) -> CellInputs:
        """Like `before`, with the values as the cell leaves them and with what it made."""
        last, validity = self._traces.last_success(cell_id), self._validator.validate(cell_id)
        made = [name for name in last.writes if isinstance(name, str)] if last else []
        sweep, result = validity.node.sweep, validity.variant
        if sweep and result:
            made = sorted(result.trace.notes.get("changed", ())) if result.trace else []
        if sweep and result and sweep.variant is not None:
            symbols = self._validator.symbols_before(cell_id).copy()
            symbols.apply(sweeps.as_if_alone(result))
        else:
            symbols = self._validator.symbols_after(cell_id).copy()
        inputs = self.before(cell_id, also=[*also, *made], symbols=symbols)
        inputs.request.options.pop("variant", None)
        return inputs

    def at_failure(self, failure: Trace) -> CellInputs:
        """Like `before`, with the values as they were when that run failed or was stopped."""
        symbols = self._validator.symbols_before(failure.cell).copy()
        symbols.apply(Changes.of(failure, failure.cell))
        names = [name for name in (*failure.reads, *failure.writes) if isinstance(name, str)]
        return self.before(failure.cell, also=names, symbols=symbols)

    def _cell_options(self, cell: CompiledCell, index: int) -> Request:
        """The part of a request that does not depend on the symbol table."""
        notebook, outline, blobs = self._cells.notebook, self._outline, self._traces.store.blobs
        analysis = cell.node.analysis
        options: Request = {
            "file": code_file(cell.cell),
            "count": outline.counts[index],
            "folder": str(notebook.folder),
            "notebook": str(notebook.path),
            "root": usual_root(notebook.working_dir, notebook.folder),
            "cells_root": str(notebook.storage.cells_root),
            "blobs": str(blobs.folder),
            "preload": outline.imports[: outline.imports_above[index]],
            "variables": dict(cell.variables),
            "secrets": self._cells.secrets,
            "hints": _hints(cell),
        }
        if blobs.floor is not None:
            options["floor"] = blobs.floor
        if cell.is_forever:
            options["forever"] = True
        if (last := self._traces.last_success(cell.node.id)) and last.files_written:
            options["wrote"] = [file.path for file in last.files_written]
        if analysis.writes_files:
            options["may_write"] = list(analysis.paths)
        if "wrote" in options or "may_write" in options:
            options["above"] = [each.id for each in outline.nodes[:index]]
        if outline.is_privileged:
            options["privileged"] = True
        if outline.imports and (unused := outline.unused_imports(index)):
            options["unused_imports"] = unused
        return options


def code_file(cell: Cell) -> str:
    """The file name that a cell's code is compiled with."""
    return f"{CELLS}/{cell.file}"


def _hints(cell: CompiledCell) -> Hints:
    analysis = cell.node.analysis
    return {
        "binds": sorted(analysis.binds),
        "imports": list(analysis.imports),
        "borrowed": {name: source for name, source in analysis.imported.items() if ":" in source},
        "getters": dict(analysis.getters),
        "forward": list(analysis.forward),
        "stars": list(analysis.stars),
        "magic_effects": "__future__.annotations" in analysis.imports,
        "handed": dict(analysis.handed),
        "paths": list(analysis.paths),
        "lists_subclasses": "__subclasses__" in cell.node.text,
        "looks_at": [] if cell.loop else list(analysis.looks_at),
        "takes": list(analysis.takes),
    }


def _add_mentioned(
    request: ExecuteRequest, node: Node, table: SymbolTable, inputs: Collection[Name]
) -> dict[Name, str | None]:
    """Offer the variables that the cell's strings name. Returns the hashes to record if used."""
    words = [
        w for w in node.analysis.words if w not in inputs and (table.value(w) or table.pending(w))
    ]
    if not words:
        return {}
    found = {n: table.value(n) for n in table.reachable(node, words)[0] if n not in inputs}
    values: dict[Name, Binding] = {n: v for n, v in found.items() if v and not table.pending(n)}
    request.options["mentioned"] = {encode(name): v.group.id for name, v in values.items()}
    request.options["mentioned_groups"] = {v.group.id: v.group.encode() for v in values.values()}
    hashes = {n: table.group_hash(v) if v.has(Trait.MUTABLE) else v.hash for n, v in values.items()}
    return dict.fromkeys(sorted(found, key=encode)) | hashes
