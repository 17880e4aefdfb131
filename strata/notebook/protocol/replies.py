"""The replies of the REST routes."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.notebook.protocol import state
from strata.notebook.protocol.base import CellStatus, WireModel, absent
from strata.notebook.protocol.cells import (
    CellView,
    Display,
    FormattedRows,
    RunReport,
    SavedOutput,
    TestReport,
)
from strata.notebook.protocol.changes import UndoStep
from strata.notebook.protocol.environment import Dependency, EnvInfo, OperationLog


class ErrorReply(WireModel):
    """An error. `detail` is text, an object with `message` and `code`, or for 422 a list."""

    detail: str | dict[str, Any] | list[dict[str, Any]]


class Health(WireModel):
    status: Literal["ok", "ready", "unavailable"]
    checks: dict[str, bool] | None = absent()


class DiscoveredNotebook(WireModel):
    path: str
    name: str | None = None
    notebook_id: str | None = None
    updated_at: datetime | None = None
    edited_at: datetime | None = None  # Unlike `updated_at`, it follows the cells' files too.
    is_file: bool | None = absent()  # It is an .ipynb or a script.


class DiscoverReply(WireModel):
    root: str
    notebooks: list[DiscoveredNotebook]


class IpynbReport(WireModel):
    markdown_cells: int
    code_cells: int
    suppressed_outputs: int
    skipped_cells: list[str]
    translated_magics: list[str] = []  # These three stay empty: such lines run as they are.
    dropped_magics: list[str] = []
    dropped_shells: list[str] = []
    captured_deps: list[str]
    warnings: list[str]
    report_path: str | None = None
    report_text: str


class ImportedIpynb(state.Opened):
    import_report: IpynbReport


class SnapshotReport(WireModel):
    imported_artifacts: int
    replaced_notebook_id: str | None
    by_reference_cells: list[str]


class ImportedSnapshot(state.Opened):
    import_report: SnapshotReport


class RecentsReply(WireModel):
    valid: list[str]


class SessionSummary(WireModel):
    session_id: str
    name: str
    path: str
    notebook_id: str
    created_at: datetime | None
    updated_at: datetime | None


class SessionsReply(WireModel):
    sessions: list[SessionSummary]


class ClosedReply(WireModel):
    closed: bool = True
    session_id: str
    path: str


class DeletedReply(WireModel):
    deleted: bool = True
    path: str
    session_id: str | None = absent()
    name: str | None = absent()


class QuiesceReply(WireModel):
    path: str
    notebooks: list[str]
    cancelled_cells: dict[str, list[str]]
    hold_expires_in_seconds: float


class ReleaseReply(WireModel):
    path: str
    released: bool


class WithCells(WireModel):
    cells: list[CellView]


class CellsReply(WithCells):
    notebook_id: str


class SavedOutputsReply(WireModel):
    outputs: list[SavedOutput]


class EditCellReply(WithCells):
    cell: CellView
    dag: state.DagView


class GraphWithVariants(state.Graph):
    variant_groups: list[state.VariantGroupView]


class VariantsReply(WithCells):
    variant_groups: list[state.VariantGroupView]


class NewVariantReply(VariantsReply):
    new_variant_name: str
    new_cell_id: str


class DeleteCellReply(VariantsReply):
    message: str
    cell_id: str
    dag: GraphWithVariants
    undo: UndoStep | None


class ChangeReply(WithCells):
    """A structural change. `cell_id` is the cell that it restored, moved, made or merged into."""

    cell_id: str
    undo: UndoStep | None


class RenameReply(ChangeReply):
    """`left_in` lists the cells that still have the old name, as in a string or a comment."""

    count: int
    left_in: list[str]


class FormatReply(WithCells):
    """`undo` is null if nothing changed. `skipped` lists the cells with a syntax error."""

    undo: UndoStep | None
    skipped: list[str]


class ExecuteReply(RunReport):
    status: Literal["ready", "error"]
    displays: list[Display]
    display: Display | None
    error: str | None
    traceback: str | None
    error_code: str | None = absent()
    suggest_install: str | None = absent()
    suggest_install_language: str | None = absent()
    repeats: dict[str, str] | None = absent()  # By cell: why it was replayed, or ran twice.


class SignInReply(WireModel):
    """`methods` has "token", "key" and "oidc" as the server takes them."""

    methods: list[str]


class CancelReply(WireModel):
    cell_id: str
    cancelled: bool
    status: CellStatus


class TestsReply(TestReport):
    cell_id: str


class SourceVersion(WireModel):
    id: str
    cell_id: str
    file: str
    saved_at: datetime
    reason: str
    source: str
    autosaves: int = 0


class HistoryReply(WireModel):
    versions: list[SourceVersion]


class KeptReply(WireModel):
    cell_id: str


class DeletedCell(WireModel):
    cell_id: str
    language: str
    file: str | None
    source: str
    test_source: str
    deleted_at: datetime


class DeletedCellsReply(WireModel):
    cells: list[DeletedCell]


class Iteration(WireModel):
    iteration: int
    artifact_uri: str
    artifact_id: str
    version: int
    content_type: str
    byte_size: int
    row_count: int | None
    created_at: float


class VariableSummary(WireModel):
    """A line about a value. A container's or a text's `shape` is its length."""

    type: str
    shape: list[int] | None = None
    text: str = ""
    is_table: bool = False


class VariablesReply(WireModel):
    cells: dict[str, dict[str, VariableSummary]]


class LoopPass(WireModel):
    """One pass of a loop, with the variables that it wrote. `table_uri` is a carried table's."""

    iteration: int
    duration_ms: float
    variables: dict[str, VariableSummary]
    table_uri: str | None


