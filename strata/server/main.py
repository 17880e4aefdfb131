"""The `strata-notebook` command: runs the server until it is told to stop."""

from __future__ import annotations

import argparse
import asyncio
import gc
import json
import logging
import socket
import sys
import traceback
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets

from strata import system
from strata.notebook.errors import NotebookError
from strata.server.garbage import collect_garbage_forever
from strata.server.opening import StartPage, find_start, show_in_browser
from strata.server.settings import Settings

if TYPE_CHECKING:
    from strata.server.context import ServerContext

log = logging.getLogger(__name__)

Work = Callable[["ServerContext", str], Coroutine[Any, Any, None]]
"""Runs beside the server, given its URL. The server stops when it ends."""

MISSING_SDK = "MCP needs the mcp package. Install Strata with its `mcp` extra."
_CLOSING_SECONDS = 0.05
_BUSY_TENANTS = 10  # How many may be at their limit of sessions at once.
_DESCRIPTORS_PER_SESSION = 100  # An idle one has 17; sweeps, REPLs and tabs add more.
_THREADS_PER_SESSION = 4  # At most. With Python's few, saves that wait for a lock could take all.
_OBJECTS_PER_COLLECTION = 20_000  # At Python 3.11's 700, a large notebook's edits often stall.
_SWITCH_SECONDS = 0.0005  # How long each system call of the event loop's waits for a busy thread.
_STANDARD = {*vars(logging.makeLogRecord({})), "message"}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="strata-notebook",
        description="Serve the notebooks in a folder, or open one.",
        epilog="Other settings are STRATA_* variables, or keys of [tool.strata] in pyproject.toml.",
    )
    place = parser.add_mutually_exclusive_group()
    about = "a folder, an .ipynb or a `# %%%%` script; from a terminal, it opens in the browser"
    place.add_argument("path", nargs="?", metavar="PATH", type=Path, help=about)
    place.add_argument("--notebook-dir", dest="notebook_storage_dir", metavar="DIR", type=Path)
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--host")
    parser.add_argument("--port", type=int, help="0 picks a free one")
    parser.add_argument(
        "--python", metavar="PATH", help="run cells in this interpreter or environment folder"
    )
    given = vars(parser.parse_args(arguments))
    if python := given.pop("python"):
        from strata.environments.selection import override_python

        override_python(python)
    path, page, in_browser = given.pop("path"), None, not given.pop("no_browser")
    if path:
        try:
            given["notebook_storage_dir"], page = find_start(path, in_browser)
        except NotebookError as error:
            return _fail(str(error))
    return start(page=page, **given)


def start(
    work: Work | None = None, listen: bool = True, page: StartPage | None = None, **given: Any
) -> int:
    """`run`, with these settings, unless they are None, over those of the environment."""
    try:
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
    except (NotebookError, OSError, ValueError) as error:
        return _fail(_explain(error))
    return run(settings, work, listen, page)


def run(
    settings: Settings, work: Work | None = None, listen: bool = True, page: StartPage | None = None
) -> int:
    """Serve until SIGINT or SIGTERM, and return the exit status."""
    gc.disable()  # Until all is loaded: looking for garbage in modules is a tenth of starting.
    if settings.mcp_enabled and not find_spec("mcp"):
        return _fail(MISSING_SDK)
    configure_logging(settings)
    tenants = _BUSY_TENANTS if settings.multi_tenant_enabled else 1
    system.raise_descriptor_limit(
        tenants * settings.notebook_max_sessions * _DESCRIPTORS_PER_SESSION
    )
    try:
        sockets = _bind(settings, may_choose=page is not None) if listen else []
    except OSError as error:
        place = f"{settings.host}:{settings.port}"
        return _fail(f"cannot listen on {place}: {error.strerror}; choose another with --port")
    if settings.separates_tenants:
        _stop_following_links(settings.notebook_storage_dir)
    try:
        asyncio.run(_serve(settings, sockets, work, page or StartPage()))
    except OSError as error:
        return _fail(str(error))
    return 0


