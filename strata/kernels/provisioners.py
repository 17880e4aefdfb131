"""Starting a kernel's process: forked from a fork server on Linux, or else spawned."""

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
from typing import Any

from msgspec import Struct

from strata import system
from strata.environments.environment import Environment
from strata.environments.overlay import replaced_modules
from strata.environments.sandbox import KERNEL_PACKAGE, Command, Sandbox
from strata_kernel.fallback_packages import COMMANDS
from strata_kernel.process import KernelDied, KernelProcess

_START_SECONDS = 120


class LaunchSpec(Struct, frozen=True):
    """The settings that one of Strata's own kernels starts with. A change needs a new pool."""

    environment: Environment
    cwd: Path
    variables: Mapping[str, str]  # Its `os.environ` at start-up.
    sandbox: Sandbox | None = None
    cwd_inode: int | None = None  # Tells a replaced folder from the one that kernels are in.
    reads: Sequence[Path] = ()  # An environment's folders, for the sandbox to show.


class SpawnProvisioner:
    """A provisioner that starts a new interpreter for each kernel."""

    usable, is_warm = True, False

    def __init__(self, spec: LaunchSpec, overlay: Path | None, modules: Sequence[str] = ()):
        self._spec, self._overlay = spec, overlay
        self._modules = list(modules)
        self._crashing: set[str] = set()  # Modules whose import has killed a kernel.
        self._first: _Launcher | None = _Launcher(spec, overlay, modules)

    async def preimport(self, modules: Sequence[str]) -> None:
        self._modules = list(modules)

    def resume_imports(self) -> None:
        """Each spare does its own, and never pauses."""

    async def launch(self, spare: bool) -> KernelProcess:
        while True:
            modules = [name for name in self._modules if spare and name not in self._crashing]
            if self._first and (spare or not self._first.modules):
                launcher, self._first = self._first, None
            else:
                launcher = _Launcher(self._spec, self._overlay, modules)
            process = launcher.process()
            try:
                await process.started(_START_SECONDS)
            except KernelDied:
                if process.importing is None or process.importing not in launcher.modules:
                    raise
                self._crashing.add(process.importing)
            else:
                return process

    async def close(self) -> None:
        if launcher := self._first:
            self._first = None
            await launcher.process().kill()


class ForkProvisioner:
    """A provisioner that asks `strata_kernel.kernel.forkserver` to fork each kernel."""

    def __init__(self, spec: LaunchSpec, overlay: Path | None, modules: Sequence[str] = ()):
        self._requests, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with child_end:
            try:
                self._launcher = _Launcher(spec, overlay, (), requests=child_end)
            except KernelDied:
                self._requests.close()
                raise
        self._requests.setblocking(False)
        self._numbers = itertools.count()
        self._kernels: set[KernelProcess] = set()
        self._requested_modules: list[str] = []
        self._idle = asyncio.Event()  # The fork server has imported all those modules.
        self._closed = self._exited = self._may_be_paused = False
        self._request_imports(modules)

    @property
    def usable(self) -> bool:
        self._listen()
        return not self._closed and not self._exited

    @property
    def is_warm(self) -> bool:
        return self.usable and self._idle.is_set()

    async def preimport(self, modules: Sequence[str]) -> None:
        await self._wait_until_idle()
        new = [module for module in modules if module not in self._requested_modules]
        if new and self.usable:
            self._request_imports(new)
            await self._wait_until_idle()

    def resume_imports(self) -> None:
        if self._may_be_paused:
            self._may_be_paused = False
            with suppress(OSError):
                self._requests.send(b"{}")

    async def launch(self, spare: bool) -> KernelProcess:
        self._may_be_paused = not (spare or self._idle.is_set())
        server = self._launcher.process()
        lifeline, child_end = socket.socketpair()
        directory = self._launcher.directory / str(next(self._numbers))
        process = KernelProcess(lifeline, directory, _new_key())
        self._kernels.add(process)
        process.on_death(lambda: self._forget(process))
        with child_end, suppress(OSError):  # With no fork server, the lifeline just closes.
            request = json.dumps({"directory": str(directory), "key": process.key, "spare": spare})
            socket.send_fds(self._requests, [request.encode()], [child_end.fileno()])
        try:
            await process.started(_START_SECONDS)
        except KernelDied:
            if not self.usable and not self._closed and await server.ended(1):
                raise KernelDied(server.death) from None  # The fork server's exit says why.
            raise
        return process

    async def close(self) -> None:
        if not self._closed:
            asyncio.get_running_loop().remove_reader(self._requests)
        self._closed = True
        self._requests.close()
        self._idle.set()
        if not self._kernels:
            await self._launcher.process().kill()

    def _forget(self, process: KernelProcess) -> None:
        self._kernels.discard(process)
        if self._closed and not self._kernels:
            self._launcher.process().request_shutdown()

    def _request_imports(self, modules: Sequence[str]) -> None:
        self._requested_modules += modules
        with suppress(OSError):
            self._requests.send(json.dumps({"modules": list(modules)}).encode())
            self._idle.clear()

    async def _wait_until_idle(self) -> None:
        self._listen()
        await self._idle.wait()

    def _listen(self) -> None:
        """Read the fork server's answers from now on. `__init__` may have had no event loop."""
        if not (self._closed or self._exited):
            asyncio.get_running_loop().add_reader(self._requests, self._read)
            self._read()

    def _read(self) -> None:
        try:
            self._exited = not self._requests.recv(64)
        except BlockingIOError:
            return
        except OSError:
            self._exited = True
        if self._exited:
            asyncio.get_running_loop().remove_reader(self._requests)
        self._idle.set()


