"""Checks on where a request comes from, and on how often."""

from __future__ import annotations

import ipaddress
import time
from collections import OrderedDict
from collections.abc import Hashable

from strata.server.settings import Settings

_MAX_CLIENTS = 10_000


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


class RateLimiter:
    """A token bucket for each client."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst = burst
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def delay(self, client: Hashable) -> float:
        """0 if the request may go ahead, else the seconds until one may."""
        now = time.monotonic()
        tokens, then = self._buckets.pop(client, (self._burst, now))
        tokens = min(self._burst, tokens + (now - then) * self._per_second)
        self._buckets[client] = (tokens - 1 if tokens >= 1 else tokens, now)
        if len(self._buckets) > _MAX_CLIENTS:
            self._buckets.popitem(last=False)
        return max(0, (1 - tokens) / self._per_second)
