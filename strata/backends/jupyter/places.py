"""Each kind of Jupyter kernel as a place where cells run."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from strata.backends.jupyter.chain import ChainHost
from strata.backends.jupyter.guest_host import GuestHost
from strata.backends.jupyter.r_host import RHost
from strata.cache.trace import Trace
from strata.environments.sandbox import Sandbox, runtime_folders
from strata.kernels.choices import KernelChoice
from strata.kernels.executor import KernelExecutor
from strata.kernels.pool import KernelDied, KernelPool
from strata.scheduler.statuses import Listener

if TYPE_CHECKING:
    from strata.backends.jupyter.client import JupyterKernel
    from strata.scheduler.workbench import Workbench


class _KernelPlace:
    width = 1

    def __init__(self, bench: Workbench, name: str, listener: Listener) -> None:
        self._bench, self._name = bench, name
        self.host = self.new_host(listener)

    def new_host(self, listener: Listener) -> KernelExecutor:
        raise NotImplementedError

    async def refresh(self, traces: Iterable[Trace], is_needed: bool) -> None:
        """All that its traces rest on is on this machine."""

    async def close(self) -> None:
        await self.host.close()


class PythonPlace(_KernelPlace):
    """Strata's own kernel, in the environment of a kernelspec."""

    _pool: KernelPool | None = None

    @property
    def width(self) -> int:  # type: ignore[override]
        return self._bench.options.pool_size + 1

    def new_host(self, listener: Listener) -> KernelExecutor:
        return KernelExecutor(self.pool, listener)

    def pool(self) -> KernelPool:
        bench, own = self._bench, self._bench.spec
        choice = bench.steps.kernels.get(self._name)
        if not (own and choice and choice.interpreter and choice.environment):
            raise KernelDied(f"The kernel {self._name} is not ready.")
        spec = replace(
            own,
            environment=choice.environment,
            variables={**own.variables, **choice.interpreter.variables, **bench.steps.variables},
            reads=[part for each in choice.interpreter.prefixes for part in runtime_folders(each)],
        )
        if self._pool is None or self._pool.spec != spec:
            old, self._pool = self._pool, KernelPool(spec, bench.options.pool_size)
            self._pool.warm(bench.steps.imports_to_do_ahead())
            if old:
                bench.in_background(old.close())
        return self._pool

    async def close(self) -> None:
        await super().close()
        if self._pool:
            await self._pool.close()


class _Source(Struct, frozen=True):
    """Stands in for a pool. A host gives up its kernel when it is handed another."""

    choice: KernelChoice | None
    notebook: Path
    cwd: Path
    cwd_inode: int | None
    variables: Mapping[str, str]
    sandbox: Sandbox | None

    async def acquire(self) -> JupyterKernel:
        if (choice := self.choice) is None:
            raise KernelDied("The cell's kernel cannot be used.")
        if choice.spec:
            start = (await _load("launch")).start_kernel
            return await start(choice.spec, self.cwd, self.variables, self.sandbox)
        if choice.target.startswith(("http://", "https://")):
            served = await _load("attach_url")
            return await served.attach_by_url(choice.target, self.variables.get(served.TOKEN))
        return await (await _load("attach_file")).attach_by_file(choice.target, self.notebook)


async def _load(module: str) -> Any:
    """ZeroMQ, jupyter_client and Tornado take too long to import on the event loop."""
    return await asyncio.to_thread(importlib.import_module, f"{__package__}.{module}")


class OtherPlace(_KernelPlace):
    _host_class = ChainHost
    _source: _Source | None = None

    def new_host(self, listener: Listener) -> KernelExecutor:
        return self._host_class(self._bench, self._name, self._source_now, listener)

    def _source_now(self) -> Any:
        bench, spec = self._bench, self._bench.spec
        choice, folder = bench.steps.kernels.get(self._name), bench.notebook.working_dir
        inode = spec.cwd_inode if spec else None
        # Not the whole spec, as Python's packages are nothing to this kernel.
        setting = folder, inode, bench.ledger.variables, bench.options.sandbox
        if (new := _Source(choice, bench.notebook.path, *setting)) != self._source:
            self._source = new
        return self._source


class RPlace(OtherPlace):
    _host_class = RHost


class RunningPlace(OtherPlace):
    _host_class = GuestHost
