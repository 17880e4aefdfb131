"""Moving the passwords typed into a connection, a mount or a kernel's URL to secret variables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar, cast
from urllib.parse import parse_qsl, unquote, urlencode

from pydantic import BaseModel

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import ConnectionSpec, MountSpec
from strata.notebook.secrets import MASK, is_credential_key, passwords_in, replace_passwords
from strata_kernel.common.variables import VARIABLE, is_in_a_login

AnySpec = TypeVar("AnySpec", bound=BaseModel)

# A key's file, and the words with which gcsfs's `token` says how to sign in.
_NO_SECRET = re.compile(r".*\.(json|pem|key|p8|p12)|anon|browser|cache|cloud|google_default")
_NOT_MOVED = ("name", "driver", "auth", "credential")  # A literal in `auth` is saved blank.


def referenced_by(specs: Iterable[BaseModel]) -> set[str]:
    return {name for spec in specs for name in VARIABLE.findall(repr(spec.model_dump()))}


def move_jupyter_token(kernel: str | None) -> tuple[str | None, dict[str, str]]:
    """A running kernel's URL without its `?token=`, and the variable that holds that instead."""
    address, _, query = (kernel or "").strip().partition("?")
    settings = dict(parse_qsl(query))
    if (token := settings.pop("token", MASK)) == MASK:
        return kernel, {}
    return f"{address}?{urlencode(settings)}".rstrip("?"), {"JUPYTER_TOKEN": token}


def move_passwords(
    specs: Sequence[AnySpec], taken: Collection[str]
) -> tuple[list[AnySpec], dict[str, str]]:
    """`specs` with a `${VAR}` for each password, and those variables. No name is in `taken`.

    What a client sent back masked was not typed, and stays.
    """
    variables: dict[str, str] = {}

    def reference(owner: str, key: str, password: str) -> str:
        stem = re.sub(r"\W", "_", f"{owner}_{key}", flags=re.ASCII).upper()
        names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
        name = next(name for name in names if name not in taken and name not in variables)
        variables[name] = password
        return f"${{{name}}}"

    def moved(owner: str, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: moved(owner, name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [moved(owner, key, item) for item in value]
        if not isinstance(value, str) or not value or MASK in value:
            return value
        if is_credential_key(key) and not (VARIABLE.search(value) or _NO_SECRET.fullmatch(value)):
            return reference(owner, key, value)

        def in_text(password: str, before: str, after: str) -> str:
            is_quoted = is_in_a_login(before, after)  # It is quoted again as it is filled in.
            return reference(owner, "password", unquote(password) if is_quoted else password)

        return replace_passwords(value, in_text)

    def without_passwords(spec: AnySpec) -> AnySpec:
        if not isinstance(spec, MountSpec | ConnectionSpec):
            return spec
        if isinstance(spec, MountSpec) and set(passwords_in(spec.uri)) - {MASK}:
            raise InvalidEdit(f"mount {spec.name}: put its password or token in its options")
        table = spec.model_dump(exclude_unset=True)
        keys = table.keys() - _NOT_MOVED
        table = {k: moved(spec.name, k, item) if k in keys else item for k, item in table.items()}
        return cast(AnySpec, spec.model_validate(table))

    return list(map(without_passwords, specs)), variables
