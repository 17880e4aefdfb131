"""Service mode: what one tenant's heavy or stuck work costs the others, and its own limits."""

import asyncio
import contextlib
import gc
import json
import os
import shutil
import sqlite3
import statistics
import sys
import threading
import time

import pytest

from strata.cache import file_checks, file_states, trace_cache
from strata.cache.symbols import SymbolTable
from strata.notebook import locking, runtime_state
from strata.notebook.secrets import MASK
from strata.session.watching.watcher import SessionWatcher
from strata_kernel.common import disk
from tests.server.test_tenants import ANN, SERVICE
from tests.support.api import until
from tests.support.kernels import missing
from tests.support.server import ok, proxy_headers

ZOE = proxy_headers("zoe", "zenith")


@pytest.fixture(autouse=True)
def bubblewrap():
    if not shutil.which("bwrap"):
        missing("bubblewrap")


@contextlib.asynccontextmanager
async def longest_turn(clock):
    """Gives a list whose one item becomes the longest that a request would have waited."""
    longest = [0.0]

    async def watch():
        while True:
            before = clock()
            await asyncio.sleep(0.001)
            longest[0] = max(longest[0], clock() - before)

    gc.freeze()  # As the server does. Walking the test suite's objects takes long.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0005)
    task = asyncio.create_task(watch())
    await asyncio.sleep(0)
    try:
        yield longest
    finally:
        task.cancel()
        gc.unfreeze()
        sys.setswitchinterval(interval)
        print(f"longest turn: {longest[0] * 1000:.0f} ms")


async def test_an_edit_waits_for_a_held_lock_while_others_are_served(serve):
    api = serve(**SERVICE)
    nb = await api.notebook({"a": "1"}, name="acme/study", headers=ANN)
    await nb.put("/cells/a", source="2")
    async with longest_turn(time.monotonic) as longest:
        with locking.locked(nb.path), locking.locked(nb.path / ".strata"):
            nb.session.notes.flush()
            edit = asyncio.create_task(nb.put("/cells/a", source="3"))
            await until(lambda: nb.session.document.is_saving)
            ok(await api.request("GET", "/discover", headers=ZOE))
            assert not edit.done()
        await edit
    assert longest[0] < 1  # The wait for a lock is 2 s.
    assert (nb.path / "cells" / "a.py").read_text() == "3"
    nb.session.notes.flush()
    assert runtime_state.RuntimeState(nb.path).read()["updated_by"] == {"a": "ann"}


async def test_a_locked_store_delays_only_the_storing_of_a_result(serve):
    nb = await serve(**SERVICE).notebook({"a": "1", "b": "2"}, name="acme/study", headers=ANN)
    await nb.run("a")
    store = nb.session.runner.store
    async with longest_turn(time.monotonic) as longest:
        with contextlib.closing(sqlite3.connect(store.index.path)) as holder:
            holder.execute("begin immediate")
            assert (await nb.run("b"))["status"] == "ready"
    assert longest[0] < 2  # Elsewhere, the wait for it is 10 s.
    await nb.post("/close")
    with contextlib.closing(store):
        assert store.shown().keys() == {"a", "b"}


async def test_a_million_displayed_records_do_not_hold_the_event_loop(serve):
    source = "from IPython.display import JSON\nJSON([{'id': i, 'ok': True} for i in range(10**6)])"
    nb = await serve(**SERVICE).notebook({"a": source, "b": "1"}, name="acme/study", headers=ANN)
    await nb.connect()
    await nb.run("b")
    async with longest_turn(time.thread_time) as longest:  # Other tests may be using the cores.
        url = (await nb.run("a"))["display"]["data_urls"]["application/json"]
        await nb.cell("a")
    assert longest[0] < 0.25  # Parsing them once takes longer.
    records = (await nb.api.http.get(url, headers=ANN)).json()
    assert (len(records), records[-1]) == (10**6, {"id": 999_999, "ok": True})


