"""Which rows of a table, and in what order, worked out by DuckDB.

No text of a user's is ever part of a statement: columns go by number and values are parameters.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol.requests import TableFilter
from strata.session.tables.columns import Column

_BATCH_ROWS = 122_880  # DuckDB gives each thread one batch at a time.
_COMPARISONS = {"eq": "=", "ne": "<>", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_SAMPLE_STEP = 997


@cache
def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": "",
        }
    )
    database.execute("set enable_external_access = false; set lock_configuration = true")
    return database


class _Query:
    """A statement over a table `t`, which holds just the arrays that it names."""

    def __init__(self) -> None:
        self._arrays: dict[str, pa.Array] = {}
        self._parameters: list[object] = []

    def array(self, array: pa.Array) -> str:
        self._arrays[name := f"c{len(self._arrays)}"] = array
        return name

    def value(self, value: object) -> str:
        self._parameters.append(value)
        return f"${len(self._parameters)}"

    def column(self, statement: str) -> pa.Array:
        table = pa.table(self._arrays)
        with _database().cursor() as cursor:
            cursor.register("t", pa.Table.from_batches(table.to_batches(_BATCH_ROWS), table.schema))
            try:
                result = pa.table(cursor.sql(statement, params=self._parameters))
            except (duckdb.DataError, duckdb.OutOfMemoryException) as error:
                reason = str(error).partition("\n")[0]
                raise InvalidEdit(f"this view of the table cannot be made: {reason}") from None
        return result.column(0).combine_chunks()


def matching(
    columns: Mapping[str, Column], rows: pa.Array, filters: Sequence[TableFilter], search: str
) -> pa.Array:
    """The row numbers in `rows` that pass every filter and contain the search text."""
    query = _Query()
    conditions = [
        condition
        for each in filters
        if each.col in columns
        for condition in _conditions(query, columns[each.col], each)
    ]
    if search:
        found = [_contains(query, column, search) for column in columns.values()]
        conditions.append(_joined([each for each in found if each != "false"] or ["false"], "or"))
    if not conditions:
        return rows
    return query.column(f"select {query.array(rows)} from t where {_joined(conditions, 'and')}")


def ordered(key: pa.Array, rows: pa.Array, descending: bool) -> pa.Array:
    """`rows` by their keys. Nulls come last, and rows with equal keys keep their order."""
    query = _Query()
    by, row = query.array(key), query.array(rows)
    direction = "desc" if descending else "asc"
    return query.column(f"select {row} from t order by {by} {direction} nulls last, {row}")


def distinct(column: Column) -> int:
    query = _Query()
    return query.column(f"select count(distinct {query.array(column.sort_key)}) from t")[0].as_py()


def _conditions(query: _Query, column: Column, rule: TableFilter) -> list[str]:
    """A comparison with no value is one that is still being typed, and passes every row."""
    if rule.op in ("is_null", "not_null"):
        valid = query.array(column.values.is_valid())
        return [valid if rule.op == "not_null" else f"not {valid}"]
    if rule.op == "contains":
        return [] if rule.value in (None, "") else [_contains(query, column, str(rule.value))]
    bounds = (
        [("ge", rule.value), ("le", rule.value2)]
        if rule.op == "between"
        else [(rule.op, rule.value)]
    )
    return [
        f"{query.array(column.key)} {_COMPARISONS[op]} {query.value(_operand(column, value))}"
        for op, value in bounds
        if value is not None and (value != "" or (column.is_text and rule.op != "between"))
    ]


def _operand(column: Column, value: object) -> object:
    try:
        str(value).encode()
        return column.operand(value)
    except (ValueError, ArithmeticError):
        shown = ascii(str(value)[:100])
        raise InvalidEdit(f"{column.name} holds {column.type}, and {shown} is not one") from None


def _contains(query: _Query, column: Column, needle: str) -> str:
    """A condition that the column's text contains `needle`, ignoring case."""
    spelled = column.spelling(needle.encode(errors="replace").decode().lower())
    if spelled is None:
        return "false"
    text = column.text
    if pa.types.is_dictionary(text.type):  # Each category is looked at once.
        found = pc.match_substring(text.dictionary, spelled, ignore_case=True)
        return query.array(found.take(text.indices))
    name = f"{query.array(text)}::varchar"
    if spelled == spelled.upper():
        return f"contains({name}, {query.value(spelled)})"
    if re.search(r"[%_\\]", spelled) or not spelled.isascii():
        return f"contains(lower({name}), lower({query.value(needle)}))"
    return f"{name} ilike {query.value(f'%{spelled}%')}"


def _joined(conditions: Sequence[str], word: str) -> str:
    return "(" + f" {word} ".join(f"({each})" for each in conditions) + ")"


class SortedRange(Struct, frozen=True):
    """A part of a sorted order: the row positions from rank `first` onwards."""

    first: int
    positions: pa.Array

    def covers(self, start: int, end: int) -> bool:
        return self.first <= start and end <= self.first + len(self.positions)

    def between(self, start: int, end: int) -> pa.Array:
        return self.positions[start - self.first : end - self.first]


def sorted_range(key: pa.Array, descending: bool, start: int, end: int) -> SortedRange:
    """A part of `ordered`'s order that covers ranks `start` to `end`, without sorting the rest.

    A sorted sample gives a row a little before the range and one a little after it. Only the rows
    between those two are sorted.
    """
    sample = pa.arange(0, len(key), _SAMPLE_STEP)
    sample = ordered(key.take(sample), sample, descending)
    # Four standard deviations of a row's place in the sample, and some for the very ends.
    margin = 10 + int(4 * math.sqrt(start * (1 - start / len(key)) / _SAMPLE_STEP))
    low, high = start // _SAMPLE_STEP - margin, end // _SAMPLE_STEP + margin
    first, chosen = 0, None
    if high < len(sample):
        chosen = _before(key, descending, sample[high].as_py())
    if low > 0:
        passed = _before(key, descending, sample[low].as_py())
        first = passed.true_count
        chosen = pc.invert(passed) if chosen is None else pc.and_not(chosen, passed)
    if chosen is not None and first <= start and end <= first + chosen.true_count:
        positions = pc.indices_nonzero(chosen)
        return SortedRange(first, ordered(key.take(positions), positions, descending))
    # The key is short, or it repeats in step with the sample.
    return SortedRange(0, ordered(key, pa.arange(0, len(key)), descending))


def _before(key: pa.Array, descending: bool, position: int) -> pa.Array:
    """Whether each row is sorted before the one at `position`. Earlier rows win ties."""
    bound, above, below = key[position], key[:position], key[position:]
    if not bound.is_valid:
        return pa.concat_arrays([pa.repeat(True, position), below.is_valid()])
    or_equal, strictly = (pc.greater_equal, pc.greater) if descending else (pc.less_equal, pc.less)
    return pa.concat_arrays([or_equal(above, bound), strictly(below, bound)]).fill_null(False)
