"""Databases behind SQLAlchemy. None can prove its data unchanged, so their queries always run.

SQLAlchemy connects and describes tables. Rows come from the driver's own cursor, which is faster.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, ClassVar

import sqlalchemy
from sqlalchemy.engine import URL, ObjectKind

from strata_kernel.cell_api import CellError
from strata_kernel.common.sql import Statement
from strata_kernel.sql.binding import Parameters
from strata_kernel.sql.database import CHANGE_ROWS, WRITE_ADVICE, Database, SchemaRow
from strata_kernel.sql.tables import QueryResult

_QUERIES = frozenset({"SELECT", "WITH", "SHOW", "DESCRIBE", "DESC", "EXPLAIN", "VALUES", "TABLE"})
_SYSTEM_SCHEMAS = frozenset({"information_schema", "performance_schema", "mysql", "sys"})
_CONNECT_SECONDS = 10


class SqlAlchemyDatabase(Database):
    """A database at any URL. With no read-only mode, a read may only query, and never commits."""

    scheme = ""
    defaults: ClassVar[Mapping[str, Any]] = {}
    _driver: Any = None
    _engine: sqlalchemy.Engine | None = None
    _connection: sqlalchemy.Connection | None = None

    def connect(self) -> None:
        self.dependencies.mark_volatile("it asks a database server")
        self._engine = sqlalchemy.create_engine(
            self.url(), poolclass=sqlalchemy.NullPool, **self.engine_options()
        )
        self._connection = self._engine.connect()
        self._driver = self._connection.connection.dbapi_connection
        self.style = self._engine.dialect.paramstyle
        self.prepare()

    def url(self) -> URL:
        keys, auth = self.settings.keys, self.settings.auth
        if not self.settings.url and not self.scheme:
            raise CellError(f"Connection {self.settings.name} needs a uri.")
        url = sqlalchemy.make_url(self.settings.url or f"{self.scheme}://")
        return url.set(
            drivername=url.drivername if "+" in url.drivername else self.scheme or None,
            username=auth.get("user") or auth.get("username") or keys.get("user"),
            password=auth.get("password") or keys.get("password"),
            host=keys.get("host"),
            port=int(keys["port"]) if keys.get("port") else None,
            database=keys.get("database"),
        )

    def engine_options(self) -> dict[str, Any]:
        auth = self.settings.auth.items()
        more = {key: value for key, value in auth if key not in ("user", "username", "password")}
        defaults = {
            key: value for key, value in self.defaults.items() if key not in self.url().query
        }
        return {"connect_args": defaults | more | self.settings.options}

    def prepare(self) -> None:
        """Set up the new session."""

    def check_reads(self, statement: Statement) -> None:
        if statement["kind"] not in _QUERIES:
            raise CellError(f"A cell that reads cannot use {statement['kind']}. {WRITE_ADVICE}")

    def fetch(self, cursor: Any) -> QueryResult:
        if cursor.description and hasattr(cursor, "fetch_arrow_table"):  # As ADBC drivers have.
            return QueryResult.of_arrow(cursor.fetch_arrow_table())
        return QueryResult.of_cursor(cursor)

    def cancel(self) -> None:
        """Stop the running statement, for a driver that does not when it is interrupted."""

    def close(self) -> None:
        if self._connection:
            with suppress(Exception):
                self._driver.rollback()
            self._connection.invalidate()

    def read(self, statements: Sequence[Statement], variables: Mapping[str, Any]) -> QueryResult:
        statement = self.single_statement(statements)
        self.check_reads(statement)
        with closing(self._execute(*self.bound(statement, variables))) as cursor:
            return self.fetch(cursor)

    def change(self, sql: str, parameters: Parameters, kind: str) -> int | None:
        with closing(self._execute(sql, parameters)) as cursor:
            count = -1 if cursor.rowcount is None else cursor.rowcount
        return count if count >= 0 and kind in CHANGE_ROWS else None

    def begin(self, atomic: bool) -> Callable[[], object]:
        assert self._connection
        if not atomic:
            with suppress(sqlalchemy.exc.ArgumentError, NotImplementedError):
                self._connection.execution_options(isolation_level="AUTOCOMMIT")
        return self._driver.commit

    def columns(self) -> Iterator[SchemaRow]:
        assert self._connection
        inspector = sqlalchemy.inspect(self._connection)
        for schema in self.schemas(inspector):
            tables = inspector.get_multi_columns(schema, kind=ObjectKind.ANY)
            for (_, table), columns in sorted(tables.items()):
                for column in columns:
                    kind = self._type_name(column["type"])
                    yield None, schema, table, column["name"], kind, column.get("nullable")

    def schemas(self, inspector: sqlalchemy.Inspector) -> Sequence[str | None]:
        names = inspector.get_schema_names()
        return [name for name in names if name.lower() not in _SYSTEM_SCHEMAS] or [None]

    def _type_name(self, kind: Any) -> str:
        assert self._engine
        try:
            return kind.compile(self._engine.dialect)
        except sqlalchemy.exc.CompileError:
            return ""

    def _execute(self, sql: str, parameters: Parameters | None = None) -> Any:
        cursor = self._driver.cursor()
        try:
            if parameters:
                cursor.execute(sql, parameters)
            else:
                cursor.execute(sql)
        except KeyboardInterrupt:
            with suppress(Exception):
                self.cancel()
            raise
        return cursor


class Postgres(SqlAlchemyDatabase):
    """A PostgreSQL database, read in a read-only transaction."""

    scheme = "postgresql+psycopg"
    defaults: ClassVar = {"connect_timeout": _CONNECT_SECONDS}

    def prepare(self) -> None:
        assert self._connection
        for name in ("role", "search_path"):
            if value := self.settings.keys.get(name):
                text = ", ".join(value) if isinstance(value, list) else value
                self._connection.execute(sqlalchemy.func.set_config(name, text, False).select())
        self._connection.commit()
        self._driver.autocommit = False  # Whatever `options` say, or nothing is a transaction.
        if not self.writes:
            self._execute("SET TRANSACTION READ ONLY")

    def check_reads(self, statement: Statement) -> None:
        """Let the database refuse changes to rows. It would allow `COPY ... TO` a file."""
        if statement["kind"] not in CHANGE_ROWS:
            super().check_reads(statement)


class MySql(SqlAlchemyDatabase):
    """A MySQL or MariaDB database, read in a read-only session."""

    scheme = "mysql+pymysql"
    defaults: ClassVar = {"connect_timeout": _CONNECT_SECONDS}

    def prepare(self) -> None:
        self._session = int(self._execute("SELECT CONNECTION_ID()").fetchone()[0])
        self._execute("SET autocommit = 0")  # Whatever `options` say.
        if not self.writes:
            self._execute("SET SESSION TRANSACTION READ ONLY")

    def check_reads(self, statement: Statement) -> None:
        """Let the database refuse changes to rows. It would allow others, such as `SET GLOBAL`."""
        if statement["kind"] not in (*CHANGE_ROWS, "CALL"):
            super().check_reads(statement)

    def cancel(self) -> None:
        assert self._engine
        with self._engine.connect() as other:
            other.exec_driver_sql(f"KILL QUERY {self._session}")

    def schemas(self, inspector: sqlalchemy.Inspector) -> Sequence[str | None]:
        default = inspector.default_schema_name
        return [default] if default else super().schemas(inspector)
