"""Record batches as CSV, Parquet or an Arrow stream, written only as fast as they are read."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from strata.session.tables.columns import Column, texts_of

# Spreadsheets skip leading blanks, and some take the full-width signs for the plain ones.
_FORMULA = r"^([\t\r]|[\s\pZ\pC]*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}])"
_WRITERS = {
    "csv": pyarrow.csv.CSVWriter,
    "parquet": pyarrow.parquet.ParquetWriter,
    "arrow": pa.ipc.new_stream,
}


def stream(fmt: str, batches: Iterator[pa.RecordBatch]) -> IO[bytes]:
    return io.BufferedReader(
        _Reader(_chunks(fmt, map(_for_csv, batches) if fmt == "csv" else batches))
    )


def _chunks(fmt: str, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
    first, sink = next(batches), io.BytesIO()
    with _WRITERS[fmt](pa.PythonFile(sink, mode="w"), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
            yield sink.getvalue()
            sink.seek(0)  # Arrow counts for itself how much it has written.
            sink.truncate()
    yield sink.getvalue()


def _for_csv(batch: pa.RecordBatch) -> pa.RecordBatch:
    names = _inert(pa.array(batch.schema.names, pa.large_string())).to_pylist()
    return pa.record_batch([_csv_column(array) for array in batch.columns], names=names)


def _csv_column(array: pa.Array) -> pa.Array:
    column = Column("", array)
    kind = column.type
    if column.is_text:
        return _inert(array.cast(kind))
    if (column.has_order and not pa.types.is_duration(kind)) or pa.types.is_boolean(kind):
        return column.values
    return _inert(texts_of(array))


def _inert(texts: pa.Array) -> pa.Array:
    """An apostrophe goes before whatever a spreadsheet would take for a formula."""
    return pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)


class _Reader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size
