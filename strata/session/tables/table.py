"""An Arrow file's pages, summary and exports. All of it blocks, so call it in a thread."""

from __future__ import annotations

import io
import itertools
import mmap
import os
import stat
from collections.abc import Hashable, Iterator
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from strata import system
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol.replies import ColumnSummary
from strata.notebook.protocol.requests import TableFilter, TableViewQuery
from strata.session.tables import queries
from strata.session.tables.queries import Column, SortedRange, cells_of, sorted_range, texts_of
from strata_kernel.previews import PACKED

MAX_FILTERS = 100
_KEPT_ROW_LISTS = 4
_EXPORT_CELLS = 500_000
# Spreadsheets skip leading blanks, and some take the full-width signs for the plain ones.
_FORMULA = r"^([\t\r]|[\s\pZ\pC]*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}])"
_WRITERS = {
    "csv": pyarrow.csv.CSVWriter,
    "parquet": pyarrow.parquet.ParquetWriter,
    "arrow": pa.ipc.new_stream,
}


def read_table(notebook: Path, path: Path, mapped: bool) -> Table:
    """Raises OSError unless `path` is a sound Arrow file that no link leads to."""
    with system.open_without_links(notebook, path) as descriptor:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError("the stored table is not a file")
        try:
            with open(descriptor, "rb", closefd=False) as file:
                access = mmap.ACCESS_READ
                content = mmap.mmap(descriptor, 0, access=access) if mapped else file.read()
            table = pa.ipc.open_file(pa.py_buffer(content)).read_all()
            table.validate(full=True)
            return Table(table)
        except (ValueError, pa.ArrowException) as error:
            raise OSError(f"the stored table is damaged: {error}") from None


def warm_up() -> None:
    """DuckDB's first query imports libraries for a second or so."""
    queries.distinct(Column("", pa.arange(0, 1)))


