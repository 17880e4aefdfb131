"""Runs slow cells on spare kernels before their turn, when their last traces show them independent.

Such a run is only a bet. Its trace is checked like any other when the cell's turn comes, and
is dropped if a cell above has changed one of its inputs after all. The variants of a sweep are
independent by nature, and run side by side as soon as the first proves slow.
"""

from __future__ import annotations

import asyncio
import itertools
import os
from collections.abc import Collection
from functools import partial
from typing import Any

from strata.cache import plan
from strata.cache.trace import Trace
from strata.kernels.executor import KernelExecutor
from strata.kernels.outputs import OutputCollector, Progressed
from strata.scheduler.cell.execution import Execution, Outcome
from strata.scheduler.cell.perform import perform
from strata.scheduler.cell.spread import may_write_files
from strata.scheduler.statuses import RunEvent
from strata.scheduler.workbench import Workbench
from strata_kernel.common.records import RESULT

_SLOW_MS = 400  # Below this, loading the inputs into another kernel eats the gain.
_SWEEP_PATIENCE_SECONDS = 0.1
_MOST_VARIANTS = 7  # Beside the one in the main kernel. Each holds its own copy of what it changes.
_FURTHEST = 100


class EarlyRun:
    def __init__(self, bench: Workbench, cell: str) -> None:
        self._bench, self._step = bench, bench.steps.by_id[cell]
        self.host = bench.new_host(cell, lambda event: None)
        self._frames: list[Progressed] = []
        self._collector = OutputCollector(cell, self._hear)
        self.task = asyncio.create_task(self._perform())

    def _hear(self, event: RunEvent) -> None:
        if isinstance(event, Progressed):
            self._frames.append(event)

    async def _perform(self) -> Outcome | None:
        execution = Execution(self._bench, self._step, self.host, self._collector)
        return await perform(execution) if execution.is_current and not self.host.stopped else None

    async def finish(self, collector: OutputCollector) -> Trace | None:
        """Pass its output on to `collector`, and return its trace if that holds."""
        for event in self._frames:
            collector.emit(event.frame)
        self._collector.follow_with(collector)
        trace = await self.task
        self.host.retire()
        if isinstance(trace, Trace) and self._stands(trace) and self._bench.survey.holds(trace):
            return trace
        collector.clear()
        return None

    def _stands(self, trace: Trace) -> bool:
        """A bet that failed may have been made too early. A variant's inputs were all there."""
        if trace.failure is None or trace.cancelled:
            return True
        return self._step.node.sweep is not None and trace.failure["code"] != "no_input"


class Ahead:
    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._runs: dict[str, EarlyRun] = {}
        self._claimed: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    def start_beside(self, cell: str, upcoming: Collection[str]) -> None:
        """`cell` is about to run in the main kernel."""
        bench = self._bench
        self._stop_timer()
        if (sweep := bench.steps.by_id[cell].node.sweep) and sweep.variant is not None:
            later = [other for other in sweep.cells if other != cell and other in upcoming]
            self._wait_for_first(bench.host_of(cell), later)
            return
        last = bench.ledger.last_success(cell)
        if last is None or last.duration_ms < _SLOW_MS:
            return
        most = min(bench.options.pool_size, _cores() - 1)
        for other in itertools.islice(upcoming, _FURTHEST):
            if self._busy() >= most:
                return
            is_below = bench.survey.positions.get(other, -1) > bench.survey.positions[cell]
            if is_below and other not in self._runs and self._is_independent(other):
                self._runs[other] = EarlyRun(bench, other)

    def _busy(self) -> int:
        return sum(not run.task.done() for run in self._runs.values())

    def _wait_for_first(self, host: KernelExecutor, later: list[str]) -> None:
        """The time that its kernel takes to start is not the first variant's."""
        then = self._start_variants if host.is_usable() else partial(self._wait_for_first, host)
        self._timer = asyncio.get_running_loop().call_later(_SWEEP_PATIENCE_SECONDS, then, later)

    def _start_variants(self, cells: list[str]) -> None:
        here = min(max(_cores() - 1, 1), _MOST_VARIANTS)
        for cell in cells:
            if cell not in self._runs and self._can_start(cell):
                place = self._bench.places.of(cell)
                if self._busy() < (place.width - 1 if place else here):
                    self._runs[cell] = EarlyRun(self._bench, cell)

    def _can_start(self, variant: str) -> bool:
        bench = self._bench
        if variant not in bench.survey.positions:
            return False
        step, verdict = bench.steps.by_id[variant], bench.survey.verdict(variant)
        # Variants are alternatives, so one does not wait for what another may put on the disk.
        awaited = verdict.blockers.keys() - set(step.node.sweep.cells if step.node.sweep else ())
        if verdict.trace or awaited or step.refusal or step.program.after_success:
            return False
        last = bench.ledger.last_success(variant)
        if may_write_files(bench, step) or (last and not all(map(_travels, last.groups))):
            return False
        return not plan.replays(bench.survey, bench.ledger, variant, resident=())

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _is_independent(self, cell: str) -> bool:
        bench = self._bench
        program = bench.steps.by_id[cell].program
        if bench.steps.by_id[cell].place:
            return False  # A further kernel there may be a machine to pay for.
        if any(mount.spec.mode == "rw" for mount in program.mounts) or program.lent_packages:
            return False
        if program.services or program.after_success or bench.steps.by_id[cell].node.sweep:
            return False  # A lost bet would cost more than time.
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
        self._stop_timer()
        if cell in self._claimed or cell not in self._runs:
            return None
        self._claimed.add(cell)
        return self._runs[cell]

    async def stop(self) -> None:
        self._stop_timer()
        await asyncio.gather(*(run.host.stop() for run in self._runs.values()))

    async def close(self) -> None:
        self._stop_timer()
        for run in self._runs.values():
            run.task.cancel()
        await asyncio.gather(*(run.task for run in self._runs.values()), return_exceptions=True)
        for run in self._runs.values():
            self._bench.in_background(run.host.close())


def _travels(group: Any) -> bool:
    return "stored" in group or all(name.startswith(RESULT) for name in group["hashes"])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
