"""A conversation with a model, in terms that belong to no provider."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

Schema = Mapping[str, Any]
OnText = Callable[[str], None]
Ending = Literal["done", "tools", "cut_off", "refused", "off_schema", "broken"]


class ModelError(Exception):
    """The message names the cause and the fix, and never holds a key."""


class RequestRejected(ModelError):
    """The provider found fault with the request itself. `detail` is what it said."""

    def __init__(self, message: str, detail: str) -> None:
        super().__init__(message)
        self.detail = detail


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: Schema


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON as the model wrote it.
    extra: Any = None  # What the provider wants back with it, such as Gemini's signature.
    thoughts: Sequence[Mapping[str, Any]] = ()  # Anthropic's signed blocks that came before it.


class Message(Struct, frozen=True):
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: Sequence[ToolCall] = ()  # An assistant's.
    answers: str = ""  # A tool's: the id of the call.


class Chat(Struct, frozen=True):
    messages: Sequence[Message]
    max_tokens: int
    system: str = ""
    temperature: float | None = None
    json: bool = False
    schema: Schema | None = None  # Used as far as the provider can enforce it.
    tools: Sequence[ToolSpec] = ()


class ChatReply(Struct, frozen=True):
    text: str
    ending: Ending
    reason: str = ""  # The provider's own word for the ending, or its refusal.
    calls: Sequence[ToolCall] = ()