LoopEnding = Literal["until", "max_iter", "failed", "stopped"]


class FilesAddress(WireModel):
    """The address that stands for the working folder. It lasts as long as the session."""

    url: str


class IterationsReply(WireModel):
    """`iterations` has only the passes that stored the variable. `count` is of all that ended."""

    cell_id: str
    variable: str | None
    iterations: list[Iteration]
    passes: list[LoopPass] = []
    count: int = 0
    ending: LoopEnding | None = None


class TableReply(WireModel):
    cell_id: str
    artifact_uri: str
    pageable: bool
    total: int = 0


class TablePage(TableReply):
    columns: list[str] = []
    rows: list[list[Any]] = []
    offset: int = 0
    limit: int = 0
    sort_by: str | None = None
    sort_dir: Literal["asc", "desc"] = "asc"
    formatted: FormattedRows | None = absent()


class TableText(WireModel):
    text: str | None


class ColumnSummary(WireModel):
    name: str
    dtype: str
    nulls: int
    distinct: int | None
    min: Any = None
    max: Any = None
    range: list[str] | None = absent()  # `min` and `max` as they are shown.


class TableSummary(TableReply):
    columns: list[ColumnSummary] = []


class NameReply(WireModel):
    notebook_id: str
    name: str


class EnvReply(state.EnvStatus, WithCells):
    pass


class TimeoutReply(WithCells):
    timeout: float | None


class RunOnSaveReply(WireModel):
    run_on_save: bool


class AiReply(WireModel):
    ai: dict[str, Any]


class MountsReply(WithCells):
    mounts: list[MountSpec]


class ConnectionsReply(WireModel):
    connections: list[ConnectionSpec]


class SavedConnectionsReply(ConnectionsReply, WithCells):
    malformed_connections: list[state.MalformedConnectionView]


class SchemaColumn(WireModel):
    name: str
    type: str
    nullable: bool | None


class SchemaTable(WireModel, serialize_by_alias=True, validate_by_name=True):
    catalog: str | None
    schema_name: str | None = Field(alias="schema")
    name: str
    columns: list[SchemaColumn]


class SchemaReply(WireModel):
    connection: str
    driver: str
    tables: list[SchemaTable]


class WorkersReply(state.Catalog):
    configured_workers: list[WorkerSpec]


class WorkerReply(state.Catalog, WithCells):
    worker: str | None


class InstalledKernel(WireModel):
    """A kernelspec. `support` says how its cells run, and `problem` why they cannot."""

    name: str
    display_name: str
    language: str
    support: Literal["python", "r", "other"]
    path: str
    problem: str | None


class KernelsReply(WireModel):
    kernels: list[InstalledKernel]


class KernelReply(WithCells):
    kernel: str | None


class JobReply(EnvInfo, WithCells):
    pass


class JobAccepted(JobReply):
    accepted: bool = True
    reason: str | None = absent()


class EnvChange(JobReply):
    """The result of a finished change to the environment."""

    success: bool = True
    lockfile_changed: bool
    stale_cell_count: int
    stale_cell_ids: list[str]
    warm_pool_reset: bool
    operation_log: OperationLog
    package: str | None = absent()
    imported_count: int | None = absent()
    warnings: list[str] | None = absent()


class ImportPreview(EnvInfo):
    preview_dependencies: list[Dependency]
    additions: list[Dependency]
    removals: list[Dependency]
    unchanged: list[Dependency]
    normalized_requirements: list[str]
    imported_count: int
    warnings: list[str]
