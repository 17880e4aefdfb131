"""The Tornado application, put together from the route table and the frame table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from tornado.web import Application

from strata.server.frames import FRAMES
from strata.server.handlers import RouteHandler, log_request
from strata.server.hub import Hub
from strata.server.mcp.route import MCP_ROUTE
from strata.server.pages import BUILD, PageHandler
from strata.server.routes import BASE, ROUTES
from strata.server.routing import Route
from strata.server.settings import Settings
from strata.server.socket import MAX_FRAME_BYTES, Connection


def make_app(settings: Settings) -> Application:
    """Its `Hub` is `app.settings["hub"]`."""
    rules: list[tuple[str, Any, dict[str, Any]]] = [
        (BASE + "/ws/(?P<session_id>[^/]+)", Connection, {"frames": FRAMES}),
        *((path, RouteHandler, {"routes": routes}) for path, routes in _by_pattern(ROUTES).items()),
        (MCP_ROUTE.pattern + "/?", RouteHandler, {"routes": {MCP_ROUTE.method: MCP_ROUTE}}),
        ("/v1/.*", RouteHandler, {"routes": {}}),
        ("/?(.*)", PageHandler, {"path": BUILD}),
    ]
    # A proxy may or may not strip the public prefix.
    prefix = f"(?:{re.escape(settings.public_base_path)})?" if settings.public_base_path else ""
    return Application(
        [(prefix + pattern, handler, arguments) for pattern, handler, arguments in rules],
        hub=Hub(settings, ROUTES),
        log_function=log_request,
        websocket_max_message_size=MAX_FRAME_BYTES,
        websocket_ping_interval=30,  # Or a tab whose network vanished would never count as gone.
    )


def _by_pattern(routes: Sequence[Route]) -> dict[str, dict[str, Route]]:
    grouped: dict[str, dict[str, Route]] = {}
    for route in routes:
        grouped.setdefault(route.pattern, {})[route.method] = route
    return grouped
