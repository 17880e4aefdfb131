"""What secret managers share: whose credentials may be used, and where they may be sent."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import field

from strata.notebook.secrets import Confidential
from strata_kernel.common.variables import redact

TIMEOUT_SECONDS = 15


class FetchError(Exception):
    """Its text is fit for the user."""


class FetchRequest(Confidential, frozen=True):
    routing: Mapping[str, Any]  # The manifest's table, which anyone may have written.
    variables: Mapping[str, str]  # Where credentials are looked for.
    confined: bool  # The machine's own credentials are not the notebook's to use.
    _used: set[str] = field(default_factory=set)

    def setting(self, key: str, default: str = "") -> str:
        return str(self.routing.get(key) or default).strip()

    def credential(self, name: str) -> str:
        return self.remember(self.variables.get(name, "").strip())

    def remember(self, credential: str) -> str:
        self._used.add(credential)
        return credential

    def without_credentials(self, text: str) -> str:
        return redact(text, self._used)

    def missing(self, what: str) -> FetchError:
        place = "among the notebook's environment variables" if self.confined else "for the server"
        return FetchError(f"Set {what} {place}.")

    def host(self, variable: str, official: Sequence[str] = ()) -> str | None:
        """The provider's own host, or the one in the server's `variable`. Never another."""
        operators = os.environ.get(variable, "").rstrip("/")
        named = self.setting("base_url").rstrip("/")
        if named and named not in (operators, *official):
            raise FetchError(
                f"Credentials are not sent to {named} on a notebook's word. If that host is "
                f"yours, start the server with {variable} set to it."
            )
        return named or operators or next(iter(official), None)
