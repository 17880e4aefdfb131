"""Expressions and statements on a copy of a cell's inputs, each cell's in a kernel of its own."""

from __future__ import annotations

import asyncio
from typing import Any

from msgspec import Struct, field

from strata.kernels.outputs import OutputCollector
from strata.notebook.ws_payloads import InspectResultPayload
from strata.scheduler.scratch import ScratchFailed, ScratchKernel
from strata.session.errors import SessionError
from strata.session.events import Abandoned
from strata.session.session import Session

MAX_KERNELS = 4
_DEFAULT_SECONDS = 60.0
_NO_INPUT = "input() does not work here."


class _Repl(Struct, eq=False):
    """One cell's REPL and its scratch kernel."""

    scratch: ScratchKernel
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Fair, so requests keep their order.
    version: str | None = None  # Of the inputs that its kernel was given.
    was_used: bool = False
    notes: list[str] = []  # To go before the next answer.


class Repls:
    """A session's REPLs. Clients share them, so one that reconnects finds its variables."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[str, _Repl] = {}  # The least recently used first.
        self._all: set[_Repl] = set()  # Including those that are closed but still finishing.
        session.events.subscribe(lambda _: session.tasks.start(self.close()), Abandoned)

    async def open(self, cell_id: str) -> InspectResultPayload:
        """Open a cell's REPL. One that is open already keeps its variables."""
        language = self._session.document.find_cell(cell_id).language
        try:
            if language != "python":
                raise SessionError(f"only Python cells can be inspected, and this is {language}")
            if kernel := self._session.runner.other_kernel(cell_id):
                raise SessionError(f"this cell runs in {kernel}; use `strata console` for it")
            self._session.runs.check_allowed(cell_id)
            repl = self._use(cell_id)
            async with repl.lock:
                await self._bring_up_to_date(cell_id, repl)
        except (SessionError, ScratchFailed) as error:
            return InspectResultPayload(cell_id=cell_id, action="open", ok=False, error=str(error))
        return InspectResultPayload(cell_id=cell_id, action="open", ok=True, result="ready")

    async def evaluate(self, cell_id: str, code: str) -> InspectResultPayload:
        self._session.document.find_cell(cell_id)
        fields: dict[str, Any]
        try:
            if cell_id not in self._open:
                raise SessionError("this cell is not being inspected; send inspect_open first")
            repl = self._use(cell_id)
            async with repl.lock:
                await self._bring_up_to_date(cell_id, repl)
                fields = await self._evaluate(cell_id, repl, code)
        except (SessionError, ScratchFailed) as error:
            fields = {"error": str(error)}
        ok = "error" not in fields
        return InspectResultPayload(cell_id=cell_id, action="eval", ok=ok, expr=code, **fields)

    async def close_one(self, cell_id: str) -> InspectResultPayload:
        """Close a cell's REPL, after answering the requests that were sent before."""
        if repl := self._open.pop(cell_id, None):
            await self._stop_kernel(repl)
            self._all.discard(repl)
        else:
            self._session.document.find_cell(cell_id)
        return InspectResultPayload(cell_id=cell_id, action="close", ok=True, result="closed")

    async def abort(self, cell_id: str) -> None:
        """Stop what is being evaluated, if anything is. The kernel's variables go with it."""
        if (repl := self._open.get(cell_id)) and repl.lock.locked():
            await repl.scratch.cancel()
            await self.close_one(cell_id)

    async def close(self) -> None:
        repls, self._all, self._open = self._all, set(), {}
        await asyncio.gather(*(repl.scratch.cancel() for repl in repls))
        await asyncio.gather(*map(self._stop_kernel, repls))

    def _use(self, cell_id: str) -> _Repl:
        repl = self._open.pop(cell_id, None) or _Repl(self._session.runner.scratch(cell_id))
        others = [
            each for each in self._open.values() if each.scratch.is_alive or each.lock.locked()
        ]
        for each in others[: max(len(others) + 1 - MAX_KERNELS, 0)]:
            self._session.tasks.start(self._stop_kernel(each))
        self._open[cell_id] = repl
        self._all.add(repl)
        return repl

    async def _stop_kernel(self, repl: _Repl) -> None:
        async with repl.lock:
            await repl.scratch.close()

    async def _bring_up_to_date(self, cell_id: str, repl: _Repl) -> None:
        session, scratch = self._session, repl.scratch
        session.runs.check_allowed(cell_id)
        session.environment.check_usable()
        if not session.runs.current:  # A run has reloaded, and must not be disturbed.
            session.document.reload()
            session.runner.update()
        version = scratch.inputs_version(cell_id)
        if scratch.is_alive and version == repl.version:
            return
        if repl.was_used:
            why = "The cell's inputs changed" if scratch.is_alive else "The kernel has ended"
            repl.notes = [f"{why}, so what you defined here is gone."]
        repl.version, repl.was_used = None, False
        await scratch.close()
        if left_out := await scratch.arrange(cell_id):
            repl.notes.append(
                f"Left out: {', '.join(left_out)}. Making that again would repeat what a cell"
                " does outside the kernel."
            )
        repl.version = version

    async def _evaluate(self, cell_id: str, repl: _Repl, code: str) -> dict[str, Any]:
        notebook = self._session.notebook
        seconds = notebook.settings(notebook.cell(cell_id)).timeout or _DEFAULT_SECONDS
        notes, repl.notes, repl.was_used = repl.notes, [], True
        if blockers := self._session.runner.blockers(cell_id):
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
