"""Strata with very long notebooks, and with many sessions at once."""

from __future__ import annotations

import http.client
import itertools
import json
import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection

from benchmarks.harness import notebooks, report
from benchmarks.harness.rows import change, run_all, timed
from benchmarks.harness.strata import BASE, Strata, write_notebook
from benchmarks.harness.system import HOST

LENGTHS = (1000, 10_000)
SESSIONS, SOCKETS_EACH = 50, 4


@contextmanager
def probing(strata: Strata) -> Iterator[list[float]]:
    """How long `/health` takes all the while. No stall of the event loop can hide from that."""
    waits: list[float] = []
    ours, theirs = multiprocessing.Pipe()
    # A thread would wait behind those of our own sockets.
    process = multiprocessing.get_context("spawn").Process(
        target=_probe, args=(strata.port, theirs)
    )
    process.start()
    ours.recv()
    try:
        yield waits
    finally:
        ours.send("stop")
        waits += ours.recv()
        process.join()


def _probe(port: int, parent: Connection) -> None:
    waits: list[float] = []
    with closing(http.client.HTTPConnection(HOST, port)) as connection:
        parent.send("ready")
        while not (waits and parent.poll(0.01)):
            began = time.perf_counter()
            connection.request("GET", "/health")
            connection.getresponse().read()
            waits.append(time.perf_counter() - began)
    parent.send(waits)


def long_notebooks(strata: Strata) -> str:
    columns = [dict(_long_notebook(strata, length)) for length in LENGTHS]
    head = ["Chained cells", *(f"{length:,}" for length in LENGTHS)]
    rows = [[step, *(report.duration(each[step]) for each in columns)] for step in columns[0]]
    return report.table(head, rows)


def _long_notebook(strata: Strata, length: int) -> Iterator[tuple[str, float]]:
    numbers = itertools.count(1)

    def median(work: Callable[[], object], repeats: int) -> float:
        times = []
        for _ in range(repeats):
            times.append(timed(work))
            _catch_up(strata)
        return statistics.median(times)

    def edit(cell: str, ending: str) -> None:
        strata.edit(cell, strata.cells[cell] + ending)
        strata.await_text('"dag_update"')

    def edit_and_run() -> None:
        number = next(numbers)
        source = f'f"answer={{x{length - 2} + {number}}}"'
        timed(partial(change, strata, "last", source, ["last"]), length - 1 + number)

    def reorder() -> None:
        ids = list(strata.cells)
        ids.insert(length // 2 + next(numbers), added[0])
        strata.request("PUT", f"{BASE}/{strata.session}/cells/reorder", {"cell_ids": ids})

    def add() -> None:
        added.append(json.loads(strata.request("POST", f"{BASE}/{strata.session}/cells", {}))["id"])

    added: list[str] = []
    strata.write(notebooks.chain(length))
    with strata.serving():
        strata.settle()
        with probing(strata) as waits:
            yield "Open, never run", timed(strata.open)
        yield "Longest wait for `/health` meanwhile", max(waits)
        strata.settle()
        yield "Run All", run_all(strata, length)
        yield "Run All, nothing changed", run_all(strata, length)
        yield "Edit the last cell and run it", median(edit_and_run, 5)
        yield "Edit the last cell", median(partial(edit, "last", " + '.'"), 5)
        middle = partial(edit, f"c{length // 2}", " + 1")
        yield "Edit the middle cell, making half of them stale", median(middle, 1)
        yield "Edit it again", median(middle, 5)
        yield "Add a cell", median(add, 3)
        yield "Move a cell", median(reorder, 3)
        strata.request("POST", f"{BASE}/{strata.session}/close")
        yield "Open, with results", timed(strata.open)


def _catch_up(strata: Strata) -> None:
    """Read past the frames that the last step caused, by asking for an error."""
    strata.send("no_such_frame")
    strata.await_text("unknown frame type")


def many_sessions(strata: Strata) -> str:
    """Each notebook has 10 cells, and runs in the server's own Python."""
    root, sockets = strata.root / "sessions", []
    shutil.rmtree(root, ignore_errors=True)
    for number in range(SESSIONS):
        write_notebook(root / str(number), notebooks.chain(10))
    with strata.serving():
        strata.settle()
        empty, server_empty = strata.memory(), strata.process.memory_full_info().pss
        with probing(strata) as opening:
            for number in range(SESSIONS):
                strata.open(root / str(number))
                path = f"{BASE}/ws/{strata.session}"
                sockets += [strata.socket, *(strata.connect(path) for _ in range(SOCKETS_EACH - 1))]
                strata.settle(most=0.3)
            strata.settle(most=60)
        idle, server_idle = strata.memory(), strata.process.memory_full_info().pss
        with probing(strata) as running:
            began = time.perf_counter()
            for strata.socket in sockets[::SOCKETS_EACH]:
                strata.send("notebook_run_all")
            for strata.socket in sockets:
                strata.await_text("answer=10")
            seconds = time.perf_counter() - began
    rows = [
        [
            "Memory for each idle session, with its spares",
            report.megabytes((idle - empty) / SESSIONS),
        ],
        ["Of that, in the server", f"{(server_idle - server_empty) / SESSIONS / 1e6:.1f} MB"],
        ["Longest wait for `/health` while they open", report.duration(max(opening))],
        ["Run All in all at once, until every socket has the answer", report.duration(seconds)],
        ["Longest wait for `/health` meanwhile", report.duration(max(running))],
    ]
    return report.table([f"{SESSIONS} sessions, {len(sockets)} sockets", ""], rows)
