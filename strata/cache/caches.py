"""What is known of past runs and of the disk, held in memory in front of the store."""

from __future__ import annotations

import asyncio
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from strata.cache.node import OUT_OF_SIGHT, Node
from strata.cache.store import SALT, TRACES_PER_KEY, Shown, Store
from strata.cache.trace import AFAR, VARIABLE, Trace
from strata.environments.environment import Environment
from strata_kernel.common import disk
from strata_kernel.common.disk import Fingerprinter, path_of
from strata_kernel.common.records import RAN_A_COMMAND, digest

_COMMIT_SECONDS = 0.02  # Quick cells share a commit, which would take longer than they do.


class Ledger:
    """The survey's `Records`."""

    def __init__(self, store: Store, working_dir: str, confined_to: Path | None = None) -> None:
        self.store = store
        self.variables: Mapping[str, str] = {}  # What kernels start with.
        self.settled: set[str] = set()  # The slots of the traces that the present run accepted.
        self.disk = Fingerprinter(working_dir, str(confined_to) if confined_to else None)
        self.afar: dict[str, str | None] = {}  # What was last seen on workers.
        self._seen: dict[str, str | None] = {}
        self._private: dict[str, Trace] = {}  # By slot: not in the store, so not to be forgotten.
        self._unsaved: dict[str, Shown | None] = {}
        self._memos: dict[str, str] = {}
        self._waiting: list[Trace] = []  # For the next commit.
        self._timer: asyncio.TimerHandle | None = None
        store.index.changed_elsewhere()
        self._load()

    def _load(self) -> None:
        self._traces: dict[str, list[Trace]] = {}
        self._shown = self.store.shown()
        self._cancelled = [cell for cell, each in self._shown.items() if each.last.cancelled]
        for cell, trace in {
            each.cell: each for each in self._private.values() if not each.is_part
        }.items():
            if cell not in self._shown or self._shown[cell].last.created < trace.created:
                self._shown[cell] = self._after(trace)
        successes = (each.success for each in self._shown.values() if each.success)
        for trace in sorted(successes, key=lambda trace: -trace.created):
            for view, then in {**trace.files_read, **trace.files_written}.items():
                if path_of(view).startswith(AFAR):
                    self.afar.setdefault(view, then)

    def traces(self, key: str) -> Sequence[Trace]:
        if key not in self._traces:
            private = [trace for trace in self._private.values() if trace.key == key]
            found = sorted(private + self.store.traces(key), key=lambda trace: -trace.created)
            self._traces[key] = [self._known(trace) for trace in found if not trace.failure]
        return self._traces[key]

    def _known(self, trace: Trace) -> Trace:
        for view, (*signature, fingerprint) in trace.signatures.items():
            self.disk.hashed.setdefault(view, (tuple(signature), fingerprint))
        shown = self.last_success(trace.cell)
        return (
            shown if shown and (shown.slot, shown.created) == (trace.slot, trace.created) else trace
        )

    def last(self, cell: str) -> Trace | None:
        shown = self._shown.get(cell)
        return shown.last if shown else None

    def last_success(self, cell: str) -> Trace | None:
        shown = self._shown.get(cell)
        return shown.success if shown else None

    def cancelled(self) -> list[str]:
        """The cells whose last run was cancelled since this was last asked."""
        cells, self._cancelled = self._cancelled, []
        return [cell for cell in cells if (last := self.last(cell)) and last.cancelled]

    def is_private(self, trace: Trace) -> bool:
        return trace.slot in self._private

    def is_settled(self, trace: Trace) -> bool:
        return trace.slot in self.settled

    def on_disk(self, view: str) -> str | None:
        if view not in self._seen:
            self._seen[view] = self.look_now(view)
        return self._seen[view]

    async def hash_ahead(self, views: Collection[str]) -> None:
        """Read changed files in a thread, so that the next look finds their hashes ready."""
        views = {*views, *self._seen}
        await asyncio.to_thread(lambda: [self.look_now(view) for view in views])

    def look_now(self, view: str) -> str | None:
        if path_of(view).startswith(AFAR):
            return self.afar.get(view, "not seen yet")
        if not view.startswith(VARIABLE):
            return (
                self.disk.fingerprint(disk.PathView.decode(view))
                if self.disk.may_see(path_of(view))
                else OUT_OF_SIGHT
            )
        value = self.variables.get(view.removeprefix(VARIABLE))
        return None if value is None else self.salted(value)

    def look_again(self) -> bool:
        """Whether any file that a judgement rested on has changed."""
        before, self._seen = self._seen, {view: self.look_now(view) for view in self._seen}
        return before != self._seen

    def move_to(self, working_dir: str) -> None:
        if working_dir != self.disk.root:
            self.disk = Fingerprinter(working_dir, self.disk.within)

    def catch_up(self) -> bool:
        """Take in what other processes have stored, and say whether there was anything."""
        self.commit_waiting()
        if not self.store.index.changed_elsewhere():
            return False
        self._unsaved = {}
        self._load()
        return True

    def record(self, trace: Trace, private: bool = False) -> None:
        """Add a new trace as what its cell shows. A private one never reaches the disk."""
        self._cancelled += [trace.cell] * trace.cancelled
        self.show(trace)
        self.keep(trace, private)

    def keep(self, trace: Trace, private: bool = False) -> None:
        """Add a trace that no cell need show, such as that of one pass of a loop."""
        if not trace.failure:
            others = [each for each in self.traces(trace.key) if each.slot != trace.slot]
            self._traces[trace.key] = [self._known(trace), *others[: TRACES_PER_KEY - 1]]
        self._private.pop(trace.slot, None)
        if private:
            self._private[trace.slot] = trace
            return
        self._waiting.append(trace)
        if trace.reaches_outside or trace.duration_ms > _COMMIT_SECONDS * 1000:
            self.commit_waiting()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_COMMIT_SECONDS, self.flush)

    def show(self, trace: Trace) -> None:
        self._shown[trace.cell] = self._unsaved[trace.cell] = self._after(trace)

    def _after(self, trace: Trace) -> Shown:
        return Shown(trace, self.last_success(trace.cell) if trace.failure else trace)

    def keep_only(self, cells: Collection[str], nodes: Collection[Node]) -> None:
        """Let eviction have what deleted cells showed, and forget the traces of old sources."""
        for cell in [cell for cell in self._shown if cell not in cells]:
            del self._shown[cell]
            self._unsaved[cell] = None
        if len(self._traces) > 2 * len(nodes) + 10:
            self.commit_waiting()
            keys = {node.key for node in nodes}
            self._traces = {key: each for key, each in self._traces.items() if key in keys}

    def commit_waiting(self) -> None:
        if self._waiting:
            self.flush()

    def flush(self) -> None:
        """Commit the traces that wait, and with them what cells show."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._waiting or ((self._unsaved or self._memos) and self.store.index.path.exists()):
            traces, shown, memos = self._waiting, self._unsaved, self._memos
            self._waiting, self._unsaved, self._memos = [], {}, {}
            if not self.store.commit(traces, shown, memos):
                self._private.update((trace.slot, trace) for trace in traces)

    def memo(self, key: str, work_out: Callable[[], str]) -> str:
        key = digest(key)
        text = self._memos.get(key) or self.store.recall(key)
        if text is None:
            text = self._memos[key] = work_out()
        return text

    def note_environment(self, environment: Environment) -> None:
        self.memo(environment.fingerprint, lambda: json.dumps(dict(environment.packages)))

    def packages(self, fingerprint: str) -> Mapping[str, str]:
        key = digest(fingerprint)
        return json.loads(self._memos.get(key) or self.store.recall(key) or "{}")

    def salted(self, secret: str) -> str:
        return digest(self._salt, secret)

    @cached_property
    def _salt(self) -> str:
        if not self.store.recall(SALT):
            self.store.commit([], {}, {SALT: os.urandom(16).hex()})
        return self.store.recall(SALT) or os.urandom(16).hex()


class FileUse(Struct, frozen=True):
    cell_id: str
    path: str  # Absolute. Of a pattern, the folder where it starts.
    is_deep: bool  # What lies in its subfolders counts too.
    is_written: bool
    view: str
    fingerprint: str | None  # When the cell used it.
    may_have_written_until: float  # Commands write unseen, so a change before then may be its own.


def file_uses(trace: Trace, ledger: Ledger) -> Iterator[FileUse]:
    for view, fingerprint in {**trace.files_read, **trace.files_written}.items():
        if disk.path_of(view).startswith((VARIABLE, AFAR)):
            continue
        path, is_deep = disk.path_of(view), view.startswith(disk.TREE)
        if view.startswith(disk.GLOB) and (wild := re.search(r"[^/]*[*?[].*", path, re.DOTALL)):
            path, is_deep = path[: wild.start()], "/" in wild[0] or "**" in wild[0]
        is_suspect = trace.volatile == RAN_A_COMMAND and not path.endswith(".py")
        yield FileUse(
            trace.cell,
            ledger.disk.absolute(path),
            is_deep,
            view in trace.files_written,
            view,
            fingerprint,
            trace.created if is_suspect else 0.0,
        )
