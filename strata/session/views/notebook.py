"""The whole notebook's snapshot, and the parts of it that replies repeat."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from strata.notebook import files
from strata.notebook.diagnostics import notebook_warnings
from strata.notebook.errors import NotebookError, NotFound
from strata.notebook.protocol.cells import CellView
from strata.notebook.protocol.state import (
    DagView,
    FileDiagnostic,
    Graph,
    MalformedConnectionView,
    VariantGroupView,
    VariantMember,
)
from strata.notebook.secrets import masked
from strata.notebook.ws_payloads import DagUpdatePayload, NotebookStatePayload
from strata.session.secrets import mask_specs, mask_table
from strata.session.session import Session
from strata.session.views.cells import CellViews, GraphView, annotations_view, widget_view
from strata.session.views.environment import EnvironmentViews
from strata.session.views.results import OutputUrl, ResultViews, item_bytes


class Views:
    """A session in the protocol's terms. Keep one for each session, since it caches.

    The `..._fields` methods return keyword arguments for the replies that share them.
    """

    def __init__(self, session: Session, output_url: OutputUrl | None = None) -> None:
        self._session = session
        self._graph: GraphView | None = None
        self.results = ResultViews(session.document, session.runner, output_url)
        self._cells = CellViews(session, self.results)
        self.environment = EnvironmentViews(session)

    @property
    def graph(self) -> GraphView:
        dag = self._session.runner.dag()
        if self._graph is None or (dag is not self._graph.dag and dag != self._graph.dag):
            self._graph = GraphView(dag)
        return self._graph

    def dag(self) -> DagView:
        return self.graph.view()

    def cells(self) -> list[CellView]:
        return self._cells.views(self.graph)

    def cell(self, cell_id: str) -> CellView:
        return self._cells.view(self._session.notebook.cell(cell_id), self.graph)

    def state(self) -> NotebookStatePayload:
        return NotebookStatePayload(**self.state_fields(), dag=Graph(**self.graph.fields))

    def dag_update(self, edited: Sequence[str] = (), with_source: bool = False) -> DagUpdatePayload:
        notebook, graph = self._session.notebook, self.graph
        cells = self._cells.outlines(graph, edited)
        for index in map(notebook.positions.__getitem__, edited):
            cell = notebook.cells[index]
            details = {
                "language": cell.language,
                "annotations": annotations_view(cell),
                "widget": widget_view(self._session, cell),
                "source": cell.source if with_source else None,
            }
            cells[index] = cells[index].model_copy(update=details)
        return DagUpdatePayload(**graph.fields, variant_groups=self.variant_groups(), cells=cells)

    def output_item(
        self, cell_id: str, index: int, mime: str | None = None
    ) -> tuple[bytes, str, int]:
        """A display's bytes, their type, and its index counted from the start."""
        result = self._session.runner.state(self._session.document.find_cell(cell_id).id).result
        displays = result.displays if result else []
        if not -len(displays) <= index < len(displays):
            raise NotFound(f"cell {cell_id} has {len(displays)} outputs")
        return *item_bytes(displays[index], mime), index % len(displays)

    def variant_groups(self) -> list[VariantGroupView]:
        return [
            VariantGroupView(
                group=group.group,
                active_name=group.active_name,
                active_cell_id=group.active_cell_id,
                mode="sweep" if group.mode == "sweep" else "switch",
                members=[
                    VariantMember(
                        cell_id=cell_id, name=name, is_active=cell_id == group.active_cell_id
                    )
                    for cell_id, name in group.members.items()
                ],
            )
            for group in self._session.notebook.variants.values()
        ]

    def env_fields(self) -> dict[str, Any]:
        secrets, manifest = self._session.secrets, self._session.notebook.manifest
        return {
            "env": masked(secrets.env(manifest), secrets.fetched_in_use(manifest)),
            "env_sources": secrets.sources(manifest),
            "env_session_only": secrets.session_only(manifest),
            "env_fetch_error": secrets.fetch_error,
            "env_fetched_at": secrets.fetched_at,
            "secret_manager_config": manifest.secret_manager,
        }

    def connection_fields(self) -> dict[str, Any]:
        manifest = self._session.notebook.manifest
        return {
            "connections": mask_specs(manifest.connections),
            "malformed_connections": [
                MalformedConnectionView(name=bad.name, body=mask_table(bad.body), error=bad.error)
                for bad in manifest.malformed_connections
            ],
        }

    def diagnostic_fields(self) -> dict[str, Any]:
        session = self._session
        faults = [session.document.fault] if session.document.fault else []
        faults += notebook_warnings(session.notebook)
        if error := self.graph.dag.error:
            faults.append(NotebookError(error))
        return {
            "diagnostics": [
                FileDiagnostic(
                    file=os.path.relpath(fault.file, session.path)
                    if fault.file
                    else files.MANIFEST,
                    line=fault.line,
                    message=fault.message,
                )
                for fault in faults
            ],
            "unlisted_files": session.document.unlisted_files,
        }

    def state_fields(self) -> dict[str, Any]:
        manifest, run = self._session.notebook.manifest, self._session.runs.current
        return {
            **self.env_fields(),
            **self.connection_fields(),
            **self.diagnostic_fields(),
            **self.environment.status(),
            "id": manifest.notebook_id,
            "name": manifest.name,
            "worker": manifest.worker,
            "timeout": manifest.timeout,
            "kernel": mask_table(manifest.kernel),
            "working_dir": manifest.working_dir,
            "run_on_save": manifest.run_on_save,
            "ai": self.ai(),
            "created_at": manifest.created_at,
            "updated_at": manifest.updated_at,
            "workers": mask_specs(manifest.workers),
            "mounts": mask_specs(manifest.mounts),
            "catalogs": mask_table(manifest.catalogs),
            "r": manifest.r,
            "variant_groups": self.variant_groups(),
            "variant_active_selections": {g.group: g.active for g in manifest.variant_groups},
            "variant_modes": {g.group: g.mode for g in manifest.variant_groups},
            "running_cell_ids": run.cell_ids if run else None,
            "cells": self.cells(),
        }

    def ai(self) -> dict[str, Any]:
        return mask_table(self._session.notebook.manifest.ai)
