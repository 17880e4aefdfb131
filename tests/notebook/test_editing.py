import random
import re
import subprocess
import sys
import tomllib

import pytest

from strata.notebook import decoding, locking, structure
from strata.notebook.document import load_notebook
from strata.notebook.editor import NotebookEditor
from strata.notebook.errors import AlreadyExists, InvalidEdit, NotebookError, SourceConflict
from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.notebook.ordering import assign_orders
from strata.notebook.runtime_state import RuntimeState
from strata.notebook.sources import SourceHistory
from tests.support.folders import contents, write_folder

TOP = '''# top 1
notebook_id = "test"  # top 2
updated_at = 2020-01-01T00:00:00Z
note = """
[[cells]]
# in a string"""
grid = [
  [1.5, nan],
]
'''
HEADERS = f"""{TOP}
# above env
[env]
STAGE = "dev"

# above lab
[lab]
flags = [1, 2]  # beside flags

# above a
[[cells]]
id = "a"
file = "a.py"
order = 100
colour = "red"

  [cells.env]
  ONLY = "here"

# above b
[[cells]]
id = "b"
file = "b.py"
order = 200
# above c
[[cells]]
id = "c"
file = "c.py"
order = 300
# last"""
INLINE = f"""{TOP}# above env
env = {{ STAGE = "dev" }}
# above lab
lab.flags = [1, 2]  # beside flags
cells = [
    # above a
    {{ id = "a", file = "a.py", order = 100, colour = "red", env = {{ ONLY = "here" }} }},
    # above b
    {{ id = "b", file = "b.py", order = 200 }},
    # above c
    {{ id = "c", file = "c.py", order = 300 }},
    # last
]
"""


class Folder:
    def __init__(self, path):
        self.path = path
        self.manifest = path / "notebook.toml"
        self.history = SourceHistory(path)
        self.edit = NotebookEditor(path, self.history.keep)

    @property
    def notebook(self):
        return load_notebook(self.path)

    @property
    def ids(self):
        return [cell.id for cell in self.notebook.cells]

    @property
    def text(self):
        return self.manifest.read_text("utf-8-sig")

    @property
    def toml(self):
        return tomllib.loads(self.text)


@pytest.fixture
def make(tmp_path):
    def make(top="", entries=None, **cells):
        cells = cells or {"a": "x = 1\n", "b": "y = 2\n", "c": "z = 3\n"}
        return Folder(write_folder(tmp_path / "my notebook", cells, top, entries))

    return make


@pytest.fixture(params=[HEADERS, INLINE], ids=["headers", "inline"])
def by_hand(request, make):
    folder = make()
    folder.manifest.write_text(request.param)
    return folder


def remove(editor, notebook, cell_id):
    editor.apply(notebook, structure.delete(notebook, cell_id))


def changed_lines(before, after):
    return [line for line in after.splitlines() if line not in before.splitlines()]


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_keep_what_was_written_by_hand(by_hand, seed):
    folder, rng = by_hand, random.Random(seed)
    comments = re.findall("# .*", folder.text)
    folder.manifest.write_bytes(decoding.TextStyle(True, "\r\n").encode(folder.text))
    folder.manifest.chmod(0o640)
    expected = folder.ids
    for _ in range(30):
        names = rng.sample("pqr", rng.randint(0, 3))
        options = rng.choice([{}, {"anon": True}, {"deep": {"er": [{"x": 1}]}}])
        match rng.randrange(8):
            case 0 | 1:
                after = rng.choice([None, *expected])
                position = expected.index(after) + 1 if after else len(expected)
                expected.insert(position, folder.edit.add_cell(after=after).cell_id)
            case 2 if expected:
                remove(folder.edit, folder.notebook, expected.pop(rng.randrange(len(expected))))
            case 3:
                rng.shuffle(expected)
                folder.edit.reorder(expected)
            case 4:
                folder.edit.settings.set_env(env := dict.fromkeys(names, 'a "b"\\'))
                assert folder.notebook.manifest.env == env
            case 5:
                mounts = [MountSpec(name=name, uri="s3://b", options=options) for name in names]
                folder.edit.settings.set_mounts(mounts)
                assert folder.notebook.manifest.mounts == mounts
            case 6:
                workers = [WorkerSpec(name=name, config=options) for name in names]
                folder.edit.settings.set_workers(workers)
                assert folder.notebook.manifest.workers == workers
            case 7:
                specs = [ConnectionSpec(name=n, driver="sqlite", options=options) for n in names]
                folder.edit.settings.set_connections(specs)
                assert all(folder.notebook.manifest.connection(s.name) == s for s in specs)
                assert len(folder.notebook.manifest.connections) == len(specs)
        assert folder.ids == expected
    raw = folder.manifest.read_bytes()
    assert raw.startswith(b"\xef\xbb\xbf")
    assert raw.count(b"\n") == raw.count(b"\r\n")
    assert folder.manifest.stat().st_mode & 0o777 == 0o640
    assert re.findall("# .*", folder.text) == comments
    assert folder.toml["lab"] == {"flags": [1, 2]}
    assert folder.notebook.storage.unlisted_files() == []


