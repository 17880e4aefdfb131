"""Values that are awkward to track: a first Run All's time and peak memory, beside Jupyter's."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from benchmarks.harness import report
from benchmarks.harness.rows import run_all
from benchmarks.harness.system import Cells, System

_FIGURES = """
for n{number} in range(10):
    figure, axes = plt.subplots(figsize=(3, 2))
    axes.plot(range({number}, {number} + n{number} + 2))
    plt.show()
    drawn += 1
"""

NOTEBOOKS: dict[str, tuple[Cells, int]] = {
    "A million small dicts, read by two expressions and a function": (
        {
            "make": "rows = [{'id': i, 'name': f'n{i}'} for i in range(1_000_000)]",
            "total": "total = sum(row['id'] for row in rows)",
            "longest": "def size(row):\n    return len(row['name'])\n"
            "longest = max(map(size, rows))",
            "last": 'f"answer={total + longest + len(rows)}"',
        },
        499_999_500_000 + 7 + 1_000_000,
    ),
    "A frame of 4 million strings": (
        {
            "imports": "import pandas as pd",
            "make": "names = [f'customer {i}' for i in range(2_000_000)]\n"
            "frame = pd.DataFrame({'name': names, 'mail': [n + '@example.org' for n in names]})\n"
            "del names",
            "search": "sevens = frame[frame['name'].str.endswith('7')]",
            "upper": "loud = frame.assign(name=frame['name'].str.upper())",
            "last": 'f"answer={len(sevens) + len(loud)}"',
        },
        2_200_000,
    ),
    "A 2 GB array, read by two cells": (
        {
            "imports": "import numpy as np",
            "make": "numbers = np.arange(250_000_000)",
            "top": "top = numbers.max()",
            "last": 'f"answer={top + numbers[1]}"',
        },
        250_000_000,
    ),
    "A fitted forest, used by two cells": (
        {
            "imports": "from sklearn.datasets import make_classification\n"
            "from sklearn.ensemble import ExtraTreesClassifier",
            "data": "x, y = make_classification(20_000, flip_y=0.3, random_state=0)",
            "fit": "forest = ExtraTreesClassifier(100, random_state=0).fit(x, y)",
            "rank": "best = forest.feature_importances_.argmax()",
            "last": 'f"answer={(forest.predict(x[:1000]) == y[:1000]).sum()}"',
        },
        1000,
    ),
    "200 figures from 20 cells": (
        {
            "imports": "import matplotlib.pyplot as plt\ndrawn = 0",
            **{f"plot{number}": _FIGURES.format(number=number) for number in range(20)},
            "last": 'f"answer={drawn}"',
        },
        200,
    ),
}


def measure(strata: System, jupyter: System) -> str:
    rows = []
    for title, notebook in NOTEBOOKS.items():
        ours, theirs = (_first_run(system, *notebook) for system in (strata, jupyter))
        row = [title]
        for show, mine, other in zip(
            (report.duration, report.megabytes), ours, theirs, strict=True
        ):
            row += [show(mine), show(other), f"{mine / other:.2f}"]
        rows.append(row)
    head = [
        "Value",
        "Strata",
        "Jupyter",
        "Time ratio",
        "Strata's peak",
        "Jupyter's",
        "Memory ratio",
    ]
    return report.table(head, rows)


def _first_run(system: System, cells: Cells, expected: int) -> Sequence[float]:
    """The imports are run first, untimed, so that importing ahead hides none of the tracking."""
    peak, done = 0, threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.1):
            peak = max(peak, system.memory())

    imports = f'{cells.get("imports", "")}\n"answer=0"'
    with system.opened({"ahead": imports, **cells}):
        system.run(["ahead"])
        system.settle()
        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            seconds = run_all(system, expected)
        finally:
            done.set()
            sampler.join()
        return seconds, max(peak, system.memory())
