"""Requests and replies as JSON behind a `Content-Length`, as language servers and debuggers use."""

from __future__ import annotations

import asyncio
import itertools
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

_LENGTH = re.compile(rb"(?i)content-length: *(\d+)")
_MAX_BYTES = 32 * 2**20


class JsonPeer:
    """The client's end of such a connection.

    `answered` gives the number of the request that a message answers, or None. Those other
    messages go to `on_other`.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        answered: Callable[[Message], int | None],
        on_other: Callable[[Message], object],
    ) -> None:
        self._reader, self._writer = reader, writer
        self._answered, self._on_other = answered, on_other
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._reading = asyncio.create_task(self._read())

    @property
    def is_open(self) -> bool:
        return not self._reading.done()

    def send(self, message: Message) -> None:
        body = json.dumps(message).encode()
        if not self._writer.is_closing():
            self._writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))

    async def ask(self, number_key: str, message: Message) -> Message:
        """Send a request with its number under `number_key`. Raises `ConnectionError`."""
        number, reply = next(self._numbers), asyncio.get_running_loop().create_future()
        self._waiting[number] = reply
        try:
            self.send({number_key: number, **message})
            await self.wait_for(reply)
        finally:
            del self._waiting[number]
        return reply.result()

    async def wait_for(self, outcome: asyncio.Future[Any]) -> None:
        """Wait for what a message will bring. Raises `ConnectionError` if none can come."""
        await asyncio.wait([outcome, self._reading], return_when=asyncio.FIRST_COMPLETED)
        if not outcome.done():
            raise ConnectionError("it has ended")

    def close(self) -> None:
        self._reading.cancel()
        self._writer.close()

    async def _read(self) -> None:
        """Anything malformed ends the connection, since a tenant's code may be at the other end."""
        with suppress(
            EOFError, OSError, ValueError, TypeError, KeyError, asyncio.LimitOverrunError
        ):
            while length := _LENGTH.search(await self._reader.readuntil(b"\r\n\r\n")):
                if int(length[1]) > _MAX_BYTES:
                    return
                message = dict(json.loads(await self._reader.readexactly(int(length[1]))))
                if (number := self._answered(message)) is None:
                    self._on_other(message)
                elif (reply := self._waiting.get(number)) and not reply.done():
                    reply.set_result(message)
