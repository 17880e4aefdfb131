"""Collecting garbage by the clock, since Python's own schedule counts objects.

Ended requests, runs, kernels and sessions are reference cycles. One that lived for a while is freed
only by a full collection, which a server with a steady number of objects would put off for hours.
The allocator would keep what is freed, so the process would stay at its largest size so far.
"""

from __future__ import annotations

import asyncio
import gc
import time

from strata import system

_PAUSE_PER_SECOND_SPENT = 3000  # So collections that are long enough to notice are rare.


async def collect_garbage_forever(shortest_pause: float = 60) -> None:
    spent = 0.0
    while True:
        await asyncio.sleep(max(shortest_pause, spent * _PAUSE_PER_SECOND_SPENT))
        began = time.thread_time()
        gc.collect()
        spent = time.thread_time() - began
        await asyncio.to_thread(system.release_free_memory)
