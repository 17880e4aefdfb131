"""Asking a model through its provider's SDK, which also retries transient failures.

`converse` makes one streamed request. `answer` repeats it until a prompt's reply is valid.
"""

from __future__ import annotations

import asyncio
import importlib
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, Literal

from msgspec.structs import replace

from strata.ai import schemas
from strata.ai.chat import Chat, ChatReply, Message, ModelError, OnText, RequestRejected
from strata.ai.endpoints import Endpoint
from strata.retrying import retry_after
from strata.wording import plural

_NO_KEY = "none"  # Given no key at all, an SDK would go looking for one.
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length"}
_MAX_DETAIL_CHARACTERS = 1000

OnProgress = Callable[[int, Literal["delta", "retry", "notice"], str], None]
"""Takes the attempt's number, from 1, and a piece of its reply or a status message."""

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_FORMAT_ERROR = re.compile(r"response_format|output_config|schema|structured|json", re.IGNORECASE)


async def converse(endpoint: Endpoint, chat: Chat, on_text: OnText) -> ChatReply:
    """Raises `ModelError`. A reply that is cut off or refused says so in its `ending`."""
    endpoint.check_key()
    adapter, client = await asyncio.to_thread(_connect, endpoint)  # Importing takes a second.
    try:
        async with client:
            return await adapter.converse(client, endpoint, chat, on_text)
    except Exception as error:  # A server that garbles its stream can cause any exception.
        raise _to_model_error(error, adapter.sdk, endpoint) from None


def _connect(endpoint: Endpoint) -> tuple[ModuleType, Any]:
    try:
        adapter = importlib.import_module(f"strata.ai.{endpoint.api}_api")
    except ModuleNotFoundError as error:
        raise ModelError(
            f"Models need the {error.name} package where Strata itself is installed. "
            "Install Strata with its `ai` extra."
        ) from None

    async def limit_wait(response: Any) -> None:
        """An SDK would wait in silence for as long as it is told to, which can be hours."""
        if retry_after(response.headers) > endpoint.timeout:
            response.headers["x-should-retry"] = "false"

    # A redirect would leak the key, and an SDK adds headers from the server's environment.
    hooks = {"request": [] if endpoint.trusted else [_strip_headers], "response": [limit_wait]}
    http = adapter.sdk.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks=hooks)
    return adapter, adapter.connect(
        api_key=endpoint.key or _NO_KEY,
        base_url=endpoint.url,
        timeout=endpoint.timeout,
        http_client=http,
    )


async def _strip_headers(request: Any) -> None:
    for name in set(request.headers) - _PLAIN_HEADERS:
        del request.headers[name]


def _to_model_error(error: Exception, sdk: ModuleType, endpoint: Endpoint) -> ModelError:
    host, detail = endpoint.host, _detail(error)
    if endpoint.key:
        detail = detail.replace(endpoint.key, "***")
    detail = detail[:_MAX_DETAIL_CHARACTERS]
    status = error.status_code if isinstance(error, sdk.APIStatusError) else 200
    if isinstance(error, sdk.APITimeoutError):
        return ModelError(
            f"{host} was silent for {endpoint.timeout:g} s. Raise timeout_seconds in [ai]."
        )
    if isinstance(error, sdk.APIConnectionError):
        return ModelError(f"The connection to {host} failed. Check the base URL and the network.")
    if status in (401, 403) and not endpoint.trusted:
        return ModelError(
            f"{host} wants a key, and none is sent to a host that only a notebook names. "
            "Set STRATA_AI_BASE_URL and STRATA_AI_API_KEY where Strata starts."
        )
    if status == 401:  # The provider's message quotes part of the key.
        return ModelError(f"{host} did not accept the key. Check {endpoint.key_variable}.")
    if status == 404:
        return ModelError(f"{host} has no model {endpoint.model}, or the URL is wrong: {detail}")
    if status in (400, 422):
        return RequestRejected(f"{host} rejected the request: {detail}", detail)
    if status == 200:
        return ModelError(f"The reply from {host} broke off: {detail}")
    if isinstance(error, sdk.APIStatusError) and (wait := retry_after(error.response.headers)) >= 1:
        detail = f"{detail.rstrip('.')}. Try again in {wait:,.0f} s."
    return ModelError(f"{host} answered {status}: {detail}")


