"""Pools that keep spare kernels, with a notebook's libraries already imported."""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from strata import system
from strata.environments.distributions import follow_code
from strata.environments.environment import SyncError
from strata.environments.overlay import ensure_overlay, overlay_path
from strata.kernels.provisioners import ForkProvisioner, LaunchSpec, Provisioner, SpawnProvisioner
from strata.kernels.start_limiter import StartLimiter
from strata_kernel.process import KernelDied, KernelProcess

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

_T = TypeVar("_T")
_REFILL_SECONDS = 0.4  # The first cells need the cores more than the next spare does.


class KernelPool:
    """A source of fresh kernels, which keeps `size` spares from when it is warmed or used."""

    def __init__(
        self,
        spec: LaunchSpec,
        size: int,
        limiter: StartLimiter | None = None,
        *,
        fork: bool = system.CAN_FORK,
    ):
        self._limiter = limiter or StartLimiter()
        self.spec, self.size = spec, size
        self._provisioner_class = ForkProvisioner if fork and size else SpawnProvisioner
        self._provisioner: Provisioner | None = None
        self._modules: tuple[str, ...] = ()
        self._imported: set[str] = set()  # All that the provisioner has been asked for.
        self._spares: list[KernelProcess] = []
        self._filling: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._closed = False

    def warm(self, modules: Sequence[str]) -> None:
        """Start spares with `modules` imported. With no event loop, only `prepare`."""
        if self._closed or not self.size:
            return
        if set(modules) != set(self._modules):
            self._modules = tuple(modules)
            if self._filling:
                self._filling.cancel()
            while self._spares:
                self._spares.pop().abandon()
        self.prepare()
        self.resume_imports()
        with suppress(RuntimeError):
            self._refill()

    def resume_imports(self) -> None:
        """Go on making spares, if that has given way to a kernel that could not wait for one."""
        if self._provisioner:
            self._provisioner.resume_imports()

    def prepare(self) -> None:
        """Start the first process now, whatever the size, for a caller about to need a kernel."""
        overlay = overlay_path(self.spec.environment)
        if not (self._provisioner or self._closed) and (overlay is None or overlay.exists()):
            with suppress(KernelDied):  # `acquire` tries again, and reports it.
                self._start(overlay)

    async def ready(self) -> None:
        """Wait until the spares have started, or failed to."""
        self.resume_imports()
        while self._filling and not self._filling.done():
            await asyncio.wait([self._filling])

    @property
    def is_warm(self) -> bool:
        """Whether a kernel can be had at once, with the libraries imported."""
        provisioner = self._provisioner if self._imported == set(self._modules) else None
        return bool(self._spares or (provisioner and provisioner.is_warm))

    async def acquire(self) -> KernelClient:
        """A kernel that has run nothing, for the caller to close. Raises KernelDied."""
        return await self._take(_connect)

    async def acquire_process(self) -> KernelProcess:
        """Like `acquire`, for a caller that makes its own connection."""
        return await self._take(_if_alive)

    async def _take(self, use: Callable[[KernelProcess], Awaitable[_T]]) -> _T:
        try:
            while self._spares:
                with suppress(KernelDied):
                    return await use(self._spares.pop(0))
            provisioner = await self._provision()
            await _load_client()
            try:
                return await use(await provisioner.launch(spare=False))
            except KernelDied:
                if self._closed or provisioner is self._provisioner:
                    raise
                return await self._take(use)  # The provisioner was replaced meanwhile.
        finally:
            self._refill(delay=_REFILL_SECONDS)

    async def close(self) -> None:
        self._closed = True
        spares, self._spares = self._spares, []
        if self._filling:
            self._filling.cancel()
        await self.ready()
        await asyncio.gather(*(spare.kill() for spare in spares))
        if self._provisioner:
            await self._provisioner.close()

    async def _provision(self) -> Provisioner:
        async with self._starting:
            old = self._provisioner
            # An import cannot be undone, so a fork server with an unwanted module is replaced.
            if old and not (old.usable and self._imported <= set(self._modules)):
                self._provisioner = None
                await old.close()
            overlay = overlay_path(self.spec.environment)
            if not self._provisioner and overlay and not overlay.exists():
                try:
                    overlay = await asyncio.to_thread(ensure_overlay, self.spec.environment)
                except SyncError as error:
                    raise KernelDied(str(error)) from error
            if self._closed:
                raise KernelDied("The kernel pool is closed.")
            return self._provisioner or self._start(overlay)

    def _start(self, overlay: Path | None) -> Provisioner:
        self._provisioner = self._provisioner_class(self.spec, overlay, self._modules)
        self._imported = set(self._modules)
        return self._provisioner

    def _refill(self, delay: float = 0) -> None:
        previous = self._filling
        is_filling = previous and not previous.done() and not previous.cancelling()
        if self.size and not self._closed and not is_filling:
            self._filling = asyncio.get_running_loop().create_task(self._fill(previous, delay))

    async def _fill(self, previous: asyncio.Task[None] | None, delay: float) -> None:
        if previous:
            await asyncio.wait([previous])
        await asyncio.sleep(delay)
        with suppress(KernelDied):  # `acquire` tries again, and reports it.
            provisioner = await self._provision()
            await _load_client()
            self._imported |= set(self._modules)
            if self._modules:  # While the fork server imports them, and with no wait for it.
                follow = partial(follow_code, self.spec.environment, self._modules)
                asyncio.get_running_loop().run_in_executor(None, follow)
            await provisioner.preimport(self._modules)
            while len(self._spares) < self.size:
                try:
                    await self._limiter.acquire(self)
                    self._spares.append(await provisioner.launch(spare=True))
                finally:
                    self._limiter.release(self)


class SharedPools:
    """The pools of several runners that work at once, so that libraries are imported only once."""

    def __init__(self) -> None:
        self._pools: list[_SharedPool] = []

    def pool_for(self, spec: LaunchSpec, limiter: StartLimiter) -> KernelPool:
        pool = next((each for each in self._pools if each.spec == spec), None)
        if pool is None:
            self._pools.append(pool := _SharedPool(spec, 1, limiter))
        return pool

    async def close(self) -> None:
        await asyncio.gather(*(KernelPool.close(pool) for pool in self._pools))


class _SharedPool(KernelPool):
    """A pool whose first kernels wait for its imports, and that only `SharedPools` closes."""

    _has_imported = False

    async def acquire(self) -> KernelClient:
        if not self._has_imported:
            await self.ready()
            self._has_imported = True
        return await super().acquire()

    async def close(self) -> None:
        """Other runners may still need it."""


async def _load_client() -> None:
    """Import ZeroMQ and jupyter_client while the first kernel starts, off the event loop."""
    if not hasattr(sys.modules.get("strata.kernels.client"), "KernelClient"):
        await asyncio.to_thread(importlib.import_module, "strata.kernels.client")


async def _connect(process: KernelProcess) -> KernelClient:
    from strata.kernels.client import KernelClient

    return await KernelClient.connect(process)


async def _if_alive(process: KernelProcess) -> KernelProcess:
    if process.death:
        raise KernelDied(process.death)
    return process
