"""Before and after a cell: watching its files, and reporting what it did to them."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from strata_kernel import system
from strata_kernel.common import disk, strings
from strata_kernel.common.disk import PathView
from strata_kernel.common.project import ProjectClient
from strata_kernel.common.records import (
    MUST_HOLD,
    USED_THE_NETWORK,
    NameKind,
    Report,
    Trait,
    is_local,
    is_third_party,
    is_variable,
)
from strata_kernel.rules import libraries
from strata_kernel.syscalls import seccomp
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.files import IOTracer
from strata_kernel.tracing.live_values import AliasGroup, LiveValues
from strata_kernel.tracing.mounts import MountGuard
from strata_kernel.tracing.object_types import redirected_files
from strata_kernel.tracing.open_files import Handle
from strata_kernel.tracing.project_files import ProjectHooks
from strata_kernel.tracing.unseen import UnseenFiles, may_open_natively

_MOST_TEMPORARY = 100
_SYS_SETUP = NameKind.SETUP.name_for("sys")


def before_loading(io: IOTracer, values: LiveValues, cell: RunningCell) -> Report | None:
    """Returns why the cell cannot start in this kernel, if it cannot."""
    early = cell.request.get("early")
    if not seccomp.gives_up_privileges() or not _needs_privileges(cell):
        io.observe_syscalls(cell.request["blobs"] if early else None, "project" in cell.request)
    elif io.has_lost_privileges:
        return {"needs_restart": "it could not run a program such as sudo"}
    io.ends_at_effect = bool(early) and not (io.syscalls and io.syscalls.is_early)
    if io.ends_at_effect and early == MUST_HOLD:
        return {"error": "This kernel cannot hold back a cell's effects."}
    if io.syscalls:
        io.syscalls.clear()
        io.syscalls.set_cell_running(False)
    if directory := cell.request.get("project"):
        io.project = io.project or ProjectHooks(ProjectClient(directory), bool(io.syscalls))
        if not io.project.begin_cell(cell.hints.get("paths", ())):
            return {"error": "The project could not be sent to this worker."}
    io.handles.forget_closed()
    if path := _close_handles(io, values, cell):
        return {"needs_restart": f"it has {path} open", "holds_locks": True}
    return None


def begin(io: IOTracer, values: LiveValues, cell: RunningCell) -> None:
    activity, mounts = cell.activity, cell.request.get("mounts", [])
    activity.catch_up = io.catch_up
    if mounts:
        guard = MountGuard(mounts, cell.request["folder"], io)
        guard.attach(activity, not io.syscalls and may_open_natively(cell.packages))
    if _SYS_SETUP in cell.request.get("setups", ()):
        cell.redirected_files = redirected_files()
    _watch_handles(io, values, cell)
    io.connections.remember()
    if cell.packages or io.handles.by_path:
        activity.bytes_written = system.bytes_written()
    if io.syscalls:
        io.syscalls.set_cell_running(True)
    else:
        paths = [*(mount["path"] for mount in mounts), *cell.hints.get("paths", ())]
        paths += (path for group in cell.groups.values() for path in group.paths)
        cell.unseen_files = UnseenFiles(io, activity, list(dict.fromkeys(paths)))
        cell.unseen_files.expect(cell.packages)


def end(io: IOTracer, cell: RunningCell, packages: Collection[str]) -> tuple[Report, list[str]]:
    """The report on files and volatility, and the paths that new values may go on using."""
    activity, files = cell.activity, io.fingerprinter
    for file in cell.redirected_files:
        with suppress(OSError, ValueError):
            file.flush()
    io.settle(activity, may_have_opened=not io.syscalls and bool(packages))
    if cell.unseen_files:
        wrote = set(map(files.absolute, cell.request.get("wrote", ())))
        cell.unseen_files.add_to_activity(packages, wrote)
    for path, handle in io.handles.by_path.items():
        is_unseen = not io.syscalls and not handle.cell and handle.file.can_read
        if (
            is_unseen
            and path not in activity.changed
            and io.recorder.view(path) not in activity.reads
        ):
            io.record_read(activity, path)
    if io.handles.by_path:
        io.handles.accept_changes(activity.changed)
        io.handles.attribute_new(cell.request["cell"], packages, _unstored_inputs(cell))
    if activity.volatile:
        io.connections.scan()
    elif io.connections.were_used(lambda: bool(_unstored_inputs(cell))):
        activity.volatile = USED_THE_NETWORK
    if activity.needed_privileges:
        with suppress(OSError):
            os.makedirs(os.path.dirname(marker := _privileges_marker(cell)), exist_ok=True)
            open(marker, "w").close()
    read, written = io.recorder.summarise(activity)
    hashed = [v.path for v in read if v.aspect == "content" and v.path in files.hashed]
    report: Report = {
        "files_read": {view.encode(): each for view, each in read.items()},
        "files_written": written,
        "extended": [files.relative(path) for path in activity.extended],
        "signatures": {p: [*files.hashed[p][0], files.hashed[p][1]] for p in hashed},
    }
    if len(activity.changed) > len(written):
        temporary = (path for path in map(files.relative, activity.changed) if path not in written)
        report["temporary"] = list(islice(temporary, _MOST_TEMPORARY))
    if activity.volatile or not libraries.NATIVE_CLIENTS.isdisjoint(packages):
        report["volatile"] = activity.volatile or "it used a database or a service"
    paths = _paths_used(cell, read, written)
    if io.syscalls and any(map(is_third_party, packages)):  # A lazy scan opens its file later.
        named = filter(strings.looks_like_a_file, cell.hints.get("paths", ()))
        # Nothing asks the disk whether they exist, as that would be a use of them by the cell.
        paths += (files.relative(os.path.abspath(each)) for each in named)
    return report, paths


@contextmanager
def while_storing(io: IOTracer, report: Report) -> Iterator[None]:
    """Count as the cell's the files that its values use as they are pickled, or loaded on trial.

    A lazy value may read its file only then, and loading one may write to its database.
    """
    files, read, written = io.fingerprinter, report["files_read"], report["files_written"]
    # The log of an open database counts with it, though the cell may have left that empty.
    logs = [f"{path}-wal" for path in written if files.absolute(path) in files.databases]
    before = {path: disk.signature(files.absolute(path)) for path in (*written, *logs)}
    with io.noting_opens() as opened:
        yield
    for path, then in ({files.relative(p): each for p, each in opened.items()} | before).items():
        view, now = PathView(path, "content"), disk.signature(files.absolute(path))
        is_known = path in before or view.encode() in read  # Any other may be a temporary file.
        if is_known and now != then:
            written[path] = files.fingerprint(view)
        elif not is_known and now and now == then:
            read[view.encode()] = files.fingerprint(view)


def _needs_privileges(cell: RunningCell) -> bool:
    is_marked = seccomp.unwatched_exists(_privileges_marker(cell))
    return is_marked or cell.request.get("privileged", False)


def _privileges_marker(cell: RunningCell) -> str:
    """A file that tells later kernels what the notebook's source did not show."""
    return os.path.join(os.path.dirname(cell.request["blobs"]), "needs-privileges")


