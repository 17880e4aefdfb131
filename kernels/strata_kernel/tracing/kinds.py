"""What is known of particular kinds of object, without importing the libraries they come from."""

from __future__ import annotations

import collections
import functools
import gc
import io
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

_Answer = TypeVar("_Answer")

_PLAIN_INSTANCE_BYTES = type("Plain", (), {}).__basicsize__
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})

_IMMUTABLE = frozenset(
    {
        *(f"builtins.{name}" for name in ("tuple", "frozenset", "slice", "type", "module", "code")),
        *(f"builtins.{atom.__name__}" for atom in ATOMS),
        "builtins.builtin_function_or_method",
        "builtins.method",
        "builtins.ellipsis",
        "datetime.date",
        "datetime.time",
        "datetime.timedelta",
        "datetime.tzinfo",
        "decimal.Decimal",
        "enum.Enum",
        "fractions.Fraction",
        "logging.Logger",
        "numpy.dtype",
        "numpy.generic",
        "numpy.ufunc",
        "pandas.ExtensionDtype",
        "pathlib.PurePath",
        "pyarrow.DataType",
        "pyarrow.Schema",
        "pyarrow.Table",
        "pyarrow.Array",
        "pyarrow.ChunkedArray",
        "re.Match",
        "re.Pattern",
        "sympy.Basic",
        "typing._Final",
        "uuid.UUID",
    }
)
_PICKLING_METHODS = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__new__")
_CONTAINER_METHODS = ("__setitem__", "__iter__", "items", "append", "extend")
_TOUCHY = frozenset(
    {
        *("collections.defaultdict", "queue.Queue", "asyncio.Queue"),
        *("random.Random", "numpy.RandomState", "numpy.Generator"),
    }
)
# These pickle without complaint, but what comes back is not the same thing.
_MISLEADING = frozenset(
    {
        "argparse.ArgumentParser",  # It compares strings by identity.
        "builtins.dict_keys",
        "builtins.dict_values",
        "builtins.dict_items",
        *(f"builtins.dict_{part}iterator" for part in ("key", "value", "item")),
        "builtins.memoryview",
        "ipywidgets.Widget",
        "numpy.memmap",
    }
)
# These cannot be pickled, yet using them leaves nothing in them that a later cell could see.
_STATELESS = frozenset(
    {
        "_thread.lock",
        "_thread.RLock",
        "builtins.dict_keys",
        "builtins.dict_values",
        "builtins.dict_items",
        "builtins.traceback",
        "re.Match",
        "sqlite3.Row",
        "weakref.ReferenceType",
    }
)
_REMOTE_CLIENTS = frozenset(
    {
        "botocore.BaseClient",
        "ipywidgets.Widget",  # Its other end is a person's browser.
        "psycopg.BaseConnection",
        "psycopg2.connection",
        "pymysql.Connection",
        "snowflake.SnowflakeConnection",
        "socket.socket",
    }
)


