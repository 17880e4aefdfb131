"""The backends of one notebook, and the one that most cells use: Python kernels on this machine."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from strata.backends.remote.config import RemoteOptions
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.environments.environment import Environment, SyncError
from strata.environments.interpreters import Interpreter, probe, python_in
from strata.environments.sandbox import Sandbox, runtime_folders
from strata.environments.selection import find_python
from strata.kernels.executor import KernelExecutor
from strata.kernels.outputs import OutputListener
from strata.kernels.pool import KernelPool, SharedPools
from strata.kernels.provisioners import LaunchSpec
from strata.kernels.start_limiter import StartLimiter
from strata.languages.compiler import OWN_BACKEND, BackendId, CompiledCell, CompiledNotebook
from strata.notebook.errors import CellError
from strata.notebook.files import inode_of
from strata.tasks import BackgroundTasks
from strata_kernel.process import KernelDied


class Backend(Protocol):
    """A place where cells run. Making one starts nothing."""

    executor: KernelExecutor  # Lasts as long as the backend, so its kernel keeps values loaded.

    @property
    def width(self) -> int:
        """How many cells may run there at once."""

    def new_executor(self, listener: OutputListener) -> KernelExecutor:
        """One with a further kernel, for the caller to close."""

    async def refresh(self, traces: Iterable[Trace], is_needed: bool) -> None:
        """Check what these traces saw there. `is_needed` if one of its cells is about to run."""

    async def close(self) -> None: ...


class PythonBackend:
    """Strata's own kernels in one Python on this machine, taken from a pool of spares."""

    def __init__(
        self,
        spec: Callable[[], LaunchSpec],
        new_pool: Callable[[LaunchSpec], KernelPool],
        width: int,
        listener: OutputListener,
    ) -> None:
        self._spec, self._new_pool, self.width = spec, new_pool, width
        self._pool: KernelPool | None = None
        self._tasks = BackgroundTasks()
        self.executor = self.new_executor(listener)

    @property
    def has_started(self) -> bool:
        return self._pool is not None

    def ensure_pool(self) -> KernelPool:
        """The pool for the present interpreter, folder and variables. Raises `KernelDied`."""
        spec = self._spec()
        if self._pool is None or self._pool.spec != spec:
            old, self._pool = self._pool, self._new_pool(spec)
            if old:
                self._tasks.start(old.close())
        return self._pool

    def new_executor(self, listener: OutputListener) -> KernelExecutor:
        return KernelExecutor(self.ensure_pool, listener)

    async def refresh(self, traces: Iterable[Trace], is_needed: bool) -> None:
        """The validator sees all that is on this machine."""

    async def close(self) -> None:
        # Side by side, as each process takes a while to give back its memory.
        await asyncio.gather(self.executor.close(), *([self._pool.close()] if self._pool else ()))
        await self._tasks.wait()
        if self._pool:
            await self._pool.close()  # A fork server's supervisor outlasts its last kernel.


