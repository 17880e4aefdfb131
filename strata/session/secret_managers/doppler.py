"""Doppler. A service token already says which project and config it is for."""

from __future__ import annotations

from strata.session.secret_managers.base import Request, call

_HOSTS = ("https://api.doppler.com",)
_NOT_SECRETS = ("DOPPLER_PROJECT", "DOPPLER_CONFIG", "DOPPLER_ENVIRONMENT")


def fetch(request: Request) -> dict[str, str]:
    host = request.host("DOPPLER_API_HOST", _HOSTS)
    if not (token := request.credential("DOPPLER_TOKEN")):
        raise request.missing("DOPPLER_TOKEN")
    place = {"project": request.setting("project_id"), "config": request.setting("environment")}
    found = call(
        "GET",
        f"{host}/v3/configs/config/secrets/download",
        "DOPPLER_TOKEN",
        headers={"Authorization": f"Bearer {token}"},
        params={"format": "json"} | {key: value for key, value in place.items() if value},
    )
    return {name: value for name, value in found.items() if name not in _NOT_SECRETS}
