"""The kernels that one notebook has on one worker."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from strata.backends.remote.config import WorkerAddress, WorkerError
from strata.backends.remote.connection import RemoteKernel, WorkerConnection
from strata.environments.environment import Environment
from strata.tasks import BackgroundTasks

_EXIT_SECONDS = 15


@dataclass(frozen=True, slots=True)
class RemoteSpec:
    """The settings that kernels on a worker start with. A change needs a new pool."""

    address: WorkerAddress
    tenant: str
    notebook: str  # Names its working folder there.
    variables: Mapping[str, str] = field(repr=False)
    abi: str
    environment: Environment = field(compare=False)  # Only its Python matters there.


class RemotePool:
    """A source of kernels on one worker, each with a connection of its own.

    The first connection outlives its kernels, so that the machine and its files stay the same.
    """

    def __init__(self, spec: RemoteSpec, imports: Callable[[], Sequence[str]]) -> None:
        self.spec = spec
        self.connect_error: WorkerError | None = None  # While set, connecting fails at once.
        self._imports = imports
        self._connections: dict[WorkerConnection, RemoteKernel | None] = {}
        self._starting: set[WorkerConnection] = set()
        self._tasks = BackgroundTasks()

    @property
    def is_connected(self) -> bool:
        return any(not connection.lost for connection in self._connections)

    async def primary_connection(self) -> WorkerConnection:
        self._forget_lost()
        return next(iter(self._connections), None) or await self._open()

    async def acquire(self) -> RemoteKernel:
        self._forget_lost()
        connection = next(filter(self._is_free, self._connections), None) or await self._open()
        self._starting.add(connection)
        try:
            if connection.process and not await connection.process.ended(_EXIT_SECONDS):
                connection.disconnect("its last kernel would not end")
            kernel = await connection.start_kernel(self.spec.variables, self._imports())
            self._connections[connection] = kernel
        except BaseException:
            connection.disconnect()
            raise
        finally:
            self._starting.discard(connection)
        kernel.process.on_death(lambda: self._tasks.start(self._release(connection)))
        return kernel

    async def close(self) -> None:
        connections, self._connections = self._connections, {}
        await asyncio.gather(*(connection.close() for connection in connections))
        await self._tasks.wait()

    def _is_free(self, connection: WorkerConnection) -> bool:
        kernel = self._connections[connection]
        return connection not in self._starting and not (kernel and kernel.alive)

    def _forget_lost(self) -> None:
        for connection in [each for each in self._connections if each.lost]:
            del self._connections[connection]
            self._tasks.start(connection.close())

    async def _release(self, connection: WorkerConnection) -> None:
        if connection in list(self._connections)[1:] and self._is_free(connection):
            await connection.close()

    async def _open(self) -> WorkerConnection:
        spec = self.spec
        if self.connect_error:
            raise self.connect_error
        try:
            connection = await WorkerConnection.open(
                spec.address, spec.environment, spec.tenant, spec.notebook
            )
        except WorkerError as error:
            self.connect_error = None if self.is_connected else error
            raise
        self._connections[connection] = None
        return connection
