"""From the document to what can be run: each cell's program, backend and cache key."""

from __future__ import annotations

import graphlib
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from strata.ai.endpoints import API_KEY, ModelSettings
from strata.cache.dag import in_running_order
from strata.cache.dependencies import RULES, KernelState, ProcessState
from strata.cache.explain import PACKAGES
from strata.cache.memos import MemoCache
from strata.cache.sweeps import VARIANTS, InvalidSweep, source_in_sweep, sweep_roles
from strata.cache.symbols import Node, Parameters, Sweep
from strata.cache.trace import AliasGroup, Trace
from strata.cache.trace_cache import TraceCache
from strata.environments import renv
from strata.environments.environment import Environment, in_project
from strata.kernels.choices import KernelChoice, KernelResolver, worker_identity, worker_transport
from strata.languages import kinds, parameters
from strata.languages.mounts import Mount
from strata.languages.program import CompileContext, Program
from strata.languages.secrets import KnownSecrets
from strata.notebook import credentials
from strata.notebook.annotations import CachePolicy, Diagnostic, Loop
from strata.notebook.credentials import Credentials
from strata.notebook.document import Cell, CellSettings, Notebook
from strata.notebook.errors import InvalidEdit
from strata.notebook.models import PARAMETERS, RAISES_EXCEPTION, SKIP_EXECUTION
from strata.notebook.project import usual_root
from strata.notebook.secrets import is_never_saved, is_secret_name
from strata_kernel.common.records import digest
from strata_kernel.rules.libraries import AFFECT_LATER_IMPORTS

_RULES_VERSION = "2"  # Raise it when traces come to record a new kind of dependency.
_NO_VALUES: Mapping[str, Any] = {}
_SKIPPED = Diagnostic("info", "skip_execution", f"It is tagged {SKIP_EXECUTION}, so it never runs.")
_IMPORT_STATE = (ProcessState("environ"), ProcessState("sys.path"))


class BackendId(NamedTuple):
    """Where a cell runs: the notebook's own Python, a worker, or a kind of Jupyter kernel."""

    kind: Literal["own", "worker", "python", "r", "other", "running"]
    name: str = ""

    def __str__(self) -> str:
        if self.kind == "own":
            return "the notebook's own kernel"
        return f"{'worker' if self.kind == 'worker' else 'kernel'} {self.name}"


OWN_BACKEND = BackendId("own")


class CompiledCell(Struct, frozen=True):
    """A cell with everything that is needed to validate it and to run it."""

    cell: Cell
    node: Node
    program: Program
    settings: CellSettings
    variables: Mapping[str, str]  # Environment variables beyond those that kernels start with.
    refusal: str | None  # Why it cannot run.
    loop: Loop | None
    backend: BackendId
    is_traced: bool  # It runs in one of Strata's kernels, which see what it reads and writes.
    kernel: KernelChoice | None  # If its backend is a Jupyter kernel.
    worker: tuple[str, ...]  # If its backend is a worker: the name and the transport.
    former_key: str  # Its key under the first rules. See `scheduler.upgrade`.
    # What it was compiled from, to tell when that must be done again.
    plain: Program  # Before annotations and settings added to it.
    control_values: Mapping[str, Any]

    @property
    def cache(self) -> CachePolicy | None:
        return self.cell.annotations.cache or self.program.cache

    @property
    def is_forever(self) -> bool:
        return self.cache is not None and self.cache.kind == "forever"

    @property
    def always_runs(self) -> bool:
        return self.cell.annotations.nocache or self.program.always_runs

    def may_reuse(self, trace: Trace, session_began: float) -> bool:
        """Whether its cache policy lets a trace that holds stand in for running it."""
        if self.always_runs or trace.is_partial:
            return False
        match self.cache:
            case CachePolicy(kind="forever"):
                return True
            case CachePolicy(kind="session"):
                return trace.created >= session_began
            case CachePolicy(kind="ttl", ttl=ttl):
                return time.time() - trace.created < (ttl or 0)
        return not trace.volatile

    def redraws(self, trace: Trace) -> bool:
        """Whether running it by name must draw new random numbers, as it would in Jupyter."""
        return trace.chance and trace.key == self.node.key and self.cache is None


