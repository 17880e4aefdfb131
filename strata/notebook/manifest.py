"""Reading notebook.toml, saying on which line it is wrong, and finding folders that have one."""

from __future__ import annotations

import math
import os
import posixpath
import re
import tomllib
import unicodedata
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec import Struct
from pydantic import ValidationError

from strata.notebook import files
from strata.notebook.errors import NotebookError, TooLarge
from strata.notebook.limits import MAX_CELLS
from strata.notebook.models import NotebookToml, describe

# Characters that come with text pasted from a web page, and look like spaces or quotes.
_PASTED = re.compile("[\u00a0\u200b\u2018\u2019\u201c\u201d\u202f\u3000]")
# tomllib's memory grows with the square of a dotted key's length.
_DEEP_KEY = re.compile(
    r"""(?:^|[\n{,])[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){100}"""
)
_MAX_TOMLKIT_CHARACTERS = 2**20  # tomlkit takes seconds for this many characters.

_MAX_DISCOVERED = 500
_SKIPPED = {"node_modules", "venv", "__pycache__", "site-packages", "build", "dist", "target"}


@lru_cache(maxsize=2)  # A save reads the text that was last loaded, and writes the next one.
def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Callers share the result, so copy it before changing it."""
    if _DEEP_KEY.search(text):
        raise NotebookError("invalid TOML: it is nested too deeply", path)
    try:
        return tomllib.loads(text, parse_float=_float)
    except RecursionError:
        raise NotebookError("invalid TOML: it is nested too deeply", path) from None
    except ValueError as error:
        message = str(error)
    if line := files.merge_conflict_line(text):
        raise NotebookError("unresolved merge conflict", path, line)

    import tomlkit  # Slow, but it also takes TOML 1.1, which tomllib does not.

    if len(text) <= _MAX_TOMLKIT_CHARACTERS:
        with suppress(ValueError, RecursionError, tomlkit.exceptions.TOMLKitError):
            return tomlkit.parse(text).unwrap()
    position = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", message)
    line = int(position[1]) if position and position[1] else text.rstrip().count("\n") + 1
    reason = message[: position.start()] if position else message
    if pasted := _PASTED.search("".join(text.split("\n")[line - 1 : line])):
        reason += f" (this line has a {unicodedata.name(pasted[0]).lower()})"
    raise NotebookError(f"invalid TOML: {reason}", path, line)


def _float(text: str) -> float:
    """With one shared NaN, two readings of a text compare equal."""
    return math.nan if text.endswith("nan") else float(text)


def parse_manifest(text: str, path: Path) -> NotebookToml:
    return validate_manifest(parse_toml(text, path), text, path)


def validate_manifest(data: dict[str, Any], text: str, path: Path) -> NotebookToml:
    """Check `data`, which was parsed from `text`. Raises `NotebookError` with the line."""
    if isinstance(cells := data.get("cells"), list) and len(cells) > MAX_CELLS:
        raise TooLarge(f"a notebook may have at most {MAX_CELLS:,} cells", path)
    try:
        manifest = NotebookToml.model_validate(data)
    except ValidationError as error:
        raise error_at(text, path, error.errors()[0]["loc"], describe(error)) from None
    ids: set[str] = set()
    owners: dict[str, str] = {}
    for index, entry in enumerate(manifest.cells):
        file = posixpath.normpath(entry.file)
        if entry.id in ids:
            raise error_at(text, path, ("cells", index, "id"), f"duplicate cell id {entry.id!r}")
        if not is_under_cells(file):
            message = f"cell {entry.id}: file {entry.file!r} leads outside cells/"
            raise error_at(text, path, ("cells", index, "file"), message)
        if file in owners:
            message = f"cells {owners[file]} and {entry.id} have the same file, {entry.file!r}"
            raise error_at(text, path, ("cells", index, "file"), message)
        ids.add(entry.id)
        owners[file] = entry.id
    return manifest


def is_under_cells(normalized: str) -> bool:
    return normalized.partition("/")[0] not in ("", ".", "..")


def error_at(text: str, path: Path, keys: Sequence[str | int], message: str) -> NotebookError:
    """An error that points at the line of `keys` in the manifest's `text`."""
    from strata.notebook.toml_layout import line_of  # Only needed for errors.

    return NotebookError(message, path, line_of(text, keys))


class NotebookSummary(Struct, frozen=True):
    """A notebook that was found. Only `path` is set if its manifest cannot be read."""

    path: Path
    name: str | None = None
    notebook_id: str | None = None
    updated_at: datetime | None = None
    edited_at: datetime | None = None  # The later of that and the last save of a cell.


def is_notebook(path: Path) -> bool:
    return os.path.isfile(path / files.MANIFEST)


def discover(root: Path, depth: int = 4) -> list[NotebookSummary]:
    """The notebooks under `root`, newest first."""
    found = map(_summarize, islice(notebook_folders(root, depth), _MAX_DISCOVERED))
    return sorted(found, key=lambda n: (-n.updated_at.timestamp() if n.updated_at else 0, n.path))


def notebook_folders(root: Path, depth: int = 4) -> Iterator[Path]:
    """Nearest first. Symlinks are not followed, and notebooks are not searched."""
    queue = deque([(Path(os.path.realpath(root)), 0)])
    while queue:
        folder, level = queue.popleft()
        if is_notebook(folder):
            yield folder
        elif level < depth and (level == 0 or _is_searched(folder.name)):
            with suppress(OSError), os.scandir(folder) as entries:
                names = [e.name for e in entries if e.is_dir(follow_symlinks=False)]
                queue += ((folder / n, level + 1) for n in sorted(names) if not _is_unfinished(n))


def _is_searched(name: str) -> bool:
    """Whether to look inside a folder. One that is not searched may still be a notebook itself."""
    return name not in _SKIPPED and not name.startswith(".")


def _is_unfinished(name: str) -> bool:
    return name.endswith(files.TEMPORARY_SUFFIX)


def _summarize(folder: Path) -> NotebookSummary:
    path = folder / files.MANIFEST
    with suppress(NotebookError):
        text = files.decode(files.read_manifest_bytes(folder), path)
        # Only the top-level keys matter, and skipping the cells saves most of the time.
        for part in (re.split(r"^\[\[cells\]\]", text, maxsplit=1, flags=re.MULTILINE)[0], text):
            with suppress(NotebookError):
                found = parse_manifest(part, path)
                edited = max(filter(None, (found.updated_at, _last_save(folder))), default=None)
                return NotebookSummary(
                    folder, found.name, found.notebook_id, found.updated_at, edited
                )
    return NotebookSummary(folder)


def _last_save(folder: Path) -> datetime | None:
    """When a file in cells/ was last written."""
    with suppress(OSError, ValueError, OverflowError), os.scandir(folder / files.CELLS) as entries:
        saved = (e for e in entries if e.is_file(follow_symlinks=False) and e.name[0] != ".")
        return datetime.fromtimestamp(max(entry.stat().st_mtime for entry in saved), UTC)
    return None
