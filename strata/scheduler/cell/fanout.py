"""`@per_variant` cells: one order for each variant, in the state that the variant left."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from strata.cache import sweeps
from strata.cache.node import Sweep
from strata.cache.state import Changes, State
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.kernels.executor import CANCELLED
from strata.kernels.outputs import Failure, OutputCollector
from strata.scheduler.cell.execution import Execution, Outcome
from strata.scheduler.cell.series import Series, failure_of
from strata.scheduler.cell.spread import Spread
from strata.scheduler.reuse import is_reusable
from strata.scheduler.steps import VARIANTS
from strata_kernel.common.records import digest


async def fan_out(execution: Execution, sweep: Sweep) -> Outcome:
    """A variant that fails is left out, and the cell fails only if all do."""
    step, survey, collector = execution.step, execution.bench.survey, execution.collector
    series, swept = Series(execution), _swept_above(survey, step.cell.id, sweep.group)
    read = [swept[name] for name in series.start.reach(step.node.analysis)[0] if name in swept]
    variants = [v for v in sweep.variants if not read or any(v in parts for parts in read)]
    changed: set[str] = set()
    failures: list[Failure] = []

    async def run(where: Execution, variant: str) -> Outcome:
        return await _run_variant(where, variant, _state_of(variant, swept, series.start))

    async with Spread(execution, variants, run) as spread:
        for variant in variants:
            await spread.claim(variant)
            if execution.host.stopped == CANCELLED or not execution.is_current:
                return series.trace(CANCELLED, {})
            outcome = await run(execution, variant)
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


async def _run_variant(execution: Execution, variant: str, state: State) -> Outcome:
    bench, step = execution.bench, execution.step
    context = {name: each for name, each in step.node.context.items() if name != VARIANTS}
    key = digest(step.cell.id, step.node.source, context, variant)
    candidates = [execution.parts[key]] if key in execution.parts else []
    if execution.may_reuse:  # Not one that wrote a file, which another variant may also write.
        stored = (trace for trace in bench.ledger.traces(key) if not trace.files_written)
        candidates += (trace for trace in stored if is_reusable(step, trace, bench.since))
    shown = _Headed(execution.collector, variant)
    for trace in candidates:
        if bench.survey.holds(replace(trace, key=step.node.key, files_written={}), state):
            for output in trace.outputs:
                shown.take(output["output_type"], output, {}, ())
            return trace
    outcome = await execution.carry_out(shown, state=state, variant=variant)
    if isinstance(outcome, Trace):
        outcome = execution.parts[key] = replace(outcome, key=key, source="")
        if not outcome.failure:
            bench.keep(outcome)
    return outcome


class _Headed(OutputCollector):
    """One variant's outputs, which also go to the cell's own under the variant's name."""

    def __init__(self, cell: OutputCollector, variant: str) -> None:
        super().__init__("", lambda event: None)
        self._cell, self._heading = cell, f"[{variant}]\n"
        self.follow_with(cell, results_as="display_data")

    def take(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: Sequence[bytes]
    ) -> None:
        if self._heading and kind in ("stream", "display_data", "execute_result"):
            self._cell.take("stream", {"name": "stdout", "text": self._heading}, {}, ())
            self._heading = ""
        super().take(kind, content, metadata, buffers)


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


def _swept_above(survey: CacheValidator, cell: str, group: str) -> sweeps.Gathered:
    """The variables that still stand for the group's values."""
    swept: dict[str, dict[str, str]] = {}
    for node in survey.nodes[: survey.positions[cell]]:
        gathered = survey.verdict(node.id).gathered
        for name in gathered if node.sweep else node.analysis.binds:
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
