"""The inspect REPL."""

import psutil

from tests.support.server import eventually


def opened(nb, cell_id):
    ws = nb.connect()
    ws.send("inspect_open", cell_id=cell_id)

    def ask(expr):
        ws.send("inspect_eval", cell_id=cell_id, expr=expr)
        return ws.expect("inspect_result", action="eval", expr=expr)

    ask.ws = ws
    return ask


def test_statements_change_only_the_copy(notebook):
    nb = notebook({"a": "items = [1]", "b": "total = sum(items)\nprint(total)"})
    nb.run("b")
    ask = opened(nb, "b")
    assert ask("items.append(5)\nmine = 2\nprint('done')")["stdout"] == "done\n"
    answer = ask("import asyncio\nawait asyncio.sleep(0)\nsum(items) * mine")
    assert (answer["result"], answer["type"]) == ("12", "int")
    assert "NameError" in ask("total")["error"]
    assert "SyntaxError" in ask("1 +")["error"]
    assert "input()" in ask("input()")["error"]
    assert nb.run("b", mode="rerun")["stdout"] == "1\n"


def test_it_follows_the_cells_inputs(notebook):
    nb = notebook({"a": "x = 1", "b": "x"})
    nb.run("a")
    ask = opened(nb, "b")
    assert ask("x")["result"] == "1"
    nb.put("/cells/a", source="x = 2")
    assert "old until you run a" in ask("x")["stdout"]
    nb.run("a")
    answer = ask("x")
    assert (answer["result"], "inputs changed" in answer["stdout"]) == ("2", True)


def test_what_cannot_be_stored_is_made_again_unless_that_has_effects(notebook, tally):
    cells = {"a": "pure = (n for n in [1, 2])", "b": tally.source + "noisy = (n for n in [3])"}
    nb = notebook(cells | {"c": "pure, noisy"})
    nb.run("a"), nb.run("b")
    answer = opened(nb, "c")("list(pure)")
    assert (answer["result"], "Left out: noisy" in answer["stdout"]) == ("[1, 2]", True)
    assert tally.count == 1


def test_a_slow_expression_holds_up_nothing(notebook, gate):
    nb = notebook({"a": "x = 1", "b": "x"})
    nb.run("a")
    ws = opened(nb, "b").ws
    ws.send("inspect_eval", cell_id="b", expr=gate.source)
    gate.await_entry()
    ws.send("cell_execute", cell_id="b")
    ws.expect("cell_status", cell_id="b", status="ready")
    assert gate.is_running()
    nb.close()
    gate.await_exit()


def test_it_outlives_a_timeout_and_a_crash(notebook):
    nb = notebook({"a": "x = 1", "b": "# @timeout 2\nx"})
    nb.run("a")
    ask = opened(nb, "b")
    assert "Timed out after 2 s" in ask("y = 5\nimport time\ntime.sleep(600)")["error"]
    assert not ask("import os; os._exit(1)")["ok"]
    answer = ask("x")
    assert (answer["result"], "kernel has ended" in answer["stdout"]) == ("1", True)


def test_closing_ends_its_kernel_after_answering(notebook):
    nb = notebook({"a": "", "text": {"source": "Hello", "language": "markdown"}})
    ask = opened(nb, "a")
    ask.ws.send("inspect_eval", cell_id="a", expr="import os; os.getpid()")
    ask.ws.send("inspect_close", cell_id="a")
    pid = int(ask.ws.expect("inspect_result", action="eval")["result"])
    ask.ws.expect("inspect_result", action="close", ok=True, result="closed")
    eventually(lambda: not psutil.pid_exists(pid), "the kernel to end")
    assert "inspect_open" in ask("1")["error"]
    ask.ws.send("inspect_open", cell_id="text")
    ask.ws.expect("inspect_result", action="open", ok=False)
    ask.ws.send("inspect_open", cell_id="nowhere")
    assert "code" not in ask.ws.expect("error")


def test_it_ends_after_the_grace_window(start_server):
    server = start_server(STRATA_NOTEBOOK_GRACE_SECONDS=0.1)
    nb = server.open(server.write({"a": ""}))
    pid = int(opened(nb, "a")("import os; os.getpid()")["result"])
    nb.disconnect()
    eventually(lambda: not psutil.pid_exists(pid), "the kernel to end")


def test_a_mount_is_among_the_inputs(notebook, tmp_path):
    (tmp_path / "note.txt").write_text("hello")
    nb = notebook({"a": "data"}, mounts=[{"name": "data", "uri": tmp_path.as_uri()}])
    assert opened(nb, "a")("(data / 'note.txt').read_text()")["result"] == "'hello'"
