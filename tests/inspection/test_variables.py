"""What the list of variables and a loop's passes say about values."""

import collections
import datetime
import json
from decimal import Decimal
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest

from strata_kernel.summaries import summarise

SECRET = "s3cr3t-" * 6


def summary(value, name="x"):
    return summarise([name], {name: value}, [SECRET])[name]


@pytest.mark.parametrize(
    ("value", "shape", "text"),
    [
        (1234567890123456789, None, "1234567890123456789"),
        ({"id": [-(2**64), None]}, [1], "{'id': [-18446744073709551616, None]}"),
        ({3}, [1], "{3}"),
        ("é\n", [2], r"'é\n'"),
        (list(range(10**5)), [10**5], "[0, 1, 2, 3, 4, 5, 6, 7, …]"),
        ([object(), [[1]]], [2], "[<object>, [[…]]]"),
        (datetime.date(2024, 1, 2), None, "2024-01-02"),
        (pd.Timestamp("2024-01-02 03:04"), None, "2024-01-02 03:04:00"),
        (Decimal("1.10"), None, "1.10"),
        (PurePosixPath("a/b.csv"), None, "a/b.csv"),
        (np.float32(0.1), None, "0.1"),
        (np.arange(6).reshape(2, 3), [2, 3], "int64 [0, 1, 2, 3, 4, 5]"),
        (pd.DataFrame({"a": [1, 2]}), [2, 1], None),
        (lambda a, *, b=SECRET: 0, None, "<lambda>(a, b)"),
        (iter([1]), None, None),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_described(value, shape, text):
    found = summary(value)
    assert (found["type"], found.get("shape")) == (type(value).__name__, shape)
    assert (found.get("text"), "is_table" in found) == (text, isinstance(value, pd.DataFrame))


def test_no_part_of_a_secret_is_shown(monkeypatch):
    monkeypatch.setenv("FROM_DOTENV_TOKEN", "s3cr3t-dotenv")
    login = collections.namedtuple("Login", "user password")("me", "s3cr")
    values = [SECRET.encode(), {SECRET: 1}, {"db": {"password": "s3cr"}}, login, "s3cr3t-dotenv"]
    values += ["postgresql://me:s3cr@db/shop", SECRET * 40, PurePosixPath(SECRET)]
    values += [["x" * padding + SECRET] for padding in range(90, 130)]
    shown = [summary(value) for value in values] + [summary(["s3cr"], "api_keys")]
    assert "s3" not in json.dumps(shown)
    assert summary("s3cr", "token") == {"type": "str", "text": "***"}


def test_variables_are_listed_after_a_reopen_and_run_none_of_their_code(notebook):
    source = """\
class Point:
    def __init__(self): self.x, self.password = 1, "hunter2"
    def __repr__(self): raise SystemExit
point, lazy, rows = Point(), (n for n in "ab"), [1]"""
    nb = notebook({"a": source, "b": "rows.append(2)"})
    nb.run("b")
    cells = nb.reopen().get("/variables")["cells"]
    assert {name: (each["type"], each["text"]) for name, each in cells["a"].items()} == {
        "Point": ("type", "class Point"),
        "point": ("Point", "Point(x=1, password=***)"),
        "lazy": ("generator", ""),
        "rows": ("list", "[1]"),
    }
    assert cells["b"]["rows"]["text"] == "[1, 2]"


def test_a_secret_is_masked_whether_it_was_set_before_the_run_or_after(notebook):
    source = "import os\nheader, later = 'Bearer ' + os.environ['A_TOKEN'], 'retal-tes'[::-1]"
    nb = notebook({"a": source})
    nb.put("/env", env={"A_TOKEN": SECRET})
    nb.run("a")
    nb.put("/env", env={"A_TOKEN": SECRET, "B_TOKEN": "set-later"})
    found = nb.get("/variables")["cells"]["a"]
    assert (found["header"]["text"], found["later"]["text"]) == ("'Bearer ***'", "'***'")
    stored = (file.read_bytes() for file in nb.path.rglob("*") if file.is_file())
    assert not any(SECRET.encode() in content for content in stored)


def test_the_variables_of_a_sweep(notebook):
    cells = {
        "low": "# @variant model low\nscore = 1",
        "high": "# @variant model high\nscore = 9",
        "each": "# @per_variant\ndouble = score * 2",
    }
    nb = notebook(cells, variant_group=[{"group": "model", "mode": "sweep"}])
    nb.run("each")
    found = nb.get("/variables")["cells"]
    assert found["high"]["score"]["text"] == "9"
    assert found["each"]["double"]["text"] == "{'low': 2, 'high': 18}"


@pytest.mark.parametrize(
    ("rest", "ending", "count"),
    [
        ("n += 1", "max_iter", 3),
        ("# @loop_until n == 3\nn += 1", "until", 3),
        ("n += 1\nassert n < 3", "failed", 2),
    ],
)
def test_a_loop_says_why_it_ended(notebook, rest, ending, count):
    nb = notebook({"a": "n = 0", "b": f"# @loop max_iter=3 carry=n\n{rest}"})
    nb.execute("b")
    run = nb.get("/cells/b/iterations", last=2)
    assert (run["ending"], run["count"]) == (ending, count)
    passes = [(each["iteration"], each["variables"]["n"]["text"]) for each in run["passes"]]
    assert passes == [(count - 2, str(count - 1)), (count - 1, str(count))]
