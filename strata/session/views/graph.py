"""The runner's DAG as the protocol's, with each cell's neighbours."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from strata.notebook.protocol.state import DagView, Edge

if TYPE_CHECKING:
    from strata.cache.dag import Dag


class GraphView:
    """Made again only when the DAG changes, which most edits leave alone."""

    def __init__(self, dag: Dag) -> None:
        self.dag = dag
        upstream: defaultdict[str, dict[str, None]] = defaultdict(dict)
        downstream: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for start, end, _ in dag.edges:
            upstream[end][start] = downstream[start][end] = None
        leaves = set(dag.leaves)
        self._links = {
            cell_id: (tuple(upstream[cell_id]), tuple(downstream[cell_id]), cell_id in leaves)
            for cell_id in dag.topological_order
        }
        self.fields: dict[str, Any] = {
            "edges": [
                Edge(from_cell_id=a, to_cell_id=b, variable=name) for a, b, name in dag.edges
            ],
            "roots": dag.roots,
            "leaves": dag.leaves,
            "topological_order": dag.topological_order,
        }

    def links(self, cell_id: str) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
        """The cells directly above and below, and whether it is a leaf."""
        return self._links.get(cell_id, ((), (), False))

    def view(self) -> DagView:
        producers = dict(self.dag.variable_producer)
        return DagView(**self.fields, variable_producer=producers, error=self.dag.error)
