"""From a cell's `kernel` and `worker` settings to where it runs, and their part in its key."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

from strata.environments.environment import Environment
from strata.environments.interpreters import Interpreter
from strata.environments.renv import RLibrary, find_library
from strata.environments.selection import PythonQuery
from strata.kernels import specs
from strata.kernels.specs import InstalledKernelspec, interpreter_of, is_own_python
from strata.notebook import locations
from strata.notebook.document import Cell, Notebook
from strata.notebook.models import WorkerSpec
from strata.notebook.secrets import Confidential
from strata_kernel.common.records import digest

EXECUTE_ROUTE = "/v1/execute"  # Of a `strata-worker`.
TRANSPORTS = {  # Each accepted spelling of a worker's transport, and what it means.
    "http": "http",
    "direct": "http",
    "signed": "signed",
    "manifest": "signed",
    "build": "signed",
}
_EXISTING = "existing:"
_RUNNING_PREFIXES = (_EXISTING, "http://", "https://")
_ANY_R = ""  # Stands for whichever R kernel there is.
_NO_R = 'R cells need IRkernel. In R, run install.packages("IRkernel"); IRkernel::installspec().'
_PERSONAL_ONLY = "Only a personal server attaches to running kernels, and this one is a service."

Kind = Literal["python", "r", "other", "running"]


class KernelChoice(Confidential, frozen=True):
    """The kernel that a `kernel` setting names, or the reason why it cannot be used."""

    kind: Kind
    name: str  # Safe to show: a URL has lost its query, which may hold a token.
    spec: InstalledKernelspec | None = None
    interpreter: Interpreter | None = None
    environment: Environment | None = None
    target: str = ""  # A running kernel's connection file or URL.
    problem: str | None = None
    library: RLibrary | None = None  # For R, if the notebook has a renv.lock.

    @property
    def may_be_python(self) -> bool:
        """A kernel that is missing may be a Python."""
        return self.kind == "python" or (self.kind == "other" and self.problem is not None)

    def refusal(self, has_own_variables: bool) -> str | None:
        if has_own_variables and self.kind in ("other", "running") and not self.problem:
            return f"{self.name} has one environment for all its cells, so this one can set none."
        return self.problem

    def identity(self, salted: Callable[[str], str]) -> str:
        """A digest of what can change a result in this kernel, besides packages."""
        if self.spec is None:
            return digest(self.name)
        env = self.spec.env and salted(repr(sorted(self.spec.env.items())))
        return digest(self.name, () if self.environment else self.spec.argv, env)


def kind_of(spec: InstalledKernelspec) -> Literal["python", "r", "other"]:
    if not spec.problem and (is_own_python(spec) or interpreter_of(spec)):
        return "python"
    return "r" if spec.language == "r" else "other"


class KernelResolver:
    """A cache of kernel choices by setting. With no setting and no R cell, it reads no file."""

    def __init__(self, confined: bool) -> None:
        self._confined = confined
        self.choices: dict[str, KernelChoice | None] = {}
        self.version = 0  # Counts the changes that `refresh` has found.
        self._renv: tuple[Path, object] | None = None  # The notebook, and its setting for a lock.

    def follow(self, notebook: Notebook) -> None:
        """Take the notebook whose renv.lock R kernels use."""
        before, self._renv = self._renv, (notebook.path, notebook.manifest.r.get("lockfile"))
        if before != self._renv:
            self.refresh()

    def for_cell(self, cell: Cell, setting: str | None, has_python: bool) -> KernelChoice | None:
        """The cell's kernel, or None for the notebook's own Python.

        A setting that is the notebook's applies only to the cells that its kernel can run.
        If `has_python`, an interpreter has been named, which comes before such a Python kernel.
        """
        choice = self._named(setting) if setting and setting.strip() else None
        if has_python and choice and choice.may_be_python and not _own_setting(cell):
            choice = None
        if cell.language == "python":
            return choice
        if cell.language == "r":
            return self._for_r_cell(cell, setting, choice)
        return choice if choice and choice.may_be_python else None  # The rest compile to Python.

    def if_python(self, name: str | None) -> str | None:
        """The kernel that a file's Jupyter metadata names, unless only its author has that one."""
        choice = self._named(name) if name else None
        return name if choice and choice.kind == "python" else None

    def _for_r_cell(
        self, cell: Cell, setting: str | None, choice: KernelChoice | None
    ) -> KernelChoice | None:
        if choice and choice.kind == "r":
            return choice
        if not _own_setting(cell):  # The setting is the notebook's.
            return self._named(_ANY_R)
        if choice and (choice.problem or choice.kind == "running"):
            return choice
        return KernelChoice("r", "r", problem=f"This is an R cell, and {setting} is no R kernel.")

    def get(self, name: str) -> KernelChoice | None:
        """The latest state of a usable choice that `for_cell` has returned."""
        known = filter(None, reversed(self.choices.values()))
        return next((each for each in known if each.name == name and not each.problem), None)

    def keep_only(self, settings: Iterable[str | None]) -> None:
        """Forget unused settings, such as each prefix of a name that was being typed."""
        if self.choices:
            used = {_ANY_R, *settings}
            self.choices = {name: each for name, each in self.choices.items() if name in used}

    def refresh(self) -> bool:
        """Resolve the settings again, and say if a kernel came, went or got other packages."""
        before, self.choices = self.choices, {name: self._resolve(name) for name in self.choices}
        changed = before != self.choices
        if changed:
            self.version += 1
        return changed

    def _named(self, setting: str) -> KernelChoice | None:
        if setting not in self.choices:
            self.choices[setting] = self._resolve(setting)
        return self.choices[setting]

    def _resolve(self, setting: str) -> KernelChoice | None:
        if (setting := setting.strip()).startswith(_RUNNING_PREFIXES):
            target = setting.removeprefix(_EXISTING).strip()
            problem = _PERSONAL_ONLY if self._confined else None
            return KernelChoice("running", target.partition("?")[0], target=target, problem=problem)
        spec = specs.find(setting) if setting else _r_kernel()
        if spec is None:
            if not setting:
                return KernelChoice("r", "ir", problem=_NO_R)
            known = ", ".join(each.name for each in specs.kernelspecs()) or "none"
            problem = f"No kernel is named {setting!r}. The installed ones are: {known}."
            return KernelChoice("other", setting, problem=problem)
        if spec.problem:
            problem = f"The kernel {spec.name} cannot be used: {spec.problem}."
            return KernelChoice("other", spec.name, problem=problem)
        if is_own_python(spec):
            return None
        if spec.language == "r" and self._renv:
            library = find_library(*self._renv, spec.argv, self._confined)
            problem = library.refusal if library else None
            return KernelChoice("r", spec.name, spec, problem=problem, library=library)
        interpreter = interpreter_of(spec)
        environment = interpreter.environment() if interpreter else None
        return KernelChoice(kind_of(spec), spec.name, spec, interpreter, environment)


