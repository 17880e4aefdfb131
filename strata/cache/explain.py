"""Why a cell is not ready, in terms that a person can act on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from strata.cache.causes import Cause, Status
from strata.cache.trace import AFAR, VARIABLE, Trace
from strata.cache.validator import AFTER, ALL_NAMES, HISTORY, SETUPS, CellValidity
from strata_kernel.common import disk
from strata_kernel.common.records import CLASS, FILE, KERNEL, RESULT, SETUP, STATE, VARIANT
from strata_kernel.remote import PACKAGES_VIEW

PACKAGES = "packages"  # The part of a cell's context that stands for its installed packages.
_MOST_CAUSES = 12
_DERIVED = {
    SETUPS: "a library's configuration",
    ALL_NAMES: "the set of variables",
    HISTORY: "the history of results",
    "@settings": "process state",
    "*": "any variable",
}

Packages = Callable[[str], Mapping[str, str]]
"""From an environment's fingerprint to its packages and their versions."""


def label(name: str) -> str:
    """A name as it is shown, in a message or on an edge of the graph."""
    if name.startswith(CLASS):
        return name.split(":")[1]
    if name.startswith(KERNEL):
        return f"{name.rpartition('/')[2].removeprefix(KERNEL)} state"
    if name.startswith(VARIANT):
        return name.rpartition(":")[2]
    for prefix, shown in ((STATE, "{} state"), (SETUP, "{} setup"), (FILE, "{}"), (RESULT, "_")):
        if name.startswith(prefix):
            return shown.format(name.removeprefix(prefix))
    return "" if name.startswith(AFTER) else _DERIVED.get(name, name)


def explain(
    verdict: CellValidity, last: Trace | None, packages: Packages
) -> tuple[Status, list[Cause]]:
    node = verdict.node
    if verdict.trace:
        return "ready", []
    if verdict.failure:
        return "idle" if verdict.failure.cancelled else "error", []
    if last is None:
        return "idle", []
    if last.source != node.source:
        return "idle", [Cause("source_changed", "Its source has changed.", node.id)]
    if last.key != node.key:
        return "idle", list(_environment_causes(last.context, node.context, packages))[
            :_MOST_CAUSES
        ]
    return "stale", upstream_causes(verdict)


def upstream_causes(verdict: CellValidity) -> list[Cause]:
    causes = []
    for cell, name in verdict.blockers.items():
        how = f"may change {label(name)}" if label(name) else "comes before it"
        message = f"Cell {cell} {how} and is not ready."
        causes.append(Cause("upstream_not_ready", message, cell, _variable(name)))
    explained = set(verdict.blockers.values())
    causes += (_input_cause(name, verdict) for name in verdict.changed if name not in explained)
    return list(dict.fromkeys(causes))[:_MOST_CAUSES]


def _variable(name: str) -> str | None:
    return label(name) if name[0] not in "@*" or name.startswith((CLASS, VARIANT)) else None


def _input_cause(name: str, verdict: CellValidity) -> Cause:
    cell = verdict.inputs.get(name)
    if name.startswith(FILE):
        path = disk.path_of(name.removeprefix(FILE))
        if path.startswith(AFAR):
            worker, _, there = path.removeprefix(AFAR).partition("/")
            if there == PACKAGES_VIEW:
                return Cause("env_changed", f"The packages on worker {worker} have changed.")
            return Cause("file_changed", f"{there} has changed on worker {worker}.", cell)
        if path.startswith(VARIABLE):
            variable = path.removeprefix(VARIABLE)
            return Cause("env_changed", f"The environment variable {variable} has changed.")
        if disk.MIRRORS in path:
            mount = path.partition(disk.MIRRORS)[2].partition("-")[0]
            return Cause("file_changed", f"The files of the mount {mount} have changed.", cell)
        if path.endswith(".py"):
            return Cause("module_changed", f"The module {path} has changed.", cell, path=path)
        return Cause("file_changed", f"{path} has changed.", cell, path=path)
    if name.startswith(AFTER):
        return Cause("input_changed", f"Cell {cell}, which comes before it, has changed.", cell)
    if cell:
        message = f"Cell {cell} has changed {label(name)}."
    elif name in _DERIVED:
        message = f"There is a change in {label(name)}."
    else:
        message = f"No cell above sets {label(name)} any more."
    return Cause("input_changed", message, cell, _variable(name))


def _environment_causes(
    then: Mapping[str, str], now: Mapping[str, str], packages: Packages
) -> Iterator[Cause]:
    for part in sorted({*then, *now}):
        if then.get(part) == now.get(part):
            continue
        old, new = (
            packages(each.get(part, "")) if part == PACKAGES else {} for each in (then, now)
        )
        changed = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
        if not (old and new and changed):
            yield Cause("env_changed", f"There is a change in its {part}.")
            continue
        for name in changed:
            versions = f"{old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
            yield Cause("env_changed", f"{name} was {versions}.", package=name)
