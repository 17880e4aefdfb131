"""A kernel of its own that holds a copy of one cell's state, for looking without touching."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from strata.runtime.host import Host
from strata.runtime.orders import Order
from strata.runtime.outputs import Collector
from strata.runtime.pool import KernelDied
from strata.runtime.workbench import Workbench

if TYPE_CHECKING:
    from strata.runtime.kernel import Kernel


@asynccontextmanager
async def scratch_kernel(bench: Workbench, cell: str, after: bool) -> AsyncIterator[Kernel]:
    """Values that would take the replay of a cell with outside effects are left out."""
    host = Host(bench.pool, lambda event: None)
    try:
        if cell in bench.survey.positions:
            await _furnish(bench, host, bench.order(cell, after=after))
        yield await host.acquire()
    finally:
        await host.close()


async def _furnish(bench: Workbench, host: Host, order: Order) -> None:
    request, replayed = order.request, set[str]()
    request["observe"] = False
    request["hints"] = {**request["hints"], "binds": []}
    while True:
        collector = Collector(request["cell"], lambda event: None)
        attempt = await host.carry_out("", request, collector, bench.options.default_timeout)
        if attempt.failure:
            raise KernelDied(attempt.failure.message)
        if not (missing := attempt.report.get("missing")):
            return
        name = min(missing, key=lambda each: bench.survey.positions.get(order.writer_of(each), 0))
        if not await _replay(bench, host, order.writer_of(name), replayed):
            request["values"].pop(name, None)
            request["setups"].pop(name, None)
            request["aliases"] = {k: v for k, v in request["aliases"].items() if v != name}


async def _replay(bench: Workbench, host: Host, cell: str, replayed: set[str]) -> bool:
    last = bench.ledger.last_success(cell)
    if cell in replayed or cell not in bench.survey.positions or not last or last.reaches_outside:
        return False
    replayed.add(cell)
    while cell in bench.survey.positions:
        order = bench.order(cell, nonce=last.nonce)
        attempt = await bench.carry_out(order, host, Collector(cell, lambda event: None))
        if not (missing := attempt.report.get("missing")):
            return not attempt.failure
        writers = (order.writer_of(name) for name in missing)
        first = min(writers, key=lambda writer: bench.survey.positions.get(writer, 0))
        if not await _replay(bench, host, first, replayed):
            break
    return False
