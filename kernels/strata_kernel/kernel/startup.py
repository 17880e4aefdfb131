"""The steps that make a kernel. Those before `run_kernel` start no thread, so a fork may follow."""

from __future__ import annotations

import asyncio
import atexit
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NoReturn

import zmq
from jupyter_client.connect import write_connection_file
from tornado.ioloop import IOLoop
from traitlets.config import Application, Config

from strata_kernel import system
from strata_kernel.background.client import WriterClient
from strata_kernel.fallback_packages import COMMANDS
from strata_kernel.installed import add_root, importing_without_gc, is_installed
from strata_kernel.kernel.interrupts import StopGuard
from strata_kernel.kernel.iopub import IOPubPublisher, OutputStream, propagate_to_threads
from strata_kernel.kernel.supervisor import SupervisorHandle
from strata_kernel.messages import PORTS, QUEUED_MESSAGES, address, waiting_frames
from strata_kernel.rules import libraries
from strata_kernel.tracing import import_graph

_MAIN_DOCSTRING = "Automatically created module for IPython interactive environment"


def build_kernel(supervisor: SupervisorHandle, directory: str) -> Any:
    """Make the kernel and its shell, which libraries such as pandas look for as they load."""
    gc.disable()  # Nearly all that start-up allocates is long-lived.
    sys.modules["debugpy"] = None  # type: ignore[assignment]  # It is slow to import, and unused.
    from ipykernel.kernelapp import IPKernelApp
    from IPython.core.profiledir import ProfileDir

    from strata_kernel.kernel.loop import KernelSession, StrataKernel

    iopub = IOPubPublisher()
    sys.stdout, sys.stderr = OutputStream(iopub, "stdout"), OutputStream(iopub, "stderr")
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.display_page = True  # There is no pager to show `name?` in.
    config.IPKernelApp.name = "strata"  # Libraries such as tqdm look for this section.
    log = logging.Logger("strata_kernel")  # Outside the tree of loggers that cells configure.
    add_root(profile := os.path.join(directory, "profile"))  # No cell depends on what is there.
    kernel = StrataKernel.instance(
        config=config,
        log=log,
        session=KernelSession(),
        iopub_socket=iopub,
        profile_dir=ProfileDir.create_profile_dir(profile),
        # Without its own `__doc__` and `__spec__`, a cell would get those of `builtins`.
        user_ns=dict(vars(ModuleType("__main__", _MAIN_DOCSTRING))),
    )
    kernel.supervisor = supervisor  # A forked kernel gets its own.
    kernel.stop_guard = StopGuard(lambda: kernel.supervisor)
    # Never started, but `%matplotlib` and many libraries find the kernel through it.
    kernel.app = IPKernelApp.instance(kernel=kernel, shell=kernel.shell, log=log)
    del sys.modules["debugpy"]
    _use_interruptible_debugger()
    _use_pip_command(kernel.shell)
    propagate_to_threads()
    from strata_kernel import displays, tracer  # Imported once for all kernels forked from here.

    import_graph.install()
    displays.store_table = tracer.keep_table
    _make_cwd_importable()
    gc.freeze()
    gc.enable()
    return kernel


def run_kernel(kernel: Any, directory: str, key: str, modules: Iterable[str]) -> NoReturn:
    """Import `modules`, listen on sockets in `directory`, and answer requests until shutdown."""
    signal.signal(signal.SIGINT, lambda *_: None)
    supervisor = kernel.supervisor
    for module in filter(can_preimport, modules):
        supervisor.report(importing=module)
        if not import_quietly(module, kernel.shell, supervisor):
            os._exit(1)  # The server starts another kernel without it.
    supervisor.report(importing=None)
    sockets = _listen(kernel, directory, key.encode())
    from strata_kernel.tracer import Tracer

    kernel.tracer = Tracer(kernel.shell, kernel.iopub.mark)
    if supervisor.writer:
        kernel.writer = WriterClient(supervisor.writer)
    kernel.stop_guard.install()
    supervisor.report(ready=True)
    supervisor.server.close()
    sockets["iopub"].recv()  # Publish nothing before the server has subscribed.
    kernel.iopub.connect(kernel.session, sockets["iopub"], supervisor.pipes)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    serving = loop.create_task(_serve(kernel, [sockets["shell"], sockets["control"]]))
    serving.add_done_callback(lambda _: loop.stop())
    while not serving.done():  # A cell may stop the loop, or exit from a task.
        with suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()
    if error := serving.exception():
        kernel.iopub.connected = False
        sys.__excepthook__(type(error), error, error.__traceback__)
        os._exit(1)
    atexit._run_exitfuncs()  # IPython's hook clears the namespace, which flushes open files.
    os._exit(0)


