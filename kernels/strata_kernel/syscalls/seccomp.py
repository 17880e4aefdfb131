"""Linux's seccomp user notification, through ctypes. See seccomp_unotify(2)."""

from __future__ import annotations

import ctypes
import fcntl
import os
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

from strata_kernel import USES_LINUX
from strata_kernel.common.disk import plain_stat
from strata_kernel.common.project import Need

# A call with this `dir_fd` is not stopped. Linux ignores `dir_fd` when the path is absolute.
UNWATCHED_FD = 0x7FFF57A7
AT_FDCWD, AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000

_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_TSYNC, _SPEC_ALLOW, _NEW_LISTENER, _TSYNC_ESRCH, _WAIT_KILLABLE_RECV = 1, 4, 8, 16, 32
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_NOTIFICATION = struct.Struct("QI4xi12x6Q")  # Its id, the thread, the call and its arguments.
_RESPONSE = struct.Struct("QqiI")
_BLANK = bytes(_NOTIFICATION.size)


class Call(NamedTuple):
    """A system call that is stopped, with the positions of its arguments."""

    action: str
    numbers: tuple[int | None, int | None]  # On x86-64 and on ARM64.
    paths: tuple[tuple[int | None, int], ...]  # For each, its `dir_fd` and the path itself.
    flags: int | None = None
    # In a worker's copy of the project: what each path needs first, unless the action says.
    needs: tuple[Need, ...] = ()
    source: tuple[int | None, int] | None = None  # A further path, which gets a second name.


_FIRST, _AT = ((None, 0),), ((0, 1),)
_TABLE = (
    Call("open", (2, None), _FIRST, 1),
    Call("open", (257, 56), _AT, 2),
    Call("openat2", (437, 437), _AT, 2),
    Call("execute", (59, 221), _FIRST),
    Call("list", (217, 61), ()),  # getdents64
    Call("connect", (42, 203), ()),
    Call("stat", (4, None), _FIRST),
    Call("stat", (262, 79), _AT, 3),
    Call("stat", (332, 291), _AT, 2),  # statx
    Call("stat", (21, None), _FIRST),  # access
    Call("stat", (269, 48), _AT),
    Call("stat", (439, 439), _AT, 3),
    Call("lstat", (6, None), _FIRST),
    Call("readlink", (89, None), _FIRST),
    Call("readlink", (267, 78), _AT),
    Call("change", (85, None), _FIRST, needs=("overwrite",)),  # creat
    Call("change", (76, 45), _FIRST, needs=("update",)),  # truncate
    Call("mkdir", (83, None), _FIRST, needs=("create",)),  # mkdir
    Call("mkdir", (258, 34), _AT, needs=("create",)),
    Call("change", (84, None), _FIRST, needs=("remove",)),  # rmdir
    Call("change", (87, None), _FIRST, needs=("remove",)),  # unlink
    Call("change", (263, 35), _AT, needs=("remove",)),
    Call("change", (82, None), ((None, 0), (None, 1)), needs=("move", "remove")),  # rename
    Call("change", (264, 38), ((0, 1), (2, 3)), needs=("move", "remove")),
    Call("change", (316, 276), ((0, 1), (2, 3)), 4, needs=("move", "remove")),
    Call("change", (86, None), ((None, 1),), needs=("create",), source=(None, 0)),  # link
    Call("change", (265, 37), ((2, 3),), needs=("create",), source=(0, 1)),
    Call("change", (88, None), ((None, 1),), needs=("create",)),  # symlink
    Call("change", (266, 36), ((1, 2),), needs=("create",)),
)
# Further calls that take a path. They are stopped only in a copy, where it may not be there yet.
_COPY_TABLE = (
    Call("other", (80, 49), _FIRST),  # chdir
    Call("other", (137, 43), _FIRST),  # statfs
    Call("other", (90, None), _FIRST, needs=("update",)),  # chmod
    Call("other", (268, 53), _AT, needs=("update",)),
    Call("other", (452, 452), _AT, needs=("update",)),
    Call("other", (280, 88), _AT, needs=("update",)),  # utimensat
    Call("other", (92, None), _FIRST),  # chown
    Call("other", (260, 54), _AT),
    Call("other", (133, None), _FIRST, needs=("create",)),  # mknod
    Call("other", (259, 33), _AT, needs=("create",)),
)
# Further calls that can reach outside a process. They are stopped only in an early kernel.
_OUTWARD = (
    *((41, 198), (49, 200)),  # socket, bind
    *((62, 129), (200, 130), (234, 131), (129, 138), (297, 240), (424, 424)),  # Signals.
    *((90, None), (91, 52), (268, 53), (452, 452)),  # chmod
    *((92, None), (93, 55), (94, None), (260, 54)),  # chown
    *((132, None), (235, None), (261, None)),  # utime
    *((188, 5), (189, 6), (190, 7), (463, 463)),  # setxattr
    *((197, 14), (198, 15), (199, 16), (466, 466)),  # removexattr
    *((133, None), (259, 33), (304, 265)),  # mknod, open_by_handle_at
    *((29, 194), (30, 196), (64, 190), (68, 186), (240, 180), (241, 181)),  # System V, mq_open
    *((322, 281), (425, 425), (101, 117), (311, 271)),  # execveat, io_uring, other processes
    *((165, 40), (166, 39)),  # mount
)
_EARLY_TABLE = (
    *(Call("outward", numbers, ()) for numbers in _OUTWARD),
    Call("outward", (280, 88), _AT),  # utimensat, by which blobs are marked as used
    Call("fork", (57, None), ()),
    Call("fork", (58, None), ()),
    Call("fork", (56, 220), (), 0),  # clone
    Call("clone3", (435, 435), (), 0),
    Call("flock", (73, 32), ()),
    Call("fcntl", (72, 25), (), 1),
)
# For each machine: its place in `Call.numbers`, its audit architecture, and seccomp's own number.
_MACHINES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}
_MACHINE = os.uname().machine if USES_LINUX and sys.maxsize > 2**32 else ""
_COLUMN, _ARCHITECTURE, _SECCOMP = _MACHINES.get(_MACHINE, (0, 0, 0))

