"""What the client raises."""

from __future__ import annotations

import json
from typing import Any


class ServerError(Exception):
    """A refusal, or without a `status` a server that could not be reached."""

    def __init__(self, message: str, status: int | None = None, detail: Any = None) -> None:
        super().__init__(message)
        self.status = status
        self.detail = detail

    @property
    def code(self) -> str | None:
        return self.detail.get("code") if isinstance(self.detail, dict) else None

    @classmethod
    def from_reply(cls, status: int, body: str) -> ServerError:
        try:
            detail = json.loads(body)["detail"]
        except (ValueError, KeyError, TypeError):
            return cls(f"the server answered {status}: {body[:200].strip()}", status)
        match detail:
            case {"message": message}:
                return cls(str(message), status, detail)
            case [{"loc": [*_, field], "msg": message}, *_]:
                return cls(f"{field}: {message}", status, detail)
        return cls(str(detail), status, detail)
