"""Spare kernels, started before they are needed."""

from __future__ import annotations

import asyncio
import importlib
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from strata import system
from strata.environments.environment import SyncError
from strata.environments.overlay import ensure_overlay, overlay_path
from strata.kernels.provisioner import (
    ForkProvisioner,
    LaunchSpec,
    Provisioner,
    SpawnProvisioner,
)
from strata_kernel.process import KernelDied, KernelProcess

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

__all__ = ["KernelDied", "KernelPool", "LaunchSpec"]

_T = TypeVar("_T")
_REFILL_SECONDS = 0.4  # The first cells need the cores more than the next spare does.
_PLACES = 3
_HELD_SECONDS = 0.06  # A cell that takes longer goes on without its place.


class StartLimiter:
    """Lets cells and spare kernels start a few at a time, so that a burst cannot starve the server.

    Without it, each turn of the event loop would take a step of every run, and the server would
    wait for a core behind every kernel. A run that is alone never waits.
    """

    def __init__(self) -> None:
        self._inside: dict[object, float] = {}  # With when each came in.
        self._queue: deque[tuple[object, asyncio.Future[None]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def acquire(self, run: object) -> None:
        """Give up the run's place if it has one, and wait behind the others for the next."""
        self._inside.pop(run, None)
        if not self._queue and len(self._inside) < _PLACES:
            self._inside[run] = time.monotonic()
            return
        turn = asyncio.get_running_loop().create_future()
        self._queue.append((run, turn))
        self._let_in()
        await turn

    def release(self, run: object) -> None:
        self._inside.pop(run, None)
        self._let_in()

    def _let_in(self) -> None:
        now = time.monotonic()
        self._inside = {run: at for run, at in self._inside.items() if now - at < _HELD_SECONDS}
        while self._queue and len(self._inside) < _PLACES:
            run, turn = self._queue.popleft()
            if not turn.cancelled():
                self._inside[run] = now
                turn.set_result(None)
        if self._timer:
            self._timer.cancel()
        if self._queue:
            wait = min(self._inside.values()) + _HELD_SECONDS - now
            self._timer = asyncio.get_running_loop().call_later(wait, self._let_in)


class KernelPool:
    """Keeps `size` spares once it is warmed or used. With a size of 0 it keeps no process."""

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

    async def acquire(self) -> KernelClient:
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
                    await self._limiter.acquire(self)
                    self._spares.append(await provisioner.launch(spare=True))
                finally:
                    self._limiter.release(self)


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
