"""The supervisor's side: answering a kernel's system calls, and logging what they are about."""

from __future__ import annotations

import os
import socket
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress

from strata_kernel import system
from strata_kernel.common.accesses import (
    SHARED_MEMORY,
    Access,
    AccessFilter,
    absolute,
    is_service,
    kind_of_open,
)
from strata_kernel.common.disk import LONGEST_PATH, Fingerprinter
from strata_kernel.common.project import COPY_PREFIX, Need, ProjectClient
from strata_kernel.installed import is_installed
from strata_kernel.syscalls import seccomp
from strata_kernel.syscalls.gate import Gate
from strata_kernel.syscalls.log import GREETING, SyscallLog

_MOST_THREADS = 256
_NOT_LOGGED = frozenset({"outward", "fork", "clone3", "flock", "fcntl", "other"})
_RENAME_EXCHANGE = 2


def listen(log: SyscallLog, gate: Gate, directory: str) -> None:
    """Wait for the kernel to connect, and answer its calls for ever. `directory` holds no data."""
    with log.supervisor_end as channel:
        try:
            # The kernel filters its calls only once we have shown that we can read its paths.
            process, address = struct.unpack("QQ", channel.recv(16))
            if _read_memory(process, address, len(GREETING)) != GREETING:
                return
            channel.sendall(b".")
            (descriptor,) = socket.recv_fds(channel, 1, 1)[1]
        except (OSError, ValueError, struct.error):
            return
    seccomp.answer_on_same_cpu(descriptor)
    Listener(descriptor, log, gate, directory).serve()


