"""How a table is laid out for a reader: its row labels, its headings, and pandas' own texts."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypedDict

from strata_kernel import formats
from strata_kernel.previews import distinct_names, flat_frame, is_plain_index, table_cell

LAYOUT = b"strata.layout"  # In an Arrow file's metadata. See `inspection.tables`.
SHOWN_WHOLE = 60  # pandas shows this many rows whole, and so chooses their digits together.
DISPLAY_OPTIONS = {"precision": formats.PRECISION, "float_format": None, "chop_threshold": None}

_INDEX = "__index__"


class Heading(TypedDict):
    """One column as a reader sees it. `lines` has a line for each level of its label."""

    name: str
    lines: list[str]
    is_label: bool
    is_number: bool


def display_options() -> dict[str, Any]:
    """Those of pandas' options that decide digits and are not at their defaults."""
    pandas = sys.modules["pandas"]
    now = {key: pandas.get_option(f"display.{key}") for key in DISPLAY_OPTIONS}
    return {key: value for key, value in now.items() if value != DISPLAY_OPTIONS[key]}


def pandas_columns(value: Any) -> list[tuple[Heading, Any]]:
    """A frame's or series' row labels and columns, each as a series.

    They are those of `flat_frame`, after the plain integer index if that left one out.
    """
    flat, index = flat_frame(value), value.index
    names, columns = list(flat.columns), [series for _, series in flat.items()]
    if is_plain_index(index):
        names.insert(0, distinct_names([*names, _INDEX])[-1])
        columns.insert(0, index.to_series())
    lines = [[_name(name)] for name in index.names]
    if value.ndim == 1:
        lines.append([names[-1] if value.name is None else str(value.name)])
    else:
        levels = [value.columns.get_level_values(n) for n in range(value.columns.nlevels)]
        below = []
        if any(level.name is not None for level in levels):  # These go in the corner.
            below = [""] if any(name is not None for name in index.names) else []
            lines[-1] = [_name(level.name) for level in levels] + lines[-1] * len(below)
        lines += ([*parts, *below] for parts in zip(*map(pandas_texts, levels), strict=True))
    return [
        (
            Heading(name=name, lines=own, is_label=n < index.nlevels, is_number=_is_number(each)),
            each,
        )
        for n, (name, own, each) in enumerate(zip(names, lines, columns, strict=True))
    ]


def pandas_texts(column: Any) -> list[str]:
    """What pandas writes for the values of a series or an index."""
    # The public ways to reach this cut long text, or return one string for all the rows.
    from pandas.io.formats.format import format_array

    texts = format_array(column._values, None, justify="all")
    return [table_cell(str(text).strip()) for text in texts]


def pandas_rows(head: Any, count: int) -> dict[str, Any]:
    """The wire's `FormattedRows` for the first `count` rows of a short frame or series."""
    columns = pandas_columns(head)
    texts = [pandas_texts(series)[:count] for _, series in columns]
    return _formatted([heading for heading, _ in columns], texts)


def plain_rows(names: Sequence[str], columns: Sequence[list[Any]], count: int) -> dict[str, Any]:
    """The same for another library's table, given as lists of Python values."""
    headings = [
        Heading(name=name, lines=[name], is_label=False, is_number=_are_numbers(values))
        for name, values in zip(names, columns, strict=False)
    ]
    texts = [formats.column_texts(each, formats.kind_of(each), "null")[:count] for each in columns]
    return _formatted(headings, texts)


def _formatted(headings: list[Heading], texts: list[list[str]]) -> dict[str, Any]:
    return {"headings": headings, "rows": [list(row) for row in zip(*texts, strict=True)]}


def _name(name: object) -> str:
    return "" if name is None else str(name)


def _is_number(series: Any) -> bool:
    if series.dtype == object:
        return _are_numbers(series.iloc[:SHOWN_WHOLE].dropna().tolist())
    return series.dtype.kind in "iufc"


def _are_numbers(values: list[Any]) -> bool:
    kinds = {type(value) for value in values if value is not None}
    return bool(kinds) and kinds <= {int, float, Decimal}
