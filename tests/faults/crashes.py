"""Kill the server, a kernel, a worker or a CLI run at a random moment, then check what is left.

A seed fixes the notebook, the work, the victims and the delays, but not the scheduler.
For a long run: python -m tests.faults.crashes FIRST_SEED COUNT
"""

import collections
import contextlib
import random
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import httpx
import psutil
from websockets.exceptions import ConnectionClosed

from strata.notebook.document import load_notebook
from strata_kernel.common import drafts
from tests.faults.damage import DAMAGE, stored_files
from tests.promise.random_notebooks import PRELUDE, SETUP, STATEMENTS, Sequence
from tests.support.cli import Cli
from tests.support.oracle import Oracle
from tests.support.server import PATIENCE, Server, eventually, ok
from tests.support.workers import TOKEN, TOKEN_ENV, Executor

# Values and sources this large take long enough to write for a kill to land inside the write.
LARGE_VALUES = ["big = np.full(400_000, {k})", "big += {n}", "print(big.sum())"]
# This is quicker to make than to write, and so is written from the running kernel, after a pause.
CHEAP_BYTES = 48_000_000
CHEAP = f"cheap = np.zeros({CHEAP_BYTES}, 'u1')\ncheap[-1] = {{}}"
CHEAP_VALUES = ["cheap[-2] += {n}", "print(cheap[-2:])"]
PADDING = "\n# " + "padding " * 20_000
FIXED_CELLS = 2  # The first cells, which bind what the random ones use.
LOCAL_VICTIMS = ["server"] * 2 + ["kernel"] * 4 + ["cli"]
REMOTE_VICTIMS = ["server", "worker", "worker", "worker's kernel", "worker's kernel"]


class Site:
    """A server and a worker, with a temporary folder that nothing else uses."""

    def __init__(self, root):
        self.root = root.resolve()
        self.sockets = Path(
            tempfile.mkdtemp(prefix="faults-")
        )  # Short, as a socket's path must be.
        (self.root / "worker").mkdir()
        settings = {"STRATA_NOTEBOOK_WARM_POOL_SIZE": 1, TOKEN_ENV: TOKEN, "TMPDIR": self.sockets}
        settings |= (background := {"STRATA_BACKGROUND_WRITE_BYTES": "0"})
        self.server = Server(self.root, **settings).start()
        self.worker = Executor(self.root / "worker", TMPDIR=str(self.sockets), **background)
        self.worker.process = None
        self.cli = Cli(self.root)
        self.cli.env = self.server.env
        self.oracle = Oracle(["numpy"])
        self.counts = collections.Counter()

    def revive(self, with_worker):
        if self.server.process.poll() is not None:
            self.server.stop()
            self.server.start()
        if with_worker and (self.worker.process is None or self.worker.process.poll() is not None):
            self.worker.start()

    def close(self):
        self.server.stop()
        if self.worker.process:
            self.worker.stop()
        self.oracle.close()
        try:
            eventually(lambda: not self._processes(), "every process to end", timeout=20)
            assert [each for each in self.sockets.rglob("*") if each.is_socket()] == []
            assert '"ERROR"' not in (log := (self.root / "server.log").read_text()), log
        finally:
            shutil.rmtree(self.sockets)

    def _processes(self):
        folders = (each.info["cwd"] for each in psutil.process_iter(["cwd"]))
        return [cwd for cwd in folders if cwd and Path(cwd).is_relative_to(self.root)]


