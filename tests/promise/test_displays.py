"""A display shows what the last cell that updated it left there."""

import asyncio

import pytest

from strata.kernels.outputs import Displayed
from strata.scheduler.statuses import CellChanged, CellFinished

FIRST = "handle = display('waiting', display_id=True)"


def texts(result):
    return [output["data"]["text/plain"] for output in result.displays]


def shown(notebook, cell_id):
    """What a cell shows, which must also be what clients were last told."""
    events = [e for e in notebook.events if isinstance(e, CellChanged) and e.cell_id == cell_id]
    assert texts(events[-1].result) == texts(notebook.runner.state(cell_id).result)
    return texts(events[-1].result)


def test_an_update_lasts_as_long_as_the_result_that_made_it(drive):
    notebook = drive({"first": FIRST, "second": "handle.update('half')\nhandle.update('done')"})
    notebook.run()
    assert (shown(notebook, "first"), shown(notebook, "second")) == (["'done'"], [])
    live = [e for e in notebook.events if isinstance(e, (Displayed, CellFinished))]
    assert [e.output["data"]["text/plain"] for e in live[2:4]] == ["'half'", "'done'"]
    assert {e.cell_id for e in live[2:4]} == {"first"}
    notebook.restart()
    assert shown(notebook, "first") == ["'done'"]
    assert texts(notebook.run("first")["first"]) == ["'done'"]
    assert notebook.executed("first", "rerun") == ["first"]
    assert (notebook.statuses(), shown(notebook, "first")) == ("ready ready", ["'done'"])
    notebook.edit("second", "handle.update('again')")
    assert shown(notebook, "first") == ["'waiting'"]
    assert notebook.executed() == ["second"]
    assert shown(notebook, "first") == ["'again'"]
    manifest = notebook.path / "notebook.toml"
    manifest.write_text(manifest.read_text().rpartition("[[cells]]")[0])
    notebook.edit("first", FIRST)
    assert shown(notebook, "first") == ["'waiting'"]


def test_the_lowest_update_wins_and_none_goes_down(drive):
    update = "from IPython.display import *\nupdate_display({!r}, display_id='x')\nclear_output()"
    cells = {
        "early": update.format("early"),
        "first": "display('waiting', display_id='x');",
        "again": "display('again', display_id='x');",
        "last": update.format("last"),
    }
    notebook = drive(cells)
    notebook.run()
    for cell_id in ("again", "early"):
        notebook.run(cell_id, "rerun")
    assert [shown(notebook, each) for each in cells] == [[], ["'last'"], ["'last'"], []]
    notebook.edit("last", "pass")
    assert [shown(notebook, each) for each in cells] == [[], ["'again'"], ["'again'"], []]


def test_a_thread_updates_the_display_of_a_cell_that_has_ended(drive):
    timer = "threading.Timer(0.5, display('old', display_id=True).update, [1])"
    notebook = drive({"first": f"import threading\n{timer}.start()"})
    notebook.run()

    async def updated():
        async with asyncio.timeout(10):
            while shown(notebook, "first") != ["1"]:
                await asyncio.sleep(0.02)

    notebook.loop.run(updated())
    notebook.restart()
    assert shown(notebook, "first") == ["'old'"]


@pytest.mark.parametrize(
    ("quiet", "loud"),
    [("6;", "6  # ;"), ("6;  # a; b\n\n# c", "6  # a;\n\n# ;"), ("'6;#';", "'6;#'")],
)
def test_only_a_semicolon_in_the_code_hides_a_result(drive, quiet, loud):
    notebook = drive({"show": quiet})
    assert not notebook.run()["show"].displays
    notebook.edit("show", loud)
    assert notebook.run()["show"].displays
