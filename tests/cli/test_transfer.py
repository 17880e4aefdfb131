import functools
import json
import zipfile

import nbformat
import pytest

from tests.support.folders import contents, write_folder


def test_a_notebook_goes_in_runs_beside_its_data_and_comes_out(strata, tmp_path):
    sources = ["import helper\nn = helper.double(int(open('n.txt').read()))", "n", "1 / 0"]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "Café study.ipynb")
    (tmp_path / "n.txt").write_text("21")
    (tmp_path / "helper.py").write_text("def double(n): return 2 * n")
    assert "Dependencies: none" in strata("import", "Café study.ipynb").out
    assert "--out" in strata("import", "Café study.ipynb", status=2).err
    (tmp_path / "Café study/pyproject.toml").unlink()  # Run here, with nothing to install.
    strata("run", "Café study", status=1)

    assert "--force" in strata("export", "Café study", "--out", "Café study.ipynb", status=2).err
    strata("export", "Café study", "--out", "back.ipynb")
    back = json.loads((tmp_path / "back.ipynb").read_text())
    nbformat.validate(back)
    assert ["".join(cell["source"]) for cell in back["cells"]] == sources
    assert back["cells"][1]["outputs"][0]["data"] == {"text/plain": ["42"]}
    assert back["cells"][2]["outputs"][0]["ename"] == "ZeroDivisionError"
    assert "<pre>42</pre>" in strata("export", "Café study", "--to", "html").out
    strata("export", "Café study", "--to", "snapshot", status=2)
    strata("export", "Café study", "--to", "snapshot", "--out", "s", "--cells", "no", status=1)
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("name", ["a.ipynb", "a.zip", "absent.ipynb"])
def test_what_cannot_be_imported(strata, tmp_path, name):
    for file in ("a.ipynb", "a.zip"):
        (tmp_path / file).write_text("just words")
    before = contents(tmp_path)
    assert strata("import", name, status=2).err.startswith("error: ")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("include", ["all", "none"])
def test_an_imported_snapshot_is_all_hits(strata, tmp_path, include):
    loaded = tmp_path / "loaded"
    (tmp_path / "noisy.py").write_text(
        "class Noisy:\n    def __setstate__(self, state):\n"
        f"        open({str(loaded)!r}, 'w').close(); vars(self).update(state)\n"
    )
    strata = functools.partial(strata, PYTHONPATH=str(tmp_path))
    cells = {
        "make": "from noisy import Noisy\nthing = Noisy(); thing.numbers = list(range(9_000))",
        "use": "import os\nprint(len(thing.numbers), os.environ['STAGE'])",
    }
    write_folder(tmp_path / "nb", cells, '[env]\nSTAGE = "dev"\n')
    strata("run", "nb")
    loaded.unlink(missing_ok=True)
    strata("export", "nb", "--out", "copy.snapshot.zip", "--include", include)
    names = zipfile.ZipFile(tmp_path / "copy.snapshot.zip").namelist()
    assert any(name.startswith("artifacts/") for name in names) == (include == "all")

    strata("import", "copy.snapshot.zip")
    ran = strata("run", "copy", "--format", "json").json["cells"]
    assert [(cell["cache_hit"], cell["stdout"]) for cell in ran] == [
        (True, ""),
        (True, "9000 dev\n"),
    ]
    assert not loaded.exists()
    added = strata("cell", "add", "copy", "-c", "print(thing.numbers[-1])", "--run").json
    assert added["run"]["stdout"] == "8999\n"
    assert loaded.exists() or include == "none"
