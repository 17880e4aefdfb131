"""A session's secrets: those that it keeps in memory, and masking those in the manifest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from strata.notebook.errors import InvalidEdit
from strata.notebook.models import ConnectionSpec, MountSpec, NotebookToml, WorkerSpec
from strata.notebook.saving import BlankedSecret
from strata.notebook.secrets import MASK, hide_credentials, is_secret_name
from strata.scheduler.runner import Runner

Spec = TypeVar("Spec", MountSpec, WorkerSpec, ConnectionSpec)


class Secrets:
    """The variables that a session keeps in memory because the manifest must not hold them.

    A typed value overrides a fetched one, which overrides the server's environment.
    """

    def __init__(self, inherited: Mapping[str, str], runner: Runner) -> None:
        self._inherited, self._runner = inherited, runner
        self._given_to_runner: dict[str, str] = {}
        self.typed: dict[str, str] = {}  # Also blank entries that were not saved in `[env]`.
        self.of_cells: dict[tuple[str, str], str] = {}  # By (cell id, name).
        self.fetched: dict[str, str] = {}
        self._save_names: Callable[[list[str]], None] = lambda names: None
        self.provider = ""
        self.fetch_error: str | None = None
        self.fetched_at: str | None = None

    def remember(self, blanked: Iterable[BlankedSecret]) -> None:
        for secret in blanked:
            if secret.cell_id is None:
                self.typed[secret.name] = secret.value
            else:
                self.of_cells[secret.cell_id, secret.name] = secret.value

    def restore_names(self, saved: object, save: Callable[[list[str]], None]) -> None:
        """An `[env]` of only blanks is not written, so such names are kept outside the manifest."""
        names = saved if isinstance(saved, list) else []
        self.typed = {name: "" for name in names if isinstance(name, str) and name.isidentifier()}
        self._save_names = save

    def note_save(self, old: NotebookToml, new: NotebookToml) -> None:
        dropped = () if new.env else filter(is_secret_name, old.env)
        self.replace_typed(dict.fromkeys(dropped, "") | self.typed, new)

    def replace_typed(self, env: Mapping[str, str], saved: NotebookToml) -> None:
        self.typed = {name: text for name, text in env.items() if not saved.env.get(name)}
        self._save_names([n for n in self.typed if n not in (*saved.env, *saved.secret_env)])
        self.update_runner(saved)

    def unmasked(self, env: Mapping[str, str], manifest: NotebookToml) -> dict[str, str]:
        """`env` from a client, with each mask replaced by the value typed before."""
        kept = {}
        for name, value in env.items():
            if value != MASK:
                kept[name] = value
            elif (
                name in (*manifest.env, *manifest.secret_env, *self.typed)
                or name not in self.fetched
            ):
                kept[name] = manifest.env.get(name) or self.typed.get(name, "")
        return kept

    def env(self, manifest: NotebookToml) -> dict[str, str]:
        """The notebook's variables as the user set them. Mask them before showing them."""
        env = manifest.env | {name: "" for name in manifest.secret_env if name not in manifest.env}
        for name, value in (*self.typed.items(), *self.fetched.items()):
            env[name] = env.get(name) or value
        return env

    def fetched_in_use(self, manifest: NotebookToml) -> set[str]:
        return {n for n in self.fetched if not (manifest.env.get(n) or self.typed.get(n))}

    def hidden(self, manifest: NotebookToml) -> set[str]:
        """The variables to mask whatever they are called."""
        typed = (name for name, value in self.typed.items() if value)
        return {*self.fetched_in_use(manifest), *manifest.secret_env, *typed}

    def sources(self, manifest: NotebookToml) -> dict[str, str]:
        fetched = self.fetched_in_use(manifest)
        return {name: self.provider if name in fetched else "manual" for name in self.env(manifest)}

    def session_only(self, manifest: NotebookToml) -> list[str]:
        typed = {name for name, value in self.typed.items() if value and not manifest.env.get(name)}
        return sorted(typed | {name for _, name in self.of_cells})

    def update_runner(self, manifest: NotebookToml) -> None:
        """Give the runner every variable that the manifest leaves blank or leaves out.

        One that belongs to a single cell has the key `<cell id>/<name>`.
        """
        tables = [manifest.env, self.typed, *(entry.env for entry in manifest.cells if entry.env)]
        blanks = {name for env in tables for name, value in env.items() if not value}
        names = (*filter(is_secret_name, blanks), *manifest.secret_env)
        values = {name: self._inherited[name] for name in names if name in self._inherited}
        values |= self.fetched
        values |= {f"{cell}/{name}": value for (cell, name), value in self.of_cells.items()}
        values |= {name: value for name, value in self.typed.items() if value}
        if values != self._given_to_runner:
            self._given_to_runner = values
            self._runner.update(secrets=values)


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
