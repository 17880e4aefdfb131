"""Executes requests in one kernel at a time, and reports what each did."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection, Sequence, Set
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dependencies import decode
from strata.cache.file_index import MANY_FILES
from strata.cache.trace import Failure
from strata.kernels.comms import CommMessage
from strata.kernels.outputs import (
    UPDATE,
    CommReceived,
    CommsLost,
    DisplayUpdated,
    LateOutput,
    OutputCollector,
    OutputListener,
    shortened,
    update_of,
)
from strata.kernels.requests import (
    CellReport,
    Completed,
    ExecuteRequest,
    ExecuteResult,
    NeedsRestart,
    Origin,
)
from strata.kernels.widget_displays import WidgetRecorder
from strata.notebook.errors import CellError
from strata.tasks import BackgroundTasks
from strata_kernel.common.records import LATE_CHANGES, QUESTION, LateChange, Report
from strata_kernel.common.usage import FILES_SEEN, LET_THROUGH, USAGE, Usage
from strata_kernel.process import KernelDied

if TYPE_CHECKING:
    from strata.kernels.client import KernelClient

log = logging.getLogger(__name__)

_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")
_NO_INPUT = "This cell asks for input, and this run has nobody to answer. Run it from the web UI."
FAILED = "cell_failed"  # The code of a failure that is explained in words, with no traceback.
NEXT_INPUT = "next_input"  # In a trace's notes: source that the cell proposes, as `%load` does.
CANCELLED = Failure("The run was cancelled.", code="cancelled")
_HIDDEN_ANSWER = "········"


class Stop(Struct, frozen=True):
    """A request to end a run early."""

    reason: str = CANCELLED.message
    is_patient: bool = False  # The cell is interrupted, and its kernel is never killed.
    keeps_result: bool = False  # If the cell catches the interrupt and ends, that is its result.


class KernelSource(Protocol):
    """Where new kernels come from, such as a pool."""

    async def acquire(self) -> KernelClient: ...


class KernelExecutor:
    """The owner of one kernel at a time, which it takes from a source when it needs one.

    `source` gives the source for the present settings. A kernel from an earlier one is discarded.
    """

    def __init__(self, source: Callable[[], KernelSource], listener: OutputListener) -> None:
        self.kernel: KernelClient | None = None
        self.stopped: Failure | None = None  # Set by `stop`, until the next request or `resume`.
        self.raised_in: str | None = None  # The cell whose traceback the kernel holds.
        self.last_cell: str | None = None  # The one whose variables its namespace holds.
        self.early = ""  # As in `Request`, for all that it sends until `let_through`.
        self.last_request: ExecuteRequest | None = None
        self.has_late_work = self.has_threads = self._has_open_files = False  # As in `Report`.
        self._current_source, self._listener = source, listener
        self._source: KernelSource | None = None
        self._resident: Collection[str] = ()
        self._waiting_for: asyncio.Future[Any] | None = None
        self._tasks = BackgroundTasks()

    @property
    def resident(self) -> Collection[str]:
        """The ids of the unstored alias groups that the kernel holds."""
        return self._resident if self.is_usable() else ()

    @property
    def holds_nothing(self) -> bool:
        """Whether another kernel could do all that this one can, child processes aside."""
        has_comms = self.kernel is not None and bool(self.kernel.comms.targets)
        return not (self.resident or self.has_threads or self._has_open_files or has_comms)

    async def usage(self) -> Usage | None:
        return await self.kernel.ask_supervisor(USAGE) if self.kernel else None

    async def let_through(self, written: Set[str]) -> bool:
        """Release an early cell's effects. False if it has seen a file that has since changed.

        `written` names the files of the cells above, since a write through a memory map need not
        change a file's time.
        """
        kernel = self.kernel
        if kernel and written:
            seen = await kernel.ask_supervisor(FILES_SEEN)
            if seen is None or not written.isdisjoint(seen):
                return False
        if kernel and await kernel.ask_supervisor(LET_THROUGH) and kernel is self.kernel:
            self.early = ""
        return not self.early

    async def late_changes(self, seen: int, with_threads: bool) -> list[LateChange]:
        """Those with a number above `seen`. Raises `KernelDied`."""
        if (kernel := self.kernel) is None:
            return []
        question = {"seen": seen, "with_threads": with_threads}
        report: Any = await kernel.request(LATE_CHANGES, question, is_work=True)
        if "late_changes" not in report:
            log.warning("Late changes could not be stored: %s", report.get("ename"))
        elif kernel is self.kernel:
            self._resident, self.has_late_work = set(report["resident"]), "has_late_work" in report
        return report.get("late_changes", [])

    def is_usable(self) -> bool:
        return bool(self.kernel and self.kernel.alive and self._source is self._current_source())

    async def acquire(self) -> KernelClient:
        """The kernel, which is a new one if the last cannot be used. Raises `KernelDied`."""
        if not self.is_usable():
            self.discard_kernel()
            self._source = self._current_source()
            if acquired := await self._unless_stopped(self._source.acquire()):
                self._attach(acquired.result())
        if self.kernel is None or self.stopped:
            raise KernelDied("The run was stopped before a kernel was ready.")
        return self.kernel

    async def execute(self, request: ExecuteRequest, outputs: OutputCollector) -> ExecuteResult:
        """Run a request. Whatever goes wrong is the result's `failure`, never an exception."""
        self.stopped, self.last_request, began = None, request, time.monotonic()
        try:
            result = await self._execute(await self.acquire(), request, outputs)
            if isinstance(result, NeedsRestart):
                self.discard_kernel()
                if result.holds_locks:
                    await self._tasks.wait()
                result = await self._execute(await self.acquire(), request, outputs)
        except KernelDied as death:
            took = (time.monotonic() - began) * 1000
            result = Completed(Failure(str(death), code=death.code), duration_ms=took)
        if isinstance(result, NeedsRestart):
            self.discard_kernel()
            result = Completed(_tracer_fault("no kernel suits it"))
        if not self.stopped:
            return result
        completed = result if isinstance(result, Completed) else Completed()
        if self.stopped == CANCELLED and completed.report.has_values and not completed.failure:
            return completed  # It had ended before the interrupt came.
        return replace(completed, failure=self.stopped)

    async def supervise(self, work: Awaitable[Any], timeout: float | None) -> Failure | None:
        """Await the server's own share of a cell's work, which `stop` ends like the kernel's."""
        finished = await self._unless_stopped(_result_or_message(work), timeout)
        if self.stopped or not finished:
            return self.stopped or timed_out(timeout or 0)
        _, error = finished.result()
        return Failure(error, code=FAILED) if error else None

    async def resume_and_supervise(self, work: Awaitable[Any], timeout: float | None) -> None:
        """`supervise` work between cells, to which an earlier `stop` does not apply."""
        self.resume()
        await self.supervise(work, timeout)

    async def stop(self, why: Failure = CANCELLED, is_patient: bool = False) -> None:
        """Interrupt the request, which fails even if it goes on. Kill the kernel if need be."""
        self.stopped = why
        if self._waiting_for:
            self._waiting_for.cancel()
        if self.kernel:
            await (self.kernel.stop_running(None) if is_patient else self.kernel.stop_running())

    def resume(self) -> None:
        self.stopped = None

    def discard_kernel(self) -> None:
        if kernel := self._release_kernel():
            self._tasks.start(kernel.close())

    def hand_over(self, other: KernelExecutor) -> None:
        """Give the kernel, with all that it holds, to another executor of the same backend."""
        other.discard_kernel()
        other._source, other._resident = self._source, self._resident
        other.raised_in, other.last_cell = self.raised_in, self.last_cell
        other.has_threads, other.has_late_work = self.has_threads, self.has_late_work
        other._has_open_files = self._has_open_files
        other.kernel = self._release_kernel()

    def adopt(self, other: KernelExecutor) -> None:
        """Take another's kernel in place of this one's, with what it says between cells."""
        other.hand_over(self)
        if self.kernel:
            self._attach(self.kernel)

    async def close(self) -> None:
        self.discard_kernel()
        await self._tasks.wait()

    def _attach(self, kernel: KernelClient) -> None:
        self.kernel, kernel.on_unclaimed = kernel, self._forward_unclaimed
        kernel.on_comms_lost = lambda ids: self._listener(CommsLost(ids))

    def _release_kernel(self) -> KernelClient | None:
        kernel, self.kernel, self._resident = self.kernel, None, ()
        self.raised_in = self.last_cell = None
        self.has_late_work = self.has_threads = self._has_open_files = False
        return kernel

    async def _execute(
        self, kernel: KernelClient, request: ExecuteRequest, outputs: OutputCollector
    ) -> ExecuteResult | NeedsRestart:
        """One round trip. Other backends override this to do more before and after."""
        asked_for_input = False

        async def time_out(seconds: float) -> None:
            await self._await_time_limit(kernel, seconds)
            self._tasks.start(self.stop(timed_out(seconds)))

        def start_timer() -> asyncio.Task[None] | None:
            return None if request.timeout is None else self._tasks.start(time_out(request.timeout))

        timer = start_timer()

        async def answer(prompt: str, password: bool) -> str | None:
            nonlocal timer, asked_for_input
            if request.serve and prompt.startswith(QUESTION):
                number, service, question = json.loads(prompt.removeprefix(QUESTION))
                reply = await _result_or_message(request.serve(service, question))
                return QUESTION + json.dumps([number, *reply])
            asked_for_input = True
            if request.on_input is None:
                return None
            if timer:
                timer.cancel()  # The time that a person takes is not the cell's.
            text = await request.on_input(prompt, password)
            outputs.write("stdout", f"{prompt}{_HIDDEN_ANSWER if password else text or ''}\n")
            timer = start_timer()
            return text

        metadata = {**request.encode(), "describe": outputs.variables is not None}
        if self.early:
            metadata["early"] = self.early
        if request.serve is None:
            metadata.pop("services", None)  # A call would wait for ever.
        elif request.on_input is None:
            metadata["unattended"] = True
        on_input = answer if request.on_input or request.serve else None
        began, widgets = time.perf_counter(), WidgetRecorder(kernel.comms, outputs)
        try:
            reply = await kernel.execute(request.code, {"strata": metadata}, widgets.take, on_input)
        finally:
            widgets.store(request.options.get("secrets", ()))
            if timer:
                timer.cancel()
        duration_ms = (time.perf_counter() - began) * 1000

        if isinstance(described := reply.metadata.get("variables"), dict):
            outputs.variables = described
        report: Report = reply.metadata.get("strata", {"fault": "The kernel was interrupted."})
        self._resident = set(report.get("resident", ()))
        self.has_threads, self.has_late_work = "has_threads" in report, "has_late_work" in report
        self._has_open_files = "has_open_files" in report
        self.last_cell, failure = request.cell_id, None
        if error := report.get("error"):
            failure = Failure(error[:10_000], code=FAILED)
        elif "needs_restart" in report:
            return NeedsRestart("holds_locks" in report)
        elif missing := report.get("missing"):
            return request.lacking([decode(name) for name in missing])
        elif reply.content["status"] != "ok":
            failure = failure_of(reply.content)
            self.raised_in = request.cell_id if failure.traceback else None
            if asked_for_input and request.on_input is None:
                failure = Failure(_NO_INPUT, failure.traceback, "no_input")
        elif self.raised_in == request.cell_id:
            self.raised_in = None
        if fault := report.get("fault"):
            self.discard_kernel()
            failure = failure or _tracer_fault(fault)
        if asked_for_input:
            report["volatile"] = "it asked for input"
        for payload in reply.content.get("payload") or ():
            if payload.get("source") == "set_next_input":
                proposed = {
                    "text": str(payload.get("text")),
                    "replace": bool(payload.get("replace")),
                }
                report.setdefault("notes", {})[NEXT_INPUT] = proposed
        if len(report.get("files_read", ())) + len(report.get("files_written", ())) > MANY_FILES:
            return Completed(
                failure, await asyncio.to_thread(CellReport.decode, report), duration_ms
            )
        return Completed(failure, CellReport.decode(report), duration_ms)

    async def _await_time_limit(self, kernel: KernelClient, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _unless_stopped(
        self, work: Awaitable[Any], timeout: float | None = None
    ) -> asyncio.Future[Any] | None:
        """The finished work, or None if `stop` or the timeout came first."""
        self._waiting_for = task = asyncio.ensure_future(work)
        try:
            done, _ = await asyncio.wait([task], timeout=timeout)
        finally:
            task.cancel()
        return task if done and not task.cancelled() else None

    def _forward_unclaimed(
        self,
        kind: str,
        content: dict[str, Any],
        metadata: dict[str, Any],
        buffers: Sequence[bytes],
        origin: Origin,
    ) -> None:
        """Widgets and threads may send messages after their cell has ended."""
        if kind.startswith("comm_") or content.get("execution_state") == "idle":
            message = CommMessage(kind, content, metadata, buffers)
            self._listener(CommReceived(message, origin.message_id))
        elif kind == UPDATE:
            self._listener(DisplayUpdated("", update_of(content)))
        elif origin.cell_id and kind != "status":
            self._listener(LateOutput(origin.cell_id, kind, content))


async def _result_or_message(work: Awaitable[Any]) -> tuple[Any, str | None]:
    try:
        return await work, None
    except CellError as error:
        return None, str(error)
    except Exception as error:
        log.exception("a cell kind failed")
        return None, f"Strata failed with {type(error).__name__}. The server's log has more."


def timed_out(seconds: float) -> Failure:
    return Failure(f"The cell timed out after {seconds:g} s.", code="timeout")


def _tracer_fault(details: str) -> Failure:
    return Failure("Strata could not follow this cell.", details, "internal")


def failure_of(content: dict[str, Any]) -> Failure:
    """From the content of an `execute_reply` that is not "ok"."""
    name, value = content.get("ename", "Error"), content.get("evalue", "")
    traceback = shortened("\n".join(content.get("traceback", ()))) or None
    if name == "CellError" and content.get("traceback") == [value]:
        return Failure(value[:10_000], code=FAILED)
    if name == "StdinNotImplementedError":
        return Failure(_NO_INPUT, traceback, "no_input")
    missing = _MISSING_MODULE.match(value) if name == "ModuleNotFoundError" else None
    message = f"{name}: {value}" if value else name
    return Failure(message[:10_000], traceback, missing_module=missing[1] if missing else None)
