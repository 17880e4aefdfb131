"""Packets over any ordered stream of bytes. The server and the relay both use this."""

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
_SILENT_BEATS = 8  # Counted rather than timed, so that our own pause is not blamed on the peer.
_BEAT = "beat"
_LENGTH = struct.Struct("!I")

Handler = Callable[[str, dict[str, Any], list[bytes]], None]
"""Takes a packet's kind, its fields and its binary frames."""


class ConnectionLost(Exception):
    """The error for a peer that is gone. Its message says how."""


class Transport(Protocol):
    """An ordered stream of bytes, such as a WebSocket. Both methods raise `ConnectionLost`."""

    async def read(self) -> bytes: ...

    async def write(self, chunk: bytes) -> None: ...


class PacketStream:
    """Packets, each a JSON header and binary frames, over a `Transport`, with a heartbeat."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._outgoing: deque[memoryview] = deque()
        self._has_outgoing = asyncio.Event()
        self._incoming = bytearray()
        self._last_received = time.monotonic()

    def send(
        self, kind: str, fields: dict[str, Any] | None = None, frames: Sequence[bytes] = ()
    ) -> None:
        """Queue a packet. The queue has no limit, so a bulk sender must wait for replies."""
        head = json.dumps([kind, fields or {}, [len(frame) for frame in frames]]).encode()
        self._outgoing.extend(map(memoryview, (_LENGTH.pack(len(head)), head, *frames)))
        self._has_outgoing.set()

    async def run(self, handle: Handler) -> NoReturn:
        """Send and receive until the connection is lost, and raise `ConnectionLost`."""
        jobs = self._read(handle), self._write(), self._heartbeat()
        tasks = [asyncio.create_task(job) for job in jobs]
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
            (length,) = _LENGTH.unpack(await self._read_exactly(_LENGTH.size))
            kind, fields, sizes = json.loads(await self._read_exactly(length))
            frames = [await self._read_exactly(size) for size in sizes]
            if kind != _BEAT:
                handle(kind, fields, frames)

    async def _read_exactly(self, size: int) -> bytes:
        if not 0 <= size <= _LARGEST_PACKET:
            raise ConnectionLost("it sent a message of more than 1 GiB")
        while len(self._incoming) < size:
            self._incoming += await self._transport.read()
            self._last_received = time.monotonic()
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
            await self._transport.write(b"".join(parts))

    async def _heartbeat(self) -> None:
        silent = 0
        while silent < _SILENT_BEATS:
            before = self._last_received
            await asyncio.sleep(_BEAT_SECONDS)
            self.send(_BEAT)
            silent = silent + 1 if before == self._last_received else 0
        raise ConnectionLost(f"it has been silent for {_SILENT_BEATS * _BEAT_SECONDS} s")
