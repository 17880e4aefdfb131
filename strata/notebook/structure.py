"""Deleting, restoring, moving, splitting, merging and rewriting cells, and undoing each.

The functions here only plan: each returns a `Change`, which an editor makes as one step.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from msgspec import Struct, field

from strata.notebook.annotations import annotate
from strata.notebook.attachments import embed_attachments
from strata.notebook.decoding import normalize
from strata.notebook.document import Cell, Notebook, source_hash
from strata.notebook.errors import AlreadyExists, InvalidEdit
from strata.notebook.protocol.changes import CellTexts, UndoStep
from strata.notebook.scaffold import new_cell_id
from strata.notebook.secrets import Confidential, is_never_saved

_NEIGHBOURS = 20  # How many are remembered on each side, since the nearest may go too.
_NOT_INHERITED = ("order", "title", "created_by", "updated_by")
_TEST_DEFINITION = re.compile(r"^((?:async +)?def +(?=test)|class +(?=Test))(\w+)", re.MULTILINE)


class Place(Struct, frozen=True):
    """Where a cell was: the ids of the cells above and below it, nearest first."""

    above: Sequence[str] = ()
    below: Sequence[str] = ()


class VariantChoice(Struct, frozen=True):
    """A variant group's active variant and mode."""

    group: str
    active: str
    mode: str


class CellRecord(Confidential, frozen=True):
    """A cell as plain data: all that is needed to put it into a notebook."""

    id: str
    language: str
    source: str
    tests: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    place: Place | None = None
    file: str | None = None
    choice: VariantChoice | None = None  # If it was chosen as its group's active variant.
    text: str = ""  # As a notebook that is one file spelled it, saved outputs included.


class Rewrite(Struct, frozen=True):
    """New texts for a cell, which must still be as it is in `cell`."""

    cell: Cell
    source: str
    tests: str


class Change(Struct, frozen=True):
    """One structural edit. The cell of `insert` or `move` goes below `after`, or else first."""

    cell_id: str  # The cell to select afterwards.
    insert: CellRecord | None = None
    move: str | None = None
    after: str | None = None
    remove: str | None = None
    rewrites: Sequence[Rewrite] = ()
    undo: UndoStep | None = None

    @property
    def altered(self) -> list[str]:
        """The cells that lose or change their source."""
        return [*(each.cell.id for each in self.rewrites), *filter(None, [self.remove])]


FindDeleted = Callable[[str], CellRecord | None]
"""From a cell's id to its record as of its last deletion."""


def record_of(notebook: Notebook, cell_id: str) -> CellRecord:
    """The values of secrets are left out, as they are from the notebook."""
    cell, settings = notebook.cell(cell_id), notebook.written_settings(cell_id)
    if env := settings.get("env"):
        marked = notebook.manifest.secret_env
        settings["env"] = {name: "" if is_never_saved(name, marked) else env[name] for name in env}
    choice = None
    if variant := cell.annotations.variant:
        group = notebook.variants[variant[0]]
        is_explicit = any(each.group == group.group for each in notebook.manifest.variant_groups)
        if is_explicit and group.active_cell_id == cell_id:
            choice = VariantChoice(group.group, group.active_name, group.mode)
    place = _place_of(notebook, cell_id)
    texts, spelling = (cell.source, cell.test_source), notebook.storage.cell_text(cell_id)
    return CellRecord(cell_id, cell.language, *texts, settings, place, cell.file, choice, spelling)


def inherited_settings(notebook: Notebook, cell_id: str) -> dict[str, Any]:
    """The settings that a copy or a part of a cell takes from it."""
    settings = notebook.written_settings(cell_id)
    return {key: value for key, value in settings.items() if key not in _NOT_INHERITED}


def with_free_variant_name(
    notebook: Notebook, source: str, language: str, variant: tuple[str, str]
) -> tuple[str, str]:
    """A variant's source under a name that its group does not have yet, and that name."""
    group, name = variant
    taken = notebook.variants[group].members.values() if group in notebook.variants else ()
    if name not in taken:
        return source, name
    copies = (f"{name}_copy{number if number > 1 else ''}" for number in count(1))
    free = next(copy for copy in copies if copy not in taken)
    return annotate(source, language, [("variant", f"{group} {free}")]), free


