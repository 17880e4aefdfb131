"""The kernel's part of a prompt cell: values as text for a model, and its reply as a value."""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.display import Markdown, display

from strata_kernel.cell_api import CellError, ask
from strata_kernel.previews import flat_frame

_ROWS = 20
_CHARACTERS = 8000  # About 2,000 tokens.


def complete(slots: Sequence[tuple[str, str]]) -> Any:
    """Fill the template's slots, each a variable and a vetted expression, and ask the model.

    This function's module and name are part of every prompt cell's cache key.
    """
    namespace = sys._getframe(1).f_globals
    reply = ask("prompt", [_fill(*slot, namespace) for slot in slots])
    display(reply["value"] if reply["json"] else _MarkdownReply(reply["value"]))
    return reply["value"]


class _MarkdownReply(Markdown):
    """A model's reply, shown as Markdown."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        self.data = text  # Given to the constructor, a reply that is a path or URL would be loaded.

    def __repr__(self) -> str:
        return str(self.data)


def _fill(variable: str, expression: str, namespace: dict[str, Any]) -> str:
    if variable not in namespace:
        raise CellError(f"{{{{ {expression} }}}}: no cell above defines {variable}.")
    try:
        text = render(eval(expression, namespace))
    except Exception as error:
        raise CellError(f"{{{{ {expression} }}}}: {type(error).__name__}: {error}") from None
    if len(text) > _CHARACTERS:
        return f"{text[:_CHARACTERS]}\n[... cut at {_CHARACTERS:,} characters ...]"
    return text


def render(value: Any) -> str:
    if isinstance(value, (dict, list)):
        try:
            pieces = json.JSONEncoder(ensure_ascii=False, default=_to_json).iterencode(value)
            return "".join(itertools.islice(pieces, _CHARACTERS + 1))
        except (TypeError, ValueError):  # Keys that JSON does not have, or a cycle.
            return str(value)
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    if library == "pandas" and kind in ("DataFrame", "Series"):
        head = flat_frame(value.iloc[:_ROWS])
        return _table(head.columns, head.itertuples(index=False, name=None), len(value))
    if library == "polars" and kind in ("DataFrame", "Series"):
        head = value.head(_ROWS).to_frame() if kind == "Series" else value.head(_ROWS)
        return _table(head.columns, head.rows(), len(value))
    if library == "pyarrow" and kind in ("Table", "RecordBatch"):
        columns = (column.to_pylist() for column in value.slice(0, _ROWS).columns)
        return _table(value.schema.names, zip(*columns, strict=True), len(value))
    return str(value)


def _to_json(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        return value.tolist()
    return sorted(value, key=repr) if isinstance(value, (set, frozenset)) else render(value)


def _table(columns: Sequence[Any], rows: Iterable[Sequence[Any]], total: int) -> str:
    lines = [_row(columns), _row(["---"] * len(columns)), *map(_row, rows)]
    if total > _ROWS:
        lines.append(f"[... {total - _ROWS:,} more rows ...]")
    return "\n".join(lines)


def _row(values: Iterable[Any]) -> str:
    texts = (" ".join(str(value).replace("|", "\\|").splitlines()) for value in values)
    return f"| {' | '.join(texts)} |"
