"""Hands one of Tornado's requests to the SDK, which speaks ASGI.

No MCP session is kept, so every request stands on its own credentials and survives a restart.
"""

from __future__ import annotations

import asyncio
from collections.abc import MutableMapping
from typing import Any

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from strata.server.mcp.service import server_for
from strata.server.routing import MAX_BODY_BYTES, Call, Download, WithStatus

Message = MutableMapping[str, Any]


async def exchange(call: Call, body: bytes) -> WithStatus:
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body, "more_body": False})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [
        (k.lower().encode(), v.encode("latin-1", "replace")) for k, v in call.headers.items()
    ]
    scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b""}
    manager = StreamableHTTPSessionManager(
        server_for(call), json_response=True, stateless=True, max_request_body_size=MAX_BODY_BYTES
    )
    async with manager.run():
        await manager.handle_request(scope | {"headers": headers}, incoming.get, send)
    start, *parts = sent
    media_type = dict(start["headers"]).get(b"content-type", b"application/json").decode()
    content = b"".join(part.get("body", b"") for part in parts)
    return WithStatus(start["status"], Download(content, media_type))
