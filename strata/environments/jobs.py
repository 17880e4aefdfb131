"""Making and changing a notebook's environment with uv. A job takes effect whole, or not at all.

An environment that Strata did not make can only gain a package, when someone asks for that.
"""

from __future__ import annotations

import asyncio
import os
import re
import shlex
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from strata import system
from strata.environments.checkpoint import Checkpoint, remove_folder
from strata.environments.dependencies import locked_versions
from strata.environments.environment import Environment, SyncError, uv_binary
from strata.environments.interpreters import python_in
from strata.environments.projects import PIN, Project, has_project, table, tables_in
from strata.environments.requirements import check_requirement
from strata.environments.sandbox import KERNEL_PACKAGE, Sandbox
from strata.environments.scripts import ScriptDraft
from strata.environments.selection import (
    PythonChoice,
    PythonQuery,
    choose_python,
    folder_project,
    gets_a_project,
    possible_actions,
)
from strata.environments.uv import UvFailed, UvRunner, check_project, explain_failure
from strata.notebook import atomic, decoding, files, locations
from strata.notebook.errors import NotebookError
from strata.notebook.protocol.environment import JobAction
from strata.notebook.scaffold import write_project
from strata_kernel.installed import STAMP


class EnvironmentJobs:
    """A notebook's uv jobs, run one at a time. Each returns the environment or raises SyncError."""

    def __init__(
        self,
        query: PythonQuery,
        on_output: Callable[[str, str], None] | None = None,
        variables: Mapping[str, str] = os.environ,
        sandbox: Sandbox | None = None,
        choice: PythonChoice | None = None,
    ) -> None:
        """`choice` replaces the Python that `query` leads to."""
        self.command = ""  # The last uv command, as a person would type it.
        self._query, self._given_choice = query, choice
        self._on_output, self._variables, self._sandbox = on_output, variables, sandbox

    @property
    def _choice(self) -> PythonChoice:
        return self._given_choice or choose_python(self._query)

    @property
    def project(self) -> Project | None:
        """The project that a job changes, or makes."""
        choice = self._choice
        return (
            folder_project(self._query) if gets_a_project(self._query, choice) else choice.project
        )

    async def sync(self) -> Environment:
        """Install exactly what the project declares, if the environment is Strata's to sync."""
        if not (project := self._choice.managed):
            return self._environment()
        async with self._transaction(project) as job:
            return await job.install("sync")

    async def add(self, requirement: str) -> Environment:
        requirement = check_requirement(requirement)
        if "sync" not in self._check_possible("add", "add a package to"):
            return await self._add_to_existing(requirement)
        async with self._transaction(self.project) as job:
            job.make_project()
            return await job.install("add", requirement)

    async def remove(self, name: str) -> Environment:
        name = check_requirement(name)
        self._check_possible("remove", "remove a package from")
        if not (project := self._choice.managed):
            raise SyncError(f"{name} cannot be removed, as this notebook declares no packages.")
        async with self._transaction(project) as job:
            return await job.install("remove", name)

    async def replace_dependencies(self, requirements: Sequence[str]) -> Environment:
        import tomlkit

        array = tomlkit.array()
        array.extend(map(check_requirement, requirements))
        self._check_possible("import", "replace the packages of")
        async with self._transaction(self.project) as job:
            job.set("dependencies", array.multiline(bool(requirements)))
            return await job.install("sync")

    async def change_python(self, version: str) -> Environment:
        if not re.fullmatch(r"3\.[1-9][0-9]", version):
            raise SyncError(f"A Python version is 3.10 or later, written like 3.12: {version!r}")
        self._check_possible("change_python", "change the Python of")
        async with self._transaction(self.project) as job:
            job.set("requires-python", f"=={version}.*")
            if job.pin and job.pin.exists():
                atomic.write_atomically(job.pin, f"{version}\n".encode())
            return await job.install("sync")

    def _environment(self) -> Environment:
        choice = self._choice
        if environment := choice.environment():
            return environment
        raise SyncError(choice.problem or "The environment has gone.")

    def _check_possible(self, action: JobAction, verb: str) -> list[JobAction]:
        choice = self._choice
        if action in (actions := possible_actions(self._query, choice)):
            return actions
        refusal = f"Cells use {choice.reason}. Strata does not {verb} an environment that others"
        advice = "use the tool that made it" if actions else "ask the server's operator"
        raise SyncError(choice.problem or f"{refusal} may rely on; {advice}.")

    async def _add_to_existing(self, requirement: str) -> Environment:
        """Install one requirement. A uv project declares it too, or a sync would remove it."""
        python, project = self._environment().python, self._choice.project
        install = ["pip", "install", "--python", str(python)]
        if project is None or not project.lock.exists():
            self.command = shlex.join(["uv", *install, "--", requirement])
            try:
                runner = self._runner(self._query.folder, python.parent.parent)
                await runner.run([uv_binary(), *install, "--", requirement])
            except UvFailed as failure:
                raise explain_failure(failure.message, None, "") from None
        else:
            async with self._transaction(project, is_managed=False) as job:
                declare = ["add", "--no-sync", "--no-workspace", "--python", str(python)]
                await job.uv(*declare, "--", requirement)
                job.checkpoint.restore_style()
                constraints = locked_versions(project)
                await job.uv(*install, "--constraints=-", "--", requirement, stdin=constraints)
        return self._environment()

    def _runner(self, folder: Path, venv: Path) -> UvRunner:
        return UvRunner(folder, venv, self._variables, self._sandbox, self._on_output)

    @asynccontextmanager
    async def _transaction(
        self, project: Project | None, is_managed: bool = True
    ) -> AsyncIterator[_ProjectJob]:
        assert project

        def on_command(command: str) -> None:
            self.command = command

        try:
            with ExitStack() as cleanup:
                runner = self._runner(project.folder, project.venv)
                job = _ProjectJob(project, runner, is_managed, on_command, cleanup)
                try:
                    yield job
                except BaseException:
                    await _wait_uncancelled(asyncio.ensure_future(job.roll_back()))
                    raise
                if old_venv := job.checkpoint.old_venv:
                    await asyncio.to_thread(remove_folder, old_venv)
        except NotebookError as error:
            raise SyncError(error.message, error.file, error.line) from error
        except (OSError, ValueError) as error:
            raise SyncError(f"The environment could not be changed: {error}") from error


