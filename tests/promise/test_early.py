"""Cells that start before their turn: what they may do meanwhile, and when their work counts."""

import asyncio
import os
import socket
import subprocess
import sys

import pytest

from strata import system
from strata.kernels.outputs import ConsoleWritten
from strata.scheduler.statuses import CellStarted
from tests.support.folders import write_folder
from tests.support.server import PATIENCE

needs_gate = pytest.mark.skipif(not system.CAN_FORK, reason="only Linux can hold effects back")


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr("strata.system.usable_cores", lambda: 2)


class Race:
    """A Run All whose cell `first` goes on until the test lets it end, with `second` below it."""

    def __init__(self, drive, second, first="", top="", **below):
        wait = "while not os.path.exists('go'):\n    time.sleep(0.02)"
        cells = {
            "setup": f"import os, time\n{top}",
            "first": f"{wait}\n{first}\nprint(os.getpid())",
            "second": f"{second}\nprint(os.getpid())",
        }
        self.notebook = drive(cells | below, pool_size=1)
        self.runner, self.folder = self.notebook.runner, self.notebook.path

    def start(self, **options):
        async def start():
            self._run = asyncio.create_task(self.runner.run_all(**options))

        self.notebook.loop.run(start())
        return self

    def until(self, is_reached):
        """Wait until the early kernel's usage, or None once that kernel has gone, is as wanted."""

        async def watch():
            has_started = False
            async with asyncio.timeout(PATIENCE / 4):
                while True:
                    usages = [await each.usage() for each in self.runner._build.early_executors]
                    usage = next(filter(None, usages), None)
                    has_started |= usage is not None
                    if has_started and is_reached(usage):
                        return
                    await asyncio.sleep(0.005)

        self.notebook.loop.run(watch())
        return self

    def until_held(self):
        return self.until(lambda usage: usage and usage["is_held"])

    def until_ended(self):
        return self.until(lambda usage: usage is None)

    def finish(self):
        async def finish():
            return await asyncio.wait_for(self._run, PATIENCE)

        (self.folder / "go").touch()
        return self.notebook.loop.run(finish())

    @property
    def counted(self):
        """Whether `second` shows a run in another kernel than `first`."""
        first, second = (self.notebook.shown(c).split()[-1] for c in ("first", "second"))
        return first != second


SLOW = "time.sleep(0.45)\n"
NATIVE = "import ctypes\nlibc = ctypes.CDLL(None)\n"


@needs_gate
def test_a_cell_that_never_ran_starts_early_and_is_shown_in_order(drive):
    race = Race(drive, f"print('early')\n{SLOW}total = 3", third="print(total)").start()
    race.until_ended()
    assert "early" not in repr([e for e in race.notebook.events if hasattr(e, "stream")])
    assert list(race.finish()) == ["setup", "first", "second", "third"]
    assert race.counted
    assert race.notebook.shown("third") == "3"


@needs_gate
def test_no_cell_starts_early_with_a_library_that_a_cell_above_may_configure_unseen(drive):
    third = f"{SLOW}print(xxhash.VERSION, os.getpid())"
    race = Race(drive, SLOW, "kept = xxhash.xxh32()", "import xxhash", third=third)
    race.start().until_ended()  # The last cell would have been the first to start.
    race.finish()
    assert race.counted
    assert race.notebook.shown("third").split()[-1] == race.notebook.shown("first")


@needs_gate
def test_clients_hear_once_of_a_cell_whose_early_run_is_dropped(drive):
    race = Race(drive, f"print('early')\n{SLOW}rows = (n for n in [7])").start().until_ended()
    race.finish()
    assert not race.counted
    events = race.notebook.events
    assert [e.cell_id for e in events if isinstance(e, CellStarted)] == ["setup", "first", "second"]
    assert "".join(e.text for e in events if isinstance(e, ConsoleWritten)).count("early") == 1


@needs_gate
@pytest.mark.parametrize(
    "effect",
    [
        pytest.param("print('second', file=open('log', 'a'), flush=True)", id="Python"),
        pytest.param(
            NATIVE + "libc.write(libc.open(b'log', 0o2101, 0o644), b'second\\n', 7)", id="native"
        ),
        pytest.param(NATIVE + "libc['sys' + 'tem'](b'echo second >> log')", id="child"),
    ],
)
def test_a_write_waits_for_the_turn_and_the_work_before_it_is_kept(drive, effect):
    first = "print('first', file=open(chr(108) + 'og', 'a'), flush=True)"
    race = Race(drive, SLOW + effect, first).start().until_held()
    assert not (race.folder / "log").exists()
    race.finish()
    assert (race.folder / "log").read_text() == "first\nsecond\n"
    assert race.counted


