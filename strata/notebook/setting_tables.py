"""Writing mounts, connections, workers and secrets' names into a manifest's data."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from strata.notebook import models
from strata.notebook.errors import InvalidEdit
from strata.notebook.saving import Data, set_malformed_aside
from strata.notebook.secrets import is_secret_name, referenced_variable

SpecKind = Literal["mount", "connection", "worker"]
Spec = models.MountSpec | models.ConnectionSpec | models.WorkerSpec


def put_specs(data: Data, kind: SpecKind, specs: Sequence[Spec], given: Collection[str]) -> None:
    """Replace a list. In the connections named in `given`, a literal `auth` value is blanked."""
    if kind == "worker" and "local" in given:
        raise InvalidEdit("the name 'local' belongs to the built-in worker")
    tables = _spec_tables(data, kind, specs)
    if kind != "connection":
        put(data, f"{kind}s", tables or None)
        return
    by_name = {table.pop("name"): table for table in tables}
    for auth in (by_name[name].get("auth", {}) for name in given):
        auth.update({key: "" for key, value in auth.items() if not referenced_variable(value)})
    put(data, "connections", by_name or None)


def mark_secret(data: Data, names: Iterable[str]) -> None:
    """Replace `secret_env`. It leaves out the names that say so themselves."""
    put(data, "secret_env", [n for n in dict.fromkeys(names) if not is_secret_name(n)] or None)


def put_secrets(data: Data, secrets: Mapping[str, str]) -> None:
    """Add variables whose values the save will blank."""
    if secrets:
        data["env"] = data.get("env", {}) | dict(secrets)
        mark_secret(data, [*data.get("secret_env", ()), *secrets])


def _spec_tables(data: Data, kind: str, specs: Sequence[Any]) -> list[Data]:
    """`specs` as TOML tables. Malformed blocks are kept, unless a spec takes their name."""
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise InvalidEdit(f"two {kind}s are named {max(names, key=names.count)!r}")
    set_malformed_aside(data)
    if isinstance(aside := data.get(f"malformed_{kind}"), list):
        kept = [table for name, table in models.named_blocks(aside) or [] if name not in names]
        put(data, f"malformed_{kind}", kept or None)
    written = dict(models.named_blocks(data.get(f"{kind}s", [])) or [])
    return [_spec_table(spec, written.get(spec.name, {})) for spec in specs]


def _spec_table(spec: BaseModel, written: Data) -> Data:
    """Defaults are left out unless written by hand, and keys that the model lacks are kept."""
    wanted = spec.model_dump(exclude_defaults=True).keys() | written.keys()
    table = {key: value for key, value in spec.model_dump().items() if key in wanted}
    unknown = {} if spec.model_extra is not None else _without(written, type(spec).model_fields)
    return without_nulls(table | unknown)


def _without(table: Data, keys: Iterable[str]) -> Data:
    return {key: value for key, value in table.items() if key not in keys}


def put(table: Data, key: str, value: object) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


def without_nulls(value: Any) -> Any:
    """TOML has no null."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [without_nulls(item) for item in value if item is not None]
    return value
