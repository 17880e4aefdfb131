"""The graph that clients show, and the order in which cells run."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from strata.cache.explain import label
from strata.cache.node import Node
from strata.cache.validator import CellValidity


class Edge(NamedTuple):
    from_cell_id: str
    to_cell_id: str
    variable: str


class Dag(Struct, frozen=True):
    edges: Sequence[Edge] = ()
    roots: Sequence[str] = ()
    leaves: Sequence[str] = ()
    topological_order: Sequence[str] = ()
    variable_producer: Mapping[str, str] = {}
    error: str | None = None


def build_dag(verdicts: Sequence[CellValidity], order: Sequence[str]) -> Dag:
    """`order` may also hold cells that run nothing, such as prose."""
    place = {cell: index for index, cell in enumerate(order)}
    edges = dict.fromkeys(
        Edge(source, verdict.node.id, label(name))
        for verdict in verdicts
        for name, source in sorted(
            verdict.inputs.items(), key=lambda i: (place.get(i[1], -1), i[0])
        )
    )
    readers, writers = {edge.to_cell_id for edge in edges}, {edge.from_cell_id for edge in edges}
    return Dag(
        list(edges),
        [cell for cell in order if cell not in readers],
        [cell for cell in order if cell not in writers],
        order,
        {name: verdict.node.id for verdict in verdicts for name in defined_by(verdict)},
    )


def same_links(old: CellValidity, new: CellValidity) -> bool:
    """Whether one can take the other's place and leave the graph as it is, as after most edits."""
    return old.inputs == new.inputs and defined_by(old) == defined_by(new)


def defined_by(verdict: CellValidity) -> list[str]:
    analysis, trace = verdict.node.analysis, verdict.trace
    names = analysis.binds
    if trace:  # Only running it shows what a star import or a function with `global` binds.
        names = names.union(trace.writes.keys() - trace.reads.keys()).difference(trace.deleted)
    return sorted([name for name in names if name[0] != "@"])


def in_running_order(nodes: Sequence[Node]) -> Sequence[Node]:
    """Notebook order, but with a cell held back until those it is `@after`. Raises CycleError."""
    if not any(node.after for node in nodes):
        return nodes
    positions = {node.id: index for index, node in enumerate(nodes)}
    if all(positions.get(a, -1) < i for i, node in enumerate(nodes) for a in node.after):
        return nodes
    sorter = graphlib.TopologicalSorter(dict(_predecessors(nodes, positions)))
    sorter.prepare()
    free: list[int] = []
    ordered = []
    while sorter.is_active():
        for cell in sorter.get_ready():
            heapq.heappush(free, positions[cell])
        ordered.append(nodes[heapq.heappop(free)])
        sorter.done(ordered[-1].id)
    return ordered


def _predecessors(
    nodes: Sequence[Node], positions: Mapping[str, int]
) -> Iterable[tuple[str, set[str]]]:
    """Cells that write a name keep their order with all others that use it."""
    writer: dict[str, str] = {}
    readers: dict[str, set[str]] = {}
    for node in nodes:
        written = node.analysis.binds | node.analysis.mutates
        before = {writer[name] for name in written.union(node.analysis.reads) if name in writer}
        for name in written:
            before |= readers.pop(name, set())
            writer[name] = node.id
        for name in node.analysis.reads.keys() - written:
            readers.setdefault(name, set()).add(node.id)
        yield node.id, before.union(cell for cell in node.after if cell in positions)
