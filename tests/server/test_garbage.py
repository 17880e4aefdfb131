"""The memory of what has ended is freed without further work to prompt it."""

import asyncio
import gc
import platform
import time
import urllib.parse
import weakref

import psutil
import pytest

from strata.server.garbage import collect_garbage_forever
from tests.support.api import until
from tests.support.server import PATIENCE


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


def mentions(cell_ids):
    """The strings in this process that have one of these ids in them."""
    urllib.parse.clear_cache()
    gc.collect()
    # The collector does not list a dict or a tuple that holds only strings and numbers.
    queue, seen, strings = gc.get_objects(), {id(cell_ids)}, set()
    while queue:
        if id(each := queue.pop()) not in seen:
            seen.add(id(each))
            parts = [*gc.get_referents(each), *(each if type(each) is dict else ())]
            queue += [part for part in parts if type(part) in (dict, tuple)]
            strings.update(part for part in parts if type(part) is str)
    return [text for text in strings if any(cell in text for cell in cell_ids)]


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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators do it unasked")
async def test_freed_memory_goes_back_to_the_system():
    blocks = [b"x" * 50_000 for _ in range(2000)]
    del blocks[:-1]  # The last one keeps the allocator from shrinking its heap.
    process = psutil.Process()
    before = process.memory_info().rss
    collector = asyncio.create_task(collect_garbage_forever(shortest_pause=0.01))
    await until(lambda: process.memory_info().rss < before - 50_000_000)
    collector.cancel()
