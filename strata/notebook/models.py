"""The schema of notebook.toml.

These models only read. A save edits the file's own text, so keys they do not know survive it.
"""

from __future__ import annotations

from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from strata.notebook.limits import MAX_TIMEOUT_SECONDS

Language = Literal["python", "markdown", "sql", "prompt", "r", "widget"]
LANGUAGES: tuple[Language, ...] = get_args(Language)
EXTENSIONS: dict[str, str] = {
    "python": ".py",
    "markdown": ".md",
    "sql": ".sql",
    "prompt": ".prompt",
    "r": ".R",
    "widget": ".py",
}
DRIVERS = ("duckdb", "sqlite", "postgresql", "snowflake", "bigquery", "mysql", "sqlalchemy")
MOUNT_SCHEMES = ("file", "s3", "gs", "gcs", "az", "azure", "abfs")
SECRET_MANAGER_KEYS = ("provider", "project_id", "environment", "path", "base_url")
VARIANT_MODES = ("switch", "sweep")
# The tags that Strata acts on, as papermill and nbclient spell them. Each is also an annotation.
PARAMETERS, SKIP_EXECUTION, RAISES_EXCEPTION = "parameters", "skip-execution", "raises-exception"
KNOWN_TAGS = (PARAMETERS, SKIP_EXECUTION, RAISES_EXCEPTION)
ORDER_STEP = 100  # The usual gap between the `order` values of neighbouring cells.

IDENTIFIER = r"^[a-zA-Z_][a-zA-Z0-9_]*$"
WORKER_NAME = r"^[a-zA-Z0-9][a-zA-Z0-9._-]*$"


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _as_text(value: object) -> object:
    """People write `PORT = 8080` and `id = 1` without quotes."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | date) else value


def _in_utc(timestamp: datetime) -> datetime:
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


Text = Annotated[str, BeforeValidator(_as_text)]
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$"), BeforeValidator(_as_text)]
Identifier = Annotated[str, Field(pattern=IDENTIFIER)]
Timeout = Annotated[float, Field(gt=0, le=MAX_TIMEOUT_SECONDS)]
Timestamp = Annotated[datetime, AfterValidator(_in_utc)]
Env = dict[
    Annotated[str, Field(pattern=r"^[^=\x00]+$")],
    Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(_as_text)],
]


class _ManifestTable(BaseModel):
    """The base of notebook.toml's tables."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class MountSpec(_ManifestTable):
    """A folder, local or remote, that cells see as a `Path` variable."""

    name: Identifier
    uri: str = Field(min_length=1)
    mode: Annotated[Literal["ro", "rw"], BeforeValidator(_lowered)] = "ro"
    pin: Text | None = None
    options: dict[str, Any] = {}
    credential: str | None = None


class WorkerConfig(_ManifestTable):
    """How to reach a worker. A backend's own keys are allowed too."""

    model_config = ConfigDict(extra="allow")

    url: str | None = None
    transport: str | None = None
    token_env: str | None = None
    token: str | None = None


class WorkerSpec(_ManifestTable):
    """A place where cells can run."""

    name: str = Field(pattern=WORKER_NAME)
    backend: Literal["local", "executor", "gateway"] = "local"
    runtime_id: Text | None = None
    config: WorkerConfig = Field(default_factory=WorkerConfig)


class ConnectionSpec(_ManifestTable):
    """A database that SQL cells can name. The driver's own keys are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    name: Identifier
    driver: Annotated[str, Field(min_length=1), BeforeValidator(_lowered)]
    auth: dict[str, Text] = {}
    options: dict[str, Any] = {}
    credential: str | None = None


class MalformedBlock(_ManifestTable):
    """A connection or worker that failed validation, as it was written."""

    name: str
    body: dict[str, Any]
    error: str


class VariantGroup(_ManifestTable):
    """The manifest's choice of a group's active variant. An unknown mode acts as "switch"."""

    group: Text
    active: Text = ""
    mode: str = "switch"


class CellEntry(_ManifestTable):
    """One cell's entry in the manifest. Its source is in `cells/<file>`."""

    id: Line
    file: Line
    language: Annotated[Language, BeforeValidator(_lowered)] = "python"
    order: float = Field(default=0.0, allow_inf_nan=False)
    worker: str | None = None
    timeout: Timeout | None = None
    env: Env = Field(default_factory=dict)
    mounts: list[MountSpec] = Field(default_factory=list)
    kernel: str | None = None
    tags: list[Text] = Field(default_factory=list)
    title: Text | None = None  # A label, as on a script's `# %%` line.
    raw: bool = False  # A Markdown cell that is shown as it is, like Jupyter's raw cells.
    attachments: dict[str, dict[str, str]] = Field(default_factory=dict)
    created_by: str | None = None
    updated_by: str | None = None


