"""A whole notebook and its graph, as clients see them."""

from datetime import datetime
from typing import Any, Literal

from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.notebook.protocol.base import RunKind, RunOutcome, VariantMode, WireModel, absent
from strata.notebook.protocol.cells import CellView
from strata.notebook.protocol.environment import EnvironmentStatus


class Edge(WireModel):
    """A dependency between two cells. `variable` is empty for `# @after`."""

    from_cell_id: str
    to_cell_id: str
    variable: str


class Graph(WireModel):
    edges: list[Edge]
    roots: list[str]
    leaves: list[str]
    topological_order: list[str]


class DagView(Graph):
    variable_producer: dict[str, str]
    error: str | None = absent()


class VariantMember(WireModel):
    cell_id: str
    name: str
    is_active: bool


class VariantGroupView(WireModel):
    group: str
    active_name: str
    active_cell_id: str
    mode: VariantMode
    members: list[VariantMember]


class MalformedConnectionView(WireModel):
    name: str
    body: Any
    error: str


class FileDiagnostic(WireModel):
    """A reason why a file cannot be loaded. The session keeps the last good state meanwhile."""

    file: str
    line: int | None
    message: str


class EnvStatus(WireModel):
    """A notebook's environment variables. `env_session_only` names secrets not in the manifest."""

    env: dict[str, str]
    env_sources: dict[str, str]
    env_session_only: list[str]
    secret_env: list[str]
    env_fetch_error: str | None
    env_fetched_at: str | None
    secret_manager_config: dict[str, Any]


class QueuedRun(WireModel):
    request_id: str
    kind: RunKind
    cell_id: str | None
    owner: str


class RunEnding(WireModel):
    """How the last run ended. `not_run` is what was taken off the queue because of that."""

    outcome: RunOutcome
    reason: str
    cell_id: str | None
    duration_ms: float
    finished_at: float
    not_run: list[QueuedRun]


class RunQueueView(WireModel):
    """The background run in progress, and those that wait."""

    current: QueuedRun | None
    waiting: list[QueuedRun]
    is_stopping: bool
    last_ending: RunEnding | None


class NotebookView(EnvStatus, EnvironmentStatus):
    """The notebook's snapshot. `id` is the manifest's `notebook_id`, not the session's."""

    id: str
    name: str
    worker: str | None
    timeout: float | None
    kernel: str | None
    working_dir: str | None
    run_on_save: bool
    ai: dict[str, Any]
    created_at: datetime | None
    updated_at: datetime | None
    workers: list[WorkerSpec]
    mounts: list[MountSpec]
    connections: list[ConnectionSpec]
    malformed_connections: list[MalformedConnectionView]
    catalogs: dict[str, Any]
    r: dict[str, Any]
    variant_groups: list[VariantGroupView]
    variant_active_selections: dict[str, str]
    variant_modes: dict[str, str]
    diagnostics: list[FileDiagnostic]
    unlisted_files: list[str]
    running_cell_ids: list[str] | None
    run_queue: RunQueueView
    cells: list[CellView]


class Config(WireModel):
    """The options that this server offers the caller."""

    deployment_mode: Literal["personal", "service"]
    default_parent_path: str
    available_python_versions: list[str]
    default_python_version: str
    python_selection_fixed: bool
    registry_enabled: bool = False
    team_store_configured: bool = False
    principal: str | None = absent()
    read_only: bool | None = absent()  # The caller may not create or edit notebooks.
    workers_panel: Literal["shown", "hidden"]


class Opened(NotebookView, Config):
    """The reply to opening a notebook: its state, the session and the server's options."""

    session_id: str
    path: str
    dag: DagView


class HealthCheck(WireModel):
    checked_at: int
    health: str
    error: str | None = None
    duration_ms: int | None = None


class CatalogWorker(WireModel):
    name: str
    backend: str | None
    runtime_id: str | None = None
    config: dict[str, Any] = {}
    source: Literal["builtin", "notebook", "server", "referenced"]
    health: Literal["healthy", "unavailable", "unknown"]
    allowed: bool = True
    enabled: bool = True
    transport: str | None = None
    health_url: str | None = None
    health_checked_at: int | None = None
    last_error: str | None = None
    health_history: list[HealthCheck] = []


class Catalog(WireModel):
    """The workers that a notebook can use."""

    workers: list[CatalogWorker]
    definitions_editable: bool
    health_checked_at: int
