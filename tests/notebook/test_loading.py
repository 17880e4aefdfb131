import os
import time
from types import SimpleNamespace

import pytest

from strata.notebook.discovery import discover
from strata.notebook.document import load_notebook
from strata.notebook.errors import AlreadyExists, InvalidEdit, NotANotebook, NotebookError, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.scaffold import create_notebook
from tests.support.folders import contents, write_folder

CONFLICT = "<<<<<<< HEAD\nx = 1\n=======\nx = 2\n>>>>>>> theirs\n"
CELL_A = '[[cells]]\nid = "a"\nfile = "a.py"\n'


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "my nötebook", {"a": "x = 'é'\n", "b": "print(x)\n"})


def fault(folder):
    with pytest.raises(NotebookError) as caught:
        load_notebook(folder)
    return caught.value.file.name, caught.value.line, caught.value.message


def test_a_bom_and_crlf_change_nothing(folder):
    clean = load_notebook(folder)
    for name, raw in contents(folder).items():
        (folder / name).write_bytes(b"\xef\xbb\xbf" + raw.replace(b"\n", b"\r\n"))
    saved = load_notebook(folder)
    assert (saved.cells, saved.manifest) == (clean.cells, clean.manifest)


def test_values_as_people_type_them(folder):
    (folder / "notebook.toml").write_text(
        'notebook_id = 7\ncreated_at = "2026-01-02T03:04:05"\nenv = {\n PORT = 80, ON = true,\n}\n'
        'cells = [{id = 1, file = "./a.py", language = "Markdown"}, {id = 2, file = "b.py"}]'
    )
    notebook = load_notebook(folder)
    assert notebook.manifest.env == {"PORT": "80", "ON": "true"}
    assert notebook.manifest.created_at.tzinfo
    assert [(c.id, c.language) for c in notebook.cells] == [("1", "markdown"), ("2", "python")]
    assert notebook.storage.unlisted_files() == []


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ('name = "unfinished', 2, "invalid TOML"),
        ("\n\ntimeout = = 1\n", 4, "invalid TOML"),
        (f"\n{CONFLICT}", 3, "merge conflict"),
        (f"{CELL_A}\n# again\n{CELL_A}", 8, "duplicate cell id"),
        (CELL_A + CELL_A.replace('"a"', '"b"'), 7, "same file"),
        ('[[cells]]\nid = "a"\nfile = "gone.py"', 4, "cells/gone.py is missing"),
        ('[[cells]]\nid = "a"\nfile = "../notebook.toml"', 4, "outside"),
        ('[[cells]]\nid = "a"\nfile = "/etc/hostname"', 4, "outside"),
        (f'{CELL_A}[[cells]]\nid = "b"', 5, "file is missing"),
        (f'{CELL_A}language = "cobol"', 5, "language"),
        (f'{CELL_A}[[cells.mounts]]\nname = "m"\nuri = "x"\nmode = "append"', 8, "mode"),
        ('note = """\ntimeout = 1\n[[cells]]\n"""\ntimeout = -1', 6, "timeout"),
        ('cells = [\n{id = "a", file = "a.py"},\n# }\n{id = "a", file = "b.py"},\n]', 5, "duplic"),
        ("cells = 3", 2, "cells"),
        ('name =\u00a0"a"', 2, "no-break space"),
    ],
)
def test_a_bad_manifest_is_reported_with_its_line(folder, text, line, words):
    (folder / "notebook.toml").write_text(f'notebook_id = "x"\n{text}')
    file, found_line, message = fault(folder)
    assert (file, found_line) == ("notebook.toml", line)
    assert words in message


def test_a_bad_cell_file_is_reported_with_its_line(folder):
    (folder / "cells/b.py").write_bytes(b"x = 1\ny = '\xe9'")
    assert fault(folder)[:2] == ("b.py", 2)
    (folder / "cells/b.py").write_text(f"\n\n{CONFLICT}")
    assert fault(folder) == ("b.py", 3, "unresolved merge conflict")


def test_quoted_conflict_markers_are_only_text(tmp_path):
    cells = {"code": f'example = """\n{CONFLICT}"""', "prose": f"Like so:\n```\n{CONFLICT}```"}
    folder = write_folder(tmp_path, cells, entries={"prose": 'language = "markdown"\n'})
    assert [cell.source for cell in load_notebook(folder).cells] == list(cells.values())


@pytest.mark.parametrize("name", ["cells/a.py", "cells/a.test.py", "cells", "notebook.toml"])
def test_no_symlink_leads_outside(folder, tmp_path, name):
    other = write_folder(tmp_path / "other", {"a": "private", "a.test": "private", "b": ""})
    if (folder / name).exists():
        (folder / name).rename(tmp_path / "aside")
    (folder / name).symlink_to(other / name)
    assert "outside" in fault(folder)[2]


def test_a_pipe_or_a_huge_file_is_refused_at_once(folder):
    os.truncate(folder / "cells/a.py", MAX_FILE_BYTES + 1)
    with pytest.raises(TooLarge):
        load_notebook(folder)
    (folder / "cells/a.py").unlink()
    os.mkfifo(folder / "cells/a.py")
    assert "regular file" in fault(folder)[2]


