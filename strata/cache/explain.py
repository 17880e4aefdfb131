"""What has changed for a cell that is not ready. `origins` follows that to the cells above."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from strata.cache.dependencies import (
    RULES,
    After,
    Aggregate,
    EnvVariable,
    File,
    Import,
    KernelState,
    LastExpression,
    LibraryConfig,
    Name,
    NamedValue,
    NotebookClass,
    NotebookValue,
    Package,
    ProcessState,
    TableSnapshot,
    VariantValue,
    WorkerPackages,
    encode_resource,
)
from strata.cache.sweeps import VARIANTS, is_same_source
from strata.cache.trace import Trace
from strata.cache.validity import CellValidity
from strata.environments.distributions import EVERYTHING
from strata.notebook.locations import CELLS
from strata.notebook.protocol.base import CauseKind, CellStatus
from strata_kernel.common.disk import CELL_COPIES, MIRRORS

PACKAGES = "packages"  # The part of a cell's context that stands for its installed packages.
MOST_CAUSES = 12

PackagesOf = Callable[[str], Mapping[str, str]]
"""From an environment's fingerprint to its packages and their versions."""


class Cause(Struct, frozen=True, gc=False):
    """One change that keeps a cell from being ready. `message` says it in words."""

    kind: CauseKind
    message: str
    cell_id: str | None = None
    variable: str | None = None
    path: str | None = None
    package: str | None = None
    is_inherited: bool = False  # It is a change at the cell `cell_id`, somewhere above.

    @property
    def reason(self) -> Literal["self", "upstream", "env"]:
        """The protocol's coarser name for this cause."""
        if self.is_inherited:
            return "upstream"
        if self.kind == "source_changed":
            return "self"
        return "env" if self.kind == "env_changed" else "upstream"


def label(name: Name) -> str:
    """A dependency as it is shown in a message, or on an edge of the graph."""
    match name:
        case str(text) | VariantValue(variable=text) | Aggregate(description=text):
            return text
        case NotebookClass(identifier):
            return identifier.partition(":")[0]
        case KernelState(kernel):
            return f"{kernel.rpartition('/')[2]} state"
        case ProcessState(part):
            return f"{part} state"
        case LibraryConfig():
            return f"{name.package} setup"
        case LastExpression():
            return "_"
        case After():
            return ""
        case Import(module):
            return f"the import of {module}"
        case NotebookValue(path, variable):
            return f"{variable} of {path}"
        case NamedValue(text) | Package(text) | TableSnapshot(text):
            return text
    return encode_resource(name)


def explain(
    validity: CellValidity, last: Trace | None, packages_of: PackagesOf
) -> tuple[CellStatus, list[Cause]]:
    """The status of a cell that is not ready, and its causes. `last` is its last run."""
    node = validity.node
    if validity.failure:
        return "idle" if validity.failure.cancelled else "error", []
    if last is None:
        return "idle", []
    if not is_same_source(last.source, node.source):
        return "idle", [Cause("source_changed", "Its source has changed.", node.id)]
    if last.key != node.key:
        causes = list(environment_causes(last.context, node.context, packages_of))
        return "idle", causes[:MOST_CAUSES]
    packages = {name.name for name in validity.changed if isinstance(name, Package)}
    if packages and node.environment:
        old, new = packages_of(last.environment), node.environment.packages
        causes = [c for c in _package_causes(old, new) if packages & {c.package, EVERYTHING}]
        edited = sorted(n for n in packages if n in new and old.get(n) == new[n])
        causes = causes or [package_cause(name, new[name], new[name]) for name in edited]
        return "idle", causes[:MOST_CAUSES] or [_changed_part(PACKAGES)]
    return "stale", input_causes(validity)


def input_causes(validity: CellValidity) -> list[Cause]:
    """What is known to have changed, as opposed to what a cell that it waits for may change."""
    if not validity.changed:
        return []
    causes = []
    explained = set(validity.blockers.values())
    for name in validity.changed:
        if name not in explained and validity.inputs.get(name) not in validity.blockers:
            causes.append(input_cause(name, validity.inputs.get(name)))
    return list(dict.fromkeys(causes))[:MOST_CAUSES]


def variable_of(name: Name) -> str | None:
    return label(name) if isinstance(name, (str, NotebookClass, VariantValue)) else None


def input_cause(name: Name, writer: str | None) -> Cause:
    match name:
        case WorkerPackages(worker):
            return Cause("env_changed", f"The packages on worker {worker} have changed.")
        case File(path, worker=worker) | EnvVariable(path, worker) if worker:
            return Cause("file_changed", f"{path} has changed on worker {worker}.", writer)
        case EnvVariable(variable):
            return Cause("env_changed", f"The environment variable {variable} has changed.")
        case NotebookValue(path, variable):
            message = f"{variable} of {path} has changed, or has yet to be computed there."
            return Cause("file_changed", message, path=path)
        case NamedValue(reference):
            return Cause("file_changed", f"The named result {reference} has changed.")
        case TableSnapshot(uri):
            return Cause("file_changed", f"The table {uri} has a new snapshot, or cannot be read.")
        case File(path) if found := MIRRORS.search(path):
            mount = path[found.end() :].partition("-")[0]
            return Cause("file_changed", f"The files of the mount {mount} have changed.", writer)
        case File(path) if CELL_COPIES.search(path):
            cell_id = path.rpartition("/")[2].removesuffix(".py")
            return Cause("file_changed", f"The text of cell {cell_id} changed.")
        case File(path) if path.endswith(".py") and f"/{CELLS}/" in f"/{path}":
            return Cause("file_changed", f"The text of {path} changed.", path=path)
        case File(path) if path.endswith(".py"):
            return Cause("module_changed", f"The module {path} changed.", writer, path=path)
        case File(path):
            return Cause("file_changed", f"{path} changed.", writer, path=path)
        case After():
            message = f"Cell {writer}, which comes before it, has changed."
        case Import(module):
            message = f"No cell above imports {module} any more."
        case Aggregate():
            message = f"There is a change in {label(name)}."
        case _ if writer:
            message = f"Cell {writer} has changed {label(name)}."
        case _:
            message = f"No cell above sets {label(name)} any more."
    return Cause("input_changed", message, writer, variable_of(name))


def environment_causes(
    then: Mapping[str, str], now: Mapping[str, str], packages_of: PackagesOf
) -> Iterator[Cause]:
    if then.get(RULES) != now.get(RULES):
        yield Cause("env_changed", "It last ran in an older Strata, which checked less.")
        return
    for part in sorted({*then, *now}):
        if then.get(part) == now.get(part):
            continue
        causes: list[Cause] = []
        if part == PACKAGES:
            causes = _package_causes(
                packages_of(then.get(part, "")), packages_of(now.get(part, ""))
            )
        yield from causes or [_changed_part(part)]


def _changed_part(part: str) -> Cause:
    return Cause("env_changed", f"Its {'part in a sweep' if part == VARIANTS else part} changed.")


def _package_causes(old: Mapping[str, str], new: Mapping[str, str]) -> list[Cause]:
    names = sorted({*old, *new}) if old and new else ()
    return [package_cause(n, old.get(n), new.get(n)) for n in names if old.get(n) != new.get(n)]


def package_cause(name: str, then: str | None, now: str | None) -> Cause:
    if then and then == now:
        message = f"{name} {now} was edited, or replaced by another build."
    elif then and now:
        message = f"{name} went from {then} to {now}."
    else:
        message = f"{name} {now} was installed." if now else f"{name} was removed."
    return Cause("env_changed", message, package=name)
