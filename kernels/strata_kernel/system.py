"""The kernel side's calls that differ by operating system. It needs only the standard library."""

from __future__ import annotations

import _thread
import ctypes
import fcntl
import gc
import operator
import os
import select
import signal
import socket
import stat
import struct
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import IO, Any, NamedTuple, NoReturn

from strata_kernel import USES_LINUX

PIPE_BYTES = 1 << 20
READABLE = select.POLLIN
REMINDER = signal.SIGURG  # A signal that does nothing to a process without a handler for it.
TRANSPORT = "ipc"  # ZeroMQ's name for Unix sockets.

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CLONE_PARENT, _SYS_CLOSE_RANGE, _CLOSE_RANGE_UNSHARE = 0x8000, 436, 2
_FULLY_BUFFERED = 0
_DESCRIPTORS = "/proc/self/fd" if USES_LINUX else "/dev/fd"
_TCP_INFO = struct.Struct("156xI")  # `struct tcp_info`, as far as `tcpi_data_segs_out`
_FILE_LOCK = struct.Struct("hhqqi4x")  # `struct flock`
_libc = ctypes.CDLL(None)


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of threads. Callers have checked for them.
        return os.fork()


def fork_detached() -> bool:
    """Fork twice, so that the caller need never wait for the new process. True in that process."""
    if intermediate := fork():
        os.waitpid(intermediate, 0)
        return False
    os.setsid()
    if fork():
        os._exit(0)
    return True


def fork_supervised() -> int:
    """Fork a child that leads a new process group. On Linux it dies with this process.

    There, this process also becomes the parent of any descendant that is orphaned.
    """
    if USES_LINUX:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if not (child := fork()):
        os.setsid()
        if USES_LINUX:
            _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    return child


class Freezer:
    """A maker of frozen copies of this process, which only hold its memory as it was. Linux 5.9+.

    Unlike a fork, a copy runs no Python and no library's fork handlers, so threads and locks do not
    matter. It is our parent's child, so no cell can wait for it. All that it does is read from
    `pipe` until that is closed, and it has no other descriptor, so it holds no lock and no port.
    """

    def __init__(self, pipe: int) -> None:
        libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
        libc.fdopen.restype = pointer
        libc.setvbuf.argtypes = pointer, pointer, ctypes.c_int, ctypes.c_size_t
        libc.clone.argtypes = pointer, pointer, ctypes.c_int, *[pointer] * 4
        self._libc, self._pipe, self._stream = libc, pipe, libc.fdopen(pipe, b"r")
        self._stack, self._buffer = map(ctypes.create_string_buffer, (1 << 16, 256))
        # With a buffer of its own, reading does not call `malloc`, whose lock a thread may hold.
        if not self._stream or libc.setvbuf(self._stream, self._buffer, _FULLY_BUFFERED, 256):
            raise OSError("the pipe cannot be read")

    def copy(self) -> int:
        """Returns its process id. Raises OSError."""
        top = (ctypes.addressof(self._stack) + len(self._stack)) & ~15
        libc, done, results = self._libc, _thread.allocate_lock(), list[Any]()
        close = partial(libc.syscall, _SYS_CLOSE_RANGE)
        # A thread takes a table of descriptors for itself, empties it, and is copied. It must run
        # no Python and no finalizer, either of which might use a descriptor.
        steps = [
            partial(close, self._pipe + 1, 2**31 - 1, _CLOSE_RANGE_UNSHARE),
            partial(close, 0, self._pipe - 1, _CLOSE_RANGE_UNSHARE),
            partial(libc.clone, libc.fgetc, top, _CLONE_PARENT, self._stream, None, None, None),
            done.release,
        ]
        done.acquire()
        with _signals_blocked(), collector_paused(), suppress(RuntimeError):
            start_hidden_thread(
                partial(results.extend, map(operator.methodcaller("__call__"), steps))
            )
            done.acquire()
        *errors, pid = results[:3] or [-1]
        if pid > 0 and not any(errors):
            return pid
        if pid > 0:
            kill(pid)
        raise OSError("the process cannot be copied")


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def address_of(content: object) -> int:
    """Where a contiguous buffer starts. ctypes itself tells that only of a writable one."""
    view = (ctypes.c_void_p * 16)()  # Room for a `Py_buffer`, which begins with the address.
    ctypes.pythonapi["PyObject_GetBuffer"](ctypes.py_object(content), view, 0)
    address = view[0] or 0
    ctypes.pythonapi["PyBuffer_Release"](view)
    return address


