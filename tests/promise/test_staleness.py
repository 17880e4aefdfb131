"""Why a cell is stale, and when a stored result is not enough."""

import http.server
import os
import threading
from dataclasses import replace

import pytest

from strata.environments.environment import Distribution, own_environment


def causes(notebook, cell_id):
    notebook.runner.update()
    found = notebook.runner.state(cell_id).causes
    return [(c.kind, c.cell_id, c.variable or c.path or c.package) for c in found]


def test_it_names_the_cell_and_the_variable(drive):
    notebook = drive({"a": "rate, unit = 1, 'kg'", "b": "print(rate)", "c": "print(unit)"})
    notebook.run()
    notebook.edit("a", "rate, unit = 2, 'kg'")
    assert causes(notebook, "a") == [("source_changed", "a", None)]
    assert causes(notebook, "b") == [("source_changed", "a", "rate")]
    notebook.run("a")
    assert causes(notebook, "b") == [("source_changed", "a", "rate")]
    notebook.restart()
    assert causes(notebook, "b") == [("input_changed", "a", "rate")]
    assert notebook.statuses() == "ready stale ready"
    notebook.edit("a", "rate, unit = 1, 'kg'")
    assert notebook.statuses() == "ready ready ready", "undoing an edit is free"


def test_it_names_the_file_and_the_module(drive):
    notebook = drive({"a": "import helpers\nprint(helpers.scale(open('sales.csv').read()))"})
    (notebook.path / "sales.csv").write_text("1")
    (notebook.path / "helpers.py").write_text("def scale(text): return text * 2")
    notebook.run()
    (notebook.path / "sales.csv").write_text("2")
    assert causes(notebook, "a") == [("file_changed", None, "sales.csv")]
    notebook.run()
    assert notebook.shown("a") == "22"
    (notebook.path / "helpers.py").write_text("def scale(text): return text * 3")
    assert causes(notebook, "a") == [("module_changed", None, "helpers.py")]
    notebook.run()
    assert notebook.shown("a") == "222"


def with_version(package, version):
    old = own_environment()
    changed = {package: Distribution(version, "", "")}
    return replace(
        old,
        packages={**old.packages, package: version},
        distributions={**old.distributions, **changed},
        fingerprint=f"{package} {version}",
    )


def test_it_names_the_package(drive):
    notebook = drive({"a": "import numpy", "b": "print(1)", "c": "import pandas"})
    notebook.run()
    notebook.restart()
    notebook.runner.update(environment=with_version("numpy", "99"))
    assert causes(notebook, "a") == causes(notebook, "c") == [("env_changed", None, "numpy")]
    assert notebook.runner.state("b").status == "ready"


def test_an_optional_package_counts_once_it_is_installed(drive):
    optional = "try:\n    import speedups\nexcept ImportError:\n    pass"
    notebook = drive({"tries": optional, "apart": "import numpy"})
    notebook.run()
    notebook.restart()
    notebook.runner.update(environment=with_version("speedups", "1"))
    assert causes(notebook, "tries") == [("env_changed", None, "speedups")]
    assert notebook.runner.state("apart").status == "ready"


def test_an_inherited_variable_counts_for_the_cells_that_read_it(drive):
    inherited = dict(os.environ, REGION="eu")
    cells = {"reads": "import os\nprint(os.getenv('REGION'))", "apart": "import json"}
    notebook = drive(cells, inherited=inherited)
    notebook.run()
    inherited["REGION"] = "us"
    notebook.restart()
    assert notebook.executed() == ["reads"]
    assert notebook.shown("reads") == "us"


def test_an_edited_body_reaches_the_callers_of_a_decorated_function(drive):
    define = (
        "import functools\ndef loud(f):\n    return functools.wraps(f)(lambda: f'{f()}!')\n"
        "@loud\ndef answer():\n    return 1"
    )
    notebook = drive({"define": define, "call": "print(answer())"})
    for number in "123":
        notebook.edit("define", define.replace("1", number))
        notebook.run("define")
        if number == "3":
            notebook.restart()
        notebook.run("call")
        assert notebook.shown("call") == f"{number}!"


def test_presentation_changes_run_nothing(drive):
    notebook = drive({"slow": "x = 1", "show": "print(x)"})
    notebook.run()
    notebook.edit("slow", "# @name Training\n# @timeout 9\nx = 1  # the start\n")
    assert notebook.executed() == []