@pytest.mark.parametrize("mode", [SERVICE, {}], ids=["service", "personal"])
async def test_many_files_are_checked_off_the_event_loop_and_a_change_is_seen(
    serve, monkeypatch, mode
):
    monkeypatch.setattr(SessionWatcher, "_on_paths_changed", lambda *_: None)  # Only runs look.
    count = int(os.environ.get("FILES_TO_READ", 1500))
    reads = f"total = sum(int(open(f'data/{{n}}').read()) for n in range({count}))"
    cells = {"a": reads, "b": "0", "use": "print(total)"}
    nb = await serve(**mode).notebook(cells, name="acme/study", headers=ANN if mode else None)
    (nb.path / "data").mkdir()
    for number in range(count):
        (nb.path / "data" / str(number)).write_text("0")
    socket, on_loop, anywhere = await nb.connect(), [], []

    def counted(function):
        def call(*arguments):
            if "data/" in str(arguments[-1]):
                anywhere.append(arguments)
                if threading.current_thread() is threading.main_thread():
                    on_loop.append(arguments)
            return function(*arguments)

        return call

    async def edit_and_run():
        times = []
        for number in range(100, 109):
            began = time.monotonic()
            await nb.put("/cells/b", source=str(number + len(anywhere)))
            assert not (await nb.run("b"))["cache_hit"]
            times.append(time.monotonic() - began)
        print(f"an unrelated edit and run: {statistics.median(times) * 1000:.0f} ms")

    monkeypatch.setattr("strata.scheduler.runner._TIDY_AFTER_SECONDS", 3600)
    for module in (file_states, file_checks):
        monkeypatch.setattr(module, "signature", counted(disk.signature))
    monkeypatch.setattr(disk.Fingerprinter, "checked", counted(disk.Fingerprinter.checked))
    monkeypatch.setattr(SymbolTable, "value", counted(SymbolTable.value))
    monkeypatch.setattr("strata.session.watching.watcher._may_follow", lambda *_: False)
    await edit_and_run()
    async with longest_turn(time.monotonic):
        await nb.run("a")
    assert len(on_loop) < count / 10
    before = len(anywhere)
    await edit_and_run()
    assert len(anywhere) - before < count / 10
    async with longest_turn(time.thread_time):
        await nb.put("/cells/b", source="1")
        await nb.run("b")
        await nb.put("/cells/b", source="2")
        socket.send("cell_execute", cell_id="b", background=True)
        socket.send("cell_execute_rerun", cell_id="b", background=True)  # It waits its turn.
        await until(lambda: nb.session.runs.stats.executions["b"] == 21)
        await until(lambda: not nb.session.queue.is_busy)
    assert len(on_loop) < count / 10
    (nb.path / "data" / "7").write_text("5")
    assert (await nb.run("use"))["stdout"] == "5\n"
    await nb.put("/cells/b", source="_ = open('data/8', 'w').write('2')")
    await nb.put("/cells/reorder", cell_ids=["b", "a", "use"])
    assert (await nb.run("use"))["stdout"] == "7\n"
    async with longest_turn(time.monotonic):
        nb = await nb.reopen()
        assert (await nb.run("use"))["cache_hit"]
    assert len(on_loop) < count / 10


async def test_a_cell_that_turns_out_to_need_one_with_many_files_gets_them_as_they_are(
    serve, monkeypatch
):
    monkeypatch.setattr(SessionWatcher, "_on_paths_changed", lambda *_: None)
    monkeypatch.setattr("strata.scheduler.runner._TIDY_AFTER_SECONDS", 3600)
    total = "sum(int(open(f'data/{n}').read()) for n in range(1100))"
    nb = await serve().notebook({"a": f"_ = open('sum', 'w').write(str({total}))", "b": "0"})
    (nb.path / "data").mkdir()
    for number in range(1100):
        (nb.path / "data" / str(number)).write_text("0")
    (nb.path / "helper.py").write_text("text = open('SUM'.lower()).read()")
    await nb.run("a")
    await nb.put("/cells/b", source="import helper\nprint(helper.text)")
    (nb.path / "data" / "7").write_text("5")
    assert (await nb.run("b"))["stdout"] == "5\n"


async def test_many_written_files_are_checked_off_the_event_loop(serve, monkeypatch):
    monkeypatch.setattr(SessionWatcher, "_on_paths_changed", lambda *_: None)
    monkeypatch.setattr(file_states, "is_settled", lambda _: True)
    writes = "for n in range(1100): open(f'out-{n}', 'w').write('0')"
    nb = await serve().notebook({"a": writes, "b": "_ = open('note', 'w').write('0')"})
    on_loop = []

    def signature(path):
        if "out-" in path and threading.current_thread() is threading.main_thread():
            on_loop.append(path)
        return disk.signature(path)

    monkeypatch.setattr(file_states, "signature", signature)
    assert [(await nb.run(cell))["cache_hit"] for cell in "aba"] == [False, False, True]
    assert len(on_loop) < 100
    (nb.path / "out-7").unlink()
    assert not (await nb.run("a"))["cache_hit"]


async def test_a_huge_picture_is_written_to_the_store_off_the_event_loop(serve, monkeypatch):
    source = "import os\nfrom IPython.display import Image\nImage(os.urandom(2**22), format='png')"
    nb = await serve(**SERVICE).notebook({"a": source}, name="acme/study", headers=ANN)
    add, rows, query = (
        trace_cache.TraceCache.add,
        [],
        "select rowid, slot from traces order by rowid",
    )

    def note_rows(self, trace):
        rows.append(self.store.index.read(query))
        add(self, trace)

    monkeypatch.setattr(trace_cache.TraceCache, "add", note_rows)
    await nb.run("a")
    shown = (await nb.post("/cells/a/execute?mode=rerun"))["display"]
    assert list(map(len, rows)) == [1, 2]
    assert nb.session.runner.store.index.read(query) == rows[1]
    history = ok(await nb.request("GET", "/cells/a/results"))["results"]
    assert [each["state"] for each in history] == ["stored", "stored"]
    again = await (await nb.reopen()).cell("a")
    assert again["status"] == "ready" and shown["artifact_uri"] in json.dumps(again)


