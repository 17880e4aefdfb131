"""Lets cells and spare kernels start a few at a time, so that a burst cannot starve the server.

Without it, each turn of the event loop would take a step of every run, and the server would wait
for a core behind every kernel. A run that is alone never waits.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque

_PLACES = 3
_HELD_SECONDS = 0.06  # A cell that takes longer goes on without its place.


class Turnstile:
    def __init__(self) -> None:
        self._inside: dict[object, float] = {}  # With when each came in.
        self._queue: deque[tuple[object, asyncio.Future[None]]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def take_turn(self, run: object) -> None:
        """Give up the run's place if it has one, and wait behind the others for the next."""
        self._inside.pop(run, None)
        if not self._queue and len(self._inside) < _PLACES:
            self._inside[run] = time.monotonic()
            return
        turn = asyncio.get_running_loop().create_future()
        self._queue.append((run, turn))
        self._let_in()
        await turn

    def leave(self, run: object) -> None:
        self._inside.pop(run, None)
        self._let_in()

    def _let_in(self) -> None:
        now = time.monotonic()
        self._inside = {run: at for run, at in self._inside.items() if now - at < _HELD_SECONDS}
        while self._queue and len(self._inside) < _PLACES:
            run, turn = self._queue.popleft()
            if not turn.cancelled():
                self._inside[run] = now
                turn.set_result(None)
        if self._timer:
            self._timer.cancel()
        if self._queue:
            wait = min(self._inside.values()) + _HELD_SECONDS - now
            self._timer = asyncio.get_running_loop().call_later(wait, self._let_in)
