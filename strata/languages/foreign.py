"""Cells for any kernel but Strata's own Python kernel, which gets their source unchanged."""

from __future__ import annotations

from msgspec.structs import replace

from strata.analysis.results import StaticAnalysis
from strata.languages.kinds import prepare_python
from strata.languages.program import CompileContext, Program
from strata.notebook.annotations import without_annotations
from strata.notebook.document import Cell, Notebook
from strata_kernel.common.records import digest

_UNTRACED = "Strata cannot see what its kernel reads"
_EXTERNAL_KERNEL = "it ran in a kernel that somebody else started"


def prepare(
    cell: Cell, notebook: Notebook, context: CompileContext, kind: str, kernel: str
) -> Program:
    """`kind` is "r", "running" (a kernel that somebody else started) or "other"."""
    code = without_annotations(cell.source)  # Not every language has `#` comments.
    if kind == "r":
        from strata.languages import r

        program = r.prepare(code)
    elif kind == "running":
        program = Program(code, digest(code), _python_variables(cell, context), always_runs=True)
    else:
        program = Program(code, digest(code), StaticAnalysis(volatile=_UNTRACED))
    if not code.strip():
        return Program("", "")
    if cell.annotations.loop:
        program = replace(program, refusal=f"A loop needs Python, and this cell runs in {kernel}.")
    return program


def _python_variables(cell: Cell, context: CompileContext) -> StaticAnalysis:
    """The cell's reads and writes of variables. Its other effects stay in its own process."""
    if cell.language != "python":
        return StaticAnalysis(volatile=_EXTERNAL_KERNEL)
    found = prepare_python(cell, context).analysis
    called_later = (name for each in found.definitions.values() for name in each.reads)
    later = dict.fromkeys(sorted(set(called_later) - found.binds - found.reads.keys()), 0)
    return StaticAnalysis(
        reads={**found.reads, **later},
        mentions=found.mentions | later.keys(),
        binds=found.binds,
        sure=found.sure,
        mutates=found.mutates,
        passes=found.passes,
        volatile=_EXTERNAL_KERNEL,
    )
