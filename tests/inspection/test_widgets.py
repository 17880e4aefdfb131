"""Widgets' stored state, the app role, and the files that outputs may load."""

import json
import shutil

import pytest

from strata.notebook.secrets import MASK

STATE = "application/vnd.jupyter.widget-state+json"
VIEW = "application/vnd.jupyter.widget-view+json"


def stored(nb, cell_id):
    """The traits of the models in a cell's last display, by model name."""
    models = nb.cell(cell_id)["display_output"]["data"][STATE]["state"].values()
    return {model["model_name"]: model["state"] for model in models}


def update(model_id, **state):
    content = {"comm_id": model_id, "data": {"method": "update", "state": state}}
    return {"msg_type": "comm_msg", "content": content}


def test_state_is_stored_without_secrets_and_with_the_cell_that_set_it(notebook):
    show = """\
import os, ipywidgets as w
bar = w.IntProgress()
w.VBox([bar, w.Password("typed-in"), w.Text("key: " + os.environ["API_TOKEN"])])"""
    nb = notebook({"show": show, "fill": "bar.value = 70"})
    nb.put("/env", env={"API_TOKEN": "very-secret-value"})
    nb.run("fill", replay=True)
    assert stored(nb, "show")["IntProgressModel"]["value"] == 70
    nb.put("/cells/fill", source="pass")
    models = stored(nb.reopen(), "show")
    assert models["IntProgressModel"]["value"] == 0
    assert (models["PasswordModel"]["value"], models["TextModel"]["value"]) == ("", f"key: {MASK}")


def test_a_finished_bar_says_so_in_its_text_and_closed_ones_are_gone(notebook):
    source = """\
from tqdm.auto import tqdm
for _ in tqdm(range(3)):
    list(tqdm(range(2), leave=False))
    print("pass")"""
    nb = notebook({"a": source})
    (bar,) = nb.run("a")["displays"]
    assert bar["data"]["text/plain"].startswith("100%|██████████| 3/3")


@pytest.mark.parametrize(
    ("connect", "change"),
    [
        ("size.observe(lambda change: report(change.new), 'value')", "size.value = 5"),
        ("box = w.interactive(lambda x: report(x), x=size)", "box.children[0].value = 5"),
        ("go = w.Button()\ngo.on_click(lambda _: report(5))", "go.click()"),
    ],
    ids=["observe", "interactive", "on_click"],
)
def test_a_cell_that_sets_off_a_callback_has_its_globals(notebook, connect, change):
    first = "import ipywidgets as w\nsize, label = w.IntSlider(), w.Label()\nrate = 2"
    report = "def report(x):\n    label.value = str(x * rate)"
    cells = {"a": first, "b": report, "c": connect, "d": f"{change}\nlabel.value"}
    assert notebook(cells).run("d", replay=True)["display"]["preview"] == "10"


@pytest.mark.parametrize(
    ("connect", "change", "read"),
    [
        ("pass", "size.value = {}", "size.value"),
        ("size.observe(lambda c: setattr(copy, 'value', c.new), 'value')", "size.value = {}", None),
        ("w.link((size, 'value'), (copy, 'value'))", "size.value = {}", None),
        ("box = w.VBox([copy])", "box.children[0].value = {}", None),
        ("both = {'a': size, 'b': copy}", "both['b'].value = {}", None),
    ],
    ids=["direct", "callback", "link", "box", "dict"],
)
def test_a_reader_depends_on_the_cell_that_set_a_widget(notebook, connect, change, read):
    make = "import ipywidgets as w\nsize, copy = w.IntSlider(), w.IntText()"
    cells = {"make": make, "connect": connect, "set": change.format(5)}
    nb = notebook(cells | {"read": f"print({read or 'copy.value'})"})
    for cell_id in cells:
        nb.run(cell_id)
    assert nb.run("read")["stdout"] == "5\n"
    nb.put("/cells/set", source=change.format(6))
    nb.run("set")
    assert nb.cell("read")["status"] == "stale"
    nb.run("set")  # It changes nothing this time.
    assert nb.run("read")["stdout"] == "6\n"
    nb = nb.reopen()
    assert "it uses a widget" in nb.execute("read")["error"]
    assert nb.run("read", replay=True)["stdout"] == "6\n"


def test_a_cell_that_sets_a_widget_keeps_what_the_user_chose(notebook):
    make = "import ipywidgets as w\nsize, label = w.IntSlider(3), w.Label()\nsize"
    nb = notebook({"make": make, "set": "label.value = str(size.value)", "read": "label.value"})
    model_id = nb.run("make")["display"]["data"][VIEW]["model_id"]
    ws = nb.connect()
    for value in (7, 8):
        ws.send("comm_send", **update(model_id, value=value), message_id="m")
        ws.expect("comm_message", msg_type="status")
        nb.run("set")
        assert nb.cell("read")["status"] != "ready"
        assert nb.run("read")["display"]["preview"] == str(value)


