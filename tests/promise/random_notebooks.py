"""Random notebooks under random edits, moves, runs, cancels and restarts, against plain IPython.

For a long run: python -m tests.promise.random_notebooks FIRST_SEED COUNT [GROUP...]

Each notebook uses three groups of statements: those that are named, and others by chance.
"""

import asyncio
import os
import random
import shutil
import sqlite3
import sys
import tempfile
from contextlib import asynccontextmanager, closing
from pathlib import Path
from unittest import mock

from strata.cache.dag import build_dag
from strata.cache.validator import CacheValidator
from strata.environments.environment import own_environment
from strata.kernels.pool import KernelPool
from strata.notebook.document import load_notebook
from strata.scheduler.options import RunnerOptions
from strata.scheduler.runner import Runner
from strata.scheduler.statuses import CellChanged, CellStarted
from tests.support.oracle import Oracle

# {a} and {b} are lists, {n} a number variable, {k} a constant, and {f} a file.
STATEMENTS = {
    "plain": [
        "{a} = [{k}]",
        "{n} = {k}",
        "{n} = len({a}) + {k}",
        "{n} += {k}",
        "{a} = {b} + [{n}]",
        "if {n} % 2:\n    {a} = [{k}, {k}]",
        "for {n} in range(len({a}) % 3):\n    pass",
        "print({a})",
        "print({n}, {a} is {b})",
    ],
    "mutation": [
        "{a}.append({k})",
        "{a} += [{n}]",
        "{a}.reverse()",
        "{a}[0] = {k}",
        "if {n} > 3:\n    {a}.append(0)",
        "list.append({a}, {k})",
    ],
    "aliases": [
        "{a} = {b}",
        "{a}, {b} = {b}, {a}",
        "{a} = list({b})",
        "box = dict(item={a})",
        "box['item'].append({k})",
        "{a} = box['item']",
        "for each in ({a}, {b}):\n    each.append({k})",
        "print(box)",
    ],
    "functions": [
        "def fn():\n    return len({a}) + {n}",
        "def fn():\n    {a}.append({k})\n    return {k}",
        "def fn():\n    global {n}\n    {n} += 1\n    return {n}",
        "def fn(seen=[]):\n    seen.append({k})\n    return len(seen)",
        "fn = (lambda held: lambda: held.append({k}) or len(held))({a})",
        "print(fn())",
        "{n} = fn()",
    ],
    "classes": [
        "class K:\n    made = 0\n    def __init__(self, item):\n        K.made += {k}\n"
        "        self.item = item\n    def size(self):\n        return len(self.item) + {n}",
        "obj = K({a})",
        "obj.item.append({k})",
        "K.size = lambda self: {k}",
        "print(obj.size(), obj.item, obj.made, isinstance(obj, K))",
    ],
    "generators": [
        "gen = (i * {k} for i in range(50))",
        "gen = iter({a})",
        "gen = (len({a}) for _ in range(50))",
        "print(next(gen, None))",
        "{n} = next(gen, 0)",
    ],
    "arrays": [
        "import numpy as np\narr = np.arange(4) * {k}",
        "part = arr[1:]",
        "part += {k}",
        "arr[1] = {n}",
        "arr = arr + 1",
        "print(arr, part)",
    ],
    "files": [
        "with open('{f}', 'w') as out:\n    out.write(str({a}))",
        "print(open('{f}').read())",
        "print(open('given.txt').read())",
        "{n} = len(open('given.txt').read())",
    ],
    "state": [
        "random.seed({k})",
        "{n} = random.randrange(9)",
        "print(random.random())",
        "os.environ['MODE'] = str({n})",
        "print(os.environ.get('MODE'))",
        "string.digits = '{k}'",
        "print(string.digits)",
    ],
    "failures": [
        "assert {n} != {k}",
        "{a}.append({k})\nassert len({a}) % 2",
        "del {n}",
        "print(",
    ],
    "databases": [
        "print(query('select n from given'))",
        "{n} = query('select n + {k} from given')",
        "con = sqlite3.connect('given' + '.db')",
        "print(con.execute('select n * {k} from given').fetchall())",
    ],
    "children": [
        "print(subprocess.check_output('cat giv*.txt', shell=True))",
        "{n} = len(subprocess.check_output(['cat', 'given.txt']))",
        "print(subprocess.check_output(['cat', '{f}']))",
        "with open('{f}', 'w') as out:\n    out.write(str({n}))",
    ],
    "settings": [
        "calendar.setfirstweekday({k})",
        "print(calendar.weekheader(2))",
        "csv.field_size_limit({k}000)",
        "print(csv.field_size_limit())",
        "def fn():\n    calendar.setfirstweekday({n} % 7)\n    return {k}",
        "{n} = fn()",
    ],
    "helpers": [
        "{n} = helpers.scale({k})",
        "print(helpers.label({n}))",
        "print(helpers.scale({n}))",
        "from helpers import label",
        "print(label({a}))",
    ],
    "partial": [
        "{a}.extend(6 // v for v in (1, {n} % 3))",
        "def fn():\n    {a}.append({k})\n    return 6 // (len({a}) % 3)",
        "{n} = fn()",
        "{n} = {k}\n{a}.append({n})\n{a}[4]",
    ],
    "lossy": [
        "kept = Forgetful({a})",
        "kept.notes.append({k})",
        "print(kept.notes, kept.notes is {a})",
        "gaps = [np.nan, {k}]",
        "print(np.nan in gaps)",
    ],
}
# What a group needs in the first cell, besides PRELUDE.
SETUP = {
    "databases": """\
import sqlite3
con = sqlite3.connect('given.db')
def query(sql):
    return sqlite3.connect('given.db').execute(sql).fetchone()[0]
""",
    "children": "import subprocess\n",
    "settings": "import calendar, csv\n",
    "helpers": "import helpers\nlabel = str\n",
    "lossy": """\
class Forgetful:
    def __init__(self, notes):
        self.notes = notes
    def __getstate__(self):
        return dict(notes=[])
kept, gaps = Forgetful([]), []
""",
}
HELPERS = "def scale(n):\n    return n * {scale}\n\ndef label(x):\n    return [{label}, x]\n"
PRELUDE = """\
import os, random, string
import numpy as np
random.seed(0)
xs, ys, zs = [1], [2], [3]
i, j = 1, 2
box, gen = dict(item=[]), iter(())
arr, part = np.zeros(3, int), np.zeros(2, int)
def fn():
    return 0
class K:
    made = 0
    def __init__(self, item):
        self.item = item
    def size(self):
        return 0
obj = K([])
for name in ('one.txt', 'two.txt'):
    with open(name, 'w') as out:
        out.write('')
"""


