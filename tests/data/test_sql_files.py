"""SQL cells on SQLite and DuckDB, whose files can prove a result fresh."""

import contextlib
import sqlite3

import duckdb
import pytest

from tests.support.cli import Cli
from tests.support.packages import write_project
from tests.support.server import write_notebook
from tests.support.sql import failure, in_sqlite, rows, rows_shown, sql, writing

SHOP = "CREATE TABLE stock (name TEXT, n BIGINT); INSERT INTO stock VALUES ('fig', 3), ('pear', 5);"
TOTAL = "SELECT sum(n) FROM stock"


def in_duckdb(path, script):
    with duckdb.connect(path) as database:
        database.execute(script)


@pytest.fixture
def shop(notebook):
    def open_shop(cells, driver="sqlite"):
        nb = notebook(cells, connections={"db": {"driver": driver, "path": "shop.db"}})
        change = in_sqlite if driver == "sqlite" else in_duckdb
        nb.change = lambda script: change(nb.path / "shop.db", script)
        nb.change(SHOP + "CREATE VIEW total AS " + TOTAL)
        return nb

    return open_shop


@pytest.mark.parametrize("driver", ["sqlite", "duckdb"])
def test_a_hit_lasts_until_the_data_or_a_view_changes(shop, driver, tally):
    cells = {
        "q": sql("SELECT * FROM total"),
        "use": tally.source + "print(result.iloc[0, 0])",
        "dice": sql("SELECT * FROM dice"),
        "clock": sql("SELECT current_timestamp"),
    }
    nb = shop(cells, driver)
    assert nb.run("use")["stdout"] == "8\n"
    nb = nb.reopen()
    assert nb.run("q")["cache_hit"]
    change = in_sqlite if driver == "sqlite" else in_duckdb

    change(nb.path / "shop.db", "UPDATE stock SET name = 'kiwi' WHERE n = 3")
    assert not nb.run("q")["cache_hit"]
    assert (nb.cell("use")["status"], tally.count) == ("ready", 1)

    change(nb.path / "shop.db", "DROP VIEW total; CREATE VIEW total AS SELECT max(n) FROM stock")
    assert nb.run("use")["stdout"] == "5\n"

    change(nb.path / "shop.db", "CREATE VIEW dice AS SELECT random()")
    for cell in ("dice", "clock"):
        assert [nb.run(cell)["cache_hit"] for _ in range(2)] == [False, False]
    nb.close()


def test_a_change_that_is_only_in_the_log_is_seen(shop):
    nb = shop({"q": sql(TOTAL)})
    nb.change("PRAGMA journal_mode = WAL")
    assert rows(nb, "q") == ["8"]
    assert nb.run("q")["cache_hit"]
    with contextlib.closing(sqlite3.connect(nb.path / "shop.db", isolation_level=None)) as writer:
        for total in (10, 12):
            writer.execute("UPDATE stock SET n = n + 1")
            assert rows(nb, "q") == [str(total)]


def test_the_files_behind_a_duckdb_query_count(shop):
    cells = {
        "view": sql("SELECT sum(x) FROM parts"),
        "file": sql("SELECT sum(x) FROM 'parts/a.csv'", on=None),
        "computed": sql("SELECT sum(x) FROM read_csv('par' || 'ts/a.' || 'csv')", on=None),
    }
    nb = shop(cells, "duckdb")
    parts = nb.path / "parts"
    parts.mkdir()
    (parts / "a.csv").write_text("x\n1\n")
    nb.change(f"CREATE VIEW parts AS FROM '{parts}/*.csv'")
    assert [rows(nb, cell) for cell in cells] == [["1"]] * 3
    assert [nb.run(cell)["cache_hit"] for cell in cells] == [True, True, False]
    (parts / "a.csv").write_text("x\n2\n")
    assert [rows(nb, cell) for cell in cells] == [["2"]] * 3
    (parts / "b.csv").write_text("x\n10\n")
    assert rows(nb, "view") == ["12"]


