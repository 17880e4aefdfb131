"""The assistant's conversation, and one turn of it."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping
from functools import cache
from itertools import count
from typing import Any

from msgspec.structs import replace

from strata.ai import chat
from strata.ai.chat import Chat, ChatReply, Message, ModelError, ToolCall
from strata.ai.client import converse
from strata.ai.endpoints import Endpoint
from strata.notebook import ws_payloads as payloads
from strata.notebook.protocol.base import WireModel
from strata.notebook.ws_payloads import AssistantEntry
from strata.server.assistant.consent import Consent
from strata.server.errors import EXPECTED, HttpError
from strata.server.routing import RouteRequest
from strata.server.tools import GUIDE, TOOLS
from strata.server.tools.reading import overview
from strata.server.tools.tool import NotebookTool, ToolContext, ToolResult, refusal
from strata.session.events import Broadcast
from strata.session.session import Session

_MAX_ENTRIES = 500
_MAX_CHARACTERS = 300_000  # About 100,000 tokens.
_DROPPED_RESULT = (
    '{"note": "This old result was dropped to save room. Call the tool again for it."}'
)
MAX_STEPS = 40

_ROLE = """\
You are the assistant in a Strata notebook. Do what the user asks with the tools, check your work \
by running it, and answer briefly in Markdown. Some steps wait for the user's approval; if one is \
declined, do not look for another way to do it. You cannot see pictures."""
_NOT_DONE = ToolResult({"refused": "The turn ended before this step did. It may be partly done."})
_NOT_APPROVED = {
    "declined": ToolResult({"refused": "The user declined this step."}),
    "lapsed": ToolResult({"refused": "Nobody approved this step in time, so it was not done."}),
}
_OWN_TOOLS = {name: tool for name, tool in TOOLS.items() if tool.needs_session}


