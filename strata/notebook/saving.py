"""The rules that every save of a manifest applies, and the one way notebook.toml is written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata.notebook import atomic, decoding, files, locations, models
from strata.notebook.errors import (
    ChangedMeanwhile,
    InvalidEdit,
    NotebookError,
    TooLarge,
    no_cell,
)
from strata.notebook.formats.document import Outputs
from strata.notebook.git import is_tracked
from strata.notebook.limits import MAX_FILE_BYTES
from strata.notebook.manifest import parse_manifest, validate_manifest
from strata.notebook.redaction import Redactor
from strata.notebook.ruff_config import update_ruff_config
from strata.notebook.secrets import (
    Confidential,
    hide_credentials,
    hide_in_catalogs,
    is_never_saved,
    names_a_secret,
    without_password,
)
from strata.notebook.sources import CellFile, CellText, SaveToHistory
from strata.notebook.toml_layout import has_array_of_tables
from strata.notebook.toml_text import parse_toml, rewritten_toml

Data = dict[str, Any]

_MAY_HOLD_CREDENTIALS = (
    *("ai", "secret_manager", "catalogs", "mounts", "connections", "workers", "kernel"),
    *("malformed_connection", "malformed_worker"),
)
_NEVER_MASKED = ("cells", "notebook_id", "id", "file", "attachments")  # A mask would break these.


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


class Draft(ABC):
    """An editable copy of a notebook as it is on disk. Change `data` and texts, then `save`."""

    _path: Path
    newline = "\n"  # For the text of a new cell.
    has_cell_headers = True  # Whether a new cell's table may go between the others.

    @property
    @abstractmethod
    def manifest(self) -> models.NotebookToml: ...

    @cached_property
    def data(self) -> Data:
        """The manifest as plain data."""
        return _copied(self._written())

    @abstractmethod
    def cell_text(self, cell_id: str, file: str) -> CellText: ...

    def spell_as(self, cell_id: str, text: str) -> None:  # noqa: B027
        """Start a cell that is being added from what `Storage.cell_text` gave for it."""

    def put_outputs(self, outputs: Mapping[str, Outputs], even_if_stripped: bool) -> None:  # noqa: B027
        """Replace these cells' outputs, in a format that holds any."""

    def index_of(self, cell_id: str) -> int:
        """A cell's index in `manifest.cells`, and in `data["cells"]` until that is changed."""
        for index, entry in enumerate(self.manifest.cells):
            if entry.id == cell_id:
                return index
        raise no_cell(cell_id, (entry.id for entry in self.manifest.cells))

    def save(self) -> SaveResult:
        """Write `data`, unless it means the same as the file does already, and the texts."""
        blanked: tuple[BlankedSecret, ...] = ()
        if self._validated() != self.manifest:
            blanked = _clean(self.data)
            if self._validated() != self.manifest:
                self._write()
                return SaveResult(changed=True, blanked=blanked)
        self.save_texts()
        return SaveResult(changed=False, blanked=blanked)

    def save_texts(self) -> None:  # noqa: B027
        """Write the texts that changed, unless each was written as it changed."""

    @abstractmethod
    def _written(self) -> Data: ...

    @abstractmethod
    def _write(self) -> None: ...

    def _validated(self) -> models.NotebookToml:
        try:
            return validate_manifest(self.data, self._path, lambda _, text: NotebookError(text))
        except NotebookError as error:
            raise InvalidEdit(error.message) from None


class ManifestDraft(Draft):
    """The draft of a folder. It reads notebook.toml only if asked, and writes texts at once."""

    def __init__(self, folder: Path, save_to_history: SaveToHistory) -> None:
        self._folder, self._save_to_history = folder, save_to_history
        self._path = folder / locations.MANIFEST

    @cached_property
    def manifest(self) -> models.NotebookToml:
        return parse_manifest(self._text, self._path)

    @property
    def newline(self) -> str:  # type: ignore[override]
        return decoding.TextStyle.of(self._raw).newline

    @property
    def has_cell_headers(self) -> bool:  # type: ignore[override]
        return has_array_of_tables(self._text, "cells")

    def cell_text(self, cell_id: str, file: str) -> CellText:
        return CellFile(self._folder, cell_id, file, self._save_to_history)

    @cached_property
    def _raw(self) -> bytes:
        return files.read_manifest_bytes(self._folder)

    @cached_property
    def _text(self) -> str:
        return decoding.decode(self._raw, self._path)

    def _written(self) -> Data:
        return parse_toml(self._text, self._path)

    def _write(self) -> None:
        if not (in_git := is_tracked(self._path)):  # Any two branches would conflict on it.
            self.data["updated_at"] = datetime.now(UTC)
        content = self._encoded(self.data)
        if len(content) > MAX_FILE_BYTES:
            raise TooLarge(f"it would be over the limit of {MAX_FILE_BYTES >> 20} MiB", self._path)
        path = locations.structural_path(self._folder, locations.MANIFEST)
        with files.reporting("save", path), atomic.staged(path, content, durable=True) as temporary:
            if files.read_manifest_bytes(self._folder) != self._raw:
                raise ChangedMeanwhile(self._path)
            temporary.replace(path)
        with suppress(OSError, NotebookError):  # The edit has been made all the same.
            update_ruff_config(self._folder, may_create=in_git)

    def shareable(self, redactor: Redactor) -> bytes:
        """The manifest's bytes for an export, without any secret that was written by hand."""
        data = without_credentials(self._written(), redactor)
        return self._raw if data == self._written() else self._encoded(data)

    def _encoded(self, data: Data) -> bytes:
        text = rewritten_toml(self._text, self._written(), data, self._path, is_tracked(self._path))
        return decoding.TextStyle.of(self._raw).encode(text)


def without_credentials(data: Data, redactor: Redactor) -> Data:
    """A copy of a manifest's data, without any secret that was written by hand."""
    data = _copied(data)
    for table in (data, *data.get("cells", [])):
        for name, value in table.get("env", {}).items():
            if name in data.get("secret_env", ()) or names_a_secret(name, str(value)):
                table["env"][name] = ""
            elif isinstance(value, str):
                table["env"][name] = without_password(value)
        for key in table.keys() & _MAY_HOLD_CREDENTIALS:
            hide = hide_in_catalogs if key == "catalogs" else hide_credentials
            table[key] = hide(table[key], "")
        for key in table.keys() - _NEVER_MASKED:
            table[key] = redactor.settings(table[key])
    return data


def _copied(value: Any) -> Any:
    """A deep copy of plain data, in a fifth of the time that `copy.deepcopy` takes."""
    if isinstance(value, dict):
        return {key: _copied(each) for key, each in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def _clean(data: Data) -> tuple[BlankedSecret, ...]:
    """Blank secrets, drop unknown `secret_manager` keys, and set malformed blocks aside."""
    marked = data.get("secret_env", ())
    blanked = list(blank_secrets(data, None, marked))
    for entry in data.get("cells", []):
        blanked += blank_secrets(entry, str(entry["id"]), marked)
    if "secret_manager" in data:
        table = data["secret_manager"]
        data["secret_manager"] = {k: v for k, v in table.items() if k in models.SECRET_MANAGER_KEYS}
        if not data["secret_manager"]:
            del data["secret_manager"]
    set_malformed_aside(data)
    return tuple(blanked)


def blank_secrets(
    table: Data, cell_id: str | None, marked: Collection[str]
) -> Iterator[BlankedSecret]:
    if "env" not in table:
        return
    for name, value in table["env"].items():
        if value != "" and is_never_saved(name, marked):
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
