"""Attaching to a running kernel, through its connection file or a Jupyter Server's WebSocket."""

from __future__ import annotations

import asyncio
import json
import re
import uuid
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qs, quote, unquote, urlsplit

import zmq
import zmq.asyncio
from jupyter_core.paths import jupyter_runtime_dir
from tornado.websocket import WebSocketClientConnection, WebSocketError

from strata.backends.jupyter import client
from strata.backends.jupyter.client import JupyterKernel, KernelConnection
from strata.backends.remote.config import WorkerAddress, WorkerError
from strata.backends.remote.transport import decode_jupyter_message, open_socket, request_json
from strata.kernels.client import Handler, KernelChannel
from strata.tasks import BackgroundTasks
from strata_kernel.messages import LeanSession
from strata_kernel.process import KernelDied

_CHANNELS = ("shell", "iopub", "stdin", "control")
_ATTACH_SECONDS = 60
_LARGEST_FILE = 1 << 16
TOKEN = "JUPYTER_TOKEN"
_REPLY_SECONDS = 15
_LARGEST_MESSAGE = 1 << 30
_ROUTE = re.compile(
    r"(?P<base>.*?)(?:/api/kernels/(?P<id>[^/]+)"
    r"|/(?:(?:lab|doc)(?:/workspaces/[^/]+)?/tree|notebooks)/(?P<path>.+)|/lab|/tree)?/?"
)
_PARTS = ("header", "parent_header", "metadata", "content")


class AttachedConnection(KernelConnection):
    """A connection to a kernel that somebody else started. Killing it only disconnects."""

    def abandon(self) -> None:
        self._disconnect("Strata has let go of the kernel, which is still running.")

    def _disconnect(self, reason: str) -> None:
        if not self.death:
            self._close_sockets()
            self._died(reason)

    @abstractmethod
    def _close_sockets(self) -> None: ...


