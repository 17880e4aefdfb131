"""The data viewer, over REST."""

import csv
import io
import json
import random

import duckdb
import pyarrow as pa
import pyarrow.parquet
import pytest

from strata.notebook.protocol.requests import TableViewQuery
from strata.session.tables import queries, table

HOSTILE = 'x"; drop table t; --'
FRAMES = {
    "index": "pd.DataFrame({'a': [1, 2]}, index=pd.Index(['p', 'q'], name='a'))",
    "multi": "pd.DataFrame({'k': ['a', 'b'], 'j': [1, 2], 'v': [1.5, 2]})"
    ".groupby(['k', 'j']).agg(['min', 'max'])",
    "names": "pd.DataFrame([[1, 2, 3, 4, 5]], columns=['a', 'a', 'A', 7, ''])",
    "series": "pd.Series([1.5, None], index=pd.date_range('2024-01-01', periods=2))",
    "mixed": "pd.DataFrame({'m': ['a', {1}, None, 2.5j], 'b': [True, None, False, None],"
    " 'y': [b'\\xff', b'', None, b'a'], 's': pd.Series(['é', None, '', 'x'], dtype=object)})",
    "numbers": "pd.DataFrame({'d': [Decimal('1.10'), None], 'f': [float('nan'), float('-inf')],"
    " 'i': [2**62 + 1, -1], 'u': np.array([2**64 - 1, 0], 'u8'), 'huge': [10**30, -10**60],"
    " 'vast': [10**90, None], 'h': np.array([0.5, 1], 'f2'), 'n': pd.array([1, None]),"
    " 'c': [1j, 2], 'sp': pd.arrays.SparseArray([0.5, 1.5])})",
    "times": "pd.DataFrame({'z': pd.to_datetime(['2024-03-31 03:00:00.000000001', None])"
    ".tz_localize('Europe/Paris'), 'd': [date(2024, 1, 2), None], 't': [time(1, 2), None],"
    " 'e': pd.to_timedelta(['1 day 2h', None]), 'p': pd.period_range('2024-01', periods=2,"
    " freq='M'), 'zones': [pd.Timestamp('2024', tz='Asia/Tokyo'), pd.Timestamp('2024', tz='UTC')],"
    " 'cut': pd.cut([1, 9], 2), 'cat': pd.Categorical([2, None])})",
    "nested": "pd.DataFrame({'l': [[1, 2], []], 'd': [{'a': 1}, {'b': 2}], 'e': [{}, None],"
    " 's': [{'a': [1]}, {'a': []}]})",
    "polars": "pl.DataFrame({'s': ['a', None], 'f': [float('nan'), 1.0], 'l': [['a'], None],"
    " 'c': pl.Series(['x', 'y'], dtype=pl.Categorical), 'st': [{'a': 'b'}, {'a': None}],"
    " 'big': pl.Series([10**30, None], dtype=pl.Int128), 'none': [None, None],"
    " 'e': [timedelta(1), None], 't': [time(1, 2, 3, 4), time(0)]})",
    "arrow": "pa.table([pa.chunked_array([[1], [2]]), ['a', 'b']], names=['n', 'n'])",
    "nothing": "pd.DataFrame()",
    "far": "pa.table({'d': pa.array([1, None], pa.date64()), 'n': pa.array([[1], None],"
    " pa.list_(pa.timestamp('s'))), 'u': pa.array([b'0' * 16, None], pa.uuid())})",
    "empty": "pd.DataFrame({'a': pd.Series([], dtype=int), 'b': pd.Series([], dtype=object)})",
}
SHOP = f"""
shop = pd.DataFrame({{
    'name': ['pear', 'Apple', '=1+1', None, '100%_é'],
    'price': [2.5, float('nan'), -1.0, 10.0, 2.5],
    'size': pd.Categorical(['L', 'S', 'M', 'S', None], ['S', 'M', 'L'], ordered=True),
    'sold': pd.date_range('2024-01-01', periods=5, tz='Asia/Tokyo'),
    'fresh': [True, False, True, True, False],
    {HOSTILE!r}: [0, 1, 2, 3, 4],
    '@id': [' \\t-2', '+a', '@b', 'c-d', '\\ufeff=e'],
}})
count = 5
display(count)
shop
"""
IMPORTS = """
import numpy as np, pandas as pd, polars as pl, pyarrow as pa
from datetime import date, time, timedelta
from decimal import Decimal
"""


