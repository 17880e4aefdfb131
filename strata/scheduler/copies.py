"""A kernel of its own in the state that a cell leaves, for a console. Nothing is recorded."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from strata.backends.jupyter.chain import ChainHost
from strata.kernels.outputs import Failure, OutputCollector
from strata.scheduler.scratch import ScratchFailed, ScratchKernel
from strata.scheduler.steps import Step
from strata.scheduler.workbench import Workbench

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient


class Copy(Struct, frozen=True):
    kernel: KernelClient
    notes: list[str]  # How it falls short.


@asynccontextmanager
async def copy_of(bench: Workbench, cell: str, repeat_effects: bool) -> AsyncIterator[Copy]:
    """Raises `ScratchFailed`."""
    step = bench.steps.by_id[cell]
    if step.kernel and (step.kernel.problem or step.kernel.kind == "running"):
        advice = "A running kernel cannot be copied. Use `jupyter console --existing` on it."
        raise _refused(step.kernel.problem or advice)
    above = [node.id for node in bench.survey.nodes[: bench.survey.positions[cell] + 1]]
    cells = [each for each in above if not bench.steps.by_id[each].node.blank]
    unready = [each for each in cells if not bench.survey.verdict(each).trace]
    notes = [f"Not ready, so values may be old or missing: {', '.join(unready)}."] * bool(unready)
    if step.is_traced:
        async with ScratchKernel(bench, cell) as scratch:
            names = bench.survey.state_before(cell, after=True).variables()
            if left_out := await scratch.arrange(cell, after=True, also=names):
                notes.append(f"Left out, as only a run can make them: {', '.join(left_out)}.")
            yield Copy(await scratch.kernel(), notes)
        return
    host = cast(ChainHost, bench.new_host(cell, lambda event: None))
    try:
        chain = [bench.steps.by_id[each] for each in cells if each not in unready]
        await _replay(bench, host, [s for s in chain if s.place == step.place], repeat_effects)
        yield Copy(await host.acquire(), notes)
    finally:
        await host.close()


async def _replay(bench: Workbench, host: ChainHost, steps: list[Step], may_repeat: bool) -> None:
    cells = [step.cell.id for step in steps]
    outward = [c for c in cells if (t := bench.survey.verdict(c).trace) and t.reaches_outside]
    if outward and not may_repeat:
        raise _refused(
            f"This state comes only from running {', '.join(outward)} again, with any effects "
            "on files or the network. Add --replay to allow that."
        )
    for cell in cells:
        order = bench.order(cell)
        host.go_on_from_here(order.request)
        attempt = await bench.carry_out(order, host, OutputCollector(cell, lambda event: None))
        if attempt.failure:
            raise _refused(f"Cell {cell} failed when it was repeated: {attempt.failure.message}")
        if missing := attempt.report.get("missing"):
            raise _refused(f"Cell {cell} needs {', '.join(missing)}, which only a run can make.")


def _refused(message: str) -> ScratchFailed:
    return ScratchFailed(Failure(message, code="refused"))
