"""A conversation with a model, in terms that belong to no provider."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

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


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Schema


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON as the model wrote it.
    extra: Any = None  # What the provider wants back with it, such as Gemini's signature.
    thoughts: Sequence[Mapping[str, Any]] = ()  # Anthropic's signed blocks that came before it.


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["user", "assistant", "tool"]
    text: str
    calls: Sequence[ToolCall] = ()  # An assistant's.
    answers: str = ""  # A tool's: the id of the call.


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    max_tokens: int
    system: str = ""
    temperature: float | None = None
    json: bool = False
    schema: Schema | None = None  # Used as far as the provider can enforce it.
    tools: Sequence[Tool] = ()


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    ending: Ending
    reason: str = ""  # The provider's own word for the ending, or its refusal.
    calls: Sequence[ToolCall] = ()
