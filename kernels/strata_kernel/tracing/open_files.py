"""Files that stay open after their cell. Using one makes no call that names it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from strata_kernel import system
from strata_kernel.common import disk
from strata_kernel.common.disk import Fingerprinter, Signature


@dataclass
class Handle:
    """An open file, and what is known of the cell that opened it."""

    file: system.OpenFile
    paths: Collection[str]  # The ways in which an alias group may name it.
    signature: Signature | None  # When it was opened, or when a cell last changed it.
    cell: str = ""
    packages: Collection[str] = ()
    inputs: Collection[str] = ()  # Its unstored variables. One may own the file, as a pool does.

    def is_replaced(self, now: Signature | None) -> bool:
        return bool(now and now[3] != self.file.inode)

    def is_outdated(self, now: Signature | None) -> bool:
        """Whether another program changed the file, so that reading on could give old contents."""
        is_changed = self.file.can_read and bool(now) and now != self.signature
        return is_changed and (self.is_replaced(now) or not self.file.can_write)


class OpenHandles:
    """The data files that this process has open, by absolute path."""

    def __init__(self, files: Fingerprinter, is_data: Callable[[str], bool]) -> None:
        self._files, self._is_data = files, is_data
        self.by_path: dict[str, Handle] = {}

    def scan(self, paths: Iterable[str] = ()) -> None:
        """Find what is open now. A file that is one of `paths`, through a link, goes by that."""
        old = self.by_path
        self.by_path = {path: each for path, each in old.items() if system.is_still_open(each.file)}
        opened = [file for file in system.open_files() if self._is_data(file.path)]
        known = (*old, *paths) if opened else ()
        names = {found[3]: path for path in known if (found := disk.signature(path))}
        for file in sorted(opened, key=lambda each: each.can_read + each.can_write):
            path = names.get(file.inode, file.path)
            handle = old.get(path)
            if handle is None or handle.file.inode != file.inode:
                owner = path.removesuffix("-wal")  # SQLite's log is a part of its database.
                handle = Handle(file, (owner, self._files.relative(owner)), disk.signature(path))
            handle.file, self.by_path[path] = file, handle
        self._files.databases = {
            path: handle.file.descriptor
            for path, handle in self.by_path.items()
            if disk.is_sqlite(handle.file.descriptor)
        }

    def forget_closed(self) -> None:
        if not all(system.is_still_open(handle.file) for handle in self.by_path.values()):
            self.scan()

    def accept_changes(self, paths: Collection[str]) -> None:
        for path, handle in self.by_path.items():
            if path in paths:
                handle.signature = disk.signature(path)

    def attribute_new(self, cell: str, packages: Collection[str], inputs: Collection[str]) -> None:
        for handle in self.by_path.values():
            if not handle.cell:
                handle.cell, handle.packages, handle.inputs = cell, packages, inputs
