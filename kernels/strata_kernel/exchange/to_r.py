"""Python's values as R's."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from strata_kernel.exchange import rds
from strata_kernel.exchange.rds import DOUBLE, INTEGER, LIST, LOGICAL, Vector, numbers, text
from strata_kernel.previews import flat_frame

NAIVE = "GMT"  # R has no time without a zone. This one is UTC, and comes back as none.
EPOCH = date(1970, 1, 1)
_LARGEST_EXACT = 2**53


def to_r(value: Any) -> bytes:
    """Serialize a value for R. Raises ValueError, with the reason, if R has no form for it."""
    try:
        return rds.dumps(_convert(value))
    except RecursionError:
        raise ValueError("it contains itself") from None


def _convert(value: Any) -> Vector:
    value = _to_builtin(value)
    library, kind = type(value).__module__.partition(".")[0], type(value).__name__
    pandas, numpy = sys.modules.get("pandas"), sys.modules.get("numpy")
    if value is None:
        return Vector(rds.NULL)
    if isinstance(value, bytes | bytearray):
        return Vector(rds.RAW, bytes(value))
    if pandas and isinstance(value, pandas.DataFrame):
        return _pandas_frame(value)
    if pandas and isinstance(value, pandas.Series | pandas.Index | pandas.Categorical):
        vector = _series(series := pandas.Series(value))
        if _has_labels(series):
            vector.attributes["names"] = text(series.index)
        return vector
    if numpy and isinstance(value, numpy.ndarray):
        vector = _array(value.ravel(order="F"))
        if value.ndim > 1:
            vector.attributes["dim"] = numbers(INTEGER, value.shape)
        return vector
    if (library, kind) in (("polars", "DataFrame"), ("pyarrow", "Table")):
        columns = value.to_dict(as_series=False) if library == "polars" else value.to_pydict()
        return _frame({name: _column(items) for name, items in columns.items()}, len(value))
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("the keys of a dict must be strings")
        return Vector(LIST, [_convert(item) for item in value.values()], {"names": text(value)})
    if isinstance(value, list | tuple | range):
        return _column(value)
    if vector := _atomic([value]):  # type: ignore[assignment]
        return vector
    raise ValueError(f"R has nothing like a {kind}")


def _to_builtin(value: Any) -> Any:
    if type(value) in (str, float, int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic):
        unit = {"M": "datetime64[us]", "m": "timedelta64[us]"}.get(value.dtype.kind)
        return (value.astype(unit) if unit else value).item()
    return float(value) if isinstance(value, Decimal) else value


def _column(items: Sequence[Any]) -> Vector:
    """A vector if the items are of one simple type, and else a list."""
    items = list(map(_to_builtin, items))
    return (_atomic(items) if items else None) or Vector(LIST, list(map(_convert, items)))


def _atomic(items: list[Any]) -> Vector | None:
    kinds = set(map(type, items)) - {type(None)}

    def all_are(*bases: type) -> bool:
        return all(issubclass(kind, bases) for kind in kinds)

    def doubles(number: Any) -> Vector:
        return numbers(DOUBLE, (rds.NA_DOUBLE if x is None else number(x) for x in items))

    if all_are(bool):
        return numbers(LOGICAL, (rds.NA_INTEGER if x is None else x for x in items))
    if all_are(str):
        return text(items)
    if all_are(int, float) and bool not in kinds:
        largest = max((abs(x) for x in items if isinstance(x, int)), default=0)
        _check_exact(largest)
        if all_are(int) and largest < -rds.NA_INTEGER:
            return numbers(INTEGER, (rds.NA_INTEGER if x is None else x for x in items))
        return doubles(float)
    if all_are(datetime):
        zone = next(x for x in items if x is not None).tzinfo
        seconds = doubles(lambda x: (x if x.tzinfo else x.replace(tzinfo=timezone.utc)).timestamp())
        return _as_times(seconds, zone)
    if kinds == {date}:
        return _with_class(doubles(lambda x: (x - EPOCH).days), "Date")
    return _as_durations(doubles(timedelta.total_seconds)) if all_are(timedelta) else None


def _check_exact(largest: int) -> None:
    if largest > _LARGEST_EXACT:
        raise ValueError("R cannot hold an integer beyond 2**53 exactly; make it text or a float")


def _array(values: Any) -> Vector:
    kind = values.dtype.kind
    if kind == "b":
        return numbers(LOGICAL, values.astype("i4").tobytes())
    if kind in "iu":
        largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
        _check_exact(largest)
        if largest < -rds.NA_INTEGER:
            return numbers(INTEGER, values.astype("i4").tobytes())
    return numbers(DOUBLE, values.astype("f8").tobytes()) if kind in "iuf" else _column(values)


def _series(series: Any) -> Vector:
    import numpy
    import pandas

    dtype, absent = series.dtype, series.isna().to_numpy()

    def doubles(values: Any) -> Vector:
        filled = numpy.where(absent, rds.NA_DOUBLE, values.to_numpy("f8", na_value=numpy.nan))
        return numbers(DOUBLE, filled.tobytes())

    if isinstance(dtype, pandas.CategoricalDtype):
        codes = numpy.where(absent, rds.NA_INTEGER, series.cat.codes.to_numpy("i4") + 1)
        vector = numbers(INTEGER, codes.astype("i4").tobytes())
        vector.attributes["levels"] = text(map(str, dtype.categories))
        classes = ("ordered", "factor") if dtype.ordered else ("factor",)
        return _with_class(vector, *classes)
    if dtype.kind == "M" and not isinstance(dtype, pandas.ArrowDtype):
        zone = series.dt.tz
        naive = series.dt.tz_convert(None) if zone else series
        since = naive.astype("datetime64[us]") - numpy.datetime64(0, "us")
        return _as_times(doubles(since.dt.total_seconds()), zone)
    if dtype.kind == "m":
        return _as_durations(doubles(series.dt.total_seconds()))
    if dtype.kind == "f":
        return doubles(series)
    if isinstance(dtype, numpy.dtype) and dtype.kind in "biu":
        return _array(series.to_numpy())
    items = [None if gap else item for item, gap in zip(series.tolist(), absent, strict=True)]
    return _column(items) if items else text(())


def _has_labels(value: Any) -> bool:
    index = value.index
    is_simple = index.nlevels == 1 and index.is_unique and len(index) > 0
    return is_simple and all(isinstance(label, str) for label in index)


def _pandas_frame(frame: Any) -> Vector:
    """Plain labels become row names, and any other index that means something becomes columns."""
    labels = text(frame.index) if frame.index.name is None and _has_labels(frame) else None
    flat = flat_frame(frame.reset_index(drop=True) if labels else frame)
    return _frame({name: _series(flat[name]) for name in flat.columns}, len(flat), labels)


def _frame(columns: dict[str, Vector], rows: int, labels: Vector | None = None) -> Vector:
    labels = labels or numbers(INTEGER, (rds.NA_INTEGER, -rows) if rows else ())
    attributes = {"names": text(columns), "row.names": labels}
    return _with_class(Vector(LIST, list(columns.values()), attributes), "data.frame")


def _as_times(seconds: Vector, zone: Any) -> Vector:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None) or "UTC"
    seconds.attributes["tzone"] = text([name if zone else NAIVE])
    return _with_class(seconds, "POSIXct", "POSIXt")


def _as_durations(seconds: Vector) -> Vector:
    seconds.attributes["units"] = text(["secs"])
    return _with_class(seconds, "difftime")


def _with_class(vector: Vector, *classes: str) -> Vector:
    vector.attributes["class"] = text(classes)
    return vector