Provisioner = SpawnProvisioner | ForkProvisioner
"""A way to start kernels. Its constructor starts the first process, and needs no event loop.

`preimport` has later kernels start with modules imported, where that is harmless. `launch` returns
a listening process or raises KernelDied, and only a spare waits for those imports. Any other kernel
may pause them for a few seconds, or until `resume_imports`. Launched kernels outlive `close`.
"""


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
        self._lifeline, child_end = socket.socketpair()
        settings: dict[str, Any] = {
            "directory": str(self.directory),
            "key": self._key,
            "modules": self.modules,
            "from_overlay": replaced_modules(spec.environment),
            "linked_sites": spec.environment.linked_sites,
            "requests": requests and requests.fileno(),
            "unset": [] if spec.variables.get("PYTHONHASHSEED") else ["PYTHONHASHSEED"],
        }
        with child_end:
            descriptors = [each.fileno() for each in (child_end, requests) if each]
            try:
                command = self._command(spec, overlay, descriptors)
                start_supervised(command, spec.sandbox, child_end, self.directory)
            except (OSError, ValueError) as error:
                self._lifeline.close()
                shutil.rmtree(self.directory, ignore_errors=True)
                raise KernelDied(f"The kernel could not start: {error}") from error
            self._lifeline.sendall(json.dumps(settings).encode() + b"\n")

    def process(self) -> KernelProcess:
        """Made on first use, since it needs an event loop."""
        self._process = self._process or KernelProcess(self._lifeline, self.directory, self._key)
        return self._process

    def _command(self, spec: LaunchSpec, overlay: Path | None, descriptors: list[int]) -> Command:
        python = spec.environment.python
        variables = {**(spec.sandbox.variables if spec.sandbox else {}), **spec.variables}
        # Sets of strings then keep one order, so a rerun prints and stores what the last run did.
        variables["PYTHONHASHSEED"] = variables.get("PYTHONHASHSEED") or "0"
        # Without the overlay's `pip`, another environment's would be found.
        commands = [str(python.parent), *([str(overlay / COMMANDS)] if overlay else [])]
        variables["PATH"] = os.pathsep.join([*commands, variables.get("PATH", os.defpath)])
        variables.pop("VIRTUAL_ENV", None)  # uv would install there, and not where cells run.
        if ((prefix := python.parent.parent) / "pyvenv.cfg").exists():
            variables["VIRTUAL_ENV"] = str(prefix)
        elif (prefix / "conda-meta").exists():
            variables["CONDA_PREFIX"] = str(prefix)
        launcher = KERNEL_PACKAGE / "launcher.py"
        arguments = [str(python), str(launcher), str(overlay or ""), str(descriptors[0])]
        reads = [overlay, *spec.reads] if overlay else spec.reads
        return Command(arguments, spec.cwd, variables, descriptors, reads, [self.directory])


def start_supervised(
    command: Command, sandbox: Sandbox | None, lifeline: socket.socket, directory: Path
) -> None:
    """Start a process that becomes a supervisor. The caller closes `lifeline`, the child's end."""
    with command.options(sandbox) as options:
        child = subprocess.Popen(
            **options, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
    threading.Thread(target=_reap, args=(child, lifeline.dup(), directory), daemon=True).start()


def _reap(child: subprocess.Popen[bytes], lifeline: socket.socket, directory: Path) -> None:
    """Wait for the child, and report its exit if it failed before it had a supervisor."""
    with lifeline, suppress(OSError):
        _, errors = child.communicate()
        shutil.rmtree(directory, ignore_errors=True)
        report = {"exit": child.returncode, "output": errors[-4000:].decode(errors="replace")}
        if child.returncode:
            lifeline.sendall(json.dumps(report).encode() + b"\n")


def _new_key() -> str:
    return os.urandom(24).hex()
