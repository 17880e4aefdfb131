"""Work that needs something set up: a widget, a worker, a shared cache or very many files."""

from __future__ import annotations

import itertools
import json
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import notebooks, report
from benchmarks.harness.rows import change, run_all, timed
from benchmarks.harness.scale import catch_up
from benchmarks.harness.strata import BASE, Strata, write_notebook
from benchmarks.harness.system import HOST, PATIENCE, Cells, Failed, answer_in

FILES = 50_000
_REPEATS = 9
_WIDGET = {
    "slider": """
from ipywidgets import IntSlider
slider, seen = IntSlider(), [0]
slider.observe(lambda moved: seen.append(moved.new), "value")
slider.observe(lambda moved: setattr(slider, "description", f"answer={2 * moved.new}"), "value")
slider
""",
    "reader": 'f"answer={seen[-1]}"',
}
_WORKER = """
[[workers]]
name = "other"
backend = "executor"
config = {{ url = "http://{host}:{port}" }}
"""
_REMOTE = "# @worker other\nimport rates\nf\"answer={rates.FACTOR * int(open('n.txt').read())}\""

Rows = Iterator[tuple[str, float]]


def measure(strata: Strata) -> str:
    parts = (_many_files, _widget, _worker, _shared_cache)
    rows = [[work, report.duration(seconds)] for part in parts for work, seconds in part(strata)]
    return report.table(["Work", "Time"], rows)


def _write(strata: Strata, cells: Cells) -> Path:
    """The notebook is outside the project, and so runs in the server's own Python."""
    shutil.rmtree(folder := strata.root / "setup", ignore_errors=True)
    write_notebook(folder, cells)
    strata.cells = dict(cells)
    return folder


def _edit_and_run(strata: Strata, cell: str, heading: str = "") -> float:
    sources = ((n, f'{heading}f"answer={{{n}}}"') for n in itertools.count(time.time_ns()))
    times = []
    for number, source in itertools.islice(sources, _REPEATS):
        catch_up(strata)
        time.sleep(0.05)
        times.append(timed(partial(change, strata, cell, source, [cell]), number))
    return statistics.median(times)


def _many_files(strata: Strata) -> Rows:
    reading = f"print(f\"answer={{sum(int(open(f'data/{{n}}').read()) for n in range({FILES}))}}\")"
    folder = _write(strata, {"reader": reading, "other": ""})
    (folder / "data").mkdir()
    for number in range(FILES):
        (folder / "data" / str(number)).write_text("1")
    with strata.serving():
        strata.open(folder)
        strata.settle()
        yield "Edit a cell and run it", _edit_and_run(strata, "other")
        timed(partial(strata.run, ["reader"]), FILES)
        yield (
            f"The same, just after the cell above read {FILES:,} files",
            _edit_and_run(strata, "other"),
        )


def _widget(strata: Strata) -> Rows:
    def move(value: int) -> str | None:
        data = {"method": "update", "state": {"value": value}, "buffer_paths": []}
        content = {"comm_id": shown["model_id"], "data": data}
        strata.send("comm_send", msg_type="comm_msg", content=content, cell_id="slider")
        while not (answer := answer_in(str(strata.await_frame("comm_message")))):
            pass
        return answer

    def read_change() -> str | None:
        while strata.await_frame("cell_status")["status"] != "stale":
            pass
        return strata.run(["reader"])

    folder = _write(strata, _WIDGET)
    with strata.serving():
        strata.open(folder)
        run_all(strata, 0)
        cells = json.loads(strata.request("GET", f"{BASE}/{strata.session}/cells"))["cells"]
        shown = cells[0]["display_output"]["data"]["application/vnd.jupyter.widget-view+json"]
        strata.send("comm_sync", request_id="1", model_id=shown["model_id"])
        strata.await_frame("comm_state")
        strata.settle()
        times = [timed(partial(move, value), 2 * value) for value in range(1, _REPEATS + 1)]
        yield "Move a slider, until its callback has answered", statistics.median(times)
        yield "Then run a cell that reads what the callback changed", timed(read_change, _REPEATS)


def _worker(strata: Strata) -> Rows:
    folder = _write(strata, {"local": "", "remote": _REMOTE})
    (folder / "rates.py").write_text("FACTOR = 2")
    (folder / "n.txt").write_text("21")
    with _running_worker(strata) as port, strata.serving():
        with (folder / "notebook.toml").open("a") as manifest:
            manifest.write(_WORKER.format(host=HOST, port=port))
        strata.open(folder)
        strata.settle()
        first = timed(partial(strata.run, ["remote"]), 42)
        yield "First run on a worker on loopback, with a project's file and module", first
        yield "Edit a cell and run it there", _edit_and_run(strata, "remote", "# @worker other\n")


@contextmanager
def _running_worker(strata: Strata) -> Iterator[int]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    shutil.rmtree(folder := strata.root / "worker", ignore_errors=True)
    command = [strata.bin / "strata-worker", "--host", HOST, "--port", str(port), "--dir", folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=strata.environment(), stdout=quiet, stderr=quiet) as worker:
        try:
            deadline = time.monotonic() + PATIENCE
            while not _is_listening(port):
                if worker.poll() is not None or time.monotonic() > deadline:
                    raise Failed("the worker did not start")
                time.sleep(0.05)
            yield port
        finally:
            worker.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex((HOST, port)) == 0


def _shared_cache(strata: Strata) -> Rows:
    def run(hits: int) -> str | None:
        shutil.rmtree(folder / ".strata", ignore_errors=True)
        printed = strata.call("strata", "run", folder, "--format", "json", settings=settings)
        if printed.count('"cache_hit": true') != hits:
            raise Failed(f"the run did not have {hits} hits")
        return answer_in(printed)

    folder = _write(strata, notebooks.chain(100) | {"last": 'print(f"answer={x98 + 1}")'})
    shutil.rmtree(shared := strata.root / "shared", ignore_errors=True)
    settings = {"STRATA_NOTEBOOK_SHARED_CACHE": str(shared)}
    yield (
        "`strata run` on 100 cells, filling a shared cache in a folder",
        timed(partial(run, 0), 100),
    )
    yield (
        "The same with no local results, so that all are hits there",
        timed(partial(run, 100), 100),
    )
