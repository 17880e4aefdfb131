"""A short description of each displayed value, sent as one more item of its MIME bundle."""

from __future__ import annotations

import itertools
import os
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from IPython.core.formatters import DisplayFormatter

from strata_kernel import previews
from strata_kernel.common.records import Group
from strata_kernel.common.variables import SHORTEST_SECRET, is_secret_name
from strata_kernel.previews import distinct_names, flat_frame, is_a, table_cell

VALUE_MIME = "application/vnd.strata.value+json"

_PREVIEW_ROWS = 20
_PREVIEW_COLUMNS = 200
_NAMED_COLUMNS = 10_000
_DESCRIBED_VARIABLES = 50

Description = dict[str, Any]

store_table: Callable[[object], str | None] = lambda table: None  # noqa: E731
"""Stores a table for paging, and returns its handle. A kernel sets this to the tracer's."""


class DescribingFormatter(DisplayFormatter):
    """IPython's display formatter, which also adds a `VALUE_MIME` item to each bundle."""

    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        data, metadata = super().format(obj, include=include, exclude=exclude)
        if data and not include:
            with suppress(Exception):  # A description is never worth a failed cell.
                data = {**data, VALUE_MIME: describe(obj, data)}
        return data, metadata


def describe_variables(groups: Iterable[Group], namespace: Mapping[str, Any]) -> Description:
    """Describe the public variables that a cell stored, but for any that would show a secret."""
    found = [
        (name, group)
        for group in groups
        if "stored" in group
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
    secrets = (os.environ[each] for each in os.environ if is_secret_name(each))
    return any(len(secret) >= SHORTEST_SECRET and repr(secret)[1:-1] in text for secret in secrets)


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
    elif is_a(value, "polars", "DataFrame", "Series"):
        head = value.head(_PREVIEW_ROWS)
        head = head.to_frame() if is_a(head, "polars", "Series") else head
        columns = head.columns
        rows = head[:, :_PREVIEW_COLUMNS].rows()
    elif is_a(value, "pyarrow", "Table", "RecordBatch"):
        columns = value.schema.names
        head = value.slice(0, _PREVIEW_ROWS)
        rows = zip(*(each.to_pylist() for each in head.columns[:_PREVIEW_COLUMNS]), strict=True)
    else:
        return None
    handle = None
    with suppress(Exception):
        handle = store_table(value)
    return {
        "content_type": "arrow/ipc",
        "preview": [[table_cell(item) for item in row] for row in rows],
        "rows": len(value),
        "columns": distinct_names(itertools.islice(columns, _NAMED_COLUMNS)),
        "table": handle,
    }
