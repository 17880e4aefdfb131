"""From the document to what can be run: each cell's program, its settings and its cache key."""

from __future__ import annotations

import graphlib
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from strata.ai.settings import ModelSettings
from strata.cache.caches import Ledger
from strata.cache.dag import in_running_order
from strata.cache.explain import PACKAGES
from strata.cache.node import Node, Sweep
from strata.environments.environment import Environment
from strata.kernels.choices import KernelChoice, KernelResolver, worker_identity, worker_transport
from strata.languages import foreign, kinds
from strata.languages.mounts import Mount
from strata.languages.program import CompileContext, Program
from strata.notebook.annotations import CachePolicy, Diagnostic, Loop
from strata.notebook.document import Cell, CellSettings, Notebook
from strata.notebook.secrets import Confidential, is_secret_name
from strata.scheduler.variants import sweep_parts
from strata_kernel.common.records import STATE, Group, digest
from strata_kernel.common.variables import SHORTEST_SECRET

VARIANTS = "variants"  # The part of a cell's context that stands for its place in a sweep.

_NONE: Mapping[str, Any] = {}
_COMES_BEFORE_IMPORTS = ("environ", "putenv", "sys.path", "dotenv", "%state")


class Step(Struct, frozen=True):
    cell: Cell
    program: Program
    settings: CellSettings
    variables: Mapping[str, str]  # Environment variables beyond those that kernels start with.
    node: Node
    refusal: str | None
    plain: Program  # Before annotations and settings added to it.
    chosen: Mapping[str, Any]
    place: str = ""  # Where it runs, unless in the notebook's own kernels. See `places`.
    worker: tuple[str, ...] = ()  # The name and transport of a place that is a worker.
    kernel: KernelChoice | None = None  # For a place that is a Jupyter kernel.

    @property
    def is_traced(self) -> bool:
        """Whether it runs in a kernel of Strata's, and so is Python."""
        return self.kernel is None or self.kernel.kind == "python"

    @property
    def loop(self) -> Loop | None:
        return self.cell.annotations.loop

    @property
    def cache(self) -> CachePolicy | None:
        return self.cell.annotations.cache or self.program.cache

    @property
    def always_runs(self) -> bool:
        return self.cell.annotations.nocache or self.program.always_runs


class Surroundings(Confidential, frozen=True):
    """What the operator has fixed for a session's cells."""

    inherited: Mapping[str, str]
    models: ModelSettings
    confined: bool


