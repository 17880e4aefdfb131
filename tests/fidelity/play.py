"""Plays a scenario on a real server, as a browser would, and holds it to the promise.

After each run, every cell that shows as ready must print what the oracle's does, whether or not
it was asked to run. The oracle works in a copy of the files that the scenario wrote, so the
server's mistakes cannot leak into the answer.
"""

import shutil

from tests.fidelity.scenarios import CELL_CHANGES, EVERY_CELL, FILE_CHANGES
from tests.support.oracle import plain_newlines


def play(scenario, server, oracle, scratch):
    authored, sources = scratch / "authored", scenario.cells
    player = Player(server, scenario)
    scenario.write_files(authored)
    printed = False
    for number, step in enumerate(scenario.steps, 1):
        if step.action in ("restart", "reopen"):
            player.come_back(restart=step.action == "restart")
        elif step.action in FILE_CHANGES:
            step.change_files(authored)
            step.change_files(player.notebook.path)
        elif step.action in CELL_CHANGES:
            sources = step.change_cells(sources)
            player.change(step, sources)
        else:
            truth = oracle.run(sources, shutil.copytree(authored, scratch / f"step{number}"))
            failed = next((name for name in truth if truth[name].error), None)
            assert failed == step.options.get("raises"), f"step {number} is miswritten: {truth}"
            printed |= any(cell.stdout for cell in truth.values())
            cells, executed = player.run(step)
            held = [(name, cell["source"].strip()) for name, cell in cells.items()]
            assert held == [(name, source.strip()) for name, source in sources.items()]
            faults = list(judge(step, truth, cells, executed, scenario.varies))
            assert not faults, f"step {number}: {faults}"
    assert printed, "nothing is printed, so nothing was compared"
    player.notebook.close()


def judge(step, truth, cells, executed, varies):
    reached = True  # A top-to-bottom run gets this far without an exception.
    for name, expected in truth.items():
        status, shown = cells[name]["status"], plain_newlines(cells[name]["console_stdout"] or "")
        if status == "ready":
            if expected.error or (shown != expected.stdout and name not in varies):
                yield f"{name} shows {shown!r}, not {expected.error or expected.stdout!r}"
        elif step.target in (name, EVERY_CELL) and reached and not expected.error:
            errors = {name: cell["error"] for name, cell in cells.items() if cell["error"]}
            yield f"{name} ended {status}: {errors} {cells[name].get('causality')}"
        reached = reached and not expected.error
    cached = step.options.get("cached", [])
    assert {step.target, *cached} <= {EVERY_CELL, *truth}, "the step names an unknown cell"
    for name in truth if EVERY_CELL in cached else cached:
        if name in executed:
            yield f"{name} ran needlessly"


class Player:
    def __init__(self, server, scenario):
        self.server = server
        self.ids = {name: name for name in scenario.cells}  # An insert adds its own id.
        folder = server.write(scenario.cells)
        scenario.write_files(folder)
        self._open(folder)

    def _open(self, folder):
        self.notebook = self.server.open(folder)
        self.socket = self.notebook.connect()

    def come_back(self, restart):
        if restart:
            self.server.stop()
            self.server.start()
        else:
            self.notebook.close()
        self._open(self.notebook.path)

    def change(self, step, sources):
        notebook, name = self.notebook, step.target
        if step.action == "insert":
            after = self.ids.get(step.options.get("after"))
            self.ids[name] = notebook.post("/cells", after_cell_id=after)["id"]
        if step.action in ("insert", "edit"):
            notebook.put(f"/cells/{self.ids[name]}", source=sources[name])
        if step.action == "delete":
            assert notebook.request("DELETE", f"/cells/{self.ids.pop(name)}").is_success
        elif step.action != "edit":
            notebook.put("/cells/reorder", cell_ids=[self.ids[name] for name in sources])

    def run(self, step):
        """Each cell's state afterwards, and the cells that executed, by name."""
        socket = self.socket
        socket.catch_up()
        socket.frames.clear()
        if step.target == EVERY_CELL:
            socket.send("notebook_run_all", continue_on_error=False)
        else:
            kind = "cell_execute" if step.action == "run" else "cell_execute_rerun"
            socket.send(kind, cell_id=self.ids[step.target])
        while (frame := socket.receive())["type"] != "run_finished":
            assert frame["type"] != "error", frame
            if frame["type"] == "cascade_prompt":
                plan = {key: frame["payload"][key] for key in ("cell_id", "plan_id")}
                socket.send("cell_execute_cascade", **plan)

        names = {cell_id: name for name, cell_id in self.ids.items()}

        def seen(kind, **fields):
            return {names[payload["cell_id"]] for payload in socket.seen(kind, **fields)}

        # A hit may be announced as running; anything else that started counts.
        started = seen("cell_status", status="running") - seen("cell_output", cache_hit=True)
        executed = started | seen("cell_output", cache_hit=False)
        return {names[cell["id"]]: cell for cell in socket.sync()["cells"]}, executed
