"""Strata with very long notebooks, and with many sessions at once."""

from __future__ import annotations

import http.client
import itertools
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
from benchmarks.harness.system import HOST, Failed

LENGTHS = (1000, 10_000)
FORMATS, REPEATS = ("folder", ".ipynb", "script"), 3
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
            catch_up(strata)
        return statistics.median(times)

    def edit(cell: str, ending: str) -> None:
        strata.edit(cell, strata.cells[cell] + ending)
        strata.await_text('"dag_update"')

    def edit_and_run() -> None:
        number = next(numbers)
        source = f'f"answer={{x{length - 2} + {number}}}"'
        timed(partial(change, strata, "last", source, ["last"]), length - 1 + number)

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
        with probing(strata) as waits:
            yield "Edit the middle cell, making half of them stale", median(middle, 1)
        yield "Longest wait for `/health` during that edit", max(waits)
        yield "Edit it again", median(middle, 5)
        strata.request("POST", f"{BASE}/{strata.session}/close")
        yield "Open, with results", timed(strata.open)


def rearranging(strata: Strata) -> str:
    """Each figure is the request's time, then the longest wait for `/health` from then on."""
    columns = {kind: dict(_rearrange(strata, kind, LENGTHS[-1] - REPEATS)) for kind in FORMATS}
    rows = [[step, *(each[step] for each in columns.values())] for step in columns["folder"]]
    return report.table([f"{LENGTHS[-1]:,} cells", *(kind.capitalize() for kind in FORMATS)], rows)


def _rearrange(strata: Strata, kind: str, length: int) -> Iterator[tuple[str, str]]:
    def measure(method: str, route: Callable[[int], str], body: object) -> str:
        times = []
        with probing(strata) as waits:
            for turn in range(REPEATS):
                path = f"{BASE}/{strata.session}/{route(turn)}"
                times.append(timed(partial(strata.request, method, path, body)))
                catch_up(strata)
                strata.settle(most=1)
        return " / ".join(map(report.duration, (statistics.median(times), max(waits))))

    path = strata.write_as(kind, notebooks.chain(length))
    with strata.serving():
        strata.open(path)
        ids, middle = strata.cell_ids(), length // 2
        strata.send("notebook_sync")
        catch_up(strata)
        strata.settle(most=3)
        yield "Add a cell", measure("POST", lambda _: "cells", {"after_cell_id": ids[middle]})
        added = strata.cell_ids()[middle + 1 : middle + 1 + REPEATS]
        top = {"before_cell_id": ids[0]}
        yield "Move it to the top", measure("POST", lambda turn: f"cells/{added[turn]}/move", top)
        if strata.cell_ids() != added + ids:
            raise Failed("the cells are not where they were put")
        yield "Delete it", measure("DELETE", lambda turn: f"cells/{added[turn]}", None)
        if strata.cell_ids() != ids:
            raise Failed("the wrong cells were deleted")


def catch_up(strata: Strata) -> None:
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
