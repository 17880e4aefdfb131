"""Reaching a kernel of a running Jupyter Server, over its WebSocket."""

from __future__ import annotations

import asyncio
import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tornado.websocket import WebSocketClientConnection, WebSocketError

from strata.backends.jupyter.attach_file import GREETING_SECONDS, HUNG_UP
from strata.backends.jupyter.client import Handle, JupyterKernel, KernelConnection
from strata.backends.remote.config import WorkerAddress, WorkerError
from strata.backends.remote.gateway import split_binary
from strata.backends.remote.transport import ask, open_socket
from strata.kernels.client import Channel
from strata_kernel.messages import LeanSession
from strata_kernel.process import KernelDied

TOKEN = "JUPYTER_TOKEN"
_ASK_SECONDS = 15
_LARGEST_MESSAGE = 1 << 30
_ROUTE = re.compile(
    r"(?P<base>.*?)(?:/api/kernels/(?P<id>[^/]+)"
    r"|/(?:(?:lab|doc)(?:/workspaces/[^/]+)?/tree|notebooks)/(?P<path>.+)|/lab|/tree)?/?"
)
_PARTS = ("header", "parent_header", "metadata", "content")


async def attach_by_url(url: str, token: str | None) -> JupyterKernel:
    """`url` is a kernel's, or that of a notebook which has one. Raises KernelDied."""
    address, kernel_id, path = _parse(url, token)
    try:
        route = f"/api/kernels/{quote(kernel_id or await _kernel_of(address, path), safe='')}"
        await ask(address, "GET", route, None, _ASK_SECONDS)
        channels = f"{route}/channels?session_id={uuid.uuid4().hex}"
        socket = await open_socket(address, channels, GREETING_SECONDS)
    except WorkerError as error:
        problem = str(error).removeprefix("Worker '' ").replace("its token_env", TOKEN)
        raise KernelDied(f"The Jupyter Server {problem}") from None
    silence = f"The kernel at {address.url}{route} does not answer. It may be busy."
    return await JupyterKernel.wait_for_ready(
        _ServerLine(address, route, socket), GREETING_SECONDS, silence
    )


def _parse(url: str, token: str | None) -> tuple[WorkerAddress, str | None, str]:
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise KernelDied("A kernel's URL looks like http://host:8888/api/kernels/ID.")
    route = _ROUTE.fullmatch(parts.path)
    assert route is not None
    token = (parse_qs(parts.query).get("token") or [token or ""])[0].strip()
    if not (token.isascii() and token.isprintable()):
        raise KernelDied(f"{TOKEN} has characters that a header cannot hold.")
    base = f"{parts.scheme}://{parts.netloc}{route['base']}"
    address = WorkerAddress("", "gateway", base, token or None, None, None, {}, None, 1)
    return address, route["id"], unquote(route["path"] or "")


async def _kernel_of(address: WorkerAddress, path: str) -> str:
    sessions = await ask(address, "GET", "/api/sessions", None, _ASK_SECONDS)
    try:
        running = {each["path"]: each["kernel"]["id"] for each in sessions}
    except (TypeError, KeyError):
        raise KernelDied(f"{address.url} is no Jupyter Server.") from None
    if path in running:
        return running[path]
    listed = [f"{address.url}/api/kernels/{each} ({name})" for name, each in running.items()]
    problem = f"{path} has no kernel there" if path else "This URL names no kernel"
    raise KernelDied(f"{problem}. Open notebooks have these: {', '.join(listed) or 'none'}.")


class _ServerLine(KernelConnection):
    def __init__(
        self, address: WorkerAddress, route: str, socket: WebSocketClientConnection
    ) -> None:
        super().__init__(Path(), "")
        self._address, self._route, self._socket = address, route, socket
        cast(Any, socket.protocol).params.max_message_size = _LARGEST_MESSAGE
        self._handles: dict[str, Handle] = {}
        self._interrupting: asyncio.Task[None] | None = None
        self._reading = asyncio.create_task(self._read())

    def open(self, channel: str, session: LeanSession, handle: Handle) -> Channel:
        self._handles[channel] = handle
        return cast(Channel, _SharedChannel(channel, self._socket))

    def interrupt(self, request: int) -> None:
        async def post() -> None:
            with suppress(WorkerError):  # The cell is let go of all the same.
                await ask(self._address, "POST", f"{self._route}/interrupt", {}, _ASK_SECONDS)

        self._interrupting = asyncio.create_task(post())

    def abandon(self) -> None:
        self._end(HUNG_UP)

    def _request_shutdown(self) -> None:
        self.abandon()

    async def _read(self) -> None:
        how = "The Jupyter Server closed the connection."
        try:
            while (raw := await self._socket.read_message()) is not None:
                text, *buffers = [raw] if isinstance(raw, str) else split_binary(raw)
                message = json.loads(text)
                message |= {"msg_type": message["header"]["msg_type"], "buffers": buffers}
                if message["content"].get("execution_state") in ("restarting", "dead"):
                    how = "The kernel on the Jupyter Server has died."
                    break
                # Only the kernel says so, when its owner restarts it or shuts it down.
                if message["msg_type"] == "shutdown_reply":
                    how = "The kernel on the Jupyter Server was restarted or shut down."
                    break
                if handle := self._handles.get(message["channel"]):
                    handle(message)
        except (ValueError, KeyError, TypeError, AttributeError):
            how = "The Jupyter Server sent something unintelligible."
        finally:
            self._end(how)

    def _end(self, how: str) -> None:
        if not self.death:
            self._socket.close()
            self._died(how)


class _SharedChannel:
    """One of the channels that share the WebSocket."""

    def __init__(self, name: str, socket: WebSocketClientConnection) -> None:
        self._name, self._socket = name, socket

    def send(self, frames: Sequence[bytes]) -> None:
        message = dict(zip(_PARTS, map(json.loads, frames[2:6]), strict=True))
        with suppress(WebSocketError):  # The reader is about to say so.
            writing = self._socket.write_message(json.dumps(message | {"channel": self._name}))
            writing.add_done_callback(lambda done: done.cancelled() or done.exception())

    def read(self) -> None:
        """Its messages come in order by themselves."""

    def close(self) -> None:
        """The line closes the socket."""