@pytest.mark.parametrize("driver", ["sqlite", "duckdb"])
def test_parameters_stay_values_and_reading_cannot_write(shop, driver):
    attempts = ["DELETE FROM stock", "DROP TABLE stock", "COMMIT; DELETE FROM stock"]
    attempts += ["VACUUM INTO 'copy.db'" if driver == "sqlite" else "COPY stock TO 'copy.db'"]
    if driver == "duckdb":
        attempts += [f"EXPLAIN ANALYZE {attempts[-1]}", f"PREPARE p AS {attempts[-1]}; EXECUTE p"]
    cells = {
        "values": "import numpy\nname = \"x' OR '1'='1\"\nleast = numpy.int64(4)\n"
        "some, none = ('fig', 'plum'), []",
        "text": sql("SELECT count(*), :name, ':name 5%' FROM stock WHERE name = :name"),
        "lists": sql("SELECT name FROM stock WHERE (name IN :some OR n > :least) "
                     "AND n NOT IN (:none) ORDER BY 1"),
        "unknown": sql("SELECT :nowhere"),
        **{f"write{i}": sql(text) for i, text in enumerate(attempts)},
        "after": sql(TOTAL),
    }  # fmt: skip
    nb = shop(cells, driver)
    assert rows(nb, "text") == ["0 | x' OR '1'='1 | \\:name 5%"]
    assert rows(nb, "lists") == ["fig", "pear"]
    assert nb.cell("lists")["references"] == ["least", "none", "some"]
    assert "no cell above defines nowhere" in failure(nb, "unknown")
    for number in range(len(attempts)):
        assert "write=true" in failure(nb, f"write{number}")
    assert rows(nb, "after") == ["8"]
    assert not (nb.path / "copy.db").exists()


@pytest.mark.parametrize("driver", ["sqlite", "duckdb"])
def test_a_write_cell_is_one_transaction_and_runs_once_a_session(shop, driver):
    cells = {
        "n": "n = 10",
        "add": writing("CREATE TABLE IF NOT EXISTS log (x INT);\nUPDATE stock SET n = n + :n;"),
        "bad": writing("DELETE FROM stock; INSERT INTO nowhere VALUES (1)"),
        "q": sql(TOTAL),
    }
    nb = shop(cells, driver)
    assert rows(nb, "q") == ["8"]
    added = nb.run("add")
    assert added["displays"][0]["columns"] == ["stmt", "kind", "rows_affected"]
    assert rows_shown(added) == ["1 | CREATE | ", "2 | UPDATE | 2"]
    assert nb.cell("q")["status"] != "ready"
    assert "Statement 2 (INSERT INTO nowhere" in failure(nb, "bad")
    assert nb.run("add")["cache_hit"]
    assert rows(nb, "q") == ["28"]
    nb = nb.reopen()
    assert not nb.run("add")["cache_hit"]
    nb.close()


def test_cache_policies(shop):
    policies = {"forever": "forever", "session": "session", "long": "ttl=600", "short": "ttl=1e-6"}
    cells = {name: sql(TOTAL, f"cache {policy}") for name, policy in policies.items()}
    nb = shop(cells | {"snapshot": sql(TOTAL, "cache snapshot"), "typo": sql(TOTAL, "cache ever")})
    assert [rows(nb, cell) for cell in cells] == [["8"]] * 4
    nb.change("DELETE FROM stock WHERE n = 3")
    assert [rows(nb, cell) for cell in cells] == [["8"], ["8"], ["8"], ["5"]]
    assert "snapshot ids" in failure(nb, "snapshot")
    assert "@cache takes" in failure(nb, "typo")
    nb = nb.reopen()
    assert [rows(nb, cell) for cell in cells] == [["8"], ["5"], ["8"], ["5"]]
    nb.close()


