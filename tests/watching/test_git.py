"""Real git changes a notebook that is open."""

import pytest

from tests.support.editors import await_source, git, kept, sources_in
from tests.support.folders import write_folder
from tests.support.server import by_id

MANY = {f"c{n}": f"v{n} = {n}\n" for n in range(30)}


def commit(folder, **sources):
    for cell_id, source in sources.items():
        (folder / f"cells/{cell_id}.py").write_text(source)
    git(folder, "add", "notebook.toml", "cells")
    git(folder, "commit", "-m", "Change")


@pytest.fixture
def repository(folder):
    write_folder(folder, MANY)
    git(folder.parent, "init", "-b", "main")
    commit(folder)
    git(folder, "checkout", "-b", "other")
    return folder


def reconciliations(socket):
    socket.catch_up()
    return [sources for frame in socket.frames if (sources := sources_in(frame))]


def test_a_checkout_that_replaces_every_file_is_taken_up_once(open_tab, repository):
    git(repository, "rm", "-r", "notebook.toml", "cells")
    renamed = {f"new_{key}": source for key, source in MANY.items()}
    commit(write_folder(repository, renamed))
    git(repository, "checkout", "main")
    notebook, socket = open_tab()
    socket.frames.clear()
    git(repository.parent, "checkout", "other")
    await_source(socket, "new_c0", MANY["c0"])
    assert reconciliations(socket) == [renamed]
    assert not socket.seen("notebook_diagnostics")
    assert kept(notebook, "c7") == [MANY["c7"]]
    (repository / "cells/new_c0.py").write_text("after = 1")
    await_source(socket, "new_c0", "after = 1")


def test_a_rebase_is_taken_up_once_it_has_ended(open_tab, repository):
    for step in range(5):
        commit(repository, c1=f"mine = {step}\n")
    git(repository, "checkout", "main")
    commit(repository, c2="theirs = 1\n")
    git(repository, "checkout", "other")
    _, socket = open_tab()
    socket.frames.clear()
    git(repository, "rebase", "main")
    await_source(socket, "c2", "theirs = 1\n")
    assert reconciliations(socket) == [{"c2": "theirs = 1\n"}]


def test_a_rebase_that_stops_is_reported_until_it_is_resolved(open_tab, repository):
    commit(repository, c1="mine = 1\n")
    git(repository, "checkout", "main")
    commit(repository, c1="theirs = 1\n")
    git(repository, "checkout", "other")
    notebook, socket = open_tab()
    assert git(repository, "rebase", "main", check=False).returncode
    [fault] = socket.expect("notebook_diagnostics")["diagnostics"]
    assert (fault["file"], fault["line"]) == ("cells/c1.py", 1)
    assert notebook.request("PUT", "/cells/c1", {"source": "typed"}).is_client_error
    assert (repository / "cells/c1.py").read_text().startswith("<<<<<<<")
    (repository / "cells/c1.py").write_text("both = 1\n")
    await_source(socket, "c1", "both = 1\n")
    socket.expect("notebook_diagnostics", diagnostics=[])


def test_typing_survives_a_checkout_and_the_user_picks_when_both_touch_a_cell(open_tab, repository):
    commit(repository, c1="from_git = 1\n", c2="from_git = 2\n")
    git(repository, "checkout", "main")
    notebook, socket = open_tab()
    seen = by_id(notebook.opened)
    notebook.put("/cells/c0", source="typed = 0", base_hash=seen["c0"]["source_hash"])
    git(repository, "checkout", "other")
    edit = {"cell_id": "c1", "source": "typed = 1"}
    socket.send("cell_source_update", **edit, base_hash=seen["c1"]["source_hash"])
    conflict = socket.expect("error", code="cell_conflict", source="from_git = 1\n")
    socket.send("cell_source_update", **edit, base_hash=conflict["source_hash"])
    sources = [cell["source"] for cell in socket.sync()["cells"][:3]]
    assert sources == ["typed = 0", "typed = 1", "from_git = 2\n"]
    assert sorted(kept(notebook, "c1")) == ["from_git = 1\n", "typed = 1", MANY["c1"]]
