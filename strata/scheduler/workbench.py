"""What runs and status reports share: the notebook's steps, their survey, and its kernels."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct, field
from msgspec.structs import replace

from strata.ai.settings import API_KEY, ModelSettings
from strata.backends.backends import Places
from strata.backends.remote.config import RemoteOptions
from strata.cache import plan
from strata.cache.caches import Ledger
from strata.cache.store import DEFAULT_CAP_BYTES, Store
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.environments.environment import Environment, SyncError
from strata.kernels.executor import Attempt, BackgroundTasks, KernelExecutor, OnInput
from strata.kernels.outputs import OutputCollector
from strata.kernels.pool import KernelDied, KernelPool, LaunchSpec, StartLimiter
from strata.notebook.document import Notebook
from strata.notebook.errors import CellError
from strata.notebook.limits import DEFAULT_TIMEOUT_SECONDS
from strata.scheduler.cell.calls import CellCall
from strata.scheduler.cell.orders import Order
from strata.scheduler.mounts import Mirrors
from strata.scheduler.statuses import Listener
from strata.scheduler.steps import Step, Steps, Surroundings

if TYPE_CHECKING:
    from strata.backends.jupyter.places import PythonPlace
    from strata.environments.sandbox import Sandbox
    from strata.scheduler.sharing import Sharing


class RunnerOptions(Struct, frozen=True):
    pool_size: int = 2
    default_timeout: float = DEFAULT_TIMEOUT_SECONDS
    store_cap_bytes: int = DEFAULT_CAP_BYTES
    keep_superseded: int | None = None  # Older results for each cell; else the cap decides.
    inherited: Mapping[str, str] = field(default_factory=lambda: os.environ)
    sandbox: Sandbox | None = None
    models: ModelSettings = field(default_factory=ModelSettings.from_environment)
    remote: RemoteOptions = field(default_factory=RemoteOptions)
    limiter: StartLimiter = field(default_factory=StartLimiter)


class Workbench:
    def __init__(
        self,
        notebook: Notebook,
        listener: Listener,
        options: RunnerOptions,
        environment: Environment | None,
    ) -> None:
        self.notebook, self.options = notebook, options
        self.environment: Environment | None = None
        self.store = Store(notebook.path, options.store_cap_bytes)
        self.ledger = Ledger(
            self.store, str(notebook.working_dir), options.sandbox.root if options.sandbox else None
        )
        self.since = time.time()
        self._inherited = {n: value for n, value in options.inherited.items() if n != API_KEY}
        surroundings = Surroundings(self._inherited, options.models, options.sandbox is not None)
        self.steps = Steps(self.ledger, surroundings)
        self.survey = CacheValidator(self.ledger)
        self.host = KernelExecutor(self.pool, listener)
        self.mirrors = Mirrors(self)
        self.places = Places(self, listener)
        self.sharing: Sharing | None = None
        if url := options.remote.shared_cache:
            from strata.scheduler import sharing

            self.sharing = sharing.Sharing(self, url)
        self._secrets: Mapping[str, str] = {}
        self.spec: LaunchSpec | None = None
        self._pool: KernelPool | None = None
        self._tasks = BackgroundTasks()
        self.in_background = self._tasks.start
        self.update(notebook, environment)

    def update(
        self,
        notebook: Notebook | None = None,
        environment: Environment | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        self.notebook = notebook or self.notebook
        self._secrets = self._secrets if secrets is None else dict(secrets)
        if environment:
            self.environment = environment
            self.ledger.note_environment(environment)
        self.steps.update(self.notebook, self.environment, self._secrets)
        self.survey.set_nodes(self.steps.nodes)
        self.places.update()
        self.ledger.keep_only(self.notebook.positions, self.steps.nodes)
        self.ledger.move_to(str(self.notebook.working_dir))
        self.ledger.variables = variables = self._inherited | self.steps.variables
        if self.environment:
            folder, sandbox = self.notebook.working_dir, self.options.sandbox
            spec = LaunchSpec(self.environment, folder, variables, sandbox, _inode(folder))
            if spec != self.spec:
                self.spec = spec
                self.look_again()

    def look_again(self) -> None:
        """Take in what has changed outside: files, and results that other processes stored."""
        if self.spec and self.spec.cwd_inode != (inode := _inode(self.spec.cwd)):
            self.spec = replace(self.spec, cwd_inode=inode)
        if self.steps.kernels.refresh():
            self.update()
        if self.ledger.catch_up():
            self.survey.reconsider_all()
        if self.ledger.look_again():
            self.survey.reconsider_files()

    def record(self, trace: Trace) -> None:
        if (last := self.ledger.last(trace.cell)) and last.files_written:
            self.survey.reconsider_files()  # That run may have vouched for a writer above.
        self.ledger.record(trace, self._holds_a_secret(trace))
        self.survey.reconsider(trace.cell)

    def keep(self, trace: Trace) -> None:
        """Store the trace of a step within a cell's run."""
        self.ledger.keep(trace, self._holds_a_secret(trace))

    def _holds_a_secret(self, trace: Trace) -> bool:
        if not self.steps.secrets:
            return False
        text = trace.outputs_json + repr((trace.failure, trace.files_read, trace.notes))
        return any(map(text.__contains__, _spellings(self.steps.secrets)))

    def order(self, cell: str, **options: Any) -> Order:
        return Order(cell, self.steps, self.survey, self.ledger, **options)

    async def carry_out(
        self,
        order: Order,
        host: KernelExecutor,
        collector: OutputCollector,
        on_input: OnInput | None = None,
        fresh: bool = False,
    ) -> Attempt:
        step, timeout = order.step, self.timeout_of(order.step)
        serve = CellCall(self, step, collector, fresh).serve if step.program.services else None
        if order.code and step.program.lent_packages:

            async def borrow() -> None:
                order.request["arguments"]["borrowed"] = await self.borrow(
                    step.program.lent_packages, step
                )

            if failure := await host.supervise(borrow(), timeout):
                return Attempt(failure=failure)
        return await host.carry_out(order.code, order.request, collector, timeout, on_input, serve)

    async def borrow(self, packages: Sequence[str], step: Step | None = None) -> list[str]:
        """Folders for `strata_kernel.fallback_packages.using_fallbacks`. Raises `CellError`."""
        environment = self.environment_of(step)
        if environment is None or environment.own:
            return []
        from strata.environments.overlay import ensure_tools

        try:
            return await asyncio.to_thread(ensure_tools, environment, packages)
        except SyncError as error:
            raise CellError(str(error)) from None

    def environment_of(self, step: Step | None) -> Environment | None:
        """The Python on this machine that holds a cell's values."""
        return (step and step.kernel and step.kernel.environment) or self.environment

    def pool_of(self, step: Step | None) -> KernelPool:
        """The pool for that."""
        if step and step.kernel and step.kernel.environment:
            return cast("PythonPlace", self.places.of(step.cell.id)).pool()
        return self.pool()

    def host_of(self, cell: str) -> KernelExecutor:
        """The lasting host of the place where a cell runs."""
        place = self.places.of(cell)
        return place.host if place else self.host

    def new_host(self, cell: str, listener: Listener) -> KernelExecutor:
        """A further host in that place, for the caller to close."""
        place = self.places.of(cell)
        return place.new_host(listener) if place else KernelExecutor(self.pool, listener)

    def replays(self, cell: str, resident: Collection[str]) -> set[str]:
        """The cells to replay first in a cell's own place. `crossing` sees to the others."""
        steps = self.steps.by_id
        needed = plan.replays(self.survey, self.ledger, cell, resident)
        return {other for other in needed if steps[other].place == steps[cell].place}

    def timeout_of(self, step: Step) -> float:
        return step.settings.timeout or self.options.default_timeout

    def pool(self) -> KernelPool:
        """The pool for the present interpreter, folder and variables."""
        if self.spec is None:
            raise KernelDied("The notebook's environment is not ready.")
        if self._pool is None or self._pool.spec != self.spec:
            old = self._pool
            self._pool = KernelPool(self.spec, self.options.pool_size, self.options.limiter)
            self._pool.warm(self.steps.imports_to_do_ahead())
            if old:
                self.in_background(old.close())
        return self._pool

    @property
    def has_pool(self) -> bool:
        return self._pool is not None

    async def close(self) -> None:
        await self.host.close()
        await self.places.close()
        if self.sharing:
            await self.sharing.close()
        await self.mirrors.close()
        await self._tasks.wait()
        if self._pool:
            await self._pool.close()
        self.ledger.flush()
        self.store.close()


def _inode(folder: os.PathLike[str]) -> int | None:
    try:
        return os.stat(folder).st_ino
    except OSError:
        return None


def _spellings(secrets: Iterable[str]) -> Iterable[str]:
    return (form for secret in secrets for form in (secret, json.dumps(secret)[1:-1]))
