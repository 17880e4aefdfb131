"""Sets that pickle does not give back as they were: in another order, or with lost members."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from strata_kernel.tracing import object_types, restore
from strata_kernel.tracing.snapshot import Amendment, Snapshot

_OPCODES = (b"\x8f\x94", b"\x91\x94")  # How a set and a frozenset appear in a pickle.
_MOST_SEARCHED_BYTES = 1 << 12  # A longer pickle is likely to have those bytes by chance.
_MOST_SLOTS = 1 << 20


def are_in(snapshot: Snapshot) -> bool:
    if snapshot.size() < _MOST_SEARCHED_BYTES and not any(map(snapshot.count, _OPCODES)):
        return False
    return not {set, frozenset}.isdisjoint(map(type, snapshot.objects()))


def changes_order(members: Any) -> bool:
    """Whether a loaded copy would iterate in another order, and that order is not mere chance."""
    items = list(members)
    if not (object_types.ATOMS | {tuple}).issuperset(map(type, items)):
        return False
    return list(set(items)) != items


def layout_of(members: Any) -> Amendment | None:
    """What puts each member back in its slot of the hash table, if that can be done."""
    if type(members) is not set or sys.implementation.name != "cpython":
        return None
    import ctypes

    word = ctypes.c_size_t
    _, used, mask, table = (word * 4).from_address(id(members) + object.__basicsize__)
    if used != len(members) or mask >= _MOST_SLOTS:
        return None
    keys = (word * (2 * mask + 2)).from_address(table)[::2]
    items = list(members)
    ids = set(map(id, items))
    slots = [slot for slot, key in enumerate(keys) if key in ids]
    vacated = [slot for slot, key in enumerate(keys) if key and key not in ids]
    return restore.lay_out_set, members, (mask + 1, items, slots, vacated)


def refills(objects: list[Any]) -> Iterator[Amendment]:
    """In a cycle, pickle hashes a key before the key has its attributes. So fill these again."""
    dicts = (dict, collections.defaultdict)
    kinds = {cls for cls in set(map(type, objects)) if object_types.native_base(cls) in dicts}
    tables = [each for each in objects if type(each) in kinds or type(each) is set]
    keys = [each if type(each) is set else dict.keys(each) for each in tables]
    own = set(filter(object_types.hashes_by_own_code, set(map(type, chain.from_iterable(keys)))))
    for each, its_keys in zip(tables, keys, strict=True) if own else ():
        if not own.isdisjoint(map(type, its_keys)):
            yield restore.refill, each, list(each if type(each) is set else dict.items(each))
