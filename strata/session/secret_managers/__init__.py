"""Fetching a notebook's variables from a secret manager."""

from __future__ import annotations

import re

from strata.session.secret_managers import aws, rest
from strata.session.secret_managers.base import FetchError, FetchRequest

__all__ = ["FetchError", "FetchRequest", "fetch"]

_PROVIDERS = {"infisical": rest.fetch_infisical, "doppler": rest.fetch_doppler}
_PROVIDERS |= dict.fromkeys(("aws", "aws_secrets_manager", "aws-secrets-manager"), aws.fetch)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def fetch(request: FetchRequest) -> dict[str, str]:
    """The secrets that can be environment variables. Blocks. Raises `FetchError`."""
    provider = request.setting("provider").lower()
    if provider not in _PROVIDERS:
        raise FetchError(f"The provider is infisical, doppler or aws, not {provider!r}.")
    try:
        found = _PROVIDERS[provider](request)
        return {k: v for k, v in found.items() if _NAME.fullmatch(k) and v and "\0" not in v}
    except FetchError as error:
        raise FetchError(request.without_credentials(str(error))) from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise FetchError(f"The answer from {provider} was not in the expected form.") from None
