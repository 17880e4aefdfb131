"""The tool table as an MCP server, over HTTP or on standard input and output.

This is imported only when needed, since the official SDK is optional and takes a second to load.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping, MutableMapping
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from pydantic import TypeAdapter

from strata.notebook.protocol import Scope
from strata.notebook.protocol.base import Author
from strata.server.routing import MAX_BODY_BYTES, Download, RouteRequest, WithStatus
from strata.server.tools import GUIDE, TOOLS
from strata.server.tools.tool import NotebookTool, ToolContext, ToolResult

AUTHOR_HEADER = "X-Strata-Author"

_VERSION = version("strata-jupyter")
_AUTHOR = TypeAdapter(Author)
AsgiMessage = MutableMapping[str, Any]


def make_server(**handlers: Callable[..., Any]) -> Server[Any]:
    return Server("strata", version=_VERSION, instructions=GUIDE, **handlers)  # type: ignore[call-overload]


def server_for(request: RouteRequest) -> Server[Any]:
    """An MCP server that lists the tools that this caller's scopes allow."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        allowed = [tool for tool in TOOLS.values() if request.caller.has(tool.scope)]
        return types.ListToolsResult(tools=list(map(_listed, allowed)))

    async def call_tool(
        context: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if asked.name not in TOOLS:
            known = ", ".join(TOOLS)
            return failure(f"there is no tool {asked.name[:100]!r}. The tools are: {known}")
        client = client_of(context)
        named = request.headers.get(AUTHOR_HEADER) or (client.name if client else "")
        ctx = ToolContext(
            request, request.caller.identity(_AUTHOR.validate_python(named) or "agent"), "mcp"
        )
        answer = await TOOLS[asked.name].invoke(ctx, asked.arguments or {})
        pictures = [types.ImageContent(data=p.base64, mime_type=p.media_type) for p in ctx.pictures]
        content: list[types.ContentBlock] = [types.TextContent(text=answer.text), *pictures]
        return types.CallToolResult(content=content, is_error=answer.failed)

    return make_server(on_list_tools=list_tools, on_call_tool=call_tool)


def client_of(context: ServerRequestContext[Any]) -> types.Implementation | None:
    """Over HTTP, a client of the older protocol names itself only in its first request."""
    introduction = context.session.client_params
    return introduction.client_info if introduction else None


def failure(message: str) -> types.CallToolResult:
    text = ToolResult({"refused": message}).text
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


@cache
def _listed(tool: NotebookTool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.scope is Scope.READ,
        destructive_hint=tool.risk is not None,
        open_world_hint=tool.scope is Scope.EXECUTE,
    )
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.schema, annotations=hints
    )


async def exchange(request: RouteRequest, body: bytes) -> WithStatus:
    """Hand one of Tornado's requests to the SDK, which speaks ASGI.

    No MCP session is kept, so every request stands on its own credentials and survives a restart.
    """
    incoming: asyncio.Queue[AsgiMessage] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body, "more_body": False})
    sent: list[AsgiMessage] = []

    async def send(message: AsgiMessage) -> None:
        sent.append(message)

    headers = [
        (k.lower().encode(), v.encode("latin-1", "replace")) for k, v in request.headers.items()
    ]
    scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b""}
    manager = StreamableHTTPSessionManager(
        server_for(request),
        json_response=True,
        stateless=True,
        max_request_body_size=MAX_BODY_BYTES,
    )
    async with manager.run():
        await manager.handle_request(scope | {"headers": headers}, incoming.get, send)
    start, *parts = sent
    media_type = dict(start["headers"]).get(b"content-type", b"application/json").decode()
    content = b"".join(part.get("body", b"") for part in parts)
    return WithStatus(start["status"], Download(content, media_type))


async def serve_stdio(server: Server[Any]) -> None:
    """Until the client closes our input. Cancelling this ends the process."""

    async def talk() -> None:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    try:
        await asyncio.shield(talk())
    except asyncio.CancelledError:
        # The SDK reads in a thread that nothing can stop, and Python would wait for it.
        os._exit(0)


async def relay(url: str, headers: Mapping[str, str]) -> None:
    """Pass each request on by itself, so that the server may restart between two."""
    # A proxy that is set for the internet would be sent the notebook and the credentials.
    timeout = httpx2.Timeout(None, connect=10)
    async with httpx2.AsyncClient(headers=dict(headers), timeout=timeout, trust_env=False) as http:

        @asynccontextmanager
        async def upstream(context: ServerRequestContext[Any]) -> AsyncIterator[Client]:
            transport = streamable_http_client(url, http_client=http, max_sse_event_size=None)
            named = client_of(context)
            async with Client(transport, client_info=named, validate_tool_results=False) as client:
                yield client

        async def list_tools(context: ServerRequestContext[Any], _: object) -> Any:
            try:
                async with upstream(context) as client:
                    return await client.list_tools()
            except Exception as error:
                raise MCPError(types.INTERNAL_ERROR, _unreachable(url, error)) from None

        async def call_tool(
            context: ServerRequestContext[Any], asked: types.CallToolRequestParams
        ) -> Any:
            try:
                async with upstream(context) as client:
                    return await client.call_tool(asked.name, asked.arguments)
            except Exception as error:
                return failure(_unreachable(url, error))

        await serve_stdio(make_server(on_list_tools=list_tools, on_call_tool=call_tool))


def _unreachable(url: str, error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"the request to {url} failed: {str(error) or type(error).__name__}"