def _own_setting(cell: Cell) -> str | None:
    return cell.annotations.kernel or cell.entry.kernel


def python_query(notebook: Notebook, override: str | None, root: Path | None) -> PythonQuery:
    """What decides a notebook's Python. `override` is from `--python`, and `root` confines it."""
    path, manifest = notebook.path, notebook.manifest
    kernel = manifest.kernel or notebook.storage.kernelspec
    kernelspec = None if override or manifest.python else python_kernelspec(kernel)
    if kernelspec:
        # A cell can go back to the Python that the notebook has without its kernel.
        named = map(specs.find, set(filter(None, map(_own_setting, notebook.cells))))
        kernelspec = None if any(spec and is_own_python(spec) for spec in named) else kernelspec
    folder, runtime = notebook.folder, locations.state_folder(path)
    file = None if path == folder else path
    return PythonQuery(folder, runtime, file, override, manifest.python, kernelspec, root)


def has_own_kernel(notebook: Notebook, cell_id: str) -> bool:
    """Whether a cell runs in the Python of a kernelspec that may not be the notebook's Python."""
    found = python_kernelspec(notebook.settings(notebook.cell(cell_id)).kernel)
    return found is not None and found != python_query(notebook, None, None).kernelspec


def python_kernelspec(setting: str | None) -> tuple[str, Interpreter] | None:
    """The name and interpreter of the kernelspec that a setting names, if it has a Python."""
    spec = specs.find(setting.strip()) if setting else None
    if spec is None or spec.problem or is_own_python(spec):
        return None
    return (spec.name, interpreter) if (interpreter := interpreter_of(spec)) else None


def _r_kernel() -> InstalledKernelspec | None:
    found = [spec for spec in specs.kernelspecs() if spec.language == "r"]
    return min(found, key=lambda spec: spec.name != "ir", default=None)


def worker_identity(worker: WorkerSpec) -> str:
    """A digest of all in a worker's entry that can change a cell's result."""
    extra = worker.config.model_extra or {}
    chosen = [extra.get(key) for key in ("kernel", "env", "working_dir")]
    chosen += filter(None, [extra.get("program")])
    url = base_url(worker.config.url)
    return digest(worker.name, worker.backend, url, worker.runtime_id, chosen)


def worker_transport(worker: WorkerSpec) -> str:
    given = worker.config.transport or "http"
    return TRANSPORTS.get(given, given)


def base_url(url: str | None) -> str:
    """A worker's URL with no route and no final slash."""
    return (url or "").strip().rstrip("/").removesuffix(EXECUTE_ROUTE)
