"""A short description of each displayed value, sent as one more item of its MIME bundle."""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from IPython.core.formatters import DisplayFormatter

from strata_kernel import layouts, previews
from strata_kernel.common.records import VALUE_MIME, Group
from strata_kernel.common.variables import environment_secrets, is_secret_name
from strata_kernel.previews import distinct_names, flat_frame, is_a, table_cell

_PREVIEW_ROWS = 20
_PREVIEW_COLUMNS = 200
_NAMED_COLUMNS = 10_000
_DESCRIBED_VARIABLES = 50

Description = dict[str, Any]

store_table: Callable[[object, dict[str, Any]], str | None] = lambda *_: None  # noqa: E731
"""Stores a table and its display options, and returns a handle. A kernel sets the tracer's."""


class DescribingFormatter(DisplayFormatter):
    """IPython's display formatter, which also adds a `VALUE_MIME` item to each bundle."""

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        data, metadata = super().format(obj, include=include, exclude=exclude)
        if data and not include:
            with suppress(Exception):  # A description is never worth a failed cell.
                data = {**data, VALUE_MIME: describe_display(obj, data)}
        return data, metadata


def describe_display(value: Any, bundle: dict[str, Any]) -> Description:
    """Like `describe`, and a table also gets its first rows as they are to be shown."""
    description = describe(value, bundle)
    if "columns" in description:
        with suppress(Exception):  # Its raw preview is shown instead.
            description["formatted"] = _formatted_rows(value, description["columns"])
    return description


def describe_variables(groups: Iterable[Group], namespace: Mapping[str, Any]) -> Description:
    """Describe the public variables that a cell stored, but for any that would show a secret."""
    found = [
        (name, group)
        for group in groups
        if "stored" in group or "copied" in group
        for name in group["hashes"]
        if name in namespace and name[0] != "_"
    ]
    described = {}
    for name, group in found[:_DESCRIBED_VARIABLES]:
        # Drawing a table calls `str` on its items, which must not run the notebook's code unasked.
        with suppress(Exception):
            description = describe(namespace[name], {}, "code" not in group.get("traits", ()))
            if not _shows_a_secret(name, description["preview"]):
                described[name] = description
    return described


def _shows_a_secret(name: str, preview: Any) -> bool:
    """Catches secrets that the server cannot redact, such as those that a `.env` file set."""
    if isinstance(preview, str) and is_secret_name(name):
        return True
    if not isinstance(preview, (str, list, dict)):
        return False
    text = repr(preview)
    return any(repr(secret)[1:-1] in text for secret in environment_secrets())


def describe(value: Any, bundle: dict[str, Any], as_table: bool = True) -> Description:
    """The wire's `content_type` and `preview` for a value, at a cost independent of its size."""
    kind = type(value)
    with suppress(Exception):
        if as_table and (table := _describe_table(value)):
            return table
    if "image/png" in bundle:
        return {"content_type": "image/png", "preview": None}
    if "text/markdown" in bundle:
        return {"content_type": "text/markdown", "preview": None}
    if issubclass(kind, types.ModuleType):
        return {"content_type": "module/import", "preview": f"<module {value.__name__!r}>"}
    if issubclass(kind, (type, types.FunctionType)):
        word = "class" if issubclass(kind, type) else "function"
        return {"content_type": "module/cell", "preview": f"<{word} {value.__name__}>"}
    content_type = "module/cell-instance"
    if kind.__module__ != "__main__":
        content_type = "pickle/object"
        with suppress(previews.NotJson):
            return {"content_type": "json/object", "preview": previews.JsonPreview().of(value)}
    name = kind.__name__
    return {"content_type": content_type, "preview": f"<{name} object>", "type": name}


def _describe_table(value: Any) -> Description | None:
    rows: Iterable[Iterable[Any]]
    if is_a(value, "pandas", "DataFrame", "Series"):
        head = value.iloc[:_PREVIEW_ROWS]
        head = flat_frame(head.iloc[:, :_NAMED_COLUMNS] if head.ndim == 2 else head)
        columns = head.columns
        rows = zip(*(head.iloc[:, i] for i in range(len(columns))[:_PREVIEW_COLUMNS]), strict=True)
        options = layouts.display_options()
    elif found := _first_rows(value, _PREVIEW_ROWS):
        columns, rows, options = found[0], zip(*found[1], strict=True), {}
    else:
        return None
    handle = None
    with suppress(Exception):
        handle = store_table(value, options)
    return {
        "content_type": "arrow/ipc",
        "preview": [[table_cell(item) for item in row] for row in rows],
        "rows": len(value),
        "columns": distinct_names(itertools.islice(columns, _NAMED_COLUMNS)),
        "table": handle,
    }


def _formatted_rows(table: Any, names: list[str]) -> Description | None:
    count = layouts.SHOWN_WHOLE if len(table) <= layouts.SHOWN_WHOLE else _PREVIEW_ROWS
    if is_a(table, "pandas", "DataFrame", "Series"):
        head = table.iloc[:count, :_PREVIEW_COLUMNS] if table.ndim == 2 else table.iloc[:count]
        return layouts.pandas_rows(head, _PREVIEW_ROWS)
    found = _first_rows(table, count)
    return layouts.plain_rows(names, found[1], _PREVIEW_ROWS) if found else None


def _first_rows(value: Any, count: int) -> tuple[list[str], list[list[Any]]] | None:
    """A polars or Arrow table's column names, and the first values of its first columns."""
    if is_a(value, "polars", "DataFrame", "Series"):
        head = value.head(count)
        head = head.to_frame() if is_a(head, "polars", "Series") else head
        return head.columns, [each.to_list() for each in head[:, :_PREVIEW_COLUMNS].get_columns()]
    if is_a(value, "pyarrow", "Table", "RecordBatch"):
        columns = value.slice(0, count).columns[:_PREVIEW_COLUMNS]
        return value.schema.names, [each.to_pylist() for each in columns]
    return None