def shared_memory_of(pid: int, unchanging: os.PathLike[str]) -> list[range]:
    """The addresses that a process shares with others, or with a file. Linux only.

    Even a private mapping shows what is written to its file, unless that is in `unchanging`.
    """
    folder, found = os.fsencode(os.path.join(os.path.realpath(unchanging), "")), []
    with open(f"/proc/{pid}/maps", "rb") as maps:
        for span, mode, _, _, inode, *path in (line.split(None, 5) for line in maps):
            if mode.endswith(b"s") or (int(inode) and not path[0].startswith(folder)):
                found.append(range(*(int(each, 16) for each in span.split(b"-"))))
    return found


def end_first_if_memory_runs_out(pid: int) -> None:
    with suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "w") as score:
        score.write("1000")


def after_fork_in_child(callback: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=callback)


def exec_command(command: Sequence[str]) -> NoReturn:
    """Become `command`, with the signals that Python ignores or handles back at their defaults."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], list(command))


def unnamed_file(content: bytes) -> int:
    """A descriptor, which outlasts an exec, at the start of a new file that has no name."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return descriptor


def wait_for_child(pid: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)


def reap_children(exit_codes: dict[int, int | None]) -> bool:
    """Reap ended children, filling in the pids that `exit_codes` has. False if no child is left."""
    with suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return True
            if pid in exit_codes:
                exit_codes[pid] = os.waitstatus_to_exitcode(status)
    return False


def kill(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def kill_child(pid: int) -> None:
    """Unless it has been reaped, since another process may then have its id. Linux only."""
    with suppress(ChildProcessError):
        if sys.platform == "linux" and USES_LINUX:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            kill(pid)


def kill_group(leader: int) -> None:
    """Kill a process group. 0 means the caller's own."""
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)


def interrupt_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGINT)


def remind(pid: int) -> None:
    with suppress(OSError):
        os.kill(pid, REMINDER)


def let_reminders_break_calls(may_break: bool) -> None:
    """Otherwise they end only sleeps and timed waits. Native code seldom retries other calls."""
    signal.siginterrupt(REMINDER, may_break)


def kill_children() -> None:
    """Kill and reap children until none is left, since each death may hand us more orphans."""
    with suppress(ChildProcessError):
        while reap_children({}):
            for pid in _children():
                kill(pid)
            os.wait()


def kill_children_except(spared: Collection[int]) -> None:
    while others := set(_children()).difference(spared):
        for pid in others:
            kill(pid)
        for pid in others:
            wait_for_child(pid)


def _children() -> list[int]:
    """Empty except on Linux, where a process can have children that it did not fork."""
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc") if USES_LINUX else ()):
        with suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry))
    return found


def signal_pipe() -> int:
    """Catch termination and child signals, and return a pipe that gets a byte for each."""
    source, sink = os.pipe()  # Never closed, since signals keep coming until the process exits.
    os.set_blocking(sink, False)
    signal.set_wakeup_fd(sink, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    return source


def asks_to_terminate(signals: bytes) -> bool:
    """Whether bytes read from `signal_pipe` include a request to end."""
    return signal.SIGTERM in signals or signal.SIGHUP in signals


def start_hidden_thread(work: Callable[[], object]) -> None:
    """Start a thread that takes no signals and that cells do not see in `threading`."""
    with _signals_blocked():
        _thread.start_new_thread(work, ())


@contextmanager
def _signals_blocked() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def other_thread_names() -> list[str]:
    """The names of all threads but the main one, native threads included. Linux only."""
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            names.append(name.read())
    return names


def redirect_to_pipe(descriptor: int) -> int:
    """Point a descriptor at a new pipe, and return the end to read from."""
    source, sink = os.pipe()
    if sys.platform == "linux" and USES_LINUX:
        with suppress(OSError):  # Native code that fills the pipe while it holds the GIL blocks.
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    os.set_blocking(source, False)
    os.dup2(sink, descriptor)
    os.close(sink)
    return source


def flush_c_streams() -> None:
    _libc.fflush(None)


def poller(sources: Iterable[int | socket.socket]) -> select.poll:
    """A poll object that reports which of `sources` can be read."""
    events = select.poll()
    for source in sources:
        events.register(source, READABLE)
    return events


def receive_with_socket(source: socket.socket) -> tuple[bytes, socket.socket | None]:
    """One message, and the socket that was sent along with it, if any."""
    data, descriptors, _, _ = socket.recv_fds(source, 1 << 18, 1)
    return data, socket.socket(fileno=descriptors[0]) if descriptors else None


def lock_exclusively(file: IO[Any]) -> None:
    """Wait for a lock that lasts until the file is closed."""
    fcntl.flock(file, fcntl.LOCK_EX)


@contextmanager
def file_lock(file: IO[Any]) -> Iterator[None]:
    lock_exclusively(file)
    try:
        yield
    finally:
        fcntl.flock(file, fcntl.LOCK_UN)


def try_lock(descriptor: int, exclusive: bool) -> bool:
    """Take a lock that lasts until the file is closed, unless that would mean waiting."""
    with suppress(OSError):
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        return True
    return False


def try_write_lock(descriptor: int) -> bool:
    """The same for a lock that `is_write_locked` can see. Linux only."""
    with suppress(OSError):
        if sys.platform == "linux" and USES_LINUX:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FILE_LOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            return True
    return False


def read_lock_range(descriptor: int, start: int, length: int) -> None:
    """Raises OSError. Off Linux, closing any descriptor of the file releases it."""
    if sys.platform == "linux" and USES_LINUX:
        wanted = _FILE_LOCK.pack(fcntl.F_RDLCK, 0, start, length, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, wanted)
    else:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, length, start)


