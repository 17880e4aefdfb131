"""Before and after a cell: watching its files, and reporting what it did to them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from strata_kernel.common.disk import PathView
from strata_kernel.common.records import Report, Trait
from strata_kernel.rules import libraries
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.files import IOTracer, opens_files_natively
from strata_kernel.tracing.library_config import log_files
from strata_kernel.tracing.live_values import LiveValues
from strata_kernel.tracing.mounts import MountGuard


def before_loading(io: IOTracer, values: LiveValues, cell: RunningCell) -> Report | None:
    """Returns why the cell cannot start in this kernel, if it cannot."""
    return None


def begin(io: IOTracer, cell: RunningCell) -> None:
    mounts = cell.request.get("mounts", [])
    if mounts:
        guard = MountGuard(mounts, cell.request["folder"], io)
        guard.attach(cell.activity, opens_files_natively(cell.packages))
    paths = [*(mount["path"] for mount in mounts), *cell.hints.get("paths", ())]
    paths += (path for group in cell.groups.values() for path in group.paths)
    io.watch_named(cell.activity, list(dict.fromkeys(paths)))
    if cell.packages:
        io.watch_open(cell.activity, log_files())


def end(io: IOTracer, cell: RunningCell, packages: Collection[str]) -> tuple[Report, list[str]]:
    """The report on files and volatility, and the paths that new values may go on using."""
    activity, files = cell.activity, io.fingerprinter
    read, written = io.summarise(activity, opens_files_natively(packages))
    hashed = [v.path for v in read if v.aspect == "content" and v.path in files.hashed]
    report: Report = {
        "files_read": {view.encode(): each for view, each in read.items()},
        "files_written": written,
        "extended": [files.relative(path) for path in activity.extended],
        "signatures": {p: [*files.hashed[p][0], files.hashed[p][1]] for p in hashed},
    }
    if activity.volatile or not libraries.NATIVE_CLIENTS.isdisjoint(packages):
        report["volatile"] = activity.volatile or "it used a database or a service"
    return report, _paths_used(cell, read, written)


def _paths_used(cell: RunningCell, read: Iterable[PathView], written: Iterable[str]) -> list[str]:
    """The files that the cell's new values could go on using."""
    paths = [view.path for view in read if view.aspect == "content"]
    paths += written
    paths += (view.path for view in read if view.aspect in ("glob", "tree"))
    for group in cell.groups.values():
        if Trait.OPAQUE in group.traits:  # Such as an open file.
            paths += group.paths
    return paths
