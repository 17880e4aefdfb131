"""Each REST route and CLI command, on a short and a long notebook that have run."""

from __future__ import annotations

import json
import re
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from benchmarks.harness import notebooks, report
from benchmarks.harness.rows import run_all, timed
from benchmarks.harness.strata import BASE, Strata, write_notebook
from benchmarks.harness.system import Cells, Failed

Times = Mapping[str, Sequence[float]]
LENGTHS = (100, 1000)
_TOP = {
    "parameters": "# @parameters\nstep = 1",
    "table": "import pyarrow as pa\npa.table({'n': range(1000)})",
    "one": "# @variant choice one\nchosen = 1",
    "two": "# @variant choice two\nchosen = 2",
}
_TEST = "def test_it(cell):\n    assert cell.x1 == 2\n"
_ANSWER = "answer=100"
_NOTEBOOK = BASE + "/{notebook_id}"
_CELL = _NOTEBOOK + "/cells/{cell_id}"
_SLOWEST = 5  # How many are published.
_PAUSE_SECONDS = 0.011  # The server's default rate limit is 100 requests a second.


def _cells(length: int) -> dict[str, str]:
    """The answer is 100, whatever the length."""
    chain = notebooks.chain(length)
    return _TOP | chain | {"last": 'print(f"answer={x98 + step}")\nx98'}


def routes(strata: Strata) -> str:
    times = [_time_routes(strata, _cells(length)) for length in LENGTHS]
    with strata.serving():
        paths = json.loads(strata.request("GET", "/openapi.json"))["paths"]
    every = {_short(f"{method.upper()} {path}") for path in paths for method in paths[path]}
    untimed = ", ".join(f"`{route}`" for route in sorted(every - times[0].keys()))
    return f"{_listing('route', times)}\n\nNot timed: {untimed}."