def test_forcing_a_cell_that_reads_the_clock_updates_only_its_dependants(drive):
    cells = {"clock": "import time\nt = time.time_ns()", "uses": "print(t)", "apart": "print(1)"}
    notebook = drive(cells)
    notebook.run()
    before = notebook.shown("uses")
    assert notebook.executed("clock", "rerun") == ["clock"]
    assert notebook.executed() == ["uses"]
    assert notebook.shown("uses") != before
    notebook.edit("clock", "# @nocache\n" + cells["clock"])
    assert notebook.executed() == ["clock", "uses"]


@pytest.mark.parametrize(
    "remove", ["xs.remove({})", "alias = xs\nalias.remove({})", "df.drop({}, inplace=True)"]
)
def test_a_rerun_never_sees_what_an_earlier_run_removed(drive, remove):
    frame = "df" in remove
    make = "import pandas as pd\ndf = pd.Series(range(4))" if frame else "xs = [0, 1, 2, 3]"
    notebook = drive({"a": make, "b": "", "c": f"print(list({'df' if frame else 'xs'}))"})
    for item in range(3):
        notebook.edit("b", remove.format(item))
        notebook.run("b")
        notebook.run("c")
        assert notebook.shown("c") == str([n for n in range(4) if n != item])


def test_running_the_middle_of_a_chain_keeps_the_edges_below(drive):
    notebook = drive({"a": "x = 1", "b": "y = x", "c": "print(y)"})
    notebook.run()
    notebook.edit("a", "x = 2")
    notebook.run("b")
    notebook.edit("a", "x = 3")
    notebook.run("c")
    assert notebook.shown("c") == "3"


@pytest.fixture
def url():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_volatile_cells_stay_ready_but_run_when_asked(drive, url):
    cells = {
        "network": f"import urllib.request\nstatus = urllib.request.urlopen({url!r}).status",
        "today": "import datetime\nyear = datetime.date.today().year",
        "command": "import subprocess\ncode = subprocess.run(['true']).returncode",
        "shell": "!true",
        "pinned": "# @cache forever\n!true",
        "lapsed": "# @cache ttl=0.001\n!true",
        "uses": "print(status, year > 2000, code)",
    }
    notebook = drive(cells)
    notebook.run()
    notebook.restart()
    assert set(notebook.statuses().split()) == {"ready"}
    assert notebook.executed("uses") == []
    assert notebook.executed() == ["network", "today", "command", "shell", "lapsed"]


def test_a_secret_is_shown_live_and_never_stored(drive):
    cells = {"a": "import os\ntoken = os.environ['API_TOKEN']", "b": "print([token])", "c": "1"}
    notebook = drive(cells)
    notebook.runner.update(secrets={"API_TOKEN": "hunter2-hunter2"})
    notebook.run()
    assert notebook.shown("b") == "['hunter2-hunter2']"
    notebook.restart()
    stored = b"".join(p.read_bytes() for p in (notebook.path / ".strata").rglob("*") if p.is_file())
    assert b"hunter2" not in stored
    assert b"aHVudGVy" not in stored
    notebook.runner.update(secrets={"API_TOKEN": "hunter2-hunter2"})
    assert notebook.statuses() == "ready idle ready"
    assert notebook.executed("b") == ["a", "b"]


def test_a_cell_that_overwrites_a_file_and_then_fails_leaves_the_cells_above_ready(drive):
    write = "with open('out.txt', 'w') as out:\n    out.write({!r})\n"
    read = "print(open('out.txt').read())"
    cells = {"first": "n = 1\n" + write.format("a"), "read": read}
    notebook = drive(cells | {"bad": write.format("b") + "1 / 0", "last": "print(n)"})
    assert notebook.executed() == ["first", "read", "bad", "last"]
    assert notebook.statuses() == "ready ready error ready"
    notebook.edit("read", read + "\nprint()")
    assert notebook.executed("read") == ["first", "read"]
    assert notebook.shown("read") == "a"
    notebook.run()
    notebook.edit("bad", "pass")
    notebook.run()
    assert notebook.statuses() == "ready ready ready ready"


def test_the_store_magic_passes_values_between_notebooks(drive, tmp_path):
    inherited = dict(os.environ, IPYTHONDIR=str(tmp_path / "ipython"))
    writer = drive({"a": "total = 5", "b": "%store total"}, inherited=inherited)
    reader = drive({"a": "%store -r total", "b": "print(total)"}, inherited=inherited)
    for total in "56":
        writer.edit("a", f"total = {total}")
        writer.run()
        reader.run()
        assert reader.shown("b") == total
    assert (writer.executed(), reader.executed()) == ([], [])
