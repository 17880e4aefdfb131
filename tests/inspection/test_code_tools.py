"""Diagnostics, hover, definitions, rename and formatting, with the real ty and ruff."""

import nbformat
import psutil
import pytest

from tests.inspection.test_debugger import paused
from tests.inspection.test_rewrite import sources
from tests.support.server import eventually

ORDINARY = {
    "imports": "%matplotlib inline\nimport asyncio, json\nimport numpy as np\nimport os.path",
    "magics": "files = !ls {json.__name__} $HOME\n%time total = len(files)\nif total:\n    !echo é",
    "timed": "# @name timing\n%%time\nimport math\nroot = math.sqrt(total)",
    "captured": "%%capture printed\nprint(root)",
    "bash": "%%bash --out listing\nfor f in *; do echo $f; done",
    "help": "json.dumps?\ntext = '''\n%%not a magic\n!nor this'''",
    "awaits": "await asyncio.sleep(0)\ndisplay(printed, listing, text, Markdown('a'), _, In, data)",
    "first": "def scale(x):\n    return x * factor\nfactor = 2\ndef use():\n    return scale(1)",
    "again": "import json\ndef scale(x, by):\n    return x * by\nscale(1, 2)\nfactor = 'two'",
    "fast": "# @variant model fast\nfit = 1",
    "slow": "# @variant model slow\nfit = np.ones(3)",
    "query": {"source": "-- @name rows\nSELECT :fit AS n", "language": "sql"},
    "slider": {"source": "rate = slider(0, 1)", "language": "widget"},
    "prose": {"source": "# Not (code", "language": "markdown"},
    "typing": "half = (1,\n'''",
    "optional": "try:\n    import not_there\nexcept ImportError:\n    not_there = None",
    "end": "print(fit, rows, rate, half, not_there)",
}


def lint(ws, nb):
    ws.send("lint_request", request_id=1)
    reply = ws.expect("lint_reply")
    assert reply["problem"] is None
    return [
        (cell["cell_id"], nb.cell(cell["cell_id"])["source"][d["start"] : d["end"]], d["source"])
        for cell in reply["cells"]
        for d in cell["diagnostics"]
    ]


def ask(ws, kind, cell_id, marked):
    """`marked` has a | at the cursor."""
    code, cursor = marked.replace("|", ""), marked.index("|")
    ws.send(f"{kind}_request", request_id=1, cell_id=cell_id, code=code, cursor_pos=cursor)
    return ws.expect(f"{kind}_reply")


def rename(nb, cell_id, before, name):
    offset = nb.cell(cell_id)["source"].index(before) + len(before)
    return nb.request("POST", f"/cells/{cell_id}/rename", {"offset": offset, "new_name": name})


def language_servers(nb):
    children = psutil.Process().children(recursive=True)
    running = (p for p in children if p.name() == "ty" and p.status() != "zombie")
    return [process for process in running if process.cwd() == str(nb.path)]


def test_an_ordinary_notebook_has_no_findings_and_the_server_ends_with_the_session(notebook):
    nb = notebook(ORDINARY, mounts=[{"name": "data", "uri": "file://cells"}])
    ws = nb.connect()
    assert language_servers(nb) == []
    assert lint(ws, nb) == []
    (server,) = language_servers(nb)
    server.kill()
    eventually(lambda: not server.is_running(), "the language server to be reaped")
    assert "int" in ask(ws, "hover", "end", "tot|al")["text"]
    (server,) = language_servers(nb)
    nb.close()
    eventually(lambda: not server.is_running(), "the language server to end")


