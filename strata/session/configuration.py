"""A notebook's settings. Each change replaces a whole setting and is told to no other client."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from strata.backends.remote.config import is_allowed
from strata.kernels.choices import TRANSPORTS
from strata.notebook.errors import InvalidEdit
from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.session.errors import Forbidden
from strata.session.masking import unmask_specs, unmasked

if TYPE_CHECKING:
    from strata.session.session import Session


class Configuration:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._save = session.disk.save

    async def set_name(self, name: str) -> None:
        await self._save(lambda editor: editor.set_name(name))

    async def set_timeout(self, seconds: float | None) -> None:
        await self._save(lambda editor: editor.set_timeout(seconds))

    async def set_run_on_save(self, enabled: bool) -> None:
        await self._save(lambda editor: editor.set_run_on_save(enabled))

    async def set_ai_model(self, model: str | None) -> None:
        """None or a blank means the server's default. The table's other keys stay."""
        change = {"model": (model or "").strip() or None}
        await self._save(lambda editor: editor.set_ai(self._session.notebook.manifest.ai | change))

    async def set_env(self, env: Mapping[str, str]) -> None:
        """Secrets stay in this session's memory. The mask keeps a variable's current value."""
        session = self._session
        values = session.secrets.unmasked(env, session.notebook.manifest)
        await self._save(lambda editor: editor.set_env(values))
        session.secrets.replace_typed(values)
        session.share_secrets()

    async def set_mounts(self, mounts: Sequence[MountSpec]) -> None:
        mounts = unmask_specs(mounts, self._session.notebook.manifest.mounts)
        await self._save(lambda editor: editor.set_mounts(mounts))

    async def set_connections(self, connections: Sequence[ConnectionSpec]) -> None:
        connections = unmask_specs(connections, self._session.notebook.manifest.connections)
        await self._save(lambda editor: editor.set_connections(connections))

    async def set_workers(self, workers: Sequence[WorkerSpec]) -> None:
        if not self._session.options.workers_editable:
            raise Forbidden("this server does not let notebooks define workers")
        for worker in workers:
            if worker.config.transport not in (None, *TRANSPORTS):
                raise InvalidEdit(f"worker {worker.name}: the transport is http or signed")
        workers = unmask_specs(workers, self._session.notebook.manifest.workers)
        await self._save(lambda editor: editor.set_workers(workers))

    async def set_worker(self, name: str | None) -> None:
        session = self._session
        for worker in session.notebook.manifest.workers:
            if worker.name == name and not is_allowed(worker, session.options.remote):
                raise Forbidden(f"this server does not allow the worker {name!r}")
        await self._save(lambda editor: editor.set_worker(name))

    async def set_kernel(self, name: str | None) -> None:
        name = unmasked(name, self._session.notebook.manifest.kernel)
        await self._save(lambda editor: editor.set_kernel(name))

    async def set_secret_manager(self, routing: Mapping[str, Any]) -> None:
        await self._save(lambda editor: editor.set_secret_manager(routing))
        await self._session.secret_sync.refresh()
