"""Runs the variants of a `@per_variant` cell on further kernels of its worker."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Self

from msgspec.structs import replace

from strata.cache.trace import Trace
from strata.kernels.executor import KernelExecutor
from strata.kernels.outputs import OutputCollector
from strata.scheduler.cell.execution import Execution
from strata.scheduler.steps import Step
from strata.scheduler.workbench import Workbench
from strata_kernel.common.strings import looks_like_a_file
from strata_kernel.process import KernelDied

_PATIENCE_SECONDS = 0.25  # Quicker variants are done before another kernel is ready.
_LONGEST_WAIT_SECONDS = 7 * 24 * 3600  # Each variant has a time limit of its own.


class Spread:
    """Helpers take variants from the end, and leave their traces among the execution's parts.

    The cell's own kernel takes them from the start, so it never waits for a kernel to come up.
    """

    def __init__(
        self,
        execution: Execution,
        variants: Sequence[str],
        run: Callable[[Execution, str], Awaitable[object]],
    ) -> None:
        self._execution, self._run = execution, run
        self._unclaimed = list(variants)
        self._taken: dict[str, asyncio.Event] = {}
        self._helpers: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        count = min(self._width(), len(self._unclaimed)) - 1
        self._helpers = [asyncio.create_task(self._help()) for _ in range(count)]
        return self

    async def __aexit__(self, *_: object) -> None:
        for helper in self._helpers:
            helper.cancel()
        await asyncio.gather(*self._helpers, return_exceptions=True)

    async def claim(self, variant: str) -> None:
        """Keep helpers off a variant, or wait for the one that has it."""
        if variant in self._unclaimed:
            self._unclaimed.remove(variant)
        else:
            await self._execution.host.supervise(self._ended(variant), _LONGEST_WAIT_SECONDS)

    async def _ended(self, variant: str) -> None:
        await self._taken[variant].wait()

    def _width(self) -> int:
        bench, step = self._execution.bench, self._execution.step
        place = bench.places.of(step.cell.id)
        # A replay is for values that must end up in the cell's own kernel.
        is_tied = self._execution.is_replay or may_write_files(bench, step)
        return place.width if place and step.worker and not is_tied else 1

    async def _help(self) -> None:
        execution = self._execution
        while not execution.host.is_usable():
            await asyncio.sleep(_PATIENCE_SECONDS)
        await asyncio.sleep(_PATIENCE_SECONDS)
        if not (self._unclaimed and execution.is_current):
            return
        host = execution.bench.new_host(execution.step.cell.id, _ignore)
        try:
            with suppress(KernelDied):
                await host.acquire()
                while self._unclaimed and execution.is_current and host.is_usable():
                    await self._take(self._unclaimed.pop(), host)
        finally:
            execution.bench.in_background(host.close())

    async def _take(self, variant: str, host: KernelExecutor) -> None:
        execution, parts = self._execution, dict[str, Trace]()
        self._taken[variant] = ended = asyncio.Event()
        quiet = OutputCollector(execution.step.cell.id, _ignore)
        try:
            own = replace(execution, host=host, collector=quiet, on_input=None, parts=parts)
            await self._run(own, variant)
            execution.parts.update({key: each for key, each in parts.items() if _stands(each)})
        finally:
            ended.set()


def may_write_files(bench: Workbench, step: Step) -> bool:
    """Two variants that do so cannot run at once, as the file may be the same."""
    last, analysis = bench.ledger.last_success(step.cell.id), step.node.analysis
    names_one = analysis.writes_files and any(map(looks_like_a_file, analysis.paths))
    return names_one or bool(last and last.files_written)


def _stands(trace: Trace) -> bool:
    """A failure may be the helper's own, which has no keyboard and may lose its machine."""
    code = (trace.failure or {}).get("code") or ""
    return code != "no_input" and not code.startswith("worker_")


def _ignore(event: object) -> None:
    pass
