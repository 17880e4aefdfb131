"""Checking that a pickle gives back what went into it, and amending one that does not."""

from __future__ import annotations

import gc
import itertools
import math
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from strata_kernel.common.records import is_third_party
from strata_kernel.tracing import hidden_state, object_types, restore, sets
from strata_kernel.tracing.object_types import ATOMS, attributes_of
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.snapshot import PICKLED_NAN, Amendment, NotebookScope, Snapshot

_MOST_ROUNDS = 3  # What an amendment adds may need amending in turn.
_MISSING = object()


def verified(values: Mapping[str, object], snapshot: Snapshot, scope: NotebookScope) -> Snapshot:
    """The snapshot to store for these values: this one, an amended one, or one marked as lossy."""
    if not snapshot.storable or snapshot.tree:
        return snapshot
    first, amendments, dropped = snapshot, list[Amendment](), list[str]()
    for attempt in range(_MOST_ROUNDS + 1):
        if not (found := _lost_attributes(values, snapshot, scope, dropped)):
            break
        amendments += found
        amended = take_snapshot(values, scope, viewed=first.viewed, amendments=amendments)
        if attempt == _MOST_ROUNDS or not amended.storable:
            amended.release()
            amendments = []
            snapshot = _give_up(first, dropped)
            break
        snapshot = amended
    if snapshot.storable:
        snapshot = _with_exact_builtins(values, snapshot, scope, amendments)
    snapshot.fingerprint = first.fingerprint
    return snapshot


def _give_up(snapshot: Snapshot, dropped: list[str]) -> Snapshot:
    """An attribute that is private, or that loading makes anew, may not be missed. Others will."""
    snapshot.doubtful = True
    if any(not name.startswith("_") for name in dropped):
        snapshot.storable = False
    return snapshot


def _with_exact_builtins(
    values: Mapping[str, object],
    snapshot: Snapshot,
    scope: NotebookScope,
    amendments: list[Amendment],
) -> Snapshot:
    """Keep the order of sets and the identity of `np.nan`. Neither is a part of the hash."""
    layouts: list[Amendment] = []
    if snapshot.has_own_hashes:
        layouts += sets.refills(snapshot.objects())
    if sets.are_in(snapshot):
        # The order of a library's own sets is not something that it shows.
        in_library = any(map(is_third_party, snapshot.packages - {"__main__", "strata_kernel"}))
        for each in _outside_libraries(values) if in_library else snapshot.objects():
            if type(each) in (set, frozenset) and sets.changes_order(each):
                layout = sets.layout_of(each)
                layouts += filter(None, [layout])
                snapshot.doubtful |= layout is None
    if not (layouts or snapshot.count(PICKLED_NAN) > snapshot.dtype_nans):
        return snapshot
    amendments = [*amendments, *layouts]
    exact = take_snapshot(values, scope, math.inf, snapshot.viewed, amendments, names_nan=True)
    if not exact.storable:
        snapshot.doubtful |= not exact.complete
        return snapshot
    exact.digest, exact.doubtful = snapshot.digest, snapshot.doubtful
    snapshot.release()
    return exact


def _outside_libraries(values: Mapping[str, object]) -> Iterator[object]:
    """What the values hold by way of built-in containers and the notebook's own instances."""
    level, seen = list(values.values()), set()
    while level:
        parents = []
        for obj in level:
            cls = type(obj)
            is_own = cls in hidden_state.CONTAINERS or object_types.package_of(cls) == "__main__"
            if is_own and id(obj) not in seen and not hidden_state.is_boundary(obj):
                seen.add(id(obj))
                parents.append(obj)
        yield from parents
        level = [each for each in gc.get_referents(*parents) if type(each) not in ATOMS]


