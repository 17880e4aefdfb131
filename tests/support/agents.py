"""An MCP client on the official SDK, and a way to read the terminal viewer's screen."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from strata.client import Client
from strata.viewer.app import Viewer
from strata.viewer.connection import SessionConnection
from tests.support.server import PATIENCE


class Agent:
    """Once it has opened a notebook, its calls are on that session."""

    def __init__(self, client):
        self.client = client
        self.session = {}

    async def __call__(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, self.session | arguments)
        assert not result.is_error, result.content
        self.pictures = result.content[1:]
        return json.loads(result.content[0].text)

    async def refused(self, tool, /, **arguments):
        result = await self.client.call_tool(tool, self.session | arguments)
        assert result.is_error, result.content
        return json.loads(result.content[0].text)["refused"]

    async def open(self, path):
        self.session = {}
        opened = await self("open_notebook", path=str(path))
        self.session = {"session_id": opened["session_id"]}
        return opened

    async def add(self, source, **place):
        return (await self("add_cell", source=source, **place))["cell_id"]

    async def tools(self):
        return {tool.name: tool for tool in (await self.client.list_tools()).tools}


@asynccontextmanager
async def agent_on(transport, **options):
    named = mcp.types.Implementation(name="robot", version="1")
    async with mcp.Client(transport, client_info=named, **options) as client:
        yield Agent(client)


@asynccontextmanager
async def agent_at(url, headers=None, notebook=None, **options):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False) as http,
        agent_on(streamable_http_client(f"{url}/mcp", http_client=http), **options) as agent,
    ):
        agent.session = {"session_id": notebook.id} if notebook else {}
        yield agent


class Screen:
    def __init__(self, pilot):
        self.viewer, self.press = pilot.app, pilot.press

    @property
    def text(self):
        strips = self.viewer.screen._compositor.render_strips()
        return "\n".join(strip.text for strip in strips)

    async def shows(self, *texts, but_not=()):
        try:
            async with asyncio.timeout(PATIENCE):
                while not self._has(texts, but_not):
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise AssertionError(f"no {texts}, or {but_not}, in\n{self.text}") from None

    def _has(self, texts, unwanted):
        shown = self.text
        return all(text in shown for text in texts) and not any(t in shown for t in unwanted)


@asynccontextmanager
async def viewer_of(url, session_id, path=None, headers=None):
    with Client(url, headers) as client:
        viewer = Viewer(SessionConnection(client.session(session_id), path and str(path)))
        async with viewer.run_test(size=(120, 36), notifications=True) as pilot:
            screen = Screen(pilot)
            await screen.shows("live")
            yield screen
