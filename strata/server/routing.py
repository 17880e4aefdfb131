"""What a route declares. The one declaration gives routing, validation, scopes and OpenAPI."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO

from msgspec import Struct
from pydantic import BaseModel

from strata.notebook.protocol import Scope
from strata.server.auth import Caller
from strata.server.broadcaster import Broadcaster
from strata.server.context import ServerContext, StorageRoot
from strata.session.session import Session
from strata.session.views import Views

MAX_BODY_BYTES = 16 * 2**20
SESSION = "notebook_id"  # The path parameter that holds a session's id, as the protocol spells it.

_PARAMETER = re.compile(r"\{(\w+)(\*?)\}")


class Download(Struct, frozen=True):
    """A reply that is not JSON. With a `filename` it is an attachment."""

    content: bytes | Path | IO[bytes]
    media_type: str
    filename: str | None = None
    headers: Mapping[str, str] | None = None


class WithStatus(Struct, frozen=True):
    """A reply whose status is not its route's usual one."""

    status: int
    reply: BaseModel | Download


Reply = BaseModel | Download | WithStatus


class RouteRequest(Struct, frozen=True, dict=True):
    """One request, as a route's function sees it."""

    server: ServerContext
    caller: Caller
    headers: Mapping[str, str]
    session_id: str | None

    @cached_property
    def broadcaster(self) -> Broadcaster:
        return self.server.broadcaster(self.session_id or "", self.caller)

    @property
    def session(self) -> Session:
        return self.broadcaster.session

    @property
    def views(self) -> Views:
        return self.broadcaster.views

    @property
    def storage(self) -> StorageRoot:
        """The folder that this caller may use."""
        return self.server.storage(self.caller)


class Route(Struct, frozen=True):
    """An entry of the route table.

    `handler` gets the `RouteRequest`, the validated body, form or query, then path parameters by
    name. In `path`, `{name}` is one segment and `{name*}` may hold slashes.
    """

    method: str
    path: str
    handler: Callable[..., Reply | Awaitable[Reply]]
    reply: type[BaseModel] | None  # None for a `Download`.
    scopes: tuple[Scope, ...] = (Scope.EXECUTE,)  # Forgetting to classify must not open it up.
    body: type[BaseModel] | None = None
    form: type[BaseModel] | None = None
    query: type[BaseModel] | None = None
    raw: bool = False  # `handler` gets the body's bytes.
    status: int = 200
    max_bytes: int = MAX_BODY_BYTES
    public: bool = False  # Needs no credentials.
    personal_only: bool = False
    rate_limited: bool = True

    @property
    def pattern(self) -> str:
        parts = _PARAMETER.split(self.path)
        groups = [
            f"(?P<{name}>{'.+' if star else '[^/]+'})"
            for name, star in zip(parts[1::3], parts[2::3], strict=True)
        ]
        return "".join(
            re.escape(text) + group for text, group in zip(parts[::3], [*groups, ""], strict=True)
        )

    @property
    def parameters(self) -> list[str]:
        return [name for name, _ in _PARAMETER.findall(self.path)]

    @property
    def keeps_session_alive(self) -> bool:
        """Whether calling it keeps a session from being closed as idle."""
        return any(scope is not Scope.READ for scope in self.scopes)
