"""What the handlers of one server share: its settings, callers and sessions."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from strata.environments.pythons import available_python_versions
from strata.kernels.pool import StartLimiter
from strata.notebook.protocol import Scope
from strata.notebook.protocol.state import Config
from strata.server.auth import Authenticator, Caller
from strata.server.channel import Channel
from strata.server.guards import RateLimiter
from strata.server.metrics import Metrics
from strata.server.openapi import describe_api
from strata.server.routing import Route
from strata.server.settings import Settings
from strata.server.tenancy import session_options
from strata.session.errors import SessionGone
from strata.session.events import Event, SessionClosed
from strata.session.library import Library
from strata.session.registry import Limits, Registry
from strata.session.session import Session
from strata.session.watching.watcher import Watcher

log = logging.getLogger(__name__)


class Hub:
    def __init__(self, settings: Settings, routes: Sequence[Route]) -> None:
        settings.notebook_storage_dir.mkdir(parents=True, exist_ok=True)
        self.settings = settings
        self.authenticator = Authenticator(settings)
        self.metrics = Metrics()
        self.limiter = (
            RateLimiter(settings.rate_limit_client_rps, settings.rate_limit_client_burst)
            if settings.rate_limit_enabled
            else None
        )
        self.registry = Registry(
            Limits(
                settings.notebook_session_ttl_seconds,
                settings.notebook_max_sessions,
                settings.notebook_session_min_available_mb,
            )
        )
        self.channels: dict[str, Channel] = {}
        self._routes = routes
        self._limiter = StartLimiter()

    def library(self, caller: Caller) -> Library:
        root = self.settings.notebook_storage_dir
        if self.settings.multi_tenant_enabled and not caller.has(Scope.ADMIN):
            root = root / caller.tenant
            root.mkdir(exist_ok=True)
        return Library(root, self.registry.holds)

    def channel(self, session_id: str, caller: Caller) -> Channel:
        """Another tenant's session looks exactly like a missing one."""
        channel = self.channels.get(session_id)
        if channel is None or not (channel.tenant == caller.tenant or caller.has(Scope.ADMIN)):
            raise SessionGone("there is no such session; open the notebook by its path")
        return channel

    def sessions_of(self, caller: Caller) -> list[Session]:
        return self.registry.owned_by(_owner(caller))

    async def attach(self, path: Path, caller: Caller) -> Channel:
        """The caller's session on `path`, made if need be. Its environment may not be ready."""
        options = await session_options(self.settings, path, self.registry.holds)
        options = replace(options, limiter=self._limiter)

        def read() -> Channel:
            """All that takes long in a large notebook, so that the event loop need not wait."""
            channel = Channel(Session(path, options), caller.tenant, self.settings, self.metrics)
            channel.session.runner.update()
            channel.views.cells()
            return channel

        async def make() -> Session:
            channel = await asyncio.to_thread(read)
            session = channel.session
            self.channels[session.id] = channel
            session.subscribe(lambda event: self._forget(session, event))
            session.feature(Watcher)
            log.info("session opened", extra={"notebook": str(path), "principal": caller.principal})
            return session

        session = await self.registry.session_for(path, _owner(caller), make)
        return self.channels[session.id]

    async def python_versions(self) -> list[str]:
        if self.settings.notebook_python_versions:
            return self.settings.notebook_python_versions
        return await asyncio.shield(self.installed_pythons)

    @cached_property
    def installed_pythons(self) -> asyncio.Future[list[str]]:
        """Asking uv takes a moment, so the server asks as it starts."""
        return asyncio.get_running_loop().run_in_executor(None, available_python_versions)

    @cached_property
    def description(self) -> asyncio.Future[dict[str, Any]]:
        """The OpenAPI document."""
        return asyncio.get_running_loop().run_in_executor(
            None, describe_api, self._routes, self.settings
        )

    async def config(self, caller: Caller) -> Config:
        versions = await self.python_versions()
        return Config(
            deployment_mode=self.settings.deployment_mode,
            default_parent_path=str(self.library(caller).root),
            available_python_versions=versions,
            default_python_version=versions[0],
            python_selection_fixed=len(versions) == 1,
            team_store_configured=self.settings.notebook_shared_cache is not None,
            workers_panel=self.settings.notebook_workers_panel,
        )

    def _forget(self, session: Session, event: Event) -> None:
        if isinstance(event, SessionClosed):
            del self.channels[session.id]
            self.metrics.sessions_closed[event.reason] += 1
            log.info(
                "session closed", extra={"notebook": str(session.path), "reason": event.reason}
            )


def _owner(caller: Caller) -> tuple[str, str | None]:
    return caller.tenant, caller.principal
