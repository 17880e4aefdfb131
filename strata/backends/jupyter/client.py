"""The client of a kernel that is not ours, and so follows nothing but the Jupyter protocol."""

from __future__ import annotations

import asyncio
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import zmq

from strata.kernels.client import (
    Channel,
    KernelClient,
    OnInput,
    OnMessage,
    Pending,
    Reply,
    answering,
)
from strata_kernel.messages import LeanSession, Message
from strata_kernel.process import KernelDied, Process

_IDLE_SECONDS = 5  # A kernel may drop its "idle", so this much silence after a reply ends a cell.
_GREETING_SECONDS = 0.05

Handle = Callable[[Message], None]


class KernelConnection(Process):
    """A kernel's life, and the way to its channels."""

    @abstractmethod
    def open(self, channel: str, session: LeanSession, handle: Handle) -> Channel: ...

    async def take_leave(self) -> None:
        """What an idle kernel is owed before `kill`."""


class JupyterKernel(KernelClient):
    def __init__(self, connection: KernelConnection) -> None:
        self.language = ""
        self.connection = connection
        self._heard = asyncio.Event()
        self._busy: set[str] = set()  # Our requests that the kernel has begun,
        self._idle: set[str] = set()  # and those whose output is all here.
        self._stopping: asyncio.Task[None] | None = None
        super().__init__(connection)
        self._numbers = itertools.repeat(0)  # So that a kernel of Strata's behaves like any other.

    @classmethod
    async def wait_for_ready(
        cls, connection: KernelConnection, seconds: float, silence: str
    ) -> JupyterKernel:
        """Ask until iopub is heard too, as it drops what comes before our subscription."""
        kernel = cls(connection)
        async with answering(connection, seconds, silence):
            while not (kernel.language and kernel._heard.is_set()):
                info = await kernel.request("kernel_info_request", {})
                kernel.language = str(info.get("language_info", {}).get("name") or "?").lower()
                with suppress(TimeoutError):
                    await asyncio.wait_for(kernel._heard.wait(), _GREETING_SECONDS)
        return kernel

    @property
    def is_idle(self) -> bool:
        return self.alive and not self._requests

    async def execute(
        self,
        code: str,
        metadata: dict[str, Any],
        on_message: OnMessage,
        on_input: OnInput | None = None,
    ) -> Reply:
        """`metadata` is for our own kernels, and is not sent."""
        self._stopping = None
        try:
            content = (await super().execute(code, {}, on_message, on_input)).content
        except KernelDied:
            if not self._stopping:
                raise
        if self._stopping:
            content = {"status": "error", "ename": "StdinNotImplementedError"}
        for payload in content.get("payload") or ():
            if payload.get("source") == "page":  # Help, for which there is no pager.
                on_message("display_data", {"data": payload["data"]}, {}, ())
        if content["status"] != "ok":
            content = _as_error(content)
        return Reply(content, {"strata": {}})

    async def execute_silent(self, code: str, expression: str | None = None) -> dict[str, Any]:
        """Run code of our own, which leaves no output or history. Returns the reply's content."""
        content = {"code": code, "silent": True, "store_history": False, "allow_stdin": False}
        wanted = {"user_expressions": {"value": expression} if expression else {}}
        asking = self._ask(
            "execute_request", content | wanted | {"stop_on_error": False}, None, lambda *_: None
        )
        return (await asking).content

    async def stop_running(self, grace: float = 2.0) -> None:
        """An interrupt hits whatever runs, so it is sent only once that is a request of ours."""
        waiting = {key for key, request in self._requests.items() if request.on_message}
        deadline = self._loop.time() + grace
        while waiting & self._requests.keys() and waiting.isdisjoint(self._busy):
            self._heard.clear()
            try:
                await asyncio.wait_for(self._heard.wait(), deadline - self._loop.time())
            except TimeoutError:
                return await self.connection.kill()
        return await super().stop_running(grace)

    async def close(self) -> None:
        is_idle, self._closing = self.is_idle, True
        try:
            if is_idle:
                await self.connection.take_leave()
        finally:
            await self.connection.kill()

    def _open(self, channel: str, kind: int, handle: Handle) -> Channel:
        return self.connection.open(channel, self._session, handle)

    def _on_output(self, message: Message) -> None:
        self._heard.set()
        request_id, content = message["parent_header"].get("msg_id"), message["content"]
        if message["msg_type"] == "error":
            message["content"] = _as_error(content)
        if request_id not in self._requests:
            return  # Other clients' business, or nobody's.
        if message["msg_type"] == "status":
            is_idle = content.get("execution_state") == "idle"
            (self._idle if is_idle else self._busy).add(request_id)
        super()._on_output(message)

    def _on_stdin(self, message: Message) -> None:
        request = self._requests.get(message["parent_header"].get("msg_id"))
        if request and not request.on_input:  # IRkernel asks even when told that nobody is there.
            self._stopping = self._loop.create_task(self.stop_running())
        super()._on_stdin(message)

    def _settle(self, request_id: str, request: Pending) -> None:
        if request_id in self._idle or not request.on_message:
            super()._settle(request_id, request)

    def _on_reply(self, message: Message) -> None:
        super()._on_reply(message)
        if (request_id := message["parent_header"].get("msg_id")) in self._requests:
            self._end_if_silent(request_id, -1)

    def _end_if_silent(self, request_id: str, received: int) -> None:
        if (request := self._requests.get(request_id)) is None:
            return
        if request.received == received:
            super()._settle(request_id, request)
        else:
            self._loop.call_later(_IDLE_SECONDS, self._end_if_silent, request_id, request.received)

    def _end(self, request_id: str) -> None:
        self._busy.discard(request_id)
        self._idle.discard(request_id)
        self._heard.set()
        super()._end(request_id)


def open_socket(info: Mapping[str, Any], channel: str, identity: bytes) -> zmq.Socket[bytes]:
    """A socket for one channel of a connection file, yet to be connected."""
    kind = zmq.SUB if channel == "iopub" else zmq.DEALER
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger, socket.reconnect_ivl = 0, 10
    socket.rcvhwm = socket.sndhwm = 0  # A stock kernel drops what a full queue will not take.
    if channel == "iopub":
        socket.subscribe(b"")
    else:
        socket.identity = identity
    if server_key := info.get("curve_publickey"):
        socket.curve_publickey = socket.curve_serverkey = server_key.encode()
        socket.curve_secretkey = info["curve_secretkey"].encode()
    return socket


def address_of(info: Mapping[str, Any], channel: str) -> str:
    port = info[f"{channel}_port"]
    is_ipc = info.get("transport") == "ipc"
    return f"ipc://{info['ip']}-{port}" if is_ipc else f"tcp://{info['ip']}:{port}"


def open_channel(
    info: Mapping[str, Any], channel: str, session: LeanSession, handle: Handle
) -> Channel:
    socket = open_socket(info, channel, session.bsession)
    socket.connect(address_of(info, channel))
    return Channel(socket, session, handle)


def _as_error(content: dict[str, Any]) -> dict[str, Any]:
    """Kernels leave out what they have no use for: bash_kernel gives only an exit status."""
    name, value = content.get("ename") or "Error", str(content.get("evalue") or "").strip()
    if content.get("status") in ("abort", "aborted"):
        name, value = "Aborted", value or "the kernel stopped the cell"
    elif not content.get("ename") and value.isdecimal():
        value = f"exit status {value}"
    traceback = content.get("traceback") or [f"{name}: {value}"]
    lines = [traceback] if isinstance(traceback, str) else traceback
    return {"status": "error", "ename": name, "evalue": value, "traceback": lines}
