"""Anthropic's Messages API."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import anthropic as sdk

from strata.ai.chat import Chat, Ending, Message, OnText, Reply, ToolCall
from strata.ai.endpoints import Endpoint

_ENDINGS: dict[str, Ending] = {
    "end_turn": "done",
    "stop_sequence": "done",
    "tool_use": "tools",
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "cut_off",
    "refusal": "refused",
}


def connect(**options: Any) -> sdk.AsyncAnthropic:
    client = sdk.AsyncAnthropic(**options)
    _ = client.messages  # Imported on first use, which must not be on the event loop.
    return client


async def converse(
    client: sdk.AsyncAnthropic, endpoint: Endpoint, chat: Chat, on_text: OnText
) -> Reply:
    pieces: list[str] = []
    calls: dict[int, list[str]] = {}
    stop = ""
    async with await client.messages.create(stream=True, **_body(endpoint, chat)) as stream:
        async for event in stream:
            if event.type == "content_block_start" and event.content_block.type == "tool_use":
                calls[event.index] = [event.content_block.id, event.content_block.name, ""]
            elif event.type == "content_block_delta" and event.delta.type == "text_delta":
                pieces.append(event.delta.text)
                on_text(event.delta.text)
            elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
                calls[event.index][2] += event.delta.partial_json
            elif event.type == "message_delta":
                stop = event.delta.stop_reason or stop
    made = [ToolCall(id_, name, arguments or "{}") for id_, name, arguments in calls.values()]
    return Reply("".join(pieces), _ENDINGS.get(stop, "broken"), stop, made)


def _body(endpoint: Endpoint, chat: Chat) -> dict[str, Any]:
    body: dict[str, Any] = {
        "model": endpoint.model,
        "max_tokens": chat.max_tokens,
        "messages": list(map(_message, chat.messages)),
    }
    if chat.system:
        body["system"] = chat.system
    if chat.temperature is not None:  # The SDK has dropped the parameter; older models take it.
        body["extra_body"] = {"temperature": chat.temperature}
    if chat.schema is not None and not _has_free_keys(chat.schema):
        with suppress(ValueError, TypeError):  # It is beyond what the API can enforce.
            schema = sdk.transform_schema(dict(chat.schema))
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if chat.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in chat.tools
        ]
    return body


def _message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.answers, "content": message.text}
        return {"role": "user", "content": [result]}
    if not message.calls:
        return {"role": message.role, "content": message.text}
    said = [{"type": "text", "text": message.text}] if message.text else []
    uses = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        for call in message.calls
    ]
    return {"role": message.role, "content": [*said, *uses]}


def _has_free_keys(part: Any) -> bool:
    """The API closes every object, so it would force a mapping of free keys to be empty."""
    if isinstance(part, list):
        return any(map(_has_free_keys, part))
    if not isinstance(part, dict):
        return False
    is_free = not part.get("properties") or part.get("additionalProperties")
    return bool(part.get("type") == "object" and is_free) or any(map(_has_free_keys, part.values()))
