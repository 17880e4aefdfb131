"""Jupyter messages as both ends of our sockets write and read them."""

from __future__ import annotations

import hmac
import json
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import DELIM, Session

from strata_kernel import system

Message = dict[str, Any]

NUMBER = "strata_request"
"""A header field that numbers a request, so that an interrupt can name it.

A kernel that understands it publishes no status or input for that request, and puts `PUBLISHED`
in the reply's metadata instead. That makes two messages for a silent cell, rather than five.
"""
PUBLISHED = "strata_published"
"""How many iopub messages a numbered request had caused by the time of its reply."""
STORING = "strata_storing"
"""An iopub message: the interrupted cell has ended, and the kernel is storing what it had made."""

QUEUED_MESSAGES = 64  # On either end of iopub. A cell waits while both queues are full.
PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}

_MORE, _NOW, _EVENTS, _READABLE = (
    flag.value for flag in (zmq.SNDMORE, zmq.NOBLOCK, zmq.EVENTS, zmq.POLLIN)
)
_Socket: Any = zmq.backend.Socket  # Without the Python wrappers, which cost more than the calls.
_now = datetime.now  # The tracer watches later lookups of it, by walking the stack.
_encode = json.JSONEncoder(default=json_default).encode
_encode_strictly = json.JSONEncoder(
    default=json_default, ensure_ascii=False, allow_nan=False
).encode


def address(directory: str, channel: str) -> str:
    """Where a kernel listens, as a connection file with `ip` set to `directory/k` spells it."""
    return f"{system.TRANSPORT}://{directory}/k-{PORTS[channel]}"


def connect(context: zmq.Context[Any], directory: Path, channel: str, identity: bytes) -> Any:
    """A client's socket to one channel of the kernel that listens in `directory`."""
    socket = context.socket(zmq.SUB if channel == "iopub" else zmq.DEALER)
    socket.linger, socket.reconnect_ivl = 0, -1
    if channel == "iopub":
        socket.rcvhwm = QUEUED_MESSAGES
        socket.subscribe(b"")
    else:
        socket.sndhwm = 0  # Sending must never block the event loop.
        socket.identity = identity  # The kernel routes an input request to the shell socket's.
    socket.connect(address(str(directory), channel))
    return socket


def pack(value: Any) -> bytes:
    return _encode(value).encode()


def pack_content(value: Any) -> bytes:
    """Pack a message's content as strict JSON: clients reject NaN and lone surrogates."""
    try:
        text = _encode_strictly(value)
    except (TypeError, ValueError):
        text = _encode_strictly(json_clean(value))
    return text.encode(errors="replace")


def _unpack(part: bytes) -> Any:
    return {} if part == b"{}" else json.loads(part.decode(errors="replace"))


def send_frames(socket: zmq.Socket[bytes], frames: Sequence[Any], wait: bool = True) -> None:
    flags = 0 if wait else _NOW
    for frame in frames[:-1]:
        _Socket.send(socket, frame, flags | _MORE)
    _Socket.send(socket, frames[-1], flags)


def waiting_frames(socket: zmq.Socket[bytes]) -> list[bytes] | None:
    """The next message's frames, if one has arrived."""
    if not _Socket.get(socket, _EVENTS) & _READABLE:
        return None
    try:
        frames = [_Socket.recv(socket, _NOW, False)]
    except zmq.Again:  # Its sender has just died.
        return None
    while frames[-1].more:
        frames.append(_Socket.recv(socket, _NOW, False))
    return [frame.bytes for frame in frames]


class LeanSession(Session):
    """A session that leaves dates as text and keeps no history of signatures.

    Parsing dates was most of the cost of a message, and trimming that history draws on the
    `random` module's generator, which belongs to the user.
    """

    def msg_header(self, msg_type: str) -> Message:
        return {
            "msg_id": self.msg_id,
            "msg_type": msg_type,
            "username": "strata",
            "session": self.session,
            "date": _now(timezone.utc).isoformat(),
            "version": "5.3",
        }

    def frames(
        self, header: Message, parent: bytes, metadata: Message | None, content: bytes
    ) -> list[bytes]:
        """Sign a message whose parent header and content are already packed."""
        parts = [pack(header), parent, pack(metadata) if metadata else b"{}", content]
        return [DELIM, self.sign(parts), *parts]

    def deserialize(self, msg_list: Any, content: bool = True, copy: bool = True) -> Message:
        """Read the frames that follow the delimiter. Raises ValueError unless they are ours."""
        if len(msg_list) < 5 or not hmac.compare_digest(msg_list[0], self.sign(msg_list[1:5])):
            raise ValueError("The message is not signed with this session's key.")
        header, parent, metadata, body = map(_unpack, msg_list[1:5])
        return {
            "header": header,
            "msg_id": header["msg_id"],
            "msg_type": header["msg_type"],
            "parent_header": parent,
            "metadata": metadata,
            "content": body,
            "buffers": msg_list[5:],
        }
