"""`strata import` and `strata export`."""

from __future__ import annotations

import asyncio
import shlex
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from strata.cli.outcome import OK, CommandFailed, SetupError, plural, short_path
from strata.cli.sessions import open_session, sync_environment
from strata.cli.user_files import output_file
from strata.interchange import exporting
from strata.notebook.errors import AlreadyExists
from strata.notebook.manifest import discover

_ARCHIVES = ("zip", "snapshot")


def import_(args: Namespace) -> int:
    from strata.interchange.importing import name_from_file

    file = Path(args.file)
    target = Path(
        args.out or file.parent / name_from_file(file.name).removesuffix(".snapshot")
    ).absolute()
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
            raise CommandFailed(f"its packages could not be installed: {error}") from None
        print("Its packages are installed.")
    print(f"Run it with: strata run {shlex.quote(short_path(target))}")
    return OK


def _import_document(source: BinaryIO, file: Path, target: Path) -> str:
    from strata.interchange.importing import MAX_IMPORT_BYTES, import_notebook

    content = source.read(MAX_IMPORT_BYTES + 1)
    return import_notebook(content, str(file), target, origin=file.parent).report_text


def _import_snapshot(source: BinaryIO, file: Path, target: Path) -> str:
    from strata.interchange.snapshot import import_snapshot

    taken = {found.notebook_id or "" for found in discover(target.parent, depth=1)}
    report = import_snapshot(source, target, taken_ids=taken)
    lines = [f"Stored results: {report.imported_artifacts}."]
    if report.by_reference_cells:
        lines.append(f"These cells came without theirs: {', '.join(report.by_reference_cells)}.")
    return "\n".join(lines)


def export(args: Namespace) -> int:
    fmt = args.to or _format_of(args.out or "")
    if fmt in _ARCHIVES and not args.out:
        raise SetupError(f"a {fmt} needs --out FILE")
    # HTML and Markdown are disposable, but an .ipynb may be the original that was imported.
    if args.out and fmt in (*_ARCHIVES, "ipynb") and Path(args.out).is_file() and not args.force:
        raise SetupError(f"{args.out} exists; --force overwrites it")
    asyncio.run(_export(args, fmt))
    return OK


async def _export(args: Namespace, fmt: str) -> None:
    options = exporting.ExportOptions(
        include_inactive_variants=args.include_inactive_variants,
        app_view=args.app_view,
        console=not args.no_console,
        max_output_bytes=args.max_output_bytes,
        include=args.include,
        cells=tuple(filter(None, map(str.strip, args.cells.split(",")))),
    )
    async with open_session(args.directory) as session:
        notebook = session.notebook
        if unknown := [cell_id for cell_id in options.cells if cell_id not in notebook.positions]:
            raise CommandFailed(f"no cell has the id {unknown[0]!r}")
        states = {cell.id: session.runner.state(cell.id) for cell in notebook.cells}
        results = {cell_id: state.result for cell_id, state in states.items()}
        statuses = {cell_id: state.status for cell_id, state in states.items()}
        with output_file(args.out) if args.out else nullcontext(sys.stdout.buffer) as out:
            exporting.export(notebook, results, fmt, out, options, statuses)
    runnable = (cell.id for cell in notebook.cells if cell.active and cell.source.strip())
    outdated = [cell_id for cell_id in runnable if statuses[cell_id] in ("idle", "stale")]
    if outdated and fmt != "zip":
        advice = "`strata run` brings them up to date"
        print(
            f"note: {plural(len(outdated), 'cell')} had no current result; {advice}",
            file=sys.stderr,
        )


def _format_of(file_name: str) -> str:
    """The format with the longest suffix that fits, since a snapshot's ends as a zip's does."""
    suffixes = {format_.suffix: name for name, format_ in exporting.FORMATS.items()}
    fitting = [suffix for suffix in suffixes if file_name.lower().endswith(suffix)]
    return suffixes[max(fitting, key=len)] if fitting else "markdown"
