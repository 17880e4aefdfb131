"""What threads and widgets' callbacks print after their cell has ended."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from strata.kernels.outputs import LateOutput, Output, OutputCollector

_ANNOUNCE_SECONDS = 0.1


class LateOutputs:
    """The late outputs of each cell. They follow one of its results, and are never stored."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._collectors: dict[str, OutputCollector] = {}
        self._follows: dict[str, float] = {}  # When that result was made.
        self._due: set[str] = set()

    def add(self, event: LateOutput) -> None:
        collector = self._collectors.setdefault(event.cell_id, OutputCollector())
        if event.msg_type == "error":  # The cell itself has not failed.
            collector.write("stderr", "\n".join(event.content["traceback"]) + "\n")
        else:
            collector.take(event.msg_type, event.content, {}, ())
        self.announce_soon(event.cell_id)

    def announce_soon(self, cell_id: str) -> None:
        """A flood of output costs one announcement for each interval."""
        if not self._due:
            # Clients are sent all of a cell's text each time.
            seconds = max(_ANNOUNCE_SECONDS, self._collectors[cell_id].characters / 1e6)
            asyncio.get_running_loop().call_later(seconds, self._announce_due)
        self._due.add(cell_id)

    def update(self, update: Output) -> None:
        """Give new content to the late displays that have an update's id."""
        for cell_id, collector in self._collectors.items():
            if collector.shows(update):
                self.add(LateOutput(cell_id, update["output_type"], update))

    def after(self, cell_id: str, created: float) -> list[Output]:
        """Those that follow the cell's result of that time."""
        if cell_id not in self._collectors or self._follows.setdefault(cell_id, created) != created:
            return []
        return self._collectors[cell_id].outputs

    def outputs(self) -> list[Output]:
        return [output for each in self._collectors.values() for output in each.outputs]

    def forget(self, cell_id: str) -> bool:
        """Returns whether the cell had any."""
        self._follows.pop(cell_id, None)
        return self._collectors.pop(cell_id, None) is not None

    def clear(self) -> None:
        self._collectors.clear()

    def _announce_due(self) -> None:
        due, self._due = self._due, set()
        for cell_id in due & self._collectors.keys():
            self._announce(cell_id)
