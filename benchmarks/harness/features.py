"""The editor's work over the socket, in each of the three formats and in a long notebook."""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.harness import notebooks, report
from benchmarks.harness.rows import timed
from benchmarks.harness.scale import catch_up
from benchmarks.harness.strata import BASE, Strata, write_notebook
from benchmarks.harness.system import Failed, answer_in

CASES = (("folder", 100), ("folder", 2000), (".ipynb", 2000), ("script", 2000))
QUEUED = 20
_TOP = {
    "parameters": "# @parameters\nstep = 1",
    "function": "def double(number):\n    return 2 * number",
    "work": 'half = double(step)\nf"answer={half}"',
    "load": 'import strata\nloaded = strata.load("../loaded", "x8")\nf"answer={loaded}"',
    "faulty": "def  broken( ):\n    return undefined_name",
    "endless": "",
}
_ENDLESS = """
import time
def search(found):
    found.append(7)
    print("searching", flush=True)
    time.sleep(100)
search(found := [])
"""


def measure(strata: Strata) -> str:
    write_notebook(strata.root / "loaded", notebooks.chain(10))
    columns = []
    for kind, length in CASES:
        path = strata.write_as(kind, _TOP | notebooks.chain(length - len(_TOP)))
        with strata.serving():
            strata.open(path)
            columns.append(dict(_Editor(strata).steps()))
    head = ["Work", *(f"{kind.capitalize()}, {length:,} cells" for kind, length in CASES)]
    rows = [[step, *(report.duration(each[step]) for each in columns)] for step in columns[0]]
    return report.table(head, rows)


def _check(is_right: object, what: str) -> None:
    if not is_right:
        raise Failed(f"wrong answer: {what}")


