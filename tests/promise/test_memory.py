"""Storing a value never fails a cell that a plain kernel could run."""

import pickle

import psutil
import pytest

from strata_kernel.tracing import memory
from strata_kernel.tracing.definitions import ClassRegistry
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.snapshot import NotebookScope

MB = 2**20


def limit(notebook, spare):
    """Let the notebook's kernel have this much more memory than it has."""
    notebook.edit("pid", "import os\nprint(os.getpid())")
    notebook.run("pid", "rerun")
    kernel = psutil.Process(int(notebook.shown("pid")))
    kernel.rlimit(psutil.RLIMIT_DATA, (kernel.memory_info().data + spare, psutil.RLIM_INFINITY))


@pytest.mark.parametrize("kind", ["b'a' * N", "bytearray(N)", "[b'a' * N]"])
def test_bytes_are_stored_and_loaded_without_a_copy(drive, kind):
    make = "x = " + kind.replace("N", "50_000_000")
    notebook = drive({"pid": "", "make": make, "use": "print(len(x[-1:]))"})
    limit(notebook, 80 * MB)
    notebook.run("make")
    notebook.restart()
    limit(notebook, 80 * MB)
    assert (notebook.executed("use"), notebook.shown("use")) == (["use"], "1")


@pytest.mark.parametrize(
    "make",
    [
        "x = 'a' * 50_000_000",
        "x = [f'{n:0150}' for n in range(250_000)]",
        "class P:\n    def __init__(self, n): self.n = n\nx = [P(n) for n in range(450_000)]",
    ],
    ids=["text", "tree", "instances"],
)
def test_a_value_with_no_room_for_its_pickle_stays_in_its_kernel(drive, make):
    notebook = drive({"pid": "", "make": make, "use": "print(len(x) > 9)"})
    limit(notebook, 80 * MB)
    assert (notebook.executed("use"), notebook.shown("use")) == (["make", "use"], "True")
    notebook.restart()
    notebook.edit("use", "print(len(x) > 8)")
    assert notebook.executed("use") == ["make", "use"]


@pytest.mark.parametrize("step", ["Snapshot.save", "Snapshot.objects", "Snapshot.write"])
def test_a_change_is_seen_whichever_step_runs_out_of_memory(drive, step):
    cells = {"make": "x = [set()]", "change": "y = x[0]\ny.add(1)", "show": "print(x, x[0] is y)"}
    notebook = drive(cells)
    notebook.run("make")
    fail = (
        "import sys\n"
        "def fail(*_): raise MemoryError\n"
        f"exec('{step} = fail', vars(sys.modules['strata_kernel.tracing.snapshot']), locals())\n"
        "del fail, sys\n"
    )
    notebook.edit("change", fail + cells["change"])
    notebook.run("show")
    notebook.run()
    assert notebook.shown("show") == "[{1}] True"


def test_large_atoms_keep_the_hash_that_stores_have():
    values = {"a": b"a" * 200_000, "b": "é" * 100_000, "c": 1}
    snapshot = take_snapshot(values, NotebookScope({}, ClassRegistry()))
    assert b"".join(snapshot.chunks) == pickle.dumps(values, 5)


def test_a_containers_limit_counts_without_its_cached_files(tmp_path, monkeypatch):
    for name, text in {
        "self/cgroup": "0::/pod/kernel\n",
        "pod/kernel/memory.max": "max\n",
        "pod/memory.max": "1000\n",
        "pod/memory.current": "900\n",
        "pod/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_cgroups", memory._cgroups.__wrapped__)
    assert memory.spare_bytes() == 400
