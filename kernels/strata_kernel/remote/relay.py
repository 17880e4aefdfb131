"""Runs one kernel at a time for a connected server, and keeps the blobs that it needs.

The kernel's messages pass through as they are, still signed, so the server's client and the
kernel behave exactly as they do on one machine.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import platform
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio

from strata_kernel import messages
from strata_kernel.common.disk import Fingerprinter, PathView
from strata_kernel.common.project import COPY_PREFIX, is_within
from strata_kernel.common.records import digest
from strata_kernel.process import KernelDied, KernelProcess
from strata_kernel.remote import PACKAGES_VIEW, PROTOCOL, software
from strata_kernel.remote.blob_cache import DEFAULT_CAP_BYTES, WorkerBlobCache, trim_caches
from strata_kernel.remote.copy_service import CopyService
from strata_kernel.remote.copy_state import delete_unused_copies
from strata_kernel.remote.project_copy import ProjectCopy, Refused
from strata_kernel.remote.transport import ConnectionLost, PacketStream, Transport

CHANNELS = ("iopub", "shell", "stdin")  # What was printed goes before a reply or a prompt.
_WINDOW_BYTES = 4 << 20  # A cell waits once this much of its output is unacknowledged.
_MIN_MESSAGE_COST = _WINDOW_BYTES // 256  # So the window also limits the number of messages.
_TRIM_SECONDS = 60


@dataclass(frozen=True)
class RelayConfig:
    """A relay's settings, and its way to start kernels."""

    home: Path  # For blobs and copies of projects.
    inherited: Mapping[str, str]  # The variables that its kernels start with.
    launch: Callable[[Path, Mapping[str, str], list[str]], Awaitable[KernelProcess]]
    """Takes a working folder, further variables, and modules that are worth importing ahead."""

    cap_bytes: int = DEFAULT_CAP_BYTES
    runtime_id: str | None = None