class Sequence:
    """One notebook and its history."""

    def __init__(self, seed, folder, oracle, groups=()):
        self.random, self.folder, self.oracle = random.Random(seed), folder, oracle
        others = self.random.sample(sorted(STATEMENTS.keys() - set(groups)), 3)
        kinds = ["plain", *groups, *others[len(groups) :]]
        # What other programs have put in the folder: see `write_given`.
        self.given = {"text": 0, "row": 0, "scale": 0, "label": 0}
        self.changing = ["text"] + ["row"] * ("databases" in kinds)
        self.changing += ["scale", "label"] * ("helpers" in kinds)
        self.statements = [each for kind in kinds for each in STATEMENTS[kind]]
        self.log = [f"seed {seed}"]
        self.made = 0
        self.earlier, self.truths = {}, {}
        self.cells = {"prelude": PRELUDE + "".join(SETUP.get(kind, "") for kind in kinds)}
        for _ in range(self.random.randint(4, 8)):
            self.insert()
        self.stop_after = None
        self.compared = 0

    def source(self):
        choose = self.random.choice
        return "\n".join(
            choose(self.statements).format(
                a=choose(["xs", "ys", "zs"]),
                b=choose(["xs", "ys", "zs"]),
                n=choose("ij"),
                k=self.random.randint(1, 5),
                f=choose(["one.txt", "two.txt"]),
            )
            for _ in range(choose([1, 1, 2, 3]))
        )

    def some_cell(self):
        return self.random.choice(list(self.cells)[1:] or ["prelude"])

    def place(self, name, source):
        cells = [cell for cell in self.cells.items() if cell[0] != name]
        cells.insert(self.random.randint(1, len(cells)), (name, source))
        self.cells = dict(cells)

    def insert(self):
        self.made += 1
        self.place(f"c{self.made}", self.source())

    def change_cells(self, action):
        name = self.some_cell()
        if action == "insert" or name == "prelude":
            self.insert()
        elif action == "move":
            self.place(name, self.cells[name])
        elif action == "delete":
            del self.cells[name]
        else:
            new = self.earlier.get(name) if action == "undo" else None
            self.earlier[name], self.cells[name] = self.cells[name], new or self.source()
        self.log.append(f"{action}: {dict(list(self.cells.items())[1:])}")

    def save(self):
        manifest = 'notebook_id = "random"\n'
        (self.folder / "cells").mkdir(exist_ok=True)
        for order, (name, source) in enumerate(self.cells.items()):
            (self.folder / "cells" / f"{name}.py").write_text(source)
            manifest += f'[[cells]]\nid = "{name}"\nfile = "{name}.py"\norder = {order}\n'
        (self.folder / "notebook.toml").write_text(manifest)
        self.notebook = load_notebook(self.folder, getattr(self, "notebook", None))

    def write_given(self, folder, parts):
        if "text" in parts:
            (folder / "given.txt").write_text("x" * self.given["text"])
        if "row" in parts:
            with closing(sqlite3.connect(folder / "given.db")) as database:
                database.executescript(
                    "pragma synchronous = off; drop table if exists given;"
                    f"create table given as select {self.given['row']} as n"
                )
        if "scale" in parts or "label" in parts:
            (folder / "helpers.py").write_text(HELPERS.format(**self.given))

    def open(self):
        self.announced = {}
        self.runner = Runner(self.notebook, self.hear, RunnerOptions(pool_size=1))
        self.runner.update(environment=own_environment())

    def hear(self, event):
        if isinstance(event, CellChanged):
            self.announced[event.cell_id] = event.status
        if isinstance(event, CellStarted) and self.stop_after is not None:
            self.stop_after -= 1
            if self.stop_after < 0:
                self.stop_after = None
                self.cancelling = asyncio.ensure_future(self.runner.cancel())

    async def play(self, length=14):
        self.log.append(f"start: {dict(list(self.cells.items())[1:])}")
        self.write_given(self.folder, self.changing)
        self.save()
        self.open()
        try:
            await self.run("all")
            for _ in range(length):
                await self.step()
        finally:
            await self.runner.close()

    async def step(self):
        actions = "edit edit edit undo insert move delete run run run rerun all cancel restart file"
        action = self.random.choice(actions.split())
        if action in ("run", "rerun", "all", "cancel"):
            await self.run(action)
            return
        if action == "restart":
            self.log.append(action)
            await self.runner.close()
            self.open()
        elif action == "file":
            part = self.random.choice(self.changing)
            self.given[part] = self.random.randint(0, 4)
            self.log.append(f"file: {part} = {self.given[part]}")
            self.write_given(self.folder, [part])
            self.runner.update()
        else:
            self.change_cells(action)
            self.save()
            self.runner.update(self.notebook)
        self.check()

    async def run(self, action):
        name = self.some_cell()
        self.log.append(f"{action} {name}")
        self.cancelling = None
        if action in ("all", "cancel"):
            self.stop_after = self.random.randint(0, 4) if action == "cancel" else None
            results = await self.runner.run_all()
            self.stop_after = None
        else:
            mode = "normal" if action == "run" else "rerun"
            results = await self.runner.run(
                name, mode, approved=self.runner.planner.plan(name, mode)
            )
        if self.cancelling:
            await self.cancelling
        self.log.append(f"  {[(c, r.cache_hit or r.outcome) for c, r in results.items()]}")
        self.check({"all": self.cells, "cancel": ()}.get(action, [name]))

    def truth(self):
        key = (*self.cells.items(), *self.given.values())
        if key not in self.truths:
            with tempfile.TemporaryDirectory() as fresh:
                self.write_given(Path(fresh), self.changing)
                self.truths[key] = self.oracle.run(self.cells, fresh)
        return self.truths[key]

    def check_bookkeeping(self):
        """What was worked out a change at a time equals what is worked out from nothing."""
        kept = self.runner._validator
        fresh = CacheValidator(kept.traces, kept.files)
        fresh.set_nodes(kept.nodes)
        for name in self.cells:
            ours, theirs = kept.validate(name), fresh.validate(name)
            for part in ("trace", "blockers", "inputs"):
                self.require(getattr(ours, part) == getattr(theirs, part), name, ours, theirs)
            status = self.runner.state(name).status
            self.require(self.announced[name] == status, name, status, self.announced)
        validities = [fresh.validate(name) for name in self.cells]
        self.require(self.runner.dag() == build_dag(validities, list(self.cells)), "the graph")

    def check(self, asked=()):
        self.check_bookkeeping()
        reached = True
        for name, expected in self.truth().items():
            state = self.runner.state(name)
            if state.status == "ready":
                self.compared += 1
                shown = state.result.console("stdout")
                self.require(
                    (shown, "") == (expected.stdout, expected.error), name, shown, expected
                )
            elif name in asked and reached:
                self.require(expected.error, name, state.status, state.causes, state.result)
            reached = reached and not expected.error

    def require(self, condition, *details):
        assert condition, "\n".join([*self.log, *map(str, details)])


