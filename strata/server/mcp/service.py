"""The tool table as an MCP server."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from pydantic import TypeAdapter

from strata.notebook.protocol import Scope
from strata.notebook.protocol.base import Author
from strata.server.routing import Call
from strata.server.tools import GUIDE, TOOLS
from strata.server.tools.tool import Answer, Tool, Use

AUTHOR_HEADER = "X-Strata-Author"

_VERSION = version("strata-jupyter")
_AUTHOR = TypeAdapter(Author)


def make_server(**handlers: Callable[..., Any]) -> Server[Any]:
    return Server("strata", version=_VERSION, instructions=GUIDE, **handlers)  # type: ignore[call-overload]


def server_for(call: Call) -> Server[Any]:
    """It lists the tools that this caller's scopes allow."""

    async def list_tools(*_: object) -> types.ListToolsResult:
        allowed = [tool for tool in TOOLS.values() if call.caller.has(tool.scope)]
        return types.ListToolsResult(tools=list(map(_listed, allowed)))

    async def call_tool(
        context: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if asked.name not in TOOLS:
            known = ", ".join(TOOLS)
            return failure(f"there is no tool {asked.name[:100]!r}. The tools are: {known}")
        client = client_of(context)
        named = call.headers.get(AUTHOR_HEADER) or (client.name if client else "")
        use = Use(call, call.caller.identity(_AUTHOR.validate_python(named) or "agent"), "mcp")
        answer = await TOOLS[asked.name].invoke(use, asked.arguments or {})
        pictures = [types.ImageContent(data=p.base64, mime_type=p.media_type) for p in use.pictures]
        content: list[types.ContentBlock] = [types.TextContent(text=answer.text), *pictures]
        return types.CallToolResult(content=content, is_error=answer.failed)

    return make_server(on_list_tools=list_tools, on_call_tool=call_tool)


def client_of(context: ServerRequestContext[Any]) -> types.Implementation | None:
    """Over HTTP, a client of the older protocol names itself only in its first request."""
    introduction = context.session.client_params
    return introduction.client_info if introduction else None


def failure(message: str) -> types.CallToolResult:
    text = Answer({"refused": message}).text
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


@cache
def _listed(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(
        read_only_hint=tool.scope is Scope.READ,
        destructive_hint=tool.risk is not None,
        open_world_hint=tool.scope is Scope.EXECUTE,
    )
    return types.Tool(
        name=tool.name, description=tool.description, input_schema=tool.schema, annotations=hints
    )
