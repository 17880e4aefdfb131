"""What secret managers share: whose credentials may be used, and where they may be sent."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from msgspec import field

from strata.notebook.secrets import Confidential
from strata_kernel.common.variables import redact

PATIENCE_SECONDS = 15
_LONGEST_REASON = 300
_WORTH_A_RETRY = (429, 500, 502, 503, 504)
_LONGEST_WAIT_SECONDS = 5  # A notebook is waiting to open.


class FetchError(Exception):
    """Its text is fit for the user."""


class Request(Confidential, frozen=True):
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


class Manager(Protocol):
    def fetch(self, request: Request) -> Mapping[str, str]:
        """Blocks. Raises `FetchError`."""


def call(method: str, url: str, credentials: str, **options: Any) -> Any:
    """The JSON that `url` answers with. A redirect is an error, since it could lead anywhere."""
    import httpx

    host = "/".join(url.split("/")[:3])
    try:
        reply = httpx.request(method, url, timeout=PATIENCE_SECONDS, **options)
        if reply.status_code in _WORTH_A_RETRY and _asked_wait(reply) <= _LONGEST_WAIT_SECONDS:
            time.sleep(_asked_wait(reply))
            reply = httpx.request(method, url, timeout=PATIENCE_SECONDS, **options)
    except (httpx.LocalProtocolError, UnicodeError):
        raise FetchError(f"{credentials} holds characters that no token has.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise FetchError(f"Could not reach {host}: {str(error) or 'it timed out'}") from None
    if reply.is_success:
        return reply.json()
    try:
        body = reply.json()
        reason = str(body.get("message") or " ".join(body["messages"]))[:_LONGEST_REASON]
    except (ValueError, LookupError, AttributeError, TypeError):
        reason = reply.reason_phrase
    advice = f"Check {credentials}." if reply.status_code in (401, 403) else ""
    advice = "Check [secret_manager]." if reply.status_code in (400, 404, 422) else advice
    advice = f"Refresh in {wait} s." if (wait := _asked_wait(reply)) else advice
    raise FetchError(f"{host} answered {reply.status_code}: {reason.rstrip('.')}. {advice}".strip())


def _asked_wait(reply: Any) -> int:
    seconds = reply.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