def _lost_attributes(
    values: Mapping[str, object], snapshot: Snapshot, scope: NotebookScope, dropped: list[str]
) -> list[Amendment]:
    """Load the pickle, and return what puts back the attributes that it dropped.

    The names of those that came back empty are added to `dropped`. Any other difference is marked
    on the snapshot.
    """
    suspects = [each for each in snapshot.suspects if attributes_of(each)]
    if not suspects:
        return []
    if not _is_safe_to_load(snapshot):
        snapshot.doubtful = True
        return []
    try:
        copies = snapshot.trial_load(scope)
    except Exception:  # A value's own loading code may raise anything.
        snapshot.storable = False
        return []
    comparison = _Comparison(copies, {id(value) for value in values.values()})
    amendments: list[Amendment] = []
    for original in suspects:
        copy = copies.get(id(original), original)
        if copy is original:
            continue
        snapshot.doubtful |= type(copy) is not type(original)
        theirs, lost = attributes_of(copy), {}
        for name, value in attributes_of(original).items():
            other = theirs.get(name, _MISSING)
            if comparison.same(value, other):
                continue
            if _is_blank(other):
                dropped.append(name)
            if _is_blank(other) or (not name.startswith("_") and type(value) is not int):
                lost[name] = value
            else:  # It was made anew, and may hold an address that is good only in this process.
                snapshot.doubtful = True
        if lost:
            amendments.append((restore.put_attributes, original, lost))
    return amendments


def _is_blank(value: Any) -> bool:
    is_empty = type(value) in hidden_state.CONTAINERS and not value
    return value is _MISSING or value is None or is_empty


def _is_safe_to_load(snapshot: Snapshot) -> bool:
    """Whether a copy can come and go unnoticed."""
    pyplot = sys.modules.get("matplotlib._pylab_helpers")
    if pyplot and pyplot.Gcf.figs and "matplotlib" in snapshot.packages:
        return False  # The copy of an open figure would open too.
    classes = set(map(type, snapshot.objects()))
    return not any(object_types.notebook_defines(cls, "__del__") for cls in classes)


class _Comparison:
    """A comparison of originals with their loaded copies, which runs none of their code."""

    def __init__(self, copies: Mapping[int, object], named: set[int]) -> None:
        self._copies = copies  # By the id of the original, for all that the pickle holds.
        self._named = named  # These are variables, so an equal object will not do for one.

    def same(self, original: object, copy: object) -> bool:
        pairs: list[tuple[Any, Any]] = [(original, copy)]
        seen = set()
        for a, b in pairs:
            if a is b or self._copies.get(id(a), a) is b or (id(a), id(b)) in seen:
                continue
            cls = type(a)
            if cls is not type(b):
                return False
            if cls in ATOMS:
                if a != b and (a == a or b == b):
                    return False
                continue
            if id(a) in self._named and not object_types.is_immutable(cls):
                return False
            seen.add((id(a), id(b)))
            if (parts := self._paired_parts(a, b)) is None:
                return False
            pairs += parts
        return True

    def _paired_parts(self, a: Any, b: Any) -> list[tuple[object, object]] | None:
        """What to compare next, or None if the two already differ."""
        cls = type(a)
        if cls is types.FunctionType:
            return [] if a.__code__ == b.__code__ else None
        if hidden_state.is_boundary(a):
            return []
        if (content := hidden_state.content_of(a)) is not None:
            return [] if content == hidden_state.content_of(b) else None
        if cls in (set, frozenset):
            is_plain = ATOMS.issuperset(map(type, itertools.chain(a, b)))
            return [] if (a == b if is_plain else len(a) == len(b)) else None
        if cls is dict and ATOMS.issuperset(map(type, a)):
            return [(a[key], b[key]) for key in a] if a.keys() == b.keys() else None
        if cls in hidden_state.CONTAINERS:
            mine, theirs = hidden_state.parts_of(a), hidden_state.parts_of(b)
        else:
            mine, theirs = ([attributes_of(x), *hidden_state.native_parts(x)] for x in (a, b))
        return list(zip(mine, theirs, strict=True)) if len(mine) == len(theirs) else None