class Listener:
    """The threads that answer calls. Whatever goes wrong in logging one, the call goes ahead."""

    def __init__(self, descriptor: int, log: SyscallLog, gate: Gate, directory: str) -> None:
        self._descriptor, self._log, self._gate = descriptor, log, gate
        self._ignored = "/proc/", "/sys/", directory + os.sep
        self._threads = self._idle = 1
        self._files = Fingerprinter(os.sep)
        self._era, self._filter = 0, AccessFilter(self._files)
        self._last_stat: dict[int, str] = {}  # By thread, if that was its last call.
        self._listing: dict[int, Access | None] = {}  # What reading its open folder amounts to.
        self._online: set[int] = set()  # The threads whose use of the network is logged.
        project = ProjectClient(directory)
        self._project = project if os.path.exists(project.address) else None

    def serve(self) -> None:
        while True:
            try:
                call_id, thread, number, *arguments = seccomp.receive(self._descriptor)
                is_watched = self._log.era_for(thread) or self._gate.is_closed or self._project
                if is_watched and (error := self._observe(thread, number, arguments)):
                    seccomp.fail(self._descriptor, call_id, error)
                else:
                    seccomp.let_through(self._descriptor, call_id)
            except (FileNotFoundError, InterruptedError):
                continue  # A signal reached the caller, or killed it.
            except Exception:
                os._exit(1)  # The kernel dies with us, which is better than a hang.

    def _observe(self, thread: int, number: int, arguments: list[int]) -> int:
        """Returns the error that the call must fail with, if it must."""
        call = seccomp.CALLS[number]
        self._idle -= 1
        try:
            # Looking at a path can block, even on a file system that one of the callers serves.
            if not self._idle and self._threads < _MOST_THREADS:
                self._threads, self._idle = self._threads + 1, self._idle + 1
                system.start_hidden_thread(self.serve)
            if self._gate.is_closed:
                self._pass_gate(thread, call, arguments)
            if self._project and (code := _prepare(self._project, thread, number, arguments)):
                self._log.take_excuse(thread)
                return code
            if not (era := self._log.era_for(thread)) or call.action in _NOT_LOGGED:
                return 0
            if era != self._era:
                self._era, self._filter = era, AccessFilter(self._files)
                self._last_stat, self._listing, self._online = {}, {}, set()
            self._decode(thread, call, arguments)
        except Exception as error:
            # Otherwise the call will fail too, for a bad address or descriptor.
            is_bad_call = isinstance(error, OSError | OverflowError)
            is_unseen = not is_bad_call or isinstance(error, PermissionError)
            if is_unseen and self._log.era_for(thread):
                with suppress(OSError):
                    self._log.append((thread, Access.UNSEEN.value, "", None, None))
        finally:
            self._idle += 1
        return 0

    def _pass_gate(self, thread: int, call: seccomp.Call, arguments: Sequence[int]) -> None:
        try:
            action, flags = _action_and_flags(thread, call, arguments)
            paths = [path for _, path in _paths_of(thread, call, arguments)]
            if action == "list" and self._lists_modules(thread):
                return  # Or any new file in the working folder would seem to concern the cell.
            if action in ("list", "flock"):
                paths = [_folder_of(thread, arguments[0])]
            self._gate.admit(thread, action, flags, paths)
        except Exception:  # What cannot be told apart from an effect waits like one.
            self._gate.wait()

    def _lists_modules(self, thread: int) -> bool:
        is_excused = self._listing.get(thread, Access.LIST) is None
        return not self._log.era_for(thread) or (
            is_excused and self._log.searches_for_modules(thread)
        )

    def _decode(self, thread: int, call: seccomp.Call, arguments: Sequence[int]) -> None:
        action, last_stat = call.action, self._last_stat.pop(thread, None)
        if self._log.take_excuse(thread):
            self._listing[thread] = None
            return
        if action == "list":
            if kind := self._listing.get(thread, Access.LIST):
                self._note(thread, kind, _folder_of(thread, arguments[0]))
            return
        if action == "connect":
            if thread not in self._online and self._is_outside(thread, *arguments[1:3]):
                self._online.add(thread)
                self._log.append((thread, Access.NETWORK.value, "", None, None))
            return
        action, flags = _action_and_flags(thread, call, arguments)
        for given, path in _paths_of(thread, call, arguments):
            if action == "open":
                is_search = bool(flags & os.O_DIRECTORY) and given == last_stat
                is_search = is_search and given[0] == os.sep and _is_python(thread)
                self._listing[thread] = Access.SEARCH if is_search else Access.LIST
                self._note(thread, Access.LOOK if flags & os.O_PATH else kind_of_open(flags), path)
            elif action in ("change", "mkdir"):
                self._note(thread, Access.REPLACE, path)
            elif action == "execute":
                self._note(thread, Access.READ, path)
                if seccomp.gives_up_privileges() and _is_privileged(path):
                    self._log.append((thread, Access.PRIVILEGED.value, path, None, None))
            else:
                if action != "stat" or flags & seccomp.AT_SYMLINK_NOFOLLOW:
                    self._note(thread, Access.LINK, path)
                else:
                    self._last_stat[thread] = given
                if action != "readlink":
                    self._note(thread, Access.LOOK, path)

    def _is_outside(self, thread: int, address: int, size: int) -> bool:
        """Whether a socket's address is on a network, or is that of a service on this machine."""
        raw = _read_memory(thread, address, max(2, min(size & 0xFFFFFFFF, LONGEST_PATH)))
        if (family := struct.unpack_from("H", raw)[0]) != socket.AF_UNIX:
            return family in (socket.AF_INET, socket.AF_INET6)
        if not (name := os.fsdecode(raw[2:])).startswith("\0"):
            name = absolute(name.partition("\0")[0], _folder_of(thread, seccomp.AT_FDCWD))
        return not name.startswith(self._ignored) and is_service(name)

    def _note(self, thread: int, kind: Access, path: str) -> None:
        folder = path + os.sep
        if folder[0] != os.sep or folder.startswith(self._ignored) or is_installed(folder):
            return
        if folder.startswith("/dev/") and not folder.startswith(SHARED_MEMORY):
            return
        if seen := self._filter.observe(kind, path):
            self._log.append((thread, seen.kind.value, *seen[1:]))