def _time_routes(strata: Strata, cells: Cells) -> Times:
    times: dict[str, list[float]] = defaultdict(list)

    def ask(
        method: str, route: str, body: Any = None, query: str = "", has: str = "", **names: str
    ) -> Any:
        """The request must succeed, and its reply must hold the text `has`."""
        names = {"notebook_id": strata.session, **names}
        path = route.format_map(names) + query
        time.sleep(_PAUSE_SECONDS)
        began = time.perf_counter()
        reply = strata.request(method, path, body)
        times[_short(f"{method} {route}")].append(time.perf_counter() - began)
        if has.encode() not in reply:
            raise Failed(f"{method} {path} did not answer with {has!r}: {reply[:500]!r}")
        return json.loads(reply) if reply.startswith(b"{") else reply

    with strata.opened(cells):
        run_all(strata, 100)
        (strata.folder / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
        for turn in range(3):
            _read_and_run(ask, turn)
            _restructure(ask)
            _compare_results(ask, turn)
            _name_results(ask)
            _configure(ask, turn)
            _lifecycle(ask, strata)
            ask("POST", _CELL + "/execute", cell_id="last", has=_ANSWER)
    return times


def _read_and_run(ask: Callable[..., Any], turn: int) -> None:
    for route in ("/health", "/health/ready", "/openapi.json", "/metrics"):
        ask("GET", route)
    for route in ("config", "discover", "sessions", "sessions/{notebook_id}"):
        ask("GET", f"{BASE}/{route}")
    for route in ("dag", "variables"):
        ask("GET", f"{_NOTEBOOK}/{route}", has='"x98"')
    ask("GET", f"{_NOTEBOOK}/export", query="?fmt=html", has=_ANSWER)
    for route in ("history", "connections", "workers", "kernels", "dependencies"):
        ask("GET", f"{_NOTEBOOK}/{route}")
    for route in ("", "/jobs/current", "/requirements.txt"):
        ask("GET", f"{_NOTEBOOK}/environment{route}")
    for route in ("queue", "deleted-cells"):
        ask("GET", f"{_NOTEBOOK}/{route}")
    for route in ("picture", "file"):
        ask("GET", f"{_NOTEBOOK}/{route}", query="?path=dot.svg", has="<svg")
    token = ask("GET", f"{_NOTEBOOK}/files-address")["url"].strip("/").removeprefix("files-")
    ask("GET", "/files-{token}/{path}", token=token, path="dot.svg", has="<svg")
    for method, body in (("GET", None), ("POST", {"key": "own user"}), ("DELETE", None)):
        ask(method, "/v1/auth", body)
    ask("PUT", f"{_NOTEBOOK}/parameters", {"values": {"step": None}})
    shown = ask("POST", f"{_CELL}/execute", cell_id="table")["display"]["artifact_uri"]
    for route in ("data", "data/summary", "data/export"):
        ask("GET", f"{_CELL}/{route}", query=f"?artifact_uri={quote(shown)}", cell_id="table")
    query = f"?artifact_uri={quote(shown)}&offset=7&column=n"
    if ask("GET", f"{_CELL}/data/text", query=query, cell_id="table")["text"] != "7":
        raise Failed("the table's eighth value is not 7")
    ask("GET", f"{_CELL}/saved-outputs", cell_id="last")
    ask("GET", _CELL + "/outputs/{index}/blob", cell_id="last", index="0", has="99")
    ask("GET", f"{_CELL}/iterations", cell_id="last")
    ask("POST", f"{_CELL}/cancel", cell_id="last")
    ask("PUT", f"{_CELL}/tests", {"source": _TEST + "#" * turn}, cell_id="c1")
    if ask("POST", f"{_CELL}/tests", cell_id="c1")["passed"] != 1:
        raise Failed("the cell's test did not pass")
    ids = [each["id"] for each in ask("GET", f"{_NOTEBOOK}/cells")["cells"]]
    new = ask("POST", f"{_NOTEBOOK}/cells", {})["id"]
    ask("PUT", _CELL, {"source": "new = 1"}, cell_id=new, has="new = 1")
    ask("PUT", f"{_CELL}/language", {"language": "markdown"}, cell_id=new, has="markdown")
    ask("PUT", f"{_NOTEBOOK}/cells/reorder", {"cell_ids": [new, *ids]})
    ask("DELETE", _CELL, cell_id=new)


def _restructure(ask: Callable[..., Any]) -> None:
    """These changes cancel out."""
    new = ask("POST", f"{_NOTEBOOK}/cells", {"source": "one=1\ntwo=one"})["id"]
    ask("POST", f"{_CELL}/split", {"offset": 6}, cell_id=new, has='"two=one"')
    ask("POST", f"{_CELL}/merge", {}, cell_id=new)
    ask("POST", f"{_CELL}/rename", {"offset": 0, "new_name": "first"}, cell_id=new)
    formatted = ask("POST", f"{_NOTEBOOK}/format", {"cell_ids": [new]})["cells"][-1]["source"]
    if formatted.split() != ["first", "=", "1", "two", "=", "first"]:
        raise Failed(f"renaming and formatting gave {formatted!r}")
    ask(
        "POST",
        f"{_NOTEBOOK}/rewrite",
        {"edits": [{"cell_id": new, "source": "new = 1"}]},
        has="new = 1",
    )
    ask("POST", f"{_CELL}/history", {"source": "typed"}, cell_id=new)
    moved = ask("POST", f"{_CELL}/move", {"after_cell_id": "c5"}, cell_id=new)
    undone = ask("POST", f"{_NOTEBOOK}/undo", moved["undo"])
    if new in (moved["cells"][-1]["id"], undone["cells"][len(_TOP) + 6]["id"]):
        raise Failed("the cell did not move and come back")
    ask("DELETE", _CELL, cell_id=new)
    ask("POST", f"{_CELL}/restore", {}, cell_id=new, has="new = 1")
    ask("DELETE", _CELL, cell_id=new)


def _compare_results(ask: Callable[..., Any], turn: int) -> None:
    new = ask("POST", _NOTEBOOK + "/cells", {})["id"]
    for source in (f"score = 0.{turn}25", f"score = 0.{turn}75"):
        ask("PUT", _CELL, {"source": source}, cell_id=new)
        ask("POST", _CELL + "/execute", cell_id=new)
    ask("GET", _NOTEBOOK + "/result-history", has=new)
    for route in ("/results", "/results/diff"):
        ask("GET", _CELL + route, cell_id=new, has=f"0.{turn}25")
    ask("DELETE", _CELL, cell_id=new)


def _name_results(ask: Callable[..., Any]) -> None:
    result, name = BASE + "/named-results/{reference}", {"reference": "timed"}
    ask("POST", _NOTEBOOK + "/named-results", {"variable": "x98", "name": "timed"})
    for route in (BASE + "/named-results", result, f"{result}/log"):
        ask("GET", route, has="timed", **name)
    for method in ("PUT", "DELETE"):
        ask(method, result + "/aliases/{alias}", alias="best", **name)
    ask("DELETE", result, query="?confirm=true", **name)


def _configure(ask: Callable[..., Any], turn: int) -> None:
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
        ask("PUT", f"{_NOTEBOOK}/{route}", body)
    for route, body in {
        "env": {"name": "entry", "value": "1"},
        "mounts": {"name": "entry", "uri": "cells"},
        "connections": database | {"name": "entry"},
        "workers": {"name": "entry"},
    }.items():
        ask("POST", f"{_NOTEBOOK}/{route}", body, has='"entry"')
        ask("PUT", f"{_NOTEBOOK}/{route}/{{name}}", body, name="entry")
        ask("DELETE", f"{_NOTEBOOK}/{route}/{{name}}", name="entry")
    ask("GET", _NOTEBOOK + "/connections/{name}/schema", name="db")
    ask("POST", f"{_NOTEBOOK}/secret-manager/refresh")
    group = _NOTEBOOK + "/variant-groups/{group}"
    ask("POST", f"{group}/variants", {}, group="choice")
    ask("PUT", group, {"active": "one"}, group="choice")
    ask("POST", f"{_NOTEBOOK}/environment/requirements.txt/preview", {"requirements": "numpy"})
    conda = {"environment_yaml": "dependencies:\n- numpy"}
    ask("POST", f"{_NOTEBOOK}/environment/environment.yaml/preview", conda)
    for action in ("quiesce", "release"):
        ask("POST", f"{_NOTEBOOK}/{action}", {})
    for action in ("quiesce", "release"):
        ask("POST", "/v1/projects/{path}/" + action, {}, path="work")


def _lifecycle(ask: Callable[..., Any], strata: Strata) -> None:
    other = strata.root / "other"
    body = {"path": str(other)}
    write_notebook(other, strata.cells)
    ask("POST", f"{BASE}/recents/validate", {"paths": [str(other)]})
    session = ask("POST", f"{BASE}/open", body)["session_id"]
    ask("POST", _NOTEBOOK + "/close", notebook_id=session)
    session = ask("POST", f"{BASE}/view", body)["session_id"]
    ask("POST", _NOTEBOOK + "/close", notebook_id=session)
    ask("POST", f"{BASE}/delete-by-path", body)
    write_notebook(other, strata.cells)
    session = ask("POST", f"{BASE}/open", body)["session_id"]
    ask("DELETE", _NOTEBOOK, notebook_id=session)
    strata.settle()


def commands(strata: Strata) -> str:
    return _listing("command", [_time_commands(strata, _cells(length)) for length in LENGTHS])


def _time_commands(strata: Strata, cells: Cells) -> Times:
    times: dict[str, list[float]] = defaultdict(list)
    folder, scratch = strata.folder, strata.root / "scratch"

    def measure(name: str, has: str, *command: Any, file: Path | None = None) -> None:
        """The command must succeed, and its output or `file` must hold each line of `has`."""
        began = time.perf_counter()
        printed = strata.call(*command)
        times[name].append(time.perf_counter() - began)
        found = file.read_text(errors="replace") if file else printed
        if not all(text in found for text in has.splitlines()):
            raise Failed(f"{name} did not give {has!r}: {found[-500:]}")

    def call(command: str, *arguments: object, shown: str = "", has: str = "") -> None:
        out = arguments[-1] if "--out" in arguments and has else None
        name = f"strata {command} {shown}".strip()
        measure(name, has, "strata", *command.split(), *arguments, file=out)

    strata.write(cells)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    (source := scratch / "source.py").write_text("x98 = x97 + 1 + 0")
    (test := scratch / "test.py").write_text(_TEST)
    timed(strata.run_headless, 100)
    call("run", folder, has=_ANSWER)
    call("run", folder, "-p", "step", 2, shown="-p", has="answer=101")
    call("run", folder, "--each", "step", "3,4", shown="--each", has="answer=102\nanswer=103")
    for name in ("report.html", "report.ipynb"):
        call("run", folder, "--out", scratch / name, shown=f"--out {name}", has=_ANSWER)
    for command in ("validate", "cache show", "tidy"):
        call(command, folder)
    for command in ("status", "dag", "cell list", "results"):
        call(command, folder, has="c98")
    for name, code in {
        "strata.load": f"print(strata.load({str(folder)!r}, 'x98'))",
        "strata.run": f"print(strata.run({str(folder)!r})['x98'])",
    }.items():
        measure(name, "99", "python", "-c", f"import strata; {code}")
    call("results diff", folder, "last", has="answer=10")
    call("results save", folder, "x98", "--as", "timed", has="timed")
    call("results show", "timed", has="x98")
    call("results delete", "timed", "--yes")
    call("kernels")
    call("completion", "bash", has="complete")
    call("cell show", folder, "last", has=_ANSWER)
    call("cell output", folder, "last", "--out", scratch / "output", has="99")
    call("cell edit", folder, "c98", "--file", source, has="+ 0")
    call("cell run", folder, "last", has=_ANSWER)
    call("cell test", folder, "c1", "--file", test, has="test_it")
    call("cell annotate", folder, "last", "--set", "name=answer", has="@name answer")
    call("cell add", folder, "-c", "new = 1", has="new = 1")
    call("cell mv", folder, "table", "--to", 3)
    call("cell rm", folder, "table")
    call("history list", folder, has="table")
    for kind in ("markdown", "html", "ipynb", "script", "snapshot"):
        text = "notebook.toml" if kind == "snapshot" else "x98"
        call(f"export --to {kind}", folder, "--out", scratch / f"copy.{kind}", has=text)
    call("import", scratch / "copy.ipynb")
    call("new --no-env", "new", "--parent", scratch)
    call("cache clear", folder)
    call("apikey create", "someone", "--artifact-dir", scratch)
    call("apikey list", "--artifact-dir", scratch, has="someone")
    for kind in (".ipynb", "script"):
        path = strata.write_as(kind, cells)
        strata.call("strata", "run", path)
        call("run", path, shown=path.name, has=_ANSWER)
        call("cell list", path, shown=path.name, has="x98")
        call("cell add", path, "-c", "new = 1", shown=path.name, has="new = 1")
        if kind == ".ipynb":
            call("run --inplace", path, has=_ANSWER)
    return times


def _short(route: str) -> str:
    return re.sub(r"/v1/notebooks(/\{notebook_id\}(?=/))?", "", route)


def _listing(noun: str, times: Sequence[Times]) -> str:
    """`times` has those for each of `LENGTHS`."""
    medians = {name: [statistics.median(each[name]) for each in times] for name in times[0]}
    ranked = sorted(medians, key=lambda name: medians[name][-1], reverse=True)
    rows = [[f"`{name}`", *map(report.duration, medians[name])] for name in ranked]
    middle = (statistics.median(column) for column in zip(*medians.values(), strict=True))
    summary = [[f"The median of {len(rows)}", *map(report.duration, middle)], *rows[:_SLOWEST]]
    head = [noun.title(), *(f"{length:,} cells" for length in LENGTHS)]
    return (
        f"{report.table(head, summary)}\n\n<details><summary>The other {noun}s</summary>\n\n"
        f"{report.table(head, rows[_SLOWEST:])}\n\n</details>"
    )
