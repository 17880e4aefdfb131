"""MCP on standard input and output: for sessions in this process, or for a running server's."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from strata.server.mcp.service import client_of, failure, make_server


async def serve(server: Server[Any]) -> None:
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

        await serve(make_server(on_list_tools=list_tools, on_call_tool=call_tool))


def _unreachable(url: str, error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"the request to {url} failed: {str(error) or type(error).__name__}"
