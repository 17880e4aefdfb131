"""The state of one server, and the folders that it serves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.disk_space import DiskSpace
from strata.environments.environment import installed_pythons
from strata.kernels.start_limiter import StartLimiter
from strata.notebook.document import load_notebook
from strata.notebook.errors import InvalidEdit, NotANotebook, NotFound
from strata.notebook.locations import file_behind, real_notebook_path
from strata.notebook.protocol import Scope
from strata.notebook.protocol.state import Config
from strata.notebook.scaffold import folder_name
from strata.server.auth import Authenticator, Caller, RateLimiter
from strata.server.broadcaster import Broadcaster
from strata.server.metrics import Metrics
from strata.server.session_options import session_options
from strata.server.settings import Settings
from strata.session.errors import SessionGone
from strata.session.events import SessionClosed
from strata.session.holds import QuiesceHolds
from strata.session.output_saver import OutputSaver
from strata.session.registry import SessionRegistry
from strata.session.session import Session
from strata.session.watching.watcher import SessionWatcher

if TYPE_CHECKING:
    from strata.server.oidc import OidcProvider

log = logging.getLogger(__name__)
_STORE_SEARCH_DEPTH = 8
_DISK_CHECK_SECONDS = 5
_READ_ONLY = "this notebook was opened only to be read"


class StorageRoot(Struct, frozen=True):
    """The folder of notebooks that a caller may use. No method accepts a path outside it."""

    root: Path  # A real path.
    holds: QuiesceHolds

    def resolve(self, path: str) -> Path:
        """The real path. A relative one starts at the root."""
        if ".." in PurePath(path).parts:
            raise InvalidEdit("a path cannot have a `..` part")
        try:
            real = real_notebook_path(self.root / path)
        except ValueError:
            raise InvalidEdit("this path holds a character that no path can") from None
        if not all(each.is_relative_to(self.root) for each in (real, file_behind(real))):
            given = self.root / path
            is_link = given.is_relative_to(self.root)
            hint = f", and {given.relative_to(self.root)} leads out by a link" if is_link else ""
            raise InvalidEdit(f"a path must be inside {self.root}{hint}")
        return real

    def path_for_new(self, parent: str, name: str) -> Path:
        """Where a new notebook with this name goes."""
        target = self.resolve(parent) / folder_name(name)
        self.holds.check_writable(target)
        return target


class ServerContext:
    """The state that one server's handlers share: its settings, callers and sessions."""

    def __init__(self, settings: Settings, describe_api: Callable[[], dict[str, Any]]) -> None:
        settings.notebook_storage_dir.mkdir(parents=True, exist_ok=True)
        self.settings = settings
        self.authenticator = Authenticator(settings)
        self.metrics = Metrics()
        rate = (settings.rate_limit_client_rps, settings.rate_limit_client_burst)
        self.limiter = RateLimiter(*rate) if settings.rate_limit_enabled else None
        self.registry = SessionRegistry(
            settings.notebook_session_ttl_seconds,
            settings.notebook_max_sessions,
            settings.notebook_session_min_available_mb,
            self.keep_disk_floor,
        )
        floor = settings.notebook_store_min_free_mb
        self.disk = DiskSpace(
            floor and floor * 2**20,
            {settings.notebook_storage_dir: _STORE_SEARCH_DEPTH},
            settings.multi_tenant_enabled,
            self.registry.holds.forbids_writes,
        )
        self._has_room: asyncio.Future[bool] | None = None
        self.broadcasters: dict[str, Broadcaster] = {}
        self._describe_api = describe_api
        self._start_limiter = StartLimiter()

    def storage(self, caller: Caller) -> StorageRoot:
        root = self.settings.notebook_storage_dir
        if self.settings.multi_tenant_enabled and not caller.has(Scope.ADMIN):
            root = root / caller.tenant
            root.mkdir(exist_ok=True)
        return StorageRoot(root, self.registry.holds)

    def broadcaster(self, session_id: str, caller: Caller) -> Broadcaster:
        """Another tenant's session looks exactly like a missing one."""
        broadcaster = self.broadcasters.get(session_id)
        is_visible = broadcaster and caller.may_see(broadcaster.session.notebook.manifest.owner)
        if (
            broadcaster
            and is_visible
            and (broadcaster.tenant == caller.tenant or caller.has(Scope.ADMIN))
        ):
            return broadcaster
        raise SessionGone("there is no such session; open the notebook by its path")

    def sessions_of(self, caller: Caller) -> list[Session]:
        sessions = self.registry.owned_by(_owner(caller))
        return [each for each in sessions if caller.may_see(each.notebook.manifest.owner)]

    async def check_visible(self, path: Path, caller: Caller) -> None:
        """Another owner's notebook looks like a missing one. An unreadable one raises its fault."""
        if caller.sees_only is not None:
            notebook = await asyncio.to_thread(load_notebook, path)
            if not caller.may_see(notebook.manifest.owner):
                raise NotANotebook("there is no notebook here", path)

    async def open_session(self, path: Path, caller: Caller, to_read: bool = False) -> Broadcaster:
        """The caller's session on `path`, made if need be. Its environment may not be ready.

        A session `to_read` is a separate one, in which no code runs.
        """
        await self.check_visible(path, caller)
        settings, holds = self.settings, self.registry.holds
        options = await session_options(settings, path, holds, self._start_limiter)
        options = replace(options, disk=self.disk)
        if to_read:
            options = replace(options, refusal=_READ_ONLY, may_run_on_save=False)

        def read() -> Broadcaster:
            """The steps that are slow in a large notebook, so they run in a thread."""
            broadcaster = Broadcaster(Session(path, options), caller.tenant, settings, self.metrics)
            broadcaster.session.runner.update()
            broadcaster.session.runner.used_files.uses()
            broadcaster.views.cells()
            return broadcaster

        async def make() -> Session:
            broadcaster = await asyncio.to_thread(read)
            session = broadcaster.session
            self.broadcasters[session.id] = broadcaster
            session.events.subscribe(lambda event: self._forget(session, event), SessionClosed)
            session.feature(SessionWatcher)
            session.feature(OutputSaver)
            log.info("session opened", extra={"notebook": str(path), "principal": caller.principal})
            return session

        tenant = caller.tenant if settings.multi_tenant_enabled else ""
        session = await self.registry.session_for(path, _owner(caller, to_read), make, tenant)
        return self.broadcasters[session.id]

    async def keep_disk_floor(self) -> bool:
        """Whether there is room for saves, after eviction. Callers share one recent answer."""
        if self._has_room is None:
            loop, root = asyncio.get_running_loop(), self.settings.notebook_storage_dir
            self._has_room = loop.run_in_executor(None, self.disk.keep_floor, root)
            self._has_room.add_done_callback(
                lambda _: loop.call_later(_DISK_CHECK_SECONDS, setattr, self, "_has_room", None)
            )
        return await asyncio.shield(self._has_room)

    async def python_versions(self) -> list[str]:
        if self.settings.notebook_python_versions:
            return self.settings.notebook_python_versions
        return await asyncio.shield(self.installed_pythons)

    @cached_property
    def installed_pythons(self) -> asyncio.Future[list[str]]:
        """Asking uv takes a moment, so the server asks as it starts."""
        return asyncio.get_running_loop().run_in_executor(None, lambda: list(installed_pythons()))

    @cached_property
    def oidc(self) -> OidcProvider:
        if self.settings.auth_mode != "oidc":
            raise NotFound("this server has no identity provider")
        from strata.server.oidc import OidcProvider

        return OidcProvider(self.settings, self.authenticator)

    @cached_property
    def description(self) -> asyncio.Future[dict[str, Any]]:
        """The OpenAPI document."""
        return asyncio.get_running_loop().run_in_executor(None, self._describe_api)

    async def config(self, caller: Caller) -> Config:
        versions = await self.python_versions()
        return Config(
            deployment_mode=self.settings.deployment_mode,
            default_parent_path=str(self.storage(caller).root),
            available_python_versions=versions,
            default_python_version=versions[0],
            python_selection_fixed=len(versions) == 1,
            registry_enabled=True,
            team_store_configured=self.settings.notebook_shared_cache is not None,
            principal=caller.principal,
            read_only=not caller.has(Scope.WRITE) or None,
            workers_panel=self.settings.notebook_workers_panel,
        )

    def _forget(self, session: Session, event: SessionClosed) -> None:
        del self.broadcasters[session.id]
        self.metrics.sessions_closed[event.reason] += 1
        log.info("session closed", extra={"notebook": str(session.path), "reason": event.reason})


def _owner(caller: Caller, to_read: bool = False) -> tuple[str, str | None, bool]:
    return caller.tenant, caller.principal, to_read
