"""Keeps a socket to a notebook's session through dropped connections and restarts."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, TypeVar

from strata.client import RemoteSession, ServerError, Socket
from strata.notebook.protocol.base import WireModel
from strata.notebook.protocol.state import DagView
from strata.notebook.ws_payloads import NotebookStatePayload, SessionClosedPayload

Phase = Literal["connecting", "live", "reconnecting", "closed"]
OnFrame = Callable[[WireModel], None]
Result = TypeVar("Result")

_MAX_RETRY_SECONDS = 3.0


class SessionConnection:
    """A socket to a session that reconnects, and reopens `path` if the session has gone."""

    def __init__(self, session: RemoteSession, path: str | None) -> None:
        self.session = session
        self.phase: Phase = "connecting"
        self.close_reason = ""  # Explains the phase "closed".
        self._path = path
        self._socket: Socket | None = None
        self._reopen = asyncio.Event()

    async def run(self, on_frame: OnFrame, on_phase: Callable[[], None]) -> None:
        """Stay connected until cancelled. `on_phase` is called when `phase` changes."""
        pause = 0.1
        while True:
            try:
                await self._listen(await self._connect(), on_frame, on_phase)
            except ServerError as error:
                # A proxy answers 502 to 504 while the server behind it is down.
                if error.status and error.status < 502 and error.status != 429:
                    self.phase, self.close_reason = "closed", str(error)
            if self.phase == "closed":
                self._reopen.clear()
                on_phase()
                await self._reopen.wait()
            pause = min(2 * pause, _MAX_RETRY_SECONDS) if self.phase == "reconnecting" else 0.1
            self.phase = "reconnecting"
            on_phase()
            await asyncio.sleep(pause)

    def reopen(self) -> None:
        self._reopen.set()

    async def send(self, kind: str, **fields: Any) -> None:
        """Without a connection the frame is dropped, not queued."""
        if self._socket:
            with suppress(ServerError):
                await self._socket.send(kind, **fields)

    async def _connect(self) -> Socket:
        try:
            return await self.session.connect()
        except ServerError as error:
            if error.status != 403:
                raise
        # Every refused upgrade looks the same, so REST is asked whether the session has gone.
        try:
            await in_daemon_thread(self.session.call, DagView, "GET", "/dag")
        except ServerError as error:
            if error.status != 404 or self._path is None:
                raise
            client = self.session.client
            opened = await in_daemon_thread(client.open, self._path)
            self.session = client.session(opened.session_id, self.session.author)
        return await self.session.connect()

    async def _listen(
        self, socket: Socket, on_frame: OnFrame, on_phase: Callable[[], None]
    ) -> None:
        self._socket = socket
        try:
            await socket.send("notebook_sync")
            async for frame in socket:
                on_frame(payload := frame.payload)
                if isinstance(payload, NotebookStatePayload) and self.phase != "live":
                    self.phase = "live"
                    on_phase()
                elif isinstance(payload, SessionClosedPayload) and payload.reason != "shutdown":
                    self.phase, self.close_reason = "closed", payload.message
        finally:
            self._socket = None
            socket.close()


async def in_daemon_thread(function: Callable[..., Result], *arguments: Any) -> Result:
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
