"""A short description of each displayed value, sent as one more item of its MIME bundle."""

from __future__ import annotations

import datetime
import itertools
import math
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from IPython.core.formatters import DisplayFormatter

from strata_kernel.frames import flat_frame

VALUE_MIME = "application/vnd.strata.value+json"

_PREVIEW_ROWS = 20
_PREVIEW_COLUMNS = 200
_NAMED_COLUMNS = 10_000
_PREVIEW_ITEMS = 1000
_PREVIEW_DEPTH = 20
_PREVIEW_CHARACTERS = 100_000
_CELL_CHARACTERS = 500
_LONGEST_INTEGER_BITS = 1000  # Beyond this a JavaScript client would read infinity.

Description = dict[str, Any]


class DescribingFormatter(DisplayFormatter):
    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        data, metadata = super().format(obj, include=include, exclude=exclude)
        if data and not include:
            with suppress(Exception):  # A description is never worth a failed cell.
                data = {**data, VALUE_MIME: describe(obj, data)}
        return data, metadata


def describe(value: Any, bundle: dict[str, Any]) -> Description:
    """The wire's `content_type` and `preview` for a value, at a cost that ignores its size."""
    kind = type(value)
    with suppress(Exception):
        if table := _describe_table(value):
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
    if kind.__module__ != "__main__":
        with suppress(_NotJson):
            return {"content_type": "json/object", "preview": _JsonPreview().of(value)}
    return {
        "content_type": "module/cell-instance"
        if kind.__module__ == "__main__"
        else "pickle/object",
        "preview": f"<{kind.__name__} object>",
        "type": kind.__name__,
    }


class _NotJson(Exception):
    pass


class _JsonPreview:
    """Copies the start of a JSON-like value, marking each cut with an ellipsis."""

    def __init__(self) -> None:
        self._items, self._characters = _PREVIEW_ITEMS, _PREVIEW_CHARACTERS

    def of(self, value: Any, depth: int = 0) -> Any:
        self._items -= 1
        value = _plain_scalar(value)
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value.bit_length() < _LONGEST_INTEGER_BITS else "…"
        if kind is float:
            return value if math.isfinite(value) else repr(value)
        if kind is str:
            text = _shorten(value, max(self._characters, 0))
            self._characters -= len(text)
            return text
        # The base classes' methods, as a subclass's might do anything.
        if issubclass(kind, (list, tuple)):
            items = (list if issubclass(kind, list) else tuple).__iter__(value)
            return [self.of(item, depth + 1) for item in self._some(items, depth, "…")]
        if issubclass(kind, dict):
            pairs = self._some(dict.items(value), depth, ("…", "…"))
            return {self._key(key): self.of(item, depth + 1) for key, item in pairs}
        raise _NotJson

    def _some(self, items: Iterable[Any], depth: int, ellipsis: Any) -> Iterable[Any]:
        for item in items:
            if self._items <= 0 or depth >= _PREVIEW_DEPTH:
                yield ellipsis
                return
            yield item

    def _key(self, key: Any) -> str:
        if isinstance(key, tuple):
            raise _NotJson
        self._items += 1
        return str(self.of(key))


def _plain_scalar(value: Any) -> Any:
    return value.item() if _is(value, "numpy", "integer", "floating", "bool_", "str_") else value


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "…"


def _is(value: Any, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return bool(module) and issubclass(type(value), tuple(getattr(module, c) for c in classes))


def _describe_table(value: Any) -> Description | None:
    rows: Iterable[Iterable[Any]]
    if _is(value, "pandas", "DataFrame", "Series"):
        head = value.iloc[:_PREVIEW_ROWS]
        head = flat_frame(head.iloc[:, :_NAMED_COLUMNS] if head.ndim == 2 else head)
        columns = head.columns
        rows = zip(*(head.iloc[:, i] for i in range(len(columns))[:_PREVIEW_COLUMNS]), strict=True)
    elif _is(value, "polars", "DataFrame", "Series"):
        head = value.head(_PREVIEW_ROWS)
        head = head.to_frame() if _is(head, "polars", "Series") else head
        columns = head.columns
        rows = head[:, :_PREVIEW_COLUMNS].rows()
    elif _is(value, "pyarrow", "Table", "RecordBatch"):
        columns = value.schema.names
        head = value.slice(0, _PREVIEW_ROWS)
        rows = zip(*(each.to_pylist() for each in head.columns[:_PREVIEW_COLUMNS]), strict=True)
    else:
        return None
    return {
        "content_type": "arrow/ipc",
        "preview": [[_table_cell(item) for item in row] for row in rows],
        "rows": len(value),
        "columns": [str(name) for name in itertools.islice(columns, _NAMED_COLUMNS)],
        "table": _keep(value),
    }


def _table_cell(value: Any) -> Any:
    value = _plain_scalar(value)
    pandas = sys.modules.get("pandas")
    if value is None or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return None
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    with suppress(_NotJson):
        value = _JsonPreview().of(value)
        if isinstance(value, (int, float)):
            return value
    return _shorten(str(value), _CELL_CHARACTERS)


def _keep(table: Any) -> str | None:
    with suppress(Exception):
        from strata_kernel.tracer import keep_table

        return keep_table(table)
    return None
