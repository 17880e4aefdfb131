"""One whole answer to one prompt: text, or JSON that is asked for again until it is valid."""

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

Tell = Callable[[int, Literal["delta", "retry", "notice"], str], None]
"""Takes the attempt's number, from 1, and a piece of its reply or a word on how it goes."""

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_ABOUT_FORMAT = re.compile(r"response_format|output_config|schema|structured|json", re.IGNORECASE)


async def answer(endpoint: Endpoint, chat: Chat, attempts: int, tell: Tell) -> Any:
    """Raises `ModelError`. With no `chat.temperature`, it is 0 if the model allows that."""
    try:
        if chat.schema is not None:
            await schemas.faults(chat.schema)  # Before any tokens are spent.
        return await _Exchange(endpoint, chat, tell).answer(attempts)
    except schemas.BadSchema as error:
        raise ModelError(f"@output_schema cannot be used: {error}") from None


class _Exchange:
    def __init__(self, endpoint: Endpoint, chat: Chat, tell: Tell) -> None:
        self._endpoint, self._asked, self._tell = endpoint, chat, tell
        system = "\n\n".join(filter(None, (chat.system, _instruction(chat))))
        self._chat = replace(chat, system=system, temperature=chat.temperature or 0)

    async def answer(self, attempts: int) -> Any:
        faults = ""
        for attempt in range(1, attempts + 1):
            if faults:
                self._tell(attempt, "retry", faults)
            reply = await self._reply(attempt)
            if reply.ending == "off_schema":  # The provider says to discard it.
                faults = "the provider could not hold it to the schema"
                continue
            text = self._whole(reply)
            if not self._asked.json:
                return text
            value, faults = await self._parsed(text)
            if not faults:
                return value
            again = f"That reply is not valid: {faults}\nReply again, with only the corrected JSON."
            more = (Message("assistant", text), Message("user", again))
            self._chat = replace(self._chat, messages=[*self._chat.messages, *more])
        count = "1 attempt" if attempts == 1 else f"{attempts} attempts"
        raise ModelError(f"The reply was not valid after {count}: {faults}")

    async def _reply(self, attempt: int) -> ChatReply:
        """What the user did not insist on is left out if the provider rejects it."""
        while True:
            chat = self._chat
            try:
                return await converse(
                    self._endpoint, chat, lambda text: self._tell(attempt, "delta", text)
                )
            except RequestRejected as error:
                is_default = self._asked.temperature is None and chat.temperature is not None
                if is_default and "temperature" in error.detail.lower():
                    self._chat = replace(chat, temperature=None)
                    self._tell(attempt, "notice", "This model sets its own temperature.")
                elif chat.json and _ABOUT_FORMAT.search(error.detail):
                    self._chat = replace(chat, json=False, schema=None)
                    self._tell(attempt, "notice", "The provider cannot enforce this format.")
                else:
                    raise

    def _whole(self, reply: ChatReply) -> str:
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

    async def _parsed(self, text: str) -> tuple[Any, str]:
        fenced = _FENCED.fullmatch(text.strip())
        try:
            value = json.loads(
                fenced[1] if fenced else text, parse_constant=_finite, parse_float=_finite
            )
        except (ValueError, RecursionError) as error:
            return None, f"it is not JSON ({error})"
        schema = self._asked.schema
        return value, "" if schema is None else "; ".join(await schemas.faults(schema, value))


def _instruction(chat: Chat) -> str:
    if chat.schema is not None:
        return f"Reply with only JSON that fits this schema: {json.dumps(chat.schema)}"
    return "Reply with only JSON." if chat.json else ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number
