"""Displays that a later cell updates, through the `display_id` that they were shown with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from strata.kernels.outputs import Output, display_id

BACKGROUND = ""  # In place of a cell: a thread or a widget's callback that outlived its own.
Revision = tuple[tuple[str, float], ...]
"""The cells whose updates a result shows, each with the time of that run, or 0 while it lasts."""


class SharedDisplays:
    """The last content that each cell with a current result gave to each display id.

    Traces keep an update with the cell that made it, so it lasts exactly as long as that result.
    The methods that change something return the other cells that use the same ids.
    """

    def __init__(self) -> None:
        self._runs: dict[str, float] = {}  # By cell, as in `Revision`.
        self._ids: dict[str, set[str]] = {}  # By cell.
        self._contents: dict[str, dict[str, Output]] = {}  # By id, then by cell.

    @property
    def cells(self) -> list[str]:
        return [cell for cell in self._runs if cell != BACKGROUND]

    def outputs(self) -> list[Output]:
        return [output for by_cell in self._contents.values() for output in by_cell.values()]

    def set_result(self, cell: str, created: float, outputs: Sequence[Output]) -> set[str]:
        if self._runs.get(cell) == created:
            return set()
        self._runs.pop(cell, None)
        ids = self._ids.pop(cell, set())
        for each in ids:
            del self._contents[each][cell]
            self._contents[each].pop(BACKGROUND, None)
        others = {other for each in ids for other in self._contents[each]}
        for each in ids:
            if not self._contents[each]:
                del self._contents[each]
        for output in outputs:
            if "transient" in output:
                others |= self.add(cell, output, created)
        return others

    def add(self, cell: str, output: Output, created: float = 0.0) -> set[str]:
        name = display_id(output)
        if not name or (cell == BACKGROUND and name not in self._contents):
            return set()
        self._runs[cell] = created
        if cell != BACKGROUND:
            self._ids.setdefault(cell, set()).add(name)
        contents = self._contents.setdefault(name, {})
        contents.pop(BACKGROUND, None)
        contents[cell] = output
        return contents.keys() - {cell}

    def updated(
        self, cell: str, outputs: Iterable[Output], positions: Mapping[str, int]
    ) -> tuple[list[Output], Revision]:
        """A cell's outputs as the cells below it leave them."""
        shown, updaters = [], set()
        for output in outputs:
            contents = self._contents.get(display_id(output), {})
            last = max(contents, key=lambda each: positions.get(each, math.inf), default=cell)
            if cell in contents and last != cell:
                updaters.add(last)
                output = output | {key: contents[last].get(key, {}) for key in ("data", "metadata")}
            shown.append(output)
        return shown, tuple((each, self._runs[each]) for each in sorted(updaters))

    def __contains__(self, cell: str) -> bool:
        return cell in self._runs
