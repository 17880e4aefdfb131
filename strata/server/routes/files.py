"""What outputs load: files in the working folder, and code from the environment."""

from __future__ import annotations

import asyncio
import hmac
import mimetypes
import os
import secrets
from collections.abc import Callable

from strata.environments.assets import find_asset
from strata.notebook.errors import NotFound
from strata.notebook.protocol import Scope, replies, requests
from strata.server.auth import Caller
from strata.server.routing import Download, RouteRequest
from strata.session.local_files import LocalFiles
from strata.session.session import Session

# Even when it is opened in a tab of its own, such a file has no origin.
_FRAME_HEADERS = {
    "Content-Security-Policy": "sandbox allow-scripts allow-downloads allow-forms allow-popups",
    "Access-Control-Allow-Origin": "*",
}
# Browsers show no PDF in a sandbox. Their viewers give it no access to the origin.
_PDF_HEADERS = _FRAME_HEADERS | {"Content-Security-Policy": "base-uri 'none'"}


class FrameTokens:
    """The tokens in the addresses from which a session's sandboxed frames load files.

    A frame has no origin and so no credentials. Its token stands for the caller who asked for it,
    and is good for nothing else.
    """

    def __init__(self, _: Session) -> None:
        self._tokens: dict[Caller, str] = {}

    def token_for(self, caller: Caller, is_valid: Callable[[Caller], bool]) -> str:
        if caller not in self._tokens:  # Each sign-in is a new caller.
            self._tokens = {c: token for c, token in self._tokens.items() if is_valid(c)}
            self._tokens[caller] = secrets.token_hex(16)
        return self._tokens[caller]

    def holder_of(self, token: str) -> Caller | None:
        given, issued = token.encode(errors="replace"), self._tokens.items()
        return next((c for c, own in issued if hmac.compare_digest(own.encode(), given)), None)


async def asset(request: RouteRequest, query: requests.AssetQuery) -> Download:
    """Browser code that a package in the notebook's environment installed"""
    session = request.session
    environments, root = session.runner.kernels.environments, session.options.root
    path = await asyncio.to_thread(find_asset, environments, query.name, root)
    if path is None:
        raise NotFound("the notebook's environment has no such asset")
    media_type = mimetypes.guess_type(query.name)[0] or "application/octet-stream"
    return Download(path.open("rb"), media_type)


async def download(request: RouteRequest, query: requests.PictureQuery) -> Download:
    """A file in the working folder that an output links to"""
    local = request.session.feature(LocalFiles)
    wanted = local.request(query.path, request.caller.has(Scope.EXECUTE), for_frame=False)
    file, media_type = await asyncio.to_thread(wanted.open)
    return Download(file, media_type, os.path.basename(query.path))


def frame_address(request: RouteRequest) -> replies.FilesAddress:
    """Where sandboxed frames find the files of the working folder"""
    tokens = request.session.feature(FrameTokens)
    token = tokens.token_for(request.caller, request.server.authenticator.still_valid)
    return replies.FilesAddress(url=f"{request.server.settings.public_base_path}/files-{token}/")


async def frame_file(request: RouteRequest, token: str, path: str) -> Download:
    """A file for a sandboxed frame. The token stands in for credentials"""
    for broadcaster in request.server.broadcasters.values():
        holder = broadcaster.session.feature(FrameTokens).holder_of(token)
        if holder and request.server.authenticator.still_valid(holder):
            local = broadcaster.session.feature(LocalFiles)
            wanted = local.request(path, holder.has(Scope.EXECUTE), for_frame=True)
            file, media_type = await asyncio.to_thread(wanted.open)
            if media_type == "application/pdf":
                return Download(file, media_type, headers=_PDF_HEADERS)
            charset = "; charset=utf-8" if media_type.startswith("text/") else ""
            return Download(file, media_type + charset, headers=_FRAME_HEADERS)
    raise NotFound("this notebook has no such file")
