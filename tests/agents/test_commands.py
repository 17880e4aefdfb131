"""`strata mcp` and `strata agent`, as an agent's configuration starts them."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from itertools import takewhile

import pytest
from mcp import StdioServerParameters

from strata.cli.main import main
from strata.client import Client
from tests.support.agents import agent_at, agent_on
from tests.support.cli import Cli
from tests.support.folders import write_folder
from tests.support.server import PATIENCE, READ, cli_command, free_port


def over_stdio(*arguments, **variables):
    program, *rest = [*cli_command(), "mcp", *map(str, arguments)]
    return agent_on(StdioServerParameters(command=program, args=rest, env=os.environ | variables))


async def test_stdio_serves_a_folder_by_itself(tmp_path):
    path = write_folder(tmp_path / "study", {"a": "import os\nos.write(1, b'raw ')\n6 * 7"})
    port = free_port()
    async with over_stdio(path, "--port", port, STRATA_NOTEBOOK_WARM_POOL_SIZE="0") as agent:
        opened = await agent.open(".")
        with Client(f"127.0.0.1:{port}") as tab:
            assert tab.open(str(path)).session_id == opened["session_id"]
        assert "42" in (await agent("run_cell", cell_id="a"))["output"]["text"]


async def test_stdio_relays_to_a_server_under_its_key(service, bearer):
    api = service()
    notebook = await api.notebook({"a": "x = 1"}, name="acme/study", headers=bearer("a", "admin:*"))
    key = bearer("bob", READ)["Authorization"].removeprefix("Bearer ")
    async with over_stdio("--server", api.url, STRATA_API_KEY=key) as agent:
        agent.session = {"session_id": notebook.id}
        assert "run_cell" not in await agent.tools()
        assert (await agent("get_cell", cell_id="a"))["source"]["text"] == "x = 1"
        assert "notebook:execute" in await agent.refused("run_cell", cell_id="a")
        await api.stop()
        assert f"{api.url}/mcp failed" in await agent.refused("get_dag")


async def test_agent_prints_a_configuration_that_works(tmp_path):
    write_folder(tmp_path / "study", {"a": "x = 1"})
    cli = Cli(tmp_path)
    cli.env["STRATA_NOTEBOOK_WARM_POOL_SIZE"] = "0"
    with cli.start("agent", "study", "--port", 0, "--format", "json") as process:
        try:
            lines = takewhile(lambda line: line != "}\n", process.stdout)
            printed = await asyncio.to_thread("".join, lines)
            assert printed, process.stderr.read()
            url = json.loads(printed + "}")["mcpServers"]["strata"]["url"]
            async with agent_at(url.removesuffix("/mcp")) as agent:
                [listed] = (await agent("list_notebooks"))["notebooks"]
                assert (await agent("get_notebook", session_id=listed["session_id"]))["cells"]
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0


def test_stdio_ends_on_a_signal_while_its_input_is_open(tmp_path):
    with Cli(tmp_path).start("mcp", tmp_path, stdin=subprocess.PIPE) as process:
        try:
            print('{"jsonrpc": "2.0", "id": 1, "method": "ping"}', file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == 1
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("command", "package", "extra"),
    [("mcp", "mcp", "mcp"), ("agent", "mcp", "mcp"), ("watch", "textual", "terminal")],
)
def test_a_missing_package_names_its_extra(tmp_path, monkeypatch, capsys, command, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert main([command, str(write_folder(tmp_path / "study", {}))]) == 2
    assert f"`{extra}` extra" in capsys.readouterr().err
