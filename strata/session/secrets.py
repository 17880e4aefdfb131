"""The variables that a session holds in memory because the manifest must not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from strata.notebook.models import NotebookToml
from strata.notebook.saving import BlankedSecret
from strata.notebook.secrets import MASK, is_secret_name


class Secrets:
    """A typed value beats a fetched one, which beats the server's environment."""

    def __init__(self, inherited: Mapping[str, str]) -> None:
        self._inherited = inherited
        self.typed: dict[str, str] = {}  # With the blanks of an `[env]` that was left out.
        self.of_cells: dict[tuple[str, str], str] = {}  # By (cell id, name).
        self.fetched: dict[str, str] = {}
        self.provider = ""
        self.fetch_error: str | None = None
        self.fetched_at: str | None = None

    def remember(self, blanked: Iterable[BlankedSecret]) -> None:
        for secret in blanked:
            if secret.cell_id is None:
                self.typed[secret.name] = secret.value
            else:
                self.of_cells[secret.cell_id, secret.name] = secret.value

    def replace_typed(self, env: Mapping[str, str]) -> None:
        self.typed = {name: text for name, text in env.items() if is_secret_name(name) or not text}

    def unmasked(self, env: Mapping[str, str], manifest: NotebookToml) -> dict[str, str]:
        """`env` from a client, with each mask replaced by the value typed before."""
        kept = {}
        for name, value in env.items():
            if value != MASK:
                kept[name] = value
            elif name in manifest.env or name in self.typed or name not in self.fetched:
                kept[name] = manifest.env.get(name) or self.typed.get(name, "")
        return kept

    def env(self, manifest: NotebookToml) -> dict[str, str]:
        """The notebook's variables as the user set them. Mask them before showing them."""
        env = dict(manifest.env)
        for name, value in (*self.typed.items(), *self.fetched.items()):
            env[name] = env.get(name) or value
        return env

    def fetched_in_use(self, manifest: NotebookToml) -> set[str]:
        return {n for n in self.fetched if not (manifest.env.get(n) or self.typed.get(n))}

    def sources(self, manifest: NotebookToml) -> dict[str, str]:
        fetched = self.fetched_in_use(manifest)
        return {name: self.provider if name in fetched else "manual" for name in self.env(manifest)}

    def session_only(self, manifest: NotebookToml) -> list[str]:
        typed = {name for name, value in self.typed.items() if value and not manifest.env.get(name)}
        return sorted(typed | {name for _, name in self.of_cells})

    def for_runner(self, manifest: NotebookToml) -> dict[str, str]:
        """The value of every variable that the manifest leaves blank or leaves out.

        One that belongs to a single cell has the key `<cell id>/<name>`.
        """
        tables = [manifest.env, self.typed, *(entry.env for entry in manifest.cells if entry.env)]
        blanks = {name for env in tables for name, value in env.items() if not value}
        values = {
            name: self._inherited[name]
            for name in blanks
            if is_secret_name(name) and name in self._inherited
        }
        values |= self.fetched
        values |= {f"{cell}/{name}": value for (cell, name), value in self.of_cells.items()}
        return values | {name: value for name, value in self.typed.items() if value}
