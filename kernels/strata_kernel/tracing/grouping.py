"""After a cell: which values it changed, which of them share objects, and their alias groups."""

from __future__ import annotations

import itertools
import linecache
import math
import os
import re
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from strata_kernel import system
from strata_kernel.common import strings
from strata_kernel.common.blobs import Blobs
from strata_kernel.common.code import analyse_code
from strata_kernel.common.records import NameKind, Trait, digest, is_variable
from strata_kernel.rules import libraries, objects
from strata_kernel.tracing import definitions, faithfulness, hidden_functions, object_types, queries
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.figures import FigureParts
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.live_values import AliasGroup, LiveValue, LiveValues
from strata_kernel.tracing.object_types import ATOMS, belongs_to_library, is_immutable, package_of
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.snapshot import ImportedName, NotebookScope, Snapshot

_MOST_STRINGS = 5000
_SEARCHED_PICKLE_BYTES = 1 << 20
_PLAIN_TRAIT_BYTES = 1 << 18  # A smaller value is quicker to hash again than to reason about.
# The ways to get at a frame's memory that copy-on-write does not notice.
_RAW_COLUMNS = re.compile(r"\.(?:array|_?values|to_numpy|setflags|writeable|_mgr)\b|asarray")


@dataclass(frozen=True)
class GroupContext:
    """What a cell's new groups need to know of the cell."""

    blobs: Blobs
    lineage: str  # Identifies the values that have no content hash.
    time_limit: float  # Seconds that one value may take to pickle.
    secrets: Collection[bytes]
    paths: Collection[str]  # The files that the cell used.
    folder: str  # The working folder.
    forward: Collection[str]  # As in `Hints`.
    cell: RunningCell
    is_cheap_to_replay: bool = False  # It was quick, and had no effect outside the kernel.
    seconds_to_remake: float = math.inf  # Finite if a replay would give the same values unaided.


@dataclass(eq=False)
class _Member:
    """A part of a future group: a written value, or a whole group that was read."""

    values: dict[str, Any]
    snapshot: Snapshot
    mutable: bool
    hashes: dict[str, str]
    unchanged: LiveValue | None = None  # Its existing group, if the cell did not change it.
    versions: Mapping[str, str] | None = None  # As in `LiveValue`, if only widgets' traits changed.
    is_figure: bool = False  # Its values are parts of one, and its snapshot is fit to store.


