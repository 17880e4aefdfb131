"""After a cell: which values it changed, which of them share objects, and their new groups."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from strata_kernel.common import strings
from strata_kernel.common.blobs import Blobs
from strata_kernel.common.records import CLASS, STATE, Group, TraitName, digest
from strata_kernel.tracing import definitions, kinds, pickling, snapshot
from strata_kernel.tracing.imports import ImportTracer
from strata_kernel.tracing.live_values import LiveValue, LiveValues, is_library_thing
from strata_kernel.tracing.snapshot import ImportedName, Snapshot

_IN_EVERY_PICKLE = frozenset({"builtins", "__main__", "copyreg", "cloudpickle", "strata_kernel"})
_MOST_STRINGS = 5000
_SEARCHED_PICKLE_BYTES = 1 << 20
_WORTH_SKIPPING_BYTES = 1 << 18


@dataclass(frozen=True)
class GroupContext:
    """What the groups that a cell writes take from the cell."""

    blobs: Blobs
    lineage: str
    patience: float  # Seconds that one value may take to pickle.
    secrets: Collection[bytes]
    paths: Collection[str]  # The files it used.
    modules: ImportTracer


@dataclass(eq=False)
class _Unit:
    """A written value, or a whole group that was read and has not changed."""

    values: dict[str, Any]
    snapshot: Snapshot
    mutable: bool
    hashes: dict[str, str]
    unchanged: LiveValue | None = None
    pickled: dict[str, Any] = field(default_factory=dict)  # Where that differs from `values`.


@dataclass
class Outcome:
    groups: list[Group] = field(default_factory=list)
    mutated: list[str] = field(default_factory=list)
    regrouped: list[str] = field(default_factory=list)


class GroupBuilder:
    """Collects one cell's reads and writes, then records the groups that come of them."""

    def __init__(self, residents: LiveValues, context: GroupContext) -> None:
        self._residents, self._context = residents, context
        self._scope = residents.scope
        self._units: list[_Unit] = []
        self._snapshots: list[Snapshot] = []
        self._outcome = Outcome()

    def read(self, resident: LiveValue, live: Collection[str]) -> None:
        """Note a mutable group that the cell had, of whose names `live` still stand."""
        values = {name: resident.values[name] for name in live}
        if not values:  # It may have changed, and nothing is left to see that by.
            self._residents.drop(resident)
            return
        seen = resident.look(self._scope)
        self._snapshots.append(seen)
        if seen.digest == resident.fingerprint and not resident.has("hidden"):
            hashes = {name: resident.group["hashes"][name] for name in live}
            self._units.append(_Unit(values, seen, True, hashes, resident))
            return
        self._residents.drop(resident)
        self._outcome.mutated += live
        self._outcome.regrouped += resident.group["hashes"]
        if resident.opaque:
            seen.needs.update(resident.group.get("needs", ()))
            seen.assigns.update(resident.group.get("assigns", ()))
            seen.packages.update(resident.group.get("packages", ()))
        if resident.opaque or len(resident.values) == 1:
            self._add(values, seen)
            return
        for name, value in values.items():
            self.wrote(name, value, patience=float("inf"))

    def wrote(
        self,
        name: str,
        value: object,
        borrowed: ImportedName | None = None,
        before: LiveValue | None = None,
        patience: float | None = None,
    ) -> None:
        """Note a binding. With `before`, it may turn out to be that very value, untouched."""
        if borrowed:
            seen = self._take({name: borrowed})
            seen.traits.add("library")
            unit = _Unit({name: value}, seen, False, {name: seen.digest}, pickled={name: borrowed})
            self._units.append(unit)
        elif not self._join_figure(name, value):
            seen = self._take({name: value}, patience)
            unit = self._add({name: value}, seen)
            if before and seen.digest == before.fingerprint and not before.has("hidden"):
                before.values = unit.values
                before.start_watch()
                unit.unchanged, unit.hashes = before, before.group["hashes"]

    def finish(self) -> Outcome:
        classes = self._scope.classes
        try:
            while classes.new:
                name, kind = classes.new.popitem()
                self._residents.drop_users_of([name])
                self.wrote(name, kind)
            for cluster in _clusters(self._units):
                self._record(cluster)
        finally:
            for each in self._snapshots:
                each.release()
        return self._outcome

    def _take(
        self, values: Mapping[str, Any], patience: float | None = None, viewed: Collection[int] = ()
    ) -> Snapshot:
        seen = pickling.take(values, self._scope, patience or self._context.patience, viewed)
        self._snapshots.append(seen)
        return seen

    def _add(self, values: dict[str, Any], seen: Snapshot) -> _Unit:
        mutable = any(_is_mutable(name, value, seen) for name, value in values.items())
        unit = _Unit(values, seen, mutable, {name: self._hash(name, seen) for name in values})
        self._units.append(unit)
        return unit

    def _hash(self, name: str, seen: Snapshot) -> str:
        """Its content, or where pickle cannot see all of that, also how it came to be."""
        return seen.digest if self._can_store(seen) else self._by_lineage(name, seen)

    def _by_lineage(self, name: object, seen: Snapshot) -> str:
        return digest(self._context.lineage, name, seen.digest)

    def _can_store(self, seen: Snapshot) -> bool:
        return seen.storable and not seen.contains(self._context.secrets)

    def _join_figure(self, name: str, value: object) -> bool:
        """Spare a second walk over a figure for each of its parts that has a name."""
        if kinds.package_of(type(value)) != "matplotlib":
            return False
        for unit in self._units:
            if not unit.unchanged and (place := unit.snapshot.place_of(value)):
                unit.hashes[name] = digest(next(iter(unit.hashes.values())), name, place)
                unit.values[name] = value
                return True
        return False

    def _record(self, cluster: list[_Unit]) -> None:
        first = cluster[0]
        if len(cluster) == 1 and first.unchanged:
            self._residents.admit(first.unchanged, first.values)
            return
        values = {name: value for unit in cluster for name, value in unit.values.items()}
        for unit in cluster:
            if unit.unchanged:
                self._residents.drop(unit.unchanged)
                self._outcome.regrouped += unit.unchanged.group["hashes"]
        seen = first.snapshot if len(values) == 1 else self._take_together(values, cluster)
        group = self._describe(values, seen, any(unit.mutable for unit in cluster))
        group["hashes"] = {name: each for unit in cluster for name, each in unit.hashes.items()}
        group["id"] = self._by_lineage(list(values), seen)
        if self._can_store(seen):
            try:
                group["stored"] = snapshot.save(seen, self._context.blobs)
                group["id"] = seen.digest
            except OSError:
                pass  # A full disk costs a replay later, not this result.
        resident = LiveValue(group, values, seen.digest, opaque=not seen.complete)
        if any(unit.snapshot.frame_roots for unit in cluster) and len(values) > 1:
            resident.refresh_fingerprint(self._scope)
        resident.start_watch()
        self._residents.admit(resident, values)
        self._outcome.groups.append(group)

    def _take_together(self, values: dict[str, Any], cluster: list[_Unit]) -> Snapshot:
        parts = [unit.snapshot for unit in cluster]
        if not all(part.complete for part in parts):
            joint = Snapshot(storable=False, complete=False)
            for part in parts:
                joint.traits |= part.traits
                joint.needs |= part.needs
                joint.assigns |= part.assigns
                joint.packages |= part.packages
            return joint
        roots = {root for part in parts for root in part.frame_roots}
        viewed = [root for root in roots if any(root in part.mutables for part in parts)]
        joint = self._take(values, float("inf"), viewed)
        if any(a.shares_foreign_memory_with(b) for a, b in itertools.combinations(parts, 2)):
            joint.storable = False
        return joint

    def _describe(self, values: dict[str, Any], seen: Snapshot, mutable: bool) -> Group:
        traits: set[TraitName] = set(seen.traits)
        if mutable:
            traits.add("mutable")
            if all(map(definitions.is_inert, values.values())):
                traits.add("inert")
            if seen.plain and seen.size() > _WORTH_SKIPPING_BYTES:
                traits.add("plain")
        if any(is_library_thing(v) or id(v) in seen.by_reference for v in values.values()):
            traits.add("library")
        needs, paths = set(seen.needs), set(seen.paths)
        is_state = all(name.startswith(STATE) for name in values)
        for text in itertools.islice(_strings([] if is_state else values.values()), _MOST_STRINGS):
            needs |= strings.variables_in(text)
            paths.update(filter(strings.looks_like_a_file, strings.paths_in(text)))
            if "://" in text and strings.reaches_outside(text):
                traits.add("volatile")
        if mutable:
            paths.update(self._paths_behind(seen))
        packages = set(map(self._context.modules.label, seen.packages - _IN_EVERY_PICKLE))
        if self._context.modules.is_stateful(packages):
            traits.add("stateful")
        fields: dict[str, Collection[str]] = {
            "traits": traits,
            "needs": needs,
            "assigns": seen.assigns,
            "effects": seen.effects,
            "packages": packages,
            "paths": paths,
        }
        return {key: sorted(each) for key, each in fields.items() if each}  # type: ignore[return-value]

    def _paths_behind(self, seen: Snapshot) -> Iterator[str]:
        """The cell's files that the values may go on using: an open file, or a lazy scan."""
        if "hidden" in seen.traits or not seen.storable:
            yield from self._context.paths
        elif self._context.paths and seen.size() < _SEARCHED_PICKLE_BYTES:
            pickled = b"".join(seen.pickled())
            paths = itertools.islice(self._context.paths, _MOST_STRINGS)
            yield from (path for path in paths if os.fsencode(os.path.basename(path)) in pickled)


