"""The operations on a notebook's earlier results, for commands, routes and tools alike."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from strata.cache.history import Entry, ResultRecord
from strata.notebook.errors import NotFound, choices
from strata.notebook.protocol.result_history import (
    CellResultsReply,
    ComparisonQuery,
    ComparisonReply,
    NotebookResultsReply,
    ResultEntry,
)
from strata.session.result_history.causes import CauseFinder
from strata.session.result_history.comparison import Comparison, Side
from strata.session.result_history.log import HistoryReader
from strata.session.result_history.summaries import charted, entry_view, shown_number
from strata.session.session import Session
from strata.session.tables.lookup import in_thread

_WHY_MISSING = {
    "evicted": "was evicted from the store",
    "private": "showed a secret and was never stored",
}

Answer = TypeVar("Answer")


class _Reader:
    """One request's view of the history. `current` has the id of what each cell shows."""

    def __init__(
        self, log: HistoryReader, titles: dict[str, str], current: dict[str, str], may_run: bool
    ) -> None:
        self._log, self._titles, self._current = log, titles, current
        self._causes = CauseFinder(log, titles, shows_modules=may_run)

    def results(self, cell: str, limit: int, with_causes: bool) -> CellResultsReply:
        entries = self._log.entries(cell)
        places = reversed(range(len(entries))[-limit:])
        results = [self._view(entries, place, with_causes) for place in places]
        names = charted(results)
        return CellResultsReply(
            cell_id=cell,
            title=self._titles[cell],
            total=len(entries),
            charted=names,
            shown_number=shown_number(entries[-1].record, names) if entries else None,
            results=results,
        )

    def pair(self, cell: str, query: ComparisonQuery) -> tuple[ComparisonReply, Side, Side]:
        """A reply that has yet to get its differences, and the two results."""
        log, entries = self._log, self._log.entries(cell)
        if not entries:
            raise NotFound(f"cell {cell} has no results yet; run it first")
        second = log.find(cell, query.after) if query.after else len(entries) - 1
        first = log.find(cell, query.before) if query.before else second - 1
        if first < 0:
            known = f"its results are 1 to {len(entries)}" if entries[1:] else "it has only 1"
            raise NotFound(f"cell {cell} has no result before the first; {known}")
        old, new = (Side(entries[at].record, log.trace(entries[at])) for at in (first, second))
        views, notes = [self._view(entries, at) for at in (first, second)], []
        for side, view in zip((old, new), views, strict=True):
            if side.trace is None:
                view.state = "evicted" if view.state == "stored" else view.state
                why = _WHY_MISSING[view.state]
                notes.append(f"Result {view.number} {why}, so only summaries are compared.")
        reply = ComparisonReply(
            cell_id=cell,
            title=self._titles[cell],
            before=views[0],
            after=views[1],
            causes=self._causes.between(old.record, new.record),
            differences=[],
            unchanged=[],
            notes=notes,
        )
        return reply, old, new

    def _view(self, entries: list[Entry], place: int, with_causes: bool = True) -> ResultEntry:
        record, causes = entries[place].record, []
        if place and with_causes:
            causes = self._causes.between(entries[place - 1].record, record)
        return entry_view(entries, place, causes, self._current.get(record.cell))


class ResultHistory:
    """A session's earlier results. A cell is given by its id, its name or a variable of its own.

    A caller who may not run code has no other way to read local modules, and gets none here.
    """

    def __init__(self, session: Session, may_run: bool = True) -> None:
        self._session, self._may_run = session, may_run

    async def of_notebook(self, limit: int, with_causes: bool = True) -> NotebookResultsReply:
        cells = list(self._session.runner.stored_runs.source_hashes())
        found = await self._read(
            cells, lambda reader: [reader.results(c, limit, with_causes) for c in cells]
        )
        return NotebookResultsReply(cells=[each for each in found if each.total])

    async def of_cell(self, name: str, limit: int, with_causes: bool = True) -> CellResultsReply:
        cell = self._find_cell(name)
        return await self._read([cell], lambda reader: reader.results(cell, limit, with_causes))

    async def compare(self, name: str, query: ComparisonQuery) -> ComparisonReply:
        cell, session = self._find_cell(name), self._session
        reply, old, new = await self._read([cell], lambda reader: reader.pair(cell, query))
        comparison = Comparison(session, old, new, query, self._may_run)
        await comparison.run()
        reply.differences, reply.unchanged = comparison.differences, comparison.unchanged
        reply.notes += map(session.runner.redactor.text, comparison.notes)
        return reply

    async def _read(self, cells: list[str], read: Callable[[_Reader], Answer]) -> Answer:
        session, runner = self._session, self._session.runner
        await runner.save_history()
        session.document.check_open()
        notebook, redactor = session.notebook, runner.redactor
        titles = {cell.id: cell.annotations.name or cell.id for cell in notebook.cells}
        sources = {
            each: notebook.cell(c).source for c, each in runner.stored_runs.source_hashes().items()
        }
        shown = {
            c: trace
            for c in cells
            if (trace := runner.stored_runs.ready_run(c) or runner.stored_runs.last_success(c))
        }

        def work() -> Answer:
            current = {cell: ResultRecord.of(trace).id for cell, trace in shown.items()}
            with closing(
                HistoryReader(session.path, redactor, sources, session.others.named)
            ) as log:
                return read(_Reader(log, titles, current, self._may_run))

        return await in_thread(work)

    def _find_cell(self, name: str) -> str:
        session = self._session
        if name not in session.notebook.positions:
            session.document.reload()
        cells = session.notebook.cells
        if name in session.notebook.positions:
            return name
        defines = {cell.id: session.runner.state(cell.id).defines for cell in cells}
        named = [cell.id for cell in cells if name == cell.annotations.name]
        if found := named or [cell for cell, variables in defines.items() if name in variables]:
            return found[-1]
        labels = {c.id: c.annotations.name or ", ".join(defines[c.id][:3]) for c in cells}
        known = [f"{cell} ({label})" if label else cell for cell, label in labels.items()]
        raise NotFound(f"no cell has the id, name or variable {name!r}; {choices(name, known)}")
