"""Commands on a whole notebook: `new`, `tidy`, `validate`, `import` and `export`."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from strata.cli import outcome, reports
from strata.cli.outcome import FAILED, OK, SetupError, describe, finish, short_path
from strata.cli.sessions import open_session, sync_environment
from strata.cli.user_files import output_file
from strata.interchange import exporting
from strata.notebook import locations
from strata.notebook.diagnostics import notebook_warnings
from strata.notebook.discovery import discover, is_notebook
from strata.notebook.document import Notebook
from strata.notebook.errors import AlreadyExists, NotANotebook, NotebookError, no_cell
from strata.notebook.locations import real_notebook_path
from strata.notebook.models import IDENTIFIER
from strata.notebook.protocol.cells import CellView
from strata.notebook.ruff_config import update_ruff_config
from strata.notebook.scaffold import create_notebook, folder_name
from strata.wording import plural

_CELL_FIELDS = {"id", "language", "defines", "references"}
_ARCHIVES = ("zip", "snapshot")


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


def tidy(args: Namespace) -> int:
    path = real_notebook_path(args.directory)
    if locations.is_single_file(path):
        raise SetupError(f"{short_path(path)} is one file, so it has no cell files to tidy")

    async def rename() -> dict[str, str]:
        async with open_session(path) as session:
            before = {cell.id: cell.file for cell in session.notebook.cells}
            update_ruff_config(path)
            await session.document.save(lambda editor: editor.tidy())
            after = ((before.get(cell.id, cell.file), cell.file) for cell in session.notebook.cells)
            return {old: new for old, new in after if old != new}

    renamed = asyncio.run(rename())
    lines = [f"cells/{old} is now cells/{new}" for old, new in renamed.items()]
    return finish(args, {"renamed": renamed}, [*lines, f"{short_path(path)} is tidy."])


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
    notebook: Notebook | None = None


def validate(args: Namespace) -> int:
    """Report all that can be known to be wrong without running anything."""
    path = real_notebook_path(args.directory)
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
        args, document, _validation_lines(found, summary), FAILED if summary["errors"] else OK
    )


async def _check(path: Path) -> _Findings:
    from strata.session.views import Views  # Slow to import, and only this command needs it.

    try:
        async with open_session(path) as session:
            warnings = list(notebook_warnings(session.notebook))
            for name in session.notebook.storage.unlisted_files():
                message = "not in the manifest; `strata cell add --file` adopts it"
                warnings.append(NotebookError(message, path / locations.CELLS / name))
            error = session.runner.dag().error
            errors = {"dag_build_failed": error} if error else {}
            cells = Views(session).cells()
            return _Findings(errors, list(map(describe, warnings)), cells, session.notebook)
    except NotANotebook:
        raise
    except NotebookError as fault:
        return _Findings({"parse_failed": describe(fault)})


def _diagnostics_json(cell: CellView) -> dict[str, Any]:
    diagnostics = [each.model_dump() for each in cell.annotation_diagnostics]
    return cell.model_dump(include=_CELL_FIELDS) | {"diagnostics": diagnostics}


def _validation_lines(found: _Findings, summary: dict[str, int]) -> Iterator[str]:
    notebook = found.notebook
    yield from (f"error: {text}" for text in found.errors.values())
    yield from (f"warn: {text}" for text in found.warnings)
    for cell in found.cells:
        for each in cell.annotation_diagnostics:
            assert notebook
            place = outcome.short_location(notebook.locate(notebook.cell(cell.id), each.line or 1))
            yield f"{each.severity}: {place}: {each.message} [{each.code}]"
    tally = ", ".join(plural(number, noun[:-1]) for noun, number in summary.items())
    yield f"{'Invalid' if summary['errors'] else 'Valid'}: {tally}"


def import_(args: Namespace) -> int:
    from strata.interchange.importing import name_from_file

    file = Path(args.file)
    name = name_from_file(file.name).removesuffix(".snapshot")
    target = Path(args.out or file.parent / name).absolute()
    try:
        with file.open("rb") as source:
            is_archive = source.peek(4).startswith(b"PK") or file.suffix.lower() == ".zip"
            report = (_import_snapshot if is_archive else _import_document)(source, file, target)
    except AlreadyExists as error:
        raise SetupError(
            f"{short_path(target)}: {error.message}; choose another with --out"
        ) from None
    print(f"Imported {args.file} into {short_path(target)}.\n{report}")
    if args.check_deps:
        try:
            sync_environment(target)
        except SetupError as error:
            raise outcome.CommandFailed(f"its packages could not be installed: {error}") from None
        print("Its packages are installed.")
    print(f"Run it with: strata run {shlex.quote(short_path(target))}")
    return OK


def _import_document(source: BinaryIO, file: Path, target: Path) -> str:
    from strata.interchange.importing import MAX_IMPORT_BYTES, import_notebook

    content = source.read(MAX_IMPORT_BYTES + 1)
    return import_notebook(content, str(file), target, origin=file.parent).report_text


def _import_snapshot(source: BinaryIO, file: Path, target: Path) -> str:
    from strata.cli.sessions import disk_space
    from strata.interchange.snapshot import import_snapshot

    taken = {found.notebook_id or "" for found in discover(target.parent, depth=1)}
    report = import_snapshot(source, target, taken_ids=taken, disk=disk_space(target))
    lines = [f"Stored results: {report.imported_artifacts}."]
    if report.by_reference_cells:
        lines.append(f"These cells came without theirs: {', '.join(report.by_reference_cells)}.")
    return "\n".join(lines)


def export(args: Namespace) -> int:
    fmt = args.to or _format_of(args.out or "")
    if fmt in _ARCHIVES and not args.out:
        raise SetupError(f"a {fmt} needs --out FILE")
    if args.out and os.path.realpath(args.out) == os.path.realpath(args.directory):
        raise SetupError(f"{args.out} is the notebook itself; export to another file")
    # HTML and Markdown are disposable, but a notebook may be the original that was imported.
    if (
        args.out
        and fmt in (*_ARCHIVES, "ipynb", "script")
        and Path(args.out).is_file()
        and not args.force
    ):
        raise SetupError(f"{args.out} exists; --force overwrites it")
    asyncio.run(_export(args, fmt))
    return OK


async def _export(args: Namespace, fmt: str) -> None:
    from strata.session.local_files import LocalFiles

    options = replace(
        reports.options(args),
        include_inactive_variants=args.include_inactive_variants,
        include=args.include,
        cells=tuple(filter(None, map(str.strip, args.cells.split(",")))),
    )
    async with open_session(args.directory) as session:
        notebook, options = session.notebook, replace(options, redactor=session.runner.redactor)
        if unknown := [cell_id for cell_id in options.cells if cell_id not in notebook.positions]:
            raise outcome.CommandFailed(no_cell(unknown[0], notebook.positions).message)
        states = {cell.id: session.runner.state(cell.id) for cell in notebook.cells}
        results = {cell_id: state.result for cell_id, state in states.items()}
        statuses = {cell_id: state.label for cell_id, state in states.items()}
        with output_file(args.out) if args.out else nullcontext(sys.stdout.buffer) as out:
            is_foreign = session.feature(LocalFiles).is_foreign()
            context = exporting.ExportContext.of(session.runner, is_foreign=is_foreign)
            warnings = exporting.export(notebook, results, fmt, out, options, statuses, context)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    runnable = (cell.id for cell in notebook.cells if cell.has_code)
    outdated = [cell_id for cell_id in runnable if statuses[cell_id] in ("idle", "stale")]
    if outdated and fmt not in ("zip", "script"):
        problem = f"{plural(len(outdated), 'cell')} had no current result"
        print(f"note: {problem}; `strata run` brings them up to date", file=sys.stderr)


def _format_of(file_name: str) -> str:
    """The format with the longest suffix that fits, since a snapshot's ends as a zip's does."""
    suffixes = {format_.suffix: name for name, format_ in exporting.FORMATS.items()}
    fitting = [suffix for suffix in suffixes if file_name.lower().endswith(suffix)]
    return suffixes[max(fitting, key=len)] if fitting else "markdown"
