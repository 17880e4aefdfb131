"""A running cell's use of its mounts: their variables, what it may change, and what it reads."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from pathlib import Path

from strata_kernel import cell_api
from strata_kernel.cell_api import CellError
from strata_kernel.common import disk
from strata_kernel.common.records import MountUse
from strata_kernel.tracing.files import IOActivity, IOTracer


def path_of(name: str) -> Path:
    request = cell_api.request()
    mount = next(each for each in request["mounts"] if each["name"] == name)
    path = Path(mount["path"])
    if request.get("observe", True) and not path.exists():
        if not mount["writable"]:
            raise CellError(f"Mount {name}: there is no folder {path}. Check its uri.")
        path.mkdir(parents=True)
    return path


class Access:
    """A mount that holds the notebook's own folder has no say over what is in that folder."""

    def __init__(self, mounts: Sequence[MountUse], notebook: str) -> None:
        self._notebook = notebook
        self._mounts = sorted(mounts, key=lambda each: (-len(each["path"]), not each["writable"]))

    def watch(self, outside: IOTracer, activity: IOActivity, native: bool) -> None:
        """`native` says whether the cell uses a library that may open files without Python."""
        activity.is_pinned, activity.check_write = self._is_pinned, self._check_write
        for mount in self._mounts:
            path, view = mount["path"], None
            if mount["writable"]:
                activity.volatile = f"it uses the writable mount {mount['name']}"
            elif mount["pinned"]:
                continue
            elif mount["index"]:
                view = outside.disk.relative(mount["index"])
            elif (native or not outside.is_data(path)) and not _holds(path, self._notebook):
                view = disk.TREE * os.path.isdir(path) + outside.disk.relative(path)
            if view:
                activity.read[view] = outside.disk.fingerprint(view)

    def _around(self, path: str) -> MountUse | None:
        mount = next((each for each in self._mounts if _holds(each["path"], path)), None)
        if mount and _holds(mount["path"], self._notebook) and _holds(self._notebook, path):
            return None
        return mount

    def _is_pinned(self, path: str) -> bool:
        mount = self._around(path)
        return bool(mount and mount["pinned"] and not mount["writable"])

    def _check_write(self, path: str) -> None:
        mount = self._around(path)
        if mount and not mount["writable"] and not _is_a_cache(path, mount["path"]):
            reason = f"Mount {mount['name']} is read-only. To write to it, give it the mode rw"
            raise PermissionError(errno.EROFS, reason, path)


def _holds(folder: str, path: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _is_a_cache(path: str, mount: str) -> bool:
    """Libraries must go on working when the home folder, say, is mounted."""
    outside = cell_api.outside()
    return outside.is_data(mount) and not outside.is_data(path)
