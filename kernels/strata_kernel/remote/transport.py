"""Packets over any ordered stream of bytes. Both ends of a link use this."""

from __future__ import annotations

import asyncio
import json
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

CHUNK_BYTES = 1 << 20  # Well below what WebSocket servers and proxies allow in one message.
_LARGEST_PACKET = 1 << 30
_BEAT_SECONDS = 15
_SILENT_BEATS = 8  # Counted rather than timed, so that a pause of our own is not held against it.
_BEAT = "beat"
_LENGTH = struct.Struct("!I")

Handler = Callable[[str, dict[str, Any], list[bytes]], None]
"""Takes a packet's kind, its fields and its binary frames."""


class ConnectionLost(Exception):
    """The other end is gone. The message says how."""


class Transport(Protocol):
    """Both methods raise `ConnectionLost`."""

    async def read(self) -> bytes: ...

    async def write(self, chunk: bytes) -> None: ...


class PacketStream:
    def __init__(self, carrier: Transport) -> None:
        self._carrier = carrier
        self._outgoing: deque[memoryview] = deque()
        self._has_outgoing = asyncio.Event()
        self._incoming = bytearray()
        self._heard = time.monotonic()

    def send(
        self, kind: str, fields: dict[str, Any] | None = None, frames: Sequence[bytes] = ()
    ) -> None:
        """Never waits, so a sender with much to say must wait for answers."""
        head = json.dumps([kind, fields or {}, [len(frame) for frame in frames]]).encode()
        self._outgoing.extend(map(memoryview, (_LENGTH.pack(len(head)), head, *frames)))
        self._has_outgoing.set()

    async def run(self, handle: Handler) -> NoReturn:
        """Send and receive until the link is lost, and raise `ConnectionLost`."""
        tasks = [
            asyncio.create_task(job) for job in (self._read(handle), self._write(), self._beat())
        ]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [task.exception() for task in ended]
            raise errors[0] or ConnectionLost("the link was closed")
        except (ValueError, TypeError, KeyError) as error:
            raise ConnectionLost(f"it sent something unintelligible ({error!r})") from error
        finally:
            for task in tasks:
                task.cancel()

    async def _read(self, handle: Handler) -> None:
        while True:
            (length,) = _LENGTH.unpack(await self._take(_LENGTH.size))
            kind, fields, sizes = json.loads(await self._take(length))
            frames = [await self._take(size) for size in sizes]
            if kind != _BEAT:
                handle(kind, fields, frames)

    async def _take(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_PACKET:
            raise ConnectionLost("it sent a message of more than 1 GiB")
        while len(self._incoming) < size:
            self._incoming += await self._carrier.read()
            self._heard = time.monotonic()
        taken = bytes(memoryview(self._incoming)[:size])
        del self._incoming[:size]
        return taken

    async def _write(self) -> None:
        while True:
            await self._has_outgoing.wait()
            parts, room = [], CHUNK_BYTES
            while self._outgoing and room:
                part = self._outgoing.popleft()
                if len(part) > room:
                    self._outgoing.appendleft(part[room:])
                parts.append(part[:room])
                room -= len(parts[-1])
            if not self._outgoing:
                self._has_outgoing.clear()
            await self._carrier.write(b"".join(parts))

    async def _beat(self) -> None:
        silent = 0
        while silent < _SILENT_BEATS:
            heard = self._heard
            await asyncio.sleep(_BEAT_SECONDS)
            self.send(_BEAT)
            silent = silent + 1 if heard == self._heard else 0
        raise ConnectionLost(f"it has been silent for {_SILENT_BEATS * _BEAT_SECONDS} s")
