"""Values that cannot be stored, and so cannot travel, when their reader runs in another place.

The cell that made one is repeated beside the reader, and nothing of that is recorded. Such a
value is named by all that went into it, so the reader accepts it only if that was the same.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable

from strata.cache.explain import label
from strata.kernels.executor import Attempt, KernelExecutor
from strata.kernels.outputs import Failure, OutputCollector
from strata.scheduler.cell.orders import Order
from strata.scheduler.steps import Step
from strata.scheduler.workbench import Workbench
from strata_kernel.common.records import RESULT, blobs_of
from strata_kernel.common.transfer import missing_blobs

_LONGEST_REPEAT_MS = 10_000  # A slower cell was put on its worker for a reason.
_MOST_REPEATS = 3


class Crossing:
    """Furnishes `host`, where `reader` runs."""

    def __init__(self, bench: Workbench, reader: Step, host: KernelExecutor) -> None:
        self._bench, self._reader, self._host = bench, reader, host
        self._repeats: Counter[str] = Counter()

    async def carry_out(self, order: Order, once: Callable[[], Awaitable[Attempt]]) -> Attempt:
        """What is still missing afterwards is for a replay in its writer's own place to give."""
        if failure := self._foreign_code(order):
            return Attempt(failure=failure)
        while True:
            attempt = await once()
            name = self._first_missing(order, attempt)
            if name is None or not self._has_to_cross(order, name):
                return attempt
            if failure := await self._repeat(order.writer_of(name), name):
                return Attempt(failure=failure)

    def _foreign_code(self, order: Order) -> Failure | None:
        """Functions are stored as bytecode, which another version of Python would misread."""
        bench, here = self._bench, self._bench.environment_of(self._reader)
        for name, value in order.inputs.items() if self._reader.is_traced else ():
            if value and value.has("code"):
                there = bench.environment_of(bench.steps.by_id.get(value.cell))
                if here and there and here.abi != there.abi:
                    message = (
                        f"{label(name)} holds code from cell {value.cell}, which runs in Python "
                        f"{there.python_version}, and this cell runs in {here.python_version}. "
                        "Only data passes between versions."
                    )
                    return Failure(message, code="refused")
        return None

    def _first_missing(self, order: Order, attempt: Attempt) -> str | None:
        missing = () if attempt.failure else attempt.report.get("missing", ())
        positions = self._bench.survey.positions
        return min(missing, key=lambda n: positions.get(order.writer_of(n), 0), default=None)

    def _has_to_cross(self, order: Order, name: str) -> bool:
        writer = self._bench.steps.by_id.get(order.writer_of(name))
        if writer is None or writer.place == self._reader.place:
            return False
        if not (writer.is_traced and self._reader.is_traced):
            return False  # Neither can run the other's code.
        request = order.request
        group = request["groups"].get(request["values"].get(name, ""), {})
        if "stored" in group:  # Either it was evicted, or it would not load there.
            return not missing_blobs(self._bench.store.blobs, blobs_of(group))
        return not name.startswith(RESULT)

    async def _repeat(self, cell: str, name: str) -> Failure | None:
        bench = self._bench
        self._repeats[cell] += 1
        while not (obstacle := self._obstacle(cell)):
            trace = bench.survey.verdict(cell).trace
            order = bench.order(cell, nonce=trace.nonce if trace else "")
            attempt = await bench.carry_out(
                order, self._host, OutputCollector(cell, lambda event: None)
            )
            if failure := attempt.failure:
                if failure.code:
                    return failure
                return self._refusal(cell, name, f"it fails there with {failure.message}")
            if (missing := self._first_missing(order, attempt)) is None:
                return None
            if failure := await self._repeat(order.writer_of(missing), missing):
                return failure
        return self._refusal(cell, name, obstacle)

    def _obstacle(self, cell: str) -> str | None:
        bench = self._bench
        trace = bench.survey.verdict(cell).trace if cell in bench.survey.positions else None
        if trace is None:
            return "it is no longer ready"
        step = bench.steps.by_id[cell]
        if self._repeats[cell] > _MOST_REPEATS:
            return "it finds other files or variables there"
        if trace.reaches_outside:
            return trace.volatile or "it writes files"
        if step.loop or step.program.after_success or step.cell.language != "python":
            return "it is more than one run of Python code"
        if step.place not in ("", self._reader.place) and trace.duration_ms > _LONGEST_REPEAT_MS:
            return f"it took {trace.duration_ms / 1000:.0f} s where it belongs"
        return None

    def _refusal(self, cell: str, name: str, obstacle: str) -> Failure:
        there = self._reader.place.replace(":", " ") or "the notebook's own kernel"
        message = (
            f"{label(name)} cannot travel from cell {cell} to {there}, and that cell cannot be "
            f"repeated there: {obstacle}. Run both cells in one place."
        )
        return Failure(message, code="refused")
