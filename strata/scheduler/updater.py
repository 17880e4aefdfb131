"""Passes changes to a notebook, or to what surrounds it, on to the parts that depend on them."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from strata.backends.backends import Backends
from strata.cache.memos import MemoCache
from strata.cache.validator import CacheValidator
from strata.environments.environment import Environment
from strata.environments.selection import choose_python
from strata.kernels.choices import python_query
from strata.languages.compiler import CompiledNotebook
from strata.scheduler.loads import ValueSource
from strata.scheduler.options import RunnerOptions
from strata.tasks import BackgroundTasks


class Updater:
    """Keeps a notebook's compiled cells, caches, validator and backends in step with each other."""

    def __init__(
        self,
        cells: CompiledNotebook,
        validator: CacheValidator,
        backends: Backends,
        memos: MemoCache,
        others: ValueSource | None,
        options: RunnerOptions,
        tasks: BackgroundTasks,
    ) -> None:
        self._cells, self._validator, self._backends = cells, validator, backends
        self._traces, self._files, self._memos = validator.traces, validator.files, memos
        self._others, self._options, self._tasks = others, options, tasks

    def compile(self, environment: Environment | None = None) -> None:
        """Take in a change to the notebook, its secrets, its parameters or its environment."""
        cells, spec = self._cells, self._backends.spec
        if environment:
            cells.environment = environment
            self._memos.add_environment(environment)
        cells.update()
        if self._others:
            self._others.working_dir = cells.notebook.working_dir
        self._files.set_folder(str(cells.notebook.working_dir), str(cells.notebook.path))
        self._files.variables = cells.kernel_variables
        self._traces.keep_off_disk(cells.known_secrets.unstorable)
        self.start_scanning()
        self._validator.set_nodes(cells.nodes)
        self._validator.set_parameters(cells.parameters)
        keys = {node.key for node in cells.nodes}
        self._traces.keep_only(cells.notebook.positions, keys)
        forever = (cell for cell in cells.by_id.values() if cell.is_forever)
        self._traces.keep_forever({k for c in forever for k in (c.node.key, c.former_key)}, keys)
        self._backends.update()
        if self._backends.spec != spec:  # Cells may see another folder, or other variables.
            self.refresh()

    def refresh(self, may_put_off: bool = False) -> None:
        """Look again at the folder, the installed kernels, the credentials and cells' files."""
        self._backends.check_folder()
        has_new_kernels = self._cells.kernels.choices and self._cells.kernels.refresh()
        if self._cells.read_credentials() or has_new_kernels:
            self.compile()
        self._validator.refresh(may_put_off)

    def check_environment(self) -> None:
        """Compile again if the notebook's Python has other packages now."""
        python, sandbox = self._options.python, self._options.sandbox
        query = python_query(self._cells.notebook, python, sandbox.root if sandbox else None)
        environment = choose_python(query).environment(must_be_current=True)
        if environment and environment != self._cells.environment:
            self.compile(environment)

    def start_scanning(self) -> None:
        if self._traces.unscanned:
            with suppress(RuntimeError):  # With no event loop, that waits for the next chance.
                asyncio.get_running_loop()
                self._tasks.start(self._traces.scan_in_thread())
