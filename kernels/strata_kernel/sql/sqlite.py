"""SQLite. All of its data is in one file and that file's log, so those prove a result fresh."""

from __future__ import annotations

import datetime
import decimal
import os
import re
import sqlite3
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from strata_kernel.cell_api import CellError
from strata_kernel.common import disk
from strata_kernel.common.sql import Statement
from strata_kernel.sql import database
from strata_kernel.sql.database import CHANGE_ROWS, Database, Parameters, SchemaRow
from strata_kernel.sql.tables import QueryResult

_VOLATILE_FUNCTIONS = frozenset({"random", "randomblob"})
_MEANS_NOW = re.compile(
    r"\b(?:date|time|datetime|julianday|unixepoch)\s*\(\s*\)|\bstrftime\s*\(\s*'[^']*'\s*\)"
    r"|\"now\"|'subsec",
    re.IGNORECASE,
)
_STEPS_BETWEEN_SIGNALS = 100_000
_COMMIT_NS = 10**9  # A commit is in the log for a moment before readers are told of it.


class Sqlite(Database):
    """A SQLite database, in a file or in memory."""

    _connection: Any = None

    def connect(self) -> None:
        keys = self.settings.other_keys(["path"]) | self.settings.options
        if unknown := self.settings.other_keys(["path", "timeout"]):
            name, listed = self.settings.name, ", ".join(unknown)
            raise CellError(f"Connection {name}: SQLite takes path and timeout, and not {listed}.")
        address = ":memory:"
        if path := self.settings.database_file():
            self._record_files(path)
            self.require_file(path)
            address = f"{Path(path).as_uri()}?mode={'rwc' if self.writes else 'ro'}"
        timeout = float(keys.get("timeout", 5))
        self._connection = sqlite3.connect(address, timeout, isolation_level=None, uri=True)
        # Signals are handled only while Python code runs, so run some now and then.
        self._connection.set_progress_handler(lambda: None, _STEPS_BETWEEN_SIGNALS)
        if not self.writes:
            self._connection.execute("PRAGMA query_only = ON")
            self._connection.set_authorizer(_refuse_other_files)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def read(self, statements: Sequence[Statement], variables: Mapping[str, Any]) -> QueryResult:
        sql, parameters = self.bound(self.single_statement(statements), variables)
        views = self._execute("SELECT name, sql FROM sqlite_master WHERE type = 'view'").fetchall()
        given = [f"'{text}'" for text in database.string_parameters(parameters) if len(text) < 10]
        text = " ".join([database.with_definitions(sql, views), *given])
        self.dependencies.check_sql(_MEANS_NOW.sub("'now'", text), _VOLATILE_FUNCTIONS)
        if "'utc'" in text.lower():  # That modifier converts from local time.
            self.dependencies.add_variable("TZ")
        return QueryResult.of_cursor(self._execute(sql, parameters))

    def change(self, sql: str, parameters: Parameters, kind: str) -> int | None:
        self._execute(sql, parameters).fetchall()
        return self._execute("SELECT changes()").fetchone()[0] if kind in CHANGE_ROWS else None

    def begin(self, atomic: bool) -> Callable[[], object]:
        if atomic:
            self._execute("BEGIN IMMEDIATE")
        return self._connection.commit

    def columns(self) -> Iterator[SchemaRow]:
        tables = self._execute(
            "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') "
            "AND substr(name, 1, 7) <> 'sqlite_' ORDER BY name"
        )
        query = 'SELECT name, type, "notnull" FROM pragma_table_xinfo(?) WHERE hidden <> 1'
        for (table,) in tables.fetchall():
            try:
                found = self._execute(query, [table]).fetchall()
            except sqlite3.OperationalError:  # A view of a table that is gone.
                continue
            for name, kind, notnull in found:
                yield None, None, table, name, kind, not notnull

    def _execute(self, sql: str, parameters: Any = ()) -> sqlite3.Cursor:
        return self._connection.execute(sql, list(map(_storable, parameters)))

    def _record_files(self, path: str) -> None:
        log = os.path.realpath(path) + "-wal"
        self.dependencies.add_files([path, log])
        size, modified, *_ = disk.signature(log) or (0, 0)
        if size and time.time_ns() - modified < _COMMIT_NS:
            self.dependencies.mark_volatile("its database was being written to")


def _refuse_other_files(action: int, *_: object) -> int:
    """`ATTACH` and `VACUUM INTO` would reach a file that is not open read-only."""
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def _storable(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        return float(value) if decimal.Decimal(repr(float(value))) == value else str(value)
    return str(value) if isinstance(value, (datetime.date, datetime.time, uuid.UUID)) else value