@pytest.fixture(scope="module")
def nb(server):
    notebook = server.open(server.write({"imports": IMPORTS, "shop": SHOP} | FRAMES))
    yield notebook
    notebook.close()


@pytest.fixture(scope="module")
def shop(nb):
    uri = nb.run("shop")["display"]["artifact_uri"]

    def get(route="", **query):
        if "filters" in query:
            keys = ("col", "op", "value", "value2")
            rules = [dict(zip(keys, rule, strict=False)) for rule in query["filters"]]
            query["filters"] = json.dumps(rules)
        return nb.request("GET", f"/cells/shop/data{route}", params={"artifact_uri": uri} | query)

    return get


def numbers(response):
    assert response.is_success, response.text
    return [row[5] for row in response.json()["rows"]]


@pytest.mark.parametrize("name", FRAMES)
def test_a_page_agrees_with_the_preview_and_every_column_can_be_used(nb, name):
    display = nb.run(name)["display"]
    route, uri = f"/cells/{name}/data", {"artifact_uri": display["artifact_uri"]}
    page = nb.get(route, **uri)
    assert (page["columns"], page["rows"]) == (display["columns"], display["preview"])
    summary = nb.get(f"{route}/summary", **uri)["columns"]
    for position, column in enumerate(page["columns"]):
        values = [row[position] for row in page["rows"]]
        assert summary[position]["nulls"] == values.count(None), column
        rows = nb.get(route, **uri, sort_by=column)["rows"]
        assert sorted(rows, key=repr) == sorted(page["rows"], key=repr)
        for value in {*values} - {None, ""}:
            rule = json.dumps([{"col": column, "op": "eq", "value": value}])
            found = nb.get(route, **uri, filters=rule)["rows"]
            assert [row[position] for row in found] == [value] * values.count(value), column
    assert nb.get(route, **uri, search="1")["total"] <= page["total"]
    text = nb.request("GET", f"{route}/export", params=uri).text
    assert len(list(csv.reader(io.StringIO(text)))) == page["total"] + bool(page["columns"])
    parquet = nb.request("GET", f"{route}/export", params=uri | {"fmt": "parquet"}).content
    assert pyarrow.parquet.read_metadata(io.BytesIO(parquet)).num_rows == page["total"]


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ({"offset": 3, "limit": 0}, [3]),
        ({"offset": 10**30}, []),
        ({"sort_by": "price"}, [2, 0, 4, 3, 1]),
        ({"sort_by": "price", "sort_dir": "desc"}, [3, 0, 4, 2, 1]),
        ({"sort_by": "size"}, [1, 3, 2, 0, 4]),
        ({"sort_by": HOSTILE, "sort_dir": "desc", "limit": 2}, [4, 3]),
        ({"sort_by": "1; select 1"}, [0, 1, 2, 3, 4]),
        ({"search": "APPLE"}, [1]),
        ({"search": "%_É"}, [4]),
        ({"search": "_"}, [4]),
        ({"search": "2.5"}, [0, 4]),
        ({"search": "2024-01-03T00"}, [2]),
        ({"search": "m"}, [2]),
        ({"search": "' or true --"}, []),
        ({"filters": [("price", "between", "0", 5)]}, [0, 4]),
        ({"filters": [("price", "gt", 0), ("fresh", "eq", "True")]}, [0, 3]),
        ({"filters": [("price", "is_null")]}, [1]),
        ({"filters": [("size", "not_null"), ("size", "ne", "S")]}, [0, 2]),
        ({"filters": [(HOSTILE, "lt", "1.5")]}, [0, 1]),
        ({"filters": [(HOSTILE, "lt", 10**50)]}, [0, 1, 2, 3, 4]),
        ({"filters": [("sold", "ge", "2024-01-04")]}, [3, 4]),
        ({"filters": [("sold", "eq", "2024-01-01T15:00Z")]}, [1]),
        ({"filters": [("name", "contains", "P")], "sort_by": "name"}, [1, 0]),
        ({"filters": [("name", "eq", "' or ''='")]}, []),
        ({"filters": [("unknown", "eq", 1), ("price", "gt", "")]}, [0, 1, 2, 3, 4]),
    ],
)
def test_views(shop, view, expected):
    assert numbers(shop(**view)) == expected


