"""Infisical, with a machine identity or a token."""

from __future__ import annotations

from strata.session.secret_managers.base import FetchError, Request, call

_HOSTS = ("https://app.infisical.com", "https://us.infisical.com", "https://eu.infisical.com")
_IDENTITY = "INFISICAL_CLIENT_ID and INFISICAL_CLIENT_SECRET"


def fetch(request: Request) -> dict[str, str]:
    host = request.host("INFISICAL_HOST", _HOSTS)
    if not request.setting("project_id"):
        raise FetchError("Infisical needs a project_id under [secret_manager].")
    token, credentials = _token(request, str(host))
    found = call(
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


def _token(request: Request, host: str) -> tuple[str, str]:
    """A token, and the variables that it came from."""
    login = {
        "clientId": request.credential("INFISICAL_CLIENT_ID"),
        "clientSecret": request.credential("INFISICAL_CLIENT_SECRET"),
    }
    if all(login.values()):
        answer = call("POST", f"{host}/api/v1/auth/universal-auth/login", _IDENTITY, json=login)
        return request.remember(answer["accessToken"]), _IDENTITY
    if token := request.credential("INFISICAL_TOKEN"):
        return token, "INFISICAL_TOKEN"
    raise request.missing(f"{_IDENTITY}, or INFISICAL_TOKEN,")