def delete(notebook: Notebook, cell_id: str) -> Change:
    notebook.cell(cell_id)
    return Change(cell_id, remove=cell_id, undo=UndoStep(action="delete", cell_id=cell_id))


def restore(
    notebook: Notebook, record: CellRecord, find_deleted: FindDeleted, after: str | None = None
) -> Change:
    """Put a deleted cell back where it was, or else below `after`."""
    if record.id in notebook.positions:
        raise AlreadyExists(f"cell {record.id} is in the notebook already")
    if after is None:
        after = _cell_above(list(notebook.positions), record.id, record.place, find_deleted)
    return Change(record.id, insert=record, after=after)


def move(notebook: Notebook, cell_id: str, after: str | None, before: str | None) -> Change:
    if (after is None) == (before is None):
        raise InvalidEdit("give the cell that it goes after, or the one that it goes before")
    target = notebook.cell(after or before or "").id
    if notebook.cell(cell_id).id == target:
        raise InvalidEdit("a cell cannot be moved beside itself")
    others = [each for each in notebook.positions if each != cell_id]
    index = others.index(target) + (after is not None)
    place = _place_of(notebook, cell_id)
    undo = UndoStep(
        action="move", cell_id=cell_id, above=list(place.above), below=list(place.below)
    )
    return Change(cell_id, move=cell_id, after=others[index - 1] if index else None, undo=undo)


def split(notebook: Notebook, cell_id: str, offset: int) -> Change:
    """The text from `offset` on becomes a new cell with the same settings. The tests stay."""
    cell = notebook.cell(cell_id)
    if not 0 <= offset <= len(cell.source):
        raise InvalidEdit(f"the offset must be from 0 to {len(cell.source)}")
    head, tail = cell.source[:offset].rstrip("\n"), cell.source[offset:].lstrip("\n")
    settings = inherited_settings(notebook, cell_id)
    new = CellRecord(new_cell_id(notebook.positions), cell.language, tail, settings=settings)
    undo = _undo_rewrite("split", cell, new.id, [head, cell.test_source, tail, ""])
    rewrite = Rewrite(cell, head, cell.test_source)
    return Change(new.id, insert=new, after=cell_id, rewrites=[rewrite], undo=undo)


def merge(notebook: Notebook, cell_id: str, other_id: str | None = None) -> Change:
    """Append the source and tests of another cell, by default the next, and delete that cell."""
    cell = notebook.cell(cell_id)
    if other_id is None:
        below = notebook.cells[notebook.positions[cell_id] + 1 :]
        other_id = next((each.id for each in below if each.active), cell_id)
    if other_id == cell_id:
        raise InvalidEdit("there is no other cell to merge with")
    other = notebook.cell(other_id)
    if other.language != cell.language:
        kinds = f"a {cell.language} cell with a {other.language} cell"
        raise InvalidEdit(f"cannot merge {kinds}; change the kind of one first")
    if other.annotations.variant:
        raise InvalidEdit("cannot merge a variant into another cell; remove its @variant first")
    source = _joined(cell.source, embed_attachments(other.source, other.entry.attachments), "\n\n")
    tests = _joined(cell.test_source, _renamed_tests(other.test_source, cell.test_source), "\n\n\n")
    undo = _undo_rewrite("merge", cell, other_id, [source, tests])
    return Change(cell_id, remove=other_id, rewrites=[Rewrite(cell, source, tests)], undo=undo)


def rewrite_cells(notebook: Notebook, edits: Sequence[CellTexts]) -> Change:
    """Give many cells new texts, unless one of them is no longer at its `base_hash`."""
    if not edits or len({edit.cell_id for edit in edits}) < len(edits):
        raise InvalidEdit("give at least one cell, and each only once")
    rewrites = []
    for edit in edits:
        cell = notebook.cell(edit.cell_id)
        cell.check_unchanged(edit.base_hash)
        tests = cell.test_source if edit.tests is None else normalize(edit.tests)
        if tests != cell.test_source:
            cell.check_takes_tests()
        rewrites.append(Rewrite(cell, normalize(edit.source), tests if tests.strip() else ""))
    cells = [each.cell for each in rewrites]
    step = UndoStep(
        action="rewrite",
        cell_id=cells[0].id,
        edits=[CellTexts(cell_id=c.id, source=c.source, tests=c.test_source) for c in cells],
        fingerprint=_fingerprint([text for each in rewrites for text in (each.source, each.tests)]),
    )
    return Change(step.cell_id, rewrites=rewrites, undo=step)


