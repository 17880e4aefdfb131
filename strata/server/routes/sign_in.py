"""Signing in to the web UI. These routes need no credentials, and give a cookie."""

from __future__ import annotations

from strata.notebook.protocol import replies, requests
from strata.server.encoding import to_json
from strata.server.errors import HttpError
from strata.server.routing import Download, RouteRequest, WithStatus

CALLBACK = "/v1/auth/oidc/callback"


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
    address = request.address
    return _redirect(await request.server.oidc.begin(address, address + CALLBACK, query.page))


async def finish_oidc(request: RouteRequest, query: requests.OidcCallbackQuery) -> WithStatus:
    """Come back from the identity provider"""
    server, address = request.server, request.address
    caller, page = await server.oidc.finish(
        request.headers, address + CALLBACK, query.code, query.state, query.error
    )
    cookie = server.authenticator.sign_in(address, caller)
    return _redirect({"Location": f"{address}/#{page}", **cookie})


def _reply(request: RouteRequest, headers: dict[str, str]) -> Download:
    return Download(to_json(methods(request)), "application/json", headers=headers)


def _redirect(headers: dict[str, str]) -> WithStatus:
    return WithStatus(303, Download(b"", "text/plain", headers=headers))
