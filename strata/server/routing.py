"""What a route declares. The one declaration gives routing, validation, scopes and OpenAPI."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import IO, Any, get_args, get_type_hints

from msgspec import Struct
from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from strata.notebook.protocol import Scope
from strata.notebook.protocol.replies import ErrorReply
from strata.server.auth import Caller
from strata.server.broadcaster import Broadcaster
from strata.server.context import ServerContext, StorageRoot
from strata.server.settings import Settings
from strata.session.session import Session
from strata.session.views import Views

MAX_BODY_BYTES = 16 * 2**20
SESSION = "notebook_id"  # The path parameter that holds a session's id, as the protocol spells it.

_PARAMETER = re.compile(r"\{(\w+)(\*?)\}")
Schema = dict[str, Any]
ModelRef = tuple[type[BaseModel], JsonSchemaMode]

_SESSION_NOTE = "The `session_id` that opening the notebook returned, not the manifest's id."


class Download(Struct, frozen=True):
    """A reply that is not JSON. With a `filename` it is an attachment."""

    content: bytes | IO[bytes]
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
    address: str = ""  # The server's, as the caller's browser knows it, without a final slash.
    is_own_user: Callable[[], bool] = bool  # Whether the server's OS user made the connection.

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


class Route(Struct, frozen=True, dict=True):
    """An entry of the route table.

    `handler` gets the `RouteRequest`, then a parameter named `body`, `form` or `query`, which is
    validated against its annotation, then path parameters by name. In `path`, `{name}` is one
    segment and `{name*}` may hold slashes.
    """

    method: str
    path: str
    handler: Callable[..., Reply | Awaitable[Reply]]
    scopes: tuple[Scope, ...] = (Scope.EXECUTE,)  # Forgetting to classify must not open it up.
    body_model: type[BaseModel] | None = None  # For a handler that can take several.
    status: int = 200
    max_bytes: int = MAX_BODY_BYTES
    public: bool = False  # Needs no credentials.
    personal_only: bool = False
    rate_limited: bool = True

    @cached_property
    def hints(self) -> dict[str, Any]:
        """The handler's annotations, by parameter."""
        hints = get_type_hints(self.handler)
        return hints | {"body": self.body_model} if self.body_model else hints

    @property
    def reply(self) -> type[BaseModel] | None:
        """The usual reply's model, which comes first in a union. None for a `Download`."""
        usual, *_ = get_args(self.hints["return"]) or [self.hints["return"]]
        return usual if issubclass(usual, BaseModel) else None

    @property
    def pattern(self) -> str:
        def group(parameter: re.Match[str]) -> str:
            return f"(?P<{parameter[1]}>{'.+' if parameter[2] else '[^/]+'})"

        return _PARAMETER.sub(group, self.path.replace(".", r"\."))


def describe_api(routes: Sequence[Route], settings: Settings) -> Schema:
    """The OpenAPI description."""
    from importlib.metadata import version

    refs = [(ErrorReply, "serialization"), *(ref for route in routes for ref in _model_refs(route))]
    references, schemas = models_json_schema(
        list(dict.fromkeys(refs)),  # type: ignore[arg-type]
        ref_template="#/components/schemas/{model}",
    )
    paths: dict[str, Schema] = {}
    for route in routes:
        operation = _operation(route, references.__getitem__)
        paths.setdefault(route.path.replace("*}", "}"), {})[route.method.lower()] = operation
    security = _security_schemes(settings)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Strata", "version": version("strata-jupyter")},
        "servers": [{"url": settings.public_base_path or "/"}],
        "paths": paths,
        "security": [{name: [] for name in security}],
        "components": {"schemas": schemas["$defs"], "securitySchemes": security},
    }


def _model_refs(route: Route) -> Iterator[ModelRef]:
    if route.reply:
        yield route.reply, "serialization"
    if model := route.hints.get("body") or route.hints.get("form"):
        yield model, "validation"


def _operation(route: Route, refer: Callable[[ModelRef], Schema]) -> Schema:
    def json(model: type[BaseModel]) -> Schema:
        return {"application/json": {"schema": refer((model, "serialization"))}}

    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n")
    operation: Schema = {
        "operationId": f"{route.method} {route.path}",
        "summary": summary or route.handler.__name__.replace("_", " ").capitalize(),
        "description": description.strip(),
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "parameters": list(_parameters(route)),
        "responses": {
            str(route.status): {
                "description": "Success",
                "content": json(route.reply) if route.reply else {"*/*": {}},
            },
            "default": {"description": "A refusal", "content": json(ErrorReply)},
        },
        "x-scopes": list(route.scopes),
    }
    if route.public:
        operation["security"] = []
    if model := route.hints.get("body") or route.hints.get("form"):
        media_type = "application/json" if "body" in route.hints else "multipart/form-data"
        operation["requestBody"] = {
            "required": any(field.is_required() for field in model.model_fields.values()),
            "content": {media_type: {"schema": refer((model, "validation"))}},
        }
    return operation


def _parameters(route: Route) -> Iterator[Schema]:
    for name, _ in _PARAMETER.findall(route.path):
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        yield parameter | ({"description": _SESSION_NOTE} if name == SESSION else {})
    query = route.hints["query"].model_json_schema() if "query" in route.hints else {}
    for name, schema in query.get("properties", {}).items():
        given = schema.get("anyOf", [schema])[0]  # A query has no null.
        given.pop("contentSchema", None)
        yield {
            "name": name,
            "in": "query",
            "required": name in query.get("required", ()),
            "schema": schema if "anyOf" not in schema else given,
            "description": schema.get("description", ""),
        }


def _security_schemes(settings: Settings) -> Schema:
    if settings.takes_keys:
        return {"key": {"type": "http", "scheme": "bearer"}}
    headers = (
        settings.proxy_token_header,
        settings.principal_header,
        settings.scopes_header,
        settings.tenant_header,
    )
    schemes = {name: {"type": "apiKey", "in": "header", "name": name} for name in headers}
    return schemes if settings.is_service else {}
