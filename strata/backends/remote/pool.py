"""The kernels that one notebook has on one worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from strata.backends.remote.address import Address, WorkerError
from strata.backends.remote.link import RemoteKernel, WorkerConnection
from strata.environments.environment import Environment
from strata.tasks import BackgroundTasks

_EXIT_SECONDS = 15


@dataclass(frozen=True, slots=True)
class RemoteSpec:
    address: Address
    tenant: str
    notebook: str  # Names its working folder there.
    variables: Mapping[str, str] = field(repr=False)
    abi: str
    environment: Environment = field(compare=False)  # Only its Python matters there.


class RemotePool:
    """Its first link outlives kernels, so that the machine and its files stay the same."""

    def __init__(self, spec: RemoteSpec, imports: Callable[[], Sequence[str]]) -> None:
        self.spec = spec
        self.trouble: WorkerError | None = None  # While set, nothing waits to meet it again.
        self._imports = imports
        self._links: dict[WorkerConnection, RemoteKernel | None] = {}
        self._starting: set[WorkerConnection] = set()
        self._tasks = BackgroundTasks()

    @property
    def is_linked(self) -> bool:
        return any(not link.lost for link in self._links)

    async def first_link(self) -> WorkerConnection:
        self._forget_lost()
        return next(iter(self._links), None) or await self._open()

    async def acquire(self) -> RemoteKernel:
        self._forget_lost()
        link = next(filter(self._is_free, self._links), None) or await self._open()
        self._starting.add(link)
        try:
            if link.process and not await link.process.ended(_EXIT_SECONDS):
                link.hang_up("its last kernel would not end")
            kernel = self._links[link] = await link.start_kernel(
                self.spec.variables, self._imports()
            )
        except BaseException:
            link.hang_up()
            raise
        finally:
            self._starting.discard(link)
        kernel.process.on_death(lambda: self._tasks.start(self._release(link)))
        return kernel

    async def close(self) -> None:
        links, self._links = self._links, {}
        await asyncio.gather(*(link.close() for link in links))
        await self._tasks.wait()

    def _is_free(self, link: WorkerConnection) -> bool:
        kernel = self._links[link]
        return link not in self._starting and not (kernel and kernel.alive)

    def _forget_lost(self) -> None:
        for link in [link for link in self._links if link.lost]:
            del self._links[link]
            self._tasks.start(link.close())

    async def _release(self, link: WorkerConnection) -> None:
        if link in list(self._links)[1:] and self._is_free(link):
            await link.close()

    async def _open(self) -> WorkerConnection:
        spec = self.spec
        if self.trouble:
            raise self.trouble
        try:
            link = await WorkerConnection.open(
                spec.address, spec.environment, spec.tenant, spec.notebook
            )
        except WorkerError as error:
            self.trouble = None if self.is_linked else error  # A full cluster may soon have room.
            raise
        self._links[link] = None
        return link
