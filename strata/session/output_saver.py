"""Saving what cells show in a notebook whose file holds outputs, as an .ipynb may."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from itertools import accumulate

from strata.interchange.export_model import ExportOptions, NotebookExport
from strata.notebook.document import Cell
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import NotebookError
from strata.notebook.formats.document import Outputs
from strata.scheduler.statuses import CellFinished, CellResult, CellStarted
from strata.session import events
from strata.session.errors import SessionError
from strata.session.session import Session

log = logging.getLogger(__name__)

_DELAY_SECONDS = 0.3  # So that quick cells share a save.
_WHILE_RUNNING_SECONDS = 5.0


class OutputSaver:
    """The feature that saves the outputs of cells as they run. A stripped file is left alone."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._started: dict[str, Cell | None] = {}  # None if with parameters, which may be reset.
        self._pending: dict[str, tuple[Cell, CellResult]] = {}  # With the source that ran.
        self._wake = asyncio.Event()
        self.even_if_stripped = False
        session.events.subscribe(self._on_event, CellStarted, CellFinished, events.RunFinished)
        session.tasks.start(self._save_forever())

    async def save(self) -> None:
        """Raises if the file cannot be written now. The outputs then wait for the next save."""
        session, pending = self._session, dict(self._pending)
        if not pending:
            return
        results = {cell_id: result for cell_id, (_, result) in pending.items()}
        labels = {
            c: session.runner.state(c).label for c in results if c in session.notebook.positions
        }
        export = NotebookExport(session.notebook, results, labels, ExportOptions())
        redactor = session.runner.redactor

        def write(editor: NotebookEditor) -> None:
            cells = export.notebook.cells
            counts = accumulate(cell.language != "markdown" for cell in cells)
            outputs = []
            for cell, count in zip(cells, counts, strict=True):
                if cell.id in pending:
                    masked = redactor.outputs(export.outputs(cell.id))
                    has_run = results[cell.id].outcome != "skipped"
                    shown = Outputs(masked, int(count)) if has_run else Outputs()
                    outputs.append((pending[cell.id][0], shown))
            editor.write_outputs(outputs, self.even_if_stripped)

        await session.document.save_outputs(write)
        self._pending = {c: each for c, each in self._pending.items() if each is not pending.get(c)}

    async def close(self) -> None:
        await self._try_to_save()

    def _on_event(self, event: CellStarted | CellFinished | events.RunFinished) -> None:
        notebook, runner = self._session.notebook, self._session.runner
        if not (notebook.storage.holds_outputs or self.even_if_stripped):
            return
        match event:
            case CellStarted(cell_id) if cell_id in notebook.positions:
                self._started[cell_id] = None if runner.parameters else notebook.cell(cell_id)
            case CellFinished(result) if result.cell_id in notebook.positions:
                cell = self._started.pop(result.cell_id, notebook.cell(result.cell_id))
                if cell and cell.language != "markdown" and self._replaces_outputs(result):
                    self._note(cell, result)
            case events.RunFinished():
                for each in notebook.cells:  # A cell of this run may have updated their displays.
                    state = runner.state(each.id)
                    if state.status == "ready" and state.result and state.result.revision:
                        self._note(each, state.result)
                self._wake.set()

    def _replaces_outputs(self, result: CellResult) -> bool:
        """`--inplace` records one run, so a cell that a failure kept from running shows nothing."""
        is_left_out = result.outcome == "skipped" and self.even_if_stripped
        return is_left_out or result.outcome in ("ok", "error")

    def _note(self, cell: Cell, result: CellResult) -> None:
        if not self._session.runner.parameters:  # Else the file's own source did not give this.
            self._pending[cell.id] = cell, result
            self._wake.set()

    async def _save_forever(self) -> None:
        while await self._wake.wait():
            await asyncio.sleep(_DELAY_SECONDS)
            if run := self._session.runs.current:
                await asyncio.wait([run.task], timeout=_WHILE_RUNNING_SECONDS)
            self._wake.clear()
            await self._try_to_save()

    async def _try_to_save(self) -> None:
        with suppress(SessionError):  # It is quiesced.
            try:
                await self.save()
            except NotebookError as error:
                log.warning("cannot save outputs", extra={"reason": type(error).__name__})
