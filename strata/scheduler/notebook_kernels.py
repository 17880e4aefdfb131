"""What a session can do with a notebook's kernels, other than run cells."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, cast

from strata.backends.backends import Backends
from strata.cache.validator import CacheValidator
from strata.environments.environment import Environment
from strata.languages.compiler import CompiledNotebook
from strata.scheduler.execution import CellExecutor
from strata.scheduler.scratch import KernelCopy, ScratchKernel
from strata.scheduler.stored_runs import StoredRuns

if TYPE_CHECKING:
    from strata.backends.jupyter.chain import ChainExecutor
    from strata.kernels.client import KernelClient


class NotebookKernels:
    """The kernels of all of a notebook's backends, and the scratch kernels made beside them."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        executor: CellExecutor,
        pool_size: int,
    ) -> None:
        self._cells, self._validator, self._backends = cells, validator, backends
        self._traces, self._executor, self._pool_size = validator.traces, executor, pool_size
        self._debugger: ScratchKernel | None = None

    @property
    def live(self) -> list[KernelClient]:
        """The live kernel of each backend, the notebook's own first."""
        kernels = (executor.kernel for executor in self._backends.executors)
        return [kernel for kernel in kernels if kernel and kernel.alive]

    @property
    def environments(self) -> list[Environment]:
        """The Pythons on this machine that cells run in."""
        found = map(self._backends.environment_of, (None, *self._cells.by_id.values()))
        return list({each.python: each for each in found if each}.values())

    def other_kernel(self, cell_id: str) -> str | None:
        """The name of a cell's kernel, if that is not one of Strata's."""
        cell = self._cells.by_id.get(cell_id)
        return cell.backend.name if cell and not cell.is_traced else None

    def worker_of(self, cell_id: str) -> Sequence[str]:
        """The name and transport of the worker that a cell runs on, if there is one."""
        cell = self._cells.by_id.get(cell_id)
        return cell.worker if cell else ()

    def warm(self) -> None:
        """Start spare kernels, with the notebook's libraries imported."""
        cells = self._cells
        first = next((cell for cell in cells.by_id.values() if cell.is_traced), None)
        if cells.environment and self._pool_size and (first or not cells.by_id):
            self._backends.python_of(first).ensure_pool().warm(cells.safe_imports(self._traces))

    def restart(self) -> None:
        """Discard every kernel with all that it holds. Results stay, and spares take over."""
        for executor in self._backends.executors:
            executor.discard_kernel()

    def scratch(self, cell_id: str | None = None) -> ScratchKernel:
        """A spare kernel for copies of values, in that cell's Python. The caller closes it."""
        return ScratchKernel(self._cells, self._validator, self._backends, self._executor, cell_id)

    async def debugger(self, cell_id: str) -> ScratchKernel | None:
        """The kernel in which a cell failed, if that still has the traceback. Not during a run.

        Code run in the debugger may change anything, so no cell runs in that kernel again. It is
        closed when the next run starts, as it may hold locks and memory that the run needs.
        """
        cell, failure = (
            self._cells.by_id.get(cell_id),
            StoredRuns(self._validator).last_failure(cell_id),
        )
        if not (cell and cell.is_traced and failure):
            return None
        executor = self._backends.of(cell).executor
        if executor.raised_in != cell_id or not executor.is_usable():
            return None
        self._debugger = debugger = self.scratch(cell_id)
        await debugger.take_over(executor, failure)
        return debugger

    async def close_debugger(self) -> None:
        if debugger := self._debugger:
            self._debugger = None
            await debugger.cancel()
            await debugger.close()

    def copy_of(self, cell_id: str, approve_all: bool) -> AbstractAsyncContextManager[KernelCopy]:
        """A kernel in the state that a cell leaves. Entering raises `ScratchFailed`."""
        approved = self._validator.positions if approve_all else ()
        return self.scratch(cell_id).copy_of(cell_id, approved)

    async def ask_other_kernel(self, cell_id: str, kind: str, content: dict[str, Any]) -> Any:
        """That kernel's answer to a request for help, or an empty one. Raises `KernelDied`."""
        executor = self._backends.of(self._cells.by_id[cell_id]).executor
        return await cast("ChainExecutor", executor).help(kind, content)

    async def borrow(self, packages: Sequence[str]) -> list[str]:
        return await self._backends.lend(packages)
