"""The memory of what has ended is freed without further work to prompt it."""

import asyncio
import gc
import weakref

from strata.server.garbage import collect_garbage_forever
from tests.support.api import until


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
