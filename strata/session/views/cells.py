"""Each cell's view, made again only when something that it shows has changed."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from strata.cache.dag import Dag
from strata.cache.trace import Failure
from strata.languages import widget
from strata.notebook.annotations import Table
from strata.notebook.attachments import data_urls
from strata.notebook.diagnostics import cell_diagnostics
from strata.notebook.document import Cell, Notebook
from strata.notebook.models import PARAMETERS
from strata.notebook.protocol import cells as wire
from strata.notebook.protocol.state import Edge
from strata.notebook.secrets import masked
from strata.scheduler.statuses import CellState
from strata.session.cell_tests import CellTests
from strata.session.controls import LANGUAGE
from strata.session.secrets import mask_specs
from strata.session.session import Session
from strata.session.views.results import ResultViews, staleness_reasons, stop_fields

Key = tuple[Any, ...]
"""All that a view was made from. Comparing tuples tries identity first, so a hit is quick."""


class GraphView:
    """The runner's DAG in the protocol's terms, with each cell's neighbours."""

    def __init__(self, dag: Dag, previous: GraphView | None = None) -> None:
        self.dag = dag
        known = previous._edges if previous else {}
        self._edges: dict[tuple[str, str, str], Edge] = {
            edge: known.get(edge) or Edge(**edge._asdict()) for edge in dag.edges
        }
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
            "edges": list(self._edges.values()),
            "roots": dag.roots,
            "leaves": dag.leaves,
            "topological_order": dag.topological_order,
        }

    def links(self, cell_id: str) -> tuple[tuple[str, ...], tuple[str, ...], bool]:
        """The cells directly above and below, and whether it is a leaf."""
        return self._links.get(cell_id, ((), (), False))


class _CachedOutline(Struct):
    """A cached outline, and what it was made from."""

    key: Key
    outline: wire.DagCell
    cell: Cell | None  # None if the outline depends on other cells.
    state: CellState
    graph: GraphView


