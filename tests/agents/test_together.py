"""MCP, the viewer and the assistant are clients of one session, under one set of rules."""

import json
import subprocess
import sys

from strata.notebook.protocol import Scope
from strata.server.tools import TOOLS
from tests.support.agents import agent_at, viewer_of
from tests.support.folders import contents
from tests.support.models import Says
from tests.support.server import EXECUTE, READ, WRITE, seats


async def test_an_agent_builds_and_runs_a_notebook_while_others_watch(serve, gate):
    api = serve()
    notebook = await api.notebook({})
    socket = await notebook.connect()
    async with viewer_of(api.url, notebook.id) as screen, agent_at(api.url) as agent:
        [listed] = (await agent("list_notebooks"))["notebooks"]
        assert (await agent.open(listed["path"]))["session_id"] == notebook.id
        rate = await agent.add("rate = 6")
        total = await agent.add(f"print('adding', 'up', flush=True)\n{gate.source}rate * 707")
        await agent("agent_note", text="Now for the total")
        await screen.shows("○ rate = 6", "[robot]", "mcp: Now for the total")
        await socket.expect("agent_note", source="mcp", text="Now for the total")
        assert [c["created_by"] for c in socket.seen("notebook_state")[-1]["cells"]] == [
            "robot"
        ] * 2
        assert seats(socket.seen("presence")[-1])["robot"] == total

        assert not (await agent("run_cell", cell_id=total, wait_seconds=0))["finished"]
        await socket.expect("cell_console", cell_id=total)
        await screen.shows("✓ rate = 6", "▶", "adding up")
        assert "adding up" in (await agent("get_output", cell_id=total))["output"]["text"]
        gate.release()
        assert (await agent("wait_for_run"))["finished"]
        assert (await agent("get_output", cell_id=total))["output"]["text"] == "adding up\n4242\n"
        assert (await socket.expect("cell_output", cell_id=total))["display"]["preview"] == 4242
        await screen.shows("4242", but_not=["▶"])

        edited = await agent("edit_cell", cell_id=rate, replace="6", source="7")
        assert total in edited["stale_cells"]
        stale = await socket.expect("cell_status", cell_id=total, status="stale")
        cause = stale["causality"]["details"][0]["message"]
        assert (await agent("get_dag"))["not_ready"][-1]["causes"][0] == cause
        assert (await agent("get_dag"))["not_ready"][-1]["caused_by"] == [rate]
        await screen.shows("rate = 7", cause[:40])
        await screen.press("c")
        await screen.shows("Its source has changed.")

        await screen.press("a")
        await socket.expect("run_finished", success=True)
        assert "4949" in (await agent("get_output", cell_id=total))["output"]["text"]


async def test_a_read_only_key_runs_nothing_through_any_of_them(service, bearer, models, tally):
    api, reader = service(), bearer("bob", READ)
    owner = bearer("ann", READ, WRITE, EXECUTE)
    notebook = await api.notebook({"a": tally.source}, name="acme/study", headers=owner)
    before = contents(notebook.path / "cells")
    async with agent_at(api.url, reader, notebook) as agent:
        allowed = await agent.tools()
        assert all(tool.annotations.read_only_hint for tool in allowed.values())
        assert (await agent("get_cell", cell_id="a"))["status"] == "idle"
        for name in TOOLS.keys() - allowed.keys():
            assert TOOLS[name].scope is not Scope.READ
            assert f"needs the {TOOLS[name].scope} scope" in await agent.refused(name, cell_id="a")
        assert {"run_cell", "run_notebook", "run_tests", "evaluate"}.isdisjoint(allowed)

    async with viewer_of(api.url, notebook.id, headers=reader) as screen:
        await screen.shows("cells/a.py")
        for key in ("enter", "R", "a"):
            screen.viewer.clear_notifications()
            await screen.shows(but_not=[EXECUTE])
            await screen.press(key)
            await screen.shows(EXECUTE)

    theirs, socket = await notebook.connect(), await api.connect(notebook.id, reader)
    socket.send("assistant_ask", text="Run it")
    await socket.expect("error", code="insufficient_scope")
    assert models.asked == []
    evaluate = json.dumps({"cell_id": "a", "code": tally.source})
    models.script = [Says("", "tool_calls", ("evaluate", evaluate))]
    theirs.send("assistant_ask", text="Try it")
    while (entry := (await theirs.expect("assistant_entry"))["entry"])["status"] != "waiting":
        pass
    socket.send("assistant_decide", entry_id=entry["id"], approved=True)
    await socket.expect("error", code="insufficient_scope")
    socket.send("assistant_sync")
    assert (await socket.expect("assistant_state"))["entries"] == []
    assert socket.seen("assistant_entry") == []
    assert (tally.count, contents(notebook.path / "cells")) == (0, before)
    await notebook.run("a")
    assert tally.count == 1, "the owner can run it"


def test_a_server_starts_without_the_heavy_packages():
    code = (
        "import sys, strata.server.app, strata.cli.remote, strata.cli.agents; print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"mcp", "textual", "starlette", "openai", "anthropic"}
