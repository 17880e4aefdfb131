"""What may follow an annotation's key. A reader returns the value, or raises `Bad`."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from strata.notebook.limits import MAX_TIMEOUT_SECONDS
from strata.notebook.models import IDENTIFIER, MOUNT_SCHEMES, MountSpec

_SWITCH = {"": True, "on": True, "true": True, "off": False, "false": False}


class CachePolicy(Struct, frozen=True):
    kind: Literal["fingerprint", "forever", "session", "ttl", "snapshot"]
    ttl: float | None = None


class Sql(Struct, frozen=True):
    connection: str | None = None
    write: bool = False


class Bad(Exception):
    """An annotation's value makes no sense."""

    def __init__(self, expected: str, code: str = "annotation_malformed") -> None:
        self.expected = expected
        self.code = code


def is_expression(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True


def whole_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def _number(text: str) -> float:
    """NaN for what is no number, so that every range check fails."""
    try:
        return float(text)
    except ValueError:
        return float("nan")


def settings(value: str, keys: Sequence[str], expected: str) -> dict[str, str]:
    parts = [part.partition("=") for part in re.sub(r" ?= ?", "=", value).split()]
    if any(key not in keys or not equals for key, equals, _ in parts):
        raise Bad(expected)
    return {key: text for key, _, text in parts}


def nonblank(value: str) -> str:
    if not value:
        raise Bad("a value")
    return value


def switch(value: str) -> bool:
    if value.lower() not in _SWITCH:
        raise Bad("on, off or nothing")
    return _SWITCH[value.lower()]


def positive(value: str) -> int:
    if not (count := whole_number(value)):
        raise Bad("a whole number, at least 1")
    return count


def timeout(value: str) -> float:
    if not 0 < _number(value) <= MAX_TIMEOUT_SECONDS:
        raise Bad(f"seconds, above 0 and up to {MAX_TIMEOUT_SECONDS:.0f}", "timeout_not_numeric")
    return float(value)


def temperature(value: str) -> float:
    if not 0 <= _number(value) <= 2:
        raise Bad("a number from 0 to 2")
    return float(value)


def cache(value: str) -> CachePolicy:
    kind, equals, seconds = (part.strip() for part in value.lower().partition("="))
    if kind == "ttl":
        if not 0 < _number(seconds) < float("inf"):
            raise Bad("ttl=SECONDS, above 0", "cache_ttl_invalid")
        return CachePolicy("ttl", float(seconds))
    for known in ("fingerprint", "forever", "session", "snapshot"):
        if kind == known and not equals:
            return CachePolicy(known)
    raise Bad("fingerprint, forever, session, snapshot or ttl=SECONDS", "cache_policy_unknown")


def variant(value: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([\w.-]+)\s+([\w.-]+)", value)):
        raise Bad("GROUP NAME", "variant_malformed")
    return match[1], match[2]


def sql(value: str) -> Sql:
    pairs = settings(value, ("connection", "write"), "connection=NAME [write=true]")
    return Sql(pairs.get("connection") or None, switch(pairs.get("write") or "false"))


def output(value: str) -> str:
    if value.lower() not in ("text", "json"):
        raise Bad("text or json")
    return value.lower()


def json_object(value: str) -> dict[str, Any]:
    try:
        schema = json.loads(value)
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise Bad("a JSON object on one line")
    return schema


def is_hidden(value: str) -> bool:
    if value.lower() not in ("hide", "show"):
        raise Bad("hide or show")
    return value.lower() == "hide"


def variable(value: str) -> tuple[str, str]:
    name, equals, content = (part.strip() for part in value.partition("="))
    if not equals or not re.match(IDENTIFIER, name) or "\0" in content:
        raise Bad("NAME=VALUE", "env_malformed")
    return name, content


def mount(value: str) -> MountSpec:
    name, *rest = value.split() or [""]
    mode = rest.pop().lower() if rest and rest[-1].lower() in ("ro", "rw") else "ro"
    if not rest or not re.match(IDENTIFIER, name):
        raise Bad("NAME URI [ro|rw]")
    uri = " ".join(rest)
    if not is_supported_mount(uri):
        raise Bad(f"a URI in one of {', '.join(MOUNT_SCHEMES)}", "mount_uri_unsupported")
    return MountSpec.model_validate({"name": name, "uri": uri, "mode": mode})


def is_supported_mount(uri: str) -> bool:
    """Whether `uri` has a scheme that we can mount. A bare path is a local folder."""
    scheme, separator, _ = uri.partition("://")
    return not separator or scheme.lower() in MOUNT_SCHEMES