class GroupBuilder:
    """A collector of one cell's reads and writes, which `build` turns into stored alias groups."""

    def __init__(
        self, values: LiveValues, scope: NotebookScope, imports: ImportTracer, context: GroupContext
    ) -> None:
        self._live, self._scope, self._imports, self._context = values, scope, imports, context
        self._steps: list[Callable[[], None]] = []
        self._is_frugal = False  # Memory ran out, so no variable is walked.
        self._members: list[_Member] = []
        self._snapshots: list[Snapshot] = []
        # The groups that the cell changed, each with the snapshot that showed it.
        self._changed: list[tuple[dict[str, Any], Snapshot]] = []
        self._figures = FigureParts()
        self.groups: list[AliasGroup] = []
        self.mutated: list[str] = []  # As in `Report`.
        self.regrouped: list[str] = []
        self.holds_location = False  # A new value has the project's path in it.

    def add_read(self, live: LiveValue, names: Collection[str]) -> None:
        """Add a mutable input group. `names` are those of its names that were not rebound."""
        self._steps.append(partial(self._read, live, names))

    def add_write(
        self,
        name: str,
        value: object,
        imported: ImportedName | None = None,
        before: LiveValue | None = None,
    ) -> None:
        """Add a binding. `before` is the name's earlier value, which this may turn out to equal."""
        self._steps.append(partial(self._write, name, value, imported, before))

    def build(self) -> None:
        """If memory runs out, it starts again, and leaves the values unstored in this kernel."""
        try:
            # A collection would only walk what the snapshots hold, and find all of it in use.
            with suppress(MemoryError), system.collector_paused():
                return self._build()
            self._is_frugal = True
            self.groups, self.mutated, self.regrouped = [], [], []
            return self._build()
        finally:
            self._steps = []

    def _read(self, live: LiveValue, names: Collection[str]) -> None:
        names = [name for name in names if name in live.values]
        values, group = {name: live.values[name] for name in names}, live.group
        if not values:  # The objects may have changed, and no name is left to record that under.
            self._live.drop(live)
            return
        if live.frame_watch and self._may_reach_raw_columns:
            live.frame_watch = None
        snapshot = Snapshot().abandoned() if self._is_frugal else live.take_snapshot(self._scope)
        self._snapshots.append(snapshot)
        is_same = snapshot.fingerprint == live.fingerprint and not live.was_lost_in(snapshot)
        if not is_same and len(live.values) == 1:
            snapshot = self._verified(values, snapshot)
            # What changed may be only a cache, which loading makes again.
            is_same = snapshot.storable and not snapshot.doubtful and snapshot.digest == group.id
            live.fingerprint = snapshot.fingerprint
        is_same = is_same and (not live.has(Trait.OPAQUE) or self._was_only_queried(live))
        if is_same and not live.had_widgets_set_by(self._context.cell.request["cell"]):
            if not live.frame_watch and snapshot.frame_roots:
                live.watch_frame()
            hashes = {name: group.hashes[name] for name in names}
            self._members.append(_Member(values, snapshot, True, hashes, live))
            return
        self._live.drop(live)
        self.mutated += names
        self.regrouped += group.hashes
        if is_same and len(values) == len(live.values):
            self._add_member(values, snapshot).versions = live.versions or {"": group.id}
            return
        if not snapshot.complete:
            snapshot.inherit(group.needs, group.assigns, group.packages)
        if not snapshot.complete or len(live.values) == 1:
            self._add_member(values, snapshot)
            return
        if snapshot.fingerprint != live.fingerprint:  # Otherwise it may leave out new caches.
            self._changed.append((dict(live.values), snapshot))
        for name, value in values.items():  # They may no longer share anything.
            self._write(name, value, time_limit=math.inf)

    def _write(
        self,
        name: str,
        value: object,
        imported: ImportedName | None = None,
        before: LiveValue | None = None,
        time_limit: float | None = None,
    ) -> None:
        if imported:
            snapshot = self._take_snapshot({name: imported})
            snapshot.traits.add(Trait.LIBRARY)
            self._members.append(_Member({name: value}, snapshot, False, {name: snapshot.digest}))
        elif before or not self._figures.add(name, value):
            snapshot = self._take_snapshot({name: value}, time_limit)
            member = self._add_member({name: value}, snapshot)
            is_known = bool(snapshot.fingerprint) and not snapshot.doubtful
            is_same = before and is_known and snapshot.fingerprint == before.fingerprint
            if before and is_same and not before.has(Trait.OPAQUE):
                before.values, before.filled = member.values, snapshot.filled
                before.watch_frame()
                member.unchanged, member.hashes = before, before.group.hashes

    def _write_figure(self, parts: dict[str, Any]) -> None:
        limit = None if parts.keys().isdisjoint(self.mutated) else math.inf
        member = self._add_member(parts, self._take_snapshot(parts, limit))
        member.is_figure = True
        if len(parts) > 1:
            member.hashes = {name: digest(each, name) for name, each in member.hashes.items()}

    def _build(self) -> None:
        classes = self._scope.classes
        try:
            for step in self._steps:
                step()
            for parts in self._figures.take():
                self._write_figure(parts)
            while classes.new:
                name, cls = classes.new.popitem()
                self._live.drop_users_of([name])
                self.add_write(name, cls)  # For a second attempt.
                self._write(name, cls)
            for cluster in _clusters(self._members):
                self._build_group(cluster)
        finally:
            for snapshot in self._snapshots:
                snapshot.release()
            self._members, self._snapshots, self._changed = [], [], []
            self._figures.take()

    def _take_snapshot(
        self, values: Mapping[str, Any], limit: float | None = None, viewed: Collection[int] = ()
    ) -> Snapshot:
        if self._is_frugal and not all(itertools.starmap(_is_quick_to_walk, values.items())):
            return Snapshot().abandoned()
        taken = (each for old, each in self._changed if not viewed and _are_the_same(old, values))
        seconds = limit or self._context.time_limit
        snapshot = next(taken, None) or take_snapshot(values, self._scope, seconds, viewed)
        self._snapshots.append(snapshot)
        return self._verified(values, snapshot)

    def _verified(self, values: Mapping[str, Any], snapshot: Snapshot) -> Snapshot:
        snapshot = faithfulness.verified(values, snapshot, self._scope)
        self._snapshots.append(snapshot)
        # Only a replay can bring back a variable. Process state is restored from its pickle.
        is_state = any(map(NameKind.STATE.matches, values))
        if snapshot.doubtful and self._context.is_cheap_to_replay and not is_state:
            snapshot.storable = False
        return snapshot

    @cached_property
    def _source(self) -> str:
        return "".join(linecache.getlines(self._context.cell.request["file"]))

    @cached_property
    def _input_code(self) -> list[AliasGroup]:
        return [group for group in self._context.cell.groups.values() if Trait.CODE in group.traits]

    @property
    def _may_reach_raw_columns(self) -> bool:
        changes_objects = any(Trait.MUTATES_OBJECTS in group.traits for group in self._input_code)
        return changes_objects or _RAW_COLUMNS.search(self._source) is not None

    def _was_only_queried(self, live: LiveValue) -> bool:
        classes = map(object_types.ancestry, map(type, live.values.values()))
        if live.has(Trait.CODE) or any(map(objects.CONNECTIONS.isdisjoint, classes)):
            return False
        if any(not live.values.keys().isdisjoint(group.needs) for group in self._input_code):
            return False
        return queries.only_queries(self._source, live.values, self._context.cell.before)

    def _note_code_in_reach(self, snapshot: Snapshot) -> None:
        """A native object may have kept any function that the cell was given or made."""
        for group in self._input_code:
            snapshot.inherit(group.needs, group.assigns, group.packages)
            snapshot.traits.add(Trait.CODE)
        if "lambda" in self._source or "def " in self._source:
            file = self._context.cell.request["file"]
            for code in hidden_functions.code_from(file, self._scope.namespace):
                analysis = analyse_code(code)
                snapshot.inherit(analysis.reads, analysis.assigns, ())
                snapshot.traits.add(Trait.CODE)

    def _add_member(self, values: dict[str, Any], snapshot: Snapshot) -> _Member:
        mutable = any(_is_mutable(name, value, snapshot) for name, value in values.items())
        member = _Member(values, snapshot, mutable, {n: self._hash(n, snapshot) for n in values})
        self._members.append(member)
        return member

    def _hash(self, name: str, snapshot: Snapshot) -> str:
        """A hash of the content, and also of how it was made if it cannot be stored."""
        if self._can_store(snapshot):
            return snapshot.digest
        return digest(self._context.lineage, name, snapshot.digest)

    def _can_store(self, snapshot: Snapshot) -> bool:
        return not snapshot.loses_sharing and self._can_copy(snapshot)

    def _can_copy(self, snapshot: Snapshot) -> bool:
        return snapshot.storable and not snapshot.contains(self._context.secrets)

    def _build_group(self, cluster: list[_Member]) -> None:
        first = cluster[0]
        if len(cluster) == 1 and first.unchanged:
            self._live.add(first.unchanged, first.values)
            return
        values = {name: value for member in cluster for name, value in member.values.items()}
        for member in cluster:
            if member.unchanged:
                self._live.drop(member.unchanged)
                self.regrouped += member.unchanged.group.hashes
        is_joint = len(values) > 1 or bool(first.snapshot.viewed_frame_roots)
        snapshot = self._joint_snapshot(values, cluster) if is_joint else first.snapshot
        if snapshot.has_native_state or not snapshot.complete:
            self._note_code_in_reach(snapshot)
        weakly_held = {n for n, value in values.items() if _is_weakly_held(value, snapshot)}
        snapshot.needs |= weakly_held  # To delete or rebind one changes what the reference gives.
        snapshot.needs |= self._names_of_connected_widgets(snapshot) - values.keys()
        group = self._describe(values, snapshot, cluster)
        if self._can_copy(snapshot):
            with suppress(OSError, MemoryError):  # It costs a replay later, not this result.
                saved = snapshot.save(self._context.blobs, self._remaking(values, snapshot))
                if snapshot.loses_sharing:
                    group.copied = saved
                else:
                    group.stored, group.id = saved, snapshot.digest
        live = LiveValue(group, values, snapshot.fingerprint, complete=snapshot.complete)
        live.filled, live.weakly_held = snapshot.filled, weakly_held
        live.widget_refs = tuple(map(weakref.ref, snapshot.widgets))
        live.record_type = snapshot.record_type
        if len(cluster) == 1 and first.versions:
            live.versions = {**first.versions, self._context.cell.request["cell"]: group.id}
        if is_joint and any(member.snapshot.frame_roots for member in cluster):
            live.refresh_fingerprint(self._scope)  # A later snapshot is taken without `viewed`.
        live.watch_frame()
        self._live.add(live, values)
        self.groups.append(group)

    def _remaking(self, values: dict[str, Any], snapshot: Snapshot) -> float:
        """The seconds that it would cost if a later cell changed these before they are written."""
        seconds = self._context.seconds_to_remake
        # Where one cell changes a value the next tends to, and a replay would go back through all.
        is_in_a_chain = self.mutated or self._context.cell.rebindable
        if seconds == math.inf or is_in_a_chain or not snapshot.stays_in_place(values.values()):
            return math.inf
        return seconds

    def _names_of_connected_widgets(self, snapshot: Snapshot) -> set[str]:
        """Whoever has a box or a linked widget can read and set these variables through it."""
        if not snapshot.widgets:
            return set()
        connected = set(map(id, object_types.connected_widgets(snapshot.widgets)))
        variables = self._scope.namespace.items()
        return {name for name, value in variables if id(value) in connected and is_variable(name)}

    def _joint_snapshot(self, values: dict[str, Any], cluster: list[_Member]) -> Snapshot:
        parts = [member.snapshot for member in cluster]
        if all(part.complete for part in parts):
            roots = {root for part in parts for root in part.frame_roots}
            viewed = [root for root in roots if any(root in part.mutables for part in parts)]
            if len(cluster) == 1 and cluster[0].is_figure and not viewed:
                return parts[0]
            joint = self._take_snapshot(values, math.inf, viewed)
            for a, b in itertools.combinations(parts, 2):
                joint.storable = joint.storable and not a.shares_foreign_memory_with(b)
                joint.loses_sharing = joint.loses_sharing or a.shares_addresses_with(b)
        else:
            joint = Snapshot(storable=False, complete=False)
        if not joint.complete:
            for part in parts:
                joint.traits |= part.traits
                joint.inherit(part.needs, part.assigns, part.packages)
        return joint

    def _describe(
        self, values: dict[str, Any], snapshot: Snapshot, cluster: list[_Member]
    ) -> AliasGroup:
        """The group of these values, as it is if they cannot be stored."""
        traits, needs, paths = set(snapshot.traits), set(snapshot.needs), set(snapshot.paths)
        if any(member.mutable for member in cluster):
            traits.add(Trait.MUTABLE)
            if all(map(definitions.is_stateless, values.values())):
                traits.add(Trait.STATELESS)
            if snapshot.plain and snapshot.size() > _PLAIN_TRAIT_BYTES:
                traits.add(Trait.PLAIN)
            paths.update(self._paths_held(snapshot))
        if any(belongs_to_library(v) or id(v) in snapshot.by_reference for v in values.values()):
            traits.add(Trait.LIBRARY)
        if not all(map(NameKind.STATE.matches, values)):
            for text in itertools.islice(_strings(values.values()), _MOST_STRINGS):
                needs |= strings.variables_in(text)
                paths.update(filter(strings.looks_like_a_file, strings.paths_in(text)))
                if "://" in text and strings.is_volatile(text):
                    traits.add(Trait.VOLATILE)
        if any(map(NameKind.CLASS.matches, values)):  # A library may find a class by its name.
            needs.update(self._context.forward)
        if not self.holds_location and not all(map(NameKind.STATE.matches, values)):
            self.holds_location = self._holds_location(snapshot)
        packages = set(map(self._imports.label, snapshot.packages - libraries.IN_EVERY_PICKLE))
        if self._imports.has_local_state(packages):
            traits.add(Trait.LOCAL_STATE)
        return AliasGroup(
            id=digest(self._context.lineage, list(values), snapshot.digest),
            hashes={name: each for member in cluster for name, each in member.hashes.items()},
            traits=traits,
            needs=needs,
            assigns=snapshot.assigns,
            effects=snapshot.effects,
            packages=packages,
            paths=paths,
        )

    def _holds_location(self, snapshot: Snapshot) -> bool:
        folder, root = self._context.folder, self._context.cell.request.get("root")
        folder = root if root and folder.startswith(root) else folder
        if any(path.startswith(folder) for path in snapshot.paths):
            return True
        if Trait.CODE in snapshot.traits:  # A traceback needs code's file name, and nothing else.
            return False
        return any(
            os.fsencode(folder) in bytes(chunk[:_SEARCHED_PICKLE_BYTES])
            for chunk in itertools.islice(snapshot.pickled(), 16)
        )

    def _paths_held(self, snapshot: Snapshot) -> Iterator[str]:
        """The cell's files that the values may go on using: an open file, or a lazy scan."""
        if Trait.OPAQUE in snapshot.traits or not snapshot.storable:
            yield from self._context.paths
        elif self._context.paths and snapshot.size() < _SEARCHED_PICKLE_BYTES:
            pickled = b"".join(snapshot.pickled())
            paths = itertools.islice(self._context.paths, _MOST_STRINGS)
            yield from (path for path in paths if os.fsencode(os.path.basename(path)) in pickled)


