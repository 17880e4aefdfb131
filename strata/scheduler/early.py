"""Choosing the cells to start before their turn, and deciding at that turn whether they count.

An early cell's effects outside its kernel wait at a gate (`strata_kernel.syscalls.gate`). At its
turn, a run that has ended is validated like any trace. One that has not goes on as the cell's real
run if it was given what the cell would get now. Any other is dropped, having changed nothing.
"""

from __future__ import annotations

import asyncio
import itertools
import os
import re
import time
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from strata import system
from strata.backends.backends import Backends
from strata.cache.dependencies import ANY_STATE
from strata.cache.prediction import PredictedEffects
from strata.cache.symbols import Node
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.cache.validity import CellValidity
from strata.environments.distributions import versions_of
from strata.kernels.executor import KernelExecutor
from strata.kernels.outputs import OutputCollector
from strata.kernels.requests import ExecuteRequest, OnInput
from strata.kernels.start_limiter import StartLimiter
from strata.languages.compiler import OWN_BACKEND, CompiledCell, CompiledNotebook
from strata.scheduler.execution import CellExecutor, Execution, Outcome
from strata.scheduler.parallel import EarlyRun, Job, ParallelScheduler, may_write_files
from strata.tasks import BackgroundTasks
from strata_kernel.common.records import MAY_HOLD, MUST_HOLD, Trait, is_third_party
from strata_kernel.common.usage import Usage
from strata_kernel.rules import libraries

SLOW_MS = 400
# Other cells start early once a cell has run this long. A quicker run is not worth another kernel.
_PATIENCE_SECONDS = 0.1
_FIRST_LOOK_SECONDS = 0.02  # Beside a cell that is known to be slow.
_CROWDED_LOOKS = 3  # In a row, after which an early run gives way.
_MOST_VARIANTS = 7  # Beside the one in the main kernel. Each holds its own copy of what it changes.
_MOST_CANDIDATES = 100
_MEASURES, _WAITS = "timeit", "sleep"  # In a source.
_READS_A_TIMER = re.compile(r"%time\b|\b(?:time|perf_counter|monotonic|default_timer)(?:_ns)?\(")


