"""`strata status` and `strata dag`."""

from __future__ import annotations

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence

from strata.cli.cell_views import brief
from strata.cli.outcome import OK, answer, columns
from strata.cli.targets import target
from strata.notebook.protocol.cells import CellView
from strata.notebook.protocol.state import DagView


def status(args: Namespace) -> int:
    with target(args) as notebook:
        cells = notebook.cells()
        notebook_id, name = notebook.identity()
    document = {"notebook_id": notebook_id, "name": name, "cells": list(map(brief, cells))}
    answer(args, document, lambda: [name, *status_lines(cells)])
    return OK


def status_lines(cells: Sequence[CellView]) -> Iterator[str]:
    """A line for each cell, and below it why it is not ready."""
    rows = [(c.id, _state(c), c.language, _label(c)) for c in cells]
    for cell, line in zip(cells, columns(rows), strict=True):
        yield line
        yield from (f"    {reason}" for reason in reasons(cell))


def reasons(cell: CellView) -> list[str]:
    found = [detail.message for detail in cell.causality.details] if cell.causality else []
    return found + (cell.error or "").splitlines()[:1]


def _state(cell: CellView) -> str:
    return cell.status if cell.variant_active else "inactive"


def _label(cell: CellView) -> str:
    first_line = cell.source.strip().partition("\n")[0]
    return (cell.annotations.name or ", ".join(cell.defines) or first_line)[:60]


def dag(args: Namespace) -> int:
    with target(args) as notebook:
        graph = notebook.dag()
    answer(args, graph.model_dump() | {"error": graph.error}, lambda: _dag_lines(graph))
    return OK


def _dag_lines(graph: DagView) -> list[str]:
    needs: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for edge in graph.edges:
        needs[edge.to_cell_id][edge.from_cell_id].append(edge.variable or "@after")
    rows = []
    for cell_id in graph.topological_order:
        inputs = ", ".join(
            f"{other} ({', '.join(names)})" for other, names in needs[cell_id].items()
        )
        rows.append((cell_id, inputs and f"<- {inputs}"))
    return [f"error: {graph.error}"] if graph.error else columns(rows)
