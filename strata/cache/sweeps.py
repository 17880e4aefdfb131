"""Sweeps. Every variant starts from the same values, and later cells get `{variant: value}`.

A variant writes `VariantValue`s in place of variables. They are held back until the group's last
cell, which adds them to the symbol table together with the dict of each variable's values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.dependencies import (
    ANY_VARIABLE,
    File,
    NotebookClass,
    VariantValue,
    encode,
)
from strata.cache.symbols import Binding, Changes, Node, PendingWrite, Sweep
from strata.cache.trace import AliasGroup, Trace
from strata.notebook.document import Notebook
from strata_kernel.common.records import Stored, Trait, digest

VARIANTS = "variants"  # The part of a cell's context that stands for its role in a sweep.

Gathered = Mapping[str, Mapping[str, VariantValue]]
"""For each swept variable, its value in each variant."""


class VariantResult(Struct, frozen=True):
    """What one cell of a sweep contributes."""

    node: Node
    changes: Changes
    trace: Trace | None
    failed: bool


class InvalidSweep(Struct, frozen=True):
    """Why a cell's sweep annotations keep it from running."""

    message: str


def source_in_sweep(source: str) -> str:
    """A new source hash: what a cell wrote outside a sweep does not predict its writes in one."""
    return digest(source, VARIANTS)


def is_same_source(one: str, other: str) -> bool:
    """Whether two source hashes are of the same code, in a sweep or not."""
    return one in (other, source_in_sweep(other)) or other == source_in_sweep(one)


def sweep_roles(
    notebook: Notebook, nodes: Sequence[Node]
) -> Iterator[tuple[str, Sweep | InvalidSweep]]:
    """The role of each cell that takes part in a sweep. `nodes` is in running order."""
    groups = {name: each for name, each in notebook.variants.items() if each.mode == "sweep"}
    if not groups:
        return
    members = {name: [n for n in nodes if n.id in each.members] for name, each in groups.items()}
    finished: dict[str, tuple[str, ...]] = {}  # The variants of each group above.
    swept: dict[str, str] = {}  # Each variable that holds a group's values, and that group.
    for node in nodes:
        notes = notebook.cell(node.id).annotations
        if notes.variant and notes.variant[0] in groups:
            group, variant = notes.variant
            cells = tuple(each.id for each in members[group])
            variants = tuple(groups[group].members[cell] for cell in cells)
            if notes.per_variant:
                yield node.id, InvalidSweep("A variant in a sweep cannot also be @per_variant.")
            elif variants.index(variant) != cells.index(node.id):
                yield node.id, InvalidSweep(f"Group {group} has another variant named {variant}.")
            yield node.id, Sweep(group, variant, variants, cells, _kept(node, members[group]))
            if node.id == cells[-1]:
                finished[group] = tuple(dict.fromkeys(variants))
                swept.update({n: group for each in members[group] for n in each.analysis.binds})
        elif notes.per_variant:
            if named := notes.per_variant_group:
                found = [named] if named in finished else []
            else:
                found = sorted({swept[n] for n in node.analysis.reads if n in swept} or finished)
            if len(found) > 1:
                message = f"Say which sweep @per_variant follows: {' or '.join(found)}."
                yield node.id, InvalidSweep(message)
            elif found and notes.loop:
                message = "A loop cannot be @per_variant. Make each variant a loop instead."
                yield node.id, InvalidSweep(message)
            elif found:
                kept = tuple(sorted(node.analysis.binds))
                yield node.id, Sweep(found[0], None, finished[found[0]], (node.id,), kept)
                swept.update(dict.fromkeys(kept, found[0]))


def _kept(node: Node, members: Sequence[Node]) -> tuple[str, ...]:
    """What a variant may bind, and the inputs that any variant of its group may change."""
    altered = (
        name
        for other in members
        for name in other.analysis.binds | other.analysis.mutates
        if name in other.analysis.reads
    )
    return tuple(sorted(node.analysis.binds.union(altered)))


