"""Spare kernels, what they import ahead, and that no process or socket is left behind."""

import asyncio
import dataclasses
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from strata.environments.environment import own_environment
from strata.environments.jobs import EnvironmentJobs
from strata_kernel.process import KernelDied, KernelProcess
from tests.support.kernels import eventually, is_running, kernel_of, open_pool, printed, run
from tests.support.packages import OFFLINE, query, write_project

both_ways = pytest.mark.parametrize("fork", [True, False], ids=["forked", "spawned"])

MODULES = {
    "clean": "import os; PID = os.getpid()",
    "failing": "raise ValueError('broken')",
    "crashing": "import os; os._exit(9)",
    "noisy": "print('hello')",
    "warning": "import warnings; warnings.warn('old')",
    "threaded": "import threading, time\n"
    "thread = threading.Thread(target=time.sleep, args=[600], daemon=True); thread.start()",
    "uses_local": "import local",
    "hanging": "import time; open('hanging', 'w').close(); time.sleep(600)",
    "marking": "open('marking', 'w').close()",
    "last": "",
}

START_CHILDREN = """
import json, os, subprocess
children = [subprocess.Popen(["sleep", "600"], start_new_session=alone) for alone in (False, True)]
print(json.dumps([os.getpid(), *(child.pid for child in children)]))
"""

SERVER = """
import asyncio, os, sys
from pathlib import Path
from strata.environments.environment import own_environment
from strata.kernels.pool import KernelPool
from strata.kernels.pool import LaunchSpec

async def main():
    spec = LaunchSpec(own_environment(), Path.cwd(), os.environ)
    pool = KernelPool(spec, 1, fork=sys.argv[1] == "True")
    kernel = await pool.acquire()
    await pool.ready()
    await kernel.execute(sys.argv[2], {}, lambda *_: None)
    holds_the_gil = "print(flush=True); import time; time.sleep(0.1); sum(range(10**15))"
    await kernel.execute(holds_the_gil, {}, lambda *_: print("busy", flush=True))

asyncio.run(main())
"""

