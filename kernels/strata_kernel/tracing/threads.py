"""The threads and asyncio tasks that outlive the cells that started them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Collection, Mapping
from typing import Any

from strata_kernel.rules import libraries


class BackgroundWork:
    """The threads and tasks that cells left running, whose globals must stay bound."""

    def __init__(self) -> None:
        self.running: list[tuple[Any, dict[str, Any]]] = []  # Each with the globals it may need.
        self._before: set[Any] = set()

    def needed_names(self, absent: Collection[str]) -> set[str]:
        """Forget the work that has ended, and return the globals that the rest may use."""
        self.running = [(work, names) for work, names in self.running if is_running(work)]
        return {name for _, names in self.running for name in names if name not in absent}

    def rebind(self, namespace: dict[str, Any], absent: Collection[str]) -> None:
        for _, names in self.running:
            namespace.update({name: value for name, value in names.items() if name not in absent})

    def begin_cell(self) -> None:
        self._before = _threads_and_tasks()

    def keep_for_new_work(self, names: dict[str, Any]) -> None:
        self.running += [(work, names) for work in _threads_and_tasks() - self._before]

    def started(self) -> list[Any]:
        """Those that are at work, and were not at `begin_cell`."""
        new = _threads_and_tasks() - self._before
        return [each for each in new if type(each).__module__ not in libraries.IDLE_THREADS]

    def update(self, rebound: Mapping[str, Any]) -> None:
        for _, names in self.running:
            names.update({name: rebound[name] for name in names.keys() & rebound.keys()})


def is_running(work: Any) -> bool:
    return work.is_alive() if isinstance(work, threading.Thread) else not work.done()


def has_threads() -> bool:
    """Whether any are at work beside the kernel's own thread and task."""
    work = _threads_and_tasks()
    return len(work) > 2 and sum(type(w).__module__ not in libraries.IDLE_THREADS for w in work) > 2


def _threads_and_tasks() -> set[Any]:
    loop = asyncio._get_running_loop()
    return {*threading.enumerate(), *(asyncio.all_tasks(loop) if loop else ())}