def test_types_survive(shop):
    exact = """
        SELECT * FROM (VALUES (9007199254740993, 1.10::DECIMAL(20, 2), true, DATE '2024-02-29',
            TIMESTAMPTZ '2024-01-01 12:00:00+02', 170141183460469231731687303715884105727::HUGEINT,
            INTERVAL 90 MINUTE, [9007199254740993, NULL]),
        (NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL))
        t(big, price, flag, day, moment, huge, span, list)
    """
    show = """
        import pandas as pd
        first = result.iloc[0]
        print(*(repr(first[name]) for name in ("price", "day", "huge", "list")),
              first.big, first.flag)
        print(first.moment.tz_convert("UTC"), first.span, result.iloc[1].isna().all())
        result.loc[0, "big"] = 1
    """
    loose = """SELECT 9007199254740993 a, 1 b, x'00' c, 'é' d, 2 d
        UNION ALL SELECT 0.5, 1.5, 'x', NULL, 3"""
    cells = {"duck": sql(exact, on=None), "show": show, "lite": sql(loose)}
    nb = shop(cells | {"again": "result.iloc[1, 4] = 4\nprint(result.values.tolist())"})
    assert nb.run("show")["stdout"].splitlines() == [
        f"Decimal('1.10') datetime.date(2024, 2, 29) {2**127 - 1} "
        f"[{2**53 + 1}, None] {2**53 + 1} True",
        "2024-01-01 10:00:00+00:00 0 days 01:30:00 True",
    ]
    assert nb.run("again")["stdout"] == (
        "[[9007199254740993, 1.0, b'\\x00', 'é', 2], [0.5, 1.5, 'x', nan, 4]]\n"
    )


def test_duckdb_values_that_arrow_would_garble(notebook):
    values = {
        "'101'::BIT": "101",
        f"[{2**128 - 1}::UHUGEINT]": f"[{2**128 - 1}]",
        "{'n': 7::HUGEINT}": "{'n': 7}",
        "7::VARIANT": "7",
        "'infinity'::DATE": "9999-12-31",
        "'-infinity'::TIMESTAMP": "0001-01-01 00:00:00",
        ":point": "{'x': 1}",
    }
    cells = {"point": "import numpy\npoint = {'x': numpy.int64(1)}"}
    cells |= {f"q{n}": sql(f"SELECT {v}", f"name t{n}", on=None) for n, v in enumerate(values)}
    cells["show"] = "\n".join(f"print(t{n}.iloc[0, 0])" for n in range(len(values)))
    assert notebook(cells).run("show")["stdout"].splitlines() == list(values.values())


def test_what_duckdb_computes_or_calls_proves_nothing(notebook):
    queries = ["FROM query('SELECT ran' || 'dom()')", "CALL enable_logging(storage_path = 'logs')"]
    nb = notebook({f"q{n}": sql(query, on=None) for n, query in enumerate(queries)})
    assert [nb.run(cell)["cache_hit"] for cell in ("q0", "q1") * 2] == [False] * 4


def test_a_result_follows_the_machines_time_zone(tmp_path):
    cells = {
        "duck": sql("SELECT epoch(TIMESTAMPTZ '2024-01-01')", "name duck", on=None),
        "lite": sql("SELECT strftime('%s', '2024-01-01', 'utc')", "name lite"),
        "show": "print(int(duck.iloc[0, 0]) % 86400, int(lite.iloc[0, 0]) % 86400)",
    }
    memory = {"db": {"driver": "sqlite", "path": ":memory:"}}
    path, strata = write_notebook(tmp_path, {}, cells, connections=memory), Cli(tmp_path)
    for zone, seconds in [("UTC", 0), ("Etc/GMT+1", 3600)]:
        ran = strata("run", path, "--format", "json", TZ=zone).json["cells"]
        assert ran[-1]["stdout"] == f"{seconds} {seconds}\n"


def test_duckdb_over_the_notebooks_frames(notebook):
    cells = {
        "sales": "import pandas as pd\nsales = pd.DataFrame({'shop': list('aab'), 'n': [1, 2, 4]})",
        "shops": "import polars as pl\nshops = pl.DataFrame({'shop': [*'ab'], 'town': [*'XY']})",
        "n": "n = 'only a column has this name'",
        "q": sql("SELECT town, sum(n) n FROM Sales JOIN shops USING (shop) GROUP BY 1 ORDER BY 1",
                 "name by_town", on=None),
        "use": "print(by_town.n.tolist(), by_town.n.dtype)",
    }  # fmt: skip
    nb = notebook(cells)
    assert nb.run("use")["stdout"] == "[3, 4] int64\n"
    assert nb.cell("q")["upstream_ids"] == ["sales", "shops"]
    assert nb.run("q")["cache_hit"]
    nb.put("/cells/sales", source=cells["sales"].replace("4", "40"))
    assert nb.run("use")["stdout"] == "[3, 40] int64\n"
    uri = nb.cell("q")["display_output"]["artifact_uri"]
    assert nb.get("/cells/q/data", artifact_uri=uri)["rows"] == [["X", 3], ["Y", 40]]


