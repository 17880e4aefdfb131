"""A cache of a notebook's traces, in front of the store."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing

from msgspec.structs import replace

from strata.cache.eviction import TRACES_PER_KEY
from strata.cache.file_states import FileStateCache
from strata.cache.history import Entry, ResultRecord
from strata.cache.memos import MemoCache
from strata.cache.store import Shown, Store
from strata.cache.trace import Trace
from strata.notebook.redaction import Redactor

_COMMIT_SECONDS = 0.02  # Quick cells share a commit, which would take longer than they do.
_OLD_PRIVATE_TRACES = 16  # Kept although no cell can use them, as an edit may be undone.


class TraceCache:
    """The traces of one notebook, and which of them each cell shows.

    New traces reach the store in batches. A private one, which holds a secret or could not be
    written, stays in memory only. If `is_detached`, so do failures and what cells show, and other
    sessions gain results from this one but are not otherwise affected.
    """

    def __init__(
        self, store: Store, memos: MemoCache, files: FileStateCache, is_detached: bool = False
    ) -> None:
        self._is_detached = is_detached
        self._own_shown: dict[str, Shown] = {}  # If it is detached.
        self.store, self._memos, self._files = store, memos, files
        self.opened = time.time()
        self.on_store_full: Callable[[], object] = lambda: None  # It may have passed its cap.
        self._secrets: Redactor | None = None
        self._scanned: tuple[Trace, Redactor, bool] | None = None  # By `prepare`, for `add`.
        self._written_ahead: Trace | None = None  # Likewise.
        self.unscanned: list[Trace] = []  # Large ones that may show a new secret.
        self._by_key: dict[str, list[Trace]] = {}
        self._shown: dict[str, Shown] = {}
        self._cancelled: list[str] = []
        self._private: dict[str, Trace] = {}  # By input key, oldest first.
        self._most_private = 2 * _OLD_PRIVATE_TRACES
        self._cells: Collection[str] = ()
        self._keys: Collection[str] = ()  # Of those cells, as they are now.
        self._unsaved: list[Trace] = []
        self._unsaved_shown: dict[str, Shown | None] = {}
        self.entry_maker: Callable[[Trace], Callable[[], Entry]] | None = None  # For the history.
        self._unmade_entries: list[tuple[Callable[[], Entry], bool]] = []  # True if private.
        self._unsaved_entries: list[Entry] = []
        self._refused_entries: list[Entry] = []
        self._refused: dict[str, Trace] = {}  # The private ones that the disk did not take.
        self._forever: Collection[str] = ()
        self._unsaved_forever: dict[str, bool] = {}
        self._timer: asyncio.TimerHandle | None = None
        store.index.changed_elsewhere()
        self._load()

    def under(self, key: str) -> Sequence[Trace]:
        """The successful runs with a cache key, newest first."""
        if key not in self._by_key:
            private = [trace for trace in self._private.values() if trace.key == key]
            found = sorted(private + self.store.traces(key), key=lambda trace: -trace.created)
            self._by_key[key] = [self._intern(trace) for trace in found if not trace.failure]
        return self._by_key[key]

    def last(self, cell: str) -> Trace | None:
        """The run that a cell last showed, failed or not."""
        shown = self._shown.get(cell)
        return shown.last if shown else None

    def last_success(self, cell: str) -> Trace | None:
        shown = self._shown.get(cell)
        return shown.success if shown else None

    def in_use(self) -> Iterator[Trace]:
        """Those that cells show, and the others in memory under cells' present keys."""
        for shown in self._shown.values():
            yield from filter(None, (shown.success, shown.last))
        for key in self._keys:
            yield from self._by_key.get(key, ())

    def is_private(self, trace: Trace) -> bool:
        return trace.input_key in self._private

    def keep_off_disk(self, secrets: Redactor) -> None:
        """Also take back what cells show of a new secret, which a later session may not know."""
        old, self._secrets = self._secrets, secrets
        if old is None or old is secrets:
            return
        new = Redactor({*secrets.secrets} - {*old.secrets})
        runs = (t for each in self._shown.values() for t in (each.success, each.last) if t)
        shown = {id(trace): trace for trace in runs if new}.values()
        self.unscanned += (trace for trace in shown if trace.is_large)
        self._take_back([t for t in shown if not t.is_large and t.shows_a_secret(new)], new)

    async def scan_in_thread(self) -> None:
        """Finish `keep_off_disk`, for the traces in `unscanned`."""
        while self.unscanned and self._secrets:
            trace = self.unscanned.pop()
            if await asyncio.to_thread(trace.shows_a_secret, self._secrets):
                self._take_back([trace], self._secrets)

    def _take_back(self, traces: list[Trace], new: Redactor) -> None:
        if found := [trace for trace in traces if not self.is_private(trace)]:
            self.commit()
            self.store.forget(found)
            for cell in {trace.cell for trace in found}:  # Its earlier results may show it too.
                slots = [each.slot for each in self.store.history(cell) if each.is_stored]
                earlier = ((slot, self.store.trace_in(slot)) for slot in slots)
                doomed = [s for s, t in earlier if t and (t.is_large or t.shows_a_secret(new))]
                self.store.forget_slots(doomed)
            self._private.update((trace.input_key, trace) for trace in found)

    async def prepare(self, trace: Trace) -> None:
        """Do in a thread the work of recording a large trace that grows with it."""
        secrets = self._secrets

        def work() -> tuple[bool, bool]:
            # Reading these cached properties computes them.
            _ = trace.input_key, trace.outputs, trace.loads, trace.named_loads, trace.file_summary
            self._files.uses(trace)
            return self.store.encode_ahead(trace), bool(secrets and trace.shows_a_secret(secrets))

        is_slow, is_private = await asyncio.to_thread(work)
        self._scanned = (trace, secrets, is_private) if secrets else None
        if is_slow and trace.source and not (is_private or trace.failure):
            self.commit()  # An unsaved trace may have the same slot, and must come first.
            entry = self.entry_maker(trace)() if self.entry_maker else None
            if await asyncio.to_thread(self.store.write_ahead, trace, entry):
                self._written_ahead = trace
        await self._files.check_in_thread(trace.files_written, [trace] * trace.has_many_files)

    async def load_in_thread(self, keys: Iterable[str]) -> None:
        """Do the slow part of `under` for these keys, and of watching what their cells show."""
        missing = [key for key in keys if key not in self._by_key]
        shown = [each.last for each in self._shown.values() if each.last.is_large]

        def load() -> list[Trace]:
            with closing(Store(self.store.notebook)) as store:  # A connection for this thread.
                traces = [trace for key in missing for trace in store.traces(key)]
            for trace in (*traces, *shown):
                _ = trace.input_key, trace.loads
            for trace in shown:
                _ = trace.outputs, self._files.uses(trace)
            return traces

        if missing:
            # The store refers to large traces weakly, so hold them until `under` has them.
            _held = await asyncio.to_thread(load)
            for key in missing:
                self.under(key)

    def _shows_a_secret(self, trace: Trace) -> bool:
        scanned, self._scanned = self._scanned, None
        if scanned and scanned[0] is trace and scanned[1] is self._secrets:
            return scanned[2]
        return bool(self._secrets and trace.shows_a_secret(self._secrets))

    def add(self, trace: Trace) -> None:
        if not trace.failure:
            others = [each for each in self.under(trace.key) if each.input_key != trace.input_key]
            alike = [each for each in others if each.is_parameterised == trace.is_parameterised]
            surplus = set(map(id, alike[TRACES_PER_KEY[trace.is_parameterised] - 1 :]))
            kept = (each for each in others if id(each) not in surplus)
            self._by_key[trace.key] = [self._intern(trace), *kept]
        elif self._is_detached:
            return
        self._private.pop(trace.input_key, None)
        self._refused.pop(trace.input_key, None)
        is_private = self._shows_a_secret(trace)
        is_written, self._written_ahead = self._written_ahead is trace, None
        if is_written and is_private:  # The secret became known meanwhile.
            self.store.forget([trace])
        if trace.source and not trace.failure and self.entry_maker:
            self._unmade_entries.append((self.entry_maker(trace), is_private))
            if is_written:
                self.make_entries()
                if (entry := self._unsaved_entries[-1]).git:  # Git may have answered meanwhile.
                    self.store.set_git_state(entry.record, entry.git)
        if is_private:
            self._private[trace.input_key] = trace
            self._forget_old_private()
            return
        self._unsaved.append(trace)
        if is_written or trace.has_side_effects or trace.duration_ms > _COMMIT_SECONDS * 1000:
            self.flush()
        else:
            loop = asyncio.get_running_loop()
            loop.call_soon(self.make_entries)  # By then the kernel has the next cell.
            self._timer = self._timer or loop.call_later(_COMMIT_SECONDS, self.flush)

    def make_entries(self) -> None:
        """Make the history's entries for the traces that were added."""
        unmade, self._unmade_entries = self._unmade_entries, []
        for make, is_private in unmade:
            self._unsaved_entries.append(make().as_private() if is_private else make())

    def set_git_state(self, record: ResultRecord, state: str) -> None:
        """Complete an entry of the history, saved or not."""
        for entries in (self._unsaved_entries, self._refused_entries):
            for place, entry in enumerate(entries):
                if entry.record.created == record.created:
                    entries[place] = replace(entry, git=state)
                    return
        self.store.set_git_state(record, state)

    def show(self, trace: Trace) -> None:
        if trace.cancelled:
            self._cancelled.append(trace.cell)
        self._shown[trace.cell] = self._unsaved_shown[trace.cell] = self._shown_with(trace)
        if self._is_detached:
            self._own_shown[trace.cell] = self._shown[trace.cell]

    def cancelled_cells(self) -> list[str]:
        """The cells that show a cancelled run."""
        shown = filter(None, map(self._shown.get, dict.fromkeys(self._cancelled)))
        self._cancelled = [each.last.cell for each in shown if each.last.cancelled]
        return list(self._cancelled)

    def keep_only(self, cells: Collection[str], keys: Collection[str]) -> None:
        """Let eviction have what deleted cells showed, and forget the traces of old sources."""
        for cell in [cell for cell in self._shown if cell not in cells]:
            del self._shown[cell]
            self._unsaved_shown[cell] = None
            self._files.forget_cell(cell)
        self._cells, self._keys = cells, keys
        if len(self._by_key) > 2 * len(keys) + 10:
            self._forget_old_keys()
        self._forget_old_private()

    def _forget_old_keys(self) -> None:
        self.commit()
        self._by_key = {key: self._by_key[key] for key in self._keys if key in self._by_key}

    def _forget_old_private(self) -> None:
        """Eviction never sees these. To cost little, this waits until there are several more."""
        if len(self._private) <= self._most_private:
            return
        self._forget_old_keys()  # Or `under` could give one that no longer counts as private.
        for key in {trace.key for trace in self._private.values() if trace.key in self._keys}:
            self.under(key)
        kept = {trace.input_key for trace in self.in_use()}
        for slot, trace in self._private.items():
            # One with no source is a loop's pass, a variant or a model's answer, under its own key.
            if trace.cell in self._cells and (not trace.source or trace.partial_work):
                kept.add(slot)
        kept.update([slot for slot in self._private if slot not in kept][-_OLD_PRIVATE_TRACES:])
        self._private = {slot: trace for slot, trace in self._private.items() if slot in kept}
        self._refused = {slot: trace for slot, trace in self._refused.items() if slot in kept}
        self._refused_entries = [entry for entry in self._refused_entries if entry.slot in kept]
        self._most_private = len(kept) + max(len(kept) // 4, _OLD_PRIVATE_TRACES)

    def keep_forever(self, forever: Collection[str], keys: Collection[str]) -> None:
        """Spare the traces under these keys from eviction, even after their cells are edited.

        `keys` has those of all cells, so that one whose annotation was removed loses that.
        """
        self._unsaved_forever |= {k: False for k in self._forever if k not in forever and k in keys}
        self._unsaved_forever |= {key: True for key in forever if key not in self._forever}
        self._forever = forever

    def retry(self) -> None:
        """`flush`, with the traces that the disk had no room for."""
        refused, self._refused = self._refused, {}
        for slot, trace in refused.items():
            del self._private[slot]
            if (shown := self._shown.get(trace.cell)) and shown.last is trace:
                self._unsaved_shown[trace.cell] = shown
        self._unsaved[:0] = refused.values()
        self._unsaved_entries[:0] = (e for e in self._refused_entries if e.slot in refused)
        self._refused_entries = []
        self.flush()

    def refresh(self) -> bool:
        """Load what other processes have stored. Returns whether there was anything."""
        self.commit()
        if not self.store.index.changed_elsewhere():
            return False
        self._unsaved_shown = {}
        self._load()
        return True

    def commit(self) -> None:
        """`flush`, if any trace is unsaved. The rest is not worth a commit of its own."""
        if self._unsaved or self._unsaved_entries or self._unmade_entries:
            self.flush()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self.make_entries()
        traces, shown, memos = self._unsaved, self._unsaved_shown, self._memos.unsaved
        if self._is_detached and shown:
            if self.store.index.path.exists():
                self.store.touch(each.last for each in shown.values() if each)
            shown = self._unsaved_shown = {}
        forever = self._unsaved_forever
        entries, self._unsaved_entries = self._unsaved_entries, []
        if traces or entries or ((shown or memos or forever) and self.store.index.path.exists()):
            self._unsaved, self._unsaved_shown, self._memos.unsaved = [], {}, {}
            forever |= {trace.key: True for trace in traces if trace.key in self._forever}
            if self.store.commit(traces, shown, memos, forever, entries):
                self._unsaved_forever = {}
                if traces and self.store.room < 0:
                    self.on_store_full()
            else:
                refused = {trace.input_key: trace for trace in traces}
                self._private |= refused
                self._refused |= refused
                self._refused_entries += entries

    def _load(self) -> None:
        self._by_key, self._shown = {}, self.store.shown() | self._own_shown
        self._cancelled = [cell for cell, each in self._shown.items() if each.last.cancelled]
        private = {trace.cell: trace for trace in self._private.values() if trace.source}
        for cell, trace in private.items():
            if cell not in self._shown or self._shown[cell].last.created < trace.created:
                self._shown[cell] = self._shown_with(trace)
        successes = (each.success for each in self._shown.values() if each.success)
        for trace in sorted(successes, key=lambda trace: -trace.created):
            self._files.assume_workers_unchanged(trace)

    def _shown_with(self, trace: Trace) -> Shown:
        return Shown(trace, self.last_success(trace.cell) if trace.failure else trace)

    def _intern(self, trace: Trace) -> Trace:
        """The object that its cell shows, if that is the same run: traces are compared by `is`."""
        self._files.add_signatures(trace)
        shown = self.last_success(trace.cell)
        if shown and (shown.input_key, shown.created) == (trace.input_key, trace.created):
            return shown
        return trace
