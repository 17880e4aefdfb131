"""A runner on a notebook folder, driven without a server."""

import asyncio
from contextlib import contextmanager

from strata.environments.environment import own_environment
from strata.notebook.document import load_notebook
from strata.scheduler.options import RunnerOptions
from strata.scheduler.runner import Runner
from tests.support.folders import write_folder


class Driver:
    def __init__(self, loop, path, **options):
        self.loop, self.path = loop, path
        self._options = RunnerOptions(**{"pool_size": 0} | options)
        self.events = []
        self.open()

    def open(self):
        self.notebook = load_notebook(self.path)
        self.runner = Runner(self.notebook, self.events.append, self._options)
        self.runner.update(environment=own_environment())

    def close(self):
        self.loop.run(self.runner.close())

    def restart(self):
        self.close()
        self.open()

    def edit(self, cell_id, source):
        (self.path / "cells" / f"{cell_id}.py").write_text(source)
        self.notebook = load_notebook(self.path, self.notebook)
        self.runner.update(self.notebook)

    def run(self, cell_id=None, mode="normal", **options):
        """Results by cell id. Without a cell, it is Run All."""
        self.runner.update()
        runner = self.runner
        if cell_id:  # As a user does who accepts the prompt.
            options.setdefault("approved", runner.planner.plan(cell_id, mode))
        return self.loop.run(runner.run(cell_id, mode, **options) if cell_id else runner.run_all())

    def executed(self, *arguments):
        results = self.run(*arguments).items()
        return [cell_id for cell_id, result in results if not result.cache_hit]

    def shown(self, cell_id):
        state = self.runner.state(cell_id)
        assert state.status == "ready", state
        return state.result.console("stdout").strip()

    def statuses(self):
        self.runner.update()
        return " ".join(self.runner.state(cell.id).status for cell in self.notebook.cells)


@contextmanager
def drivers(folder):
    """Gives a function that writes a notebook from {id: source} and opens it."""
    opened = []
    with asyncio.Runner() as loop:

        def drive(cells, top="", **options):
            path = write_folder(folder / f"notebook{len(opened)}", cells, top)
            opened.append(Driver(loop, path, **options))
            return opened[-1]

        try:
            yield drive
        finally:
            for driver in opened:
                driver.close()