def test_a_move_changes_one_line_and_the_time(by_hand):
    before = by_hand.text
    by_hand.edit.reorder(["a", "nobody", "c"])
    assert by_hand.ids == ["a", "c", "b"]
    stamp, order = changed_lines(before, by_hand.text)
    assert stamp.startswith("updated_at")
    assert "order" in order
    assert by_hand.toml["cells"][0]["colour"] == "red"


def test_a_comment_stays_above_its_cell(by_hand):
    by_hand.edit.add_cell(after="a")
    remove(by_hand.edit, by_hand.notebook, "a")
    assert re.search(r'# above b\s+(\[\[cells\]\]\n|\{ )id = "b"', by_hand.text)


def test_an_edit_that_changes_nothing_leaves_the_file_alone(make):
    top = 'timeout = 45\nenv = {PORT = 80}\nmounts = [{name = "m", uri = "u", mode = "ro"}]\n'
    folder = make(top + 'workers = []\nconnections.typo = {drivr = "x"}\n')
    before = folder.text
    saves = [
        folder.edit.settings.set_timeout(45.0),
        folder.edit.settings.set_env({"PORT": "80"}),
        folder.edit.settings.set_mounts([MountSpec(name="m", uri="u")]),
        folder.edit.settings.set_workers([]),
        folder.edit.settings.set_connections([]),
        folder.edit.settings.set_optional("run_on_save", False),
        folder.edit.set_language("a", "python"),
        folder.edit.reorder(["a"]),
    ]
    assert not any(saved.changed for saved in saves)
    assert folder.text == before


def test_cells_without_an_order_can_be_added_between(make):
    folder = make()
    folder.manifest.write_text(re.sub(r"order = \d+\n", "", folder.text))
    second = folder.edit.add_cell(before="b").cell_id
    first = folder.edit.add_cell(before="a").cell_id
    assert folder.ids == [first, "a", second, "b", "c"]


def test_orders_never_run_out_of_room():
    orders = [1, 2]
    for _ in range(200):
        orders = assign_orders([orders[0], None, *orders[1:]])
        assert orders == sorted(set(orders))
    assert len(orders) == 202


def test_a_table_spread_over_dotted_keys_and_headers(make):
    folder = make('connections.one.driver = "sqlite"\n[connections.two]\ndriver = "sqlite"\n')
    specs = [ConnectionSpec(name=name, driver="duckdb") for name in ("one", "two")]
    folder.edit.settings.set_connections(specs)
    assert folder.notebook.manifest.connections == specs


def test_secrets_are_blanked_and_handed_back(make):
    top = '[secret_manager]\nprovider = "p"\ntoken = "hunter1"\n'
    folder = make(top, {"a": 'env = {api_key = "hunter2", STAGE = "dev"}\n'})
    saved = folder.edit.settings.set_env({"TOKEN": "hunter3", "EMPTY": ""})
    assert [(b.name, b.value, b.cell_id) for b in saved.blanked] == [
        ("TOKEN", "hunter3", None),
        ("api_key", "hunter2", "a"),
    ]
    assert "hunter" not in folder.text + repr(saved)
    assert "env" not in folder.toml
    assert folder.toml["cells"][0]["env"] == {"api_key": "", "STAGE": "dev"}
    assert not folder.edit.settings.set_env({"TOKEN": "another"}).changed


