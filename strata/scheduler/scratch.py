"""Kernels that hold a copy of one cell's state, for looking without touching."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from msgspec import Struct
from msgspec.structs import replace

from strata.backends.backends import Backends
from strata.cache.dependencies import Name, NotebookClass, ProcessState
from strata.cache.symbols import Changes
from strata.cache.trace import Failure, Trace
from strata.cache.validator import CacheValidator
from strata.environments.overlay import ensure_tool
from strata.kernels.executor import CANCELLED, KernelExecutor, failure_of
from strata.kernels.outputs import OutputCollector, ignore
from strata.kernels.pool import KernelPool
from strata.kernels.requests import NeedsReplay, OnInput
from strata.languages.compiler import OWN_BACKEND, CompiledNotebook
from strata.scheduler.execution import CellExecutor
from strata.scheduler.inputs import CellInputs, code_file
from strata.scheduler.replay import unapproved_side_effect
from strata_kernel.common.records import digest
from strata_kernel.inspection import ANSWER_MIME, call_code
from strata_kernel.process import KernelDied

if TYPE_CHECKING:
    from strata.backends.jupyter.chain import ChainExecutor
    from strata.kernels.client import KernelClient, OnMessage


class ScratchFailed(Exception):
    """Any failure in a scratch kernel."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class KernelCopy(Struct, frozen=True):
    """A kernel in the state that a cell leaves, for a console."""

    kernel: KernelClient
    notes: list[str]  # How that state falls short.


