"""Connections to the relay on a worker, and the kernel that runs behind each."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from strata.backends.remote.config import WorkerAddress, WorkerError
from strata.backends.remote.gateway import connect_gateway
from strata.backends.remote.project import PathWithheld, Project, ProjectFiles
from strata.backends.remote.ssh import SshTransport
from strata.backends.remote.transport import WebSocketTransport, open_socket
from strata.environments.environment import Environment
from strata.kernels.choices import EXECUTE_ROUTE
from strata.kernels.client import Handler, KernelChannel, KernelClient
from strata.tasks import BackgroundTasks
from strata_kernel.messages import LeanSession
from strata_kernel.process import Process
from strata_kernel.remote import PROTOCOL
from strata_kernel.remote.transport import ConnectionLost, PacketStream

_EXIT_SECONDS = 15


class WorkerInfo(Struct, frozen=True):
    """What a worker reports in the handshake: its Python, and where it keeps files and blobs."""

    abi: str = ""
    python_version: str = ""
    folder: str = ""
    blobs: str = ""
    copy: str = ""  # What stands for this machine's root folder in its copy of the project.


class WorkerConnection:
    """A connection to `strata_kernel.remote.relay` on a worker. Calls raise `WorkerError`."""

    def __init__(
        self, address: WorkerAddress, transport: WebSocketTransport | SshTransport
    ) -> None:
        self.address = address
        self.info = WorkerInfo()  # Empty until the handshake.
        self.lost: str | None = None  # Why the connection has ended.
        self.process: RemoteProcess | None = None
        self.packets = PacketStream(transport)
        self.files: ProjectFiles | None = None  # Unless the worker has its own working folder.
        self.has_unfinished_run = False  # The copy may have changes that were not taken back.
        self._transport = transport
        self._tasks = BackgroundTasks()
        self._error: WorkerError | None = None
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._disconnected = asyncio.Event()
        self._serving = asyncio.create_task(self._serve())

    @classmethod
    async def open(cls, spec: RemoteSpec) -> WorkerConnection:
        address, environment, project = spec.address, spec.environment, spec.project
        if address.backend == "gateway":
            connection = cls(address, await connect_gateway(address, environment))
        elif address.ssh:
            connection = cls(address, await SshTransport.open(address, address.ssh))
        else:
            connection = cls(address, WebSocketTransport(await open_socket(address, EXECUTE_ROUTE)))
        try:
            connection.files = ProjectFiles(project) if project else None
            place = (project.working_dir, project.root) if project else (address.working_dir, None)
            reply = await connection.call("enter", PROTOCOL, spec.tenant, spec.checkout, *place)
            connection.info = info = convert(reply, WorkerInfo)
            if info.abi != environment.abi:
                raise address.python_mismatch(info.python_version, environment.python_version)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def call(self, method: str, *arguments: Any, piece: bytes | None = None) -> Any:
        self.raise_if_lost()
        number = next(self._numbers)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        fields = {"id": number, "method": method, "arguments": arguments}
        self.packets.send("call", fields, [] if piece is None else [piece])
        try:
            result, error = await answer
        finally:
            del self._answers[number]
        self.raise_if_lost()
        if error is not None:
            raise self.address.error(f"failed: {error}", "failed")
        return result

    def raise_if_lost(self) -> None:
        if self._error:
            raise self._error
        if self.lost:
            problem = "was lost" if self.info.abi else "cannot be used"
            raise self.address.error(f"{problem}: {self.lost}.", "lost")

    async def start_kernel(
        self, variables: Mapping[str, str], imports: Sequence[str]
    ) -> RemoteKernel:
        started = await self.call("start", dict(variables), imports)
        self.process = RemoteProcess(
            self, started["key"], started["packages"], started["directory"]
        )
        return await RemoteKernel.connect(self.process)

    def disconnect(self, why: str = "the link was closed") -> None:
        if self.lost:
            return
        self.lost = why
        self._disconnected.set()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result((None, why))
        if self.process:
            self.process.died(why)

    async def close(self) -> None:
        self.disconnect()
        await asyncio.shield(self._serving)

    async def _serve(self) -> None:
        async def run() -> None:
            try:
                await self.packets.run(self._on_packet)
            except ConnectionLost as loss:
                self.disconnect(str(loss))
            except WorkerError as error:
                self._error = error

        running = asyncio.create_task(run())
        running.add_done_callback(lambda _: self.disconnect())
        try:
            await self._disconnected.wait()
        finally:
            running.cancel()
            await self._transport.close()

    def _on_packet(self, kind: str, fields: dict[str, Any], frames: list[bytes]) -> None:
        if kind == "answer":
            if (answer := self._answers.get(fields["id"])) and not answer.done():
                result = frames[0] if frames else fields.get("result")
                answer.set_result((result, fields.get("error")))
        elif kind == "call":
            self._tasks.start(self._answer(fields["id"], fields["method"], fields["arguments"]))
        elif kind == "full":  # Flow control: the relay waits until we have caught up.
            self.packets.send("taken")
        elif self.process and kind == "died":
            self.process.died(str(fields["how"]))
        elif self.process and not self.process.death:
            self.process.channels[kind].receive(frames)

    async def _answer(self, number: int, method: str, arguments: list[Any]) -> None:
        """The relay asks about the project's files, while a cell waits."""
        try:
            if self.files is None:
                raise PathWithheld
            result = await asyncio.to_thread(self.files.answer, method, *arguments)
        except PathWithheld:
            self.packets.send("answer", {"id": number, "error": ""})
        except Exception as error:
            reason = getattr(error, "strerror", None) or repr(error)
            self.packets.send("answer", {"id": number, "error": reason})
        else:
            if isinstance(result, bytes):
                self.packets.send("answer", {"id": number}, [result])
            else:
                self.packets.send("answer", {"id": number, "result": result})


