"""Making a new notebook's folder. It appears whole, or not at all."""

from __future__ import annotations

import os
import re
import shutil
import sys
import unicodedata
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata.notebook import atomic, decoding, files, locations
from strata.notebook.errors import AlreadyExists, InvalidEdit
from strata.notebook.file_names import imported_stem
from strata.notebook.folder import tests_file
from strata.notebook.formats.document import is_usable_id
from strata.notebook.limits import MAX_NAME_CHARACTERS, check_cell_count
from strata.notebook.models import EXTENSIONS, ORDER_STEP
from strata.notebook.ruff_config import update_ruff_config

STARTING_DEPENDENCIES = ("pyarrow",)  # Clients expect a new notebook to be able to make tables.
GITIGNORE = f".strata/\n.venv/\n__pycache__/\n*{atomic.TEMPORARY_SUFFIX}\n"


class NewCell(Struct, frozen=True):
    """A cell of a notebook that is yet to be written. By default it gets a random id."""

    language: str
    source: str
    id: str | None = None
    extension: str | None = None
    tests: str = ""
    settings: Mapping[str, Any] = {}  # More keys for its table.


def is_plain_id(cell_id: str) -> bool:
    """Whether an id is safe as a file name, and in a URL, where `reorder` is a route."""
    return re.fullmatch(r"\w[\w-]{0,63}", cell_id, re.ASCII) is not None and cell_id != "reorder"


def check_name(name: str) -> str:
    """A notebook's name, trimmed. Raises `InvalidEdit` if it could be taken for a path."""
    name = name.strip()
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise InvalidEdit(f"a notebook's name has 1 to {MAX_NAME_CHARACTERS} characters")
    if re.search(r"[/\\\x00-\x1f\ud800-\udfff]|\.\.|^\.$", name):
        raise InvalidEdit("a notebook's name cannot hold /, \\, .. or control characters")
    return name


def folder_name(name: str) -> str:
    folder = check_name(name).lower().replace(" ", "_")
    if len(folder.encode()) > MAX_NAME_CHARACTERS:
        raise InvalidEdit("this name is too long for a folder")
    return folder


def new_cell_id(taken: Collection[str] = ()) -> str:
    while (cell_id := os.urandom(4).hex()) in taken:
        pass
    return cell_id


def create_notebook(
    parent: Path,
    name: str,
    python_version: str | None = None,
    owner: str | None = None,
    starter_cell: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Path:
    """Make an empty notebook under `parent`. `settings` are more top-level manifest keys."""
    target = Path(os.path.realpath(parent)) / folder_name(name)
    with new_folder(target) as folder:
        cells = [NewCell("python", "")] if starter_cell else []
        write_manifest(folder, name, cells, {"owner": owner, **(settings or {})})
        write_project(folder, name, python_version, STARTING_DEPENDENCIES)
    return target


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `target` if nothing goes wrong.

    `target` must be absent or empty.
    """
    with files.reporting("create it", target):
        _check_free(target)
        missing = [parent for parent in target.parents if not parent.exists()]
        folder = target.with_name(f".{os.urandom(6).hex()}{atomic.TEMPORARY_SUFFIX}")
        folder.mkdir(parents=True)
        try:
            yield folder
            _check_free(target)
            if target.exists():  # It may be some shell's working folder, so fill it in place.
                for path in sorted(folder.iterdir(), key=lambda p: p.name == locations.MANIFEST):
                    path.rename(target / path.name)
            else:
                folder.rename(target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            for parent in missing:
                if not any(parent.iterdir()):
                    parent.rmdir()


def _check_free(target: Path) -> None:
    if (target / locations.MANIFEST).exists():
        raise AlreadyExists("a notebook is there already", target)
    if target.is_symlink() or (target.exists() and (not target.is_dir() or os.listdir(target))):
        raise AlreadyExists("it exists already, and is not an empty folder", target)


def write_manifest(
    folder: Path, name: str, cells: Sequence[NewCell], settings: Mapping[str, Any]
) -> None:
    """Write a new notebook's manifest and cells."""
    import tomlkit

    check_cell_count(len(cells))
    created = datetime.now(UTC)
    data: dict[str, Any] = {"notebook_id": str(uuid.uuid4()), "name": check_name(name)}
    data |= {"created_at": created, "updated_at": created, **settings}
    parts = [tomlkit.dumps({key: value for key, value in data.items() if value is not None})]
    (folder / locations.CELLS).mkdir()
    taken: set[str] = set()  # In lower case, as some file systems ignore case.
    stems: set[str] = set()
    for number, cell in enumerate(cells, 1):
        usable = cell.id and is_usable_id(cell.id) and cell.id.lower() not in taken
        cell_id = cell.id if cell.id and usable else new_cell_id(taken)
        taken.add(cell_id.lower())
        stems.add(stem := imported_stem(cell_id, cell.source, cell.language, stems))
        file = stem + (cell.extension or EXTENSIONS[cell.language])
        (folder / locations.CELLS / file).write_bytes(decoding.TextStyle().encode(cell.source))
        parts.append(
            f'[[cells]]\nid = "{cell_id}"\nfile = "{file}"\n'
            f'language = "{cell.language}"\norder = {number * ORDER_STEP}\n'
        )
        if cell.settings:
            parts[-1] += tomlkit.dumps({"cells": [cell.settings]}).partition("\n")[2]
        if cell.tests:
            tests = decoding.TextStyle().encode(cell.tests)
            (folder / locations.CELLS / tests_file(cell_id)).write_bytes(tests)
    (folder / locations.MANIFEST).write_bytes(decoding.TextStyle().encode("\n".join(parts)))
    (folder / ".gitignore").write_text(GITIGNORE, "utf-8")
    update_ruff_config(folder)


def write_project(
    folder: Path, name: str, python_version: str | None, dependencies: Sequence[str] = ()
) -> None:
    import tomlkit

    version = python_version or "{}.{}".format(*sys.version_info)
    if not re.fullmatch(r"3\.[1-9][0-9]", version):
        raise InvalidEdit(f"a Python version is 3.10 or later, written like 3.12, not {version!r}")
    requirements = tomlkit.array()
    requirements.extend(dependencies)
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name).lower())
    words = re.findall("[a-z0-9]+", unaccented)
    project = {
        # With the suffix, a notebook called "pandas" can still depend on pandas.
        "name": "-".join([*words, "notebook"]),
        "version": "0.1.0",
        "requires-python": f"=={version}.*",
        "dependencies": requirements.multiline(bool(dependencies)),
    }
    (folder / "pyproject.toml").write_text(tomlkit.dumps({"project": project}), "utf-8")
