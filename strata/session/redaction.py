"""Masking a session's secrets in what leaves it: for a model, or for a file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

from strata.notebook.secrets import MASK, is_secret_name, map_credentials, passwords_in
from strata.session.session import Session
from strata_kernel.common.variables import SHORTEST_SECRET


class Redactor:
    """A masker of secrets, as they are or as Python or JSON quotes them, but not encoded."""

    def __init__(self, secrets: Iterable[str]) -> None:
        values = {secret.strip() for secret in secrets}
        forms = {form for v in values for form in (v, repr(v)[1:-1], json.dumps(v)[1:-1])}
        long_enough = (form for form in forms if len(form) >= SHORTEST_SECRET)
        self._secrets = sorted((f for f in long_enough if f not in MASK), key=len, reverse=True)

    @classmethod
    def of(cls, session: Session) -> Redactor:
        notebook, options = session.notebook, session.options
        found = [*session.runner.secrets, options.models.api_key]
        tables = [options.inherited, session.secrets.env(notebook.manifest)]
        tables += [cell.annotations.env for cell in notebook.cells]
        tables += [cell.entry.env for cell in notebook.cells]
        for name, value in (item for table in tables for item in table.items()):
            # SSH_KEY_PATH and the like only say where a secret is.
            if is_secret_name(name) and not (os.path.isabs(value) and os.path.exists(value)):
                found.append(value)
            found += passwords_in(value)

        def note(text: str, is_whole: bool) -> str:
            found.extend([text] if is_whole else passwords_in(text))
            return text

        manifest = notebook.manifest
        specs = (*manifest.connections, *manifest.mounts, *manifest.workers)
        kernels = [manifest.kernel, *(entry.kernel for entry in manifest.cells)]
        map_credentials([*kernels, *(spec.model_dump() for spec in specs)], note)
        return cls(found)

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def data(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.data, value))
        return self.text(value) if isinstance(value, str) else value
