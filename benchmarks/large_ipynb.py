"""Times saves of a large .ipynb on a real server, and how long other requests wait meanwhile.

Run from the repository's root: python -m benchmarks.large_ipynb
"""

import base64
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.support.server import Server

CELLS, OUTPUT_BYTES, ROUNDS = 2_000, 50 * 10**6, 5


def write_notebook(path):
    rng = random.Random(0)

    def cell(number):
        picture = base64.b64encode(rng.randbytes(OUTPUT_BYTES // CELLS * 3 // 4)).decode()
        output = {"data": {"image/png": picture}, "metadata": {}, "output_type": "display_data"}
        fields = {"cell_type": "code", "execution_count": 1, "id": f"c{number}", "metadata": {}}
        return fields | {"outputs": [output], "source": [f"x{number} = {number}"]}

    cells = list(map(cell, range(CELLS)))
    document = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    path.write_text(json.dumps(document, indent=1))


def measure(server, name, work, rounds=ROUNDS):
    """Another client asks for /health all the while, and for half a second afterwards."""
    took, waits = [], []
    with ThreadPoolExecutor(1) as pool, httpx.Client(trust_env=False) as client:

        def timed(number):
            began = time.perf_counter()
            work(number)
            took.append(time.perf_counter() - began)
            time.sleep(0.5)

        for number in range(rounds):
            job, longest = pool.submit(timed, number), 0.0
            while not job.done():
                began = time.perf_counter()
                client.get(f"{server.url}/health")
                longest = max(longest, time.perf_counter() - began)
                time.sleep(0.005)
            job.result()
            waits.append(longest)
    times = (f"{statistics.median(each) * 1000:.0f} ms" for each in (took, waits))
    print(f"| {name} | {' | '.join(times)} |")


def main():
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder)).start()
        try:
            write_notebook(path := server.storage / "large.ipynb")
            opened = []
            print("| Work | Time | Longest wait of another request |\n|---|---|---|")
            measure(server, "Open it", lambda _: opened.append(server.open(path)), rounds=1)
            notebook, socket = opened[0], opened[0].connect()

            def edit(number):
                socket.send("cell_source_update", cell_id="c1000", source=f"x1000 = -{number}")
                socket.expect("dag_update")

            def save_outside(number):
                path.write_bytes(path.read_bytes().replace(b"x5 = ", b"x5 = 1"))
                socket.expect("dag_update")

            measure(server, "Save an edit", edit)
            measure(server, "Reload another program's save", save_outside)
            notebook.run("c0")
            measure(
                server,
                "Run a cell, whose output is then saved",
                lambda n: notebook.run(f"c{n + 1}"),
            )
            measure(server, "Add a cell", lambda _: notebook.post("/cells", after_cell_id="c9"))
        finally:
            server.stop()


if __name__ == "__main__":
    main()