class CellViews:
    """A cache of each cell's view and outline."""

    def __init__(self, session: Session, results: ResultViews) -> None:
        self._session = session
        self._results = results
        self._outlines: dict[str, _CachedOutline] = {}
        self._views: dict[str, tuple[Key, wire.CellView]] = {}
        self._manifest = session.notebook.manifest
        self._shadows: tuple[Notebook | None, dict[str, list[str]]] = None, {}

    def outlines(self, graph: GraphView, edited: Collection[str]) -> list[wire.DagCell]:
        """Every edit asks for these, so a cell that it has left alone costs a few comparisons."""
        self._forget_old_manifest()
        cells, states = self._session.notebook.cells, self._session.runner.states()
        outlines = []
        for cell, state in zip(cells, states, strict=True):
            cached = None if cell.id in edited else self._outlines.get(cell.id)
            if cached and cached.cell is cell and cached.state is state and cached.graph is graph:
                outlines.append(cached.outline)
            else:
                outlines.append(self._outline(cell, state, graph))
        return outlines

    def views(self, cells: Sequence[Cell], graph: GraphView) -> list[wire.CellView]:
        self._forget_old_manifest()
        session = self._session
        env = session.secrets.env(session.notebook.manifest)
        hidden = session.secrets.hidden(session.notebook.manifest)
        shadows = self._shadow_warnings()
        tests = session.feature(CellTests)
        digests = session.notebook.storage.output_digests
        views = []
        for cell, state in zip(cells, self._states(cells), strict=True):
            outline, shadowed = self._outline(cell, state, graph), shadows.get(cell.id, [])
            tested = tests.last_result(cell, state)
            saved = None if state.result else digests.get(cell.id)
            key = (outline, cell, state, shadowed, env, tested, saved)
            cached = self._views.get(cell.id)
            if cached is None or cached[0] != key:
                cached = key, self._view(cell, state, outline, shadowed, env, hidden)
                cached[1].test_result, cached[1].saved_outputs = tested, saved
                has_controls = cell.language == "widget" or PARAMETERS in cell.tags
                if state.status != "running" and not has_controls:
                    self._views[cell.id] = cached
            views.append(cached[1])
        return views

    def _states(self, cells: Sequence[Cell]) -> list[CellState]:
        runner = self._session.runner
        if cells is self._session.notebook.cells and not self._session.runs.current:
            return runner.states()
        return [runner.state(cell.id) for cell in cells]

    def _shadow_warnings(self) -> dict[str, list[str]]:
        """For each cell, the names that it binds afresh over an earlier cell's."""
        notebook = self._session.notebook
        if self._shadows[0] is not notebook:
            warnings: dict[str, list[str]] = {}
            binders: dict[str, str] = {}
            for cell, state in zip(notebook.cells, self._states(notebook.cells), strict=True):
                is_variant = bool(cell.annotations.variant)
                for name in state.defines if cell.active else ():
                    if name in binders and name not in state.references and not is_variant:
                        warning = f"{name} hides the {name} of cell {binders[name]} from here on"
                        warnings.setdefault(cell.id, []).append(warning)
                    binders[name] = cell.id
            self._shadows = notebook, warnings
        return self._shadows[1]

    def _forget_old_manifest(self) -> None:
        """Of a manifest, a cell's view shows its own entry and the notebook's settings."""
        old, notebook = self._manifest, self._session.notebook
        self._manifest = notebook.manifest
        if old is not notebook.manifest:
            same = old.cell_settings() == notebook.manifest.cell_settings()
            kept = notebook.positions if same else {}
            self._outlines = {key: each for key, each in self._outlines.items() if key in kept}
            self._views = {key: each for key, each in self._views.items() if key in kept}

    def _outline(self, cell: Cell, state: CellState, graph: GraphView) -> wire.DagCell:
        declared = cell.annotations
        # These annotations' diagnostics depend on other cells.
        is_relative = declared.after or declared.loop or declared.variant or declared.per_variant
        links, author = graph.links(cell.id), self._session.cells.updated_by(cell)
        analysis = (state.defines, state.references, state.exports, state.diagnostics)
        key = (cell, analysis, links, author)
        cached = self._outlines.get(cell.id)
        if cached and not is_relative and cached.key == key:
            cached.cell, cached.state, cached.graph = cell, state, graph
            return cached.outline
        runner, notebook = self._session.runner, self._session.notebook
        diagnostics = cell_diagnostics(notebook, cell, lambda other: runner.state(other).defines)
        exports = [wire.ModuleExport(name=name, kind=kind) for name, kind in state.exports.items()]
        group, variant = declared.variant or (None, None)
        outline = wire.DagCell(
            id=cell.id,
            source_hash=cell.source_hash,
            defines=list(state.defines),
            references=list(state.references),
            upstream_ids=list(links[0]),
            downstream_ids=list(links[1]),
            is_leaf=links[2],
            annotation_diagnostics=[
                wire.CellDiagnostic(**asdict(each)) for each in (*diagnostics, *state.diagnostics)
            ],
            variant_group=group,
            variant_name=variant,
            variant_active=cell.active,
            is_module_cell=bool(exports),
            module_exports=exports or None,
            created_by=cell.entry.created_by,
            updated_by=author,
        )
        made_from = None if is_relative else cell
        self._outlines[cell.id] = _CachedOutline(key, outline, made_from, state, graph)
        return outline

    def _view(
        self,
        cell: Cell,
        state: CellState,
        outline: wire.DagCell,
        shadowed: list[str],
        env: dict[str, str],
        hidden: set[str],
    ) -> wire.CellView:
        settings = self._session.notebook.settings(cell, annotations=False)
        reasons = staleness_reasons(state.status, state.causes)
        result = state.result
        return wire.CellView(
            **{name: getattr(outline, name) for name in wire.CellOutline.model_fields},
            **(self._results.cell_fields(result, _shown_failure(state)) if result else {}),
            source=cell.source,
            file=cell.file,
            location=self._session.notebook.label(cell),
            language=cell.language,
            order=cell.order,
            status=state.status,
            staleness_reasons=reasons,
            staleness=wire.Staleness(status=state.status, reasons=reasons),
            causality=self._results.causality(state.causes),
            **stop_fields(state),
            running_ms=state.began and (time.monotonic() - state.began) * 1000,
            mutation_defines=list(state.mutates),
            builtin_references=list(state.builtins),
            shadow_warnings=shadowed or None,
            worker=settings.worker,
            timeout=settings.timeout,
            env=masked(env | cell.entry.env, hidden),
            mounts=mask_specs(settings.mounts),
            worker_override=cell.entry.worker,
            timeout_override=cell.entry.timeout,
            env_overrides=masked(cell.entry.env, self._session.notebook.manifest.secret_env),
            mount_overrides=mask_specs(cell.entry.mounts),
            annotations=annotations_view(cell),
            widget=widget_view(self._session, cell),
            parameters=self._session.parameter_form.fields(cell),
            raw=cell.entry.raw or None,
            attachments=data_urls(cell.entry.attachments) or None,
            test_source=cell.test_source,
        )


def _shown_failure(state: CellState) -> Failure | None:
    """The last failure, until the source changes or a run succeeds."""
    if state.result is None or state.result.outcome != "error" or state.status == "idle":
        return None
    edited = any(cause.reason == "self" for cause in state.causes)
    return None if edited or state.status == "running" else state.result.failure


def widget_view(session: Session, cell: Cell) -> wire.Widget | None:
    if cell.language != LANGUAGE:
        return None
    controls = widget.read_controls(cell.source)[0]
    return wire.Widget(
        descriptors=[wire.WidgetDescriptor(name=name, **asdict(c)) for name, c in controls.items()],
        values=widget.current_values(controls, session.controls.chosen(cell)),
    )


def _table_view(table: Table) -> wire.TableAnnotation:
    snapshot = None if table.snapshot is None else str(table.snapshot)
    return wire.TableAnnotation(name=table.name, uri=table.uri, snapshot=snapshot)


def annotations_view(cell: Cell) -> wire.CellAnnotations:
    declared = cell.annotations
    variant = declared.variant
    return wire.CellAnnotations(
        name=declared.name,
        worker=declared.worker,
        timeout=declared.timeout,
        env=masked(declared.env),
        mounts=list(declared.mounts),
        tables=list(map(_table_view, declared.tables)),
        loop=wire.LoopAnnotation(**asdict(declared.loop)) if declared.loop else None,
        variant=wire.VariantAnnotation(group=variant[0], name=variant[1]) if variant else None,
        app_hidden=declared.app_hidden,
    )