def test_the_app_role_uses_only_the_widgets_that_it_shows(notebook):
    cells = {
        "shown": "import ipywidgets as w\nw.IntSlider()",
        "hidden": "# @app hide\nw.IntSlider()",
        "debug": "breakpoint()",
    }
    nb = notebook(cells)
    shown, hidden = (nb.run(c)["display"]["data"][VIEW]["model_id"] for c in ("shown", "hidden"))
    app, viewer = nb.connect(query="?role=app"), nb.connect(query="?role=viewer")
    app.send("comm_send", **update(shown, value=4), message_id="m")
    app.expect("comm_message", msg_type="status", reply_to="m")
    app.send("comm_sync", request_id="r", model_id=shown)
    assert app.expect("comm_state")["models"][shown]["state"]["value"] == 4

    listing = {"comm_id": "new", "target_name": "jupyter.widget.control"}
    for message in (
        update(hidden, value=4),
        {"msg_type": "comm_close", "content": {"comm_id": shown}},
        {"msg_type": "comm_open", "content": listing},
    ):
        app.send("comm_send", **message)
        assert "only the widgets that it shows" in app.expect("error")["error"]
    for kind in ("cell_source_update", "cell_execute", "notebook_run_all", "inspect_eval"):
        app.send(kind, cell_id="shown")
        app.expect("error", code="read_only")
    for kind in ("comm_send", "comm_sync", "app_update", "input_reply"):
        viewer.send(kind)
        viewer.expect("error", code="read_only")

    author = nb.connect()
    author.send("cell_execute", cell_id="debug")
    app.expect("input_request")
    app.send("input_reply", cell_id="debug", value="!print(1)")
    assert "debugger" in app.expect("error")["error"]
    author.send("input_reply", cell_id="debug", value="continue")
    author.expect("run_finished")


def test_frames_get_web_files_of_the_working_folder_and_no_secrets(notebook, tmp_path):
    nb = notebook({"a": "1"})
    nb.put("/env", env={"API_TOKEN": "very-secret-value"})
    nb.run("a")
    (tmp_path / "outside.json").write_text("1")
    texts = {
        "map.html": "<p>map</p>",
        "model.pkl": "",
        ".env": "",
        "credentials.json": "",
        "settings.json": json.dumps({"key": "very-secret-value"}),
        "account.json": "-----END PRIVATE KEY-----",
    }
    for name, text in texts.items():
        (nb.path / name).write_text(text)
    (nb.path / "out.json").symlink_to(tmp_path / "outside.json")
    (nb.path / "env.txt").symlink_to(".env")
    (nb.path / "folder.json").mkdir()
    base = nb.get("/files-address")["url"]

    def status(name):
        return nb.server.http.get(base + name).status_code

    page = nb.server.http.get(base + "map.html")
    assert page.text == "<p>map</p>"
    assert page.headers["Content-Security-Policy"].startswith("sandbox allow-scripts")
    assert "allow-same-origin" not in page.headers["Content-Security-Policy"]
    missing = [".env", "env.txt", "out.json", "notebook.toml", "folder.json", "..%2Fa.json", "a%00"]
    assert {name: status(name) for name in missing} == dict.fromkeys(missing, 404)
    refused = ["model.pkl", "cells/a.py", "credentials.json", "settings.json", "account.json"]
    assert {name: status(name) for name in refused} == dict.fromkeys(refused, 403)
    assert nb.server.http.get("/files-wrong/map.html").status_code == 404

    def download(name):
        return nb.request("GET", "/file", params={"path": name}).status_code

    assert [*map(download, ("model.pkl", ".env", "notebook.toml", "settings.json"))] == [
        200,
        404,
        404,
        403,
    ]
    nb.close()
    assert status("map.html") == 404


def test_frames_get_no_file_from_outside_a_notebook_that_never_ran_here(notebook):
    nb = notebook({"a": "1"}, working_dir="..")
    (nb.path.parent / "beside.csv").write_text("1")
    address = nb.get("/files-address")["url"] + "beside.csv"
    assert nb.server.http.get(address).status_code == 403
    nb.run("a")
    assert nb.server.http.get(address).text == "1"


def test_results_that_came_with_a_copied_state_folder_get_no_file(notebook):
    theirs = notebook({"a": "1"})
    theirs.run("a")
    theirs.close()
    copy = shutil.copytree(theirs.path, f"{theirs.path}_copy")
    nb = theirs.server.open(copy)
    (nb.path / "mine.csv").write_text("1")

    def status(nb):
        return nb.server.http.get(nb.get("/files-address")["url"] + "mine.csv").status_code

    assert status(nb) == 403
    nb.run("a")
    assert status(nb.reopen()) == 200


def test_an_export_has_a_live_widgets_present_state(notebook):
    nb = notebook({"a": "import ipywidgets as w\nw.Text('first')"})
    model_id = nb.run("a")["display"]["data"][VIEW]["model_id"]
    ws = nb.connect()
    ws.send("comm_send", **update(model_id, value="typed later"), message_id="m")
    ws.expect("comm_message", msg_type="status")
    assert "typed later" in nb.request("GET", "/export", params={"fmt": "ipynb"}).text


def test_assets_are_extensions_and_nothing_else(notebook):
    nb = notebook({"a": "1"})

    def status(name):
        return nb.request("GET", "/asset", params={"name": name}).status_code

    assert status("nbextensions/jupyter-js-widgets/extension.js") == 200
    others = ["nbextensions/../kernels/python3/kernel.json", "kernels/python3/kernel.json"]
    others += ["nbextensions//etc/hostname", "cdn.bokeh.org/bokeh/release/bokeh-0.1.min.js"]
    assert {status(name) for name in others} == {404}
