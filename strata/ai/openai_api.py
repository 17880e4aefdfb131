"""OpenAI's Chat Completions API, which Gemini and local servers also speak."""

from __future__ import annotations

from typing import Any

import openai as sdk

from strata.ai.chat import Chat, ChatReply, Ending, Message, OnText, ToolCall
from strata.ai.endpoints import OPENAI, Endpoint

_ENDINGS: dict[str, Ending] = {
    "stop": "done",
    "tool_calls": "tools",
    "length": "cut_off",
    "content_filter": "refused",
}
_REASONING_MODELS = ("gpt-5", "gpt-6", "o1", "o3", "o4")
_Calls = dict[tuple[int | None, str | None], ToolCall]  # By index and id.


def connect(**options: Any) -> sdk.AsyncOpenAI:
    client = sdk.AsyncOpenAI(**options)
    _ = client.chat.completions  # Imported on first use, which must not be on the event loop.
    return client


async def converse(
    client: sdk.AsyncOpenAI, endpoint: Endpoint, chat: Chat, on_text: OnText
) -> ChatReply:
    pieces: list[str] = []
    calls: _Calls = {}
    refusal = finish = ""
    async with await client.chat.completions.create(stream=True, **_body(endpoint, chat)) as stream:
        async for chunk in stream:
            for choice in chunk.choices or ():
                finish = choice.finish_reason or finish
                if (delta := choice.delta) is None:
                    continue
                refusal += delta.refusal or ""
                if delta.content:
                    pieces.append(delta.content)
                    on_text(delta.content)
                for part in delta.tool_calls or ():
                    _merge_delta(calls, part)
    ending = "refused" if refusal else _ENDINGS.get(finish, "broken")
    return ChatReply("".join(pieces), ending, refusal or finish, list(calls.values()))


def _merge_delta(calls: _Calls, part: Any) -> None:
    """Gemini gives no index and Ollama may repeat one, so a name with a new id starts a call."""
    key, function = (part.index, part.id), part.function
    if key not in calls and not (part.id and function and function.name):
        key = next((each for each in reversed(calls) if part.index in (None, each[0])), key)
    call = calls.get(key, ToolCall("", "", ""))
    calls[key] = ToolCall(
        part.id or call.id,
        call.name + ((function and function.name) or ""),
        call.arguments + ((function and function.arguments) or ""),
        getattr(part, "extra_content", None) or call.extra,
    )


def _body(endpoint: Endpoint, chat: Chat) -> dict[str, Any]:
    system = [{"role": "system", "content": chat.system}] if chat.system else []
    # OpenAI's reasoning models refuse `max_tokens`, and other servers ignore the newer name.
    is_openai = endpoint.url == OPENAI.url or endpoint.model.startswith(_REASONING_MODELS)
    body: dict[str, Any] = {
        "model": endpoint.model,
        "messages": [*system, *map(_message, chat.messages)],
        "max_completion_tokens" if is_openai else "max_tokens": chat.max_tokens,
    }
    if chat.temperature is not None:
        body["temperature"] = chat.temperature
    if chat.schema is not None:
        described = {"name": "reply", "schema": chat.schema, "strict": _is_strict(chat.schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": described}
    elif chat.json:
        body["response_format"] = {"type": "json_object"}
    if chat.tools:
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in chat.tools
        )
        body["tools"] = [{"type": "function", "function": each} for each in functions]
    return body


def _message(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.answers:
        fields["tool_call_id"] = message.answers
    if message.calls:
        fields["tool_calls"] = [_tool_call(call) for call in message.calls]
    return fields


def _tool_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    fields = {"id": call.id, "type": "function", "function": function}
    return {**fields, "extra_content": call.extra} if call.extra else fields


def _is_strict(part: Any) -> bool:
    """Strict mode takes only objects that require each of their keys and allow no others."""
    if isinstance(part, list):
        return all(map(_is_strict, part))
    if not isinstance(part, dict):
        return True
    if part.get("type") == "object":
        is_closed = part.get("additionalProperties") is False
        if not is_closed or set(part.get("required", ())) != set(part.get("properties", ())):
            return False
    return all(map(_is_strict, part.values()))
