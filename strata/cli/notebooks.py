"""`strata new` and `strata validate`."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata.cli.outcome import FAILED, OK, SetupError, describe, finish, plural, short_path
from strata.cli.sessions import open_session, sync_environment
from strata.notebook import files
from strata.notebook.diagnostics import notebook_warnings
from strata.notebook.errors import NotANotebook, NotebookError
from strata.notebook.manifest import is_notebook
from strata.notebook.models import IDENTIFIER
from strata.notebook.protocol.cells import CellView
from strata.notebook.scaffold import create_notebook, folder_name
from strata.session.views import Views

_CELL_FIELDS = {"id", "language", "defines", "references"}


def new(args: Namespace) -> int:
    """An existing notebook is left unchanged, so the command can be repeated."""
    parent = Path(os.path.realpath(args.parent))
    path = parent / folder_name(args.name)
    created = not is_notebook(path)
    if created:
        create_notebook(parent, args.name, args.python, settings=_project_mount(args, parent))
        if args.no_git:
            (path / ".gitignore").unlink()
    if not args.no_env:
        sync_environment(path)
    document = {
        "notebook_dir": str(path),
        "name": args.name.strip(),
        "environment_initialized": not args.no_env,
        "created": created,
    }
    shown = short_path(path)
    first = f"Created {shown}." if created else f"{shown} is a notebook already; it is unchanged."
    hint = f"Add a cell with: strata cell add {shlex.quote(shown)} -c 'print(6 * 7)' --run"
    return finish(args, document, [first, hint])


def _project_mount(args: Namespace, parent: Path) -> dict[str, object]:
    if args.project_mount is None:
        return {}
    if not re.fullmatch(IDENTIFIER, args.project_mount):
        raise SetupError(f"a mount's name is a variable's, and {args.project_mount!r} cannot be")
    # Pinned, or the notebook's own files would change the mount that holds them.
    mount = {"name": args.project_mount, "uri": parent.as_uri(), "mode": "ro", "pin": "project"}
    return {"mounts": [mount]}


class _Findings(Struct):
    """The problems that `validate` found in a notebook, and its cells with their own."""

    errors: dict[str, str] = {}  # By code.
    warnings: list[str] = []
    cells: list[CellView] = []


def validate(args: Namespace) -> int:
    """Report all that can be known to be wrong without running anything."""
    path = Path(os.path.realpath(args.directory))
    found = asyncio.run(_check(path))
    counts = Counter(each.severity for cell in found.cells for each in cell.annotation_diagnostics)
    summary = {
        "cells": len(found.cells),
        "errors": len(found.errors) + counts["error"],
        "warnings": len(found.warnings) + counts["warn"],
    }
    document = {
        "notebook": str(path),
        "valid": not summary["errors"],
        "errors": [{"code": code, "message": text} for code, text in found.errors.items()],
        "warnings": found.warnings,
        "cells": list(map(_diagnostics_json, found.cells)),
        "summary": summary,
    }
    return finish(
        args, document, _validation_lines(path, found, summary), FAILED if summary["errors"] else OK
    )


async def _check(path: Path) -> _Findings:
    try:
        async with open_session(path) as session:
            warnings = list(notebook_warnings(session.notebook))
            for name in session.notebook.unlisted_files():
                message = "not in the manifest; `strata cell add --file` adopts it"
                warnings.append(NotebookError(message, path / files.CELLS / name))
            error = session.runner.dag().error
            errors = {"dag_build_failed": error} if error else {}
            return _Findings(errors, list(map(describe, warnings)), Views(session).cells())
    except NotANotebook:
        raise
    except NotebookError as fault:
        return _Findings({"parse_failed": describe(fault)})


def _diagnostics_json(cell: CellView) -> dict[str, Any]:
    diagnostics = [each.model_dump() for each in cell.annotation_diagnostics]
    return cell.model_dump(include=_CELL_FIELDS) | {"diagnostics": diagnostics}


def _validation_lines(path: Path, found: _Findings, summary: dict[str, int]) -> Iterator[str]:
    yield from (f"error: {text}" for text in found.errors.values())
    yield from (f"warn: {text}" for text in found.warnings)
    for cell in found.cells:
        file = short_path(path / files.CELLS / cell.file)
        for each in cell.annotation_diagnostics:
            yield f"{each.severity}: {file}:{each.line or 1}: {each.message} [{each.code}]"
    tally = ", ".join(plural(number, noun[:-1]) for noun, number in summary.items())
    yield f"{'Invalid' if summary['errors'] else 'Valid'}: {tally}"
