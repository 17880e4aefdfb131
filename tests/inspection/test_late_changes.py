"""What widgets' callbacks and threads do to variables, after their cell has ended."""

import re

import pytest

from tests.support.cli import Cli

VIEW = "application/vnd.jupyter.widget-view+json"
BUTTON = "import ipywidgets as w\nbutton = w.Button()\n"
APPEND = "button.on_click(lambda _: labels.append(len(labels)))\n"
TOOL = """\
import ipywidgets as w
class Tool:
    def __init__(self):
        self.labels, self.button = [], w.Button()
        self.button.on_click(self.add)
    def add(self, _):
        self.labels.append(len(self.labels))
tool = Tool()
tool.button"""
REBIND = """\
def add(_):
    global labels
    labels = (*labels, len(labels))
button.on_click(add)
button"""
UNNAMED = """\
import ipywidgets as w
def show(found):
    button = w.Button()
    button.on_click(lambda _: found.append(len(found)))
    return button
show(labels)"""


def click(nb, cell_id, times=1):
    model_id = nb.cell(cell_id)["display_output"]["data"][VIEW]["model_id"]
    data = {"method": "custom", "content": {"event": "click"}}
    ws = nb.connect()
    for _ in range(times):
        content = {"comm_id": model_id, "data": data}
        ws.send("comm_send", msg_type="comm_msg", content=content, message_id="m", cell_id=cell_id)
        ws.expect("comm_message", msg_type="status")
    return ws


def marks(nb, *cell_ids):
    cells = map(nb.cell, cell_ids)
    return " ".join("partial" if cell.get("partial") else cell["status"] for cell in cells)


@pytest.mark.parametrize(
    "cells",
    [
        {"ui": f"labels = []\n{BUTTON}{APPEND}button"},
        {"data": "labels = []", "ui": f"{BUTTON}{APPEND}button"},
        {"ui": f"{BUTTON}button", "data": "labels = []", "connect": APPEND},
        {"data": "labels = ()", "ui": BUTTON + REBIND},
        {"data": "labels = []", "ui": UNNAMED},
        {"ui": TOOL},
    ],
    ids=["one cell", "list above", "callback below", "global", "closure", "attribute"],
)
def test_clicks_reach_the_cells_below_and_are_marked(notebook, cells):
    read = "print(list(tool.labels))" if cells["ui"] == TOOL else "print(list(labels))"
    nb = notebook(cells | {"read": read})
    for cell_id in cells:
        nb.run(cell_id)
    assert nb.run("read")["stdout"] == "[]\n"
    click(nb, "ui", 2)
    assert nb.run("read")["stdout"] == "[0, 1]\n"
    click(nb, "ui")
    assert nb.run("read")["stdout"] == "[0, 1, 2]\n"
    assert marks(nb, "read") == "partial"
    assert {nb.cell(cell_id)["status"] for cell_id in cells} == {"ready"}


def test_clicks_outlast_other_cells_and_the_kernel_but_not_a_run_of_their_cell(notebook):
    cells = {
        "data": "labels = []",
        "above": "# @nocache\nprint(labels)",
        "ui": f"{BUTTON}{APPEND}button",
        "below": "labels.append('end')\nprint(labels)",
    }
    nb = notebook(cells)
    for cell_id in cells:
        nb.run(cell_id)
    click(nb, "ui").expect("cell_status", cell_id="below", status="stale")
    assert marks(nb, *cells) == "ready ready partial stale"
    assert nb.run("above")["stdout"] == "[]\n"
    click(nb, "ui")
    assert nb.run("below")["stdout"] == "[0, 1, 'end']\n"
    click(nb, "ui")
    nb = nb.reopen()
    assert nb.run("below")["stdout"] == "[0, 1, 2, 'end']\n"
    assert marks(nb, *cells) == "ready ready partial partial"
    nb.run("ui")
    assert nb.run("below")["stdout"] == "['end']\n"
    assert marks(nb, *cells) == "ready ready ready ready"


def test_two_cells_widgets_add_to_one_list(notebook):
    ui = f"{BUTTON}{APPEND}button"
    other = re.sub(r"\bbutton\b", "other", ui)
    nb = notebook({"data": "labels = []", "one": ui, "two": other, "read": "print(labels)"})
    for cell_id in ("one", "two", "read"):
        nb.run(cell_id)
    for cell_id in ("one", "two", "one", "two", "one"):
        click(nb, cell_id)
    assert nb.run("read")["stdout"] == "[0, 1, 2, 3, 4]\n"


