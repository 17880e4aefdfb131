"""Which Python a notebook uses, and why. Choosing writes nothing."""

from __future__ import annotations

import dataclasses
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from strata import system
from strata.environments.environment import UNKNOWN_PATCH, Environment, own_environment
from strata.environments.interpreters import (
    Interpreter,
    is_environment,
    probe,
    python_in,
    read_venv,
)
from strata.environments.projects import (
    LOCK,
    PYPROJECT,
    VENV,
    Project,
    has_project,
    table,
    tables_in,
    workspace_root,
)
from strata_kernel.common.disk import exists

if TYPE_CHECKING:
    from strata.notebook.protocol.environment import JobAction, PythonSource

PYTHON_VARIABLE = "STRATA_NOTEBOOK_PYTHON"  # What `--python` sets.
_REPOSITORY_MARKERS = (".git", ".hg", ".jj")
# Every run chooses again, and working out paths takes longer than looking at their files.
_cached = lru_cache(maxsize=256)
_relative = _cached(os.path.relpath)


class PythonQuery(Struct, frozen=True):
    """All about a notebook that decides its Python. Paths are real ones."""

    folder: Path  # The notebook's folder, or the folder of its file. The search starts here.
    runtime: Path  # Where Strata keeps the notebook's state.
    file: Path | None = None  # If the notebook is one file.
    override: str | None = None  # From `--python`, so the operator's and not a tenant's.
    setting: str | None = None  # The notebook's `python`.
    kernelspec: tuple[str, Interpreter] | None = None
    root: Path | None = None  # In a service, the folder that the tenant may use.


class PythonChoice(Struct, frozen=True):
    """A notebook's Python: an `interpreter` that exists, a `project` to sync, or Strata's own.

    With both, the project says what belongs in an environment that someone else made.
    """

    source: PythonSource
    reason: str  # Continues "Cells use ...".
    interpreter: Interpreter | None = None
    project: Project | None = None
    problem: str | None = None  # Why it cannot be used. No other Python is tried instead.
    root: Path | None = None  # As in `PythonQuery`.

    @property
    def managed(self) -> Project | None:
        """The project, if Strata makes and syncs its environment."""
        return None if self.interpreter or self.problem else self.project

    def environment(self, must_be_current: bool = False) -> Environment | None:
        """With the packages that are installed now. None if it needs a sync, or has a problem."""
        if self.problem:
            return None
        if self.interpreter:
            found: Environment | None = self.interpreter.environment(bool(self.root))
        else:
            found = self.project.environment(must_be_current) if self.project else own_environment()
        return dataclasses.replace(found, within=self.root) if found and self.root else found

    def inputs(self) -> str:
        return self.project.inputs() if self.project else ""


def choose_python(query: PythonQuery) -> PythonChoice:
    """The first that applies, in the order of docs/environments.md."""
    if query.override:
        path = find_python(query.override, Path.cwd())
        return _existing(query, "option", f"{path}, which --python names", path, trusted=True)
    if query.setting:
        # A tenant's bare name is not looked up on the server's PATH.
        path = find_python(query.setting, query.folder, expand=query.root is None)
        reason = f"{query.setting}, which the notebook's python setting names"
        return _existing(query, "setting", reason, path)
    if query.kernelspec:
        return kernelspec_choice(query, *query.kernelspec)
    return (
        _own_project(query)
        or _nearest_project(query)
        or _active_environment(query)
        or _project_beside_file(query)
        or PythonChoice("own", "Strata's own Python, as no project or active environment was found")
    )


def override_python(name: str) -> None:
    """Apply `--python` to every session of this process, and of those that it starts."""
    os.environ[PYTHON_VARIABLE] = str(find_python(name, Path.cwd()))


def kernelspec_choice(query: PythonQuery, name: str, interpreter: Interpreter) -> PythonChoice:
    project = _project_of(query, interpreter.python.parent.parent)
    return PythonChoice("kernelspec", f"the Python of the kernel {name}", interpreter, project)


