"""Who is calling, from where and how often, and what they may do."""

from __future__ import annotations

import hmac
import ipaddress
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping

from msgspec import Struct, field

from strata.notebook.protocol import ErrorCode, Scope
from strata.server.apikeys import TENANT, KeyStore
from strata.server.errors import HttpError
from strata.server.settings import Settings

DEFAULT_TENANT = "_default"
LOCAL_IDENTITY = "local"
_MAX_CLIENTS = 10_000


class Caller(Struct, frozen=True):
    """An authenticated identity and its scopes. The default may do nothing."""

    principal: str | None = None
    tenant: str = DEFAULT_TENANT
    scopes: frozenset[str] = frozenset()
    key_id: str | None = None

    def has(self, scope: Scope) -> bool:
        return scope in self.scopes or Scope.ADMIN in self.scopes

    def require(self, *scopes: Scope) -> None:
        for scope in scopes:
            if not self.has(scope):
                raise HttpError(403, f"this needs the {scope} scope", ErrorCode.INSUFFICIENT_SCOPE)

    def identity(self, author: str | None = None) -> str:
        """A principal overrides whatever author is declared."""
        return self.principal or author or LOCAL_IDENTITY


_PERSONAL_USER = Caller(scopes=frozenset({Scope.ADMIN}))


class Authenticator:
    """The checker of credentials: an API key, a trusted proxy's headers, or none."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        folder = settings.artifact_dir if settings.auth_mode == "api_key" else None
        self._keys = KeyStore(folder) if folder else None

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """Raises 401 for missing or wrong credentials, and 400 for a bad tenant."""
        if not self._settings.is_service:
            return _PERSONAL_USER
        return self._by_key(self._keys, headers) if self._keys else self._by_proxy(headers)

    def still_valid(self, caller: Caller) -> bool:
        """False once the caller's key has been revoked or has expired."""
        return not (self._keys and caller.key_id) or self._keys.is_active(caller.key_id)

    def _by_key(self, keys: KeyStore, headers: Mapping[str, str]) -> Caller:
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (record := keys.verify(key.strip())):
            raise HttpError(401, "a valid API key is needed, as `Authorization: Bearer KEY`")
        tenant = self._tenant(record.tenant)
        return Caller(record.principal_id, tenant, frozenset(record.scopes), record.key_id)

    def _by_proxy(self, headers: Mapping[str, str]) -> Caller:
        settings = self._settings
        given = headers.get(settings.proxy_token_header, "").encode("latin-1", "replace")
        token = settings.proxy_token
        if not token or not hmac.compare_digest(given, token.get_secret_value().encode()):
            raise HttpError(401, f"{settings.proxy_token_header} is missing or wrong")
        if not (principal := headers.get(settings.principal_header, "").strip()):
            raise HttpError(401, f"{settings.principal_header} is missing")
        scopes = frozenset(headers.get(settings.scopes_header, "").split())
        return Caller(principal, self._tenant(headers.get(settings.tenant_header)), scopes)

    def _tenant(self, tenant: str | None) -> str:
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
