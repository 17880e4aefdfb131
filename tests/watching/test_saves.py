"""A saved file reaches clients, however it was saved. Nothing here asks the server to look."""

import shutil
import subprocess

import pytest

from tests.support import editors
from tests.support.editors import await_source, kept, rename_over, sources_in
from tests.support.folders import contents, write_folder
from tests.support.kernels import missing
from tests.support.server import by_id, eventually

CHAIN = {"a": "x = 1\n", "b": "print(x)\n"}


def vim(*settings):
    def save(path, text):
        if not shutil.which("vim"):
            missing("vim")
        commands = [
            "set writebackup backupskip=",
            *settings,
            f"call setline(1, '{text[:-1]}')",
            "wq",
        ]
        arguments = [part for command in commands for part in ("-c", command)]
        subprocess.run(
            ["vim", "-u", "NONE", "-i", "NONE", "-N", "-e", "-s", *arguments, path],
            stdin=subprocess.DEVNULL,
            check=True,
        )

    return save


def sed(path, text):
    subprocess.run(["sed", "-i.bak", f"s/.*/{text[:-1]}/", path], check=True)


def edit_manifest(folder, old, new):
    manifest = folder / "notebook.toml"
    text = manifest.read_text()
    assert old in text
    rename_over(manifest, text.replace(old, new))


def user_files(folder):
    return {name: raw for name, raw in contents(folder).items() if not name.startswith(".strata")}


@pytest.mark.parametrize(
    "save",
    [
        editors.in_place,
        editors.truncate_then_write,
        editors.rename_over,
        editors.move_away_and_create,
        sed,
        pytest.param(vim("set backupcopy=yes"), id="vim backupcopy=yes"),
        pytest.param(vim("set backupcopy=no"), id="vim backupcopy=no"),
    ],
)
def test_every_way_of_saving_reaches_the_client(open_tab, folder, save):
    notebook, socket = open_tab(CHAIN)
    notebook.run("b")
    manifest = notebook.toml_text
    for source in ("x = 2\n", "x = 3\n"):  # A watch on the file itself is deaf to the second.
        save(folder / "cells/a.py", source)
        await_source(socket, "a", source)
    state = socket.sync()
    assert [cell["status"] for cell in state["cells"]] == ["idle", "stale"]
    assert (state["diagnostics"], state["unlisted_files"]) == ([], [])
    assert kept(notebook, "a") == ["x = 2\n", "x = 1\n"]
    assert notebook.toml_text == manifest


def test_a_save_changes_the_dag(open_tab, folder):
    _, socket = open_tab({"a": "x = 1", "b": "y = 2"})
    rename_over(folder / "cells/b.py", "y = x")
    [edge] = await_source(socket, "b", "y = x")["edges"]
    assert (edge["from_cell_id"], edge["to_cell_id"], edge["variable"]) == ("a", "b", "x")


def test_the_manifest_adds_reorders_renames_and_switches_variants(open_tab, folder):
    _, socket = open_tab({"a": "# @variant m one\nx = 1", "b": "# @variant m two\nx = 2"})
    (folder / "cells/more/deep").mkdir(parents=True)
    (folder / "cells/more/deep/c.py").write_text("print(x)")
    (folder / "cells/a.py").rename(folder / "cells/first.py")
    edit_manifest(
        folder,
        '[[cells]]\nid = "a"\nfile = "a.py"',
        'name = "New"\n[[variant_group]]\ngroup = "m"\nactive = "two"\n'
        '[[cells]]\nid = "c"\nfile = "more/deep/c.py"\norder = 5\n'
        '[[cells]]\nid = "a"\nfile = "first.py"',
    )
    state = socket.expect("notebook_state", name="New")
    assert [cell["file"] for cell in state["cells"]] == ["more/deep/c.py", "first.py", "b.py"]
    assert state["variant_groups"][0]["active_name"] == "two"
    rename_over(folder / "cells/more/deep/c.py", "print(-1)")
    await_source(socket, "c", "print(-1)")


def test_a_test_file_comes_changes_and_goes(open_tab, folder):
    notebook, socket = open_tab(CHAIN)
    for text in ("def test_one(): pass", "def test_two(): pass"):
        rename_over(folder / "cells/a.test.py", text)
        socket.expect("notebook_state", lambda s, text=text: by_id(s)["a"]["test_source"] == text)
    (folder / "cells/a.test.py").unlink()
    socket.expect("notebook_state", lambda state: not by_id(state)["a"]["test_source"])
    assert kept(notebook, "a") == ["def test_two(): pass", "def test_one(): pass"]


