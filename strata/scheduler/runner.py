"""The scheduler's interface to a session: the states, plans and runs of one notebook."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from strata.backends.backends import Backend, Backends
from strata.cache.dag import Dag
from strata.cache.file_index import MANY_FILES
from strata.cache.file_states import FileStateCache
from strata.cache.memos import MemoCache
from strata.cache.store import Store
from strata.cache.trace import Failure, Trace
from strata.cache.trace_cache import TraceCache
from strata.cache.validator import CacheValidator
from strata.environments.environment import Environment
from strata.environments.renv import RLibrary
from strata.environments.work_tree import WorkTree
from strata.kernels.executor import Stop
from strata.kernels.requests import OnInput
from strata.languages.compiler import CompiledNotebook
from strata.languages.kinds import PROSE
from strata.languages.parameters import overwrite_warnings
from strata.languages.secrets import KnownSecrets
from strata.notebook.document import Notebook
from strata.notebook.redaction import Redactor
from strata.scheduler.background_eviction import BackgroundEviction
from strata.scheduler.batch import Batch, BatchMember
from strata.scheduler.build import Build
from strata.scheduler.execution import CellExecutor
from strata.scheduler.file_checker import FileChecker
from strata.scheduler.history import HistoryRecorder
from strata.scheduler.late_changes import LateChanges
from strata.scheduler.loads import ValueLoads, ValueSource
from strata.scheduler.mounts import BucketMirrors
from strata.scheduler.notebook_kernels import NotebookKernels
from strata.scheduler.options import RunnerOptions
from strata.scheduler.planner import Planner
from strata.scheduler.statuses import CellResult, CellState, Listener, Statuses
from strata.scheduler.stopped_runs import StoppedRuns
from strata.scheduler.stored_runs import StoredRuns
from strata.scheduler.tables import IcebergTables
from strata.scheduler.unused_widgets import UnusedWidgets
from strata.scheduler.updater import Updater
from strata.scheduler.used_files import UsedFiles
from strata.scheduler.values import FinalValues
from strata.tasks import BackgroundTasks
from strata_kernel.common.records import RAN_A_COMMAND

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient
    from strata.scheduler.sharing import ResultSharing

Results = dict[str, CellResult]
_TIDY_AFTER_SECONDS = 5
_LONGEST_BACKEND_CHECK_SECONDS = 900


class Runner:
    """The owner of a notebook's caches and kernels, which wires them together and starts builds.

    The caller starts one run at a time. After `__init__`, all methods belong to one event loop.
    """

    def __init__(
        self,
        notebook: Notebook,
        listener: Listener,
        options: RunnerOptions | None = None,
        environment: Environment | None = None,
        others: ValueSource | None = None,
        batch: Batch | None = None,
    ) -> None:
        self._others = others
        self._options = options = options or RunnerOptions()
        sandbox = options.sandbox
        self.store = batch.store if batch else Store(notebook.path, options.store_cap_bytes)
        if sandbox:  # Other tenants wait too. A commit that is refused is tried again later.
            self.store.index.lock_seconds = 0.04
        self.store.blobs.floor = options.disk.floor
        self.store.blobs.make_room = partial(options.disk.make_room, notebook.path)
        memos = MemoCache(self.store)
        self._files = FileStateCache(memos.salted, sandbox.root if sandbox else None)
        self._traces = TraceCache(self.store, memos, self._files, options.is_detached)
        if others:
            self._files.of_notebook_value = others.fingerprint
            self._files.of_named_value = others.named.fingerprint
        self._validator = validator = CacheValidator(self._traces, self._files)
        self._cells = cells = CompiledNotebook(
            notebook,
            memos,
            options.inherited,
            options.models,
            sandbox is not None,
            options.python,
            options.credentials_file,
        )
        self._statuses = Statuses(cells, validator, memos.packages_of, listener)
        self._backends = backends = Backends(
            cells,
            validator,
            self._statuses.relay,
            pool_size=options.pool_size,
            limiter=options.limiter,
            sandbox=sandbox,
            remote=options.remote,
            shared=batch.pools if batch else None,
            imports_on_demand=options.imports_on_demand,
        )
        self.late_changes = LateChanges(cells, validator, backends, self._statuses)
        self._unused_widgets = UnusedWidgets(cells, backends, self._statuses)
        loads = ValueLoads(others, validator) if others else None
        self._tables = tables = IcebergTables(cells, validator, sandbox)
        self._table_checks = BackgroundTasks()
        self._executor = CellExecutor(
            cells, validator, backends, tables, options.default_timeout, loads
        )
        self.stopped_runs = StoppedRuns(cells, validator, self._executor, self._statuses)
        self._file_checker = FileChecker(validator)
        self._history = HistoryRecorder(cells, validator, WorkTree(sandbox, options.inherited))
        self._executor.on_start = self._history.note_start
        self._traces.entry_maker = self._history.entry_maker
        self._mirrors = BucketMirrors(cells, validator, self._executor, backends.own, sandbox)
        self._sharing: ResultSharing | None = None
        if options.remote.shared_cache:
            from strata.scheduler import sharing

            self._sharing = sharing.ResultSharing(
                cells, validator, backends, self._mirrors, loads, options.remote
            )
        self._build: Build | None = None
        self._build_ended = asyncio.Event()
        self._tasks = BackgroundTasks()
        self._tidying: asyncio.TimerHandle | None = None
        self._eviction = BackgroundEviction(
            self._traces, options.disk, options.keep_superseded, self._tasks
        )
        self._traces.on_store_full = self._eviction.start
        self.planner = Planner(cells, validator, backends)
        self.kernels = NotebookKernels(
            cells, validator, backends, self._executor, options.pool_size
        )
        self.stored_runs = StoredRuns(validator)
        self.used_files = UsedFiles(self._files, self._file_checker, others)
        self._updater = Updater(cells, validator, backends, memos, others, options, self._tasks)
        self._updater.compile(environment)
        self.stopped_runs.forget_cancellations()

    # Changes

    def update(
        self,
        notebook: Notebook | None = None,
        environment: Environment | None = None,
        secrets: Mapping[str, str] | None = None,
    ) -> None:
        """Take what has changed. With no arguments, check files, kernels and the store again."""
        if notebook is None and environment is None and secrets is None:
            self._updater.refresh()
        else:
            self._cells.notebook = notebook or self._cells.notebook
            if secrets is not None:
                self._cells.secret_values = dict(secrets)
            self._updater.compile(environment)
        self._statuses.announce_all()

    def prepare_in_steps(self, notebook: Notebook) -> Iterator[None]:
        """The first half of `update(notebook)`, which announces nothing. See `Statuses`."""
        self._cells.notebook = notebook
        self._updater.compile()
        return self._statuses.prepare_in_steps()

    def announce_in_steps(self) -> Iterator[None]:
        return self._statuses.announce_in_steps()

    def choose(self, values: Mapping[str, Mapping[str, Any]]) -> None:
        """Take the values that users have given these widget cells' controls, or the form."""
        self._cells.control_values = {**self._cells.control_values, **values}
        self.update(self._cells.notebook)

    def set_parameters(self, values: Mapping[str, Any]) -> None:
        """Take plain data, by name. Raises `InvalidEdit` if the notebook has no use for one."""
        if values:
            self.check_parameters(values)
        if values or self._cells.given:
            self._cells.given = values
            self.update(self._cells.notebook)

    def branch(self, listener: Listener, batch: Batch) -> Runner:
        """A detached runner of this notebook as it is now, for the caller to close."""
        cells, options = self._cells, replace(self._options, is_detached=True)
        runner = Runner(cells.notebook, listener, options, cells.environment, self._others, batch)
        runner._cells.control_values = cells.control_values
        runner._history.work_tree = self._history.work_tree
        runner.update(secrets=cells.secret_values)
        return runner

    @property
    def control_values(self) -> Mapping[str, Mapping[str, Any]]:
        """All that `choose` was given, by widget cell."""
        return self._cells.control_values

    def take_in_stored(self) -> None:
        """Show what other processes have stored. It costs little when there is nothing."""
        if self._traces.refresh():
            self._validator.invalidate_all()
            self.update()

    async def check_files(self, for_cell: str | None = None) -> None:
        """See `FileChecker.check`."""
        await self._file_checker.check(for_cell)

    async def load_large_results(self) -> None:
        await self._file_checker.load_large_results()

    async def check_tables(self, again: bool = True) -> None:
        """Ask catalogs whether stored results hold. Without `again`, none is asked twice."""
        if again:
            self._tables.forget()
        cells = self._cells.with_tables.items()
        if due := self._tables.unchecked(
            c for c, each in cells if self._traces.under(each.node.key)
        ):
            await self._tables.check(due)
            self._statuses.announce_all()

    def r_libraries(self) -> list[RLibrary]:
        """The renv libraries that R cells use, as the disk has them now."""
        kernels = self._cells.kernels
        if not any(choice and choice.kind == "r" for choice in kernels.choices.values()):
            return []
        if kernels.refresh():
            self.update(self._cells.notebook)
        used = (cell.kernel.library for cell in self._cells.by_id.values() if cell.kernel)
        return list({library.folder: library for library in used if library}.values())

    @property
    def has_tables(self) -> bool:
        return bool(self._cells.with_tables)

    @property
    def has_many_files(self) -> bool:
        """Whether a run is to start with `check_files`, as `update()` would hold up others."""
        return self._files.has_many

    # Questions

    @property
    def running(self) -> str | None:
        return self._build.results.current if self._build else None

    @property
    def all_kernels(self) -> list[KernelClient]:
        """`kernels.live`, and the further ones that are running cells early."""
        early = (each.kernel for each in (self._build.early_executors if self._build else ()))
        return [*self.kernels.live, *(kernel for kernel in early if kernel and kernel.alive)]

    @property
    def secrets(self) -> Sequence[str]:
        """The values that must not reach the disk."""
        return self._cells.secrets

    @property
    def known_secrets(self) -> KnownSecrets:
        return self._cells.known_secrets

    @property
    def redactor(self) -> Redactor:
        """The masker for all that leaves the session. It knows replaced secrets too."""
        return self._cells.known_secrets.redactor

    @property
    def notebook(self) -> Notebook:
        return self._cells.notebook

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._cells.parameter_values

    def credential(self, name: str | None) -> Mapping[str, Any]:
        """The keys of a credential that the notebook names. Raises `CellError`."""
        if self._cells.read_credentials():
            self.update(self._cells.notebook)
        return self._cells.credentials.get(name)

    def check_parameters(self, names: Collection[str]) -> None:
        self._cells.check_parameters(names)

    def parameter_warnings(self) -> list[str]:
        """One for each parameter that has no effect, as a cell assigns it again."""
        cells = self._cells
        return overwrite_warnings(cells.parameter_values, cells.nodes, cells.parameters.cell)

    def final_values(self) -> FinalValues:
        return FinalValues.of(self._cells, self._validator)

    def state(self, cell_id: str) -> CellState:
        return self._statuses.state(cell_id)

    def states(self) -> list[CellState]:
        return self._statuses.states()

    def dag(self) -> Dag:
        return self._statuses.dag()

    def git_state(self) -> str:
        """See `WorkTree.state`. It blocks, and may be called in a thread."""
        return self._history.work_tree.state(self._cells.notebook.storage.settings_file)

    async def save_history(self) -> None:
        """Put all results so far in the store, where other connections see them."""
        await self._history.wait()
        self._traces.commit()

    def is_superseded(self) -> bool:
        """Whether edits have made the running cell's result worthless."""
        return self._build is not None and self._build.results.is_superseded()

    # Running

    async def run(
        self,
        cell_id: str,
        mode: Literal["normal", "rerun", "force"] = "normal",
        on_input: OnInput | None = None,
        approved: Collection[str] = (),
    ) -> Results:
        """`approved` holds the cells with side effects that the user allows to be replayed."""
        if cell_id not in self._validator.positions:
            return {cell_id: self._pass_over(cell_id)}
        self.stopped_runs.forget_cancellations()
        last = self._validator.ready_trace(cell_id) or self._traces.last_success(cell_id)
        if mode == "normal" and last and self._cells.by_id[cell_id].redraws(last):
            mode = "rerun"
        async with self._building(self.planner.plan(cell_id, mode), approved, on_input) as build:
            await build.build(cell_id, rerun=mode != "normal", force=mode == "force")
        return build.results.by_cell

    async def run_all(
        self,
        rerun: bool = False,
        continue_on_error: bool = True,
        only: Collection[str] | None = None,
        on_input: OnInput | None = None,
        member: BatchMember | None = None,
    ) -> Results:
        """Asking for these cells also approves replaying them."""
        nodes = self._validator.nodes
        cells = [node.id for node in nodes if not node.blank and (only is None or node.id in only)]
        self.stopped_runs.forget_cancellations()
        async with self._building(cells, set(cells), on_input, member) as build:
            await build.build_all(cells, rerun, continue_on_error)
        return build.results.by_cell

    async def cancel(self, stop: Stop | None = None) -> None:
        if build := self._build:
            await build.cancel(stop or Stop())
            await self._build_ended.wait()

    async def wait_for_blobs(self) -> None:
        """Wait for the values that are being written in the background."""
        if self._backends.own.has_started or self._backends.has_others:
            await asyncio.to_thread(self.store.blobs.wait)

    async def close(self) -> None:
        await self.cancel()
        self._unused_widgets.close()
        await self.late_changes.close()
        if tidying := self._tidying:
            tidying.cancel()
        await self.wait_for_blobs()
        await self._backends.close()
        self._statuses.close()
        if self._sharing:
            await self._sharing.close()
        await self._mirrors.close()
        await self._table_checks.cancel()
        await self._tables.close()
        self._traces.on_store_full = lambda: None
        await self._tasks.wait()
        await self._traces.scan_in_thread()
        await self._history.wait()
        if tidying:
            await self._eviction.run()
        self._traces.retry()
        self.store.close()

    async def _announce_put_off_files(self) -> None:
        await self._file_checker.check_put_off()
        self._statuses.announce_all()

    def _on_side_effects(self, trace: Trace) -> None:
        if trace.volatile:
            self._mirrors.listed.clear()
        self._tables.forget()
        self._updater.refresh(may_put_off=True)
        if trace.volatile == RAN_A_COMMAND:  # Which may have been pip.
            self._updater.check_environment()

    @asynccontextmanager
    async def _building(
        self,
        expected: Sequence[str],
        approved: Collection[str],
        on_input: OnInput | None,
        member: BatchMember | None = None,
    ) -> AsyncIterator[Build]:
        if self._executor.loads:
            self._executor.loads.begin_run()
        self._mirrors.listed.clear()
        self._history.begin_run()
        self._tables.forget()
        if self._sharing:
            self._sharing.begin_run()
        self._build = build = Build(
            self._cells,
            self._validator,
            self._backends,
            self._executor,
            self._statuses,
            self._mirrors,
            self._sharing,
            self._options.limiter,
            self.late_changes,
            expected=expected,
            approved=approved,
            on_input=on_input,
            on_side_effects=self._on_side_effects,
            check_files=self._file_checker.check_put_off,
            member=member,
        )
        self._build_ended.clear()
        self._unused_widgets.pause()
        try:
            await self.kernels.close_debugger()
            if self._others and self._others.named.is_used:
                await self._refresh_named(self._others)
            if self._backends.has_others:
                await self._refresh_backends(expected)
            yield build
            ran = (
                cell_id for cell_id, result in build.results.by_cell.items() if not result.cache_hit
            )
            last_runs = filter(None, map(self._traces.last, ran))
            if sum(len(t.files_read) + len(t.files_written) for t in last_runs) > MANY_FILES:
                await self.check_files()  # For `withdraw_all`.
            elif self._files.is_slow_to_refresh and self._validator.has_accepted:
                await self._files.check_in_thread()
        finally:
            self._build = None
            self._build_ended.set()
            self._traces.commit()
            await build.close()
            for cell_id in list(self._statuses.running):
                self._statuses.abandon(cell_id)
                self.kernels.restart()  # The task was cancelled, so the kernel's state is unknown.
            self._validator.withdraw_all()
            self._statuses.announce_all()
            if self._cells.with_tables and not self._table_checks:
                # The run did not wait for the catalogs of cells that it had no need of.
                self._table_checks.start(self.check_tables(again=False))
            self._updater.start_scanning()
            if self._build is None:
                self._unused_widgets.resume()
            has_run = not all(result.cache_hit for result in build.results.by_cell.values())
            if self._tidying is None and (has_run or self._files.unchecked_traces):
                loop = asyncio.get_running_loop()
                self._tidying = loop.call_later(_TIDY_AFTER_SECONDS, self._tidy)

    async def _refresh_named(self, others: ValueSource) -> None:
        """An alias in an object store may have moved since it was last looked up."""
        own = self._backends.own.executor
        await own.resume_and_supervise(others.named.refresh(), _LONGEST_BACKEND_CHECK_SECONDS)
        self._validator.refresh()

    async def _refresh_backends(self, expected: Sequence[str]) -> None:
        """Ask workers whether the traces of these cells and their ancestors still hold."""
        cells = self._cells.by_id
        traces: dict[Backend, list[Trace]] = {}
        for cell_id in self.planner.with_ancestors(expected):
            stored = self._traces.under(cells[cell_id].node.key)
            traces.setdefault(self._backends.of(cells[cell_id]), []).extend(stored)
        needed = {self._backends.of(cells[each]) for each in expected if each in cells}

        async def check() -> None:
            await asyncio.gather(*(b.refresh(stored, b in needed) for b, stored in traces.items()))

        own = self._backends.own.executor
        await own.resume_and_supervise(check(), _LONGEST_BACKEND_CHECK_SECONDS)

    def _pass_over(self, cell_id: str) -> CellResult:
        """Prose has nothing to run, and a variant that is switched off may not run."""
        result = CellResult(cell_id, "ok")
        if self._cells.notebook.cell(cell_id).language != PROSE:
            failure = Failure("This variant is not the active one.", code="refused")
            result = CellResult(cell_id, "error", failure=failure)
        self._statuses.finish(result)
        self._statuses.announce(cell_id, always=True)
        return result

    def _tidy(self) -> None:
        self._tidying = None
        self._eviction.start()
        if self._files.unchecked_traces and not self._build:
            self._tasks.start(self._announce_put_off_files())
        if self._backends.own.has_started and not self._build:
            self.kernels.warm()  # Cells may have gained imports.
