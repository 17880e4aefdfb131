"""The Tornado application: the route table, the frame table and the web UI's pages."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import Any

from tornado.web import Application, StaticFileHandler

from strata.server.context import ServerContext
from strata.server.errors import HttpError
from strata.server.frames import FRAMES
from strata.server.handlers import BaseHandler, RouteHandler, log_request
from strata.server.routes import BASE, MCP_ROUTE, ROUTES, SIGN_IN_ROUTES
from strata.server.routing import Route, describe_api
from strata.server.settings import Settings
from strata.server.socket import MAX_FRAME_BYTES, ClientSocket

BUILD = Path(__file__).parents[1] / "static"

_NAMED_BY_CONTENT = re.compile(r"assets/[^/]+-[\w-]{8}\.\w+")
_NOT_BUILT = """\
<!doctype html>
<meta charset="utf-8">
<title>Strata</title>
<h1>The web UI has not been built</h1>
<p>The server works, but it has no pages. Install Strata again, without STRATA_SKIP_UI_BUILD.
If it runs from a checkout, run this there instead, then reload:</p>
<pre>scripts/build-ui</pre>
<p>The API is described at <a href="{base}/openapi.json">openapi.json</a>.</p>
"""


def make_app(settings: Settings) -> Application:
    """Its `ServerContext` is `app.settings["server"]`."""
    by_pattern: dict[str, dict[str, Route]] = {}
    for route in (*ROUTES, *SIGN_IN_ROUTES):
        by_pattern.setdefault(route.pattern, {})[route.method] = route
    rules: list[tuple[str, Any, dict[str, Any]]] = [
        (BASE + "/ws/(?P<session_id>[^/]+)", ClientSocket, {"frames": FRAMES}),
        *((path, RouteHandler, {"routes": routes}) for path, routes in by_pattern.items()),
        (MCP_ROUTE.pattern + "/?", RouteHandler, {"routes": {MCP_ROUTE.method: MCP_ROUTE}}),
        ("/v1/.*", RouteHandler, {"routes": {}}),
        ("/?(.*)", PageHandler, {"path": BUILD}),
    ]
    # A proxy may or may not strip the public prefix.
    prefix = f"(?:{re.escape(settings.public_base_path)})?" if settings.public_base_path else ""
    return Application(
        [(prefix + pattern, handler, arguments) for pattern, handler, arguments in rules],
        server=ServerContext(settings, partial(describe_api, ROUTES, settings)),
        log_function=log_request,
        websocket_max_message_size=MAX_FRAME_BYTES,
        websocket_ping_interval=30,  # Or a tab whose network vanished would never count as gone.
    )


class PageHandler(BaseHandler, StaticFileHandler):
    """The handler of the web UI's static files, which need no credentials."""

    route_label = "static"

    def prepare(self) -> None:
        try:
            self.check_host()
        except HttpError as error:
            self.refuse(error)

    async def get(self, path: str, include_body: bool = True) -> None:
        base = self.server.settings.public_base_path
        if base and self.request.path == base:  # The page's URLs are relative to the slash.
            self.redirect(f"{base}/")
            return
        page = {"": "index.html", "docs": "docs/index.html", "docs/": "docs/index.html"}.get(path)
        if page and not Path(self.root, page).is_file():
            self.finish(_NOT_BUILT.format(base=base) if include_body else None)
        else:
            await super().get(page or path, include_body)

    def set_extra_headers(self, path: str) -> None:
        ancestors = " ".join(["'self'", *self.server.settings.embed_frame_ancestors])
        # Scripts are the page's own business: the frames that show outputs inherit this policy.
        policy = f"frame-ancestors {ancestors}; object-src 'none'; base-uri 'self'"
        self.set_header("Content-Security-Policy", policy)
        if _NAMED_BY_CONTENT.fullmatch(path):
            self.set_header("Cache-Control", "public, max-age=31536000, immutable")
        else:
            self.set_header("Cache-Control", "no-cache")

    def compute_etag(self) -> None:
        """Tornado's tag is kept for the life of the process, which would hide a new build."""
