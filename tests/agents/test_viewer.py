"""The terminal viewer's screen and keys, on a real server."""

import asyncio
import shlex
import shutil
import subprocess

import pytest

from tests.support.agents import viewer_of
from tests.support.kernels import missing
from tests.support.server import cli_command, eventually


async def test_keys_run_a_cascade_answer_input_and_stop(serve, gate):
    api = serve()
    cells = {"a": "name = input('Who? ')", "b": "print('Hello', name)\n1 / 0", "c": gate.source}
    notebook = await api.notebook(cells)
    async with viewer_of(api.url, notebook.id) as screen:
        await screen.shows("cells/a.py")
        await screen.press("j", "enter")
        await screen.shows("must run first")
        await screen.press("y")
        await screen.shows("Who?", but_not=["must run first", "cells/c.py"])
        while not screen.viewer.focused:
            await asyncio.sleep(0.05)
        await screen.press("s", "a", "q", "enter")
        await screen.shows("Hello saq", "ZeroDivisionError", "✗", but_not=["running"])
        await screen.press("down", "enter")
        await asyncio.to_thread(gate.await_entry)
        await screen.shows("▶")
        await screen.press("s")
        await screen.shows("idle", but_not=["▶"])
        assert not gate.is_running()


async def test_enter_does_not_agree_to_a_side_effect(serve):
    api = serve()
    make = "open('log.txt', 'a').write('x')\nnumbers = (n for n in range(9))"
    notebook = await api.notebook({"a": make, "b": "# @nocache\nprint('got', next(numbers))"})
    async with viewer_of(api.url, notebook.id) as screen:
        await screen.shows("cells/a.py")
        await screen.press("j", "enter")
        await screen.shows("must run first", but_not=["side effects"])
        await screen.press("enter")
        await screen.shows("got 0", but_not=["running", "▶"])
        await screen.press("enter")
        await screen.shows("repeats side effects", "it writes files")
        await screen.press("enter")
        await screen.shows("repeats side effects")
        await screen.press("n")
        await screen.shows("got 0", but_not=["side effects"])


async def test_what_a_notebook_holds_stays_text(serve):
    api = serve()
    printed = r"print('[bold]\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m[/x]\n0%\r100%')"
    notebook = await api.notebook({"a": "# [/x] \x1bc\n" + printed})
    await notebook.run("a")
    async with viewer_of(api.url, notebook.id) as screen:
        await screen.shows("[bold]red[/x]", "# [/x]", but_not=["\x1b", "\x07", " 0%"])


async def test_it_reconnects_by_itself_and_reopens_on_r(serve):
    api = serve()
    notebook = await api.notebook({"a": "x = 1"})
    async with viewer_of(api.url, notebook.id, notebook.path) as screen:
        [connection] = api.context.broadcasters[notebook.id].connections
        connection.end(1001, "")
        await notebook.put("/cells/a", source="x = 2")
        await screen.shows("live", "x = 2")

        await notebook.post("/close")
        await screen.shows("This notebook was closed. Press r")
        assert api.context.broadcasters == {}
        (notebook.path / "cells" / "a.py").write_text("x = 3")
        await screen.press("r")
        await screen.shows("live", "x = 3", but_not=["Press r"])

        await api.context.registry.shut_down()  # As a restart does.
        (notebook.path / "cells" / "a.py").write_text("x = 4")
        await screen.shows("live", "x = 4")


@pytest.fixture
def tmux(tmp_path_factory):
    program = shutil.which("tmux") or missing("tmux")
    command = [program, "-u", "-f", "/dev/null", "-S", tmp_path_factory.mktemp("t") / "s"]
    yield lambda *words: subprocess.check_output([*command, *words], text=True)
    subprocess.run([*command, "kill-server"], capture_output=True)


def test_a_cell_is_edited_in_the_users_editor(start_server, tmux, tmp_path):
    server = start_server(STRATA_NOTEBOOK_CELL_LOCK_SECONDS=0)
    notebook = server.open(server.write({"a": "x = 1"}))
    editor = tmp_path / "my editor"
    editor.write_text('printf "Type: "; read line; echo "$line" > "$1"')
    watch = [*cli_command(), "watch", str(notebook.path), "--server", server.url]
    variables = ["env", f"VISUAL=sh {shlex.quote(str(editor))}", f"TMPDIR={tmp_path}"]
    tmux("new-session", "-d", "-x", "140", shlex.join(variables + watch) + "; echo left $?; read _")

    def shows(text):
        eventually(lambda: text in tmux("capture-pane", "-p"), text, interval=0.2)

    shows("cells/a.py")
    tmux("send-keys", "e")
    shows("Type:")
    tmux("send-keys", "x = 22", "Enter")
    shows("○ x = 22")

    tmux("send-keys", "e")
    eventually(lambda: "Quit" not in tmux("capture-pane", "-p"), "the editor", interval=0.2)
    notebook.put("/cells/a", source="x = 'theirs'")
    tmux("send-keys", "x = 333", "Enter")
    shows("Not saved")
    assert notebook.cell("a")["source"] == "x = 'theirs'"
    assert [copy.read_text() for copy in tmp_path.glob("strata-cell-*")] == ["x = 333\n"]
    tmux("send-keys", "q")
    shows("left 0")
