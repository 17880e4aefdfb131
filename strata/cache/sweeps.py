"""Sweeps. Every variant starts from the same state, and later cells get `{variant: value}`.

A variant's writes go under names of their own, and enter the state with the group's last cell.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from strata.cache.node import Node
from strata.cache.state import ANY_NAME, Binding, Changes, Doubt
from strata.cache.trace import Trace
from strata_kernel.common.records import (
    CLASS,
    FILE,
    VARIANT,
    Group,
    digest,
    variant_name,
)

Gathered = Mapping[str, Mapping[str, str]]
"""For each variable, the name under which each variant's value of it goes."""


class Share(Struct, frozen=True):
    """What one cell of a sweep has to give."""

    node: Node
    changes: Changes
    trace: Trace | None
    failed: bool


def outward(changes: Changes) -> Changes:
    """Those of a variant's changes that cannot be kept apart."""
    shared = (CLASS, FILE)
    return Changes(
        {name: each for name, each in changes.values.items() if name.startswith(shared)},
        {name: each for name, each in changes.doubts.items() if name.startswith(shared)},
    )


def gather(shares: Sequence[Share], changes: Changes) -> Gathered:
    """Add the whole group's results to `changes`, which are its last cell's."""
    closer = shares[-1].node.id
    shares = [share for share in shares if not share.failed] or shares
    parts: dict[str, dict[str, str]] = {}
    for share in shares:
        for private, value in share.changes.values.items():
            if value and private.startswith(VARIANT):
                _, variant, name = private.rsplit(":", 2)
                parts.setdefault(name, {})[variant] = private
                changes.values[private] = value
    changed = {n for share in shares if share.trace for n in share.trace.notes.get("changed", ())}
    gathered = {}
    for name, privates in parts.items():
        values = [value for private in privates.values() if (value := changes.values[private])]
        if _is_one_import(name, shares) and values[0].has("library"):
            changes.values[name] = alias(name, next(iter(privates.values())), values[0])
        elif name in changed:
            gathered[name] = privates
            content = digest(name, [(v, e.hash) for v, e in zip(privates, values, strict=True)])
            group = _group(name, content, privates.values(), ["mutable"])
            group["stored"] = {"gathered": privates}
            changes.values[name] = Binding(content, group, closer)
        else:
            continue
        changes.doubts[name] = None
    for name, privates in gathered.items():
        found = (changes.values[private] for private in privates.values())
        needs = {need for value in found if value for need in value.group.get("needs", ())}
        if (value := changes.values[name]) and not needs.isdisjoint(gathered):
            value.group["stored"]["swept"] = sorted(gathered)
    for share in shares:
        if share.trace is None:
            _add_doubts(share, changes)
    return gathered


def as_left_by(share: Share) -> Changes:
    """What a variant would have done to the state outside a sweep."""
    changes = Changes({**share.changes.values})
    for private, value in share.changes.values.items():
        if value and private.startswith(VARIANT):
            name = private.rpartition(":")[2]
            changes.values[name] = alias(name, private, value)
    return changes


def alias(name: str, private: str, value: Binding) -> Binding:
    """One variant's value, under its plain name."""
    content = digest(name, value.hash)
    group = _group(name, content, [private], value.group.get("traits", []))
    group["stored"], group["packages"] = {"alias": private}, value.group.get("packages", [])
    return Binding(content, group, value.cell)


def _group(name: str, content: str, needs: Iterable[str], traits: list[str]) -> Group:
    return {"id": content, "hashes": {name: content}, "needs": list(needs), "traits": traits}


def _is_one_import(name: str, shares: Sequence[Share]) -> bool:
    analysis = [share.node.analysis for share in shares]
    places = {each.imported.get(name) for each in analysis if name in each.binds}
    return len(places) == 1 and None not in places if places else any(f.stars for f in analysis)


def _add_doubts(share: Share, changes: Changes) -> None:
    cell = share.node.id
    for name, doubt in share.changes.doubts.items():
        name = name.rpartition(":")[2] if name.startswith(VARIANT) else name
        if doubt is None or name[0] == "@":
            continue
        earlier = changes.doubts.get(name) or Doubt(())
        needs = earlier.needs | doubt.needs
        if name != ANY_NAME:  # Through this, a reader has an edge from each variant.
            private = variant_name(cell, "", name)
            changes.doubts[private] = Doubt((cell,), doubt.definer and cell)
            needs |= {private}
        changes.doubts[name] = replace(
            doubt,
            cells=tuple(dict.fromkeys((*earlier.cells, *doubt.cells, cell))),
            definer=doubt.definer or earlier.definer,
            needs=needs,
        )
