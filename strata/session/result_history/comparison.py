"""How two results of a cell differ. The server unpickles nothing: a scratch kernel loads values."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from strata.cache.history import ResultRecord, Variable
from strata.cache.trace import Trace
from strata.environments.environment import SyncError
from strata.notebook.errors import InvalidEdit, NotFound
from strata.notebook.protocol.result_history import (
    ComparisonQuery,
    PictureBundle,
    TableDifference,
    ValueDifference,
)
from strata.scheduler.scratch import ScratchFailed, ScratchKernel
from strata.session.errors import SessionError
from strata.session.result_history import outputs
from strata.session.result_history.outputs import Display, Part, text_difference
from strata.session.result_history.summaries import described, number_of
from strata.session.session import Session
from strata.session.tables.lookup import TableLookup, in_thread
from strata.wording import plural

_MOST_DISPLAYS = 50
_MOST_LOADED = 30
_MOST_NAMED_COLUMNS = 8
_SCALARS = ("bool", "NoneType", "date", "datetime", "Timestamp", "module", "function", "type")
_CANNOT_LOAD = (NotFound, SessionError, ScratchFailed, SyncError, OSError)


class _NotATable(NotFound):
    """The error for a stored value that turns out not to be a table."""


class Side(Struct, frozen=True):
    """One of the two results. Without its trace, only its record's summaries are known."""

    record: ResultRecord
    trace: Trace | None


