"""One run of one cell on one host. It takes one order, or several that make one trace together."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from strata.cache.trace import Trace
from strata.kernels.executor import Attempt, KernelExecutor, OnInput
from strata.kernels.outputs import OutputCollector
from strata.scheduler.cell.calls import CellCall
from strata.scheduler.cell.crossing import Crossing
from strata.scheduler.cell.orders import Order
from strata.scheduler.steps import Step
from strata.scheduler.workbench import Workbench
from strata_kernel.common import strings

_UNSEEN_NAME = re.compile(r"not defined|does not exist|get attribute|not found as|lookup \w+ on")

Outcome = Trace | str
"""What a cell did, or the cell that must be replayed before it can start."""


class Execution(Struct, frozen=True):
    bench: Workbench
    step: Step
    host: KernelExecutor
    collector: OutputCollector
    on_input: OnInput | None = None
    nonce: str = ""
    is_replay: bool = False
    fresh: bool = False  # The user asked for a rerun.
    parts: dict[str, Trace] = field(
        default_factory=dict
    )  # Done before it had to wait for a replay.

    @property
    def may_reuse(self) -> bool:
        """Whether stored traces may stand in for parts of it."""
        return not (self.fresh or self.is_replay or self.nonce or self.step.always_runs)

    def order(self, **options: Any) -> Order:
        cell, nonce = self.step.cell.id, self.nonce
        return self.bench.order(cell, nonce=nonce, keep_result=self.is_replay, **options)

    async def carry_out(self, collector: OutputCollector, **options: Any) -> Outcome:
        """One order, given again if it fails for want of a name that it was not seen to read."""
        order = self.order(**options)
        attempt = await self._attempt(order, collector)
        if unseen := self._unseen_reads(order, attempt):
            collector.clear()
            order = self.order(**options | {"also": unseen})
            attempt = await self._attempt(order, collector)
        if (missing := attempt.report.get("missing")) and not attempt.failure:
            positions = self.bench.survey.positions
            return min(map(order.writer_of, missing), key=lambda cell: positions.get(cell, 0))
        return order.trace(attempt.report, collector.outputs, attempt.duration_ms, attempt.failure)

    async def conclude(self, trace: Trace) -> Trace:
        """Do what the program leaves until after success."""
        after_success = self.step.program.after_success
        if after_success is None or trace.failure:
            return trace
        call = CellCall(self.bench, self.step, self.collector, self.fresh)
        failure = await self.host.supervise(after_success(call), self.bench.timeout_of(self.step))
        return trace.failed(asdict(failure)) if failure else trace

    @property
    def is_current(self) -> bool:
        """Whether the cell is still there, and as it was."""
        now = self.bench.steps.by_id.get(self.step.cell.id)
        return now is not None and now.node.key == self.step.node.key

    async def _attempt(self, order: Order, collector: OutputCollector) -> Attempt:
        bench = self.bench
        once = partial(bench.carry_out, order, self.host, collector, self.on_input, self.fresh)
        if not bench.places.in_use:
            return await once()
        return await Crossing(bench, self.step, self.host).carry_out(order, once)

    def _unseen_reads(self, order: Order, attempt: Attempt) -> list[str]:
        """Variables that a failure shows the cell to have looked up in a way we could not see."""
        failure = attempt.failure
        if not failure or failure.code or not _UNSEEN_NAME.search(failure.message):
            return []
        if not self.is_current:
            return []
        state = order.state
        words = set(strings.IDENTIFIER.findall(failure.message)) - order.inputs.keys()
        known = {name for name in state.variables() if not state.doubt(name)}
        words -= order.step.node.analysis.binds
        # One such name makes others likely, and finding them one at a time would cost a run each.
        return (
            sorted(n for n in known if n in words or _is_cheap(state.value(n)))
            if words & known
            else []
        )


def _is_cheap(value: object) -> bool:
    """Whether reading a value needlessly costs no replay."""
    return "stored" in getattr(value, "group", ())
