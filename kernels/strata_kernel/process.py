"""A kernel's process as whoever started it holds it: by the lifeline to its reaper."""

from __future__ import annotations

import asyncio
import json
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_EXIT_SECONDS = 10
_LONGEST_REPORT = 1 << 16


class KernelDied(Exception):
    """A kernel ended, or never started. The message says how."""

    code = "kernel_died"


class Process(ABC):
    """The life of a kernel, wherever it runs."""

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
        """Wait a while for it, and all that it started, to be gone."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)
        return self._ended.is_set()

    async def kill(self) -> None:
        self._request_shutdown()
        try:
            await self.ended(_EXIT_SECONDS)
        finally:
            self.abandon()

    @abstractmethod
    def interrupt(self, request: int) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """Hang up, which ends the process, without waiting for that."""

    @abstractmethod
    def _request_shutdown(self) -> None: ...

    def _died(self, how: str) -> None:
        self.death = how
        self._ended.set()
        for callback in self._callbacks:
            callback()
        self._callbacks.clear()


class KernelProcess(Process):
    """`strata_kernel.kernel.supervisor` describes the other end."""

    def __init__(self, lifeline: socket.socket, directory: Path, key: str = "") -> None:
        super().__init__(directory, key)
        self.importing: str | None = None  # The module that it was last heard to be importing.
        self._lifeline = lifeline
        self._received = b""
        self._facts: dict[str, Any] = {}
        self._started = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        lifeline.setblocking(False)
        self._loop.add_reader(lifeline, self._read)

    async def started(self, seconds: float) -> None:
        """Wait until it listens. Raises KernelDied."""
        try:
            await asyncio.wait_for(self._started.wait(), seconds)
        except asyncio.TimeoutError:
            await self.kill()
            raise KernelDied(f"The kernel did not start within {seconds:g} seconds.") from None
        except asyncio.CancelledError:
            self.abandon()
            raise
        if self.death:
            raise KernelDied(self.death)

    def interrupt(self, request: int) -> None:
        with suppress(OSError):
            self._lifeline.send(b"%d\n" % request)

    def _request_shutdown(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    def abandon(self) -> None:
        if self.death:
            return
        self._loop.remove_reader(self._lifeline)
        self._lifeline.close()
        self._started.set()
        self._died(_explain(self._facts.get("exit"), self._facts.get("output")))

    def _read(self) -> None:
        try:
            data = self._lifeline.recv(_LONGEST_REPORT)
            *lines, self._received = (self._received[-_LONGEST_REPORT:] + data).split(b"\n")
            for line in lines:
                self._facts.update(json.loads(line))
        except BlockingIOError:
            return
        except (OSError, ValueError, TypeError):
            data = b""
        self.importing = self._facts.get("importing")
        if not data or "exit" in self._facts:
            self.abandon()
        elif "ready" in self._facts:
            self._started.set()


def _explain(code: object, output: object) -> str:
    if not isinstance(code, int):
        message = "The kernel was killed by SIGKILL."
    elif code >= 0:
        message = f"The kernel exited with code {code}."
    elif -code == signal.SIGKILL:
        message = "The kernel was killed by SIGKILL, which may mean that memory ran out."
    else:
        names = {each.value: each.name for each in signal.Signals}
        message = f"The kernel was killed by {names.get(-code, f'signal {-code}')}."
    return f"{message}\n{output}".strip() if output else message
