"""Export as an .ipynb that is valid, and that JupyterLab shows as the web UI did."""

from __future__ import annotations

from msgspec.structs import replace

from strata.interchange import converting
from strata.interchange.bundles import as_nbformat
from strata.interchange.export_model import NotebookExport
from strata.interchange.saved_widgets import NO_STATE, Models, saved_models
from strata.kernels.comms import STATE_MIME
from strata.kernels.outputs import Output
from strata.notebook.document import Cell
from strata.notebook.formats.document import Outputs
from strata_kernel.common.widget_views import VIEW_MIME


def to_ipynb(export: NotebookExport) -> bytes:
    """Outputs from before a change are left out: Jupyter would show them as current."""
    cells = list(export.cells())
    outputs: dict[str, Outputs] = {}
    models: Models = {}
    for cell in cells:
        if any("," in tag for tag in cell.entry.tags):
            export.warn(cell, ["Jupyter allows no comma in a tag, so each is now a semicolon."])
        if caveat := export.caveat(cell):
            export.warn(cell, [f"Its output is left out. {caveat}"])
        elif cell.language != "markdown":
            shown = [_output(export, cell, each, models) for each in export.shown(cell)]
            if shown or (export.is_current(cell.id) and export.results.get(cell.id)):
                count = len(outputs) + 1
                outputs[cell.id] = Outputs([_numbered(each, count) for each in shown], count)
    if export.options.app_view:
        kept = (c for c in cells if c.id in outputs and outputs[c.id].items)
        blanks = {cell.id: replace(cell, source="", test_source="") for cell in kept}
        cells = [blanks.get(c.id, c) for c in cells if c.id in blanks or c.language == "markdown"]
    state = {"version_major": 2, "version_minor": 0, "state": models}
    widgets = {STATE_MIME: state} if models else None
    return converting.to_ipynb(export.notebook, cells, outputs, export.options.redactor, widgets)


def _output(export: NotebookExport, cell: Cell, output: Output, models: Models) -> Output:
    """Moves a widget's state to `models`, since Jupyter keeps it in the notebook's metadata."""
    output = as_nbformat(output)
    if VIEW_MIME in (bundle := output.get("data", {})):
        if saved := saved_models(bundle):
            models |= saved
        else:
            del bundle[VIEW_MIME]  # Jupyter then shows its text, and not an error.
            export.warn(cell, [NO_STATE])
        bundle.pop(STATE_MIME, None)
    return output


def _numbered(output: Output, count: int) -> Output:
    is_result = output["output_type"] == "execute_result"
    return output | {"execution_count": count} if is_result else output
