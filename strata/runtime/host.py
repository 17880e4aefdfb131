"""One kernel at a time, taken from a pool, in which orders are carried out."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from strata.runtime.events import CommReceived, Failure, Listener
from strata.runtime.outputs import Collector
from strata.runtime.pool import KernelDied, KernelPool
from strata_kernel.common.records import Report, Request

if TYPE_CHECKING:
    from strata.runtime.kernel import Kernel

OnInput = Callable[[str, bool], Awaitable[str | None]]

_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")
_NO_INPUT = "This cell asks for input, and this run has nobody to answer. Run it from the web UI."
CANCELLED = Failure("The run was cancelled.", code="cancelled")


@dataclass(slots=True)
class Attempt:
    """With `report["missing"]`, the cell did not start."""

    report: Report = field(default_factory=Report)
    failure: Failure | None = None
    duration_ms: float = 0.0


class Chores:
    """Work that nobody waits for until the end."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def finish(self) -> None:
        await asyncio.gather(*self._tasks, return_exceptions=True)


class Host:
    def __init__(self, pool: Callable[[], KernelPool], listener: Listener) -> None:
        self.kernel: Kernel | None = None
        self._pool_now, self._listener = pool, listener
        self._pool: KernelPool | None = None
        self._resident: Collection[str] = ()
        self._stopped: Failure | None = None
        self._acquiring: asyncio.Task[Kernel] | None = None
        self._chores = Chores()

    @property
    def resident(self) -> Collection[str]:
        """The ids of the groups without a stored form that the kernel holds."""
        return self._resident if self._is_usable() else ()

    def _is_usable(self) -> bool:
        return bool(self.kernel and self.kernel.alive and self._pool is self._pool_now())

    async def carry_out(
        self,
        code: str,
        request: Request,
        collector: Collector,
        timeout: float,
        on_input: OnInput | None = None,
    ) -> Attempt:
        self._stopped = None
        try:
            for is_last_try in (False, True):
                kernel = await self.acquire()
                attempt = await self._execute(kernel, code, request, collector, timeout, on_input)
                if "spoiled" not in attempt.report and "fault" not in attempt.report:
                    break
                self.retire()
                if fault := attempt.report.get("fault") or (is_last_try and "no kernel suits it"):
                    problem = Failure("Strata could not follow this cell.", fault, "internal")
                    attempt.failure = attempt.failure or problem
                    break
        except KernelDied as death:
            attempt = Attempt(failure=Failure(str(death), code="kernel_died"))
        attempt.failure = self._stopped or attempt.failure
        return attempt

    async def acquire(self) -> Kernel:
        if not self._is_usable():
            self.retire()
            self._pool = self._pool_now()
            self._acquiring = acquiring = asyncio.create_task(self._pool.acquire())
            try:
                await asyncio.wait([acquiring])
            finally:
                acquiring.cancel()
            if not acquiring.cancelled():
                self.kernel = acquiring.result()
                self.kernel.on_unclaimed = self._pass_on_comms
        if self.kernel is None or self._stopped:
            raise KernelDied("The run was stopped before a kernel was ready.")
        return self.kernel

    async def _execute(
        self,
        kernel: Kernel,
        code: str,
        request: Request,
        collector: Collector,
        timeout: float,
        on_input: OnInput | None,
    ) -> Attempt:
        loop = asyncio.get_running_loop()
        late = Failure(f"The cell timed out after {timeout:g} s.", code="timeout")

        def start_clock() -> asyncio.TimerHandle:
            return loop.call_later(timeout, lambda: self._chores.start(self.stop(late)))

        clock, asked = start_clock(), False

        async def ask(prompt: str, password: bool) -> str | None:
            nonlocal clock, asked
            assert on_input is not None
            asked = True
            clock.cancel()  # The time that a person takes is not the cell's.
            answer = await on_input(prompt, password)
            clock = start_clock()
            return answer

        began = time.perf_counter()
        try:
            reply = await kernel.execute(
                code, {"strata": request}, collector.take, on_input and ask
            )
        finally:
            clock.cancel()
        report: Report = reply.metadata.get("strata", {"fault": "The kernel was interrupted."})
        self._resident = set(report.get("resident", ()))
        if asked:
            report["volatile"] = "it asked for input"
        refused = "missing" in report or "spoiled" in report
        failure = None if refused or reply.content["status"] == "ok" else _failure(reply.content)
        return Attempt(report, failure, (time.perf_counter() - began) * 1000)

    async def stop(self, why: Failure = CANCELLED) -> None:
        """Interrupt what is being carried out, then kill it. It fails even if it goes on to end."""
        self._stopped = why
        if self._acquiring:
            self._acquiring.cancel()
        if self.kernel:
            await self.kernel.stop_running()

    def retire(self) -> None:
        kernel, self.kernel, self._resident = self.kernel, None, ()
        if kernel:
            self._chores.start(kernel.close())

    async def close(self) -> None:
        self.retire()
        await self._chores.finish()

    def _pass_on_comms(self, kind: str, *message: Any) -> None:
        if kind.startswith("comm_"):
            self._listener(CommReceived(kind, *message))


def _failure(content: dict[str, Any]) -> Failure:
    name, value = content.get("ename", "Error"), content.get("evalue", "")
    traceback = "\n".join(content.get("traceback", ())) or None
    if name == "StdinNotImplementedError":
        return Failure(_NO_INPUT, traceback, "no_input")
    missing = _MISSING_MODULE.match(value) if name == "ModuleNotFoundError" else None
    message = f"{name}: {value}" if value else name
    return Failure(message[:10_000], traceback, missing_module=missing[1] if missing else None)