def test_a_callback_that_changes_nothing_marks_nothing(notebook):
    ui = f"labels = []\n{BUTTON}button.on_click(lambda _: print(labels))\nbutton"
    nb = notebook({"ui": ui, "read": "print(labels)"})
    nb.run("read")
    click(nb, "ui")
    assert nb.run("read")["cache_hit"]
    assert marks(nb, "ui", "read") == "ready ready"


def test_labels_in_a_frame_are_not_used_by_a_command_line_run(notebook, tmp_path):
    cells = {
        "data": "import pandas as pd\ndf = pd.DataFrame({'label': [0, 0]})",
        "ui": f"{BUTTON}def mark(_):\n    df.loc[0, 'label'] += 1\nbutton.on_click(mark)\nbutton",
        "read": "df = df.dropna()\nprint(df.label.sum())",
    }
    nb = notebook(cells)
    nb.run("ui")
    nb.run("read")
    click(nb, "ui", 2)
    assert nb.run("read")["stdout"] == "2\n"
    assert Cli(tmp_path)("run", nb.path, "--format", "json").json["cells"][-1]["stdout"] == "0\n"
    click(nb, "ui")  # The open widget goes on from where it was.
    assert nb.run("read")["stdout"] == "3\n"


def test_a_cascade_says_that_it_would_discard_clicks(notebook):
    ui = f"print(title)\nlabels = []\n{BUTTON}{APPEND}button"
    nb = notebook({"title": "title = 'a'", "ui": ui, "read": "print(labels)"})
    nb.run("read")
    ws = click(nb, "ui")
    assert nb.run("read")["stdout"] == "[0]\n"
    nb.put("/cells/title", source="title = 'b'")
    ws.send("cell_execute", cell_id="read")
    (effect,) = ws.expect("cascade_prompt")["side_effects"]
    assert effect["cell_id"] == "ui"
    assert "discards what widgets or threads did to labels" in effect["reason"]


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=lambda: fill(rows)).start()",
        "thread = threading.Thread(target=fill, args=(rows,))\nthread.start()",
    ],
    ids=["global", "argument"],
)
def test_what_a_thread_adds_reaches_a_cell_that_was_ready(notebook, gate, start):
    fill = f"def fill(found):\n    exec({gate.source!r}, {{}})\n    found.append(1)\n    print(1)"
    nb = notebook({"start": f"import threading\nrows = []\n{fill}\n{start}", "read": "print(rows)"})
    assert nb.run("read")["stdout"] == "[]\n"
    ws = nb.connect()
    gate.release()
    ws.expect("cell_restored")
    assert nb.run("read")["stdout"] == "[1]\n"
    assert marks(nb, "start", "read") == "partial partial"


def test_a_lambda_in_a_thread_keeps_its_globals_while_other_cells_run(notebook, gate):
    start = f"""\
import threading
def report(): print("done")
threading.Thread(target=lambda: (eval({gate.source!r}, {{}}), report())).start()"""
    nb = notebook({"start": start, "other": "print(1)"})
    nb.run("start")
    nb.run("other")
    ws = nb.connect()
    gate.release()
    ws.expect("cell_restored")
    assert nb.cell("start")["console_stdout"] == "done\n"


def test_a_thread_keeps_its_globals_while_the_next_cell_loads_its_values(notebook):
    start = """\
import threading, time
rows = []
def poll():
    while rows is not None:
        time.sleep(0.001)
threading.Thread(target=poll, name="poll", daemon=True).start()"""
    alive = "import threading\nprint('poll' in [each.name for each in threading.enumerate()])"
    make, change = "import slow\nvalue = slow.Slow()", "value.size = 2"
    nb = notebook({"start": start, "make": make, "other": f"{alive}\nvalue;", "change": change})
    (nb.path / "slow.py").write_text(
        "import time\nclass Slow:\n    def __reduce__(self): return load, (), vars(self)\n"
        "def load(): return time.sleep(0.1) or Slow()"
    )
    nb.run("change")  # So the earlier value has to be loaded.
    nb.run("start")
    assert nb.run("other")["stdout"] == "True\n"