class Steps:
    """Prepares again only the cells that an update concerns."""

    def __init__(self, ledger: Ledger, surroundings: Surroundings) -> None:
        self._ledger, self._surroundings = ledger, surroundings
        self.chosen: Mapping[str, Mapping[str, Any]] = {}  # The values of each cell's controls.
        self._alone: dict[str, Step] = {}  # Each step as it is outside any sweep.
        self.by_id: dict[str, Step] = {}
        self.nodes: Sequence[Node] = ()
        self.mirrored: dict[str, Mount] = {}  # All cells' mounts of buckets, by path.
        self.error: str | None = None
        self.variables: dict[str, str] = {}  # The notebook's own environment variables.
        self.secrets: list[str] = []
        self.kernels = KernelResolver(surroundings.confined)
        self._basis: object = None

    def update(
        self, notebook: Notebook, environment: Environment | None, secrets: Mapping[str, str]
    ) -> None:
        manifest = notebook.manifest
        shared = {k: v for k, v in vars(manifest).items() if k not in ("cells", "updated_at")}
        basis = (shared, environment and environment.fingerprint, secrets, self.kernels.version)
        old, same = self._alone, basis == self._basis
        if not same:
            self._basis = basis
            # A secret of one cell's own is named "cell/NAME".
            common = {name: value for name, value in secrets.items() if "/" not in name}
            self.variables = _resolved(common | manifest.env, secrets)
        self._alone = {}
        for cell in notebook.cells:
            step = old.get(cell.id)
            if (
                step
                and same
                and step.cell is cell
                and step.chosen is self.chosen.get(cell.id, _NONE)
            ):
                self._alone[cell.id] = step
            elif cell.active and cell.language != kinds.PROSE:
                self._alone[cell.id] = self._prepare(cell, notebook, environment, secrets, step)
        before, self.by_id = self.by_id, dict(self._alone)
        self.kernels.keep_only(step.settings.kernel for step in self.by_id.values())
        tables = [self.variables, *(s.variables for s in self.by_id.values() if s.variables)]
        named = (value for env in tables for name, value in env.items() if is_secret_name(name))
        found = {*secrets.values(), *named}
        found.update(
            *(step.program.secrets for step in self.by_id.values() if step.program.secrets)
        )
        self.secrets = sorted(secret for secret in found if len(secret) >= SHORTEST_SECRET)
        mounts = (mount for step in self.by_id.values() for mount in step.program.mounts)
        self.mirrored = {mount.path: mount for mount in mounts if mount.home}
        self._order([step.node for step in self.by_id.values()])
        if parts := list(sweep_parts(notebook, self.nodes)):
            for cell_id, part in parts:
                self.by_id[cell_id] = _in_sweep(self.by_id[cell_id], part)
            for cell_id, _ in parts:  # The survey tells a change by a node's identity.
                new, known = self.by_id[cell_id], before.get(cell_id)
                if known and old.get(cell_id) is self._alone[cell_id] and _same_part(known, new):
                    self.by_id[cell_id] = known
            self.nodes = [self.by_id[node.id].node for node in self.nodes]

    def _order(self, nodes: list[Node]) -> None:
        self.nodes, self.error = nodes, None
        try:
            self.nodes = in_running_order(nodes)
        except graphlib.CycleError as cycle:
            self.error = f"These cells wait for each other: {' -> '.join(cycle.args[1])}"
        self._outline: _Outline | None = None

    @property
    def outline(self) -> _Outline:
        self._outline = self._outline or _Outline.of(self.nodes)
        return self._outline

    def _prepare(
        self,
        cell: Cell,
        notebook: Notebook,
        environment: Environment | None,
        secrets: Mapping[str, str],
        old: Step | None,
    ) -> Step:
        settings = notebook.settings(cell)
        blanked = {n: secrets[key] for n in settings.env if (key := f"{cell.id}/{n}") in secrets}
        variables = self.variables | _resolved(settings.env, {**secrets, **blanked})
        ledger, around, chosen = self._ledger, self._surroundings, self.chosen.get(cell.id, _NONE)
        given = CompileContext(
            ledger.memo,
            variables,
            around.inherited,
            ledger.salted,
            around.models,
            around.confined,
            chosen,
        )
        own = {
            name: value for name, value in variables.items() if self.variables.get(name) != value
        }
        worker = next((w for w in notebook.manifest.workers if w.name == settings.worker), None)
        is_remote = worker and worker.backend != "local" and cell.language == "python"
        kernel = None if is_remote else self.kernels.for_cell(cell, settings.kernel)
        if kernel and kernel.kind != "python":
            plain = program = foreign.prepare(cell, notebook, given, kernel.kind, kernel.name)
            if kernel.problem:
                line = cell.annotations.lines.get("kernel")
                warning = Diagnostic("warn", "kernel_unavailable", kernel.problem, line)
                program = replace(program, diagnostics=[warning])
            environment = None
        else:
            is_same_python = (
                old and old.is_traced and cell.language == old.cell.language == "python"
            )
            if old and is_same_python and old.cell.source == cell.source:
                plain = old.plain
            else:
                plain = kinds.prepare(cell, notebook, given)
            program = kinds.extend(plain, cell, notebook, given)
        context = {
            PACKAGES: environment.fingerprint if environment else "",
            "environment variables": self._ledger.salted(repr(sorted(variables.items())))
            if any(n in secrets or is_secret_name(n) for n in variables)
            else digest(sorted(variables.items())),
            "worker": worker.runtime_id or "" if worker else "",
            "working folder": notebook.manifest.working_dir or "",
            **program.context,
        }
        refusal = program.refusal
        if settings.worker not in (None, "local") and worker is None:
            refusal = f"No worker is named {settings.worker!r}. Declare it under [[workers]]."
        place, remote = "", tuple[str, ...]()
        if kernel:
            place, context["kernel"] = kernel.backend, kernel.identity(ledger.salted)
            refusal = kernel.refusal(has_own_variables=bool(own)) or refusal
            if kernel.environment:
                context[PACKAGES] = kernel.environment.fingerprint
                ledger.note_environment(kernel.environment)
        elif worker and is_remote:
            # Its traces say which packages it found there.
            place, context[PACKAGES] = (
                f"worker:{worker.name}",
                environment.abi if environment else "",
            )
            context["worker"], remote = (
                worker_identity(worker),
                (worker.name, worker_transport(worker)),
            )
        after, loop = cell.annotations.after, cell.annotations.loop
        if loop and loop.start_from_cell not in (None, cell.id):
            after = (*after, loop.start_from_cell or "")
        source = digest(cell.language, program.identity, after, *filter(None, [loop]))
        key = digest(cell.id, source, context, refusal)
        node = Node(cell.id, program.code, program.analysis, source, context, key, after)
        return Step(
            cell, program, settings, own, node, refusal, plain, chosen, place, remote, kernel
        )

    def mounts_used(
        self, step: Step, named: Collection[str], groups: Iterable[Group]
    ) -> list[Mount]:
        """Those that a cell names, and those that its inputs hold a path into."""
        if not (step.program.mounts or self.mirrored):
            return []
        paths = [path for group in groups for path in group.get("paths", ())]
        own = step.program.mounts
        used = [mount for mount in own if mount.spec.name in named]
        known = {**self.mirrored, **{mount.path: mount for mount in own}}
        others = (mount for path, mount in known.items() if all(path != m.path for m in used))
        return used + [mount.by_path() for mount in others if any(map(mount.holds, paths))]

    def imports_to_do_ahead(self) -> list[str]:
        """The libraries that cells import, up to a cell that may change how they load."""
        modules: dict[str, None] = {}
        for node in self.nodes:
            last = self._ledger.last_success(node.id)
            state = {f"{STATE}environ", f"{STATE}sys.path"} & last.writes.keys() if last else ()
            effects = " ".join(node.analysis.effects)
            if (
                state
                or self.by_id[node.id].variables
                or any(w in effects for w in _COMES_BEFORE_IMPORTS)
            ):
                break
            modules.update(dict.fromkeys(node.analysis.imports))
        return [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]


