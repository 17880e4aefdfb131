"""Wrong results and repeated side effects that need more than a scenario can say."""

import os
import shutil
import sys
from importlib.util import find_spec

import nbformat
import pytest

from tests.support.folders import write_folder
from tests.support.packages import OFFLINE, write_project

# These two zones are never on the same date.
TODAY, TOMORROW = {"TZ": "Etc/GMT+12"}, {"TZ": "Etc/GMT-12"}
THIS_PYTHON = f"=={sys.version_info.major}.{sys.version_info.minor}.*"


@pytest.fixture
def run(strata):
    """The cells of one `strata run`, by id."""

    def run(folder, **options):
        report = strata("run", folder, "--format", "json", **options).json
        return {cell["id"]: cell for cell in report["cells"]}

    return run


@pytest.fixture
def exported(strata, tmp_path):
    """The plain text of each cell's outputs in an exported notebook."""

    def exported(folder):
        strata("export", folder, "--out", tmp_path / "out.ipynb")
        cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
        return [[output.data["text/plain"] for output in cell.outputs] for cell in cells]

    return exported


@pytest.fixture
def package_index(strata):
    strata.env = {name: value for name, value in strata.env.items() if name not in OFFLINE}
    strata.env |= {name: os.environ[name] for name in OFFLINE if name in os.environ}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_file_saved_while_its_reader_runs(strata, run, gate, tmp_path):
    cells = {"read": f"text = open('data.txt').read()\n{gate.source}", "show": "print(text)"}
    folder = write_files(write_folder(tmp_path / "nb", cells), {"data.txt": "old"})
    process = strata.start("run", folder)
    gate.await_entry()
    (folder / "data.txt").write_text("newer")
    gate.release()
    process.communicate()
    assert run(folder)["show"]["stdout"] == "newer\n"


def test_a_failing_cell_has_its_side_effect_once(run, tmp_path):
    charge = "with open('payments.log', 'a') as log:\n    log.write('charged')\n"
    charge += "raise RuntimeError('relation \"orders\" does not exist')"
    folder = write_folder(tmp_path / "nb", {"make": "orders = [1, 2]", "charge": charge})
    assert run(folder, status=1)["charge"]["status"] == "error"
    assert (folder / "payments.log").read_text() == "charged"


@pytest.mark.parametrize(
    "source",
    ["import dates\nprint(dates.report_day())", "import time\nprint(time.strftime('%Y-%m-%d'))"],
    ids=["in a helper", "by strftime"],
)
def test_a_nightly_run_gets_the_new_date(run, tmp_path, source):
    files = {"dates.py": "import datetime\ndef report_day():\n    return datetime.date.today()"}
    folder = write_files(write_folder(tmp_path / "nb", {"show": source}), files)
    assert run(folder, **TODAY)["show"]["stdout"] != run(folder, **TOMORROW)["show"]["stdout"]


def test_a_semicolon_in_a_comment_hides_nothing(run, exported, tmp_path):
    folder = write_folder(tmp_path / "nb", {"show": "3 + 3;"})
    run(folder)
    write_files(folder, {"cells/show.py": "3 + 3  # ;"})
    run(folder)
    assert exported(folder) == [["6"]]


def test_an_update_reaches_the_display_that_it_names(run, exported, tmp_path):
    cells = {
        "first": "handle = display('waiting', display_id=True)",
        "second": "handle.update('done')",
    }
    folder = write_folder(tmp_path / "nb", cells)
    run(folder)
    assert exported(folder) == [["'done'"], []]


def test_a_copy_leaves_the_original_alone(run, tmp_path):
    cells = {
        "root": "from pathlib import Path\nROOT = Path.cwd()",
        "write": "(ROOT / 'result.txt').write_text((ROOT / 'data.txt').read_text())",
    }
    original = write_files(write_folder(tmp_path / "original", cells), {"data.txt": "first"})
    run(original)
    copy = shutil.copytree(original, tmp_path / "copy")
    edited = cells["write"].replace("read_text()", "read_text() + '!'")
    run(write_files(copy, {"data.txt": "second", "cells/write.py": edited}))
    assert [(each / "result.txt").read_text() for each in (original, copy)] == ["first", "second!"]


def test_another_checkout_shares_results(run, tmp_path):
    module = "from pathlib import Path\nDATA = Path(__file__).resolve().parent / 'data'\n"
    files = {"project.py": module + "def fit(x):\n    return int(x)", "data/x.txt": "7"}
    cells = {
        "imports": "from project import DATA, fit",
        "load": "raw = (DATA / 'x.txt').read_text()",
        "train": "print(fit(raw))",
    }
    mine = write_files(write_folder(tmp_path / "mine", cells), files)
    theirs = shutil.copytree(mine, tmp_path / "theirs")
    shared = {"STRATA_NOTEBOOK_SHARED_CACHE": str(tmp_path / "shared")}
    run(mine, **shared)
    assert run(theirs, **shared)["train"]["cache_hit"]
    write_files(theirs, {"data/x.txt": "80"})
    assert run(theirs, **shared)["train"]["stdout"] == "80\n"


@pytest.mark.libraries
def test_only_the_packages_that_a_cell_used_count(run, package_index, tmp_path):
    cells = {
        "train": "model = sum(range(9))",
        "kept": "# @cache forever\nimport os\nsample = os.urandom(8)",
        "show": "import humanize\nprint(humanize.__version__)",
    }
    folder = write_folder(tmp_path / "nb", cells)
    run(write_project(folder, "humanize==4.9.0", python=THIS_PYTHON))
    again = run(write_project(folder, "humanize==4.10.0", "mypy-extensions", python=THIS_PYTHON))
    assert (again["train"]["cache_hit"], again["show"]["stdout"]) == (True, "4.10.0\n")
    assert again["kept"]["cache_hit"]


@pytest.mark.libraries
def test_an_older_lock_still_gets_a_kernel(run, package_index, tmp_path):
    folder = write_folder(tmp_path / "nb", {"show": "print(1)"})
    write_project(folder, "typing-extensions==4.12.2", python=THIS_PYTHON)
    assert run(folder)["show"].get("stdout") == "1\n"


@pytest.mark.libraries
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_a_model_with_an_optimizer_is_stored(run, tmp_path):
    cells = {
        "make": "import torch\nnet = torch.nn.Linear(1, 1)\n"
        "optimizer = torch.optim.SGD(net.parameters(), lr=0.1)",
        "train": "net(torch.ones(1)).pow(2).backward()\noptimizer.step()",
        "show": "print(net.weight.item())",
    }
    folder = write_folder(tmp_path / "nb", cells)
    weight = run(folder)["show"]["stdout"]
    write_files(folder, {"cells/show.py": "print(float(net.weight.item()))"})
    assert run(folder)["show"]["stdout"] == weight
