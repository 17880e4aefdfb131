"""A session's WebSocket, with frames as their payload models."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from strata.client.errors import ServerError
from strata.notebook.protocol import MessageType
from strata.notebook.protocol.base import WireModel
from strata.notebook.ws_payloads import CLIENT_PAYLOADS, SERVER_PAYLOADS, ErrorPayload

if TYPE_CHECKING:
    from tornado.websocket import WebSocketClientConnection

Payload = TypeVar("Payload", bound=WireModel)

_MAX_FRAME_BYTES = 2**30


class Frame(Struct, frozen=True):
    type: MessageType
    seq: int
    payload: WireModel


class Socket:
    """Iterating over it gives frames until it closes."""

    def __init__(self, connection: WebSocketClientConnection) -> None:
        self._connection = connection
        self._ended = False

    @classmethod
    async def connect(cls, url: str, headers: Mapping[str, str]) -> Socket:
        """Raises `ServerError`, with status 403 for a session that is gone or is not ours."""
        from tornado.httpclient import HTTPClientError, HTTPRequest
        from tornado.websocket import WebSocketError, websocket_connect

        request = HTTPRequest(url, headers=dict(headers))
        try:
            connection = await websocket_connect(request, max_message_size=_MAX_FRAME_BYTES)
        except HTTPClientError as error:
            raise ServerError(f"the socket was refused: {error}", error.code) from None
        except (OSError, WebSocketError) as error:
            raise ServerError(f"cannot reach {url}: {error}") from None
        if connection.protocol:
            connection.protocol.set_nodelay(True)
        return cls(connection)

    @property
    def close_code(self) -> int | None:
        return self._connection.close_code

    async def send(self, kind: MessageType | str, /, **fields: Any) -> None:
        from tornado.websocket import WebSocketClosedError

        payload = CLIENT_PAYLOADS[MessageType(kind)](**fields).model_dump(exclude_unset=True)
        try:
            await self._connection.write_message(json.dumps({"type": kind, "payload": payload}))
        except WebSocketClosedError:
            raise ServerError("the socket has closed") from None

    async def receive(self) -> Frame | None:
        """The next frame of a type that we know, or None once the socket has closed."""
        while not self._ended and (text := await self._connection.read_message()) is not None:
            frame = json.loads(text)
            if model := SERVER_PAYLOADS.get(frame["type"]):
                payload = model.model_validate(frame["payload"])
                return Frame(MessageType(frame["type"]), frame["seq"], payload)
        self._ended = True
        return None

    async def expect(self, kind: type[Payload], /, **fields: Any) -> Payload:
        """Read on to the next payload of this kind with these fields. An `error` frame raises."""
        while frame := await self.receive():
            payload = frame.payload
            if isinstance(payload, kind) and fields.items() <= vars(payload).items():
                return payload
            if isinstance(payload, ErrorPayload):
                raise ServerError(payload.error, detail=payload.model_dump())
        raise ServerError("the socket has closed")

    async def __aiter__(self) -> AsyncIterator[Frame]:
        while frame := await self.receive():
            yield frame

    def close(self) -> None:
        self._connection.close()
