import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from tests.support.folders import write_folder
from tests.support.notebook_files import write_ipynb
from tests.support.server import PATIENCE, eventually

HEAVY = {"tornado", "zmq", "jupyter_client", "IPython", "rich", "tomlkit", "nbformat", "httpx"}
HEAVY |= {"strata.notebook.protocol.requests", "strata.notebook.protocol.cells"}


def test_a_cached_run_starts_no_kernel_and_imports_nothing_heavy(strata, tmp_path):
    write_folder(tmp_path / "my nb", {"a": "x = 6", "b": "print('é', x * 7)\nx", "blank": ""})
    first = strata("run", "my nb", "--format", "json").json
    assert [(c["id"], c["status"], c["cache_hit"]) for c in first["cells"]] == [
        ("a", "ok", False),
        ("b", "ok", False),
        ("blank", "ok", False),
    ]
    assert (first["success"], first["cells"][1]["stdout"]) == (True, "é 42\n")
    again = strata("run", "my nb", PYTHONPROFILEIMPORTTIME="1")
    assert "✓ my nb/cells/b.py  cached\n    é 42\n    6\n" in again.out
    assert not HEAVY & {line.rpartition("|")[2].strip() for line in again.err.splitlines()}
    forced = strata("run", "my nb", "--force", "--format", "json").json
    assert not any(cell["cache_hit"] for cell in forced["cells"])
    assert forced["cells"][0]["outputs"] == first["cells"][0]["outputs"] != []


def test_a_replay_says_which_cell_needs_what(strata, tmp_path):
    cells = {
        "make": "import threading\nlock = threading.Lock()",
        "first": "open('f.txt', 'w').write('1');",
        "use": "print(lock.locked(), open('f.txt').read())",
        "second": "open('f.txt', 'w').write('2');",
    }
    write_folder(tmp_path / "nb", cells)
    assert "Replayed" not in strata("run", "nb").out
    (tmp_path / "nb/cells/use.py").write_text(f"{cells['use']}\nprint('edited')")
    lines = strata("run", "nb").out.splitlines()
    assert {line: lines[i - 1].split()[1] for i, line in enumerate(lines) if "Replay" in line} == {
        "  Replayed. Cell use needs lock, which was not stored.": "nb/cells/make.py",
        "  Replayed. Cell use needs a file as this cell wrote it.": "nb/cells/first.py",
    }
    rerun = strata("cell", "run", "nb", "use", "--rerun", "--replay", "--format", "human")
    assert "make: Replayed. Cell use needs lock, which was not stored.\n" in rerun.out


def test_a_replay_in_a_script_names_the_line_of_the_cell_that_needs_it(strata, tmp_path):
    for call in ("locked", "acquire"):
        source = f"# %%\nimport threading\nlock = threading.Lock()\n# %%\nlock.{call}()\n"
        (tmp_path / "n.py").write_text(source)
        out = strata("run", "n.py").out
    assert "Replayed. Cell n.py:5 needs lock," in out


def test_a_run_ends_ready_though_making_up_for_one_cell_outdates_another(strata, tmp_path):
    make = "import os, threading\nlock_{0} = threading.Lock()\n{0} = os.urandom(8).hex()"
    cells = {
        "make_a": make.format("a"),
        "make_b": make.format("b"),
        "show_b": "print(b)",
        "show_a": "print(a, lock_b.locked())",
        "last": "print(lock_a.locked())",
    }
    write_folder(tmp_path / "nb", cells)
    strata("run", "nb")
    (tmp_path / "nb/cells/last.py").write_text("print(not lock_a.locked())")
    out = strata("run", "nb").out
    for name in "ab":
        assert f"  Ran again. Cell make_{name} has changed {name}.\n" in out
    assert {cell["status"] for cell in strata("status", "nb").json["cells"]} == {"ready"}


def test_a_cell_with_a_generated_id_is_known_by_its_first_line(strata, tmp_path):
    write_ipynb(tmp_path / "n.ipynb", {"3fa2b9c1": "# @nocache\n\nrate = 2", "total": "x = rate"})
    out = strata("run", "n.ipynb").out
    assert "✓ rate = 2  n.ipynb#3fa2b9c1  " in out and "✓ n.ipynb#total  " in out


def test_failures_name_their_file_and_line(strata, tmp_path):
    cells = {
        "lib": "def f():\n    return 1 / 0",
        "bad": "y = f()",
        "below": "print(y)",
        "typo": "x = 1\nx = (",
        "slow": "import time; time.sleep(60)",
        "apart": "print('x' * 20_000)",
    }
    write_folder(tmp_path / "nb", cells, entries={"slow": "timeout = 0.2\n"})
    report = strata("run", "nb", "--format", "json", status=1).json
    _, bad, below, _, slow, apart = report["cells"]
    assert "ZeroDivisionError" in bad["traceback"]
    assert "\x1b" not in bad["traceback"]
    assert (below["status"], below["reason"]) == ("skipped", "upstream failed")
    assert (slow["error_code"], apart["status"]) == ("timeout", "ok")
    assert 10_000 < len(apart["stdout"]) < 10_100
    quiet = strata("run", "nb", "--quiet", status=1).out
    assert "\nnb/cells/lib.py:2: ZeroDivisionError" in quiet
    assert "\nnb/cells/typo.py:2: SyntaxError" in quiet
    assert "xxx" not in quiet


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("notebook.toml", None, "error: nb: not a notebook"),
        ("notebook.toml", 'notebook_id = "x"\nname = \n', "error: nb/notebook.toml:2: invalid"),
        ("cells/a.py", None, "error: nb/notebook.toml:6: cell a: cells/a.py is missing"),
        ("notebook.toml", 'notebook_id = "x"\nworking_dir = "gone"', "toml:2: working_dir"),
        ("cells/a.py", "# @after b\nx = 1", "error: "),
        ("pyproject.toml", "[project]\nname = \n", "pyproject.toml:2"),
    ],
)
def test_setup_problems_get_one_message(strata, tmp_path, file, text, message):
    path = write_folder(tmp_path / "nb", {"a": "x = 1", "b": "# @after a\nx"}) / file
    path.unlink() if text is None else path.write_text(text)
    outcome = strata("run", "nb", status=2)
    assert message in outcome.err
    assert (outcome.out, outcome.err.count("error: ")) == ("", 1)


