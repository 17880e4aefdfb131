"""The OpenAPI description, made from the route table."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from strata.notebook.protocol.replies import ErrorReply
from strata.server.routing import SESSION, Route
from strata.server.settings import Settings

Schema = dict[str, Any]
ModelRef = tuple[type[BaseModel], JsonSchemaMode]

_SESSION_NOTE = "The `session_id` that opening the notebook returned, not the manifest's id."


def describe_api(routes: Sequence[Route], settings: Settings) -> Schema:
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
    if model := route.body or route.form:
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
    if model := route.body or route.form:
        media_type = "application/json" if route.body else "multipart/form-data"
        operation["requestBody"] = {
            "required": any(field.is_required() for field in model.model_fields.values()),
            "content": {media_type: {"schema": refer((model, "validation"))}},
        }
    return operation


def _parameters(route: Route) -> Iterator[Schema]:
    for name in route.parameters:
        parameter = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        yield parameter | ({"description": _SESSION_NOTE} if name == SESSION else {})
    query = route.query.model_json_schema() if route.query else {}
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
    if settings.auth_mode == "api_key":
        return {"key": {"type": "http", "scheme": "bearer"}}
    headers = (
        settings.proxy_token_header,
        settings.principal_header,
        settings.scopes_header,
        settings.tenant_header,
    )
    schemes = {name: {"type": "apiKey", "in": "header", "name": name} for name in headers}
    return schemes if settings.is_service else {}
