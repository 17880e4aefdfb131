"""Runs a cell in the way that it asks for: once, as a loop, or for each variant of a sweep."""

from __future__ import annotations

from msgspec.structs import replace

from strata.scheduler.cell.execution import Execution, Outcome
from strata.scheduler.cell.fanout import fan_out, report_variant
from strata.scheduler.cell.loops import run_loop

_METHODS = {"prompt": "llm", "sql": "sql", "widget": "widget"}


async def perform(execution: Execution) -> Outcome:
    execution.host.resume()
    if execution.bench.steps.mirrored:
        return await execution.bench.mirrors.around(execution, lambda: _perform(execution))
    return await _perform(execution)


async def _perform(execution: Execution) -> Outcome:
    step, sweep = execution.step, execution.step.node.sweep
    fans_out = sweep is not None and sweep.variant is None
    if step.loop:
        outcome = await run_loop(execution, step.loop)
    elif sweep and fans_out:
        outcome = await fan_out(execution, sweep)
    else:
        outcome = await execution.carry_out(execution.collector)
    if isinstance(outcome, str):
        return outcome
    trace = await execution.conclude(outcome)
    if sweep and sweep.variant is not None:
        report_variant(execution, trace, sweep.variant, sweep.variants)
    if step.worker:
        trace = replace(trace, notes={**trace.notes, "worker": step.worker})
    method = "loop" if step.loop else "fanout" if fans_out else _METHODS.get(step.cell.language)
    return replace(trace, notes={**trace.notes, "method": method}) if method else trace
