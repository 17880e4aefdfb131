"""SQL cells. The server only splits their text: the kernel connects, binds and runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from strata.analysis.results import StaticAnalysis
from strata.languages.program import CompileContext, Program, kernel_call, result_variable
from strata.languages.sql_text import SqlSyntaxError, split, table_names
from strata.notebook.annotations import CachePolicy, Diagnostic
from strata.notebook.diagnostics import sql_diagnostics
from strata.notebook.document import Cell, Notebook
from strata.notebook.models import ConnectionSpec
from strata.notebook.secrets import without_password
from strata_kernel.common.records import digest
from strata_kernel.common.sql import DRIVER_PACKAGES, Connection, SqlQuery, Statement, dialect_of
from strata_kernel.common.variables import VARIABLE

# A cell with no connection queries the notebook's data frames in DuckDB.
_FRAMES = ConnectionSpec.model_validate({"name": "frames", "driver": "duckdb", "path": ":memory:"})
_ONLY_A_WARNING = "connection_auth_literal_secret"


def prepare(cell: Cell, notebook: Notebook, context: CompileContext) -> Program:
    settings = cell.annotations
    connection = settings.sql.connection if settings.sql else None
    spec = (notebook.manifest.connection(connection) if connection else None) or _FRAMES
    dialect = dialect_for(spec, context.variable)
    name, diagnostics = result_variable(cell, "sql_name_invalid", "table")
    # Ignoring a malformed `@sql` or `@cache` could write by mistake, or keep an old answer.
    lines = {settings.lines.get("sql"), settings.lines.get("cache")}
    errors = [each.message for each in settings.diagnostics if each.line in lines]
    errors += [d.message for d in sql_diagnostics(notebook, cell) if d.code != _ONLY_A_WARNING]
    text = _without_heading(cell.source)
    try:
        statements = split(text, dialect)
    except SqlSyntaxError as error:
        statements = []
        diagnostics.append(Diagnostic("warn", "sql_parse_error", str(error), error.line))
        errors.append(str(error))
    if not statements and not errors:
        return Program("", "")

    write = bool(settings.sql and settings.sql.write)
    policy = settings.cache or CachePolicy("session" if write else "fingerprint")
    query: SqlQuery = {
        "connection": connection_of(spec, notebook),
        "statements": statements,
        "write": write,
        "probe": policy.kind == "fingerprint" and not write,
        "over_frames": spec is _FRAMES,
    }
    tables = table_names(text) if spec is _FRAMES and statements else []
    code = f"{name} = {kernel_call('sql.run', 'query')}"
    return Program(
        code,
        digest(name, statements, write, query["probe"]),
        _analysis(name, statements, tables),
        {"connection": _identity(spec, context)},
        diagnostics,
        refusal=f"{errors[0][0].upper()}{errors[0][1:]}." if errors else None,
        arguments={"sql": query},
        lent_packages=packages_for(dialect),
        cache=policy,
    )


def connection_of(spec: ConnectionSpec, notebook: Notebook) -> Connection:
    table = spec.model_dump(mode="json", exclude={"name", "driver", "credential"})
    return {
        "name": spec.name,
        "driver": spec.driver,
        "auth": table.pop("auth"),
        "options": table.pop("options"),
        "keys": table,
        "folder": os.fspath(notebook.path),
    }


def dialect_for(spec: ConnectionSpec, variable: Callable[[str], str | None]) -> str:
    keys = spec.model_extra or {}
    url = str(keys.get("uri") or keys.get("url") or "")
    return dialect_of(spec.driver, VARIABLE.sub(lambda name: variable(name[1]) or "", url))


def packages_for(dialect: str) -> tuple[str, ...]:
    """The packages that a kernel needs to query a database of this dialect."""
    if dialect in ("sqlite", "duckdb"):
        return ("pyarrow", "duckdb") if dialect == "duckdb" else ("pyarrow",)
    return ("pyarrow", "sqlalchemy", *filter(None, [DRIVER_PACKAGES.get(dialect)]))


def _without_heading(source: str) -> str:
    """Blank the `#` lines at the top, since few databases treat them as comments."""
    lines = source.split("\n")
    for index, line in enumerate(map(str.strip, lines)):
        if line and not line.startswith(("#", "--")):
            break
        lines[index] = ""
    return "\n".join(lines)


def _analysis(name: str, statements: Sequence[Statement], tables: Sequence[str]) -> StaticAnalysis:
    parameters = [each for statement in statements for each in statement["pieces"][1::2]]
    lowered = {table.lower() for table in tables} - {*tables, *parameters}  # SQL ignores case.
    return StaticAnalysis(
        reads=dict.fromkeys([*parameters, *tables, *sorted(lowered)], 0),
        mentions=frozenset(lowered),
        binds=frozenset({name}),
        sure=(name,),
    )


def _identity(spec: ConnectionSpec, context: CompileContext) -> str:
    """A digest of what decides which data the connection sees. Only DuckDB's `options` do."""
    keys = {k: v for k, v in (spec.model_extra or {}).items() if k != "password"}
    options = spec.options if spec.driver == "duckdb" else {}
    text = without_password(repr((sorted(keys.items()), options)))
    return digest(spec.driver, context.salted(text) if options or "://" in text else text)
