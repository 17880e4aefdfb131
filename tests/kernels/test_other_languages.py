import asyncio
import signal

import nbformat
import pytest

from strata.kernels.outputs import ConsoleWritten
from strata.notebook.ws_payloads import CodeQueryPayload
from strata.session.code_help import CodeHelp
from tests.kernels.conftest import BASH
from tests.support.cli import Cli
from tests.support.folders import write_folder
from tests.support.kernels import eventually, is_running

IN_BASH = 'kernel = "bash"\n'


async def test_cells_depend_in_order_and_an_edit_starts_clean(study):
    nb = await study({"a": "x=1; old=yes", "b": "x=$((x + 1))", "c": "echo $x $old $$"}, IN_BASH)
    *values, shell = (await nb.printed("c")).split()
    assert (values, nb.ran) == (["2", "yes"], ["a", "b", "c"])
    assert [tuple(edge) for edge in nb.session.runner.dag().edges] == [
        ("a", "b", "bash state"),
        ("b", "c", "bash state"),
    ]
    assert nb.session.runner.state("b").defines == nb.session.runner.state("b").references == []

    added = await nb.session.cells.add("echo $x $$", "python")
    assert (await nb.printed(added.id), nb.ran) == (f"2 {shell}", [added.id])

    nb.edit("b", "x=$((x + 10))")
    assert [nb.status(cell) for cell in "abc"] == ["ready", "idle", "stale"]
    assert nb.session.runner.planner.plan("b") == ["a", "b"]
    assert (await nb.printed("c")).split()[:2] == ["11", "yes"]

    nb.edit("a", "x=5")
    assert (await nb.printed("c")).split()[:-1] == ["15"]
    await eventually(lambda: not is_running(int(shell)))


async def test_a_result_stays_ready_but_is_a_hit_only_if_the_cell_says_so(study):
    cells = {"a": "# @cache forever\necho kept", "b": "cat data.txt"}
    nb = await study(cells, IN_BASH)
    (nb.path / "data.txt").write_text("one\n")
    assert await nb.printed("b") == "one"
    await nb.reopen()
    assert nb.status("b") == "ready"
    assert (await nb.printed("a"), nb.ran) == ("kept", [])
    (nb.path / "data.txt").write_text("two\n")
    assert await nb.printed("b") == "two"


async def test_a_failed_cell_leaves_nothing_behind(study):
    nb = await study({"a": "x=1", "b": "x=2; (exit 3)"}, IN_BASH)
    assert await nb.error("b") == "Error: exit status 3"
    nb.edit("b", "echo $x")
    assert await nb.printed("b") == "1"


@pytest.mark.parametrize("mode", ["signal", "message"])
async def test_output_streams_and_a_cancel_interrupts(study, install, mode):
    install("bash", BASH, "bash", interrupt_mode=mode)
    nb = await study({"a": "sh -c 'echo started; exec sleep 600'"}, IN_BASH)
    heard = asyncio.Event()
    nb.session.events.subscribe(lambda event: isinstance(event, ConsoleWritten) and heard.set())
    running = asyncio.ensure_future(nb.run("a"))
    await heard.wait()
    (kernel,) = nb.session.runner.kernels.live
    await nb.session.runs.cancel()
    assert (await running).outcome == "cancelled"
    assert kernel.alive


async def test_one_cell_among_python_with_rich_output_and_completion(study):
    cells = {
        "a": "x = 1",
        "b": "# @kernel BASH\nzebra=1; echo '<b>hi</b>' | displayHTML",
        "c": "print(x)",
    }
    nb = await study(cells)
    assert (await nb.run("b")).outputs[0]["data"]["text/html"].strip() == "<b>hi</b>"
    assert (await nb.printed("c"), nb.ran) == ("1", ["a", "c"])
    query = CodeQueryPayload(request_id="1", cell_id="b", code="echo $zeb", cursor_pos=9)
    reply = await nb.session.feature(CodeHelp).complete(query, "me")
    assert ([match.text for match in reply.matches], reply.cursor_start) == (["$zebra"], 5)


async def test_what_cannot_run_says_why(study, install):
    install("gone", ["/no/such/program", "{connection_file}"], "gone")
    install("crash", ["sh", "-c", "echo bad licence >&2; exit 4"], "crash")
    (install("broken", ["x"], "x") / "kernel.json").write_text("{")
    names = ("julia", "gone", "crash", "broken")
    cells = {name: f"# @kernel {name}\n1" for name in names}
    nb = await study(cells | {"env": "# @kernel bash\n# @env A=1\necho $A"})
    message = await nb.error("julia")
    assert message.startswith("No kernel is named 'julia'") and "bash, broken, crash" in message
    assert "/no/such/program: No such file" in await nb.error("gone")
    assert await nb.error("crash") == "The kernel exited with code 4.\nbad licence"
    assert "kernel.json cannot be read" in await nb.error("broken")
    assert "one environment for all its cells" in await nb.error("env")

    install("julia", BASH, "bash")
    nb.edit("julia", "# @kernel julia\necho $0")
    assert "bash" in await nb.printed("julia")


async def test_no_kernel_outlives_a_killed_strata(tmp_path):
    write_folder(
        tmp_path / "nb", {"a": "sleep 600 & echo $PPID $$ $! > p; mv p pids; wait"}, IN_BASH
    )
    with Cli(tmp_path).start("run", "nb") as process:
        try:
            await eventually((tmp_path / "nb" / "pids").exists)
        finally:
            process.send_signal(signal.SIGKILL)
    pids = list(map(int, (tmp_path / "nb" / "pids").read_text().split()))
    assert len(pids) == 3
    await eventually(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize(
    ("name", "language", "sources"),
    [("bash", "bash", ["x=20", "echo $((x + 22))"]), ("ir", "R", ["x <- 20", "cat(x + 22)"])],
)
def test_an_imported_notebook_runs_and_exports_as_itself(
    tmp_path, request, name, language, sources
):
    if name == "ir":
        request.getfixturevalue("r")
    spec = {"name": name, "language": language, "display_name": language}
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec}), tmp_path / "n.ipynb"
    )
    strata = Cli(tmp_path)
    strata("import", "n.ipynb")
    strata("run", "n")
    exported = nbformat.reads(strata("export", "n", "--to", "ipynb").out, 4)
    assert exported.cells[1].outputs[0].text.strip() == "42"
    assert (exported.metadata.kernelspec.name, exported.metadata.kernelspec.language) == (
        name,
        language,
    )
