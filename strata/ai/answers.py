"""Getting a prompt's answer: text, or JSON that is requested again until it is valid."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any, Literal

from msgspec.structs import replace

from strata.ai import schemas
from strata.ai.chat import Chat, ChatReply, Message, ModelError, RequestRejected
from strata.ai.client import converse
from strata.ai.endpoints import Endpoint

OnProgress = Callable[[int, Literal["delta", "retry", "notice"], str], None]
"""Takes the attempt's number, from 1, and a piece of its reply or a status message."""

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_FORMAT_ERROR = re.compile(r"response_format|output_config|schema|structured|json", re.IGNORECASE)


async def answer(endpoint: Endpoint, chat: Chat, attempts: int, on_progress: OnProgress) -> Any:
    """Raises `ModelError`. The temperature defaults to 0, if the model allows that."""
    try:
        if chat.schema is not None:
            await schemas.violations(chat.schema)  # Check the schema before spending tokens.
        return await _Conversation(endpoint, chat, on_progress).answer(attempts)
    except schemas.InvalidSchema as error:
        raise ModelError(f"@output_schema cannot be used: {error}") from None


class _Conversation:
    """The attempts at one answer. Each invalid reply is sent back with what is wrong with it."""

    def __init__(self, endpoint: Endpoint, chat: Chat, on_progress: OnProgress) -> None:
        self._endpoint, self._original, self._on_progress = endpoint, chat, on_progress
        system = "\n\n".join(filter(None, (chat.system, _instruction(chat))))
        self._chat = replace(chat, system=system, temperature=chat.temperature or 0)

    async def answer(self, attempts: int) -> Any:
        problems = ""
        for attempt in range(1, attempts + 1):
            if problems:
                self._on_progress(attempt, "retry", problems)
            reply = await self._request(attempt)
            if reply.ending == "off_schema":  # The provider says to discard this reply.
                problems = "the provider could not hold it to the schema"
                continue
            text = self._complete_text(reply)
            if not self._original.json:
                return text
            value, problems = await self._parse_json(text)
            if not problems:
                return value
            correction = (
                f"That reply is not valid: {problems}\nReply again, with only the corrected JSON."
            )
            more = (Message("assistant", text), Message("user", correction))
            self._chat = replace(self._chat, messages=[*self._chat.messages, *more])
        count = "1 attempt" if attempts == 1 else f"{attempts} attempts"
        raise ModelError(f"The reply was not valid after {count}: {problems}")

    async def _request(self, attempt: int) -> ChatReply:
        """Send the chat, dropping the default temperature or the format if either is rejected."""
        while True:
            chat = self._chat
            try:
                return await converse(
                    self._endpoint, chat, lambda text: self._on_progress(attempt, "delta", text)
                )
            except RequestRejected as error:
                is_default = self._original.temperature is None and chat.temperature is not None
                if is_default and "temperature" in error.detail.lower():
                    self._chat = replace(chat, temperature=None)
                    self._on_progress(attempt, "notice", "This model sets its own temperature.")
                elif chat.json and _FORMAT_ERROR.search(error.detail):
                    self._chat = replace(chat, json=False, schema=None)
                    self._on_progress(attempt, "notice", "The provider cannot enforce this format.")
                else:
                    raise

    def _complete_text(self, reply: ChatReply) -> str:
        if reply.reason == "model_context_window_exceeded":
            raise ModelError("The reply was cut off by the model's context. Shorten the prompt.")
        if reply.ending == "cut_off":
            limit = self._chat.max_tokens
            raise ModelError(
                f"The reply was cut off ({reply.reason}). Raise `# @max_tokens`, now {limit}, "
                "or shorten the prompt."
            )
        if reply.ending == "refused":
            raise ModelError(f"The model refused to answer ({reply.reason}).")
        if reply.ending != "done":
            raise ModelError(f"The reply broke off ({reply.reason or 'its stream ended early'}).")
        if not reply.text.strip():
            raise ModelError("The model's reply was empty.")
        return reply.text

    async def _parse_json(self, text: str) -> tuple[Any, str]:
        """The reply's value, and what is wrong with it ("" if nothing is)."""
        fenced = _FENCED.fullmatch(text.strip())
        try:
            value = json.loads(
                fenced[1] if fenced else text, parse_constant=_finite, parse_float=_finite
            )
        except (ValueError, RecursionError) as error:
            return None, f"it is not JSON ({error})"
        schema = self._original.schema
        return value, "" if schema is None else "; ".join(await schemas.violations(schema, value))


def _instruction(chat: Chat) -> str:
    if chat.schema is not None:
        return f"Reply with only JSON that fits this schema: {json.dumps(chat.schema)}"
    return "Reply with only JSON." if chat.json else ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number
