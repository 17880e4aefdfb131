"""Code run on a cell's inputs, on its variables as it failed, or in that failure's frames.

The first two work on copies, each in a kernel of its own. The last is the post-mortem debugger.
"""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec import Struct, field

from strata.kernels.outputs import OutputCollector
from strata.notebook.protocol.base import InspectAt
from strata.notebook.ws_payloads import InspectResultPayload, StackFrame
from strata.scheduler.scratch import ScratchFailed, ScratchKernel
from strata.session.errors import SessionError
from strata.session.events import Abandoned
from strata.session.session import Session
from strata_kernel.inspection.debugger import in_frame

MAX_KERNELS = 4
_DEFAULT_SECONDS = 60.0
_NO_INPUT = "input() does not work here."
_NO_FRAMES = (
    "The kernel no longer has the frames of this cell's failure. Inspect has its variables."
)


class _Repl(Struct, eq=False):
    """One REPL and its scratch kernel."""

    cell_id: str
    at: InspectAt
    scratch: ScratchKernel
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Fair, so requests keep their order.
    version: object = None  # Of the values that its kernel was given.
    frames: list[StackFrame] = []
    was_used: bool = False
    notes: list[str] = []  # To go before the next answer.


class Repls:
    """A session's REPLs. Clients share them, so one that reconnects finds its variables."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[tuple[str, InspectAt], _Repl] = {}  # The least recently used first.
        self._all: set[_Repl] = set()  # Including those that are closed but still finishing.
        session.events.subscribe(lambda _: session.tasks.start(self.close()), Abandoned)

    async def open(
        self, cell_id: str, at: InspectAt = "inputs", frame: int | None = None
    ) -> InspectResultPayload:
        """Open a cell's REPL. One that is open already keeps its variables."""
        language = self._session.document.find_cell(cell_id).language
        fields: dict[str, Any] = {"result": "ready"}
        try:
            if language != "python":
                raise SessionError(f"only Python cells can be inspected, and this is {language}")
            if kernel := self._session.runner.kernels.other_kernel(cell_id):
                raise SessionError(f"this cell runs in {kernel}; use `strata console` for it")
            self._session.runs.check_allowed(cell_id)
            repl = self._use(cell_id, at)
            async with repl.lock:
                await self._bring_up_to_date(repl)
                if at == "frames":
                    frame = _chosen_frame(repl, frame)
                    variables = await repl.scratch.call(
                        "inspection.debugger.variables", _DEFAULT_SECONDS, frame=frame
                    )
                    fields |= {"frames": repl.frames, "frame": frame, "variables": variables}
        except (SessionError, ScratchFailed) as error:
            fields = {"error": str(error)}
        ok = "error" not in fields
        return InspectResultPayload(cell_id=cell_id, at=at, action="open", ok=ok, **fields)

    async def evaluate(
        self, cell_id: str, code: str, at: InspectAt = "inputs", frame: int | None = None
    ) -> InspectResultPayload:
        self._session.document.find_cell(cell_id)
        fields: dict[str, Any]
        try:
            if (cell_id, at) not in self._open:
                raise SessionError("this cell is not being inspected; send inspect_open first")
            repl = self._use(cell_id, at)
            async with repl.lock:
                await self._bring_up_to_date(repl)
                sent = in_frame(_chosen_frame(repl, frame), code) if at == "frames" else code
                fields = await self._evaluate(repl, sent)
        except (SessionError, ScratchFailed) as error:
            fields = {"error": str(error)}
        fields |= {"ok": "error" not in fields, "expr": code}
        return InspectResultPayload(cell_id=cell_id, at=at, action="eval", **fields)

    async def close_one(self, cell_id: str, at: InspectAt = "inputs") -> InspectResultPayload:
        """Close a cell's REPL, after answering the requests that were sent before."""
        if repl := self._open.pop((cell_id, at), None):
            await self._stop_kernel(repl)
            self._all.discard(repl)
        else:
            self._session.document.find_cell(cell_id)
        return InspectResultPayload(
            cell_id=cell_id, at=at, action="close", ok=True, result="closed"
        )

    async def abort(self, cell_id: str, at: InspectAt = "inputs") -> None:
        """Stop what is being evaluated, if anything is. The kernel's variables go with it."""
        if (repl := self._open.get((cell_id, at))) and repl.lock.locked():
            await repl.scratch.cancel()
            await self.close_one(cell_id, at)

    async def close(self) -> None:
        repls, self._all, self._open = self._all, set(), {}
        await asyncio.gather(*(repl.scratch.cancel() for repl in repls))
        await asyncio.gather(*map(self._stop_kernel, repls))

    def _use(self, cell_id: str, at: InspectAt) -> _Repl:
        repl = self._open.pop((cell_id, at), None)
        repl = repl or _Repl(cell_id, at, self._session.runner.kernels.scratch(cell_id))
        others = [
            each for each in self._open.values() if each.scratch.is_alive or each.lock.locked()
        ]
        for each in others[: max(len(others) + 1 - MAX_KERNELS, 0)]:
            self._session.tasks.start(self._stop_kernel(each))
        self._open[cell_id, at] = repl
        self._all.add(repl)
        return repl

    async def _stop_kernel(self, repl: _Repl) -> None:
        async with repl.lock:
            await repl.scratch.close()

    async def _bring_up_to_date(self, repl: _Repl) -> None:
        session, scratch, cell_id = self._session, repl.scratch, repl.cell_id
        session.runs.check_allowed(cell_id)
        session.environment.check_usable()
        if repl.at == "frames":
            return await self._attach_debugger(repl)
        await session.queue.check_files(cell_id)
        if not session.runs.current:  # A run has reloaded, and must not be disturbed.
            session.document.reload()
            session.runner.update()
        failure = session.runner.stored_runs.last_failure(cell_id) if repl.at == "failure" else None
        if repl.at == "failure" and not (failure and failure.left_values):
            raise SessionError("This cell has no variables from a failed or stopped run.")
        version = failure.created if failure else scratch.inputs_version(cell_id)
        if scratch.is_alive and version == repl.version:
            return None
        if repl.was_used:
            why = "The cell ran again" if failure else "The cell's inputs changed"
            why = why if scratch.is_alive else "The kernel has ended"
            repl.notes = [f"{why}, so what you defined here is gone."]
        repl.version, repl.was_used = None, False
        await scratch.close()
        if left_out := await (
            scratch.arrange_failure(failure) if failure else scratch.arrange(cell_id)
        ):
            why = "Making that again would repeat what a cell does outside the kernel."
            why = "That could not be stored, so only the debugger has it." if failure else why
            repl.notes.append(f"Left out: {', '.join(left_out)}. {why}")
        repl.version = version
        return None

    async def _attach_debugger(self, repl: _Repl) -> None:
        if repl.frames and repl.scratch.is_alive:
            return
        if self._session.runs.current:
            raise SessionError("The debugger needs the kernel, so wait for the run to end.")
        repl.frames = []
        if scratch := await self._session.runner.kernels.debugger(repl.cell_id):
            repl.scratch = scratch
            found = await scratch.call("inspection.debugger.frames", _DEFAULT_SECONDS)
            repl.frames = [StackFrame(**each) for each in found]
        if not repl.frames:
            raise SessionError(_NO_FRAMES)

    async def _evaluate(self, repl: _Repl, code: str) -> dict[str, Any]:
        notebook, cell_id = self._session.notebook, repl.cell_id
        seconds = notebook.settings(notebook.cell(cell_id)).timeout or _DEFAULT_SECONDS
        notes, repl.notes, repl.was_used = repl.notes, [], True
        if repl.at == "inputs" and (blockers := self._session.runner.planner.blockers(cell_id)):
            notes.append(f"Inputs may be missing or old until you run {', '.join(blockers)}.")
        collector = OutputCollector(cell_id, lambda event: None)
        fields: dict[str, Any] = {}
        try:
            await repl.scratch.execute(code, collector.take, seconds)
        except ScratchFailed as error:
            failure = error.failure
            fields["error"] = _NO_INPUT if failure.code == "no_input" else failure.message
        printed = [f"[{note}]\n" for note in notes]
        for output in collector.outputs:
            text = str(output.get("data", {}).get("text/plain", ""))
            if output["output_type"] == "execute_result" and "error" not in fields:
                fields["result"] = text
            else:
                printed.append(output.get("text") or (text and text + "\n"))
        if "result" in fields:
            fields["type"] = await repl.scratch.call("inspection.result_type", seconds)
        return fields | {"stdout": "".join(printed)}


def _chosen_frame(repl: _Repl, asked: int | None) -> int:
    if asked is None:
        return max((i for i, each in enumerate(repl.frames) if not each.is_library), default=0)
    if asked >= len(repl.frames):
        raise SessionError(f"the frames are numbered 0 to {len(repl.frames) - 1}")
    return asked
