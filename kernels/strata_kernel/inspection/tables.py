"""A stored table as an Arrow file, which the server can read without unpickling anything.

Each column is one chunk of a standard Arrow type. What has no such type becomes text. A pandas
value's file also has a layout, which `strata.session.tables.layout` describes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from strata_kernel import layouts
from strata_kernel.common.blobs import Blobs
from strata_kernel.inspection import shell
from strata_kernel.previews import (
    PACKED,
    distinct_names,
    is_a,
    is_missing,
    is_plain_index,
    table_text,
)
from strata_kernel.tracing.snapshot import load_handle

# What pandas calls the object columns that Arrow takes without changing a value.
_UNIFORM = {"string", "bytes", "floating", "boolean", "decimal", "date", "empty", "integer"}
_SAMPLE_ROWS = 10_000
# And those that the server writes as pandas does.
_PLAIN = _UNIFORM - {"bytes", "decimal"}
_FORMATTED_VALUES = 300_000  # pandas takes seconds for more, so further ones are shown by `str`.


def convert(folder: str, blob: str, handle: str | None, variable: str | None) -> bool:
    """Write the value to `blob`, and say whether it is a table at all."""
    blobs = Blobs(Path(folder))
    value, options = load_handle(handle, blobs) if handle else (shell().user_ns[variable], {})
    table = as_arrow(value, options)
    if table is None:
        return False
    blobs.require_room(table.nbytes, may_use_floor=True)
    blobs.folder.mkdir(parents=True, exist_ok=True)
    draft = blobs.folder / f"{blob}.{os.urandom(8).hex()}"
    try:
        with pa.OSFile(os.fspath(draft), "wb") as file, pa.ipc.new_file(file, table.schema) as out:
            out.write_table(table)
        draft.replace(blobs.path(blob))
    finally:
        draft.unlink(missing_ok=True)
    return True


def as_arrow(value: Any, options: dict[str, Any]) -> pa.Table | None:
    """`options` are those of pandas' display options that are not at their defaults."""
    if is_a(value, "pandas", "DataFrame", "Series"):
        import pandas

        options = layouts.DISPLAY_OPTIONS | options
        pairs = [part for key, each in options.items() for part in (f"display.{key}", each)]
        with pandas.option_context(*pairs):
            return _pandas_table(value, options)
    if is_a(value, "polars", "DataFrame", "Series"):
        frame = value.to_frame() if is_a(value, "polars", "Series") else value
        names, columns = frame.columns, [_from_polars(series) for series in frame.get_columns()]
    elif isinstance(value, pa.Table | pa.RecordBatch):
        names, columns = value.schema.names, [_from_arrow(column) for column in value.columns]
    else:
        return None
    return _packed_table(names, columns)


def _pandas_table(value: Any, options: dict[str, Any]) -> pa.Table:
    import pandas

    found, index = layouts.pandas_columns(value), value.index
    is_apart = is_plain_index(index)
    counts_rows = (
        is_apart and isinstance(index, pandas.RangeIndex) and (index.start, index.step) == (0, 1)
    )
    arrays: dict[str, pa.Array] = {}
    described: list[dict[str, Any]] = [{**heading} for heading, _ in found]
    names, allowance = [heading["name"] for heading, _ in found], _FORMATTED_VALUES
    text_names = distinct_names([*names, *(f"{name} as text" for name in names)])[len(names) :]
    columns = list(zip(described, text_names, found, strict=True))
    for column, text_name, (_, series) in columns[1:] if counts_rows else columns:
        array = arrays[column["name"]] = _from_pandas(series)
        column["precision"] = min(options["precision"], 100)
        column["chop"] = float(options["chop_threshold"] or 0)
        column["has_lone_floats"] = series.dtype == object or hasattr(series.dtype, "na_value")
        with suppress(Exception):  # A value's own formatting may raise anything.
            if array.null_count:
                first = pc.index(array.is_null(), True).as_py()
                column["missing"] = layouts.pandas_texts(series.iloc[first : first + 1])[0]
            is_custom = options["float_format"] and pa.types.is_floating(array.type)
            if is_custom or not _is_plain(series, array):
                texts = _pandas_texts(series, len(series) if is_custom else allowance)
                if texts is not None:
                    arrays[text_name], column["texts"] = texts, text_name
                    allowance -= 0 if is_custom else len(getattr(texts, "dictionary", texts))
    layout = {"columns": described, "index": names[0] if is_apart else None}
    metadata = {layouts.LAYOUT: json.dumps(layout | {"counts_rows": counts_rows})}
    return _packed_table(list(arrays), list(arrays.values())).replace_schema_metadata(metadata)


def _is_plain(series: Any, array: pa.Array) -> bool:
    """Whether the server can tell from the array what pandas would write."""
    from pandas.api.types import infer_dtype

    if series.dtype == "category":
        return infer_dtype(series.cat.categories) == "string"
    if series.dtype == object:
        return infer_dtype(series, skipna=True) in _PLAIN
    if pa.types.is_temporal(array.type):
        return not hasattr(series.dtype, "pyarrow_dtype")
    return series.dtype.kind in "iufb" or infer_dtype(series) == "string"


