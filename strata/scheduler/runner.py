"""The runtime's face to a session: states, plans and runs of one notebook."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Literal, cast

from strata.cache import plan
from strata.cache.caches import FileUse, file_uses
from strata.cache.dag import Dag
from strata.cache.store import Store
from strata.cache.trace import Trace
from strata.environments.environment import Environment
from strata.kernels.executor import OnInput
from strata.kernels.outputs import Failure
from strata.languages.kinds import PROSE
from strata.notebook.document import Notebook
from strata.scheduler.build import Run
from strata.scheduler.cell.loops import Pass, stored_passes
from strata.scheduler.reuse import is_reusable
from strata.scheduler.scratch import ScratchKernel
from strata.scheduler.statuses import CellFinished, CellResult, CellState, Listener, Statuses
from strata.scheduler.workbench import RunnerOptions, Workbench

if TYPE_CHECKING:
    from strata.backends.jupyter.chain import ChainHost
    from strata.kernels.client import KernelClient
    from strata.scheduler.copies import Copy

__all__ = ["Runner", "RunnerOptions"]

Results = dict[str, CellResult]
_TIDY_AFTER_SECONDS = 5


class Runner:
    """One run at a time is the caller's business. All methods belong to one event loop."""

    def __init__(
        self,
        notebook: Notebook,
        listener: Listener,
        options: RunnerOptions | None = None,
        environment: Environment | None = None,
    ) -> None:
        self._listener = listener
        self._bench = Workbench(notebook, listener, options or RunnerOptions(), environment)
        self._statuses = Statuses(self._bench, listener)
        self._run: Run | None = None
        self._ended = asyncio.Event()
        self._tidying: asyncio.TimerHandle | None = None
        self._has_stored = False

    @property
    def store(self) -> Store:
        return self._bench.store

    @property
    def kernel(self) -> KernelClient | None:
        return next(iter(self.kernels), None)

    @property
    def kernels(self) -> list[KernelClient]:
        """The live kernel of each place, the notebook's own first."""
        kernels = (host.kernel for host in self._bench.places.hosts)
        return [kernel for kernel in kernels if kernel and kernel.alive]

    @property
    def running(self) -> str | None:
        return self._run.current if self._run else None

    def update(
        self,
        notebook: Notebook | None = None,
        environment: Environment | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        """Take in what has changed. With no arguments, look at files and the store again."""
        if notebook is None and environment is None and secrets is None:
            self._bench.look_again()
        else:
            self._bench.update(notebook, environment, secrets)
        self._statuses.announce_all()

    def choose(self, values: Mapping[str, Mapping[str, Any]]) -> None:
        """Take in what users have set these cells' controls to."""
        self._bench.steps.chosen = {**self._bench.steps.chosen, **values}
        self.update(self._bench.notebook)

    def passes(self, cell_id: str, variable: str) -> list[Pass]:
        """The stored passes of a loop's last run."""
        ledger = self._bench.ledger
        last = ledger.last(cell_id)
        return list(stored_passes(ledger, last, variable)) if last else []

    def warm(self) -> None:
        """Start spare kernels, with the notebook's libraries imported."""
        bench = self._bench
        if bench.environment and bench.options.pool_size:
            first = next((step for step in bench.steps.by_id.values() if step.is_traced), None)
            if first or not bench.steps.by_id:
                bench.pool_of(first).warm(bench.steps.imports_to_do_ahead())

    def state(self, cell_id: str) -> CellState:
        return self._statuses.state(cell_id)

    def states(self) -> list[CellState]:
        return self._statuses.states()

    def dag(self) -> Dag:
        return self._statuses.dag()

    def descendants(self, cell_id: str) -> list[str]:
        """The cells that depend on it, in order."""
        survey, found = self._bench.survey, {cell_id: None}
        for node in survey.nodes[survey.positions.get(cell_id, len(survey.nodes)) + 1 :]:
            verdict = survey.verdict(node.id)
            if not found.keys().isdisjoint((*verdict.inputs.values(), *verdict.blockers)):
                found[node.id] = None
        return list(found)[1:]

    def file_uses(self) -> list[FileUse]:
        """The files, folders and local modules that each cell's last run used."""
        traces = (each for each in self._last_runs() if each.files_read or each.files_written)
        return [use for trace in traces for use in file_uses(trace, self._bench.ledger)]

    def fingerprint_now(self, use: FileUse) -> str | None:
        """As of the last `update()`."""
        return self._bench.ledger.on_disk(use.view)

    async def hash_files(self) -> None:
        """Do the slow part of the next `update()` off the event loop."""
        views = [view for trace in self._last_runs() for view in trace.files_read]
        await self._bench.ledger.hash_ahead(views)

    def take_in_stored(self) -> None:
        """Show what other processes have stored. It costs little when there is nothing."""
        if self._bench.ledger.catch_up():
            self._bench.survey.reconsider_all()
            self.update()

    def is_superseded(self) -> bool:
        """Whether edits have made the result of the running cell worthless before it is there."""
        return self._run is not None and self._run.is_superseded()

    def _last_runs(self) -> Iterable[Trace]:
        return filter(None, (self._bench.ledger.last(node.id) for node in self._bench.survey.nodes))

    def plan(self, cell_id: str, mode: str = "normal") -> list[str]:
        """What running a cell takes, in order, itself last."""
        bench = self._bench
        if cell_id not in bench.survey.positions or mode == "force":
            return [cell_id]
        trace = bench.survey.verdict(cell_id).trace
        if (
            mode == "normal"
            and trace
            and is_reusable(bench.steps.by_id[cell_id], trace, bench.since)
        ):
            return [cell_id]
        resident = {group for host in bench.places.hosts for group in host.resident}
        return plan.plan_run(bench.survey, bench.ledger, cell_id, resident)

    async def run(
        self,
        cell_id: str,
        mode: Literal["normal", "rerun", "force"] = "normal",
        on_input: OnInput | None = None,
        approved: Collection[str] | None = None,
    ) -> Results:
        """With `approved`, no other cell that reached outside the kernel is replayed."""
        if cell_id not in self._bench.survey.positions:
            return {cell_id: self._pass_over(cell_id)}
        self._forget_cancellations()
        async with self._running(self.plan(cell_id, mode), on_input, approved) as run:
            await run.bring(cell_id, fresh=mode != "normal", force=mode == "force")
        return run.results

    async def run_all(
        self,
        rerun: bool = False,
        continue_on_error: bool = True,
        only: Collection[str] | None = None,
        on_input: OnInput | None = None,
    ) -> Results:
        nodes = self._bench.survey.nodes
        cells = [node.id for node in nodes if not node.blank and (only is None or node.id in only)]
        self._forget_cancellations()
        async with self._running(cells, on_input) as run:
            await run.bring_all(cells, rerun, continue_on_error)
        return run.results

    def restart_kernel(self) -> None:
        """Let go of the kernel and all that it holds. Results stay, and a spare takes over."""
        for host in self._bench.places.hosts:
            host.retire()

    async def cancel(self) -> None:
        if run := self._run:
            await run.cancel()
            await self._ended.wait()

    def scratch(self, cell_id: str | None = None) -> ScratchKernel:
        """A spare kernel for copies of values, in that cell's Python. The caller closes it."""
        return ScratchKernel(self._bench, cell_id)

    def copy_of(self, cell_id: str, repeat_effects: bool) -> AbstractAsyncContextManager[Copy]:
        """A kernel in the state that a cell leaves. Entering raises `ScratchFailed`."""
        from strata.scheduler.copies import copy_of

        return copy_of(self._bench, cell_id, repeat_effects)

    def other_kernel(self, cell_id: str) -> str | None:
        """The name of a cell's kernel, if that is not one of Strata's."""
        step = self._bench.steps.by_id.get(cell_id)
        return step.kernel.name if step and step.kernel and not step.is_traced else None

    async def ask_other_kernel(self, cell_id: str, kind: str, content: dict[str, Any]) -> Any:
        """That kernel's answer to a request for help, or an empty one. Raises KernelDied."""
        return await cast("ChainHost", self._bench.host_of(cell_id)).help(kind, content)

    def worker_of(self, cell_id: str) -> Sequence[str]:
        """The name and transport of the worker that a cell runs on, if there is one."""
        step = self._bench.steps.by_id.get(cell_id)
        return step.worker if step else ()

    def last_success(self, cell_id: str) -> Trace | None:
        return self._bench.ledger.last_success(cell_id)

    def blockers(self, cell_id: str) -> list[str]:
        """The cells that have to run before this one's inputs are known."""
        survey = self._bench.survey
        return list(survey.verdict(cell_id).blockers) if cell_id in survey.positions else []

    @property
    def secrets(self) -> Sequence[str]:
        """The values that must not reach the disk."""
        return self._bench.steps.secrets

    async def borrow(self, packages: Sequence[str]) -> list[str]:
        return await self._bench.borrow(packages)

    async def close(self) -> None:
        await self.cancel()
        if self._tidying:
            self._tidying.cancel()
        await self._bench.close()
        if self._has_stored:
            await asyncio.to_thread(self._evict)

    @asynccontextmanager
    async def _running(
        self,
        expected: Sequence[str],
        on_input: OnInput | None,
        approved: Collection[str] | None = None,
    ) -> AsyncIterator[Run]:
        bench, statuses = self._bench, self._statuses
        run = Run(bench, statuses, self._listener, expected, on_input, approved)
        self._run = run
        self._ended.clear()
        try:
            if bench.places.in_use:
                await bench.places.refresh(expected)
            yield run
        finally:
            self._run = None
            self._ended.set()
            bench.ledger.commit_waiting()
            await run.close()
            if statuses.running:  # Its task was cancelled, so the kernel's state is unknown.
                statuses.abandon_running()
                self.restart_kernel()
            if bench.ledger.settled:
                bench.ledger.settled.clear()
                bench.ledger.look_again()
                bench.survey.reconsider_files()
            statuses.announce_all()
            if not all(result.cache_hit for result in run.results.values()):
                self._tidy_soon()

    def _forget_cancellations(self) -> None:
        """What a cancelled cell had stored before is as good as it was."""
        bench = self._bench
        for cell in bench.ledger.cancelled():
            if success := bench.ledger.last_success(cell):
                bench.ledger.show(success)
                bench.survey.reconsider(cell)

    def _pass_over(self, cell_id: str) -> CellResult:
        """Prose has nothing to run, and a variant that is switched off may not run."""
        result = CellResult(cell_id, "ok")
        if self._bench.notebook.cell(cell_id).language != PROSE:
            failure = Failure("This variant is not the active one.", code="refused")
            result = CellResult(cell_id, "error", failure=failure)
        self._listener(CellFinished(result))
        self._statuses.announce(cell_id, always=True)
        return result

    def _tidy_soon(self) -> None:
        self._has_stored = True
        if self._tidying is None:
            self._tidying = asyncio.get_running_loop().call_later(_TIDY_AFTER_SECONDS, self._tidy)

    def _tidy(self) -> None:
        self._tidying, self._has_stored = None, False
        self._bench.ledger.flush()
        self._bench.in_background(asyncio.to_thread(self._evict))
        if self._bench.has_pool and not self._run:
            self.warm()  # Cells may have gained imports.

    def _evict(self) -> None:
        store = Store(self.store.notebook, self.store.cap_bytes)  # A connection for this thread.
        store.evict(keep_superseded=self._bench.options.keep_superseded)
        store.close()
