"""A session's Python environment and R libraries, and the jobs that change them, one at a time."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from pydantic import ValidationError

from strata.environments import renv
from strata.environments.environment import Environment, SyncError
from strata.environments.renv import RLibrary
from strata.environments.selection import (
    PythonChoice,
    PythonQuery,
    choose_python,
    kernelspec_choice,
    searched_paths,
)
from strata.kernels.choices import python_kernelspec, python_query
from strata.scheduler.runner import Runner
from strata.session.errors import EnvironmentBusy, Forbidden, JobFailed, SessionError
from strata.session.event_bus import EventBus
from strata.session.events import JobFinished, JobProgressed, JobStarted, NotebookChanged
from strata.session.open_document import OpenDocument
from strata.session.options import SessionOptions
from strata.session.runtime_notes import RuntimeNotes

if TYPE_CHECKING:
    from strata.environments.jobs import EnvironmentJobs
    from strata.notebook.protocol.environment import Job, JobAction

HISTORY_LENGTH = 8
_MAX_LOG_CHARACTERS = 32_000
_PROGRESS_SECONDS = 0.1


class EnvironmentChange(Struct, frozen=True):
    """A request for a job. `package` is for add and remove, `requirements` for import."""

    action: JobAction
    package: str | None = None
    python_version: str | None = None
    requirements: Sequence[str] = ()
    warnings: Sequence[str] = ()
    cell_id: str | None = None  # Change the Python that this cell runs in.

    def apply(self, jobs: EnvironmentJobs) -> Awaitable[Environment]:
        actions: dict[JobAction, Callable[[], Awaitable[Environment]]] = {
            "sync": jobs.sync,
            "add": lambda: jobs.add(self.package or ""),
            "remove": lambda: jobs.remove(self.package or ""),
            "import": lambda: jobs.replace_dependencies(list(self.requirements)),
            "change_python": lambda: jobs.change_python(self.python_version or ""),
        }
        return actions[self.action]()


class EnvironmentManager(Struct, eq=False, dict=True):
    """A session's Python environment, and the jobs that change it.

    `job` and `task` are those running now. `problem` is why there is no usable Python, or why
    the last needed sync failed. A sync also restores `r_libraries`, and `r_problems` has why that
    failed, by library.
    """

    _document: OpenDocument
    _runner: Runner
    _events: EventBus
    _notes: RuntimeNotes
    _options: SessionOptions
    choice: PythonChoice
    current: Environment | None
    problem: str | None = None
    is_run_active: bool = False  # Set by `RunManager`, since a run and a job exclude each other.
    job: Job | None = None
    task: asyncio.Task[Job] | None = None
    r_libraries: Sequence[RLibrary] = ()
    r_problems: dict[Path, str] = {}
    _python_needs_sync: bool = False
    _may_sync: bool = True
    _failed_inputs: str | None = None
    _progress: asyncio.TimerHandle | None = None
    _warmed: Environment | None = None

    def __post_init__(self) -> None:
        self.problem = self._options.refusal or self.choice.problem

    @property
    def needs_sync(self) -> bool:
        return self._python_needs_sync or self._r_needs_sync

    @property
    def _r_needs_sync(self) -> bool:
        """A restore that failed is not tried again before every run."""
        due = (each for each in self.r_libraries if not (each.is_restored or each.lock_problem))
        return self._may_sync and any(each.folder not in self.r_problems for each in due)

    def inputs(self) -> object:
        """What a sync is made from, to tell whether it would be a new one."""
        return self.choice.inputs(), [library.folder for library in self.r_libraries]

    @property
    def query(self) -> PythonQuery:
        return python_query(self._document.notebook, self._options.python, self._options.root)

    def choice_for(self, cell_id: str | None) -> PythonChoice:
        """The Python of a cell, which may have a kernel of its own, or else the notebook's."""
        if cell_id is not None:
            notebook = self._document.notebook
            cell, query = notebook.cell(cell_id), self.query
            name = notebook.settings(cell).kernel
            is_overridden = name == notebook.manifest.kernel and (query.override or query.setting)
            if not is_overridden and (kernelspec := python_kernelspec(name)):
                return kernelspec_choice(query, *kernelspec)
        return choose_python(self.query)

    @cached_property
    def history(self) -> list[Job]:
        """Finished jobs, newest first, this session's and earlier ones'."""
        from strata.notebook.protocol.environment import Job  # Wire models slow a cached run.

        with suppress(ValidationError, TypeError):
            return [Job(**job) for job in self._notes.get("environment", "jobs") or ()]
        return []

    async def prepare(self, sync: bool) -> None:
        """Without `sync`, the session makes do with the environment that the last sync left."""
        self._may_sync = sync
        if not self.task:
            self.r_problems = {} if sync else self.r_problems
            self.refresh()
            if self.needs_sync and not self.is_run_active:
                with suppress(EnvironmentBusy, Forbidden):
                    self.start(EnvironmentChange("sync"))
        if self.task and self.job and (self.job.action == "sync" or self.needs_sync):
            await asyncio.wait([self.task])

    def refresh(self) -> None:
        """Notice changes made outside a job: an edited pyproject.toml, a `%pip install`."""
        before, choice = self.choice, choose_python(self.query)
        self.choice, environment = choice, choice.environment(must_be_current=True)
        if environment or choice.problem:
            self._python_needs_sync, self.problem = False, self._options.refusal or choice.problem
        else:
            # A sync that failed is not tried before every run while an older environment works.
            environment = choice.environment()
            has_failed = environment is not None and choice.inputs() == self._failed_inputs
            self._python_needs_sync = self._may_sync and not has_failed
            if choice != before:
                self.problem = self._options.refusal
        previous, self.current = self.current, environment
        if environment and environment != previous:
            self._runner.update(environment=environment)
        if environment and environment != self._warmed:
            self._warmed = environment
            if self._options.warm and not self._options.refusal:
                self._runner.kernels.warm()
        libraries, self.r_libraries = list(self.r_libraries), self._runner.r_libraries()
        if choice != before or libraries != self.r_libraries:
            self._events.emit(NotebookChanged())

    def watched_paths(self) -> set[str]:
        """The files and folders whose change calls for a `refresh`."""
        project, current = self.choice.project, self.current
        paths = {*searched_paths(self.query), *(project.input_files if project else ())}
        notebook = self._document.notebook
        if lockfile := renv.lockfile_of(notebook.folder, notebook.manifest.r.get("lockfile")):
            root = self._options.root
            paths |= {str(lockfile)} if lockfile.is_relative_to(root or "/") else set()
        return paths.union(current.watched if current else ())

    def check_usable(self) -> None:
        if self.current is None:
            raise SessionError(self.problem or "the notebook has no environment yet; sync it first")

    def start(self, change: EnvironmentChange) -> asyncio.Task[Job]:
        """Start a job, whose task ends with the finished `Job`, failed or not."""
        self._document.check_open()
        if self.job or self.is_run_active or self._options.holds.is_held(self._document.path):
            blocker = "a run" if self.is_run_active else "a hold"
            if self.job:
                blocker = "another job"
            raise EnvironmentBusy(f"{blocker} has the notebook; retry when it ends", self.job)
        if self._options.refusal:
            raise Forbidden(self._options.refusal)
        self._document.check_confined()
        if change.action in ("add", "remove"):
            from strata.environments.requirements import check_requirement

            check_requirement(change.package or "")
        return self._launch(change)

    async def run(self, change: EnvironmentChange) -> Job:
        """Start a job and wait for it. Raises `JobFailed`."""
        job = await asyncio.shield(self.start(change))
        if job.status == "failed":
            raise JobFailed(job)
        return job

    async def sync_for_run(self) -> None:
        """Sync as the first step of a run, which `start` would refuse because a run is active."""
        await asyncio.wait([self._launch(EnvironmentChange("sync"))])

    async def cancel(self) -> None:
        if task := self.task:
            await asyncio.sleep(0)  # A task cancelled before its first step would not clean up.
            task.cancel()
            await asyncio.wait([task])

    def _launch(self, change: EnvironmentChange) -> asyncio.Task[Job]:
        from strata.notebook.protocol.environment import Job

        choice = self.choice_for(change.cell_id)
        job_id = os.urandom(8).hex()
        self.job = Job(id=job_id, action=change.action, package=change.package, started_at=_now())
        self.task = asyncio.create_task(self._run_job(self.job, change, choice))
        self._events.emit(JobStarted(self.job))
        return self.task

    async def _run_job(self, job: Job, change: EnvironmentChange, choice: PythonChoice) -> Job:
        from strata.environments.dependencies import lockfile_hash
        from strata.environments.jobs import EnvironmentJobs

        def on_output(stream: str, text: str) -> None:
            job.command = jobs.command or job.command
            self._append_log(job, stream, text)

        options = self._options
        jobs = EnvironmentJobs(self.query, on_output, options.inherited, options.sandbox, choice)
        lock_before = lockfile_hash(jobs.project)
        failure: str | None = "the job stopped unexpectedly"
        is_only_for_r, r_failure = self._r_needs_sync and not self._python_needs_sync, None
        try:
            if change.action == "sync":
                r_failure = await self._restore_r_libraries(job, on_output)
            if not (change.action == "sync" and is_only_for_r):
                await change.apply(jobs)
            failure = None
        except (SyncError, OSError) as error:
            failure = str(error)
        except asyncio.CancelledError:
            failure = "the job was cancelled"
        finally:
            job.command, job.error = jobs.command or job.command, failure or r_failure
            job.lockfile_changed = lockfile_hash(jobs.project) != lock_before
            if failure and change.action == "sync" and not is_only_for_r:
                self.problem, self._failed_inputs = failure, self.choice.inputs()
            self._finish(job, change)
        return job

    async def _restore_r_libraries(
        self, job: Job, on_output: Callable[[str, str], None]
    ) -> str | None:
        """Returns why one failed. That stops neither Python's sync nor other cells."""
        self.r_problems = {}
        for library in self._runner.r_libraries():
            if not library.is_restored:
                job.command = renv.COMMAND
                try:
                    await library.restore(self._options.inherited, self._options.sandbox, on_output)
                except SyncError as error:
                    self.r_problems[library.folder] = str(error)
                except asyncio.CancelledError:
                    self.r_problems[library.folder] = "The restore was cancelled."
                    raise
        return next(iter(self.r_problems.values()), None)

    def _append_log(self, job: Job, stream: str, text: str) -> None:
        log = getattr(job, stream) + text
        setattr(job, stream, log[-_MAX_LOG_CHARACTERS:])
        if len(log) > _MAX_LOG_CHARACTERS:
            setattr(job, f"{stream}_truncated", True)
        if self._progress is None:  # Each report holds the whole log, so they are spaced out.
            loop = asyncio.get_running_loop()
            self._progress = loop.call_later(_PROGRESS_SECONDS, self._emit_progress, job)

    def _emit_progress(self, job: Job) -> None:
        self._progress = None
        self._events.emit(JobProgressed(job))

    def _finish(self, job: Job, change: EnvironmentChange) -> None:
        if self._progress:
            self._progress.cancel()
            self._emit_progress(job)
        self.job = self.task = None
        job.phase = job.status = "failed" if job.error else "completed"
        job.finished_at = _now()
        job.duration_ms = job.finished_at - job.started_at
        if not self._document.closed:
            self.refresh()
            self._runner.update()  # The job may have changed a kernelspec's packages.
        cells, state = self._document.notebook.cells, self._runner.state
        job.stale_cell_ids = [cell.id for cell in cells if state(cell.id).status != "ready"]
        job.stale_cell_count = len(job.stale_cell_ids)
        self.history = [job, *self.history][:HISTORY_LENGTH]
        self._notes.set("environment", "jobs", [job.model_dump() for job in self.history])
        self._document.touch()
        if change.action == "import":
            self._events.emit(JobFinished(job, change.warnings, len(change.requirements)))
        else:
            self._events.emit(JobFinished(job))
        if change.action in ("add", "remove"):
            self._document.announce_statuses(job.stale_cell_ids)


def _now() -> int:
    return int(time.time() * 1000)
