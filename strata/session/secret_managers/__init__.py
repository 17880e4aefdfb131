"""Secret managers. Each module has `fetch`, as `base.Manager` describes it."""

from __future__ import annotations

import importlib
import re

from strata.session.secret_managers.base import FetchError, Manager, Request

__all__ = ["FetchError", "Request", "fetch"]

_MODULES = {"infisical": "infisical", "doppler": "doppler", "aws": "aws"}
_MODULES |= dict.fromkeys(("aws_secrets_manager", "aws-secrets-manager"), "aws")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def fetch(request: Request) -> dict[str, str]:
    """The secrets that can be environment variables. Blocks. Raises `FetchError`."""
    provider = request.setting("provider").lower()
    if provider not in _MODULES:
        raise FetchError(f"The provider is infisical, doppler or aws, not {provider!r}.")
    manager: Manager = importlib.import_module(f"{__name__}.{_MODULES[provider]}")
    try:
        found = manager.fetch(request)
        return {k: v for k, v in found.items() if _NAME.fullmatch(k) and v and "\0" not in v}
    except FetchError as error:
        raise FetchError(request.without_credentials(str(error))) from None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise FetchError(f"The answer from {provider} was not in the expected form.") from None
