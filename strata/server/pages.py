"""Serves the web UI's build and the API's documentation page."""

from __future__ import annotations

import re
from pathlib import Path

from tornado.web import StaticFileHandler

from strata.server.errors import HttpError
from strata.server.handlers import Handler

BUILD = Path(__file__).parents[1] / "static"

_NAMED_BY_CONTENT = re.compile(r"assets/[^/]+-[\w-]{8}\.\w+")
_NOT_BUILT = """\
<!doctype html>
<meta charset="utf-8">
<title>Strata</title>
<h1>The web UI has not been built</h1>
<p>The server works, but building its pages needs Node.js 20.19 or later. With that in place,
install Strata again. If it runs from a checkout, run this there instead, then reload:</p>
<pre>scripts/build-ui</pre>
<p>The API is described at <a href="{base}/openapi.json">openapi.json</a>.</p>
"""


class PageHandler(Handler, StaticFileHandler):
    """Pages are the same for everyone, so they need no credentials."""

    route_label = "static"

    def prepare(self) -> None:
        try:
            self.check_host()
        except HttpError as error:
            self.refuse(error)

    async def get(self, path: str, include_body: bool = True) -> None:
        base = self.hub.settings.public_base_path
        if base and self.request.path == base:  # The page's URLs are relative to the slash.
            self.redirect(f"{base}/")
            return
        page = {"": "index.html", "docs": "docs/index.html", "docs/": "docs/index.html"}.get(path)
        if page and not Path(self.root, page).is_file():
            self.finish(_NOT_BUILT.format(base=base) if include_body else None)
        else:
            await super().get(page or path, include_body)

    def set_extra_headers(self, path: str) -> None:
        ancestors = " ".join(["'self'", *self.hub.settings.embed_frame_ancestors])
        # Scripts are the page's own business: the frames that show outputs inherit this policy.
        policy = f"frame-ancestors {ancestors}; object-src 'none'; base-uri 'self'"
        self.set_header("Content-Security-Policy", policy)
        if _NAMED_BY_CONTENT.fullmatch(path):
            self.set_header("Cache-Control", "public, max-age=31536000, immutable")
        else:
            self.set_header("Cache-Control", "no-cache")

    def compute_etag(self) -> None:
        """Tornado's tag is kept for the life of the process, which would hide a new build."""
