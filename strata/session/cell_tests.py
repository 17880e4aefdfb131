"""A cell's pytest file, run in a scratch kernel on a copy of what the cell left."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct
from pydantic import ValidationError

from strata.environments.environment import SyncError
from strata.notebook.document import Cell, source_hash
from strata.notebook.errors import InvalidEdit
from strata.notebook.folder import tests_file
from strata.notebook.locations import CELLS
from strata.notebook.protocol.cells import TestCase, TestResult
from strata.scheduler.runner import Results
from strata.scheduler.scratch import ScratchFailed, ScratchKernel
from strata.scheduler.statuses import CellState
from strata.session.errors import SessionError
from strata.session.events import Broadcast
from strata.session.queue import RunRequest, Submission
from strata.session.runs import Run
from strata.session.session import Session

_TABLE = "tests"
_MAX_MESSAGE_CHARACTERS = 200_000  # Of all messages of a run together.


class _Report(Struct):
    """The results of one test run so far."""

    file: str
    cases: list[TestCase] = []
    current: str | None = None
    fingerprint: str = ""
    files: dict[str, str | None] = {}  # Those that the tests used, with their fingerprints.
    unavailable: bool = False
    installed: list[str] = []
    characters_left: int = _MAX_MESSAGE_CHARACTERS

    def on_message(self, answer: dict[str, Any]) -> None:
        if "outcome" in answer:
            self.add(answer["nodeid"], answer["outcome"], answer["message"])
        elif "nodeid" in answer:
            self.current = answer["nodeid"]

    def fail(self, message: str) -> None:
        """Record an error against the test that was running, or else the file."""
        self.add(self.current or self.file, "error", message)

    def add(self, nodeid: str, outcome: Any, message: str) -> None:
        shown = message[: max(self.characters_left, 200)]
        self.characters_left -= len(message)
        name = nodeid.partition("::")[2] or nodeid
        self.cases.append(TestCase(name=name, nodeid=nodeid, outcome=outcome, message=shown))
        self.current = None

    def result(self) -> TestResult:
        counts = Counter(case.outcome for case in self.cases)
        return TestResult(
            passed=counts["passed"],
            failed=counts["failed"],
            errored=counts["error"],
            skipped=counts["skipped"],
            tests=self.cases,
            pytest_unavailable=self.unavailable,
            auto_installed=self.installed,
            ran_at=int(time.time() * 1000),
        )


class _LastRun(Struct, frozen=True):
    """A cell's last test result, with the `fingerprint` and `files` of its report."""

    fingerprint: str
    files: dict[str, str | None]
    result: TestResult


