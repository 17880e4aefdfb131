"""The store's size, and what damage to it costs."""

import os
import shutil
from contextlib import closing

import pytest
from msgspec.structs import replace

from strata.cache.store import Shown, Store
from strata.cache.trace import Trace
from tests.support.api import until

ARRAY = "import numpy as np\nbig = np.full(200_000, {})"


def blobs(notebook):
    return sorted((notebook.path / ".strata/artifacts/blobs").iterdir())


def test_a_cached_run_starts_no_kernel(drive):
    notebook = drive({"a": "%time x = 1", "b": "print(x)"})
    notebook.run()
    notebook.restart()
    assert notebook.executed() == []
    assert not notebook.runner.kernels.live


def test_adding_a_column_stores_one_column(drive):
    make = "import numpy as np, pandas as pd\ndf = pd.DataFrame(np.random.rand(100_000, 8))"
    notebook = drive({"make": make, "add": "df['new'] = df[0] * 2"})
    notebook.run("make")
    before = sum(blob.stat().st_size for blob in blobs(notebook))
    notebook.run("add")
    assert 800_000 <= sum(blob.stat().st_size for blob in blobs(notebook)) - before < 900_000


@pytest.mark.parametrize("extra", ["", ".assign(lists=[[]] * 140_000)"], ids=["plain", "objects"])
def test_replacing_a_column_stores_one_column(drive, extra):
    make = "import numpy as np, pandas as pd\ndf = pd.DataFrame(np.ones((140_000, 4)).cumsum(1))"
    cells = {"make": f"{make}.add_prefix('c'){extra}"}
    cells |= {f"c{n}": f"df = df.assign(c{n}=df.c{n} * 10)" for n in (1, 0)}
    notebook = drive(cells | {"show": "df.iloc[-1, 3] = 5\nprint(*df.iloc[-1, :4])"})
    notebook.run("c0")
    assert [b.stat().st_size for b in blobs(notebook) if b.stat().st_size > 2**20] == [
        1_120_000
    ] * 6
    notebook.restart()
    assert notebook.executed("show") == ["show"]
    assert notebook.shown("show") == "10.0 20.0 3.0 5.0"


def test_a_loaded_array_is_writable_and_its_blob_stays_as_it_was(drive):
    notebook = drive({"a": ARRAY.format(1), "b": "big += 1\nprint(big[0])"})
    notebook.run("a")
    notebook.restart()
    for _ in range(2):
        assert notebook.executed("b", "rerun") == ["b"]
        assert notebook.shown("b") == "2"


def test_a_value_of_many_arrays_loads_without_a_descriptor_for_each(drive):
    make = "import numpy as np\nparts = [np.full(10_000, n) for n in range(300)]"
    count = "import psutil\nparts[7] += 1\nprint(parts[7][0], psutil.Process().num_fds() < 100)"
    notebook = drive({"make": make, "count": count})
    notebook.run("make")
    notebook.restart()
    assert notebook.executed("count") == ["count"]
    assert notebook.shown("count") == "8 True"


def overwrite(path):
    path.write_bytes(b"\x07" * path.stat().st_size)


@pytest.mark.parametrize(
    "damage",
    [
        lambda nb: [blob.unlink() for blob in blobs(nb)],
        lambda nb: [blob.write_bytes(b"") for blob in blobs(nb)],
        lambda nb: [overwrite(blob) for blob in blobs(nb)],
        lambda nb: overwrite(nb.runner.store.index.path),
        lambda nb: shutil.rmtree(nb.path / ".strata"),
    ],
    ids=["blobs deleted", "blobs emptied", "blobs overwritten", "index overwritten", "all deleted"],
)
def test_damage_is_a_miss_and_heals(drive, damage):
    notebook = drive({"a": ARRAY.format(3), "b": "print(big.sum())"})
    notebook.run("a")
    notebook.close()
    damage(notebook)
    notebook.open()
    assert notebook.executed("b") == ["a", "b"]
    assert notebook.shown("b") == "600000"
    notebook.restart()
    assert notebook.executed("b", "rerun") == ["b"]


def test_the_store_may_be_deleted_under_an_open_notebook(drive):
    notebook = drive({"a": ARRAY.format(3), "b": "print(big.sum())"})
    notebook.run()
    shutil.rmtree(notebook.path / ".strata")
    notebook.run()
    notebook.restart()
    assert notebook.executed() == []
    assert notebook.shown("b") == "600000"


@pytest.mark.parametrize("size", [0, 5000])
def test_the_index_may_be_cut_short_under_an_open_notebook(drive, size):
    notebook = drive({"a": "x = 3", "b": "print(x)"})
    notebook.run()
    for file in notebook.runner.store.index.path.parent.glob("index-*"):
        os.truncate(file, size)
    notebook.edit("a", "x = 4")
    notebook.run()
    assert notebook.shown("b") == "4"
    notebook.restart()
    assert notebook.executed() == []


