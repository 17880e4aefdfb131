"""Change a TOML text to hold new data, touching only the lines that differ.

tomlkit alone would do, but for two things: it gives the comment above a header to the table
before, and so deletes it with that table, and it needs seconds for a large manifest. So sections
are added and removed here, and tomlkit edits only the keys of a section that changed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import tomlkit
from tomlkit.items import AoT

from strata.notebook.toml_layout import TableNode, comments_in, read_layout

Data = dict[str, Any]
Keys = tuple[str, ...]

_SHARED_LINES = 2  # Git splits a conflict at more than three, and a blank line may follow these.
_IDENTITY_KEYS = ("id", "name", "group")
# A section removed under these keys is being moved, so the comments beside its keys are kept too.
_MOVED = ("connections", "workers")


def rewrites(text: str, old: Data, new: Data, in_git: bool) -> Iterator[str]:
    """Candidates for `text`, which holds `old`. The caller takes the first that parses to `new`."""
    editor = _SectionEditor(text if text.endswith("\n") or not text else text + "\n", in_git)
    editor.update_table(editor.root, (), old, new)
    yield editor.render()
    yield _edit_keys(text, old, new)  # For a table defined by both dotted keys and headers.


class _SectionEditor:
    """A TOML text as a list of sections, which can be edited, added and removed."""

    def __init__(self, text: str, in_git: bool) -> None:
        self._in_git = in_git
        self.root, self._sections = read_layout(text)
        self._position = {section: index for index, section in enumerate(self._sections)}
        self._added: defaultdict[int, list[str]] = defaultdict(list)  # By preceding section.

    def render(self) -> str:
        parts = []
        orphan = False  # Whether the comments of a removed section came last.
        for index, section in enumerate(self._sections):
            text = section.lead + section.header + section.body
            if text:
                parts.append("\n" + text if orphan and text[0] != "\n" else text)
                orphan = index > 0 and not section.header
            parts += ("\n" + added.strip("\n") + "\n" for added in self._added.get(index, ()))
        return "".join(parts)

    def update_table(self, table: TableNode, keys: Keys, old: Data, new: Data) -> None:
        own_old = {key: value for key, value in old.items() if key not in table.children}
        own_new = {}
        for key in table.children.keys() - new.keys():
            self._remove(table.children[key], (*keys, key))
        for key, value in new.items():
            child = table.children.get(key)
            if child is None:
                if _has_headers(value) and old.get(key, []) == []:
                    self._add(self._end_of(table, key), (*keys, key), value)
                else:
                    own_new[key] = value
            elif value == old[key]:
                continue
            elif isinstance(child, TableNode) and isinstance(value, dict) and value:
                self.update_table(child, (*keys, key), old[key], value)
            elif isinstance(child, list) and isinstance(value, list) and _has_headers(value):
                self._update_array(child, (*keys, key), old[key], value)
            else:
                self._remove(child, (*keys, key))
                own_new[key] = value
        if own_new == own_old:
            return
        if table.section:
            table.section.body = _edit_keys(table.section.body, own_old, own_new)
        else:
            self._add(self._end_of(table), keys, own_new)

    def _update_array(
        self, tables: list[TableNode], keys: Keys, old: list[Data], new: list[Data]
    ) -> None:
        matches = _matches(old, new)
        for index in set(range(len(old))).difference(matches):
            self._remove(tables[index], keys)
        last: TableNode | None = None
        for item, match in zip(new, matches, strict=True):
            if match is None:
                first = self._position[next(tables[0].sections())]
                self._add(self._end_of(last) if last else first - 1, keys, [item])
            else:
                last = tables[match]
                if item != old[match]:
                    self.update_table(last, keys, old[match], item)

    def _end_of(self, table: TableNode, key: str | None = None) -> int:
        """The section after which `table` takes a new child. Settings go above the cells."""
        if table is self.root and key != "cells":
            cells = table.children.get("cells")
            if isinstance(cells, list):
                return self._position[next(cells[0].sections())] - 1
        return max(self._position[section] for section in table.sections())

    def _add(self, after: int, keys: Keys, value: Any) -> None:
        for key in reversed(keys):
            value = {key: value}
        added = self._added[after]
        above_cells = keys[0] != "cells" and added and added[-1].startswith("[[cells]]")
        text = tomlkit.dumps(value)
        if self._in_git and keys == ("cells",):
            text = "\n".join(_with_id_comments(cell) for cell in value["cells"])
        added.insert(0 if above_cells else len(added), text)

    def _remove(self, child: TableNode | list[TableNode], keys: Keys) -> None:
        """Comments on lines of their own stay, as they may be about other things."""
        for table in child if isinstance(child, list) else [child]:
            for section in table.sections():
                comments = comments_in(section.header + section.body, beside_keys=keys[0] in _MOVED)
                lead = section.lead + "".join(f"{comment}\n" for comment in comments)
                section.lead = lead if lead.strip() else ""
                section.header = section.body = ""


def _with_id_comments(cell: Data) -> str:
    """A new cell's table, with its id in a comment on enough lines for git to keep it whole.

    If two branches add a cell at one place, git moves the lines that they share out of the
    conflict: those at either end, and longer runs inside. Keeping both would then mix the tables.
    """
    lines = tomlkit.dumps({"cells": [cell]}).strip("\n").split("\n")
    shared = 0
    for index, line in enumerate(lines):
        if line.startswith(("id = ", "file = ")):
            shared = 0
        elif line and (index in (0, len(lines) - 1) or shared >= _SHARED_LINES):
            lines[index], shared = f"{line}  # {cell['id']}", 0
        else:
            shared += 1
    return "\n".join(lines) + "\n"


def _has_headers(value: object) -> bool:
    """Whether a value is best written as `[table]` or `[[tables]]`."""
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, dict) for item in value)
    return isinstance(value, dict) and bool(value)


def _identity(item: object) -> str:
    if isinstance(item, dict):
        return repr(next((item[key] for key in _IDENTITY_KEYS if key in item), item))
    return repr(item)


def _matches(old: Iterable[object], new: Iterable[object]) -> list[int | None]:
    """For each new item, the index of the old item with the same identity, in rising order."""
    places: defaultdict[str, list[int]] = defaultdict(list)
    for index, item in enumerate(old):
        places[_identity(item)].append(index)
    matches: list[int | None] = []
    last = -1
    for item in new:
        matches.append(next((i for i in places[_identity(item)] if i > last), None))
        last = last if matches[-1] is None else matches[-1]
    return matches


def _edit_keys(text: str, old: Data, new: Data) -> str:
    document = tomlkit.parse(text)
    _merge_table(document, old, new)
    return document.as_string()


def _merge_table(table: Any, old: Data, new: Data) -> None:
    for key in old.keys() - new.keys():
        del table[key]
    for key, value in new.items():
        if key not in old or not _merge_in_place(table[key], old[key], value):
            table[key] = _inline(value)


def _merge_in_place(item: Any, old: Any, new: Any) -> bool:
    """Update a tomlkit `item` in place. Returns False if it must be replaced instead."""
    if old == new:
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        _merge_table(item, old, new)
    elif isinstance(old, list) and isinstance(new, list):
        matches = _matches(old, new)
        for index in sorted(set(range(len(old))).difference(matches), reverse=True):
            del item[index]
        for index, (value, match) in enumerate(zip(new, matches, strict=True)):
            if match is None:
                item.insert(index, value if isinstance(item, AoT) else _inline(value))
            else:
                _merge_in_place(item[index], old[match], value)
    else:
        return False
    return True


def _inline(value: Any) -> Any:
    """`value` in a form that needs no header."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(item) for key, item in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(_inline(item) for item in value)
        return array
    return value
