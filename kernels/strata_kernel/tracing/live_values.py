"""The values that a kernel holds between cells, and the loading of those that it does not."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strata_kernel.common.blobs import Blobs
from strata_kernel.common.records import Group, NameKind, Stored, Trait, is_variable
from strata_kernel.tracing import object_types, variants
from strata_kernel.tracing.arrays import FrameWatch
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.records import RecordType
from strata_kernel.tracing.snapshot import NotebookScope, Snapshot, load_values
from strata_kernel.tracing.widgets import WidgetWatch

_LISTS = ("needs", "assigns", "effects", "packages", "paths", "logs_to")


@dataclass
class AliasGroup:
    """Values that share a mutable object. `Group` is the JSON form, and explains the fields."""

    id: str
    hashes: dict[str, str]
    stored: Stored | None = None
    traits: Collection[Trait] = ()
    needs: Collection[str] = ()
    assigns: Collection[str] = ()
    effects: Collection[str] = ()
    packages: Collection[str] = ()
    paths: Collection[str] = ()
    logs_to: Collection[str] = ()
    copied: Stored | None = None

    @classmethod
    def decode(cls, group: Group) -> AliasGroup:
        lists: dict[str, Any] = {key: value for key, value in group.items() if key in _LISTS}
        traits = set(map(Trait, group.get("traits", ())))
        return cls(group["id"], group["hashes"], group.get("stored"), traits, **lists)

    def encode(self) -> Group:
        group: Any = {key: sorted(each) for key in _LISTS if (each := getattr(self, key))}
        if self.traits:
            group["traits"] = sorted(trait.value for trait in self.traits)
        if self.stored is not None:
            group["stored"] = self.stored
        if self.copied is not None:
            group["copied"] = self.copied
        return group | {"hashes": self.hashes, "id": self.id}

    @property
    def classes(self) -> list[str]:
        return list(filter(NameKind.CLASS.matches, self.hashes))

    @property
    def is_gathered(self) -> bool:
        """Whether it is made from a sweep's variants, and has no pickle of its own."""
        return self.stored is not None and ("alias" in self.stored or "gathered" in self.stored)


@dataclass(eq=False)
class LiveValue:
    """The objects of one alias group, in this kernel's memory."""

    group: AliasGroup
    values: dict[str, Any]
    fingerprint: str = ""  # The hash of these very objects: loading can change a value's pickle.
    frame_watch: FrameWatch | None = None
    record_type: RecordType | None = None  # As in `Snapshot`.
    filled: set[tuple[int, str]] | None = None  # As in `Snapshot`, when `fingerprint` was taken.
    weakly_held: set[str] = field(default_factory=set)  # Names that its weak references lead to.
    complete: bool = True  # False if the objects were too many or too slow to walk.
    exposed: bool = False  # Code that was not traced has had access to them.
    # Weak, as the walk may have reached them through a library's list of all widgets.
    widget_refs: Sequence[weakref.ref[object]] = ()
    widget_watch: WidgetWatch | None = None  # From when the running cell began.
    # The ids that it has had, by the cell that changed its widgets ("" for the first). All stay
    # resident: a replay would make new widgets, and lose what the user has set in these.
    versions: dict[str, str] = field(default_factory=dict)

    def has(self, trait: Trait) -> bool:
        return trait in self.group.traits

    def watch_frame(self) -> None:
        if len(self.values) == 1:
            self.frame_watch = FrameWatch.of(*self.values.values())

    @property
    def ids(self) -> set[str]:
        return {self.group.id, *self.versions.values()}

    @property
    def widgets(self) -> list[object]:
        """Those among the objects."""
        return [widget for each in self.widget_refs if (widget := each()) is not None]

    def watch_widgets(self) -> None:
        self.widget_watch = WidgetWatch(self.widgets) if self.widget_refs else None

    def had_widgets_set_by(self, cell: str) -> bool:
        """A cell that set them before counts too: setting the same value leaves no mark."""
        watch, self.widget_watch = self.widget_watch, None
        return cell in self.versions or bool(watch and watch.has_changed())

    def let_go(self, name: str) -> bool:
        """Stop holding a value, if a weak reference would show that. Returns whether it did."""
        return name in self.weakly_held and self.values.pop(name, None) is not None

    def take_snapshot(self, scope: NotebookScope) -> Snapshot:
        """A snapshot with the same `fingerprint` if nothing has changed."""
        if not self.complete:
            return Snapshot(storable=False, complete=False, traits=set(self.group.traits))
        if self.frame_watch:
            (frame,) = self.values.values()
            if self.frame_watch.unchanged(frame):
                return Snapshot.of_frame(frame, self.fingerprint)
            self.frame_watch = None
        snapshot = take_snapshot(self.values, scope, filled=self.filled)
        self.record_type = snapshot.record_type
        has_left_out = self.filled is not None and not snapshot.filled <= self.filled
        if has_left_out and snapshot.fingerprint != self.fingerprint:
            snapshot.release()
            snapshot = take_snapshot(self.values, scope)
        elif has_left_out:
            return snapshot
        self.filled = snapshot.filled
        return snapshot

    def refresh_fingerprint(self, scope: NotebookScope) -> bool:
        """Take the fingerprint again, and return whether it changed."""
        snapshot = self.take_snapshot(scope)
        snapshot.release()
        before, self.fingerprint = self.fingerprint, snapshot.fingerprint
        return before != snapshot.fingerprint or self.was_lost_in(snapshot)

    def was_lost_in(self, snapshot: Snapshot) -> bool:
        """Whether there was no memory to walk it this time, so that it may have changed."""
        return self.complete and not snapshot.complete


