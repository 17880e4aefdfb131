"""One connection to a relay, and the kernel that runs behind it."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from strata.backends.remote.config import WorkerAddress, WorkerError
from strata.backends.remote.gateway import reach_gateway
from strata.backends.remote.transport import SocketCarrier, reach_executor
from strata.environments.environment import Environment
from strata.kernels.client import KernelClient
from strata_kernel.messages import LeanSession, Message
from strata_kernel.process import Process
from strata_kernel.remote import PROTOCOL
from strata_kernel.remote.transport import ConnectionLost, PacketStream


class WorkerInfo(Struct, frozen=True):
    """What a worker reports in the handshake: its Python, and where it keeps files and blobs."""

    abi: str = ""
    python_version: str = ""
    folder: str = ""
    blobs: str = ""


class WorkerConnection:
    """`strata_kernel.remote.relay` describes the other end. Calls raise `WorkerError`."""

    def __init__(self, address: WorkerAddress, carrier: SocketCarrier) -> None:
        self.address = address
        self.info = WorkerInfo()  # Empty until the handshake.
        self.lost: str | None = None
        self.process: RemoteProcess | None = None
        self.wire = PacketStream(carrier)
        self._carrier = carrier
        self._refusal: WorkerError | None = None
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._hung_up = asyncio.Event()
        self._serving = asyncio.create_task(self._serve())

    @classmethod
    async def open(
        cls, address: WorkerAddress, environment: Environment, scope: str, notebook: str
    ) -> WorkerConnection:
        if address.backend == "gateway":
            connection = cls(address, await reach_gateway(address, environment))
        else:
            connection = cls(address, await reach_executor(address))
        try:
            reply = await connection.call("enter", PROTOCOL, scope, notebook, address.working_dir)
            connection.info = convert(reply, WorkerInfo)
            if connection.info.abi != environment.abi:
                raise address.other_python(
                    connection.info.python_version, environment.python_version
                )
        except BaseException:
            await connection.close()
            raise
        return connection

    async def call(self, method: str, *arguments: Any, piece: bytes | None = None) -> Any:
        self.raise_if_lost()
        number = next(self._numbers)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        fields = {"id": number, "method": method, "arguments": arguments}
        self.wire.send("call", fields, [] if piece is None else [piece])
        try:
            result, error = await answer
        finally:
            del self._answers[number]
        self.raise_if_lost()
        if error is not None:
            raise self.address.error(f"failed: {error}", "failed")
        return result

    def raise_if_lost(self) -> None:
        if self._refusal:
            raise self._refusal
        if self.lost:
            problem = "was lost" if self.info.abi else "cannot be used"
            raise self.address.error(f"{problem}: {self.lost}.", "lost")

    async def start_kernel(
        self, variables: Mapping[str, str], imports: Sequence[str]
    ) -> RemoteKernel:
        started = await self.call("start", dict(variables), imports)
        self.process = RemoteProcess(self, started["key"], started["packages"])
        kernel = await RemoteKernel.connect(self.process)
        assert isinstance(kernel, RemoteKernel)
        return kernel

    def hang_up(self, why: str = "the link was closed") -> None:
        if self.lost:
            return
        self.lost = why
        self._hung_up.set()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result((None, why))
        if self.process:
            self.process.died(why)

    async def close(self) -> None:
        self.hang_up()
        await asyncio.shield(self._serving)

    async def _serve(self) -> None:
        async def run() -> None:
            try:
                await self.wire.run(self._on_packet)
            except ConnectionLost as loss:
                self.hang_up(str(loss))
            except WorkerError as refusal:
                self._refusal = refusal

        running = asyncio.create_task(run())
        running.add_done_callback(lambda _: self.hang_up())
        try:
            await self._hung_up.wait()
        finally:
            running.cancel()
            await self._carrier.close()

    def _on_packet(self, kind: str, fields: dict[str, Any], frames: list[bytes]) -> None:
        if kind == "answer":
            if (answer := self._answers.get(fields["id"])) and not answer.done():
                answer.set_result(
                    (frames[0] if frames else fields.get("result"), fields.get("error"))
                )
        elif kind == "full":
            self.wire.send("taken")
        elif self.process and kind == "died":
            self.process.died(str(fields["how"]))
        elif self.process and not self.process.death:
            self.process.channels[kind].take(frames)


class RemoteProcess(Process):
    def __init__(self, connection: WorkerConnection, key: str, packages: str) -> None:
        super().__init__(Path(), key)
        self.connection = connection
        self.packages = packages  # The fingerprint of what was installed when it started.
        self.channels: dict[str, _Channel] = {}

    def interrupt(self, request: int) -> None:
        self.connection.wire.send("interrupt", {"request": request})

    def abandon(self) -> None:
        if not self.death:
            self.connection.hang_up()

    def died(self, how: str) -> None:
        if not self.death:
            self._died(how)

    def _request_shutdown(self) -> None:
        if not self.death:  # Else the link may have another kernel by now.
            self.connection.wire.send("kill")


class RemoteKernel(KernelClient):
    def __init__(self, process: RemoteProcess) -> None:
        self.process = process
        super().__init__(process)
        process.connection.wire.send("connect", {"identity": self._session.session})

    def _open(self, channel: str, kind: int, handle: Callable[[Message], None]) -> Any:
        opened = _Channel(self.process.connection.wire, channel, self._session, handle)
        return self.process.channels.setdefault(channel, opened)


class _Channel:
    def __init__(
        self, wire: PacketStream, name: str, session: LeanSession, handle: Callable[[Message], None]
    ) -> None:
        self._wire, self._name, self._session, self._handle = wire, name, session, handle
        self._open = True

    def send(self, frames: Sequence[bytes]) -> None:
        if self._open:
            self._wire.send(self._name, None, frames)

    def take(self, frames: list[bytes]) -> None:
        self._handle(self._session.deserialize(self._session.feed_identities(frames)[1]))

    def read(self) -> None:
        """Messages come in order and are handled as they do, so none is ever waiting."""

    def close(self) -> None:
        self._open = False
