"""SQL cells. The server only splits their text: the kernel connects, binds and runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from strata.analysis.results import StaticAnalysis
from strata.languages.program import CompileContext, Program, is_variable, kernel_call
from strata.languages.sql_text import SqlSyntaxError, split, table_names
from strata.notebook.annotations import CachePolicy, Diagnostic
from strata.notebook.diagnostics import sql_diagnostics
from strata.notebook.document import Cell, Notebook
from strata.notebook.models import ConnectionSpec
from strata.notebook.secrets import without_password
from strata_kernel.common.records import digest
from strata_kernel.common.sql import DRIVER_PACKAGES, Connection, Query, Statement, dialect_of
from strata_kernel.common.variables import VARIABLE

_FRAMES = ConnectionSpec.model_validate({"name": "frames", "driver": "duckdb", "path": ":memory:"})
_NOT_A_FAULT = "connection_auth_literal_secret"


def prepare(cell: Cell, notebook: Notebook, context: CompileContext) -> Program:
    notes = cell.annotations
    named = notes.sql.connection if notes.sql else None
    spec = (notebook.manifest.connection(named) if named else None) or _FRAMES
    dialect = dialect_for(spec, context.variable)
    name = notes.name if notes.name and is_variable(notes.name) else "result"
    faults = [d.message for d in sql_diagnostics(notebook, cell) if d.code != _NOT_A_FAULT]
    # Going on without these could write where the cell meant to read, or keep an old answer.
    lines = {notes.lines.get("sql"), notes.lines.get("cache")}
    faults[:0] = [each.message for each in notes.diagnostics if each.line in lines]
    diagnostics, text = [], _without_heading(cell.source)
    if notes.name and name != notes.name:
        message = f"{notes.name!r} is no variable name, so the table is in `result`"
        diagnostics.append(Diagnostic("info", "sql_name_invalid", message, notes.lines["name"]))
    try:
        statements = split(text, dialect)
    except SqlSyntaxError as error:
        statements = []
        diagnostics.append(Diagnostic("warn", "sql_parse_error", str(error), error.line))
        faults.append(str(error))
    if not statements and not faults:
        return Program("", "")

    write = bool(notes.sql and notes.sql.write)
    policy = notes.cache or CachePolicy("session" if write else "fingerprint")
    query: Query = {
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
        _facts(name, statements, tables),
        {"connection": _identity(spec, context)},
        diagnostics,
        refusal=f"{faults[0][0].upper()}{faults[0][1:]}." if faults else None,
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
    """What a kernel needs in order to query such a database."""
    if dialect in ("sqlite", "duckdb"):
        return ("pyarrow", "duckdb") if dialect == "duckdb" else ("pyarrow",)
    return ("pyarrow", "sqlalchemy", *filter(None, [DRIVER_PACKAGES.get(dialect)]))


def _without_heading(source: str) -> str:
    """Blank the `#` lines at the top, which few databases take for comments."""
    lines = source.split("\n")
    for index, line in enumerate(map(str.strip, lines)):
        if line and not line.startswith(("#", "--")):
            break
        lines[index] = ""
    return "\n".join(lines)


def _facts(name: str, statements: Sequence[Statement], tables: Sequence[str]) -> StaticAnalysis:
    parameters = [each for statement in statements for each in statement["pieces"][1::2]]
    lowered = {table.lower() for table in tables} - {*tables, *parameters}  # SQL ignores case.
    return StaticAnalysis(
        reads=dict.fromkeys([*parameters, *tables, *sorted(lowered)], 0),
        mentions=frozenset(lowered),
        binds=frozenset({name}),
        sure=(name,),
    )


def _identity(spec: ConnectionSpec, context: CompileContext) -> str:
    """What decides which data the connection sees. Of `auth` and `options`, only DuckDB's do."""
    keys = {k: v for k, v in (spec.model_extra or {}).items() if k != "password"}
    options = spec.options if spec.driver == "duckdb" else {}
    text = without_password(repr((sorted(keys.items()), options)))
    return digest(spec.driver, context.salted(text) if options or "://" in text else text)
