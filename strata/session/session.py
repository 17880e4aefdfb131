"""An open notebook: its state in step with the disk, and the parts that operate on it."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from strata.notebook.document import Notebook, load_notebook
from strata.notebook.errors import NotANotebook, NotebookError
from strata.scheduler.runner import Runner, RunnerOptions
from strata.scheduler.statuses import CellChanged, RunEvent
from strata.session.cells import Cells
from strata.session.configuration import Configuration
from strata.session.confinement import check_confined
from strata.session.controls import Controls
from strata.session.disk import Disk
from strata.session.environment import Environments
from strata.session.errors import SessionGone
from strata.session.events import Event, SessionClosed, Subscriber
from strata.session.memory import Memory
from strata.session.options import SessionOptions
from strata.session.presence import Presence
from strata.session.runs import Runs
from strata.session.secret_sync import SecretSync
from strata.session.secrets import Secrets

if TYPE_CHECKING:
    from strata.notebook.protocol.base import CloseReason

__all__ = ["Session", "SessionOptions"]

log = logging.getLogger(__name__)

Feature = TypeVar("Feature")
Result = TypeVar("Result")


class Session:
    """Making one reads the notebook, and raises `NotebookError` if it cannot be used.

    That may be done in a thread. Afterwards, all methods belong to one event loop.
    Call `open` before running cells, and `close` at the end.
    """

    def __init__(self, path: Path | str, options: SessionOptions | None = None) -> None:
        self.id = os.urandom(16).hex()
        self.path = Path(os.path.realpath(path))
        self.options = options = options or SessionOptions()
        self.notebook = self.load()
        self.closed = False
        self.last_used = time.monotonic()
        self._subscribers: list[Subscriber] = []
        self._deferred: list[RunEvent] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._features: dict[Callable[[Session], Any], Any] = {}

        self.memory = Memory(self)
        self.secrets = Secrets(options.inherited)
        self.secret_sync = SecretSync(self)
        self.presence = Presence(self)
        self.disk = Disk(self)
        self.cells = Cells(self)
        self.configuration = Configuration(self)
        self.environment = Environments(self)
        self.runs = Runs(self)
        self.runner = Runner(
            self.notebook, self._hear, _runner_options(options), self.environment.current
        )
        self._runner_secrets: dict[str, str] = {}
        self.share_secrets()
        self.controls = Controls(self)

    async def open(self, sync: bool = True) -> None:
        """Take up the notebook's environment, first syncing it if it needs that and `sync`.

        A failed sync does not raise: `environment.problem` says what went wrong.
        """
        await self.secret_sync.catch_up()
        await self.environment.prepare(sync)

    def load(self, previous: Notebook | None = None) -> Notebook:
        """What is on disk now. It changes nothing in the session."""
        notebook = load_notebook(self.path, previous)
        if notebook.path != self.path:
            raise NotANotebook("the folder has been replaced by a link", self.path)
        self.check_confined(notebook)
        return notebook

    def check_confined(self, notebook: Notebook | None = None) -> None:
        """Call before reading a file of the notebook's on a client's behalf."""
        if self.options.root:
            check_confined(notebook or self.notebook, self.options.root)

    def reload(self) -> NotebookError | None:
        """Take up what is on disk. If that is unusable, keep the last good state and say why."""
        return self.disk.reload()

    def adopt(self, notebook: Notebook, announcement: Event | None) -> None:
        """Make `notebook` current. Subscribers hear of that before the statuses it changes."""
        manifest_changed = notebook.manifest is not self.notebook.manifest
        self.notebook = notebook
        deferred: list[RunEvent] = []
        self._deferred = deferred
        try:
            self.runner.update(notebook=notebook)
            if manifest_changed:
                self.share_secrets()
        finally:
            self._deferred = None
        if announcement:
            self.emit(announcement)
        for event in deferred:
            self._hear(event)

    def restate(self, cell_ids: Iterable[str]) -> None:
        """Report these cells' statuses, changed or not, where the protocol promises them."""
        for cell_id in cell_ids:
            state = self.runner.state(cell_id)
            self.emit(CellChanged(cell_id, state.status, state.causes, state.result))

    def share_secrets(self) -> None:
        """Call after changing `secrets`."""
        values = self.secrets.for_runner(self.notebook.manifest)
        if values != self._runner_secrets:
            self._runner_secrets = values
            self.runner.update(secrets=values)

    def subscribe(self, subscriber: Subscriber) -> Callable[[], None]:
        """Returns the function that unsubscribes."""
        self._subscribers.append(subscriber)
        return lambda: self._subscribers.remove(subscriber)

    def emit(self, event: Event) -> None:
        for subscriber in tuple(self._subscribers):
            try:
                subscriber(event)
            except Exception:  # One client's trouble must not stop a run.
                log.exception("a subscriber failed", extra={"event": type(event).__name__})

    def feature(self, make: Callable[[Session], Feature]) -> Feature:
        """This session's one instance of an optional part, made on first use.

        If the part has an async `close()`, the session awaits it when it closes.
        """
        if make not in self._features:
            self._features[make] = make(self)
        return self._features[make]

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Run `work` in the background, for no longer than the session lasts."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def touch(self) -> None:
        """Note that the session is in use."""
        self.last_used = time.monotonic()

    def check_open(self) -> None:
        if self.closed:
            raise SessionGone("this session has been closed")

    @property
    def is_evictable(self) -> bool:
        working = self.runs.current or self.environment.job or self.cells.locks.any_held()
        return not working and not self.options.holds.covering(self.path)

    def end(self, reason: CloseReason) -> None:
        """Refuse all further work, and tell subscribers why. `close` must follow."""
        if not self.closed:
            self.closed = True
            self.emit(SessionClosed(reason))
            self.presence.close()

    async def close(self) -> None:
        """Stop whatever runs. Results stay in the store."""
        self.end("closed")
        try:
            await self.runs.cancel()
            await self.environment.cancel()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            for feature in self._features.values():
                if hasattr(feature, "close"):
                    await feature.close()
        finally:
            self.memory.flush()
            await self.runner.close()

    def _hear(self, event: RunEvent) -> None:
        if self._deferred is None:
            self.runs.observe(event)
            self.emit(event)
        else:
            self._deferred.append(event)


def _runner_options(options: SessionOptions) -> RunnerOptions:
    return RunnerOptions(
        pool_size=options.pool_size,
        default_timeout=options.default_timeout,
        inherited=options.inherited,
        sandbox=options.sandbox,
        remote=options.remote,
        limiter=options.limiter,
        models=options.models,
        store_cap_bytes=options.store_cap_bytes,
        keep_superseded=options.keep_superseded,
    )
