"""The whole notebook's snapshot, the parts of it that replies repeat, and reports on runs."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import asdict

from strata.cache.store import artifact_uri
from strata.cache.trace import AliasGroup
from strata.kernels.display_views import item_bytes
from strata.notebook.diagnostics import notebook_warnings
from strata.notebook.errors import NotebookError, NotFound
from strata.notebook.git import last_update
from strata.notebook.protocol import state as wire
from strata.notebook.protocol.cells import CellView
from strata.notebook.secrets import MASK, hide_in_catalogs, masked
from strata.session.queue import RunRequest
from strata.session.secrets import mask_specs, mask_table
from strata.session.session import Session
from strata.session.views.cells import CellViews, GraphView, annotations_view, widget_view
from strata.session.views.results import OutputUrl, ResultViews

if TYPE_CHECKING:
    from strata.notebook import ws_payloads as payloads
    from strata.notebook.protocol.replies import IterationsReply
    from strata.session.views.environment import EnvironmentViews


class Views:
    """A session in the protocol's terms. Keep one for each session, since it caches.

    The `..._fields` methods return keyword arguments for the replies that share them. A model
    that only some commands need is imported where it is used, as defining one takes a while.
    """

    def __init__(self, session: Session, output_url: OutputUrl | None = None) -> None:
        self._session = session
        self._graph: GraphView | None = None
        self.results = ResultViews(session, output_url)
        self._cells = CellViews(session, self.results)

    @cached_property
    def environment(self) -> EnvironmentViews:
        from strata.session.views.environment import EnvironmentViews

        return EnvironmentViews(self._session)

    @property
    def graph(self) -> GraphView:
        dag = self._session.runner.dag()
        if self._graph is None or (dag is not self._graph.dag and dag != self._graph.dag):
            self._graph = GraphView(dag, self._graph)
        self._graph.dag = dag  # So that an equal one is compared only once.
        return self._graph

    def dag(self) -> wire.DagView:
        graph = self.graph
        producers = dict(graph.dag.variable_producer)
        return wire.DagView(**graph.fields, variable_producer=producers, error=graph.dag.error)

    def cells(self) -> list[CellView]:
        return self._cells.views(self._session.notebook.cells, self.graph)

    def cell(self, cell_id: str) -> CellView:
        return self._cells.views([self._session.notebook.cell(cell_id)], self.graph)[0]

    def state(self) -> payloads.NotebookStatePayload:
        from strata.notebook import ws_payloads as payloads

        return payloads.NotebookStatePayload(
            **self.state_fields(), dag=wire.Graph(**self.graph.fields)
        )

    def dag_update(
        self, edited: Sequence[str] = (), with_source: bool = False
    ) -> payloads.DagUpdatePayload:
        from strata.notebook import ws_payloads as payloads

        notebook, graph = self._session.notebook, self.graph
        cells = self._cells.outlines(graph, edited)
        for index in map(notebook.positions.__getitem__, edited):
            cell = notebook.cells[index]
            details = {
                "language": cell.language,
                "annotations": annotations_view(cell),
                "widget": widget_view(self._session, cell),
                "parameters": self._session.parameter_form.fields(cell),
                "source": cell.source if with_source else None,
            }
            cells[index] = cells[index].model_copy(update=details)
        return payloads.DagUpdatePayload(
            **graph.fields, variant_groups=self.variant_groups(), cells=cells
        )

    async def output_item(
        self, cell_id: str, index: int, mime: str | None = None
    ) -> tuple[bytes, str, int]:
        """A display's bytes, their type, and its index counted from the start."""
        result = self._session.runner.state(self._session.document.find_cell(cell_id).id).result
        displays = result.displays if result else []
        if not -len(displays) <= index < len(displays):
            hint = "the first is number 0" if result else "run it first"
            raise NotFound(f"cell {cell_id} has {len(displays)} outputs; {hint}")
        return *await asyncio.to_thread(item_bytes, displays[index], mime), index % len(displays)

    def variant_groups(self) -> list[wire.VariantGroupView]:
        return [
            wire.VariantGroupView(
                group=group.group,
                active_name=group.active_name,
                active_cell_id=group.active_cell_id,
                mode="sweep" if group.mode == "sweep" else "switch",
                members=[
                    wire.VariantMember(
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
            "env": masked(secrets.env(manifest), secrets.hidden(manifest)),
            "secret_env": manifest.secret_env,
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
                wire.MalformedConnectionView(
                    name=bad.name, body=mask_table(bad.body), error=bad.error
                )
                for bad in manifest.malformed_connections
            ],
        }

    def diagnostic_fields(self) -> dict[str, Any]:
        session = self._session
        faults = [session.document.fault] if session.document.fault else []
        faults += notebook_warnings(session.notebook)
        if error := self.graph.dag.error:
            faults.append(NotebookError(error))
        diagnostics = []
        for fault in faults:
            file = os.path.relpath(
                fault.file or session.notebook.storage.settings_file, session.folder
            )
            diagnostics.append(
                wire.FileDiagnostic(file=file, line=fault.line, message=fault.message)
            )
        return {"diagnostics": diagnostics, "unlisted_files": session.document.unlisted_files}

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
            "updated_at": last_update(self._session.path, manifest.updated_at),
            "workers": mask_specs(manifest.workers),
            "mounts": mask_specs(manifest.mounts),
            "catalogs": hide_in_catalogs(manifest.catalogs, MASK),
            "r": manifest.r,
            "variant_groups": self.variant_groups(),
            "variant_active_selections": {g.group: g.active for g in manifest.variant_groups},
            "variant_modes": {g.group: g.mode for g in manifest.variant_groups},
            "running_cell_ids": run.cell_ids if run else None,
            "run_queue": self.run_queue(),
            "cells": self.cells(),
        }

    def run_queue(self) -> wire.RunQueueView:
        queue, run = self._session.queue, self._session.runs.current
        ending = None
        if last := queue.last_ending:
            fields: dict[str, Any] = asdict(last) | {"not_run": list(map(_queued, last.not_run))}
            ending = wire.RunEnding(**fields)
        return wire.RunQueueView(
            current=_queued(queue.current.request) if queue.current else None,
            waiting=[_queued(each.request) for each in queue.waiting],
            is_stopping=bool(run and run.cancelled),
            last_ending=ending,
        )

    def ai(self) -> dict[str, Any]:
        return mask_table(self._session.notebook.manifest.ai)

    def estimate_ms(self, cell_ids: Iterable[str]) -> int:
        """What these cells took when they last ran. One that never ran counts for nothing."""
        results = (self._session.runner.state(cell_id).result for cell_id in cell_ids)
        return round(sum(result.compute_ms for result in results if result))

    def impact_preview(self, cell_id: str) -> payloads.ImpactPreviewPayload:
        from strata.notebook import ws_payloads as payloads

        runner, name = self._session.runner, self.results.cell_name
        plan = runner.planner.plan(self._session.document.find_cell(cell_id).id)
        upstream = []
        for step in plan:
            reason: Literal["target", "stale", "missing"] = "target"
            if step != cell_id:
                reason = "stale" if runner.state(step).result else "missing"
            ms = self.estimate_ms([step])
            upstream.append(
                payloads.UpstreamImpact(
                    cell_id=step, cell_name=name(step), reason=reason, estimated_ms=ms
                )
            )
        return payloads.ImpactPreviewPayload(
            target_cell_id=cell_id,
            estimated_ms=self.estimate_ms(plan),
            upstream=upstream if len(plan) > 1 else [],
            downstream=[
                payloads.DownstreamImpact(
                    cell_id=below, cell_name=name(below), current_status="ready"
                )
                for below in runner.planner.descendants(cell_id)
                if runner.state(below).status == "ready"
            ],
        )

    def profiling_summary(self) -> payloads.ProfilingSummaryPayload:
        from strata.notebook import ws_payloads as payloads

        stats = self._session.runs.stats
        return payloads.ProfilingSummaryPayload(
            total_execution_ms=round(stats.spent_ms),
            cache_hits=stats.hits,
            cache_misses=stats.misses,
            cache_savings_ms=round(stats.saved_ms),
            total_artifact_bytes=self._session.runner.store.size(),
            cell_profiles=[
                payloads.CellProfile(
                    cell_id=cell.id,
                    cell_name=self.results.cell_name(cell.id),
                    status=cell.status,
                    duration_ms=round(cell.duration_ms or 0),
                    cache_hit=cell.cache_hit,
                    artifact_uri=cell.artifact_uri,
                    execution_count=stats.executions[cell.id],
                )
                for cell in self.cells()
            ],
        )

    def iterations(self, cell_id: str, variable: str | None, last: int = 0) -> IterationsReply:
        """The passes of a loop's last run in which a variable, by default the carry, was stored."""
        from strata.notebook.protocol.replies import Iteration, IterationsReply
        from strata.session.views.values import loop_ending, pass_view

        loop = self._session.document.find_cell(cell_id).annotations.loop
        variable = variable or (loop.carry if loop else None)
        found, runner = [], self._session.runner
        passes = runner.stored_runs.passes(cell_id, variable, last) if loop and variable else []
        for each in passes:
            if each.group and each.group.stored is not None:
                notes = each.trace.notes if loop and variable == loop.carry else {}
                artifact_id = notes.get("table") or each.group.hashes[variable or ""]
                found.append(
                    Iteration(
                        iteration=each.number,
                        artifact_uri=artifact_uri(artifact_id),
                        artifact_id=artifact_id,
                        version=1,
                        content_type=notes.get("content_type") or "pickle/object",
                        byte_size=_size(self._session, each.group),
                        row_count=notes.get("rows"),
                        created_at=each.trace.created,
                    )
                )
        reply = IterationsReply(cell_id=cell_id, variable=variable, iterations=found)
        if loop and (run := runner.stored_runs.last_run(cell_id)) and "passes" in run.notes:
            reply.count, reply.ending = len(run.notes["passes"]), loop_ending(run, loop.max_iter)
            redactor = self._session.runner.redactor
            reply.passes = [pass_view(each, loop.carry, redactor) for each in passes]
        return reply


def _queued(request: RunRequest) -> wire.QueuedRun:
    return wire.QueuedRun(
        request_id=request.id, kind=request.kind, cell_id=request.cell_id, owner=request.owner
    )


def _size(session: Session, group: AliasGroup) -> int:
    size = len((group.stored or {}).get("inline", "").rstrip("=")) * 3 // 4
    return size + sum(session.runner.store.blobs.size(blob) or 0 for blob in group.blobs)