_NOT_FOR_CELLS = ("cells", "name", "owner", "created_at", "updated_at", "run_on_save")


class NotebookToml(_ManifestTable):
    """The whole manifest. Bad connections and workers are set aside, not refused."""

    notebook_id: Line
    name: Text = "Untitled Notebook"
    owner: str | None = None
    created_at: Timestamp | None = None
    updated_at: Timestamp | None = None
    worker: str | None = None
    timeout: Timeout | None = None
    kernel: str | None = None
    python: Line | None = None  # An interpreter, or an environment's folder.
    working_dir: Line | None = None
    run_on_save: bool = False
    env: Env = {}
    secret_env: list[Text] = []  # Variables that are secret whatever their names.
    ai: dict[str, Any] = {}
    secret_manager: dict[str, Any] = {}
    catalogs: dict[str, Any] = {}
    r: dict[str, Any] = {}
    mounts: list[MountSpec] = []
    workers: list[WorkerSpec] = []
    connections: list[ConnectionSpec] = []
    malformed_workers: list[MalformedBlock] = []
    malformed_connections: list[MalformedBlock] = []
    variant_groups: list[VariantGroup] = Field(default=[], validation_alias="variant_group")
    cells: list[CellEntry] = []

    @pydantic.model_validator(mode="before")
    @classmethod
    def _separate_malformed(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for kind, spec in (("connection", ConnectionSpec), ("worker", WorkerSpec)):
            blocks = named_blocks(data.get(f"{kind}s", []))
            if blocks is None:
                continue  # Not blocks at all, which the field's own validation reports.
            checked = [check_block(spec, name, body) for name, body in blocks]
            data[f"{kind}s"] = [block for block in checked if isinstance(block, spec)]
            data[f"malformed_{kind}s"] = [
                *(block for block in checked if isinstance(block, MalformedBlock)),
                *_read_malformed(kind, spec, data.get(f"malformed_{kind}", [])),
            ]
        if isinstance(routing := data.get("secret_manager"), dict):
            data["secret_manager"] = {k: v for k, v in routing.items() if k in SECRET_MANAGER_KEYS}
        return data

    def cell_settings(self) -> dict[str, Any]:
        """The notebook's settings that may bear on a cell."""
        return {key: value for key, value in vars(self).items() if key not in _NOT_FOR_CELLS}

    def connection(self, name: str) -> ConnectionSpec | None:
        return next((spec for spec in self.connections if spec.name == name), None)


def named_blocks(blocks: object) -> list[tuple[str, Any]] | None:
    """(name, body) of each block in a table of tables, or in an array of tables with names."""
    if isinstance(blocks, dict):
        return list(blocks.items())
    if isinstance(blocks, list):
        return [(str(b.get("name", "")) if isinstance(b, dict) else "", b) for b in blocks]
    return None


def check_block(
    spec: type[ConnectionSpec] | type[WorkerSpec], name: str, body: object
) -> ConnectionSpec | WorkerSpec | MalformedBlock:
    if isinstance(body, spec):
        return body
    if not isinstance(body, dict):
        return MalformedBlock(name=name, body={"value": body}, error="it must be a table")
    try:
        return spec.model_validate(body | {"name": name})
    except ValidationError as error:
        return MalformedBlock(name=name, body=body, error=describe(error))


def _read_malformed(
    kind: str, spec: type[ConnectionSpec] | type[WorkerSpec], entries: object
) -> list[MalformedBlock]:
    """The blocks that an earlier save moved under `[[malformed_<kind>]]`."""
    found = []
    for name, entry in named_blocks(entries) or []:
        body = entry.get("body", entry) if isinstance(entry, dict) else entry
        block = check_block(spec, name, body)
        if not isinstance(block, MalformedBlock):
            advice = f"it is valid now: move it from malformed_{kind} back to {kind}s"
            block = MalformedBlock(name=name, body=body, error=advice)
        found.append(block)
    return found


def describe(error: ValidationError) -> str:
    """The first error of a validation, as `key: what is wrong`."""
    first = error.errors()[0]
    key = ".".join(part for part in first["loc"] if isinstance(part, str) and part != "[key]")
    if first["type"] == "missing":
        return f"{key} is missing"
    return f"{key}: {first['msg']}" if key else first["msg"]