def test_bad_requests_say_what_is_wrong(nb, shop):
    wrong = shop(filters=[("price", "gt", "cheap")])
    assert (wrong.status_code, "price holds double" in wrong.text) == (400, True)
    assert shop(filters=[("price", "like", 1)]).status_code == 400
    assert shop(sort_dir="up").status_code == 400
    assert shop(offset=-1).json()["offset"] == 0
    assert shop(filters=[("price", "gt", 1)] * 101).status_code == 400
    assert shop(artifact_uri="../../etc").status_code == 400
    assert shop(artifact_uri="strata://artifact/abc@v=1").status_code == 404


def test_the_summary(shop):
    columns = {each.pop("name"): each for each in shop("/summary").json()["columns"]}
    assert columns["price"] == {"dtype": "double", "nulls": 1, "distinct": 3, "min": -1, "max": 10}
    assert (columns["name"]["distinct"], columns["name"]["min"]) == (4, None)
    assert columns["sold"]["max"] == "2024-01-05T00:00:00+09:00"


def test_variables_are_paged_and_other_values_are_not(nb, shop):
    cell = nb.cell("shop")
    assert numbers(shop(artifact_uri=cell["artifact_uris"]["shop"])) == [0, 1, 2, 3, 4]
    for uri in (cell["artifact_uris"]["count"], cell["display_outputs"][0]["artifact_uri"]):
        assert shop(artifact_uri=uri).json()["pageable"] is False
        assert shop("/export", artifact_uri=uri).status_code == 400


def test_exported_text_is_never_a_formula(shop):
    header, *rows = csv.reader(io.StringIO(shop("/export", sort_by="price").text))
    assert header[-1] == "'@id"
    assert rows[0][:2] == ["'=1+1", "-1"]
    assert [row[-1] for row in rows] == ["'@b", "' \t-2", "'\ufeff=e", "c-d", "'+a"]


def test_a_tables_blob_is_an_arrow_stream(nb, shop):
    response = nb.request("GET", "/cells/shop/outputs/-1/blob")
    assert response.headers["Content-Type"] == "application/vnd.apache.arrow.stream"
    assert response.headers["X-Strata-Output-Index"] == "1"
    assert pa.ipc.open_stream(response.content).read_all()["name"][2].as_py() == "=1+1"


def test_a_table_is_converted_once_and_again_only_if_its_file_is_unsound(notebook, tmp_path):
    nb = notebook({"a": "import pyarrow\npyarrow.table({'n': [1, 2]})"})
    query = {"artifact_uri": nb.run("a")["display"]["artifact_uri"]}
    blobs = nb.path / ".strata" / "artifacts" / "blobs"
    before = set(blobs.iterdir())
    nb.get("/cells/a/data", **query)
    (file,) = set(blobs.iterdir()) - before
    inode = file.stat().st_ino
    nb = nb.reopen()
    assert nb.get("/cells/a/data", **query)["rows"] == [[1], [2]]
    assert file.stat().st_ino == inode

    other = pa.table({"n": [9]})
    with pa.ipc.new_file(tmp_path / "other", other.schema) as writer:
        writer.write_table(other)
    for spoil in (lambda: file.write_bytes(b"ARROW1"), lambda: file.symlink_to(tmp_path / "other")):
        nb = nb.reopen()
        file.unlink()
        spoil()
        assert nb.get("/cells/a/data", **query)["rows"] == [[1], [2]]


