"""Parameters and values of an .ipynb and of a script, as users meet them."""

import re
import shutil
import subprocess
import sys

import nbformat

from tests.support.sales import SALES


def ipynb(path, cells, **tags):
    """Write a Jupyter notebook. Each keyword gives the tag of the cell with that id."""
    made = [nbformat.v4.new_code_cell(source, id=name) for name, source in cells.items()]
    for cell in made:
        if cell.id in tags:
            cell.metadata.tags = [tags[cell.id]]
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": spec}), path)
    return path


def test_parameters_rerun_only_their_readers(tmp_path, run, strata):
    path = ipynb(tmp_path / "sales.ipynb", SALES, settings="parameters")
    before = path.read_bytes()
    run(path)
    out = tmp_path / "south.ipynb"
    cells = run(path, "-p", "region", "south", "-p", "limit", "3", "--out", out)
    assert (cells["load"]["cache_hit"], cells["total"]["stdout"]) == (True, "south 60\n")
    report = nbformat.read(out, 4)
    nbformat.validate(report)
    tags = [cell.metadata.get("tags") for cell in report.cells[:2]]
    assert tags == [["parameters"], ["injected-parameters"]]
    assert report.cells[-1].outputs[0].text == "south 60\n"
    assert run(path)["total"]["cache_hit"]
    assert "own source" in strata("run", path, "--out", path, status=2).err
    assert path.read_bytes() == before

    run(out, "-p", "limit", "1", "--out", "again.ipynb")  # A report is a notebook too.
    again = nbformat.read(tmp_path / "again.ipynb", 4)
    assert (len(again.cells), again.cells[-1].outputs[0].text) == (4, "north 1\n")


def test_one_report_for_each_value(tmp_path, strata):
    path = ipynb(tmp_path / "sales.ipynb", SALES, settings="parameters")
    strata("run", path, "--each", "region", "north,south", "--out", tmp_path / "{region}.html")
    assert "north 3" in (tmp_path / "north.html").read_text()
    assert "south 30" in (tmp_path / "south.html").read_text()


def test_a_runs_report_can_leave_out_the_code(tmp_path, strata):
    path = ipynb(tmp_path / "sales.ipynb", SALES, settings="parameters")
    strata("run", path, "-p", "region", "south", "--app-view", "--out", "a.html", "--out", "a.md")
    strata(
        "run", path, "--each", "region", "south", "--app-view", "--no-scripts", "--out", "b.html"
    )
    for name in ("a.html", "a.md", "b.html"):
        text = (tmp_path / name).read_text()
        assert "south 30" in text and "[:limit]" not in text and "# Parameters" not in text
        assert re.search(r'Parameters.{1,2}region = (\\?"|&\S+;)south', text, re.DOTALL)
    assert "<script" not in (tmp_path / "b.html").read_text()
    assert "its code" in strata("run", path, "--app-view", "--out", "a.ipynb", status=2).err
    assert "need --out" in strata("run", path, "--app-view", status=2).err


def test_a_report_without_code_lists_no_parameter_that_is_private(tmp_path, strata):
    given = "-p", "password", "abc", "-p", "size", "7", "--app-view", "--out", "a.md"
    for annotation, listed in ("", "password = ***\nsize = 7\n"), ("# @app hide\n", None):
        cells = {"settings": f"# @parameters\n{annotation}password, size = '', 1", "n": "size"}
        strata("run", ipynb(tmp_path / "n.ipynb", cells), *given)
        found = re.search("Parameters\n(.*?)```", (tmp_path / "a.md").read_text(), re.DOTALL)
        assert (found and found[1]) == listed


def test_a_script_gets_a_value(tmp_path):
    ipynb(tmp_path / "sales.ipynb", SALES, settings="parameters")
    code = (
        "import strata\nprint(strata.load('sales.ipynb', 'total', parameters={'region': 'south'}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "30\n"


def test_a_notebook_follows_the_one_that_it_loads_from(tmp_path, run):
    ipynb(tmp_path / "sales.ipynb", SALES)
    show = "import strata\nprint(strata.load('sales.ipynb', 'total'))"
    path = ipynb(tmp_path / "report.ipynb", {"show": show})
    assert run(path)["show"]["stdout"] == "3\n"
    assert run(path)["show"]["cache_hit"]
    ipynb(tmp_path / "sales.ipynb", SALES | {"settings": "region = 'north'\nlimit = 3"})
    assert run(path)["show"]["stdout"] == "6\n"


def test_a_percent_script_has_tags_in_jupytexts_spelling(tmp_path, strata):
    script = (
        '# %% tags=["parameters"]\nn = 1\n\n# %% tags=["skip-execution"]\nn = 0\n\n# %%\nprint(n)\n'
    )
    (tmp_path / "a.py").write_text(script)
    assert (
        strata("run", "a.py", "-p", "n", "7", "--format", "json").json["cells"][-1]["stdout"]
        == "7\n"
    )


def test_a_script_finds_its_data_by_its_own_path_also_in_a_copy(tmp_path, run):
    script = (
        "# %%\nfrom pathlib import Path\n\n"
        "def read():\n    return (Path(__file__).parent / 'n.txt').read_text()\n\n"
        '# %% tags=["parameters"]\ntimes = 1\n\n# %%\nprint(read() * times)\n'
    )
    (first := tmp_path / "first").mkdir()
    (first / "a.py").write_text(script)
    (first / "n.txt").write_text("1")

    def last(*arguments):
        cell = [*run(*arguments).values()][-1]
        return cell["stdout"], cell["cache_hit"]

    assert last(first / "a.py") == ("1\n", False)
    assert last(first / "a.py", "-p", "times", "2") == ("11\n", False)
    (first / "a.py").write_text("# %%\nunrelated = 1\n\n" + script)
    assert last(first / "a.py") == ("1\n", True)
    copy = shutil.copytree(first, tmp_path / "copy")
    (copy / "n.txt").write_text("2")
    assert last(copy / "a.py") == ("2\n", False)


def test_looking_at_its_own_file_leaves_a_cell_cached(tmp_path, run):
    script = "# %%\nfrom pathlib import Path\nroot = Path(__file__).resolve().parent\n"
    (path := tmp_path / "a.py").write_text(script)
    run(path)
    path.write_text(f"{script}\n# %%\nprint(root)\n")
    assert [cell["cache_hit"] for cell in run(path).values()] == [True, False]


def test_a_script_has_its_docstring_in_every_cell(tmp_path, run):
    for docstring in ("Train.", "Fit."):
        (path := tmp_path / "a.py").write_text(f'"""{docstring}"""\n\n# %%\nprint(__doc__)\n')
        assert [*run(path).values()][-1]["stdout"] == f"{docstring}\n"
