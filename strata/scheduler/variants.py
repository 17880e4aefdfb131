"""Works out each cell's part in the notebook's sweeps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from strata.cache.node import Node, Sweep
from strata.notebook.document import Notebook


def sweep_parts(notebook: Notebook, nodes: Sequence[Node]) -> Iterator[tuple[str, Sweep | str]]:
    """For each cell concerned, its part or why it cannot have one. `nodes` is in running order."""
    groups = {name: each for name, each in notebook.variants.items() if each.mode == "sweep"}
    if not groups:
        return
    members = {name: [n for n in nodes if n.id in each.members] for name, each in groups.items()}
    done: dict[str, tuple[str, ...]] = {}  # The variants of the groups above.
    swept: dict[str, str] = {}  # Each variable that holds a group's values, and that group.
    for node in nodes:
        notes = notebook.cell(node.id).annotations
        if notes.variant and (name := notes.variant[0]) in groups:
            variants = tuple(groups[name].members[each.id] for each in members[name])
            cells = tuple(each.id for each in members[name])
            if notes.per_variant:
                yield node.id, "A variant in a sweep cannot also be @per_variant."
            elif variants.index(notes.variant[1]) != cells.index(node.id):
                yield node.id, f"Group {name} has another variant named {notes.variant[1]}."
            yield (
                node.id,
                Sweep(name, notes.variant[1], variants, cells, _kept(node, members[name])),
            )
            if node.id == cells[-1]:
                done[name] = tuple(dict.fromkeys(variants))
                swept.update({n: name for each in members[name] for n in each.analysis.binds})
        elif notes.per_variant and (
            found := _groups_for(node, notes.per_variant_group, done, swept)
        ):
            if len(found) > 1:
                yield node.id, f"Say which sweep @per_variant follows: {' or '.join(found)}."
            elif notes.loop:
                yield node.id, "A loop cannot be @per_variant. Make each variant a loop instead."
            else:
                kept = tuple(sorted(node.analysis.binds))
                yield node.id, Sweep(found[0], None, done[found[0]], (node.id,), kept)
                swept.update(dict.fromkeys(kept, found[0]))


def _groups_for(
    node: Node, named: str | None, done: Mapping[str, object], swept: Mapping[str, str]
) -> list[str]:
    if named:
        return [named] if named in done else []
    return sorted({swept[name] for name in node.analysis.reads if name in swept} or done)


def _kept(node: Node, members: Sequence[Node]) -> tuple[str, ...]:
    """What it gives even if unchanged: what it may bind, and the inputs that others may change."""
    altered = (
        name
        for other in members
        for name in other.analysis.binds | other.analysis.mutates
        if name in other.analysis.reads
    )
    return tuple(sorted(node.analysis.binds.union(altered)))
