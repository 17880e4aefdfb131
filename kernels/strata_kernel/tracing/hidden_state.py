"""What an object really holds, as opposed to what its `__reduce__` or `__getstate__` shows."""

from __future__ import annotations

import collections
import gc
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import xxhash

from strata_kernel.tracing import object_types
from strata_kernel.tracing.object_types import ATOMS, attributes_of

CONTAINERS = frozenset({list, tuple, dict, set, frozenset, collections.deque})
_MOST_INSTANCES = 200  # Under one attribute. Past this, the walk is in a library's internals.
_MOST_WORDS = 64
_PROCESS_TYPES = ("logging.Logger", "IPython.InteractiveShell", "_thread._local")


class HiddenState:
    """The objects that some instances hold and that their pickle leaves out."""

    def __init__(self, instances: Iterable[object], pickled: Collection[int]) -> None:
        self.objects: dict[int, object] = {}
        self._pickled = pickled
        hasher = xxhash.xxh3_128()
        for instance in instances:
            for name, value in attributes_of(instance).items():
                hasher.update(ascii((name, self._walk(value))).encode())
            for part in native_parts(instance):
                self._walk(part)
        self.digest = hasher.hexdigest()  # Changes when any of them does.

    def _walk(self, root: object) -> list[object]:
        """Collect what one attribute leads to, nearest first, and return a description of it."""
        queue: list[Any] = [root]
        description: list[object] = []
        instances = 0
        for obj in queue:
            cls = type(obj)
            if cls in ATOMS:
                description.append(hash(obj) if cls in (str, bytes) else _number(obj))
                continue
            description.append(cls.__name__)
            if id(obj) in self._pickled or id(obj) in self.objects or is_boundary(obj):
                continue
            instances += cls not in CONTAINERS
            if instances > _MOST_INSTANCES:
                return []
            self.objects[id(obj)] = obj
            if (content := content_of(obj)) is not None:
                description.append(content)
            elif cls is not types.FunctionType:
                parts = parts_of(obj)
                description.append(len(parts))
                queue += parts
        return description


def _number(value: object) -> object:
    return hex(value) if type(value) is int else value  # A long int has no decimal form.


def is_boundary(obj: Any) -> bool:
    """Whether this belongs to the process, so that what it holds is no part of any value."""
    cls = type(obj)
    if cls is types.FunctionType:
        return obj.__globals__.get("__name__") != "__main__"
    if cls is dict:
        return "__builtins__" in obj or "__build_class__" in obj
    if issubclass(cls, type | types.ModuleType | types.CodeType | types.FrameType):
        return True
    if obj is sys.stdout or obj is sys.stderr or id(obj) in object_types.singletons(cls):
        return True
    return not object_types.ancestry(cls).isdisjoint(_PROCESS_TYPES)


def content_of(obj: Any) -> object:
    """A hash of the memory of an array or a `bytearray`, and None for anything else."""
    if type(obj) is bytearray:
        return xxhash.xxh3_128_intdigest(obj)
    numpy = sys.modules.get("numpy")
    if numpy is None or type(obj) is not numpy.ndarray or obj.dtype.hasobject:
        return None
    memory = numpy.ascontiguousarray(obj).reshape(-1).view("u1") if obj.nbytes else b""
    return obj.shape, obj.dtype.str, xxhash.xxh3_128_intdigest(memory)


def parts_of(obj: Any) -> list[object]:
    """All that an object refers to, in a stable order, found without running any of its code."""
    if type(obj) is dict:
        return [*obj, *obj.values()]
    if type(obj) in CONTAINERS:
        return list(obj)
    attributes = attributes_of(obj)
    return [*attributes, *attributes.values(), *native_parts(obj)]


def native_parts(obj: object) -> list[object]:
    """What an object refers to other than by its attributes, as far as the collector knows."""
    if object_types.native_base(type(obj)) is None:
        return []
    own = object_types.instance_dict(obj)
    return [part for part in gc.get_referents(obj) if part is not type(obj) and part is not own]


def words_of(obj: object) -> list[int]:
    """An object's memory, as words. One that equals another object's id is a reference to it.

    This finds what an extension type holds without telling the collector.
    """
    import ctypes

    word = ctypes.sizeof(ctypes.c_size_t)
    count = min((type(obj).__basicsize__ - object.__basicsize__) // word, _MOST_WORDS)
    return list((ctypes.c_size_t * count).from_address(id(obj) + object.__basicsize__))
