"""Handles on a kernel's process, for the server or the relay that started it."""

from __future__ import annotations

import asyncio
import json
import signal
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_EXIT_SECONDS = 10
_LONGEST_REPORT = 1 << 16


class KernelDied(Exception):
    """The error for a kernel that ended or never started. Its message says how."""

    code = "kernel_died"


class Process(ABC):
    """A handle on a kernel's process, wherever that runs. `death` says how it ended."""

    def __init__(self, directory: Path, key: str) -> None:
        self.directory, self.key = directory, key
        self.death: str | None = None
        self._callbacks: list[Callable[[], object]] = []
        self._ended = asyncio.Event()

    def on_death(self, callback: Callable[[], object]) -> None:
        if self.death:
            callback()
        else:
            self._callbacks.append(callback)

    async def ended(self, seconds: float) -> bool:
        """Wait up to `seconds` for the kernel and its children to end, and say whether they did."""
        return await _is_set_within(self._ended, seconds)

    async def kill(self) -> None:
        self.request_shutdown()
        try:
            await self.ended(_EXIT_SECONDS)
        finally:
            self.abandon()

    @abstractmethod
    def interrupt(self, request: int) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """Disconnect, which ends the process, without waiting for that."""

    async def ask(self, question: str) -> Any:
        """The supervisor's answer to one of `common.usage`, or None if there is none."""
        return None

    def request_shutdown(self) -> None:
        """Begin to end it, so that `kill` or `ended` can wait for that later."""
        self.abandon()

    def _died(self, how: str) -> None:
        self.death = how
        self._ended.set()
        for callback in self._callbacks:
            callback()
        self._callbacks.clear()


class KernelProcess(Process):
    """A local kernel, held by the socket to its supervisor (`strata_kernel.kernel.supervisor`)."""

    def __init__(self, supervisor: socket.socket, directory: Path, key: str = "") -> None:
        super().__init__(directory, key)
        self.importing: str | None = None  # The module that it last reported importing.
        self._supervisor = supervisor
        self._received = b""
        self._status: dict[str, Any] = {}
        self._started = asyncio.Event()
        self._questions: deque[asyncio.Future[Any]] = deque()
        self._loop = asyncio.get_running_loop()
        supervisor.setblocking(False)
        self._loop.add_reader(supervisor, self._on_readable)

    async def started(self, seconds: float) -> None:
        """Wait until the kernel listens. Raises KernelDied."""
        try:
            has_started = await _is_set_within(self._started, seconds)
        except asyncio.CancelledError:
            self.abandon()
            raise
        if not has_started:
            await self.kill()
            raise KernelDied(f"The kernel did not start within {seconds:g} seconds.")
        if self.death:
            raise KernelDied(self.death)

    def interrupt(self, request: int) -> None:
        with suppress(OSError):
            self._supervisor.send(b"%d\n" % request)

    async def ask(self, question: str) -> Any:
        try:
            self._supervisor.send(question.encode() + b"\n")
        except OSError:
            return None
        self._questions.append(answer := self._loop.create_future())
        return await asyncio.shield(answer)

    def request_shutdown(self) -> None:
        with suppress(OSError):
            self._supervisor.shutdown(socket.SHUT_WR)

    def abandon(self) -> None:
        if self.death:
            return
        self._loop.remove_reader(self._supervisor)
        self._supervisor.close()
        self._started.set()
        while self._questions:
            self._questions.popleft().set_result(None)
        self._died(_describe_exit(self._status.get("exit"), self._status.get("output")))

    def _on_readable(self) -> None:
        try:
            data = self._supervisor.recv(_LONGEST_REPORT)
            *lines, self._received = (self._received[-_LONGEST_REPORT:] + data).split(b"\n")
            for line in lines:
                self._status.update(json.loads(line))
                if "answer" in self._status and self._questions:
                    self._questions.popleft().set_result(self._status.pop("answer"))
        except BlockingIOError:
            return
        except (OSError, ValueError, TypeError):
            data = b""
        self.importing = self._status.get("importing")
        if not data or "exit" in self._status:
            self.abandon()
        elif "ready" in self._status:
            self._started.set()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    """Before Python 3.12, `wait_for` loses a cancellation that comes just as the event does."""
    waiting = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([waiting], timeout=seconds)
    finally:
        waiting.cancel()
    return event.is_set()


def _describe_exit(code: object, output: object) -> str:
    if not isinstance(code, int):
        message = "The kernel was killed by SIGKILL."
    elif code >= 0:
        message = f"The kernel exited with code {code}."
    else:
        name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
        hint = ", which may mean that memory ran out" if name == "SIGKILL" else ""
        message = f"The kernel was killed by {name}{hint}."
    return f"{message}\n{output}".strip() if output else message
