"""Loops give what a `for` loop would, and never repeat a pass that is stored."""

import pytest

from tests.support.api import until


def passes(nb):
    return [frame.iteration for frame in nb.frames]


async def test_a_loop_stops_at_its_condition_and_shows_its_last_result(study):
    body = "# @loop max_iter=10 carry=n\n# @loop_until n > limit\nn *= 2\nprint(n)\nn"
    nb = await study({"seed": "n = 1", "most": "limit = 5", "loop": body, "show": "print(n)"})
    assert await nb.printed("show") == "8"
    assert [frame.until_reached for frame in nb.frames] == [False, False, True]
    result = nb.session.runner.state("loop").result
    assert result.console("stdout") == "2\n4\n8\n"
    assert [each["data"]["text/plain"] for each in result.displays] == ["8"]
    nb.replace("most", "5", "20")
    assert await nb.printed("show") == "32"


async def test_a_raised_limit_goes_on_with_all_state_as_a_for_loop_would(study):
    seed = "import random\nrandom.seed(4)\nn = 0\nlog = []\nsame = log\ngone = 1"
    body = "n += random.random()\nlog.append(n)\nprint(len(same))\nif len(log) == 2: del gone"
    show = "print(n, same, random.random(), 'gone' in globals())"
    nb = await study({"seed": seed, "loop": f"# @loop max_iter=3 carry=n\n{body}", "show": show})
    await nb.printed("show")
    await nb.reopen()
    nb.replace("loop", "max_iter=3", "max_iter=5")
    resumed = await nb.printed("show")
    assert passes(nb) == [3, 4]
    assert await nb.printed("loop") == "1\n2\n3\n4\n5"
    nb.replace("loop", "max_iter=5", "max_iter=1")
    assert (await nb.printed("loop"), passes(nb)) == ("1", [])
    nb.edit("loop", "for _ in range(5):\n    " + body.replace("\n", "\n    "))
    assert await nb.printed("show") == resumed


async def test_a_loop_resumes_after_its_kernel_dies(study):
    crash = "if n == 3 and os.path.exists('BOMB'.lower()): os._exit(1)"
    body = f"# @loop max_iter=5 carry=n\n{crash}\nn += 1\nprint(n)"
    nb = await study({"seed": "import os\nn = 0", "loop": body})
    (nb.path / "bomb").touch()
    assert (await nb.run("loop")).failure.code == "kernel_died"
    assert len(nb.session.runner.stored_runs.passes("loop", "n")) == 3
    (nb.path / "bomb").unlink()
    await nb.reopen()
    assert (await nb.printed("loop"), passes(nb)) == ("1\n2\n3\n4\n5", [3, 4])
    await nb.printed("loop", "rerun")
    assert passes(nb) == [0, 1, 2, 3, 4]


async def test_a_cancelled_endless_loop_keeps_its_passes(study):
    nb = await study({"seed": "n = 0", "loop": "# @loop max_iter=999999999 carry=n\nn += 1"})
    nb.session.runs.start_cell("loop")
    await until(lambda: len(nb.frames) > 3)
    await nb.session.runs.cancel()
    assert nb.status("loop") == "idle"
    nb.replace("loop", "999999999", "3")
    await nb.printed("loop")
    assert passes(nb) == []


async def test_passes_are_run_again_from_the_first_whose_file_changed(study):
    body = "# @loop max_iter=3 carry=total\ntotal = total + [open(str(len(total))).read()]"
    nb = await study({"seed": "total = []", "loop": body, "show": "print(total)"})
    for name in "012":
        (nb.path / name).write_text(f"v{name}")
    await nb.printed("show")
    (nb.path / "1").write_text("new")
    assert (await nb.printed("show"), passes(nb)) == ("['v0', 'new', 'v2']", [1, 2])


async def test_a_loop_that_writes_checkpoints_resumes_only_while_they_are_intact(study):
    body = "# @loop max_iter=2 carry=n\nn += 1\nPath('last.txt').write_text(str(n));"
    nb = await study({"seed": "from pathlib import Path\nn = 0", "loop": body})
    await nb.printed("loop")
    nb.replace("loop", "=2", "=3")
    await nb.printed("loop")
    assert passes(nb) == [2]
    (nb.path / "last.txt").unlink()
    await nb.printed("loop")
    assert (passes(nb), (nb.path / "last.txt").read_text()) == ([0, 1, 2], "3")


