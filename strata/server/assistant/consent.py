"""Which of the assistant's steps wait for a person, and the waiting."""

from __future__ import annotations

import asyncio
import math
from typing import Literal

from msgspec import Struct

from strata.notebook.protocol import Scope
from strata.notebook.ws_payloads import AssistantCode
from strata.scheduler.statuses import CellFinished
from strata.server.auth import Caller
from strata.server.tools.running import EvaluateArguments
from strata.server.tools.tool import Arguments, NotebookTool, OnCell
from strata.session.errors import NotebookBusy, SessionError
from strata.session.session import Session

Decision = Literal["approved", "declined", "lapsed"]

_DEFAULT_SECONDS = 120.0
_UNAPPROVED = "unapproved_"  # + "source" or "tests". On disk, as code outlives the session.


class _Pending(Struct, frozen=True):
    """A step that is waiting for approval."""

    entry_id: int
    scope: Scope
    answer: asyncio.Future[bool]


class Consent:
    """The gate that makes the assistant's risky steps wait for a person's approval."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._pending: _Pending | None = None
        session.events.subscribe(self._on_cell_finished, CellFinished)

    @property
    def seconds(self) -> float:
        given = self._session.notebook.manifest.ai.get("approval_timeout_seconds", _DEFAULT_SECONDS)
        if (
            isinstance(given, bool)
            or not isinstance(given, int | float)
            or not 0 < given < math.inf
        ):
            raise SessionError("approval_timeout_seconds in [ai] takes a number above 0.")
        return given

    def note_written(self, cell_id: str, part: str) -> None:
        self._session.notes.set(_UNAPPROVED + part, cell_id, True)

    def code_to_approve(
        self, tool: NotebookTool, given: Arguments, trusted: bool
    ) -> list[AssistantCode] | None:
        """The code to show a person first, or None if this step needs no approval.

        A run plans again after each cell, so any code that nobody has approved may come to run.
        A model at a host that only the notebook names is not `trusted` to run even the rest.
        """
        if tool.risk == "writes" and self._session.runs.current:
            raise NotebookBusy(
                "a run is in progress, and would run this code before it is approved"
            )
        if tool.risk in (None, "writes"):
            return None
        if tool.risk == "installs":
            return []
        if tool.risk == "deletes":
            assert isinstance(given, OnCell)
            source = self._session.notebook.cell(given.cell_id).source
            return [AssistantCode(cell_id=given.cell_id, part="source", text=source)]
        code = self._unapproved(given.cell_id if isinstance(given, OnCell) else None, tool)
        if isinstance(given, EvaluateArguments):
            code.insert(0, AssistantCode(cell_id=given.cell_id, part="expression", text=given.code))
        return code if code or not trusted else None

    async def wait(self, entry_id: int, tool: NotebookTool, code: list[AssistantCode]) -> Decision:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._pending = _Pending(entry_id, tool.scope, answer)
        try:
            await asyncio.wait([answer], timeout=self.seconds)
        finally:
            self._pending = None
        if not answer.done():
            return "lapsed"
        if not answer.result():
            return "declined"
        for each in code if tool.risk != "deletes" else ():
            if each.part != "expression":
                self._approve(each.cell_id, each.part)
        return "approved"

    def decide(self, caller: Caller, entry_id: int, approved: bool) -> None:
        pending = self._pending
        if pending is None or pending.entry_id != entry_id or pending.answer.done():
            raise SessionError("this step no longer waits for approval")
        caller.require(pending.scope)
        pending.answer.set_result(approved)

    def _unapproved(self, target: str | None, tool: NotebookTool) -> list[AssistantCode]:
        recall, code = self._session.notes.get, []
        for cell in self._session.notebook.cells:
            if cell.language != "markdown" and recall(_UNAPPROVED + "source", cell.id):
                code.append(AssistantCode(cell_id=cell.id, part="source", text=cell.source))
            is_tested = tool.name == "run_tests" and cell.id == target
            if is_tested and recall(_UNAPPROVED + "tests", cell.id):
                code.append(AssistantCode(cell_id=cell.id, part="tests", text=cell.test_source))
        return code

    def _approve(self, cell_id: str, part: str) -> None:
        if self._session.notes.get(_UNAPPROVED + part, cell_id):
            self._session.notes.set(_UNAPPROVED + part, cell_id, False)

    def _on_cell_finished(self, event: CellFinished) -> None:
        """Running a cell counts as approving it. Its source cannot be edited while it runs."""
        if event.result.outcome == "ok":
            self._approve(event.result.cell_id, "source")
