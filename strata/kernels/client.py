"""The client of one kernel: Jupyter messages over ZeroMQ, read straight from the event loop."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import zmq
from msgspec import Struct

from strata.kernels.comms import CommMessage, Comms
from strata.kernels.outputs import UPDATE
from strata.kernels.requests import OnInput, Origin
from strata.kernels.widget_displays import follow_displays
from strata_kernel import messages
from strata_kernel.common.records import NO_WIDGETS
from strata_kernel.messages import NUMBER, PUBLISHED, STORING, LeanSession, Message
from strata_kernel.process import KernelDied, Process

OnMessage = Callable[[str, dict[str, Any], dict[str, Any], Sequence[bytes]], None]
"""Takes an iopub message's type, content, metadata and buffers."""
Handler = Callable[[Message], None]
"""Takes each message that arrives on one channel."""

ORIGIN = "strata_origin"  # A header field of a request, which the messages that it causes echo.
_HANDSHAKE_SECONDS = 30
_SHUTDOWN_SECONDS = 2
GRACE_SECONDS = 2.0  # For an interrupted cell to end, before its kernel is killed.
_STORING_SECONDS = 60  # After that, for the kernel to store what the cell had made.
_READ_SECONDS = 0.005  # After this long, a flood gives the event loop a turn.
_END_OF_INPUT = "\x04"

log = logging.getLogger(__name__)


OnUnclaimed = Callable[[str, dict[str, Any], dict[str, Any], Sequence[bytes], Origin], None]
"""Like `OnMessage`, with the origin of the request that caused the message."""


class KernelReply(Struct, frozen=True):
    """A kernel's reply to one request."""

    content: dict[str, Any]
    metadata: dict[str, Any]


class PendingRequest(Struct):
    """A request that the kernel has yet to answer. It is kept even if its caller stops waiting."""

    number: int
    result: asyncio.Future[KernelReply]
    on_message: OnMessage | None = None
    on_input: OnInput | None = None
    reply: KernelReply | None = None
    received: int = 0  # How many iopub messages it has caused so far.
    input_task: asyncio.Task[None] | None = None
    ended: asyncio.Event | None = None
    is_storing: bool = False