def test_a_variable_with_the_notebooks_own_objects_pages_after_a_reopen(notebook):
    source = "import pandas as pd\nframe = pd.DataFrame({'p': [Point()]})"
    nb = notebook({"a": "class Point:\n    def __str__(self): return 'here'", "b": source})
    uri = nb.run("b")["artifact_uris"]["frame"]
    assert nb.reopen().get("/cells/b/data", artifact_uri=uri)["rows"] == [["here"]]


@pytest.mark.parametrize("direction", ["asc", "desc"])
def test_pages_of_a_long_sorted_view_join_up_with_its_export(direction):
    chance = random.Random(1)
    keys = [chance.choice([None, 1, 2, 3]) for _ in range(300_000)]
    long = table.Table(pa.table({"key": keys, "row": range(len(keys))}))
    rule = json.dumps([{"col": "row", "op": "ge", "value": 7}])
    view = TableViewQuery(artifact_uri="", sort_by="key", sort_dir=direction, filters=rule)
    sign = 1 if direction == "asc" else -1
    rows = [[key, row] for row, key in enumerate(keys)][7:]
    rows.sort(key=lambda row: sign * row[0] if row[0] else 9)
    for offset in (0, 19_900, 150_000, 280_000, len(rows) - 3):
        assert long.page(view, offset, 500) == (rows[offset : offset + 500], len(rows))
    exported = pyarrow.parquet.read_table(io.BytesIO(long.export("parquet", view).read()))
    assert exported["row"].to_pylist() == [row for _, row in rows]


def test_the_ends_of_a_very_long_sorted_view():
    rows = 1_300_000
    counted = pa.arange(0, rows)
    sampled = pa.array([-1 if n % 997 == 0 and n < 50_000 else n for n in range(rows)])
    long = table.Table(pa.table({"counted": counted, "sampled": sampled}))
    view = TableViewQuery(artifact_uri="", sort_by="counted", sort_dir="desc")
    assert [long.page(view, at, 1)[0][0][0] for at in (0, 999, rows - 1)] == [
        rows - 1,
        rows - 1000,
        0,
    ]
    view = TableViewQuery(artifact_uri="", sort_by="sampled")
    assert long.page(view, 50, 2)[0] == [[49_850, -1], [1, 1]]


@pytest.mark.parametrize("direction", ["asc", "desc"])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: pa.array(n, pa.int8()).cast(pa.bool_()),
        lambda n: pa.array([x and [-0.0, 0.0, float("nan"), float("inf"), -1.5][x % 5] for x in n]),
        lambda n: pa.array([x and "aZé😀"[x % 4] * (x % 3) for x in n], pa.large_string()),
        lambda n: pa.array(n, pa.int32()).cast(pa.decimal128(20, 2)),
        lambda n: pa.array(n, pa.int32()).cast(pa.date32()),
        lambda n: pa.array([x and str(x) for x in n], pa.large_string()).dictionary_encode(),
        lambda n: pa.array([x and 2**64 - x for x in n], pa.uint64()),
    ],
    ids=["bool", "float", "text", "decimal", "date", "category", "unsigned"],
)
def test_any_page_of_a_sort_is_that_of_the_whole_order(make, direction):
    numbers = random.Random(2).choices([None] * 30 + [*range(1, 70)], k=100_000)
    long = table.Table(pa.table({"key": make(numbers), "row": pa.arange(0, len(numbers))}))
    view = TableViewQuery(artifact_uri="", sort_by="key", sort_dir=direction)
    exported = io.BytesIO(long.export("parquet", view).read())
    whole = pyarrow.parquet.read_table(exported)["row"].to_pylist()
    for offset in range(0, len(numbers), 9_990):
        assert [row for _, row in long.page(view, offset, 500)[0]] == whole[offset : offset + 500]


