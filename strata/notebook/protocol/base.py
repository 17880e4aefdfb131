"""What all wire models share."""

from functools import partial
from operator import is_
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from strata.notebook.limits import MAX_SOURCE_CHARACTERS


class WireRequest(BaseModel):
    """The base of every model that a client sends. Unknown fields are ignored."""

    model_config = ConfigDict(defer_build=True)


class WireModel(BaseModel):
    """The base of every model that the server sends. Only `absent()` fields may be left out."""

    model_config = ConfigDict(defer_build=True, json_schema_serialization_defaults_required=True)


def absent() -> Any:
    """The default of a field that is left out, rather than sent as null, while it is None."""
    return Field(default=None, exclude_if=partial(is_, None))


def _printable(author: str) -> str:
    return "".join(filter(str.isprintable, author)).strip()[:128]


Author = Annotated[str, AfterValidator(_printable)]
Source = Annotated[str, Field(max_length=MAX_SOURCE_CHARACTERS)]
Package = Annotated[str, Field(min_length=1, max_length=200)]
CellStatus = Literal["idle", "running", "ready", "stale", "error"]
StalenessReason = Literal["self", "upstream", "env", "forced"]
CauseKind = Literal[
    "source_changed",
    "input_changed",
    "env_changed",
    "file_changed",
    "module_changed",
    "upstream_not_ready",
]
Stream = Literal["stdout", "stderr"]
RunMode = Literal["normal", "rerun", "force"]
RunKind = Literal["cell", "all", "stale", "tests", "widget"]
RunOutcome = Literal["ok", "failed", "stopped"]
InspectAt = Literal["inputs", "failure", "frames"]
DebugStatus = Literal["starting", "running", "paused", "ended"]
VariantMode = Literal["switch", "sweep"]
CloseReason = Literal["idle", "session_limit", "memory", "closed", "deleted", "shutdown"]
