"""What the server-side code of a cell kind may do during one run of its cell."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from strata.cache.trace import Trace
from strata.kernels.outputs import OutputCollector
from strata.scheduler.reuse import is_reusable
from strata.scheduler.steps import Step
from strata_kernel.common.records import digest

if TYPE_CHECKING:
    from strata.notebook.protocol.base import WireModel
    from strata.scheduler.workbench import Workbench


class CellCall:
    """A program's `ServiceContext`."""

    def __init__(
        self, bench: Workbench, step: Step, collector: OutputCollector, fresh: bool
    ) -> None:
        self.cell_id = step.cell.id
        self._bench, self._step, self._collector, self._fresh = bench, step, collector, fresh

    async def serve(self, service: str, question: Any) -> Any:
        return await self._step.program.services[service](self, question)

    def emit(self, frame: WireModel) -> None:
        self._collector.emit(frame)

    def recall(self, key: str) -> Any:
        policy = self._step.cache
        if self._fresh or (policy and policy.kind == "ttl"):  # A new trace would restart its time.
            return None
        for trace in self._bench.ledger.traces(digest(self.cell_id, key)):
            if is_reusable(self._step, trace, self._bench.since):
                return trace.notes.get("value")
        return None

    def keep(self, key: str, value: Any) -> None:
        key, notes = digest(self.cell_id, key), {"value": value}
        self._bench.keep(
            Trace(key, key, self.cell_id, "", {}, {}, created=time.time(), notes=notes)
        )