def _action_and_flags(thread: int, call: seccomp.Call, arguments: Sequence[int]) -> tuple[str, int]:
    flags = 0 if call.flags is None else arguments[call.flags]
    if call.action in ("openat2", "clone3"):  # Their flags come first in a structure.
        (flags,) = struct.unpack("Q", _read_memory(thread, flags, 8))
    return {"openat2": "open", "clone3": "fork"}.get(call.action, call.action), flags


def _paths_of(
    thread: int, call: seccomp.Call, arguments: Sequence[int]
) -> Iterator[tuple[str, str]]:
    """Each as it was given, and absolute."""
    for positions in call.paths:
        given, folder = _path_of(thread, arguments, *positions)
        if given:
            yield given, absolute(given, folder)


def _path_of(
    thread: int, arguments: Sequence[int], fd_position: int | None, position: int
) -> tuple[str, str]:
    """A path among a call's arguments, and the folder that it starts from if it is relative."""
    raw = _read_memory(thread, arguments[position], LONGEST_PATH)
    given = os.fsdecode(raw.partition(b"\0")[0])
    dir_fd = seccomp.AT_FDCWD if fd_position is None else arguments[fd_position]
    return given, _folder_of(thread, dir_fd) if given[:1] not in ("", os.sep) else ""


def _prepare(project: ProjectClient, thread: int, number: int, arguments: Sequence[int]) -> int:
    """Have a call's paths in the project's copy brought up to date. Returns any error."""
    call = seccomp.CALLS_IN_A_COPY.get(number)
    for need, given in _needs_of(thread, call, arguments) if call else ():
        path = given.replace("/proc/self/", f"/proc/{thread}/", 1)
        is_inside = COPY_PREFIX in path or (
            not is_installed(path) and COPY_PREFIX in os.path.realpath(path)
        )
        if is_inside and (code := project.prepare(need, path)):
            return code
    return 0


def _needs_of(
    thread: int, call: seccomp.Call, arguments: Sequence[int]
) -> Iterator[tuple[Need, str]]:
    """Each path of a call as it is spelled, and what a project's copy must first do for it."""
    if call.action == "list":
        yield "list", _folder_of(thread, arguments[0])
        return
    if not call.paths:
        return
    (action, flags), needs = _action_and_flags(thread, call, arguments), call.needs
    if action == "open":
        needs = (_need_of_open(flags),)
    elif action == "execute":
        needs = ("read",)
    elif action == "change" and flags & _RENAME_EXCHANGE:
        needs = ("move", "move")
    elif action in ("lstat", "readlink") or flags & seccomp.AT_SYMLINK_NOFOLLOW:
        needs = ("link",)
    wanted: list[tuple[Need, tuple[int | None, int]]] = []
    wanted += [("update", call.source)] if call.source else []
    wanted += zip(needs or ("look",), call.paths, strict=True)
    for need, positions in wanted:
        given, folder = _path_of(thread, arguments, *positions)
        if given:
            yield need, os.path.join(folder, given)


def _need_of_open(flags: int) -> Need:
    if flags & os.O_DIRECTORY:
        return "look"
    if flags & os.O_CREAT and flags & os.O_EXCL:
        return "create"
    if kind_of_open(flags) is Access.READ:
        return "read"
    return "overwrite" if flags & os.O_TRUNC else "update"


def _read_memory(thread: int, address: int, size: int) -> bytes:
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(memory, size, address)
    finally:
        os.close(memory)


def _folder_of(thread: int, register: int) -> str:
    descriptor = register & 0xFFFFFFFF
    is_cwd = descriptor == seccomp.AT_FDCWD & 0xFFFFFFFF
    return os.readlink(f"/proc/{thread}/cwd" if is_cwd else f"/proc/{thread}/fd/{descriptor}")


def _is_python(thread: int) -> bool:
    return os.path.basename(os.readlink(f"/proc/{thread}/exe")).startswith("python")


def _is_privileged(program: str) -> bool:
    """Whether it is set-user-ID or set-group-ID, or has capabilities."""
    with suppress(OSError):
        is_set_id = os.stat(program).st_mode & (stat.S_ISUID | stat.S_ISGID)
        return bool(is_set_id or os.getxattr(program, "security.capability"))
    return False
