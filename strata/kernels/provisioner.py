"""How kernel processes come to be: forked from a warm parent on Linux, and spawned elsewhere."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from strata import system
from strata.environments.environment import Environment
from strata.environments.sandbox import KERNEL_PACKAGE, Command, Sandbox
from strata_kernel.process import KernelDied, KernelProcess

_START_SECONDS = 120


class LaunchSpec(Struct, frozen=True):
    environment: Environment
    cwd: Path
    variables: Mapping[str, str]  # Its `os.environ` at start-up.
    sandbox: Sandbox | None = None
    cwd_inode: int | None = None  # A process stays in a folder that has been replaced.
    reads: Sequence[Path] = ()  # What a sandbox must show of an environment outside it.


class Provisioner(Protocol):
    """Making one starts its first process at once, and needs no event loop."""

    @property
    def usable(self) -> bool: ...

    async def preimport(self, modules: Sequence[str]) -> None:
        """Have later kernels start with these modules imported, where that is harmless."""

    async def launch(self, spare: bool) -> KernelProcess:
        """A process that is listening. Only a spare may take its time. Raises KernelDied."""

    async def close(self) -> None:
        """Launch no more. Kernels already launched live on."""


class SpawnProvisioner:
    usable = True

    def __init__(self, spec: LaunchSpec, overlay: Path | None, modules: Sequence[str] = ()):
        self._spec, self._overlay = spec, overlay
        self._modules = list(modules)
        self._unfit: set[str] = set()
        self._first: _Launcher | None = _Launcher(spec, overlay, modules)

    async def preimport(self, modules: Sequence[str]) -> None:
        self._modules = list(modules)

    async def launch(self, spare: bool) -> KernelProcess:
        while True:
            modules = [name for name in self._modules if spare and name not in self._unfit]
            if self._first and (spare or not self._first.modules):
                launcher, self._first = self._first, None
            else:
                launcher = _Launcher(self._spec, self._overlay, modules)
            process = launcher.watch()
            try:
                await process.started(_START_SECONDS)
            except KernelDied:
                if process.importing is None or process.importing not in launcher.modules:
                    raise
                self._unfit.add(process.importing)
            else:
                return process

    async def close(self) -> None:
        if launcher := self._first:
            self._first = None
            await launcher.watch().kill()


class ForkProvisioner:
    """`strata_kernel.kernel.forkserver` describes the other end."""

    def __init__(self, spec: LaunchSpec, overlay: Path | None, modules: Sequence[str] = ()):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                self._launcher = _Launcher(spec, overlay, (), requests=theirs)
            except KernelDied:
                self._requests.close()
                raise
        self._requests.setblocking(False)
        self._names = itertools.count()
        self._kernels: set[KernelProcess] = set()
        self._asked: list[str] = []
        self._idle = asyncio.Event()  # The parent has imported all that it was asked to.
        self._closed = self._gone = False
        self._ask_for(modules)

    @property
    def usable(self) -> bool:
        self._listen()
        return not self._closed and not self._gone

    async def preimport(self, modules: Sequence[str]) -> None:
        await self._answered()
        new = [module for module in modules if module not in self._asked]
        if new and self.usable:
            self._ask_for(new)
            await self._answered()

    async def launch(self, spare: bool) -> KernelProcess:
        parent = self._launcher.watch()
        lifeline, theirs = socket.socketpair()
        directory = self._launcher.directory / str(next(self._names))
        process = KernelProcess(lifeline, directory, _new_key())
        self._kernels.add(process)
        process.on_death(lambda: self._forget(process))
        with theirs, suppress(OSError):  # If the parent has gone, so does the lifeline.
            order = json.dumps({"directory": str(directory), "key": process.key, "spare": spare})
            socket.send_fds(self._requests, [order.encode()], [theirs.fileno()])
        try:
            await process.started(_START_SECONDS)
        except KernelDied:
            if not self.usable and not self._closed and await parent.ended(1):
                raise KernelDied(parent.death) from None  # It knows the reason.
            raise
        return process

    async def close(self) -> None:
        if not self._closed:
            asyncio.get_running_loop().remove_reader(self._requests)
        self._closed = True
        self._requests.close()
        self._idle.set()
        if not self._kernels:
            await self._launcher.watch().kill()

    def _forget(self, process: KernelProcess) -> None:
        self._kernels.discard(process)
        if self._closed and not self._kernels:
            self._launcher.watch().abandon()

    def _ask_for(self, modules: Sequence[str]) -> None:
        self._asked += modules
        with suppress(OSError):
            self._requests.send(json.dumps({"modules": list(modules)}).encode())
            self._idle.clear()

    async def _answered(self) -> None:
        self._listen()
        await self._idle.wait()

    def _listen(self) -> None:
        """Take the parent's answers from now on. There may have been no loop at first."""
        if not (self._closed or self._gone):
            asyncio.get_running_loop().add_reader(self._requests, self._read)
            self._read()

    def _read(self) -> None:
        try:
            self._gone = not self._requests.recv(64)
        except BlockingIOError:
            return
        except OSError:
            self._gone = True
        if self._gone:
            asyncio.get_running_loop().remove_reader(self._requests)
        self._idle.set()


