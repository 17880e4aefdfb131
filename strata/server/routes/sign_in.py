"""Signing in to the web UI. These routes need no credentials, and give a cookie."""

from __future__ import annotations

from html import escape

from strata.notebook.protocol import replies, requests
from strata.server.encoding import to_json
from strata.server.errors import HttpError
from strata.server.routing import Download, RouteRequest, WithStatus

CALLBACK = "/v1/auth/oidc/callback"
_REFUSAL = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Sign-in failed</title>
<h1>Sign-in failed</h1>
<p>{message}</p>
<p><a href="{link}">Try again</a></p>
</html>
"""


def methods(request: RouteRequest) -> replies.SignInReply:
    """The ways to sign in"""
    by_mode = {"none": ["token"], "api_key": ["key"], "oidc": ["oidc", "key"], "trusted_proxy": []}
    return replies.SignInReply(methods=by_mode[request.server.settings.auth_mode])


def sign_in(request: RouteRequest, body: requests.SignInRequest) -> Download:
    """Turn a key, or a personal server's token, into a cookie"""
    server = request.server
    if not server.settings.is_service and request.is_own_user():
        return _reply(request, {})  # A cookie would also go to other users' ports of this host.
    if not (caller := server.authenticator.by_key(body.key)):
        raise HttpError(401, "that is not a valid key or token of this server")
    return _reply(request, server.authenticator.sign_in(request.address, caller))


def sign_out(request: RouteRequest) -> Download:
    """End the sign-in, and remove its cookie"""
    return _reply(request, request.server.authenticator.sign_out(request.address, request.headers))


async def begin_oidc(request: RouteRequest, query: requests.OidcQuery) -> WithStatus:
    """Go to the identity provider"""
    provider, address = request.server.oidc, request.address
    try:
        return _redirect(await provider.begin(address, address + CALLBACK, query.page))
    except HttpError as error:
        return _refusal(error, f"{address}/#{query.page}")


async def finish_oidc(request: RouteRequest, query: requests.OidcCallbackQuery) -> WithStatus:
    """Come back from the identity provider"""
    provider, address = request.server.oidc, request.address
    try:
        caller, page = await provider.finish(
            request.headers, address + CALLBACK, query.code, query.state, query.error
        )
        cookie = request.server.authenticator.sign_in(address, caller)
    except HttpError as error:
        return _refusal(error, f"{address}/#{provider.page_of(request.headers)}")
    return _redirect({"Location": f"{address}/#{page}", **cookie})


def _reply(request: RouteRequest, headers: dict[str, str]) -> Download:
    return Download(to_json(methods(request)), "application/json", headers=headers)


def _refusal(error: HttpError, link: str) -> WithStatus:
    """A page, since a browser comes to these routes by following links."""
    page = _REFUSAL.format(message=escape(str(error)), link=escape(link))
    policy = {"Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'"}
    content = page.encode(errors="replace")
    return WithStatus(error.status, Download(content, "text/html; charset=utf-8", headers=policy))


def _redirect(headers: dict[str, str]) -> WithStatus:
    return WithStatus(303, Download(b"", "text/plain", headers=headers))
