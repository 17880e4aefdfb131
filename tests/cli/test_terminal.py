"""The command line as a person meets it: on a terminal, with Tab, and with mistakes."""

import os
import pty
import subprocess
import sys

import nbformat
import pytest

from strata.cli.parser import parse
from tests.support.server import cli_command


@pytest.fixture(autouse=True)
def notebook(tmp_path):
    sources = {"rate": "rate = 2", "report": "print(rate)", "broken": "import not_installed"}
    cells = [nbformat.v4.new_code_cell(source, id=name) for name, source in sources.items()]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "sales.ipynb")


def on_terminal(strata, *arguments):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb"):
        with strata.start(*arguments, stdout=theirs) as process:
            assert process.wait() == 0
        return screen.read(4096).decode()


def test_a_terminal_gets_text_and_a_pipe_gets_json(strata):
    text = on_terminal(strata, "status", "sales.ipynb")
    assert "rate    idle  python" in text and "strata run sales.ipynb" in text
    assert on_terminal(strata, "dag", "sales.ipynb", "--format", "json").startswith("{")
    assert strata("status", "sales.ipynb").json["cells"][0]["id"] == "rate"


def test_status_gives_one_cause_and_quotes_a_cell_whose_id_says_nothing(strata, tmp_path):
    sources = {"0a1b2c3d": "a = 1", "4e5f6a7b": "b = 2", "total": "a + b"}
    cells = [nbformat.v4.new_code_cell(source, id=name) for name, source in sources.items()]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path := tmp_path / "n.ipynb")
    strata("run", "n.ipynb")
    path.write_text(path.read_text().replace("a = 1", "a = 3").replace("b = 2", "b = 4"))
    *_, row, cause, _ = strata("status", "n.ipynb", "--format", "human").out.splitlines()
    assert row.startswith("total") and cause.startswith("    Cell `a = 3` was edited.")
    assert cause.endswith("See n.ipynb#0a1b2c3d (+1 more)")
    shown = strata("cell", "show", "n.ipynb", "total", "--format", "human").out
    assert shown.count("was edited") == 2


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("strata sta", "status"),
        ("strata run sal", "sales.ipynb"),
        ("strata run sales.ipynb --inp", "--inplace"),
        ("strata run sales.ipynb -p ", "rate"),
        ("strata run sales.ipynb -p rate sal", "sales.ipynb"),
        ("strata cell run sal", "sales.ipynb"),
        ("strata cell run sales.ipynb r", "rate report"),
        ("strata cell add sales.ipynb --after b", "broken"),
    ],
)
def test_bash_completes(strata, line, offered):
    script = """eval "$(strata completion bash)"
        COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
        _python_argcomplete strata 2>/dev/null
        echo ${COMPREPLY[@]}"""
    path = os.pathsep.join([os.path.dirname(cli_command()[0]), os.environ["PATH"]])
    options = {"cwd": strata.cwd, "env": strata.env | {"PATH": path}, "text": True}
    assert subprocess.check_output(["bash", "-c", script, "-", line], **options).strip() == offered


def test_a_mistake_says_what_there_is(strata):
    assert "there is only sales.ipynb" in strata("run", status=2).err
    assert "there is only sales.ipynb" in strata("run", "sale.ipynb", status=2).err
    assert "strata new" in strata("run", "empty/sale.ipynb", status=2).err
    assert "PACKAGE" in strata("dep", "add", "sales.ipynb", status=2).err
    assert "run every cell" in strata(status=2).err
    error = strata("cell", "rm", "sales.ipynb", "3", status=1).json["error"]
    assert error.endswith("there are rate, report, broken")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run sales.ipynb -p rate=3", "-p rate 3"),
        ("run --each rate=3,4 sales.ipynb", "--each rate 3,4"),
        ("run sales.ipynb out.ipynb", "give --out out.ipynb"),
        ("run sales.ipynb --output a.html", "did you mean --out?"),
        ("run sales.ipynb -q", "did you mean --quiet?"),
    ],
)
def test_another_tools_spelling_gets_ours(line, advice, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(line.split())
    assert advice in capsys.readouterr().err


def test_a_failed_import_shows_only_the_users_frames(strata):
    cells = strata("run", "sales.ipynb", "--format", "json", status=1).json["cells"]
    assert "not_installed" in cells[2]["traceback"] and "importlib" not in cells[2]["traceback"]


@pytest.mark.parametrize("command", ["cli", "server", "worker"])
def test_on_windows_every_command_says_to_use_wsl(command):
    code = f"""import sys; sys.platform = "win32"; sys.modules["fcntl"] = None
from strata.entry_points import {command} as main; sys.exit(main())"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "WSL" in done.stderr
