"""The run that the app view offers: it brings all that the app shows up to date."""

from __future__ import annotations

from strata.scheduler.runner import Results, Runner
from strata.session.runs import Run
from strata.session.session import Session
from strata_kernel.common.widget_views import VIEW_MIME, shown_model


def start_app_update(session: Session, rerun: str | None = None) -> Run:
    """Run the app's cells that are not ready, or whose widgets have lost their kernel, and `rerun`.

    A hidden cell runs only if one of those needs it. As with Run All, replays are approved.
    """
    runs, runner = session.runs, session.runner
    runs.prepare()
    cells = session.notebook.cells
    shown = [c.id for c in cells if c.active and c.source.strip() and not c.annotations.app_hidden]

    def is_ready(cell_id: str) -> bool:
        return runner.state(cell_id).status == "ready"

    def is_due(cell_id: str) -> bool:
        return cell_id == rerun or not is_ready(cell_id) or _has_lost_widgets(runner, cell_id)

    async def work() -> Results:
        results: Results = {}
        for cell_id in shown:
            positions, ask = session.notebook.positions, runs.request_input_from_app
            if run.cancelled or cell_id not in positions or not is_due(cell_id):
                continue
            failed = {other for other, result in results.items() if result.outcome != "ok"}
            if not failed.isdisjoint(runner.planner.plan(cell_id)):
                continue
            if not is_ready(cell_id):
                results |= await runner.run(cell_id, "normal", ask, positions)
            # A cache hit brings no widget back to life.
            has_run = cell_id in results and not results[cell_id].cache_hit
            if not (run.cancelled or has_run) and is_ready(cell_id) and is_due(cell_id):
                results |= await runner.run(cell_id, "rerun", ask, positions)
        return results

    run = runs.start_custom(None, work, list(filter(is_due, shown)))
    return run


def _has_lost_widgets(runner: Runner, cell_id: str) -> bool:
    """Progress bars do not count: nobody can operate them."""
    state = runner.state(cell_id)
    displays = state.result.displays if state.result and state.status == "ready" else ()
    models = (shown_model(each["data"]) for each in displays if VIEW_MIME not in each["metadata"])
    kernels = runner.all_kernels
    return any(model and all(model not in k.comms.models for k in kernels) for model in models)
