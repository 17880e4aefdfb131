"""Freeing the widgets that reruns and callbacks leave behind, in a kernel and in the server."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from strata.backends.backends import Backends
from strata.languages.compiler import CompiledNotebook
from strata.scheduler.statuses import Statuses
from strata_kernel.common.records import CLOSE_WIDGETS
from strata_kernel.common.widget_views import shown_model

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

_INTERVAL_SECONDS = 5


class UnusedWidgets:
    """A timer that tells kernels which widgets no cell shows. They close those that they can.

    That costs a garbage collection, so a kernel is told between builds, and only if it has news.
    """

    def __init__(self, cells: CompiledNotebook, backends: Backends, statuses: Statuses) -> None:
        self._cells, self._backends, self._statuses = cells, backends, statuses
        # The kernel's `last_output_id` at the last look, and the widgets that were not shown then.
        self._seen: WeakKeyDictionary[KernelClient, tuple[str, Collection[str]]]
        self._seen = WeakKeyDictionary()
        self._timer: asyncio.TimerHandle | None = None
        self._is_paused = self._is_due = False

    def pause(self) -> None:
        self._is_paused = True

    def resume(self) -> None:
        self._is_paused = False
        if self._is_due:
            self._on_timer()
        else:
            self._watch()

    def _watch(self) -> None:
        """Keep looking for as long as a kernel has widgets."""
        if self._timer is None and self._kernels():
            self._timer = asyncio.get_running_loop().call_later(_INTERVAL_SECONDS, self._on_timer)

    def close(self) -> None:
        self.pause()
        if self._timer:
            self._timer.cancel()

    def _kernels(self) -> list[KernelClient]:
        kernels = (executor.kernel for executor in self._backends.executors)
        return [each for each in kernels if each and each.alive and each.comms.models]

    def _on_timer(self) -> None:
        self._is_due = self._is_paused
        if not self._is_paused:
            self._timer = None
            self._watch()
            for kernel in self._kernels():
                self._look_at(kernel)

    def _look_at(self, kernel: KernelClient) -> None:
        output_id, before = self._seen.get(kernel, ("", ()))
        if output_id == kernel.last_output_id or not self._is_traced(kernel):
            return
        shown = (shown_model(each.get("data")) for each in self._statuses.outputs())
        unshown = kernel.comms.not_needed_by(filter(None, shown))
        self._seen[kernel] = kernel.last_output_id, set(unshown)
        if unshown.keys() - before:
            kernel.notify(CLOSE_WIDGETS, {"unshown": unshown, "seen": kernel.last_output_id})

    def _is_traced(self, kernel: KernelClient) -> bool:
        cells = (cell for cell in self._cells.by_id.values() if cell.is_traced)
        return any(self._backends.of(cell).executor.kernel is kernel for cell in cells)
