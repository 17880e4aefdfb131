"""What runs after a save, in a server and in `strata run --watch`."""

import subprocess

import pytest

from tests.support.editors import await_source, rename_over, watching
from tests.support.folders import write_folder
from tests.support.server import cli_command

ON = "run_on_save = true\n"


def printed(socket, cell_id, text):
    socket.expect("cell_output", cell_id=cell_id, stdout=text)
    socket.expect("run_finished")


def run_all(socket):
    socket.send("notebook_run_all")
    socket.expect("run_finished")
    socket.frames.clear()


@pytest.fixture
def terminal(server, folder, tmp_path):
    return lambda: watching(folder, server.env, tmp_path / "terminal")


def test_quick_saves_run_the_last_version_and_its_dependants_only(open_tab, folder, tally):
    _, socket = open_tab({"a": "x = 0", "b": "print(x)", "apart": tally.source}, ON)
    for value in (1, 2, 3):
        rename_over(folder / "cells/a.py", f"x = {value}")
    printed(socket, "b", "3\n")
    assert [cell["status"] for cell in socket.sync()["cells"]] == ["ready", "ready", "idle"]
    assert tally.count == 0


def test_saves_during_a_run_make_one_more_run(open_tab, folder, gate):
    _, socket = open_tab({"slow": gate.source, "a": "print(0)"}, ON)
    socket.send("cell_execute", cell_id="slow")
    gate.await_entry()
    for value in (1, 2, 3):
        rename_over(folder / "cells/a.py", f"print({value})")
        await_source(socket, "a", f"print({value})")
    gate.release()
    socket.expect("run_finished", success=True)
    printed(socket, "a", "3\n")
    assert [run["cell_ids"] for run in socket.seen("run_started")] == [["slow"], ["a"]]


def test_a_save_stops_the_run_of_the_version_that_it_replaces(open_tab, folder, gate):
    _, socket = open_tab({"a": "x = 0", "b": "print(x)"}, ON)
    rename_over(folder / "cells/a.py", f"{gate.source}x = 1")
    gate.await_entry()
    rename_over(folder / "cells/a.py", "x = 2")
    printed(socket, "b", "2\n")
    assert not gate.is_running()


def test_a_cell_that_loses_its_input_runs_too(open_tab, folder):
    _, socket = open_tab({"a": "x = 1", "b": "print(x)"}, ON)
    run_all(socket)
    rename_over(folder / "cells/a.py", "y = 1")
    assert "NameError" in socket.expect("cell_error", cell_id="b")["error"]


def test_typing_in_a_client_and_saving_a_comment_run_nothing(open_tab, folder):
    notebook, socket = open_tab({"a": "x = 1", "b": "y = 1", "c": "print(1)"}, ON)
    run_all(socket)
    notebook.put("/cells/a", source="x = 2")
    rename_over(folder / "cells/b.py", "y = 1  # One.")
    await_source(socket, "b", "y = 1  # One.")
    rename_over(folder / "cells/c.py", "print(2)")
    printed(socket, "c", "2\n")
    assert [run["cell_ids"] for run in socket.seen("run_started")] == [["c"]]


def test_it_is_off_until_the_manifest_says_so(open_tab, folder):
    notebook, socket = open_tab({"a": "print(1)", "b": "print(1)"})
    rename_over(folder / "cells/a.py", "print(2)")
    await_source(socket, "a", "print(2)")
    notebook.put("/run-on-save", run_on_save=True)
    rename_over(folder / "cells/b.py", "print(3)")
    printed(socket, "b", "3\n")
    assert [run["cell_ids"] for run in socket.seen("run_started")] == [["b"]]


def test_a_setting_runs_only_the_cells_that_it_bears_on(open_tab, folder):
    cells = {"a": "import os; print(os.environ['MODE'])", "broken": "1 / 0", "apart": "y = 1"}
    notebook, socket = open_tab(cells, ON, {"a": "env = { OTHER = 'x' }\n"})
    run_all(socket)
    rename_over(folder / "notebook.toml", notebook.toml_text.replace("OTHER", "MODE"))
    printed(socket, "a", "x\n")
    assert [run["cell_ids"] for run in socket.seen("run_started")] == [["a"]]


def test_mending_a_local_module_runs_the_cell_that_failed_in_it(open_tab, folder):
    write_folder(folder, {"a": "import helpers\nx = helpers.f()", "b": "print(x)"}, ON)
    (folder / "helpers.py").write_text("def f(): return 1 / 0")
    _, socket = open_tab()
    run_all(socket)
    rename_over(folder / "helpers.py", "def f(): return 7")
    printed(socket, "b", "7\n")


@pytest.mark.parametrize("write", ["open('n', 'a').write('.')", "!printf . >> n"])
def test_a_cell_that_changes_what_it_reads_does_not_run_for_ever(open_tab, folder, write):
    write_folder(folder, {"a": "", "b": "print(open('data').read())"}, ON)
    (folder / "n").write_text("")
    (folder / "data").write_text("0")
    notebook, socket = open_tab()
    notebook.run("b")
    rename_over(folder / "cells/a.py", f"seen = open('n').read()\n{write}")
    socket.expect("run_finished", cell_ids=["a"])
    after_one_run = (folder / "n").read_text()
    for text in "12":  # Files are taken up in order, so by now `n` has been.
        rename_over(folder / "data", text)
        printed(socket, "b", f"{text}\n")
    assert (folder / "n").read_text() == after_one_run


def test_the_terminal_shows_errors_by_line_and_offers_new_files(terminal, folder):
    write_folder(folder, {"a": "x = 1", "b": "print('is', x)"})
    manifest = (folder / "notebook.toml").read_text()
    with terminal() as shows:
        shows("Watching")
        rename_over(folder / "cells/a.py", "x = 1\nx = 1 / 0")
        shows("café studies/cells/a.py:2: ZeroDivisionError")
        rename_over(folder / "cells/a.py", "x = 2")
        shows("is 2")
        rename_over(folder / "cells/a.py", "x = 2  # Two.")
        shows("nothing to run")
        rename_over(folder / "cells/c.py", "print('new', x)")
        shows("strata cell add 'café studies' --file 'café studies/cells/c.py'")
        assert (folder / "notebook.toml").read_text() == manifest
        adopt = [*cli_command(), "cell", "add", folder, "--file", folder / "cells/c.py"]
        subprocess.run(adopt, check=True, capture_output=True)
        shows("new 2")


def test_a_save_replaces_a_first_run_that_hangs(terminal, folder, gate):
    write_folder(folder, {"a": gate.source, "b": "print('reached')"})
    with terminal() as shows:
        gate.await_entry()
        rename_over(folder / "cells/a.py", "pass")
        shows("reached")


def test_a_browser_follows_the_terminal_and_does_not_run_it_again(terminal, open_tab, folder):
    _, socket = open_tab({"a": "x = 1", "b": "print(x)"}, ON)

    def browser_shows(check):
        socket.expect("cell_restored", lambda payload: check(payload["cell"]))

    with terminal() as shows:
        shows("Watching")
        browser_shows(lambda cell: cell["console_stdout"] == "1\n")
        rename_over(folder / "cells/a.py", "x = 2")
        browser_shows(lambda cell: cell["console_stdout"] == "2\n")
        rename_over(folder / "cells/b.py", "1 / 0")
        browser_shows(lambda cell: cell["status"] == "error")
    assert not socket.seen("run_started")
