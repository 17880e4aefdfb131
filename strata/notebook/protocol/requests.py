"""The bodies and queries that the REST routes take."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import (
    IDENTIFIER,
    ConnectionSpec,
    Language,
    MountSpec,
    WorkerSpec,
    describe,
)
from strata.notebook.protocol.base import Author, Package, Source, VariantMode, WireRequest
from strata.notebook.protocol.changes import CellTexts

PathText = Annotated[str, Field(max_length=4096)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=255)]
Identifier = Annotated[str, Field(pattern=IDENTIFIER, max_length=255)]
EnvValue = Annotated[str, Field(pattern=r"^[^\x00\r\n]*$", max_length=100_000)]
PythonVersion = Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+$", max_length=16)]
RequirementsText = Annotated[str, Field(max_length=500_000)]
ShortText = Annotated[str, Field(max_length=2048)]


def _refuse_as_bad_value(
    value: Any, check: pydantic.ValidatorFunctionWrapHandler, info: pydantic.ValidationInfo
) -> Any:
    try:
        return check(value)
    except pydantic.ValidationError as error:
        raise InvalidEdit(f"{info.field_name}: {describe(error)}") from None


# For fields where clients expect 400, not 422.
_OR_400 = pydantic.WrapValidator(_refuse_as_bad_value)


class SignInRequest(WireRequest):
    key: ShortText


class OidcQuery(WireRequest):
    """`page` is where to come back to: the part of the web UI's address after the `#`."""

    page: str = Field(default="", pattern=r"^[!-~]*$", max_length=1500)


class OidcCallbackQuery(WireRequest):
    code: str = Field(default="", max_length=8192)
    state: ShortText = ""
    error: ShortText = ""


class PathRequest(WireRequest):
    path: PathText


class ParametersRequest(WireRequest):
    """The form's fields by name, spelled as a `ParameterField` is. Null is the default."""

    values: dict[Name, Annotated[str, Field(max_length=100_000)] | None] = Field(max_length=1000)


class NamedResultsQuery(WireRequest):
    session_id: ShortText | None = Field(
        default=None, description="Use this notebook's tenant, where an admin's own is another"
    )
    author: Author | None = None


class DeleteResultQuery(NamedResultsQuery):
    confirm: bool = Field(default=False, description="Must be true, as this cannot be undone")


class ValueToSave(WireRequest):
    """What a route and a tool both take to save a named result."""

    variable: Name
    name: ShortText
    aliases: list[ShortText] = Field(default=[], max_length=100)
    note: ShortText = ""
    parameters: dict[Name, Any] | None = Field(
        default=None, description="Values for the notebook's parameters, for this save only"
    )


class SaveResultRequest(ValueToSave):
    """With `parameters` the value comes from a run of its own, and else from the session."""

    author: Author | None = None


class CreateRequest(WireRequest):
    parent_path: PathText
    name: Name
    python_version: PythonVersion | None = None
    starter_cell: bool = False


class UploadedFile(WireRequest):
    filename: str
    content: Any  # An open binary file.


class ImportForm(WireRequest):
    """A multipart form. `name` defaults to the file's stem, `parent_path` to the storage root."""

    file: Annotated[UploadedFile, pydantic.WithJsonSchema({"type": "string", "format": "binary"})]
    name: Name | None = None
    parent_path: PathText = "."


class RecentsRequest(WireRequest):
    paths: list[PathText] = Field(max_length=100)


class QuiesceRequest(WireRequest):
    timeout_seconds: float = Field(default=30, ge=0, le=3600)
    max_hold_seconds: float = Field(default=600, gt=0, le=86400)


class ExportQuery(WireRequest):
    fmt: str = Field(default="zip", description="zip, markdown, html, snapshot, ipynb or script")
    include_inactive_variants: bool = False
    app_view: bool = False
    scripts: bool = Field(default=True, description="For HTML: live charts, or else no script")
    inline: bool = Field(default=False, description="For HTML: show it, in a sandbox, to print it")
    include: str = Field(default="selected", description="For a snapshot: selected, all or none")
    cells: str = Field(default="", description="For a snapshot: cell ids, separated by commas")


class AddCellRequest(WireRequest):
    """A new cell. `file` adopts a file of `cells/` that the manifest does not list.

    With `copy_of`, it takes that cell's settings, and as a variant a name of its own.
    """

    after_cell_id: str | None = None
    before_cell_id: str | None = None
    language: Language | None = None
    source: Source = ""
    file: PathText | None = None
    copy_of: str | None = None
    author: Author | None = None


class EditCellRequest(WireRequest):
    source: Source
    author: Author | None = None
    force: bool = False
    base_hash: str | None = None


class LanguageRequest(WireRequest):
    language: Language


class ReorderRequest(WireRequest):
    cell_ids: list[str]


class MoveRequest(WireRequest):
    """Where a cell goes. Give one of the two."""

    after_cell_id: str | None = None
    before_cell_id: str | None = None


class SplitRequest(WireRequest):
    offset: int = Field(ge=0, description="Where the new cell's text begins, in code points")
    base_hash: str | None = None


