"""A cell's results, and the comparison of two, as text for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from strata.cli.outcome import coloured, columns
from strata.notebook.protocol.result_history import (
    CellResultsReply,
    ComparisonReply,
    ResultCause,
    ResultEntry,
    RowDifference,
    TableDifference,
)
from strata.wording import plural

SIGNS = {"changed": "~", "removed": "-", "added": "+"}

_BARS = "▁▂▃▄▅▆▇█"
_MOST_CHARTS = 3
_MOST_LISTED_DIFF_LINES = 12
_MOST_COLUMNS = 8
_MOST_UNCHANGED = 12
_LONGEST_SUMMARY = 70
_LONGEST_VALUE = 30
_COLOURS = {"+": "green", "-": "red", "@": "dim"}
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def history(cells: Sequence[CellResultsReply], with_diffs: bool) -> Iterator[str]:
    if not any(cell.total for cell in cells):
        yield "There are no results yet."
        return
    for number, cell in enumerate(cells):
        yield from [""] * bool(number)
        shown = f", the last {len(cell.results)} shown" if len(cell.results) < cell.total else ""
        yield _safe(f"{title_of(cell)}: {plural(cell.total, 'result')}{shown}")
        yield from columns(_chart(cell, name) for name in cell.charted[:_MOST_CHARTS])
        rows = columns(_row(each) for each in cell.results)
        for result, row in zip(cell.results, rows, strict=True):
            yield row
            for cause in result.causes:
                yield from _cause(cause, " " * 6, _MOST_LISTED_DIFF_LINES if with_diffs else 0)


def comparison(reply: ComparisonReply, written_to: str | None) -> Iterator[str]:
    yield _safe(title_of(reply))
    yield from columns(_row(each) for each in (reply.before, reply.after))
    if reply.causes:
        yield from ("", "Why")
        yield from (line for cause in reply.causes for line in _cause(cause, "  ", None))
    yield from ("", "What differs" if reply.differences else "Nothing differs.")
    for each in reply.differences:
        yield _safe(f"  {each.name}: {each.summary}")
        yield from _diff(
            each.diff[: _MOST_LISTED_DIFF_LINES if each.kind == "chart" else None], "    "
        )
        yield from (f"    {line}" for line in (_table(each.table) if each.table else ()))
    footer = [unchanged_line(reply), *reply.notes]
    if written_to:
        footer.append(f"Wrote {written_to}.")
    elif any(each.kind == "picture" for each in reply.differences):
        footer.append("To see the pictures side by side, add --out FILE.html.")
    if footer := list(filter(None, footer)):
        yield from ("", *map(_safe, footer))


def title_of(reply: CellResultsReply | ComparisonReply) -> str:
    named = f" ({reply.title})" if reply.title != reply.cell_id else ""
    return f"Cell {reply.cell_id}{named}"


def unchanged_line(reply: ComparisonReply) -> str:
    names = reply.unchanged[:_MOST_UNCHANGED] + ["…"] * (len(reply.unchanged) > _MOST_UNCHANGED)
    return f"Unchanged: {', '.join(names)}" if names else ""


def facts(result: ResultEntry) -> tuple[str, str, str, str]:
    """Its number, time, commit and parameters."""
    commit = (result.commit or "")[:7] + (" dirty" if result.dirty else "")
    parameters = " ".join(f"{name}={text}" for name, text in (result.parameters or {}).items())
    return f"#{result.number}", f"{result.created_at.astimezone():%F %T}", commit, parameters


def table_facts(table: TableDifference) -> Iterator[str]:
    how = ", ".join(table.key) or table.matched_by
    yield f"{table.rows_before:,} → {plural(table.rows_after, 'row')}, matched by {how}"
    for each in table.changed_columns:
        parts = [f"{plural(each.changed_rows, 'value')} changed"] if each.changed_rows else []
        if each.largest_change:
            parts.append(f"by at most {each.largest_change:.6g}")
        if each.type_before != each.type_after:
            parts.append(f"{each.type_before} → {each.type_after}")
        yield f"{each.name}: {', '.join(parts)}"


def rows_left_out(table: TableDifference) -> int:
    return table.changed_rows + table.added_rows + table.removed_rows - len(table.rows)


def value_text(value: Any) -> str:
    return "null" if value is None else str(value)


def _row(result: ResultEntry) -> list[str]:
    marks = {
        "current": result.current,
        "same as before": result.same_as_previous,
        "partial": result.partial,
        "evicted": result.state == "evicted",
        "not stored": result.state == "private",
    }
    marked = ", ".join(mark for mark, holds in marks.items() if holds)
    summary = _cut(result.summary, _LONGEST_SUMMARY)
    return ["", *map(_safe, (*facts(result), summary)), marked and f"({marked})"]


def _chart(cell: CellResultsReply, name: str) -> tuple[str, ...]:
    numbers = [each.numbers[name] for each in reversed(cell.results) if name in each.numbers]
    least, most = min(numbers) / 2, max(numbers) / 2  # Halved, so that the range is finite.
    heights = ((each / 2 - least) / (most - least) if most > least else 0.5 for each in numbers)
    bars = "".join(_BARS[round(each * (len(_BARS) - 1))] for each in heights)
    return "", _safe(name), bars, f"{numbers[0]:.6g} → {numbers[-1]:.6g}"


def _cause(cause: ResultCause, indent: str, most_lines: int | None) -> Iterator[str]:
    yield indent + _safe(cause.message)
    yield from _diff(cause.diff[:most_lines], f"{indent}  ")
    if most_lines and (extra := len(cause.diff) - most_lines) > 0:
        yield f"{indent}  [{plural(extra, 'more line')}]"


def _diff(lines: Iterable[str], indent: str) -> Iterator[str]:
    for line in map(_safe, lines):
        yield indent + (coloured(line, _COLOURS[line[0]]) if line[:1] in _COLOURS else line)


def _table(table: TableDifference) -> Iterator[str]:
    yield from map(_safe, table_facts(table))
    if not table.rows:
        return
    changed = {place for row in table.rows for place in row.changed}
    telling = sorted(range(len(table.shown_columns)), key=lambda place: place not in changed)
    places = sorted(telling[:_MOST_COLUMNS])
    heading = ["", ", ".join(table.key) or "row", *(table.shown_columns[at] for at in places)]
    rows = ([SIGNS[r.kind], r.label, *(_value(r, at) for at in places)] for r in table.rows)
    yield from _diff(columns(list(map(_safe, each)) for each in (heading, *rows)), "")
    if extra := rows_left_out(table):
        yield f"[{plural(extra, 'more row')}; see --rows]"


def _value(row: RowDifference, place: int) -> str:
    sides = [each for each in (row.before, row.after) if each is not None]
    texts = [_cut(value_text(each[place]), _LONGEST_VALUE) for each in sides]
    return " → ".join(texts) if place in row.changed else texts[-1]


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _safe(text: str) -> str:
    """A value's control characters must not act on the terminal."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)
