"""What the operator can set about how notebooks run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field

from strata.ai.endpoints import ModelSettings
from strata.backends.remote.config import RemoteOptions
from strata.cache.disk_space import DiskSpace
from strata.cache.store import DEFAULT_CAP_BYTES
from strata.environments.sandbox import Sandbox
from strata.kernels.start_limiter import StartLimiter


class RunnerOptions(Struct, frozen=True):
    """The operator's settings for running a notebook."""

    pool_size: int = 2
    default_timeout: float | None = None
    store_cap_bytes: int = DEFAULT_CAP_BYTES
    keep_superseded: int | None = None  # Older results for each cell. If None, the cap decides.
    disk: DiskSpace = DiskSpace()
    inherited: Mapping[str, str] = field(default_factory=lambda: os.environ)
    sandbox: Sandbox | None = None
    python: str | None = None  # From `--python`.
    credentials_file: Path | None = None
    models: ModelSettings = field(default_factory=ModelSettings.from_environment)
    remote: RemoteOptions = field(default_factory=RemoteOptions)
    limiter: StartLimiter = field(default_factory=StartLimiter)
    imports_on_demand: bool = False  # Spares import libraries only once a cell could start early.
    is_detached: bool = False  # See `TraceCache`.
