import shlex
import shutil
import subprocess
import tempfile

import pytest

from tests.support.cli import Cli
from tests.support.folders import write_folder
from tests.support.kernels import missing
from tests.support.server import cli_command, eventually


class Terminal:
    """A tmux server of the test's own."""

    def __init__(self, socket):
        self._socket = socket

    def tmux(self, *arguments):
        command = ["tmux", "-f", "/dev/null", "-S", self._socket, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def start(self, *arguments):
        command = shlex.join([*cli_command(), *map(str, arguments)])
        self.tmux(
            "new-session",
            "-d",
            "-x",
            "120",
            "-y",
            "100",
            f"trap : INT; {command}; echo status $?; cat",
        )

    def shows(self, text, times=1):
        eventually(
            lambda: self.tmux("capture-pane", "-p").count(text) >= times,
            f"the terminal to show {text}",
        )

    def enter(self, prompt, line):
        self.shows(prompt)
        self.tmux("send-keys", "-l", line)
        self.tmux("send-keys", "Enter")


@pytest.fixture
def terminal():
    if not shutil.which("tmux"):
        missing("tmux")
    with tempfile.TemporaryDirectory() as folder:
        terminal = Terminal(f"{folder}/s")
        yield terminal
        terminal.tmux("kill-server")


def test_a_console_has_a_copy_of_the_state_after_a_cell(tmp_path, terminal):
    cells = {"a": "found = [1]\nother = 40", "b": "found.append(2)", "c": "found.append(3)"}
    path = write_folder(tmp_path / "nb", cells)
    strata = Cli(tmp_path)
    strata("run", "nb")
    terminal.start("console", path, "b")
    terminal.enter("In [", "found.append(other + 2); found")
    terminal.shows("[1, 2, 42]")
    terminal.enter("[1, 2, 42]", "print('be' + 'gun', flush=True); __import__('time').sleep(600)")
    terminal.shows("begun")
    terminal.tmux("send-keys", "C-c")
    terminal.enter("KeyboardInterrupt:", "exit")
    terminal.shows("status 0")
    assert "[1, 2, 3]" in strata("cell", "add", "nb", "-c", "print(found)", "--run").out


def test_another_language_is_replayed_only_when_asked(tmp_path, terminal):
    path = write_folder(tmp_path / "nb", {"a": "x=6; echo . >> log"}, 'kernel = "bash"\n')
    strata = Cli(tmp_path)
    strata("run", "nb")
    assert "--replay" in strata("console", "nb", status=1).err
    assert "no cell has the id" in strata("console", "nb", "z", status=2).err
    assert (path / "log").read_text() == ".\n"
    terminal.start("console", path, "--replay")
    terminal.enter("In [", "echo is $((x * 7))")
    terminal.shows("is 42")
    terminal.shows("In [", times=2)  # Before the prompt, the terminal itself takes Ctrl-D.
    terminal.tmux("send-keys", "C-d")
    terminal.shows("status 0")
