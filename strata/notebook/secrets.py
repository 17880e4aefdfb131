"""Which values are secret, and what stands in for them on disk and on the wire."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

MASK = "__strata_masked__"

_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL", re.IGNORECASE)
_INDIRECTION = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
_PASSWORD_IN_URI = re.compile(r"(://[^/@:]*):(?!\$\{)[^/@]+@")


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def indirection(value: object) -> str | None:
    """The variable that a `${VAR}` value names; None for any other value."""
    match = _INDIRECTION.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


def without_password(uri: str) -> str:
    return _PASSWORD_IN_URI.sub(r"\1@", uri)


def masked(env: Mapping[str, str], also: Collection[str] = ()) -> dict[str, str]:
    """`env` as a client may see it. `also` names more variables to hide, such as fetched ones."""
    return {
        name: MASK if value and (name in also or is_secret_name(name)) else value
        for name, value in env.items()
    }
