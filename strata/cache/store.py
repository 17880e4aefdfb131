"""A notebook's stored results: traces in an index, and their values in blobs."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from strata.cache.index import Index, Statement
from strata.cache.trace import Trace
from strata_kernel.common.blobs import Blobs, hash_bytes

DEFAULT_CAP_BYTES = 10 * 2**30
SALT = "salt"  # The one memo that cannot be worked out again.
TRACES_PER_KEY = 16
_MOST_MEMOS = 20_000
_YOUNG_SECONDS = 60  # A blob this new may belong to a trace that is not committed yet.
_BODY = [name for name in Trace.__struct_fields__ if name != "outputs_json"]


class Shown(NamedTuple):
    """The run that a cell last showed, and the last of those that succeeded."""

    last: Trace
    success: Trace | None


class Store:
    """Safe for several processes at once, and for its folder being deleted at any time."""

    def __init__(self, notebook: Path, cap_bytes: int = DEFAULT_CAP_BYTES) -> None:
        self.notebook, self.cap_bytes = notebook, cap_bytes
        self.index = Index(notebook)
        self.blobs = Blobs(self.index.path.parent / "blobs")

    def traces(self, key: str) -> list[Trace]:
        """Newest first, failures included."""
        query = "select checksum, body, outputs from traces where key = ? order by rowid desc"
        return [trace for row in self.index.read(query, [key]) if (trace := _decode(*row))]

    def holding(self, value: str) -> list[Trace]:
        """Those that mention a value's hash or handle. It reads the whole index."""
        query = "select checksum, body, outputs from traces where instr(body, ?) limit 20"
        rows = self.index.read(query, [json.dumps(value)])
        return [trace for row in rows if (trace := _decode(*row))]

    def shown(self) -> dict[str, Shown]:
        query = """select slot, checksum, body, outputs from traces
            where slot in (select last from shown union select success from shown)"""
        traces = {slot: _decode(*row) for slot, *row in self.index.read(query)}
        return {
            cell: Shown(trace, traces.get(success))
            for cell, last, success in self.index.read("select cell, last, success from shown")
            if (trace := traces.get(last) or traces.get(success))
        }

    def commit(
        self, traces: Iterable[Trace], shown: Mapping[str, Shown | None], memos: Mapping[str, str]
    ) -> bool:
        """Add traces, whose blobs are in place, and say what cells show. None forgets a cell.

        The first text given for a memo's key stays.
        """
        statements = [statement for trace in traces for statement in _insertion(trace)]
        for key, text in memos.items():
            row = [key, _checksum(key, text), text]
            statements.append(("insert or ignore into memo values (?, ?, ?)", row))
        for cell, each in shown.items():
            if each is None:
                statements.append(("delete from shown where cell = ?", [cell]))
                continue
            slots = [each.last.slot, each.success and each.success.slot]
            statements.append(("insert or replace into shown values (?, ?, ?)", [cell, *slots]))
            statements.append(
                ("update traces set used = ? where slot = ?", [time.time(), slots[0]])
            )
        return self.index.write(statements)

    def attach(self, trace: Trace, blob: str) -> None:
        """Keep a blob that was derived from a trace's values for as long as the trace."""
        self.index.write([("insert or ignore into blobs values (?, ?)", [trace.slot, blob])])

    def recall(self, key: str) -> str | None:
        """Something small that was worked out before."""
        for checksum, text in self.index.read(
            "select checksum, value from memo where key = ?", [key]
        ):
            if isinstance(text, str) and checksum == _checksum(key, text):
                return text
            self.index.write([("delete from memo where key = ?", [key])])
        return None

    def size(self) -> int:
        folders = (self.index.path.parent, self.blobs.folder)
        return sum(status.st_size for folder in folders for _, status in _files_in(folder))

    def evict(self, everything: bool = False, keep_superseded: int | None = None) -> None:
        """Drop the least recently used results that no cell shows, until the store fits its cap.

        With `keep_superseded`, a cell keeps no more than that many besides those that it shows.
        """
        index = self.index
        if not index.path.exists():
            return
        if everything:
            index.write([(f"delete from {table}", ()) for table in ("traces", "blobs", "shown")])
        sizes = dict(_files_in(self.blobs.folder))
        users: dict[str, set[str]] = {}
        blobs: dict[str, list[str]] = {}
        for slot, name in index.read("select slot, name from blobs join traces using (slot)"):
            users.setdefault(name, set()).add(slot)
            blobs.setdefault(slot, []).append(name)
        rows = index.read("""select slot, key, ifnull(length(body) + length(outputs), 0),
            slot in (select last from shown union select success from shown where success not null)
            from traces order by used""")
        total = sum(sizes[name].st_size for name in users if name in sizes)
        total += sum(row[2] for row in rows)
        per_key: dict[str, int] = {}
        for _, key, _, _ in rows:
            per_key[key] = per_key.get(key, 0) + 1
        statements: list[Statement] = []
        if everything or index.read("select 1 from memo limit 1 offset ?", [_MOST_MEMOS]):
            statements.append(("delete from memo where key != ?", [SALT]))
        freed = set()
        surplus = set() if keep_superseded is None else self._superseded(keep_superseded)
        for slot, key, length, is_shown in rows:
            fits = total <= self.cap_bytes and per_key[key] <= TRACES_PER_KEY
            if is_shown or (fits and slot not in surplus):
                continue
            per_key[key] -= 1
            total -= length
            statements += [(f"delete from {t} where slot = ?", [slot]) for t in ("traces", "blobs")]
            for name in blobs.get(slot, ()):
                users[name].discard(slot)
                if not users[name] and name in sizes:
                    total -= sizes[name].st_size
                    freed.add(name)
        if statements and not index.write(statements):
            return
        if statements or everything:
            index.read("pragma incremental_vacuum")
            index.read("pragma wal_checkpoint(truncate)")
        old = time.time() - _YOUNG_SECONDS
        for name, status in sizes.items():
            if not users.get(name) and (everything or name in freed or status.st_mtime < old):
                with suppress(OSError):
                    os.unlink(self.blobs.folder / name)

    def _superseded(self, keep: int) -> set[str]:
        query = """select slot from (
            select slot, row_number() over (
                partition by json_extract(body, '$.cell') order by used desc) as age
            from traces where json_valid(body) and json_extract(body, '$.source') != ''
            and slot not in (select last from shown union select ifnull(success, '') from shown)
        ) where age > ?"""
        return {slot for (slot,) in self.index.read(query, [keep])}

    def close(self) -> None:
        self.index.close()


def encode(trace: Trace) -> str:
    """All of a trace but its outputs, as JSON."""
    return json.dumps({name: getattr(trace, name) for name in _BODY}, separators=(",", ":"))


def _insertion(trace: Trace) -> Iterator[Statement]:
    body, outputs = encode(trace), trace.outputs_json
    row = [trace.slot, trace.key, time.time(), _checksum(body, outputs), body, outputs]
    yield "insert or replace into traces values (?, ?, ?, ?, ?, ?)", row
    yield "delete from blobs where slot = ?", [trace.slot]
    for name in trace.blobs:
        yield "insert into blobs values (?, ?)", [trace.slot, name]


def _checksum(body: str, outputs: str) -> str:
    return hash_bytes(body.encode(), outputs.encode())


def _decode(checksum: str, body: str, outputs: str) -> Trace | None:
    try:
        if checksum == _checksum(body, outputs):
            return Trace(**json.loads(body), outputs_json=outputs)
    except (ValueError, TypeError, AttributeError):
        pass
    return None


def _files_in(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):
        if not folder.is_symlink():
            for entry in os.scandir(folder):
                with suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        yield entry.name, entry.stat()
