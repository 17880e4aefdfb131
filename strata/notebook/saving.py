"""The one way that notebook.toml is written, and the rules that every save applies."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata.notebook import files, models
from strata.notebook.errors import InvalidEdit, NotebookError, NotFound, TooLarge
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.manifest import parse_toml, validate_manifest
from strata.notebook.secrets import Confidential, hide_credentials, is_secret_name, without_password
from strata.notebook.toml_layout import read_layout

Data = dict[str, Any]

_MAY_HOLD_CREDENTIALS = (
    *("ai", "secret_manager", "catalogs", "mounts", "connections", "workers", "kernel"),
    *("malformed_connection", "malformed_worker"),
)


class BlankedSecret(Confidential, frozen=True):
    """A secret that a save kept off the disk. Only the caller has its value now."""

    name: str
    value: str
    cell_id: str | None = None


class SaveResult(Struct, frozen=True):
    """What a save of the manifest did."""

    changed: bool
    cell_id: str | None = None  # The cell that was added, if any.
    blanked: tuple[BlankedSecret, ...] = ()
    rewritten: Mapping[str, str] = {}  # The hash of each source that the edit changed, by cell id.


class ManifestDraft:
    """An editable copy of the manifest on disk. Change `data`, plain TOML data, then `save`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / files.MANIFEST
        self._raw = files.read_manifest_bytes(folder)
        self._text = files.decode(self._raw, self._path)
        self._old = parse_toml(self._text, self._path)
        self.style = files.TextStyle.of(self._raw)
        self.manifest = validate_manifest(self._old, self._text, self._path)
        self.data: Data = copy.deepcopy(self._old)

    @property
    def has_cell_headers(self) -> bool:
        return isinstance(read_layout(self._text)[0].children.get("cells"), list)

    def index_of(self, cell_id: str) -> int:
        """A cell's index in `manifest.cells`, and in `data["cells"]` until that is changed."""
        for index, entry in enumerate(self.manifest.cells):
            if entry.id == cell_id:
                return index
        raise NotFound(f"no cell has the id {cell_id!r}")

    def save(self) -> SaveResult:
        """Write `data`, unless it means the same as the file does already."""
        if self._validated() == self.manifest:
            return SaveResult(changed=False)
        blanked = _clean(self.data)
        if self._validated() == self.manifest:
            return SaveResult(changed=False, blanked=blanked)
        self.data["updated_at"] = datetime.now(UTC)
        content = self.style.encode(self._rewritten())
        if len(content) > MAX_FILE_BYTES:
            raise TooLarge(f"it would be over the limit of {MAX_FILE_BYTES >> 20} MiB", self._path)
        path = files.structural_path(self._folder, files.MANIFEST)
        with files.reporting("save", path), files.staged(path, content, durable=True) as temporary:
            if files.read_manifest_bytes(self._folder) != self._raw:  # Text editors take no lock.
                raise NotebookError("it changed while being saved; try again", self._path)
            temporary.replace(path)
        return SaveResult(changed=True, blanked=blanked)

    def shareable(self) -> bytes:
        """The manifest's bytes for an export, without any secret that was written by hand."""
        for table in (self.data, *self.data.get("cells", [])):
            for name, value in table.get("env", {}).items():
                if is_secret_name(name):
                    table["env"][name] = ""
                elif isinstance(value, str):
                    table["env"][name] = without_password(value)
            for key in table.keys() & _MAY_HOLD_CREDENTIALS:
                table[key] = hide_credentials(table[key], "")
        return self._raw if self.data == self._old else self.style.encode(self._rewritten())

    def _validated(self) -> models.NotebookToml:
        try:
            return validate_manifest(self.data, "", self._path)
        except NotebookError as error:
            raise InvalidEdit(error.message) from None

    def _rewritten(self) -> str:
        from strata.notebook.toml_edit import rewrites  # It imports tomlkit.

        with suppress(ValueError, TypeError):
            for text in rewrites(self._text, self._old, self.data):
                with suppress(NotebookError):
                    if parse_toml(text, self._path) == self.data:
                        return text
        raise InvalidEdit("this change cannot be written as TOML", self._path)


@contextmanager
def editing(folder: Path) -> Iterator[ManifestDraft]:
    """Lock the notebook and yield a draft. An invalid manifest raises, so it is never rewritten."""
    with files.locked(folder, timeout=30):  # Unlike a source edit, this is off the event loop.
        yield ManifestDraft(folder)


def _clean(data: Data) -> tuple[BlankedSecret, ...]:
    """Blank secrets, drop unknown `secret_manager` keys, and set malformed blocks aside."""
    blanked = list(blank_secrets(data, None))
    for entry in data.get("cells", []):
        blanked += blank_secrets(entry, str(entry["id"]))
    if "secret_manager" in data:
        table = data["secret_manager"]
        data["secret_manager"] = {k: v for k, v in table.items() if k in models.SECRET_MANAGER_KEYS}
        if not data["secret_manager"]:
            del data["secret_manager"]
    set_malformed_aside(data)
    return tuple(blanked)


def blank_secrets(table: Data, cell_id: str | None) -> Iterator[BlankedSecret]:
    if "env" not in table:
        return
    for name, value in table["env"].items():
        if value != "" and is_secret_name(name):
            yield BlankedSecret(name, str(value), cell_id)
            table["env"][name] = ""
    if all(value == "" for value in table["env"].values()):
        del table["env"]


def set_malformed_aside(data: Data) -> None:
    """Move each bad connection and worker under `[[malformed_<kind>]]`, where it is safe."""
    for kind, spec in (("connection", models.ConnectionSpec), ("worker", models.WorkerSpec)):
        blocks = data.get(f"{kind}s", [])
        aside = data.get(f"malformed_{kind}", [])
        if not isinstance(aside, list):
            continue
        good, bad = [], []
        for name, body in models.named_blocks(blocks) or []:
            block = models.check_block(spec, name, body)
            if isinstance(block, models.MalformedBlock):
                bad.append({"name": name, "error": block.error, "body": block.body})
            else:
                good.append((name, body))
        if not bad:
            continue
        data[f"malformed_{kind}"] = aside + bad
        data[f"{kind}s"] = dict(good) if isinstance(blocks, dict) else [body for _, body in good]
        if not good:
            del data[f"{kind}s"]
