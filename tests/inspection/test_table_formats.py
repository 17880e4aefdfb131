"""What a table shows is what pandas would show: its labels, digits and formats."""

import csv
import html
import io
import json
import random
import re
import unicodedata
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from strata.notebook.protocol.requests import TableViewQuery
from strata.session.tables.table import Table
from strata_kernel import layouts
from strata_kernel.displays import describe_display
from strata_kernel.inspection.tables import as_arrow

OPTIONS = [
    {},
    {},
    {"precision": 2},
    {"precision": 0},
    {"precision": 10},
    {"chop_threshold": 0.01},
    {"float_format": "{:,.2f}".format},
    {"float_format": lambda x: f"${x:.0f}k"},
]


def view(**fields):
    return TableViewQuery(artifact_uri="", formatted=True, **fields)


def by_pandas(frame):
    body = frame.to_html(sparsify=False).partition("<tbody>")[2]
    rows = re.findall(r"<tr>(.*?)</tr>", body, re.DOTALL)
    return [[html.unescape(text) for text in re.findall(r"<t[dh]>(.*)</t[dh]>", r)] for r in rows]


def random_frame(chance, rows):
    def floats():
        scale, digits = 10 ** chance.choice([-17, -5, -2, 0, 0, 2, 5, 7, 20]), chance.randrange(9)
        values = [round(chance.uniform(-9, 9), digits) * scale + 0.0 for _ in range(rows)]
        values[chance.randrange(rows)] = chance.choice([np.nan, np.inf, 0.0, 100.0, 1234567.89])
        return values

    def ticks():
        step = chance.choice([86_400 * 10**9, 10**9, 10**6, 10**3, 1])
        return [chance.randrange(-5000, 5000) * step for _ in range(rows - 1)] + [None]

    def some(*values):
        return chance.choices(values, k=rows)

    frame = pd.DataFrame(
        {
            "float": floats(),
            "other": floats(),
            "single": np.array(floats(), "f4"),
            "nullable": pd.array(floats(), "Float64"),
            "int": some(1, -20, 2**62 + 1),
            "Int": pd.array(some(1, None), "Int64"),
            "bool": some(True, False),
            "text": some("a", "two\nlines", "<é>", None),
            "objects": pd.Series(some("a", 1 / 3, 7, None, [1, "b"], {"k": 1.5}), dtype=object),
            "decimal": some(Decimal("1.10"), Decimal("2.5"), Decimal("0.00000001"), None),
            "date": some(date(2024, 1, 2), None),
            "time": pd.to_datetime(pd.array(ticks(), "Int64")),
            "zoned": pd.to_datetime(pd.array(ticks(), "Int64"), utc=True).tz_convert("Asia/Tokyo"),
            "duration": pd.to_timedelta(pd.array(ticks(), "Int64")),
            "category": pd.Categorical(some("x", "y", None)),
            "bins": pd.cut(some(1, 5, 9), [0, 2.5, 10]),
            "period": pd.period_range("2024-01", periods=rows, freq="M"),
        }
    )
    labels = chance.choice([None, "int", "date", "period", ["bool", "int"]])
    return frame.set_index(labels) if labels else frame.set_axis(some(2021, 2022, 7))


@pytest.mark.parametrize("seed", range(40))
def test_every_value_reads_as_in_pandas(seed):
    chance, options = random.Random(seed), OPTIONS[seed % len(OPTIONS)]
    frame = random_frame(chance, chance.choice([1, 3, 25, 90]))
    is_short = len(frame) <= layouts.SHOWN_WHOLE
    if options.get("precision") == 0:  # pandas then writes a nullable 500.0 as 5.
        del frame["nullable"]
    settings = layouts.DISPLAY_OPTIONS | options
    with pd.option_context({f"display.{key}": value for key, value in settings.items()}):
        first = by_pandas(frame if is_short else frame.head(20))[:20]
        later = by_pandas(frame)[2:12] if is_short else by_pandas(frame.iloc[2:12])
        shown = describe_display(frame, {})["formatted"]
    assert shown["rows"] == first

    table = Table(as_arrow(frame, options))
    page = table.formatted_page(view(), 2, 10)
    assert page.rows == later
    assert [heading.model_dump() for heading in page.headings] == shown["headings"]
    if seed < len(OPTIONS) and later:
        for heading, text in zip(page.headings, later[0], strict=True):
            if text not in ("NaN", "NaT", "None", "<NA>", r"two\nlines"):
                rule = json.dumps([{"col": heading.name, "op": "contains", "value": text}])
                assert table.page(view(filters=rule), 0, 1)[1], (heading.name, text)


