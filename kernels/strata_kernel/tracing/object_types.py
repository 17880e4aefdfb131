"""Questions about an object's type, answered without importing the library that it comes from."""

from __future__ import annotations

import collections
import functools
import gc
import io
import logging
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from strata_kernel.rules import calls, objects

_Answer = TypeVar("_Answer")

_PLAIN_INSTANCE_BYTES = type("Plain", (), {}).__basicsize__
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})


def _cached(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    return functools.lru_cache(maxsize=4096)(function)


@_cached
def ancestry(cls: type) -> frozenset[str]:
    """A class and its bases as "package.Name", which stays put when a library moves its files."""
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in cls.__mro__)


def package_of(obj: object) -> str:
    module = getattr(obj, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else "builtins"


def are_atoms(values: Mapping[str, object]) -> bool:
    return all(type(value) in ATOMS for value in values.values())


def is_code(obj: object) -> bool:
    """Whether this is a function, a class or a descriptor, as opposed to data."""
    return callable(obj) or hasattr(type(obj), "__get__")


def belongs_to_library(obj: object) -> bool:
    """Whether assigning into this changes a library rather than one of the notebook's values."""
    if isinstance(obj, type | types.FunctionType | types.BuiltinFunctionType):
        return obj.__module__ not in ("__main__", None)  # None: a method of some value.
    return isinstance(obj, types.ModuleType)


def log_handlers() -> list[Any]:
    return [handler for each in list(logging._handlerList) if (handler := each())]  # type: ignore[attr-defined]


def is_log_buffer(obj: object) -> bool:
    """Whether `print` or a log handler writes to this object. Neither would to a loaded copy."""
    return type(obj) is io.StringIO and (
        captures_output(obj) or any(getattr(each, "stream", None) is obj for each in log_handlers())
    )


def captures_output(obj: object) -> bool:
    """Whether this is a buffer that a cell put in place of a standard stream, or inside one."""
    if type(obj) is not io.StringIO:
        return False
    parts = [sys.stdout, sys.stderr, sys.stdin]
    for _ in range(2):  # Such as a tee's attributes, which may be in a `__dict__`.
        parts += gc.get_referents(*(each for each in parts if not isinstance(each, type)))
    return any(each is obj for each in parts)


@_cached
def is_immutable(cls: type) -> bool:
    """Whether the object itself cannot change. What it holds is another matter."""
    names = ancestry(cls)
    if package_of(cls) == "__main__" and cls.__dictoffset__ and "enum.Enum" not in names:
        return False
    return bool(names & objects.IMMUTABLE) and not names & objects.MUTABLE_SUBCLASSES


def mutates_on_read(cls: type) -> bool:
    return hasattr(cls, "__next__") or not objects.MUTATE_ON_READ.isdisjoint(ancestry(cls))


@_cached
def customises_pickling(cls: type) -> bool:
    """Whether pickling or loading an instance would run the notebook's own code, or lose data."""
    own = [base for base in cls.__mro__ if package_of(base) == "__main__"]
    called = set(calls.PICKLING_METHODS)
    if issubclass(cls, dict | list | collections.deque):
        called |= calls.CONTAINER_PICKLING_METHODS
    if cls.__reduce__ is not object.__reduce__:  # Such as an exception's, which calls the class.
        called.add("__init__")
    methods = (vars(base).get(name) for base in own for name in called)
    if any(package_of(method) == "__main__" for method in methods if method):
        return True
    return bool(own) and "numpy.ndarray" in ancestry(cls)  # NumPy leaves out its attributes.


def pickles_unfaithfully(cls: type) -> bool:
    if customises_pickling(cls):
        return True
    if issubclass(cls, io.IOBase):
        return not issubclass(cls, io.StringIO | io.BytesIO)
    return not objects.PICKLE_UNFAITHFULLY.isdisjoint(ancestry(cls))


def is_remote_client(obj: Any) -> bool:
    names = ancestry(type(obj))
    if "sqlalchemy.Engine" in names:
        return obj.url.host is not None
    return not objects.REMOTE_CLIENTS.isdisjoint(names)


def is_opaque(obj: Any) -> bool:
    """Whether an object that cannot be pickled holds state that using it could change.

    A connection to a file or a server does not: its data is outside, and is tracked there.
    """
    names = ancestry(type(obj))
    if not objects.NO_HIDDEN_STATE.isdisjoint(names) or is_remote_client(obj):
        return False
    if customises_pickling(type(obj)):
        return type(obj).__basicsize__ > _PLAIN_INSTANCE_BYTES  # It holds more than attributes.
    try:
        if isinstance(obj, io.IOBase):
            return not obj.closed
        if "sqlalchemy.Engine" in names:
            return obj.url.database in (None, "", ":memory:")
        if "sqlite3.Connection" in names:
            return obj.in_transaction or _has_private_sqlite_state(obj)
    except Exception:  # Closed or detached just now, which is a change of state.
        return True
    return True


def _has_private_sqlite_state(connection: Any) -> bool:
    """Whether it has an in-memory, temporary or attached database, or functions of its own."""
    cursor = connection.cursor()
    cursor.row_factory = None
    databases = cursor.execute("pragma database_list").fetchall()
    if len(databases) != 1 or not databases[0][2]:
        return True
    query = "select count(*) from pragma_function_list"
    plain = sys.modules["sqlite3"].connect(":memory:")
    try:
        return bool(cursor.execute(query).fetchone() != plain.execute(query).fetchone())
    finally:
        plain.close()


def contents(obj: Any) -> list[object]:
    """What an object that cannot be pickled refers to, as far as it may lead back to variables."""
    if "sqlalchemy.Engine" in ancestry(type(obj)) or is_remote_client(obj):
        return []
    if "sqlite3.Connection" in ancestry(type(obj)):
        return [obj.row_factory]  # The rest is its caches.
    if "_thread.lock" in ancestry(type(obj)):
        return [obj.locked()]
    if "sqlite3.Row" in ancestry(type(obj)):
        return [obj.keys(), *obj]
    for prefix in ("gi", "cr", "ag"):  # Generators, coroutines and async generators.
        if isinstance(frame := getattr(obj, f"{prefix}_frame", None), types.FrameType):
            return [frame.f_code, *frame.f_locals.values()]
    if package_of(type(obj)) == "__main__" and hasattr(obj, "__dict__"):
        return [type(obj), vars(obj), *_items_of(obj)]
    if isinstance(obj, types.FrameType | types.TracebackType):
        return []
    return [part for part in gc.get_referents(obj) if part is not type(obj)]


def _items_of(obj: Any) -> Iterable[object]:
    """The items of a built-in container's subclass, read without calling its overrides."""
    if isinstance(obj, dict):
        return dict.values(obj)
    bases: tuple[Any, ...] = (list, tuple, set, collections.deque)
    return next((base.__iter__(obj) for base in bases if isinstance(obj, base)), ())


@_cached
def singletons(cls: type) -> dict[int, tuple[str, str, object]]:
    """The instances that a library class's own module holds, such as `os.environ`, by id."""
    module = sys.modules.get(getattr(cls, "__module__", ""))
    if module is None or module.__name__ in ("__main__", "builtins") or is_immutable(cls):
        return {}
    members = list(vars(module).items())
    return {id(each): (module.__name__, name, each) for name, each in members if type(each) is cls}