class MergeRequest(WireRequest):
    other_cell_id: str | None = Field(default=None, description="By default the next cell")


class RestoreRequest(WireRequest):
    after_cell_id: str | None = Field(default=None, description="By default its old place")


class RewriteRequest(WireRequest):
    edits: list[CellTexts]


class RenameRequest(WireRequest):
    offset: int = Field(ge=0, description="A place in the name, in code points")
    new_name: Name
    base_hash: str | None = None


class FormatRequest(WireRequest):
    cell_ids: list[str] | None = Field(default=None, description="By default every Python cell")


class KeepVersionRequest(WireRequest):
    """A text for a cell's history that the client is not going to save."""

    source: Source
    reason: Literal["conflict", "unsaved"] = "unsaved"
    is_tests: bool = False


class TestsRequest(WireRequest):
    source: Source


class RunQuery(WireRequest):
    background: bool = Field(default=False, description="wait for its turn if another run is on")
    author: Author | None = None


class ExecuteQuery(RunQuery):
    mode: str = Field(default="normal", description="normal, rerun or force")
    replay: bool = Field(default=False, description="allow replays that repeat side effects")


class HistoryQuery(WireRequest):
    cell_id: str | None = None
    grouped: bool = Field(default=False, description="Fold each stretch of typing into one version")


class BlobQuery(WireRequest):
    mime: str | None = Field(default=None, description="One item of the display's MIME bundle")


class PictureQuery(WireRequest):
    path: PathText = Field(description="As a Markdown cell writes it, without percent-encoding")


class AssetQuery(WireRequest):
    name: PathText = Field(description="Such as `nbextensions/anywidget/index.js`")


class IterationsQuery(WireRequest):
    variable: str | None = None
    last: int = Field(default=0, ge=0, description="Only this many, from the end. 0: all")


class TableFilter(WireRequest):
    col: str
    op: Literal["eq", "ne", "gt", "ge", "lt", "le", "between", "contains", "is_null", "not_null"]
    value: Any = None
    value2: Any = None


class ArtifactQuery(WireRequest):
    artifact_uri: str


class TableViewQuery(ArtifactQuery):
    sort_by: str | None = None
    sort_dir: Annotated[Literal["asc", "desc"], _OR_400] = "asc"
    search: str | None = None
    formatted: bool = Field(default=False, description="Also give, and search, the shown text")
    filters: Annotated[
        pydantic.Json[list[TableFilter]] | None, BeforeValidator(lambda text: text or None), _OR_400
    ] = None


class TablePageQuery(TableViewQuery):
    offset: Annotated[int, AfterValidator(lambda rows: max(rows, 0))] = 0
    limit: int = Field(default=100, description="Clamped to 1-500")


class TableTextQuery(TableViewQuery):
    offset: int = Field(ge=0, description="The row's place in the view")
    column: str


class TableExportQuery(TableViewQuery):
    index: bool | None = Field(
        default=None, description="Whether to add a plain integer index. Unset: unless it is 0, 1…"
    )
    fmt: Annotated[Literal["csv", "parquet"], _OR_400] = "csv"


class NameRequest(WireRequest):
    name: Name


class EnvRequest(WireRequest):
    env: dict[Identifier, EnvValue]


class VariableRequest(WireRequest):
    name: Identifier
    value: EnvValue
    secret: bool | None = None


class TimeoutRequest(WireRequest):
    timeout: float | None = Field(default=None, gt=0, le=86400)


class RunOnSaveRequest(WireRequest):
    run_on_save: bool


class AiRequest(WireRequest):
    """The notebook's model. Null or blank means the server's default."""

    model: ShortText | None = None


class MountsRequest(WireRequest):
    mounts: list[MountSpec]


class ConnectionsRequest(WireRequest):
    connections: list[ConnectionSpec]


class WorkersQuery(WireRequest):
    refresh: bool = False


class WorkersRequest(WireRequest):
    workers: list[WorkerSpec]


class WorkerRequest(WireRequest):
    worker: ShortText | None = None


class KernelRequest(WireRequest):
    kernel: ShortText | None = None


class VariantGroupRequest(WireRequest):
    active: str | None = None
    mode: VariantMode | None = None


class AuthorRequest(WireRequest):
    author: Author | None = None


class SecretManagerRequest(WireRequest):
    provider: ShortText | None = None
    project_id: ShortText | None = None
    environment: ShortText | None = None
    path: ShortText | None = None
    base_url: ShortText | None = None


class JobRequest(WireRequest):
    action: Literal["add", "remove", "sync", "import"]
    package: Package | None = None
    requirements: RequirementsText | None = None
    environment_yaml: RequirementsText | None = None


class PythonVersionRequest(WireRequest):
    python_version: PythonVersion


class PackageRequest(WireRequest):
    package: Package
    cell_id: str | None = None  # Add it to the Python that this cell runs in.


class RequirementsRequest(WireRequest):
    requirements: RequirementsText


class EnvironmentYamlRequest(WireRequest):
    environment_yaml: RequirementsText