class _Launcher:
    """One run of `strata_kernel.launcher`, with a private folder for its sockets."""

    def __init__(
        self,
        spec: LaunchSpec,
        overlay: Path | None,
        modules: Sequence[str],
        requests: socket.socket | None = None,
    ) -> None:
        self.directory = system.make_socket_folder()
        self.modules = list(modules)
        self._key = _new_key()
        self._process: KernelProcess | None = None
        self._lifeline, theirs = socket.socketpair()
        order: dict[str, Any] = {
            "directory": str(self.directory),
            "key": self._key,
            "modules": self.modules,
            "requests": requests and requests.fileno(),
            "unset": [] if spec.variables.get("PYTHONHASHSEED") else ["PYTHONHASHSEED"],
        }
        with theirs:
            descriptors = [each.fileno() for each in (theirs, requests) if each]
            try:
                command = self._command(spec, overlay, descriptors)
                start_guarded(command, spec.sandbox, theirs, self.directory)
            except (OSError, ValueError) as error:
                self._lifeline.close()
                shutil.rmtree(self.directory, ignore_errors=True)
                raise KernelDied(f"The kernel could not start: {error}") from error
            self._lifeline.sendall(json.dumps(order).encode() + b"\n")

    def watch(self) -> KernelProcess:
        self._process = self._process or KernelProcess(self._lifeline, self.directory, self._key)
        return self._process

    def _command(self, spec: LaunchSpec, overlay: Path | None, descriptors: list[int]) -> Command:
        python = spec.environment.python
        variables = {**(spec.sandbox.variables if spec.sandbox else {}), **spec.variables}
        # Sets of strings then keep one order, so a rerun prints and stores what the last run did.
        variables["PYTHONHASHSEED"] = variables.get("PYTHONHASHSEED") or "0"
        variables["PATH"] = f"{python.parent}{os.pathsep}{variables.get('PATH', os.defpath)}"
        if (python.parent.parent / "pyvenv.cfg").exists():
            variables["VIRTUAL_ENV"] = str(python.parent.parent)
        arguments = map(
            str, [python, KERNEL_PACKAGE / "launcher.py", overlay or "", descriptors[0]]
        )
        reads = [*filter(None, [overlay]), *spec.reads]
        return Command([*arguments], spec.cwd, variables, descriptors, reads, [self.directory])


def start_guarded(
    command: Command, sandbox: Sandbox | None, lifeline: socket.socket, directory: Path
) -> None:
    """Start a process that makes itself a reaper. The caller closes its end, `lifeline`."""
    with command.options(sandbox) as options:
        child = subprocess.Popen(
            **options, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
    threading.Thread(target=_bury, args=(child, lifeline.dup(), directory), daemon=True).start()


def _bury(child: subprocess.Popen[bytes], epitaph: socket.socket, directory: Path) -> None:
    """Reap the launcher, and report for it if it failed before it had a reaper."""
    with epitaph, suppress(OSError):
        _, errors = child.communicate()
        shutil.rmtree(directory, ignore_errors=True)
        report = {"exit": child.returncode, "output": errors[-4000:].decode(errors="replace")}
        if child.returncode:
            epitaph.sendall(json.dumps(report).encode() + b"\n")


def _new_key() -> str:
    return os.urandom(24).hex()
