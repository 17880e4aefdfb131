"""Notebooks in a team's repository, beside its environment, its linter and its branches."""

import json
import subprocess
import sys
import tomllib
import venv

import nbformat
import pytest

from strata.notebook.discovery import discover
from tests.support.editors import git
from tests.support.folders import write_folder
from tests.support.packages import make_environment, write_wheel

ANALYSIS = {
    "a": "import json\nimport os.path as p",
    "b": "# Load the café's sales\nrows = json.loads('[1, 2]')",
    "c": "def total():\n    return sum(rows)\n\n\ntotal();",
    "d": "rows = rows == None",
}


def write_ipynb(path, cells, kernel="python3"):
    made = [nbformat.v4.new_code_cell(source, id=name) for name, source in cells.items()]
    spec = {"name": kernel, "display_name": kernel, "language": "python"}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": spec}), path)
    return path


def printed(strata, path, **variables):
    cells = strata("run", path, "--format", "json", **variables).json["cells"]
    return "".join(cell.get("stdout", "") for cell in cells)


def entries(folder):
    return tomllib.loads((folder / "notebook.toml").read_text())["cells"]


@pytest.mark.parametrize("kernel", ["python3", "a-colleagues-kernel"])
def test_the_projects_environment_is_used(strata, tmp_path, kernel):
    venv.create(tmp_path / ".venv", symlinks=True)
    (tmp_path / ".git").mkdir()
    site = next(tmp_path.glob(".venv/lib/*/site-packages"))
    (site / "ours.pth").write_text(str(tmp_path / "src"))
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "ours.py").write_text("ANSWER = 42")
    cells = {"show": "import ours\nprint(ours.ANSWER)"}
    assert printed(strata, write_ipynb(tmp_path / "notebooks/a.ipynb", cells, kernel)) == "42\n"


def test_the_kernelspec_that_a_file_names_comes_before_the_project(strata, tmp_path):
    make_environment(tmp_path / ".venv")
    argv = [str(make_environment(tmp_path / "lab")), "-m", "ipykernel_launcher"]
    (spec := tmp_path / "kernels" / "lab" / "kernel.json").parent.mkdir(parents=True)
    spec.write_text(json.dumps({"argv": argv, "env": {"WHERE": "there"}}))
    cells = {"a": "import os, sys\nprint(sys.prefix, os.environ['WHERE'])"}
    path = write_ipynb(tmp_path / "a.ipynb", cells, "lab")
    strata.env["JUPYTER_PATH"] = str(tmp_path)
    assert printed(strata, path) == f"{tmp_path / 'lab'} there\n"
    assert strata("status", path).json["python"]["source"] == "kernelspec"


def test_a_script_runs_with_the_dependencies_that_it_declares(strata, tmp_path):
    for name in ("alpha", "beta"):
        write_wheel(tmp_path / "wheels", name)
    strata.env["UV_FIND_LINKS"] = str(tmp_path / "wheels")
    text = '# /// script\n# dependencies = ["alpha"]\n# ///\n\n'
    text += "# %%\nimport alpha\nprint(alpha.ANSWER)\n"
    (script := tmp_path / "sales.py").write_text(text)
    assert (printed(strata, script), script.read_text()) == ("42\n", text)
    strata("dep", "add", script, "beta")
    script.write_text(script.read_text() + "\n# %%\nimport beta\n")
    cells = strata("run", script, "--format", "json").json["cells"]
    assert [cell["cache_hit"] for cell in cells[-2:]] == [True, False]
    assert {path.name for path in tmp_path.iterdir()} == {".strata", "sales.py", "wheels"}


