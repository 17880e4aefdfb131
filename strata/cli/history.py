"""`strata history`: sources that were overwritten or deleted."""

from __future__ import annotations

from argparse import Namespace

from strata.cli.cell_views import view
from strata.cli.outcome import OK, Failed, answer, columns
from strata.cli.targets import kept_versions, target
from strata.cli.user_files import notebook_folder
from strata.notebook.document import language_of, tests_file
from strata.notebook.protocol.replies import SourceVersion


def versions(args: Namespace) -> int:
    if args.server:
        with target(args) as notebook:
            found = notebook.history(args.cell)
    else:  # No session: the notebook may not load, just because a cell's file has gone.
        found = kept_versions(notebook_folder(args.directory), args.cell)
    document = [version.model_dump(mode="json") for version in found]
    answer(args, document, lambda: columns(map(_row, found)) or ["No versions have been kept."])
    return OK


def _row(version: SourceVersion) -> tuple[str, ...]:
    when = f"{version.saved_at.astimezone():%F %T}"
    return version.id, when, version.reason, version.file, " ".join(version.source.split())[:50]


def restore(args: Namespace) -> int:
    """What it replaces is kept in turn. The source of a deleted cell comes back as a new cell."""
    with target(args) as notebook:
        version = next((each for each in notebook.history() if each.id == args.version), None)
        if version is None:
            raise Failed(f"no kept version has the id {args.version!r}")
        exists = any(cell.id == version.cell_id for cell in notebook.cells())
        if version.file == tests_file(version.cell_id):
            if not exists:
                raise Failed(f"these are tests of {version.cell_id}, which has been deleted")
            cell = notebook.set_tests(version.cell_id, version.source)
        elif exists:
            cell = notebook.edit_cell(version.cell_id, version.source)
        else:
            cell = notebook.add_cell(version.source, language_of(version.file))
    answer(args, view(cell), lambda: [f"Restored {args.version} into cell {cell.id}."])
    return OK
