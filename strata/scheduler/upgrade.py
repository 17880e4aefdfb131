"""Carrying over the `@cache forever` results that were recorded under earlier rules.

Any other trace from then may lack dependencies that are now observed, and so never holds again.
"""

from __future__ import annotations

from msgspec.structs import replace

from strata.cache.dependencies import After, Aggregate, Name, NotebookClass, ProcessState
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.environments.distributions import pins_of
from strata.languages.compiler import CompiledNotebook
from strata_kernel.common.records import is_third_party


def upgrade_trace(validator: CacheValidator, cells: CompiledNotebook, cell_id: str) -> Trace | None:
    """Record, under the cell's present key, an old trace that holds for it."""
    cell = cells.by_id[cell_id]
    node, traces = cell.node, validator.traces
    if not cell.is_forever:
        return None
    is_first = not traces.under(node.key)
    for old in traces.under(cell.former_key):
        trace = replace(old, key=node.key, context=node.context)
        if is_first:  # From then on, these hashes can be compared again.
            reads = {name: _renewed(validator, cells, trace, name) for name in trace.reads}
            trace = replace(trace, reads=reads)
        if environment := node.environment:
            pins = pins_of(environment, frozenset(filter(is_third_party, trace.packages)))
            trace = replace(trace, environment=environment.fingerprint, distributions=pins)
        if validator.holds(trace):
            validator.record(trace)
            return trace
    return None


def _renewed(
    validator: CacheValidator, cells: CompiledNotebook, trace: Trace, name: Name
) -> str | None:
    """A read's hash, or its new one if only the rules can have changed that.

    Stored data is compared by content. The rest is identified by how it was made, rules included,
    and counts as the same if its writer is unedited.
    """
    if isinstance(name, (After, Aggregate)):
        return validator.aggregate_hash(trace.cell, name, trace)
    symbols = validator.symbols_before(trace.cell)
    if (value := symbols.value(name)) is None:
        return None if isinstance(name, ProcessState) else trace.reads[name]
    is_data = value.group.stored is not None and not isinstance(name, (ProcessState, NotebookClass))
    if is_data and not value.group.needs:
        return trace.reads[name]
    is_unedited = validator.traces.under(cells.by_id[value.cell].former_key)
    return symbols.group_hash(value) if is_unedited else trace.reads[name]
