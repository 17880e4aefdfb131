"""One streamed request through a provider's SDK, which also retries transient failures."""

from __future__ import annotations

import asyncio
import importlib
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from types import ModuleType
from typing import Any

from strata.ai.chat import Chat, ChatReply, ModelError, OnText, RequestRejected
from strata.ai.endpoints import Endpoint

_NO_KEY = "none"  # Given no key at all, an SDK would go looking for one.
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length"}
_MAX_DETAIL_CHARACTERS = 1000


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
        if _retry_after(response) > endpoint.timeout:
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


def _retry_after(response: Any) -> float:
    """The seconds to wait before a retry. The header holds a number or a date."""
    header = response.headers.get("retry-after", "")
    with suppress(KeyError, ValueError):
        return float(response.headers["retry-after-ms"]) / 1000
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(header).timestamp() - time.time()
    return 0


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
    if isinstance(error, sdk.APIStatusError) and (wait := _retry_after(error.response)) >= 1:
        detail = f"{detail.rstrip('.')}. Try again in {wait:,.0f} s."
    return ModelError(f"{host} answered {status}: {detail}")


def _detail(error: Exception) -> str:
    match getattr(error, "body", None):
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return message
    return str(error) or type(error).__name__
