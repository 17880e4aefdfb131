"""Large values are written after their cell is ready, and whatever needs one waits for it."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest

from strata_kernel import USES_LINUX, system
from strata_kernel.common import drafts
from strata_kernel.common.blobs import Blobs, hash_bytes
from tests.support.server import eventually

pytestmark = pytest.mark.skipif(not USES_LINUX, reason="others write at once")

CELLS = {
    "make": "import os\nx = bytearray(b'a' * 3_000_000)\nprint(os.getpid())",
    "change": "x[:] = b'b' * len(x)",
    "show": "print(x.count(b'a'), x.count(b'b'))",
}


class Hold:
    """A hold on background writes."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def release(self):
        self.path.unlink(missing_ok=True)

    def release_soon(self):
        """Late enough that what does not wait would have gone ahead."""
        threading.Timer(0.5, self.release).start()


@pytest.fixture
def hold(drive, tmp_path, monkeypatch):
    hold = Hold(tmp_path / "hold")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "slow_disk"))
    monkeypatch.setenv("HOLD_WRITES", str(hold.path))
    monkeypatch.setenv("STRATA_BACKGROUND_WRITE_BYTES", "0")
    yield hold
    hold.release()


def unwritten(notebook):
    blobs = drafts.in_folder(notebook.runner.store.blobs.folder)
    return [blob for blob in blobs if drafts.size_to_come(blob)]


def family(notebook):
    """The supervisor, the kernel and its frozen copies."""
    kernel = psutil.Process(int(notebook.shown("make")))
    return kernel.parent(), kernel, [p for p in kernel.parent().children() if p != kernel]


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_a_change_right_after_the_cell_does_not_reach_what_is_stored(hold, drive):
    notebook = drive(CELLS)
    notebook.run()
    assert (notebook.shown("show"), len(unwritten(notebook))) == ("0 3000000", 2)
    hold.release_soon()
    notebook.edit("change", "x[0] = ord('b')")
    assert (notebook.executed("show"), notebook.shown("show")) == (["change", "show"], "2999999 1")
    notebook.runner.store.blobs.wait()
    eventually(lambda: not family(notebook)[2], "the frozen copies to end")


def test_closing_waits_and_the_next_session_finds_the_value(hold, drive):
    notebook = drive(CELLS)
    notebook.run("make")
    hold.release_soon()
    notebook.restart()
    assert not hold.path.exists() and not drafts.in_folder(notebook.runner.store.blobs.folder)
    assert notebook.executed("show") == ["change", "show"]


# Zeros take no time to make, so these are always cheaper to make than to write.
CHEAP = {
    "make": "import os, numpy as np\nx = np.zeros(200_000_000, 'u1')\nprint(os.getpid())",
    "change": "x[-1] += 1",
    "show": "print(x[-2:])",
}


@pytest.fixture
def cheap(hold, drive):
    def start(**cells):
        notebook = drive({"import": "import numpy"} | CHEAP | cells)
        notebook.run("import")
        notebook.run("make")
        assert len(unwritten(notebook)) == 1 and not family(notebook)[2]
        return notebook

    return start


def test_a_cheap_value_is_written_with_no_frozen_copy(hold, cheap):
    notebook = cheap()
    hold.release_soon()
    notebook.restart()
    assert (notebook.executed("show"), notebook.shown("show")) == (["change", "show"], "[0 1]")


def test_a_cheap_value_that_changes_before_it_is_written_is_replayed(hold, cheap):
    notebook = cheap()
    notebook.run()
    hold.release()
    notebook.edit("change", "x[-1] += 2")
    assert notebook.executed("show") == ["make", "change", "show"]
    assert notebook.shown("show") == "[0 2]"


def test_a_dear_value_does_not_depend_on_the_memory_of_an_equal_cheap_one(hold, cheap):
    notebook = cheap(change="y = x.copy()\nx[-1] = 1\ndel x", show="print(y[-2:])")
    notebook.run("change")
    hold.release_soon()
    notebook.restart()
    assert (notebook.executed("show"), notebook.shown("show")) == (["show"], "[0 0]")


def test_a_value_does_not_depend_on_a_draft_that_another_kernel_gives_up(drive):
    make = "import numpy as np\nx = np.full(3_000_000, ord('a'), 'u1')"
    notebook = drive({"make": make, "show": "print(len(x))"})
    blobs = notebook.runner.store.blobs
    blobs.folder.mkdir(parents=True, exist_ok=True)
    draft = drafts.Draft(blob := blobs.path(hash_bytes(b"a" * 3_000_000)), 3_000_000)
    notebook.run("make")
    draft.close()
    notebook.restart()
    assert blob.exists() and notebook.executed("show") == ["show"]


@pytest.mark.parametrize("victim", ["restart", "kernel", "frozen copy", "supervisor"])
def test_a_kill_costs_at_most_a_replay(hold, drive, victim):
    notebook = drive(CELLS)
    notebook.run("make")
    supervisor, kernel, (copy,) = family(notebook)
    if victim != "restart":
        (killed := {"kernel": kernel, "frozen copy": copy, "supervisor": supervisor}[victim]).kill()
        eventually(lambda: has_ended(killed), "it to end")
    if victim in ("restart", "frozen copy"):
        notebook.loop.run(restart_kernel(notebook))
    hold.release_soon()
    notebook.loop.run(asyncio.sleep(0.1))
    replayed = ["make"] if victim in ("frozen copy", "supervisor") else []
    assert notebook.executed("show") == [*replayed, "change", "show"]
    assert notebook.shown("show") == "0 3000000"
    eventually(lambda: has_ended(copy), "the frozen copy to end")


