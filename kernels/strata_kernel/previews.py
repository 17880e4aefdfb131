"""Values as short JSON, and frames as flat tables. The server uses this too: import no library."""

from __future__ import annotations

import datetime
import math
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

PACKED = b"strata.packed"  # Marks an Arrow field that is a dictionary only for the sake of speed.

_PREVIEW_ITEMS = 1000
_PREVIEW_DEPTH = 20
_PREVIEW_CHARACTERS = 100_000
_CELL_CHARACTERS = 500
_LONGEST_INTEGER_BITS = 1000  # Beyond this a JavaScript client would read infinity.
_LARGEST_EXACT_INTEGER = 2**53  # Beyond this it would show other digits.


class NotJson(Exception):
    """The error for a value that has no JSON preview."""


class JsonPreview:
    """A size-limited copier of JSON-like values, which marks each cut with an ellipsis."""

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
            return [self.of(item, depth + 1) for item in self._limited(items, depth, "…")]
        if issubclass(kind, dict):
            pairs = self._limited(dict.items(value), depth, ("…", "…"))
            return {self._key(key): self.of(item, depth + 1) for key, item in pairs}
        raise NotJson

    def _limited(self, items: Iterable[Any], depth: int, ellipsis: Any) -> Iterable[Any]:
        for item in items:
            if self._items <= 0 or depth >= _PREVIEW_DEPTH:
                yield ellipsis
                return
            yield item

    def _key(self, key: Any) -> str:
        if isinstance(key, tuple):
            raise NotJson
        self._items += 1
        return str(self.of(key))


def _plain_scalar(value: Any) -> Any:
    return value.item() if is_a(value, "numpy", "integer", "floating", "bool_", "str_") else value


def _shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "…"


def is_a(value: Any, library: str, *classes: str) -> bool:
    """Like `isinstance` with the named classes of `library`, but it never imports that."""
    module = sys.modules.get(library)  # Perhaps half imported, by another thread.
    return bool(module) and issubclass(type(value), tuple(getattr(module, c, ()) for c in classes))


def is_missing(value: Any) -> bool:
    value, pandas = _plain_scalar(value), sys.modules.get("pandas")
    if value is None or any(value is getattr(pandas, name, None) for name in ("NA", "NaT")):
        return True
    return isinstance(value, float) and math.isnan(value)


def table_cell(value: Any) -> Any:
    """One value of a table as JSON, the same in a preview and in a page."""
    value = _plain_scalar(value)
    if is_missing(value):
        return None
    if isinstance(value, int) and abs(value) <= _LARGEST_EXACT_INTEGER:
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    with suppress(NotJson):
        value = JsonPreview().of(value) if type(value) in (list, dict, int) else value
    return _shorten(table_text(value), _CELL_CHARACTERS)


def table_text(value: Any) -> str:
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if is_a(value, "pandas", "Timedelta") and not value.nanoseconds:
        return str(value.to_pytimedelta())
    return str(value)


def flat_frame(value: Any) -> Any:
    """A frame or series as a new frame with distinct, textual column names.

    Row labels that are named, or are not integers, become the leading columns.
    """
    frame = value
    if value.ndim == 1:
        frame = value.to_frame("value" if value.name is None else value.name)
    frame = frame.set_axis([_column_name(label) for label in frame.columns], axis=1)
    index = frame.index
    if not is_plain_index(index):
        labels = ["index" if label is None else _column_name(label) for label in index.names]
        frame = frame.rename_axis(labels).reset_index(allow_duplicates=True)
    return frame.set_axis(distinct_names(frame.columns), axis=1)


def is_plain_index(index: Any) -> bool:
    return index.nlevels == 1 and index.name is None and index.dtype.kind in "iu"


def distinct_names(labels: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}
    repeats: dict[str, int] = {}
    for base in labels:
        name = base
        while name in names:
            repeats[base] = repeats.get(base, 1) + 1
            name = f"{base}_{repeats[base]}"
        names[name] = None
    return list(names)


def _column_name(label: object) -> str:
    return " ".join(map(str, label)).strip() if isinstance(label, tuple) else str(label)