def find_python(name: str, folder: Path, expand: bool = True) -> Path:
    """The absolute path of an interpreter or an environment, given as a path or a command."""
    path = os.path.join(folder, os.path.expanduser(name) if expand else name)
    if expand and os.sep not in name and not os.path.exists(path):
        path = shutil.which(name) or path
    return Path(os.path.abspath(path))  # Not its real path: a venv's python is a link out of it.


def possible_actions(query: PythonQuery, choice: PythonChoice) -> list[JobAction]:
    """The jobs that can change the chosen environment."""
    if choice.managed and choice.managed.is_shared:
        return ["sync", "add", "remove"]
    if choice.managed or gets_a_project(query, choice):
        return ["sync", "add", "remove", "import", "change_python"]
    is_operators = query.root and choice.source in ("option", "kernelspec", "own")
    return [] if choice.problem or is_operators else ["add"]


def gets_a_project(query: PythonQuery, choice: PythonChoice) -> bool:
    """Whether a change gives the notebook a project, in place of Strata's own Python."""
    return choice.source == "own" and query.file is None


def searched_paths(query: PythonQuery) -> Iterator[str]:
    """The files whose coming or going may change the choice."""
    for folder in _search_folders(query):
        yield from (f"{folder}/{name}" for name in (PYPROJECT, LOCK, f"{VENV}/pyvenv.cfg"))


def folder_project(query: PythonQuery) -> Project:
    """The project of a folder notebook, whether or not it has a pyproject.toml yet."""
    return _project_in(query, query.folder, query.folder / VENV, is_shared=False)


def _own_project(query: PythonQuery) -> PythonChoice | None:
    if query.file is None:
        if not has_project(query.folder):
            return None
        return _from_project(query, "notebook", folder_project(query))
    if query.file.suffix.lower() == ".py" and "dependencies" in table(tables_in(query.file)):
        project = Project(query.file, query.folder, query.runtime / VENV)
        return _from_project(query, "notebook", project)
    return None


def _nearest_project(query: PythonQuery) -> PythonChoice | None:
    for folder in _search_folders(query):
        if is_environment(f"{folder}/{VENV}"):
            reason = f"{_shown(query, folder / VENV)}, the nearest virtual environment"
            return _existing(query, "project", reason, folder / VENV)
        if project := _uv_project(query, folder):
            if is_environment(venv := project.root / VENV):
                reason = f"{_shown(query, venv)}, the environment of the uv workspace"
                choice = _existing(query, "project", reason, venv)
                return replace(choice, project=replace(project, venv=venv))
            return _from_project(query, "project", project)
    return None


def _active_environment(query: PythonQuery) -> PythonChoice | None:
    if query.root:
        return None  # It is the operator's.
    for variable, kind in (("VIRTUAL_ENV", "virtual"), ("CONDA_PREFIX", "conda")):
        if (folder := os.environ.get(variable)) and os.path.exists(python_in(Path(folder))):
            reason = f"{folder}, the active {kind} environment"
            choice = _existing(query, "active", reason, Path(os.path.abspath(folder)))
            is_own = choice.interpreter and choice.interpreter.is_own
            return PythonChoice("own", f"{reason} and Strata's own") if is_own else choice
    return None


def _project_beside_file(query: PythonQuery) -> PythonChoice | None:
    """It shows no sign of uv, so it comes after the environment that its author may have made."""
    if query.file and table(tables_in(query.folder / PYPROJECT), "project").get("dependencies"):
        return _from_project(query, "project", _project_in(query, query.folder))
    return None


def _from_project(query: PythonQuery, source: PythonSource, project: Project) -> PythonChoice:
    if not project.is_managed():
        reason = f"{_shown(query, project.venv)}, which Strata did not make and does not sync"
        return replace(_interpreter_at(query, source, reason, project.venv)[0], project=project)
    declared = "the script's dependencies" if project.is_script else _shown(query, project.file)
    reason = f"an environment that Strata makes from {declared}"
    return PythonChoice(
        source, reason, None, project, _confinement_problem(query, project.venv), query.root
    )


def _existing(
    query: PythonQuery, source: PythonSource, reason: str, path: Path, trusted: bool = False
) -> PythonChoice:
    """The choice of an interpreter, or of an environment's folder, with its project if any."""
    choice, prefix = _interpreter_at(query, source, reason, path, trusted)
    return replace(choice, project=_project_of(query, prefix)) if choice.interpreter else choice


