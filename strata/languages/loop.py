"""What a `@loop` line makes of a cell's program. The runtime gives the order for each pass."""

from __future__ import annotations

from msgspec.structs import replace

from strata.analysis.analyser import analyse
from strata.languages.program import Program
from strata.notebook.document import Cell


def as_loop(program: Program, cell: Cell) -> Program:
    notes, facts = cell.annotations, program.analysis
    if (loop := notes.loop) is None:  # To run the body once instead would be a wrong result.
        faults = (each.message for each in notes.diagnostics if each.code.startswith("loop_"))
        return replace(program, refusal=program.refusal or f"{next(faults, '@loop is unclear')}.")
    until = analyse(loop.until_expr or "").facts
    after_the_body = {name: len(facts.sure) for name in until.reads if name not in facts.sure}
    facts = replace(
        facts,
        reads={**after_the_body, loop.carry: 0, **facts.reads},
        mentions=facts.mentions - {loop.carry, *until.reads},
        reads_anything=facts.reads_anything or until.reads_anything,
        volatile=facts.volatile or until.volatile,
        branches=True,
    )
    return replace(program, analysis=facts)
