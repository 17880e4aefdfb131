"""Measuring a tenant's memory, processes and disk, and ending what passes a limit.

This runs in the tenant's first process, whose /proc lists all of the tenant's and no others.
Control groups would be exact, but a server that is not root can seldom make them.
"""

from __future__ import annotations

import os
import signal
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

_MIB = 2**20
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_FOLDERS_IN_MEMORY = ("", "tmp", "dev")  # Each sandbox has its own.
_REPORT_SECONDS = 0.2  # For a supervisor to report its kernel's end.
_STOP_SECONDS = 2.0
_REST = 20  # A check is followed by a pause this many times as long.
_SHORTEST_PAUSE_SECONDS = 0.25
_SHORTEST_DISK_PAUSE_SECONDS = 1.0


class Limits(NamedTuple):
    """The most that one tenant may use. Zero is no limit."""

    memory_mb: int = 0
    processes: int = 0
    disk_mb: int = 0


class _Process(NamedTuple):
    """One of the tenant's processes. A kernel leads a group, which has what its cells start."""

    started: int
    pid: int
    sandbox: int  # The device of its root folder.
    group: int  # 0 if its leader is outside the sandbox, as for a supervisor or an install.
    resident_bytes: int


class LimitEnforcer:
    """A check of one tenant's use, which ends the process group that uses most of what ran out."""

    def __init__(self, folder: str, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self._disk_due = 0.0
        self._disk_bytes: int | None = None
        self._written: dict[int, int] = {}  # By process, at the last measurement of the disk.

    def check(self) -> float:
        """Returns the seconds until the next check."""
        began, limits = time.process_time(), self._limits
        processes = sorted(_processes())
        if 0 < limits.processes < len(processes):
            reason = _reason(f"{limits.processes:,} processes", "PROCESSES")
            _end_largest(processes, lambda _: 1, reason)
        elif limits.memory_mb:
            self._check_memory(processes)
        pause = max(_SHORTEST_PAUSE_SECONDS, _REST * (time.process_time() - began))
        if limits.disk_mb and time.monotonic() >= self._disk_due:
            self._check_disk(processes)
        return min(pause, 1.0)

    def _check_memory(self, processes: list[_Process]) -> None:
        limit, in_files = self._limits.memory_mb * _MIB, _files_in_memory(processes)
        if sum(each.resident_bytes for each in processes) + sum(in_files.values()) <= limit:
            return  # That sum is cheap, but counts shared pages many times.
        used = {each.pid: _own_memory(each) for each in processes}
        if sum(used.values()) + sum(in_files.values()) <= limit:
            return
        reason = _reason(f"{self._limits.memory_mb:,} MiB of memory", "MEMORY_MB")
        if max(in_files.values()) <= max(used.values()):
            _end_largest(processes, lambda each: used[each.pid], reason)
        else:  # Its files go only with the whole sandbox.
            sandbox = max(in_files, key=in_files.__getitem__)
            _end_sandbox([each for each in processes if each.sandbox == sandbox], reason)

    def _check_disk(self, processes: list[_Process]) -> None:
        """Only growth ends a program, so that a full folder's tenant can still delete files."""
        began = time.process_time()
        written = {each.pid: _field(each.pid, "io", b"write_bytes") or 0 for each in processes}
        if written == self._written and self._disk_bytes is not None:
            return
        before, self._disk_bytes = self._disk_bytes, _disk_usage(self._folder)
        since = {pid: count - self._written.get(pid, 0) for pid, count in written.items()}
        self._written = written
        is_growing = before is not None and self._disk_bytes > before + _MIB
        if is_growing and self._disk_bytes > self._limits.disk_mb * _MIB:
            reason = _reason(f"{self._limits.disk_mb:,} MiB of files", "DISK_MB")
            _end_largest(processes, lambda each: since[each.pid], reason)
        pause = max(_SHORTEST_DISK_PAUSE_SECONDS, _REST * (time.process_time() - began))
        self._disk_due = time.monotonic() + pause


def _processes() -> Iterator[_Process]:
    """Those within sandboxes, which leaves out this process and those that made the sandboxes."""
    outside = os.stat("/").st_dev
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            fields, sandbox = file.read().rpartition(b")")[2].split(), 0
            with suppress(OSError):  # A zombie has none, and a process may hide its own.
                sandbox = os.stat(f"/proc/{name}/root").st_dev
            if sandbox != outside:
                resident = int(fields[21]) * _PAGE_BYTES
                yield _Process(int(fields[19]), int(name), sandbox, int(fields[2]), resident)


def _field(pid: int, file_name: str, *names: bytes) -> int | None:
    """The sum of some `name: number` lines of a file in /proc, if it can be read."""
    with suppress(OSError), open(f"/proc/{pid}/{file_name}", "rb") as file:
        lines = (line.partition(b":") for line in file)
        return sum(int(value.split()[0]) for name, _, value in lines if name in names)
    return None


def _own_memory(process: _Process) -> int:
    """Its share of the pages that the system cannot drop, as it can those of a mapped file."""
    kib = _field(process.pid, "smaps_rollup", b"Pss_Anon", b"Pss_Shmem", b"SwapPss")
    return process.resident_bytes if kib is None else kib * 1024


def _files_in_memory(processes: list[_Process]) -> dict[int, int]:
    """The bytes in each sandbox's temporary folders."""
    used: dict[int, int] = {}
    for process in processes:
        if process.sandbox not in used:
            used[process.sandbox] = 0
            for name in _FOLDERS_IN_MEMORY:
                with suppress(OSError):
                    space = os.statvfs(f"/proc/{process.pid}/root/{name}")
                    used[process.sandbox] += (space.f_blocks - space.f_bfree) * space.f_frsize
    return used


def _disk_usage(top: str) -> int:
    """As `du` counts: uv links one file into many environments."""
    total, folders, linked = 0, [top], set()
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.path)
                    elif status.st_nlink > 1:
                        if status.st_ino in linked:
                            continue
                        linked.add(status.st_ino)
                    total += status.st_blocks * 512
    return total


