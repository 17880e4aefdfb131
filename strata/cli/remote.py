"""A running server, for `strata watch` and the commands that are given `--server`."""

from __future__ import annotations

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from strata.cli.outcome import OK, CommandFailed, SetupError, is_terminal
from strata.client import Client, RemoteSession, ServerError
from strata.notebook import locations
from strata.notebook.document import load_notebook
from strata.notebook.errors import NotebookError
from strata.notebook.locations import real_notebook_path
from strata.notebook.protocol.base import RunMode
from strata.notebook.protocol.environment import EnvInfo, EnvironmentView
from strata.notebook.protocol.replies import ExecuteReply, TestsReply
from strata.notebook.protocol.state import Opened
from strata.notebook.ws_payloads import NotebookStatePayload


def credentials() -> dict[str, str]:
    key = os.environ.get("STRATA_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextmanager
def client_of(url: str) -> Iterator[Client]:
    """A client whose `ServerError`s are raised as the command's own errors."""
    with Client(url, credentials()) as client:
        try:
            yield client
        except ServerError as error:
            if error.status == 401:
                raise SetupError(f"{error}; set STRATA_API_KEY to a key of this server") from None
            if not error.status:
                raise SetupError(f"{error}; `strata-notebook` starts a server") from None
            raise CommandFailed(str(error)) from None


class RemoteTarget(RemoteSession, frozen=True):
    """A session on a server, with the extra methods that commands need."""

    def identity(self) -> tuple[str, str]:
        state = self._state()
        return state.id, state.name

    def name_in_cells(self, file: str) -> str | None:
        """The name of `file`, if it is in cells/ of the notebook that the server has open."""
        path = Path(os.path.realpath(file))
        if path.parent.name != locations.CELLS:
            return None
        state = self._state()
        try:
            is_same_notebook = load_notebook(path.parent.parent).manifest.notebook_id == state.id
        except NotebookError:
            return None
        return path.name if is_same_notebook else None

    def run_cell(
        self, cell_id: str, mode: RunMode = "normal", replay: bool = False
    ) -> ExecuteReply:
        return self.execute(cell_id, mode, replay, background=True)

    def test_cell(self, cell_id: str) -> TestsReply:
        return self.run_tests(cell_id, background=True)

    def change_dependency(
        self, action: Literal["add", "remove"], package: str, cell_id: str | None
    ) -> bool:
        if action == "add":
            return self.add_dependency(package, cell_id).lockfile_changed
        return self.remove_dependency(package).lockfile_changed

    def python(self) -> EnvironmentView:
        return self.call(EnvInfo, "GET", "/environment").environment

    def _state(self) -> NotebookStatePayload:
        """Asked over the socket, since in service mode no route gives the state by session id."""

        async def ask() -> NotebookStatePayload:
            socket = await self.connect()
            try:
                await socket.send("notebook_sync")
                return await socket.expect(NotebookStatePayload)
            finally:
                socket.close()

        return asyncio.run(ask())


def watch(args: Namespace) -> int:
    """Start the terminal viewer."""
    if not find_spec("textual"):
        raise SetupError("the viewer needs Textual. Install Strata with its `terminal` extra.")
    url = args.server or f"http://127.0.0.1:{os.environ.get('STRATA_PORT') or 8765}"
    with client_of(url) as client:
        try:
            session_id, path = _find_session(client, args)
        except ServerError as error:
            if error.status is None:
                raise SetupError(f"{error}; start a server, or name one with --server") from None
            raise
        if not (is_terminal() and sys.stdin.isatty()):
            raise SetupError("the viewer needs a terminal; `strata run --watch` prints plain text")
        from strata.viewer.app import Viewer
        from strata.viewer.connection import SessionConnection

        viewer = Viewer(SessionConnection(client.session(session_id, args.author), path))
        viewer.run()
    return viewer.return_code or OK


def _find_session(client: Client, args: Namespace) -> tuple[str, str | None]:
    """A session's id, and the path by which to open its notebook again, if that is known."""
    path = args.directory or "."
    if os.path.exists(path):  # Otherwise it is a path in the server's storage.
        path = str(real_notebook_path(path))
    if not args.session:
        opened = client.open(path)
        return opened.session_id, opened.path
    client.session(args.session).dag()
    try:
        return args.session, client.call(Opened, "GET", f"/sessions/{args.session}").path
    except ServerError:  # In service mode, no route gives a session's path.
        return args.session, path if args.directory else None