def test_malformed_blocks_are_kept_until_replaced(make):
    folder = make('[connections.typo]\npath = "precious.db"  # mine\n[[workers]]\nname = "a b"\n')
    before = folder.notebook.manifest
    folder.edit.settings.set_timeout(1)
    folder.edit.settings.set_connections(
        [ConnectionSpec(name="db", driver="sqlite", auth={"p": "hunter2"})]
    )
    after = folder.notebook.manifest
    assert after.malformed_connections == before.malformed_connections != []
    assert after.malformed_workers == before.malformed_workers != []
    assert folder.toml["malformed_connection"][0]["body"] == {"path": "precious.db"}
    assert "# mine" in folder.text
    assert "hunter2" not in folder.text
    folder.edit.settings.set_connections([ConnectionSpec(name="typo", driver="sqlite")])
    assert folder.notebook.manifest.malformed_connections == []


def test_an_invalid_manifest_is_never_written_over(make):
    folder = make()
    notebook = folder.notebook
    folder.manifest.write_text(folder.text + "[[cel")
    before = contents(folder.path)
    for edit in (
        folder.edit.add_cell,
        lambda: folder.edit.settings.set_name("n"),
        lambda: remove(folder.edit, notebook, "a"),
    ):
        with pytest.raises(NotebookError, match="invalid TOML"):
            edit()
    assert contents(folder.path) == before


def test_bad_values_change_nothing(make):
    folder = make()
    edit, cell, before = folder.edit, folder.notebook.cell("a"), contents(folder.path)
    for attempt in (
        lambda: edit.settings.set_timeout(-1),
        lambda: edit.settings.set_name("a/b"),
        lambda: edit.settings.set_env({"A": "\ud800"}),
        lambda: edit.settings.set_workers([WorkerSpec(name="local")]),
        lambda: edit.settings.set_mounts([MountSpec(name="m", uri="u")] * 2),
        lambda: edit.add_cell(after="nobody"),
        lambda: edit.add_cell(language="cobol"),
        lambda: edit.add_cell(author="\ud800"),
        lambda: edit.add_cell(file="../notebook.toml"),
        lambda: edit.add_cell(file="absent.py"),
        lambda: edit.write_source(cell, "\ud800"),
        lambda: edit.write_source(cell, "x" * 1_000_001),
        lambda: edit.write_source(cell, "<<<<<<< a\n=======\n>>>>>>> b\n"),
    ):
        with pytest.raises(InvalidEdit):
            attempt()
    assert contents(folder.path) == before


def test_processes_adding_cells_at_once_lose_none(make):
    folder = make()
    script = (
        "import sys; from strata.notebook.editor import NotebookEditor as E\n"
        "for _ in range(15): E(sys.argv[1], print).add_cell()"
    )
    workers = [subprocess.Popen([sys.executable, "-c", script, folder.path]) for _ in range(3)]
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    assert len(folder.ids) == 48


def test_a_lock_that_is_never_released_is_an_error_and_not_a_hang(make):
    folder = make()
    with locking.locked(folder.path), pytest.raises(NotebookError, match="holds"):
        folder.edit.write_source(folder.notebook.cell("a"), "new")
    assert folder.edit.write_source(folder.notebook.cell("a"), "new")


def test_adopting_a_file_leaves_it_as_it_is(make):
    folder = make()
    (folder.path / "cells/top-orders.sql").write_bytes(b"SELECT 1\r\n")
    cell_id = folder.edit.add_cell(file="top-orders.sql").cell_id
    cell = folder.notebook.cell(cell_id)
    assert (cell.id, cell.language, cell.source) == ("top-orders", "sql", "SELECT 1\n")
    assert (folder.path / "cells/top-orders.sql").read_bytes() == b"SELECT 1\r\n"
    with pytest.raises(AlreadyExists):
        folder.edit.add_cell(file="./top-orders.sql")


def test_a_new_language_brings_its_extension(make):
    folder = make()
    folder.edit.set_language("a", "markdown")
    cell = folder.notebook.cell("a")
    assert (cell.file, cell.source, folder.notebook.storage.unlisted_files()) == (
        "a.md",
        "x = 1\n",
        [],
    )


def test_variants_are_copied_and_the_pointer_follows_deletions(make):
    folder = make(entries={"a": "timeout = 9\n"}, a="# @variant g one\nx = 1", b="print(x)")
    copy = folder.edit.add_variant(folder.notebook, "g").cell_id
    folder.edit.set_variant("g", "one")
    second = folder.edit.add_variant(folder.notebook, "g").cell_id
    assert folder.ids == ["a", copy, second, "b"]
    assert folder.notebook.cell(second).source == "# @variant g one_copy2\nx = 1"
    assert folder.notebook.cell(second).entry.timeout == 9
    remove(folder.edit, folder.notebook, second)
    assert folder.toml["variant_group"] == [{"group": "g", "active": "one"}]
    for cell_id in ("a", copy):
        remove(folder.edit, folder.notebook, cell_id)
    assert "variant_group" not in folder.toml


