"""An open notebook, put together from its parts."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from strata.environments.selection import choose_python
from strata.kernels.choices import python_query
from strata.notebook.document import Notebook
from strata.notebook.locations import real_notebook_path
from strata.notebook.renaming import adopt_state
from strata.scheduler.runner import Runner
from strata.session.cells import CellEditor
from strata.session.configuration import Configuration, SecretSync
from strata.session.confinement import load_confined
from strata.session.controls import WidgetControls
from strata.session.crashes import CrashMarker
from strata.session.environment import EnvironmentManager
from strata.session.event_bus import EventBus
from strata.session.events import SessionClosed
from strata.session.open_document import OpenDocument, keep_state
from strata.session.options import SessionOptions
from strata.session.parameters import ParameterForm
from strata.session.presence import Presence
from strata.session.queue import RunQueue
from strata.session.runs import RunManager
from strata.session.runtime_notes import RuntimeNotes
from strata.session.secrets import Secrets
from strata.session.structure import StructureEditor
from strata.session.values import OtherNotebooks
from strata.tasks import BackgroundTasks

if TYPE_CHECKING:
    from strata.notebook.protocol.base import CloseReason

__all__ = ["Session", "SessionOptions"]

Feature = TypeVar("Feature")


class Session:
    """An open notebook, and the parts that edit it and run it. No part refers back to it.

    Making one reads the notebook, and raises `NotebookError` if it cannot be used. That may be
    done in a thread; afterwards, all methods belong to one event loop. Call `open` before running
    cells, and `close` at the end.
    """

    def __init__(self, path: Path | str, options: SessionOptions | None = None) -> None:
        self.id = os.urandom(16).hex()
        self.path = real_notebook_path(path)
        self.options = options = options or SessionOptions()
        self._features: dict[Callable[[Session], Any], Any] = {}
        notebook = load_confined(self.path, options.root)
        if not options.holds.forbids_writes(self.path) and adopt_state(notebook):
            notebook = load_confined(self.path, options.root)
        self.folder = notebook.folder
        keep_state(notebook, options.holds)
        python = choose_python(python_query(notebook, options.python, options.root))
        current = python.environment(must_be_current=True)

        self.events = events = EventBus()
        self.tasks = tasks = BackgroundTasks()  # Cancelled when the session closes.
        self.others = others = OtherNotebooks(self.path, options, Session)
        self.runner = runner = Runner(notebook, events.emit, options.for_runner(), current, others)
        self.secrets = secrets = Secrets(options.inherited, runner)
        self.document = document = OpenDocument(notebook, runner, events, secrets, options)
        self.notes = notes = RuntimeNotes(document, options.holds)
        self.environment = EnvironmentManager(
            document, runner, events, notes, options, python, current
        )
        self.runs = runs = RunManager(document, runner, events, notes, options, self.environment)
        self.queue = RunQueue(
            document, runner, runs, self.environment, events, tasks, options.holds
        )
        self._crash_marker = CrashMarker(document, runner, events, notes)
        self.presence = Presence(document, events, runs, tasks, options)
        self.cells = CellEditor(document, runner, notes, self.presence, options.lock_seconds)
        self.structure = StructureEditor(document, runner)
        self.secret_sync = SecretSync(document, events, secrets, tasks, options)
        self.configuration = Configuration(document, events, secrets, self.secret_sync, options)
        secrets.restore_names(
            notes.get("env", "names"), lambda names: notes.set("env", "names", names or None)
        )
        secrets.update_runner(notebook.manifest)
        self.controls = WidgetControls(document, runner, events, notes, runs)
        self.parameter_form = ParameterForm(document, runner, events, notes, options.uses_form)

    @property
    def notebook(self) -> Notebook:
        return self.document.notebook

    @property
    def is_evictable(self) -> bool:
        working = self.queue.is_busy or self.cells.locks.any_held()
        return not working and not self.options.holds.is_held(self.path)

    async def open(self, sync: bool = True) -> None:
        """Fetch secrets and find the environment, which is synced first if need be and `sync`.

        A failed sync does not raise: `environment.problem` says what went wrong.
        """
        await self.runner.load_large_results()
        await self.secret_sync.refresh_if_outdated()
        self.controls.save()
        self.parameter_form.save()
        await self.environment.prepare(sync)
        self._crash_marker.recover()
        # A catalog may be sent a secret, so merely reading somebody's notebook asks none.
        may_ask = self.runner.has_tables and not self.options.refusal
        if may_ask and (sync or self.notes.has_run_here()):
            await self.runner.check_tables()

    def feature(self, make: Callable[[Session], Feature]) -> Feature:
        """This session's one instance of an optional feature, such as the REPL, made on first use.

        If the feature has an async `close()`, the session awaits it when it closes.
        """
        if make not in self._features:
            self._features[make] = make(self)
        return self._features[make]

    def end(self, reason: CloseReason) -> None:
        """Refuse all further work, and tell subscribers why. `close` must follow."""
        if not self.document.closed:
            self.document.closed = True
            self.events.emit(SessionClosed(reason))
            self.presence.close()

    async def close(self) -> None:
        """Stop whatever runs. Results stay in the store."""
        self.end("closed")
        try:
            await self.runs.cancel(
                reason="It was stopped because the notebook or the server closed."
            )
            await self.environment.cancel()
            await self.tasks.cancel()
            self.cells.close()
            for feature in list(self._features.values()):
                if hasattr(feature, "close"):
                    await feature.close()
        finally:
            self.notes.flush()
            await self.runner.close()
            await self.others.close()