class EarlyCells:
    """The early runs of one build: a sweep's variants, and cells that seem to need nothing from
    those that have yet to run."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        executor: CellExecutor,
        limiter: StartLimiter,
        run_cell: Callable[[Execution], Awaitable[Outcome]],
        upcoming: Collection[str],
        on_input: OnInput | None,
    ) -> None:
        self._cells, self._validator, self._traces = cells, validator, validator.traces
        self._backends, self._executor, self._limiter = backends, executor, limiter
        self._run_cell, self._upcoming, self._on_input = run_cell, upcoming, on_input
        self._scheduler = ParallelScheduler()
        self._tasks = BackgroundTasks()
        self._timer: asyncio.TimerHandle | None = None
        self._watching: asyncio.Task[None] | None = None
        self._current: EarlyRun | None = None  # The one whose turn it is, until it ends.
        self._unclean: set[str] = set()  # Cells whose runs left more than their traces hold.
        self._outside_changes = 0  # How many cells did what a gate cannot check, such as a command.
        self._changes_before: dict[str, int] = {}  # That count, as each early run began.
        self._written: set[str] = set()  # The names of the files that this build's cells wrote.
        self._has_room = self._is_stopped = self._had_threads = False

    @property
    def executors(self) -> list[KernelExecutor]:
        return [*self._scheduler.executors, *([self._current.kernel] if self._current else ())]

    def start_beside(self, cell: CompiledCell, only_variants: bool = False) -> None:
        """`cell` is about to run in its turn."""
        node = cell.node
        self._stop_watching()
        if node.sweep and node.sweep.variant is not None:
            here = min(max(system.usable_cores() - 1, 1), _MOST_VARIANTS)
            others = (other for other in node.sweep.cells if other in self._validator.positions)
            jobs = [self._job(other, here, self._is_free_variant) for other in others]
            self._scheduler.offer_if_slow(jobs, self._backends.of(cell).executor, _PATIENCE_SECONDS)
        elif _MEASURES in node.text:
            self._drop_held_runs()
        elif self._had_threads or only_variants:
            return
        elif len(self._upcoming) > 1 and self._backends.pool_size:
            delay = _FIRST_LOOK_SECONDS if self._slow_trace(cell) else _PATIENCE_SECONDS
            self._timer = asyncio.get_running_loop().call_later(delay, self._begin_watching, cell)

    def claim(self, cell: str, is_rerun: bool) -> EarlyRun | None:
        """A cell's turn has come. Returns its early run, for `result`, if it has one of use."""
        self._stop_watching()
        # What a thread does to a value is stored only by its next reader, so from here on the main
        # kernel's values may differ from those that an early kernel loads.
        self._had_threads |= self._backends.own.executor.has_threads
        if self._had_threads:
            self._drop_held_runs()
        run = self._scheduler.claim(cell)
        if run and (is_rerun or (self._had_threads and cell in self._changes_before)):
            run.drop()
            return None
        return run

    def note_side_effects(self, trace: Trace) -> None:
        """Count changes that a gate cannot see. A new module is one, as imports cache a miss."""
        if trace.volatile or any(file.path.endswith(".py") for file in trace.files_written):
            self._outside_changes += 1
        if self._changes_before:
            self._written.update(os.path.basename(file.path) for file in trace.files_written)

    async def result(
        self, cell: CompiledCell, run: EarlyRun, outputs: OutputCollector
    ) -> Trace | None:
        """Wait for an early run. Returns its trace if that stands for running the cell."""
        if cell.node.sweep or run.task.done() or run.task.cancelling():
            return await self._validated(cell, run, outputs)
        self._scheduler.release(run.kernel)
        self._current = run
        try:
            usage = await run.kernel.usage()
            is_due = self._has_the_same_inputs(cell, run) and not self._is_stopped
            if is_due and usage and await self._let_through(cell, run, usage):
                return await self._go_on(cell, run, outputs, usage)
            if not self._seems_unaffected(cell, run):
                run.drop()
            elif self._slow_trace(cell):
                return await self._validated(cell, run, outputs)
            elif usage and not usage["is_held"]:  # It may be nearly done, or never end.
                await asyncio.wait([run.task], timeout=usage["seconds_run"] / 4)
            run.drop()
            return await self._validated(cell, run, outputs)
        finally:
            self._current = None
            run.drop()
            self._tasks.start(run.kernel.close())

    async def stop(self, is_patient: bool) -> None:
        self._is_stopped, self._has_room = True, False
        self._stop_watching()
        for run in (*self._scheduler.running.values(), self._current):
            if run and run.kernel.early:
                run.drop()
        current = [self._current.kernel.stop(is_patient=is_patient)] if self._current else []
        await asyncio.gather(self._scheduler.stop(), *current)

    async def close(self) -> None:
        self._stop_watching()
        await self._scheduler.close()
        await self._tasks.wait()

    # Starting and ending runs as cores and memory allow

    def _drop_held_runs(self) -> None:
        self._has_room = False
        for cell_id, run in self._scheduler.running.items():
            if cell_id in self._changes_before:
                run.drop()

    def _begin_watching(self, cell: CompiledCell) -> None:
        self._watching = self._tasks.start(self._watch(cell))

    def _stop_watching(self) -> None:
        for waiting in (self._timer, self._watching):
            if waiting:
                waiting.cancel()
        self._timer = self._watching = None

    async def _watch(self, cell: CompiledCell) -> None:
        crowded, cores, began = 0, system.usable_cores(), time.monotonic()
        most = min(self._backends.pool_size, cores - 1)
        while most and ((running := self._scheduler.running) or self._jobs_below(cell, most)):
            main = self._current.kernel if self._current else self._backends.of(cell).executor
            own, *others = await asyncio.gather(
                main.usage(), *(run.kernel.usage() for run in running.values())
            )
            for (key, run), usage in zip(running.items(), others, strict=True):
                if not self._is_worth_keeping(key, run, usage):
                    run.drop()
            known = [each for each in (own, *others) if each]
            threads, memory = sum(u["threads"] for u in known), sum(u["memory"] for u in known)
            spare = min((each["spare"] for each in known), default=float("inf"))
            crowded = crowded + 1 if threads > cores or spare < memory else 0
            if running and crowded >= _CROWDED_LOOKS:
                *_, newest = running.values()
                newest.drop()
                crowded = 0
            # A further kernel may need a copy of all that these hold, and as much again to work.
            self._has_room = not crowded and spare > 3 * memory
            if self._has_room and (wanted := len(running) + (threads < cores)):
                jobs = self._jobs_below(cell, min(most, wanted))
                if jobs and self._backends.ask_for_spare():
                    self._scheduler.offer(jobs)
            await asyncio.sleep(min(_PATIENCE_SECONDS + (time.monotonic() - began) / 100, 2))

    def _is_worth_keeping(self, cell_id: str, run: EarlyRun, usage: Usage | None) -> bool:
        """A run that waits at its gate after little work only ties up a kernel."""
        cell = self._cells.by_id.get(cell_id)
        if cell is None or cell_id not in self._upcoming:
            return False
        if usage is None or not run.kernel.early:
            return True
        has_done_little = usage["seconds_run"] < SLOW_MS / 1000
        is_stuck = usage["is_held"] and (has_done_little or self._cannot_wait(cell))
        return not is_stuck and (run.task.done() or self._seems_unaffected(cell, run))

    def _jobs_below(self, cell: CompiledCell, most: int) -> list[Job]:
        """A few that could start, were there room. The last come first, as they have most time."""
        positions, by_id = self._validator.positions, self._cells.by_id
        if cell.node.id not in positions:
            return []
        upcoming = reversed(list(itertools.islice(self._upcoming, _MOST_CANDIDATES)))
        below = (other for other in upcoming if positions.get(other, -1) > positions[cell.node.id])
        free = (c for c in below if not self._scheduler.is_taken(c) and self._is_free(by_id[c]))
        return [self._job(other, most, self._may_start) for other in itertools.islice(free, 8)]

    def _job(self, cell_id: str, most: int, is_suitable: Callable[[CompiledCell], bool]) -> Job:
        cell = self._cells.by_id[cell_id]
        backend = self._backends.of(cell)

        def is_wanted() -> bool:
            return cell_id in self._upcoming and self._cells.by_id.get(cell_id) is cell

        async def run(kernel: KernelExecutor, outputs: OutputCollector) -> Outcome | None:
            if kernel.stopped or not is_wanted():
                return None
            if cell.node.sweep:
                if kernel.early:  # Its gate would hold the variant for ever.
                    kernel.early = ""
                    kernel.discard_kernel()
                return await self._run_cell(Execution(cell, kernel, outputs))
            return await self._run_held(Execution(cell, kernel, outputs, self._on_input))

        most = most if cell.backend == OWN_BACKEND else backend.width - 1
        return Job(
            cell_id,
            backend,
            bool(cell.worker),
            most,
            lambda: is_wanted() and is_suitable(cell),
            run,
        )

    async def _run_held(self, execution: Execution) -> Outcome:
        cell, kernel = execution.cell, execution.kernel
        if not kernel.early:  # Only a kernel's first cell can close its gate.
            kernel.discard_kernel()
        kernel.early = MAY_HOLD if self._slow_trace(cell) else MUST_HOLD
        self._changes_before[cell.node.id] = self._outside_changes
        self._limiter.early_kernels.add(kernel)
        try:
            return await self._run_cell(execution)
        finally:
            self._limiter.early_kernels.discard(kernel)
            if not kernel.holds_nothing:
                self._unclean.add(cell.node.id)

    # Which cells

    def _slow_trace(self, cell: CompiledCell) -> Trace | None:
        last = self._traces.last_success(cell.node.id)
        is_slow = last and last.source == cell.node.source and last.duration_ms >= SLOW_MS
        return last if is_slow else None

    def _may_start(self, cell: CompiledCell) -> bool:
        has_core = len(self._limiter.early_kernels) < system.usable_cores() - 1
        return self._has_room and has_core and self._is_free(cell)

    def _is_free(self, cell: CompiledCell) -> bool:
        node, program, validator = cell.node, cell.program, self._validator
        # A wasted run must cost only time: no paid call or rented machine.
        if cell.backend != OWN_BACKEND or node.sweep or program.services or program.lent_packages:
            return False
        if node.analysis.volatile or any(mount.spec.mode == "rw" for mount in program.mounts):
            return False
        slow = self._slow_trace(cell)
        # What a gate does not cover: stored passes, and the server's own work on buckets.
        is_plain = cell.cell.language == "python" and not (cell.loop or self._cells.bucket_mounts)
        if not (slow and not slow.has_side_effects) and not (is_plain and self._may_be_slow(cell)):
            return False
        validity = validator.validate(node.id)
        if self._awaits_a_value(validity) or validity.failure or self._depends_on_when(cell):
            return False
        may_be_a_hit = any(map(validator.holds, self._traces.under(node.key)))
        if may_be_a_hit or validator.other_packages(node.id):
            return False
        return self._can_run_apart(cell) and not self._may_lack_settings(cell)

    def _may_lack_settings(self, cell: CompiledCell) -> bool:
        """Whether a cell above calls into a library that this one uses, and that may keep a
        setting where no tracer sees it, as in native code."""
        validator, node = self._validator, cell.node

        def packages_of(each: Node) -> set[str]:
            symbols, last = validator.symbols_before(each.id), self._traces.last_success(each.id)
            return PredictedEffects(each, symbols, last).packages

        unknown = set(filter(is_third_party, packages_of(node) - libraries.HIDE_NO_SETTINGS))
        if environment := node.environment:  # The rest are local, or parts of other libraries.
            unknown = {each for each in unknown if versions_of(environment, [each])}
        above = validator.nodes[: validator.positions[node.id]] if unknown else ()
        return any(each.analysis.calls and unknown & packages_of(each) for each in above)

    def _awaits_a_value(self, validity: CellValidity) -> bool:
        """Whether a cell that has yet to run is likely, and not just able, to change an input.

        Plans must assume that `joblib.dump(model)` configures joblib, and that fitting a model
        changes the data that it holds. Here a wrong guess costs only a spare core's time.
        """
        if not validity.surely_blocked:
            return False
        symbols = self._validator.symbols_before(validity.node.id)
        for name, cell_id in validity.inputs.items():
            write = symbols.pending(name)
            # A cell in between that may change the value is the blocker in its definer's place.
            has_yet_to_run = cell_id in validity.blockers or (write and write.definer == cell_id)
            if not has_yet_to_run or name is ANY_STATE:
                continue
            analysis, value = self._cells.by_id[cell_id].node.analysis, symbols.value(name)
            if not (isinstance(name, str) and value and write) or write.rebound:
                return True
            is_changed = name in analysis.mutates and not value.has(Trait.LIBRARY)
            if is_changed or value.cell == cell_id or name in analysis.binds:
                return True
        return False

    def _may_be_slow(self, cell: CompiledCell) -> bool:
        """For a cell that starts only behind a gate."""
        last, analysis = self._traces.last_success(cell.node.id), cell.node.analysis
        if last and last.source == cell.node.source:
            return system.CAN_FORK and last.duration_ms >= SLOW_MS and not last.volatile
        return system.CAN_FORK and (analysis.calls or analysis.branches)

    def _depends_on_when(self, cell: CompiledCell) -> bool:
        """Whether it measures time, or may be waiting for something that a cell above began."""
        validator, node = self._validator, cell.node
        for name, writer in list(validator.validate(node.id).inputs.items()):
            if (trace := validator.ready_trace(writer)) and name in trace.timers:
                return True
        if _WAITS in node.text:
            above = validator.nodes[: validator.positions[node.id]]
            if any(trace.volatile for n in above if (trace := self._traces.last(n.id))):
                return True
        return _MEASURES in node.text

    def _cannot_wait(self, cell: CompiledCell) -> bool:
        """Whether time spent at the gate would count against its timeout, or in its own timings."""
        by_id, symbols = self._cells.by_id, self._validator.symbols_before(cell.node.id)
        values = map(symbols.value, self._validator.validate(cell.node.id).inputs)
        code = {value.cell for value in values if value and value.has(Trait.CODE)} & by_id.keys()
        texts = (cell.node.text, *(by_id[each].node.text for each in code))
        return bool(self._executor.timeout_of(cell)) or any(map(_READS_A_TIMER.search, texts))

    def _is_free_variant(self, cell: CompiledCell) -> bool:
        # Variants are alternatives, so none waits for what another may put on the disk.
        siblings = cell.node.sweep.cells if cell.node.sweep else ()
        if not set(siblings).issuperset(self._validator.validate(cell.node.id).blockers):
            return False
        return not may_write_files(cell, self._traces) and self._can_run_apart(cell)

    def _can_run_apart(self, cell: CompiledCell) -> bool:
        """Whether it has to run, and all that it reads and makes can pass through the store."""
        cell_id, last = cell.node.id, self._traces.last_success(cell.node.id)
        if self._validator.ready_trace(cell_id) or cell.refusal:
            return False
        if last and any(group.needs_replay for group in last.groups):
            return False
        return not self._validator.replays_needed(cell_id, resident=())

    # At a cell's turn

    def _has_the_same_inputs(self, cell: CompiledCell, run: EarlyRun) -> bool:
        """Whether a run that is under way got exactly what the cell would get now."""
        then, cell_id = run.kernel.last_request, cell.node.id
        if then is None or then.cell_id != cell_id or not self._seems_unaffected(cell, run):
            return False
        is_undisturbed = self._changes_before[cell_id] == self._outside_changes
        return is_undisturbed and _inputs_of(then) == _inputs_of(self._now(cell))

    def _seems_unaffected(self, cell: CompiledCell, run: EarlyRun) -> bool:
        """Like `_has_the_same_inputs`, for variables only. It may never use the other inputs."""
        then = run.kernel.last_request
        if then is None or self._cells.by_id.get(cell.node.id) is not cell:
            return False
        before, now = (
            {name: value.hash for name, value in request.values.items() if isinstance(name, str)}
            for request in (then, self._now(cell))
        )
        return before == now and not self._depends_on_when(cell)

    def _now(self, cell: CompiledCell) -> ExecuteRequest:
        return self._executor.inputs.before(cell.node.id).request

    async def _let_through(self, cell: CompiledCell, run: EarlyRun, usage: Usage) -> bool:
        """From here on the run cannot be repeated, so its kernel must be fit to become the main."""
        main, kernel = self._backends.of(cell).executor, run.kernel
        if usage["seconds_run"] < _PATIENCE_SECONDS or cell.loop or not main.holds_nothing:
            return False
        if usage["is_held"] and self._cannot_wait(cell):
            return False
        if kernel.kernel and kernel.kernel.comms.targets:  # No page saw them open.
            return False
        has_children = (main_usage := await main.usage()) and main_usage["processes"] > 1
        return not (has_children or self._is_stopped) and await kernel.let_through(self._written)

    async def _go_on(
        self, cell: CompiledCell, run: EarlyRun, outputs: OutputCollector, usage: Usage
    ) -> Trace | None:
        began = time.monotonic() - usage["seconds_run"]  # As if it had never waited.
        self._limiter.early_kernels.discard(run.kernel)
        run.forward_to(outputs)
        self.start_beside(cell)
        trace = await _outcome(run)
        if not isinstance(trace, Trace):
            outputs.clear()
            return None
        if trace.failure or trace.volatile or not run.kernel.holds_nothing:
            self._backends.of(cell).executor.adopt(run.kernel)
        return replace(trace, duration_ms=min(trace.duration_ms, (time.monotonic() - began) * 1000))

    async def _validated(
        self, cell: CompiledCell, run: EarlyRun, outputs: OutputCollector
    ) -> Trace | None:
        """Wait for a run whose gate stays closed, and see whether its trace holds."""
        if is_shown := not (run.task.done() or run.task.cancelling()):
            run.forward_to(outputs)
        while not (await asyncio.wait([run.task], timeout=_PATIENCE_SECONDS))[0]:
            if run.kernel.early and (usage := await run.kernel.usage()) and usage["is_held"]:
                run.drop()
        trace = await _outcome(run)
        if isinstance(trace, Trace) and self._counts(cell, trace):
            if not is_shown:
                run.forward_to(outputs)
            return trace
        if is_shown:
            outputs.clear()
        return None

    def _counts(self, cell: CompiledCell, trace: Trace) -> bool:
        validator = self._validator
        if trace.files_read:
            validator.refresh()
        if not validator.holds(trace):
            return False
        if cell.node.sweep:  # A variant had all its inputs, so a failure is its own.
            return not trace.failure or trace.failure.code != "no_input"
        if trace.failure or trace.volatile or trace.cell in self._unclean:
            return False
        below = validator.nodes[validator.positions[trace.cell] + 1 :] if trace.timers else ()
        if any(name in node.analysis.reads for node in below for name in trace.timers):
            return False
        # The main kernel can as well run a quick cell, and then has its values.
        return trace.duration_ms >= _PATIENCE_SECONDS * 1000 and not self._depends_on_when(cell)


async def _outcome(run: EarlyRun) -> Outcome | None:
    await asyncio.wait([run.task])
    return None if run.task.cancelled() else run.task.result()


def _inputs_of(request: ExecuteRequest) -> object:
    return {key: each for key, each in request.encode().items() if key != "services"}
