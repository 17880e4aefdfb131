"""Cells in a kernel whose state cannot be saved or looked into.

All of that state is one value, which each cell reads and writes and only a replay brings back.
So the planner makes these cells depend on each other in order, and replays those above a cell
when the kernel has moved past it.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from strata.kernels.executor import FAILED, Attempt, KernelExecutor, OnInput, Serve
from strata.kernels.outputs import Failure, OutputCollector
from strata.scheduler.statuses import Listener
from strata_kernel.common.records import KERNEL, Group, Report, Request, digest

if TYPE_CHECKING:
    from strata.backends.jupyter.client import JupyterKernel
    from strata.kernels.client import KernelClient
    from strata.scheduler.workbench import Workbench

_CLEAN, _UNKNOWN = "", "unknown"


class ChainHost(KernelExecutor):
    def __init__(
        self, bench: Workbench, name: str, pool: Callable[[], Any], listener: Listener
    ) -> None:
        super().__init__(pool, listener)
        self._bench, self._name, self._variable = bench, name, KERNEL + name
        self._state = _CLEAN
        self._acquiring = asyncio.Lock()  # Completion may ask for the kernel beside a run.

    @property
    def resident(self) -> Collection[str]:
        return (self._state,) if self.is_usable() else ()

    async def acquire(self) -> KernelClient:
        async with self._acquiring:
            return await super().acquire()

    def retire(self) -> None:
        super().retire()
        self._state = _CLEAN

    async def help(self, kind: str, content: dict[str, Any]) -> dict[str, Any]:
        """Complete or inspect, in whatever state the kernel is. A busy one is not asked."""
        if not self.is_usable():
            self.resume()
        kernel = cast("JupyterKernel", self.kernel if self.is_usable() else await self.acquire())
        return await kernel.request(kind, content) if kernel.is_idle else {}

    def go_on_from_here(self, request: Request) -> None:
        """Have a request accept the present state, whichever it asked for."""
        if before := request["values"].get(self._variable):
            request["values"][self._variable] = self._state
            request["groups"][self._state] = request["groups"][before]

    async def carry_out(
        self,
        code: str,
        request: Request,
        collector: OutputCollector,
        timeout: float,
        on_input: OnInput | None = None,
        serve: Serve | None = None,
    ) -> Attempt:
        if "variant" in request:
            message = f"A sweep needs Python, and this cell runs in {self._name}."
            return Attempt(failure=Failure(message, code="refused"))
        if not self._come_to(request["values"].get(self._variable, _CLEAN)):
            return Attempt({"missing": [self._variable]})
        return await super().carry_out(code, request, collector, timeout, on_input)

    def _come_to(self, state: str) -> bool:
        """Whether the kernel is in that state now, if need be by starting anew."""
        if not self.is_usable() or (state == _CLEAN and self._state != _CLEAN):
            self.retire()
        return state == self._state

    async def _execute(
        self,
        kernel: KernelClient,
        code: str,
        request: Request,
        collector: OutputCollector,
        timeout: float,
        on_input: OnInput | None,
        serve: Serve | None,
    ) -> Attempt:
        stock = cast("JupyterKernel", kernel)
        if obstacle := await self._prepare(stock, request, timeout):
            return obstacle
        before, self._state = self._state, _UNKNOWN
        if self._stopped:
            return Attempt()
        attempt = await super()._execute(kernel, code, {}, collector, timeout, on_input, None)
        if attempt.failure and not attempt.failure.code:
            # Without a code it could be run again, to find a name that it was not seen to read.
            attempt.failure = replace(attempt.failure, code=FAILED)
        if kernel.alive and not self._stopped:
            await self._conclude(stock, request, attempt)
        if attempt.failure or self._stopped:
            if attempt.failure and not self._stopped and self._ran_nothing(attempt.failure):
                self._state = before
        else:
            group = self._group(request, attempt.report, collector)
            attempt.report["groups"] = [*attempt.report.get("groups", ()), group]
            self._state = group["id"]
        return attempt

    async def _prepare(
        self, kernel: JupyterKernel, request: Request, timeout: float
    ) -> Attempt | None:
        """Make ready for a cell, or say why it cannot start."""
        return None

    async def _conclude(self, kernel: JupyterKernel, request: Request, attempt: Attempt) -> None:
        """Add what can be known of a cell's doings to its report."""

    def _ran_nothing(self, failure: Failure) -> bool:
        return False

    def _group(self, request: Request, report: Report, collector: OutputCollector) -> Group:
        """The state after a cell, named by all that went into it or was seen to come out."""
        step = self._bench.steps.by_id.get(request["cell"])
        is_volatile = "volatile" in report or step is None or step.node.analysis.volatile
        version = digest(
            request["lineage"],
            os.urandom(8) if is_volatile else request["nonce"],
            sorted(report.get("files_read", {}).items()),
            [self._bench.ledger.variables.get(name) for name in report.get("variables_read", ())],
            [group["id"] for group in report.get("groups", ())],
            [output.get("text") or output.get("data") for output in collector.outputs],
        )
        return {"id": version, "hashes": {self._variable: version}}
