"""Time `strata run --each` beside papermill on every core, for six values of one parameter.

Both run the same .ipynb in this Python, and write six reports, whose answers must agree.

Run from the repository's root: python -m benchmarks.parameters
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import nbformat

from benchmarks.harness import notebooks, report
from benchmarks.harness.installs import CACHE, uv, variables
from benchmarks.harness.system import Failed, answer_in

CELLS = {
    "parameters": "seed = 0\nrows = 50",
    **notebooks.MODEL,
    "fit": notebooks.MODEL["fit"].replace("random_state=0", "random_state=seed"),
    "predict": notebooks.PREDICT.format(rows="rows"),
}
VALUES = (100, 200, 300, 400, 500, 600)
GOAL = 0.25
_SET_CHILD_SUBREAPER = 36


class Cost(NamedTuple):
    clock: float
    processor: float


def call(folder: Path, *command: object) -> None:
    environment = variables() | {"JUPYTER_PATH": str(folder / "jupyter")}
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Failed(f"{command}: {done.stdout[-1000:]}{done.stderr[-1000:]}")


def run_strata(folder: Path, name: str | None = None) -> None:
    each = ["--each", name, ",".join(map(str, VALUES)), "--out", f"out/{{{name}}}.ipynb"]
    command = [Path(sys.executable).with_name("strata"), "run", "model.ipynb"]
    call(folder, *command, "--python", sys.executable, *(each if name else ()))


def run_papermill(folder: Path, name: str) -> None:
    def run_one(value: int) -> None:
        files = ["model.ipynb", f"out/{value}.ipynb"]
        call(folder, CACHE / "papermill/bin/papermill", *files, "-k", "same", "-p", name, value)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(run_one, VALUES))


def prepare(folder: Path) -> None:
    if not (CACHE / "papermill/bin/papermill").exists():
        uv("venv", "--allow-existing", "--python", sys.executable, CACHE / "papermill")
        uv("pip", "install", "--compile-bytecode", "--python", CACHE / "papermill", "papermill")
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec := folder / "jupyter/kernels/same").mkdir(parents=True)
    kernel = {"display_name": "Python", "language": "python"}
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, **kernel}))
    cells = [nbformat.v4.new_code_cell(source, id=name) for name, source in CELLS.items()]
    cells[0].metadata.tags = ["parameters"]
    metadata = {"kernelspec": {"name": "python3", **kernel}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), folder / "model.ipynb")
    call(folder, sys.executable, "-c", CELLS["imports"])  # Which lists the fonts, once.


def measure(folder: Path, work: Callable[[], None]) -> tuple[Cost, list[str | None]]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    used, began = _processor_seconds(), time.perf_counter()
    work()
    cost = Cost(time.perf_counter() - began, _processor_seconds() - used)
    reports = (nbformat.read(folder / f"out/{value}.ipynb", 4) for value in VALUES)
    return cost, [answer_in(str(each.cells[-1].outputs)) for each in reports]


def _processor_seconds() -> float:
    """Of all descendants, once they have ended. Orphans count, since this process adopts them."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def compare(folder: Path, name: str, repeats: int) -> dict[str, Cost]:
    costs: dict[str, list[Cost]] = {"papermill": [], "new": [], "run before": []}
    for _ in range(repeats):
        cost, expected = measure(folder, partial(run_papermill, folder, name))
        costs["papermill"].append(cost)
        for state in ("new", "run before"):
            shutil.rmtree(folder / ".strata", ignore_errors=True)
            if state == "run before":
                run_strata(folder)
            cost, answers = measure(folder, partial(run_strata, folder, name))
            if answers != expected or len(set(answers) - {None}) < len(VALUES):
                raise Failed(f"the answers were {answers}, and papermill's {expected}")
            costs[state].append(cost)
    return {k: Cost(*map(statistics.median, zip(*v, strict=True))) for k, v in costs.items()}


def main() -> None:
    places = {"rows": "After the fit", "seed": "In the fit"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", nargs="+", choices=places, default=list(places))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update the docs")
    args = parser.parse_args()
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    setting, rows = report.machine("{}.{}".format(*sys.version_info)), []
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        for name in args.names:
            costs = compare(Path(folder), name, args.repeats)
            peer = costs["papermill"]
            for state, title in (("new", "Nothing"), ("run before", "A run with the defaults")):
                clock, processor = (a / b for a, b in zip(costs[state], peer, strict=True))
                times = (" / ".join(map(report.duration, each)) for each in (costs[state], peer))
                share = f"{clock:.2f} / {processor:.2f}{', **missed**' * (clock > GOAL)}"
                rows.append([places[name], title, *times, share])
    head = ["The parameter is read", "Cached", "Strata", "papermill", f"Ratio (goal {GOAL})"]
    print(text := f"{report.table(head, rows)}\n\n{setting}")
    if args.write:
        report.publish("parameters", text)


if __name__ == "__main__":
    main()
