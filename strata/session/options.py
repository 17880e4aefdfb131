"""A session's options."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import field

from strata.ai.endpoints import ModelSettings
from strata.backends.remote.config import RemoteOptions
from strata.cache.store import DEFAULT_CAP_BYTES
from strata.kernels.executor import StartLimiter
from strata.notebook.limits import DEFAULT_TIMEOUT_SECONDS
from strata.notebook.secrets import Confidential
from strata.scheduler.runner import RunnerOptions
from strata.session.state import QuiesceHolds

if TYPE_CHECKING:
    from strata.environments.sandbox import Sandbox


class SessionOptions(Confidential, frozen=True):
    """The settings of one session, chosen by the server or command that opens it."""

    pool_size: int = 2
    warm: bool = False  # Start kernels ahead of the first run.
    default_timeout: float = DEFAULT_TIMEOUT_SECONDS
    store_cap_bytes: int = DEFAULT_CAP_BYTES
    keep_superseded: int | None = None  # Older results for each cell; else the cap decides.
    lock_seconds: float = 5
    grace_seconds: float = 60
    finish_abandoned_runs: bool = False
    may_run_on_save: bool = True
    workers_editable: bool = True
    remote: RemoteOptions = field(default_factory=RemoteOptions.from_environment)
    holds: QuiesceHolds = field(default_factory=QuiesceHolds)
    limiter: StartLimiter = field(default_factory=StartLimiter)  # Like `holds`, one for a server.
    models: ModelSettings = field(default_factory=ModelSettings.from_environment)

    inherited: Mapping[str, str] = field(default_factory=lambda: os.environ)
    """All that cells, uv, `${VAR}` and blanked secrets may see of the environment."""

    root: Path | None = None
    """If set, nothing in the notebook may lead outside this folder."""

    sandbox: Sandbox | None = None
    refusal: str | None = None
    """If set, why no code may run, be it a cell or a package's build."""

    def for_runner(self) -> RunnerOptions:
        return RunnerOptions(
            pool_size=self.pool_size,
            default_timeout=self.default_timeout,
            inherited=self.inherited,
            sandbox=self.sandbox,
            remote=self.remote,
            limiter=self.limiter,
            models=self.models,
            store_cap_bytes=self.store_cap_bytes,
            keep_superseded=self.keep_superseded,
        )
