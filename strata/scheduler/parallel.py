"""Running work on further kernels before its turn comes, and choosing the cells for that.

An early run is speculative. Its trace is validated like any other when its turn comes, and is
dropped if a cell above has changed one of its inputs after all.
"""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from strata import system
from strata.backends.backends import Backend, Backends
from strata.cache.caches import TraceCache
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.kernels.executor import CANCELLED, KernelExecutor
from strata.kernels.outputs import OutputCollector, OutputEvent, Progressed, ignore
from strata.languages.compiler import OWN_BACKEND, CompiledCell, CompiledNotebook
from strata.scheduler.execution import Execution, Outcome
from strata.tasks import BackgroundTasks
from strata_kernel.common.strings import looks_like_a_file
from strata_kernel.process import KernelDied

SLOW_MS = 400  # For a quicker cell, loading the inputs into another kernel eats the gain.
_SWEEP_PATIENCE_SECONDS = 0.1
_MOST_VARIANTS = 7  # Beside the one in the main kernel. Each holds its own copy of what it changes.
_MOST_CANDIDATES = 100


class Job(Struct, frozen=True):
    """Work that the main kernel will do in its turn, unless a further kernel gets to it first."""

    key: str
    backend: Backend
    is_remote: bool  # Kernels may start slowly there, so the job is taken only once one is up.
    most_kernels: int  # No kernel is started for it while this many further ones are in use.
    can_start: Callable[[], bool]
    run: Callable[[KernelExecutor, OutputCollector], Coroutine[Any, Any, Outcome | None]]


class EarlyRun:
    """A job that has started on a further kernel. Its output is held until its turn."""

    def __init__(self, job: Job, kernel: KernelExecutor) -> None:
        self._progress: list[Progressed] = []
        self._outputs = OutputCollector(job.key, self._on_event)
        self.task = asyncio.create_task(job.run(kernel, self._outputs))

    def forward_to(self, outputs: OutputCollector) -> None:
        for event in self._progress:
            outputs.emit(event.frame)
        self._outputs.forward_to(outputs)

    def _on_event(self, event: OutputEvent) -> None:
        if isinstance(event, Progressed):
            self._progress.append(event)