def _by_kind(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    return functools.lru_cache(maxsize=4096)(function)


@_by_kind
def ancestry(kind: type) -> frozenset[str]:
    """A class and its bases as "package.Name", which stays put when a library moves its files."""
    return frozenset(f"{package_of(base)}.{base.__name__}" for base in kind.__mro__)


def package_of(thing: object) -> str:
    module = getattr(thing, "__module__", None)
    return module.partition(".")[0] if isinstance(module, str) else "builtins"


@_by_kind
def is_immutable_kind(kind: type) -> bool:
    """Whether the object itself cannot change. What it holds is another matter."""
    names = ancestry(kind)
    if package_of(kind) == "__main__" and kind.__dictoffset__ and "enum.Enum" not in names:
        return False
    return not _IMMUTABLE.isdisjoint(names) and "numpy.void" not in names


def is_touchy(kind: type) -> bool:
    return hasattr(kind, "__next__") or not _TOUCHY.isdisjoint(ancestry(kind))


@_by_kind
def chooses_what_to_pickle(kind: type) -> bool:
    """Whether the notebook's own class has a say in how an instance is stored or loaded."""
    own = [base for base in kind.__mro__ if package_of(base) == "__main__"]
    called: tuple[str, ...] = _PICKLING_METHODS
    if issubclass(kind, dict | list | collections.deque):
        called += _CONTAINER_METHODS
    if kind.__reduce__ is not object.__reduce__:  # Such as an exception's, which calls the class.
        called += ("__init__",)
    methods = (vars(base).get(name) for base in own for name in called)
    if any(package_of(method) == "__main__" for method in methods if method):
        return True
    return bool(own) and "numpy.ndarray" in ancestry(kind)  # NumPy leaves out its attributes.


def misleads_pickle(kind: type) -> bool:
    if chooses_what_to_pickle(kind):
        return True
    if issubclass(kind, io.IOBase):
        return not issubclass(kind, io.StringIO | io.BytesIO)
    return not _MISLEADING.isdisjoint(ancestry(kind))


def is_remote_client(thing: Any) -> bool:
    names = ancestry(type(thing))
    if "sqlalchemy.Engine" in names:
        return thing.url.host is not None
    return not _REMOTE_CLIENTS.isdisjoint(names)


def hides_state(thing: Any) -> bool:
    """For an object that cannot be pickled: could using it change what it does later?

    A connection to a file or a server does not. Its data is outside, and is tracked there.
    """
    names = ancestry(type(thing))
    if not _STATELESS.isdisjoint(names) or is_remote_client(thing):
        return False
    if chooses_what_to_pickle(type(thing)):
        return type(thing).__basicsize__ > _PLAIN_INSTANCE_BYTES  # Else all is in its attributes.
    try:
        if isinstance(thing, io.IOBase):
            return not thing.closed
        if "sqlalchemy.Engine" in names:
            return thing.url.database in (None, "", ":memory:")
        if "sqlite3.Connection" in names:
            return thing.in_transaction or _has_private_sqlite_state(thing)
    except Exception:  # Closed or detached just now, which is a change of state.
        return True
    return True


def _has_private_sqlite_state(connection: Any) -> bool:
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


def contents(thing: Any) -> list[object]:
    """What an object that cannot be pickled refers to, as far as it may lead back to variables."""
    if "sqlalchemy.Engine" in ancestry(type(thing)) or is_remote_client(thing):
        return []
    if "sqlite3.Connection" in ancestry(type(thing)):
        return [thing.row_factory]  # The rest is its caches.
    if "_thread.lock" in ancestry(type(thing)):
        return [thing.locked()]
    if "sqlite3.Row" in ancestry(type(thing)):
        return [thing.keys(), *thing]
    for prefix in ("gi", "cr", "ag"):
        if isinstance(frame := getattr(thing, f"{prefix}_frame", None), types.FrameType):
            return [frame.f_code, *frame.f_locals.values()]
    if package_of(type(thing)) == "__main__" and hasattr(thing, "__dict__"):
        bases = (dict, list, tuple, set, collections.deque)
        base: Any = next((each for each in bases if isinstance(thing, each)), None)
        items = dict.values(thing) if base is dict else base.__iter__(thing) if base else ()
        return [type(thing), vars(thing), *items]
    if isinstance(thing, types.FrameType | types.TracebackType):
        return []
    return [part for part in gc.get_referents(thing) if part is not type(thing)]


@_by_kind
def singletons(kind: type) -> dict[int, tuple[str, str, object]]:
    """The instances that a library class's own module holds, such as `os.environ`, by id."""
    module = sys.modules.get(getattr(kind, "__module__", ""))
    if module is None or module.__name__ in ("__main__", "builtins") or is_immutable_kind(kind):
        return {}
    members = list(vars(module).items())
    return {id(each): (module.__name__, name, each) for name, each in members if type(each) is kind}
