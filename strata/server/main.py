"""The `strata-notebook` command: runs the server until it is told to stop."""

from __future__ import annotations

import argparse
import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from strata.notebook.errors import NotebookError
from strata.server.logs import configure_logging
from strata.server.settings import Settings

log = logging.getLogger(__name__)

_GOODBYE_SECONDS = 0.05
_OBJECTS_PER_COLLECTION = 20_000  # At Python 3.11's 700, a large notebook's edits often stall.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="strata-notebook",
        description="Serve the notebooks in a folder.",
        epilog="Other settings are STRATA_* variables, or keys of [tool.strata] in pyproject.toml.",
    )
    parser.add_argument("--notebook-dir", dest="notebook_storage_dir", metavar="DIR", type=Path)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int, help="0 picks a free one")
    given = vars(parser.parse_args(arguments))
    try:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
    except (NotebookError, OSError, ValueError) as error:
        return _fail(_explain(error))
    return run(settings)


def run(settings: Settings) -> int:
    """Serve until SIGINT or SIGTERM, and return the exit status."""
    configure_logging(settings)
    try:
        sockets = bind_sockets(settings.port, settings.host)
    except OSError as error:
        place = f"{settings.host}:{settings.port}"
        return _fail(f"cannot listen on {place}: {error.strerror}; choose another with --port")
    try:
        asyncio.run(_serve(settings, sockets))
    except OSError as error:
        return _fail(str(error))
    return 0


async def _serve(settings: Settings, sockets: list[socket.socket]) -> None:
    from strata.server.app import make_app

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    app = make_app(settings)
    hub = app.settings["hub"]
    server = HTTPServer(app, idle_connection_timeout=600)
    server.add_sockets(sockets)
    gc.freeze()  # What is loaded by now stays, so collections need not walk it.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    host, port = sockets[0].getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}{settings.public_base_path}/"
    log.info("serving %s at %s", settings.notebook_storage_dir, url)
    await hub.python_versions()
    await stop.wait()
    log.info("shutting down")
    server.stop()
    await hub.registry.shut_down()
    await asyncio.sleep(_GOODBYE_SECONDS)  # For the last replies and closing handshakes.
    await server.close_all_connections()


def _explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"cannot read the settings: {error}"
    fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ")
    return f"STRATA_{str(fault['loc'][0]).upper()}: {message}" if fault["loc"] else message


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2