def undo(notebook: Notebook, step: UndoStep, find_deleted: FindDeleted) -> Change:
    """Reverse a change. One that changed texts, only while they are as it left them."""
    cell = notebook.cell(step.cell_id)
    if step.action == "move":
        others = [each for each in notebook.positions if each != cell.id]
        after = _cell_above(others, cell.id, Place(step.above, step.below), find_deleted)
        return Change(cell.id, move=cell.id, after=after)
    left = [cell, notebook.cell(step.other_id)] if step.action == "split" else [cell]
    if step.action == "rewrite":
        left = [notebook.cell(edit.cell_id) for edit in step.edits]
    texts = [text for each in left for text in (each.source, each.test_source)]
    if step.other_id == cell.id or _fingerprint(texts) != step.fingerprint:
        raise InvalidEdit(f"cannot undo the {step.action}, as the text has been edited since")
    if step.action == "rewrite":
        return Change(cell.id, rewrites=rewrite_cells(notebook, step.edits).rewrites)
    if len({each.language for each in left}) > 1:
        raise InvalidEdit("cannot undo the split, as its cells are now of different kinds")
    rewrite = Rewrite(cell, step.source, step.tests)
    if step.action == "split":
        return Change(cell.id, remove=step.other_id, rewrites=[rewrite])
    if step.other_id in notebook.positions:  # It has been restored by itself.
        return Change(cell.id, rewrites=[rewrite])
    if (record := find_deleted(step.other_id)) is None:
        raise InvalidEdit(f"cannot undo the merge, as the history has no cell {step.other_id}")
    after = restore(notebook, record, find_deleted).after
    return Change(cell.id, insert=record, after=after, rewrites=[rewrite])


def _undo_rewrite(action: Any, cell: Cell, other_id: str, left: Sequence[str]) -> UndoStep:
    return UndoStep(
        action=action,
        cell_id=cell.id,
        other_id=other_id,
        source=cell.source,
        tests=cell.test_source,
        fingerprint=_fingerprint(left),
    )


def _fingerprint(texts: Sequence[str]) -> str:
    return source_hash(repr(list(texts)))


def _place_of(notebook: Notebook, cell_id: str) -> Place:
    cells, index = notebook.cells, notebook.positions[cell_id]
    above = reversed(cells[max(0, index - _NEIGHBOURS) : index])
    below = cells[index + 1 : index + 1 + _NEIGHBOURS]
    return Place([cell.id for cell in above], [cell.id for cell in below])


def _cell_above(
    ids: Sequence[str], cell_id: str, place: Place | None, find_deleted: FindDeleted
) -> str | None:
    """Which of `ids` a cell follows when it goes back to `place`. None if it comes first."""
    if place is None:
        return ids[-1] if ids else None
    above = (ids.index(each) + 1 for each in place.above if each in ids)
    below = (ids.index(each) for each in place.below if each in ids)
    index = next(above, None) or next(below, len(ids)) if place.above else 0

    # A cell that was absent when `place` was noted, and is back, remembers which side it was on.
    def place_of_absentee(other: str) -> Place:
        record = None if other in (*place.above, *place.below) else find_deleted(other)
        return (record and record.place) or Place()

    while index < len(ids) and cell_id in place_of_absentee(ids[index]).below:
        index += 1
    while index and cell_id in place_of_absentee(ids[index - 1]).above:
        index -= 1
    return ids[index - 1] if index else None


def _joined(first: str, second: str, gap: str) -> str:
    if not second.strip():
        return first
    return first.rstrip("\n") + gap + second.lstrip("\n") if first.strip() else second


def _renamed_tests(tests: str, others: str) -> str:
    """`tests`, with a number added to each name that would hide a test of `others`."""
    hidden = {name for _, name in _TEST_DEFINITION.findall(others)}
    taken = hidden | {name for _, name in _TEST_DEFINITION.findall(tests)}

    def rename(match: re.Match[str]) -> str:
        if match[2] not in hidden:
            return match[0]
        names = (f"{match[2]}_{number}" for number in count(2))
        return match[1] + next(name for name in names if name not in taken)

    return _TEST_DEFINITION.sub(rename, tests)