def test_eviction_drops_the_oldest_results_and_never_the_current_ones(drive):
    notebook = drive({"a": ARRAY.format(0)})
    for number in range(4):
        notebook.edit("a", ARRAY.format(number))
        notebook.run()
    notebook.close()
    Store(notebook.path, cap_bytes=3_500_000).evict()
    assert len(blobs(notebook)) == 2
    Store(notebook.path, cap_bytes=1).evict()
    assert len(blobs(notebook)) == 1
    notebook.open()
    assert notebook.statuses() == "ready"
    notebook.edit("a", ARRAY.format(2))
    assert notebook.statuses() == "idle"


@pytest.mark.parametrize(
    "fields",
    [
        {"volatile": "it used the network"},
        {"is_partial": True},
        {"source": "", "notes": {"value": "a model's answer"}},
    ],
    ids=["volatile", "partial", "answer"],
)
def test_what_cannot_be_made_again_is_not_evicted(tmp_path, fields):
    with closing(Store(tmp_path, cap_bytes=1)) as store:
        blobs = [store.blobs.put(content) for content in (b"plain", b"precious")]
        plain = Trace("1", "1", "a", "source", {}, {"volatile": "x"}, output_blobs=blobs[:1])
        precious = replace(plain, key="2", output_blobs=blobs[1:], **fields)
        store.commit([plain, precious], {}, {})
        store.evict()
        assert [len(store.traces(key)) for key in "12"] == [0, 1]
        assert store.blobs.missing(blobs) == blobs[:1]


def test_a_result_kept_forever_outlasts_edits_and_the_cap(drive):
    source = "# @cache forever\nimport os\nx = os.urandom(2000)\nprint(x[:8])"
    notebook = drive({"a": source}, store_cap_bytes=1, keep_superseded=0)
    notebook.run()
    drawn = notebook.shown("a")
    notebook.edit("a", "x = 1")
    notebook.run()
    notebook.restart()
    notebook.edit("a", source)
    assert (notebook.executed(), notebook.shown("a"), len(blobs(notebook))) == ([], drawn, 1)


def test_the_values_that_a_rerun_replaced_go_at_once_and_a_running_cells_stay(tmp_path):
    with closing(Store(tmp_path)) as store:
        names = [store.blobs.put(content) for content in (b"first", b"second", b"uncommitted")]
        for name in names[:2]:
            store.commit([Trace(name, "key", "a", "source", {}, {}, output_blobs=[name])], {}, {})
        store.evict()
        assert store.blobs.missing(names) == names[:1]


def test_clearing_gives_back_the_space_of_outputs(tmp_path):
    with closing(Store(tmp_path)) as store:
        trace = Trace("1", "1", "a", "source", {}, {}, outputs_json=f'["{"x" * 3_000_000}"]')
        store.commit([trace], {"a": Shown(trace, trace)}, {})
        store.clear()
        assert store.size() < 100_000


def test_a_moved_project_keeps_its_results(drive):
    notebook = drive({"a": "import os\nos.chdir('cells')\nprint(open('../n.txt').read())"})
    (notebook.path / "n.txt").write_text("7")
    notebook.run()
    notebook.close()
    notebook.path = notebook.path.rename(notebook.path.with_name("elsewhere"))
    notebook.open()
    assert notebook.shown("a") == "7"


@pytest.mark.parametrize("pool_size", [0, 1])
def test_a_figure_is_a_picture_in_its_own_cell_after_a_restart(drive, pool_size):
    cells = {
        "imports": "import matplotlib_inline.backend_inline\nimport matplotlib.pyplot as plt",
        "make": "figure, axes = plt.subplots()",
        "again": "figure",
    }
    notebook = drive(cells, pool_size=pool_size)
    notebook.run()
    for cell_id in ("again", "make"):
        notebook.restart()
        (display,) = notebook.run(cell_id, "rerun")[cell_id].displays
        assert "image/png" in display["data"]


def test_a_cell_keeps_only_the_newest_of_its_superseded_results_when_told_to(tmp_path):
    store = Store(tmp_path)
    for cell, key in ("a1", "a2", "a3", "a4", "b5", "b6"):
        trace = Trace(key, key, cell, "source", {}, {})
        store.commit([trace], {cell: Shown(trace, trace)}, {})
    store.evict(keep_superseded=1)
    assert [key for key in "123456" if store.traces(key)] == ["3", "4", "5", "6"]
    store.close()


def test_a_new_kernel_has_the_submodule_that_another_library_imported(drive):
    show = "print(PIL.Image.new('L', (1, 2)).size)"
    notebook = drive({"imports": "import matplotlib.pyplot as plt\nimport PIL", "show": show})
    notebook.run()
    notebook.restart()
    notebook.edit("show", show.replace("2", "3"))
    assert notebook.executed("show") == ["show"]
    assert notebook.shown("show") == "(1, 3)"


def test_a_store_is_evicted_as_soon_as_it_passes_its_cap(drive, monkeypatch):
    monkeypatch.setattr("strata.scheduler.runner._TIDY_AFTER_SECONDS", 3600)
    notebook = drive({"a": ""}, store_cap_bytes=2**20)
    for byte in range(8):
        notebook.edit("a", f"data = bytes([{byte}]) * 300_000")
        notebook.run()
    notebook.loop.run(until(lambda: len(blobs(notebook)) == 3))