def _pandas_texts(series: Any, most: int) -> pa.Array | None:
    """The column as pandas writes it. None if that means formatting over `most` values."""
    if series.dtype != object:
        with suppress(TypeError, NotImplementedError):  # The values cannot be hashed.
            codes, distinct = series.factorize()
            if len(distinct) > most:
                return None
            indices = pa.array(codes.astype("int32"), mask=codes < 0)
            return pa.DictionaryArray.from_arrays(indices, _as_text(layouts.pandas_texts(distinct)))
    return _as_text(layouts.pandas_texts(series)) if len(series) <= most else None


def _packed_table(names: list[str], columns: list[pa.Array]) -> pa.Table:
    packed = list(map(_dictionary_encoded, columns))
    fields = [
        pa.field(name, new.type, metadata=None if new is old else {PACKED: ""})
        for name, old, new in zip(distinct_names(names), columns, packed, strict=True)
    ]
    return pa.table(packed, schema=pa.schema(fields))


def _dictionary_encoded(column: pa.Array) -> pa.Array:
    """Long text with few values is sorted and searched several times faster as a dictionary."""
    if column.type != pa.large_string() or len(column) < 10 * _SAMPLE_ROWS:
        return column
    sample = column[:: len(column) // _SAMPLE_ROWS]
    return column.dictionary_encode() if len(sample.unique()) < len(sample) // 2 else column


def _from_pandas(series: Any) -> pa.Array:
    with suppress(Exception):  # Extension arrays raise what they like.
        if hasattr(series.array, "to_dense"):
            series = series.sparse.to_dense()
        if series.dtype == "category":
            codes, kept = series.cat.codes.to_numpy("int32"), series.cat.categories.to_series()
            indices, ordered = pa.array(codes, mask=codes < 0), series.cat.ordered
            return pa.DictionaryArray.from_arrays(indices, _from_pandas(kept), ordered=ordered)
        if series.dtype == object:
            return _from_objects(series)
        return _standard(pa.array(series, from_pandas=True))
    return _as_text(series)


def _from_objects(series: Any) -> pa.Array:
    from pandas.api.types import infer_dtype

    kind = infer_dtype(series, skipna=True)
    if kind in _UNIFORM:
        with suppress(OverflowError, pa.ArrowException):
            return _standard(pa.array(series, from_pandas=True))
    values = [None if is_missing(value) else value for value in series]
    if kind == "integer":
        return _standard(pa.array([None if n is None else Decimal(int(n)) for n in values]))
    array = _standard(pa.array(values))
    # Arrow would fill in the keys that a dict lacks, and move times into one zone.
    back = array.to_pylist()
    is_same = back == values
    if is_same and kind != "mixed-integer-float":
        is_same = list(map(table_text, back)) == list(map(table_text, values))
    return array if is_same else _as_text(values)


def _from_polars(series: Any) -> pa.Array:
    if str(series.dtype) in ("Int128", "UInt128"):
        return pa.array([None if n is None else Decimal(n) for n in series], pa.decimal256(39))
    if str(series.dtype) != "Object":  # An Object column's Arrow form is pointers.
        with suppress(Exception):
            return _standard(pa.chunked_array(series))  # `to_arrow` can miss a fallback pyarrow.
    return _as_text(series.to_list())


def _from_arrow(column: Any) -> pa.Array:
    with suppress(TypeError, pa.ArrowException):
        return _standard(column)
    return _as_text(column.to_pylist())


def _standard(column: Any) -> pa.Array:
    column = column.cast(_standard_type(column.type))
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _standard_type(kind: pa.DataType) -> pa.DataType:
    """The nearest type that DuckDB and Parquet know, and that one chunk can hold 2 GB of."""
    types = pa.types
    if kind in (pa.string(), pa.large_string()) or str(kind) == "string_view":
        return pa.large_string()
    if kind in (pa.binary(), pa.large_binary()) or str(kind) == "binary_view":
        return pa.large_binary()
    if types.is_float16(kind):
        return pa.float32()
    if types.is_date64(kind):
        return pa.date32()
    if types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else kind
    if types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), _standard_type(kind.value_type), kind.ordered)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.large_list(_standard_type(kind.value_type))
    if types.is_map(kind):
        return pa.map_(_standard_type(kind.key_type), _standard_type(kind.item_type))
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct([(field.name, _standard_type(field.type)) for field in kind])
    if types.is_primitive(kind) and not types.is_interval(kind):
        return kind
    if types.is_null(kind):
        return pa.large_string()
    raise TypeError(f"{kind} has no standard form")


def _as_text(values: Iterable[Any]) -> pa.Array:
    texts = (None if is_missing(value) else table_text(value) for value in values)
    return pa.array([text and text.encode(errors="replace") for text in texts], pa.large_string())
