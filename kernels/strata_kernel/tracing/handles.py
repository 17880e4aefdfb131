"""Handles on data that is kept elsewhere: which can be reopened, and which reading leaves alone."""

from __future__ import annotations

import functools
import gc
import io
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from strata_kernel.rules import objects
from strata_kernel.tracing import hidden_state, object_types, reduction, restore

# What a SQLite connection keeps for itself, rather than in its file.
_PRAGMAS = (
    "foreign_keys",
    "recursive_triggers",
    "query_only",
    "busy_timeout",
    "synchronous",
    "cache_size",
    "ignore_check_constraints",
    "reverse_unordered_selects",
)
_MOST_CHANGED_ROWS = 1_000_000
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)

_PLAIN_INSTANCE_BYTES = type("Plain", (), {}).__basicsize__


def reduce_handle(obj: Any) -> tuple[Any, ...] | None:
    """How to open this handle again, or None if it has state that reopening would lose."""
    cls, sqlite = type(obj), sys.modules.get("sqlite3")
    try:
        if cls in _FILES and obj.closed and isinstance(obj.name, str):
            return restore.closed_file, (obj.name, obj.mode, getattr(obj, "encoding", None))
        if sqlite and cls is sqlite.Connection:
            return _reduce_connection(obj)
        if sqlite and cls is sqlite.Cursor:
            return _reduce_cursor(obj)
        if "sqlalchemy.Engine" in object_types.ancestry(cls):
            return _reduce_engine(obj)
    except Exception:  # Closed, detached, or another thread's.
        pass
    return None


def _reduce_connection(connection: Any) -> tuple[Any, ...] | None:
    if is_opaque(connection):
        return None
    cursor = connection.cursor()
    cursor.row_factory = None
    path = cursor.execute("pragma database_list").fetchone()[2]
    pragmas = {name: cursor.execute(f"pragma {name}").fetchone()[0] for name in _PRAGMAS}
    detect_types = hidden_state.words_of(connection)[_detect_types_word()] & 0xFF
    names = ("isolation_level", "row_factory", "text_factory")
    state = {name: getattr(connection, name) for name in names}
    arguments = (path, _is_read_only(connection), detect_types, pragmas)
    return restore.sqlite_connection, arguments, state, None, None, restore.set_attributes


@functools.cache
def _detect_types_word() -> int:
    """Where a connection keeps this argument, which it has no attribute for."""
    marker = 0x5A5A5A00
    probe = sys.modules["sqlite3"].connect(":memory:", detect_types=marker)
    try:
        return [word & 0xFFFFFFFF for word in hidden_state.words_of(probe)].index(marker)
    finally:
        probe.close()


def _is_read_only(connection: Any) -> bool:
    """Only SQLite's C interface tells. A connection's first field is its handle there."""
    import ctypes

    library = ctypes.CDLL(getattr(sys.modules["_sqlite3"], "__file__", None))
    handle = ctypes.c_void_p(hidden_state.words_of(connection)[0])
    return bool(library.sqlite3_db_readonly(handle, b"main"))


def _reduce_engine(engine: Any) -> tuple[Any, ...] | None:
    """An engine on a SQLite file, if its URL alone makes one like it."""
    if engine.url.drivername != "sqlite" or is_opaque(engine):
        return None
    path, url = os.path.abspath(engine.url.database), str(engine.url)
    if _settings_of(engine) != _settings_of(restore.sqlite_engine(path, url)):
        return None
    return restore.sqlite_engine, (path, url)


def _settings_of(engine: Any) -> list[object]:
    pool, dialect = engine.pool, engine.dialect
    closure = [cell.cell_contents for cell in pool._creator.__closure__]
    dispatches = (engine.dispatch, pool.dispatch, dialect.dispatch)
    return [
        [each for each in closure if isinstance(each, list | tuple | Mapping)],  # For `connect`.
        [[len(getattr(each, name)) for name in each._event_names] for each in dispatches],
        (type(engine), type(pool), engine.echo, engine.get_execution_options()),
        (dialect._on_connect_isolation_level, dialect._json_serializer, dialect._json_deserializer),
    ]


def _is_idle_cursor(obj: Any) -> bool:
    """Whether it has no rows left to fetch."""
    statements = (each for each in gc.get_referents(obj) if type(each).__name__ == "Statement")
    return obj.description is None or not any(statements)


def _reduce_cursor(cursor: Any) -> tuple[Any, ...] | None:
    if not _is_idle_cursor(cursor) or cursor.rowcount > _MOST_CHANGED_ROWS:
        return None
    cursor.fetchall()  # There are no rows. This raises if the cursor is closed.
    columns = cursor.description and [column[0] for column in cursor.description]
    arguments = (cursor.connection, columns, cursor.lastrowid, cursor.rowcount)
    state = {"arraysize": cursor.arraysize, "row_factory": cursor.row_factory}
    return restore.sqlite_cursor, arguments, state, None, None, restore.set_attributes


def visible_state(obj: Any) -> list[object] | None:
    """All that can change in an object that cannot be pickled, or None if that is not known.

    Without this, each cell that reads the object counts as changing it.
    """
    names = object_types.ancestry(type(obj))
    try:
        if "h5py.HLObject" in names:
            if not obj.id.valid:
                return ["closed"]
            return [obj.name] if obj.file.mode == "r" else None
        if "xgboost.DMatrix" in names:
            floats = ("label", "weight", "base_margin", "label_lower_bound", "label_upper_bound")
            arrays = [*map(obj.get_float_info, (*floats, "feature_weights")), obj.get_group()]
            return [obj.feature_names, obj.feature_types, *arrays]
    except Exception:  # Another version of the library.
        pass
    return None


def is_opaque(obj: Any) -> bool:
    """Whether an object that cannot be pickled holds state that using it could change.

    A connection to a file or a server does not: its data is outside, and is tracked there.
    """
    names = object_types.ancestry(type(obj))
    if not objects.NO_HIDDEN_STATE.isdisjoint(names) or object_types.is_remote_client(obj):
        return False
    if type(obj) in weakref.ProxyTypes:
        return False
    if reduction.customises_pickling(type(obj)):
        return type(obj).__basicsize__ > _PLAIN_INSTANCE_BYTES  # It holds more than attributes.
    try:
        if issubclass(type(obj), io.IOBase):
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
