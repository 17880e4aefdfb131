"""A kernel of its own that holds a copy of one cell's state, for looking without touching."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from strata.cache.trace import Trace
from strata.environments.overlay import ensure_tool
from strata.kernels.executor import CANCELLED, KernelExecutor, failure_of
from strata.kernels.outputs import Failure, OutputCollector
from strata.kernels.pool import KernelDied
from strata.scheduler.cell.calls import CellCall
from strata.scheduler.cell.orders import Order
from strata.scheduler.workbench import Workbench
from strata_kernel.common.records import CLASS, STATE, digest
from strata_kernel.inspection import ANSWER_MIME, call_code

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient, OnMessage


class ScratchFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class ScratchKernel:
    """Takes a kernel from the pool when it first needs one. Nothing that it does is recorded.

    Use it for one thing at a time. Whatever goes wrong in the kernel raises `ScratchFailed`.
    """

    def __init__(self, bench: Workbench, cell: str | None = None) -> None:
        self._bench = bench
        self._cell = cell or ""  # Its kernel is in this cell's environment.
        self._host = KernelExecutor(
            lambda: bench.pool_of(bench.steps.by_id.get(self._cell)), _ignore
        )
        self._tools: str | None = None
        self._cancelled = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def is_alive(self) -> bool:
        return self._host.is_usable()

    async def kernel(self) -> KernelClient:
        self._check_cancelled()
        try:
            return await self._host.acquire()
        except KernelDied as death:
            raise ScratchFailed(Failure(str(death), code="kernel_died")) from None

    def inputs_version(self, cell: str) -> str:
        """Changes whenever `arrange` would give the cell anything else."""
        if cell not in self._bench.survey.positions:
            return ""
        request = self._bench.order(cell).request
        return digest(*map(request.get, ("values", "setups", "variables", "provided", "arguments")))

    async def arrange(
        self, cell: str, *, after: bool = False, also: Collection[str] = (), replay: bool = True
    ) -> list[str]:
        """Bind a cell's inputs, the variables in `also` and, with `after`, what the cell made.

        What is not stored is made again, unless that would repeat effects outside the kernel.
        Returns the names that are left out.
        """
        if cell not in self._bench.survey.positions:
            return []
        return await self._furnish(self._bench.order(cell, after=after, also=also), replay)

    async def arrange_stored(self, cell: str, trace: Trace, variable: str | None) -> bool:
        """Bind one variable as `trace` left it, running no cell. False if it cannot be loaded.

        Without a variable, there is only the process state that loading a value may need.
        """
        if cell not in self._bench.survey.positions:
            return variable is None
        own = [g for g in trace.groups if any(_is_part(name, variable) for name in g["hashes"])]
        needs = [name for group in own for name in group.get("needs", ())]
        order = self._bench.order(cell, after=True, also=needs)
        request = order.request
        ids = request["values"] | {name: group["id"] for group in own for name in group["hashes"]}
        request["groups"] |= {group["id"]: group for group in own}
        request["values"] = {name: each for name, each in ids.items() if _is_part(name, variable)}
        request["setups"], request["aliases"], request["preload"] = {}, {}, []
        return variable not in await self._furnish(order, replay=False)

    async def provide(self, package: str) -> bool:
        """Let later calls import a package. True if the environment lacks it. Raises SyncError."""
        environment = self._bench.environment_of(self._bench.steps.by_id.get(self._cell))
        folder: Path | None = None
        if environment:
            folder = await asyncio.to_thread(ensure_tool, environment, package)
        self._tools = str(folder) if folder else None
        return folder is not None

    async def execute(self, code: str, on_message: OnMessage, timeout: float) -> None:
        """Code that runs out of time is interrupted, and failing that its kernel is killed."""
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

    async def call(
        self,
        function: str,
        timeout: float,
        on_answer: Callable[[Any], None] | None = None,
        **arguments: Any,
    ) -> Any:
        """Call `module.function` of `strata_kernel`. Its last answer is its result."""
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
        await self._host.stop()

    async def close(self) -> None:
        """End its kernel. Further use takes a new one."""
        await self._host.close()

    def _check_cancelled(self) -> None:
        if self._cancelled:
            raise ScratchFailed(CANCELLED)

    async def _furnish(self, order: Order, replay: bool) -> list[str]:
        request, replayed, left_out = order.request, set[str](), list[str]()
        self._cell = request["cell"]
        request["observe"] = False
        request["file"] = ""  # What runs here must not pass for the cell in a traceback.
        request["hints"] = {**request["hints"], "binds": []}
        if not replay:
            request["provided"] = {}  # A mount would be fetched.
        collector, timeout = (
            OutputCollector(request["cell"], _ignore),
            self._bench.options.default_timeout,
        )
        serve = CellCall(self._bench, order.step, collector, fresh=False).serve
        while True:
            self._check_cancelled()
            attempt = await self._host.carry_out("", request, collector, timeout, None, serve)
            if attempt.failure:
                raise ScratchFailed(attempt.failure)
            if not (missing := attempt.report.get("missing")):
                return left_out
            if replay:
                missing = [self._earliest(order, missing)]
                if await self._replay(order.writer_of(missing[0]), replayed):
                    continue
            for name in missing:
                request["values"].pop(name, None)
                request["setups"].pop(name, None)
                request["aliases"] = {k: v for k, v in request["aliases"].items() if v != name}
            left_out += [name for name in missing if name[0] != "@"]

    async def _replay(self, cell: str, replayed: set[str]) -> bool:
        bench = self._bench
        if cell in replayed:
            return False
        replayed.add(cell)
        while cell in bench.survey.positions and (now := bench.survey.verdict(cell).trace):
            self._check_cancelled()
            if now.reaches_outside or not self._can_run(cell):
                break
            order = bench.order(cell, nonce=now.nonce)
            attempt = await bench.carry_out(order, self._host, OutputCollector(cell, _ignore))
            if not (missing := attempt.report.get("missing")):
                return not attempt.failure
            if not await self._replay(order.writer_of(self._earliest(order, missing)), replayed):
                break
        return False

    def _can_run(self, cell: str) -> bool:
        step, own = self._bench.steps.by_id[cell], self._bench.steps.by_id.get(self._cell)
        is_in_ours = own is not None and step.kernel is not None and step.place == own.place
        return not step.place or (is_in_ours and step.is_traced)

    def _earliest(self, order: Order, names: Collection[str]) -> str:
        positions = self._bench.survey.positions
        return min(names, key=lambda name: positions.get(order.writer_of(name), 0))


def _is_part(name: str, variable: str | None) -> bool:
    return name == variable or name.startswith((CLASS, STATE))


def _ignore(event: object) -> None:
    pass
