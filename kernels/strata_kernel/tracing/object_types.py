"""Questions about an object's type, answered without importing the library that it comes from."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import gc
import io
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from strata_kernel.rules import objects

_Answer = TypeVar("_Answer")

_CACHES: list[Any] = []
_HEAP_TYPE = 1 << 9
_WORD_BYTES = tuple.__itemsize__
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
# A logger is its library's, and a class is followed by name, so neither ties values together.
_IMMUTABLE = (
    *ATOMS,
    tuple,
    frozenset,
    slice,
    type,
    enum.Enum,
    logging.Logger,
    types.EllipsisType,
    types.ModuleType,
    types.CodeType,
    types.BuiltinFunctionType,
    types.MethodType,
)


def cached_by_type(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    _CACHES.append(cached := functools.lru_cache(maxsize=4096)(function))
    return cached


def forget_types() -> None:
    """Let go of every class that was asked about."""
    for cached in _CACHES:
        cached.cache_clear()


@cached_by_type
def ancestry(cls: type) -> frozenset[str]:
    """A class and its bases as "package.Name", which stays put when a library moves its files."""
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in cls.__mro__)


def package_of(obj: object) -> str:
    module = attribute(obj, "__module__")
    return module.partition(".")[0] if isinstance(module, str) else "builtins"


def attribute(obj: object, name: str) -> Any:
    """An attribute or None, without calling `__getattr__`, which may have effects."""
    base: Any = type if issubclass(type(obj), type) else object
    if type(obj) is types.MethodType and name not in ("__self__", "__func__"):
        obj = obj.__func__
    try:
        return base.__getattribute__(obj, name)
    except (AttributeError, TypeError):
        return None


def instance_dict(obj: object) -> dict[str, Any] | None:
    found = attribute(obj, "__dict__") if type(obj).__dictoffset__ else None
    return found if issubclass(type(found), dict) else None


def attributes_of(obj: object) -> dict[str, Any]:
    """What an instance has in its `__dict__` and its slots."""
    own = instance_dict(obj)
    attributes = {} if own is None else dict(dict.items(own))
    for slot in slots_of(type(obj)):
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(obj)
    return attributes


@cached_by_type
def slots_of(cls: type) -> list[Any]:
    return [slot for base in cls.__mro__ for slot in _own_slots(base)]


def _own_slots(cls: type) -> list[Any]:
    members = vars(cls).values() if "__slots__" in vars(cls) else ()
    return [each for each in members if type(each) is types.MemberDescriptorType]


@cached_by_type
def native_base(cls: type) -> type | None:
    """The nearest base whose instances hold more than attributes, such as `dict` or a C type."""
    while (base := cls.__base__) is not None:
        words = len(_own_slots(cls))
        words += cls.__dictoffset__ > 0 and not base.__dictoffset__
        words += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
        if cls.__basicsize__ > base.__basicsize__ + words * _WORD_BYTES + _dict_at_end(cls, base):
            return cls
        cls = base
    return None


def _dict_at_end(cls: type, base: type) -> int:
    """The bytes that a subclass of `tuple` or `int` adds for its `__dict__`."""
    return _WORD_BYTES if base.__itemsize__ and cls.__dictoffset__ else 0


def notebook_defines(cls: type, *methods: str) -> bool:
    own = (vars(base) for base in cls.__mro__ if package_of(base) == "__main__")
    return any(body.get(name) is not None for body in own for name in methods)


@cached_by_type
def intercepts_attributes(cls: type) -> bool:
    """Whether pickle's own lookups on an instance would run a `__getattr__`."""
    if notebook_defines(cls, "__getattr__", "__getattribute__"):
        return True
    is_plain = not (native_base(cls) or hasattr(cls, "__setstate__") or is_immutable(cls))
    return is_plain and bool(slots_of(cls)) and hasattr(cls, "__getattr__")  # For an empty slot.


@cached_by_type
def is_proxy(cls: type) -> bool:
    """Whether an instance poses as another object, which it may make only when first asked."""
    return any("__class__" in vars(base) for base in cls.__mro__[:-1])


@cached_by_type
def hashes_by_own_code(cls: type) -> bool:
    """Whether an instance's hash is worked out in Python, and so from its attributes."""
    return type(cls.__hash__) is types.FunctionType and not is_immutable(cls)


