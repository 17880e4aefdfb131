"""Which model to ask, where, and with which key.

A key goes to its provider's own host or to one that the operator named, and to no other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from strata.ai import settings
from strata.ai.chat import ModelError
from strata.ai.settings import ModelSettings
from strata.notebook.secrets import Confidential

Api = Literal["openai", "anthropic"]


class Provider(Struct, frozen=True):
    api: Api
    prefix: str  # Of its models' names.
    key_variable: str
    url_variable: str
    url: str
    model: str


_ANTHROPIC = Provider(
    "anthropic",
    "claude",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_BASE_URL",
    "https://api.anthropic.com",
    "claude-sonnet-4-6",
)
OPENAI = Provider(
    "openai", "gpt", "OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com/v1", "gpt-5.4"
)
_GEMINI = Provider(
    "openai",
    "gemini",
    "GEMINI_API_KEY",
    "GEMINI_BASE_URL",
    "https://generativelanguage.googleapis.com/v1beta/openai",
    "gemini-flash-latest",
)
_PROVIDERS = (_ANTHROPIC, OPENAI, _GEMINI)


class Endpoint(Confidential, frozen=True):
    api: Api
    url: str
    model: str
    max_tokens: int
    timeout: float
    key: str = ""
    key_variable: str = settings.API_KEY
    needs_key: bool = False
    trusted: bool = True  # False when only a notebook names the host.

    @property
    def host(self) -> str:
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def check_key(self) -> None:
        if self.needs_key and not self.key:
            raise ModelError(
                f"There is no key for {self.model}. Set {self.key_variable} among the "
                "notebook's secrets, or in the environment that Strata starts in."
            )
        if not (self.key.isascii() and self.key.isprintable()):
            raise ModelError(f"{self.key_variable} holds characters that no key has.")


def choose_endpoint(
    operator: ModelSettings,
    inherited: Mapping[str, str],
    variables: Mapping[str, str],
    table: Mapping[str, Any],
    model: str | None = None,
    confined: bool = False,
) -> Endpoint:
    """`variables` and `table`, its `[ai]`, are the notebook's. Raises `ModelError`."""

    def key_in(name: str) -> str:
        return (variables.get(name) or inherited.get(name) or "").strip()

    def setting(key: str, name: str, operators: str) -> Any:
        return table.get(key) or variables.get(name) or operators

    model = model or str(setting("model", settings.MODEL, operator.model))
    named = str(setting("base_url", settings.BASE_URL, "")).strip().rstrip("/")
    own = operator.base_url.rstrip("/")
    url = named or own
    at_url = next((p for p in _PROVIDERS if url in (p.url, f"{p.url}/v1")), None)
    provider = at_url or _provider_of(model, key_in)
    if not model and url and not at_url:
        raise ModelError(f"No model is chosen. Add `# @model NAME`, or set {settings.MODEL}.")
    trusted = bool(at_url) or url in (own, "")
    if not trusted and confined:
        raise ModelError(
            f"This server calls only the providers and its own {settings.BASE_URL}. "
            "Remove the base URL from the notebook."
        )
    if at_url or not url:
        url = (inherited.get(provider.url_variable) or provider.url).rstrip("/")
        is_providers = True
    else:
        is_providers = False
    _check_url(url)
    # The operator's key is for the operator's host if there is one, and else for the provider.
    operators_key = operator.api_key if not own or named in ("", own) else ""
    general = variables.get(settings.API_KEY, "").strip() or operators_key
    keys = [(provider.key_variable, key_in(provider.key_variable)), (settings.API_KEY, general)]
    keys = keys if is_providers and not (own and general) else keys[::-1]
    variable, key = next(((name, key) for name, key in keys if key and trusted), (keys[0][0], ""))
    tokens = setting("max_output_tokens", settings.MAX_OUTPUT_TOKENS, operator.max_output_tokens)
    seconds = setting("timeout_seconds", settings.TIMEOUT_SECONDS, operator.timeout_seconds)
    return Endpoint(
        provider.api if is_providers else "openai",
        url,
        model or provider.model,
        math.ceil(_positive(tokens or 4096, "max_output_tokens")),
        _positive(seconds or 60, "timeout_seconds"),
        key,
        variable,
        is_providers,
        trusted,
    )


def _provider_of(model: str, key_in: Callable[[str], str]) -> Provider:
    if model:
        return next((p for p in _PROVIDERS if model.lower().startswith(p.prefix)), OPENAI)
    return next((p for p in _PROVIDERS if key_in(p.key_variable)), _ANTHROPIC)


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    except ValueError:
        pass
    raise ModelError("The models' base URL must look like https://host/v1.")


def _positive(value: Any, name: str) -> float:
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    places = f"{name} in [ai] and STRATA_AI_{name.upper()}"
    raise ModelError(f"{places} take a number above 0, not {value!r}.")