def _watch_handles(io: IOTracer, values: LiveValues, cell: RunningCell) -> None:
    """Whatever happens to an open file belongs to the cell that can reach its handle."""
    activity = cell.activity
    if any(map(_may_hold_a_file, cell.groups.values())):
        io.handles.scan()  # Loading or storing such a value may have opened more.
    else:
        io.handles.forget_closed()
    for path, handle in io.handles.by_path.items():
        view = io.recorder.view(path)
        is_given = _is_among_inputs(handle, cell)
        if not handle.file.can_read:
            # Any library may write to a log, and any cell may print.
            if is_given or cell.packages or cell.redirected_files:
                activity.appendable[path] = disk.signature(path)
        elif is_given or _is_in_library(handle, values, cell):
            fingerprint = io.fingerprinter.fingerprint(view)
            if not activity.is_pinned(path):
                activity.reads[view] = fingerprint
            if handle.file.can_write:
                activity.updatable[path] = fingerprint


def _close_handles(io: IOTracer, values: LiveValues, cell: RunningCell) -> str | None:
    """Close the handles on outdated files, and later cells' handles on what this one may write.

    Returns a file that stays open, and that may be locked or have old contents in a cache.
    """
    request, relative = cell.request, io.fingerprinter.relative
    if not io.handles.by_path:
        return None
    may_write = set(map(io.fingerprinter.absolute, request.get("wrote", ())))
    may_write.update(map(os.path.abspath, request.get("may_write", ())))
    if "loop" in request or "variant" in request:  # Its earlier parts may have opened them.
        may_write.clear()
    closing = []
    for path, handle in list(io.handles.by_path.items()):
        now = disk.signature(path)
        is_in_the_way = path in may_write and handle.cell not in request.get("above", ())
        if handle.is_outdated(now) or (is_in_the_way and not _is_among_inputs(handle, cell)):
            _drop_holders(values, handle)
            handle.signature = now
            # SQLite copes with other connections, as long as they are to the same file.
            is_sqlite = path.removesuffix("-wal") in io.fingerprinter.databases
            if handle.file.can_read and (not is_sqlite or handle.is_replaced(now)):
                closing.append((path, handle.file))
    if any(system.is_still_open(file) for _, file in closing):
        gc.collect()
    return next((relative(path) for path, file in closing if system.is_still_open(file)), None)


def _drop_holders(values: LiveValues, handle: Handle) -> None:
    for live in values.all():
        if _holds(live.group, handle):
            values.drop(live)


def _holds(group: AliasGroup, handle: Handle) -> bool:
    """Whether these values may hold a file open."""
    if group.stored is None and any(name in handle.inputs for name in group.hashes):
        return True
    return _may_hold_a_file(group) and any(path in group.paths for path in handle.paths)


def _may_hold_a_file(group: AliasGroup) -> bool:
    """Whether the values could have a file open. Text and functions can only name one."""
    if not group.paths or group.stored is None:
        return bool(group.paths)
    is_object = Trait.MUTABLE in group.traits and Trait.STATELESS not in group.traits
    return is_object and any(
        p == "sqlite3" or p not in sys.stdlib_module_names for p in group.packages
    )


def _is_among_inputs(handle: Handle, cell: RunningCell) -> bool:
    return any(_holds(group, handle) for group in cell.groups.values())


def _is_in_library(handle: Handle, values: LiveValues, cell: RunningCell) -> bool:
    """Whether a package that the cell uses may keep the handle, such as in a cache."""
    shared = cell.packages.intersection(handle.packages) - sys.stdlib_module_names
    if not shared or any(map(is_local, shared)):
        return bool(shared)
    return not any(_holds(live.group, handle) for live in values.all())


def _unstored_inputs(cell: RunningCell) -> set[str]:
    unstored = (group for group in cell.groups.values() if group.stored is None)
    return {name for group in unstored for name in group.hashes if is_variable(name)}


def _paths_used(cell: RunningCell, read: Iterable[PathView], written: Iterable[str]) -> list[str]:
    """The files that the cell's new values could go on using."""
    paths = [view.path for view in read if view.aspect == "content"]
    paths += written
    paths += (view.path for view in read if view.aspect in ("glob", "tree"))
    for group in cell.groups.values():
        if Trait.OPAQUE in group.traits:  # Such as an open file.
            paths += group.paths
    return paths