@needs_gate
@pytest.mark.parametrize("lists", [False, True], ids=["apart", "after listing the folder"])
def test_cells_that_each_fit_and_save_a_model_run_at_once(drive, lists):
    top = "import joblib\nfrom sklearn.dummy import DummyRegressor\nx, y = [[1]], [2]"
    fit = "{0} = DummyRegressor().fit(x, y)\n{1}joblib.dump({0}, '{0}.joblib')"
    second = f"import importlib.metadata\nversion = importlib.metadata.version('joblib')\n{SLOW}"
    second += "print(any(name[0] == 'o' for name in os.listdir()))\n" * lists
    race = Race(drive, fit.format("two", second), fit.format("one", ""), top).start().until_held()
    race.finish()
    assert race.counted is not lists
    assert not lists or race.notebook.shown("second").startswith("True")


@needs_gate
def test_a_cell_waits_for_a_value_that_a_cell_in_between_may_change(drive):
    notebook = drive(
        {
            "fit": "import time\ntime.sleep(0.6)\nmodel = [3]",
            "plot": "show = lambda each: each\nshow(model)",
            "predict": "print(model.count(3))",
        },
        pool_size=1,
    )

    async def run():
        task, most = asyncio.create_task(notebook.runner.run_all()), 0
        while not (await asyncio.wait([task], timeout=0.005))[0]:
            build = notebook.runner._build
            most = max(most, len(build.early_executors) if build else 0)
        return most

    assert notebook.loop.run(run()) == 0
    assert notebook.shown("predict") == "1"


@needs_gate
def test_a_connection_is_not_made_for_a_cell_that_the_run_does_not_reach(drive):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"__import__('soc' + 'ket').create_connection({server.getsockname()})"
        race = Race(drive, SLOW + connect, "1 / 0").start(continue_on_error=False).until_held()
        assert list(race.finish()) == ["setup", "first"]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@needs_gate
def test_a_prompt_waits_for_the_turn(drive):
    asked = []

    async def answer(prompt, is_password):
        asked.append(prompt)
        return "yes"

    race = Race(
        drive,
        f"{SLOW}print(ask('sure? '))",
        top="import getpass\nask = lambda p: getpass.getpass(p)",
    )
    race.start(on_input=answer).until_held()
    assert not asked
    race.finish()
    assert asked == ["sure? "]
    assert "yes" in race.notebook.shown("second")


@needs_gate
@pytest.mark.parametrize("then", ["", "open('copy', 'a').write(text)"], ids=["ended", "held"])
def test_a_file_that_the_cell_above_changes_is_read_again(drive, then):
    first = "os.rename(chr(110) + 'ew', chr(100) + 'ata')"
    race = Race(drive, f"text = open('data').read()\n{SLOW}{then}\nprint(text)", first)
    (race.folder / "data").write_text("old")
    (race.folder / "new").write_text("new")
    race.start()
    race.until_held() if then else race.until_ended()
    race.finish()
    assert race.notebook.shown("second").split()[0] == "new"
    assert not then or (race.folder / "copy").read_text() == "new"


@needs_gate
def test_a_value_that_cannot_be_stored_outlives_the_early_kernel(drive):
    second = f"{SLOW}print('.', file=open('log', 'a'), flush=True)\nrows = (n for n in [7])"
    race = Race(drive, second, third="print(next(rows))").start().until_held()
    race.finish()
    assert race.counted
    assert (race.notebook.shown("third"), (race.folder / "log").read_text()) == ("7", ".\n")


@needs_gate
def test_stop_ends_an_early_cell_before_its_effect(drive):
    race = Race(drive, f"{SLOW}try:\n    open('log', 'w')\nfinally:\n    open('last', 'w')")
    race.start().until_held()
    (early,) = race.runner.all_kernels[1:]
    race.notebook.loop.run(race.runner.cancel())
    assert not early.alive
    assert "second" not in race.finish()
    assert not {"log", "last"} & {path.name for path in race.folder.iterdir()}


@needs_gate
def test_an_early_cell_gives_way_when_the_cores_are_all_in_use(drive):
    spin = """\
import hashlib, threading
def spin():
    while not done:
        hashlib.pbkdf2_hmac('sha1', b'', b'', 200_000)
done, threads = [], [threading.Thread(target=spin) for _ in range(3)]
for thread in threads:
    thread.start()
while not os.path.exists('go'):
    time.sleep(0.02)
"""
    race = Race(drive, spin + "done.append(1)").start().until_ended()
    race.finish()
    assert not race.counted