@contextmanager
def running(strata, *arguments, **options):
    with strata.start(*arguments, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_cancels_and_keeps_what_finished(strata, tmp_path, gate):
    write_folder(tmp_path / "nb", {"a": "x = 1", "b": gate.source, "c": "print('reached')"})
    with running(strata, "run", "nb") as process:
        gate.await_entry()
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, err) == (130, "")
    assert "Cancelled after" in out
    assert "reached" not in out
    gate.await_exit()
    assert [c["status"] for c in strata("status", "nb").json["cells"]] == ["ready", "idle", "idle"]


def test_a_terminal_shows_a_slow_cell_while_it_runs(strata, tmp_path, gate):
    write_folder(tmp_path / "nb", {"a": f"print('early', flush=True)\n{gate.source}"})
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    screen = bytearray()

    def shows(text):
        with suppress(OSError):
            screen.extend(os.read(ours, 65536))
        return text.encode() in screen

    with running(strata, "run", "nb", stdout=theirs, env=strata.env | {"TERM": "xterm"}) as process:
        eventually(lambda: shows("    early") and shows("1/1"), "progress")
        gate.release()
        eventually(lambda: shows("1 ran"), "the summary")
        assert process.wait(PATIENCE) == 0
    os.close(ours)
    os.close(theirs)
    assert screen.count(b"early") == 1


def test_a_slow_cell_that_clears_its_output_shows_what_comes_after(strata, tmp_path):
    source = """import time
from IPython.display import clear_output
display("first")
time.sleep(0.8)  # Long enough to be shown while it runs.
clear_output()
Markdown(r"| sum\\(n\\) |")"""
    write_folder(tmp_path / "nb", {"a": source})
    assert "| sum(n) |" in strata("run", "nb").out


def test_watch_runs_what_a_save_changes(strata, tmp_path):
    cells = {"a": "x = int(open('n.txt').read())", "b": "print('is', x)", "c": "print('apart')"}
    folder = write_folder(tmp_path / "nb", cells | {"broken": "1 / 0"})
    (folder / "n.txt").write_text("1")
    log = tmp_path / "log"

    def after(file, text, expected):
        (folder / "saving").write_text(text)
        (folder / "saving").replace(folder / file)
        eventually(lambda: expected in log.read_text(), expected)

    with (
        log.open("w") as out,
        running(strata, "run", "nb", "--watch", stdout=out, stderr=subprocess.STDOUT) as process,
    ):
        eventually(lambda: "Watching" in log.read_text(), "the first run")
        after("cells/a.py", cells["a"] + " + 1", "is 2")
        after("n.txt", "5", "is 6")
        manifest = (folder / "notebook.toml").read_text()
        after("notebook.toml", "[[cel", "error: nb/notebook.toml:1: invalid TOML")
        (folder / "cells/b.py").write_text("print('now', x)")
        after("notebook.toml", manifest, "now 6")
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 0
    assert (log.read_text().count("apart"), log.read_text().count("✗")) == (1, 1)


def test_status_explains_staleness_and_the_cache_can_be_cleared(strata, tmp_path):
    folder = write_folder(tmp_path / "nb", {"a": "x = open('n.txt').read()", "b": "print(x)"})
    (folder / "n.txt").write_text("1")
    strata("run", "nb")
    (folder / "n.txt").write_text("22")
    first, second = strata("status", "nb").json["cells"]
    assert first["causality"]["details"][0]["path"] == "n.txt"
    assert (second["status"], second["staleness_reasons"]) == ("stale", ["upstream"])
    assert "n.txt" in strata("status", "nb", "--format", "human").out
    assert strata("cache", "show", "nb", "--format", "json").json["cells"] == 2
    strata("cache", "clear", "nb")
    assert strata("cache", "show", "nb", "--format", "json").json["cells"] == 0


def test_validate(strata, tmp_path):
    folder = write_folder(tmp_path / "nb", {"a": "# @timeout soon\nx = 1", "b": "print(x)"})
    report = strata("validate", "nb", "--format", "json").json
    assert (report["valid"], report["summary"]) == (True, {"cells": 2, "errors": 0, "warnings": 1})
    assert (report["cells"][0]["defines"], report["cells"][1]["references"]) == (["x"], ["x"])
    (folder / "cells/b.py").write_text("\nprint(x")
    assert "error: nb/cells/b.py:2: " in strata("validate", "nb", status=1).out
    (folder / "notebook.toml").write_text("[")
    report = strata("validate", "nb", "--format", "json", status=1).json
    assert report["errors"][0]["code"] == "parse_failed"
    assert sorted(path.name for path in folder.iterdir()) == ["cells", "notebook.toml"]
    strata("validate", "nowhere", status=2)


def test_the_module_is_the_server_unless_given_a_command():
    def usage(*words):
        return subprocess.check_output([sys.executable, "-m", "strata", *words, "-h"], text=True)

    assert "--notebook-dir" in usage()
    assert usage("run").startswith("usage: strata run")
