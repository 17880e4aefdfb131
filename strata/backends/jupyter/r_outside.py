"""What an R cell did outside its kernel, from the paths that `bridge.R` saw it touch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from strata.cache.node import OUT_OF_SIGHT
from strata_kernel.common import disk, strings
from strata_kernel.common.disk import Fingerprinter
from strata_kernel.common.records import RAN_A_COMMAND, Report

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", "/usr/lib/")
_VIEWS = {"list": disk.LIST, "tree": disk.TREE, "glob": disk.GLOB}
_VOLATILE = {"command": RAN_A_COMMAND, "network": "it used the network"}
_LOOK = "look"  # A use of a path that may or may not have opened it.


def outside_of(
    said: Mapping[str, Any], named: Iterable[str], files: Fingerprinter, began_ns: int
) -> Report:
    """`named` holds the strings in the source, since native code may open those unseen."""
    touches = [*zip(said["how"], said["paths"], strict=True), *(_named(p, files) for p in named)]
    report: Report = {"files_read": {}, "files_written": {}, "extended": []}
    if why := next(filter(None, map(_VOLATILE.get, said["how"])), None):
        report["volatile"] = why
    for view, ways in _by_view(touches, files, said["own"]).items():
        if not files.may_see(disk.path_of(view)):
            report["files_read"][view] = OUT_OF_SIGHT
            continue
        now = files.fingerprint(disk.PathView.decode(view))
        first = next((way for way in ways if way != _LOOK), "")
        if view.startswith(disk.PREFIXES) or not _was_written(files.absolute(view), ways, began_ns):
            # Most strings are no paths at all, and their absence is not worth noting.
            if now != disk.FOLDER and (now or first or strings.looks_like_a_file(view)):
                report["files_read"][view] = now
            continue
        report["files_written"][view] = now
        if first == "append":
            report["extended"].append(view)
        elif first == "read":
            report["volatile"] = "it changed a file that it had read"
    for path in filter(files.may_see, said["packages"]):
        # An upgrade rewrites it.
        report["files_read"][path] = files.fingerprint(disk.PathView(path))
    return report


def _named(text: str, files: Fingerprinter) -> tuple[str, str]:
    """A folder may be a data set, unless it is the working folder or one above it."""
    path = files.absolute(os.path.expanduser(text) if text.startswith("~/") else text)
    is_above = os.path.join(files.root, "").startswith(os.path.join(path, ""))
    return "tree" if not is_above and files.may_see(path) and os.path.isdir(path) else _LOOK, path


def _by_view(
    touches: Iterable[tuple[str, str]], files: Fingerprinter, of_r: Sequence[str]
) -> dict[str, list[str]]:
    ways: dict[str, list[str]] = {}
    home, not_data = os.path.join(files.root, ""), (*_SYSTEM, *of_r)
    for way, path in touches:
        path = os.path.normpath(path)
        is_data = (path + os.sep).startswith(home) or not (path + os.sep).startswith(not_data)
        if way not in _VOLATILE and is_data and not disk.is_our_own(path, files.root):
            ways.setdefault(_VIEWS.get(way, "") + files.relative(path), []).append(way)
    return ways


def _was_written(path: str, ways: Sequence[str], began_ns: int) -> bool:
    signature = disk.signature(path)
    return signature[2] >= began_ns if signature else signature is None and "write" in ways