class Backends:
    """The registry of a notebook's backends. Each is opened when a cell first needs it."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        listener: OutputListener,
        *,
        pool_size: int,
        limiter: StartLimiter,
        sandbox: Sandbox | None,
        remote: RemoteOptions,
        shared: SharedPools | None = None,
        imports_on_demand: bool = False,
    ) -> None:
        self._shared, self._imports_on_demand = shared, imports_on_demand and not shared
        self._cells, self._validator, self._listener = cells, validator, listener
        self.pool_size, self._limiter = pool_size, limiter
        self._sandbox, self._remote = sandbox, remote
        self._tasks = BackgroundTasks()
        self._reads = _operators_python(cells.python_override) if sandbox else []
        self.spec: LaunchSpec | None = None  # How the notebook's own kernels are started.
        self.own = PythonBackend(self._own_spec, self._new_pool, pool_size + 1, listener)
        self._open: dict[BackendId, Backend] = {OWN_BACKEND: self.own}
        self.has_others = False  # Whether any cell runs outside the notebook's own kernels.

    def update(self) -> None:
        """Follow a change of the compiled notebook."""
        cells = self._cells
        used = {OWN_BACKEND, *(cell.backend for cell in cells.by_id.values())}
        self.has_others = len(used) > 1
        for unused in self._open.keys() - used:
            self._tasks.start(self._open.pop(unused).close())
        if cells.environment:
            folder, variables = cells.notebook.working_dir, cells.kernel_variables
            self.spec = LaunchSpec(
                cells.environment, folder, variables, self._sandbox, inode_of(folder), self._reads
            )

    def check_folder(self) -> None:
        """A kernel whose working folder was deleted and made again is still in the old one."""
        if self.spec and self.spec.cwd_inode != (inode := inode_of(self.spec.cwd)):
            self.spec = replace(self.spec, cwd_inode=inode)

    def of(self, cell: CompiledCell) -> Backend:
        if cell.backend not in self._open:
            self._open[cell.backend] = self._new_backend(cell.backend)
        return self._open[cell.backend]

    def python_of(self, cell: CompiledCell | None) -> PythonBackend:
        """The Python on this machine that can load a cell's values."""
        backend = self.of(cell) if cell and cell.backend.kind == "python" else None
        return backend if isinstance(backend, PythonBackend) else self.own

    def environment_of(self, cell: CompiledCell | None) -> Environment | None:
        return (cell and cell.kernel and cell.kernel.environment) or self._cells.environment

    @property
    def executors(self) -> list[KernelExecutor]:
        """The lasting executor of each open backend, the notebook's own first."""
        return [backend.executor for backend in self._open.values()]

    async def lend(self, packages: Sequence[str], cell: CompiledCell | None = None) -> list[str]:
        """Folders that supply the packages which a cell's Python lacks. Raises `CellError`."""
        environment = self.environment_of(cell)
        if environment is None or environment.own:
            return []
        from strata.environments.overlay import ensure_tools

        try:
            return await asyncio.to_thread(ensure_tools, environment, packages)
        except SyncError as error:
            raise CellError(str(error)) from None

    async def close(self) -> None:
        backends, self._open = self._open, {OWN_BACKEND: self.own}
        await asyncio.gather(*(backend.close() for backend in backends.values()))
        await self._tasks.wait()

    def _new_backend(self, which: BackendId) -> Backend:
        """The other kinds are imported here, as most notebooks never need them."""
        cells, name, listener = self._cells, which.name, self._listener
        if which.kind == "python":
            width = self.pool_size + 1
            return PythonBackend(lambda: self._named_spec(name), self._new_pool, width, listener)
        if which.kind == "worker":
            from strata.backends.remote.worker import WorkerBackend

            return WorkerBackend(name, cells, self._validator, self._remote, listener)
        from strata.backends.jupyter.backend import JupyterBackend
        from strata.backends.jupyter.chain import ValueExchange

        blobs, files = self._validator.traces.store.blobs, self._validator.files
        exchange = ValueExchange(cells, blobs, self._executor_holding)
        return JupyterBackend(which, cells, files, exchange, self._sandbox, listener)

    def limit_preimports(self, cell: CompiledCell) -> None:
        """Drop spare kernels that imported a library before a cell above could set it up."""
        if not cell.worker:
            self.python_of(cell).ensure_pool().warm(self._preimports())

    def ask_for_spare(self) -> bool:
        """Whether a further kernel can be had at once, with the libraries imported."""
        pool = self.own.ensure_pool()
        if self._imports_on_demand:
            self._imports_on_demand = False
            pool.warm(self._preimports())
        pool.resume_imports()
        return pool.is_warm

    def _preimports(self) -> list[str]:
        return [] if self._imports_on_demand else self._cells.safe_imports(self._validator.traces)

    def _executor_holding(self, writer: str) -> KernelExecutor:
        """The Python kernel that most likely has a cell's values loaded."""
        cell = self._cells.by_id.get(writer)
        return (self.of(cell) if cell and cell.is_traced else self.own).executor

    def _new_pool(self, spec: LaunchSpec) -> KernelPool:
        shared, limiter = self._shared, self._limiter
        pool = (
            shared.pool_for(spec, limiter) if shared else KernelPool(spec, self.pool_size, limiter)
        )
        pool.warm(self._preimports())
        return pool

    def _own_spec(self) -> LaunchSpec:
        if self.spec is None:
            raise KernelDied("The notebook's environment is not ready.")
        return self.spec

    def _named_spec(self, name: str) -> LaunchSpec:
        """For Strata's kernel in the Python of a kernelspec."""
        own, choice = self.spec, self._cells.kernels.get(name)
        if not (own and choice and choice.interpreter and choice.environment):
            raise KernelDied(f"The kernel {name} is not ready.")
        return replace(
            own,
            environment=choice.environment,
            variables={**own.variables, **choice.interpreter.variables, **self._cells.variables},
            reads=_folders_of(choice.interpreter),
        )


def _folders_of(interpreter: Interpreter) -> list[Path]:
    return [part for prefix in interpreter.prefixes for part in runtime_folders(prefix)]


def _operators_python(name: str | None) -> list[Path]:
    """The folders of the Python that `--python` names, for a sandbox to show."""
    if name is None:
        return []
    path = find_python(name, Path.cwd())
    interpreter = probe([str(python_in(path) if path.is_dir() else path)], {})
    return _folders_of(interpreter) if interpreter else []