def _use_interruptible_debugger() -> None:
    """Make `breakpoint()` and `%debug` work over the stdin channel, as ipykernel's app does."""
    import pdb

    from IPython.core import debugger

    debugger.Pdb = pdb.Pdb = debugger.InterruptiblePdb  # type: ignore[misc, assignment]
    pdb.set_trace = debugger.set_trace


def _use_pip_command(shell: Any) -> None:
    """uv's environments have no pip for `%pip` to run, but the overlay has a command for it."""
    has_command = any(os.path.isdir(os.path.join(entry, COMMANDS)) for entry in sys.path)
    if has_command and PathFinder.find_spec("pip") is None:
        shell.register_magic_function(lambda line: shell.system(f"pip {line}"), magic_name="pip")


def _make_cwd_importable() -> None:
    """As in Jupyter: after the standard library, and before installed packages."""
    sites = (i for i, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(sites, len(sys.path)), "")


def _listen(kernel: Any, directory: str, key: bytes) -> dict[str, zmq.Socket[bytes]]:
    kernel.session.key, kernel.session.pid = key, os.getpid()
    kernel.session.session = os.urandom(16).hex()
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    sockets = {name: context.socket(zmq.XPUB if name == "iopub" else zmq.ROUTER) for name in PORTS}
    # A cell that prints faster than the server reads waits, rather than losing or hoarding text.
    sockets["iopub"].setsockopt(zmq.XPUB_NODROP, 1)
    sockets["iopub"].setsockopt(zmq.SNDHWM, QUEUED_MESSAGES)
    os.makedirs(directory, mode=0o700, exist_ok=True)
    for name, socket in sockets.items():
        socket.bind(address(directory, name))
    kernel.stdin_socket = sockets["stdin"]
    system.start_hidden_thread(lambda: zmq.proxy(sockets["hb"], sockets["hb"]))
    ports: dict[str, Any] = {f"{name}_port": port for name, port in PORTS.items()}
    path = Application.instance().connection_file = os.path.join(directory, "connection.json")  # type: ignore[attr-defined]
    write_connection_file(path, ip=f"{directory}/k", key=key, transport=system.TRANSPORT, **ports)
    return sockets


async def _serve(kernel: Any, sockets: list[zmq.Socket[bytes]]) -> None:
    kernel.io_loop = IOLoop.current()
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    arrived = asyncio.Event()

    def on_readable(socket: zmq.Socket[bytes]) -> None:
        socket.get(zmq.EVENTS)  # Resets the descriptor, or the loop would spin while a cell awaits.
        arrived.set()

    for socket in sockets:
        loop.add_reader(socket.fileno(), on_readable, socket)
    while True:
        arrived.clear()
        for socket in sockets:
            while frames := waiting_frames(socket):
                await kernel.handle(socket, frames)
                if kernel.shell.exit_now:
                    return
                if sys.version_info >= (3, 11):
                    while task and task.uncancel():  # Or later cells would see this interrupt.
                        pass
        with suppress(asyncio.CancelledError):  # A cell may cancel every task.
            await arrived.wait()


def can_preimport(module: str) -> bool:
    """Whether a module is installed and not yet imported. Imports nothing."""
    package = module.partition(".")[0]
    if module in sys.modules or package in libraries.NEVER_PREIMPORT:
        return False
    spec = PathFinder.find_spec(package)
    if spec is None:
        return False
    parent = sys.modules.get(module.rpartition(".")[0])
    if parent and not PathFinder.find_spec(module, vars(parent).get("__path__", [])):
        return False  # It is a name in that module, and failing to import it would cost a fork.
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
    return all(map(is_installed, places))


def import_quietly(module: str, shell: Any, supervisor: SupervisorHandle) -> bool:
    """Import a module ahead of its cell. False means that this process is now unfit to run cells.

    A failure, a warning or printed text belongs in the cell that imports the module, and a local
    file that it loads has to be traced.
    """
    before = set(sys.modules)
    _discard_output(supervisor)
    try:
        with shell.builtin_trap, importing_without_gc():
            importlib.import_module(module)
    except BaseException:
        return False
    loaded = (sys.modules.get(name) for name in set(sys.modules) - before)
    return not _discard_output(supervisor) and not any(map(_is_local, loaded))


def _is_local(module: object) -> bool:
    try:
        path = object.__getattribute__(module, "__dict__").get("__file__")  # Loads no lazy module.
    except AttributeError:
        return False
    return isinstance(path, str) and os.path.isabs(path) and not is_installed(path)


def _discard_output(supervisor: SupervisorHandle) -> bool:
    """Discard what has been printed, and say whether there was any."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            stream.flush()
    system.flush_c_streams()
    found = False
    for pipe in supervisor.pipes.values():
        with suppress(BlockingIOError):
            found |= bool(os.read(pipe, system.PIPE_BYTES))
    return found
