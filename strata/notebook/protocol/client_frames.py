"""The payloads of the WebSocket frames that a client sends."""

from typing import Any, Literal

from pydantic import Field

from strata.notebook.protocol.base import Author, Package, Source, WireRequest


class EmptyPayload(WireRequest):
    pass


class CellPayload(WireRequest):
    cell_id: str


class CellFocusPayload(WireRequest):
    cell_id: str | None = None
    author: Author | None = None


class CellSourceUpdatePayload(CellPayload):
    source: Source
    author: Author | None = None
    force: bool = False
    base_hash: str | None = None


class VariantSetActivePayload(WireRequest):
    group: str
    name: str


class VariantAddPayload(WireRequest):
    group: str
    author: Author | None = None


class CellExecuteCascadePayload(CellPayload):
    plan_id: str


class RunAllPayload(WireRequest):
    continue_on_error: bool = True


class CellRunTestsPayload(CellPayload):
    test_source: Source


class InspectEvalPayload(CellPayload):
    expr: Source


class DependencyPayload(WireRequest):
    package: Package


class WidgetUpdatePayload(CellPayload):
    values: dict[str, Any]


class CodeQueryPayload(CellPayload):
    """A request for completions or a signature. `cursor_pos` counts code points."""

    request_id: str | int
    code: Source
    cursor_pos: int


class InputReplyPayload(CellPayload):
    value: Source


class CommSendPayload(WireRequest):
    """A Jupyter comm message for the kernel. `buffers` are base64."""

    msg_type: Literal["comm_open", "comm_msg", "comm_close"]
    content: dict[str, Any]
    metadata: dict[str, Any] = {}
    buffers: list[str] = []


class AssistantAskPayload(WireRequest):
    """A question for the assistant. `cell_id` is the cell that the user is on."""

    text: str = Field(pattern=r"\S", max_length=100_000)
    cell_id: str | None = Field(default=None, max_length=500)


class AssistantDecidePayload(WireRequest):
    entry_id: int
    approved: bool
