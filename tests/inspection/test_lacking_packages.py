"""A notebook whose environment has neither pyarrow nor pytest, in a tenant's sandbox."""

import importlib.metadata
import shutil

import pytest

from tests.inspection.test_code_tools import ask, lint
from tests.inspection.test_debugger import ended, paused, step
from tests.support.kernels import missing
from tests.support.packages import OFFLINE, write_project
from tests.support.server import PROXY_TOKEN, READ, ok, proxy_headers, server_factory

LOOK = "import importlib.util as u\nprint([u.find_spec(n) for n in ('pyarrow', 'pytest')])"
CELLS = {
    "pandas": "import pandas as pd\n"
    "frame = pd.DataFrame({'s': ['a', None], 'n': pd.array([1, None]),"
    " 'c': pd.Categorical(['x', 'y']), 't': pd.date_range('2024', periods=2, tz='UTC')})\nframe",
    "polars": "import polars as pl\npl.DataFrame({'s': ['a', None], 'l': [[1], []]})",
    "look": LOOK,
    "page": "from IPython.display import IFrame\nIFrame('site/map.html', 9, 9)",
    "widget": "import comm\nline = comm.create_comm(data={'typed': 'private'})",
}


@pytest.fixture(scope="module")
def nb(tmp_path_factory):
    shutil.which("bwrap") or missing("bwrap")
    with server_factory(tmp_path_factory) as start:
        server = start(
            STRATA_DEPLOYMENT_MODE="service",
            STRATA_AUTH_MODE="trusted_proxy",
            STRATA_PROXY_TOKEN=PROXY_TOKEN,
            **OFFLINE,
        )
        ann = proxy_headers("ann")
        root = ok(server.request("GET", "/config", headers=ann))["default_parent_path"]
        path = write_project(server.write(CELLS, under=root))
        notebook = server.open(path, ann)
        notebook.await_environment()
        (site,) = path.glob(".venv/lib/*/site-packages")
        for name in ("pandas", "numpy", "python-dateutil", "six", "polars", "polars-runtime-32"):
            package = importlib.metadata.distribution(name)
            for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                (site / entry).symlink_to(package.locate_file(entry))
        yield notebook


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_tables_page_and_cells_see_no_pyarrow(nb, library):
    display = nb.run(library)["display"]
    page = nb.get(f"/cells/{library}/data", artifact_uri=display["artifact_uri"])
    assert page["rows"] == display["preview"]
    assert nb.run("look", mode="rerun")["stdout"] == "[None, None]\n"


def test_a_variable_pages_although_pandas_was_imported_before_pyarrow_was_lent(nb):
    result = nb.run("pandas")
    page = nb.get("/cells/pandas/data", artifact_uri=result["artifact_uris"]["frame"])
    assert page["rows"] == result["display"]["preview"]


def test_pytest_is_provided_and_the_project_stays_as_it_was(nb):
    before = [(nb.path / name).read_text() for name in ("pyproject.toml", "uv.lock")]
    nb.put("/cells/pandas/tests", source="def test_it(cell): assert len(cell.frame) == 2")
    assert nb.post("/cells/pandas/tests")["passed"] == 1
    assert nb.cell("pandas")["test_result"]["auto_installed"] == ["pytest"]
    assert [(nb.path / name).read_text() for name in ("pyproject.toml", "uv.lock")] == before
    assert nb.run("look", mode="rerun")["stdout"] == "[None, None]\n"


def test_a_reader_runs_no_code_and_hears_no_widget(nb):
    owner, reader = nb.connect(), nb.seen_by(proxy_headers("rae", scopes=[READ])).connect()
    nb.run("widget")
    owner.expect("comm_message", msg_type="comm_open")
    for kind in ("comm_send", "complete_request", "signature_request", "inspect_eval"):
        reader.send(kind)
        reader.expect("error", code="insufficient_scope")
    assert reader.seen("comm_message") == []


def test_a_reader_gets_only_the_files_that_outputs_name(nb):
    (nb.path / "site").mkdir()
    texts = {"site/map.html": "<script>fetch('a.json')</script>", "site/a.json": "", "a.json": ""}
    for name, text in texts.items():
        (nb.path / name).write_text(text)
    nb.run("page")
    reader = nb.seen_by(proxy_headers("rae", scopes=[READ]))
    for client, expected in ((reader, [200, 200, 404]), (nb, [200, 200, 200])):
        base = client.get("/files-address")["url"]
        assert [nb.server.http.get(base + name).status_code for name in texts] == expected
    assert reader.request("GET", "/file", params={"path": "a.json"}).status_code == 404


def test_an_extension_is_served_unless_it_is_a_link_out_of_the_tenants_folder(nb, tmp_path):
    folder = nb.path / ".venv/share/jupyter/nbextensions/chart"
    folder.mkdir(parents=True)
    (folder / "index.js").write_text("define()")
    (tmp_path / "other.js").write_text("private")
    (folder / "linked.js").symlink_to(tmp_path / "other.js")
    own, linked = (
        nb.request("GET", "/asset", params={"name": f"nbextensions/chart/{name}.js"})
        for name in ("index", "linked")
    )
    assert (own.text, linked.status_code) == ("define()", 404)


def test_pytest_that_cannot_be_provided_is_reported(nb):
    nb.put("/cells/look/tests", source="def test_it(): pass")
    assert nb.post("/cells/look/tests")["passed"] == 1
    (lent,) = nb.server.root.glob("home/.cache/strata/overlays/*/.lent/pytest/pytest")
    hidden = lent.rename(lent.with_name("hidden"))
    try:
        assert nb.post("/cells/look/tests")["pytest_unavailable"] is True
    finally:
        hidden.rename(lent)


def test_the_debugger_is_lent_and_the_code_tools_see_only_the_sandbox(nb, tmp_path):
    (tmp_path / "private.py").write_text("def secret(): 'Of another tenant.'")
    (nb.path / "linked.py").symlink_to(tmp_path / "private.py")
    source = (
        "import pandas, IPython, scipy\nimport linked\nprint(pandas, IPython, scipy, linked.secret)"
    )
    cell, ws = nb.add(source), nb.connect()
    assert lint(ws, nb) == [(cell, "scipy", "ty import-not-found")]
    assert ask(ws, "hover", cell, "import linked\nlinked.sec|ret")["text"] == ""
    assert ask(ws, "definition", cell, "import linked\nlinked.sec|ret")["file"] is None
    file = ask(ws, "definition", cell, "import pandas\npandas.Data|Frame")["file"]
    assert "class DataFrame" in file["text"]

    nb.put(f"/cells/{cell}", source="import json\nx = json.dumps(1)\ny = 2")
    ws.send("debug_start", cell_id=cell, breakpoints={cell: [2]})
    paused(ws, cell, 2)
    state = step(ws, "step_in", cell, 3)
    assert (len(state["frames"]), state["variables"]) == (1, {"x": "'1'"})
    onlooker = nb.seen_by(proxy_headers("ann", scopes=[READ])).connect()
    onlooker.sync(), onlooker.catch_up()
    assert onlooker.seen("debug_state") == []
    assert ask(onlooker, "hover", cell, "pri|nt")["text"] == "" and lint(onlooker, nb) == []
    ws.send("debug_command", action="continue")
    assert ended(ws) == ""
    nb.put(f"/cells/{cell}", source="import importlib.util as u\nprint(u.find_spec('debugpy'))")
    assert nb.run(cell)["stdout"] == "None\n"
