"""What the server asks a kernel to run, and the results that it gets back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from strata.cache.dependencies import (
    File,
    Name,
    NamedValue,
    NotebookClass,
    NotebookValue,
    Resource,
    decode,
    encode,
)
from strata.cache.symbols import Binding
from strata.cache.trace import AliasGroup, Failure
from strata_kernel.common.disk import PathView
from strata_kernel.common.records import Report, Request

OnInput = Callable[[str, bool], Awaitable[str | None]]
"""Answers `input()`, given its prompt and whether it is for a password. None ends the input."""
Serve = Callable[[str, Any], Awaitable[Any]]
"""Answers a kernel's call to a service of its cell's kind, given the service's name."""


class Origin(Struct, frozen=True):
    """What a request is for: the cell that is to show its late output, and a page's id for it."""

    cell_id: str | None = None
    message_id: str | None = None


class ExecuteRequest(Struct):
    """Code for a kernel to run, and the values that it is to see."""

    cell_id: str
    code: str
    timeout: float | None
    values: Mapping[Name, Binding] = {}  # Variables, classes, results and process state.
    configs: Mapping[Name, Binding] = {}  # Library configuration, which is checked, not loaded.
    aliases: Mapping[str, Name] = {}  # History variables such as `_`, and the value of each.
    options: Request = field(default_factory=Request)  # The rest, as the kernel reads it.
    positions: Mapping[str, int] = {}  # Of all cells, to order replays.
    on_input: OnInput | None = None
    serve: Serve | None = None

    @property
    def groups(self) -> Collection[AliasGroup]:
        return {value.group.id: value.group for value in self.values.values()}.values()

    def encode(self) -> Request:
        return {
            **self.options,
            "cell": self.cell_id,
            "values": {encode(name): value.group.id for name, value in self.values.items()},
            "groups": {group.id: group.encode() for group in self.groups},
            "setups": {encode(name): value.hash for name, value in self.configs.items()},
            "aliases": {alias: encode(name) for alias, name in self.aliases.items()},
        }

    def lacking(self, names: Collection[Name]) -> NeedsReplay:
        """The result for a kernel that lacks these names: which of their writers to replay."""
        bindings = {name: self.values.get(name) or self.configs[name] for name in names}
        classes = {name for name in names if isinstance(name, NotebookClass)}

        def place(name: Name) -> tuple[bool, int]:
            """Earliest first, but a value whose class is missing waits: it may then load."""
            group = bindings[name].group
            lacks_class = any(each in classes and each not in group.hashes for each in group.needs)
            return lacks_class, self.positions.get(bindings[name].cell, 0)

        ordered = sorted(bindings, key=place)
        return NeedsReplay(bindings[ordered[0]].cell, ordered)


class CellReport(Struct):
    """What a kernel saw a cell do. Most fields are described in `Report` or `Trace`."""

    is_complete: bool = False  # False if the kernel did not get as far as looking.
    groups: Sequence[AliasGroup] = ()
    deleted: Sequence[Name] = ()
    mutated: Sequence[Name] = ()
    regrouped: Sequence[Name] = ()  # Inputs whose whole alias group the result depends on.
    state_read: Sequence[Name] = ()
    packages: Sequence[str] = ()
    libraries: Sequence[str] = ()
    modules: Sequence[str] = ()
    extended_by: Sequence[str] = ()
    looked_up: bool = False
    location: bool = False
    chance: bool = False
    timers: Sequence[str] = ()
    has_values: bool = False  # False if a failed cell's writes were discarded.
    files_read: dict[Resource, str | None] = {}
    files_written: dict[File, str | None] = {}
    appended: Sequence[File] = ()  # Those of `files_written` that it added to.
    temporary: Sequence[str] = ()
    loaded: Mapping[Resource, str] = {}
    variables_read: Sequence[str] = ()  # Inherited environment variables.
    environ: Mapping[str, str] = {}
    signatures: Mapping[str, Sequence[Any]] = {}
    volatile: str = ""
    output_blobs: Sequence[str] = ()
    notes: Mapping[str, Any] = {}

    @classmethod
    def decode(cls, report: Report) -> CellReport:
        def file(text: str) -> File:
            return File.of(PathView.decode(text))

        return cls(
            is_complete="files_read" in report,
            groups=[AliasGroup.decode(group) for group in report.get("groups", ())],
            deleted=[decode(name) for name in report.get("deleted", ())],
            mutated=[decode(name) for name in report.get("mutated", ())],
            regrouped=[decode(name) for name in report.get("regrouped", ())],
            state_read=[decode(name) for name in report.get("observed", ())],
            packages=report.get("packages", ()),
            libraries=report.get("libraries", ()),
            modules=report.get("modules", ()),
            extended_by=report.get("extended_by", ()),
            looked_up=report.get("looked_up", False),
            location=report.get("location", False),
            chance=report.get("chance", False),
            timers=report.get("timers", ()),
            has_values="groups" in report,
            files_read={file(v): each for v, each in report.get("files_read", {}).items()},
            files_written={file(p): each for p, each in report.get("files_written", {}).items()},
            appended=[file(path) for path in report.get("extended", ())],
            temporary=report.get("temporary", ()),
            loaded=_first_loads(report.get("loaded", ())),
            variables_read=report.get("variables_read", ()),
            environ=report.get("environ", {}),
            signatures=report.get("signatures", {}),
            volatile=report.get("volatile", ""),
            output_blobs=report.get("blobs", ()),
            notes=report.get("notes", {}),
        )


def _first_loads(loaded: Sequence[Sequence[str]]) -> dict[Resource, str]:
    """A value that changed between two loads gets a fingerprint that nothing has."""
    found: dict[Resource, str] = {}
    for *asked, fingerprint in loaded:
        wanted = NamedValue(*asked) if len(asked) == 1 else NotebookValue(*asked)
        if found.setdefault(wanted, fingerprint) != fingerprint:
            found[wanted] = "changed"
    return found


class Completed(Struct):
    """The result of a request that ran, or that failed before it could."""

    failure: Failure | None = None
    report: CellReport = field(default_factory=CellReport)
    duration_ms: float = 0.0


class NeedsReplay(Struct, frozen=True):
    """The result of a request that did not start, because `cell` must run again first."""

    cell: str
    missing: Sequence[Name] = ()  # What the kernel lacks. The first is what `cell` makes.


class NeedsRestart(Struct, frozen=True):
    """A kernel's answer when it cannot undo something, such as an import, that the cell forbids."""

    holds_locks: bool = False  # On files that the cell needs, until the kernel has ended.


ExecuteResult = Completed | NeedsReplay
