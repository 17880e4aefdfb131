"""Every export format behind one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import BinaryIO

from msgspec import Struct

from strata.interchange.export_model import ExportOptions, NotebookExport
from strata.notebook.document import Notebook
from strata.notebook.errors import InvalidEdit
from strata.scheduler.statuses import CellResult

__all__ = ["FORMATS", "ExportFormat", "ExportOptions", "export"]


class ExportFormat(Struct, frozen=True):
    """The file suffix and content type of an export format."""

    suffix: str
    content_type: str


FORMATS = {
    "markdown": ExportFormat(".md", "text/markdown; charset=utf-8"),
    "html": ExportFormat(".html", "text/html; charset=utf-8"),
    "ipynb": ExportFormat(".ipynb", "application/x-ipynb+json"),
    "zip": ExportFormat(".zip", "application/zip"),
    "snapshot": ExportFormat(".snapshot.zip", "application/zip"),
}


def export(
    notebook: Notebook,
    results: Mapping[str, CellResult | None],
    fmt: str,
    out: BinaryIO,
    options: ExportOptions | None = None,
    statuses: Mapping[str, str] | None = None,
) -> None:
    """Write `notebook` to `out`. `statuses` tells which cells' outputs are out of date.

    It runs nothing. Each writer is imported on use, as some of their libraries are slow to load.
    """
    exported = NotebookExport(notebook, results, statuses or {}, options or ExportOptions())
    if unknown := [c for c in exported.options.cells if c not in notebook.positions]:
        raise InvalidEdit(f"no cell has the id {unknown[0]!r}")
    match fmt:
        case "zip" | "snapshot":
            from strata.interchange.snapshot import write_archive

            write_archive(exported, out, with_results=fmt == "snapshot")
            return
        case "markdown":
            from strata.interchange.markdown_writer import to_markdown as render
        case "html":
            from strata.interchange.html_writer import to_html as render
        case "ipynb":
            from strata.interchange.ipynb_writer import to_ipynb as render
        case _:
            raise InvalidEdit(f"the format is one of {', '.join(FORMATS)}, not {fmt!r}")
    out.write(render(exported).encode(errors="replace"))
