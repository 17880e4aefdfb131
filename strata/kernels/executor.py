"""One kernel at a time, taken from a pool, in which orders are carried out."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from strata.kernels.outputs import CommReceived, Failure, OutputCollector, OutputListener, shortened
from strata.kernels.pool import KernelDied, KernelPool
from strata.notebook.errors import CellError
from strata.tasks import BackgroundTasks
from strata_kernel.common.records import QUESTION, Report, Request

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

OnInput = Callable[[str, bool], Awaitable[str | None]]
Serve = Callable[[str, Any], Awaitable[Any]]
"""Takes a service's name and a question from the kernel."""

log = logging.getLogger(__name__)

_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")
_NO_INPUT = "This cell asks for input, and this run has nobody to answer. Run it from the web UI."
FAILED = "cell_failed"  # For a reason that its kind gives in words, not by a traceback.
CANCELLED = Failure("The run was cancelled.", code="cancelled")


class Attempt(Struct):
    """With `report["missing"]`, the cell did not start."""

    report: Report = field(default_factory=Report)
    failure: Failure | None = None
    duration_ms: float = 0.0


class KernelExecutor:
    def __init__(self, pool: Callable[[], KernelPool], listener: OutputListener) -> None:
        self.kernel: KernelClient | None = None
        self._pool_now, self._listener = pool, listener
        self._pool: KernelPool | None = None
        self._resident: Collection[str] = ()
        self._stopped: Failure | None = None
        self._waiting_for: asyncio.Task[Any] | None = None
        self._tasks = BackgroundTasks()

    @property
    def resident(self) -> Collection[str]:
        """The ids of the groups without a stored form that the kernel holds."""
        return self._resident if self.is_usable() else ()

    @property
    def stopped(self) -> Failure | None:
        """Why it was stopped since the last order began, or since `resume`."""
        return self._stopped

    def resume(self) -> None:
        self._stopped = None

    def is_usable(self) -> bool:
        return bool(self.kernel and self.kernel.alive and self._pool is self._pool_now())

    async def carry_out(
        self,
        code: str,
        request: Request,
        collector: OutputCollector,
        timeout: float,
        on_input: OnInput | None = None,
        serve: Serve | None = None,
    ) -> Attempt:
        self._stopped = None
        try:
            for is_last_try in (False, True):
                kernel = await self.acquire()
                attempt = await self._execute(
                    kernel, code, request, collector, timeout, on_input, serve
                )
                if "needs_restart" not in attempt.report and "fault" not in attempt.report:
                    break
                self.retire()
                if fault := attempt.report.get("fault") or (is_last_try and "no kernel suits it"):
                    problem = Failure("Strata could not follow this cell.", fault, "internal")
                    attempt.failure = attempt.failure or problem
                    break
        except KernelDied as death:
            attempt = Attempt(failure=Failure(str(death), code=death.code))
        attempt.failure = self._stopped or attempt.failure
        return attempt

    async def supervise(self, work: Awaitable[None], timeout: float) -> Failure | None:
        """Wait for the server's own share of a cell's work, which `stop` ends like the kernel's."""
        self._waiting_for = task = asyncio.create_task(_settled(work))
        try:
            done, _ = await asyncio.wait([task], timeout=timeout)
        finally:
            task.cancel()
        if self._stopped or not done:
            return self._stopped or _timed_out(timeout)
        _, error = task.result()
        return Failure(error, code=FAILED) if error else None

    async def acquire(self) -> KernelClient:
        if not self.is_usable():
            self.retire()
            self._pool = self._pool_now()
            self._waiting_for = acquiring = asyncio.create_task(self._pool.acquire())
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
        kernel: KernelClient,
        code: str,
        request: Request,
        collector: OutputCollector,
        timeout: float,
        on_input: OnInput | None,
        serve: Serve | None,
    ) -> Attempt:
        if serve is None:
            request.pop("services", None)  # A question would wait for ever.
        loop = asyncio.get_running_loop()
        late = _timed_out(timeout)

        def start_clock() -> asyncio.TimerHandle:
            return loop.call_later(timeout, lambda: self._tasks.start(self.stop(late)))

        clock, asked = start_clock(), False

        async def ask(prompt: str, password: bool) -> str | None:
            nonlocal clock, asked
            if serve and prompt.startswith(QUESTION):
                number, service, question = json.loads(prompt.removeprefix(QUESTION))
                return QUESTION + json.dumps([number, *await _settled(serve(service, question))])
            asked = True
            if on_input is None:
                return None
            clock.cancel()  # The time that a person takes is not the cell's.
            answer = await on_input(prompt, password)
            clock = start_clock()
            return answer

        orders = {**request, "describe": collector.variables is not None}
        began = time.perf_counter()
        try:
            reply = await kernel.execute(
                code, {"strata": orders}, collector.take, ask if on_input or serve else None
            )
        finally:
            clock.cancel()
        if isinstance(described := reply.metadata.get("variables"), dict):
            collector.variables = described
        report: Report = reply.metadata.get("strata", {"fault": "The kernel was interrupted."})
        self._resident = set(report.get("resident", ()))
        if asked:
            report["volatile"] = "it asked for input"
        refused = "missing" in report or "needs_restart" in report
        failure = None if refused or reply.content["status"] == "ok" else failure_of(reply.content)
        if error := report.get("error"):
            failure = Failure(error[:10_000], code=FAILED)
        elif failure and asked and on_input is None:
            failure = Failure(_NO_INPUT, failure.traceback, "no_input")
        return Attempt(report, failure, (time.perf_counter() - began) * 1000)

    async def stop(self, why: Failure = CANCELLED) -> None:
        """Interrupt what is being carried out, then kill it. It fails even if it goes on to end."""
        self._stopped = why
        if self._waiting_for:
            self._waiting_for.cancel()
        if self.kernel:
            await self.kernel.stop_running()

    def retire(self) -> None:
        kernel, self.kernel, self._resident = self.kernel, None, ()
        if kernel:
            self._tasks.start(kernel.close())

    async def close(self) -> None:
        self.retire()
        await self._tasks.wait()

    def _pass_on_comms(self, kind: str, *message: Any) -> None:
        if kind.startswith("comm_"):
            self._listener(CommReceived(kind, *message))


async def _settled(work: Awaitable[Any]) -> tuple[Any, str | None]:
    """Its result, or what to tell the user instead."""
    try:
        return await work, None
    except CellError as error:
        return None, str(error)
    except Exception as error:
        log.exception("a cell kind failed")
        return None, f"Strata failed with {type(error).__name__}. The server's log has more."


def _timed_out(seconds: float) -> Failure:
    return Failure(f"The cell timed out after {seconds:g} s.", code="timeout")


def failure_of(content: dict[str, Any]) -> Failure:
    name, value = content.get("ename", "Error"), content.get("evalue", "")
    traceback = shortened("\n".join(content.get("traceback", ()))) or None
    if name == "CellError" and content.get("traceback") == [value]:
        return Failure(value[:10_000], code=FAILED)
    if name == "StdinNotImplementedError":
        return Failure(_NO_INPUT, traceback, "no_input")
    missing = _MISSING_MODULE.match(value) if name == "ModuleNotFoundError" else None
    message = f"{name}: {value}" if value else name
    return Failure(message[:10_000], traceback, missing_module=missing[1] if missing else None)
