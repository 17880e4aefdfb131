"""The conversation twice over: as people see it, and as the model is sent it."""

from __future__ import annotations

from collections import deque
from itertools import count
from typing import Any

from strata.ai.chat import Message
from strata.notebook import ws_payloads as payloads
from strata.notebook.protocol.base import WireModel
from strata.notebook.ws_payloads import AssistantEntry
from strata.session.events import Broadcast
from strata.session.session import Session

_MOST_ENTRIES = 500
_MOST_CHARACTERS = 300_000  # About 100,000 tokens.
_FORGOTTEN = '{"note": "This old result was dropped to save room. Call the tool again for it."}'


class Transcript:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._ids = count(1)
        self.entries: deque[AssistantEntry] = deque(maxlen=_MOST_ENTRIES)
        self.messages: list[Message] = []

    def add(self, kind: Any, text: str, **fields: Any) -> AssistantEntry:
        self.entries.append(entry := AssistantEntry(id=next(self._ids), kind=kind, text=text))
        self.change(entry, **fields)
        return entry

    def change(self, entry: AssistantEntry, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(entry, name, value)
        self.tell(payloads.AssistantEntryPayload(entry=entry))

    def extend(self, entry: AssistantEntry, text: str) -> None:
        entry.text += text
        self.tell(payloads.AssistantDeltaPayload(entry_id=entry.id, text=text))

    def tell(self, payload: WireModel) -> None:
        """It holds what `evaluate` gave, which a reader has no other way to see."""
        self._session.events.emit(Broadcast(payload, needs_execute_scope=True))

    def clear(self) -> None:
        self.entries.clear()
        self.messages.clear()

    def trimmed(self) -> list[Message]:
        """Old tool results go first, and then whole exchanges, so that calls keep their answers."""
        messages = self.messages
        excess = sum(map(_size, messages)) - _MOST_CHARACTERS
        for index, message in enumerate(messages[:-1]):
            if excess > 0 and message.role == "tool" and len(message.text) > len(_FORGOTTEN):
                messages[index] = Message("tool", _FORGOTTEN, answers=message.answers)
                excess -= len(message.text) - len(_FORGOTTEN)
        while excess > 0 and (
            starts := [i for i, m in enumerate(messages) if i and m.role == "user"]
        ):
            excess -= sum(map(_size, messages[: starts[0]]))
            del messages[: starts[0]]
        return list(messages)


def _size(message: Message) -> int:
    return len(message.text) + sum(len(each.arguments) for each in message.calls)
