"""Cells in a kernel whose state cannot be saved or looked into.

The whole state is one `KernelState` value, which each cell reads and writes and only a replay
brings back. So these cells form a chain, and those above a cell are replayed when the kernel has
moved past it.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from strata.backends.jupyter.exchange import ValueExchange
from strata.cache.caches import FileStateCache
from strata.cache.dependencies import KernelState, encode_resources
from strata.cache.trace import AliasGroup, Failure
from strata.kernels.executor import (
    FAILED,
    CellReport,
    Completed,
    ExecuteRequest,
    ExecuteResult,
    KernelExecutor,
    KernelSource,
)
from strata.kernels.outputs import OutputCollector, OutputListener
from strata.languages.compiler import CompiledNotebook
from strata_kernel.common.records import digest

if TYPE_CHECKING:
    from strata.backends.jupyter.client import JupyterKernel
    from strata.kernels.client import KernelClient

_NEW, _UNKNOWN = "", "unknown"  # The states of a kernel that has run nothing, or has failed.


class ChainExecutor(KernelExecutor):
    """An executor for any Jupyter kernel. Subclasses add what one kind of kernel can report."""

    accepts_any_state = False  # If set, each cell runs on whatever the one before it left.

    def __init__(
        self,
        name: str,
        cells: CompiledNotebook,
        files: FileStateCache,
        exchange: ValueExchange,
        source: Callable[[], KernelSource],
        listener: OutputListener,
    ) -> None:
        super().__init__(source, listener)
        self._cells, self._files, self._exchange = cells, files, exchange
        self._state_name = KernelState(name)
        self._state = _NEW  # The id of the alias group that stands for the kernel's present state.
        self._acquiring = asyncio.Lock()  # Completion may ask for the kernel during a run.

    @property
    def resident(self) -> Collection[str]:
        return (self._state,) if self.is_usable() else ()

    async def acquire(self) -> KernelClient:
        async with self._acquiring:
            return await super().acquire()

    def discard_kernel(self) -> None:
        super().discard_kernel()
        self._state = _NEW

    async def help(self, kind: str, content: dict[str, Any]) -> dict[str, Any]:
        """Complete or inspect, in whatever state the kernel is. A busy one is not asked."""
        if not self.is_usable():
            self.resume()
        kernel = cast("JupyterKernel", self.kernel if self.is_usable() else await self.acquire())
        return await kernel.request(kind, content) if kernel.is_idle else {}

    async def execute(self, request: ExecuteRequest, outputs: OutputCollector) -> ExecuteResult:
        if "variant" in request.options:
            message = f"A sweep needs Python, and this cell runs in {self._state_name.kernel}."
            return Completed(Failure(message, code="refused"))
        if not self.accepts_any_state:
            wanted = request.values.get(self._state_name)
            if not self.is_usable() or (wanted is None and self._state != _NEW):
                self.discard_kernel()
            if wanted and wanted.group.id != self._state:
                return request.lacking([self._state_name])
        return await super().execute(request, outputs)

    async def _execute(
        self, kernel: KernelClient, request: ExecuteRequest, outputs: OutputCollector
    ) -> ExecuteResult:
        jupyter = cast("JupyterKernel", kernel)
        if early_result := await self._before_cell(jupyter, request):
            return early_result
        before, self._state = self._state, _UNKNOWN
        if self.stopped:
            return Completed()
        plain = ExecuteRequest(
            request.cell_id, request.code, request.timeout, on_input=request.on_input
        )
        result = await super()._execute(kernel, plain, outputs)
        assert isinstance(result, Completed), "only Strata's kernels answer otherwise"
        if result.failure and not result.failure.code:
            # A failure without a code may be retried with more inputs, which cannot help here.
            result.failure = replace(result.failure, code=FAILED)
        if kernel.alive and not self.stopped:
            await self._after_cell(jupyter, request, result)
        if self.stopped:
            return result
        if result.failure is None:
            group = self._state_after(request, result.report, outputs)
            result.report.groups, self._state = [*result.report.groups, group], group.id
        elif self._left_state_alone(result.failure):
            self._state = before
        return result

    async def _before_cell(
        self, kernel: JupyterKernel, request: ExecuteRequest
    ) -> ExecuteResult | None:
        """Pass the cell's inputs in. Returns a result if the cell cannot start."""
        return None

    async def _after_cell(
        self, kernel: JupyterKernel, request: ExecuteRequest, result: Completed
    ) -> None:
        """Add to the result whatever can be learned of what the cell did."""

    def _left_state_alone(self, failure: Failure) -> bool:
        return False

    def _state_after(
        self, request: ExecuteRequest, report: CellReport, outputs: OutputCollector
    ) -> AliasGroup:
        """The state that a cell leaves, named by all that went in or was seen to come out."""
        cell = self._cells.by_id.get(request.cell_id)
        is_volatile = report.volatile or cell is None or cell.node.analysis.volatile
        version = digest(
            request.options["lineage"],
            os.urandom(8) if is_volatile else request.options["nonce"],
            sorted(encode_resources(report.files_read).items()),
            [self._files.variables.get(name) for name in report.variables_read],
            [group.id for group in report.groups],
            [output.get("text") or output.get("data") for output in outputs.outputs],
        )
        return AliasGroup(version, {self._state_name: version})