def shared_changes(changes: Changes) -> Changes:
    """A variant's changes to classes and files, of which it cannot have its own copy."""
    shared = (NotebookClass, File)
    return Changes(
        {name: each for name, each in changes.values.items() if isinstance(name, shared)},
        {name: each for name, each in changes.pending.items() if isinstance(name, shared)},
    )


def gather(results: Sequence[VariantResult], changes: Changes) -> Gathered:
    """Add a whole group's results to `changes`, which are those of its last cell."""
    last_cell = results[-1].node.id
    results = [result for result in results if not result.failed] or results
    found: dict[str, dict[str, tuple[VariantValue, Binding]]] = {}
    for result in results:
        for own, value in result.changes.values.items():
            if value and isinstance(own, VariantValue):
                found.setdefault(own.variable, {})[own.variant] = own, value
                changes.values[own] = value
    changed = {n for each in results if each.trace for n in each.trace.notes.get("changed", ())}
    gathered: dict[str, dict[str, VariantValue]] = {}
    for variable, by_variant in found.items():
        own, value = next(iter(by_variant.values()))
        if _is_one_import(variable, results) and value.has(Trait.LIBRARY):
            changes.values[variable], changes.pending[variable] = alias(own, value), None
        elif variable in changed:
            gathered[variable] = {variant: own for variant, (own, _) in by_variant.items()}
    for variable, names in gathered.items():
        values = {variant: value for variant, (_, value) in found[variable].items()}
        content = digest(variable, [(variant, value.hash) for variant, value in values.items()])
        stored: Stored = {"gathered": {variant: encode(own) for variant, own in names.items()}}
        if any(need in gathered for value in values.values() for need in value.group.needs):
            stored["swept"] = sorted(gathered)  # Each function must see its own variant's globals.
        mutable = frozenset([Trait.MUTABLE])
        group = AliasGroup(content, {variable: content}, stored, mutable, list(names.values()))
        changes.values[variable] = Binding(content, group, last_cell)
        changes.pending[variable] = None
    for result in results:
        if result.trace is None:
            _add_pending_writes(result, changes)
    return gathered


def as_if_alone(result: VariantResult) -> Changes:
    """What a variant would have done to the symbol table outside a sweep."""
    changes = Changes({**result.changes.values})
    for own, value in result.changes.values.items():
        if value and isinstance(own, VariantValue):
            changes.values[own.variable] = alias(own, value)
    return changes


def alias(own: VariantValue, value: Binding) -> Binding:
    """One variant's value, as a binding for the plain variable."""
    content, stored = digest(own.variable, value.hash), Stored(alias=encode(own))
    traits, packages = value.group.traits, value.group.packages
    group = AliasGroup(content, {own.variable: content}, stored, traits, [own], packages=packages)
    return Binding(content, group, value.cell)


def _is_one_import(variable: str, results: Sequence[VariantResult]) -> bool:
    """Whether the variants that bind a variable all import the same thing into it."""
    analyses = [result.node.analysis for result in results]
    sources = {each.imported.get(variable) for each in analyses if variable in each.binds}
    if not sources:
        return any(each.stars for each in analyses)
    return len(sources) == 1 and None not in sources


def _add_pending_writes(result: VariantResult, changes: Changes) -> None:
    """Make the readers of a swept variable wait for a variant that has no valid trace."""
    cell = result.node.id
    for name, write in result.changes.pending.items():
        name = name.variable if isinstance(name, VariantValue) else name
        if write is None or not (isinstance(name, str) or name is ANY_VARIABLE):
            continue
        earlier = changes.pending.get(name) or PendingWrite(())
        needs = earlier.needs | write.needs
        if isinstance(name, str):  # A placeholder, which gives a reader an edge from each variant.
            placeholder = VariantValue(cell, "", name)
            changes.pending[placeholder] = PendingWrite((cell,), write.definer and cell)
            needs |= {placeholder}
        changes.pending[name] = replace(
            write,
            cells=tuple(dict.fromkeys((*earlier.cells, *write.cells, cell))),
            definer=write.definer or earlier.definer,
            needs=needs,
        )