@needs_gate
def test_a_file_that_the_cell_above_fills_through_a_memory_map_is_read_again(drive):
    top = "import mmap\nname = lambda: chr(100) + 'ata'"
    second = f"{SLOW}text = open(name()).read()\nopen('copy', 'w').close()\nprint(text)"
    race = Race(drive, second, "page[:3] = b'new'\ndel page", top)
    (race.folder / "data").write_text("...")
    begin = "with open(name(), 'r+b') as f:\n    page = mmap.mmap(f.fileno(), 0)\n"
    begin += "del f\npage[:3] = b'old'\n"
    race.notebook.edit("first", begin + (race.folder / "cells/first.py").read_text())
    race.start().until_held().finish()
    assert race.notebook.shown("second").split()[0] == "new"


@needs_gate
def test_a_file_gets_the_permissions_that_the_cell_above_chose(drive):
    race = Race(drive, f"{SLOW}open('key', 'w').close()", "old = os.umask(0o077)")
    race.start().until_held().finish()
    assert (race.folder / "key").stat().st_mode & 0o777 == 0o600


@needs_gate
def test_waiting_for_the_turn_is_no_part_of_a_duration(drive):
    race = Race(drive, f"{SLOW}open('log', 'w').close()").start().until_held()
    race.notebook.loop.run(asyncio.sleep(1))
    race.finish()
    assert race.counted
    assert 450 <= race.runner.stored_runs.last_run("second").duration_ms < 1400


@needs_gate
@pytest.mark.parametrize("start", ["%%time", "began = timer()"])
def test_a_cell_that_times_itself_is_not_kept_waiting(drive, start):
    top = "def timer():\n    return time.perf_counter()" * ("timer" in start)
    race = Race(drive, f"{start}\n{SLOW}open('log', 'w').close()", top=top).start().until_ended()
    assert not (race.folder / "log").exists()
    race.finish()
    assert (race.folder / "log").exists()
    assert race.notebook.shown("first") in race.notebook.shown("second").split()


def test_a_cell_sees_what_a_thread_has_done_by_its_turn(drive):
    cells = {
        "start": "import threading, time\nfound = []\n"
        "threading.Timer(1.2, found.append, [7]).start()",
        "wait": "time.sleep(1.5)",
        "more": "time.sleep(0.6)",
        "use": "time.sleep(0.15)\nprint(found)",
    }
    notebook = drive(cells, pool_size=1)
    notebook.run()
    assert notebook.shown("use") == "[7]"


def test_a_timer_is_not_started_early(drive):
    cells = {
        "first": "import time\ntime.sleep(0.8)",
        "second": "import time\nbegan = time.time()\ntime.sleep(0.15)",
        "third": "print(began)",
    }
    notebook = drive(cells, pool_size=1)
    notebook.run()
    assert float(notebook.shown("third")) >= notebook.runner.stored_runs.last_run("first").created


def test_without_system_calls_a_cell_starts_early_only_by_its_trace(drive, monkeypatch):
    monkeypatch.setenv("STRATA_OBSERVE_SYSCALLS", "0")
    slow = "import os, time\ntime.sleep(0.5)\nif size > 2:\n    note({!r})\nprint(os.getpid())"
    note = "def note(text):\n    with open('log', 'a') as log:\n        log.write(text)"
    cells = {"size": "size = 1", "note": note, "one": slow.format("1"), "two": slow.format("2")}
    notebook = drive(cells, pool_size=1)
    notebook.run()
    assert notebook.shown("one") == notebook.shown("two")
    notebook.edit("size", "size = 3")
    notebook.edit("one", cells["one"].replace("0.5", "0.9"))
    notebook.run()
    assert (notebook.path / "log").read_text() == "12"


@needs_gate
def test_a_command_runs_cells_at_once_on_a_large_value(tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs a second core")
    slow = "time.sleep({})\nprint('kernel', os.getpid(), len(data))"
    cells = {"make": "import os, time\ndata = bytearray(os.urandom(1 << 20) * 40)"}
    folder = write_folder(tmp_path / "nb", cells | {"one": slow.format(2), "two": slow.format(0.5)})
    command = [sys.executable, "-m", "strata", "run", folder, "--python", sys.executable]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    one, two = (line.split()[1:] for line in lines if line.split()[:1] == ["kernel"])
    assert one[0] != two[0]
    assert one[1] == two[1] == str(40 << 20)
