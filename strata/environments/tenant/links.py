"""Having Linux refuse to follow symbolic links under a folder, for this process only.

A server checks a path's real form, and then opens that. In between, a tenant's process could swap
one of its folders for a link. On a `nosymfollow` mount the open then fails, whichever code makes
it, SQLite's included. Links can still be read, so `os.path.realpath` works as before.
"""

from __future__ import annotations

import ctypes
import os
import struct
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # For unshare(2).
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000  # For mount(2).
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _NO_LINKS = 442, -100, 0x8000, 0x200000
_HAS_NO_LINKS = 0x2000  # As statvfs(3) reports it.


def stop_following(folder: Path) -> str:
    """Returns another path to `folder`, under which links are still followed. Raises OSError.

    It needs Linux 5.14, and must be called before any thread has started.
    """
    uid, gid = os.geteuid(), os.getegid()
    _call("unshare", _NEW_MOUNTS | (_NEW_USERS if uid else 0))
    if uid:
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text)
    _call("mount", None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None)
    covered = os.open(folder, os.O_PATH)
    _mount_again(folder, add=_NO_LINKS)
    return f"/proc/self/fd/{covered}"


def follow_again(folder: Path) -> None:
    """Undo that under `folder`, in a process that has made a mount namespace of its own."""
    if os.statvfs(folder).f_flag & _HAS_NO_LINKS:
        _mount_again(folder, remove=_NO_LINKS)


def _mount_again(folder: Path, add: int = 0, remove: int = 0) -> None:
    path, change = bytes(folder), struct.pack("4Q", add, remove, 0, 0)
    _call("mount", path, path, None, ctypes.c_ulong(_BIND | _RECURSIVE), None)
    number, start, flags, size = map(
        ctypes.c_long, (_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, len(change))
    )
    _call("syscall", number, start, path, flags, change, size)


def _call(name: str, *arguments: object) -> None:
    function = getattr(ctypes.CDLL(None, use_errno=True), name, None)
    if function is None:
        raise OSError("this needs Linux")
    if function(*arguments):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
