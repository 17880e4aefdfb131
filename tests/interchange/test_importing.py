import json
import tomllib

import jupytext
import pytest

from strata.interchange.dependencies import find_dependencies
from strata.interchange.importing import MAX_IMPORT_BYTES, import_notebook
from strata.interchange.packages import distribution_for
from strata.notebook.document import load_notebook
from strata.notebook.errors import AlreadyExists, InvalidEdit, TooLarge


def ipynb(*cells, **metadata):
    cells = [{"cell_type": "code", "source": c} if isinstance(c, str) else c for c in cells]
    return json.dumps({"nbformat": 4, "metadata": metadata, "cells": cells}, indent=1).encode()


@pytest.fixture
def imported(tmp_path):
    def run(content, file_name="Mine.ipynb"):
        report = import_notebook(content, file_name, tmp_path / "out", origin=tmp_path)
        return load_notebook(tmp_path / "out"), report

    return run


def cells_of(notebook):
    return [(cell.language, cell.source) for cell in notebook.cells]


def test_sources_stay_as_they_are(imported, tmp_path):
    code = {"cell_type": "code", "source": ["%%time\r\n", "import numpy  \n"], "outputs": [{}, 3]}
    prose = {"cell_type": "markdown", "source": "# Café"}
    raw = {"cell_type": "raw", "source": "``` kept"}
    notebook, report = imported(b"\xef\xbb\xbf" + ipynb(prose, code, "!ls", "", raw))
    assert cells_of(notebook) == [
        ("markdown", "# Café"),
        ("python", "%%time\nimport numpy  \n"),
        ("python", "!ls"),
        ("python", ""),
        ("markdown", "``` kept"),
    ]
    assert [cell.entry.raw for cell in notebook.cells] == [False, False, False, False, True]
    assert (notebook.manifest.name, notebook.working_dir) == ("Mine", tmp_path)
    assert (report.code_cells, report.markdown_cells, report.suppressed_outputs) == (3, 2, 2)
    project = tomllib.loads((notebook.path / "pyproject.toml").read_text())["project"]
    assert project["dependencies"] == report.captured_deps == ["numpy"]


def test_nbformat_3(imported):
    heading = {"cell_type": "heading", "level": 2, "source": ["Old"]}
    sheets = [{"cells": [heading]}, {"cells": [{"cell_type": "code", "input": ["a\n", "b"]}]}]
    notebook, _ = imported(json.dumps({"nbformat": 3, "worksheets": sheets}).encode())
    assert cells_of(notebook) == [("markdown", "## Old"), ("python", "a\nb")]


def test_the_kernels_language(imported, tmp_path):
    info = {"name": "bash", "file_extension": ".sh"}
    notebook, _ = imported(ipynb("ls", kernelspec={"name": "my-bash"}, language_info=info))
    assert (notebook.manifest.kernel, notebook.cells[0].file[-3:]) == ("my-bash", ".sh")
    assert not (notebook.path / "pyproject.toml").exists()
    import_notebook(ipynb("1", kernelspec={"language": "R"}), "r.ipynb", tmp_path / "r")
    assert cells_of(load_notebook(tmp_path / "r")) == [("r", "1")]


def test_an_id_from_the_file_cannot_name_a_path(imported):
    ids = ("kept", "KEPT", "../../escape")
    notebook, _ = imported(
        ipynb(*({"cell_type": "code", "metadata": {"strata": {"id": i}}} for i in ids))
    )
    assert [cell.id in ids for cell in notebook.cells] == [True, False, False]


SCRIPT = '''import os

# %% [markdown]
# # Title
#
# Text

# %% Load it tags=["a"]
# %matplotlib inline
# rm old rows first
# ! Important: a remark
# %s is a placeholder
text = """
# %%
# %time
"""
for f in "ab":
    # !echo {f}

#%%
# %%time
x = 1

# %% language="bash" magic_args="-e"
# echo hi

# %% [md]
"""
Quoted
"""
'''


def test_a_percent_script(imported):
    notebook, _ = imported(SCRIPT.replace("\n", "\r\n").encode(), "script.py")
    assert cells_of(notebook) == [
        ("python", "import os"),
        ("markdown", "# Title\n\nText"),
        (
            "python",
            "%matplotlib inline\n# rm old rows first\n# ! Important: a remark\n"
            '# %s is a placeholder\ntext = """\n# %%\n# %time\n"""\nfor f in "ab":\n    !echo {f}',
        ),
        ("python", "%%time\nx = 1"),
        ("python", "%%bash -e\necho hi"),
        ("markdown", "Quoted"),
    ]
    assert (notebook.cells[2].annotations.name, notebook.cells[2].tags) == ("Load it", ("a",))


@pytest.mark.parametrize("header", ["", "# ---\n# jupyter:\n#   title: t\n# ---\n\n"])
def test_commands_and_inactive_cells_are_what_jupytext_gives(imported, header):
    text = header + (
        "# %%\n# ! wget https://example.invalid/a.csv\n\n"
        "# %%\n# %pip install rich \\\n#     tqdm\n\n"
        '# %% active="ipynb"\n# print("only here")\n'
    )
    notebook, report = imported(text.encode(), "script.py")
    sources = [cell.source for cell in jupytext.reads(text, "py:percent").cells]
    assert [cell.source for cell in notebook.cells] == sources
    assert [source[0] for source in sources] == ["!", "%", "p"]
    assert report.captured_deps == ["pip", "rich", "tqdm"]


