"""Making and changing a notebook's environment with uv. A job takes effect whole, or not at all."""

from __future__ import annotations

import asyncio
import codecs
import os
import re
import shlex
import shutil
import tomllib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from strata import system
from strata.environments import environment
from strata.environments.dependencies import check_requirement, parse_requirement
from strata.environments.environment import STAMP, VENV, Environment, SyncError, normalize
from strata.environments.sandbox import KERNEL_PACKAGE, Command, Sandbox
from strata.notebook import files
from strata.notebook.errors import NotebookError
from strata.notebook.scaffold import write_project

_PROJECT, _LOCK, _PIN = "pyproject.toml", "uv.lock", ".python-version"
_KEPT_CHARACTERS = 20_000
_LONGEST_MESSAGE = 4000
# These are set for the server's own project. They would point uv away from the notebook's, stop
# it from changing the lock, or have a job succeed and not install what was asked for.
_NOT_INHERITED = re.compile(
    r"VIRTUAL_ENV|UV_(PYTHON|SYSTEM_PYTHON|PROJECT|NO_PROJECT|WORKING_DIR(ECTORY)?"
    r"|FROZEN|LOCKED|NO_SYNC|DEV|NO_EDITABLE|(NO|ONLY)_INSTALL_(PROJECT|WORKSPACE|LOCAL))"
)