class ParallelScheduler:
    """A queue of jobs, and the further kernels that work through it.

    The main kernel calls `claim` before each job, so that none is done twice.
    """

    def __init__(self) -> None:
        self._queue: list[Job] = []
        self._runs: dict[str, EarlyRun] = {}
        self._claimed: set[str] = set()
        self._kernels: set[KernelExecutor] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks = BackgroundTasks()

    @property
    def executors(self) -> list[KernelExecutor]:
        return list(self._kernels)

    def offer(self, jobs: Iterable[Job]) -> None:
        """Replace the queue, and start as many kernels as its jobs allow."""
        self._clear_queue()
        self._queue = list(jobs)
        for job in list(self._queue):
            if len(self._kernels) < job.most_kernels and self._is_available(job):
                self._kernels.add(kernel := job.backend.new_executor(ignore))
                if job.is_remote:
                    self._tasks.start(self._connect(kernel, job.backend))
                else:
                    self._start(job, kernel)

    def offer_if_slow(self, jobs: list[Job], main: KernelExecutor, seconds: float) -> None:
        """`offer`, once the main kernel has been up for this long."""
        self._clear_queue()
        then = self.offer if main.is_usable() else partial(self._check_again, main, seconds)
        self._timer = asyncio.get_running_loop().call_later(seconds, then, jobs)

    def claim(self, key: str) -> EarlyRun | None:
        """Keep further kernels off a job. Returns its run if one of them has started it."""
        self._claimed.add(key)
        return self._runs.pop(key, None)

    async def stop(self) -> None:
        self._clear_queue()
        await asyncio.gather(*(kernel.stop(CANCELLED) for kernel in self._kernels))

    async def close(self) -> None:
        self._clear_queue()
        tasks = [run.task for run in self._runs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.stop()
        await self._tasks.wait()

    def _check_again(self, main: KernelExecutor, seconds: float, jobs: list[Job]) -> None:
        self.offer_if_slow(jobs, main, seconds)

    def _clear_queue(self) -> None:
        self._queue = []
        if self._timer:
            self._timer.cancel()

    def _is_available(self, job: Job) -> bool:
        return job.key not in self._claimed and job.key not in self._runs and job.can_start()

    async def _connect(self, kernel: KernelExecutor, backend: Backend) -> None:
        with suppress(KernelDied):
            if not kernel.stopped:
                await kernel.acquire()
        self._continue(kernel, backend)

    def _start(self, job: Job, kernel: KernelExecutor) -> None:
        run = self._runs[job.key] = EarlyRun(job, kernel)
        run.task.add_done_callback(lambda _: self._continue(kernel, job.backend))

    def _continue(self, kernel: KernelExecutor, backend: Backend) -> None:
        """Give a free kernel the next job for its backend, or close it."""
        jobs = (job for job in self._queue if job.backend is backend and self._is_available(job))
        if not kernel.stopped and kernel.is_usable() and (job := next(jobs, None)):
            self._start(job, kernel)
        else:
            self._kernels.discard(kernel)
            self._tasks.start(kernel.close())


class EarlyCells:
    """The choice of cells to run early in one build: a sweep's variants, and slow cells whose last
    traces show that they need nothing from the cells that have yet to run."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        run_cell: Callable[[Execution], Awaitable[Outcome]],
        upcoming: Collection[str],
    ) -> None:
        self._cells, self._validator, self._traces = cells, validator, validator.traces
        self._backends, self._run_cell, self._upcoming = backends, run_cell, upcoming
        self.scheduler = ParallelScheduler()

    def start_beside(self, cell: CompiledCell) -> None:
        """`cell`, which is slow or a variant, is about to run in the main kernel."""
        node, positions, cores = cell.node, self._validator.positions, system.usable_cores()
        self.scheduler.claim(node.id)
        if node.sweep and node.sweep.variant is not None:
            here = min(max(cores - 1, 1), _MOST_VARIANTS)
            others = (other for other in node.sweep.cells if other in positions)
            jobs = [self._job(other, here, self._is_free_variant) for other in others]
            main = self._backends.of(cell).executor
            self.scheduler.offer_if_slow(jobs, main, _SWEEP_PATIENCE_SECONDS)
            return
        most = min(self._backends.pool_size, cores - 1)
        upcoming = itertools.islice(self._upcoming, _MOST_CANDIDATES)
        below = (other for other in upcoming if positions.get(other, -1) > positions[node.id])
        self.scheduler.offer(self._job(other, most, self._is_independent) for other in below)

    async def result(
        self, cell: CompiledCell, run: EarlyRun, outputs: OutputCollector
    ) -> Trace | None:
        """Wait for an early run. Returns its trace if that can stand in for running the cell."""
        run.forward_to(outputs)
        trace = await run.task
        if isinstance(trace, Trace) and self._validator.holds(trace):
            if trace.failure is None or trace.cancelled:
                return trace
            # Another cell may have failed for running too early. A variant had all its inputs.
            if cell.node.sweep and trace.failure.code != "no_input":
                return trace
        outputs.clear()
        return None

    def _job(self, cell_id: str, most: int, is_suitable: Callable[[CompiledCell], bool]) -> Job:
        cell = self._cells.by_id[cell_id]
        backend = self._backends.of(cell)

        def is_wanted() -> bool:
            return cell_id in self._upcoming and self._cells.by_id.get(cell_id) is cell

        async def run(kernel: KernelExecutor, outputs: OutputCollector) -> Outcome | None:
            if kernel.stopped or not is_wanted():
                return None
            return await self._run_cell(Execution(cell, kernel, outputs))

        most = most if cell.backend == OWN_BACKEND else backend.width - 1
        return Job(
            cell_id,
            backend,
            bool(cell.worker),
            most,
            lambda: is_wanted() and is_suitable(cell),
            run,
        )

    def _is_free_variant(self, cell: CompiledCell) -> bool:
        # Variants are alternatives, so none waits for what another may put on the disk.
        siblings = cell.node.sweep.cells if cell.node.sweep else ()
        if not set(siblings).issuperset(self._validator.validate(cell.node.id).blockers):
            return False
        return not may_write_files(cell, self._traces) and self._can_run_apart(cell)

    def _is_independent(self, cell: CompiledCell) -> bool:
        node, program = cell.node, cell.program
        last, validator = self._traces.last_success(node.id), self._validator
        if last is None or last.duration_ms < SLOW_MS or last.source != node.source:
            return False
        # A wasted run must cost only time: no side effect, paid call or rented machine.
        writes_mounts = any(mount.spec.mode == "rw" for mount in program.mounts)
        if last.has_side_effects or writes_mounts or program.services or program.lent_packages:
            return False
        if cell.backend != OWN_BACKEND or node.sweep or validator.validate(node.id).surely_blocked:
            return False
        may_be_a_hit = any(map(validator.holds, self._traces.under(node.key)))
        return not may_be_a_hit and self._can_run_apart(cell)

    def _can_run_apart(self, cell: CompiledCell) -> bool:
        """Whether it has to run, and all that it reads and makes can pass through the store."""
        cell_id, last = cell.node.id, self._traces.last_success(cell.node.id)
        if self._validator.ready_trace(cell_id) or cell.refusal:
            return False
        if last and any(group.needs_replay for group in last.groups):
            return False
        return not self._validator.replays_needed(cell_id, resident=())


def may_write_files(cell: CompiledCell, traces: TraceCache) -> bool:
    """Two variants that do so cannot run at once, as the file may be the same."""
    last, analysis = traces.last_success(cell.node.id), cell.node.analysis
    names_a_file = analysis.writes_files and any(map(looks_like_a_file, analysis.paths))
    return names_a_file or bool(last and last.files_written)
