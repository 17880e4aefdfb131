"""What a cell's variables hold, and what each pass of a loop left."""

from __future__ import annotations

from contextlib import suppress

from pydantic import ValidationError

from strata.cache.store import artifact_uri
from strata.cache.trace import Trace
from strata.notebook.protocol.replies import LoopEnding, LoopPass, VariablesReply, VariableSummary
from strata.notebook.redaction import Redactor
from strata.notebook.secrets import MASK
from strata.scheduler.loops import Pass
from strata.session.session import Session
from strata_kernel.common.records import SUMMARIES


def variables_view(session: Session) -> VariablesReply:
    results = (state.result for state in session.runner.states())
    redactor = session.runner.redactor
    cells = {each.cell_id: _summaries(each.summaries, redactor) for each in results if each}
    return VariablesReply(cells=cells)


def pass_view(each: Pass, carry: str, redactor: Redactor) -> LoopPass:
    notes = each.trace.notes
    variables = _summaries(notes.get(SUMMARIES), redactor)
    is_table = carry in variables and variables[carry].is_table
    stored = notes.get("table") or (is_table and each.trace.stored_variables.get(carry))
    return LoopPass(
        iteration=each.number,
        duration_ms=each.trace.duration_ms,
        variables=variables,
        table_uri=artifact_uri(stored) if stored else None,
    )


def loop_ending(run: Trace, max_iter: int) -> LoopEnding:
    if run.was_stopped or run.is_partial:
        return "stopped"
    if run.failure:
        return "failed"
    return "until" if run.notes.get("done", len(run.notes["passes"]) < max_iter) else "max_iter"


def _summaries(recorded: object, redactor: Redactor) -> dict[str, VariableSummary]:
    """Validated, as they come from a kernel, and masked again for secrets that it did not know."""
    summaries = {}
    for name, each in recorded.items() if isinstance(recorded, dict) else ():
        with suppress(ValidationError):
            summaries[name] = summary = VariableSummary.model_validate(each)
            summary.text = redactor.text(summary.text).replace(MASK, "***")
    return summaries
