"""A column's values as text, by pandas' rules. The server uses this too: import no library."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

from strata_kernel.previews import table_cell, table_text

Kind = Literal["plain", "float", "lone_float", "timestamp", "duration"]
"""How a column is written. Each `lone_float` has its own number of decimals."""

PRECISION = 6  # The default of pandas' `display.precision`.

_ESCAPES = str.maketrans({"\t": r"\t", "\r": r"\r", "\n": r"\n"})
_TIMESTAMP = re.compile(r"(.+)T(\d\d:\d\d:\d\d)(?:\.(\d+))?([+-].+)?")
_DURATION = re.compile(r"(?:(-?\d+) days?, )?(\d+:\d\d:\d\d)(?:\.(\d+))?")


def kind_of(values: Sequence[Any]) -> Kind:
    """The kind of a column whose values, but for None, all have one type."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, float):
        return "float"
    if isinstance(first, datetime.datetime):
        return "timestamp"
    return "duration" if isinstance(first, datetime.timedelta) else "plain"


def column_texts(
    values: Sequence[Any], kind: Kind, missing: str, precision: int = PRECISION, chop: float = 0
) -> list[str]:
    """As in pandas, the digits of each value depend on the others that are shown with it."""
    present = [value for value in values if value is not None]
    if kind == "float":
        texts = _floats(present, precision, chop)
    elif kind == "lone_float":
        texts = [_trim_zeros([_number(value, f".{precision}f")])[0] for value in present]
    elif kind == "timestamp":
        texts = _timestamps([table_text(value) for value in present])
    elif kind == "duration":
        texts = _durations([table_text(value) for value in present])
    else:
        texts = [str(table_cell(value)).translate(_ESCAPES) for value in present]
    rest = iter(texts)
    return [missing if value is None else next(rest) for value in values]


def _floats(values: Sequence[float], precision: int, chop: float) -> list[str]:
    chopped = [0.0 if chop and abs(value) <= chop else value for value in values]
    fixed = _trim_zeros([_number(value, f".{precision}f") for value in chopped])
    # pandas leaves a space for the sign, and counts it.
    is_long = any(len(text.lstrip("-")) + 1 > precision + 6 for text in fixed)
    has_large = any(abs(value) > 1e6 for value in values)
    has_small = any(0 < abs(value) < 10**-precision for value in values)
    if has_small or (is_long and has_large):
        return [_number(value, f".{precision}e") for value in chopped]
    return fixed


def _number(value: float, spec: str) -> str:
    return "NaN" if math.isnan(value) else format(value, spec)


def _trim_zeros(texts: list[str]) -> list[str]:
    """Drop the trailing zeros that all the numbers have, but keep one decimal."""
    parts = [text.partition(".") for text in texts]
    width = max([1, *(len(decimals.rstrip("0")) for _, _, decimals in parts)])
    return [whole + point + decimals[:width] for whole, point, decimals in parts]


def _timestamps(texts: list[str]) -> list[str]:
    matches = [_TIMESTAMP.fullmatch(text) for text in texts]
    parts = [match.groups("") for match in matches if match]
    if len(parts) < len(texts):
        return texts
    width = _fraction_width([fraction for _, _, fraction, _ in parts], (0, 3, 6, 9))
    if not width and all(clock + zone == "00:00:00" for _, clock, _, zone in parts):
        return [day for day, *_ in parts]
    return [f"{day} {clock}{_fraction(part, width)}{zone}" for day, clock, part, zone in parts]


def _durations(texts: list[str]) -> list[str]:
    parts = [match.groups("") for match in map(_DURATION.fullmatch, texts) if match]
    if len(parts) < len(texts):
        return texts
    width = _fraction_width([fraction for *_, fraction in parts], (0, 6, 9))
    if not width and all(clock == "0:00:00" for _, clock, _ in parts):
        return [f"{days or 0} days" for days, *_ in parts]
    return [
        f"{days or 0} days {'+' * days.startswith('-')}{clock:0>8}{_fraction(fraction, width)}"
        for days, clock, fraction in parts
    ]


def _fraction_width(fractions: list[str], widths: Sequence[int]) -> int:
    needed = max((len(each.rstrip("0")) for each in fractions), default=0)
    return next(width for width in widths if width >= needed)


def _fraction(digits: str, width: int) -> str:
    return "." + digits.ljust(width, "0")[:width] if width else ""