def _detail(error: Exception) -> str:
    match getattr(error, "body", None):
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return message
    return str(error) or type(error).__name__


async def answer(endpoint: Endpoint, chat: Chat, attempts: int, on_progress: OnProgress) -> Any:
    """Raises `ModelError`. The temperature defaults to 0, if the model allows that."""
    try:
        if chat.schema is not None:
            await schemas.violations(chat.schema)  # Check the schema before spending tokens.
        return await _answer(endpoint, chat, attempts, on_progress)
    except schemas.InvalidSchema as error:
        raise ModelError(f"@output_schema cannot be used: {error}") from None


async def _answer(endpoint: Endpoint, asked: Chat, attempts: int, on_progress: OnProgress) -> Any:
    """Each invalid reply is sent back with what is wrong with it."""
    system = "\n\n".join(filter(None, (asked.system, _instruction(asked))))
    chat = replace(asked, system=system, temperature=asked.temperature or 0)
    problems = ""
    for attempt in range(1, attempts + 1):
        report = partial(on_progress, attempt)
        if problems:
            report("retry", problems)
        chat, reply = await _request(endpoint, chat, asked.temperature is None, report)
        if reply.ending == "off_schema":  # The provider says to discard this reply.
            problems = "the provider could not hold it to the schema"
            continue
        text = _complete_text(reply, chat.max_tokens)
        if not asked.json:
            return text
        value, problems = await _parse_json(text, asked.schema)
        if not problems:
            return value
        retry = f"That reply is not valid: {problems}\nReply again, with only the corrected JSON."
        more = (Message("assistant", text), Message("user", retry))
        chat = replace(chat, messages=[*chat.messages, *more])
    count = plural(attempts, "attempt")
    raise ModelError(f"The reply was not valid after {count}: {problems}")


async def _request(
    endpoint: Endpoint, chat: Chat, default_temperature: bool, report: Callable[..., None]
) -> tuple[Chat, ChatReply]:
    """The chat as accepted, and its reply. A rejected default temperature or format is dropped."""
    while True:
        try:
            return chat, await converse(endpoint, chat, partial(report, "delta"))
        except RequestRejected as error:
            is_default = default_temperature and chat.temperature is not None
            if is_default and "temperature" in error.detail.lower():
                chat = replace(chat, temperature=None)
                report("notice", "This model sets its own temperature.")
            elif chat.json and _FORMAT_ERROR.search(error.detail):
                chat = replace(chat, json=False, schema=None)
                report("notice", "The provider cannot enforce this format.")
            else:
                raise


def _complete_text(reply: ChatReply, max_tokens: int) -> str:
    if reply.reason == "model_context_window_exceeded":
        raise ModelError("The reply was cut off by the model's context. Shorten the prompt.")
    if reply.ending == "cut_off":
        advice = f"Raise `# @max_tokens`, now {max_tokens}, or shorten the prompt."
        raise ModelError(f"The reply was cut off ({reply.reason}). {advice}")
    if reply.ending != "done":
        raise reply.as_error()
    if not reply.text.strip():
        raise ModelError("The model's reply was empty.")
    return reply.text


async def _parse_json(text: str, schema: Mapping[str, Any] | None) -> tuple[Any, str]:
    """The reply's value, and what is wrong with it ("" if nothing is)."""
    if fenced := _FENCED.fullmatch(text.strip()):
        text = fenced[1]
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError) as error:
        return None, f"it is not JSON ({error})"
    return value, "" if schema is None else "; ".join(await schemas.violations(schema, value))


def _instruction(chat: Chat) -> str:
    if chat.schema is not None:
        return f"Reply with only JSON that fits this schema: {json.dumps(chat.schema)}"
    return "Reply with only JSON." if chat.json else ""


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is no finite number")
    return number
