"""`${VAR}` in a connection's or a mount's settings, filled in where the settings are used."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
SHORTEST_SECRET = 6  # Anything shorter turns up in ordinary text.
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL", re.IGNORECASE)


@lru_cache(4096)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def environment_secrets() -> list[str]:
    """Including those that the server does not know of, such as a `.env` file's."""
    values = (os.environ[name] for name in os.environ if is_secret_name(name))
    return [value for value in values if len(value) >= SHORTEST_SECRET]


class UnsetVariable(Exception):
    """A setting refers to an environment variable that is not set."""

    def __str__(self) -> str:
        return (
            f"${{{self.args[0]}}}, which is not set. Set it among the notebook's environment "
            "variables, or in its secret manager."
        )


def fill_in_variables(value: Any) -> Any:
    """Replace each `${VAR}` from this process's environment, which is all the notebook may see."""
    if isinstance(value, dict):
        return {key: fill_in_variables(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(fill_in_variables, value))
    return VARIABLE.sub(_look_up, value) if isinstance(value, str) else value


def is_in_a_login(before: str, after: str) -> bool:
    return "://" in before and "@" in after


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        for spelling in {secret, quote(secret, safe=""), quote_plus(secret)}:
            text = text.replace(spelling, "***")
    return text


def _look_up(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise UnsetVariable(match[1])
    in_a_login = is_in_a_login(match.string[: match.start()], match.string[match.end() :])
    return quote(os.environ[match[1]], safe="") if in_a_login else os.environ[match[1]]
