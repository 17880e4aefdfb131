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
from authlib.integrations.base_client.errors import MismatchingIssuerError
from authlib.integrations.httpx_client import AsyncOAuth2Client
from joserfc.jwk import OctKey
from joserfc.jws import extract_compact
from msgspec import Struct

from strata.notebook.protocol import Scope
from strata.server.auth import Authenticator, Caller
from strata.server.cookies import SignedCookie
from strata.server.errors import HttpError
from strata.server.settings import GOOGLE_ISSUER, Settings, is_secure_url

_ATTEMPT_SECONDS = 600
_SIGNED_IN_SECONDS = 12 * 3600  # The provider is asked again after this, and may have said no.
_TIMEOUT_SECONDS = 15
_BASIC = "client_secret_basic"
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "userinfo_endpoint", "jwks_uri")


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

    async def begin(self, address: str, callback: str, page: str) -> dict[str, str]:
        """The headers that send a browser to the provider."""
        client = self._new_client()
        with _refusing(502, "the identity provider cannot be reached"):
            _check_endpoints(await client.load_server_metadata())
            made = await client.create_authorization_url(callback)
        attempt = _Attempt(made["state"], made["nonce"], made["code_verifier"], page)
        return {"Location": made["url"], **self._cookie.header(address, attempt)}

    async def finish(
        self, headers: Mapping[str, str], callback: str, code: str, state: str, error: str = ""
    ) -> tuple[Caller, str]:
        """Who has signed in, and the page that they came from."""
        attempt = self._cookie.read(headers, _Attempt)
        if not attempt or not hmac.compare_digest(attempt.state.encode(), state.encode()):
            raise HttpError(400, "this sign-in began in another browser, or too long ago")
        if error:
            raise HttpError(401, f"the identity provider answered {error}")
        client = self._new_client()
        with _refusing(401, "the identity provider did not confirm this sign-in"):
            metadata = await client.load_server_metadata()
            _check_endpoints(metadata)
            methods = metadata.get("token_endpoint_auth_methods_supported") or [_BASIC]
            if client.client_secret and _BASIC not in methods:
                client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
            token = await client.fetch_access_token(
                callback, code=code, code_verifier=attempt.code_verifier
            )
            if key := _shared_key(token["id_token"], client.client_secret):
                metadata["jwks"] = {"keys": [key]}
            issuers = {"iss": {"values": _spellings_of(metadata["issuer"])}}
            token["userinfo"] = claims = await client.parse_id_token(token, attempt.nonce, issuers)
            claims = dict(claims)
            if metadata.get("userinfo_endpoint"):
                claims = {**await client.userinfo(token=token), **claims}
        return self._caller(claims), attempt.page

    def page_of(self, headers: Mapping[str, str]) -> str:
        """The page that this browser's sign-in began on, if that is known."""
        attempt = self._cookie.read(headers, _Attempt)
        return attempt.page if attempt else ""

    def _new_client(self) -> Any:
        """One for each step, as a client keeps the provider's metadata and keys for ever."""
        settings = self._settings
        secret, issuer = settings.oidc_client_secret, settings.oidc_issuer.rstrip("/")
        return _Client(
            FrameworkIntegration("strata"),
            client_id=settings.oidc_client_id,
            client_secret=secret and secret.get_secret_value(),
            server_metadata_url=f"{issuer}/.well-known/openid-configuration",
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.oidc_request_scopes])),
                "code_challenge_method": "S256",
                "timeout": _TIMEOUT_SECONDS,
            },
        )

    def _caller(self, claims: Mapping[str, Any]) -> Caller:
        settings, name = self._settings, self._settings.oidc_principal_claim
        principal = _claim(claims, name)
        if not (isinstance(principal, str) and principal.strip() and principal.isprintable()):
            raise HttpError(403, f"the identity provider gave no {name}")
        if name == "email":
            _check_email(claims)
        for required, _, value in (each.partition("=") for each in settings.oidc_required_claims):
            found = _claim(claims, required)
            if value not in (found if isinstance(found, list) else [found]):
                raise HttpError(403, f"{principal} lacks the {required} that this server requires")
        granted = _claim(claims, settings.oidc_scopes_claim) or ()
        granted = granted.split() if isinstance(granted, str) else granted
        scopes = frozenset(map(str, [*granted, *settings.oidc_default_scopes])) & frozenset(Scope)
        if not scopes:
            raise HttpError(403, f"{principal} has no scopes here; ask the server's operator")
        tenant = self._authenticator.tenant(str(_claim(claims, settings.oidc_tenant_claim) or ""))
        return Caller(principal, tenant, scopes, expires_at=time.time() + _SIGNED_IN_SECONDS)


def _check_endpoints(metadata: Mapping[str, Any]) -> None:
    for name in _ENDPOINTS:
        if metadata.get(name) and not is_secure_url(metadata[name]):
            raise HttpError(502, f"the identity provider's {name} does not use https")


def _shared_key(id_token: str, secret: str | None) -> dict[str, Any] | None:
    """The key of a token that is signed with a MAC, such as HS256, is the client's secret."""
    header = extract_compact(id_token.encode()).headers()
    if not (secret and header["alg"].startswith("HS")):
        return None
    key = dict(OctKey.import_key(secret.encode()).as_dict(private=True))
    return key | {"kid": header["kid"]} if "kid" in header else key


def _spellings_of(issuer: str) -> list[str]:
    """Google's tokens may leave out the scheme."""
    return [issuer, issuer.removeprefix("https://")] if issuer == GOOGLE_ISSUER else [issuer]


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A claim by its name, or else by its path, such as Keycloak's `realm_access.roles`."""
    if name in claims:
        return claims[name]
    for key, inner in claims.items():
        if isinstance(inner, Mapping) and name.startswith(f"{key}."):
            return _claim(inner, name.removeprefix(f"{key}."))
    return None


def _check_email(claims: Mapping[str, Any]) -> None:
    if claims.get("email_verified") in (False, "false"):
        raise HttpError(403, "the identity provider has not verified this email address")
    # Entra ID, whose tokens have these two, passes on any address and never says `email_verified`.
    if {"tid", "ver"} <= claims.keys() and claims.get("xms_edov") not in (True, "true", "1"):
        raise HttpError(
            403,
            "Entra ID has not verified this email address; the server's operator can add the "
            "optional claim xms_edov, or set STRATA_OIDC_PRINCIPAL_CLAIM=oid",
        )


@contextmanager
def _refusing(status: int, message: str) -> Iterator[None]:
    """Authlib passes on the errors of its HTTP and JOSE libraries, whose texts may hold tokens."""
    try:
        yield
    except HttpError:
        raise
    except MismatchingIssuerError:
        reason = "STRATA_OIDC_ISSUER is not the issuer that the identity provider's metadata names"
        raise HttpError(502, reason) from None
    except Exception as error:
        raise HttpError(status, f"{message} ({type(error).__name__})") from None