async def test_huge_displays_are_compared_by_size_and_hash(serve):
    source = "from IPython.display import JSON\nJSON([{'id': i, 'ok': %s} for i in range(300_000)])"
    nb = await serve(**SERVICE).notebook({"a": source % 0}, name="acme/study", headers=ANN)
    await nb.run("a")
    await nb.put("/cells/a", source=source % 1)
    await nb.run("a")
    (found,) = ok(await nb.request("GET", "/cells/a/results/diff"))["differences"]
    assert "bytes of application/json" in found["before"] and found["before"] != found["after"]


@pytest.mark.parametrize(
    ("shown", "mime"),
    [
        ("JSON([{'id': i, 'text': 'not-yet-secret'} for i in range(N)])", "application/json"),
        ("HTML(''.join(f'<span>{i}</span>not-yet-secret' for i in range(N)))", "text/html"),
    ],
    ids=["json", "html"],
)
async def test_a_huge_display_is_scanned_and_exported_off_the_event_loop(serve, shown, mime):
    count = int(os.environ.get("RECORDS_TO_SHOW", 150_000))
    source = f"from IPython.display import HTML, JSON\nN = {count}\n{shown}"
    nb = await serve(**SERVICE).notebook({"a": source, "b": "1"}, name="acme/study", headers=ANN)
    await nb.put("/env", env={"A_KEY": "a-secret-value"})
    await nb.run("b")
    async with longest_turn(time.monotonic):
        url = (await nb.run("a"))["display"]["data_urls"][mime]
    async with longest_turn(time.monotonic):
        item = await nb.api.http.get(url, headers=ANN)
    assert item.headers["content-type"].startswith(mime)
    assert item.content.count(b"not-yet-secret") == count
    store = nb.session.runner.store
    assert "a" in store.shown()
    async with longest_turn(time.monotonic):
        await nb.put("/env", env={"B_KEY": "not-yet-secret"})
        await until(lambda: "a" not in store.shown())
    async with longest_turn(time.monotonic):
        await nb.run("a")
    assert "a" not in store.shown()
    async with longest_turn(time.thread_time) as longest:
        began = time.process_time()
        exported = await nb.request("GET", "/export", params={"fmt": "ipynb"})
        spent = time.process_time() - began
    assert exported.content.count(MASK.encode()) == count + 1  # One is in the source.
    assert longest[0] < 0.25 and spent < 0.3 * count / 150_000  # In this process it takes longer.


async def test_a_large_json_display_is_exported_whole_and_never_stored_with_a_secret(serve):
    source = "import os\nfrom IPython.display import JSON\nJSON([os.environ['API_KEY']] * 10**5)"
    nb = await serve(**SERVICE).notebook(
        {"a": source.replace("os.environ['API_KEY']", "'a public text'"), "b": source},
        name="acme/study",
        headers=ANN,
    )
    await nb.put("/env", env={"API_KEY": "a-secret-value"})
    await nb.run("a")
    assert (await nb.run("b"))["status"] == "ready"
    exported = json.loads((await nb.request("GET", "/export", params={"fmt": "ipynb"})).content)
    public, private = (cell["outputs"][0]["data"]["application/json"] for cell in exported["cells"])
    assert public == ["a public text"] * 10**5
    assert len(private) == 10**5 and "a-secret-value" not in private
    stored = nb.session.runner.store.shown()
    assert "packed" in stored["a"].last.outputs_json
    assert "b" not in stored


@pytest.mark.parametrize(
    ("setting", "limit", "greedy"),
    [
        ("memory_mb", 300, "held = b'x' * 400 * 2**20"),
        ("memory_mb", 300, "for n in range(40): open(f'/tmp/{n}', 'wb').write(bytes(10 * 2**20))"),
        ("processes", 40, "held = [subprocess.Popen(['sleep', '60']) for _ in range(50)]"),
        ("disk_mb", 20, "open('big', 'wb').write(bytes(30 * 2**20))"),
    ],
    ids=["memory", "temporary files", "processes", "disk"],
)
async def test_a_limit_ends_the_greedy_cell_and_no_other_tenants(serve, setting, limit, greedy):
    api = serve(**SERVICE, **{f"tenant_{setting}": limit})
    theirs = await api.notebook({"a": "1"}, name="zenith/study", headers=ZOE)
    await theirs.run("a")
    cells = {"tidy": "!rm -f big", "a": f"import subprocess, time\n{greedy}\ntime.sleep(50)"}
    nb = await api.notebook(cells, name="acme/study", headers=ANN)
    error = (await nb.run("a"))["error"]
    assert f"limit of {limit} " in error and f"STRATA_TENANT_{setting.upper()}" in error
    assert (await nb.run("tidy"))["status"] == "ready"
    assert (await theirs.post("/cells/a/execute?mode=rerun"))["status"] == "ready"
