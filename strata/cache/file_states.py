"""A cache of the fingerprints of files and other resources, in front of the disk."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from msgspec import Struct

from strata.analysis import local_code
from strata.cache.dependencies import (
    EnvVariable,
    File,
    NamedValue,
    NotebookValue,
    Resource,
    TableSnapshot,
)
from strata.cache.file_checks import FileCheck
from strata.cache.file_index import MANY_FILES
from strata.cache.trace import LocalCode, Trace
from strata_kernel.common.disk import Fingerprinter, Signature, glob_start, is_settled, signature
from strata_kernel.common.records import RAN_A_COMMAND

NOT_VISIBLE = "?"  # The fingerprint of a file that only a sandboxed kernel may look at.
_MOST_REACHED = 1000
_SPARE_KNOWN = 200  # So that files are seldom forgotten, as cells are then validated again.
_MOST_TRIES = 3  # Of a check in a thread, which a refresh by another task outdates.

_Signatures = dict[Resource, tuple[str, Signature]]


class FileUse(Struct, frozen=True, gc=False):
    """A file, folder or local module that a cell used, for whoever watches them."""

    cell_id: str
    path: str  # Absolute. For a glob, the folder where it starts.
    is_deep: bool  # What lies in its subfolders counts too.
    is_written: bool
    file: Resource
    fingerprint: str | None  # When the cell used it.
    may_have_written_until: float  # Commands write unseen, so an earlier change may be the cell's.


class FileStateCache:
    """The fingerprints of files and environment variables, as of the last `refresh`.

    A trace with many files has a `FileCheck` instead, which can be put off and done in a thread.
    """

    def __init__(self, salted: Callable[[str], str], confined_to: Path | None = None) -> None:
        self.salted = salted
        self.disk = Fingerprinter("", str(confined_to) if confined_to else None)
        self.variables: Mapping[str, str] = {}  # What kernels start with.
        self.on_workers: dict[Resource, str | None] = {}  # As last seen there.
        self.of_tables: dict[TableSnapshot, str | None] = {}  # As last looked up.
        self.of_notebook_value: Callable[[NotebookValue], str | None] = lambda _: None
        self.of_named_value: Callable[[NamedValue], str | None] = lambda _: None
        self._known: dict[Resource, str | None] = {}
        self._most_known = _SPARE_KNOWN
        # The absolute path of a known file, and its signature then, which spares reading it again.
        self._signatures: _Signatures = {}
        self._uses: dict[str, tuple[Trace, list[FileUse]]] = {}  # By cell, for its last run.
        self._reached: dict[object, str | None] = {}
        self._refreshes = 0
        self._checks: dict[tuple[str, float], FileCheck] = {}  # By a trace's id and time.
        self._due_since = -math.inf  # A check that began before this is outdated.
        self._has_news = False  # A check has found other changes than the one before.
        # A task that has just used `check_in_thread`, when that began, and all that its `refresh`
        # need look at, if that is known.
        self._checked: tuple[object, float, list[Resource] | None] | None = None

    def forget_cell(self, cell: str) -> None:
        self._uses.pop(cell, None)

    def set_folder(self, working_dir: str, notebook: str = "") -> None:
        if working_dir != self.disk.root:
            self.disk = Fingerprinter(working_dir, self.disk.within)
            self._signatures, self._uses, self._checked = {}, {}, None
            self._checks, self._has_news = {}, bool(self._checks)
        self.disk.notebook = notebook

    @property
    def has_many(self) -> bool:
        return bool(self._checks) or self.is_slow_to_refresh

    @property
    def is_slow_to_refresh(self) -> bool:
        """Even with checks put off, as after a cell that wrote many files."""
        return len(self._known) > MANY_FILES

    @property
    def checked_traces(self) -> list[Trace]:
        return [check.trace for check in self._checks.values()]

    @property
    def unchecked_traces(self) -> list[Trace]:
        """Those whose check has been put off."""
        return [check.trace for check in self._checks.values() if check.began < self._due_since]

    def keep_checks(self, traces: Iterable[Trace]) -> None:
        kept = self._checks.keys() & {(trace.id, trace.created) for trace in traces}
        self._has_news |= len(kept) < len(self._checks)  # Whoever needs one will ask again.
        self._checks = {key: self._checks[key] for key in kept}

    def changed_since(self, trace: Trace) -> Mapping[File, str | None]:
        """Of a trace's many files on this machine, those that may have changed."""
        if (trace.id, trace.created) not in self._checks:
            self._take(FileCheck(trace).again(self.disk, self.read))
        return self._checks[trace.id, trace.created].changed

    def _take(self, check: FileCheck) -> None:
        old = self._checks.get(key := (check.trace.id, check.trace.created))
        if old is None or old.began < check.began:
            self._checks[key] = check
            self._has_news |= old is not None and old.changed != check.changed

    def fingerprint(self, resource: Resource) -> str | None:
        if resource not in self._known:
            self._known[resource] = self._read_and_sign(resource)
        return self._known[resource]

    def read(self, resource: Resource) -> str | None:
        """The fingerprint as it is now, bypassing the cache."""
        match resource:
            case File(path, worker=""):
                visible = self.disk.may_see(path)
                return self.disk.fingerprint(resource.view) if visible else NOT_VISIBLE
            case EnvVariable(name, worker=""):
                return self.salted(self.variables[name]) if name in self.variables else None
            case TableSnapshot():
                return self.of_tables.get(resource, "not seen yet")
            case NotebookValue():
                return self.of_notebook_value(resource)
            case NamedValue():
                return self.of_named_value(resource)
        return self.on_workers.get(resource, "not seen yet")

    def sources(self, paths: Sequence[str]) -> dict[str, bytes] | None:
        """Local modules' text, or None if one is missing or they are too large to analyse."""
        found, room = {}, local_code.MOST_BYTES
        for path in paths:
            if self.fingerprint(File(path)) in (None, NOT_VISIBLE):
                return None
            try:
                with open(self.disk.checked(path) or "", "rb") as file:
                    found[path] = file.read(room + 1)
            except OSError:
                return None
            if (room := room - len(found[path])) < 0:
                return None
        return found

    def hash_reached(self, code: LocalCode) -> str | None:
        """What `code.hash` would be now."""
        key = *code.roots, *((path, self.fingerprint(File(path))) for path in code.modules)
        if key not in self._reached:
            if len(self._reached) > _MOST_REACHED:
                self._reached.clear()
            sources = self.sources(code.modules)
            self._reached[key] = local_code.hash_reached(sources, code.roots) if sources else None
        return self._reached[key]

    def refresh(self, may_put_off: bool = False) -> bool:
        """Whether any fingerprint that was asked for has changed.

        With `may_put_off`, or straight after `check_in_thread`, it leaves `unchecked_traces`.
        """
        checked, self._checked, suspects = self._checked, None, None
        self._refreshes += 1
        if checked and checked[0] is asyncio.current_task():
            self._due_since, suspects = max(self._due_since, checked[1]), checked[2]
        else:
            self._due_since = time.monotonic()
            for check in () if may_put_off else list(self._checks.values()):
                self._take(check.again(self.disk, self.read))
        has_changed, self._has_news = self._has_news, False
        for resource in self._maybe_changed(list(self._known if suspects is None else suspects)):
            before, self._known[resource] = self._known[resource], self._read_and_sign(resource)
            has_changed |= before != self._known[resource]
        return has_changed

    def forget_unused(self, in_use: Iterable[Trace]) -> bool:
        """Once the known files have doubled, forget those that none of these traces used.

        Returns whether there were any. Whoever needs one of them must then ask again.
        """
        if (before := len(self._known)) <= self._most_known:
            return False
        used = (chain(t.files_read, t.files_written) for t in {id(t): t for t in in_use}.values())
        paths = {each.path for each in chain.from_iterable(used) if isinstance(each, File)}
        for unused in [r for r in self._known if isinstance(r, File) and r.path not in paths]:
            del self._known[unused]
            self._signatures.pop(unused, None)
        for path in set(self.disk.hashed) - paths:
            self.disk.hashed.pop(path, None)
        self._most_known = 2 * len(self._known) + _SPARE_KNOWN
        self._checked, self._refreshes = None, self._refreshes + 1  # Checks have the old files.
        return len(self._known) < before

    def _maybe_changed(self, resources: Iterable[Resource]) -> Iterator[Resource]:
        for resource in resources:
            signed = self._signatures.get(resource)
            if signed is None or signature(signed[0]) != signed[1]:
                yield resource

    def _read_and_sign(self, resource: Resource) -> str | None:
        self._signatures.pop(resource, None)
        return self._read_and_sign_into(self._signatures, resource)

    def _read_and_sign_into(self, signatures: _Signatures, resource: Resource) -> str | None:
        match resource:
            case File(path, "content" | "stat" | "exists", ""):
                now = signature(absolute := self.disk.absolute(path))
                is_trusted = now and is_settled(now[2])
                found = self.read(resource)
                if now and is_trusted and found not in (None, NOT_VISIBLE):
                    signatures[resource] = absolute, now
                return found
        return self.read(resource)

    async def check_in_thread(
        self, resources: Collection[Resource] = (), traces: Collection[Trace] = ()
    ) -> None:
        """Do the work of a `refresh` off the event loop, and read `resources` for the first time.

        Of the traces with many files, only `traces` are checked.
        If this task calls `refresh` before it awaits again, that skips the files found unchanged.
        """
        for _ in range(_MOST_TRIES):
            refreshes = self._refreshes
            await self._check_once(resources, traces)
            if self._refreshes == refreshes or not self.is_slow_to_refresh:
                return

    async def _check_once(self, resources: Iterable[Resource], traces: Iterable[Trace]) -> None:
        disk, refreshes, known = self.disk, self._refreshes, list(self._known)
        signatures: _Signatures = {}
        began = time.monotonic()
        checks = [self._checks.get((t.id, t.created)) or FileCheck(t) for t in traces]

        def check() -> tuple[list[Resource], dict[Resource, str | None]]:
            checks[:] = [each.again(disk, self.read) for each in checks]
            for each_check in checks:
                _ = each_check.trace.file_index  # Computed here, and not on the event loop.
            suspects = list(self._maybe_changed(known))
            for each in suspects:
                if isinstance(each, File):
                    self.read(each)  # So that its hash is at hand.
            new = (r for r in resources if isinstance(r, File) and r not in self._known)
            return suspects, {r: self._read_and_sign_into(signatures, r) for r in new}

        suspects, new = await asyncio.to_thread(check)
        if self.disk is not disk:
            return
        for done in checks:
            self._take(done)
        self._checked = asyncio.current_task(), began, None
        asyncio.get_running_loop().call_soon(setattr, self, "_checked", None)
        if self._refreshes != refreshes:
            return  # A cell may have written files since they were looked at.
        added = list(islice(self._known, len(known), None))
        for each in added:
            new.pop(each, None)
            signatures.pop(each, None)
        self._known.update(new)
        self._signatures.update(signatures)
        unsigned = new.keys() - signatures.keys()
        self._checked = asyncio.current_task(), began, [*suspects, *added, *unsigned]

    def add_signatures(self, trace: Trace) -> None:
        """Take the hashes that a kernel worked out, so that unchanged files are not read again."""
        if trace.has_many_files:
            return  # Its `FileCheck` has them.
        for path, (*signed, fingerprint) in trace.signatures.items():
            self.disk.hashed.setdefault(path, (tuple(signed), fingerprint))

    def assume_workers_unchanged(self, trace: Trace) -> None:
        """Until a worker or a catalog is asked, it is taken to be as the trace found it."""
        for resource, then in (*trace.files_written.items(), *trace.files_read.items()):
            if resource.worker:
                self.on_workers.setdefault(resource, then)
            elif isinstance(resource, TableSnapshot):
                self.of_tables.setdefault(resource, then)

    def uses(self, trace: Trace) -> Sequence[FileUse]:
        known = self._uses.get(trace.cell)
        if known is None or known[0] is not trace:
            known = self._uses[trace.cell] = trace, list(self._find_uses(trace))
        return known[1]

    def _find_uses(self, trace: Trace) -> Iterator[FileUse]:
        for file, then in dict([*trace.files_read.items(), *trace.files_written.items()]).items():
            if not isinstance(file, File) or file.worker:
                continue
            path, is_deep = file.path, file.aspect in ("tree", "reach")
            if file.aspect == "glob":
                path = glob_start(file.path)
                rest = file.path.removeprefix(path)
                is_deep = "/" in rest or "**" in rest
            may_have_written = trace.volatile == RAN_A_COMMAND and not path.endswith(".py")
            until = trace.created if may_have_written else 0.0
            is_written = file in trace.files_written
            absolute = self.disk.absolute(path)
            yield FileUse(trace.cell, absolute, is_deep, is_written, file, then, until)
