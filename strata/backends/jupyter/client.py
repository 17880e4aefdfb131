"""The client of a kernel that is not ours, and so follows nothing but the Jupyter protocol."""

from __future__ import annotations

import asyncio
import itertools
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import zmq

from strata.kernels import client
from strata.kernels.client import Handler, KernelChannel, KernelClient, KernelReply
from strata_kernel.messages import LeanSession, Message
from strata_kernel.process import KernelDied, Process

_IDLE_SECONDS = 5  # A kernel may drop its "idle", so this much silence after a reply ends a cell.
_RETRY_SECONDS = 0.05


class KernelConnection(Process):
    """A kernel's process, together with a way to open its channels."""

    @abstractmethod
    def open(self, channel: str, session: LeanSession, handler: Handler) -> KernelChannel: ...

    async def shut_down(self) -> None:
        """Let an idle kernel exit by itself, before `kill`."""


class JupyterKernel(KernelClient):
    """A client of any Jupyter kernel. It relies on status messages, which ours leave out."""

    def __init__(self, connection: KernelConnection) -> None:
        self.language = ""
        self.connection = connection
        self._activity = asyncio.Event()  # Set by any output, and when a request ends.
        self._busy: set[str] = set()  # Our requests that the kernel has begun.
        self._idle: set[str] = set()  # Those whose output has all arrived.
        # Stops a cell that asks for input when nobody can answer.
        self._refusing_input: asyncio.Task[None] | None = None
        super().__init__(connection)
        self._numbers = itertools.repeat(0)  # So that a kernel of Strata's behaves like any other.

    @classmethod
    async def wait_for_ready(
        cls, connection: KernelConnection, seconds: float, timeout_message: str
    ) -> JupyterKernel:
        """Repeat a request until iopub delivers too: it drops all until we have subscribed."""
        kernel = cls(connection)
        async with client.handshake_timeout(connection, seconds, timeout_message):
            while not (kernel.language and kernel._activity.is_set()):
                info = await kernel.request("kernel_info_request", {})
                kernel.language = str(info.get("language_info", {}).get("name") or "?").lower()
                with suppress(TimeoutError):
                    await asyncio.wait_for(kernel._activity.wait(), _RETRY_SECONDS)
        return kernel

    @property
    def is_idle(self) -> bool:
        return self.alive and not self._requests

    async def execute(
        self,
        code: str,
        metadata: dict[str, Any],
        on_message: client.OnMessage,
        on_input: client.OnInput | None = None,
    ) -> KernelReply:
        """`metadata` is for our own kernels, and is not sent."""
        self._refusing_input = None
        try:
            content = (await super().execute(code, {}, on_message, on_input)).content
        except KernelDied:
            if not self._refusing_input:
                raise
        if self._refusing_input:
            content = {"status": "error", "ename": "StdinNotImplementedError"}
        for payload in content.get("payload") or ():
            if payload.get("source") == "page":  # Help, for which there is no pager.
                on_message("display_data", {"data": payload["data"]}, {}, ())
        if content["status"] != "ok":
            content = _as_error(content)
        return KernelReply(content, {"strata": {}})

    async def execute_silent(self, code: str, expression: str | None = None) -> dict[str, Any]:
        """Run code of our own, which leaves no output or history. Returns the reply's content."""
        content = {
            "code": code,
            "silent": True,
            "store_history": False,
            "allow_stdin": False,
            "user_expressions": {"value": expression} if expression else {},
            "stop_on_error": False,
        }
        return (await self._submit("execute_request", content, None, lambda *_: None)).content

    async def stop_running(self, grace: float | None = client.GRACE_SECONDS) -> None:
        """An interrupt hits whatever runs, so it is sent only once that is a request of ours."""
        waiting = {key for key, request in self._requests.items() if request.on_message}
        deadline = self._loop.time() + (grace or client.GRACE_SECONDS)
        while waiting & self._requests.keys() and waiting.isdisjoint(self._busy):
            self._activity.clear()
            try:
                await asyncio.wait_for(self._activity.wait(), deadline - self._loop.time())
            except TimeoutError:
                return await self.connection.kill()
        return await super().stop_running(grace)

    async def close(self) -> None:
        is_idle, self._closing = self.is_idle, True
        try:
            if is_idle:
                await self.connection.shut_down()
        finally:
            await self.connection.kill()

    def _open(self, channel: str, handler: Handler) -> KernelChannel:
        return self.connection.open(channel, self._session, handler)

    def _on_output(self, message: Message) -> None:
        self._activity.set()
        request_id, content = message["parent_header"].get("msg_id"), message["content"]
        if message["msg_type"] == "error":
            message["content"] = _as_error(content)
        if request_id not in self._requests:
            if client.ORIGIN in message["parent_header"]:  # It answers a widget's message.
                super()._on_output(message)
            return  # Or another client's request, or none.
        if message["msg_type"] == "status":
            if content.get("execution_state") == "idle":
                self._idle.add(request_id)
            else:
                self._busy.add(request_id)
        super()._on_output(message)

    def _on_stdin(self, message: Message) -> None:
        request = self._requests.get(message["parent_header"].get("msg_id"))
        if request and not request.on_input:  # IRkernel asks even when told that nobody is there.
            self._refusing_input = self._loop.create_task(self.stop_running())
        super()._on_stdin(message)

    def _finish_if_complete(self, request_id: str, request: client.PendingRequest) -> None:
        if request_id in self._idle or not request.on_message:
            super()._finish_if_complete(request_id, request)

    def _on_reply(self, message: Message) -> None:
        super()._on_reply(message)
        if (request_id := message["parent_header"].get("msg_id")) in self._requests:
            self._finish_if_silent(request_id, -1)

    def _finish_if_silent(self, request_id: str, received: int) -> None:
        if (request := self._requests.get(request_id)) is None:
            return
        if request.received == received:
            super()._finish_if_complete(request_id, request)
        else:
            so_far = request.received
            self._loop.call_later(_IDLE_SECONDS, self._finish_if_silent, request_id, so_far)

    def _forget(self, request_id: str) -> None:
        self._busy.discard(request_id)
        self._idle.discard(request_id)
        self._activity.set()
        super()._forget(request_id)


def channel_socket(info: Mapping[str, Any], channel: str, identity: bytes) -> zmq.Socket[bytes]:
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
    info: Mapping[str, Any], channel: str, session: LeanSession, handler: Handler
) -> KernelChannel:
    socket = channel_socket(info, channel, session.bsession)
    socket.connect(address_of(info, channel))
    return client.ZmqChannel(socket, session, handler)


def _as_error(content: dict[str, Any]) -> dict[str, Any]:
    """An error with every field. Kernels omit some: bash_kernel gives only an exit status."""
    name, value = content.get("ename") or "Error", str(content.get("evalue") or "").strip()
    if content.get("status") in ("abort", "aborted"):
        name, value = "Aborted", value or "the kernel stopped the cell"
    elif not content.get("ename") and value.isdecimal():
        value = f"exit status {value}"
    traceback = content.get("traceback") or [f"{name}: {value}"]
    lines = [traceback] if isinstance(traceback, str) else traceback
    return {"status": "error", "ename": name, "evalue": value, "traceback": lines}
