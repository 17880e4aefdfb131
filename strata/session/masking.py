"""Hides the secrets that someone wrote into a mount, worker or connection by hand."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.notebook.secrets import MASK, indirection, is_secret_name

Spec = TypeVar("Spec", MountSpec, WorkerSpec, ConnectionSpec)

# These name where a secret is kept, and are not secret themselves.
_POINTER = re.compile(r"credential|.*_(env|path|file)")
_PASSWORD_IN_URI = re.compile(r"(://[^/@:]*:)(?!\$\{)[^/@]+(?=@)")


def mask_table(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: mask_table(item, name) for name, item in value.items()}
    if not isinstance(value, str) or not value or indirection(value):
        return value
    if is_secret_name(key) and not _POINTER.fullmatch(key):
        return MASK
    return _PASSWORD_IN_URI.sub(rf"\g<1>{MASK}", value)


def mask_specs(specs: Sequence[Spec]) -> list[Spec]:
    return [spec.model_validate(mask_table(spec.model_dump())) for spec in specs]


def unmask_specs(specs: Sequence[Spec], current: Sequence[Spec]) -> list[Spec]:
    """`specs` from a client, with what it sent back masked restored from `current`."""
    saved = {spec.name: spec.model_dump() for spec in current}
    return [
        spec.model_validate(_restored(spec.model_dump(), saved.get(spec.name))) for spec in specs
    ]


def _restored(value: Any, saved: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        saved = saved if isinstance(saved, dict) else {}
        return {name: _restored(item, saved.get(name), name) for name, item in value.items()}
    if not isinstance(value, str) or MASK not in value:
        return value
    if value != mask_table(saved, key):
        raise InvalidEdit(f"{key} holds a masked secret that is not saved there; type it again")
    return saved