class Episode:
    """One random notebook, through a series of kills."""

    def __init__(self, site, seed, victims):
        self.site, self.random, self.victims = site, random.Random(seed), victims
        self.is_remote = any("worker" in victim for victim in victims)
        writer = Sequence(seed, None, None)
        # Nothing here fails or needs a data file, so every cell must end up ready.
        kinds = self.random.sample(
            sorted(STATEMENTS.keys() - {"files", "failures", "partial", *SETUP}), 3
        )
        writer.statements = [each for kind in kinds for each in STATEMENTS[kind]]
        writer.statements += LARGE_VALUES * 3 + CHEAP_VALUES * 2
        self.source = writer.source
        self.cells = {"prelude": PRELUDE + "big = np.zeros(1, int)", "cheap": CHEAP.format(0)}
        self.cells |= {f"c{number}": self.source() for number in range(5)}
        self.in_flight = None  # What the cells become if the request that is under way succeeds.
        site.revive(self.is_remote)
        remote = {"worker": "far", "workers": [site.worker.entry()]} if self.is_remote else {}
        self.path = site.server.write(self.cells, **remote)
        self.command = None

    def play(self):
        self.open()
        self.run_all_and_check()
        for victim in self.victims:
            self.work_until_killed(victim)
            self.check_files()
            if self.random.random() < 0.3:
                self.damage_the_store()
            self.site.revive(self.is_remote)
            self.open()
            self.check_ready_cells()
            self.run_all_and_check()
        self.notebook.close()

    def open(self):
        self.notebook = self.site.server.open(self.path)
        self.socket = self.notebook.connect()

    def work_until_killed(self, victim):
        work = random.Random(self.random.random())  # How much of it gets done varies.
        delay, aim = self.random.uniform(0, 0.3), self.random.random()
        if victim == "cli":
            self.command = self.site.cli.start("run", self.path, "--force", "--quiet")
            delay *= 6
        killer = threading.Timer(delay, self.kill, [victim, aim])
        killer.start()
        try:
            self.remake_cheap_value(work)
            while killer.is_alive():
                work.choice([self.edit, self.edit, self.move, self.add, self.run, self.run])(work)
        except (httpx.TransportError, ConnectionClosed):
            assert victim == "server"
        finally:
            killer.join()

    def kill(self, victim, aim):
        blobs = drafts.in_folder(self.path / ".strata/artifacts/blobs")
        self.site.counts["cheap writes under way"] += CHEAP_BYTES in map(drafts.size_to_come, blobs)
        owners = {"cli": self.command, "server": self.site.server.process}
        owners |= {"worker": self.site.worker.process}
        if victim in owners:
            self.site.counts[victim] += owners[victim].poll() is None
            owners[victim].kill()
            owners[victim].communicate(timeout=PATIENCE)
            return
        owner = psutil.Process(owners["server" if victim == "kernel" else "worker"].pid)
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            family = owner.children(recursive=True)
            # Mostly the kernel in use, which has the most descriptors; else a spare or a helper.
            family.sort(key=psutil.Process.num_fds)
            family[-1 if aim < 0.7 else int((aim - 0.7) / 0.3 * len(family))].kill()
            self.site.counts[victim] += 1

    def save(self, cells, method, route, body):
        self.in_flight = cells
        reply = ok(self.notebook.request(method, route, body))
        self.cells, self.in_flight = cells, None
        return reply

    def remake_cheap_value(self, work):
        """Half of the time, so that the kill finds its write waiting or under way."""
        if work.randrange(2):
            source = CHEAP.format(work.randrange(256))
            self.save(self.cells | {"cheap": source}, "PUT", "/cells/cheap", {"source": source})
            self.run()

    def edit(self, work):
        cell, source = (
            work.choice(list(self.cells)[FIXED_CELLS:]),
            self.source() + PADDING * work.randrange(2),
        )
        self.save(self.cells | {cell: source}, "PUT", f"/cells/{cell}", {"source": source})

    def move(self, work):
        order = list(self.cells)
        order[FIXED_CELLS:] = work.sample(order[FIXED_CELLS:], len(order) - FIXED_CELLS)
        cells = {cell: self.cells[cell] for cell in order}
        self.save(cells, "PUT", "/cells/reorder", {"cell_ids": order})

    def add(self, work):
        """Or delete, once there are enough."""
        if len(self.cells) > 8:
            gone = work.choice(list(self.cells)[FIXED_CELLS:])
            cells = {cell: source for cell, source in self.cells.items() if cell != gone}
            self.save(cells, "DELETE", f"/cells/{gone}", None)
            return
        body = {"source": self.source(), "after_cell_id": list(self.cells)[-1]}
        added = self.save(self.cells | {"new": body["source"]}, "POST", "/cells", body)
        self.cells[added["id"]] = self.cells.pop("new")

    def run(self, work=None):
        self.socket.catch_up()
        self.socket.send("notebook_run_all")
        self.socket.expect("run_finished")

    def check_files(self):
        """Each answered save is there, and an unanswered one is there whole or not at all."""
        found = {cell.id: cell.source for cell in load_notebook(self.path).cells}
        allowed = [list(cells.values()) for cells in (self.cells, self.in_flight) if cells]
        assert list(found.values()) in allowed, f"a save was lost or torn in {self.path}"
        self.cells, self.in_flight = found, None

    def damage_the_store(self):
        chance = random.Random(self.random.random())
        if self.site.server.process.poll() is None and chance.random() < 0.5:
            self.notebook.close()
        with contextlib.suppress(FileNotFoundError, IndexError):
            kind = chance.choice(["blobs", "index", "runtime.json"])
            how = DAMAGE[chance.choice(sorted(DAMAGE))]
            for path in stored_files(self.path, kind):
                how(path, chance)
            self.site.counts["damaged stores"] += 1

    def check_ready_cells(self):
        with tempfile.TemporaryDirectory() as fresh:
            truth = self.site.oracle.run(self.cells, fresh)
        cells = self.notebook.get("/cells")["cells"]
        for cell in cells:
            if cell["status"] == "ready":
                expected = truth[cell["id"]]
                shown = (cell["console_stdout"], "")
                assert shown == (expected.stdout, expected.error), (self.path, cell["id"], shown)
                self.site.counts["ready cells compared"] += 1
        return cells, truth

    def run_all_and_check(self):
        self.run()
        cells, truth = self.check_ready_cells()
        for cell in cells:
            if truth[cell["id"]].error:
                break
            assert cell["status"] == "ready", (self.path, cell["id"], cell["status"], cell["error"])


def victims_for(seed):
    chance = random.Random(seed)
    return chance.choices(REMOTE_VICTIMS if seed % 4 == 0 else LOCAL_VICTIMS, k=8)


def main(first, count):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    root, faults = Path(tempfile.mkdtemp(prefix="crashes-")), 0
    with contextlib.closing(Site(root)) as site:
        for seed in range(first, first + count):
            try:
                Episode(site, seed, victims_for(seed)).play()
            except AssertionError as fault:
                faults += 1
                print(f"seed {seed}: {fault}", flush=True)
            print(seed, dict(site.counts), flush=True)
    if not faults:
        shutil.rmtree(root)
    print(f"{faults} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
