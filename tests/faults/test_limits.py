"""Input and output far past the stated limits, given to a server with little memory."""

import io
import sys
import zipfile

import psutil
import pytest
from websockets.sync.client import connect

from strata.kernels import outputs
from strata.notebook.limits import MAX_CELLS, MAX_SOURCE_CHARACTERS
from tests.support.cli import Cli
from tests.support.folders import write_folder
from tests.support.server import Socket, server_factory


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with server_factory(tmp_path_factory) as start:
        server = start()
        if sys.platform == "linux":
            psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_DATA, (2**30, 2**30))
        yield server


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 100_000, "a." * 100_000 + "a = 1", "[" + "'a' . " * 100_000 + "a]"],
    ids=["arrays", "dotted key", "header"],
)
def test_a_manifest_that_is_nested_too_deeply_is_refused(server, text):
    path = server.write()
    (path / "notebook.toml").write_text(f'notebook_id = "x"\n{text}\n')
    response = server.request("POST", "/open", {"path": str(path)})
    assert response.status_code == 400 and "nested too deeply" in response.text


def test_an_upload_with_too_many_cells_is_refused(server):
    cells = ",".join(['{"cell_type": "code"}'] * (MAX_CELLS + 1))
    upload = {"file": ("many.ipynb", f'{{"nbformat": 4, "cells": [{cells}]}}')}
    response = server.request("POST", "/import", files=upload)
    assert response.status_code == 400 and "at most 50,000" in response.text


@pytest.mark.parametrize(
    ("method", "status", "reason"),
    [(zipfile.ZIP_DEFLATED, 413, "over 16 MiB"), (zipfile.ZIP_LZMA, 400, "other than deflate")],
)
def test_an_archive_that_could_expand_too_far_is_refused(server, method, status, reason):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        zipped.writestr("notebook.toml", 'notebook_id = "x"', method)
        zipped.writestr("cells/a.py", bytes(17 * 2**20), zipfile.ZIP_DEFLATED)
    upload = {"file": ("large.zip", archive.getvalue())}
    response = server.request("POST", "/import-snapshot", files=upload)
    assert response.status_code == status and reason in response.text


def test_a_cell_past_a_limit_opens_with_a_diagnostic_and_the_others_run(server):
    cells = {
        "long": "x = [" + "1," * 4 * MAX_SOURCE_CHARACTERS + "]",
        "magics": "%ls\n" * 501,
        "deep": "[" * 1000 + "]" * 1000,
        "fine": "print(1)",
    }
    notebook = server.open(server.write(cells))
    opened = notebook.opened["cells"]
    codes = [[each["code"] for each in cell["annotation_diagnostics"]] for cell in opened]
    assert codes == [["source_too_long"], ["syntax_error"], ["syntax_error"], []]
    assert "at most 1,000,000 characters" in notebook.execute("long")["error"]
    assert notebook.run("fine")["stdout"] == "1\n"
    notebook.close()


@pytest.mark.parametrize(
    "source",
    [
        "class Big:\n    __repr__ = lambda _: 'head' + 'x' * 50_000_000 + 'tail'\nBig()",
        "raise ValueError('head' + 'x' * 20_000_000 + 'tail')",
        "print('head' + 'x' * 20_000_000 + 'tail')",
    ],
    ids=["repr", "exception", "console"],
)
def test_huge_text_keeps_its_head_and_tail_and_says_what_was_cut(server, source):
    notebook = server.open(server.write({"a": source}))
    notebook.execute("a")
    notebook = notebook.reopen()
    exported = notebook.request("GET", "/export", params={"fmt": "ipynb"}).text
    assert len(exported) < 5_000_000
    assert all(part in exported for part in ("headxxx", "xxxtail", "characters left out"))
    notebook.close()


def test_a_display_that_is_too_large_never_reaches_the_server(server):
    notebook = server.open(server.write({"a": "display({'text/html': 'x' * 2**27}, raw=True)"}))
    notebook.run("a")
    shown = notebook.cell("a")["display_output"]["data"]
    assert shown == {"text/plain": "[... a display of 128 MiB left out ...]"}
    notebook.close()


def test_a_client_that_falls_behind_a_flood_stays_connected_and_gets_the_end(server):
    flood = "for _ in range(80):\n    print('x' * 2**20)\nprint('last')\ndisplay('plot')"
    notebook = server.open(server.write({"a": flood}))
    url = f"ws://127.0.0.1:{server.port}/v1/notebooks/ws/{notebook.id}"
    with connect(url, proxy=None, max_size=None, max_queue=1, ping_interval=None) as connection:
        notebook.run("a")  # Meanwhile the client reads nothing.
        socket = Socket(connection)
        output = socket.expect("cell_output")
        socket.expect("run_finished", success=True)
    assert output["stdout"].endswith("last\n") and "characters left out" in output["stdout"]
    assert len(socket.seen("cell_display")) == 1
    notebook.close()


def test_json_and_updates_count_against_the_limit_on_displays(monkeypatch):
    monkeypatch.setattr(outputs, "MOST_DISPLAY_CHARACTERS", 1000)
    collector = outputs.OutputCollector("a", lambda event: None)

    def show(kind, size):
        content = {"data": {"application/json": ["x" * size]}, "transient": {"display_id": "d"}}
        collector.take(kind, content, {}, ())

    for size in (600, 600):
        show("display_data", size)
    for size in (900, 900, 2000):
        show("update_display_data", size)
    display, notice = collector.outputs
    assert display["data"] == {"application/json": ["x" * 900]}
    assert "2 displays left out" in notice["text"]


def test_a_headless_run_finishes_with_widgets_and_never_passes_a_cell_that_timed_out(tmp_path):
    cells = {
        "interact": "from ipywidgets import interact\ninteract(lambda x: print('x is', x), x=3);",
        "bar": "from tqdm.notebook import tqdm\nfor _ in tqdm(range(5)): pass",
        "stubborn": "# @timeout 1\nimport time\ntry:\n    time.sleep(60)\n"
        "except BaseException:\n    pass",
    }
    out = Cli(tmp_path)("run", write_folder(tmp_path / "study", cells), status=1).out
    assert "IntSlider(value=3" in out and "5/5" in out
    assert "timed out after 1 s" in out and "1 failed" in out