class RemoteProcess(Process):
    """A kernel's process on a worker, controlled through the relay."""

    def __init__(self, connection: WorkerConnection, key: str, packages: str, directory: str):
        super().__init__(Path(directory), key)
        self.connection = connection
        self.packages = packages  # The fingerprint of what was installed when it started.
        self.channels: dict[str, _RelayChannel] = {}

    def interrupt(self, request: int) -> None:
        self.connection.packets.send("interrupt", {"request": request})

    def abandon(self) -> None:
        if not self.death:
            self.connection.disconnect()

    def died(self, how: str) -> None:
        if not self.death:
            self._died(how)

    def request_shutdown(self) -> None:
        if not self.death:  # Else the connection may have another kernel by now.
            self.connection.packets.send("kill")


class RemoteKernel(KernelClient):
    """A client of one of Strata's kernels on a worker."""

    def __init__(self, process: RemoteProcess) -> None:
        self.process = process
        super().__init__(process)
        process.connection.packets.send("connect", {"identity": self._session.session})

    def _open(self, channel: str, handler: Handler) -> KernelChannel:
        opened = _RelayChannel(self.process, channel, self._session, handler)
        return self.process.channels.setdefault(channel, opened)


class _RelayChannel(KernelChannel):
    """A channel whose messages travel as packets of a `WorkerConnection`."""

    def __init__(self, process: RemoteProcess, name: str, session: LeanSession, handler: Handler):
        self._process, self._name, self._session, self._handler = process, name, session, handler

    def send(self, frames: Sequence[bytes]) -> None:
        if not self._process.death:
            self._process.connection.packets.send(self._name, None, frames)

    def receive(self, frames: list[bytes]) -> None:
        self._handler(self._session.deserialize(self._session.feed_identities(frames)[1]))


@dataclass(frozen=True, slots=True)
class RemoteSpec:
    """The settings that kernels on a worker start with. A change needs a new pool."""

    address: WorkerAddress
    tenant: str
    checkout: str  # Names its copy of the project there.
    project: Project | None  # None if the worker has a working folder of its own.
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
        if self.connect_error:
            raise self.connect_error
        try:
            connection = await WorkerConnection.open(self.spec)
        except WorkerError as error:
            self.connect_error = None if self.is_connected else error
            raise
        self._connections[connection] = None
        return connection
