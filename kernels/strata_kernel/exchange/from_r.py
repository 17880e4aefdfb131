"""R's values as Python's. Stored results name `from_r`, so it stays where it is."""

from __future__ import annotations

import math
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from importlib.util import find_spec
from typing import Any

from strata_kernel.exchange import rds
from strata_kernel.exchange.rds import DOUBLE, INTEGER, LIST, LOGICAL, TEXT, Vector
from strata_kernel.exchange.to_r import EPOCH, NAIVE


def from_r(content: bytes) -> Any:
    return _convert(rds.loads(content))


def _convert(vector: Vector) -> Any:
    if vector.kind == rds.NULL:
        return None
    if vector.kind == rds.RAW:
        return vector.data
    if "data.frame" in vector.get("class"):
        return _frame(vector)
    if len(shape := vector.get("dim")) > 1:
        return _array(vector, list(shape))
    items, names = _items(vector), vector.get("names")
    if vector.kind != LIST and len(items) == 1:
        return items[0]
    is_named = "names" in vector.attributes and all(names) and len(set(names)) == len(items)
    return dict(zip(names, items, strict=True)) if is_named else items


def _items(vector: Vector) -> list[Any]:
    kind, classes = vector.kind, vector.get("class")
    if kind == LIST:
        return list(map(_convert, vector.data))
    if kind in (TEXT, rds.RAW):
        return list(vector.data)
    if kind == DOUBLE:
        items = [None if rds.is_na(number) else number for number in vector.data]
    else:
        items = [None if number == rds.NA_INTEGER else number for number in vector.data]
    levels, zone = vector.get("levels"), _zone(vector) if "POSIXct" in classes else None
    start = datetime(1970, 1, 1, tzinfo=timezone.utc if zone else None)

    def to_datetime(seconds: float) -> datetime:
        found = start + timedelta(seconds=seconds)
        return found.astimezone(zone) if zone else found

    readers: dict[str, Any] = {
        "factor": lambda code: levels[code - 1],
        "Date": lambda days: EPOCH + timedelta(days=days),
        "POSIXct": to_datetime,
        "difftime": lambda seconds: timedelta(seconds=seconds),
    }
    read = next(filter(None, map(readers.get, classes)), bool if kind == LOGICAL else None)
    if read is None:
        return items
    return [read(x) if x is not None and math.isfinite(x) else None for x in items]


def _zone(vector: Vector) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    name = next(iter(vector.get("tzone")), "")
    if name == NAIVE:
        return None
    with suppress(ValueError, KeyError, OSError):
        if name and name != "UTC":
            return ZoneInfo(name)
    return timezone.utc


def _array(vector: Vector, shape: list[int]) -> Any:
    if find_spec("numpy") is None:
        return _nested(_items(vector), shape)
    import numpy

    values = numpy.array(vector.data if vector.kind == DOUBLE else _items(vector))
    return values.reshape(shape, order="F")


def _nested(items: list[Any], shape: list[int]) -> list[Any]:
    rows = shape[0]
    return items if len(shape) == 1 else [_nested(items[i::rows], shape[1:]) for i in range(rows)]


def _frame(vector: Vector) -> Any:
    names = list(vector.get("names"))
    if find_spec("pandas") is None:
        return dict(zip(names, map(_items, vector.data), strict=True))
    import pandas

    labels = vector.attributes["row.names"]
    rows = len(labels.data) if labels.kind == TEXT else abs(sum(labels.data[1:]))
    frame = pandas.DataFrame(dict(enumerate(map(_column, vector.data))), pandas.RangeIndex(rows))
    frame.columns = names
    if labels.kind == TEXT:
        frame.index = labels.data
    return frame


def _column(vector: Vector) -> Any:
    import numpy
    import pandas

    kind, classes = vector.kind, vector.get("class")
    if kind not in (LOGICAL, INTEGER, DOUBLE):
        return pandas.Series(_items(vector), dtype=object if kind == LIST else None)
    values = numpy.array(vector.data, "f8" if kind == DOUBLE else "i8")
    absent = numpy.isnan(values) if kind == DOUBLE else values == rds.NA_INTEGER
    if "factor" in classes:
        levels = vector.get("levels")
        if None in levels:
            return pandas.Categorical(_items(vector))
        codes = numpy.where(absent, -1, values - 1)
        return pandas.Categorical.from_codes(codes, levels, ordered="ordered" in classes)
    if classes:
        absent |= ~numpy.isfinite(values)
        seconds = numpy.where(absent, 0, values) * (86400 if "Date" in classes else 1)
        spans = numpy.rint(seconds * 1e6).astype("i8").view("timedelta64[us]")
        spans[absent] = numpy.timedelta64("NaT")
        if "difftime" in classes:
            return spans
        times = pandas.Series(spans.view("datetime64[us]"))
        zone = _zone(vector) if "POSIXct" in classes else None
        return times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times
    if kind == DOUBLE:
        values[absent] = numpy.nan  # Arithmetic on R's own NaN would warn.
        return values
    if kind == LOGICAL:
        return pandas.arrays.BooleanArray(values != 0, absent) if absent.any() else values != 0
    return pandas.arrays.IntegerArray(values, absent) if absent.any() else values
