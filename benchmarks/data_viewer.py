"""Times the data viewer on 10 million rows, through a real server.

Run from the repository's root: python -m benchmarks.data_viewer
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.server import Server

ROWS = 10_000_000
SOURCE = f"""
import numpy as np, pandas as pd, pyarrow as pa
random = np.random.default_rng(0)
cities = pa.array(["Oslo", "Lima", "Cairo", "Perth"])
pd.DataFrame({{
    "id": np.arange({ROWS}),
    "price": random.random({ROWS}) * 1000,
    "city": cities.take(random.integers(0, 4, {ROWS})).to_pandas(),
    "when": pd.date_range("2020", periods={ROWS}, freq="s"),
}})
"""


def price_over(amount):
    return json.dumps([{"col": "price", "op": "gt", "value": amount}])


# Each takes the round's number, so that no view is one that the server has kept.
VIEWS = {
    "plain": lambda n: {"offset": ROWS // 2 + n},
    "sorted by a number": lambda n: {"sort_by": "price"},
    "sorted against its order": lambda n: {"sort_by": "id", "sort_dir": "desc"},
    "sorted by text": lambda n: {"sort_by": "city"},
    "sorted, last page": lambda n: {"sort_by": "price", "offset": ROWS - 100},
    "filtered": lambda n: {"filters": price_over(500 + n)},
    "filtered and sorted": lambda n: {"filters": price_over(600 + n), "sort_by": "price"},
    "searched for a word": lambda n: {"search": ["lima", "oslo", "cair"][n]},
    "searched for digits": lambda n: {"search": str(1234 + n)},
    "sorted, in the middle": lambda n: {"sort_by": "price", "offset": ROWS // 2},
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder)).start()
        try:
            nb = server.open(server.write({"a": SOURCE}))
            uri = nb.run("a")["display"]["artifact_uri"]
            process = psutil.Process(server.process.pid)

            def page(**view):
                began, used = time.perf_counter(), sum(process.cpu_times()[:2])
                nb.get("/cells/a/data", artifact_uri=uri, **view)
                return time.perf_counter() - began, sum(process.cpu_times()[:2]) - used

            print(f"first request, which converts: {page()[0] * 1000:.0f} ms")
            times = {name: [] for name in VIEWS}
            for n in range(3):
                for name, view in VIEWS.items():
                    first = page(**view(n))
                    after = page(**view(n) | {"offset": view(n).get("offset", 200) - 100})
                    times[name].append((*first, after[0]))
            print(f"{'median ms':28}first page  server CPU  another page")
            for name, rounds in times.items():
                medians = (statistics.median(each) * 1000 for each in zip(*rounds, strict=True))
                print(f"{name:26}", *(f"{each:11.0f}" for each in medians))
        finally:
            server.stop()


if __name__ == "__main__":
    main()