def test_repetitive_text_is_searched_as_one_types_and_exported_as_text(notebook):
    source = (
        "import pyarrow\npyarrow.table({'s': ['Oslo', 'Lima', None, 'Osaka', 'Rome'] * 20_000})"
    )
    nb = notebook({"a": source})
    query = {"artifact_uri": nb.run("a")["display"]["artifact_uri"], "sort_by": "s"}
    pages = [nb.get("/cells/a/data", **query, search=text) for text in ("os", "osl", "osli", "m")]
    assert [page["total"] for page in pages] == [40_000, 20_000, 0, 40_000]
    assert [page["rows"][:1] for page in pages] == [[["Osaka"]], [["Oslo"]], [], [["Lima"]]]
    export = nb.request("GET", "/cells/a/data/export", params=query | {"fmt": "parquet"})
    column = pyarrow.parquet.read_table(io.BytesIO(export.content))["s"]
    assert (column.type, column.null_count) == (pa.large_string(), 20_000)


def test_bins_sort_in_their_own_order(notebook):
    nb = notebook({"a": "import pandas as pd\npd.cut(pd.Series([15, 5]), [2, 10, 20])"})
    uri = nb.run("a")["display"]["artifact_uri"]
    page = nb.get("/cells/a/data", artifact_uri=uri, sort_by="value")
    assert page["rows"] == [["(2, 10]"], ["(10, 20]"]]


def test_a_very_wide_table_is_searched():
    wide = table.Table(pa.table({f"c{n}": [n, 0] for n in range(1500)}))
    assert wide.page(TableViewQuery(artifact_uri="", search="1499"), 0, 5) == ([[*range(1500)]], 1)


def test_each_pass_of_a_loop_can_be_paged(notebook):
    seed = "import pyarrow as pa\nt = pa.table({'n': [1]})"
    nb = notebook({"a": seed, "b": "# @loop max_iter=2 carry=t\nt = pa.concat_tables([t, t])"})
    nb.run("b")
    uris = [each["artifact_uri"] for each in nb.get("/cells/b/iterations")["iterations"]]
    assert [nb.get("/cells/b/data", artifact_uri=uri)["total"] for uri in uris] == [2, 4]


def test_duckdb_reaches_no_file(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    for statement in (f"from '{tmp_path}/a.csv'", "set enable_external_access = true"):
        with pytest.raises(duckdb.Error, match=r"disabled|locked"):
            queries._database().cursor().execute(statement)


def test_a_superseded_table_can_still_be_paged(server):
    source = "import pyarrow as pa\nt = pa.table({{'n': [{}]}})".format
    nb = server.open(server.write({"a": source(1)}))
    old = nb.run("a")["artifact_uris"]["t"]
    nb.put("/cells/a", source=source(2))
    assert nb.run("a")["outputs"]["t"]["preview"] == [[2]]
    assert nb.get("/cells/a/data", artifact_uri=old)["rows"] == [[1]]
    nb.close()


@pytest.mark.parametrize(
    ("column", "rows"),
    [
        ("np.arange(100_000)", [[0], [1]]),
        ("np.arange(100_000) * open('log', 'a').write('x')", None),
        ("np.random.default_rng().random(100_000)", None),
    ],
)
def test_a_variable_that_is_not_in_the_store_is_replayed_if_that_is_safe(server, column, rows):
    make = f"frame = pd.DataFrame({{'a': {column}}})"
    notebook = server.open(server.write({"imports": IMPORTS, "make": make, "change": "frame += 1"}))
    notebook.run("change")
    uri = notebook.cell("make")["artifact_uris"]["frame"]
    for blob in (notebook.path / ".strata" / "artifacts" / "blobs").iterdir():
        blob.unlink()
    page = notebook.request("GET", "/cells/make/data", params={"artifact_uri": uri, "limit": 2})
    assert (page.status_code, page.json().get("rows")) == (200 if rows else 404, rows)
    assert [log.read_text() for log in notebook.path.glob("log")] == ["x"] * ("log" in column)
    notebook.close()