class _Editor:
    """A client that does what the page does. A script's cells get their ids from the server."""

    def __init__(self, strata: Strata) -> None:
        self._strata, self._numbers = strata, itertools.count(2)
        self._ids = dict(zip(strata.cells, strata.cell_ids(), strict=True))

    def steps(self) -> Iterator[tuple[str, float]]:
        self._strata.settle()
        self._ask("notebook_run_all", "run_finished")
        self._strata.settle()
        yield "Edit a cell and run it", self._median(self._edit_and_run)
        yield "Set a parameter and run its reader", self._median(self._set_parameter)
        yield f"Queue {QUEUED} reruns, until all have ended", self._median(self._queue)
        yield "Rerun a cell that calls `strata.load`", self._median(self._load)
        yield "First diagnostics, which start ruff and ty", self._median(self._lint, 1)
        yield "Edit a cell and get diagnostics", self._median(self._edit_and_lint)
        yield "Complete a name", self._median(self._complete)
        yield "Hover", self._median(self._hover)
        yield "Go to a definition", self._median(self._definition)
        yield "Rename a function", self._median(self._rename)
        yield "Format every cell", self._median(self._format, 1)
        self._ask("notebook_run_all", "run_finished")
        yield "Debug a cell, to its breakpoint", self._median(self._debug, 1)
        yield "Step over a line", self._median(self._step, 1)
        self._start_endless()
        yield "Stop a cell, storing its variables", self._median(self._stop, 1)
        yield "Open its call stack and evaluate there", self._median(self._post_mortem, 1)
        yield "Keep its partial result", self._median(self._keep, 1)

    def _median(self, work: Callable[[], object], repeats: int = 3) -> float:
        times = []
        for _ in range(repeats):
            catch_up(self._strata)
            time.sleep(0.05)
            times.append(timed(work))
        return statistics.median(times)

    def _ask(self, kind: str, reply: str, **payload: Any) -> dict[str, Any]:
        self._strata.send(kind, **payload)
        return self._strata.await_frame(reply)

    def _rest(self, method: str, path: str, body: Any) -> Any:
        path = f"{BASE}/{self._strata.session}/{path}"
        return json.loads(self._strata.request(method, path, body))

    def _run(self, cell: str, answer: int, kind: str = "cell_execute") -> None:
        output = self._ask(kind, "cell_output", cell_id=self._ids[cell])
        _check(answer_in(str(output["displays"])) == str(answer), f"{cell} is not {answer}")
        self._strata.await_frame("run_finished")

    def _edit(self) -> None:
        source = _TOP["work"].replace("\n", f" + 0 * {next(self._numbers)}\n")
        self._strata.send("cell_source_update", cell_id=self._ids["work"], source=source)

    def _edit_and_run(self) -> None:
        self._edit()
        self._run("work", 2)

    def _set_parameter(self) -> None:
        step = next(self._numbers)
        self._rest("PUT", "parameters", {"values": {"step": str(step)}})
        self._run("work", 2 * step)

    def _queue(self) -> None:
        cells = [self._ids[f"c{number}"] for number in range(QUEUED)]
        for cell in cells:
            self._strata.send("cell_execute_rerun", cell_id=cell, background=True)
        ended = [self._strata.await_frame("run_finished") for _ in cells]
        _check(all(each["success"] for each in ended), "a queued run failed")

    def _load(self) -> None:
        self._run("load", 9, "cell_execute_rerun")

    def _lint(self) -> None:
        found = self._ask("lint_request", "lint_reply", request_id=1)
        _check("undefined_name" in str(found["cells"]), "no diagnostic names undefined_name")

    def _edit_and_lint(self) -> None:
        self._edit()
        self._lint()

    def _at_cursor(self, kind: str, code: str = "half = double(step)") -> dict[str, Any]:
        query = {"request_id": 1, "cell_id": self._ids["work"], "code": code, "cursor_pos": 11}
        return self._ask(f"{kind}_request", f"{kind}_reply", **query)

    def _complete(self) -> None:
        _check("double" in str(self._at_cursor("complete", "half = doub")["matches"]), "completion")

    def _hover(self) -> None:
        _check("number" in self._at_cursor("hover")["text"], "hover")

    def _definition(self) -> None:
        _check(self._at_cursor("definition")["cell_id"] == self._ids["function"], "definition")

    def _rename(self) -> None:
        body = {"offset": 5, "new_name": f"double{next(self._numbers)}"}
        reply = self._rest("POST", f"cells/{self._ids['function']}/rename", body)
        _check(reply["count"] == 2, "the function has two places")

    def _format(self) -> None:
        _check("def broken():" in self._rest("POST", "format", {})["cells"][4]["source"], "format")

    def _paused_at(self, line: int) -> None:
        while (state := self._strata.await_frame("debug_state"))["status"] != "paused" or (
            state["frames"][state["frame"]]["line"] != line
        ):
            _check(state["status"] != "ended", f"the debugger did not pause at line {line}")

    def _debug(self) -> None:
        cell = self._ids["work"]
        self._strata.send("debug_start", cell_id=cell, breakpoints={cell: [1]})
        self._paused_at(1)

    def _step(self) -> None:
        self._strata.send("debug_command", action="step_over")
        self._paused_at(2)

    def _start_endless(self) -> None:
        self._ask("debug_command", "run_finished", action="continue")
        self._strata.send("cell_source_update", cell_id=self._ids["endless"], source=_ENDLESS)
        self._ask("cell_execute", "cell_console", cell_id=self._ids["endless"])

    def _stop(self) -> None:
        _check(self._ask("notebook_cancel", "run_finished")["cancelled"], "it was not stopped")

    def _post_mortem(self) -> None:
        place = {"cell_id": self._ids["endless"], "at": "frames"}
        self._ask("inspect_open", "inspect_result", **place)
        found = self._ask("inspect_eval", "inspect_result", expr="found", **place)
        _check(found.get("result") == "[7]", "the stopped function's argument")

    def _keep(self) -> None:
        kept = self._rest("POST", f"cells/{self._ids['endless']}/keep", {})
        _check(kept["status"] == "ready" and kept["partial"], "no partial result")
