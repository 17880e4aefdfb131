"""What a SQL cell's code calls, and what lists a connection's tables."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from IPython import get_ipython
from IPython.display import publish_display_data

from strata_kernel import cell_api, displays
from strata_kernel.cell_api import CellError
from strata_kernel.common.disk import Fingerprinter
from strata_kernel.common.extras import install_advice
from strata_kernel.common.sql import DRIVER_PACKAGES, Connection, Query
from strata_kernel.fallback_packages import using_fallbacks
from strata_kernel.sql.dependencies import QueryDependencies

if TYPE_CHECKING:
    from strata_kernel.sql.database import Database, Settings

_KINDS = {  # Each is imported only when it is used, as is its driver.
    "sqlite": "sqlite.Sqlite",
    "duckdb": "duck.Duck",
    "postgresql": "servers.Postgres",
    "mysql": "servers.MySql",
    "snowflake": "warehouses.Snowflake",
    "bigquery": "warehouses.BigQuery",
}
_READ_ONLY = re.compile(r"read.?only|not authorized|authorization denied", re.IGNORECASE)
_LOGIN = re.compile(r"password|access denied|authenticat|credential", re.IGNORECASE)
_MARKDOWN = re.compile(r"[!-/:-@\[-`{-~]")
_HARMLESS = ".,-+/%=;?'\""


def query() -> Any:
    """Show and return the running cell's result."""
    asked: Query = cell_api.arguments()["sql"]
    outside = cell_api.outside()
    evidence = QueryDependencies(outside.activity, outside.disk, asked["probe"])
    variables = get_ipython().user_ns
    with cell_api.unobserved(), using_fallbacks(cell_api.arguments().get("borrowed", ())):
        with _connected(asked["connection"], asked["write"], evidence) as database:
            database.over_frames = asked["over_frames"]
            run = database.write if asked["write"] else database.read
            result = run(asked["statements"], variables)
        table = result.table()
    _show(table)
    return table


def _show(table: Any) -> None:
    """As a Markdown table, which clients expect, and which ours can also page through."""
    described = displays.describe(table, {})
    columns, rows, total = described["columns"], described["preview"], described["rows"]
    width = len(rows[0]) if rows else len(columns)
    lines = [_line(columns[:width]), "|" + " --- |" * width, *map(_line, rows)] if width else []
    count = f"{total:,} row{'s' * (total != 1)}"
    lines += ["", f"{len(rows)} of {count}" if len(rows) < total else count]
    described |= {"content_type": "text/markdown", "preview": None}
    bundle = {"text/markdown": "\n".join(lines), "text/plain": repr(table)}
    publish_display_data({**bundle, displays.VALUE_MIME: described})


def tables(connection: Connection, folders: Sequence[str]) -> list[dict[str, Any]]:
    """With their columns."""
    evidence = QueryDependencies(None, Fingerprinter(connection["folder"]), wanted=False)
    with using_fallbacks(folders), _connected(connection, False, evidence) as database:
        return [
            {
                **dict(zip(("catalog", "schema", "name"), place, strict=True)),
                "columns": [{"name": r[3], "type": r[4], "nullable": r[5]} for r in rows],
            }
            for place, rows in itertools.groupby(database.columns(), lambda row: row[:3])
        ]


@contextlib.contextmanager
def _connected(
    connection: Connection, write: bool, evidence: QueryDependencies
) -> Iterator[Database]:
    """Any error comes out as a `CellError`: a driver's traceback could show a password."""
    from strata_kernel.sql.database import Settings

    settings, database, connected = Settings(connection, evidence), None, False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            database = _kind_of(settings.dialect)(settings, write, evidence)
            with contextlib.closing(database):
                database.connect()
                connected = True
                yield database
        return
    except CellError:
        raise
    except Exception as error:
        message = _explained(error, settings, database if connected else None)
    raise CellError(settings.without_secrets(message))


def _kind_of(dialect: str) -> type[Database]:
    module, _, name = _KINDS.get(dialect, "servers.Server").partition(".")
    return getattr(importlib.import_module(f"strata_kernel.sql.{module}"), name)


def _explained(error: Exception, settings: Settings, database: Database | None) -> str:
    from strata_kernel.sql.database import WRITE_ADVICE

    cause, name = str(getattr(error, "orig", None) or error).strip(), settings.name
    if isinstance(error, ImportError) or type(error).__name__ == "NoSuchModuleError":
        extra = settings.dialect if settings.dialect in DRIVER_PACKAGES else None
        package = DRIVER_PACKAGES.get(settings.dialect, f"the driver for {settings.dialect}")
        advice = install_advice(package, extra, also_in_notebook=True)
        return f"Connection {name} needs a driver that is not installed ({cause}). {advice}"
    if database is None:
        keys = "auth" if _LOGIN.search(cause) else "address"
        return f"Could not connect to {name}: {cause}\nCheck its {keys} under [connections.{name}]."
    advice = f"\n{WRITE_ADVICE}" if not database.writes and _READ_ONLY.search(cause) else ""
    return f"{database.doing} failed: {cause}{advice}"


def _line(values: Sequence[Any]) -> str:
    texts = ("" if value is None else " ".join(str(value).split()) for value in values)
    return f"| {' | '.join(_MARKDOWN.sub(_escaped, text) for text in texts)} |"


def _escaped(sign: re.Match[str]) -> str:
    text, place = sign.string, sign.start()
    within_word = text[place - 1 : place].isalnum() and text[place + 1 : place + 2].isalnum()
    is_safe = sign[0] in _HARMLESS or (sign[0] in "_:" and within_word)
    return sign[0] if is_safe else "\\" + sign[0]
