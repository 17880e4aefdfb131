"""Times a million rows into a frame: a SQL cell against pandas.read_sql in a Python cell.

Both are whole cells on a real server, so both include storing the frame. The figures are the
best of five, in seconds of the clock and of the kernel's processor time.

Run from the repository's root: python -m benchmarks.sql
"""

import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import psutil

from tests.support import databases
from tests.support.server import Server
from tests.support.sql import in_sqlite, sql

ROWS, ROUNDS = 1_000_000, 5
QUERY = "SELECT * FROM t"
SQLITE = f"""
    CREATE TABLE t AS WITH RECURSIVE r(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM r LIMIT {ROWS})
    SELECT i AS id, i * 0.37 AS price, 'city ' || (i % 1000) AS city, nullif(i % 7, 0) AS n FROM r
"""
POSTGRES = f"""
    CREATE TABLE t AS SELECT i AS id, i * 0.37::float8 AS price, 'city ' || (i % 1000) AS city,
        nullif(i % 7, 0) AS n, TIMESTAMPTZ '2020-01-01' + i * INTERVAL '1 s' AS moment
    FROM generate_series(1, {ROWS}) AS i
"""


def read_sql(module, connection):
    """It prints its own time too, which leaves out all that Strata does around a cell."""
    return (
        f"import time, pandas, {module}\nbegan = time.perf_counter()\n"
        f"frame = pandas.read_sql({QUERY!r}, {connection})\nprint(time.perf_counter() - began)"
    )


def processor_seconds(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return sum(sum(child.cpu_times()[:2]) for child in children)


def compare(name, server, notebook):
    seen = {"cell": [], "pandas": [], "bare": []}
    for _ in range(ROUNDS + 1):
        for cell in ("cell", "pandas"):
            began, used = time.perf_counter(), processor_seconds(server)
            result = notebook.run(cell, mode="rerun")
            seen[cell].append((time.perf_counter() - began, processor_seconds(server) - used))
        seen["bare"].append(float(result["stdout"]))
    for cell, label in (("cell", "SQL cell"), ("pandas", "read_sql cell")):
        clock, processor = map(min, zip(*seen[cell][1:], strict=True))
        print(f"{name:11}{label:15}{clock:6.2f} s clock {processor:6.2f} s processor")
    print(f"{name:11}{'read_sql alone':15}{min(seen['bare'][1:]):6.2f} s clock")
    notebook.close()


def main():
    with tempfile.TemporaryDirectory() as folder, databases.postgresql() as postgres:
        server = Server(Path(folder), DB_PASSWORD=databases.PASSWORD).start()
        try:
            cells = {"cell": sql(QUERY), "pandas": read_sql("sqlite3", "sqlite3.connect('t.db')")}
            path = server.write(cells, connections={"db": {"driver": "sqlite", "path": "t.db"}})
            in_sqlite(path / "t.db", SQLITE)
            compare("SQLite", server, server.open(path))

            postgres.run(POSTGRES, "VACUUM ANALYZE t")
            login = f"{databases.USER}:{quote(databases.PASSWORD, safe='')}"
            url = f"postgresql+psycopg://{login}@127.0.0.1:{postgres.port}/postgres"
            cells["pandas"] = read_sql("sqlalchemy", repr(url))
            path = server.write(cells, connections={"db": postgres.connection})
            compare("PostgreSQL", server, server.open(path))
        finally:
            server.stop()


if __name__ == "__main__":
    main()
