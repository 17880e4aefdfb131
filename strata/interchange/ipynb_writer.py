"""Export as a Jupyter notebook, with outputs."""

from __future__ import annotations

from typing import Any

import nbformat

from strata.interchange.export_model import ExportedCell, NotebookExport
from strata.interchange.markdown import extract_attachments
from strata.kernels import specs
from strata.notebook.document import Notebook, source_hash
from strata.notebook.scaffold import is_plain_id


def to_ipynb(export: NotebookExport) -> str:
    """Outputs from before a change are left out: Jupyter would show them as current."""
    kernel = _kernelspec(export.notebook)
    cells = []
    count = 0
    for item in export.cells():
        ran = item.is_current and export.results.get(item.cell.id) is not None
        if ran and item.cell.language != "markdown":
            count += 1
        cells.append(_cell(item, kernel.get("language", "python"), count if ran else None))
    metadata: dict[str, Any] = {"kernelspec": kernel, "title": export.notebook.manifest.name}
    if "language" in kernel:
        metadata["language_info"] = {"name": kernel["language"]}
    document = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
    return nbformat.v4.writes(nbformat.from_dict(document)) + "\n"


def _kernelspec(notebook: Notebook) -> dict[str, str]:
    kernel = notebook.manifest.kernel
    if kernel and ":" not in kernel:  # A running kernel has no name, and its URL may hold a token.
        spec = specs.find(kernel)
        known = {"language": spec.language} if spec and spec.language else {}
        return {"name": kernel, "display_name": spec.display_name if spec else kernel, **known}
    if {cell.language for cell in notebook.cells} - {"markdown"} == {"r"}:
        return {"name": "ir", "display_name": "R", "language": "R"}
    return {"name": "python3", "display_name": "Python 3", "language": "python"}


def _cell(item: ExportedCell, kernel_language: str, count: int | None) -> dict[str, Any]:
    cell = item.cell
    metadata = {"id": cell.id}
    default_language = "r" if kernel_language.lower() == "r" else "python"
    if cell.language not in ("markdown", default_language):
        metadata["language"] = cell.language
    common = {
        "id": cell.id if is_plain_id(cell.id) else source_hash(cell.id),
        "metadata": {"strata": metadata},
    }
    if cell.language == "markdown":
        source, pictures = extract_attachments(cell.source)
        extra = {"attachments": pictures} if pictures else {}
        return {**common, "cell_type": "markdown", "source": source, **extra}
    outputs = [
        output | {"execution_count": count} if output["output_type"] == "execute_result" else output
        for output in (item.outputs if item.is_current else [])
    ]
    code = {"source": cell.source, "execution_count": count, "outputs": outputs}
    return {**common, "cell_type": "code", **code}
