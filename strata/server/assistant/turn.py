"""One request: the model answers, and uses tools, until it has no more to do."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from msgspec.structs import replace

from strata.ai import chat
from strata.ai.chat import Chat, ChatReply, Message, ModelError, ToolCall
from strata.ai.client import converse
from strata.ai.endpoints import Endpoint
from strata.notebook.ws_payloads import AssistantEntry
from strata.server.assistant.consent import Consent
from strata.server.assistant.transcript import Transcript
from strata.server.errors import EXPECTED, HttpError
from strata.server.routing import Call
from strata.server.tools import GUIDE, TOOLS
from strata.server.tools.reading import overview
from strata.server.tools.tool import Answer, Tool, Use, refusal

MOST_STEPS = 40

_ROLE = """\
You are the assistant in a Strata notebook. Do what the user asks with the tools, check your work \
by running it, and answer briefly in Markdown. Some steps wait for the user's approval; if one is \
declined, do not look for another way to do it. You cannot see pictures."""
_NOT_DONE = Answer({"refused": "The turn ended before this step did. It may be partly done."})
_VERDICTS = {
    "declined": Answer({"refused": "The user declined this step."}),
    "lapsed": Answer({"refused": "Nobody approved this step in time, so it was not done."}),
}
_OWN_TOOLS = {name: tool for name, tool in TOOLS.items() if tool.needs_session}


class Turn:
    def __init__(self, call: Call, transcript: Transcript, consent: Consent) -> None:
        self._call = call
        self._transcript = transcript
        self._consent = consent
        self._uses: list[Use] = []

    async def take(self, endpoint: Endpoint, text: str, cell_id: str | None) -> None:
        """Raises `ModelError`. However it ends, every call in the transcript has its answer."""
        call, messages, use = self._call, self._transcript.messages, self._use()
        call.session.reload()
        notebook = Answer(use.redactor.data(overview(use) | {"selected_cell": cell_id}))
        system = f"{_ROLE}\n\n{GUIDE}\n\nThe notebook, as of the latest request:\n{notebook.text}"
        tools = [_offered(tool) for tool in _OWN_TOOLS.values() if call.caller.has(tool.scope)]
        messages.append(Message("user", use.redactor.text(text)))
        for _ in range(MOST_STEPS):
            if not call.hub.authenticator.still_valid(call.caller):
                raise HttpError(401, "The API key that asked has been revoked or has expired.")
            call.session.touch()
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
                answer = await self._step(each, endpoint)
                messages[index] = Message("tool", answer.text, answers=each.id)
        self._transcript.add("notice", f"Paused after {MOST_STEPS} steps. Ask it to go on.")

    async def stop_work(self) -> None:
        for use in self._uses:
            for stop in use.stoppers:
                await stop()

    def _use(self) -> Use:
        author = self._call.caller.identity("assistant")
        self._uses.append(use := Use(self._call, author, "agent", self._consent.note_written))
        return use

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

    async def _step(self, asked: ToolCall, endpoint: Endpoint) -> Answer:
        given = _arguments(asked)
        about = {key: str(given[key]) for key in ("cell_id", "package") if given and given.get(key)}
        entry = self._transcript.add("tool", asked.name, status="running", **about)
        answer = _NOT_DONE
        try:
            answer = await self._attempt(asked.name, given, entry, endpoint)
        finally:
            if entry.status in ("running", "waiting"):
                entry.status = "failed" if answer.failed else "done"
            cell_id = entry.cell_id or answer.data.get("cell_id")
            result = answer.data["refused"] if answer.failed else answer.text
            self._transcript.change(entry, result=result, cell_id=cell_id)
        return answer

    async def _attempt(
        self, name: str, given: dict[str, Any] | None, entry: AssistantEntry, endpoint: Endpoint
    ) -> Answer:
        if (tool := _OWN_TOOLS.get(name)) is None:
            return Answer({"refused": f"No such tool. The tools are: {', '.join(_OWN_TOOLS)}"})
        if given is None:
            return Answer({"refused": "The arguments must be one JSON object."})
        use, consent, given = (
            self._use(),
            self._consent,
            given | {"session_id": self._call.session_id},
        )
        try:
            code = consent.question(tool, tool.admit(use, given), endpoint.trusted)
        except EXPECTED as error:
            return refusal(use, error)
        if code is not None:
            self._transcript.change(
                entry, status="waiting", code=code, wait_seconds=consent.seconds
            )
            if (verdict := await consent.wait(entry.id, tool, code)) != "approved":
                entry.status = verdict
                return _VERDICTS[verdict]
            self._transcript.change(entry, status="running")
        return await tool.invoke(use, given)


@cache
def _offered(tool: Tool) -> chat.ToolSpec:
    """Without `session_id`: the assistant has one notebook, and can reach no other."""
    schema: Mapping[str, Any] = tool.schema | {
        "properties": {k: v for k, v in tool.schema["properties"].items() if k != "session_id"},
        "required": [name for name in tool.schema["required"] if name != "session_id"],
    }
    return chat.ToolSpec(tool.name, tool.description, schema)


def _arguments(call: ToolCall) -> dict[str, Any] | None:
    try:
        given = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        return None
    return given if isinstance(given, dict) else None


def _replayable(call: ToolCall) -> ToolCall:
    """Providers reject a conversation that holds a call whose arguments are not JSON."""
    return call if _arguments(call) else replace(call, arguments="{}")
