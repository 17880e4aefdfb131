"""Who is calling, from where and how often, and what they may do."""

from __future__ import annotations

import hmac
import ipaddress
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping

from msgspec import Struct, field
from msgspec.structs import replace

from strata.notebook.protocol import ErrorCode, Scope
from strata.server.apikeys import TENANT, KeyStore
from strata.server.cookies import SignedCookie
from strata.server.errors import HttpError
from strata.server.settings import Settings

DEFAULT_TENANT = "_default"
LOCAL_IDENTITY = "local"
_MAX_CLIENTS = 10_000
_SIGNED_IN_SECONDS = 7 * 86_400
_NEEDS_TOKEN = (
    "this server belongs to another user. Open the address that it printed, or send the token in "
    "that address as `Authorization: Bearer TOKEN`"
)


class Caller(Struct, frozen=True):
    """An authenticated identity and its scopes. The default may do nothing."""

    principal: str | None = None
    tenant: str = DEFAULT_TENANT
    scopes: frozenset[str] = frozenset()
    key_id: str | None = None
    sign_in_id: str | None = None  # Of the cookie that they hold.
    expires_at: float | None = None
    sees_only: str | None = None  # If set, notebooks that have another `owner` are hidden.

    def may_see(self, owner: str | None) -> bool:
        return self.sees_only is None or not owner or owner == self.sees_only

    def has(self, scope: Scope) -> bool:
        return scope in self.scopes or Scope.ADMIN in self.scopes

    def require(self, *scopes: Scope) -> None:
        for scope in scopes:
            if not self.has(scope):
                raise HttpError(403, f"this needs the {scope} scope", ErrorCode.INSUFFICIENT_SCOPE)

    def identity(self, author: str | None = None) -> str:
        """A principal overrides whatever author is declared."""
        return self.principal or author or LOCAL_IDENTITY


PERSONAL_USER = Caller(scopes=frozenset({Scope.ADMIN}))


class Authenticator:
    """The checker of credentials: a key or token, a cookie, a trusted proxy, or the OS user."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        folder = settings.artifact_dir if settings.takes_keys else None
        self._keys = KeyStore(folder) if folder else None
        self.token = settings.token.get_secret_value() if settings.token else secrets.token_hex(24)
        self.signing_secret = self._keys.signing_secret() if self._keys else self.token
        self._cookie = SignedCookie("strata", self.signing_secret, _SIGNED_IN_SECONDS)

    def authenticate(self, headers: Mapping[str, str], is_own_user: Callable[[], bool]) -> Caller:
        """Raises 401 for missing or wrong credentials, and 400 for a bad tenant."""
        settings = self._settings
        if settings.auth_mode == "trusted_proxy":
            return self._by_proxy(headers)
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            caller = self.by_key(key)
        else:
            caller = self._cookie.read(headers, Caller)
            caller = caller if caller and self.still_valid(caller) else None
        if settings.is_service:
            if caller is None:
                raise HttpError(401, "a valid API key is needed, as `Authorization: Bearer KEY`")
            return caller
        if caller is None and not is_own_user():
            raise HttpError(401, _NEEDS_TOKEN)
        if not settings.personal_mode_user_header:
            return PERSONAL_USER
        user = headers.get(settings.personal_mode_user_header, "").strip()
        # The server's own user has the files anyway, so nothing is hidden from them.
        return replace(PERSONAL_USER, sees_only=user or (None if is_own_user() else ""))

    def by_key(self, key: str) -> Caller | None:
        """Whoever holds an API key or, on a personal server, its token."""
        if not self._settings.is_service:
            given = key.strip().encode(errors="replace")
            return PERSONAL_USER if hmac.compare_digest(given, self.token.encode()) else None
        if not (self._keys and (record := self._keys.verify(key.strip()))):
            return None
        tenant = self.tenant(record.tenant)
        return Caller(record.principal_id, tenant, frozenset(record.scopes), record.key_id)

    def sign_in(self, address: str, caller: Caller) -> dict[str, str]:
        """The header that gives a browser a cookie for the server at `address`."""
        expires_at = caller.expires_at or time.time() + _SIGNED_IN_SECONDS
        caller = replace(caller, sign_in_id=secrets.token_hex(16), expires_at=expires_at)
        return self._cookie.header(address, caller)

    def sign_out(self, address: str, headers: Mapping[str, str]) -> dict[str, str]:
        """The header that removes the cookie. In a service, its copies and sockets end as well."""
        caller = self._cookie.read(headers, Caller)
        if self._keys and caller and caller.sign_in_id and caller.expires_at:
            self._keys.end_sign_in(caller.sign_in_id, caller.expires_at)
        return self._cookie.header(address, None)

    def still_valid(self, caller: Caller) -> bool:
        """False once the caller's key has been revoked or has expired, or their sign-in ended."""
        if caller.expires_at is not None and caller.expires_at < time.time():
            return False
        if self._keys and caller.sign_in_id and self._keys.has_ended(caller.sign_in_id):
            return False
        return not (self._keys and caller.key_id) or self._keys.is_active(caller.key_id)

    def _by_proxy(self, headers: Mapping[str, str]) -> Caller:
        settings = self._settings
        given = headers.get(settings.proxy_token_header, "").encode("latin-1", "replace")
        token = settings.proxy_token
        if not token or not hmac.compare_digest(given, token.get_secret_value().encode()):
            raise HttpError(401, f"{settings.proxy_token_header} is missing or wrong")
        if not (principal := headers.get(settings.principal_header, "").strip()):
            raise HttpError(401, f"{settings.principal_header} is missing")
        scopes = frozenset(headers.get(settings.scopes_header, "").split())
        return Caller(principal, self.tenant(headers.get(settings.tenant_header)), scopes)

    def tenant(self, tenant: str | None) -> str:
        if not tenant and self._settings.require_tenant_header:
            raise HttpError(400, f"a tenant is required ({self._settings.tenant_header})")
        if tenant and not TENANT.fullmatch(tenant):
            raise HttpError(400, f"a tenant must match {TENANT.pattern}")
        return tenant or DEFAULT_TENANT


def host_allowed(settings: Settings, host_name: str) -> bool:
    """A page that rebinds its own DNS name to this machine still sends that name as `Host`."""
    if settings.is_service and not settings.allowed_hosts:
        return True
    names = ("localhost", settings.host, *settings.allowed_hosts)
    if host_name.lower() in (name.lower() for name in names):
        return True
    try:
        ipaddress.ip_address(host_name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return False
    return True


def origin_allowed(settings: Settings, origin: str, host: str) -> bool:
    allowed = (f"http://{host}", f"https://{host}", *settings.cors_allow_origins)
    return origin.lower() in (entry.lower().rstrip("/") for entry in allowed)


class RateLimiter(Struct):
    """A token bucket for each client."""

    _per_second: float
    _burst: float
    _buckets: OrderedDict[Hashable, tuple[float, float]] = field(default_factory=OrderedDict)

    def delay(self, client: Hashable) -> float:
        """0 if the request may go ahead, else the seconds until one may."""
        now = time.monotonic()
        tokens, then = self._buckets.pop(client, (self._burst, now))
        tokens = min(self._burst, tokens + (now - then) * self._per_second)
        self._buckets[client] = (tokens - 1 if tokens >= 1 else tokens, now)
        if len(self._buckets) > _MAX_CLIENTS:
            self._buckets.popitem(last=False)
        return max(0, (1 - tokens) / self._per_second)
