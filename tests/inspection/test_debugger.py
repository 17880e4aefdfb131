"""Breakpoints and stepping, with the real debugpy."""

import time

import psutil

CELLS = {
    "a": "import helpers\ndef scale(x):\n    y = x * 2\n    return helpers.plus_one(y)\n"
    "xs = [1, 2]",
    "b": "\n# é\nn = xs[0]\n!true\nprint('before')\ntotal = scale(n)\nprint('total', total)",
}


def paused(ws, cell_id, line):
    def is_there(state):
        return [(f.get("cell_id"), f["line"]) for f in state["frames"][-1:]] == [(cell_id, line)]

    return ws.expect("debug_state", is_there, status="paused")


def step(ws, action, cell_id, line):
    ws.send("debug_command", action=action)
    return paused(ws, cell_id, line)


def ended(ws):
    log = ws.expect("debug_state", status="ended")["log"]
    ws.expect("run_finished")
    return "".join(text for entry in log for text in entry.values())


def test_stepping_across_cells_and_changing_a_value_stores_nothing(notebook):
    nb = notebook(CELLS)
    (nb.path / "helpers.py").write_text("def plus_one(v):\n    return v + 1\n")
    assert nb.run("b")["stdout"] == "before\ntotal 3\n"
    nb.put("/cells/a", source="# The stored function was compiled without this.\n" + CELLS["a"])
    ws = nb.connect()
    ws.send("debug_start", cell_id="b")
    assert paused(ws, "b", 3)["variables"].keys() == {"xs", "scale"}
    assert step(ws, "step_over", "b", 4)["variables"]["n"] == "1"
    step(ws, "step_over", "b", 5)
    ws.send("debug_breakpoints", cell_id="a", lines=[5])
    ws.expect("debug_state", breakpoints={"a": [5]})
    state = step(ws, "continue", "a", 5)
    assert [f["code"] for f in state["frames"]] == [
        "total = scale(n)",
        "return helpers.plus_one(y)",
    ]
    assert state["variables"] == {"x": "1", "y": "2"}

    ws.send("debug_command", action="evaluate", text="y = 40; xs.append(9)")
    ws.expect("debug_state", variables={"x": "1", "y": "40"})
    ws.send("debug_command", action="evaluate", text="y / 0")
    ws.expect("debug_state", lambda state: "ZeroDivision" in state["log"][-1].get("error", ""))
    ws.send("debug_command", action="select", frame=0)
    assert ws.expect("debug_state", frame=0)["variables"]["xs"] == "[1, 2, 9]"
    assert step(ws, "step_in", None, 2)["frames"][-1]["code"] == "return v + 1"
    step(ws, "step_out", "a", 5)
    ws.send("debug_command", action="continue")
    assert ended(ws).endswith("total 41\n")

    again = nb.run("b")
    assert (again["stdout"], nb.cell("a")["status"]) == ("before\ntotal 3\n", "ready")
    look = nb.add("import sys\nprint(xs, 'debugpy' in sys.modules)")
    assert nb.run(look)["stdout"] == "[1, 2] False\n"


def test_a_pause_is_not_timed_is_found_again_opens_no_port_and_can_be_stopped(notebook):
    source = """# @timeout 1
import os
try:
    pid = os.getpid() + x
    x = 1
finally:
    print('tidy')"""
    nb = notebook({"a": "x = 0", "b": source})
    first = nb.connect()
    first.send("debug_start", cell_id="b", breakpoints={"b": [5]}, background=True)
    kernel = psutil.Process(int(paused(first, "b", 5)["variables"]["pid"]))
    assert nb.cell("a")["status"] == "ready"
    assert [kernel.net_connections("inet"), kernel.children()] == [[], []]
    nb.disconnect()
    time.sleep(1.2)  # For the timeout to pass.
    ws = nb.connect()
    ws.send("notebook_sync")
    assert paused(ws, "b", 5)["breakpoints"] == {"b": [5]}
    ws.send("notebook_interrupt")
    assert ended(ws) == "tidy\n"
    assert nb.cell("b")["status"] == "idle"
    assert not kernel.is_running()


def test_running_time_counts_and_a_running_cell_can_be_paused(notebook):
    nb = notebook({"a": "# @timeout 1\nname = input('Who? ')\nwhile name: pass"})
    ws = nb.connect()
    ws.send("debug_start", cell_id="a", breakpoints={"gone": [1]})
    ws.expect("debug_state", prompt="Who? ")
    ws.send("debug_command", action="answer", text="Zoë")
    ws.expect("debug_state", prompt=None)
    assert step(ws, "pause", "a", 3)["variables"] == {"name": "'Zoë'"}
    ws.send("debug_command", action="continue")
    assert "timed out after 1 s" in ended(ws)


def test_threads_forks_awaits_and_errors(notebook):
    work = "def work(i):\n    return i + 1"
    use = """import asyncio, multiprocessing, concurrent.futures as futures
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(work, [1]))
print(sum(futures.ThreadPoolExecutor(2).map(work, [10, 20])))
await asyncio.sleep(0)
raise ValueError("no")"""
    ws = notebook({"a": work, "b": use}).connect()
    ws.send("debug_start", cell_id="b", breakpoints={"a": [2], "b": [6]})
    first = paused(ws, "a", 2)["variables"]["i"]
    ws.send("debug_command", action="continue")
    ws.expect("debug_state", variables={"i": {"10": "20", "20": "10"}[first]})
    step(ws, "continue", "b", 6)
    ws.send("debug_command", action="continue")
    log = ended(ws)
    assert log.startswith("[2]\n32\n") and "ValueError" in log


def test_a_side_effect_is_replayed_only_when_allowed_and_written_files_are_noticed(notebook, tally):
    cells = {
        "a": tally.source + "rows = (i for i in [7])",
        "b": "open('n', 'w').write(str(next(rows)))",
    }
    nb = notebook(cells | {"c": "print(open('n').read())", "d": {"source": "", "language": "sql"}})
    nb.run("b"), nb.run("c")
    ws = nb.connect()
    ws.send("debug_start", cell_id="b")
    assert (paused(ws, "b", 1)["left_out"], tally.count) == (["rows"], 1)
    ws.send("notebook_interrupt")
    ended(ws)
    ws.send("debug_start", cell_id="b", replay=True)
    assert (paused(ws, "b", 1)["left_out"], tally.count) == ([], 2)
    ws.send("debug_command", action="evaluate", text="rows = iter([8])")
    ws.expect("debug_state", lambda state: "list_iterator" in state["variables"]["rows"])
    ws.send("debug_command", action="continue")
    ended(ws)
    assert (nb.path / "n").read_text() == "8"
    assert "ready" not in (nb.cell("b")["status"], nb.cell("c")["status"])
    ws.send("debug_start", cell_id="d")
    assert "Only a Python cell" in ws.expect("error")["error"]
