import functools

import pytest

from tests.support.folders import write_folder
from tests.support.packages import write_wheel
from tests.support.server import PATIENCE

CELLS = {"a": "x = 6\n", "b": "print(x * 7)\n{'n': x}\n"}


@pytest.fixture(params=["folder", "server"])
def notebook(request, tmp_path):
    """A notebook's folder, and the arguments that name it."""
    if request.param == "folder":
        return write_folder(tmp_path / "nb", CELLS), ["nb"]
    server = request.getfixturevalue("start_server")()
    folder = write_folder(server.storage / "nb", CELLS)
    return folder, ["--server", server.url, "--session", server.open(folder).opened["session_id"]]


def test_a_folder_and_a_server_answer_alike(strata, notebook, tmp_path):
    folder, where = notebook

    def cell(command, *arguments, **options):
        return strata("cell", command, *where, *arguments, "--author", "ann", **options).json

    added = cell("add", "-c", "y = x + 1\nprint(y)", "--after", "a", "--run")
    assert (added["status"], added["created_by"], added["upstream_ids"]) == ("ready", "ann", ["a"])
    assert (added["run"]["status"], added["run"]["stdout"]) == ("ok", "7\n")
    assert cell("show", "--var", "y")["defined_in"] == added["id"]

    (folder / "cells/mine.py").write_text("1 / 0")
    assert cell("add", "--file", folder / "cells/mine.py")["id"] == "mine"
    assert "ZeroDivisionError" in cell("run", "mine", status=1)["error"]
    assert [c["id"] for c in cell("mv", "mine", "--to", "1")] == ["a", "mine", added["id"], "b"]

    assert cell("edit", "a", "--file", "-", stdin="x = 1\r\n")["source"] == "x = 1\n"
    assert cell("annotate", "a", "--set", "name=Seed")["name"] == "Seed"
    assert cell("run", "b")["stdout"] == "7\n"
    saved = cell("output", "b", "--out", "value.json")
    assert (saved["index"], (tmp_path / "value.json").read_text()) == (0, '{"n": 1}')

    assert cell("rm", "a") == {"removed": "a"}
    assert "a" in cell("show", "a", status=1)["error"]
    oldest = strata("history", "list", *where, "a").json[-1]
    restored = strata("history", "restore", *where, oldest["id"], "--author", "ann").json
    assert restored["source"] == CELLS["a"]
    status = strata("status", *where).json
    assert (status["notebook_id"], len(status["cells"])) == ("test", 4)
    assert strata("dag", *where).json["error"] is None


def test_cancelling_a_servers_run(strata, start_server, gate):
    server = start_server()
    session = server.open(write_folder(server.storage / "nb", {"a": gate.source}))
    where = ["--server", server.url, "--session", session.opened["session_id"], "a"]
    with strata.start("cell", "run", *where) as running:
        gate.await_entry()
        assert strata("cell", "cancel", *where).json["cancelled"]
        assert "cancelled" in running.communicate(timeout=PATIENCE)[0]
    strata("cell", "cancel", *where, status=1)
    server.stop()
    assert "cannot reach" in strata("cell", "show", *where, status=2).err


@pytest.mark.parametrize(
    "arguments",
    [
        "cell rm",
        "cell rm nb a b",
        "cell list --server x",
        "run --timeout 0",
        "cell show nb",
        "nope",
    ],
)
def test_bad_usage(strata, arguments):
    assert "error: " in strata(*arguments.split(), status=2).err


def test_new_and_dependencies(strata, tmp_path):
    # With no index, this stands in for what a new notebook depends on.
    links = write_wheel(tmp_path / "wheels", "pyarrow").parent
    strata = functools.partial(strata, UV_FIND_LINKS=str(links))
    made = strata("new", "My Study", "--no-env", "--project-mount", "--format", "json").json
    assert made["notebook_dir"] == str(tmp_path / "my_study")
    manifest = (tmp_path / "my_study/notebook.toml").read_text()
    assert f'name = "project"\nuri = "{tmp_path.as_uri()}"' in manifest
    assert "no environment" in strata("run", "my_study", "--no-sync", status=2).err
    assert strata("new", "my study", "--format", "json").json["environment_initialized"]
    assert (tmp_path / "my_study/notebook.toml").read_text() == manifest

    package = f"tiny @ {write_wheel(tmp_path / 'wheels', 'tiny').as_uri()}"
    assert strata("dep", "add", "my_study", package).json["lockfile_changed"]
    assert strata("dep", "rm", "my_study", "tiny").json["success"]
    assert strata("dep", "add", "my_study", "not a package", status=1).json["error"]


def test_api_keys(strata, tmp_path):
    folder = {"STRATA_ARTIFACT_DIR": str(tmp_path / "keys")}
    key = strata("apikey", "create", "ann", "--scope", "notebook:read", **folder).out.strip()
    (record,) = strata("apikey", "list", "--artifact-dir", "keys", "--format", "json").json
    assert key.startswith(f"strata_{record['key_id']}_")
    assert (record["scopes"], record["active"]) == (["notebook:read"], True)
    strata("apikey", "revoke", record["key_id"], **folder)
    strata("apikey", "revoke", record["key_id"], status=1, **folder)
    assert "revoked" in strata("apikey", "list", **folder).out
    strata("apikey", "create", "ann", "--scope", "root", status=2, **folder)
    strata("apikey", "create", "bob", HOME=str(tmp_path))
    assert "bob" in strata("apikey", "list", "--artifact-dir", ".strata/artifacts").out


def test_the_user_is_told_of_a_blanked_secret_and_history_outlives_a_lost_file(strata, tmp_path):
    folder = write_folder(tmp_path / "nb", CELLS, 'env = {API_KEY = "hunter2"}\n')
    assert strata("cell", "edit", "nb", "a", "--file", "-", stdin="x = 1").err == ""
    assert "blanked API_KEY" in strata("cell", "rm", "nb", "b").err
    (folder / "cells/a.py").unlink()
    assert [version["source"] for version in strata("history", "list", "nb", "a").json] == [
        CELLS["a"]
    ]