def is_extension(cls: type) -> bool:
    """Whether an instance is a native object from outside the standard library."""
    base = native_base(cls)
    return base is not None and not is_standard(base)


@cached_by_type
def may_export_memory(cls: type) -> bool:
    """Whether to try `memoryview` on an instance. Arrays and views lead to their memory's owner."""
    if native_base(cls) is None or is_immutable(cls) or notebook_defines(cls, "__buffer__"):
        return False
    return cls is not memoryview and "numpy.ndarray" not in ancestry(cls)


def is_standard(cls: type) -> bool:
    if package_of(cls) == "builtins":  # So are the types of an extension that names no module.
        return not cls.__flags__ & _HEAP_TYPE
    return package_of(cls) in sys.stdlib_module_names


@cached_by_type
def cached_properties(cls: type) -> frozenset[str]:
    """Those of an installed library's classes. The notebook's own may do more than cache."""
    return frozenset(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, functools.cached_property) and "-packages" in file_of(base)
    )


def file_of(definition: object) -> str:
    return attribute(sys.modules.get(attribute(definition, "__module__")), "__file__") or ""


def are_atoms(values: Mapping[str, object]) -> bool:
    return all(type(value) in ATOMS for value in values.values())


def is_code(obj: object) -> bool:
    """Whether this is a function, a class or a descriptor, as opposed to data."""
    return callable(obj) or hasattr(type(obj), "__get__")


def belongs_to_library(obj: object) -> bool:
    """Whether assigning into this changes a library rather than one of the notebook's values."""
    if issubclass(type(obj), type | types.FunctionType | types.BuiltinFunctionType):
        return obj.__module__ not in ("__main__", None)  # None: a method of some value.
    return issubclass(type(obj), types.ModuleType)


def log_handlers() -> list[Any]:
    return [handler for each in list(logging._handlerList) if (handler := each())]  # type: ignore[attr-defined]


def is_log_buffer(obj: object) -> bool:
    """Whether `print` or a log handler writes to this object. Neither would to a loaded copy."""
    return type(obj) is io.StringIO and (
        captures_output(obj) or any(getattr(each, "stream", None) is obj for each in log_handlers())
    )


def captures_output(obj: object) -> bool:
    """Whether this is a buffer that a cell put in place of a standard stream, or inside one."""
    streams = sys.stdout, sys.stderr, sys.stdin
    return type(obj) is io.StringIO and any(each is obj for each in _parts_of(*streams))


def redirected_files() -> list[Any]:
    """The named files that a cell put in place of `sys.stdout` or `sys.stderr`, or inside one."""
    files = (each for each in _parts_of(sys.stdout, sys.stderr) if type(each) is io.TextIOWrapper)
    own = sys.__stdout__, sys.__stderr__
    return [each for each in files if each not in own and type(getattr(each, "name", 0)) is str]


def _parts_of(*streams: object) -> list[Any]:
    parts = [*streams]
    for _ in range(2):  # Such as a tee's attributes, which may be in a `__dict__`.
        parts += gc.get_referents(*(each for each in parts if not isinstance(each, type)))
    return parts


@cached_by_type
def is_immutable(cls: type) -> bool:
    """Whether the object itself cannot change. What it holds is another matter."""
    names = ancestry(cls)
    if package_of(cls) == "__main__" and cls.__dictoffset__ and "enum.Enum" not in names:
        return False
    is_listed = issubclass(cls, _IMMUTABLE) or not names.isdisjoint(objects.IMMUTABLE)
    return is_listed and not names & objects.MUTABLE_SUBCLASSES


def mutates_on_read(cls: type) -> bool:
    return hasattr(cls, "__next__") or not objects.MUTATE_ON_READ.isdisjoint(ancestry(cls))


def is_remote_client(obj: Any) -> bool:
    names = ancestry(type(obj))
    if "sqlalchemy.Engine" in names:
        return obj.url.host is not None
    return not objects.REMOTE_CLIENTS.isdisjoint(names)


def _callbacks(widget: object) -> list[object]:
    """The notebook's functions that setting a widget may call, through its children and links too.

    Its other traits are left out, since the browser changes them at any time.
    """
    return list(filter(_is_notebook_function, _reached_from([widget])))


def is_widget(obj: object) -> bool:
    return "ipywidgets.Widget" in ancestry(type(obj))


