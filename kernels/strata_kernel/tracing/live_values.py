"""The values that a kernel holds between cells."""

from __future__ import annotations

import types
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from strata_kernel.common.blobs import Blobs
from strata_kernel.common.records import CLASS, Group
from strata_kernel.tracing import pickling, snapshot, variants
from strata_kernel.tracing.arrays import FrameWatch
from strata_kernel.tracing.snapshot import NotebookScope, Snapshot


class UnavailableError(Exception):
    """A value is neither here nor loadable."""


@dataclass(eq=False)
class LiveValue:
    """A group's live objects, as they were when the group was recorded."""

    group: Group
    values: dict[str, Any]
    fingerprint: str = ""  # Of these very objects: a pickle is not stable across a load.
    watch: FrameWatch | None = None
    opaque: bool = False  # Too slow or too tangled to look into.
    exposed: bool = False  # Code that was not traced has had access to it.

    def has(self, trait: str) -> bool:
        return trait in self.group.get("traits", ())

    def start_watch(self) -> None:
        if len(self.values) == 1:
            self.watch = FrameWatch.of(*self.values.values())

    def look(self, scope: NotebookScope) -> Snapshot:
        """A snapshot whose digest equals `fingerprint` if nothing has changed."""
        if self.opaque:
            traits = set(self.group.get("traits", ()))
            return Snapshot(storable=False, complete=False, traits=traits)
        if self.watch:
            (frame,) = self.values.values()
            if self.watch.unchanged(frame):
                return Snapshot.of_frame(frame, self.fingerprint)
            self.watch = None
        return pickling.take(self.values, scope)

    def refresh_fingerprint(self, scope: NotebookScope) -> bool:
        """Take the fingerprint now, and say whether it is what it was."""
        seen = self.look(scope)
        seen.release()
        before, self.fingerprint = self.fingerprint, seen.digest
        return before == seen.digest


class LiveValues:
    """Holds the latest value of each name, as a plain kernel would, and loads the others."""

    def __init__(self, scope: NotebookScope) -> None:
        self.scope = scope
        self._by_name: dict[str, LiveValue] = {}
        self._by_id: dict[str, LiveValue] = {}
        self._unstored: set[str] = set()

    @property
    def unstored_ids(self) -> list[str]:
        return list(self._unstored)

    def admit(self, resident: LiveValue, names: Iterable[str]) -> None:
        group_id = resident.group["id"]
        twin = self._by_id.get(group_id)
        if twin is not None and twin is not resident:
            self.drop(twin)
        for name in names:
            if self._by_name.get(name) is not resident:
                self.forget(name)
                self._by_name[name] = resident
        self._by_id[group_id] = resident
        if "stored" not in resident.group:
            self._unstored.add(group_id)

    def forget(self, name: str) -> None:
        """Let go of a name's value, and of its group if no other name holds that."""
        resident = self._by_name.pop(name, None)
        if resident and not any(self._by_name.get(n) is resident for n in resident.group["hashes"]):
            self.drop(resident)

    def drop(self, resident: LiveValue) -> None:
        group_id = resident.group["id"]
        if self._by_id.get(group_id) is resident:
            del self._by_id[group_id]
            self._unstored.discard(group_id)
        for name in resident.group["hashes"]:
            if self._by_name.get(name) is resident:
                del self._by_name[name]

    def drop_stored(self, group_ids: Iterable[str]) -> None:
        """Let go of those that can be loaded again, which gives objects that share with nothing."""
        for resident in filter(None, map(self._by_id.get, group_ids)):
            if "stored" in resident.group and not any(n.startswith(CLASS) for n in resident.values):
                self.drop(resident)

    def drop_users_of(self, classes: Collection[str]) -> None:
        """Drop what refers to these classes, because other class objects take their place."""
        pending = set(classes)
        while pending:
            users = [r for r in self._by_id.values() if pending & set(r.group.get("needs", ()))]
            pending = {n for r in users for n in r.group["hashes"] if n.startswith(CLASS)}
            for resident in users:
                self.drop(resident)

    def expose(self) -> dict[str, Any]:
        """The latest variables, for code that runs outside any cell."""
        for resident in self._by_id.values():
            resident.exposed = True
        items = self._by_name.items()
        return {name: each.values[name] for name, each in items if not name.startswith("@")}

    def obtain(
        self, wanted: Mapping[str, Group], blobs: Blobs
    ) -> tuple[dict[str, LiveValue], list[str]]:
        """The resident of each name, and the names that need a replay."""
        for group in wanted.values():
            self._recheck(self._by_id.get(group["id"]))
            if group["id"] in self._by_id and _is_gathered(group):
                self.drop(self._by_id[group["id"]])  # Its parts may have changed by other names.
        self.drop_users_of(
            [n for n, g in wanted.items() if n.startswith(CLASS) and g["id"] not in self._by_id]
        )
        held = {g["id"]: self._by_id[g["id"]] for g in wanted.values() if g["id"] in self._by_id}
        missing = [n for n, g in wanted.items() if g["id"] not in held and "stored" not in g]
        if missing:
            return {}, missing
        loader = _Loader(self.scope, blobs, wanted, held)
        found = {}
        for name in wanted:
            try:
                found[name] = loader.resident(name)
            except Exception:  # A value's own loading code may raise anything.
                missing.append(name)
        for name, resident in found.items():
            self.admit(resident, [name])
        return found, missing

    def _recheck(self, resident: LiveValue | None) -> None:
        if resident is None or not resident.exposed:
            return
        resident.exposed = False
        checkable = resident.has("mutable") and not resident.has("hidden")
        if checkable and not resident.refresh_fingerprint(self.scope):
            self.drop(resident)


class _Loader:
    """Loads groups on demand, since a pickle asks for its classes as it goes."""

    def __init__(
        self,
        scope: NotebookScope,
        blobs: Blobs,
        wanted: Mapping[str, Group],
        held: dict[str, LiveValue],
    ) -> None:
        self._scope, self._blobs, self._wanted, self._held = scope, blobs, wanted, held
        self._begun: set[str] = set()
        for name, group in wanted.items():
            if name.startswith(CLASS) and group["id"] not in held:
                scope.classes.by_name.pop(name, None)

    def resident(self, name: str) -> LiveValue:
        group = self._wanted[name]
        if group["id"] not in self._held:
            if group["id"] in self._begun:
                raise UnavailableError(name)
            self._begun.add(group["id"])
            if _is_gathered(group):
                values = {name: variants.gathered(group["stored"], self._value)}
            else:
                values = snapshot.load(group["stored"], self._blobs, self._scope, self._find_class)
            self._held[group["id"]] = LiveValue(group, values)
        return self._held[group["id"]]

    def _value(self, name: str) -> Any:
        return self.resident(name).values[name]

    def _find_class(self, name: str) -> type:
        if name not in self._scope.classes.by_name:
            self.resident(name)
        return self._scope.classes.by_name[name]


def _is_gathered(group: Group) -> bool:
    return not {"alias", "gathered"}.isdisjoint(group.get("stored", ()))


def is_library_thing(value: object) -> bool:
    """Whether assigning into this changes a library rather than one of the notebook's values."""
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return value.__module__ not in ("__main__", None)  # None: a method of some value.
    return isinstance(value, types.ModuleType)
