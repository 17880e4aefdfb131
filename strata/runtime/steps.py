"""From the document to what can be run: each cell's program, its settings and its cache key."""

from __future__ import annotations

import graphlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from strata.graph.dag import in_running_order
from strata.graph.explain import PACKAGES
from strata.graph.node import Node
from strata.languages import kinds
from strata.languages.program import Program
from strata.notebook.document import Cell, CellSettings, Notebook
from strata.notebook.secrets import is_secret_name
from strata.runtime.environment import Environment
from strata.runtime.ledger import Ledger
from strata_kernel.common.records import STATE, digest

_SHORTEST_SECRET = 6  # Anything shorter turns up in ordinary text.
_COMES_BEFORE_IMPORTS = ("environ", "putenv", "sys.path", "dotenv", "%state")


@dataclass(frozen=True, slots=True)
class Step:
    cell: Cell
    program: Program
    settings: CellSettings
    variables: Mapping[str, str]  # Environment variables beyond those that kernels start with.
    node: Node
    refusal: str | None


class Steps:
    """Prepares again only the cells that an update concerns."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_id: dict[str, Step] = {}
        self.nodes: Sequence[Node] = ()
        self.error: str | None = None
        self.variables: dict[str, str] = {}  # The notebook's own environment variables.
        self.secrets: list[str] = []
        self._basis: object = None

    def update(
        self, notebook: Notebook, environment: Environment | None, secrets: Mapping[str, str]
    ) -> None:
        manifest = notebook.manifest
        shared = {k: v for k, v in vars(manifest).items() if k not in ("cells", "updated_at")}
        basis = (shared, environment and environment.fingerprint, secrets)
        old, same = self.by_id, basis == self._basis
        if not same:
            self._basis = basis
            # A secret of one cell's own is named "cell/NAME".
            common = {name: value for name, value in secrets.items() if "/" not in name}
            self.variables = _resolved(common | manifest.env, secrets)
        self.by_id = {}
        for cell in notebook.cells:
            step = old.get(cell.id)
            if step and same and step.cell is cell:
                self.by_id[cell.id] = step
            elif cell.active and cell.language != kinds.PROSE:
                self.by_id[cell.id] = self._prepare(cell, notebook, environment, secrets, step)
        tables = [self.variables, *(s.variables for s in self.by_id.values() if s.variables)]
        named = (value for env in tables for name, value in env.items() if is_secret_name(name))
        self.secrets = sorted(s for s in {*secrets.values(), *named} if len(s) >= _SHORTEST_SECRET)
        self._order([step.node for step in self.by_id.values()])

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
        is_same_python = old and cell.language == old.cell.language == "python"
        if old and is_same_python and old.cell.source == cell.source:
            program = old.program
        else:
            program = kinds.prepare(cell, notebook, self._ledger.memo)
        settings = notebook.settings(cell)
        blanked = {n: secrets[key] for n in settings.env if (key := f"{cell.id}/{n}") in secrets}
        variables = self.variables | _resolved(settings.env, {**secrets, **blanked})
        worker = next((w for w in notebook.manifest.workers if w.name == settings.worker), None)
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
        elif worker and worker.backend != "local":
            refusal = f"Workers with the backend {worker.backend!r} cannot be used."
        after = cell.annotations.after
        source = digest(cell.language, program.identity, after)
        key = digest(cell.id, source, context, refusal)
        own = {
            name: value for name, value in variables.items() if self.variables.get(name) != value
        }
        node = Node(cell.id, program.code, program.facts, source, context, key, after)
        return Step(cell, program, settings, own, node, refusal)

    def imports_to_do_ahead(self) -> list[str]:
        """The libraries that cells import, up to a cell that may change how they load."""
        modules: dict[str, None] = {}
        for node in self.nodes:
            last = self._ledger.last_success(node.id)
            state = {f"{STATE}environ", f"{STATE}sys.path"} & last.writes.keys() if last else ()
            effects = " ".join(node.facts.effects)
            if (
                state
                or self.by_id[node.id].variables
                or any(w in effects for w in _COMES_BEFORE_IMPORTS)
            ):
                break
            modules.update(dict.fromkeys(node.facts.imports))
        return [name for name in modules if name.partition(".")[0] not in sys.stdlib_module_names]


@dataclass(frozen=True, slots=True)
class _Outline:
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
            imports.update(dict.fromkeys(node.facts.imports))
            if node.facts.recalls:
                last = index
        return cls(counts, list(imports), above, last)


def _resolved(env: Mapping[str, str], secrets: Mapping[str, str]) -> dict[str, str]:
    """Blanks filled in. A secret that nobody has given stays unset."""
    filled = {name: value or secrets.get(name, "") for name, value in env.items()}
    return {name: value for name, value in filled.items() if value or not is_secret_name(name)}