def test_mistakes_are_found_at_their_place_and_local_modules_are_followed(notebook):
    nb = notebook(
        {
            "a": "import helpers, csv\nimport nowhere\nprint('😀é', later, nowhere)",
            "b": "later = 1\n%time print('😀', totl)\nhelpers.twice(1, 2)\nhelpers.thrice",
        }
    )
    helpers = nb.path / "helpers.py"
    helpers.write_text("def twice(x):\n    return 2 * x\n")
    ws = nb.connect()
    always = [
        ("a", "csv", "ruff F401"),
        ("a", "nowhere", "ty import-not-found"),
        ("a", "later", "ruff F821"),
        ("b", "totl", "ruff F821"),
    ]
    wrong_call = ("b", "2", "ty too-many-positional-arguments")
    assert lint(ws, nb) == [*always, wrong_call, ("b", "helpers.thrice", "ty missing-attribute")]
    helpers.write_text("def twice(x, y):\n    return 2 * x\nthrice = 3\n")
    assert lint(ws, nb) == always


def test_the_projects_ruff_configuration_is_honoured(notebook):
    cells = {
        "a": 'x = "é"\nprint(x==None, y)\n',
        "b": "%%time\nf( x );",
        "c": "z = (",
        "d": "!ls  -l",
    }
    nb = notebook(cells | {"e": {"source": "a  =  1", "language": "markdown"}})
    settings = nb.path / "ruff.toml"
    settings.write_text('fix = true\nlint.select = ["E711"]\nformat.quote-style = "single"\n')
    ws = nb.connect()
    assert lint(ws, nb) == [("a", "None", "ruff E711")]
    reply = nb.post("/format")
    assert reply["skipped"] == ["c"]
    assert sources(nb) == [
        "x = 'é'\nprint(x == None, y)\n",
        "%%time\nf(x);",
        "z = (",
        "!ls  -l",
        "a  =  1",
    ]
    assert nb.post("/format")["undo"] is None
    nb.post("/undo", **reply["undo"])
    assert sources(nb)[:4] == list(cells.values())
    settings.write_text("line-length = 'wide'")
    ws.send("lint_request", request_id=2)
    assert "ruff.toml" in ws.expect("lint_reply")["problem"]
    assert "ruff.toml" in nb.request("POST", "/format", {}).json()["detail"]


def test_hover_and_definitions_cross_cells(notebook):
    greet = "s = '😀'; x = 1\ndef greet(name: str):\n    'Say héllo.'"
    nb = notebook({"a": greet, "b": "x = 'é'", "c": "", "d": "x = []"})
    (nb.path / "helpers.py").write_bytes("\ufeff# é\r\ndef twice(x): ...\r\n".encode())
    ws = nb.connect()
    hover = ask(ws, "hover", "c", "%time '😀', gre|et")
    assert (hover["start"], hover["end"]) == (11, 16)
    assert "name: str" in hover["text"] and "Say héllo." in hover["text"]
    assert ask(ws, "hover", "c", "# gre|et")["text"] == ""

    def place(cell_id, marked):
        found = ask(ws, "definition", cell_id, marked)
        return found["cell_id"], found["start"], found["end"]

    assert place("c", "!echo 😀 {|x}") == ("b", 0, 1)
    assert place("b", "x = |x + 1") == ("a", 9, 10)
    file = ask(ws, "definition", "c", "import helpers\nhelpers.tw|ice")["file"]
    assert (file["line"], file["text"]) == (2, "# é\ndef twice(x): ...\n")


