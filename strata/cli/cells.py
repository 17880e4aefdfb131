"""`strata cell`: the commands that show and change cells."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from strata.cli.cell_runs import run_lines
from strata.cli.cell_views import run_view, view
from strata.cli.outcome import FAILED, OK, Failed, SetupError, answer
from strata.cli.overview import status_lines
from strata.cli.progress import display_text
from strata.cli.targets import find_cell, target
from strata.cli.user_files import read_source
from strata.notebook.annotations import annotate as annotated
from strata.notebook.document import language_of
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol.cells import CellView


def list_(args: Namespace) -> int:
    with target(args) as notebook:
        cells = notebook.cells()
    answer(args, list(map(view, cells)), lambda: status_lines(cells))
    return OK


def show(args: Namespace) -> int:
    if (args.cell is None) == (args.var is None):
        raise SetupError("after the notebook, give a cell's id or --var NAME")
    with target(args) as notebook:
        cells = notebook.cells()
        producers = notebook.dag().variable_producer if args.var else {}
    if args.var is None:
        return _show(args, find_cell(cells, args.cell))
    document: dict[str, Any] = {"variable": args.var, "defined": args.var in producers}
    lines = [f"No cell defines {args.var}. Defined: {', '.join(sorted(producers)) or 'nothing'}"]
    if args.var not in producers:
        document["available"] = sorted(producers)
    else:
        document["defined_in"] = producers[args.var]
        lines = [f"{args.var} comes from {producers[args.var]}"]
        for cell in cells:
            if cell.id == producers[args.var]:
                document["cell"] = view(cell)
                lines += _cell_lines(cell)
    answer(args, document, lambda: lines)
    return OK


def add(args: Namespace) -> int:
    source = args.code if args.file is None else read_source(args.file)
    language = args.language or language_of(args.file or "")
    with target(args) as notebook:
        in_place = None if args.file in (None, "-") else notebook.name_in_cells(args.file)
        cell = notebook.add_cell(
            "" if in_place else source, language, after=args.after, file=in_place
        )
        if not args.run:
            return _show(args, cell)
        reply = notebook.execute(cell.id)
        cell = find_cell(notebook.cells(), cell.id)
    document = view(cell) | {"run": run_view(reply)}
    answer(args, document, lambda: [f"Added {cell.id} as cells/{cell.file}.", *run_lines(reply)])
    return OK if reply.status == "ready" else FAILED


def edit(args: Namespace) -> int:
    source = read_source(args.file)
    with target(args) as notebook:
        return _show(args, notebook.edit_cell(args.cell, source))


def annotate(args: Namespace) -> int:
    if not args.set and not args.unset:
        raise SetupError("give --set KEY=VALUE or --unset KEY")
    pairs = [(key, value) for key, _, value in (text.partition("=") for text in args.set)]
    with target(args) as notebook:
        cell = find_cell(notebook.cells(), args.cell)
        try:
            source = annotated(cell.source, cell.language, pairs, args.unset)
        except InvalidEdit as error:
            raise Failed(error.message) from None
        return _show(args, notebook.edit_cell(cell.id, source, base_hash=cell.source_hash))


def remove(args: Namespace) -> int:
    with target(args) as notebook:
        notebook.delete_cell(args.cell)
    lines = [f"Removed {args.cell}. `strata history` still has its source."]
    answer(args, {"removed": args.cell}, lambda: lines)
    return OK


def move(args: Namespace) -> int:
    with target(args) as notebook:
        cells = notebook.cells()
        moved = find_cell(cells, args.cell)
        ids = [cell.id for cell in cells if cell is not moved]
        ids.insert(min(args.to, len(ids)), moved.id)
        cells = notebook.reorder(ids)
    answer(args, list(map(view, cells)), lambda: status_lines(cells))
    return OK


def _show(args: Namespace, cell: CellView) -> int:
    answer(args, view(cell), lambda: _cell_lines(cell))
    return OK


def _cell_lines(cell: CellView) -> Iterator[str]:
    yield from status_lines([cell])
    yield f"--- cells/{cell.file}"
    yield cell.source.rstrip("\n")
    displays = (display_text(each.data) for each in cell.display_outputs)
    if output := cell.console_stdout + cell.console_stderr + "".join(displays):
        yield "--- output"
        yield output.rstrip("\n")