@asynccontextmanager
async def handshake_timeout(process: Process, seconds: float, message: str) -> AsyncIterator[None]:
    """End the process if the block is cancelled or late. Lateness raises KernelDied(message)."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        await process.kill()
        raise KernelDied(message) from None
    except asyncio.CancelledError:
        process.abandon()
        raise


class KernelClient:
    """A client of one of Strata's kernels. Subclasses reach kernels by other channels."""

    def __init__(self, process: Process) -> None:
        self.on_unclaimed: OnUnclaimed | None = None  # For output of no running request.
        self.on_comms_lost: Callable[[list[str]], None] | None = None
        self.comms = Comms()
        self.last_output_id = ""  # As in the kernel's `IOPubPublisher`.
        self._last_request: dict[str, int] = {}  # The number of each cell's latest.
        self._process = process
        self._loop = asyncio.get_running_loop()
        self._session = LeanSession(key=process.key.encode())
        self._numbers: Iterator[int] = itertools.count(1)
        self._requests: dict[str, PendingRequest] = {}
        self._closing = False
        self._stdin = self._open("stdin", self._on_stdin)
        self._shell = self._open("shell", self._on_reply)
        self._iopub = self._open("iopub", self._on_output)
        process.on_death(self._on_death)

    @classmethod
    async def connect(cls, process: Process) -> Self:
        kernel = cls(process)
        message = "The kernel started but does not answer."
        async with handshake_timeout(process, _HANDSHAKE_SECONDS, message):
            await kernel.request("comm_info_request", {})
        return kernel

    @property
    def alive(self) -> bool:
        return self._process.death is None and not self._closing

    @property
    def connection_file(self) -> Path:
        """For another Jupyter client, such as a console."""
        return self._process.directory / "connection.json"

    async def execute(
        self,
        code: str,
        metadata: dict[str, Any],
        on_message: OnMessage,
        on_input: OnInput | None = None,
    ) -> KernelReply:
        """Run code, and return once its reply and all its output are here. Raises KernelDied."""
        content = {
            "code": code,
            "silent": False,
            "store_history": False,
            "user_expressions": {},
            "allow_stdin": on_input is not None,
            "stop_on_error": False,
        }
        return await self._submit("execute_request", content, metadata, on_message, on_input)

    async def request(
        self, msg_type: str, content: dict[str, Any], is_work: bool = False
    ) -> dict[str, Any]:
        """The reply's content. A kernel answers in order, so this waits for a running cell.

        With `is_work`, `stop_running` treats it as it does a cell.
        """
        on_message = (lambda *_: None) if is_work else None
        return (await self._submit(msg_type, content, None, on_message)).content

    def notify(self, msg_type: str, content: dict[str, Any]) -> None:
        """Send a message that has no reply."""
        if self.alive:
            header = self._session.msg_header(msg_type) | {NUMBER: next(self._numbers)}
            self._send(self._shell, header, content)

    def send_comm(
        self,
        msg_type: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
        buffers: Sequence[bytes] = (),
        origin: Origin = Origin(),  # noqa: B008 (it is frozen)
    ) -> None:
        """Send a widget's message. What it causes goes to `on_unclaimed`."""
        if msg_type not in ("comm_open", "comm_msg", "comm_close"):
            raise ValueError(f"{msg_type!r} is not a comm message.")
        if self.alive:
            header = self._session.msg_header(msg_type) | {NUMBER: next(self._numbers)}
            header[ORIGIN] = [origin.cell_id, origin.message_id]
            self.comms.take(CommMessage(msg_type, content, {}, buffers), from_kernel=False)
            self._send(self._shell, header, content, metadata, buffers)

    async def ask_supervisor(self, question: str) -> Any:
        return await self._process.ask(question)

    def interrupt(self) -> None:
        """Interrupt whatever the kernel is running, even for another client."""
        self._process.interrupt(0)

    async def stop_running(self, grace: float | None = GRACE_SECONDS) -> None:
        """Interrupt what was sent to `execute`, and kill the kernel if it runs on for `grace`."""
        running = [request for request in self._requests.values() if request.on_message]
        if not running:
            return
        last = running[-1]
        last.ended = last.ended or asyncio.Event()
        was_storing = last.is_storing
        self._process.interrupt(last.number)
        with suppress(TimeoutError):
            await asyncio.wait_for(last.ended.wait(), grace)
        if last.is_storing and not was_storing:
            with suppress(TimeoutError):
                await asyncio.wait_for(last.ended.wait(), _STORING_SECONDS)
        if not last.ended.is_set():
            await self._process.kill()

    async def close(self) -> None:
        """End the kernel and all that it started. An idle one first runs its exit handlers."""
        try:
            if self.alive and not self._requests:
                self._closing = True
                header = self._session.msg_header("shutdown_request") | {NUMBER: 0}
                self._send(self._shell, header, {"restart": False})
                await self._process.ended(_SHUTDOWN_SECONDS)
        finally:
            self._closing = True
            await self._process.kill()

    def _open(self, channel: str, handler: Handler) -> KernelChannel:
        directory, identity = self._process.directory, self._session.bsession
        socket = messages.connect(zmq.Context.instance(), directory, channel, identity)
        return ZmqChannel(socket, self._session, handler)

    def _submit(
        self,
        msg_type: str,
        content: Message,
        metadata: Message | None = None,
        on_message: OnMessage | None = None,
        on_input: OnInput | None = None,
    ) -> asyncio.Future[KernelReply]:
        if not self.alive:
            raise KernelDied(self._process.death or "The kernel was closed.")
        number, result = next(self._numbers), self._loop.create_future()
        header: Message = self._session.msg_header(msg_type) | {NUMBER: number}
        if cell_id := (metadata or {}).get("strata", {}).get("cell"):
            header[ORIGIN], self._last_request[cell_id] = [cell_id, None], number
        self._send(self._shell, header, content, metadata)
        self._requests[header["msg_id"]] = PendingRequest(number, result, on_message, on_input)
        return result

    def _send(
        self,
        channel: KernelChannel,
        header: Message,
        content: Message,
        metadata: Message | None = None,
        buffers: Sequence[bytes] = (),
    ) -> None:
        frames = self._session.frames(header, b"{}", metadata, messages.pack(content))
        channel.send([*frames, *buffers])

    def _on_reply(self, message: Message) -> None:
        request_id = message["parent_header"].get("msg_id")
        if request := self._requests.get(request_id):
            request.reply = KernelReply(message["content"], message["metadata"])
            self._finish_if_complete(request_id, request)

    def _on_output(self, message: Message) -> None:
        msg_type, parent = message["msg_type"], message["parent_header"]
        content, rest = message["content"], (message["metadata"], message["buffers"])
        if msg_type not in NO_WIDGETS:
            self.last_output_id = message.get("msg_id", "")
        if msg_type.startswith("comm_"):
            self.comms.take(CommMessage(msg_type, content, *rest), from_kernel=True)
        update = None
        if self.comms.targets or self.comms.displays:
            content, update = follow_displays(self.comms, msg_type, content)
        taken: list[tuple[str, Message, Message, Sequence[bytes]]] = [(msg_type, content, *rest)]
        if update:
            taken.append((UPDATE, update, {}, ()))
        request = self._requests.get(request_id := parent.get("msg_id"))
        if request and request.on_message:
            request.received += 1
            request.is_storing |= msg_type == STORING
            try:
                for parts in () if request.result.done() else taken:
                    request.on_message(*parts)
            except Exception as error:
                request.result.set_exception(error)
            self._finish_if_complete(request_id, request)
        elif self.on_unclaimed and msg_type not in ("execute_input", "shutdown_reply"):
            origin = self._origin_of(parent)
            if msg_type != "status" or origin.message_id:
                for parts in taken:
                    self.on_unclaimed(*parts, origin)

    def _origin_of(self, parent: Message) -> Origin:
        """A thread that an earlier run of a cell started no longer belongs to that cell."""
        origin = Origin(*parent.get(ORIGIN, ()))
        is_run = parent.get("msg_type") == "execute_request"
        is_old = is_run and self._last_request.get(origin.cell_id or "") != parent.get(NUMBER)
        return Origin() if is_old else origin

    def _on_stdin(self, message: Message) -> None:
        request = self._requests.get(message["parent_header"].get("msg_id"))
        if request and request.on_input:
            self._iopub.read()  # What was printed before the prompt comes before it.
            answering = self._answer_prompt(request.on_input, message)
            request.input_task = self._loop.create_task(answering)

    async def _answer_prompt(self, on_input: OnInput, message: Message) -> None:
        value = None
        try:
            value = await on_input(message["content"]["prompt"], message["content"]["password"])
        except Exception:
            log.exception("Could not get input for a cell.")
        reply = {"value": _END_OF_INPUT if value is None else value}
        self._send(self._stdin, self._session.msg_header("input_reply"), reply)

    def _finish_if_complete(self, request_id: str, request: PendingRequest) -> None:
        """Resolve a request once its reply, and all the output that this counts, are here."""
        if request.reply and request.received >= request.reply.metadata.get(PUBLISHED, 0):
            request.reply.metadata.pop(PUBLISHED, None)
            if not request.result.done():
                request.result.set_result(request.reply)
            self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        request = self._requests.pop(request_id)
        if request.input_task:
            request.input_task.cancel()
        if request.ended:
            request.ended.set()

    def _on_death(self) -> None:
        for channel in (self._iopub, self._shell, self._stdin):
            channel.close()
        if self.on_comms_lost and self.comms.targets:
            self.on_comms_lost(list(self.comms.targets))
        for request_id, request in list(self._requests.items()):
            if not request.result.done():
                request.result.set_exception(KernelDied(self._process.death))
            self._forget(request_id)