def test_a_rename_reaches_every_kind_of_cell_and_is_undone_in_one_step(notebook):
    cells = {
        "a": "s = '😀é'; NAME = 1\ndef f(n):\n    return n",
        "b": "%time print(f'{NAME}')\n!echo $NAME {NAME + 1}\nNAME = NAME + 1",
        "on": "# @variant v on\ny = NAME",
        "off": "# @variant v off\ndef g():\n    global NAME\n    NAME = 3",
        "loop": "# @loop max_iter=3 carry=NAME\n# @loop_until NAME > 2\nNAME += 1",
        "sql": "SELECT n, ':n' FROM (SELECT 1 AS n) WHERE n = :NAME",
        "prompt": "Is n {{ NAME }}?",
    }
    kinds = {c: {"language": c if c in ("sql", "prompt") else "python"} for c in cells}
    nb = notebook({c: {"source": cells[c].replace("NAME", "n"), **kinds[c]} for c in cells})
    nb.put("/cells/b/tests", source="def test(cell):\n    assert cell.n == 2")
    before = sources(nb)
    reply = rename(nb, "a", "; n", "größe").json()
    assert sources(nb) == [text.replace("NAME", "größe") for text in cells.values()], reply
    assert "cell.größe == 2" in nb.cell("b")["test_source"]
    assert (reply["count"], reply["left_in"]) == (14, ["a", "sql", "prompt"])
    nb.post("/undo", **reply["undo"])
    assert sources(nb) == before
    assert "cell.n == 2" in nb.cell("b")["test_source"]


RENAMES = [
    ("import json|", "json.dumps(1)", "import json as new", "new.dumps(1)"),
    ("import json as js", "js|.dumps(1)", "import json as new", "new.dumps(1)"),
    (
        "from datetime import datetime\nimport datetime as dt",
        "datetime|.now(), dt.datetime",
        "from datetime import datetime as new\nimport datetime as dt",
        "new.now(), dt.datetime",
    ),
    ("sum([1])\nsum| = sum([2])", "print(sum)", "sum([1])\nnew = sum([2])", "print(new)"),
    ("def f(a|): return a", "a = f(a=1)", "def f(new): return new", "a = f(new=1)"),
    (
        "class A:\n    def go(self): ...",
        "A().go|()",
        "class A:\n    def new(self): ...",
        "A().new()",
    ),
]
REFUSALS = [
    ("x| = 1", "new = 2", "already in use"),
    ("x| = 1", "def f(new):\n    return new + x", "already in use"),
    ("import json", "json.dumps|(1)", "not defined in this notebook"),
    ("import json", "json.dumps(1, indent|=2)", "not defined in this notebook"),
    ("", "print|(1)", "not defined in this notebook"),
    ("import os.path", "os|.path", "cannot give os another name"),
    ("x| = 1", "print(x", "cell b uses x"),
    ("x| = (", "", "syntax error"),
    ("x = 1  |  # a", "", "no name"),
]


@pytest.fixture
def try_rename(notebook):
    nb = notebook({"a": "", "b": ""})

    def attempt(*marked):
        texts = dict(zip("ab", marked, strict=True))
        nb.post(
            "/rewrite",
            edits=[{"cell_id": c, "source": t.replace("|", "")} for c, t in texts.items()],
        )
        cell_id = "a" if "|" in texts["a"] else "b"
        return rename(nb, cell_id, texts[cell_id].partition("|")[0], "new").json(), sources(nb)

    return attempt


def test_a_rename_keeps_the_meaning(try_rename):
    for a, b, *expected in RENAMES:
        reply, after = try_rename(a, b)
        assert after == expected, reply


def test_a_rename_that_would_change_the_meaning_is_refused(try_rename):
    for a, b, reason in REFUSALS:
        reply, after = try_rename(a, b)
        assert after == [a.replace("|", ""), b.replace("|", "")]
        assert reason in reply["detail"], (a, b)


def test_a_notebook_that_is_one_file_is_renamed_and_debugged(server):
    cells = [nbformat.v4.new_code_cell("x=1", id="a"), nbformat.v4.new_code_cell("x+y", id="b")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path := server.storage / "tools.ipynb")
    nb = server.open(path)
    ws = nb.connect()
    assert lint(ws, nb) == [("b", "y", "ruff F821")]
    rename(nb, "b", "x", "é"), nb.post("/format")
    assert [cell.source for cell in nbformat.read(path, 4).cells] == ["é = 1", "é + y"]
    ws.send("debug_start", cell_id="b")
    assert paused(ws, "b", 1)["variables"] == {"é": "1"}
    ws.send("notebook_interrupt")
    nb.close()