class CompiledNotebook:
    """A notebook's runnable cells. An update compiles again only the cells that it concerns."""

    def __init__(
        self,
        notebook: Notebook,
        memos: MemoCache,
        inherited: Mapping[str, str],
        models: ModelSettings,
        confined: bool,
        python_override: str | None = None,
        credentials_file: Path | None = None,
    ) -> None:
        self.python_override = python_override  # From `--python`.
        self._memos, self._models, self._confined = memos, models, confined
        self._inherited = {name: value for name, value in inherited.items() if name != API_KEY}
        self.kernels = KernelResolver(confined)
        self.credentials, self._credentials_file = Credentials(), credentials_file
        self._credential_names: tuple[object, frozenset[str]] = None, frozenset()  # By manifest.
        # The inputs. Call `update` after changing one.
        self.notebook = notebook
        self.environment: Environment | None = None
        self.secret_values: Mapping[str, str] = {}  # A cell's own secret is named "cell/NAME".
        self.control_values: Mapping[str, Mapping[str, Any]] = {}  # By widget or parameters cell.
        self.given: Mapping[str, Any] = {}  # Parameters from a command or a caller.
        # The results.
        self.parameter_values: Mapping[str, Any] = {}  # Those given, over those of the form.
        self.parameters = Parameters()
        self.by_id: dict[str, CompiledCell] = {}
        self.nodes: Sequence[Node] = ()  # In running order.
        self.error: str | None = None  # Why there is no such order.
        self.variables: dict[str, str] = {}  # The notebook's own environment variables.
        self.kernel_variables: dict[str, str] = {}  # Those, over the inherited ones.
        self.known_secrets = KnownSecrets(inherited, models.api_key)
        self.bucket_mounts: dict[str, Mount] = {}  # Of all cells, by path.
        self.with_tables: dict[str, CompiledCell] = {}
        self._outside_sweeps: dict[str, CompiledCell] = {}
        self._replaced: str | None = None  # A cell with an earlier run's parameters.
        self._basis: tuple[object, object] = None, None  # What every cell was compiled from.

    @property
    def secrets(self) -> list[str]:
        """The values that must not reach the disk."""
        return self.known_secrets.of_variables

    def read_credentials(self) -> bool:
        """Read those that the notebook names, and say whether an `update` is due."""
        if (manifest := self.notebook.manifest) is not self._credential_names[0]:
            self._credential_names = manifest, credentials.names_in(manifest)
        before, names = self.credentials, self._credential_names[1]
        self.credentials = Credentials.read(self._credentials_file, names)
        self.known_secrets.add_credentials(self.credentials)
        return self.credentials != before

    def update(self) -> None:
        manifest, secrets = self.notebook.manifest, self.secret_values
        if manifest is not self._credential_names[0]:
            self.read_credentials()
        packages = self.environment and (self.environment.fingerprint, self.environment.revision)
        self._update_parameters()
        self.kernels.follow(self.notebook)
        kernelspec = self.notebook.storage.kernelspec
        logins = secrets, self.credentials
        others = packages, logins, self.kernels.version, self._replaced, kernelspec
        basis, may_keep_nodes = (manifest.cell_settings(), others), others == self._basis[1]
        if not (is_same_basis := basis == self._basis):
            self._basis = basis
            common = {name: value for name, value in secrets.items() if "/" not in name}
            self.variables = _fill_blanks(common | manifest.env, secrets, manifest.secret_env)
            self.kernel_variables = self._inherited | self.variables
        old, new = self._outside_sweeps, {}
        for cell in self.notebook.cells:
            known, values = old.get(cell.id), self.control_values.get(cell.id, _NO_VALUES)
            if known and is_same_basis and known.cell is cell and known.control_values is values:
                new[cell.id] = known
            elif cell.active and cell.language != kinds.PROSE:
                new[cell.id] = compiled = self._compile(cell, values, known)
                if known and may_keep_nodes and _validates_alike(known, compiled):
                    new[cell.id] = replace(compiled, node=known.node)
        before, self.by_id, self._outside_sweeps = self.by_id, dict(new), new
        self.kernels.keep_only(chain([kernelspec], (c.settings.kernel for c in new.values())))
        self._note_secrets()
        mounts = (mount for each in new.values() for mount in each.program.mounts)
        self.bucket_mounts = {mount.path: mount for mount in mounts if mount.home}
        self.with_tables = {c: each for c, each in new.items() if each.program.tables}
        self.nodes, self.error = [each.node for each in new.values()], None
        try:
            self.nodes = in_running_order(self.nodes)
        except graphlib.CycleError as cycle:
            self.error = f"These cells wait for each other: {' -> '.join(cycle.args[1])}"
        self._add_sweeps(before, old)

    def check_parameters(self, names: Collection[str]) -> None:
        """Raises `InvalidEdit` unless the notebook can take parameters of these names."""
        after, cells = parameters.anchor(self.notebook), self.by_id.values()
        if after and not (cell := self.by_id[after.id]).is_traced:
            where = f"cell {after.id} runs in {cell.backend}"
            raise InvalidEdit(f"parameters need a parameters cell in Python, and {where}")
        if cells and not any(cell.is_traced for cell in cells):
            raise InvalidEdit("parameters need a Python cell, and this notebook has none")
        parameters.check_names(names, self.nodes, self.notebook)

    def _update_parameters(self) -> None:
        values, notebook = self.given, self.notebook
        if self.control_values and (cell := parameters.tagged(notebook, PARAMETERS)):
            values = {**parameters.from_form(cell, self.control_values.get(cell.id, {})), **values}
        after = parameters.anchor(notebook) if values else None
        self.parameter_values, self.parameters = values, parameters.bind(values, after, notebook)
        self._replaced = after.id if after and parameters.INJECTED in after.tags else None

    def mounts_used(
        self, cell: CompiledCell, named: Collection[str], inputs: Iterable[AliasGroup]
    ) -> list[Mount]:
        """The mounts that a cell names, and those that its inputs hold a path into."""
        paths = [path for group in inputs for path in group.paths]
        own = cell.program.mounts
        used = [mount for mount in own if mount.spec.name in named]
        known = {**self.bucket_mounts, **{mount.path: mount for mount in own}}
        others = (mount for path, mount in known.items() if all(path != m.path for m in used))
        return used + [mount.by_path() for mount in others if any(map(mount.holds, paths))]

    def safe_imports(self, traces: TraceCache) -> list[str]:
        """What spare kernels may import: libraries above any cell that affects how they load."""
        modules: dict[str, None] = {}
        for node in self.nodes:
            last, effects = traces.last_success(node.id), " ".join(node.analysis.effects)
            if (
                (last and any(state in last.writes for state in _IMPORT_STATE))
                or self.by_id[node.id].variables
                or any(word in effects for word in AFFECT_LATER_IMPORTS)
            ):
                break
            modules.update(dict.fromkeys(node.analysis.imports))
        return [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]

    def _note_secrets(self) -> None:
        cells = self.notebook.cells  # Inactive variants too, whose source is exported.
        own = (env for cell in cells for env in (cell.entry.env, cell.annotations.env) if env)
        tables = (self.variables, *own)
        self.known_secrets.add(self.notebook.manifest, self.secret_values.values(), tables)

    def _add_sweeps(
        self, before: Mapping[str, CompiledCell], outside_before: Mapping[str, CompiledCell]
    ) -> None:
        if not (roles := list(sweep_roles(self.notebook, self.nodes))):
            return
        for cell_id, role in roles:
            self.by_id[cell_id] = _in_sweep(self.by_id[cell_id], role)
        for cell_id, _ in roles:  # The validator takes a new `Node` object for a change.
            new, known = self.by_id[cell_id].node, before.get(cell_id)
            is_unedited = outside_before.get(cell_id) is self._outside_sweeps[cell_id]
            if known and is_unedited and (known.node.key, known.node.sweep) == (new.key, new.sweep):
                self.by_id[cell_id] = known
        self.nodes = [self.by_id[node.id].node for node in self.nodes]
        self.with_tables = {cell_id: self.by_id[cell_id] for cell_id in self.with_tables}

    def _compile(
        self, cell: Cell, control_values: Mapping[str, Any], old: CompiledCell | None
    ) -> CompiledCell:
        notebook, secrets, salted = self.notebook, self.secret_values, self._memos.salted
        settings = notebook.settings(cell)
        blanked = {n: secrets[key] for n in settings.env if (key := f"{cell.id}/{n}") in secrets}
        marked = notebook.manifest.secret_env
        variables = self.variables | _fill_blanks(settings.env, {**secrets, **blanked}, marked)
        own = {name: each for name, each in variables.items() if self.variables.get(name) != each}
        worker = next((w for w in notebook.manifest.workers if w.name == settings.worker), None)
        is_remote = worker and worker.backend != "local" and cell.language == "python"
        has_python = bool(self.python_override or notebook.manifest.python)
        named = settings.kernel or self.kernels.if_python(notebook.storage.kernelspec)
        kernel = None if is_remote else self.kernels.for_cell(cell, named, has_python)
        is_traced = kernel is None or kernel.kind == "python"
        plain, program = self._program(cell, kernel, variables, control_values, old)

        environment = self.environment if is_traced else None
        if kernel and kernel.environment:
            environment = kernel.environment
        if environment:
            environment = in_project(environment, usual_root(notebook.working_dir, notebook.folder))
            if environment is not self.environment:
                self._memos.add_environment(environment)
        pairs = sorted(variables.items())
        has_secret = any(name in secrets or is_secret_name(name) for name in variables)
        context = {
            PACKAGES: environment.fingerprint if environment else "",
            "environment variables": salted(repr(pairs)) if has_secret else digest(pairs),
            "worker": (worker and worker.runtime_id) or "",
            "working folder": notebook.manifest.working_dir or "",
            **program.context,
        }
        if RAISES_EXCEPTION in cell.tags:
            context["tags"] = RAISES_EXCEPTION
        backend, remote, refusal = OWN_BACKEND, tuple[str, ...](), program.refusal
        if settings.worker not in (None, "local") and worker is None:
            refusal = f"No worker is named {settings.worker!r}. Declare it under [[workers]]."
            if declared := ", ".join(each.name for each in notebook.manifest.workers):
                refusal += f" The declared ones are: {declared}."
        if kernel:
            backend = BackendId(kernel.kind, kernel.name)
            context["kernel"] = kernel.identity(salted)
            if kernel.library:
                context[renv.LOCK] = kernel.library.lock.hash
            refusal = kernel.refusal(has_own_variables=bool(own)) or refusal
        elif worker and is_remote:
            backend = BackendId("worker", worker.name)
            remote = worker.name, worker_transport(worker)
            context["worker"] = worker_identity(worker)
            context[PACKAGES] = environment.abi if environment else ""  # Its traces hold the rest.

        after, loop = cell.annotations.after, cell.annotations.loop
        if loop and loop.start_from_cell and loop.start_from_cell != cell.id:
            after = (*after, loop.start_from_cell)
        source = digest(cell.language, program.identity, after, *filter(None, [loop]))
        former_packages = {} if remote else _former_packages(environment)
        former_key = digest(cell.id, source, context | former_packages, refusal)
        context[RULES] = _RULES_VERSION
        if remote or cell.language != "python":
            environment = None
        elif environment:
            context[PACKAGES] = f"{environment.abi} {environment.python_version}"
        node = Node(
            id=cell.id,
            text=program.code,
            analysis=program.analysis,
            source=source,
            context=context,
            key=digest(cell.id, source, context, refusal),
            blank=(blank := not program.code.strip()),
            after=after,
            kernel_state=KernelState(kernel.name) if kernel and not (is_traced or blank) else None,
            environment=environment,
        )
        return CompiledCell(
            cell=cell,
            node=node,
            program=program,
            settings=settings,
            variables=own,
            refusal=refusal,
            loop=loop,
            backend=backend,
            is_traced=is_traced,
            kernel=kernel,
            worker=remote,
            former_key=former_key,
            plain=plain,
            control_values=control_values,
        )

    def _program(
        self,
        cell: Cell,
        kernel: KernelChoice | None,
        variables: Mapping[str, str],
        control_values: Mapping[str, Any],
        old: CompiledCell | None,
    ) -> tuple[Program, Program]:
        """The cell's program, without and with what its annotations and settings add."""
        if SKIP_EXECUTION in cell.tags or cell.id == self._replaced:
            nothing = Program("", "", diagnostics=[_SKIPPED] if cell.id != self._replaced else [])
            return nothing, nothing
        memos, notebook = self._memos, self.notebook
        context = CompileContext(
            memos.get_or_compute,
            variables,
            self._inherited,
            memos.salted,
            self._models,
            self._confined,
            control_values,
            self.credentials,
        )
        if kernel and kernel.kind != "python":
            plain = kinds.prepare_foreign(cell, context, kernel.kind, kernel.name)
            if not kernel.problem:
                return plain, plain
            line = cell.annotations.lines.get("kernel")
            warning = Diagnostic("warn", "kernel_unavailable", kernel.problem, line)
            return plain, replace(plain, diagnostics=[warning])
        is_python = old and old.is_traced and cell.language == old.cell.language == "python"
        if old and is_python and old.cell.source == cell.source and old.plain.code:
            plain = old.plain  # Analysing the source again would give the same.
        else:
            plain = kinds.prepare(cell, notebook, context)
        return plain, kinds.extend(plain, cell, notebook, context)


