"""The values that users give the controls of widget cells, and the runs that follow from them."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from strata.languages import widget
from strata.notebook.document import Cell
from strata.scheduler.runner import Runner
from strata.session.errors import SessionError
from strata.session.events import GraphChanged
from strata.session.runs import Results, Run, RunManager
from strata.session.state import EventBus, OpenDocument, RuntimeNotes

if TYPE_CHECKING:
    from strata.notebook.ws_payloads import CommSendPayload

LANGUAGE = "widget"
_TABLE = "widget_values"
_CHEAP_MS = 2000


class WidgetControls(Struct, eq=False):
    """The values of widget cells' controls. They survive a reopen, and `strata run` uses them."""

    _document: OpenDocument
    _runner: Runner
    _events: EventBus
    _notes: RuntimeNotes
    _runs: RunManager

    def __post_init__(self) -> None:
        noted = self._notes.table(_TABLE).items()
        if chosen := {cell_id: values for cell_id, values in noted if isinstance(values, dict)}:
            self._runner.choose(chosen)

    def chosen(self, cell: Cell) -> Mapping[str, Any]:
        values = self._notes.get(_TABLE, cell.id)
        return values if isinstance(values, dict) else {}

    def update(self, cell_id: str, values: Mapping[str, Any]) -> Run:
        """Store values and run the cell, and if it is `@live` its cheap dependants too."""
        self._runs.prepare(cell_id)
        cell = self._document.notebook.cell(cell_id)
        chosen = {**self.chosen(cell), **_accepted(cell, values)}
        self._notes.set(_TABLE, cell_id, chosen)
        self._runner.choose({cell_id: chosen})
        self._events.emit(GraphChanged([cell_id]))
        if not cell.annotations.live:
            return self._runs.start_cell(cell_id)
        return self._runs.start_custom(cell_id, lambda: self._run_live(cell_id))

    def send_comm(self, message: CommSendPayload) -> None:
        """Pass a message from a page's ipywidget to the kernel. Without a kernel it is dropped."""
        if not isinstance(message.content.get("comm_id"), str):
            raise SessionError("a comm message needs content.comm_id")
        try:
            buffers = [base64.b64decode(each, validate=True) for each in message.buffers]
        except ValueError:
            raise SessionError("buffers must be base64") from None
        for kernel in self._runner.kernels:  # Each ignores the widgets that it does not know.
            self._runs.check_allowed()  # A widget's callbacks are the notebook's code.
            kernel.send_comm(message.msg_type, message.content, message.metadata, buffers)

    async def _run_live(self, cell_id: str) -> Results:
        """Run in rounds: each may show a costly cell to be unaffected, unblocking those below."""
        runner, run = self._runner, self._runs.current
        results = await runner.run(cell_id)
        while run and not run.cancelled and (due := self._due(cell_id, results)):
            results |= await runner.run_all(only=due)
            if due.isdisjoint(results):
                break
        return results

    def _due(self, cell_id: str, done: Results) -> set[str]:
        """The dependants that are not ready, and that no costly or failed cell must run for."""
        runner = self._runner
        failed = {other for other, result in done.items() if result.outcome != "ok"}
        return {
            other
            for other in runner.descendants(cell_id)
            if other not in done
            and runner.state(other).status != "ready"
            and all(self._is_cheap(each) and each not in failed for each in runner.plan(other))
        }

    def _is_cheap(self, cell_id: str) -> bool:
        """A cell that has never run counts as cheap. A prompt never does, as it costs money."""
        cell, last = self._document.notebook.cell(cell_id), self._runner.last_success(cell_id)
        notes, mounts = cell.annotations, self._document.notebook.settings(cell).mounts
        writes_outside = (notes.sql and notes.sql.write) or any(m.mode == "rw" for m in mounts)
        if cell.language == "prompt" or writes_outside:
            return False
        return last is None or last.duration_ms < _CHEAP_MS


def _accepted(cell: Cell, values: Mapping[str, Any]) -> dict[str, Any]:
    if cell.language != LANGUAGE:
        raise SessionError("this is not a widget cell", cell.id)
    controls, accepted = widget.read_controls(cell.source)[0], {}
    for name, value in values.items():
        if name not in controls:
            raise SessionError(f"this cell has no control named {name[:100]!r}", cell.id)
        try:
            accepted[name] = controls[name].accept(value)
        except ValueError as error:
            raise SessionError(f"{name} {error}", cell.id) from None
    return accepted
