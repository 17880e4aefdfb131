"""AWS Secrets Manager. `path` is one secret or, ending in "/", all whose names start so."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from strata.session.secret_managers.base import TIMEOUT_SECONDS, FetchError, FetchRequest
from strata_kernel.common.extras import install_advice

_KEYS = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_REGION = re.compile(r"[a-z]+(-[a-z]+)+-\d+")


def fetch(request: FetchRequest) -> dict[str, str]:
    try:
        from botocore.exceptions import BotoCoreError, ClientError

        client = _client(request)
        secrets = list(_secrets(client, request.setting("path")))
    except ImportError:
        raise FetchError(f"boto3 is not installed. {install_advice('boto3', 'aws')}") from None
    except (BotoCoreError, ClientError) as error:
        advice = f"Check path and environment under [secret_manager], and {_KEYS}."
        raise FetchError(f"{str(error).rstrip('.')}. {advice}") from None
    return {name: value for secret in secrets for name, value in _variables(secret)}


def _client(request: FetchRequest) -> Any:
    import boto3
    from botocore.config import Config

    endpoint = request.host("AWS_ENDPOINT_URL_SECRETS_MANAGER")
    region = _region(request)
    if region and not _REGION.fullmatch(region):  # It becomes a part of the host's name.
        raise FetchError(f"For AWS, environment is a region such as eu-west-1, not {region!r}.")
    if not request.setting("path"):
        raise FetchError("AWS needs a path under [secret_manager]: a secret's name, or a prefix.")
    key, secret = map(request.credential, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    if request.confined and not (key and secret):  # boto3 would go on to the machine's own.
        raise request.missing(_KEYS)
    token = request.credential("AWS_SESSION_TOKEN")
    session = boto3.Session(key or None, secret or None, token or None, region or None)
    config = Config(
        connect_timeout=TIMEOUT_SECONDS, read_timeout=TIMEOUT_SECONDS, retries={"max_attempts": 1}
    )
    return session.client("secretsmanager", endpoint_url=endpoint, config=config)


def _region(request: FetchRequest) -> str:
    """A secret is found only in its own region, which an ARN names."""
    match request.setting("path").split(":"):
        case ["arn", _, "secretsmanager", region, *_]:
            return region
    usual = request.variables.get("AWS_REGION") or request.variables.get("AWS_DEFAULT_REGION", "")
    return request.setting("environment", usual)


def _secrets(client: Any, path: str) -> Iterator[dict[str, Any]]:
    if not path.endswith("/"):
        yield client.get_secret_value(SecretId=path)
        return
    pages = client.get_paginator("list_secrets").paginate(
        Filters=[{"Key": "name", "Values": [path]}]
    )
    for name in sorted(each["Name"] for page in pages for each in page["SecretList"]):
        if name.startswith(path):
            with suppress(client.exceptions.ResourceNotFoundException):  # It has no value yet.
                yield client.get_secret_value(SecretId=name)


def _variables(secret: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each key of a JSON object. Other text goes by the last part of the secret's name."""
    text = secret.get("SecretString", "")
    try:
        table = json.loads(text)
    except ValueError:
        table = None
    if not isinstance(table, dict):
        table = {secret["Name"].rpartition("/")[2]: text}
    for name, value in table.items():
        yield name, value if isinstance(value, str) else json.dumps(value)
