"""Anthropic's Messages API."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import anthropic as sdk

from strata.ai.chat import Chat, ChatReply, Ending, Message, OnText, ToolCall
from strata.ai.endpoints import Endpoint

_ENDINGS: dict[str, Ending] = {
    "end_turn": "done",
    "stop_sequence": "done",
    "tool_use": "tools",
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "cut_off",
    "refusal": "refused",
    "schema_enforcement_failed": "off_schema",
}
_DELTA_FIELDS = {  # The field of a block that each kind of delta adds to.
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
}


def connect(**options: Any) -> sdk.AsyncAnthropic:
    client = sdk.AsyncAnthropic(**options)
    _ = client.messages  # Imported on first use, which must not be on the event loop.
    return client


async def converse(
    client: sdk.AsyncAnthropic, endpoint: Endpoint, chat: Chat, on_text: OnText
) -> ChatReply:
    blocks: dict[int, dict[str, Any]] = {}
    stop = explanation = ""
    async with await client.messages.create(stream=True, **_body(endpoint, chat)) as stream:
        async for event in stream:
            if event.type == "content_block_start":
                blocks[event.index] = event.content_block.to_dict()
            elif event.type == "content_block_delta" and (
                key := _DELTA_FIELDS.get(event.delta.type)
            ):
                block, piece = blocks[event.index], getattr(event.delta, key)
                block[key] = (block.get(key) or "") + piece
                if key == "text":
                    on_text(piece)
            elif event.type == "message_delta":
                stop = event.delta.stop_reason or stop
                explanation = getattr(event.delta.stop_details, "explanation", None) or explanation
    text = "".join(block.get("text", "") for block in blocks.values())
    ending = _ENDINGS.get(stop, "broken")
    calls = [] if ending == "off_schema" else list(_tool_calls(blocks.values()))
    return ChatReply(text, ending, explanation or stop, calls)


def _tool_calls(blocks: Iterable[dict[str, Any]]) -> Iterator[ToolCall]:
    thoughts = []
    for block in blocks:
        if block["type"] in ("thinking", "redacted_thinking"):
            thoughts.append(block)
        elif block["type"] == "tool_use":
            arguments = block.get("partial_json") or "{}"
            yield ToolCall(block["id"], block["name"], arguments, thoughts=tuple(thoughts))
            thoughts = []


def _body(endpoint: Endpoint, chat: Chat) -> dict[str, Any]:
    last_user = max((n for n, each in enumerate(chat.messages) if each.role == "user"), default=0)
    body: dict[str, Any] = {
        "model": endpoint.model,
        "max_tokens": chat.max_tokens,
        "messages": [_message(each, n > last_user) for n, each in enumerate(chat.messages)],
    }
    if chat.system:
        body["system"] = chat.system
    if chat.temperature is not None:  # Older models take it, but the SDK no longer does.
        body["extra_body"] = {"temperature": chat.temperature}
    if chat.schema is not None and not _has_free_keys(chat.schema):
        with suppress(ValueError, TypeError):  # The API cannot enforce every schema.
            schema = sdk.transform_schema(dict(chat.schema))
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if chat.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in chat.tools
        ]
    return body


def _message(message: Message, is_this_turn: bool) -> dict[str, Any]:
    """The API needs this turn's thinking blocks back. Earlier turns' blocks may be stale."""
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.answers, "content": message.text}
        return {"role": "user", "content": [result]}
    if not message.calls:
        return {"role": message.role, "content": message.text}
    content: list[Any] = []
    for call in message.calls:
        if is_this_turn:
            content += call.thoughts
        if call is message.calls[0] and message.text:
            content.append({"type": "text", "text": message.text})
        arguments = json.loads(call.arguments)
        content.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    return {"role": message.role, "content": content}


def _has_free_keys(part: Any) -> bool:
    """Whether a schema has an object with arbitrary keys, which the API would force to be empty."""
    if isinstance(part, list):
        return any(map(_has_free_keys, part))
    if not isinstance(part, dict):
        return False
    is_free = not part.get("properties") or part.get("additionalProperties")
    return bool(part.get("type") == "object" and is_free) or any(map(_has_free_keys, part.values()))