def test_a_duckdb_file_that_a_cell_holds_open(shop):
    hold = "import duckdb\ncon = duckdb.connect('shop.db')\n"
    hold += "con.execute('DELETE FROM stock WHERE n = 3');"
    nb = shop({"hold": hold, "q": sql(TOTAL), "write": sql("DELETE FROM stock")}, "duckdb")
    nb.run("hold")
    assert rows(nb, "q") == ["5"]
    assert "write=true" in failure(nb, "write")


@pytest.mark.parametrize("driver", ["sqlite", "duckdb"])
def test_a_query_that_never_ends_times_out_and_the_kernel_lives(shop, driver):
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT max(n) FROM r"
    pid = "# @nocache\nimport os\nprint(os.getpid())"
    nb = shop({"warm": sql(TOTAL), "pid": pid, "q": sql(endless, "timeout 0.3")}, driver)
    nb.run("warm")
    before = nb.run("pid")["stdout"]
    assert "timed out" in failure(nb, "q")
    assert nb.run("pid")["stdout"] == before


def test_faults_name_their_cause(notebook):
    connections = {
        "db": {"driver": "sqlite", "path": "later.db"},
        "odd": {"driver": "dbase"},
        "any": {"driver": "sqlalchemy", "uri": "oracle+oracledb://u:hunter2@127.0.0.1:1/x"},
    }
    cells = {
        "absent": sql("SELECT 1"),
        "quote": sql("SELECT\n'1"),
        "unknown": sql("SELECT 1", on="nope"),
        "odd": sql("SELECT 1", on="odd"),
        "driver": sql("SELECT 1", on="any"),
    }
    nb = notebook(cells, connections=connections)
    assert "there is no file" in failure(nb, "absent")
    assert not (nb.path / "later.db").exists()
    (diagnostic,) = nb.cell("quote")["annotation_diagnostics"]
    assert (diagnostic["code"], diagnostic["line"]) == ("sql_parse_error", 3)
    assert "never closed" in failure(nb, "quote")
    assert "is not declared" in failure(nb, "unknown")
    assert "'dbase' is not one of" in failure(nb, "odd")
    error = failure(nb, "driver")
    assert "oracledb" in error and "dependencies" in error and "hunter2" not in error
    statuses = [
        nb.request("GET", f"/connections/{name}/schema").status_code
        for name in ("nope", "odd", "db")
    ]
    assert statuses == [404, 400, 502]


def test_the_schema_lists_tables_and_views(shop):
    nb = shop({}, "duckdb")
    stock, total = nb.get("/connections/db/schema")["tables"]
    assert (stock["catalog"], stock["schema"], stock["name"], total["name"]) == (
        "shop",
        "main",
        "stock",
        "total",
    )
    assert stock["columns"][1] == {"name": "n", "type": "BIGINT", "nullable": True}


def test_an_environment_without_any_of_the_libraries(server):
    sees = "import importlib.util as u\nprint([*filter(u.find_spec, ('duckdb', 'sqlalchemy'))])"
    cells = {
        "q": sql("SELECT 6 * 7 AS n, 1.5::DECIMAL(2, 1) AS d", on=None),
        "lite": sql("SELECT 1", "name one"),
        "sees": sees,
        "use": "# @nocache\nprint(type(result).__name__, result.to_pylist())",
        "over": sql("SELECT n + 1 FROM result", "name more", on=None),
    }
    path = server.write(cells, connections={"db": {"driver": "sqlite", "path": ":memory:"}})
    write_project(path)
    project = (path / "pyproject.toml").read_bytes()
    nb = server.open(path)
    assert rows(nb, "q") == ["42 | 1.5"]
    assert rows(nb, "lite") == ["1"]
    assert nb.run("sees")["stdout"] == "[]\n"
    nb = nb.reopen()
    assert nb.run("use")["stdout"] == "Table [{'n': 42, 'd': Decimal('1.5')}]\n"
    assert nb.cell("q")["execution_method"] in (None, "cached")
    assert rows(nb, "over") == ["43"]
    assert (path / "pyproject.toml").read_bytes() == project
    nb.close()