def _validates_alike(old: CompiledCell, new: CompiledCell) -> bool:
    """Whether a change of settings has left a cell's state alone, as a new timeout does."""
    is_same = old.cell is new.cell and old.program.diagnostics == new.program.diagnostics
    return is_same and astuple(old.node) == astuple(new.node)


def _in_sweep(cell: CompiledCell, role: Sweep | InvalidSweep) -> CompiledCell:
    node = cell.node
    if isinstance(role, InvalidSweep):
        node = replace(node, key=digest(node.key, role.message))
        return replace(cell, refusal=role.message, node=node)
    context = {**node.context, VARIANTS: digest(role.variant or role.variants, role.kept)}
    carried = {name: 0 for name in role.kept if name not in node.analysis.sure}
    analysis = replace(node.analysis, reads={**carried, **node.analysis.reads})
    key, source = digest(node.key, context), source_in_sweep(node.source)
    former_key = digest(cell.former_key, _under_first_rules(context, node))
    node = replace(node, analysis=analysis, source=source, context=context, key=key, sweep=role)
    return replace(cell, node=node, former_key=former_key)


def _under_first_rules(context: Mapping[str, str], node: Node) -> dict[str, str]:
    former = {part: each for part, each in context.items() if part != RULES}
    return former | _former_packages(node.environment)


def _former_packages(environment: Environment | None) -> dict[str, str]:
    return {PACKAGES: environment.packages_fingerprint} if environment else {}


def _fill_blanks(
    env: Mapping[str, str], secrets: Mapping[str, str], marked: Collection[str]
) -> dict[str, str]:
    """A blank variable takes the secret of its name. A secret that nobody gave stays unset."""
    filled = {name: value or secrets.get(name, "") for name, value in env.items()}
    return {n: value for n, value in filled.items() if value or not is_never_saved(n, marked)}
