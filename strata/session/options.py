"""The settings that a session is opened with."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import field
from msgspec.structs import replace

from strata.ai.endpoints import ModelSettings
from strata.backends.remote.config import RemoteOptions
from strata.cache.disk_space import DiskSpace
from strata.cache.store import DEFAULT_CAP_BYTES
from strata.environments.selection import PYTHON_VARIABLE
from strata.kernels.start_limiter import StartLimiter
from strata.named.location import StoreLocation
from strata.notebook.credentials import users_file
from strata.notebook.secrets import Confidential
from strata.scheduler.options import RunnerOptions
from strata.session.holds import QuiesceHolds
from strata.session.named_values import NamedValues

if TYPE_CHECKING:
    from strata.environments.sandbox import Sandbox


class SessionOptions(Confidential, frozen=True):
    """The settings of one session, chosen by the server or command that opens it."""

    pool_size: int = 2
    warm: bool = False  # Start kernels ahead of the first run.
    imports_on_demand: bool = False  # See `RunnerOptions`.
    default_timeout: float | None = None
    store_cap_bytes: int = DEFAULT_CAP_BYTES
    keep_superseded: int | None = None  # Older results for each cell; else the cap decides.
    disk: DiskSpace = DiskSpace()
    lock_seconds: float = 5
    grace_seconds: float = 60
    finish_abandoned_runs: bool = False
    may_run_on_save: bool = True
    workers_editable: bool = True
    uses_form: bool = True  # Parameters have the values that were set in the page.
    is_detached: bool = False  # It stores results, and leaves alone what other sessions show.
    loaded_by: tuple[Path, ...] = ()  # The notebooks that wait for a value of this one.
    remote: RemoteOptions = field(default_factory=RemoteOptions.from_environment)
    named_results: StoreLocation = field(default_factory=StoreLocation.from_environment)
    named_values: NamedValues | None = None  # Of the session that loads from this one.
    holds: QuiesceHolds = field(default_factory=QuiesceHolds)
    limiter: StartLimiter = field(default_factory=StartLimiter)  # Like `holds`, one for a server.
    models: ModelSettings = field(default_factory=ModelSettings.from_environment)

    inherited: Mapping[str, str] = field(default_factory=lambda: os.environ)
    """All that cells, uv, `${VAR}` and blanked secrets may see of the environment."""

    root: Path | None = None
    """If set, nothing in the notebook may lead outside this folder."""

    python: str | None = field(default_factory=lambda: os.environ.get(PYTHON_VARIABLE) or None)
    """An interpreter or an environment's folder, which comes before all that a notebook says."""

    credentials_file: Path | None = field(default_factory=users_file)
    sandbox: Sandbox | None = None
    refusal: str | None = None
    """If set, why no code may run, be it a cell or a package's build."""

    def detached(self) -> SessionOptions:
        """For a session that only computes a value for this one, and keeps no spare kernel."""
        return replace(self, pool_size=0, warm=False, uses_form=False, is_detached=True)

    def for_runner(self) -> RunnerOptions:
        return RunnerOptions(
            pool_size=self.pool_size,
            default_timeout=self.default_timeout,
            inherited=self.inherited,
            sandbox=self.sandbox,
            python=self.python,
            credentials_file=self.credentials_file,
            remote=self.remote,
            limiter=self.limiter,
            models=self.models,
            store_cap_bytes=self.store_cap_bytes,
            keep_superseded=self.keep_superseded,
            disk=self.disk,
            is_detached=self.is_detached,
            imports_on_demand=self.imports_on_demand,
        )