def test_a_source_keeps_its_files_style_and_leaves_the_manifest_alone(make):
    folder = make()
    path, before = folder.path / "cells/a.py", folder.text
    path.write_bytes(b"\xef\xbb\xbfold\r\n")
    path.chmod(0o750)
    assert folder.edit.write_source(folder.notebook.cell("a"), "é\nnew\n")
    assert path.read_bytes() == "\ufeffé\r\nnew\r\n".encode()
    assert (path.stat().st_mode & 0o777, folder.text) == (0o750, before)
    assert not folder.edit.write_source(folder.notebook.cell("a"), "é\r\nnew\r\n")


def test_an_edit_from_a_stale_base_is_a_conflict(make):
    folder = make()
    cell = folder.notebook.cell("a")
    (folder.path / "cells/a.py").write_text("theirs")
    with pytest.raises(SourceConflict) as conflict:
        folder.edit.write_source(cell, "mine", cell.source_hash)
    assert conflict.value.source == folder.notebook.cell("a").source == "theirs"


def test_whatever_is_overwritten_or_deleted_can_be_had_back(make):
    folder = make()
    folder.edit.write_source(folder.notebook.cell("a"), "second")
    cell = folder.notebook.cell("a")
    (folder.path / "cells/a.py").write_text("from vim")
    folder.edit.write_source(cell, "third")
    folder.edit.write_tests(cell, "def test(): ...")
    remove(folder.edit, folder.notebook, "a")
    versions = folder.history.versions("a")
    assert [(v.file, v.source, v.reason) for v in reversed(versions)] == [
        ("a.py", "x = 1\n", "edit"),
        ("a.py", "second", "reload"),
        ("a.py", "from vim", "external"),
        ("a.py", "third", "delete"),
        ("a.test.py", "def test(): ...", "delete"),
    ]
    assert folder.history.get(versions[2].id) == versions[2]
    assert sorted(contents(folder.path / "cells")) == ["b.py", "c.py"]


def test_a_save_that_lands_in_the_middle_of_ours_is_kept(make):
    folder = make()

    def keep_then_save(*version):
        folder.history.keep(*version)
        if version[-1] == "edit":
            (folder.path / "theirs").write_text("just saved")
            (folder.path / "theirs").replace(folder.path / "cells/a.py")

    NotebookEditor(folder.path, keep_then_save).write_source(folder.notebook.cell("a"), "mine")
    assert [version.source for version in folder.history.versions()] == ["just saved", "x = 1\n"]


def test_history_is_bounded_and_keeps_the_newest(make):
    folder = make()
    history = SourceHistory(folder.path, log_bytes=2_000, total_bytes=10_000)
    for number in range(1_000):
        history.keep(str(number // 50), "f.py", str(number), "edit")
    assert sum(map(len, contents(folder.path / ".strata").values())) < 15_000
    assert [version.source for version in history.versions(limit=3)] == ["999", "998", "997"]


def test_structural_and_runtime_writers_stay_apart(make):
    folder = make()
    editor = NotebookEditor(folder.path, lambda *version: None)
    editor.write_source(folder.notebook.cell("a"), "new")
    added = editor.add_cell("x").cell_id
    remove(editor, folder.notebook, added)
    assert not (folder.path / ".strata").exists()

    before, state = folder.text, RuntimeState(folder.path)
    state.update(a=1)
    RuntimeState(folder.path).update(b=2)
    assert (state.read(), folder.text) == ({"a": 1, "b": 2}, before)

    cell = folder.notebook.cell("b")
    (folder.path / "cells/b.py").unlink()
    (folder.path / "cells/b.py").symlink_to("../.strata/runtime.json")
    with pytest.raises(NotebookError, match=r"into \.strata"):
        editor.write_source(cell, "new")
    (folder.path / ".strata/runtime.json").unlink()
    (folder.path / ".strata/runtime.json").symlink_to("../notebook.toml")
    with pytest.raises(NotebookError, match=r"outside \.strata"):
        state.update(a=2)
    assert folder.text == before
