"""A session on a running server, for commands given `--server` and `--session`."""

from __future__ import annotations

import asyncio
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from strata.cli.outcome import Failed, SetupError
from strata.client import Client, RemoteSession, ServerError
from strata.notebook import files
from strata.notebook.document import load_notebook
from strata.notebook.errors import NotebookError
from strata.notebook.ws_payloads import NotebookStatePayload


def credentials() -> dict[str, str]:
    key = os.environ.get("STRATA_API_KEY", "").strip()
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextmanager
def connected(args: Namespace) -> Iterator[Remote]:
    with client_of(args.server) as client:
        yield Remote(client, args.session, args.author)


@contextmanager
def client_of(url: str) -> Iterator[Client]:
    """The server's refusals become the command's errors."""
    with Client(url, credentials()) as client:
        try:
            yield client
        except ServerError as error:
            if error.status == 401:
                raise SetupError(f"{error}; set STRATA_API_KEY to a key of this server") from None
            raise (Failed if error.status else SetupError)(str(error)) from None


class Remote(RemoteSession, frozen=True):
    def identity(self) -> tuple[str, str]:
        state = self._state()
        return state.id, state.name

    def name_in_cells(self, file: str) -> str | None:
        """The name of `file`, if it is in cells/ of the very notebook that the server has open."""
        path = Path(os.path.realpath(file))
        if path.parent.name != files.CELLS:
            return None
        state = self._state()
        try:
            is_same_notebook = load_notebook(path.parent.parent).manifest.notebook_id == state.id
        except NotebookError:
            return None
        return path.name if is_same_notebook else None

    def change_dependency(self, action: Literal["add", "remove"], package: str) -> bool:
        change = self.add_dependency if action == "add" else self.remove_dependency
        return change(package).lockfile_changed

    def _state(self) -> NotebookStatePayload:
        """Over the socket, since in service mode no route gives it by session id."""

        async def ask() -> NotebookStatePayload:
            socket = await self.connect()
            try:
                await socket.send("notebook_sync")
                return await socket.expect(NotebookStatePayload)
            finally:
                socket.close()

        return asyncio.run(ask())
