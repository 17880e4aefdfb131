"""`POST /mcp`. The route table has checked its host, origin, credentials, rate and size."""

from __future__ import annotations

import asyncio
from importlib import import_module
from importlib.util import find_spec

from strata.server.errors import HttpError
from strata.server.routing import Route, RouteRequest, WithStatus

MISSING_SDK = "MCP needs the mcp package. Install Strata with its `mcp` extra."


def has_sdk() -> bool:
    return find_spec("mcp") is not None


async def serve(request: RouteRequest, body: bytes) -> WithStatus:
    if not request.server.settings.mcp_enabled:
        raise HttpError(404, "MCP is off; start the server with STRATA_MCP_ENABLED=true")
    # Importing the SDK takes a second.
    transport = await asyncio.to_thread(import_module, "strata.server.mcp.service")
    return await transport.exchange(request, body)


# It needs no scope, since each tool names its own.
MCP_ROUTE = Route("POST", "/mcp", serve, None, scopes=(), raw=True)
