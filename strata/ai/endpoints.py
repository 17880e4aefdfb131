"""Which model to ask, where, and with which key.

A key goes to its provider's own host or to one that the operator named, and to no other.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from strata.ai.chat import ModelError
from strata.notebook.secrets import Confidential

API_KEY = "STRATA_AI_API_KEY"
BASE_URL = "STRATA_AI_BASE_URL"
MODEL = "STRATA_AI_MODEL"
MAX_OUTPUT_TOKENS = "STRATA_AI_MAX_OUTPUT_TOKENS"
TIMEOUT_SECONDS = "STRATA_AI_TIMEOUT_SECONDS"

Api = Literal["openai", "anthropic"]


class ModelSettings(Confidential, frozen=True):
    """The `STRATA_AI_*` variables, unparsed, so that a bad one fails only cells that need it."""

    api_key: str = ""
    base_url: str = ""
    model: str = ""
    max_output_tokens: str = ""
    timeout_seconds: str = ""

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> ModelSettings:
        names = (API_KEY, BASE_URL, MODEL, MAX_OUTPUT_TOKENS, TIMEOUT_SECONDS)
        return cls(*(environment.get(name, "").strip() for name in names))


class Provider(Struct, frozen=True):
    """A well-known host of models, with its defaults."""

    api: Api
    prefix: str  # How its models' names begin.
    vendor: str  # How its variables' names begin: VENDOR_API_KEY and VENDOR_BASE_URL.
    url: str
    model: str

    @property
    def key_variable(self) -> str:
        return f"{self.vendor}_API_KEY"


_ANTHROPIC = Provider(
    "anthropic", "claude", "ANTHROPIC", "https://api.anthropic.com", "claude-sonnet-4-6"
)
OPENAI = Provider("openai", "gpt", "OPENAI", "https://api.openai.com/v1", "gpt-5.4")
_GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"
_GEMINI = Provider("openai", "gemini", "GEMINI", _GEMINI_URL, "gemini-flash-latest")
_PROVIDERS = (_ANTHROPIC, OPENAI, _GEMINI)


class Endpoint(Confidential, frozen=True):
    """A resolved model: its API, URL, key and limits."""

    api: Api
    url: str
    model: str
    max_tokens: int
    timeout: float
    key: str = ""
    key_variable: str = API_KEY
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
    server: ModelSettings,
    inherited: Mapping[str, str],
    variables: Mapping[str, str],
    table: Mapping[str, Any],
    model: str | None = None,
    confined: bool = False,
) -> Endpoint:
    """Combine the server's settings with the notebook's `variables` and `[ai]` table.

    `inherited` is the part of the server's environment that cells see. Raises `ModelError`.
    """

    def read_key(name: str) -> str:
        return (variables.get(name) or inherited.get(name) or "").strip()

    def setting(key: str, name: str, default: str) -> Any:
        return table.get(key) or variables.get(name) or default

    model = model or str(setting("model", MODEL, server.model))
    notebook_url = str(setting("base_url", BASE_URL, "")).strip().rstrip("/")
    server_url = server.base_url.rstrip("/")
    url = notebook_url or server_url
    url_provider = next((p for p in _PROVIDERS if url in (p.url, f"{p.url}/v1")), None)
    provider = url_provider or _provider_of(model, read_key)
    if not model and url and not url_provider:
        raise ModelError(f"No model is chosen. Add `# @model NAME`, or set {MODEL}.")
    trusted = bool(url_provider) or url in (server_url, "")
    if not trusted and confined:
        raise ModelError(
            f"This server calls only the providers and its own {BASE_URL}. "
            "Remove the base URL from the notebook."
        )
    is_provider_host = bool(url_provider) or not url
    if is_provider_host:
        url = (inherited.get(f"{provider.vendor}_BASE_URL") or provider.url).rstrip("/")
    _check_url(url)
    # The server's key is for the server's base URL if it has one, and otherwise for the provider.
    server_key = server.api_key if not server_url or notebook_url in ("", server_url) else ""
    general_key = variables.get(API_KEY, "").strip() or server_key
    keys = {provider.key_variable: read_key(provider.key_variable), API_KEY: general_key}
    candidates = list(keys)  # In order of preference.
    if not is_provider_host or (server_url and general_key):
        candidates.reverse()
    variable = next((name for name in candidates if trusted and keys[name]), candidates[0])
    tokens = setting("max_output_tokens", MAX_OUTPUT_TOKENS, server.max_output_tokens)
    seconds = setting("timeout_seconds", TIMEOUT_SECONDS, server.timeout_seconds)
    return Endpoint(
        provider.api if is_provider_host else "openai",
        url,
        model or provider.model,
        math.ceil(_positive(tokens or 4096, "max_output_tokens")),
        _positive(seconds or 60, "timeout_seconds"),
        keys[variable] if trusted else "",
        variable,
        is_provider_host,
        trusted,
    )


def _provider_of(model: str, read_key: Callable[[str], str]) -> Provider:
    if model:
        return next((p for p in _PROVIDERS if model.lower().startswith(p.prefix)), OPENAI)
    return next((p for p in _PROVIDERS if read_key(p.key_variable)), _ANTHROPIC)


def _check_url(url: str) -> None:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return
    raise ModelError("The models' base URL must look like https://host/v1.")


def _positive(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(value) < math.inf:
            return float(value)
    places = f"{name} in [ai] and STRATA_AI_{name.upper()}"
    raise ModelError(f"{places} take a number above 0, not {value!r}.")
