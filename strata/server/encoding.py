"""Models as bytes on the wire."""

from __future__ import annotations

import json
import struct
import time
from functools import cache, lru_cache

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from strata.notebook.protocol import MessageType
from strata.notebook.protocol.cells import ConsoleSpan, Display, DisplaySpan
from strata.notebook.ws_payloads import CLIENT_PAYLOADS, SERVER_PAYLOADS

_TYPE_OF: dict[type, bytes] = {model: kind.encode() for kind, model in SERVER_PAYLOADS.items()}
_FINAL_TEXT = 0x81
_OF_EVERY_RUN = (
    *(MessageType.CELL_SOURCE_UPDATE, MessageType.CELL_EXECUTE, MessageType.NOTEBOOK_RUN_ALL),
    *(MessageType.DAG_UPDATE, MessageType.RUN_STARTED, MessageType.RUN_FINISHED),
    *(MessageType.CELL_STATUS, MessageType.CELL_OUTPUT, MessageType.CELL_DISPLAY),
)


def to_json(model: BaseModel) -> bytes:
    try:
        return model.__pydantic_serializer__.to_json(model)
    except PydanticSerializationError:
        # A cell can print half of a surrogate pair, which only an escape can carry.
        return json.dumps(model.model_dump(), default=to_jsonable_python).encode()


@cache
def rehearse() -> None:
    """Build the models that the first run would otherwise wait for."""
    for kind in _OF_EVERY_RUN:
        (CLIENT_PAYLOADS.get(kind) or SERVER_PAYLOADS[kind]).model_rebuild()
    for model in (Display, DisplaySpan, ConsoleSpan):
        model.model_rebuild()


@lru_cache(maxsize=1)
def _iso(second: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second)).encode()


def encode_frame(payload: BaseModel, seq: int) -> bytes:
    """A whole WebSocket text frame (RFC 6455, 5.2), whose `type` follows from the payload's.

    Tornado would build it again for each socket, and write each with its own task and system call.
    """
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    parts = (_TYPE_OF[type(payload)], seq, _iso(second), millisecond, to_json(payload))
    text = b'{"type":"%b","seq":%d,"ts":"%b.%03dZ","payload":%b}' % parts
    if len(text) < 126:
        return struct.pack("BB", _FINAL_TEXT, len(text)) + text
    if len(text) < 2**16:
        return struct.pack("!BBH", _FINAL_TEXT, 126, len(text)) + text
    return struct.pack("!BBQ", _FINAL_TEXT, 127, len(text)) + text
