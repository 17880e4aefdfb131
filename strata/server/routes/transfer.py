"""Bringing notebooks in as files, and taking them out."""

from __future__ import annotations

import asyncio
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Literal, cast, get_args

from strata.notebook.discovery import discover
from strata.notebook.errors import InvalidEdit
from strata.notebook.protocol import Scope, replies, requests
from strata.server.routes.lifecycle import offered_python, open_new, owner
from strata.server.routing import Download, RouteRequest
from strata.session.comms import CommRouter
from strata.session.local_files import LocalFiles

Included = Literal["selected", "all", "none"]

# A report's scripts run, but without this server's origin. Printing counts as a modal.
_NO_ORIGIN = "sandbox allow-scripts allow-modals allow-downloads allow-forms allow-popups"
_FORM_BYTES = 2**16  # What a form adds to its file.
MAX_IPYNB_FORM_BYTES = 50 * 2**20 + _FORM_BYTES
MAX_SNAPSHOT_FORM_BYTES = 2 * 2**30 + _FORM_BYTES


async def import_ipynb(request: RouteRequest, form: requests.ImportForm) -> replies.ImportedIpynb:
    """Make a notebook from an .ipynb file, and open it

    Its cells run in `parent_path`, as if the file had been there, so relative paths still work.
    """
    from strata.interchange.importing import import_notebook

    name, target = _destination(request, form)
    version = await offered_python(request, None)
    content = await asyncio.to_thread(form.file.content.read)
    report = await asyncio.to_thread(
        request.server.disk.saving,
        request.storage.root,
        lambda: import_notebook(
            content,
            form.file.filename,
            target,
            name=name,
            owner=owner(request),
            python_version=version,
            origin=target.parent,
        ),
    )
    return replies.ImportedIpynb(**await open_new(request, target), import_report=report)


async def import_snapshot(
    request: RouteRequest, form: requests.ImportForm
) -> replies.ImportedSnapshot:
    """Make a notebook from a snapshot, results included, and open it"""
    from strata.interchange.snapshot import import_snapshot

    name, target = _destination(request, form)
    neighbours = await asyncio.to_thread(discover, request.storage.root)
    taken = {found.notebook_id for found in neighbours if found.notebook_id}
    report = await asyncio.to_thread(
        import_snapshot,
        form.file.content,
        target,
        name=name,
        owner=owner(request),
        taken_ids=taken,
        disk=request.server.disk,
    )
    return replies.ImportedSnapshot(**await open_new(request, target), import_report=report)


async def export(request: RouteRequest, query: requests.ExportQuery) -> Download:
    """Download the notebook"""
    await asyncio.to_thread(import_module, "strata.interchange.export_process")  # It takes long.
    from strata.interchange import exporting, run_report
    from strata.interchange.export_process import export_without_stalling

    if query.fmt not in exporting.FORMATS:
        raise InvalidEdit(f"fmt is one of {', '.join(exporting.FORMATS)}")
    if query.include not in get_args(Included):
        raise InvalidEdit("include is selected, all or none")
    session = request.session
    if fault := session.document.reload():
        raise fault
    states = {cell.id: session.runner.state(cell.id) for cell in session.notebook.cells}
    options = exporting.ExportOptions(
        include_inactive_variants=query.include_inactive_variants,
        app_view=query.app_view,
        scripts=query.scripts,
        include=cast(Included, query.include),
        cells=tuple(filter(None, map(str.strip, query.cells.split(",")))),
        redactor=session.runner.redactor,
    )
    results = {cell_id: state.result for cell_id, state in states.items()}
    if request.caller.has(Scope.EXECUTE):  # Only those see widgets live.
        results = {c: session.feature(CommRouter).as_shown(each) for c, each in results.items()}
    given = session.runner.parameters if query.fmt in run_report.FORMATS.values() else {}
    notebook, shown = run_report.with_injected_cell(session.notebook, given, results, options)
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the download closes it)
    try:
        await asyncio.to_thread(
            export_without_stalling if request.server.settings.is_service else exporting.export,
            notebook,
            shown,
            query.fmt,
            file,
            options,
            {cell_id: state.label for cell_id, state in states.items()},
            exporting.ExportContext.of(
                session.runner, session.options.root, session.feature(LocalFiles).is_foreign()
            ),
        )
    except BaseException:
        file.close()
        raise
    file.seek(0)
    kind = exporting.FORMATS[query.fmt]
    if query.inline and query.fmt == "html":
        return Download(file, kind.content_type, headers={"Content-Security-Policy": _NO_ORIGIN})
    stem = session.path.name if session.path == session.folder else session.path.stem
    return Download(file, kind.content_type, stem + kind.suffix)


def _destination(request: RouteRequest, form: requests.ImportForm) -> tuple[str, Path]:
    from strata.interchange.importing import name_from_file

    name = form.name or name_from_file(form.file.filename).removesuffix(".snapshot")
    return name, request.storage.path_for_new(form.parent_path, name)
