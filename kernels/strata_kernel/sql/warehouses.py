"""Snowflake and BigQuery, whose drivers hand over Arrow and have no read-only session."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pyarrow as pa
import sqlalchemy
from sqlalchemy.engine import URL

from strata_kernel.common.sql import Statement
from strata_kernel.fallback_packages import has_pandas
from strata_kernel.sql.binding import Parameters, bind
from strata_kernel.sql.database import CHANGE_ROWS, SchemaRow
from strata_kernel.sql.servers import SqlAlchemyDatabase
from strata_kernel.sql.tables import QueryResult

# Unless this is set, Snowflake's driver probes clouds' metadata services for its telemetry.
_NO_PROBES = "SNOWFLAKE_DISABLE_PLATFORM_DETECTION"


class Snowflake(SqlAlchemyDatabase):
    """A Snowflake account. Only `role` keeps a query's functions from writing.

    Its driver is used directly, since each release of its dialect suits few of SQLAlchemy's.
    The driver itself aborts a query when it is interrupted.
    """

    scheme = "snowflake"

    def connect(self) -> None:
        from snowflake import connector

        self.dependencies.mark_volatile("it asks a database server")
        was_set = _NO_PROBES in os.environ
        os.environ.setdefault(_NO_PROBES, "true")
        try:
            self._driver = connector.connect(**self._login())
        finally:
            if not was_set:
                del os.environ[_NO_PROBES]

    def _login(self) -> dict[str, Any]:
        keys, url = self.settings.keys, self.url()
        database, _, schema = (url.database or "").partition("/")
        login = {
            "user": url.username,
            "password": url.password,
            "account": keys.get("account") or url.host,
            "database": database,
            "schema": keys.get("schema") or schema,
            "warehouse": keys.get("warehouse"),
            "role": (self.writes and keys.get("write_role")) or keys.get("role"),
        }
        fixed = {"paramstyle": self.style, "arrow_number_to_decimal": True}  # Else it rounds them.
        given = {key: value for key, value in login.items() if value}
        return {**url.query, **given, **self.engine_options()["connect_args"], **fixed}

    def close(self) -> None:
        if self._driver:
            with suppress(Exception):
                self._driver.rollback()
            self._driver.close()

    def begin(self, atomic: bool) -> Callable[[], object]:
        if atomic:
            self._execute("BEGIN")
        return self._driver.commit

    def fetch(self, cursor: Any) -> QueryResult:
        from snowflake.connector import NotSupportedError

        # The driver uses Arrow only beside pandas, and not for SHOW or DESCRIBE.
        with suppress(NotSupportedError):
            if has_pandas():
                parts = list(cursor.fetch_arrow_batches())
                parts = parts or [cursor.fetch_arrow_all(force_return_table=True)]
                columns = zip(*(part.columns for part in parts), strict=True)
                return QueryResult(parts[0].column_names, list(map(_concatenate, columns)))
        return QueryResult.of_cursor(cursor)

    def columns(self) -> Iterator[SchemaRow]:
        cursor = self._execute(
            "SELECT table_catalog, table_schema, table_name, column_name, data_type, "
            "is_nullable = 'YES' FROM information_schema.columns "
            "WHERE upper(table_schema) <> 'INFORMATION_SCHEMA' ORDER BY 1, 2, 3, ordinal_position"
        )
        yield from cursor.fetchall()


def _concatenate(parts: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """One column of Snowflake's batches, each of which has the type that suits its own values."""
    kind = parts[0].type
    if pa.types.is_integer(kind):  # Arithmetic would overflow in a narrow type.
        kind = pa.int64()
    elif pa.types.is_timestamp(kind) and any(part.type != kind for part in parts):
        kind = pa.timestamp("us", kind.tz)  # Nanoseconds do not reach a year such as 9999.
    may_round = pa.types.is_timestamp(kind)
    chunks = [chunk.cast(kind, safe=not may_round) for part in parts for chunk in part.chunks]
    return pa.chunked_array(chunks, kind)


class BigQuery(SqlAlchemyDatabase):
    """A BigQuery project. Only the credentials' own rights make it read-only.

    Statements go to the driver's client, since its cursor names a job only once that has ended.
    """

    scheme = "bigquery"

    def url(self) -> URL:
        keys = self.settings.keys
        return super().url().set(host=keys.get("project_id"), database=keys.get("dataset_id"))

    def engine_options(self) -> dict[str, Any]:
        keys = self.settings.keys
        file = (self.writes and keys.get("write_credentials_path")) or keys.get("credentials_path")
        credentials = {"credentials_path": self.settings.path(file)} if file else {}
        return self.settings.options | credentials

    def bound(self, statement: Statement, variables: Mapping[str, Any]) -> tuple[str, Parameters]:
        return bind(statement, variables, "at", self.settings.dialect)

    def read(self, statements: Sequence[Statement], variables: Mapping[str, Any]) -> QueryResult:
        statement = self.single_statement(statements)
        self.check_reads(statement)
        rows = self._run_job(*self.bound(statement, variables)).result()
        return QueryResult.of_arrow(rows.to_arrow(create_bqstorage_client=False))

    def change(self, sql: str, parameters: Parameters, kind: str) -> int | None:
        job = self._run_job(sql, parameters)
        return job.num_dml_affected_rows if kind in CHANGE_ROWS else None

    def schemas(self, inspector: sqlalchemy.Inspector) -> Sequence[str | None]:
        return [None]  # Its table names hold their data sets.

    def _run_job(self, sql: str, parameters: Parameters) -> Any:
        """Run a statement to its end. Left alone, an interrupted one would go on, and be billed."""
        from google.cloud.bigquery import QueryJobConfig
        from google.cloud.bigquery.dbapi._helpers import to_query_parameters

        config = QueryJobConfig(query_parameters=to_query_parameters(parameters, {}))
        with ThreadPoolExecutor(1) as pool:  # So that no interrupt loses a job as it is being made.
            starting = pool.submit(self._driver._client.query, sql, config)
            try:
                starting.result().result()
            except KeyboardInterrupt:
                with suppress(Exception):
                    starting.result().cancel()
                raise
        return starting.result()
