"""Reports on runs: what one would take, what past ones cost, and a loop's stored passes."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

from strata.cache.trace import AliasGroup
from strata.notebook.files import artifact_uri
from strata.notebook.protocol.replies import Iteration, IterationsReply
from strata.notebook.ws_payloads import (
    CellProfile,
    DownstreamImpact,
    ImpactPreviewPayload,
    ProfilingSummaryPayload,
    UpstreamImpact,
)
from strata.session.session import Session
from strata.session.views.notebook import Views


def estimate_ms(session: Session, cell_ids: Iterable[str]) -> int:
    """What these cells took when they last ran. One that never ran counts for nothing."""
    results = (session.runner.state(cell_id).result for cell_id in cell_ids)
    return round(sum(result.compute_ms for result in results if result))


def impact_preview(session: Session, views: Views, cell_id: str) -> ImpactPreviewPayload:
    runner, name = session.runner, views.results.cell_name
    plan = runner.plan(session.document.find_cell(cell_id).id)
    upstream = []
    for step in plan:
        reason: Literal["target", "stale", "missing"] = "target"
        if step != cell_id:
            reason = "stale" if runner.state(step).result else "missing"
        ms = estimate_ms(session, [step])
        upstream.append(
            UpstreamImpact(cell_id=step, cell_name=name(step), reason=reason, estimated_ms=ms)
        )
    return ImpactPreviewPayload(
        target_cell_id=cell_id,
        estimated_ms=estimate_ms(session, plan),
        upstream=upstream if len(plan) > 1 else [],
        downstream=[
            DownstreamImpact(cell_id=below, cell_name=name(below), current_status="ready")
            for below in runner.descendants(cell_id)
            if runner.state(below).status == "ready"
        ],
    )


def profiling_summary(session: Session, views: Views) -> ProfilingSummaryPayload:
    stats = session.runs.stats
    return ProfilingSummaryPayload(
        total_execution_ms=round(stats.spent_ms),
        cache_hits=stats.hits,
        cache_misses=stats.misses,
        cache_savings_ms=round(stats.saved_ms),
        total_artifact_bytes=session.runner.store.size(),
        cell_profiles=[
            CellProfile(
                cell_id=cell.id,
                cell_name=views.results.cell_name(cell.id),
                status=cell.status,
                duration_ms=round(cell.duration_ms or 0),
                cache_hit=cell.cache_hit,
                artifact_uri=cell.artifact_uri,
                execution_count=stats.executions[cell.id],
            )
            for cell in views.cells()
        ],
    )


def iterations(session: Session, cell_id: str, variable: str | None) -> IterationsReply:
    """The passes of a loop's last run in which a variable, by default the carry, was stored."""
    loop = session.document.find_cell(cell_id).annotations.loop
    variable = variable or (loop.carry if loop else None)
    found = []
    for each in session.runner.passes(cell_id, variable) if loop and variable else ():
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
                    byte_size=_size(session, each.group),
                    row_count=notes.get("rows"),
                    created_at=each.trace.created,
                )
            )
    return IterationsReply(cell_id=cell_id, variable=variable, iterations=found)


def _size(session: Session, group: AliasGroup) -> int:
    size = len((group.stored or {}).get("inline", "").rstrip("=")) * 3 // 4
    for blob in group.blobs:
        with suppress(OSError):
            size += session.runner.store.blobs.path(blob).stat().st_size
    return size
