import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from jupyter_client import BlockingKernelClient

from strata.kernels.outputs import ConsoleWritten
from tests.support.kernels import PATIENCE
from tests.support.server import eventually

TOKEN = "a-dummy-token"


@contextmanager
def running(*arguments, cwd):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=cwd, **quiet) as process:
        try:
            yield process
        finally:
            process.terminate()


def written(folder, pattern):
    def read():
        texts = [path.read_text() for path in folder.glob(pattern)]
        return texts and texts[0].rstrip().endswith("}") and json.loads(texts[0])

    return eventually(read, f"{pattern} to be written")


class Theirs:
    """A kernel with work loaded, and its owner's own client."""

    def __init__(self, setting, connection):
        self.setting, self.client = setting, BlockingKernelClient()
        self.client.load_connection_info(connection)
        self.client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        self.run("loaded = [1, 2]")

    def run(self, code="", value="None"):
        reply = self.client.execute(
            code, user_expressions={"v": value}, reply=True, timeout=PATIENCE
        )
        return reply["content"]["user_expressions"]["v"]["data"]["text/plain"]


@pytest.fixture
def by_file(tmp_path):
    with running("ipykernel_launcher", "-f", tmp_path / "theirs.json", cwd=tmp_path) as process:
        theirs = Theirs("existing:../theirs.json", written(tmp_path, "theirs.json"))
        theirs.process = process
        yield theirs
        theirs.client.stop_channels()


@pytest.fixture
def by_url(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_TOKEN", TOKEN)
    runtime = tmp_path / "jupyter-own" / "RUNTIME"
    options = ("--ip=127.0.0.1", "--port=0", "--allow-root", "--ServerApp.base_url=/user/me/")
    with running("jupyter_server", *options, cwd=tmp_path):
        url = f"http://127.0.0.1:{written(runtime, 'jpserver-*.json')['port']}/user/me"
        wish = {"path": "my work.ipynb", "type": "notebook", "kernel": {"name": "python3"}}
        headers = {"Authorization": f"token {TOKEN}"}
        with httpx.Client(headers=headers, timeout=PATIENCE, trust_env=False) as http:
            kernel = http.post(f"{url}/api/sessions", json=wish).json()["kernel"]["id"]
        theirs = Theirs(f"{url}/api/kernels/{kernel}", written(runtime, "kernel-*.json"))
        theirs.url = url
        yield theirs
        theirs.client.stop_channels()


async def cancel_once_it_prints(nb, cell):
    heard = asyncio.Event()
    nb.session.events.subscribe(lambda event: isinstance(event, ConsoleWritten) and heard.set())
    run = asyncio.ensure_future(nb.run(cell))
    await heard.wait()
    await nb.session.runs.cancel()
    assert (await run).outcome == "cancelled"


@pytest.mark.parametrize("way", ["by_file", "by_url"])
async def test_cells_use_a_running_kernel_and_leave_it_be(study, request, way):
    theirs = request.getfixturevalue(way)
    there = f"# @kernel {theirs.setting}\n"
    cells = {
        "a": "factor = 10\nlarge = 'x' * 12_000_000",
        "b": there + "scaled = [n * factor for n in loaded]\ncopied = large\nprint(scaled)",
        "c": "print(sum(scaled), len(copied))",
        "d": there + "import time\nprint('begun', flush=True)\ntime.sleep(600)",
    }
    nb = await study(cells)
    assert await nb.printed("c") == "30 12000000"
    theirs.run("loaded.append(3)")
    assert (await nb.printed("b"), nb.ran) == ("[10, 20, 30]", ["b"])
    assert await nb.printed("c") == "60 12000000"

    await cancel_once_it_prints(nb, "d")
    nb.session.runner.kernels.restart()
    await nb.close()
    names = "sorted(n for n in globals() if n[0] != '_' and n.islower())"
    expected = "'copied exit factor get_ipython large loaded open quit scaled time'"
    assert theirs.run(value=f"' '.join({names})") == expected
    assert theirs.run(value="loaded") == "[1, 2, 3]"


async def test_their_work_is_not_interrupted_nor_a_stubborn_kernel_killed(study, by_file, tmp_path):
    stubborn = """
import os, time
print('begun', flush=True)
while not os.path.exists('second'):
    try: time.sleep(0.01)
    except KeyboardInterrupt: pass
"""
    cells = {"a": "print(loaded)", "b": "# @timeout 0.5\nloaded = 'ours'"}
    nb = await study(cells, f'kernel = "{by_file.setting}"\n')
    await nb.printed("a")
    by_file.client.execute(
        "import os, time\nopen('busy', 'w').close()\n"
        "while not os.path.exists('first'): time.sleep(0.01)\nloaded.append('finished')"
    )
    eventually((tmp_path / "busy").exists, "their work to begin")
    assert "timed out" in await nb.error("b")
    (tmp_path / "first").touch()
    assert await nb.printed("a") == "[1, 2, 'finished']"

    nb.edit("b", stubborn)
    await cancel_once_it_prints(nb, "b")
    (tmp_path / "second").touch()
    assert await nb.printed("a") == "[1, 2, 'finished']"

    nb.edit("b", "import os; os._exit(1)")
    assert "has ended" in await nb.error("b")
    assert "has ended" in await nb.error("a")


async def test_a_notebook_s_url_serves_and_a_wrong_one_says_what_there_is(
    study, by_url, monkeypatch
):
    settings = {
        "notebook": f"{by_url.url}/lab/tree/my%20work.ipynb",
        "server": by_url.url,
        "kernel": f"{by_url.url}/api/kernels/0-0-0-0-0",
        "token": f"{by_url.setting}?token=wrong-one",
        "file": "existing:nothing.json",
        "manifest": "existing:notebook.toml",
    }
    nb = await study({cell: f"# @kernel {each}\nprint(loaded)" for cell, each in settings.items()})
    assert await nb.printed("notebook") == "[1, 2]"
    assert f"{by_url.setting} (my work.ipynb)" in await nb.error("server")
    assert "404" in await nb.error("kernel")
    message = await nb.error("token")
    assert "refused the token" in message and "wrong-one" not in message
    assert "no connection file" in await nb.error("file")
    assert "no connection file" in await nb.error("manifest")


async def test_the_owner_restarts_the_kernel_and_then_shuts_it_down(study, by_url):
    nb = await study({"a": "n = 1", "b": f"# @kernel {by_url.setting}\n# @timeout 20\nprint(n)"})
    assert await nb.printed("b") == "1"
    headers = {"Authorization": f"token {TOKEN}"}
    async with httpx.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False) as http:
        (await http.post(f"{by_url.setting}/restart")).raise_for_status()
        assert await nb.printed("b") == "1"
        (await http.delete(by_url.setting)).raise_for_status()
    assert "404" in await nb.error("b")