def test_headings_are_the_labels_themselves():
    def lines(value):
        return [each["lines"] for each in describe_display(value, {})["formatted"]["headings"]]

    frame = pd.DataFrame({"k": ["a", "b"], "year": [2021, 2022], "v": [1.5, 2]})
    assert lines(frame.year.value_counts()) == [["year"], ["count"]]
    assert lines(frame[["v", "v"]]) == [[""], ["v"], ["v"]]
    assert lines(frame.groupby(["k", "year"]).agg(["min"])) == [["k"], ["year"], ["v", "min"]]
    assert lines(pd.crosstab(frame.k, frame.year)) == [["year", "k"], ["2021", ""], ["2022", ""]]


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
def test_other_libraries_tables_get_the_same_digits(make):
    value = make({"x": [1234567.89, 1234599.10, None], "s": ["2024-01-01T00:00:00", "", None]})
    expected = [["1234567.89", "2024-01-01T00:00:00"], ["1234599.10", ""], ["null", "null"]]
    assert describe_display(value, {})["formatted"]["rows"] == expected
    assert Table(as_arrow(value, {})).formatted_page(view(), 0, 5).rows == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series([2021, 2021, 2022]).value_counts(), ["index,count", "2021,2", "2022,1"]),
        (pd.Series([0, 0, 1]).value_counts(), ["index,count", "0,2", "1,1"]),
        (pd.DataFrame({"index": [5]}, index=range(2020, 2021)), ["index_2,index", "2020,5"]),
        (pd.DataFrame({"a": [1], "b": [2], "v": [3]}).set_index(["a", "b"]), ["a,b,v", "1,2,3"]),
        (pd.DataFrame({"v": [5]}).rename_axis("row"), ["row,v", "0,5"]),
        (pd.DataFrame({"v": [5]}), ["v", "5"]),
    ],
)
def test_row_labels_are_exported(value, expected):
    exported = Table(as_arrow(value, {})).export("csv").read().decode()
    assert exported.replace('"', "").split() == expected


@pytest.mark.parametrize("encode", [lambda a: a, pa.Array.dictionary_encode])
def test_search_ignores_case_and_composition_in_any_script(encode):
    names = ["İzmir", "Isparta", "Straße", "ΟΔΟΣ", unicodedata.normalize("NFD", "Zürich"), "a.c"]
    table = Table(pa.table({"city": encode(pa.array(names, pa.large_string()))}))
    searches = ["İzmir", "izmir", "İZMİR", "i\u0307zmir", "\u0131sparta", "stras", "strass", "ẞ"]
    searches += ["οδος", "ZÜR", "a.", "ü.i"]
    found = [table.page(view(search=text), 0, 9)[0] for text in searches]
    rows = [0, 0, 0, 0, 1, None, 2, 2, 3, 4, 5, None]
    assert found == [[] if row is None else [[names[row]]] for row in rows]


def test_shown_text_is_searched_only_for_clients_that_ask():
    table = Table(as_arrow(pd.DataFrame({"price": [100.0, 99.95, 1.0]}, index=[7, 2021, 8]), {}))
    for text, rows in [("100.00", [[100.0]]), ("2021", [[99.95]])]:
        assert table.page(view(search=text), 0, 9)[0] == rows
        assert table.page(TableViewQuery(artifact_uri="", search=text), 0, 9)[0] == []


def test_the_options_of_a_display_hold_on_every_page_after_a_reopen(notebook):
    source = """\
import pandas as pd
unit = "€"
def money(x): return f"{round(x, 2):,} {unit}"
prices = pd.DataFrame({"price": [1000.126 + n for n in range(100)], "note": "x" * 900})[1:]
with pd.option_context("display.float_format", lambda x: money(x)):
    display(prices)
pd.set_option("display.precision", 1)
prices"""
    nb = notebook({"a": source})
    custom, rounded = nb.run("a")["displays"]
    assert (custom["columns"], custom["preview"][0][0]) == (["price", "note"], 1001.126)
    assert custom["formatted"]["rows"][0][:2] == ["1", "1,001.13 €"]

    nb = nb.reopen()
    query = {"artifact_uri": custom["artifact_uri"], "formatted": True, "search": "1,099.13"}
    assert nb.get("/cells/a/data", **query)["formatted"]["rows"][0][:2] == ["99", "1,099.13 €"]
    summary = nb.get("/cells/a/data/summary", **query)
    assert (summary["total"], summary["columns"][0]["range"]) == (1, ["1,099.13 €"] * 2)
    assert nb.get("/cells/a/data/text", **query, offset=0, column="note")["text"] == "x" * 900
    beyond = nb.request("GET", "/cells/a/data/text", params=query | {"offset": 1, "column": "note"})
    assert beyond.status_code == 404
    export = nb.request("GET", "/cells/a/data/export", params=query | {"index": False})
    assert next(csv.reader(io.StringIO(export.text))) == ["price", "note"]
    assert 'filename="prices.csv"' in export.headers["Content-Disposition"]

    page = nb.get("/cells/a/data", artifact_uri=rounded["artifact_uri"], formatted=True, offset=50)
    assert page["formatted"]["rows"][0][:2] == ["51", "1051.1"]