async def test_a_loop_over_a_generator_is_replayed_from_the_start(study):
    cells = {
        "seed": "items = (i * i for i in range(9))\nn = 0",
        "loop": "# @loop max_iter=2 carry=n\nn += next(items)",
        "show": "print(n, next(items))",
    }
    nb = await study(cells)
    assert await nb.printed("show") == "1 4"
    await nb.reopen()
    nb.replace("loop", "=2", "=4")
    assert await nb.printed("show") == "14 16"


async def test_a_volatile_loop_runs_every_pass_again(study):
    body = "# @loop max_iter=2 carry=n\nn += 1\ntoday = datetime.date.today()"
    nb = await study({"seed": "import datetime\nn = 0", "loop": body})
    await nb.printed("loop")
    await nb.printed("loop")
    assert passes(nb) == [0, 1]


async def test_another_loop_starts_from_a_pass(study):
    cells = {
        "seed": "n = [0]",
        "main": "# @loop max_iter=4 carry=n\nn[0] += 1",
        "fork": "# @loop max_iter=2 carry=n start_from=main@iter=1\nn[0] *= 10\nprint(n)",
    }
    nb = await study(cells)
    assert await nb.printed("fork") == "[20]\n[200]"
    nb.replace("main", "=4", "=5")
    assert await nb.printed("fork") == "[20]\n[200]"
    assert [frame.cell_id for frame in nb.frames] == ["main"]
    nb.replace("main", "+= 1", "+= 2")
    assert await nb.printed("fork") == "[40]\n[400]"
    nb.replace("fork", "iter=1", "iter=7")
    assert "cell main has passes 0 to 4" in await nb.error("fork")


async def test_a_pass_that_was_evicted_is_made_again_for_a_fork(study):
    fork = "# @loop max_iter=1 carry=n start_from=main@iter=0\nprint(n)"
    nb = await study({"seed": "n = 0", "main": "# @loop max_iter=3 carry=n\nn += 1", "fork": fork})
    await nb.printed("main")
    store = nb.session.runner.store
    store.cap_bytes = 0
    store.evict()
    await nb.reopen()
    assert (await nb.printed("fork"), nb.ran) == ("1", ["main", "fork"])


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("# @loop carry=n\nn += 1", "@loop needs max_iter=N"),
        ("# @loop max_iter=2 carry=m\nn += 1", "carries m"),
        ("# @loop max_iter=2 carry=n\n# @loop_until n / 0\nn += 1", "ZeroDivisionError"),
        ("# @loop max_iter=2 carry=n start_from=seed@iter=0\nn += 1", "is not a loop"),
        ("# @loop max_iter=2 carry=n start_from=nobody@iter=0\nn += 1", "is not a loop"),
    ],
)
async def test_a_bad_loop_fails_with_advice(study, source, advice):
    nb = await study({"seed": "n = 0", "loop": source})
    assert advice in await nb.error("loop")


async def test_progress_frames_and_the_iterations_route(served):
    body = "# @loop max_iter=3 carry=table\ntable = pd.concat([table, table])\nsize = len(table)"
    nb = await served(
        {"seed": "import pandas as pd\ntable = pd.DataFrame({'a': [1]})", "loop": body}
    )
    ws = await nb.connect()
    assert (await nb.get("/cells/loop/iterations"))["iterations"] == []
    assert (await nb.run("loop"))["execution_method"] == "loop"
    frame = await ws.expect("cell_iteration_progress", iteration=1, max_iter=3)
    listed = await nb.get("/cells/loop/iterations")
    assert listed["variable"] == "table"
    assert [each["row_count"] for each in listed["iterations"]] == [2, 4, 8]
    second = listed["iterations"][1]
    assert (second["artifact_uri"], second["content_type"]) == (frame["artifact_uri"], "arrow/ipc")
    assert second["byte_size"] > 0
    assert (await nb.get("/cells/loop/data", artifact_uri=second["artifact_uri"]))["total"] == 4
    assert len((await nb.get("/cells/loop/iterations", variable="size"))["iterations"]) == 3
    assert (await nb.get("/cells/seed/iterations"))["variable"] is None
    assert (await nb.request("GET", "/cells/nobody/iterations")).status_code == 404