class CellTests:
    """A session's runner of cell tests. A test run holds the session as any run does."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last_results: dict[str, _LastRun | None] = {}

    def start(self, cell_id: str) -> asyncio.Task[TestResult]:
        """Start a cell's tests. The cell runs first unless it is ready."""
        session = self._session
        session.document.reload()
        cell = session.document.find_cell(cell_id)
        cell.check_takes_tests()
        if not cell.test_source.strip():
            raise InvalidEdit(f"cell {cell_id} has no tests")
        report = _Report(f"{CELLS}/{tests_file(cell_id)}")
        run = session.runs.start_with_followup(cell_id, lambda *ran: self._test(cell, report, *ran))
        self._announce(cell_id, "running")
        return session.tasks.start(self._finish(cell, report, run))

    def submit(self, request: RunRequest) -> Submission[asyncio.Task[TestResult]]:
        return self._session.queue.submit(request, partial(self.start, request.cell_id or ""))

    async def result(self, submission: Submission[asyncio.Task[TestResult]]) -> TestResult:
        await asyncio.wait([submission.ended])
        if submission.started is None:
            submission.ended.result()  # Raises if the tests could not start.
            raise SessionError("the tests were taken off the queue", submission.request.cell_id)
        return await asyncio.shield(submission.started)

    async def run(self, cell_id: str) -> TestResult:
        return await asyncio.shield(self.start(cell_id))

    def last_result(self, cell: Cell, state: CellState) -> TestResult | None:
        """The last result, stale if the tests, their files, the cell or its inputs have changed."""
        if not cell.test_source.strip():
            return None
        if cell.id not in self._last_results:
            self._last_results[cell.id] = self._load(cell.id)
        if (last := self._last_results[cell.id]) is None:
            return None
        is_stale = last.fingerprint != _fingerprint(cell, state)
        is_stale = is_stale or self._session.runner.used_files.have_changed(last.files)
        return last.result.model_copy(update={"stale": is_stale})

    async def _test(self, cell: Cell, report: _Report, run: Run, results: Results) -> None:
        session = self._session
        state = session.runner.state(session.notebook.cell(cell.id).id)
        report.fingerprint = _fingerprint(cell, state)
        if run.cancelled:
            return
        if state.status != "ready":
            failed = next((each for each in results.values() if each.failure), None)
            why = "the cell changed while it ran"
            if failed and failed.failure:
                why = f"cell {failed.cell_id} failed: {failed.failure.message}"
            report.fail(f"No test ran, because {why}")
            return
        async with session.runner.kernels.scratch(cell.id) as scratch:
            run.interrupt = scratch.cancel
            try:
                if await scratch.provide("pytest"):
                    report.installed.append("pytest")
                await self._run_pytest(cell, report, scratch)
            except SyncError as error:
                report.unavailable = True
                report.fail(str(error))
            except ScratchFailed as error:
                report.unavailable = error.failure.missing_module == "pytest"
                if not run.cancelled:
                    report.fail(str(error))

    async def _run_pytest(self, cell: Cell, report: _Report, scratch: ScratchKernel) -> None:
        session = self._session
        environment = session.environment.current
        ending = await scratch.call(
            "inspection.testing.run",
            session.notebook.settings(cell).timeout or session.options.default_timeout,
            report.on_message,
            folder=str(session.notebook.storage.cells_root),
            file=report.file,
            unavailable=await scratch.arrange(cell.id, after=True),
            plugins=not (environment and environment.own),  # Skip the server's own plugins.
        )
        report.files = ending.get("files", {})
        if "problem" in ending:
            report.fail(ending["problem"])

    async def _finish(self, cell: Cell, report: _Report, run: Run) -> TestResult:
        status: Literal["ready", "error"] = "error"
        try:
            await asyncio.shield(run.task)
            if run.cancelled:
                report.fail("The run was cancelled.")
            result = report.result()
            self._save(cell.id, _LastRun(report.fingerprint, report.files, result))
            if cell.id in self._session.notebook.positions:
                now = self._session.notebook.cell(cell.id), self._session.runner.state(cell.id)
                result = self.last_result(*now) or result
            from strata.notebook.ws_payloads import CellTestResultsPayload

            payload = CellTestResultsPayload(cell_id=cell.id, **vars(result))
            self._session.events.emit(Broadcast(payload))
            status = "error" if result.failed or result.errored else "ready"
            return result
        finally:
            self._announce(cell.id, status)

    def _announce(self, cell_id: str, status: Literal["running", "ready", "error"]) -> None:
        from strata.notebook.ws_payloads import CellTestStatusPayload

        self._session.events.emit(Broadcast(CellTestStatusPayload(cell_id=cell_id, status=status)))

    def _save(self, cell_id: str, last: _LastRun) -> None:
        self._last_results[cell_id] = last
        saved = last.result.model_dump()
        secrets = self._session.runner.secrets
        for case in saved["tests"]:
            for name in ("name", "nodeid"):
                case[name] = self._session.runner.redactor.text(case[name])
            # pytest shortens and splits values, so a secret in a message cannot be looked for.
            if secrets and case["message"]:
                case["message"] = "Not kept, as it might show a secret. Run the tests again."
        files = {self._session.runner.redactor.text(f): then for f, then in last.files.items()}
        note = {"basis": last.fingerprint, "files": files, "result": saved}
        self._session.notes.set(_TABLE, cell_id, note)

    def _load(self, cell_id: str) -> _LastRun | None:
        note = self._session.notes.get(_TABLE, cell_id)
        if isinstance(note, dict):
            with suppress(ValidationError, msgspec.ValidationError):
                files = msgspec.convert(note.get("files", {}), dict[str, str | None])
                result = TestResult.model_validate(note.get("result"))
                return _LastRun(str(note.get("basis")), files, result)
        return None


def _fingerprint(cell: Cell, state: CellState) -> str:
    outcome = state.result.provenance if state.result and state.status == "ready" else cell.source
    return source_hash(f"{cell.test_source}\0{state.status}\0{outcome}")