def _interpreter_at(
    query: PythonQuery, source: PythonSource, reason: str, path: Path, trusted: bool = False
) -> tuple[PythonChoice, Path]:
    """The choice, and the folder of its environment."""
    root = None if trusted else query.root
    is_in_venv = path.name.startswith("python") and path.parent.name == system.SCRIPTS
    is_folder = not is_in_venv and (root is not None or os.path.isdir(path))
    prefix, python = (path, python_in(path)) if is_folder else (path.parent.parent, path)
    interpreter = None
    if not (problem := _confinement_problem(query, prefix) if root else None):
        if (is_folder or is_in_venv) and exists(python):
            interpreter = read_venv(prefix)
        if root:  # Its files are a tenant's, so the server must not run them.
            problem = (
                "a service needs a virtual environment, without system packages, of Python 3.10+"
            )
        elif not os.path.exists(python):
            problem = f"there is no {python}"
        elif interpreter is None or interpreter.version.endswith(UNKNOWN_PATCH):
            interpreter = probe([str(python)], {})
            problem = "it is not a working Python 3.10 or later"
    if interpreter is None:
        problem = f"Cells cannot use {reason}: {problem}."
        return PythonChoice(source, reason, problem=problem), prefix
    return PythonChoice(source, reason, interpreter, root=root), prefix


def _confinement_problem(query: PythonQuery, venv: Path) -> str | None:
    """The server lists an environment's packages, so a tenant's must be the tenant's own."""
    if root := query.root:
        inside = (venv, venv / "pyvenv.cfg", venv / "lib", *venv.glob("lib/*/site-packages"))
        if not all(Path(os.path.realpath(path)).is_relative_to(root) for path in inside):
            return "it leads outside the permitted folder"
    return None


def _project_of(query: PythonQuery, venv: Path) -> Project | None:
    """The uv project whose environment this is."""
    is_permitted = query.root is None or venv.parent.is_relative_to(query.root)
    project = _uv_project(query, venv.parent) if venv.name == VENV and is_permitted else None
    if project is None:
        return None
    for folder in takewhile(project.folder.__ne__, _search_folders(query)):
        if (member := _uv_project(query, folder)) and member.root == project.folder:
            return replace(member, venv=venv)
    return replace(project, venv=venv)


def _uv_project(query: PythonQuery, folder: Path) -> Project | None:
    if not has_project(folder):
        return None
    project = _project_in(query, folder)
    has_settings = "uv" in table(tables_in(project.file), "tool")
    return project if has_settings or project.root != folder or project.lock.exists() else None


def _project_in(
    query: PythonQuery, folder: Path, venv: Path | None = None, is_shared: bool = True
) -> Project:
    root = workspace_root(folder, _folders_above(folder, query.root))
    return _project(folder, root, venv or query.runtime / VENV, is_shared)


@_cached
def _project(folder: Path, root: Path, venv: Path, is_shared: bool) -> Project:
    return Project(folder / PYPROJECT, root, venv, is_shared)


@_cached
def _folders_above(folder: Path, root: Path | None) -> list[Path]:
    return [each for each in folder.parents if not root or each.is_relative_to(root)]


def _search_folders(query: PythonQuery) -> Iterator[Path]:
    """From the notebook's folder up to its repository's root.

    The search never rises into the home folder, whose `.venv` is no project's, or into a folder
    such as /tmp, where any user could have put one.
    """
    home, folder = os.path.expanduser("~"), query.folder
    while True:
        yield folder
        if folder in (query.root, folder.parent):
            return
        if any(os.path.exists(f"{folder}/{name}") for name in _REPOSITORY_MARKERS):
            return
        if str(folder := folder.parent) == home or _is_shared(folder):
            return


def _is_shared(folder: Path) -> bool:
    with suppress(OSError):
        mode = os.stat(folder).st_mode
        return bool(mode & stat.S_ISVTX and mode & stat.S_IWOTH)
    return True


def _shown(query: PythonQuery, path: Path) -> str:
    return _relative(path, query.folder)
