"""A statement and the notebook's variables, as a driver takes them. No value becomes SQL text."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from strata_kernel.cell_api import CellError
from strata_kernel.common.sql import Statement

Parameters = list[Any] | dict[str, Any]

_PLACEHOLDERS = {
    "qmark": "?",
    "format": "%s",
    "pyformat": "%(p{0})s",
    "named": ":p{0}",
    "numeric": ":{0}",
    "numeric_dollar": "${0}",
    "at": "@p{0}",  # BigQuery's own.
}
# Few databases take `IN ()`, and `NOT IN (NULL)` would match no row.
_NO_ITEMS = "SELECT NULL FROM (SELECT 1 AS one) AS one_row WHERE 1 = 0"
_MAX_PARAMETERS = (
    65_000  # PostgreSQL counts parameters in 16 bits, so a longer list goes as an array.
)
_OPENS_A_LIST = re.compile(r"\b(not\s+)?in\s*(\(\s*)?\Z", re.IGNORECASE)


def bind(
    statement: Statement, variables: Mapping[str, Any], style: str, dialect: str
) -> tuple[str, Parameters]:
    """`style` is the driver's `paramstyle`. Without parameters, the text is as it was written."""
    texts, names = statement["pieces"][::2], statement["pieces"][1::2]
    if names and style in ("format", "pyformat"):
        texts = [text.replace("%", "%%") for text in texts]
    values: list[Any] = []

    def mark(value: Any) -> str:
        if value is None and dialect == "bigquery":  # It takes no parameter without a type.
            return "NULL"
        values.append(value)
        return _PLACEHOLDERS[style].format(len(values))

    parts = []
    for text, name in zip(texts, names, strict=False):
        if name not in variables:
            raise CellError(f"The query uses :{name}, and no cell above defines {name}.")
        value = _to_builtin(variables[name], name)
        opening = _OPENS_A_LIST.search(text[-200:])
        if opening and isinstance(value, list):
            # PostgreSQL would take the NULL of `_NO_ITEMS` for text.
            if dialect == "postgresql" and (
                not value or len(values) + len(value) > _MAX_PARAMETERS
            ):
                text = text.removesuffix(opening[0]) + ("<> ALL" if opening[1] else "= ANY")
                text, items = text + (opening[2] or ""), mark(value) if value else "'{}'"
            else:
                items = ", ".join(map(mark, value)) or _NO_ITEMS
            parts += [text, items if opening[2] else f"({items})"]
        else:
            parts += [text, mark(value)]
    sql = "".join([*parts, texts[-1]])
    if names and not values and style in ("format", "pyformat"):
        sql = sql.replace("%%", "%")
    if style in ("pyformat", "named", "at"):
        return sql, {f"p{number}": value for number, value in enumerate(values, 1)}
    return sql, values


def _to_builtin(value: Any, name: str) -> Any:
    """NumPy's and pandas's values as Python's own, which every driver knows."""
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if pandas:
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.DataFrame):
            raise CellError(f":{name} is a data frame. A parameter is one value, or a list.")
        if isinstance(value, pandas.Timestamp):
            return value.to_pydatetime()
        if isinstance(value, pandas.Timedelta):
            return value.to_pytimedelta()
        if isinstance(value, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)):
            value = list(value)
    if numpy and isinstance(value, (numpy.generic, numpy.ndarray)):
        if value.dtype.kind in "Mm" and "ns" in value.dtype.str:  # Which would become integers.
            value = value.astype(value.dtype.str.replace("ns", "us"))
        value = value.tolist()
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    if isinstance(value, (list, tuple, range)):
        return [_to_builtin(item, name) for item in value]
    if isinstance(value, dict):
        return {key: _to_builtin(item, name) for key, item in value.items()}
    if isinstance(value, float) and math.isnan(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