def test_what_is_no_notebook(tmp_path):
    (tmp_path / "a.txt").touch()
    for name, words in (("", "no notebook.toml"), ("no", "no such"), ("a.txt", "an .ipynb")):
        with pytest.raises(NotANotebook, match=words):
            load_notebook(tmp_path / name)


def test_what_did_not_change_is_the_same_object(folder):
    first = load_notebook(folder)
    assert load_notebook(folder, first) is first
    (folder / "cells/b.py").write_text("print(x, x)")
    with (folder / "notebook.toml").open("a") as manifest:
        manifest.write("# a comment\n")
    second = load_notebook(folder, first)
    assert second.manifest is first.manifest
    assert second.cells[0] is first.cells[0]
    assert second.cells == first.with_source("b", "print(x, x)").cells


def test_an_old_file_is_read_again_though_its_size_and_time_are_kept(folder, monkeypatch):
    later = time.time_ns() + 60 * 10**9
    monkeypatch.setattr("strata_kernel.common.disk.time", SimpleNamespace(time_ns=lambda: later))
    first, path = load_notebook(folder), folder / "cells/b.py"
    before = path.stat()
    assert load_notebook(folder, first) is first
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Until the file system's clock ticks.
        path.write_text("print(y)\n")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_notebook(folder, first).cell("b").source == "print(y)\n"


def test_the_most_specific_setting_wins(tmp_path):
    top = 'worker = "n"\ntimeout = 1\nenv = {A = "n", B = "n", C = "n"}\n'
    entry = 'timeout = 2\nenv = {B = "c", C = "c"}\n'
    notebook = load_notebook(write_folder(tmp_path, {"a": "# @env C=a"}, top, {"a": entry}))
    settings = notebook.settings(notebook.cells[0])
    assert (settings.worker, settings.timeout) == ("n", 2)
    assert settings.env == {"A": "n", "B": "c", "C": "a"}


@pytest.mark.parametrize(
    ("choice", "active"),
    [
        ("", [True, False]),
        ('{group = "g", active = "two"}', [False, True]),
        ('{group = "g", active = "gone"}', [True, False]),
        ('{group = "g", active = "two", mode = "sweep"}', [True, True]),
    ],
)
def test_active_variants(tmp_path, choice, active):
    cells = {"a": "# @variant g one", "b": "# @variant g two"}
    notebook = load_notebook(write_folder(tmp_path, cells, f"variant_group = [{choice}]\n"))
    assert [cell.active for cell in notebook.cells] == active
    assert all(cell.active for cell in notebook.with_source("a", "no longer one").cells)


def test_editors_litter_is_not_offered_as_a_cell(folder):
    for name in ("new.py", "q.sql", ".a.py.swp", "a.py~", "#a.py#", "4913", "a.test.py"):
        (folder / "cells" / name).touch()
    assert load_notebook(folder).storage.unlisted_files() == ["new.py", "q.sql"]


def test_a_new_notebook_loads_and_overwrites_nothing(tmp_path):
    folder = create_notebook(tmp_path, " Café Sales ", "3.12", "me@example.com", starter_cell=True)
    notebook = load_notebook(folder)
    assert (folder.name, notebook.manifest.name) == ("café_sales", "Café Sales")
    assert (notebook.manifest.owner, len(notebook.cells)) == ("me@example.com", 1)
    assert '"==3.12.*"' in (folder / "pyproject.toml").read_text()
    before = contents(tmp_path)
    with pytest.raises(AlreadyExists):
        create_notebook(tmp_path, "café sales")
    for name, python in (("../up", None), ("a/b", None), (".", None), (" ", None), ("ok", "2.7")):
        with pytest.raises(InvalidEdit):
            create_notebook(tmp_path / "deeper", name, python)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == [folder.name]


def test_discovery(tmp_path):
    for hidden in ("old/inner", ".git/x", "node_modules/x", "1/2/3/4/5"):
        write_folder(tmp_path / hidden, {})
    write_folder(tmp_path / "old", {"a": ""})
    create_notebook(tmp_path / "1/2/3", "New")
    (write_folder(tmp_path / "broken", {}) / "notebook.toml").write_text("[")
    found = [(notebook.path.name, notebook.name) for notebook in discover(tmp_path)]
    assert found == [("new", "New"), ("old", "Untitled Notebook"), ("broken", None)]


def test_a_cell_has_the_tags_of_its_entry_and_of_its_annotations(tmp_path):
    (tmp_path / "cells").mkdir()
    (tmp_path / "cells/a.py").write_text(
        "# @raises-exception\n# @parameters\n# @skip-execution off"
    )
    entry = '[[cells]]\nid = "a"\nfile = "a.py"\ntags = ["ours", "parameters"]'
    (tmp_path / "notebook.toml").write_text(f'notebook_id = "n"\n{entry}')
    cell = load_notebook(tmp_path).cell("a")
    assert cell.tags == ("ours", "parameters", "raises-exception")
    assert cell.annotations.diagnostics == ()