def test_a_cell_removed_on_disk_frees_its_names(open_tab, folder):
    notebook, socket = open_tab({"a": "rate = 3", "b": "print(rate)"})
    notebook.run("b")
    edit_manifest(folder, '[[cells]]\nid = "a"\nfile = "a.py"\norder = 100\n', "")
    assert by_id(socket.expect("notebook_state"))["b"]["status"] == "stale"
    assert "NameError" in notebook.execute("b")["error"]
    notebook.post("/cells", source="rate = 4", before_cell_id="b")
    assert notebook.run("b")["stdout"] == "4\n"


def test_settings_from_an_editor_apply_and_survive_the_next_save(open_tab, folder):
    notebook, socket = open_tab({"a": "import time; time.sleep(60)"})
    added = "# Patience.\ntimeout = 0.2\nmine = 1\n"
    edit_manifest(folder, "updated_at", f"{added}updated_at")
    assert socket.expect("notebook_state")["timeout"] == 0.2
    notebook.add("y = 1")
    assert added in notebook.toml_text
    assert "0.2" in notebook.execute("a")["error"]


@pytest.mark.parametrize(
    ("file", "spoil", "line", "message"),
    [
        ("notebook.toml", lambda text: text[: text.index('b.py"')], 11, "invalid TOML"),
        ("notebook.toml", lambda text: text.replace('id = "b"', 'id = "a"'), 10, "duplicate"),
        ("notebook.toml", lambda text: text.replace("b.py", "gone.py"), 11, "is missing"),
        ("notebook.toml", "<<<<<<< a\n{0}=======\n{0}>>>>>>> b\n".format, 1, "merge conflict"),
        ("cells/a.py", "{0}<<<<<<< a\n{0}=======\n>>>>>>> b\n".format, 2, "merge conflict"),
    ],
)
def test_a_broken_file_is_reported_and_left_alone(open_tab, folder, file, spoil, line, message):
    notebook, socket = open_tab(CHAIN)
    good = (folder / file).read_text()
    rename_over(folder / file, spoil(good))
    on_disk = user_files(folder)
    [fault] = socket.expect("notebook_diagnostics")["diagnostics"]
    assert (fault["file"], fault["line"]) == (file, line) and message in fault["message"]
    assert {key: cell["source"] for key, cell in by_id(socket.sync()).items()} == CHAIN
    assert notebook.request("POST", "/cells", {}).is_client_error
    assert user_files(folder) == on_disk
    rename_over(folder / file, good)
    socket.expect("notebook_diagnostics", diagnostics=[])
    assert notebook.run("b")["stdout"] == "1\n"


def test_a_cell_listed_before_its_file_exists_arrives_with_the_file(open_tab, folder):
    _, socket = open_tab(CHAIN)
    edit_manifest(folder, '"b.py"', '"later/b.py"')
    socket.expect("notebook_diagnostics", lambda payload: payload["diagnostics"])
    (folder / "cells/later").mkdir()
    (folder / "cells/later/b.py").write_text("y = x")
    await_source(socket, "b", "y = x")


def test_an_unfinished_cell_is_shown_as_it_is(open_tab, folder):
    notebook, socket = open_tab(CHAIN)
    rename_over(folder / "cells/a.py", "x = (")
    await_source(socket, "a", "x = (")
    assert [d["code"] for d in notebook.cell("a")["annotation_diagnostics"]] == ["syntax_error"]
    assert (folder / "cells/a.py").read_text() == "x = ("


def test_a_new_file_is_offered_and_swap_files_are_not(open_tab, folder):
    notebook, socket = open_tab(CHAIN)
    manifest = notebook.toml_text
    for name in (".a.py.swp", "a.py~", "#a.py#", ".#a.py", "4913", "a.py.orig", "new one.py"):
        (folder / "cells" / name).write_text("z = 1")
    socket.expect("notebook_diagnostics", unlisted_files=["new one.py"])
    assert notebook.toml_text == manifest
    assert notebook.post("/cells", file="new one.py")["file"] == "new one.py"
    socket.expect("notebook_diagnostics", unlisted_files=[])


def test_our_own_write_after_a_reload_neither_conflicts_nor_echoes(open_tab, folder):
    _, socket = open_tab(CHAIN)
    rename_over(folder / "cells/a.py", "x = 2")
    base = by_id(await_source(socket, "a", "x = 2"))["a"]["source_hash"]
    socket.frames.clear()
    socket.send("cell_source_update", cell_id="a", source="x = 3", base_hash=base)
    socket.expect("dag_update")
    rename_over(folder / "cells/b.py", "print(-x)")  # An echo would come before this does.
    await_source(socket, "b", "print(-x)")
    assert [s for frame in socket.frames if (s := sources_in(frame))] == [{"b": "print(-x)"}]
    assert not socket.seen("error")


