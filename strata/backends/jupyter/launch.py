"""Starting a kernelspec through jupyter_client, under a reaper and in the session's sandbox."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import zmq.asyncio
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_client.provisioning import LocalProvisioner

from strata import system
from strata.backends.jupyter.client import Handle, JupyterKernel, KernelConnection, open_channel
from strata.environments.sandbox import KERNEL_PACKAGE, Command, Sandbox, runtime_folders
from strata.kernels.client import Channel
from strata.kernels.provisioner import start_guarded
from strata.kernels.specs import InstalledKernelspec
from strata_kernel.messages import LeanSession
from strata_kernel.process import KernelDied, KernelProcess

_START_SECONDS = 120
_SHUTDOWN_SECONDS = 1
_LAST_WORDS_BYTES = 4000
# Socket files are private, but some kernels cannot use them. A sandbox shares the network, where
# any tenant could listen to a port, so there they must.
_KNOWN_TO_TAKE_FILES = ("r", "bash")
_SETTINGS = {"r": (Path("/etc/R"),), "bash": (Path("/etc/bash.bashrc"),)}


async def start_kernel(
    spec: InstalledKernelspec, cwd: Path, variables: Mapping[str, str], sandbox: Sandbox | None
) -> JupyterKernel:
    """Raises KernelDied."""
    directory = system.make_socket_folder()
    manager = AsyncKernelManager(kernel_name=spec.name, cache_ports=False, autorestart=False)
    manager.context = zmq.asyncio.Context.instance()
    manager.connection_file = str(directory / "connection.json")
    if sandbox or spec.language in _KNOWN_TO_TAKE_FILES:
        manager.transport, manager.ip = system.PRIVATE_TRANSPORT, str(directory / "k")
    try:
        found = manager._kernel_spec = _as_jupyter_has_it(spec)
        provisioner = manager.provisioner = _Guarded(kernel_spec=found, parent=manager)
        provisioner.setting = spec, directory, sandbox
        basics = sandbox.variables if sandbox else {"LANG": "C.UTF-8"}
        await manager.start_kernel(cwd=str(cwd), env={**basics, **variables})
    except BaseException as error:
        if connection := getattr(manager.provisioner, "connection", None):
            connection.abandon()
        shutil.rmtree(directory, ignore_errors=True)
        manager._close_control_socket()
        if isinstance(error, OSError | ValueError):
            raise KernelDied(f"The kernel {spec.name} could not start: {error}") from error
        raise
    silence = f"The kernel {spec.name} did not answer within {_START_SECONDS} seconds."
    assert provisioner.connection is not None
    return await JupyterKernel.wait_for_ready(provisioner.connection, _START_SECONDS, silence)


def _as_jupyter_has_it(spec: InstalledKernelspec) -> KernelSpec:
    """With the fields that we read, as jupyter_client would refuse a file with a BOM."""
    return KernelSpec(
        resource_dir=str(spec.folder),
        argv=list(spec.argv),
        env=dict(spec.env),
        language=spec.language,
        interrupt_mode="message" if spec.interrupts_by_message else "signal",
    )


class KernelspecProcess(KernelProcess, KernelConnection):
    """`strata_kernel.guard` is at the other end of its lifeline."""

    def __init__(self, lifeline: socket.socket, directory: Path, log: int, manager: Any) -> None:
        super().__init__(lifeline, directory, manager.session.key.decode())
        # The kernel may be a tenant's, so its folder is reached by this and never by name.
        self.folder_descriptor = os.open(directory, system.FOLDER)
        self._log, self._manager = log, manager
        self._info = manager.get_connection_info()
        self._interrupting: asyncio.Future[None] | None = None

    def open(self, channel: str, session: LeanSession, handle: Handle) -> Channel:
        return open_channel(self._info, channel, session, handle)

    def interrupt(self, request: int) -> None:
        self._interrupting = asyncio.ensure_future(self._manager.interrupt_kernel())

    def signal_interrupt(self) -> None:
        KernelProcess.interrupt(self, 0)

    async def take_leave(self) -> None:
        await self._manager.request_shutdown()
        await self.ended(_SHUTDOWN_SECONDS)

    def _died(self, how: str) -> None:
        start = max(os.fstat(self._log).st_size - _LAST_WORDS_BYTES, 0)
        words = system.read_at(self._log, _LAST_WORDS_BYTES, start).decode(errors="replace")
        os.close(self._log)
        os.close(self.folder_descriptor)
        self.folder_descriptor = -1
        self._manager._close_control_socket()
        super()._died(f"{how}\n{words}".strip())


class _Guarded(LocalProvisioner):
    setting: tuple[InstalledKernelspec, Path, Sandbox | None]
    connection: KernelspecProcess | None = None

    @property
    def has_process(self) -> bool:
        return self.connection is not None

    async def launch_kernel(self, cmd: list[str], **options: Any) -> Any:
        spec, directory, sandbox = self.setting
        lifeline, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as log:
            descriptors = [theirs.fileno(), log.fileno()]
            guard = [
                sys.executable,
                "-I",
                "-S",
                KERNEL_PACKAGE / "guard.py",
                directory,
                *descriptors,
            ]
            reads = [spec.folder, *_SETTINGS.get(spec.language, ()), *_home_of(cmd[0])]
            arguments, cwd = [*map(str, guard), *cmd], Path(options["cwd"])
            if sandbox:
                with suppress(OSError):  # A harness user must be able to read it.
                    os.chmod(directory / "connection.json", 0o644)
            self.connection = KernelspecProcess(
                lifeline, directory, os.dup(log.fileno()), self.parent
            )
            command = Command(arguments, cwd, options["env"], descriptors, reads, [directory])
            start_guarded(command, sandbox, theirs, directory)
        return self.connection_info

    async def send_signal(self, signum: int) -> None:
        """The manager sends none but the interrupt, as the reaper does the killing."""
        if self.connection:
            self.connection.signal_interrupt()


def _home_of(program: str) -> list[Path]:
    """The environment that a program is in. Not any prefix: ~/.local also holds a user's data."""
    prefix = Path(program).parent.parent
    is_environment = any((prefix / mark).exists() for mark in ("conda-meta", "pyvenv.cfg"))
    if not prefix.is_absolute():
        return []
    return runtime_folders(prefix) if is_environment else [Path(program)]