def ruff_fix(folder):
    """The rules that are still broken afterwards, as (file name, code)."""
    command = [sys.executable, "-m", "ruff", "check", "--fix", "--no-cache", "--output-format=json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return {(each["filename"].rpartition("/")[2], each["code"]) for each in json.loads(done.stdout)}


@pytest.mark.parametrize("team_file", ["pyproject.toml", "ruff.toml", None])
def test_ruff_harms_no_imported_cell_and_keeps_the_teams_rules(strata, tmp_path, team_file):
    (tmp_path / ".git").mkdir()
    if team_file:
        table = "tool.ruff.lint" if team_file == "pyproject.toml" else "lint"
        (tmp_path / team_file).write_text(f'[{table}]\nselect = ["F", "E7", "B", "C401"]\n')
    strata("import", write_ipynb(tmp_path / "sales.ipynb", ANALYSIS))
    (tmp_path / "sales.ipynb").unlink()
    cells = tmp_path / "sales" / "cells"
    names = [entry["file"] for entry in entries(cells.parent)]
    assert names == ["imports.py", "load_the_cafe_s_sales.py", "total.py", "rows.py"]
    (tmp_path / "sales" / "helpers.py").write_text("print(missing)\n")
    (cells / "rows.py").write_text("rows = set(n for n in rows)\n")
    broken = ruff_fix(tmp_path)
    assert {each for each in broken if each[1].startswith("F")} == {("helpers.py", "F821")}
    assert not team_file or ("rows.py", "C401") in broken
    assert (cells / "imports.py").read_text().count("import ") == 2
    assert (cells / "total.py").read_text().rstrip().endswith(";")


def test_tidy_brings_an_older_folder_up_to_date(strata, tmp_path):
    cells = {
        "0a1b2c3d": "# @name Load data\nimport json",
        "mine": "# @name Mine\nprint(json.__name__)",
    }
    folder = write_folder(tmp_path / "study", cells)
    assert printed(strata, folder) == "json\n"
    strata("tidy", folder)
    assert [entry["file"] for entry in entries(folder)] == ["0a1b2c3d_load_data.py", "mine.py"]
    assert not any(code.startswith("F") for _, code in ruff_fix(folder))
    assert printed(strata, folder) == "json\n"

    (config := folder / "cells" / ".ruff.toml").write_text("line-length = 70\n")
    added = strata("cell", "add", folder, "-c", "# @name Ünits/../sold\n1").json
    assert added["file"] == f"{added['id']}_units_sold.py"
    assert config.read_text() == "line-length = 70\n"


@pytest.mark.parametrize(
    ("left", "right", "author"), [("a", "d", []), ("d", "d", []), ("a", "a", ["--author", "ada"])]
)
def test_two_branches_that_each_add_cells_can_be_merged(strata, tmp_path, left, right, author):
    folder = write_folder(tmp_path / "study", ANALYSIS)
    git(tmp_path, "init", "-b", "main")
    git(tmp_path, "add", "study")
    git(tmp_path, "commit", "-m", "Start")
    added = set()
    for branch, after, count in (("left", left, 1), ("right", right, 2)):
        git(tmp_path, "checkout", "-b", branch, "main")
        for _ in range(count):
            added.add(
                strata("cell", "add", folder, "-c", "1", "--after", after, *author).json["id"]
            )
        git(tmp_path, "add", "study/notebook.toml", "study/cells")
        git(tmp_path, "commit", "-m", branch)
    assert (folder / "cells" / ".ruff.toml").exists()
    assert discover(tmp_path)[0].updated_at.year > 2020
    if left != right:
        git(tmp_path, "merge", "--no-edit", "left")
    else:
        assert b"CONFLICT" in git(tmp_path, "merge", "left", check=False).stdout
        lines = (folder / "notebook.toml").read_text().splitlines(keepends=True)
        both = (line for line in lines if not line.startswith(("<<<<<<<", "=======", ">>>>>>>")))
        (folder / "notebook.toml").write_text("".join(both))
    assert {entry["id"] for entry in entries(folder)} == {*ANALYSIS, *added}
    assert all("order" in entry for entry in entries(folder))
    assert strata("validate", folder, "--format", "json").json["valid"]
