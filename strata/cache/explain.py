"""Why a cell is not ready, in terms that a person can act on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from msgspec import Struct

from strata.cache.dependencies import (
    After,
    Aggregate,
    EnvVariable,
    File,
    KernelState,
    LastExpression,
    LibraryConfig,
    Name,
    NotebookClass,
    ProcessState,
    VariantValue,
    WorkerPackages,
    encode_resource,
)
from strata.cache.trace import Trace
from strata.cache.validator import CellValidity
from strata.notebook.protocol.base import CauseKind, CellStatus
from strata_kernel.common.disk import MIRRORS

PACKAGES = "packages"  # The part of a cell's context that stands for its installed packages.
_MOST_CAUSES = 12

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

    @property
    def reason(self) -> Literal["self", "upstream", "env"]:
        """The protocol's coarser name for this cause."""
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
        case LibraryConfig(package):
            return f"{package} setup"
        case LastExpression():
            return "_"
        case After():
            return ""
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
    if last.source != node.source:
        return "idle", [Cause("source_changed", "Its source has changed.", node.id)]
    if last.key != node.key:
        causes = list(_environment_causes(last.context, node.context, packages_of))
        return "idle", causes[:_MOST_CAUSES]
    return "stale", upstream_causes(validity)


def upstream_causes(validity: CellValidity) -> list[Cause]:
    causes = []
    for cell, name in validity.blockers.items():
        how = "comes before it" if isinstance(name, After) else f"may change {label(name)}"
        message = f"Cell {cell} {how} and is not ready."
        causes.append(Cause("upstream_not_ready", message, cell, _variable(name)))
    explained = set(validity.blockers.values())
    for name in validity.changed:
        if name not in explained:
            causes.append(_input_cause(name, validity.inputs.get(name)))
    return list(dict.fromkeys(causes))[:_MOST_CAUSES]


def _variable(name: Name) -> str | None:
    return label(name) if isinstance(name, (str, NotebookClass, VariantValue)) else None


def _input_cause(name: Name, writer: str | None) -> Cause:
    match name:
        case WorkerPackages(worker):
            return Cause("env_changed", f"The packages on worker {worker} have changed.")
        case File(path, worker=worker) | EnvVariable(path, worker) if worker:
            return Cause("file_changed", f"{path} has changed on worker {worker}.", writer)
        case EnvVariable(variable):
            return Cause("env_changed", f"The environment variable {variable} has changed.")
        case File(path) if MIRRORS in path:
            mount = path.partition(MIRRORS)[2].partition("-")[0]
            return Cause("file_changed", f"The files of the mount {mount} have changed.", writer)
        case File(path) if path.endswith(".py"):
            return Cause("module_changed", f"The module {path} has changed.", writer, path=path)
        case File(path):
            return Cause("file_changed", f"{path} has changed.", writer, path=path)
        case After():
            message = f"Cell {writer}, which comes before it, has changed."
        case Aggregate():
            message = f"There is a change in {label(name)}."
        case _ if writer:
            message = f"Cell {writer} has changed {label(name)}."
        case _:
            message = f"No cell above sets {label(name)} any more."
    return Cause("input_changed", message, writer, _variable(name))


def _environment_causes(
    then: Mapping[str, str], now: Mapping[str, str], packages_of: PackagesOf
) -> Iterator[Cause]:
    for part in sorted({*then, *now}):
        if then.get(part) == now.get(part):
            continue
        old: Mapping[str, str] = {}
        new: Mapping[str, str] = {}
        if part == PACKAGES:
            old, new = packages_of(then.get(part, "")), packages_of(now.get(part, ""))
        changed = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
        if not (old and new and changed):
            yield Cause("env_changed", f"There is a change in its {part}.")
            continue
        for name in changed:
            versions = f"{old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
            yield Cause("env_changed", f"{name} was {versions}.", package=name)
