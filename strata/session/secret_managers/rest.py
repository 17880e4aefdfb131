"""The secret managers that are plain REST APIs: Infisical and Doppler."""

from __future__ import annotations

import time
from typing import Any

from strata.session.secret_managers.base import TIMEOUT_SECONDS, FetchError, FetchRequest

_INFISICAL_HOSTS = (
    "https://app.infisical.com",
    "https://us.infisical.com",
    "https://eu.infisical.com",
)
_LONGEST_REASON = 300
_WORTH_A_RETRY = (429, 500, 502, 503, 504)
_LONGEST_WAIT_SECONDS = 5  # A notebook is waiting to open.
_IDENTITY = "INFISICAL_CLIENT_ID and INFISICAL_CLIENT_SECRET"
_DOPPLER_HOSTS = ("https://api.doppler.com",)
_NOT_SECRETS = ("DOPPLER_PROJECT", "DOPPLER_CONFIG", "DOPPLER_ENVIRONMENT")


def fetch_infisical(request: FetchRequest) -> dict[str, str]:
    host = request.host("INFISICAL_HOST", _INFISICAL_HOSTS)
    if not request.setting("project_id"):
        raise FetchError("Infisical needs a project_id under [secret_manager].")
    token, credentials = _infisical_token(request, str(host))
    found = _request_json(
        "GET",
        f"{host}/api/v3/secrets/raw",
        credentials,
        headers={"Authorization": f"Bearer {token}"},
        params={
            "workspaceId": request.setting("project_id"),
            "environment": request.setting("environment", "dev"),
            "secretPath": request.setting("path", "/"),
            "include_imports": "true",
            "expandSecretReferences": "true",
        },
    )
    # The folder beats its imports, a later import an earlier, and a user's override the shared one.
    secrets = {
        each["secretKey"]: each
        for part in (*found.get("imports", ()), found)
        for each in sorted(part["secrets"], key=lambda each: each.get("type") == "personal")
    }
    if hidden := [name for name, each in secrets.items() if each.get("secretValueHidden")]:
        raise FetchError(f"This identity may list {hidden[0]} but not read it. Widen its role.")
    return {name: each["secretValue"] for name, each in secrets.items()}


def _infisical_token(request: FetchRequest, host: str) -> tuple[str, str]:
    """A token, and the variables that it came from."""
    login = {
        "clientId": request.credential("INFISICAL_CLIENT_ID"),
        "clientSecret": request.credential("INFISICAL_CLIENT_SECRET"),
    }
    if all(login.values()):
        answer = _request_json(
            "POST", f"{host}/api/v1/auth/universal-auth/login", _IDENTITY, json=login
        )
        return request.remember(answer["accessToken"]), _IDENTITY
    if token := request.credential("INFISICAL_TOKEN"):
        return token, "INFISICAL_TOKEN"
    raise request.missing(f"{_IDENTITY}, or INFISICAL_TOKEN,")


def fetch_doppler(request: FetchRequest) -> dict[str, str]:
    """A service token already says which project and config it is for."""
    host = request.host("DOPPLER_API_HOST", _DOPPLER_HOSTS)
    if not (token := request.credential("DOPPLER_TOKEN")):
        raise request.missing("DOPPLER_TOKEN")
    place = {"project": request.setting("project_id"), "config": request.setting("environment")}
    found = _request_json(
        "GET",
        f"{host}/v3/configs/config/secrets/download",
        "DOPPLER_TOKEN",
        headers={"Authorization": f"Bearer {token}"},
        params={"format": "json"} | {key: value for key, value in place.items() if value},
    )
    return {name: value for name, value in found.items() if name not in _NOT_SECRETS}


def _request_json(method: str, url: str, credentials: str, **options: Any) -> Any:
    """The JSON that `url` answers with. A redirect is an error, since it could lead anywhere."""
    import httpx

    host = "/".join(url.split("/")[:3])
    try:
        reply = httpx.request(method, url, timeout=TIMEOUT_SECONDS, **options)
        if reply.status_code in _WORTH_A_RETRY and _retry_after(reply) <= _LONGEST_WAIT_SECONDS:
            time.sleep(_retry_after(reply))
            reply = httpx.request(method, url, timeout=TIMEOUT_SECONDS, **options)
    except (httpx.LocalProtocolError, UnicodeError):
        raise FetchError(f"{credentials} holds characters that no token has.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise FetchError(f"Could not reach {host}: {str(error) or 'it timed out'}") from None
    if reply.is_success:
        return reply.json()
    try:
        body = reply.json()
        reason = str(body.get("message") or " ".join(body["messages"]))[:_LONGEST_REASON]
    except (ValueError, LookupError, AttributeError, TypeError):
        reason = reply.reason_phrase
    advice = f"Check {credentials}." if reply.status_code in (401, 403) else ""
    advice = "Check [secret_manager]." if reply.status_code in (400, 404, 422) else advice
    advice = f"Refresh in {wait} s." if (wait := _retry_after(reply)) else advice
    raise FetchError(f"{host} answered {reply.status_code}: {reason.rstrip('.')}. {advice}".strip())


def _retry_after(reply: Any) -> int:
    seconds = reply.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0
