"""`strata.load` and `strata.run` in a program."""

import asyncio
import shutil
import signal
import subprocess
import sys

import nbclient
import nbformat
import numpy as np
import pytest

import strata
from strata_kernel.common.blobs import Blobs
from strata_kernel.loading import load_stored
from tests.support.cli import Cli
from tests.support.sales import ANNOTATED, SALES
from tests.support.server import PATIENCE, eventually


def test_importing_it_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import strata; print(set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{'strata'}\n"


def test_a_parameter_with_no_effect_warns_the_caller(write):
    with pytest.warns(UserWarning, match="cell settings sets region again") as caught:
        assert strata.load(write("nb", SALES), "total", parameters={"region": "south"}) == 3
    assert caught[0].filename == __file__


def test_load_runs_only_what_the_value_needs_even_in_an_event_loop(write):
    nb = write("nb", ANNOTATED | {"other": "open('ran', 'w').close()\n1 / 0"})

    async def main():
        return strata.load(nb, "total", parameters={"region": "south", "limit": np.int64(3)})

    assert asyncio.run(main()) == 60
    assert not (nb / "ran").exists()
    with pytest.raises(strata.CellFailed, match=r"cell total .* KeyError: 'west'"):
        strata.load(nb, "total", parameters={"region": "west"})
    for name, parameters, message in [
        ("totl", {}, "the nearest is total"),
        ("total", {"regoin": 1}, "the nearest is region"),
        ("total", {"region": object()}, "holds the type object"),
    ]:
        with pytest.raises(strata.StrataError, match=message):
            strata.load(nb, name, parameters=parameters)
    with pytest.raises(strata.StrataError, match="missing"):
        strata.load(nb / "missing", "total")


def test_values_that_share_memory_across_libraries_load_as_copies(write):
    cells = {
        "make": "import numpy as np, pandas as pd, polars as pl\nx = np.arange(50_000.0)",
        "view": "frame, labelled = pl.DataFrame({'x': x}), pd.DataFrame({'y': 1}, index=x)",
        "change": "x[0] = 7",
    }
    result = strata.run(nb := write("nb", cells))
    assert result["x"][0] == result["frame"]["x"][0] == 7
    assert strata.load(nb, "labelled").index[-1] == 49_999


def test_a_value_is_as_the_last_cell_leaves_it(write, tmp_path):
    cells = {
        "code": "from sizes_helper import Size\nrate = 2\n"
        "class Model:\n    def predict(self, x): return scale(x) + self.size.n\n"
        "def scale(x): return x * rate",
        "make": "model = Model()\nmodel.size = Size()\nlazy = (n for n in [1])\nbig = 'x' * 5000",
        "later": "def grow(m): m.size.n = 100\ngrow(model)\nrate = 3",
    }
    nb = write("nb", cells)
    (nb / "sizes_helper.py").write_text("class Size:\n    n = 1")
    assert strata.load(nb, "model").predict(2) == 106
    assert str(nb) not in sys.path
    with pytest.raises(strata.StrataError, match="lazy cannot be stored"):
        strata.load(nb, "lazy")
    for blob in (nb / ".strata/artifacts/blobs").iterdir():
        blob.write_bytes(b"damaged")
    assert strata.load(nb, "big") == "x" * 5000
    shutil.rmtree(nb / ".strata/artifacts/blobs")
    assert strata.load(nb, "big") == "x" * 5000

    other = shutil.copytree(nb, tmp_path / "other")
    with pytest.raises(strata.StrataError, match="and here sizes_helper is"):
        strata.load(other, "model")
    del sys.modules["sizes_helper"]


def test_a_volatile_ancestor_runs_again(write):
    nb = write("nb", {"a": "# @nocache\nimport os\nkey = os.urandom(8)", "b": "text = key.hex()"})
    assert strata.load(nb, "text") != strata.load(nb, "text")


def test_run_gives_values_cells_and_reports(write, tmp_path):
    nb = write("nb", ANNOTATED)
    result = strata.run(nb, parameters={"region": "south"})
    assert (result["total"], result["region"], "rows" in result) == (30, "south", True)
    assert [(c.id, c.status, c.stdout) for c in result.cells][-1] == ("total", "ok", "south 30\n")
    with pytest.raises(KeyError):
        result["absent"]
    with pytest.raises(strata.CellFailed, match="KeyError") as failed:
        strata.run(nb, parameters={"region": "west"})
    assert (failed.value.cell_id, failed.value.result["limit"]) == ("total", 2)
    with pytest.raises(strata.StrataError, match="did not succeed"):
        failed.value.result["total"]
    result.export(tmp_path / "{region}.ipynb")
    assert nbformat.read(tmp_path / "south.ipynb", 4).cells[-1].outputs[0].text == "south 30\n"


@pytest.mark.parametrize(
    ("differs", "message"),
    [
        ({"python": "3.9.0"}, "Only data passes between versions"),
        ({"versions": {"scikit-learn": "0.1"}}, "was made with scikit-learn 0.1"),
    ],
)
def test_another_environment_is_named(differs, message, tmp_path):
    group = {"id": "g", "hashes": {"f": "h"}, "traits": ["code"], "stored": {}}
    python = "{}.{}.0".format(*sys.version_info)
    value = {
        "name": "f",
        "notebook": "nb",
        "groups": {"f": group},
        "python": python,
        "versions": {},
    }
    with pytest.raises(strata.StrataError, match=message):
        load_stored(value | differs, Blobs(tmp_path))


def test_it_works_from_jupyter(write):
    nb = write("nb", ANNOTATED)
    source = f"import strata\nprint(strata.run({str(nb)!r})['total'])"
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]))
    assert notebook.cells[0].outputs[0].text == "3\n"


def test_an_interrupt_stops_the_cell_and_its_partial_result_is_never_given(write, tmp_path):
    fit = "import os, time\nepochs = 1\nif not os.path.exists('../done'):\n"
    fit += "    open('began', 'w').close()\n    time.sleep(60)\nepochs = 2"
    nb = write("nb", {"fit": fit, "use": "twice = epochs * 2"})
    code = "import strata\nstrata.load('nb', 'twice')"
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE
    ) as call:
        eventually((nb / "began").exists, "the cell to begin")
        call.send_signal(signal.SIGINT)
        assert call.communicate(timeout=PATIENCE)[1].endswith(b"KeyboardInterrupt\n")
    cli = Cli(tmp_path)
    cli("cell", "keep", nb, "fit")
    assert cli("cell", "run", nb, "use").json["status"] == "ok"
    (tmp_path / "done").touch()
    assert strata.load(nb, "twice") == 4


def test_each_public_name_exists_in_a_script_and_each_function_in_a_cell():
    from strata_kernel.strata_module import NAMES

    found = {name: getattr(strata, name) for name in strata.__all__}
    assert {name for name, each in found.items() if not isinstance(each, type)} <= NAMES.keys()