class Transcript:
    """The conversation in two forms: `entries` for people, and `messages` for the model."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._ids = count(1)
        self.entries: deque[AssistantEntry] = deque(maxlen=_MAX_ENTRIES)
        self.messages: list[Message] = []

    def add(self, kind: Any, text: str, **fields: Any) -> AssistantEntry:
        self.entries.append(entry := AssistantEntry(id=next(self._ids), kind=kind, text=text))
        self.change(entry, **fields)
        return entry

    def change(self, entry: AssistantEntry, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(entry, name, value)
        self.broadcast(payloads.AssistantEntryPayload(entry=entry))

    def extend(self, entry: AssistantEntry, text: str) -> None:
        entry.text += text
        self.broadcast(payloads.AssistantDeltaPayload(entry_id=entry.id, text=text))

    def broadcast(self, payload: WireModel) -> None:
        """Only to clients that may run code: entries hold what `evaluate` gave."""
        self._session.events.emit(Broadcast(payload, needs_execute_scope=True))

    def clear(self) -> None:
        self.entries.clear()
        self.messages.clear()

    def trimmed(self) -> list[Message]:
        """Old tool results go first, and then whole exchanges, so that calls keep their answers."""
        messages = self.messages
        excess = sum(map(_size, messages)) - _MAX_CHARACTERS
        for index, message in enumerate(messages[:-1]):
            if excess > 0 and message.role == "tool" and len(message.text) > len(_DROPPED_RESULT):
                messages[index] = Message("tool", _DROPPED_RESULT, answers=message.answers)
                excess -= len(message.text) - len(_DROPPED_RESULT)
        while excess > 0 and (
            starts := [i for i, m in enumerate(messages) if i and m.role == "user"]
        ):
            excess -= sum(map(_size, messages[: starts[0]]))
            del messages[: starts[0]]
        return list(messages)


def _size(message: Message) -> int:
    return len(message.text) + sum(len(each.arguments) for each in message.calls)


class Turn:
    """One request to the assistant: the model answers and uses tools until it is done."""

    def __init__(self, request: RouteRequest, transcript: Transcript, consent: Consent) -> None:
        self._request = request
        self._transcript = transcript
        self._consent = consent
        self._contexts: list[ToolContext] = []

    async def run(self, endpoint: Endpoint, text: str, cell_id: str | None) -> None:
        """Raises `ModelError`. However it ends, every call in the transcript has its answer."""
        request, messages, ctx = self._request, self._transcript.messages, self._new_context()
        request.session.document.reload()
        notebook = ToolResult(ctx.redactor.data(overview(ctx) | {"selected_cell": cell_id}))
        system = f"{_ROLE}\n\n{GUIDE}\n\nThe notebook, as of the latest request:\n{notebook.text}"
        tools = [_tool_spec(tool) for tool in _OWN_TOOLS.values() if request.caller.has(tool.scope)]
        messages.append(Message("user", ctx.redactor.text(text)))
        for _ in range(MAX_STEPS):
            if not request.server.authenticator.still_valid(request.caller):
                raise HttpError(401, "The API key that asked has been revoked or has expired.")
            request.session.document.touch()
            asked = Chat(self._transcript.trimmed(), endpoint.max_tokens, system, tools=tools)
            reply = await self._reply(endpoint, asked)
            if reply.text.strip() or reply.calls:
                messages.append(
                    Message("assistant", reply.text, list(map(_replayable, reply.calls)))
                )
            if not reply.calls:
                return
            first = len(messages)
            messages += [Message("tool", _NOT_DONE.text, answers=each.id) for each in reply.calls]
            for index, each in enumerate(reply.calls, first):
                answer = await self._call_tool(each, endpoint)
                messages[index] = Message("tool", answer.text, answers=each.id)
        self._transcript.add("notice", f"Paused after {MAX_STEPS} steps. Ask it to go on.")

    async def stop_work(self) -> None:
        for ctx in self._contexts:
            for stop in ctx.cancellers:
                await stop()

    def _new_context(self) -> ToolContext:
        author = self._request.caller.identity("assistant")
        self._contexts.append(
            ctx := ToolContext(self._request, author, "agent", self._consent.note_written)
        )
        return ctx

    async def _reply(self, endpoint: Endpoint, asked: Chat) -> ChatReply:
        entry: AssistantEntry | None = None

        def show(text: str) -> None:
            nonlocal entry
            entry = entry or self._transcript.add("assistant", "")
            self._transcript.extend(entry, text)

        reply = await converse(endpoint, asked, show)
        if reply.ending == "cut_off":  # A call that was cut short must not be made.
            raise ModelError("The reply was cut off. Raise max_output_tokens in [ai].")
        if reply.ending == "refused":
            raise ModelError(f"The model refused to answer ({reply.reason}).")
        if reply.ending == "broken":
            raise ModelError(f"The reply broke off ({reply.reason or 'its stream ended early'}).")
        return reply

    async def _call_tool(self, asked: ToolCall, endpoint: Endpoint) -> ToolResult:
        given = _arguments(asked)
        about = {key: str(given[key]) for key in ("cell_id", "package") if given and given.get(key)}
        entry = self._transcript.add("tool", asked.name, status="running", **about)
        answer = _NOT_DONE
        try:
            answer = await self._approve_and_invoke(asked.name, given, entry, endpoint)
        finally:
            if entry.status in ("running", "waiting"):
                entry.status = "failed" if answer.failed else "done"
            cell_id = entry.cell_id or answer.data.get("cell_id")
            result = answer.data["refused"] if answer.failed else answer.text
            self._transcript.change(entry, result=result, cell_id=cell_id)
        return answer

    async def _approve_and_invoke(
        self, name: str, given: dict[str, Any] | None, entry: AssistantEntry, endpoint: Endpoint
    ) -> ToolResult:
        if (tool := _OWN_TOOLS.get(name)) is None:
            return ToolResult({"refused": f"No such tool. The tools are: {', '.join(_OWN_TOOLS)}"})
        if given is None:
            return ToolResult({"refused": "The arguments must be one JSON object."})
        ctx, consent = self._new_context(), self._consent
        given = given | {"session_id": self._request.session_id}
        try:
            code = consent.code_to_approve(tool, tool.admit(ctx, given), endpoint.trusted)
        except EXPECTED as error:
            return refusal(ctx, error)
        if code is not None:
            self._transcript.change(
                entry, status="waiting", code=code, wait_seconds=consent.seconds
            )
            if (decision := await consent.wait(entry.id, tool, code)) != "approved":
                entry.status = decision
                return _NOT_APPROVED[decision]
            self._transcript.change(entry, status="running")
        return await tool.invoke(ctx, given)


@cache
def _tool_spec(tool: NotebookTool) -> chat.ToolSpec:
    """Without `session_id`: the assistant has one notebook, and can reach no other."""
    schema: Mapping[str, Any] = tool.schema | {
        "properties": {k: v for k, v in tool.schema["properties"].items() if k != "session_id"},
        "required": [name for name in tool.schema["required"] if name != "session_id"],
    }
    return chat.ToolSpec(tool.name, tool.description, schema)


def _arguments(tool_call: ToolCall) -> dict[str, Any] | None:
    try:
        given = json.loads(tool_call.arguments or "{}")
    except (ValueError, RecursionError):
        return None
    return given if isinstance(given, dict) else None


def _replayable(tool_call: ToolCall) -> ToolCall:
    """Providers reject a conversation that holds a call whose arguments are not JSON."""
    return tool_call if _arguments(tool_call) else replace(tool_call, arguments="{}")
