"""SQL cells and what comes of them."""

import contextlib
import sqlite3

from tests.support.folders import contents


def sql(query, *annotations, on="db"):
    """A cell whose table is `result`."""
    lines = [*([f"sql connection={on}"] if on else []), *annotations]
    return {"language": "sql", "source": "".join(f"# @{line}\n" for line in lines) + query}


def writing(query, *annotations):
    return sql(query, *annotations, on="db write=true")


def rows(notebook, cell):
    """Run a cell, and give the lines of the table that it shows."""
    return rows_shown(notebook.run(cell))


def rows_shown(result):
    lines = result["displays"][0]["markdown_text"].splitlines()[2:]
    return [line[2:-2] for line in lines if line.startswith("|")]


def failure(notebook, cell):
    result = notebook.execute(cell)
    assert result["status"] == "error"
    return result["error"]


def in_sqlite(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def everything_kept(notebook):
    """All that the server has of a notebook: its state, its files and the log."""
    state = notebook.server.open(notebook.path, notebook.headers).opened
    notebook.close()
    log = (notebook.server.root / "server.log").read_bytes()
    return b"".join([repr(state).encode(), log, *contents(notebook.path).values()])
