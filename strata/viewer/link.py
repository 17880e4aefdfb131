"""Keeps a socket to a notebook's session through dropped connections and restarts."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, TypeVar

from strata.client import Client, RemoteSession, ServerError, Socket
from strata.notebook.protocol.base import WireModel
from strata.notebook.protocol.state import DagView
from strata.notebook.ws_payloads import NotebookStatePayload, SessionClosedPayload

Phase = Literal["connecting", "live", "reconnecting", "closed"]
Result = TypeVar("Result")

_LONGEST_PAUSE = 3.0


class Link:
    """`path` is what it opens when its session has gone. `why` explains the phase `closed`."""

    def __init__(self, session: RemoteSession, path: str | None) -> None:
        self.session = session
        self.phase: Phase = "connecting"
        self.why = ""
        self._path = path
        self._socket: Socket | None = None
        self._reopen = asyncio.Event()

    @property
    def _client(self) -> Client:
        return self.session.client

    async def follow(self, hear: Callable[[WireModel | None], None]) -> None:
        """For ever. `hear` gets each frame, and None when the phase changes."""
        pause = 0.1
        while True:
            try:
                await self._listen(await self._connect(), hear)
            except ServerError as error:
                # A proxy answers 502 to 504 while the server behind it is away.
                if error.status and error.status < 502 and error.status != 429:
                    self.phase, self.why = "closed", str(error)
            if self.phase == "closed":
                self._reopen.clear()
                hear(None)
                await self._reopen.wait()
            pause = min(2 * pause, _LONGEST_PAUSE) if self.phase == "reconnecting" else 0.1
            self.phase = "reconnecting"
            hear(None)
            await asyncio.sleep(pause)

    def reopen(self) -> None:
        self._reopen.set()

    async def send(self, kind: str, **fields: Any) -> bool:
        """False when there is no connection. Nothing is queued."""
        if self._socket:
            with suppress(ServerError):
                await self._socket.send(kind, **fields)
                return True
        return False

    async def _connect(self) -> Socket:
        try:
            return await self.session.connect()
        except ServerError as error:
            if error.status != 403:
                raise
        # Every refused upgrade looks the same, so REST is asked whether the session has gone.
        try:
            await in_background(self.session.call, DagView, "GET", "/dag")
        except ServerError as error:
            if error.status != 404 or self._path is None:
                raise
            opened = await in_background(self._client.open, self._path)
            self.session = self._client.session(opened.session_id, self.session.author)
        return await self.session.connect()

    async def _listen(self, socket: Socket, hear: Callable[[WireModel | None], None]) -> None:
        self._socket = socket
        try:
            await socket.send("notebook_sync")
            async for frame in socket:
                hear(payload := frame.payload)
                if isinstance(payload, NotebookStatePayload) and self.phase != "live":
                    self.phase = "live"
                    hear(None)
                elif isinstance(payload, SessionClosedPayload) and payload.reason != "shutdown":
                    self.phase, self.why = "closed", payload.message
        finally:
            self._socket = None
            socket.close()


async def in_background(function: Callable[..., Result], *arguments: Any) -> Result:
    """Unlike `to_thread`, a request that never ends does not keep the viewer from quitting."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(future)
