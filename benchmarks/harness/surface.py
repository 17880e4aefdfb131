"""Each REST route and CLI command, on a notebook of about 100 cells that has run."""

from __future__ import annotations

import json
import re
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

from benchmarks.harness import notebooks, report
from benchmarks.harness.rows import run_all, timed
from benchmarks.harness.strata import BASE, Strata, write_notebook
from benchmarks.harness.system import Failed

Times = Mapping[str, Sequence[float]]
CELLS = {
    "table": "import pyarrow as pa\npa.table({'n': range(1000)})",
    "one": "# @variant choice one\nchosen = 1",
    "two": "# @variant choice two\nchosen = 2",
    **notebooks.chain(100),
    "last": 'print(f"answer={x98 + 1}")\nx98',
}
_TEST = "def test_it(cell):\n    assert cell.x1 == 2\n"
_PAUSE_SECONDS = 0.011  # The server's default rate limit is 100 requests a second.


def routes(strata: Strata) -> str:
    times: dict[str, list[float]] = defaultdict(list)

    def ask(method: str, route: str, body: Any = None, query: str = "", **names: str) -> Any:
        names = {"notebook_id": strata.session, **names}
        path = route.format_map(names) + query
        time.sleep(_PAUSE_SECONDS)
        began = time.perf_counter()
        reply = strata.request(method, path, body)
        times[f"{method} {route}"].append(time.perf_counter() - began)
        return json.loads(reply) if reply.startswith(b"{") else reply

    with strata.opened(CELLS):
        run_all(strata, 100)
        (strata.folder / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
        for turn in range(3):
            _read_and_run(ask, turn)
            _configure(ask, turn)
            _lifecycle(ask, strata)
        paths = ask("GET", "/openapi.json")["paths"]
    every = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    untimed = ", ".join(f"`{_short(route)}`" for route in sorted(every - times.keys()))
    listing = _listing("route", {_short(route): each for route, each in times.items()})
    return f"{listing}\n\nNot timed: {untimed}."


def _read_and_run(ask: Callable[..., Any], turn: int) -> None:
    notebook = BASE + "/{notebook_id}"
    cell = notebook + "/cells/{cell_id}"
    for route in ("/health", "/health/ready", "/openapi.json", "/metrics"):
        ask("GET", route)
    for route in ("config", "discover", "sessions", "sessions/{notebook_id}"):
        ask("GET", f"{BASE}/{route}")
    for route in ("dag", "history", "export", "connections", "workers", "kernels", "dependencies"):
        ask("GET", f"{notebook}/{route}")
    for route in ("", "/jobs/current", "/requirements.txt"):
        ask("GET", f"{notebook}/environment{route}")
    ask("GET", f"{notebook}/picture", query="?path=dot.svg")
    shown = ask("POST", f"{cell}/execute", cell_id="table")["display"]["artifact_uri"]
    for route in ("data", "data/summary", "data/export"):
        ask("GET", f"{cell}/{route}", query=f"?artifact_uri={quote(shown)}", cell_id="table")
    ask("GET", cell + "/outputs/{index}/blob", cell_id="last", index="0")
    ask("GET", f"{cell}/iterations", cell_id="last")
    ask("POST", f"{cell}/cancel", cell_id="last")
    ask("PUT", f"{cell}/tests", {"source": _TEST + "#" * turn}, cell_id="c1")
    if ask("POST", f"{cell}/tests", cell_id="c1")["passed"] != 1:
        raise Failed("the cell's test did not pass")
    ids = [each["id"] for each in ask("GET", f"{notebook}/cells")["cells"]]
    new = ask("POST", f"{notebook}/cells", {})["id"]
    ask("PUT", cell, {"source": "new = 1"}, cell_id=new)
    ask("PUT", f"{cell}/language", {"language": "markdown"}, cell_id=new)
    ask("PUT", f"{notebook}/cells/reorder", {"cell_ids": [new, *ids]})
    ask("DELETE", cell, cell_id=new)


def _configure(ask: Callable[..., Any], turn: int) -> None:
    notebook = BASE + "/{notebook_id}"
    database = {"name": "db", "driver": "sqlite", "path": ":memory:"}
    for route, body in {
        "name": {"name": f"work {turn}"},
        "timeout": {"timeout": 100 + turn},
        "run-on-save": {"run_on_save": False},
        "ai": {"model": f"model-{turn}"},
        "mounts": {"mounts": []},
        "connections": {"connections": [database]},
        "workers": {"workers": []},
        "worker": {"worker": None},
        "kernel": {"kernel": None},
        "secret-manager/config": {},
        "env": {"env": {}},
    }.items():
        ask("PUT", f"{notebook}/{route}", body)
    ask("GET", notebook + "/connections/{name}/schema", name="db")
    ask("POST", f"{notebook}/secret-manager/refresh")
    group = notebook + "/variant-groups/{group}"
    ask("POST", f"{group}/variants", {}, group="choice")
    ask("PUT", group, {"active": "one"}, group="choice")
    ask("POST", f"{notebook}/environment/requirements.txt/preview", {"requirements": "numpy"})
    conda = {"environment_yaml": "dependencies:\n- numpy"}
    ask("POST", f"{notebook}/environment/environment.yaml/preview", conda)
    for action in ("quiesce", "release"):
        ask("POST", f"{notebook}/{action}", {})
    for action in ("quiesce", "release"):
        ask("POST", "/v1/projects/{path}/" + action, {}, path="work")


def _lifecycle(ask: Callable[..., Any], strata: Strata) -> None:
    other = strata.root / "other"
    body = {"path": str(other)}
    write_notebook(other, CELLS)
    ask("POST", f"{BASE}/recents/validate", {"paths": [str(other)]})
    session = ask("POST", f"{BASE}/open", body)["session_id"]
    ask("POST", BASE + "/{notebook_id}/close", notebook_id=session)
    ask("POST", f"{BASE}/delete-by-path", body)
    write_notebook(other, CELLS)
    session = ask("POST", f"{BASE}/open", body)["session_id"]
    ask("DELETE", BASE + "/{notebook_id}", notebook_id=session)
    strata.settle()


def commands(strata: Strata) -> str:
    times: dict[str, list[float]] = defaultdict(list)
    folder, scratch = strata.folder, strata.root / "scratch"

    def call(command: str, *arguments: object) -> None:
        work = partial(strata.call, "strata", *command.split(), *arguments)
        times[f"strata {command}"].append(timed(work))

    strata.write(CELLS)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    (source := scratch / "source.py").write_text("x98 = x97 + 1 + 0")
    (test := scratch / "test.py").write_text(_TEST)
    timed(strata.run_headless, 100)
    for command in ("run", "validate", "status", "dag", "cell list", "cache show"):
        call(command, folder)
    call("cell show", folder, "last")
    call("cell output", folder, "last", "--out", scratch / "output")
    call("cell edit", folder, "c98", "--file", source)
    call("cell run", folder, "last")
    call("cell test", folder, "c1", "--file", test)
    call("cell annotate", folder, "last", "--set", "name=answer")
    call("cell add", folder, "-c", "new = 1")
    call("cell mv", folder, "table", "--to", 3)
    call("cell rm", folder, "table")
    call("history list", folder)
    for kind in ("markdown", "html", "ipynb", "snapshot"):
        call(f"export --to {kind}", folder, "--out", scratch / f"copy.{kind}")
    call("import", scratch / "copy.ipynb")
    call("new --no-env", "new", "--parent", scratch)
    call("cache clear", folder)
    call("apikey create", "someone", "--artifact-dir", scratch)
    call("apikey list", "--artifact-dir", scratch)
    return _listing("command", times)


def _short(route: str) -> str:
    return re.sub(r"/v1/notebooks(/\{notebook_id\}(?=/))?", "", route)


def _listing(noun: str, times: Times) -> str:
    medians = {name: statistics.median(each) for name, each in times.items()}
    ranked = sorted(medians, key=medians.__getitem__, reverse=True)
    rows = [[f"`{name}`", report.duration(medians[name])] for name in ranked]
    middle = report.duration(statistics.median(medians.values()))
    slowest = ", ".join(f"{name} ({seconds})" for name, seconds in rows[:3])
    return (
        f"The median of {len(rows)} {noun}s takes {middle}. The slowest are {slowest}.\n\n"
        f"<details><summary>Every {noun}</summary>\n\n"
        f"{report.table([noun.title(), 'Time'], rows)}\n\n</details>"
    )
