"""Turns exceptions into REST replies and error frames."""

from __future__ import annotations

from typing import Any

from pydantic import ValidationError

from strata.environments.environment import SyncError
from strata.notebook import errors as notebook_errors
from strata.notebook.models import describe
from strata.notebook.protocol import ErrorCode
from strata.notebook.protocol.environment import OperationLog
from strata.notebook.ws_payloads import ErrorPayload
from strata.session import errors as session_errors

_MAX_ECHOED_CHARACTERS = 200
_STATUS: dict[type[Exception], int] = {
    session_errors.Forbidden: 403,
    notebook_errors.Withheld: 403,
    notebook_errors.NotANotebook: 404,
    notebook_errors.NotFound: 404,
    session_errors.SessionGone: 404,
    notebook_errors.AlreadyExists: 409,
    session_errors.NotebookBusy: 409,
    notebook_errors.TooLarge: 413,
    session_errors.DatabaseFailed: 502,
}


class HttpError(Exception):
    """A refusal by the server itself, rather than by a session."""

    def __init__(self, status: int, detail: Any, code: ErrorCode | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.code = code

    @classmethod
    def invalid(cls, error: ValidationError, place: str) -> HttpError:
        faults = [
            {
                "type": fault["type"],
                "loc": [place, *fault["loc"]],
                "msg": fault["msg"],
                "input": _echo(fault["input"]),
            }
            for fault in error.errors(include_url=False, include_context=False)[:20]
        ]
        return cls(422, faults)


EXPECTED = (
    HttpError,
    session_errors.SessionError,
    notebook_errors.NotebookError,
    SyncError,
    OSError,
)
"""What an operation may raise without there being a fault in the server."""


def _echo(value: object) -> object:
    if isinstance(value, str):
        return value[:_MAX_ECHOED_CHARACTERS]
    return value if isinstance(value, int) else None


def error_frame(error: Exception) -> ErrorPayload:
    match error:
        case ValidationError():
            return ErrorPayload(error=describe(error))
        case notebook_errors.SourceConflict():
            return ErrorPayload(
                error=error.message,
                code=ErrorCode.CELL_CONFLICT,
                cell_id=error.cell_id,
                source=error.source,
                source_hash=error.source_hash,
            )
        case session_errors.SessionError():
            held_by = error.held_by if isinstance(error, session_errors.CellLocked) else None
            return ErrorPayload(
                error=str(error), code=error.code, cell_id=error.cell_id, held_by=held_by
            )
        case HttpError():
            return ErrorPayload(error=str(error), code=error.code)
    return ErrorPayload(error=str(error))


def error_reply(error: Exception) -> tuple[int, Any]:
    """The status and `detail` for one of the `EXPECTED` errors."""
    if isinstance(error, HttpError):
        return error.status, error.detail
    if isinstance(error, session_errors.JobFailed):
        log = error.job.model_dump(include=set(OperationLog.model_fields))
        return 400, {"message": str(error), "operation_log": log}
    for kind, status in _STATUS.items():
        if isinstance(error, kind):
            return status, str(error)
    detail = error_frame(error).model_dump(mode="json")
    if "code" not in detail:
        return 400, str(error)
    detail["message"] = detail.pop("error")
    if isinstance(error, session_errors.EnvironmentBusy):
        detail["environment_job"] = error.job and error.job.model_dump()
    return 409, detail
