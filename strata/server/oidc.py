"""Signing in through an OpenID Connect provider, by the authorization code flow with PKCE."""

from __future__ import annotations

import hmac
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from authlib.integrations.base_client import BaseApp, FrameworkIntegration
from authlib.integrations.base_client.async_app import AsyncOAuth2Mixin
from authlib.integrations.base_client.async_openid import AsyncOpenIDMixin
from authlib.integrations.httpx_client import AsyncOAuth2Client
from msgspec import Struct

from strata.notebook.protocol import Scope
from strata.server.auth import Authenticator, Caller
from strata.server.cookies import SignedCookie
from strata.server.errors import HttpError
from strata.server.settings import Settings

_ATTEMPT_SECONDS = 600
_SIGNED_IN_SECONDS = 12 * 3600  # The provider is asked again after this, and may have said no.
_TIMEOUT_SECONDS = 15


class _Client(AsyncOAuth2Mixin, AsyncOpenIDMixin, BaseApp):
    """Authlib's client, without a web framework."""

    client_cls = AsyncOAuth2Client


class _Attempt(Struct, frozen=True):
    """A sign-in that has gone to the provider. The browser that began it holds this."""

    state: str
    nonce: str
    code_verifier: str
    page: str


class OidcProvider:
    """The provider that the settings name. `callback` is the address that it sends people to."""

    def __init__(self, settings: Settings, authenticator: Authenticator) -> None:
        self._settings, self._authenticator = settings, authenticator
        self._cookie = SignedCookie("strata_oidc", authenticator.signing_secret, _ATTEMPT_SECONDS)
        secret, issuer = settings.oidc_client_secret, settings.oidc_issuer.rstrip("/")
        self._client: Any = _Client(
            FrameworkIntegration("strata"),
            client_id=settings.oidc_client_id,
            client_secret=secret and secret.get_secret_value(),
            server_metadata_url=f"{issuer}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(settings.oidc_request_scopes),
                "code_challenge_method": "S256",
                "timeout": _TIMEOUT_SECONDS,
            },
        )

    async def begin(self, address: str, callback: str, page: str) -> dict[str, str]:
        """The headers that send a browser to the provider."""
        with _refusing(502, "the identity provider cannot be reached"):
            made = await self._client.create_authorization_url(callback)
        attempt = _Attempt(made["state"], made["nonce"], made["code_verifier"], page)
        return {"Location": made["url"], **self._cookie.header(address, attempt)}

    async def finish(
        self, headers: Mapping[str, str], callback: str, code: str, state: str
    ) -> tuple[Caller, str]:
        """Who has signed in, and the page that they came from."""
        attempt = self._cookie.read(headers, _Attempt)
        if not attempt or not hmac.compare_digest(attempt.state.encode(), state.encode()):
            raise HttpError(400, "this sign-in began in another browser, or too long ago")
        with _refusing(401, "the identity provider did not confirm this sign-in"):
            token = await self._client.fetch_access_token(
                callback, code=code, code_verifier=attempt.code_verifier
            )
            token["userinfo"] = claims = await self._client.parse_id_token(token, attempt.nonce)
            claims = dict(claims)
            if self._client.server_metadata.get("userinfo_endpoint"):
                claims = {**await self._client.userinfo(token=token), **claims}
        return self._caller(claims), attempt.page

    def _caller(self, claims: Mapping[str, Any]) -> Caller:
        settings, name = self._settings, self._settings.oidc_principal_claim
        principal = claims.get(name)
        if not (isinstance(principal, str) and principal.strip() and principal.isprintable()):
            raise HttpError(403, f"the identity provider gave no {name}")
        if name == "email" and claims.get("email_verified") in (False, "false"):
            raise HttpError(403, "the identity provider has not verified this email address")
        granted = claims.get(settings.oidc_scopes_claim) or ()
        granted = granted.split() if isinstance(granted, str) else granted
        scopes = frozenset(map(str, [*granted, *settings.oidc_default_scopes])) & frozenset(Scope)
        if not scopes:
            raise HttpError(403, f"{principal} has no scopes here; ask the server's operator")
        tenant = self._authenticator.tenant(str(claims.get(settings.oidc_tenant_claim) or ""))
        return Caller(principal, tenant, scopes, expires_at=time.time() + _SIGNED_IN_SECONDS)


@contextmanager
def _refusing(status: int, message: str) -> Iterator[None]:
    """Authlib passes on the errors of its HTTP and JOSE libraries, whose texts may hold tokens."""
    try:
        yield
    except Exception as error:
        raise HttpError(status, f"{message} ({type(error).__name__})") from None
