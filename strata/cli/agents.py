"""`strata mcp` and `strata agent`: a notebook for a coding agent to work on."""

from __future__ import annotations

import asyncio
import json
import shlex
import signal
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import quote

from strata.cli.outcome import OK, SetupError, short_path, write_flushed
from strata.cli.remote import client_of, credentials
from strata.notebook.document import load_notebook
from strata.server.auth import PERSONAL_USER
from strata.server.context import ServerContext
from strata.server.errors import HttpError
from strata.server.main import MISSING_SDK, start
from strata.server.routing import RouteRequest


def agent(args: Namespace) -> int:
    """The server's storage folder is the notebook's, so the tools can open none outside it."""
    notebook = load_notebook(Path(args.directory))
    path, folder = notebook.path, notebook.folder

    async def print_configuration(server: ServerContext, url: str) -> None:
        if server.settings.is_service:
            raise SetupError("this starts a personal server; a service sets STRATA_MCP_ENABLED")
        session = (await server.open_session(path, PERSONAL_USER)).session
        session.tasks.start(session.open())
        entry = {"type": "http", "url": f"{url}mcp"}
        configuration = json.dumps({"mcpServers": {"strata": entry}}, indent=2)
        if args.format == "human":
            write_flushed(
                f"In a browser:   {url}#/notebook?path={quote(str(path))}\n"
                f"In a terminal:  strata watch {shlex.quote(short_path(path))} --server {url}\n\n"
                "Put this in your agent's MCP configuration, and leave this command running:\n"
            )
        write_flushed(configuration + "\n")
        await asyncio.Event().wait()

    return start(print_configuration, notebook_storage_dir=folder, port=args.port, mcp_enabled=True)


def mcp(args: Namespace) -> int:
    if args.server and (args.directory or args.port is not None):
        raise SetupError("--server takes neither PATH nor --port; that server has the notebooks")
    if not find_spec("mcp"):
        raise SetupError(MISSING_SDK)
    from strata.server.mcp import relay, serve_stdio, server_for

    if args.server:
        with client_of(args.server.rstrip("/").removesuffix("/mcp")) as client:
            client.ping_mcp()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # There is nothing here to shut down.
        asyncio.run(relay(client.mcp_url, client.headers))
        return OK
    folder = args.directory
    if folder and not Path(folder).is_dir():
        folder = load_notebook(folder).folder

    async def serve(server: ServerContext, url: str) -> None:
        try:
            caller = server.authenticator.authenticate(credentials(), lambda: True)
        except HttpError as error:
            raise SetupError(f"{error}; set STRATA_API_KEY") from None
        await serve_stdio(server_for(RouteRequest(server, caller, {}, None)))

    return start(serve, args.port is not None, notebook_storage_dir=folder, port=args.port)
