"""A notebook's stored results: traces in an index, and their values in blobs."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from strata.cache.eviction import REPLACED, Eviction, files_in
from strata.cache.history import (
    CREATE,
    EXISTS,
    RECORDS_PER_CELL,
    SURPLUS,
    Entry,
    ResultRecord,
    decode_record,
    insertion,
)
from strata.cache.index import FOLDER, Index, Statement
from strata.cache.trace import Trace
from strata.notebook import locations
from strata.notebook.errors import NotebookError
from strata_kernel.common.blobs import Blobs, hash_bytes

DEFAULT_CAP_BYTES = 10 * 2**30
SALT = "salt"  # The one memo that cannot be worked out again.
_HISTORY_BYTES = 2**18, 2**25  # It may take a tenth of the cap, within these bounds.
_MOST_MEMOS = 20_000
_MEMO_SHARE, _FEW_MEMO_BYTES = 8, 2**17  # Memos may take this fraction of the cap, or this much.
# A store that is full, or of unknown size, may grow by this fraction of its cap.
_GROWTH_SHARE = 16
_SLOW_ROW_CHARACTERS = 2**22  # Writing this many takes 20 ms.
_INSERT = "insert or replace into traces select ?1, ?2, ?3, ?4, ?5, ?6"
_UNLESS_WRITTEN = " where not exists (select 1 from traces where slot = ?1 and checksum = ?4)"
_FORGET_MEMOS: Statement = "delete from memo where key != ?", [SALT]
_REPLACE_BLOBS = """update or replace blobs set slot = ?
    where slot = ? and name not in (select value from json_each(?))"""
_UNRECORDED = """select slot, json_extract(body, '$.cell') from traces
    where slot not in ({}) and case when json_valid(body)
        then json_extract(body, '$.source') != ''
        and json_extract(body, '$.failure') is null end"""
# The keys of `@cache forever` cells. Older stores of the same format lack this table.
_FOREVER = "create table if not exists forever (key text primary key) without rowid"

# The large traces that this process has in memory, by index and checksum, to spare decoding them.
_large: WeakValueDictionary[tuple[Path, str], Trace] = WeakValueDictionary()
_IS_KNOWN = "checksum in (select value from json_each(?1))"


class Shown(NamedTuple):
    """The run that a cell last showed, and the last of those that succeeded."""

    last: Trace
    success: Trace | None


class Store:
    """A notebook's traces and blobs on disk.

    Several processes may use it at once, and its folder may be deleted at any time.
    """

    def __init__(self, notebook: Path, cap_bytes: int = DEFAULT_CAP_BYTES) -> None:
        self.notebook, self.cap_bytes = notebook, cap_bytes
        self.index = Index(notebook)
        self.blobs = Blobs(self.index.path.parent / "blobs")
        self._encoded: dict[int, tuple[Trace, tuple[str, str]]] = {}  # By the trace's `id()`.
        self.room = cap_bytes // _GROWTH_SHARE  # What commits may add before `evict` is due.

    def traces(self, key: str) -> list[Trace]:
        """The traces with a cache key, newest first, failures included."""
        return list(self._select("key = ? order by rowid desc", key).values())

    def holding(self, value: str) -> list[Trace]:
        """The traces that mention a value's hash or handle. This reads the whole index."""
        return list(self._select("instr(body, ?) limit 20", json.dumps(value)).values())

    def trace_in(self, slot: str) -> Trace | None:
        return self._select("slot = ?", slot).get(slot)

    def history(self, cell: str) -> list[Entry]:
        """The records of a cell's results, evicted or not."""
        query = """select checksum, body, slot, git, slot in (select slot from traces)
            from history where cell = ?"""
        return [
            Entry(record, str(slot), str(git), bool(is_stored))
            for checksum, body, slot, git, is_stored in self._read_history(query, [cell])
            if (record := decode_record(checksum, body))
        ]

    def unrecorded(self) -> list[tuple[str, str]]:
        """The slot and cell of each result with no record, as from an earlier release."""
        recorded = "select slot from history" if self.index.read(EXISTS) else ""
        return self.index.read(_UNRECORDED.format(recorded))

    def set_git_state(self, record: ResultRecord, state: str) -> None:
        update = "update history set git = ? where cell = ? and created = ?"
        self.index.write([*CREATE, (update, [state, record.cell, record.created])])

    def shown(self) -> dict[str, Shown]:
        traces = self._select("slot in (select last from shown union select success from shown)")
        return {
            cell: Shown(trace, traces.get(success))
            for cell, last, success in self.index.read("select cell, last, success from shown")
            if (trace := traces.get(last) or traces.get(success))
        }

    def _select(self, condition: str, *parameters: str) -> dict[str, Trace]:
        """The undamaged traces, by slot."""
        path = self.index.path
        known = {checksum: trace for (at, checksum), trace in _large.copy().items() if at == path}
        query = f"""select slot, checksum, iif({_IS_KNOWN}, '', body), iif({_IS_KNOWN}, '', outputs)
            from traces where {condition}"""
        found = {}
        for slot, checksum, *row in self.index.read(query, [json.dumps([*known]), *parameters]):
            if trace := known.get(checksum) or _decode(checksum, *row):
                found[slot] = self._remember(checksum, trace)
        return found

    def _remember(self, checksum: str, trace: Trace) -> Trace:
        return _large.setdefault((self.index.path, checksum), trace) if trace.is_large else trace

    def encode_ahead(self, trace: Trace) -> bool:
        """Do the slow part of a trace's `commit`, in any thread. True if writing is slow too."""
        self._encoded = {id(trace): (trace, encoded := _encode(trace))}
        return len(encoded[1]) + len(trace.outputs_json) > _SLOW_ROW_CHARACTERS

    def write_ahead(self, trace: Trace, entry: Entry | None) -> bool:
        """Write an encoded trace in any thread, so that its `commit` finds it there."""
        with closing(Store(self.notebook)) as store:  # A connection for this thread.
            store.blobs, store._encoded = self.blobs, dict(self._encoded)
            return store.commit([trace], {}, {}, entries=[entry] if entry else [])

    def _insertion(self, trace: Trace) -> Iterator[Statement]:
        ahead = self._encoded.pop(id(trace), None)
        checksum, body = ahead[1] if ahead else _encode(trace)
        self._remember(checksum, trace)
        row = [trace.input_key, trace.key, time.time(), checksum, body, trace.outputs_json]
        yield _INSERT + (_UNLESS_WRITTEN if ahead else ""), row
        replaced = [f"{REPLACED}{time.time()}", trace.input_key, json.dumps(list(trace.blobs))]
        yield _REPLACE_BLOBS, replaced
        for name in trace.blobs:
            yield "insert or ignore into blobs values (?, ?)", [trace.input_key, name]

    def commit(
        self,
        traces: Iterable[Trace],
        shown: Mapping[str, Shown | None],
        memos: Mapping[str, str],
        forever: Mapping[str, bool] | None = None,
        entries: Sequence[Entry] = (),
    ) -> bool:
        """Add traces, whose blobs are in place, and say what cells show. None forgets a cell.

        The first text given for a memo's key stays. `forever` says, by cache key, whether traces
        are spared by eviction. `entries` go into the history.
        """
        traces = list(traces)
        statements = [*CREATE] if entries else []
        statements += (statement for entry in entries for statement in insertion(entry))
        statements += (statement for trace in traces for statement in self._insertion(trace))
        size = sum(len(each) for _, row in statements for each in row if isinstance(each, str))
        if size and not self.blobs.has_room(size, may_use_floor=True):
            return False
        if forever is not None:
            statements.append((_FOREVER, ()))
            add = "insert or ignore into forever select key from traces where key = ? limit 1"
            remove = "delete from forever where key = ?"
            statements += [(add if is_kept else remove, [key]) for key, is_kept in forever.items()]
        for key, text in memos.items():
            row = [key, _checksum(key, text), text]
            statements.append(("insert or ignore into memo values (?, ?, ?)", row))
        for cell, each in shown.items():
            if each is None:
                statements.append(("delete from shown where cell = ?", [cell]))
                continue
            slots = [each.last.input_key, each.success and each.success.input_key]
            statements.append(("insert or replace into shown values (?, ?, ?)", [cell, *slots]))
            statements.append(
                ("update traces set used = ? where slot = ?", [time.time(), slots[0]])
            )
        for name in {name for trace in traces for name in trace.blobs}:
            try:
                size += self.blobs.path(name).lstat().st_size
            except OSError:  # A large one, which is still being written.
                self.room = -1
        self.room -= size + sum(map(len, memos.values()))
        return self.index.write(statements)

    def touch(self, traces: Iterable[Trace]) -> None:
        """Count traces as used now, for eviction."""
        query = "update traces set used = ? where slot = ?"
        self.index.write((query, [time.time(), trace.input_key]) for trace in traces)

    def forget(self, traces: Iterable[Trace]) -> None:
        self.forget_slots([trace.input_key for trace in traces])

    def forget_slots(self, slots: Sequence[str]) -> None:
        tables = ("traces", "blobs", "history")
        deletions = ((f"delete from {t} where slot = ?", [s]) for s in slots for t in tables)
        self.index.write([*CREATE, *deletions])

    def attach(self, trace: Trace, blob: str) -> None:
        """Keep a blob that was derived from a trace's values for as long as the trace."""
        self.index.write([("insert or ignore into blobs values (?, ?)", [trace.input_key, blob])])

    def recall(self, key: str) -> str | None:
        """The text of a memo, if it is there and undamaged."""
        for checksum, text in self.index.read(
            "select checksum, value from memo where key = ?", [key]
        ):
            if isinstance(text, str) and checksum == _checksum(key, text):
                return text
            self.index.write([("delete from memo where key = ?", [key])])
        return None

    def size(self) -> int:
        folders = (self.index.path.parent, self.blobs.folder)
        return sum(status.st_size for folder in folders for _, status in files_in(folder))

    def eviction(self) -> Eviction:
        return Eviction(self.index, self.blobs.folder)

    def evict(self, keep_superseded: int | None = None) -> None:
        """Drop the least recently used results that can be made again, until it fits its cap.

        With `keep_superseded`, a cell keeps no more than that many besides those that it shows.
        """
        query = "select count(*), total(length(key) + length(checksum) + length(value)) from memo"
        count, memo_bytes = next(iter(self.index.read(query)), (0, 0))
        if count > _MOST_MEMOS or memo_bytes > max(self.cap_bytes // _MEMO_SHARE, _FEW_MEMO_BYTES):
            self.index.write([_FORGET_MEMOS])
            self.index.shrink()
            memo_bytes = 0
        plan, cap = self.eviction(), self.cap_bytes - int(memo_bytes) - self._trim_history()
        plan.drop_surplus(keep_superseded)
        for result in plan.replaceable():
            if plan.size > cap:
                plan.drop(result)
        plan.apply()
        self.room = max(cap - plan.size, self.cap_bytes // _GROWTH_SHARE)

    def clear(self) -> None:
        """Delete every result, and give its space back. It needs no free space itself."""
        try:
            locations.runtime_path(self.notebook, FOLDER)
        except NotebookError:  # A link leads elsewhere, to files that are not the store's.
            return
        for name, _ in files_in(self.blobs.folder):
            with suppress(OSError):
                os.unlink(self.blobs.folder / name)
        if not self.index.path.exists():
            return
        tables = ("traces", "blobs", "shown", "forever", "history")
        deletions = [(f"delete from {table}", ()) for table in tables]
        if self.index.write([(_FOREVER, ()), *CREATE, *deletions, _FORGET_MEMOS]):
            self.index.shrink()
        else:
            self.index.discard()

    def close(self) -> None:
        self.index.close()

    def _trim_history(self) -> int:
        """Returns how many bytes are left in it."""
        least, most = _HISTORY_BYTES
        limits = [RECORDS_PER_CELL, min(max(self.cap_bytes // 10, least), most)]
        if surplus := self._read_history(SURPLUS, limits):
            self.index.write(("delete from history where slot = ?", row) for row in surplus)
        return sum(int(size) for (size,) in self._read_history("select total(size) from history"))

    def _read_history(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        """To query a table that is not there would count as damage."""
        return self.index.read(query, parameters) if self.index.read(EXISTS) else []


def _encode(trace: Trace) -> tuple[str, str]:
    body = trace.encode()
    return _checksum(body, trace.outputs_json), body


def _checksum(body: str, outputs: str) -> str:
    return hash_bytes(body.encode(), outputs.encode())


def _decode(checksum: str, body: str, outputs: str) -> Trace | None:
    try:
        if checksum == _checksum(body, outputs):
            return Trace.decode(json.loads(body), outputs)
    except (ValueError, TypeError, AttributeError):
        pass
    return None


def artifact_uri(artifact_id: str) -> str:
    """The URI of a stored value. Ids are digests of content, so each has only one version."""
    return f"strata://artifact/{artifact_id}@v=1"