IS_SUPPORTED = _MACHINE in _MACHINES


def _by_number(*calls: Call) -> dict[int, Call]:
    return {n: call for call in calls if (n := call.numbers[_COLUMN]) is not None}


CALLS = _by_number(*_TABLE, *_COPY_TABLE, *_EARLY_TABLE)
CALLS_IN_A_COPY = _by_number(*_TABLE, *_COPY_TABLE)


def install_filter(is_early: bool, is_in_copy: bool) -> int | None:
    """Filter all threads of this process and its future children, for good. Needs Linux 5.7.

    Returns the descriptor on which their calls now wait for an answer, or None if that failed.
    """
    libc = ctypes.PyDLL(None)  # With the GIL held, no other thread runs.
    further = *(_COPY_TABLE if is_in_copy else ()), *(_EARLY_TABLE if is_early else ())
    program = _program(_by_number(*_TABLE, *further))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    flags = _TSYNC | _TSYNC_ESRCH | _SPEC_ALLOW | _NEW_LISTENER
    for drops_privileges in (False, True):  # Only a process with CAP_SYS_ADMIN need not.
        if drops_privileges:
            libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_long, (1, 0, 0, 0)))
        for extra in (_WAIT_KILLABLE_RECV, 0):  # From Linux 5.19: fewer calls fail with EINTR.
            numbers = map(ctypes.c_long, (_SECCOMP, _SET_MODE_FILTER, flags | extra))
            if (listener := libc.syscall(*numbers, header)) >= 0:
                return listener
    return None


def unwatched_stat(path: str) -> os.stat_result:
    """`os.stat`, without the round trip to the supervisor if the path is absolute."""
    return plain_stat(path, dir_fd=UNWATCHED_FD if path[:1] == os.sep else None)


def unwatched_exists(path: str) -> bool:
    with suppress(OSError):
        return bool(unwatched_stat(path))
    return False


def gives_up_privileges() -> bool:
    """Whether a filter would keep programs such as sudo from working. Root has no need of them."""
    return os.geteuid() != 0


def answer_on_same_cpu(listener: int) -> None:
    """From Linux 6.6, this makes a round trip several times quicker."""
    with suppress(OSError):
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)


def receive(listener: int) -> tuple[int, ...]:
    """Wait for a call. Returns an id, the thread, the call's number and its six arguments."""
    return _NOTIFICATION.unpack(fcntl.ioctl(listener, _RECEIVE, _BLANK))


def let_through(listener: int, call_id: int) -> None:
    fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call_id, 0, 0, _CONTINUE))


def fail(listener: int, call_id: int, error_number: int) -> None:
    fcntl.ioctl(listener, _SEND, _RESPONSE.pack(call_id, 0, -error_number, 0))


def _program(calls: dict[int, Call]) -> list[tuple[int, int, int, int]]:
    """The filter. An instruction is its code, how far to jump if true and if false, and a value."""
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), _ALLOW, (_LOAD, 0, 0, 0)]
    for number, call in calls.items():
        block = []
        if call.paths == _AT:
            block += [(_LOAD, 0, 0, 16), (_IF_EQUAL, 0, 1, UNWATCHED_FD), _ALLOW]
        if call.action == "stat" and call.flags:  # This is how glibc spells `fstat`.
            block += [
                (_LOAD, 0, 0, 16 + 8 * call.flags),
                (_IF_ANY_BIT, 0, 1, _AT_EMPTY_PATH),
                _ALLOW,
            ]
        program += [(_IF_EQUAL, 0, len(block) + 1, number), *block, _NOTIFY]
    return [*program, _ALLOW]
