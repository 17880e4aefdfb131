"""Keeps a session's fetched secrets in step with the manifest's `[secret_manager]`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from strata.session.events import NotebookChanged

if TYPE_CHECKING:
    from strata.session.session import Session


class SecretSync:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._routing: Mapping[str, Any] = {}  # What the secrets in hand were fetched for.
        self._one_at_a_time = asyncio.Lock()

    @property
    def is_behind(self) -> bool:
        return self._routing != self._session.notebook.manifest.secret_manager

    async def catch_up(self) -> None:
        """Fetch if the manifest names another place than it did."""
        async with self._one_at_a_time:
            if self.is_behind:
                await self._fetch()

    async def refresh(self) -> None:
        """A failure is left in `secrets.fetch_error`, and the secrets from the same place stay."""
        async with self._one_at_a_time:
            await self._fetch()

    def follow_manifest(self) -> None:
        """For an edit on disk, which no caller waits for."""

        async def follow() -> None:
            await self.catch_up()
            self._session.emit(NotebookChanged())

        if self.is_behind:
            self._session.spawn(follow())

    async def _fetch(self) -> None:
        from strata.session.secret_managers import FetchError, Request, fetch

        session, secrets = self._session, self._session.secrets
        routing = session.notebook.manifest.secret_manager
        confined = session.options.root is not None
        given = (*session.notebook.manifest.env.items(), *secrets.typed.items())
        typed = {name: value for name, value in given if value}
        variables = {**(session.options.inherited if confined else os.environ), **typed}
        try:
            request = Request(routing, variables, confined)
            secrets.fetched = await asyncio.to_thread(fetch, request) if routing else {}
            secrets.fetched_at = datetime.now(UTC).isoformat() if routing else None
            secrets.fetch_error = None
        except FetchError as error:
            secrets.fetch_error = str(error)
            if routing != self._routing:
                secrets.fetched, secrets.fetched_at = {}, None
        self._routing, secrets.provider = routing, str(routing.get("provider", ""))
        session.share_secrets()
