"""HTTP and WebSocket connections to a worker. None follows a redirect, so a token stays put."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.iostream import StreamClosedError
from tornado.simple_httpclient import SimpleAsyncHTTPClient
from tornado.websocket import WebSocketClientConnection, WebSocketError, websocket_connect

from strata.backends.remote.config import WorkerAddress
from strata.kernels.choices import EXECUTE_ROUTE
from strata_kernel.remote.transport import ConnectionLost

_CONNECT_SECONDS = 10
_LONGEST_REPLY = 1 << 20


class SocketCarrier:
    """To a `strata-worker`, whose socket carries a link's bytes as they are."""

    def __init__(self, socket: WebSocketClientConnection) -> None:
        self._socket = socket

    async def read(self) -> bytes:
        message = await self._receive()
        if isinstance(message, str):
            raise ConnectionLost("it does not speak Strata's protocol")
        return message

    async def write(self, chunk: bytes) -> None:
        await self._send(chunk)

    async def close(self) -> None:
        self._socket.close()

    async def _receive(self) -> str | bytes:
        message = await self._socket.read_message()
        if message is None:
            raise ConnectionLost(self._socket.close_reason or "the connection broke")
        return message

    async def _send(self, message: str | bytes) -> None:
        try:
            await self._socket.write_message(message, binary=isinstance(message, bytes))
        except WebSocketError:
            raise ConnectionLost("the connection broke") from None


async def reach_executor(address: WorkerAddress) -> SocketCarrier:
    return SocketCarrier(await open_socket(address, EXECUTE_ROUTE, _CONNECT_SECONDS))


async def open_socket(
    address: WorkerAddress, route: str, seconds: float
) -> WebSocketClientConnection:
    url = "ws" + address.url[len("http") :] + route
    with _explained(address):
        socket = await websocket_connect(_request(url, address.headers, seconds))
    assert socket.protocol is not None
    socket.protocol.set_nodelay(True)
    return socket


async def ask(address: WorkerAddress, method: str, route: str, body: Any, seconds: float) -> Any:
    """The JSON that the worker answers with. Raises `WorkerError`."""
    with _explained(address):
        reply = await fetch(address.url + route, address.headers, seconds, method, body)
        return json.loads(reply or "null")


async def fetch(
    url: str, headers: dict[str, str], seconds: float, method: str = "GET", body: Any = None
) -> bytes:
    request = _request(url, headers, seconds)
    request.method = method
    if body is not None:
        request.body = json.dumps(body)
    client = SimpleAsyncHTTPClient(force_instance=True, max_body_size=_LONGEST_REPLY)
    try:
        return (await client.fetch(request)).body
    finally:
        client.close()


def reason(error: Exception) -> str:
    if isinstance(error, HTTPClientError) and error.response is not None:
        detail = error.message
        with suppress(ValueError, TypeError, AttributeError):
            said = json.loads(error.response.body)
            detail = said.get("message") or said.get("reason") or detail
        return f"HTTP {error.code}, {str(detail)[:500]}"
    if isinstance(error, StreamClosedError) and error.real_error:
        return str(error.real_error)
    return str(error) or type(error).__name__


def _request(url: str, headers: dict[str, str], seconds: float) -> HTTPRequest:
    return HTTPRequest(
        url,
        headers=headers,
        connect_timeout=min(_CONNECT_SECONDS, seconds),
        request_timeout=seconds,
        follow_redirects=False,
    )


@contextmanager
def _explained(address: WorkerAddress) -> Iterator[None]:
    try:
        yield
    except (HTTPClientError, OSError, WebSocketError, ValueError) as error:
        if isinstance(error, HTTPClientError) and error.code in (401, 403):
            problem = "refused the token" if address.token else "needs a token"
            advice = f"({reason(error)}). Check its token_env."
            raise address.error(f"{problem} {advice}", "unauthorized") from error
        problem = f"cannot be used at {address.url}: {reason(error)}"
        raise address.error(problem, "unreachable") from None
