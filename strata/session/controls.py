"""The values that users give the controls of widget cells, and the runs that follow from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from strata.kernels.requests import OnInput
from strata.languages import widget
from strata.notebook.document import Cell
from strata.notebook.secrets import is_secret_input
from strata.scheduler.runner import Results, Runner
from strata.session.errors import SessionError
from strata.session.event_bus import EventBus
from strata.session.events import GraphChanged
from strata.session.open_document import OpenDocument
from strata.session.runs import Run, RunManager
from strata.session.runtime_notes import RuntimeNotes

LANGUAGE = "widget"
_TABLE = "widget_values"
_CHEAP_MS = 2000


class WidgetControls(Struct, eq=False):
    """The values of widget cells' controls. All but secrets survive a reopen, for any run."""

    _document: OpenDocument
    _runner: Runner
    _events: EventBus
    _notes: RuntimeNotes
    _runs: RunManager
    _chosen: dict[str, dict[str, Any]] = {}  # By cell.

    def __post_init__(self) -> None:
        noted = self._notes.table(_TABLE).items()
        self._chosen = {cell_id: values for cell_id, values in noted if isinstance(values, dict)}
        if self._chosen:
            for cell_id in self._chosen.keys() & self._document.notebook.positions:
                self._add_secrets(self._document.notebook.cell(cell_id))
            self._runner.choose(self._chosen)
        self._runner.known_secrets.listeners.append(self.save)

    def chosen(self, cell: Cell) -> Mapping[str, Any]:
        return self._chosen.get(cell.id, {})

    def save(self) -> None:
        """Note the values, and take back any that has turned out to be a secret."""
        cells = self._document.notebook
        for cell_id, values in self._chosen.items():
            texts = self._texts(cells.cell(cell_id)) if cell_id in cells.positions else {}
            storable = self._runner.known_secrets.storable(values).items()
            kept = {n: v for n, v in storable if not (n in texts and is_secret_input(n, v))}
            self._notes.set(_TABLE, cell_id, kept)

    def update(
        self,
        cell_id: str,
        values: Mapping[str, Any],
        interactive: bool = False,
        from_app: bool = False,
    ) -> Run:
        """Store values and run the cell, and if it is `@live` its cheap dependants too.

        In the app view any cell's dependants follow, if they are known to have no side effects.
        """
        self._runs.prepare(cell_id)
        cell = self._document.notebook.cell(cell_id)
        chosen = self._chosen[cell_id] = {**self.chosen(cell), **_accepted(cell, values)}
        self._add_secrets(cell)
        self.save()
        self._runner.choose({cell_id: chosen})
        self._events.emit(GraphChanged([cell_id]))
        if not (cell.annotations.live or from_app):
            return self._runs.start_cell(cell_id)
        on_input = self._runs.request_input_from_app if interactive else None
        may_follow = self._is_cheap if cell.annotations.live else self._is_harmless
        work = partial(self._run_live, cell_id, may_follow, on_input)
        return self._runs.start_custom(cell_id, work)

    def _add_secrets(self, cell: Cell) -> None:
        self._runner.known_secrets.add_typed(self._texts(cell))

    def _texts(self, cell: Cell) -> dict[str, str]:
        """What was typed into a cell's controls. A dropdown's options are in its source anyway."""
        texts = {name: each for name, each in self.chosen(cell).items() if isinstance(each, str)}
        controls = widget.read_controls(cell.source)[0] if texts else {}
        return {n: t for n, t in texts.items() if n in controls and controls[n].kind == "text"}

    async def _run_live(
        self, cell_id: str, may_follow: Callable[[str], bool], on_input: OnInput | None
    ) -> Results:
        """Run in rounds: each may show a costly cell to be unaffected, unblocking those below."""
        runner, run = self._runner, self._runs.current
        results = await runner.run(cell_id)
        while run and not run.cancelled and (due := self._due(cell_id, results, may_follow)):
            results |= await runner.run_all(only=due, on_input=on_input)
            if due.isdisjoint(results):
                break
        return results

    def _due(self, cell_id: str, done: Results, may_follow: Callable[[str], bool]) -> set[str]:
        """The dependants that are not ready, and that no costly or failed cell must run for."""
        runner = self._runner
        failed = {other for other, result in done.items() if result.outcome != "ok"}
        return {
            other
            for other in runner.planner.descendants(cell_id)
            if other not in done
            and runner.state(other).status != "ready"
            and all(may_follow(each) and each not in failed for each in runner.planner.plan(other))
        }

    def _is_harmless(self, cell_id: str) -> bool:
        last = self._runner.stored_runs.last_success(cell_id)
        return last is not None and not last.has_side_effects and self._is_cheap(cell_id)

    def _is_cheap(self, cell_id: str) -> bool:
        """A cell that has never run counts as cheap. A prompt never does, as it costs money."""
        cell, last = (
            self._document.notebook.cell(cell_id),
            self._runner.stored_runs.last_success(cell_id),
        )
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
