"""Python cells, which are IPython source as it stands."""

from __future__ import annotations

from strata.analysis.analyser import analyse
from strata.analysis.syntax import transform_ipython
from strata.languages.program import CompileContext, Program
from strata.notebook.annotations import Diagnostic, without_annotations
from strata.notebook.document import Cell, Notebook


def prepare(cell: Cell, notebook: Notebook, context: CompileContext) -> Program:
    # A cell magic must come first, so the annotations above one make way.
    code = without_annotations(cell.source) if "%%" in cell.source else cell.source
    analysis = analyse(code, lambda source: context.memo(source, lambda: transform_ipython(source)))
    error = analysis.error
    diagnostics = [Diagnostic("error", "syntax_error", error.msg, error.lineno)] if error else []
    return Program(code, analysis.identity, analysis.facts, diagnostics=diagnostics)
