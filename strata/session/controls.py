"""The values that users give the controls of widget cells, and the runs that follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from strata.languages import widget
from strata.notebook.document import Cell
from strata.session.errors import SessionError
from strata.session.events import GraphChanged

if TYPE_CHECKING:
    from strata.session.runs import Results, Run
    from strata.session.session import Session

LANGUAGE = "widget"
_TABLE = "widget_values"
_CHEAP_MS = 2000


class Controls:
    """The values are runtime state, so they last over a reopen and `strata run` uses them."""

    def __init__(self, session: Session) -> None:
        self._session = session
        noted = session.memory.table(_TABLE).items()
        if chosen := {cell_id: values for cell_id, values in noted if isinstance(values, dict)}:
            session.runner.choose(chosen)

    def chosen(self, cell: Cell) -> Mapping[str, Any]:
        values = self._session.memory.recall(_TABLE, cell.id)
        return values if isinstance(values, dict) else {}

    def update(self, cell_id: str, values: Mapping[str, Any]) -> Run:
        """Store values and run the cell, and if it is `@live` its cheap dependants too."""
        session = self._session
        session.runs.admit(cell_id)
        cell = session.notebook.cell(cell_id)
        chosen = {**self.chosen(cell), **_accepted(cell, values)}
        session.memory.note(_TABLE, cell_id, chosen)
        session.runner.choose({cell_id: chosen})
        session.emit(GraphChanged([cell_id]))
        if not cell.annotations.live:
            return session.runs.start_cell(cell_id)
        return session.runs.start_with(cell_id, lambda: self._run_live(cell_id))

    async def _run_live(self, cell_id: str) -> Results:
        """Each round may show a costly cell to be unaffected, which frees those below it."""
        runner, run = self._session.runner, self._session.runs.current
        results = await runner.run(cell_id)
        while run and not run.cancelled and (due := self._due(cell_id, results)):
            results |= await runner.run_all(only=due)
            if due.isdisjoint(results):
                break
        return results

    def _due(self, cell_id: str, done: Results) -> set[str]:
        """The dependants that are not ready, and that no costly or failed cell must run for."""
        runner = self._session.runner
        failed = {other for other, result in done.items() if result.outcome != "ok"}
        return {
            other
            for other in runner.descendants(cell_id)
            if other not in done
            and runner.state(other).status != "ready"
            and all(self._is_cheap(each) and each not in failed for each in runner.plan(other))
        }

    def _is_cheap(self, cell_id: str) -> bool:
        """Python that has not run yet gets the benefit of the doubt. A model's time is paid for."""
        cell, last = (
            self._session.notebook.cell(cell_id),
            self._session.runner.last_success(cell_id),
        )
        notes, mounts = cell.annotations, self._session.notebook.settings(cell).mounts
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
