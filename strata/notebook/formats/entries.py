"""A document's metadata as the tables of a manifest, and back, without loss.

What Strata has no key for is kept under `metadata`, as JSON, since TOML has no null.
"""

from __future__ import annotations

import json
from contextlib import suppress

from msgspec.structs import replace

from strata.notebook.formats.document import (
    Data,
    Document,
    DocumentCell,
    Kind,
    is_usable_id,
    table_at,
    text_at,
    with_settings,
)
from strata.notebook.models import EXTENSIONS

_NOT_SETTINGS = (
    *("id", "file", "language", "order", "raw", "tags", "title", "tests"),
    *("metadata", "attachments", "created_by", "updated_by"),
)


def code_language(document: Document) -> str:
    """Code in a language with no cell kind is a "python" cell, for its own kernel."""
    return "r" if document.language == "r" else "python"


def implied_kernel(document: Document) -> str | None:
    """The kernel of a notebook in a language that Strata does not run itself."""
    if document.language in ("python", "r"):
        return None
    return text_at(document.metadata, "kernelspec", "name") or document.language


def own_id(cell: DocumentCell) -> str:
    """The id that the file gives a cell, or an empty one."""
    if isinstance(given := cell.settings.get("id"), str) and given.isprintable() and given:
        return given
    return cell.id if cell.id and is_usable_id(cell.id) else ""


def tests_of(cell: DocumentCell) -> str:
    tests = cell.settings.get("tests")
    return tests if isinstance(tests, str) else ""


def entry_of(cell: DocumentCell, cell_id: str, language: str) -> Data:
    """A cell's table in the manifest, but for its `order`. `language` is the notebook's."""
    language = str(cell.settings.get("language", language)) if cell.kind == "code" else "markdown"
    file = cell_id.replace("/", "%2F") + EXTENSIONS.get(language, ".py")
    table: Data = {"id": cell_id, "file": file, "language": language}
    if cell.kind == "raw":
        table["raw"] = True
    if cell.attachments:
        table["attachments"] = cell.attachments
    if not cell.metadata:
        return table
    rest = dict(with_settings(cell.metadata, {}))
    tags, title = rest.get("tags"), rest.get("title")
    if tags and isinstance(tags, list) and all(isinstance(tag, str) for tag in tags):
        table["tags"] = rest.pop("tags")
    if title and isinstance(title, str):
        table["title"] = rest.pop("title")
    settings = {key: value for key, value in cell.settings.items() if key not in _NOT_SETTINGS}
    return table | settings | metadata_entry(rest)


def cell_of(table: Data, source: str, tests: str, language: str, old: DocumentCell) -> DocumentCell:
    """The reverse of `entry_of`. `old` has the id that the file is to hold, if any."""
    own = str(table.get("language", "python")).strip().lower()
    kind: Kind = "code" if own != "markdown" else "raw" if table.get("raw") else "markdown"
    settings = {key: value for key, value in table.items() if key not in _NOT_SETTINGS}
    if "id" in old.settings:
        settings["id"] = table["id"]
    if kind == "code" and (own != language or "language" in old.settings):
        settings["language"] = own
    if tests:
        settings["tests"] = tests
    metadata = metadata_in(table) | {key: table[key] for key in ("title", "tags") if table.get(key)}
    attachments = table_at(table, "attachments")
    metadata = with_settings(metadata, settings)
    return replace(old, kind=kind, source=source, metadata=metadata, attachments=attachments)


def metadata_entry(metadata: Data) -> Data:
    if not metadata:
        return {}
    text = json.dumps(metadata, ensure_ascii=False, default=str)
    return {"metadata": text.encode(errors="backslashreplace").decode()}


def metadata_in(table: Data) -> Data:
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        if isinstance(metadata := json.loads(table["metadata"]), dict):
            return metadata
    return {}
