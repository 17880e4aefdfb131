"""Which rows of a table, and in what order, worked out by DuckDB.

No text of a user's is ever part of a statement: columns go by number and values are parameters.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from strata.notebook.errors import InvalidEdit
from strata.notebook.rest_requests import TableFilter
from strata.session.tables.columns import Column

_BATCH_ROWS = 122_880  # DuckDB gives each thread one batch at a time.
_SAMPLE_STEP = 997
_COMPARISONS = {"eq": "=", "ne": "<>", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}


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
    """Those of `rows`, the numbers of all, that pass every filter and contain the search text."""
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


def ordered(
    key: pa.Array, rows: pa.Array, descending: bool, first: int = 0, last: int = 0
) -> pa.Array:
    """`rows` by their keys: all of them, or the `first` or `last` few.

    Nulls come last, and rows with equal keys keep their order, so pages never overlap.
    """
    query, backwards = _Query(), bool(last)
    by, row = query.array(key), query.array(rows)
    order = f"{by} {'desc' if descending != backwards else 'asc'}"
    order += f" nulls first, {row} desc" if backwards else f" nulls last, {row}"
    limit = f"limit {int(first or last)}" if first or last else ""
    wheres = [""]
    if (bound := _bound(key, descending != backwards, first or last)) is not None:
        near = f"{by} {'>=' if descending != backwards else '<='} {int(bound)}"
        wheres.insert(0, f"where {near} or {by} is null" if backwards else f"where {near}")
    for where in wheres:
        found = query.column(f"select {row} from t {where} order by {order} {limit}")
        if len(found) == (first or last):
            break
    return found[::-1] if backwards else found


def _bound(key: pa.Array, largest: bool, count: int) -> int | None:
    """A key that a sample shows to be passed by some more than `count` rows.

    Without it, rows that are in the opposite order already all go through DuckDB's heap.
    """
    if not count or not pa.types.is_integer(key.type) or len(key) < 10 * _BATCH_ROWS:
        return None
    sample = key.take(pa.arange(0, len(key), _SAMPLE_STEP)).drop_null()
    sample = sample.sort("descending" if largest else "ascending")
    position = 2 * count // _SAMPLE_STEP + 10
    return sample[position].as_py() if position < len(sample) else None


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
    """Whatever the case."""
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
