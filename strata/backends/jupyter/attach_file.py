"""Attaching to a running kernel through its connection file."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from jupyter_core.paths import jupyter_runtime_dir

from strata.backends.jupyter.client import (
    ATTACH_SECONDS,
    AttachedConnection,
    JupyterKernel,
    address_of,
    open_channel,
    open_socket,
)
from strata.kernels.client import Handler, KernelChannel
from strata_kernel.messages import LeanSession
from strata_kernel.process import KernelDied

_CHANNELS = ("shell", "iopub", "stdin", "control")
_LARGEST_FILE = 1 << 16


async def attach_by_file(name: str, folder: Path) -> JupyterKernel:
    """A relative name is looked for in `folder`, then among Jupyter's. Raises KernelDied."""
    try:
        paths = [base / Path(name).expanduser() for base in (folder, Path(jupyter_runtime_dir()))]
        path = next((each for each in paths if each.is_file()), None)
        if path is None:
            raise KernelDied(f"There is no connection file {name!r}. Has its kernel ended?")
        with path.open("rb") as file:
            info = json.loads(file.read(_LARGEST_FILE))
        connection = _FileConnection(path, info)
    except KeyError as error:
        raise KernelDied(f"{name} is no connection file: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, zmq.ZMQError) as error:
        raise KernelDied(f"{name} is no connection file: {error}.") from None
    message = f"The kernel of {name} does not answer. It is busy, or the file has an old key."
    return await JupyterKernel.wait_for_ready(connection, ATTACH_SECONDS, message)


class _FileConnection(AttachedConnection):
    """ZeroMQ sockets to a running kernel. The control socket shows when the kernel has gone."""

    def __init__(self, path: Path, info: dict[str, Any]) -> None:
        super().__init__(path.parent, info["key"])
        if info.get("signature_scheme", "hmac-sha256") != "hmac-sha256":
            raise ValueError("its signature_scheme is not hmac-sha256")
        if info["ip"] in ("0.0.0.0", "*"):
            info["ip"] = "127.0.0.1"
        addresses = {name: address_of(info, name) for name in _CHANNELS}  # Each must be there.
        self._info, self._session = info, LeanSession(key=self.key.encode())
        self._control = open_socket(info, "control", self._session.bsession)
        events = self._control.get_monitor_socket(zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED)
        self._events = zmq.asyncio.Socket.from_socket(events)
        self._watching: asyncio.Future[Any] | None = None
        try:
            self._control.connect(addresses["control"])
        except zmq.ZMQError:
            self._close_sockets()
            raise
        gone = f"The kernel of {path.name} has ended, or cannot be reached."
        self._watching = asyncio.ensure_future(self._events.recv_multipart())
        self._watching.add_done_callback(lambda _: self._disconnect(gone))

    def open(self, channel: str, session: LeanSession, handler: Handler) -> KernelChannel:
        return open_channel(self._info, channel, session, handler)

    def interrupt(self, request: int) -> None:
        self._session.send(self._control, "interrupt_request", {})

    def _close_sockets(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._control.disable_monitor()
        self._events.close(0)
        self._control.close()