def _stop_following_links(storage: Path) -> None:
    from strata.environments.tenant.links import stop_following
    from strata_kernel.common.disk import Fingerprinter

    try:
        storage.mkdir(parents=True, exist_ok=True)
        Fingerprinter.following_links = str(storage), stop_following(storage)
    except OSError as error:
        log.warning(
            "a tenant could swap a folder for a link after the server has checked it; "
            "preventing that needs Linux 5.14 and namespaces (%s)",
            error,
        )


def _bind(settings: Settings, may_choose: bool) -> list[socket.socket]:
    """With `may_choose`, a default port that is taken gives way to a free one."""
    try:
        return bind_sockets(settings.port, settings.host)
    except OSError:
        if not may_choose or "port" in settings.model_fields_set:
            raise
    return bind_sockets(0, settings.host)


async def _serve(
    settings: Settings, sockets: list[socket.socket], work: Work | None, page: StartPage
) -> None:
    from strata.server.app import make_app

    if settings.is_service:
        threads = ThreadPoolExecutor(_THREADS_PER_SESSION * (settings.notebook_max_sessions + 8))
        asyncio.get_running_loop().set_default_executor(threads)
    sys.setswitchinterval(_SWITCH_SECONDS)
    stop = asyncio.Event()
    system.on_interrupt(stop.set, or_terminate=True)
    app = make_app(settings)
    server = app.settings["server"]
    http_server = HTTPServer(app, idle_connection_timeout=600)
    http_server.add_sockets(sockets)
    gc.freeze()  # What is loaded by now stays, so collections need not walk it.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    gc.enable()
    collector = asyncio.create_task(collect_garbage_forever())
    url = ""
    if sockets:
        host, port = sockets[0].getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}{settings.public_base_path}/"
        is_shown = not (settings.is_service or settings.token)  # A chosen one stays out of logs.
        query = f"?token={server.authenticator.token}" if is_shown else ""
        log.info("serving %s at %s%s", settings.notebook_storage_dir, url, query + page.fragment)
        if page.in_browser and not settings.is_service:
            show_in_browser(url + page.fragment)
    if task := work and asyncio.create_task(work(server, url)):
        task.add_done_callback(lambda _: stop.set())
    await server.python_versions()
    await stop.wait()
    log.info("shutting down")
    collector.cancel()
    http_server.stop()
    await server.registry.shut_down()
    await asyncio.sleep(_CLOSING_SECONDS)  # For the last replies and closing handshakes.
    await http_server.close_all_connections()
    if task and task.done():
        task.result()


def _explain(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return f"cannot read the settings: {error}"
    fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ")
    return f"STRATA_{str(fault['loc'][0]).upper()}: {message}" if fault["loc"] else message


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 2


class LogFormatter(logging.Formatter):
    """A formatter of one JSON object a line, or of plain text for a terminal.

    Call sites log names, ids and counts, never a header, query, body, source or output.
    """

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote what a user sent, so only its type and place are kept.
            stack = "".join(traceback.format_tb(error.__traceback__))
            fields |= {"exception": type(error).__name__, "stack": stack}
        moment = datetime.fromtimestamp(record.created, UTC)
        if self._as_json:
            head = {"ts": moment.isoformat(), "level": record.levelname, "logger": record.name}
            return json.dumps(head | {"message": record.getMessage()} | fields, default=str)
        stack = fields.pop("stack", "")
        details = "".join(f" {key}={value}" for key, value in fields.items())
        line = f"{moment.astimezone():%X} {record.levelname:7} {record.getMessage()}{details}"
        return f"{line}\n{stack}".rstrip()


def configure_logging(settings: Settings) -> None:
    choice = settings.log_format
    as_json = not sys.stderr.isatty() if choice == "auto" else choice == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter(as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Other libraries stay quiet: at DEBUG they print the messages that they carry.
    logging.getLogger("strata").setLevel(settings.log_level)
