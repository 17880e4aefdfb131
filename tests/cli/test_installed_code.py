"""Packages in a project's own environment: their hidden state, and changes to their files."""

import pytest

from tests.support.notebook_files import write_ipynb
from tests.support.packages import make_environment, uv, write_wheel
from tests.support.server import eventually, server_factory

HIDES_STATE = """
import contextvars, threading

_digits, _calls, _options, _local = 2, 0, {"unit": "m"}, threading.local()
_creation_order = 1
_mode = contextvars.ContextVar("mode", default="plain")

class Tool:
    def swap(self, digits):
        global _digits
        old, _digits = _digits, digits
        return old

def measure_in(unit):
    _options["unit"] = unit

def speak(language):
    _local.language = language

def switch(mode):
    return _mode.set(mode)

def count(step):
    global _calls, _creation_order
    _calls += 1
    _creation_order += 4

def state():
    return _digits, _options["unit"], getattr(_local, "language", None), _mode.get()
"""


@pytest.fixture
def install(tmp_path):
    """Installs `tool` 1.0 with some code, as from an index, and returns its file."""
    python = make_environment(tmp_path / ".venv")
    (tmp_path / ".git").mkdir()

    def install(code):
        wheels = write_wheel(tmp_path / "wheels", "tool", code=code).parent
        source = "--no-index", "--no-cache", "--link-mode=copy", "--find-links", wheels
        uv("pip", "install", "--python", python, "--reinstall", *source, "tool")
        return next(tmp_path.glob(".venv/lib/*/site-packages/tool.py"))

    return install


def run(strata, path):
    """What each cell printed, and whether it ran."""
    cells = strata("run", path, "--format", "json").json["cells"]
    return [(cell.get("stdout", "").strip(), not cell["cache_hit"]) for cell in cells]


def test_private_state_that_a_kept_call_set_is_there_in_a_new_kernel(strata, tmp_path, install):
    install(HIDES_STATE)
    cells = {
        "top": "import tool\nhandle = tool.Tool()",
        "method": "old = handle.swap(7)",
        "private": "kept = tool.measure_in('km')",
        "thread": "kept = tool.speak(language='fr')",
        "context": "token = tool.switch('fast')",
        "counter": "kept = tool.count(1), 5",
        "show": "print(*tool.state())",
    }
    run(strata, write_ipynb(tmp_path / "a.ipynb", cells))
    cells["show"] = "print(*tool.state(), 0)"
    *_, counter, show = run(strata, write_ipynb(tmp_path / "a.ipynb", cells))
    assert (counter, show) == (("", False), ("7 km fr fast 0", True))


def test_an_edit_or_another_build_reruns_the_cells_that_use_a_package(strata, tmp_path, install):
    file = install("ANSWER = 1")
    path = write_ipynb(tmp_path / "a.ipynb", {"a": "import tool\nprint(tool.ANSWER)", "b": "0"})
    assert run(strata, path) == [("1", True), ("", True)]
    file.write_text("ANSWER = 1")
    assert run(strata, path) == [("1", False), ("", False)]
    file.write_text("ANSWER = 22")
    assert run(strata, path) == [("22", True), ("", False)]
    install("ANSWER = 333")
    assert run(strata, path) == [("333", True), ("", False)]


def test_an_open_notebook_follows_edits_to_a_package(tmp_path_factory, tmp_path, install):
    file = install("ANSWER = 1")
    cells = {"make": "import tool\nnumbers = (n for n in [tool.ANSWER])", "show": "print(*numbers)"}
    with server_factory(tmp_path_factory) as start:
        server = start()
        notebook = server.open(server.write(cells, python=str(tmp_path / ".venv/bin/python")))
        assert notebook.run("show")["stdout"] == "1\n"
        file.write_text("ANSWER = 22")
        eventually(lambda: notebook.run("show")["stdout"] == "22\n", "the first edit")
        file.write_text("ANSWER = 333")
        eventually(lambda: notebook.run("show")["stdout"] == "333\n", "the second edit")