def _reason(limit: str, setting: str) -> str:
    return f"Stopped: this tenant passed its limit of {limit} (STRATA_TENANT_{setting})."


def _groups(processes: list[_Process]) -> list[list[_Process]]:
    groups = defaultdict(list)
    for process in processes:
        groups[process.sandbox, process.group].append(process)
    return list(groups.values())


def _end_largest(processes: list[_Process], use: Callable[[_Process], int], reason: str) -> None:
    largest = max(_groups(processes), key=lambda group: sum(map(use, group)), default=[])
    if any(map(use, largest)):
        _end(largest, reason)


def _end_sandbox(processes: list[_Process], reason: str) -> None:
    for group in _groups([each for each in processes if each.group]):
        _end(group, reason)
    time.sleep(_REPORT_SECONDS)
    _end(processes, reason)


def _end(processes: list[_Process], reason: str) -> None:
    pids = [each.pid for each in processes]
    _signal(pids, signal.SIGSTOP)  # So that a kernel leaves the text to its supervisor.
    deadline = time.monotonic() + _STOP_SECONDS
    while not all(map(_has_stopped, pids)) and time.monotonic() < deadline:
        time.sleep(0.005)
    _write_to_stderr(pids[0], f"\n{reason}\n")
    _signal(pids, signal.SIGKILL)


def _has_stopped(pid: int) -> bool:
    """A signal takes a moment to arrive, and until then other threads go on reading the pipe."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/stat", "rb") as file:
                if file.read().rpartition(b") ")[2][:1] not in b"TtZX":
                    return False
    return True


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def _write_to_stderr(pid: int, text: str) -> None:
    """That is what a user is shown of a kernel or an install that died. Only a pipe is written."""
    with suppress(OSError):
        handle = os.open(f"/proc/{pid}/fd/2", os.O_PATH)
        try:
            if stat.S_ISFIFO(os.fstat(handle).st_mode):
                pipe = os.open(f"/proc/self/fd/{handle}", os.O_WRONLY | os.O_NONBLOCK)
                with open(pipe, "wb", buffering=0) as file:
                    file.write(text.encode())
        finally:
            os.close(handle)
