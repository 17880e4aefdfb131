"""Runs slow cells on spare kernels before their turn, when their last traces show them independent.

Such a run is only a bet. Its trace is checked like any other when the cell's turn comes, and
is dropped if a cell above has changed one of its inputs after all.
"""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Iterable
from typing import Any

from strata.graph import plan
from strata.graph.trace import Trace
from strata.runtime.host import Host
from strata.runtime.outputs import Collector
from strata.runtime.workbench import Workbench
from strata_kernel.common.records import RESULT

_SLOW_MS = 400  # Below this, loading the inputs into another kernel eats the gain.
_FURTHEST = 100


class EarlyRun:
    def __init__(self, bench: Workbench, cell: str) -> None:
        self._bench, self._order = bench, bench.order(cell)
        self.host = Host(bench.pool, lambda event: None)
        self._collector = Collector(cell, lambda event: None)
        self.task = asyncio.create_task(bench.carry_out(self._order, self.host, self._collector))

    async def finish(self, collector: Collector) -> Trace | None:
        """Pass its output on to `collector`, and return its trace if that holds."""
        self._collector.follow_with(collector)
        attempt = await self.task
        self.host.retire()
        if not attempt.failure and "groups" in attempt.report:
            trace = self._order.trace(attempt.report, self._collector.outputs, attempt.duration_ms)
            if self._bench.survey.holds(trace):
                return trace
        collector.clear()
        return None


class Ahead:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._runs: dict[str, EarlyRun] = {}
        self._claimed: set[str] = set()

    def start_beside(self, cell: str, upcoming: Iterable[str]) -> None:
        """`cell` is about to run in the main kernel."""
        bench = self._bench
        last = bench.ledger.last_success(cell)
        if last is None or last.duration_ms < _SLOW_MS:
            return
        most = min(bench.options.pool_size, _cores() - 1)
        for other in itertools.islice(upcoming, _FURTHEST):
            if sum(not run.task.done() for run in self._runs.values()) >= most:
                return
            is_below = bench.survey.positions.get(other, -1) > bench.survey.positions[cell]
            if is_below and other not in self._runs and self._is_independent(other):
                self._runs[other] = EarlyRun(bench, other)

    def _is_independent(self, cell: str) -> bool:
        bench = self._bench
        last, verdict = bench.ledger.last_success(cell), bench.survey.verdict(cell)
        if last is None or last.duration_ms < _SLOW_MS or last.source != verdict.node.source:
            return False
        if last.reaches_outside or verdict.trace or verdict.surely_blocked:
            return False
        if bench.steps.by_id[cell].refusal or not all(map(_travels, last.groups)):
            return False
        needs_replays = plan.replays(bench.survey, bench.ledger, cell, resident=())
        return not needs_replays and not bench.survey.would_hold(cell)

    def claim(self, cell: str) -> EarlyRun | None:
        if cell in self._claimed or cell not in self._runs:
            return None
        self._claimed.add(cell)
        return self._runs[cell]

    async def stop(self) -> None:
        await asyncio.gather(*(run.host.stop() for run in self._runs.values()))

    async def close(self) -> None:
        for run in self._runs.values():
            run.task.cancel()
        await asyncio.gather(*(run.task for run in self._runs.values()), return_exceptions=True)
        for run in self._runs.values():
            self._bench.in_background(run.host.close())


def _travels(group: Any) -> bool:
    return "stored" in group or all(name.startswith(RESULT) for name in group["hashes"])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