class Table:
    """An Arrow table that can be paged, filtered, sorted, summarised and exported."""

    def __init__(self, table: pa.Table) -> None:
        self.total = table.num_rows
        self.columns = {
            name: Column(name, data.chunk(0) if data.num_chunks == 1 else data.combine_chunks())
            for name, data in zip(table.schema.names, table.columns, strict=True)
        }
        self._packed = {field.name for field in table.schema if PACKED in (field.metadata or ())}
        self._row_cache: dict[Hashable, pa.Array] = {}  # The least recently used first.
        self._lock = Lock()
        self._last_search: tuple[str, str, pa.Array] = "", "", pa.nulls(0)
        self._last_range: tuple[Hashable, SortedRange] | None = None
        self._summary: list[ColumnSummary] = []

    def page(self, view: TableViewQuery, offset: int, limit: int) -> tuple[list[list[Any]], int]:
        """The rows, and how many there are in the whole view."""
        rows = self._matching(view)
        total = self.total if rows is None else len(rows)
        start, end = min(offset, total), min(offset + limit, total)
        if start == end:
            return [], total
        if view.sort_by not in self.columns:
            chosen = pa.arange(start, end) if rows is None else rows[start:end]
        else:
            chosen = self._sorted_range(view, start, end).between(start, end)
            chosen = chosen if rows is None else rows.take(chosen)
        cells = (cells_of(column.array.take(chosen)) for column in self.columns.values())
        return [list(row) for row in zip(*cells, strict=True)], total

    def summary(self) -> list[ColumnSummary]:
        self._summary = self._summary or [_summary(column) for column in self.columns.values()]
        return self._summary

    def export(self, fmt: str, view: TableViewQuery | None = None) -> IO[bytes]:
        """A file that is made as it is read. Without a view, this returns at once."""
        rows = self._matching(view) if view else None
        if view and view.sort_by in self.columns:
            rows = self._all_rows if rows is None else rows
            rows = queries.ordered(self._sort_key(view), rows, view.sort_dir == "desc")
        return io.BufferedReader(_ChunkReader(_chunks(fmt, self._batches(rows))))

    def _batches(self, rows: pa.Array | None) -> Iterator[pa.RecordBatch]:
        """At least one, so that an empty export still has its columns."""
        size = max(_EXPORT_CELLS // max(len(self.columns), 1), 1000)
        for start in range(0, max(self.total if rows is None else len(rows), 1), size):
            batch = {}
            for name, column in self.columns.items():
                array, part = column.array, slice(start, start + size)
                array = array[part] if rows is None else array.take(rows[part])
                batch[name] = array.dictionary_decode() if name in self._packed else array
            yield pa.record_batch(batch)

    @cached_property
    def _all_rows(self) -> pa.Array:
        return pa.arange(0, self.total)

    def _matching(self, view: TableViewQuery) -> pa.Array | None:
        """None stands for all rows."""
        filters, search = view.filters or [], view.search or ""
        if len(filters) > MAX_FILTERS:
            raise InvalidEdit(f"a view takes at most {MAX_FILTERS} filters")
        if not (self.total and (filters or search)):
            return None
        rows = self._row_cache.get(key := _selection(view))
        rows = self._find(filters, search) if rows is None else rows
        with self._lock:
            self._row_cache.pop(key, None)
            self._row_cache[key] = rows
            for old in list(self._row_cache)[:-_KEPT_ROW_LISTS]:
                del self._row_cache[old]
        return rows

    def _find(self, filters: list[TableFilter], search: str) -> pa.Array:
        columns, rows = self.columns, self._all_rows
        earlier_filters, earlier_search, found = self._last_search
        # A search that is being typed extends the last one, so only those rows can match.
        narrows = earlier_search and earlier_search in search and earlier_filters == repr(filters)
        if narrows and len(found) < self.total // 2:
            rows = found
            columns = {n: Column(n, each.array.take(rows)) for n, each in columns.items()}
        found = queries.matching(columns, rows, filters, search) if len(rows) else rows
        self._last_search = repr(filters), search, found
        return found

    def _sort_key(self, view: TableViewQuery) -> pa.Array:
        key, rows = self.columns[view.sort_by or ""].sort_key, self._matching(view)
        return key if rows is None else key.take(rows)

    def _sorted_range(self, view: TableViewQuery, start: int, end: int) -> SortedRange:
        """The last range is kept, since the next page is most likely in it too."""
        order, last = (_selection(view), view.sort_by, view.sort_dir), self._last_range
        if last and last[0] == order and last[1].covers(start, end):
            return last[1]
        found = sorted_range(self._sort_key(view), view.sort_dir == "desc", start, end)
        self._last_range = order, found
        return found


def _selection(view: TableViewQuery) -> Hashable:
    return repr(view.filters), view.search


def _summary(column: Column) -> ColumnSummary:
    values, least, most = column.values, None, None
    if column.has_order:
        plain = values.view(pa.int64()) if pa.types.is_duration(column.type) else values
        ends = pc.min_max(plain)
        pair = pa.concat_arrays([pa.repeat(ends[end], 1) for end in ("min", "max")])
        least, most = cells_of(pair.view(column.type))
    return ColumnSummary(
        name=column.name,
        dtype=str(column.type).replace("large_", ""),
        nulls=values.null_count,
        distinct=queries.distinct(column) if len(values) else 0,
        min=least,
        max=most,
    )


def _chunks(fmt: str, batches: Iterator[pa.RecordBatch]) -> Iterator[bytes]:
    batches = map(_for_csv, batches) if fmt == "csv" else batches
    first, sink = next(batches), io.BytesIO()
    with _WRITERS[fmt](pa.PythonFile(sink, mode="w"), first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)
            yield sink.getvalue()
            sink.seek(0)  # Arrow counts for itself how much it has written.
            sink.truncate()
    yield sink.getvalue()


def _for_csv(batch: pa.RecordBatch) -> pa.RecordBatch:
    names = _escape_formulas(pa.array(batch.schema.names, pa.large_string())).to_pylist()
    return pa.record_batch([_csv_column(array) for array in batch.columns], names=names)


def _csv_column(array: pa.Array) -> pa.Array:
    column = Column("", array)
    kind = column.type
    if column.is_text:
        return _escape_formulas(array.cast(kind))
    if (column.has_order and not pa.types.is_duration(kind)) or pa.types.is_boolean(kind):
        return column.values
    return _escape_formulas(texts_of(array))


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """An apostrophe goes before whatever a spreadsheet would take for a formula."""
    return pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)


class _ChunkReader(io.RawIOBase):
    """A file over an iterator of chunks, so an export is made only as fast as it is read."""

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