class _ProjectJob:
    """The steps of one job on a project, and the checkpoint that undoes them."""

    def __init__(
        self,
        project: Project,
        runner: UvRunner,
        is_managed: bool,
        on_command: Callable[[str], None],
        cleanup: ExitStack,
    ) -> None:
        self._project, self._runner, self._venv = project, runner, project.venv
        self._on_command, self._cleanup = on_command, cleanup
        self._draft: ScriptDraft | None = None
        self.pin: Path | None = None
        file, lock = self._real(project.file), self._real(project.lock)
        if project.is_script:
            self._draft = ScriptDraft(file, lock)
            cleanup.callback(self._draft.discard)
            file, lock = self._draft.path, self._draft.lock
        else:
            self.pin = self._real(project.folder / PIN)
        self._file, self._lock = file, lock
        self._script_option = ["--active", "--script", str(file)] if project.is_script else []
        paths = [file, lock, *filter(None, [self.pin])]
        self.checkpoint = Checkpoint(paths, self._venv if is_managed else None)

    async def install(self, verb: str, package: str = "") -> Environment:
        """Run `uv sync`, `uv add` or `uv remove`, and stamp the environment."""
        project, checkpoint = self._project, self.checkpoint
        self._on_command(shlex.join(filter(None, ["uv", verb, package])))
        if not project.is_script:
            check_project(project.file, self._text())
        if self._venv.exists() and not await self._keeps_python():
            # uv would delete it before it knows that the new one can be made.
            checkpoint.move_venv_aside()
        if not (self._venv / STAMP).exists():
            self._venv.parent.mkdir(parents=True, exist_ok=True)
            self._cleanup.callback(project.unfinished_marker.unlink, missing_ok=True)
            atomic.write_atomically(project.unfinished_marker, b"")
        if package:
            options = ["--no-workspace"] if verb == "add" and not project.is_script else []
            await self.uv(verb, *options, *self._script_option, "--", package)
            checkpoint.restore_style()
        if self._draft:
            await self._sync()
            await asyncio.to_thread(self._draft.commit)  # It may wait for the script's lock.
        elif not package:
            while checkpoint.accept_user_edits():  # Once more if it is saved meanwhile.
                await self._sync()
        python, script = python_in(self._venv), KERNEL_PACKAGE / "finish_sync.py"
        # With no digest, the next run syncs again, for a block that was edited meanwhile.
        inputs = "" if self._draft and self._draft.is_outdated else project.inputs()
        await self._run([str(python), "-I", str(script), STAMP, inputs, uv_binary()])
        if synced := project.environment():
            return synced
        raise SyncError(f"uv made no usable environment in {self._venv}.")

    async def _sync(self, *options: str) -> None:
        """A repository's lock is used as it is, and it is given none if it has none."""
        if not self._project.is_shared:
            await self.uv("sync", *self._script_option, *options)
        elif self._lock.exists():
            await self.uv("sync", "--frozen", *options)
        else:
            tables = table(tables_in(self._file))
            wanted = ["--requirements", str(self._file)] if "project" in tables else []
            wanted += ["--editable", "."] if "build-system" in tables else []
            wanted += ["--group", "dev"] if "dev" in table(tables, "dependency-groups") else []
            await self.uv("venv", "--quiet", "--allow-existing", str(self._venv))
            if wanted:
                await self.uv("pip", "install", "--exact", "--python", str(self._venv), *wanted)

    async def roll_back(self) -> None:
        if await asyncio.to_thread(self.checkpoint.restore):
            frozen = ["--frozen"] if self._lock.exists() and not self._project.is_shared else []
            with suppress(SyncError):
                await self._sync(*frozen, "--reinstall")

    async def uv(self, *arguments: str, stdin: str = "") -> None:
        shown = (str(self._project.file) if a == str(self._file) else a for a in arguments)
        if "--reinstall" not in arguments:  # The command to report is the one that failed.
            self._on_command(shlex.join(["uv", *shown]))
        await self._run([uv_binary(), *arguments], stdin)

    def make_project(self) -> None:
        folder = self._project.folder
        if not self._file.exists():
            write_project(folder, folder.name, None)
        elif not (self._draft or has_project(folder)):
            raise SyncError("add a [project] table with a name and version", self._file)

    def set(self, key: str, value: Any) -> None:
        """Set a key of `[project]`, or of a script's metadata."""
        import tomlkit
        from tomlkit.exceptions import TOMLKitError

        self.make_project()
        try:
            document: Any = tomlkit.parse(self._draft.toml() if self._draft else self._text())
            (document if self._draft else document["project"])[key] = value
        except (TOMLKitError, TypeError) as error:
            raise SyncError(str(error), self._project.file, getattr(error, "line", None)) from error
        if self._draft:
            self._draft.set_toml(tomlkit.dumps(document))
        else:
            style = decoding.TextStyle.of(files.read_bytes(self._file))
            atomic.write_atomically(self._file, style.encode(tomlkit.dumps(document)))

    async def _run(self, arguments: list[str], stdin: str = "") -> None:
        try:
            await self._runner.run(arguments, stdin=stdin)
        except UvFailed as failure:
            text = self._draft.as_in_script() if self._draft else self._text()
            raise explain_failure(failure.message, self._project.file, text) from None

    async def _keeps_python(self) -> bool:
        """Whether the environment's interpreter still suits the project."""
        if not (self._venv / "pyvenv.cfg").exists():
            return True  # It is not ours to move, and uv will say what is wrong with it.
        if self._draft:
            return self._draft.allows(self._project.environment())
        try:
            found = await self._runner.run([uv_binary(), "python", "find"], show=False)
        except SyncError:
            return False
        return Path(found.strip()).parent.resolve() == (self._venv / system.SCRIPTS).resolve()

    def _real(self, path: Path) -> Path:
        """Where a project file really is. A tenant's link must not make the server read for it."""
        return locations.inside(path.parent, path.name) if self._runner.sandbox else path.resolve()

    def _text(self) -> str:
        return decoding.decode(files.read_bytes(self._file, system.NO_FOLLOW), self._file)


async def _wait_uncancelled(task: asyncio.Future[None]) -> None:
    """Wait for a task, however often this one is cancelled."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
