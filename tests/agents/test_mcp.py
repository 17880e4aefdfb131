"""The tools, through the official SDK's client."""

import base64
import sys

import pytest

from strata.notebook.secrets import MASK
from tests.support.agents import agent_at
from tests.support.packages import write_project, write_wheel
from tests.support.server import EXECUTE, READ, WRITE

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
PNG += "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_cells_are_added_moved_edited_and_deleted(serve, mode):
    api = serve()
    notebook = await api.notebook({"a": "x = 1", "b": "y = x"})
    async with agent_at(api.url, {"X-Strata-Author": "pair"}, notebook, mode=mode) as agent:
        prose = await agent.add("# Café", language="markdown", before="a")
        assert (await agent("move_cell", cell_id=prose, index=99))["cell_ids"] == ["a", "b", prose]
        read = await agent("get_cell", cell_id="a")
        assert (read["source"], read["needed_by"]) == ({"text": "x = 1"}, ["b"])
        await agent("edit_cell", cell_id="a", source="x = 2", base_hash=read["source_hash"])
        assert (await agent("get_dag"))["edges"][0]["variable"] == "x"
        assert (await agent("delete_cell", cell_id="b"))["deleted"] == "b"
    cells = (await notebook.get("/cells"))["cells"]
    assert [(c["source"], c["updated_by"]) for c in cells] == [
        ("x = 2", "pair"),
        ("# Café", "pair"),
    ]


async def test_a_mistake_is_answered_with_its_remedy(serve):
    api = serve(notebook_cell_lock_seconds=600)
    notebook = await api.notebook({"load": "x = 1 + 1", "fit": "y = x"})
    await notebook.put("/cells/fit", source="y = -x", author="ann")
    mistakes = [
        ("run_cell", {"cell_id": "lod"}, "The cells are: load, fit"),
        ("add_cell", {"source": "", "after": "lod"}, "The cells are: load, fit"),
        ("run_cell", {"cell": "load"}, "run_cell takes session_id, cell_id"),
        ("run_cell", {"cell_id": "load", "mode": "again"}, "'normal', 'rerun' or 'force'"),
        ("run", {}, "The tools are: list_notebooks"),
        ("get_dag", {"session_id": "study"}, "open_notebook"),
        ("edit_cell", {"cell_id": "load", "source": "2", "replace": "1"}, "2 times"),
        ("edit_cell", {"cell_id": "load", "source": "", "base_hash": "old"}, "get_cell"),
        ("edit_cell", {"cell_id": "load", "source": f"key = '{MASK}'"}, "stands for a secret"),
        ("edit_cell", {"cell_id": "fit", "source": ""}, "ann changed this cell moments ago"),
        ("run_tests", {"cell_id": "load"}, "has no tests"),
        ("add_dependency", {"package": "--index-url x"}, "--index-url x"),
    ]
    async with agent_at(api.url, notebook=notebook) as agent:
        for tool, arguments, remedy in mistakes:
            assert remedy in await agent.refused(tool, **arguments)
        sources = [cell["source"]["text"] for cell in (await agent("get_notebook"))["cells"]]
        assert sources == ["x = 1 + 1", "y = -x"]


async def test_outputs_come_in_pages_with_pictures_and_without_secrets(serve):
    api = serve()
    cells = {
        "long": "import os\nprint('é' * 7995 + os.environ['API_KEY'] + 'z' * 9000)",
        "plots": f"for _ in range(5): display({{'image/png': {PNG!r}}}, raw=True)",
        "fails": "print('before')\nbad = 1 / 0",
        "after": "bad",
    }
    notebook = await api.notebook(cells)
    await notebook.put("/env", env={"API_KEY": "hunter2-hunter2"})
    async with agent_at(api.url, notebook=notebook) as agent:
        page = (await agent("run_cell", cell_id="long"))["output"]
        text = page["text"]
        while offset := page.get("next_offset"):
            page = (await agent("get_output", cell_id="long", offset=offset))["output"]
            text += page["text"]
        assert text == "é" * 7995 + MASK + "z" * 9000 + "\n"

        ran = await agent("run_notebook", cells="stale")
        assert ran["outcomes"] == {"ok": 1, "error": 1, "skipped": 1}
        assert "ZeroDivisionError" in ran["failures"][0]["error"]
        shown = (await agent("get_output", cell_id="fails"))["output"]["text"]
        assert shown.startswith("before\n") and "bad = 1 / 0" in shown and "\x1b" not in shown

        assert (await agent("get_output", cell_id="plots"))["output"]["next_picture"] == 4
        assert len(agent.pictures) == 4
        await agent("get_output", cell_id="plots", picture=4)
        [picture] = agent.pictures
        assert (picture.mime_type, base64.b64decode(picture.data)[1:4]) == ("image/png", b"PNG")


