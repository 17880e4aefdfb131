"""`strata validate`: all that can be known to be wrong without running anything."""

from __future__ import annotations

import asyncio
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from strata.cli.outcome import FAILED, OK, answer, counted, describe, shortest
from strata.cli.sessions import opened
from strata.notebook import files
from strata.notebook.diagnostics import notebook_warnings
from strata.notebook.errors import NotANotebook, NotebookError
from strata.notebook.protocol.cells import CellView
from strata.session.views import Views

_CELL_FIELDS = {"id", "language", "defines", "references"}


class _Findings(Struct):
    errors: dict[str, str] = {}  # By code.
    warnings: list[str] = []
    cells: list[CellView] = []


def validate(args: Namespace) -> int:
    path = Path(os.path.realpath(args.directory))
    found = asyncio.run(_inspect(path))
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
        "cells": list(map(_cell, found.cells)),
        "summary": summary,
    }
    answer(args, document, lambda: _lines(path, found, summary))
    return FAILED if summary["errors"] else OK


async def _inspect(path: Path) -> _Findings:
    try:
        async with opened(path) as session:
            warnings = notebook_warnings(session.notebook) + [
                NotebookError(
                    "not in the manifest; `strata cell add --file` adopts it",
                    path / files.CELLS / name,
                )
                for name in session.notebook.unlisted_files()
            ]
            error = session.runner.dag().error
            errors = {"dag_build_failed": error} if error else {}
            return _Findings(errors, list(map(describe, warnings)), Views(session).cells())
    except NotANotebook:
        raise
    except NotebookError as fault:
        return _Findings({"parse_failed": describe(fault)})


def _cell(cell: CellView) -> dict[str, Any]:
    diagnostics = [each.model_dump() for each in cell.annotation_diagnostics]
    return cell.model_dump(include=_CELL_FIELDS) | {"diagnostics": diagnostics}


def _lines(path: Path, found: _Findings, summary: dict[str, int]) -> Iterator[str]:
    yield from (f"error: {text}" for text in found.errors.values())
    yield from (f"warn: {text}" for text in found.warnings)
    for cell in found.cells:
        file = shortest(path / files.CELLS / cell.file)
        for each in cell.annotation_diagnostics:
            yield f"{each.severity}: {file}:{each.line or 1}: {each.message} [{each.code}]"
    tally = ", ".join(counted(number, noun[:-1]) for noun, number in summary.items())
    yield f"{'Invalid' if summary['errors'] else 'Valid'}: {tally}"
