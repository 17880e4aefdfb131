"""Linting and formatting with ruff, which is given the cells as a Jupyter notebook.

It then allows what notebooks do, such as `await` outside a function and imports in any cell.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence

from strata.notebook.ruff_config import config_in
from strata.session.code_tools.language_server import Finding
from strata.session.code_tools.module import NotebookModule, Position
from strata.session.code_tools.programs import Programs

# Without a configuration: mistakes only, less those that are the usual way to work in a notebook.
_UNCONFIGURED = ("--isolated", "--select=F", "--ignore=F403,F404,F405,F541,F811")


async def check(programs: Programs, module: NotebookModule) -> list[Finding]:
    rules = () if await asyncio.to_thread(_is_configured, programs) else _UNCONFIGURED
    options = ["--no-fix", "--no-fix-only", "--exit-zero", "--output-format=json", *rules]
    texts = [section.plain.text for section in module.sections]
    findings = []
    for each in json.loads(await _run(programs, ["check", *options], texts) or "[]"):
        first_line = module.sections[(each["cell"] or 1) - 1].first_line
        start, end = (
            Position(first_line + each[key]["row"] - 1, each[key]["column"] - 1)
            for key in ("location", "end_location")
        )
        findings.append(Finding(each["code"] or each["name"], each["message"], start, end))
    return findings


async def format_cells(programs: Programs, sources: Sequence[str]) -> list[str]:
    """Each keeps its final line break, or its lack of one."""
    output = await _run(programs, ["format"], sources)
    texts = ["".join(cell["source"]) for cell in json.loads(output)["cells"]] if output else sources
    return [
        new.replace("\r\n", "\n").rstrip("\n") + "\n" * old.endswith("\n") if new != old else old
        for old, new in zip(sources, texts, strict=True)
    ]


async def _run(programs: Programs, arguments: Sequence[str], sources: Sequence[str]) -> str:
    from ruff import find_ruff_bin

    cells: list[dict[str, object]] = [
        {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None, "source": s}
        for s in sources
    ]
    notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    file = f"--stdin-filename={programs.folder / 'notebook.ipynb'}"
    return await programs.run(
        [find_ruff_bin(), *arguments, "--no-cache", file], json.dumps(notebook)
    )


def _is_configured(programs: Programs) -> bool:
    """Whether ruff will find settings in the notebook's folder or above it."""
    folders, sandbox = (programs.folder, *programs.folder.parents), programs.sandbox
    found = filter(None, map(config_in, folders))
    return any(not sandbox or path.resolve().is_relative_to(sandbox.root) for path in found)