class _Outline(Struct, frozen=True):
    """What a cell needs to know of the rest of the notebook, by position."""

    counts: list[int]  # IPython's number for the cell.
    imports: list[str]
    imports_above: list[int]
    last_to_recall: int  # The last cell that asks for an earlier one's result.

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> _Outline:
        counts, above, count, last = [], [], 0, -1
        imports: dict[str, None] = {}
        for index, node in enumerate(nodes):
            count += not node.blank
            counts.append(count)
            above.append(len(imports))
            imports.update(dict.fromkeys(node.analysis.imports))
            if node.analysis.recalls:
                last = index
        return cls(counts, list(imports), above, last)


def _in_sweep(step: Step, part: Sweep | str) -> Step:
    """A part that is text is why the cell cannot run."""
    node = step.node
    if isinstance(part, str):
        return replace(step, refusal=part, node=replace(node, key=digest(node.key, part)))
    context = {**node.context, VARIANTS: digest(part.variant or part.variants, part.kept)}
    carried = {name: 0 for name in part.kept if name not in node.analysis.sure}
    analysis = replace(node.analysis, reads={**carried, **node.analysis.reads})
    # What it did outside a sweep says nothing of what it writes within one.
    key, source = digest(node.key, context), digest(node.source, VARIANTS)
    node = replace(node, analysis=analysis, source=source, context=context, key=key, sweep=part)
    return replace(step, node=node)


def _same_part(one: Step, other: Step) -> bool:
    return (one.node.key, one.node.sweep) == (other.node.key, other.node.sweep)


def _resolved(env: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    """Blanks filled in. A secret that nobody has given stays unset."""
    filled = {name: value or secrets.get(name, "") for name, value in env.items()}
    return {name: value for name, value in filled.items() if value or not is_secret_name(name)}
