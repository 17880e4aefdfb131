"""What the operator has decided about workers and the shared cache. A notebook has no say."""

from __future__ import annotations

import os
from collections.abc import Mapping

from msgspec import Struct

from strata.notebook.secrets import Confidential


class Grant(Confidential, frozen=True):
    """A worker that notebooks may use, and the one token that may go to it."""

    url: str
    token_env: str | None = None
    token: str | None = None

    @classmethod
    def parse(cls, entry: str, tenant: str, variables: Mapping[str, str]) -> Grant:
        """From `URL` or `VARIABLE=URL`, where `{tenant}` stands for the tenant."""
        name, found, url = entry.replace("{tenant}", tenant).partition("=")
        return cls(url, name, variables.get(name)) if found else cls(name)


class RemoteOptions(Struct, frozen=True):
    tenant: str = ""
    grants: tuple[Grant, ...] | None = None  # None lets a notebook name any worker.
    signed_store: str | None = None
    shared_cache: str | None = None
    shared_cache_mode: str = "write"

    @classmethod
    def from_environment(cls) -> RemoteOptions:
        """For the command line, which has no time to import the server's settings."""
        return cls(
            signed_store=os.environ.get("STRATA_NOTEBOOK_WORKER_STORE") or None,
            shared_cache=os.environ.get("STRATA_NOTEBOOK_SHARED_CACHE") or None,
            shared_cache_mode=os.environ.get("STRATA_NOTEBOOK_SHARED_CACHE_MODE") or "write",
        )