async def attach_by_file(name: str, folder: Path) -> JupyterKernel:
    """A relative name is looked for in `folder`, then among Jupyter's. Raises KernelDied."""
    try:
        paths = [base / Path(name).expanduser() for base in (folder, Path(jupyter_runtime_dir()))]
        path = next((each for each in paths if each.is_file()), None)
        if path is None:
            raise KernelDied(f"There is no connection file {name!r}. Has its kernel ended?")
        with path.open("rb") as file:
            info = json.loads(file.read(_LARGEST_FILE))
        connection = _FileConnection(path, info)
    except KeyError as error:
        raise KernelDied(f"{name} is no connection file: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, zmq.ZMQError) as error:
        raise KernelDied(f"{name} is no connection file: {error}.") from None
    message = f"The kernel of {name} does not answer. It is busy, or the file has an old key."
    return await JupyterKernel.wait_for_ready(connection, _ATTACH_SECONDS, message)


class _FileConnection(AttachedConnection):
    """ZeroMQ sockets to a running kernel. The control socket shows when the kernel has gone."""

    def __init__(self, path: Path, info: dict[str, Any]) -> None:
        super().__init__(path.parent, info["key"])
        if info.get("signature_scheme", "hmac-sha256") != "hmac-sha256":
            raise ValueError("its signature_scheme is not hmac-sha256")
        if info["ip"] in ("0.0.0.0", "*"):
            info["ip"] = "127.0.0.1"
        addresses = {name: client.address_of(info, name) for name in _CHANNELS}  # Checks each.
        self._info, self._session = info, LeanSession(key=self.key.encode())
        self._control = client.channel_socket(info, "control", self._session.bsession)
        # Each new attempt would be an event, and too many unread ones block ZeroMQ's thread.
        self._control.reconnect_ivl = -1
        events = self._control.get_monitor_socket(zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED)
        self._events = zmq.asyncio.Socket.from_socket(events)
        self._watching: asyncio.Future[Any] | None = None
        try:
            self._control.connect(addresses["control"])
        except zmq.ZMQError:
            self._close_sockets()
            raise
        gone = f"The kernel of {path.name} has ended, or cannot be reached."
        self._watching = asyncio.ensure_future(self._events.recv_multipart())
        self._watching.add_done_callback(lambda _: self._disconnect(gone))

    def open(self, channel: str, session: LeanSession, handler: Handler) -> KernelChannel:
        return client.open_channel(self._info, channel, session, handler)

    def interrupt(self, request: int) -> None:
        self._session.send(self._control, "interrupt_request", {})

    def _close_sockets(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._control.disable_monitor()
        self._events.close(0)
        self._control.close()


async def attach_by_url(url: str, token: str | None) -> JupyterKernel:
    """`url` is a kernel's, or that of a notebook which has one. Raises KernelDied."""
    address, kernel_id, path = _parse(url, token)
    try:
        route = f"/api/kernels/{quote(kernel_id or await _kernel_of(address, path), safe='')}"
        await request_json(address, "GET", route, None, _REPLY_SECONDS)
        channels = f"{route}/channels?session_id={uuid.uuid4().hex}"
        socket = await open_socket(address, channels, _ATTACH_SECONDS)
    except WorkerError as error:
        problem = str(error).removeprefix("Worker '' ").replace("its token_env", TOKEN)
        raise KernelDied(f"The Jupyter Server {problem}") from None
    connection = _ServerConnection(address, route, socket)
    message = f"The kernel at {address.url}{route} does not answer. It may be busy."
    return await JupyterKernel.wait_for_ready(connection, _ATTACH_SECONDS, message)


def _parse(url: str, token: str | None) -> tuple[WorkerAddress, str | None, str]:
    """The server, and the kernel's id or else the path of a notebook there."""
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
    address = WorkerAddress("", "gateway", base, token or None)
    return address, route["id"], unquote(route["path"] or "")


async def _kernel_of(address: WorkerAddress, path: str) -> str:
    sessions = await request_json(address, "GET", "/api/sessions", None, _REPLY_SECONDS)
    try:
        running = {each["path"]: each["kernel"]["id"] for each in sessions}
    except (TypeError, KeyError):
        raise KernelDied(f"{address.url} is no Jupyter Server.") from None
    if path in running:
        return running[path]
    listed = [f"{address.url}/api/kernels/{each} ({name})" for name, each in running.items()]
    problem = f"{path} has no kernel there" if path else "This URL names no kernel"
    raise KernelDied(f"{problem}. Open notebooks have these: {', '.join(listed) or 'none'}.")


class _ServerConnection(AttachedConnection):
    """A WebSocket to a Jupyter Server, which carries all the channels of one kernel."""

    def __init__(
        self, address: WorkerAddress, route: str, socket: WebSocketClientConnection
    ) -> None:
        super().__init__(Path(), "")
        self._address, self._route, self._socket = address, route, socket
        cast(Any, socket.protocol).params.max_message_size = _LARGEST_MESSAGE
        self._handlers: dict[str, Handler] = {}
        self._tasks = BackgroundTasks()
        self._tasks.start(self._read())

    def open(self, channel: str, session: LeanSession, handler: Handler) -> KernelChannel:
        self._handlers[channel] = handler
        return _WebSocketChannel(channel, self._socket)

    def interrupt(self, request: int) -> None:
        self._tasks.start(self._post_interrupt())

    async def _post_interrupt(self) -> None:
        with suppress(WorkerError):  # We then disconnect, as from any cell that will not stop.
            route = f"{self._route}/interrupt"
            await request_json(self._address, "POST", route, {}, _REPLY_SECONDS)

    async def _read(self) -> None:
        reason = "The Jupyter Server closed the connection."
        try:
            while (raw := await self._socket.read_message()) is not None:
                message = decode_jupyter_message(raw)
                if message["content"].get("execution_state") in ("restarting", "dead"):
                    reason = "The kernel on the Jupyter Server has died."
                    break
                # The server sends no status when the owner restarts the kernel or shuts it down.
                if message["msg_type"] == "shutdown_reply":
                    reason = "The kernel on the Jupyter Server was restarted or shut down."
                    break
                if handler := self._handlers.get(message["channel"]):
                    handler(message)
        except (ValueError, KeyError, TypeError, AttributeError):
            reason = "The Jupyter Server sent something unintelligible."
        finally:
            self._disconnect(reason)

    def _close_sockets(self) -> None:
        self._socket.close()


class _WebSocketChannel(KernelChannel):
    """One of the channels that share a `_ServerConnection`."""

    def __init__(self, name: str, socket: WebSocketClientConnection) -> None:
        self._name, self._socket = name, socket

    def send(self, frames: Sequence[bytes]) -> None:
        message = dict(zip(_PARTS, map(json.loads, frames[2:6]), strict=True))
        with suppress(WebSocketError):  # `_read` is about to report the closed socket.
            writing = self._socket.write_message(json.dumps(message | {"channel": self._name}))
            writing.add_done_callback(lambda done: done.cancelled() or done.exception())