class ScratchKernel:
    """A spare kernel for the REPL, completion, tests, tables and the debugger. Nothing is recorded.

    It is taken from the pool when first needed. Use it for one thing at a time.
    """

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        executor: CellExecutor,
        cell_id: str | None = None,
    ) -> None:
        self._cells, self._validator, self._backends = cells, validator, backends
        self._executor = executor
        self._cell_id = cell_id or ""  # The kernel is in this cell's Python.
        self._kernel = KernelExecutor(self._pool, ignore)
        self._tools: str | None = None
        self._cancelled = False
        self._arranged: CellInputs | None = None
        self.approved: Collection[str] = ()  # The cells with side effects that it may replay.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def is_alive(self) -> bool:
        return self._kernel.is_usable()

    @property
    def timeout(self) -> float | None:
        """That of the cell whose Python it is in."""
        cell = self._cells.by_id.get(self._cell_id)
        return self._executor.timeout_of(cell) if cell else None

    async def kernel(self) -> KernelClient:
        self._check_cancelled()
        try:
            return await self._kernel.acquire()
        except KernelDied as death:
            raise ScratchFailed(Failure(str(death), code="kernel_died")) from None

    def inputs_version(self, cell: str) -> str:
        """A hash that changes whenever `arrange` would give the cell anything else."""
        if cell not in self._validator.positions:
            return ""
        request = self._executor.inputs.before(cell).request.encode()
        return digest(*map(request.get, ("values", "setups", "variables", "provided", "arguments")))

    async def arrange(
        self, cell: str, *, after: bool = False, also: Collection[str] = (), replay: bool = True
    ) -> list[str]:
        """Bind a cell's inputs, the variables in `also` and, with `after`, what the cell made.

        Unstored values are replayed, unless that has side effects. Returns the variables left out.
        """
        if cell not in self._validator.positions:
            return []
        inputs = self._executor.inputs.after if after else self._executor.inputs.before
        return await self._load(inputs(cell, also=also), replay)

    async def arrange_failure(self, failure: Trace) -> list[str]:
        """Like `arrange`, with the variables as they were when a run failed or was stopped."""
        if failure.cell not in self._validator.positions:
            return []
        return await self._load(self._executor.inputs.at_failure(failure), replay=True)

    async def take_over(self, executor: KernelExecutor, failure: Trace) -> None:
        """Take the kernel in which a run failed, and bind that run's variables there again."""
        has_moved_on = executor.last_cell != failure.cell
        self._kernel = self._backends.of(self._cells.by_id[failure.cell]).new_executor(ignore)
        executor.hand_over(self._kernel)
        if has_moved_on:
            await self._load(self._executor.inputs.at_failure(failure), replay=False)

    async def arrange_stored(self, cell: str, trace: Trace, variable: str | None) -> bool:
        """Bind one variable as `trace` left it. False if it cannot be loaded.

        Only a ready cell's value can be replayed. Without a variable, there is only the process
        state that loading a value may need.
        """
        if cell not in self._validator.positions:
            return variable is None

        def is_needed(name: Name) -> bool:
            return name == variable or isinstance(name, (NotebookClass, ProcessState))

        made = Changes.of(replace(trace, groups=[g.for_reading() for g in trace.groups]), cell)
        own = {n: v for n, v in made.values.items() if v and is_needed(n)}
        needs = [name for value in own.values() for name in value.group.needs]
        inputs = self._executor.inputs.after(cell, also=needs)
        request = inputs.request
        request.values = {
            name: each for name, each in request.values.items() if is_needed(name)
        } | own
        request.configs, request.aliases, request.options["preload"] = {}, {}, []
        request.options["provided"] = {}  # A mount would be fetched.
        replay = variable is not None and trace is self._validator.ready_trace(cell)
        return variable not in await self._load(inputs, replay)

    @asynccontextmanager
    async def copy_of(self, cell_id: str, approved: Collection[str]) -> AsyncIterator[KernelCopy]:
        """A kernel with all that a cell and those above it leave, in the cell's own language."""
        validator, cell = self._validator, self._cells.by_id[cell_id]
        if cell.kernel and (cell.kernel.problem or cell.kernel.kind == "running"):
            advice = "A running kernel cannot be copied. Use `jupyter console --existing` on it."
            raise _refused(cell.kernel.problem or advice)
        above = [n.id for n in validator.nodes[: validator.positions[cell_id] + 1] if not n.blank]
        notes = []
        if unready := [each for each in above if not validator.ready_trace(each)]:
            notes.append(f"Not ready, so values may be old or missing: {', '.join(unready)}.")
        async with self:
            if cell.is_traced:
                names = validator.symbols_after(cell_id).variables()
                if left_out := await self.arrange(cell_id, after=True, also=names):
                    notes.append(f"Left out, as only a run can make them: {', '.join(left_out)}.")
            else:
                self._kernel = self._backends.of(cell).new_executor(ignore)
                chain = (each for each in above if self._cells.by_id[each].backend == cell.backend)
                await self._replay_chain([each for each in chain if each not in unready], approved)
            yield KernelCopy(await self.kernel(), notes)

    async def provide(self, package: str) -> bool:
        """Let later calls import a package. True if the environment lacks it. Raises SyncError."""
        environment = self._backends.environment_of(self._cells.by_id.get(self._cell_id))
        folder: Path | None = None
        if environment:
            folder = await asyncio.to_thread(ensure_tool, environment, package)
        self._tools = str(folder) if folder else None
        return folder is not None

    async def execute(self, code: str, on_message: OnMessage, timeout: float | None) -> None:
        """Run code. After `timeout` it is interrupted, and failing that its kernel is killed."""
        kernel = await self.kernel()
        running = asyncio.ensure_future(kernel.execute(code, {}, on_message))
        failure = None
        try:
            if not (await asyncio.wait([running], timeout=timeout))[0]:
                failure = Failure(f"Timed out after {timeout:g} s.", code="timeout")
                await kernel.stop_running()
            if (reply := (await running).content)["status"] != "ok":
                failure = failure or failure_of(reply)
        except KernelDied as death:
            failure = failure or Failure(str(death), code="kernel_died")
        finally:
            running.cancel()
        self._check_cancelled()
        if failure:
            raise ScratchFailed(failure)

    async def run(self, outputs: OutputCollector, on_input: OnInput) -> Failure | None:
        """Run the cell that `arrange` was last given, with no timeout. Returns how it failed."""
        inputs = self._arranged
        assert inputs is not None
        request, cell = inputs.request, inputs.cell
        request.code, request.timeout, request.on_input = cell.program.code, None, on_input
        request.options["file"] = code_file(cell.cell)
        self._check_cancelled()
        result = await self._kernel.execute(request, outputs)
        if isinstance(result, NeedsReplay):
            return Failure("The kernel has lost the cell's inputs.", code="refused")
        return result.failure

    async def call(
        self,
        function: str,
        timeout: float | None,
        on_answer: Callable[[Any], None] | None = None,
        **arguments: Any,
    ) -> Any:
        """Call `module.function` of `strata_kernel`. Its last answer is the result."""
        last = None

        def take(kind: str, content: dict[str, Any], *_: object) -> None:
            nonlocal last
            if kind == "display_data" and ANSWER_MIME in content["data"]:
                last = json.loads(content["data"][ANSWER_MIME])
                if on_answer:
                    on_answer(last)

        await self.execute(call_code(function, arguments, self._tools), take, timeout)
        return last

    async def cancel(self) -> None:
        """Stop what it does, and refuse all that follows."""
        self._cancelled = True
        await self._kernel.stop()

    async def close(self) -> None:
        """End its kernel. Further use takes a new one."""
        await self._kernel.close()

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise ScratchFailed(CANCELLED)

    def _pool(self) -> KernelPool:
        return self._backends.python_of(self._cells.by_id.get(self._cell_id)).ensure_pool()

    async def _load(self, inputs: CellInputs, replay: bool) -> list[str]:
        """Send the inputs with no code, dropping those that the kernel cannot be given."""
        request, options = inputs.request, inputs.request.options
        self._cell_id, self._arranged = request.cell_id, inputs
        request.code, request.timeout, options["observe"] = (
            "",
            self._executor.default_timeout,
            False,
        )
        options["file"] = ""  # What runs here must not pass for the cell in a traceback.
        options["hints"] = {**options["hints"], "binds": []}
        if not replay:
            options["provided"] = {}  # A mount would be fetched.
        replays = self._executor.replays_in(self._kernel, self._objection, self.approved)
        left_out: list[str] = []
        while True:
            self._check_cancelled()
            result = await self._executor.send(inputs, self._kernel, OutputCollector())
            if not isinstance(result, NeedsReplay):
                if result.failure:
                    raise ScratchFailed(result.failure)
                return left_out
            if replay and not await replays.replay(result):
                continue
            lost = result.missing[:1] if replay else result.missing
            request.values = {n: each for n, each in request.values.items() if n not in lost}
            request.configs = {n: each for n, each in request.configs.items() if n not in lost}
            request.aliases = {alias: n for alias, n in request.aliases.items() if n not in lost}
            left_out += [name for name in lost if isinstance(name, str)]

    async def _replay_chain(self, cells: Sequence[str], approved: Collection[str]) -> None:
        """An untraced kernel's state comes only from running all its cells again."""
        if unapproved := [c for c in cells if unapproved_side_effect(self._validator, c, approved)]:
            raise _refused(
                f"This state comes only from running {', '.join(unapproved)} again, with any "
                "effects on files or the network. Add --replay to allow that."
            )
        cast("ChainExecutor", self._kernel).accepts_any_state = True

        def objection(trace: Trace) -> str | None:
            return None if trace.cell in cells else "only a run can make its values"

        replays = self._executor.replays_in(self._kernel, objection, approved)
        for cell in cells:
            if failed := await replays.replay(NeedsReplay(cell)):
                raise _refused(f"Cell {failed.needed.cell} cannot be repeated: {failed.reason}.")

    def _objection(self, trace: Trace) -> str | None:
        self._check_cancelled()
        backend, own = self._cells.by_id[trace.cell].backend, self._cells.by_id.get(self._cell_id)
        is_in_ours = backend.kind == "python" and own is not None and backend == own.backend
        return None if backend == OWN_BACKEND or is_in_ours else "it runs in another kernel"


def _refused(message: str) -> ScratchFailed:
    return ScratchFailed(Failure(message, code="refused"))