class EnvironmentJobs:
    """A notebook's uv jobs, run one at a time. Each returns the environment or raises SyncError."""

    def __init__(
        self,
        notebook_dir: Path,
        on_output: Callable[[str, str], None] | None = None,
        variables: Mapping[str, str] = os.environ,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.command = ""  # The last uv command, as a person would type it.
        self._folder = notebook_dir.resolve()
        self._venv = self._folder / VENV
        self._on_output, self._variables, self._sandbox = on_output, variables, sandbox

    async def sync(self) -> Environment:
        """Install exactly what the project declares, which removes what `%pip` added."""
        if not environment.has_project(self._folder):
            return environment.own_environment()
        async with self._transaction() as checkpoint:
            return await self._install(checkpoint, "sync")

    async def add(self, requirement: str) -> Environment:
        requirement = check_requirement(requirement)
        async with self._transaction() as checkpoint:
            self._make_project()
            return await self._install(checkpoint, "add", "--no-workspace", "--", requirement)

    async def remove(self, name: str) -> Environment:
        name = check_requirement(name)
        if not environment.has_project(self._folder):
            raise SyncError(f"{name} cannot be removed, as this notebook declares no packages.")
        async with self._transaction() as checkpoint:
            return await self._install(checkpoint, "remove", "--", name)

    async def replace_dependencies(self, requirements: Sequence[str]) -> Environment:
        import tomlkit

        array = tomlkit.array()
        array.extend(map(check_requirement, requirements))
        async with self._transaction() as checkpoint:
            self._set("dependencies", array.multiline(bool(requirements)))
            return await self._install(checkpoint, "sync")

    async def change_python(self, version: str) -> Environment:
        if not re.fullmatch(r"3\.[1-9][0-9]", version):
            raise SyncError(f"A Python version is 3.10 or later, written like 3.12: {version!r}")
        async with self._transaction() as checkpoint:
            self._set("requires-python", f"=={version}.*")
            if (pin := self._path(_PIN)).exists():
                files.write_atomically(pin, f"{version}\n".encode())
            return await self._install(checkpoint, "sync")

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[_Checkpoint]:
        try:
            paths = [self._path(name) for name in (_PROJECT, _LOCK, _PIN)]
            checkpoint = _Checkpoint(paths, self._venv)
            try:
                yield checkpoint
            except BaseException:
                await _wait_uncancelled(asyncio.ensure_future(self._roll_back(checkpoint)))
                raise
            if checkpoint.old_venv:
                await asyncio.to_thread(_remove, checkpoint.old_venv)
        except NotebookError as error:
            raise SyncError(error.message, error.file, error.line) from error
        except (OSError, ValueError) as error:
            raise SyncError(f"The environment could not be changed: {error}") from error

    async def _roll_back(self, checkpoint: _Checkpoint) -> None:
        if await asyncio.to_thread(checkpoint.restore):
            with suppress(SyncError):
                await self._run([environment.uv_binary(), "sync", "--frozen", "--reinstall"])

    async def _install(self, checkpoint: _Checkpoint, *arguments: str) -> Environment:
        self.command = shlex.join(["uv", *arguments])
        uv = environment.uv_binary()
        _check_project(self._folder / _PROJECT, self._project_text())
        if self._venv.exists() and not await self._keeps_python(uv):
            # uv would delete it before it knows that the new one can be made.
            checkpoint.move_venv_aside()
        if arguments[0] == "sync":
            while checkpoint.accept_user_edits():  # Once more if it is saved meanwhile.
                await self._run([uv, *arguments])
        else:
            await self._run([uv, *arguments])
            checkpoint.restore_style()
        python, script = self._venv / system.SCRIPTS / "python", KERNEL_PACKAGE / "finish_sync.py"
        inputs = environment.sync_inputs(self._folder)
        await self._run([str(python), "-I", str(script), STAMP, inputs, uv])
        if synced := environment.last_environment(self._folder):
            return synced
        raise SyncError(f"uv made no usable environment in {self._venv}.")

    async def _keeps_python(self, uv: str) -> bool:
        """Whether the environment's interpreter still suits the project."""
        if not (self._venv / "pyvenv.cfg").exists():
            return True  # It is not ours to move, and uv will say what is wrong with it.
        try:
            found = await self._run([uv, "python", "find"], show=False)
        except SyncError:
            return False
        return Path(found.strip()).parent.resolve() == (self._venv / system.SCRIPTS).resolve()

    async def _run(self, arguments: list[str], show: bool = True) -> str:
        """Run a program to its end, and return the end of its standard output."""
        command = Command(arguments, self._folder, self._uv_variables())
        process = await command.start(self._sandbox, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
        try:
            output, errors, code = await asyncio.gather(
                self._read_stream("stdout", process.stdout, show),
                self._read_stream("stderr", process.stderr, show),
                process.wait(),
            )
        except BaseException:
            system.kill_process_group(process.pid)
            await process.wait()
            raise
        if code:
            raise _explain_failure(errors, self._folder / _PROJECT, self._project_text())
        return output

    async def _read_stream(self, name: str, stream: Any, show: bool) -> str:
        decoder, tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
        while data := await stream.read(1 << 16):
            text = decoder.decode(data)
            tail = (tail + text)[-_KEPT_CHARACTERS:]
            if show and self._on_output:
                self._on_output(name, text)
        return tail

    def _uv_variables(self) -> dict[str, str]:
        inherited = {k: v for k, v in self._variables.items() if not _NOT_INHERITED.fullmatch(k)}
        ours = {"UV_PROJECT_ENVIRONMENT": str(self._venv), "NO_COLOR": "1", "UV_NO_WRAP": "1"}
        folders, defaults = environment.search_path(), {}
        if self._sandbox:
            folders = [str(python.parent) for python in environment.installed_pythons().values()]
            defaults = self._sandbox.variables | {"UV_PYTHON_DOWNLOADS": "never"}
        return {"UV_PYTHON_SEARCH_PATH": os.pathsep.join(folders)} | defaults | inherited | ours

    def _path(self, name: str) -> Path:
        """Where a project file really is. A tenant's link must not make the server read for it."""
        if self._sandbox:
            return files.inside(self._folder, name)
        return (self._folder / name).resolve()

    def _project_text(self) -> str:
        path = self._path(_PROJECT)
        return files.decode(files.read_bytes(path, system.NO_FOLLOW), path)

    def _make_project(self) -> None:
        if not self._path(_PROJECT).exists():
            write_project(self._folder, self._folder.name, None)
        elif not environment.has_project(self._folder):
            raise SyncError("add a [project] table with a name and version", self._path(_PROJECT))

    def _set(self, key: str, value: Any) -> None:
        import tomlkit
        from tomlkit.exceptions import TOMLKitError

        self._make_project()
        path = self._path(_PROJECT)
        try:
            document: Any = tomlkit.parse(self._project_text())
            document["project"][key] = value
        except (TOMLKitError, TypeError) as error:
            raise SyncError(str(error), path, getattr(error, "line", None)) from error
        style = files.TextStyle.of(files.read_bytes(path))
        files.write_atomically(path, style.encode(tomlkit.dumps(document)))


class _Checkpoint:
    """The project's files and environment as a job found them, to restore if it fails."""

    def __init__(self, paths: Sequence[Path], venv: Path) -> None:
        self._project, self._venv = paths[0], venv
        self._contents = {path: _content(path) for path in paths}
        self.old_venv: Path | None = None
        self._last_seen: bytes | None = None
        self._times_before = self._package_times()

    def accept_user_edits(self) -> bool:
        """Keep edits to pyproject.toml since the last call. True if any, or on the first call."""
        before, self._last_seen = self._last_seen, _content(self._project)
        if before not in (None, self._last_seen):
            self._contents[self._project] = self._last_seen
        return before != self._last_seen

    def move_venv_aside(self) -> None:
        name = f"{VENV}-{os.urandom(4).hex()}"
        self.old_venv = self._venv.rename(self._venv.with_name(name))

    def restore_style(self) -> None:
        """Give pyproject.toml back its line ends and byte order mark, which uv drops."""
        old, new = self._contents[self._project], _content(self._project)
        if old and new and new != old:
            styled = files.TextStyle.of(old).encode(files.decode(new, self._project))
            if styled != new:
                files.write_atomically(self._project, styled)

    def restore(self) -> bool:
        """Put everything back. True if packages were changed too, and must be reinstalled."""
        if self._last_seen is not None:
            self.accept_user_edits()
        for path, content in self._contents.items():
            if content is None:
                path.unlink(missing_ok=True)
            elif _content(path) != content:
                files.write_atomically(path, content)
        if self.old_venv:
            _remove(self._venv)
            self.old_venv.rename(self._venv)
        return bool(self._times_before) and self._times_before != self._package_times()

    def _package_times(self) -> list[int]:
        return [folder.stat().st_mtime_ns for folder in self._venv.glob("lib/*/site-packages")]


def _check_project(project: Path, project_text: str) -> None:
    """Refuse what uv would pass over in silence, or hand to a build backend to complain about."""
    try:
        tables = tomllib.loads(project_text)
        by_poetry = "project" not in tables and "poetry" in tables.get("tool", ())
        listed = list(tables.get("project", {}).get("dependencies", ()))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return  # uv explains these well.
    if by_poetry:
        raise SyncError("uv does not read [tool.poetry]; add a [project] table", project)
    for text in listed:
        if isinstance(text, str):
            before, found, _ = project_text.partition(text)
            parse_requirement(text, project, before.count("\n") + 1 if found else None)


def _explain_failure(stderr: str, project: Path, project_text: str) -> SyncError:
    """uv's error output as one message, with the file and line that it is about."""
    start = re.search(r"^(error:|\s*\u00d7) ", stderr, re.MULTILINE)
    message = (stderr[start.end() :] if start else stderr).strip()[:_LONGEST_MESSAGE]
    message = re.sub(r"\s*(hint|help): .*--frozen.*", "", message)
    if parse := re.search(r"TOML parse error at line (\d+).*\n(?:.*\|.*\n)*\s*(.*)", message):
        file = project.with_name(_LOCK) if _LOCK in message[: parse.start()] else project
        return SyncError(parse[2], file, int(parse[1]))
    message = re.sub(r"\n\s*(?:cause|Caused by): ", ": ", message) or "uv failed without a message."
    return SyncError(message, project, _blamed_line(message, project_text))


def _blamed_line(message: str, project_text: str) -> int | None:
    """The line of the first requirement that the message names."""
    lines: dict[str, int] = {}
    for number, line in enumerate(project_text.split("\n"), 1):
        if re.match(r"\s*requires-python\b", line):
            lines["interpreter"] = number
        elif re.match(r"""\s*(["']|[\w-]+\s*=\s*\[)""", line):
            for name in re.findall(r"""(?:^|[\[,])\s*["']([A-Za-z0-9][\w.-]*)""", line):
                lines.setdefault(normalize(name), number)
    words = map(normalize, re.findall(r"[A-Za-z0-9](?:[\w.-]*[A-Za-z0-9])?", message))
    return next((lines[word] for word in words if word in lines), None)


def _content(path: Path) -> bytes | None:
    try:
        return files.read_bytes(path, system.NO_FOLLOW)
    except FileNotFoundError:
        return None


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    shutil.rmtree(folder, ignore_errors=True)


async def _wait_uncancelled(task: asyncio.Future[None]) -> None:
    """Wait for a task, however often this one is cancelled."""
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
