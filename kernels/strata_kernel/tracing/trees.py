"""Large trees of lists, dicts and tuples, such as parsed JSON, handled without pickle's memo.

The memo takes most of the time and memory for a million small objects. A tree has no need of it:
its content says all, and only a container with a second reference can be shared with other values.
"""

from __future__ import annotations

import gc
import marshal
import pickle
import sys
from collections.abc import Iterator, Mapping
from itertools import compress, islice
from typing import Any

import xxhash

_CONTAINERS = frozenset({list, dict, tuple})
_NUMBERS = frozenset({type(None), bool, int, float})
_KINDS = _CONTAINERS | _NUMBERS | {str, bytes}
_FEWEST_OBJECTS = 200_000
_DEEPEST = 40
_SAMPLE = 16
_BATCH = 2048
_BYTES_PER_OBJECT = 256  # Past this, long text may be repeated, which the memo would write once.


class NotATreeError(Exception):
    pass


def hash_tree(value: Any) -> tuple[str, dict[int, object]]:
    """A hash of a tree's content, and by id the mutable parts that something else may hold too.

    Raises NotATreeError for all that is small, holds other types, or holds a mutable part twice.
    """
    if type(value) not in (list, dict) or _is_mostly_numbers(value):
        raise NotATreeError
    walk = _Walk(value)
    if walk.objects < _FEWEST_OBJECTS:
        raise NotATreeError
    sink = _Hashing(walk.objects * _BYTES_PER_OBJECT)
    pickler = pickle.Pickler(sink, 5)
    pickler.fast = True
    pickler.dump(value)
    return sink.hasher.hexdigest(), walk.held


def pickled(values: Mapping[str, object]) -> bytes:
    """Marshal keeps repeated text shared, and remembers only objects with several references."""
    return pickle.dumps(_Marshalled(marshal.dumps(dict(values), 4)), 5)


def _is_mostly_numbers(value: Any) -> bool:
    """By its first branch. The memo holds no numbers, so pickle is quick with those."""
    for _ in range(_DEEPEST):
        if type(value) not in _CONTAINERS or not value:
            return False
        first = next(iter(value.values() if type(value) is dict else value))
        is_long = len(value) > _SAMPLE and type(first) in _NUMBERS
        if is_long and _NUMBERS.issuperset(map(type, islice(value, _SAMPLE))):
            return True
        value = first
    return False


class _Walk:
    """Goes a level at a time, so that the loops over objects are the interpreter's own."""

    def __init__(self, root: object) -> None:
        self.objects = 0
        self.held: dict[int, object] = {id(root): root}
        self._tuples: set[int] = set()
        self._repeated: dict[int, object] = {}  # Tuples that the tree holds more than once.
        level: list[Any] = [root]
        tuples: list[Any] = []  # Whoever holds one of these holds its contents too.
        for _ in range(_DEEPEST):
            if not (level or tuples):
                break
            level, tuples = self._below(level, tuples)
        if level or tuples or (self._repeated and self._repeats_a_mutable_part()):
            raise NotATreeError

    def _repeats_a_mutable_part(self) -> bool:
        level = list(self._repeated.values())
        for _ in range(_DEEPEST):
            level = list({id(each): each for each in self._containers_in(level)}.values())
            if not {tuple}.issuperset(map(type, level)):
                return True
        return bool(level)

    def _below(self, level: list[Any], tuples: list[Any]) -> tuple[list[Any], list[Any]]:
        lone, shared = [], []
        for batch in _batches(tuples):
            shared += self._containers_in(batch)
        for batch in _batches(level):
            found = self._containers_in(batch)
            yardstick: list[Any] = [[]]  # What it holds has exactly one holder.
            found.append(yardstick[0])
            *counts, one = map(sys.getrefcount, found)
            if counts.count(one) == len(counts):
                lone += found[:-1]
            else:
                lone += compress(found, map(one.__eq__, counts))
                shared += compress(found, map(one.__ne__, counts))
        # Early releases of 3.13 show the collector nothing in a dict that is an object's own.
        if not all(gc.get_referents(each) for each in shared if type(each) is dict and each):
            raise NotATreeError
        tuples = []
        for each in shared:
            if (key := id(each)) in self.held:
                raise NotATreeError
            if type(each) is not tuple:
                self.held[key] = each
                lone.append(each)
            elif key in self._tuples:
                self._repeated[key] = each
            else:
                self._tuples.add(key)
                tuples.append(each)
        return lone, tuples

    def _containers_in(self, parents: list[Any]) -> list[Any]:
        children = gc.get_referents(*parents)
        self.objects += len(children)
        kinds = set(map(type, children))
        if not kinds <= _KINDS:
            raise NotATreeError
        if kinds <= _CONTAINERS:
            return children
        if kinds.isdisjoint(_CONTAINERS):
            return []
        return list(compress(children, map(_CONTAINERS.__contains__, map(type, children))))


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


class _Hashing:
    def __init__(self, room: int) -> None:
        self.hasher, self._room = xxhash.xxh3_128(), room

    def write(self, chunk: bytes) -> None:
        self.hasher.update(chunk)
        self._room -= len(chunk)
        if self._room < 0:
            raise NotATreeError


class _Marshalled:
    def __init__(self, content: bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (self._content,)
