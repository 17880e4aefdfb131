"""Where each cell runs: in the notebook's own kernels, or in a place that its step names."""

from __future__ import annotations

import asyncio
import importlib
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Protocol

from strata.cache.trace import Trace
from strata.kernels.executor import KernelExecutor
from strata.scheduler.statuses import Listener

if TYPE_CHECKING:
    from strata.scheduler.workbench import Workbench

# By the prefix of `Step.place`. Each is made with the workbench, the rest of it and a listener.
_KINDS = {
    "worker": "strata.backends.remote.place:WorkerPlace",
    "kernel": "strata.backends.jupyter.places:PythonPlace",
    "r-kernel": "strata.backends.jupyter.places:RPlace",
    "other-kernel": "strata.backends.jupyter.places:OtherPlace",
    "running-kernel": "strata.backends.jupyter.places:RunningPlace",
}
_REFRESH_SECONDS = 900


class Place(Protocol):
    host: KernelExecutor  # Lasts as long as the place, and keeps values resident.

    @property
    def width(self) -> int:
        """How many cells may run there at once."""

    def new_host(self, listener: Listener) -> KernelExecutor: ...

    async def refresh(self, traces: Iterable[Trace], is_needed: bool) -> None:
        """Take in what has changed there. `is_needed` if one of its cells is about to run."""

    async def close(self) -> None: ...


class Places:
    """Opens a place when a cell first needs it. Making one starts nothing."""

    def __init__(self, bench: Workbench, listener: Listener) -> None:
        self._bench, self._listener = bench, listener
        self._open: dict[str, Place] = {}
        self.in_use = False  # Whether any cell runs outside the notebook's own kernels.

    def update(self) -> None:
        named = {step.place for step in self._bench.steps.by_id.values()} - {""}
        self.in_use = bool(named)
        for name in self._open.keys() - named:
            self._bench.in_background(self._open.pop(name).close())

    def of(self, cell: str) -> Place | None:
        name = self._bench.steps.by_id[cell].place
        if name and name not in self._open:
            kind, _, which = name.partition(":")
            module, _, maker = _KINDS[kind].partition(":")
            make = getattr(importlib.import_module(module), maker)
            self._open[name] = make(self._bench, which, self._listener)
        return self._open.get(name)

    @property
    def hosts(self) -> list[KernelExecutor]:
        return [self._bench.host, *(place.host for place in self._open.values())]

    async def refresh(self, cells: Collection[str]) -> None:
        """Check what these cells and their ancestors rest on elsewhere. A cancel ends the wait."""
        bench = self._bench
        traces: dict[Place, list[Trace]] = {}
        for cell in self._with_ancestors(cells):
            if place := self.of(cell):
                key = bench.steps.by_id[cell].node.key
                traces.setdefault(place, []).extend(bench.ledger.traces(key))
        needed = {self.of(cell) for cell in cells if cell in bench.survey.positions}

        async def check() -> None:
            await asyncio.gather(*(p.refresh(found, p in needed) for p, found in traces.items()))

        if traces:
            bench.host.resume()
            await bench.host.supervise(check(), _REFRESH_SECONDS)

    def _with_ancestors(self, cells: Iterable[str]) -> set[str]:
        survey = self._bench.survey
        found, pending = set(), list(cells)
        while pending:
            if (cell := pending.pop()) not in found and cell in survey.positions:
                found.add(cell)
                verdict = survey.verdict(cell)
                pending += [*verdict.inputs.values(), *verdict.blockers]
        return found

    async def close(self) -> None:
        places, self._open = self._open, {}
        await asyncio.gather(*(place.close() for place in places.values()))
