"""Spare kernels, started before they are needed."""

from __future__ import annotations

import asyncio
import importlib
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from strata.runtime.environments.environment import SyncError
from strata.runtime.environments.overlay import ensure_overlay, overlay_path
from strata.runtime.kernels.provisioner import (
    ForkProvisioner,
    KernelSpec,
    Provisioner,
    SpawnProvisioner,
)
from strata.runtime.turnstile import Turnstile
from strata_kernel.process import KernelDied, KernelProcess

if TYPE_CHECKING:
    from strata.runtime.kernels.client import Kernel

__all__ = ["KernelDied", "KernelPool", "KernelSpec"]

_T = TypeVar("_T")
_REFILL_SECONDS = 0.4  # The first cells need the cores more than the next spare does.


class KernelPool:
    """Keeps `size` spares once it is warmed or used. With a size of 0 it keeps no process."""

    def __init__(
        self,
        spec: KernelSpec,
        size: int,
        turnstile: Turnstile | None = None,
        *,
        fork: bool = sys.platform == "linux",
    ):
        self._turnstile = turnstile or Turnstile()
        self.spec, self.size = spec, size
        self._kind = ForkProvisioner if fork and size else SpawnProvisioner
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
            self._drop_spares()
        self.prepare()
        with suppress(RuntimeError):
            self._refill()

    def prepare(self) -> None:
        """Start the first process now, whatever the size, for a caller about to need a kernel."""
        overlay = overlay_path(self.spec.environment)
        if not (self._provisioner or self._closed) and (overlay is None or overlay.exists()):
            with suppress(KernelDied):  # Whoever acquires a kernel is told.
                self._start(overlay)

    async def ready(self) -> None:
        """Wait until the spares have started, or failed to."""
        while self._filling and not self._filling.done():
            await asyncio.wait([self._filling])

    async def acquire(self) -> Kernel:
        """A kernel that has run nothing, for the caller to close. Raises KernelDied."""
        return await self._take(_connect)

    async def acquire_process(self) -> KernelProcess:
        """The same, for a caller that makes its own connection."""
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
                return await self._take(use)  # It was replaced meanwhile.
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
            # An import cannot be undone, so a parent that has one too many is replaced.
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
        self._provisioner = self._kind(self.spec, overlay, self._modules)
        self._imported = set(self._modules)
        return self._provisioner

    def _drop_spares(self) -> None:
        if self._filling:
            self._filling.cancel()
        while self._spares:
            self._spares.pop().abandon()

    def _refill(self, delay: float = 0) -> None:
        previous = self._filling
        if self.size and not self._closed:
            loop = asyncio.get_running_loop()
            if not previous or previous.done() or previous.cancelling():
                self._filling = loop.create_task(self._fill(previous, delay))

    async def _fill(self, previous: asyncio.Task[None] | None, delay: float) -> None:
        if previous:
            await asyncio.wait([previous])
        await asyncio.sleep(delay)
        with suppress(KernelDied):  # Whoever acquires a kernel is told.
            provisioner = await self._provision()
            await _load_client()
            self._imported |= set(self._modules)
            await provisioner.preimport(self._modules)
            while len(self._spares) < self.size:
                try:
                    await self._turnstile.take_turn(self)
                    self._spares.append(await provisioner.launch(spare=True))
                finally:
                    self._turnstile.leave(self)


async def _load_client() -> None:
    """Import ZeroMQ and jupyter_client while the first kernel starts, off the event loop."""
    if not hasattr(sys.modules.get("strata.runtime.kernels.client"), "Kernel"):
        await asyncio.to_thread(importlib.import_module, "strata.runtime.kernels.client")


async def _connect(process: KernelProcess) -> Kernel:
    from strata.runtime.kernels.client import Kernel

    return await Kernel.connect(process)


async def _if_alive(process: KernelProcess) -> KernelProcess:
    if process.death:
        raise KernelDied(process.death)
    return process