def is_range_locked(descriptor: int, start: int, length: int) -> bool:
    """Whether another process has a lock of either kind on these bytes."""
    with suppress(OSError):
        if sys.platform == "linux":  # Not `USES_LINUX`: only the layout of `struct flock` differs.
            wanted = _FILE_LOCK.pack(fcntl.F_WRLCK, 0, start, length, 0)
            kind = _FILE_LOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, wanted))[0]
        else:
            wanted = struct.pack("qqihh", start, length, 0, fcntl.F_WRLCK, 0)
            kind = struct.unpack("qqihh", fcntl.fcntl(descriptor, fcntl.F_GETLK, wanted))[3]
        return bool(kind != fcntl.F_UNLCK)
    return False


def is_write_locked(descriptor: int) -> bool:
    """This takes no lock itself, which a kernel that starts early may not do."""
    with suppress(OSError):
        if sys.platform == "linux" and USES_LINUX:
            wanted = _FILE_LOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0)
            found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, wanted)
            return bool(_FILE_LOCK.unpack(found)[0] != fcntl.F_UNLCK)
    return False


def reserve_space(descriptor: int, size: int) -> None:
    """Give a file its size and its disk blocks now. Raises OSError if they are not there."""
    if sys.platform == "linux" and USES_LINUX:
        os.posix_fallocate(descriptor, 0, size)


class OpenFile(NamedTuple):
    """A descriptor of a regular file."""

    descriptor: int
    inode: int
    path: str
    can_read: bool
    can_write: bool


def open_descriptors() -> list[int]:
    return list(map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()))


def segments_sent(descriptors: Iterable[int]) -> dict[int, int]:
    """For the TCP sockets among these, how many segments of data each has sent. Only on Linux."""
    found, info = {}, ctypes.create_string_buffer(_TCP_INFO.size)
    for descriptor in descriptors if USES_LINUX else ():
        size = ctypes.byref(ctypes.c_uint(_TCP_INFO.size))
        if not _libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, size):
            (found[descriptor],) = _TCP_INFO.unpack(info.raw)
    return found


def open_files() -> Iterator[OpenFile]:
    """The regular files that this process has open, and that still have a name."""
    for descriptor in open_descriptors():
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or not status.st_nlink:
                continue
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if sys.platform == "darwin":
                path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)))
            else:
                path = os.readlink(f"{_DESCRIPTORS}/{descriptor}")
        except OSError:
            continue
        path = path.partition("\0")[0]
        yield OpenFile(descriptor, status.st_ino, path, mode != os.O_WRONLY, mode != os.O_RDONLY)


def is_still_open(file: OpenFile) -> bool:
    with suppress(OSError):
        return os.fstat(file.descriptor).st_ino == file.inode
    return False


def bytes_written() -> int | None:
    """How much this process has passed to `write` and the like, if the system says."""
    with suppress(OSError, IndexError, ValueError):
        return int(os.pread(_io_counters(), 100, 0).split()[3]) if USES_LINUX else None
    return None


@cache
def _io_counters() -> int:
    return os.open("/proc/self/io", os.O_RDONLY)