class KernelChannel(ABC):
    """One of a kernel's channels, which passes each incoming message to a `Handler`."""

    @abstractmethod
    def send(self, frames: Sequence[bytes]) -> None: ...

    def read(self) -> None:  # noqa: B027
        """Handle the messages that are waiting, if this kind of channel queues any."""

    def close(self) -> None:  # noqa: B027
        """Release what the channel has to itself."""


class ZmqChannel(KernelChannel):
    """A channel on a ZeroMQ socket. `zmq.asyncio` would cost several futures for each message."""

    def __init__(self, socket: zmq.Socket[bytes], session: LeanSession, handler: Handler) -> None:
        self._socket, self._session, self._handler = socket, session, handler
        self._open = True
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self.read)
        self._loop.call_soon(self.read)

    def send(self, frames: Sequence[bytes]) -> None:
        if self._open:
            with suppress(zmq.Again):  # The kernel has gone, which its supervisor will report.
                messages.send_frames(self._socket, frames, wait=False)
            # The descriptor signals only changes, and sending may have swallowed one.
            self._loop.call_soon(self.read)

    def read(self) -> None:
        deadline = time.monotonic() + _READ_SECONDS
        while self._open and (frames := messages.waiting_frames(self._socket)):
            try:
                self._handler(self._session.deserialize(self._session.feed_identities(frames)[1]))
            except Exception:
                log.exception("Dropped a message from a kernel.")
            if time.monotonic() > deadline:
                self._loop.call_soon(self.read)
                return

    def close(self) -> None:
        self.read()
        self._open = False
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