def _are_the_same(a: Mapping[str, object], b: Mapping[str, object]) -> bool:
    """Whether they have the same objects under the same names, in the same order."""
    return list(a) == list(b) and all(a[name] is b[name] for name in a)


def _is_quick_to_walk(name: str, value: object) -> bool:
    is_definition = NameKind.STATE.matches(name) or NameKind.CLASS.matches(name)
    return is_definition or type(value) in (*ATOMS, types.ModuleType, ImportedName)


def _is_mutable(name: str, value: object, snapshot: Snapshot) -> bool:
    if NameKind.STATE.matches(name) or type(value) in ATOMS:
        return False
    if NameKind.CLASS.matches(name) or not snapshot.complete:
        return True
    if id(value) in snapshot.by_reference:
        return False
    if not is_immutable(type(value)):
        return True
    holds_objects = issubclass(type(value), tuple | frozenset | slice) or (
        object_types.attribute(value, "__self__") is not None
    )
    return holds_objects and bool(snapshot.mutables)


def _is_weakly_held(value: object, snapshot: Snapshot) -> bool:
    references = snapshot.weak_references
    return bool(references) and not references.isdisjoint(map(id, weakref.getweakrefs(value)))


def _are_linked(a: _Member, b: _Member) -> bool:
    if not (a.mutable and b.mutable):  # An immutable value changes with the memory that it views.
        return a.snapshot.shares_addresses_with(b.snapshot)
    return (
        a.snapshot.shares_with(b.snapshot)
        or any(_is_weakly_held(value, a.snapshot) for value in b.values.values())
        or any(_is_weakly_held(value, b.snapshot) for value in a.values.values())
    )