SUBREAPER = """
import ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
print(subprocess.Popen(sys.argv[1:]).pid, flush=True)
os.close(1)  # So that the test reads an end of file if the server exits.
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """An environment in which MODULES are installed."""
    folder = write_project(tmp_path_factory.mktemp("project"))
    loop = asyncio.new_event_loop()
    made = loop.run_until_complete(
        EnvironmentJobs(query(folder), None, os.environ | OFFLINE).sync()
    )
    loop.close()
    (site,) = folder.glob(".venv/lib/*/site-packages")
    for name, code in MODULES.items():
        (site / f"{name}.py").write_text(code)
    return made


async def imported(kernel, names):
    return await printed(kernel, f"import sys; print(*[n for n in {names} if n in sys.modules])")


@both_ways
async def test_only_harmless_modules_are_imported_ahead(tmp_path, environment, fork):
    (tmp_path / "local.py").write_text("")
    names = ["local", "absent", *(name for name in MODULES if name not in ("hanging", "marking"))]
    async with open_pool(tmp_path, fork=fork, environment=environment) as pool:
        pool.warm(names)
        await pool.ready()
        async with kernel_of(pool) as kernel:
            assert await imported(kernel, names) == "clean threaded last"
            assert await printed(kernel, "import noisy") == "hello"
            assert (await run(kernel, "import failing")).content["evalue"] == "broken"
            assert (
                await printed(kernel, "import threaded as t; print(t.thread.is_alive())") == "True"
            )
            inherited = await printed(kernel, "import clean, os; print(clean.PID != os.getpid())")
            assert inherited == str(fork)


@both_ways
async def test_an_import_that_hangs_does_not_hold_up_a_kernel(tmp_path, environment, fork):
    async with open_pool(tmp_path, fork=fork, environment=environment) as pool:
        pool.warm(["hanging"])
        await eventually((tmp_path / "hanging").exists)
        async with kernel_of(pool) as kernel:
            assert await imported(kernel, ["hanging"]) == ""


async def test_imports_ahead_give_way_to_a_kernel_that_came_too_soon(tmp_path, environment):
    async with open_pool(tmp_path, fork=True, environment=environment) as pool:
        pool.warm(["marking"])
        async with kernel_of(pool) as kernel:
            assert await imported(kernel, ["marking"]) == ""
            assert not (tmp_path / "marking").exists()
            pool.resume_imports()
            await eventually((tmp_path / "marking").exists)
        await pool.ready()
        async with kernel_of(pool) as kernel:
            assert await imported(kernel, ["marking"]) == "marking"


@both_ways
async def test_spares_follow_the_latest_list(tmp_path, environment, fork):
    async with open_pool(tmp_path, fork=fork, environment=environment) as pool:
        async with kernel_of(pool) as first:
            for names in (["clean"], ["clean", "last"], ["last"]):
                pool.warm(names)
                await pool.ready()
                async with kernel_of(pool) as kernel:
                    assert await imported(kernel, ["clean", "last"]) == " ".join(names)
            await pool.close()
            assert await printed(first, "print('outlives its pool')")
        with pytest.raises(KernelDied, match="closed"):
            await pool.acquire()


async def test_forked_kernels_share_no_random_state_and_know_they_are_notebooks(tmp_path):
    async with open_pool(tmp_path, size=2) as pool:
        pool.warm(["random", "numpy.random", "pandas"])
        await pool.ready()
        async with kernel_of(pool) as one, kernel_of(pool) as two:
            assert await imported(one, ["pandas"]) == "pandas"
            for module in ("random", "numpy.random"):
                code = f"import {module}; print({module}.random())"
                assert await printed(one, code) != await printed(two, code)
            assert (
                await printed(one, "import pandas; print(pandas.options.display.max_columns)")
                == "20"
            )


async def test_a_kernel_forked_with_pyplot_imported_draws_inline(tmp_path):
    async with open_pool(tmp_path, size=1) as pool:
        pool.warm(["matplotlib.pyplot"])
        await pool.ready()
        async with kernel_of(pool) as kernel:
            assert await imported(kernel, ["matplotlib.pyplot"]) == "matplotlib.pyplot"
            ran = await run(kernel, "import matplotlib.pyplot as plt; plt.plot([1])")
            assert "image/png" in ran.of("display_data")[0]["data"]


async def test_rapid_changes_of_list_leave_the_pool_working(tmp_path, environment):
    choices = random.Random(0)
    async with open_pool(tmp_path, size=2, environment=environment) as pool:
        for _ in range(12):
            pool.warm(choices.sample(["clean", "last", "noisy"], choices.randrange(3)))
            acquiring = asyncio.ensure_future(pool.acquire())
            await asyncio.sleep(choices.choice([0, 0.005, 0.2]))
            pool.warm(["last"])
            if choices.random() < 0.5 and acquiring.cancel():
                await asyncio.wait([acquiring])
            else:
                await (await acquiring).close()
        await asyncio.wait_for(pool.ready(), 60)
        async with kernel_of(pool) as kernel:
            assert await imported(kernel, ["clean", "last"]) == "last"
    await eventually(lambda: str(tmp_path) not in map(_cwd, psutil.Process().children(True)))


@pytest.mark.parametrize("turns", range(4))
async def test_a_start_that_is_cancelled_as_the_kernel_gets_ready_ends_it(tmp_path, turns):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = KernelProcess(ours, tmp_path)
        starting = asyncio.ensure_future(process.started(60))
        await asyncio.sleep(0)
        theirs.sendall(b'{"ready": true}\n')
        for _ in range(turns):
            await asyncio.sleep(0)
        assert starting.cancel()
        await asyncio.wait([starting])
        assert starting.cancelled() and process.death


async def test_a_pool_of_none_keeps_no_process_but_can_start_one_early(tmp_path):
    def processes():
        return [p for p in psutil.Process().children(True) if _cwd(p) == str(tmp_path)]

    async with open_pool(tmp_path, size=0) as pool:
        pool.warm(["json"])
        await pool.ready()
        assert not processes()
        pool.prepare()
        early = processes()[0].pid
        async with kernel_of(pool) as kernel:
            assert await printed(kernel, "import os; print(os.getppid())") == str(early)
        await eventually(lambda: not processes())


async def test_dead_spares_and_a_dead_fork_server_are_replaced(tmp_path):
    async with open_pool(tmp_path) as pool:
        pool.warm([])
        await pool.ready()
        ours = [p for p in psutil.Process().children(True) if _cwd(p) == str(tmp_path)]
        for process in reversed(ours):
            if is_running(process.pid):
                process.send_signal(9)
        await eventually(lambda: not any(is_running(process.pid) for process in ours))
        async with kernel_of(pool) as kernel:
            assert await printed(kernel, "print(1)") == "1"


@both_ways
async def test_a_kernel_that_cannot_start_says_why(tmp_path, fork):
    missing = dataclasses.replace(own_environment(), python=tmp_path / "python")
    (tmp_path / "zmq.py").write_text("raise ImportError('no sockets today')")
    for options, reason in [
        ({"environment": missing}, "No such file"),
        ({"variables": {"PYTHONHASHSEED": "nonsense"}}, "PYTHONHASHSEED"),
        ({"variables": {"PYTHONPATH": str(tmp_path)}}, "no sockets today"),
    ]:
        async with open_pool(tmp_path, fork=fork, **options) as pool:
            pool.warm([])
            with pytest.raises(KernelDied, match=reason):
                await pool.acquire()


@both_ways
@pytest.mark.parametrize("crash", [False, True], ids=["closed", "crashed"])
async def test_a_kernel_takes_its_children_with_it(tmp_path, fork, crash):
    async with open_pool(tmp_path, size=int(fork)) as pool, kernel_of(pool) as kernel:
        pids = json.loads(await printed(kernel, START_CHILDREN))
        if crash:
            with pytest.raises(KernelDied):
                await run(kernel, "os.abort()")
        else:
            await kernel.close()
        assert not any(map(is_running, pids))
        assert not kernel.connection_file.parent.exists()
    await eventually(lambda: str(tmp_path) not in map(_cwd, psutil.Process().children(True)))


@both_ways
async def test_nothing_outlives_a_killed_server_even_under_a_subreaper(tmp_path_factory, fork):
    temp = tmp_path_factory.mktemp("t")
    server = [sys.executable, "-c", SERVER, str(fork), START_CHILDREN]
    with subprocess.Popen(
        [sys.executable, "-c", SUBREAPER, *server],
        cwd=temp,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as subreaper:
        pid = int(subreaper.stdout.readline())
        assert subreaper.stdout.readline() == b"busy\n"
        family = psutil.Process(pid).children(recursive=True)
        sockets = {c.laddr for p in family for c in p.net_connections("unix") if c.laddr}
        assert sockets and sum(process.name() == "sleep" for process in family) == 2
        os.kill(pid, 9)
        await eventually(lambda: not any(is_running(process.pid) for process in family))
        assert not any(Path(*Path(socket).parts[:3]).exists() for socket in sockets)


def _cwd(process):
    try:
        return process.cwd()
    except psutil.Error:
        return None
