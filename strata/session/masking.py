"""Hides the secrets that someone wrote into a mount, worker or connection by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import ConnectionSpec, MountSpec, WorkerSpec
from strata.notebook.secrets import MASK, hide_credentials

Spec = TypeVar("Spec", MountSpec, WorkerSpec, ConnectionSpec)


def mask_table(value: Any) -> Any:
    return hide_credentials(value, MASK)


def mask_specs(specs: Sequence[Spec]) -> list[Spec]:
    return [spec.model_validate(mask_table(spec.model_dump())) for spec in specs]


def unmask_specs(specs: Sequence[Spec], current: Sequence[Spec]) -> list[Spec]:
    """`specs` from a client, with what it sent back masked restored from `current`."""
    saved = {spec.name: spec.model_dump() for spec in current}
    return [
        spec.model_validate(unmasked(spec.model_dump(), saved.get(spec.name))) for spec in specs
    ]


def unmasked(value: Any, saved: Any) -> Any:
    return _restored(value, saved, mask_table(saved), "this")


def _restored(value: Any, saved: Any, shown: Any, key: str) -> Any:
    if isinstance(value, dict):
        saved, shown = (saved, shown) if isinstance(saved, dict) else ({}, {})
        return {k: _restored(item, saved.get(k), shown.get(k), k) for k, item in value.items()}
    if MASK not in str(value):
        return value
    if value != shown:
        raise InvalidEdit(f"{key} holds a masked secret that is not saved there; type it again")
    return saved