def _clusters(members: list[_Member]) -> list[list[_Member]]:
    """Partition the members by the mutable objects and memory that they share."""
    alone: list[list[_Member]] = []
    clusters: list[list[_Member]] = []
    for member in members:
        is_state = any(map(NameKind.STATE.matches, member.values))
        if not member.mutable and (is_state or not member.snapshot.memory.has_views):
            alone.append([member])
        else:
            joined = [c for c in clusters if any(_are_linked(member, m) for m in c)]
            clusters = [c for c in clusters if c not in joined]
            clusters.append([*itertools.chain.from_iterable(joined), member])
    return alone + clusters


def _strings(values: Collection[Any], depth: int = 2) -> Iterator[str]:
    """The text at or just under the surface of values, where paths and queries are kept."""
    for value in itertools.islice(values, _MOST_STRINGS):
        cls = type(value)
        if cls is str:
            yield value
        elif not depth or cls in ATOMS:
            continue
        elif cls in (list, tuple, set):
            if 0 < len(value) <= _MOST_STRINGS and type(next(iter(value))) not in (int, float):
                yield from _strings(value, depth - 1)
        elif cls is dict:
            yield from _strings(value.values(), depth - 1)
        elif package_of(cls) in objects.RECORD_PACKAGES and cls.__dictoffset__:
            yield from _strings(object_types.attributes_of(value).values(), depth - 1)
