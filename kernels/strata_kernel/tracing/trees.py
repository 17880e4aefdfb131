"""Large trees of lists, dicts and tuples, such as parsed JSON, handled without pickle's memo.

The memo takes most of the time and memory for a million small objects. A tree has no need of it:
its content identifies it, and only a container with a second reference can be an alias.
"""

from __future__ import annotations

import gc
import marshal
import pickle
import sys
from collections.abc import Iterator, Mapping
from itertools import compress, islice
from types import SimpleNamespace
from typing import Any

import xxhash

from strata_kernel.tracing.memory import MemoryBudget

_CONTAINERS = frozenset({list, dict, tuple})
_NUMBERS = frozenset({type(None), bool, int, float})
_TYPES = _CONTAINERS | _NUMBERS | {str, bytes}
_FEWEST_OBJECTS = 200_000
_DEEPEST = 40
_SAMPLE = 16
_BATCH = 2048
_BYTES_PER_OBJECT = 256  # Past this, long text may be repeated, which the memo would write once.


class NotATreeError(Exception):
    """The value must be pickled in the ordinary way."""


def hash_tree(value: Any) -> tuple[str, dict[int, object]]:
    """A hash of a tree's content, and by id the mutable parts that something else may hold too.

    Raises NotATreeError if the value is small, holds other types, or holds a mutable part twice.
    """
    if type(value) not in (list, dict) or _is_mostly_numbers(value):
        raise NotATreeError
    walk = _TreeWalk(value)
    if walk.objects < _FEWEST_OBJECTS:
        raise NotATreeError
    sink = _HashingFile(walk.objects * _BYTES_PER_OBJECT)
    pickler = pickle.Pickler(sink, 5)
    pickler.fast = True
    pickler.dump(value)
    if not MemoryBudget().allows(sink.size):  # For `pickled`.
        raise NotATreeError
    return sink.hasher.hexdigest(), walk.held


def pickled(values: Mapping[str, object]) -> list[Any]:
    """Marshal keeps repeated text shared, and remembers only objects with several references."""
    chunks: list[bytes] = []  # `dumps` would copy it.
    file: Any = SimpleNamespace(write=chunks.append)
    pickle.dump(_Marshalled(marshal.dumps(dict(values), 4)), file, 5)
    return chunks


def _is_mostly_numbers(value: Any) -> bool:
    """Judged by its first branch. The memo holds no numbers, so pickle is quick with those."""
    for _ in range(_DEEPEST):
        if type(value) not in _CONTAINERS or not value:
            return False
        first = next(iter(value.values() if type(value) is dict else value))
        is_long = len(value) > _SAMPLE and type(first) in _NUMBERS
        if is_long and _NUMBERS.issuperset(map(type, islice(value, _SAMPLE))):
            return True
        value = first
    return False


class _TreeWalk:
    """A breadth-first walk of a tree, written so that the loops over its objects run in C."""

    def __init__(self, root: object) -> None:
        self.objects = 0
        self.held: dict[int, object] = {id(root): root}  # Mutable, and may be shared.
        self._tuples: set[int] = set()
        self._repeated: dict[int, object] = {}  # Tuples that the tree holds more than once.
        level: list[Any] = [root]
        tuples: list[Any] = []  # Shared tuples, whose contents therefore count as shared.
        for _ in range(_DEEPEST):
            if not (level or tuples):
                break
            level, tuples = self._next_level(level, tuples)
        if level or tuples or (self._repeated and self._repeats_a_mutable_part()):
            raise NotATreeError

    def _repeats_a_mutable_part(self) -> bool:
        level = list(self._repeated.values())
        for _ in range(_DEEPEST):
            level = list({id(each): each for each in self._containers_in(level)}.values())
            if not {tuple}.issuperset(map(type, level)):
                return True
        return bool(level)

    def _next_level(self, level: list[Any], tuples: list[Any]) -> tuple[list[Any], list[Any]]:
        """The next level: the containers to walk, and the shared tuples."""
        lone, shared = [], []
        for batch in _batches(tuples):
            shared += self._containers_in(batch)
        for batch in _batches(level):
            found = self._containers_in(batch)
            reference: list[Any] = [[]]  # Shows the reference count of an unshared container.
            found.append(reference[0])
            *counts, one = map(sys.getrefcount, found)
            if counts.count(one) == len(counts):
                lone += found[:-1]
            else:
                lone += compress(found, map(one.__eq__, counts))
                shared += compress(found, map(one.__ne__, counts))
        # Early releases of 3.13 list no referents for a dict that is an object's `__dict__`.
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
        types = set(map(type, children))
        if not types <= _TYPES:
            raise NotATreeError
        if types <= _CONTAINERS:
            return children
        if types.isdisjoint(_CONTAINERS):
            return []
        return list(compress(children, map(_CONTAINERS.__contains__, map(type, children))))


def _batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


class _HashingFile:
    """A file that only hashes what is written, and gives up after `room` bytes."""

    def __init__(self, room: int) -> None:
        self.hasher, self.size, self._room = xxhash.xxh3_128(), 0, room

    def write(self, chunk: bytes) -> None:
        self.hasher.update(chunk)
        self.size += len(chunk)
        if self.size > self._room:
            raise NotATreeError


class _Marshalled:
    """Marshalled data, which unpickles as the values that it encodes."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return marshal.loads, (self._content,)