def connected_widgets(widgets: Sequence[object]) -> list[object]:
    """These widgets, with those that they hold or are linked to."""
    return list(filter(is_widget, _reached_from(widgets)))


def _is_notebook_function(obj: object) -> bool:
    return type(obj) is types.FunctionType and package_of(obj) == "__main__"


def _reached_from(widgets: Sequence[object]) -> Iterator[object]:
    queue, seen = collections.deque(widgets), set(map(id, widgets))
    while queue:
        yield (obj := queue.popleft())
        for part in () if _is_notebook_function(obj) else _ways_to_callbacks(obj):
            if id(part) not in seen:
                seen.add(id(part))
                queue.append(part)


def _ways_to_callbacks(obj: Any) -> Iterable[object]:
    cls = type(obj)
    if cls is types.FunctionType:
        return obj.__closure__ or ()
    if cls is dict:
        return obj.values()
    if cls in (list, tuple, types.CellType, types.MethodType, functools.partial):
        return gc.get_referents(obj)
    if objects.CALLBACK_HOLDERS.isdisjoint(ancestry(cls)):
        return ()
    own = dict(attribute(obj, "__dict__") or {})
    traits = own.pop("_trait_values", {})
    # Only these lead on. The rest, and a widget's private data, may be large.
    named = (own.get(name) for name in ("_trait_notifiers", "f", "source", "target"))
    held = (each for each in (*own.values(), *traits.values()) if _holds_callbacks(each))
    return [*named, traits.get("callbacks"), *held]


def _holds_callbacks(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return not objects.CALLBACK_HOLDERS.isdisjoint(ancestry(type(first)))


def contents(obj: Any) -> list[object]:
    """What an object that cannot be pickled refers to, as far as it may lead back to variables."""
    if is_widget(obj):
        return _callbacks(obj)
    if "sqlalchemy.Engine" in ancestry(type(obj)) or is_remote_client(obj):
        return []
    if "sqlite3.Connection" in ancestry(type(obj)):
        return [obj.row_factory]  # The rest is its caches.
    if "_thread.lock" in ancestry(type(obj)):
        return [obj.locked()]
    if "sqlite3.Row" in ancestry(type(obj)):
        return [obj.keys(), *obj]
    for prefix in ("gi", "cr", "ag"):  # Generators, coroutines and async generators.
        if isinstance(frame := attribute(obj, f"{prefix}_frame"), types.FrameType):
            return [frame.f_code, *frame.f_locals.values()]
    if issubclass(type(obj), weakref.ref):
        return [weakref.ref.__call__(obj) is None]
    if package_of(type(obj)) == "__main__" and (own := instance_dict(obj)) is not None:
        return [type(obj), own, *_items_of(obj)]
    if type(obj) in (types.FrameType, types.TracebackType):
        return []
    return [part for part in gc.get_referents(obj) if part is not type(obj)]


def _items_of(obj: Any) -> Iterable[object]:
    """The items of a built-in container's subclass, read without calling its overrides."""
    if isinstance(obj, dict):
        return dict.values(obj)
    bases: tuple[Any, ...] = (list, tuple, set, collections.deque)
    return next((base.__iter__(obj) for base in bases if isinstance(obj, base)), ())


@cached_by_type
def singletons(cls: type) -> dict[int, tuple[str, str, object]]:
    """The instances that a class's module or its packages hold, such as `os.environ`, by id."""
    path = str(attribute(cls, "__module__")).split(".")
    if path[0] in ("__main__", "builtins") or is_immutable(cls):
        return {}
    return _instances_in((".".join(path[: end + 1]) for end in range(len(path))), cls)


def sentinel(obj: object) -> tuple[str, str, object] | None:
    """The module that holds this bare `object()`, if one does, and its name there."""
    return _sentinels(len(sys.modules)).get(id(obj))


@functools.lru_cache(maxsize=1)
def _sentinels(module_count: int) -> dict[int, tuple[str, str, object]]:
    names = [name for name in sys.modules if name not in ("__main__", "__mp_main__", "builtins")]
    return _instances_in(sorted(names, reverse=True), object)


def _instances_in(modules: Iterable[str], cls: type) -> dict[int, tuple[str, str, object]]:
    return {
        id(each): (module, name, each)
        for module in modules
        for name, each in list((instance_dict(sys.modules.get(module)) or {}).items())
        if type(each) is cls
    }
