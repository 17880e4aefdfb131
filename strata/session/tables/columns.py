"""One Arrow column: as Python values, as DuckDB compares it, and as the text that is searched."""

from __future__ import annotations

import datetime
import re
from decimal import Decimal
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from strata_kernel.previews import table_cell, table_text

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NANOSECONDS = re.compile(r"\.\d{6}(\d{1,3})")
_DURATION = re.compile(r"(?:(-?\d+) days?,? *)?(?:\+?(\d+):(\d\d)(?::(\d\d(?:\.\d+)?))?)?")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Column:
    """One column of a table, with the forms of it that queries need, each made on first use."""

    def __init__(self, name: str, array: pa.Array) -> None:
        self.name, self.array = name, array
        kind = array.type
        self.type = kind = kind.value_type if types.is_dictionary(kind) else kind
        self.is_text = types.is_large_string(kind)
        self.is_number = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
        self.has_order = self.is_number or types.is_temporal(kind)
        self._counts_ticks = hasattr(kind, "unit")  # Timestamps, durations and times of day.

    @cached_property
    def values(self) -> pa.Array:
        """Without a dictionary, unless it is one of text, and with NaN as null."""
        array = self.array
        if types.is_dictionary(array.type) and not self.is_text:
            array = array.dictionary_decode()
        if types.is_floating(self.type) and pc.any(nan := pc.is_nan(array)).as_py():
            return pc.if_else(nan, pa.scalar(None, self.type), array)
        return array

    @cached_property
    def key(self) -> pa.Array:
        """What filters compare with `operand`."""
        if types.is_time32(self.type):
            return self.values.view(pa.int32())
        if self._counts_ticks:
            return self.values.view(pa.int64())
        if types.is_decimal256(self.type):
            return self.values.cast(pa.float64(), safe=False)
        return self.values if self.has_order or types.is_boolean(self.type) else self.text

    @cached_property
    def sort_key(self) -> pa.Array:
        array = self.array
        if types.is_dictionary(array.type):
            if array.type.ordered:
                return array.indices
            return pc.rank(array.dictionary, tiebreaker="dense").take(array.indices)
        if types.is_decimal256(self.type):
            return pc.if_else(array.is_valid(), pc.rank(array, tiebreaker="dense"), None)
        return self.key

    @cached_property
    def text(self) -> pa.Array:
        """What DuckDB turns into the text that a page shows, or close to it."""
        kind = self.type
        if types.is_timestamp(kind):
            return pc.local_timestamp(self.values)
        if types.is_decimal256(kind):
            return self.values.cast(pa.large_string())
        if (
            self.is_text
            or types.is_boolean(kind)
            or (self.has_order and not types.is_duration(kind))
        ):
            return self.values
        return texts_of(self.values)

    def spelling(self, needle: str) -> str | None:
        """Lowercase text as `text` would spell it. None if no value can contain it."""
        kind = self.type
        if types.is_boolean(kind):
            return needle if needle in "true" or needle in "false" else None
        if types.is_floating(kind):
            return needle if set(needle) <= set("0123456789.e+-") or needle in "-inf" else None
        if self.is_number:
            alphabet = "0123456789-" if types.is_integer(kind) else "0123456789-."
            return needle if set(needle) <= set(alphabet) else None
        if self.has_order and not types.is_duration(kind):
            needle = needle.replace("t", " ")
            return needle if set(needle) <= set("0123456789-:. ") else None
        return needle

    def operand(self, value: object) -> object:
        """A filter's value as `key` would hold it. Raises ValueError or ArithmeticError."""
        kind, text = self.type, str(value).strip()
        if types.is_boolean(kind):
            if text.lower() not in _TRUTH:
                raise ValueError(text)
            return _TRUTH[text.lower()]
        if types.is_floating(kind):
            return pa.scalar(float(text), kind).as_py()
        if self.is_number:
            return float(text) if types.is_decimal256(kind) else _exact(Decimal(text))
        if self._counts_ticks:
            seconds = _instant(text, kind.tz) if types.is_timestamp(kind) else _duration(text)
            return _exact(seconds * _PER_SECOND[kind.unit])
        return datetime.date.fromisoformat(text) if types.is_date(kind) else str(value)


def cells_of(array: pa.Array) -> list[Any]:
    """As JSON, the way that the preview has them."""
    return [table_cell(value) for value in _values_of(array)]


def texts_of(array: pa.Array) -> pa.Array:
    texts = [None if value is None else table_text(value) for value in _values_of(array)]
    return pa.array(texts, pa.large_string())


def _values_of(array: pa.Array) -> list[Any]:
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if getattr(kind, "unit", None) == "ns":  # Python's own types stop at microseconds.
        return [_with_nanoseconds(ticks, kind) for ticks in array.view(pa.int64()).to_pylist()]
    try:
        return array.to_pylist()
    except (OverflowError, ValueError):
        return [_value_of(scalar) for scalar in array]


def _value_of(scalar: pa.Scalar) -> object:
    try:
        return scalar.as_py()
    except (OverflowError, ValueError):  # A year past 9999, say.
        return pa.repeat(scalar, 1).to_string(skip_new_lines=True, indent=0)[1:-1].strip()


def _with_nanoseconds(ticks: int | None, kind: pa.DataType) -> str | None:
    if ticks is None:
        return None
    micros, nanos = divmod(ticks, 1000)
    if types.is_duration(kind):
        value = datetime.timedelta(microseconds=micros)
        whole = value - datetime.timedelta(microseconds=value.microseconds)
        return f"{whole}.{value.microseconds:06}{nanos:03}" if nanos else str(value)
    coarse = pa.timestamp("us", kind.tz) if types.is_timestamp(kind) else pa.time64("us")
    moment = pa.scalar(micros, coarse).as_py()
    if not nanos:
        return moment.isoformat()
    return re.sub(r"\.\d{6}", rf"\g<0>{nanos:03}", moment.isoformat(timespec="microseconds"))


def _exact(number: Decimal) -> int | Decimal | float:
    if not number.is_finite() or abs(number.adjusted()) > 37:
        return float(number)
    return int(number) if number == int(number) else number


def _instant(text: str, zone: str | None) -> Decimal:
    """Seconds since 1970. Without an offset, the text is a time in the column's zone."""
    moment = datetime.datetime.fromisoformat(text)
    if zone and not moment.tzinfo:
        moment = moment.replace(tzinfo=pa.scalar(0, pa.timestamp("s", zone)).as_py().tzinfo)
    epoch = datetime.datetime(1970, 1, 1, tzinfo=moment.tzinfo and datetime.UTC)
    micros = (moment - epoch) // datetime.timedelta(microseconds=1)
    nanos = _NANOSECONDS.search(text)
    return Decimal(micros * 1000 + (int(nanos[1].ljust(3, "0")) if nanos else 0)) / 10**9


def _duration(text: str) -> Decimal:
    if not (match := _DURATION.fullmatch(text)):
        return Decimal(text)
    days, hours, minutes, seconds = (Decimal(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