class Comparison:
    """The comparison of two results, whose findings collect in its three lists.

    Unless `may_run`, values other than tables are compared by their summaries, as the `repr` of
    an object may show more than a reader is given elsewhere.
    """

    def __init__(
        self, session: Session, old: Side, new: Side, query: ComparisonQuery, may_run: bool
    ) -> None:
        self._session, self._old, self._new = session, old, new
        self._cell, self._redactor = new.record.cell, session.runner.redactor
        self._key = [name.strip() for name in (query.key or "").split(",") if name.strip()]
        self._rows, self._may_run = query.rows, may_run
        self._scratch: ScratchKernel = session.runner.kernels.scratch(
            self._cell
        )  # Started only if used.
        self._loaded = 0
        self._key_problems: list[str] = []
        self._has_used_key = False
        self.differences: list[ValueDifference] = []
        self.unchanged: list[str] = []
        self.notes: list[str] = []

    async def run(self) -> None:
        async with self._scratch:
            await self._compare_outputs()
            before, after = self._old.record.variables, self._new.record.variables
            for name in after | before:
                old, new = before.get(name), after.get(name)
                is_same = old and new and old.hash == new.hash
                if not (is_same and new and new.type == "module"):
                    self._add(name, None if is_same else await self._variable(name, old, new))
        self._compare_files()
        self.differences.sort(key=lambda each: each.kind != "number")
        if self._key_problems and not self._has_used_key:
            raise InvalidEdit(self._redactor.text(self._key_problems[0]))
        self.notes += (f"The key was not used for {each}." for each in self._key_problems)

    def _add(self, name: str, difference: ValueDifference | None) -> None:
        if difference:
            self.differences.append(difference)
        else:
            self.unchanged.append(name)

    def _compare_files(self) -> None:
        """The store has their hashes, and not their content."""
        old, new = self._old.record.written, self._new.record.written
        for path in new | old:
            what = "written with other content" if old.get(path) else "newly written"
            summary = what if new.get(path) else "no longer written"
            self._add(
                path, None if old.get(path) == new.get(path) else _other(path, "file", summary)
            )

    async def _compare_outputs(self) -> None:
        traces = self._old.trace, self._new.trace
        if not (traces[0] and traces[1]):
            old, new = self._old.record, self._new.record
            if old.shown != new.shown:
                found = text_difference("output", "display", old.shown or None, new.shown or None)
                self.differences.append(found)
            elif old.outputs != new.outputs:
                self.differences.append(_other("output", "display", "changed"))
            return
        before, after = [await in_thread(self._redactor.outputs, t.outputs) for t in traces if t]
        for stream in ("stdout", "stderr"):
            texts = [outputs.console_of(each, stream) for each in (before, after)]
            if texts[0] != texts[1]:
                self._add(stream, await in_thread(text_difference, stream, "console", *texts))
            elif texts[0]:
                self.unchanged.append(stream)
        displays = [await in_thread(outputs.displays_of, each) for each in (before, after)]
        if all(displays) and self._shows_a_variable(displays[0][-1], displays[1][-1]):
            del displays[0][-1], displays[1][-1]
        for first, second in outputs.paired(*displays):
            if len(self.differences) >= _MOST_DISPLAYS:
                self.notes.append(f"Only the first {_MOST_DISPLAYS} changed outputs are listed.")
                break
            name = next(each.name for each in (second, first) if each)
            is_same = first and second and first.hash == second.hash
            self._add(name, None if is_same else await self._display(first, second))

    def _shows_a_variable(self, *last: Display) -> bool:
        """Whether both end by showing the same number or table that they wrote."""
        names = set()
        for side, display in zip((self._old, self._new), last, strict=True):
            names.add(name := (side.record.text or "").rstrip().rpartition("\n")[2])
            if not (variable := side.record.variables.get(name)):
                return False
            is_stored = side.trace and name in side.trace.stored_variables
            is_table = variable.is_table and is_stored and display.kind == "table"
            if not is_table and number_of(variable) is None:
                return False
        return len(names) == 1

    async def _display(self, old: Display | None, new: Display | None) -> ValueDifference | None:
        if old and new and new.kind == "table":
            try:
                if not (old.handle and new.handle):
                    raise NotFound("it was not stored")
                return await self._tables(new.name, "display", (old.handle, new.handle))
            except _CANNOT_LOAD as error:
                self.notes.append(f"Only the preview of the {new.name} was compared: {error}.")
        return await in_thread(outputs.display_difference, old, new)

    async def _variable(
        self, name: str, old: Variable | None, new: Variable | None
    ) -> ValueDifference | None:
        before, after = (described(each) if each else None for each in (old, new))
        traces = self._old.trace, self._new.trace
        if old and new and all(traces) and not (_is_whole(old) and _is_whole(new)):
            try:
                if not all(each and name in each.stored_variables for each in traces):
                    raise NotFound("its value was not stored")
                if (loaded := self._loaded) >= _MOST_LOADED:
                    raise NotFound(f"only {loaded} values are loaded")
                self._loaded += 1
                if all(each.is_table or not each.type for each in (old, new)):  # Or not known.
                    with suppress(_NotATable):
                        return await self._tables(name, "variable", (old.hash, new.hash))
                if not self._may_run:
                    raise NotFound("loading it takes the right to run cells")
                return await self._values(name)
            except _CANNOT_LOAD as error:
                self.notes.append(f"Only the summary of {name} was compared: {error}.")
        if old and new and before == after:
            return _other(name, "variable", f"changed: {after}")
        return text_difference(name, "variable", before, after)

    async def _tables(self, name: str, part: Part, ids: Sequence[str]) -> ValueDifference | None:
        lookup, variable = self._session.feature(TableLookup), name if part == "variable" else None
        tables = []
        for trace, value in zip((self._old.trace, self._new.trace), ids, strict=True):
            assert trace is not None
            tables.append(await lookup.of_run(trace, value, variable, self._scratch))
        if not all(tables):
            raise _NotATable("it is not a table")
        module = await in_thread(importlib.import_module, "strata.session.tables.differences")
        try:
            table = await in_thread(module.compare_tables, *tables, self._key, self._rows)
            self._has_used_key = True
        except InvalidEdit as error:  # Another of the cell's tables may have those columns.
            if not self._key:
                raise
            self._key_problems.append(f"{name}: {error.message}")
            table = await in_thread(module.compare_tables, *tables, (), self._rows)
        table = TableDifference.model_validate(self._masked(table.model_dump()))
        if not (summary := _table_summary(table)):
            return None
        return ValueDifference(name=name, part=part, kind="table", summary=summary, table=table)

    def _masked(self, table: dict[str, Any]) -> dict[str, Any]:
        """A secret that is a plain word must not replace one of the model's own words."""
        rows = [self._redactor.data(row) | {"kind": row["kind"]} for row in table.pop("rows")]
        return self._redactor.settings(table) | {"rows": rows}

    async def _values(self, name: str) -> ValueDifference | None:
        session, scratch = self._session, self._scratch
        session.runs.check_allowed(self._cell)
        session.environment.check_usable()
        found: dict[str, Any] = {}
        for side, step in ((self._old, "remember"), (self._new, "compare")):
            assert side.trace is not None
            if not await scratch.arrange_stored(self._cell, side.trace, name):
                raise NotFound("its value can no longer be loaded")
            timeout = session.options.default_timeout
            found = await scratch.call(f"inspection.comparing.{step}", timeout, variable=name)
        if pictures := found.get("pictures"):
            old, new = (PictureBundle(data={"image/png": each}, metadata={}) for each in pictures)
            update = {"kind": "picture", "picture_before": old, "picture_after": new}
            return (
                None
                if old == new
                else _other(name, "variable", "changed").model_copy(update=update)
            )
        return await in_thread(self._loaded_difference, name, found)

    def _loaded_difference(self, name: str, found: dict[str, Any]) -> ValueDifference | None:
        before, after = (outputs.without_addresses(self._redactor.text(t)) for t in found["texts"])
        if found.get("is_cut"):
            self.notes.append(f"Only the start of {name} was compared.")
        if before == after:
            summary = "changed, in a way that its text does not show"
            return None if "elements" in found else _other(name, "variable", summary)
        difference = text_difference(name, "variable", before, after)
        if (elements := found.get("elements")) and elements[0]:
            difference.summary = f"{elements[0]:,} of {plural(elements[1], 'element')} changed"
            if found["largest"]:
                difference.summary += f", by at most {found['largest']:.6g}"
        return difference


def _is_whole(variable: Variable) -> bool:
    """Whether its summary says all that loading it would."""
    is_short_text = (
        variable.type == "str" and "…" not in variable.text and "\\n" not in variable.text
    )
    return is_short_text or variable.type in _SCALARS or number_of(variable) is not None


def _other(name: str, part: Part, summary: str) -> ValueDifference:
    return ValueDifference(name=name, part=part, kind="other", summary=summary)


def _table_summary(table: TableDifference) -> str:
    """Empty if nothing differs."""
    if table.reordered:
        return "the same values in another order"
    rows = {"changed": table.changed_rows, "added": table.added_rows, "removed": table.removed_rows}
    parts = [f"{plural(number, 'row')} {verb}" for verb, number in rows.items() if number]
    retyped = [each.name for each in table.changed_columns if each.type_before != each.type_after]
    for verb, names in (
        ("added", table.added_columns),
        ("removed", table.removed_columns),
        ("of another type", retyped),
    ):
        if names:
            listed = names[:_MOST_NAMED_COLUMNS] + ["…"] * (len(names) > _MOST_NAMED_COLUMNS)
            parts.append(f"{plural(len(names), 'column')} {verb} ({', '.join(listed)})")
    return ", ".join(parts)
