"""The server's calls that differ by operating system, so that a port changes only this file.

Every command imports this module, so imports that only some callers need are made where used.
"""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata_kernel import USES_LINUX

if TYPE_CHECKING:
    import socket

CAN_FORK = USES_LINUX  # macOS's system libraries do not survive a fork.
PRIVATE_TRANSPORT = "ipc"  # ZeroMQ over socket files, which other users cannot connect to.
SCRIPTS = "bin"  # The folder of a Python installation or virtual environment that has `python`.

# Flags for `os.open`.
READ = os.O_RDONLY | os.O_NONBLOCK  # Opening a named pipe must not wait for a writer.
FOLDER = os.O_RDONLY | os.O_DIRECTORY
NO_FOLLOW = os.O_NOFOLLOW

# Operations for `lock(descriptor, operation)`. A lock that is taken raises BlockingIOError.
lock = fcntl.flock
SHARED = fcntl.LOCK_SH | fcntl.LOCK_NB
EXCLUSIVE = fcntl.LOCK_EX | fcntl.LOCK_NB
UNLOCK = fcntl.LOCK_UN

read_at = os.pread

_RELAY = "strata.environments.tenant.relay"  # It connects on behalf of a tenant's cells.
_LONGEST_TEMP_DIR = 60  # A socket's whole path has about 100 bytes.


@contextmanager
def open_without_links(root: Path, path: Path) -> Iterator[int]:
    """A descriptor for reading `path`. Raises OSError if any part from `root` down is a link."""
    with ExitStack() as stack:
        descriptor = None
        for part in (str(root), *path.relative_to(root).parts):
            descriptor = os.open(part, READ | NO_FOLLOW, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        assert descriptor is not None
        yield descriptor


def write_new_file(folder: int, name: str, content: bytes) -> None:
    """Create a file in an open folder. Raises OSError if the name exists, even as a link."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | NO_FOLLOW
    with open(os.open(name, flags, 0o644, dir_fd=folder), "wb") as file:
        file.write(content)


def take_file(folder: int, name: str) -> bytes | None:
    """Read and delete a file in an open folder, or return None if it is no plain file.

    A symbolic link raises OSError. A hard link is no plain file, as it may be someone else's.
    """
    with open(os.open(name, READ | NO_FOLLOW, dir_fd=folder), "rb") as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
            return None
        os.unlink(name, dir_fd=folder)
        return file.read()


def copy_owner(descriptor: int, status: os.stat_result) -> None:
    """Give a new file the owner and group of the one that it replaces, as far as we may."""
    own = os.fstat(descriptor)
    if (own.st_uid, own.st_gid) != (status.st_uid, status.st_gid):
        with suppress(OSError):
            os.fchown(descriptor, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)


def start_writeback(path: Path | str) -> None:
    """Have a new file written out without waiting for it, so that a power cut finds it whole."""
    with suppress(OSError, AttributeError):  # macOS has no such advice.
        descriptor = os.open(path, READ)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


@cache
def file_exchanger() -> Callable[[Path, Path], bool] | None:
    """A function that swaps two files in one step and says if it did. Only Linux has one."""
    import ctypes

    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None or not USES_LINUX:
        return None
    cwd, rename_exchange = -100, 2
    return lambda a, b: renameat2(cwd, bytes(a), cwd, bytes(b), rename_exchange) == 0


def release_free_memory() -> None:
    """Give freed memory back to the system. By itself, glibc keeps all below the last used byte."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def make_socket_folder() -> Path:
    """A new private folder, whose path is short enough for socket files."""
    import tempfile

    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_TEMP_DIR:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="strata-", dir=parent))


def raise_descriptor_limit(wanted: int) -> None:
    """The usual soft limits, 1,024 on Linux and 256 on macOS, are too few for many sessions."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def allowed_threads(wanted: int) -> int:
    """`wanted`, or the limit on this user's processes and threads if that is lower."""
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    return wanted if soft == resource.RLIM_INFINITY else min(wanted, soft)


def memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def usable_cores() -> int:
    """Those that this process may run on, or fewer if its container has a quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # With no quota, it says "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period, 1))
    return cores


def on_interrupt(callback: Callable[[], object], *, or_terminate: bool = False) -> None:
    """Have the running event loop call back on Ctrl-C, and optionally on SIGTERM as well."""
    import asyncio
    import signal

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, callback)
    if or_terminate:
        loop.add_signal_handler(signal.SIGTERM, callback)


def process_group_options(descriptors: Sequence[int]) -> dict[str, Any]:
    """`Popen` options for a child that leads a new process group and inherits `descriptors`."""
    return {"pass_fds": descriptors, "start_new_session": True}


def process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False
    return True


def kill_process_group(leader: int) -> None:
    import signal

    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def own_user() -> str:
    """The name of the user that this process runs as."""
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"user {os.getuid()}"


def user_ids(name: str) -> tuple[int, int]:
    """An account's user id and group id. Raises KeyError."""
    import pwd

    account = pwd.getpwnam(name)
    return account.pw_uid, account.pw_gid


def switch_user_options(uid: int, gid: int, folders: Sequence[Path]) -> dict[str, Any]:
    """Give `folders` to an account, and return the `Popen` options that run a child as it."""
    if uid == os.geteuid():
        return {}
    for folder in folders:
        os.chown(folder, uid, gid)
    return {"user": uid, "group": gid, "extra_groups": []}


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the address."""
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_from_own_user(connection: socket.socket) -> bool:
    """Whether this process's user made a TCP connection. False if that cannot be told."""
    import psutil

    with suppress(OSError):
        here, there = connection.getsockname()[:2], connection.getpeername()[:2]
        if there[0] != here[0] and not is_loopback(there[0]):
            return False
        if USES_LINUX and _socket_owner(connection.family, here, there) is not None:
            return _socket_owner(connection.family, there, here) == os.geteuid()
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                ends = process.net_connections("tcp") if process.uids()[1] == os.geteuid() else ()
                if any((each.laddr, each.raddr) == (there, here) for each in ends):
                    return _RELAY not in process.cmdline()
    return False


def _socket_owner(family: int, local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """The user id of one end of a connection, by sock_diag(7). It takes microseconds.

    None for a socket that is bound to a device, as those of a tenant's relay are.
    """
    import socket
    import struct

    sock_diag, by_family, is_request, all_bits = 4, 20, 1, 0xFFFFFFFF
    with suppress(OSError, AttributeError, struct.error):
        ports = struct.pack("!HH", local[1], remote[1])
        hosts = b"".join(
            socket.inet_pton(family, end[0]).ljust(16, b"\0") for end in (local, remote)
        )
        query = struct.pack("BBxxI", family, socket.IPPROTO_TCP, all_bits) + ports + hosts
        query += struct.pack("III", 0, all_bits, all_bits)  # Any interface, and no cookie.
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, sock_diag) as kernel:
            kernel.send(struct.pack("IHHII", 16 + len(query), by_family, is_request, 0, 0) + query)
            answer = struct.unpack_from("4xH14x4s32xI20xII", kernel.recv(1024))
        kind, found_ports, device, user, inode = answer
        # A listener answers for a port that has no such connection, and a closed socket, which has
        # no inode, may be reported as root's.
        if kind == by_family and found_ports == ports and inode and not device:
            return user
    return None
