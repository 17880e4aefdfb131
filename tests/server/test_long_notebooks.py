"""A change that concerns many cells is taken in by steps, between which others are served."""

import asyncio

import pytest

from strata.cache.validator import CacheValidator
from strata.scheduler import statuses
from strata.scheduler.statuses import CellChanged
from strata.session import open_document
from strata.session.errors import SessionGone
from strata.session.events import NotebookChanged

CHAIN = {"c0": "x0 = 1"} | {f"c{i}": f"x{i} = x{i - 1} + 1" for i in range(1, 12)}
BELOW = list(CHAIN)[1:]


def use_steps_of(monkeypatch, cells):
    for module in (statuses, open_document):
        monkeypatch.setattr(module, "CELLS_PER_STEP", cells)


@pytest.fixture
def validated(monkeypatch):
    """The position of each cell as it is validated."""
    positions, validate = [], CacheValidator._validate
    monkeypatch.setattr(
        CacheValidator, "_validate", lambda self, i: positions.append(i) or validate(self, i)
    )
    return positions


async def ready_chain(api, name="study"):
    nb = await api.notebook(CHAIN, name=name)
    await nb.run("c11")
    return nb


async def edit_until_half_validated(nb, validated):
    validated.clear()
    edit = asyncio.create_task(nb.session.cells.edit("c0", "x0 = 2"))
    while not validated:
        await asyncio.sleep(0)
    assert len(validated) < len(CHAIN) and not edit.done()
    return edit


async def test_a_client_gets_the_same_frames_whatever_the_size_of_a_step(serve, monkeypatch):
    api, heard = serve(), []
    for size in (200, 3):
        use_steps_of(monkeypatch, size)
        nb = await ready_chain(api, f"steps of {size}")
        client = await nb.connect()
        await client.sync()
        client.frames.clear()
        client.send("cell_source_update", cell_id="c0", source="x0 = 2")
        await client.expect("cell_status", cell_id="c11", status="stale")
        await nb.request("DELETE", "/cells/c5")
        client.send("cell_source_update", cell_id="c0", source="x0 = 1")
        await client.sync()
        kinds = [frame["type"] for frame in client.frames if frame["type"] != "presence"]
        heard.append((kinds, client.seen("cell_status")))
    assert heard[0] == heard[1]
    assert [each["cell_id"] for each in heard[1][1][: len(CHAIN)]] == list(CHAIN)


async def test_a_run_asked_for_between_steps_uses_the_edit(serve, monkeypatch, validated):
    use_steps_of(monkeypatch, 2)
    nb = await ready_chain(serve())
    edit = await edit_until_half_validated(nb, validated)
    assert (await nb.run("c11"))["outputs"]["x11"]["preview"] == 13
    await edit


async def test_an_edit_that_is_cancelled_between_steps_is_announced(serve, monkeypatch, validated):
    use_steps_of(monkeypatch, 2)
    nb, events = await ready_chain(serve()), []
    nb.session.events.subscribe(events.append, NotebookChanged, CellChanged)
    edit = await edit_until_half_validated(nb, validated)
    edit.cancel()
    await asyncio.wait([edit])
    assert isinstance(events[0], NotebookChanged)
    assert [event.cell_id for event in events[1:] if event.status == "stale"] == BELOW


async def test_closing_between_steps_keeps_the_edit(serve, monkeypatch, validated):
    use_steps_of(monkeypatch, 2)
    nb = await ready_chain(serve())
    edit = await edit_until_half_validated(nb, validated)
    await nb.session.close()
    with pytest.raises(SessionGone):
        await edit
    assert (nb.path / "cells" / "c0.py").read_text().strip() == "x0 = 2"


async def test_only_a_setting_that_bears_on_results_has_cells_validated_again(serve, validated):
    nb = await ready_chain(serve())
    validated.clear()
    await nb.put("/name", name="Another")
    await nb.put("/timeout", timeout=77)
    assert not validated
    assert (await nb.cell("c3")).items() >= {"status": "ready", "timeout": 77}.items()
    await nb.put("/env", env={"REGION": "south"})
    assert (await nb.cell("c3"))["status"] == "idle"


async def test_a_new_parameter_value_has_only_its_readers_validated_again(serve, validated):
    cells = {"top": "# @parameters\nstep = 1"} | CHAIN | {"reader": "print(x11 + step)"}
    nb = await serve().notebook(cells)
    await nb.run("reader")
    for step, total in (("5", 17), ("7", 19), (None, 13)):
        validated.clear()
        await nb.put("/parameters", values={"step": step})
        assert set(validated) == {0, len(cells) - 1}
        assert (await nb.cell("reader"))["status"] == ("stale" if step else "ready")
        assert (await nb.run("reader"))["stdout"] == f"{total}\n"
