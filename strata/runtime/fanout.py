"""`@per_variant` cells: one order for each variant, in the state that the variant left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from strata.graph import sweeps
from strata.graph.node import Sweep
from strata.graph.state import Changes, State
from strata.graph.survey import Survey
from strata.graph.trace import Trace
from strata.runtime.events import Failure, RunEvent
from strata.runtime.execution import Execution, Outcome
from strata.runtime.host import CANCELLED
from strata.runtime.outputs import Collector
from strata.runtime.series import Series, failure_of


async def fan_out(execution: Execution, sweep: Sweep) -> Outcome:
    """A variant that fails is left out, and the cell fails only if all do."""
    step, survey, collector = execution.step, execution.bench.survey, execution.collector
    series, swept = Series(execution), _swept_above(survey, step.cell.id, sweep.group)
    read = [swept[name] for name in series.start.reach(step.node.facts)[0] if name in swept]
    variants = [v for v in sweep.variants if not read or any(v in parts for parts in read)]
    changed: set[str] = set()
    failures: list[Failure] = []
    for variant in variants:
        if execution.host.stopped == CANCELLED or not execution.is_current:
            return series.trace(CANCELLED, {})
        collector.take("stream", {"name": "stdout", "text": f"[{variant}]\n"}, {}, ())
        own = Collector(step.cell.id, _ignore)
        own.follow_with(collector, results_as="display_data")
        state = _state_of(variant, swept, series.start)
        outcome = await execution.carry_out(own, state=state, variant=variant)
        if isinstance(outcome, str):
            collector.clear()
            return outcome
        series.add(replace(outcome, groups=(), mutated=()) if outcome.failure else outcome)
        changed.update(outcome.notes.get("changed", ()))
        if outcome.cancelled:
            return series.trace(CANCELLED, {})
        report_variant(execution, outcome, variant, variants)
        if failure := failure_of(outcome):
            failures.append(failure)
            text = f"Variant {variant} failed: {failure.message}\n"
            collector.take("stream", {"name": "stderr", "text": text}, {}, ())
    if len(failures) == len(variants):
        return series.trace(failures[0], {})
    return series.trace(None, {"changed": sorted(changed)}, "a variant failed" if failures else "")


def report_variant(
    execution: Execution, trace: Trace, variant: str, variants: Sequence[str]
) -> None:
    from strata.notebook.ws_payloads import CellVariantProgressPayload

    execution.collector.emit(
        CellVariantProgressPayload(
            cell_id=trace.cell,
            variant=variant,
            index=variants.index(variant),
            total=len(variants),
            success=not trace.failure,
            duration_ms=round(trace.duration_ms),
            error=trace.failure["message"] if trace.failure else None,
        )
    )


def _swept_above(survey: Survey, cell: str, group: str) -> sweeps.Gathered:
    """The variables that still stand for the group's values."""
    swept: dict[str, dict[str, str]] = {}
    for node in survey.nodes[: survey.positions[cell]]:
        gathered = survey.verdict(node.id).gathered
        for name in gathered if node.sweep else node.facts.binds:
            swept.pop(name, None)
        if node.sweep and node.sweep.group == group:
            swept.update({name: dict(parts) for name, parts in gathered.items()})
    return swept


def _state_of(variant: str, swept: sweeps.Gathered, start: State) -> State:
    state, changes = start.copy(), Changes()
    for name, parts in swept.items():
        value = start.value(parts[variant]) if variant in parts else None
        changes.values[name] = value and sweeps.alias(name, parts[variant], value)
    state.apply(changes)
    return state


def _ignore(event: RunEvent) -> None:
    pass
