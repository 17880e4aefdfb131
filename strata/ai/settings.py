"""The server's settings for language models."""

from __future__ import annotations

import os
from collections.abc import Mapping

from strata.notebook.secrets import Confidential

API_KEY = "STRATA_AI_API_KEY"
BASE_URL = "STRATA_AI_BASE_URL"
MODEL = "STRATA_AI_MODEL"
MAX_OUTPUT_TOKENS = "STRATA_AI_MAX_OUTPUT_TOKENS"
TIMEOUT_SECONDS = "STRATA_AI_TIMEOUT_SECONDS"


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
