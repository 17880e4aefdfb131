"""The worker's two routes: `/health`, and the socket that a server runs its cells through."""

from __future__ import annotations

import asyncio
import hmac
from typing import Any

from tornado.web import Application, HTTPError, RequestHandler
from tornado.websocket import WebSocketClosedError, WebSocketHandler

from strata.kernels.choices import EXECUTE_ROUTE
from strata.system import is_loopback
from strata.tasks import BackgroundTasks
from strata.worker.kernels import Kernels
from strata_kernel.remote import PROTOCOL
from strata_kernel.remote.relay import Relay, RelayConfig, describe_python
from strata_kernel.remote.transport import ConnectionLost


class Worker(Application):
    def __init__(self, site: RelayConfig, kernels: Kernels, token: str | None) -> None:
        super().__init__([("/health", _Health), (EXECUTE_ROUTE, _Execute)])
        self.site, self.kernels, self.token = site, kernels, token
        self.links: set[_Execute] = set()
        self.relays = BackgroundTasks()

    async def close(self) -> None:
        for link in list(self.links):
            link.close(1001, "it is shutting down")
            link.on_close()
        await self.relays.wait()
        await self.kernels.close()


class _Health(RequestHandler):
    application: Worker

    def get(self) -> None:
        worker = self.application
        self.write(
            {
                "status": "healthy",
                "protocol": PROTOCOL,
                "runtime_id": worker.site.runtime_id,
                "python_version": describe_python()["python_version"],
                "kernels": worker.kernels.running,
                "max_kernels": worker.kernels.most,
            }
        )


class _Execute(WebSocketHandler):
    """The carrier of one link."""

    application: Worker

    def prepare(self) -> None:
        token, headers = self.application.token, self.request.headers
        if token:
            given = headers.get("Authorization", "").encode()
            if not hmac.compare_digest(given, f"Bearer {token}".encode()):
                raise HTTPError(401)
        elif not is_loopback(self.request.host_name.strip("[]")):  # A page, by DNS rebinding.
            raise HTTPError(403)

    def check_origin(self, origin: str) -> bool:
        return False  # Only browsers send one.

    def open(self, *_: Any, **__: Any) -> None:
        self.set_nodelay(True)
        self.chunks: asyncio.Queue[bytes | None] = asyncio.Queue()  # Senders wait for answers.
        self.application.links.add(self)
        self.application.relays.start(self._serve())

    async def _serve(self) -> None:
        try:
            await Relay(_Carrier(self), self.application.site).serve()
        finally:
            self.close()

    def on_message(self, message: str | bytes) -> None:
        self.chunks.put_nowait(message if isinstance(message, bytes) else None)

    def on_close(self) -> None:
        if self in self.application.links:
            self.application.links.remove(self)
            self.chunks.put_nowait(None)


class _Carrier:
    def __init__(self, socket: _Execute) -> None:
        self._socket = socket

    async def read(self) -> bytes:
        if (chunk := await self._socket.chunks.get()) is None:
            raise ConnectionLost("the server has gone")
        return chunk

    async def write(self, chunk: bytes) -> None:
        try:
            await self._socket.write_message(chunk, binary=True)
        except WebSocketClosedError:
            raise ConnectionLost("the server has gone") from None