class Relay:
    """The remote end of one server connection. The server's first call must be `enter`."""

    def __init__(self, transport: Transport, config: RelayConfig) -> None:
        self._stream, self._config = PacketStream(transport), config
        self._process: KernelProcess | None = None
        self._sockets: dict[str, zmq.Socket[bytes]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unacknowledged = 0
        self._acknowledged = asyncio.Event()
        self._calls: dict[str, Callable[..., Any]] = {"enter": self._enter}
        self._copy: CopyService | None = None
        self._questions = _Questions(self._stream)

    async def serve(self) -> None:
        """Serve until the server disconnects, and then kill its kernel."""
        self._spawn(self._trim_periodically())
        try:
            with suppress(ConnectionLost):
                await self._stream.run(self._on_packet)
        finally:
            for task in self._tasks:
                task.cancel()
            self._questions.close()
            if self._process:
                await self._process.kill()
            if self._copy:
                await asyncio.to_thread(self._copy.close)
            if "start" in self._calls:
                self._cache.close()

    async def _trim_periodically(self) -> None:
        caches = self._config.home / "blobs"
        while True:
            await asyncio.to_thread(trim_caches, caches, self._config.cap_bytes)
            await asyncio.to_thread(delete_unused_copies, self._config.home / "projects")
            await asyncio.sleep(_TRIM_SECONDS)

    def _on_packet(self, kind: str, fields: dict[str, Any], frames: list[bytes]) -> None:
        if kind == "call":
            self._spawn(self._answer(fields["id"], fields["method"], fields["arguments"], frames))
        elif kind == "answer":
            self._questions.on_answer(fields, frames)
        elif kind == "taken":
            self._unacknowledged = 0
            self._acknowledged.set()
        elif kind == "connect" and self._process:
            self._connect(self._process, fields["identity"].encode())
        elif self._process is None or self._process.death:
            return
        elif kind == "interrupt":
            self._process.interrupt(int(fields["request"]))
        elif kind == "kill":
            self._spawn(self._process.kill())
        else:
            with suppress(zmq.Again):  # The kernel has gone, as its supervisor is about to say.
                self._sockets[kind].send_multipart(frames, zmq.NOBLOCK)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _answer(
        self, number: int, method: str, arguments: list[Any], frames: list[bytes]
    ) -> None:
        try:
            call = self._calls[method]
            if call == self._start:
                result = await call(*arguments)
            else:
                result = await asyncio.to_thread(call, *arguments, *frames)
        except Exception as error:
            text = str(error) if isinstance(error, (OSError, KernelDied)) else repr(error)
            self._stream.send("answer", {"id": number, "error": text})
            return
        if isinstance(result, bytes):
            self._stream.send("answer", {"id": number}, [result])
        else:
            self._stream.send("answer", {"id": number, "result": result})

    def _enter(self, protocol: int, *place: Any) -> Any:
        if protocol != PROTOCOL:
            raise OSError("it runs another release of Strata than this server")
        scope, checkout, working_dir, root = place
        home = self._config.home.resolve()
        self._cache = cache = WorkerBlobCache(home / "blobs" / digest(scope))
        if root is None:  # The working folder is this machine's own.
            folder = Path(working_dir).expanduser().resolve(strict=True)
        else:
            copy = home / "projects" / f"{COPY_PREFIX}{digest(scope, checkout, root)}"
            self._copy = CopyService(ProjectCopy(copy, root, cache.blobs, self._questions.ask))
            (folder := Path(self._copy.base + working_dir)).mkdir(parents=True, exist_ok=True)
        self._disk = Fingerprinter(str(folder))
        self._calls = {
            **(self._copy.calls if self._copy else {}),
            "start": self._start,
            "waited": self._questions.seconds_waited,
            "look": self._fingerprints,
            "lacking": cache.blobs.missing,
            "read": cache.blobs.read_piece,
            "write": cache.write_piece,
            "size": lambda name: cache.blobs.written(name).stat().st_size,
            "download": cache.download,
            "upload": cache.upload,
        }
        places = {"folder": self._disk.root, "blobs": str(cache.blobs.folder)}
        return {**describe_python(), **places, "copy": self._copy.base if self._copy else ""}

    def _fingerprint(self, view: str) -> str | None:
        if view == PACKAGES_VIEW:
            return digest(software.fingerprint(), self._config.runtime_id)
        wanted = PathView.decode(view)
        if self._copy and COPY_PREFIX in view and not is_within(wanted.path, self._copy.base):
            return None  # Another checkout's copy is of no use to this one.
        return self._disk.fingerprint(wanted)

    def _fingerprints(self, views: list[str], variables: list[str], salt: str) -> list[str | None]:
        """The fingerprint of each view, and then of each variable."""
        found = list(map(self._fingerprint, views))
        values = map(self._config.inherited.get, variables)
        return found + [None if value is None else digest(salt, value) for value in values]

    async def _start(self, variables: dict[str, str], modules: list[str]) -> dict[str, Any]:
        if self._process and not self._process.death:
            raise KernelDied("This link has a kernel already.")
        packages = await asyncio.to_thread(self._fingerprint, PACKAGES_VIEW)
        os.makedirs(self._disk.root, exist_ok=True)
        process = await self._config.launch(Path(self._disk.root), variables, modules)
        self._process = process
        if self._copy:
            loop, listener = asyncio.get_running_loop(), self._copy.listen(process.directory)
            loop.add_reader(listener, self._copy.accept, listener)
            process.on_death(lambda: loop.remove_reader(listener))
            process.on_death(listener.close)
        return {"key": process.key, "packages": packages, "directory": str(process.directory)}

    def _connect(self, process: KernelProcess, identity: bytes) -> None:
        context = zmq.asyncio.Context.shadow(zmq.Context.instance().underlying)
        self._sockets = sockets = {
            channel: messages.connect(context, process.directory, channel, identity)
            for channel in CHANNELS
        }
        task = self._spawn(self._forward_output(sockets))
        process.on_death(lambda: self._on_death(process, task, sockets))

    async def _forward_output(self, sockets: dict[str, Any]) -> None:
        poller = zmq.asyncio.Poller()
        for socket in sockets.values():
            poller.register(socket, zmq.POLLIN)
        while True:
            await poller.poll()
            while self._unacknowledged < _WINDOW_BYTES and self._forward_one(sockets):
                pass
            if self._unacknowledged >= _WINDOW_BYTES:
                self._acknowledged.clear()
                self._stream.send("full")
                await self._acknowledged.wait()

    def _forward_one(self, sockets: dict[str, Any]) -> bool:
        for channel, socket in sockets.items():
            if frames := messages.waiting_frames(socket):
                self._unacknowledged += max(sum(map(len, frames)), _MIN_MESSAGE_COST)
                self._stream.send(channel, None, frames)
                return True
        return False

    def _on_death(self, process: KernelProcess, task: asyncio.Task[None], sockets: Any) -> None:
        task.cancel()
        while self._forward_one(sockets):
            pass
        for socket in sockets.values():
            socket.close()
        self._stream.send("died", {"how": process.death})


class _Questions:
    """The relay's calls to the server, which other threads make and wait for."""

    def __init__(self, stream: PacketStream) -> None:
        self._stream, self._loop = stream, asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._is_closed = False
        self._waited: tuple[float, float | None] = 0, None  # In all, and since when it is waiting.

    def ask(self, method: str, *arguments: Any) -> Any:
        """One at a time. Raises `Refused` or OSError."""
        answer: Future[Any] = Future()
        self._waited = self.seconds_waited(), time.monotonic()
        self._loop.call_soon_threadsafe(self._send, answer, method, arguments)
        try:
            return answer.result()
        finally:
            self._waited = self.seconds_waited(), None

    def seconds_waited(self) -> float:
        total, since = self._waited
        return total if since is None else total + time.monotonic() - since

    def on_answer(self, fields: dict[str, Any], frames: list[bytes]) -> None:
        answer = self._waiting.pop(fields["id"])
        if "error" in fields:
            answer.set_exception(OSError(fields["error"]) if fields["error"] else Refused())
        else:
            answer.set_result(frames[0] if frames else fields["result"])

    def close(self) -> None:
        self._is_closed = True
        while self._waiting:
            self._waiting.popitem()[1].set_exception(Refused())

    def _send(self, answer: Future[Any], method: str, arguments: Any) -> None:
        self._waiting[number := next(self._numbers)] = answer
        self._stream.send("call", {"id": number, "method": method, "arguments": arguments})
        if self._is_closed:
            self.close()


def describe_python() -> dict[str, str]:
    abi = f"{sys.implementation.cache_tag}{sys.abiflags}"
    return {"python_version": platform.python_version(), "abi": abi}