@asynccontextmanager
async def one_pool_for_every_runner():
    """A restart still gets new kernels, but they are forked rather than started from nothing."""
    pools = []

    def shared(spec, size, limiter):
        if not pools:
            pools.append(KernelPool(spec, size))
            pools[0].warm(["numpy"])
        borrowed = mock.Mock(acquire=pools[0].acquire, close=mock.AsyncMock())
        borrowed.spec = spec
        return borrowed

    with mock.patch("strata.backends.backends.KernelPool", shared):
        try:
            yield
        finally:
            for pool in pools:
                await pool.close()


async def play_seeds(seeds, folder, on_fault=None, groups=()):
    """Returns how many ready cells were compared."""
    oracle, compared = Oracle(["numpy"]), 0
    try:
        async with one_pool_for_every_runner():
            for seed in seeds:
                for entry in os.scandir(folder):
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
                sequence = Sequence(seed, folder, oracle, groups)
                try:
                    await sequence.play()
                except AssertionError as fault:
                    if on_fault is None:
                        raise
                    on_fault(fault)
                compared += sequence.compared
    finally:
        oracle.close()
    return compared


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    faults = []
    with tempfile.TemporaryDirectory() as scratch:

        def report(fault):
            faults.append(fault)
            print(fault, end="\n\n", flush=True)

        total = asyncio.run(
            play_seeds(range(first, first + count), Path(scratch).resolve(), report, sys.argv[3:])
        )
    print(f"{count} sequences, {total} ready cells compared, {len(faults)} faults")
    sys.exit(bool(faults))
