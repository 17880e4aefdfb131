"""Export as a Jupyter notebook, with outputs."""

from __future__ import annotations

from typing import Any

import nbformat

from strata.interchange import attachments
from strata.interchange.shown import Exported, Shown
from strata.kernels import specs
from strata.notebook.document import Notebook, source_hash
from strata.notebook.scaffold import is_plain_id


def to_ipynb(exported: Exported) -> str:
    """Outputs from before a change are left out: Jupyter would show them as current."""
    kernel = _kernelspec(exported.notebook)
    cells = []
    count = 0
    for shown in exported.cells():
        ran = shown.current and exported.results.get(shown.cell.id) is not None
        count += ran and shown.cell.language != "markdown"
        cells.append(_cell(shown, kernel.get("language", "python"), count if ran else None))
    metadata: dict[str, Any] = {"kernelspec": kernel, "title": exported.notebook.manifest.name}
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


def _cell(shown: Shown, kernel_language: str, count: int | None) -> dict[str, Any]:
    cell = shown.cell
    ours = {"id": cell.id}
    usual = "r" if kernel_language.lower() == "r" else "python"
    if cell.language not in ("markdown", usual):
        ours["language"] = cell.language
    common = {
        "id": cell.id if is_plain_id(cell.id) else source_hash(cell.id),
        "metadata": {"strata": ours},
    }
    if cell.language == "markdown":
        source, pictures = attachments.extract(cell.source)
        extra = {"attachments": pictures} if pictures else {}
        return {**common, "cell_type": "markdown", "source": source, **extra}
    outputs = [
        output | {"execution_count": count} if output["output_type"] == "execute_result" else output
        for output in (shown.outputs if shown.current else [])
    ]
    code = {"source": cell.source, "execution_count": count, "outputs": outputs}
    return {**common, "cell_type": "code", **code}