async def restart_kernel(notebook):
    notebook.runner.kernels.restart()


@pytest.mark.parametrize(
    "make",
    [
        "# @nocache\nimport os\nos.system('true')\nx = b'a' * 3_000_000",
        "open('out', 'w').close()\nx = b'a' * 3_000_000",
        "import mmap, numpy\nx = numpy.frombuffer(mmap.mmap(-1, 3_000_000))",
        "import numpy, numpy._core._multiarray_umath as large\n"
        "x = numpy.frombuffer(numpy.memmap(large.__file__, mode='c', shape=3_000_000).data)",
    ],
    ids=["volatile", "writes a file", "shared memory", "mapped file"],
)
def test_what_cannot_be_replayed_or_frozen_is_written_at_once(hold, drive, make):
    notebook = drive({"make": make})
    notebook.run()
    sizes = [blob.stat().st_size for blob in notebook.runner.store.blobs.folder.iterdir()]
    assert not unwritten(notebook) and max(sizes) >= 3_000_000


def test_a_restart_frees_locks_and_children_before_the_value_is_written(hold, drive, tmp_path):
    lock = f"import fcntl\nfile = open({str(hold.path)!r})\nfcntl.flock(file, fcntl.LOCK_EX)"
    child = "import subprocess\nprint(subprocess.Popen(['sleep', '60']).pid)"
    notebook = drive({"lock": lock, "child": child, "make": CELLS["make"]})
    notebook.run()
    child = psutil.Process(int(notebook.shown("child")))
    notebook.loop.run(restart_kernel(notebook))
    notebook.loop.run(asyncio.to_thread(eventually, lambda: has_ended(child), "the child to end"))
    with hold.path.open() as file:
        system.lock_exclusively(file)
    assert unwritten(notebook)


@pytest.mark.parametrize("reader", ["table viewer", "snapshot"])
def test_a_reader_in_the_server_waits(start_server, hold, reader):
    names = "PYTHONPATH", "HOLD_WRITES", "STRATA_BACKGROUND_WRITE_BYTES"
    server = start_server(STRATA_NOTEBOOK_WARM_POOL_SIZE=0, **{n: os.environ[n] for n in names})
    make = "import pandas as pd\nframe = pd.DataFrame({'n': range(200_000)})\nframe"
    notebook = server.open(path := server.write({"make": make}))
    (table,) = notebook.run("make")["displays"]
    blobs = {blob.name for blob in drafts.in_folder(path / ".strata/artifacts/blobs")}
    assert blobs
    hold.release_soon()
    if reader == "snapshot":
        archive = notebook.request("GET", "/export", params={"fmt": "snapshot", "include": "all"})
        assert blobs <= {Path(name).name for name in ZipFile(BytesIO(archive.content)).namelist()}
    else:
        page = notebook.get("/cells/make/data", artifact_uri=table["artifact_uri"], offset=199_999)
        assert page["rows"] == [[199_999]]


def test_a_secret_gets_no_draft(hold, drive):
    make = "import os\nx = os.environ['API_TOKEN'].encode() * 300_000"
    notebook = drive({"make": make}, top='[env]\nAPI_TOKEN = "hunter2hunter2"')
    notebook.run()
    assert notebook.statuses() == "ready"
    assert not list(notebook.runner.store.blobs.folder.glob("*"))


def test_a_cell_sees_no_child_and_no_fork(hold, drive):
    make = "import os\nos.register_at_fork(before=lambda: os._exit(1))\nx = b'a' * 3_000_000"
    wait = "try:\n    os.wait()\nexcept ChildProcessError:\n    print('none', len(x))"
    notebook = drive({"make": make, "wait": wait})
    notebook.run()
    assert notebook.shown("wait") == "none 3000000" and unwritten(notebook)


@pytest.mark.parametrize("read", ["read", "map", "stream", "open"])
def test_each_way_to_read_waits_for_a_draft(tmp_path, read):
    blobs, name = Blobs(tmp_path), hash_bytes(b"content")
    draft = drafts.Draft(blobs.path(name), 7)
    assert (blobs.missing([name]), blobs.size(name)) == ([], 7)
    with pytest.raises(BlockingIOError):
        drafts.Draft(blobs.path(name), 7)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(getattr(blobs, read), name)
        with pytest.raises(TimeoutError):
            reading.result(0.05)
        draft.file.write(b"content")
        draft.finish()
        draft.close()
    if hasattr(found := reading.result(), "read"):
        with found as file:
            found = file.read()
    assert found == b"content"


def test_nobody_waits_for_an_abandoned_draft_or_long_for_a_stalled_one(tmp_path, monkeypatch):
    blobs, name = Blobs(tmp_path), hash_bytes(b"content")
    drafts.Draft(blobs.path(name), 100).file.close()
    assert blobs.missing([name]) == [name]
    draft = drafts.Draft(blobs.path(name), 7)
    monkeypatch.setattr(drafts, "_STALLED_SECONDS", 0.02)
    with pytest.raises(FileNotFoundError):
        blobs.read(name)
    assert blobs.put(b"content") == name and blobs.read(name) == b"content"
    draft.close()