async def test_secrets_written_into_the_notebook_are_masked(serve):
    api = serve()
    top = '[connections.db]\ndriver = "sqlalchemy"\nurl = "postgresql://ann:in-the-url@db.test/x"\n'
    source = "# @env TOKEN=in-a-comment\nword = 'in-the-url'"
    async with agent_at(api.url, notebook=await api.notebook({"a": source}, top)) as agent:
        shown = (await agent("get_cell", cell_id="a"))["source"]["text"]
    assert shown == f"# @env TOKEN={MASK}\nword = '{MASK}'"


async def test_a_long_notebook_comes_in_pages(serve):
    api = serve()
    cells = {f"c{number}": f"x{number} = '{'.' * 3000}'" for number in range(30)}
    async with agent_at(api.url, notebook=await api.notebook(cells)) as agent:
        first = await agent("get_notebook")
        rest = await agent("get_notebook", offset=first["next_offset"])
    assert [cell["cell_id"] for cell in first["cells"] + rest["cells"]] == list(cells)
    assert first["cells"][0]["source"]["total_characters"] == len(cells["c0"])


async def test_evaluating_testing_and_cancelling(serve, gate):
    api = serve()
    notebook = await api.notebook({"a": "rows = [1, 2]", "b": "n = len(rows)", "slow": gate.source})
    tests = "def test_n(cell):\n    assert cell.n == 2\ndef test_not(cell):\n    assert cell.n == 3"
    async with agent_at(api.url, notebook=notebook) as agent:
        await agent("set_tests", cell_id="b", source=tests)
        tested = await agent("run_tests", cell_id="b")
        assert (tested["passed"], tested["failures"][0]["name"]) == (1, "test_not")
        assert (await agent("evaluate", cell_id="b", code="rows.pop()"))["result"] == "2"
        assert "NameError" in (await agent("evaluate", cell_id="b", code="nothing"))["error"]
        assert (await agent("run_cell", cell_id="b"))["outcomes"] == {"cached": 1}

        await agent("run_cell", cell_id="slow", wait_seconds=0)
        assert (await agent("run_cell", cell_id="a", wait_seconds=0))["queued"] == 1
        assert await agent("cancel_run") == {"cancelled": True}
        assert (await agent("wait_for_run"))["not_ready"] == ["slow"]


async def test_creating_a_notebook_and_managing_dependencies(serve, tmp_path):
    api = serve()
    async with agent_at(api.url) as agent:
        made = await agent("create_notebook", name="Sales")
        assert (await agent("list_notebooks"))["notebooks"] == [
            {"path": made["path"], "name": "Sales", "session_id": made["session_id"]}
        ]
        assert "must be inside" in await agent.refused("open_notebook", path=str(tmp_path))
        write_project(api.storage / "sales", python="=={}.{}.*".format(*sys.version_info))
        await agent.open("sales")
        wheel = write_wheel(tmp_path / "wheels", "answers")
        added = await agent("add_dependency", package=f"answers @ {wheel.as_uri()}")
        assert added["status"] == "completed"
        assert (await agent("list_dependencies"))["locked"]["answers"] == "1.0"
        await agent("remove_dependency", package="answers")
        assert (await agent("list_dependencies"))["declared"] == {}
        assert "answers" in await agent.refused("remove_dependency", package="answers")


async def test_another_tenants_session_looks_missing(service, bearer):
    api = service()
    ann = bearer("ann", READ, WRITE, EXECUTE)
    notebook = await api.notebook({"a": "x = 1"}, name="acme/study", headers=ann)
    async with agent_at(api.url, bearer("zed", READ, WRITE, EXECUTE, tenant="zenith")) as agent:
        assert (await agent("list_notebooks"))["notebooks"] == []
        assert "must be inside" in await agent.refused("open_notebook", path=str(notebook.path))
        missing = await agent.refused("get_notebook", session_id="0" * 32)
        assert await agent.refused("get_notebook", session_id=notebook.id) == missing
    async with agent_at(api.url, bearer("bob", READ)) as agent:
        assert (await agent("list_notebooks"))["notebooks"][0]["session_id"] is None
    async with agent_at(api.url, ann | {"X-Strata-Author": "bob"}, notebook) as agent:
        await agent("edit_cell", cell_id="a", source="x = 2")
    assert (await notebook.cell("a"))["updated_by"] == "ann"
    assert (await api.http.post("/mcp", json=PING)).status_code == 401


async def test_the_route_is_off_by_default_and_guarded_like_the_rest(serve):
    off = await serve(mcp_enabled=False).http.post("/mcp", json=PING)
    assert (off.status_code, "STRATA_MCP_ENABLED" in off.text) == (404, True)
    http = serve().http
    assert (await http.post("/mcp", json=PING)).json()["result"] == {}
    for headers, status in ({"Origin": "http://other.test"}, 403), ({"Host": "other.test"}, 400):
        assert (await http.post("/mcp", json=PING, headers=headers)).status_code == status
    broken = await http.post("/mcp", content="{", headers={"Content-Type": "application/json"})
    assert (broken.status_code, broken.json()["error"]["code"]) == (400, -32700)
    assert (await http.get("/mcp")).status_code == 405