def test_a_scripts_own_dependencies_are_kept(imported):
    text = b'# /// script\n# dependencies = ["rich<99"]\n# ///\n# %%\nimport rich\n'
    assert imported(text, "script.py")[1].captured_deps == ["rich<99"]


@pytest.mark.parametrize(
    ("content", "name", "words"),
    [
        (b" \n", "a.ipynb", "empty"),
        (b"<html>", "a.ipynb", "a.ipynb:1: not a Jupyter notebook"),
        (ipynb("x")[:-9], "a.ipynb", "invalid JSON"),
        (b"\x89PNG", "a.ipynb", "UTF-8"),
        (b"[]", "a.ipynb", "JSON object"),
        (b"[" * 100_000, "a.ipynb", "JSON object"),
        (b'{"name": "package.json"}', "a.ipynb", "nbformat is missing"),
        (b'{"nbformat": 4}', "a.ipynb", "cells is missing"),
        (b'{"nbformat": 9, "cells": []}', "a.ipynb", "nbformat 9"),
        (ipynb({"cell_type": "code", "source": 3}), "a.ipynb", "source"),
        (b"{\n<<<<<<< a\n=======\n>>>>>>> b\n}", "a.ipynb", "a.ipynb:2: unresolved merge"),
        (ipynb("fine", "\ud800"), "a.ipynb", "(?i)unicode"),
        (b"print(1)", "a.py", "# %%"),
    ],
    ids=range(13),
)
def test_what_is_no_notebook_leaves_nothing_behind(tmp_path, content, name, words):
    with pytest.raises(InvalidEdit, match=words):
        import_notebook(content, name, tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == []


def test_limits_and_existing_folders(imported):
    with pytest.raises(TooLarge):
        imported(bytes(MAX_IMPORT_BYTES + 1))
    notebook, _ = imported(ipynb("first"))
    with pytest.raises(AlreadyExists):
        imported(ipynb("second"))
    assert load_notebook(notebook.path, notebook) is notebook


@pytest.mark.parametrize(
    ("source", "requirements", "warnings"),
    [
        ("import os, sklearn.svm\nfrom PIL import Image", "pillow scikit-learn", 0),
        ("%time import yaml\nfiles = !ls\nfrom IPython import display", "pyyaml", 0),
        ('"""\nimport torch\n"""', "", 0),
        ("import numpy\nprint 'Python 2'", "numpy", 0),
        ("%%bash\nimport numpy", "", 0),
        ("import my_secret_lib", "", 1),
        ("try:\n    import my_extra\nexcept ImportError:\n    pass", "", 0),
        ("from google.cloud import bigquery", "google-cloud-bigquery", 0),
        ("%load_ext autoreload\n%load_ext line_profiler", "line-profiler", 0),
        ("import pandas as pd\npd.read_excel('a').plot()", "matplotlib openpyxl pandas", 0),
        (
            "%pip install -q 'numpy<3' odd-one  # why\nimport numpy, odd_one",
            "numpy<3 odd-one pip",
            0,
        ),
        ("!{sys.executable} -m pip install -U a \\\n b > /dev/null", "a b pip", 0),
        ("# !pip install a\nprint('pip install b')", "", 0),
        ('"""\npip install a\n"""', "", 0),
        ("!pip install git+https://example.invalid/x.git $name", "pip", 2),
        ("!pip install -i https://example.invalid/simple internal", "pip", 1),
        ("%conda install -y -c some scipy=1.9 cudatoolkit", "scipy", 1),
        ("%%writefile mine.py\nimport tqdm\nimport mine", "tqdm", 0),
    ],
)
def test_dependencies(source, requirements, warnings):
    found = find_dependencies([source])
    assert (" ".join(found.requirements), len(found.warnings)) == (requirements, warnings)


def test_local_modules_are_followed_and_not_installed(tmp_path):
    (tmp_path / "helpers.py").write_text("import scipy, helpers, datasets")
    (tmp_path / "datasets.py").write_text("import bs4")
    (tmp_path / "needs.txt").write_text("rich>=13  # pretty\n\n")
    found = find_dependencies(["import helpers", "%pip install -r needs.txt"], tmp_path)
    assert (found.requirements, found.warnings) == (
        ["beautifulsoup4", "pip", "rich>=13", "scipy"],
        [],
    )


@pytest.mark.parametrize(
    ("text", "requirements", "warning"),
    [
        ("-e .\nrich==13.0 \\\n    --hash=sha256:00\n    # via x\n", ["pip", "rich==13.0"], "-e ."),
        ("--extra-index-url=https://index.test\nin-house\n", ["pip"], "another package index"),
    ],
    ids=["with hashes", "with a private index"],
)
def test_a_requirements_file_beside_the_notebook(tmp_path, text, requirements, warning):
    (tmp_path / "needs.txt").write_text(text)
    found = find_dependencies(["%pip install -r needs.txt"], tmp_path)
    assert found.requirements == requirements
    assert [warning in each for each in found.warnings] == [True]


def test_a_name_is_never_guessed():
    assert [distribution_for(m) for m in ("cv2.dnn", "google", "utils")] == [
        "opencv-python-headless",
        None,
        None,
    ]


@pytest.mark.parametrize(("python", "wanted"), [("3.12", "matplotlib<3.8"), ("3.13", "matplotlib")])
def test_a_removed_feature_holds_its_library_back_where_that_can_be_installed(python, wanted):
    found = find_dependencies(["%matplotlib inline\nplt.style.use('seaborn-white')"], None, python)
    assert found.requirements == [wanted]
    assert "matplotlib<3.8" in found.warnings[0]