def _is_mutable(name: str, value: object, seen: Snapshot) -> bool:
    if name.startswith(STATE) or type(value) in kinds.ATOMS:
        return False
    if name.startswith(CLASS) or not seen.complete:
        return True
    if id(value) in seen.by_reference:
        return False
    if not kinds.is_immutable_kind(type(value)):
        return True
    if not isinstance(value, tuple | frozenset | slice) and not hasattr(value, "__self__"):
        return False
    return bool(seen.mutables)  # What it holds decides.


def _clusters(units: list[_Unit]) -> list[list[_Unit]]:
    """The units, gathered by the mutable objects and memory that they share."""
    clusters = [[unit] for unit in units if not unit.mutable]
    sharing: list[list[_Unit]] = []
    for unit in (unit for unit in units if unit.mutable):
        joined = [c for c in sharing if any(_share(unit, other) for other in c)]
        sharing = [c for c in sharing if c not in joined]
        sharing.append([*itertools.chain.from_iterable(joined), unit])
    return clusters + sharing


def _share(one: _Unit, other: _Unit) -> bool:
    if not (one.snapshot.complete and other.snapshot.complete):
        return True
    return one.snapshot.shares_with(other.snapshot)


def _strings(values: Collection[Any], depth: int = 2) -> Iterator[str]:
    """The text at or just under the surface of values, where paths and queries are kept."""
    for value in itertools.islice(values, _MOST_STRINGS):
        kind = type(value)
        if kind is str:
            yield value
        elif not depth or kind in kinds.ATOMS:
            continue
        elif kind in (list, tuple, set):
            if not value or type(next(iter(value))) not in (int, float):
                yield from _strings(value, depth - 1) if len(value) <= _MOST_STRINGS else ()
        elif kind is dict:
            yield from _strings(value.values(), depth - 1)
        elif kinds.package_of(kind) in ("__main__", "types", "argparse") and kind.__dictoffset__:
            yield from _strings(vars(value).values(), depth - 1)