def test_a_bom_crlf_and_accents_behave_as_clean_files_do(open_tab, folder):
    def as_notepad(path, text):
        rename_over(path, "\ufeff" + text.replace("\n", "\r\n"))

    notebook, socket = open_tab({"é a": "année = 'été'\n", "b": "print(année)\n"})
    notebook.run("b")
    socket.catch_up()
    as_notepad(folder / "cells/é a.py", "année = 'été'\n")
    as_notepad(folder / "notebook.toml", f'name = "Déjà vu"\n{notebook.toml_text}')
    state = socket.expect("notebook_state", name="Déjà vu")
    assert [cell["status"] for cell in state["cells"]] == ["ready", "ready"]
    as_notepad(folder / "cells/é a.py", "année = 'hiver'\n")
    await_source(socket, "é a", "année = 'hiver'\n")
    assert notebook.run("b")["stdout"] == "hiver\n"
    notebook.put("/cells/é a", source="année = 1\n")
    assert (folder / "cells/é a.py").read_bytes() == "\ufeffannée = 1\r\n".encode()


def test_a_cell_saved_while_it_runs_does_not_end_ready(open_tab, folder, gate):
    _, socket = open_tab({"a": gate.source + "print(1)"})
    socket.send("cell_execute", cell_id="a")
    gate.await_entry()
    rename_over(folder / "cells/a.py", "print(2)")
    await_source(socket, "a", "print(2)")
    gate.release()
    socket.expect("run_finished")
    assert socket.sync()["cells"][0]["status"] == "idle"
    assert not socket.seen("cell_status", status="ready")


def test_a_replaced_cells_folder_is_still_watched(open_tab, folder):
    _, socket = open_tab(CHAIN)
    shutil.rmtree(folder / "cells")
    socket.expect("notebook_diagnostics", lambda payload: payload["diagnostics"])
    write_folder(folder.parent / "other", CHAIN | {"a": "x = 2"})
    (folder.parent / "other/cells").rename(folder / "cells")
    await_source(socket, "a", "x = 2")
    rename_over(folder / "cells/a.py", "x = 3")
    await_source(socket, "a", "x = 3")


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path} moved")])
def test_a_folder_that_goes_is_not_brought_back_and_may_return(open_tab, folder, remove):
    notebook, socket = open_tab({"a": "print(open('n.txt').read())"})
    (folder / "n.txt").write_text("old")
    notebook.run("a")
    remove(folder)
    socket.expect("notebook_diagnostics", lambda p: "no such folder" in str(p["diagnostics"]))
    assert notebook.request("PUT", "/cells/a", {"source": "1"}).is_client_error
    assert notebook.request("POST", "/cells/a/execute").is_client_error
    assert not folder.exists()
    write_folder(folder, {"a": "print(open('n.txt').read() + '!')"})
    (folder / "n.txt").write_text("new")
    socket.expect("notebook_diagnostics", diagnostics=[])
    assert notebook.run("a")["stdout"] == "new!\n"


@pytest.mark.parametrize(
    ("source", "file", "old"),
    [
        ("x = open('sales.csv').read()", "sales.csv", "1"),
        ("x = open('../data/sales.csv').read()", "../data/sales.csv", "1"),
        ("import helpers; x = helpers.y", "helpers.py", "y = 1"),
        ("import glob; x = glob.glob('data/**/*.csv', recursive=True)", "data/2020/new.csv", None),
        ("import os; x = os.listdir('data')", "data/new.csv", None),
    ],
)
def test_a_changed_file_makes_its_readers_stale(open_tab, folder, source, file, old):
    notebook, socket = open_tab({"a": source, "b": "print(x)", "c": "z = 1"})
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    if old:
        (folder / file).write_text(old)
    notebook.run("b"), notebook.run("c")
    socket.catch_up()
    (folder / file).write_text("y = 22")
    socket.expect("cell_status", cell_id="a", status="stale")
    assert [cell["status"] for cell in socket.sync()["cells"]] == ["stale", "stale", "ready"]


def test_an_edited_project_file_starts_a_job_and_is_never_written_over(open_tab, folder):
    notebook, socket = open_tab(CHAIN)
    rename_over(folder / "pyproject.toml", "[project]\nname = ")
    job = socket.expect("environment_job_finished")["environment_job"]
    assert (job["action"], job["status"]) == ("sync", "failed") and "pyproject.toml" in job["error"]
    assert (folder / "pyproject.toml").read_text() == "[project]\nname = "
    rename_over(folder / "pyproject.toml", '[project]\nname = "study"\nversion = "1"\n')
    assert socket.expect("environment_job_finished")["environment_job"]["status"] == "completed"
    eventually((folder / ".venv").is_dir, "the environment")
    assert len(notebook.get("/environment")["environment_job_history"]) == 2
