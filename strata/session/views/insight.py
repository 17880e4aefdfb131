"""What a run would take, and what the runs so far have cost."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from strata.notebook.ws_payloads import (
    CellProfile,
    DownstreamImpact,
    ImpactPreviewPayload,
    ProfilingSummaryPayload,
    UpstreamImpact,
)
from strata.session.views.notebook import Views

if TYPE_CHECKING:
    from strata.session.session import Session


def estimate_ms(session: Session, cell_ids: Iterable[str]) -> int:
    """What these cells took when they last ran. One that never ran counts for nothing."""
    results = (session.runner.state(cell_id).result for cell_id in cell_ids)
    return round(sum(result.compute_ms for result in results if result))


def impact_preview(session: Session, views: Views, cell_id: str) -> ImpactPreviewPayload:
    runner, name = session.runner, views.of_cells.name
    plan = runner.plan(session.cells.find(cell_id).id)
    upstream = [
        UpstreamImpact(
            cell_id=step,
            cell_name=name(step),
            reason="target"
            if step == cell_id
            else "stale"
            if runner.state(step).result
            else "missing",
            estimated_ms=estimate_ms(session, [step]),
        )
        for step in plan
    ]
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
    tally = session.runs.tally
    return ProfilingSummaryPayload(
        total_execution_ms=round(tally.spent_ms),
        cache_hits=tally.hits,
        cache_misses=tally.misses,
        cache_savings_ms=round(tally.saved_ms),
        total_artifact_bytes=session.runner.store.size(),
        cell_profiles=[
            CellProfile(
                cell_id=cell.id,
                cell_name=views.of_cells.name(cell.id),
                status=cell.status,
                duration_ms=round(cell.duration_ms or 0),
                cache_hit=cell.cache_hit,
                artifact_uri=cell.artifact_uri,
                execution_count=tally.executions[cell.id],
            )
            for cell in views.cells()
        ],
    )
