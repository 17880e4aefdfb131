"""The memory of what has ended is freed without further work to prompt it."""

import asyncio
import gc
import platform
import time
import urllib.parse
import weakref

import psutil
import pytest
from msgspec import Struct
from msgspec.structs import astuple

from strata.server.apikeys import KeyStore
from strata.server.garbage import collect_garbage_forever
from strata.server.routes.files import FrameTokens
from tests.support.api import until
from tests.support.server import PATIENCE, READ, WRITE, ok


async def test_a_session_that_was_open_for_long_is_freed_once_closed(serve):
    api = serve()
    nb = await api.notebook({"a": "1"})
    await nb.run("a")
    gc.collect()  # What survives this is in the oldest generation.
    session = weakref.ref(nb.session)
    await nb.post("/close")
    del nb
    await api.http.get("/health")  # A connection keeps its last request.
    gc.collect(1)
    assert session() is not None
    collector = asyncio.create_task(collect_garbage_forever(shortest_pause=1.5))
    await until(lambda: session() is None)
    collector.cancel()


def mentions(parts):
    """The strings in this process that have one of these in them."""
    urllib.parse.clear_cache()
    gc.collect()
    # The collector does not list a dict, tuple or struct that holds only strings and numbers.
    queue, seen, strings = gc.get_objects(), {id(parts)}, set()
    while queue:
        if id(each := queue.pop()) not in seen:
            seen.add(id(each))
            held = [*gc.get_referents(each), *(each if type(each) is dict else ())]
            held += astuple(each) if issubclass(type(each), Struct) else ()
            queue += [p for p in held if type(p) in (dict, tuple) or issubclass(type(p), Struct)]
            strings.update(part for part in held if type(part) is str)
    return [text for text in strings if any(part in text for part in parts)]


async def test_deleted_cells_leave_nothing_in_memory(serve):
    nb = await serve(notebook_cell_lock_seconds=0.001).notebook({"a": "x = 1"})

    async def add_and_delete(runs):
        cell = (await nb.post("/cells"))["id"]
        await nb.put(f"/cells/{cell}", source="class Point: ...\nx")
        if runs:
            await nb.run(cell)
        assert (await nb.request("DELETE", f"/cells/{cell}")).is_success
        return cell

    deleted = [await add_and_delete(runs) for runs in (True, False)]
    assert mentions(deleted)
    for _ in range(16):  # The latest few texts and traces are kept.
        await add_and_delete(runs=True)
    # A kernel's client knows which cells it ran, for as long as the kernel lasts.
    for source in ("import os\nos._exit(1)", "x = 2"):
        await nb.put("/cells/a", source=source)
        await nb.post("/cells/a/execute")
    deadline = time.monotonic() + PATIENCE
    while left := mentions(deleted):  # Notes and watches are brought up to date by timers.
        assert time.monotonic() < deadline, left
        del left
        await asyncio.sleep(1)


async def test_ended_sign_ins_leave_no_token_for_files(serve, tmp_path):
    key = KeyStore(tmp_path).create("ann", scopes=[READ, WRITE])
    api = serve(deployment_mode="service", auth_mode="api_key", artifact_dir=tmp_path)
    nb = await api.notebook({"a": "1"}, headers={"Authorization": f"Bearer {key}"})
    addresses = [(await nb.get("/files-address"))["url"]]
    for _ in range(3):
        ok(await api.http.post("/v1/auth", json={"key": key}))
        addresses.append(ok(await api.request("GET", f"/{nb.id}/files-address"))["url"])
        ok(await api.http.delete("/v1/auth"))
    tokens = (each.removeprefix("/files-").rstrip("/") for each in addresses)
    holders = map(nb.session.feature(FrameTokens).holder_of, tokens)
    assert [each is not None for each in holders] == [True, False, False, True]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators do it unasked")
async def test_freed_memory_goes_back_to_the_system():
    blocks = [b"x" * 50_000 for _ in range(2000)]
    del blocks[:-1]  # The last one keeps the allocator from shrinking its heap.
    process = psutil.Process()
    before = process.memory_info().rss
    collector = asyncio.create_task(collect_garbage_forever(shortest_pause=0.01))
    await until(lambda: process.memory_info().rss < before - 50_000_000)
    collector.cancel()


async def test_old_results_that_show_a_secret_are_let_go(serve):
    nb = await serve().notebook({"a": "n = 0", "b": "1", "kept": "print('dummy-secret-1', 1)"})
    await nb.put("/env", env={"API_TOKEN": "dummy-secret-1"})
    await nb.run("kept")

    async def show(source, n=0):
        await nb.put("/cells/a", source=f"n = {n}")
        await nb.put("/cells/b", source=f"import os\nprint(os.environ['API_TOKEN'], {source})")
        return await nb.run("b")

    def is_in_memory(letter):
        return any("secret" in text for text in mentions([f" {letter * 9}\n"]))

    await show("'q' * 9")  # Of an old source.
    await show("'z' * n", 9)  # Of an old input.
    assert is_in_memory("q") and is_in_memory("z")
    for n in range(10, 70):
        await show("'z' * n", n)
    assert not is_in_memory("q") and not is_in_memory("z")
    assert (await show("'z' * n", 60))["cache_hit"] and (await nb.run("kept"))["cache_hit"]
    stored = (path for path in (nb.path / ".strata" / "artifacts").rglob("*") if path.is_file())
    assert not any(b"dummy-secret-1 z" in path.read_bytes() for path in stored)


async def test_a_loop_that_shows_a_secret_keeps_its_passes(serve):
    loop = "# @loop max_iter=60 carry=n\nn += 1\nprint('dummy-secret-1', n)"
    nb = await serve().notebook({"a": "n = 0", "b": loop})
    await nb.put("/env", env={"API_TOKEN": "dummy-secret-1"})
    await nb.run("b")
    assert len((await nb.get("/cells/b/iterations"))["iterations"]) == 60


async def test_the_files_of_old_runs_are_forgotten_and_those_in_use_are_not(serve):
    nb = await serve().notebook({"reads": "print(open('input.txt').read())", "writes": "1"})
    (nb.path / "input.txt").write_text("old")
    await nb.run("reads")
    write = "for n in range(20):\n    open(f'run-{}-{{n}}.csv', 'w').close()".format
    for run in range(40):
        await nb.put("/cells/writes", source=write(run))
        await nb.run("writes")
    known = {text.rpartition("/")[2] for text in mentions([".csv"])}
    assert [f"run-{run}-19.csv" in known for run in (0, 39)] == [False, True]
    assert (await nb.run("writes"))["cache_hit"] and (await nb.run("reads"))["cache_hit"]
    (nb.path / "input.txt").write_text("changed")
    assert (await nb.run("reads"))["stdout"] == "changed\n"
    (nb.path / "run-39-0.csv").unlink()
    assert not (await nb.run("writes"))["cache_hit"]
