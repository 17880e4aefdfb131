"""Carrying over the `@cache forever` results that were recorded under earlier rules.

Any other trace from then may lack dependencies that are now observed, and so never holds again.
"""

from __future__ import annotations

from msgspec.structs import replace

from strata.cache.dependencies import After, Aggregate, Name
from strata.cache.trace import Trace
from strata.cache.validator import CacheValidator
from strata.environments.distributions import pins_of
from strata.languages.compiler import CompiledCell
from strata_kernel.common.records import is_third_party


def upgrade_trace(validator: CacheValidator, cell: CompiledCell) -> Trace | None:
    """Record, under the cell's present key, an old trace that holds for it."""
    node, traces = cell.node, validator.traces
    is_first = not traces.under(node.key)
    for old in traces.under(cell.former_key) if cell.former_key else ():
        trace = replace(old, key=node.key, context=node.context)
        if is_first:  # From then on, these hashes can be compared again.
            trace = replace(trace, reads={n: _renewed(validator, trace, n) for n in trace.reads})
        if environment := node.environment:
            pins = pins_of(environment, frozenset(filter(is_third_party, trace.packages)))
            trace = replace(trace, environment=environment.fingerprint, distributions=pins)
        if validator.holds(trace):
            validator.record(trace)
            return trace
    return None


def _renewed(validator: CacheValidator, trace: Trace, name: Name) -> str | None:
    """What has no content hash is identified by how it was made, which includes the rules."""
    if isinstance(name, (After, Aggregate)):
        return validator.aggregate_hash(trace.cell, name, trace)
    symbols = validator.symbols_before(trace.cell)
    value = symbols.value(name)
    return symbols.group_hash(value) if value and value.group.stored is None else trace.reads[name]