class LiveValues:
    """The latest value of each name, as a plain kernel would hold. Others are loaded on demand."""

    def __init__(self, scope: NotebookScope) -> None:
        self._scope = scope
        self._by_name: dict[str, LiveValue] = {}
        self._by_id: dict[str, LiveValue] = {}
        self.unstored_ids: set[str] = set()

    def add(self, live: LiveValue, names: Iterable[str]) -> None:
        group = live.group
        duplicate = self._by_id.get(group.id)
        if duplicate is not None and duplicate is not live:
            self.drop(duplicate)
        for name in names:
            if self._by_name.get(name) is not live:
                self.forget(name)
                self._by_name[name] = live
        self._by_id.update(dict.fromkeys(live.ids, live))
        if group.stored is None:
            self.unstored_ids |= live.ids

    def get(self, name: str) -> LiveValue | None:
        return self._by_name.get(name)

    def all(self) -> list[LiveValue]:
        return list(dict.fromkeys(self._by_id.values()))

    def forget(self, name: str) -> None:
        """Let go of a name's value, and of its group if no other name holds that."""
        live = self._by_name.pop(name, None)
        if live:
            live.let_go(name)
        if live and not any(self._by_name.get(other) is live for other in live.group.hashes):
            self.drop(live)

    def drop(self, live: LiveValue) -> None:
        live.frame_watch = None  # While that lasts, pandas copies the frame before each write.
        for each in live.ids:
            if self._by_id.get(each) is live:
                del self._by_id[each]
                self.unstored_ids.discard(each)
        for name in live.group.hashes:
            if self._by_name.get(name) is live:
                del self._by_name[name]

    def unload(self, group_ids: Iterable[str]) -> None:
        """Drop the groups that can be loaded again, as objects that share with nothing else."""
        for live in filter(None, map(self._by_id.get, group_ids)):
            if live.group.stored is not None and not any(map(NameKind.CLASS.matches, live.values)):
                self.drop(live)

    def drop_users_of(self, classes: Collection[str]) -> None:
        """Drop what refers to these classes, because other class objects take their place."""
        pending = set(classes)
        while pending:
            users = [v for v in self._by_id.values() if not pending.isdisjoint(v.group.needs)]
            pending = {name for live in users for name in live.group.classes}
            for live in users:
                self.drop(live)

    def drop_classes(self, keep: Collection[str]) -> None:
        """Free the notebook's other classes, which `__subclasses__` would list."""
        classes = self._scope.classes.by_name
        others = [name for name in classes if name not in keep]
        self.drop_users_of(others)
        for name in others:
            self.forget(name)
            del classes[name]
        object_types.forget_types()
        gc.collect()

    def expose(self) -> dict[str, Any]:
        """Hand the latest variables to untraced code. They are checked before their next use."""
        for live in self._by_id.values():
            live.exposed = True
        held = self._by_name.items()
        return {n: live.values[n] for n, live in held if is_variable(n) and n in live.values}

    def obtain(
        self, wanted: Mapping[str, AliasGroup], blobs: Blobs
    ) -> tuple[dict[str, LiveValue], list[str]]:
        """Find or load each name's value. Also returns the names that need a replay."""
        for name, group in wanted.items():
            if live := self._by_id.get(group.id):
                if live.versions:
                    live.group = group
                self._drop_if_changed(live)
                # A gathered value's parts may have been changed through other names.
                if group.is_gathered or (live.weakly_held and name not in live.values):
                    self.drop(live)
        self.drop_users_of(
            [n for n, g in wanted.items() if NameKind.CLASS.matches(n) and g.id not in self._by_id]
        )
        held = {g.id: self._by_id[g.id] for g in wanted.values() if g.id in self._by_id}
        missing = [n for n, g in wanted.items() if g.id not in held and g.stored is None]
        if missing:
            return {}, missing
        loader = GroupLoader(self._scope, blobs, wanted, held)
        found = {}
        for name in wanted:
            try:
                found[name] = loader.load(name)
            except Exception:  # A value's own loading code may raise anything.
                missing.append(name)
        for name, live in found.items():
            self.add(live, [name])
        return found, missing

    def _drop_if_changed(self, live: LiveValue) -> None:
        if not live.exposed:
            return
        live.exposed = False
        checkable = live.has(Trait.MUTABLE) and not live.has(Trait.OPAQUE)
        if checkable and live.refresh_fingerprint(self._scope):
            self.drop(live)


class GroupLoader:
    """A loader of one cell's groups. It is recursive: a pickle asks for its classes as it goes."""

    def __init__(
        self,
        scope: NotebookScope,
        blobs: Blobs,
        wanted: Mapping[str, AliasGroup],
        held: dict[str, LiveValue],
    ) -> None:
        self._scope, self._blobs, self._wanted, self._held = scope, blobs, wanted, held
        self._begun: set[str] = set()
        for name, group in wanted.items():
            if NameKind.CLASS.matches(name) and group.id not in held:
                scope.classes.by_name.pop(name, None)

    def load(self, name: str) -> LiveValue:
        group = self._wanted[name]
        if group.id not in self._held:
            if group.id in self._begun or group.stored is None:
                raise LookupError(f"{name} cannot be loaded")
            self._begun.add(group.id)
            if group.is_gathered:
                values = {name: variants.gather(group.stored, lambda n: self.load(n).values[n])}
            else:
                values = load_values(group.stored, self._blobs, self._scope, self._find_class)
            self._held[group.id] = LiveValue(group, values)
        return self._held[group.id]

    def _find_class(self, name: str) -> type:
        if name not in self._scope.classes.by_name:
            self.load(name)
        return self._scope.classes.by_name[name]
