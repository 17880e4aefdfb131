"""The project that a worker gets a copy of: where it ends, and answering the relay about it."""

from __future__ import annotations

import base64
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from strata import system
from strata.backends.remote.links import OutwardLinks, is_environment
from strata.notebook.document import Notebook
from strata.notebook.locations import CELLS
from strata.notebook.project import find_root
from strata_kernel.common import disk
from strata_kernel.common.blobs import PIECE_BYTES, hash_bytes
from strata_kernel.common.pieces import hash_pieces, pieces_of
from strata_kernel.common.project import (
    PRIVATE_FOLDERS,
    SQLITE_LOCK,
    UNSETTLED,
    Entry,
    is_private,
    is_within,
)
from strata_kernel.system import is_range_locked

_SMALL_BYTES = 32 << 10  # Sending this much costs less than asking whether the worker has it.
_BYTECODE = "__pycache__"


@dataclass(frozen=True, slots=True)
class Project:
    """The folder whose files a notebook's workers may use. Its paths are absolute, with no link."""

    root: str
    working_dir: str
    cells: str  # The folder of the cells' sources, which may be inside `.strata`.
    within: str | None  # The tenant's folder. Nothing outside it is even looked at.
    links: OutwardLinks | None = field(default=None, compare=False)  # None if they are refused.

    @classmethod
    def of(cls, notebook: Notebook, within: str | None, follows_links: bool = False) -> Project:
        root = find_root(notebook.working_dir, notebook.folder, within)
        cells = os.path.join(os.path.realpath(notebook.storage.cells_root), CELLS)
        links = OutwardLinks(root) if follows_links and within is None else None
        return cls(root, str(notebook.working_dir), cells, within, links)

    def top_of(self, path: str) -> str | None:
        """The root, or the target of a link, that is this path or holds it."""
        if is_within(path, self.root):
            return self.root
        return self.links.target_holding(path) if self.links else None

    def name(self, path: str) -> str:
        """A path as cells spell it."""
        return os.path.relpath(path, self.working_dir)

    def has_here(self, path: str) -> bool:
        """Whether it exists on this machine, as far as a local cell could tell."""
        return disk.Fingerprinter(os.sep, self.within).may_see(path) and os.path.lexists(path)

    def withheld_folder(self, path: str) -> str | None:
        """The repository's, environment's or Strata's own folder that is this path or holds it."""
        top = self.top_of(path) or self.root
        folder = top if top == self.root else os.path.dirname(top)
        for name in filter(None, path[len(folder) :].split(os.sep)):
            folder = os.path.join(folder, name)
            if name in PRIVATE_FOLDERS or (
                is_environment(folder) and not is_within(self.working_dir, folder)
            ):
                return folder
        return None

    def is_in_use(self, path: str) -> bool:
        """Whether it is a database, or the log of one, that a program here has locked."""
        database = disk.without_journal(path)
        if self.top_of(database):
            with suppress(OSError), self.open(database) as descriptor:
                return is_range_locked(descriptor, *SQLITE_LOCK)
        return False

    def open(self, path: str) -> AbstractContextManager[int]:
        """A descriptor. The relay follows links itself, so this does not."""
        top = self.within or self.top_of(path) or self.root
        return system.open_without_links(Path(top), Path(path))


class PathWithheld(Exception):
    """The error for a path that a worker asked for and does not get."""


class ProjectFiles:
    """The answers to one relay's questions. They block, and raise `PathWithheld` or OSError.

    It keeps what it refused, since a cell may take a refusal to mean that a file is not there.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.errors: list[str] = []
        self.withheld: set[str] = set()  # Folders, which libraries look into for their own ends.
        self.is_stopping: Callable[[], object] = lambda: False  # Whether the cell is to end.
        self._hashes: dict[str, tuple[str, str]] = {}  # By path: a version, and its hash.
        self._methods: dict[str, Callable[..., Any]] = {
            "look": self._look,
            "list": self._list,
            "hash": self._hash,
            "fetch": self._fetch,
            "read": self._read,
            "links": lambda _: project.links.search() if project.links else [],
            "is_in_use": project.is_in_use,
            "check_write": self._check_write,
        }

    def answer(self, method: str, path: str, *arguments: Any) -> Any:
        if not is_plain(path):
            raise PathWithheld
        return self._methods[method](path, *arguments)

    def check(self, path: str, is_listed: bool = False, is_wanted: bool = True) -> bool:
        """Whether the worker is told of a path. Raises if that would hide something from it."""
        project = self.project
        if not project.top_of(path):
            if not is_listed and is_within(project.root, path):
                return False
            if self._is_on_the_way(path, is_listed):
                return True
            if not project.has_here(path):
                return False
            if is_private(path, project.root):
                self._withhold(path, is_wanted)
            if project.links:  # A value from an earlier session may hold a link's target.
                project.links.search()
            if self._is_on_the_way(path, is_listed):
                return True
            if not project.top_of(path):
                self._refuse(f"{project.name(path)} {self._outside}", is_wanted)
        if is_within(path, project.cells) or (is_within(project.cells, path) and not is_listed):
            return True
        if folder := project.withheld_folder(path):
            if os.path.basename(folder) == _BYTECODE or not os.path.lexists(folder):
                return False
            if path != folder or is_listed:
                self._withhold(folder, is_wanted)
        return not _is_shared_memory(path)

    def check_target(self, path: str) -> None:
        """Raises if a link takes this path out of the project, whatever is or is not there."""
        project = self.project
        if project.top_of(path) and not project.top_of(target := os.path.realpath(path)):
            if project.links:
                self.check(target, is_listed=True)
            else:
                self._refuse(f"{project.name(path)} is behind a link that leads out of the project")

    def _is_on_the_way(self, path: str, is_listed: bool) -> bool:
        links = self.project.links
        return bool(links and not is_listed and path in links.on_the_way)

    @property
    def _outside(self) -> str:
        return (
            f"is outside the project, {self.project.root}. The project is the notebook's git "
            "repository, or else the nearest folder with a pyproject.toml, or else its own folder"
        )

    def _refuse(self, reason: str, is_wanted: bool = True) -> None:
        if is_wanted:
            self.errors.append(reason)
        raise PathWithheld

    def _withhold(self, folder: str, is_wanted: bool) -> None:
        if is_wanted:
            self.withheld.add(folder)
        raise PathWithheld

    def _check_write(self, path: str) -> None:
        if not self.project.top_of(path):
            self._refuse(f"{self.project.name(path)} {self._outside}")

    def _entry(self, folder: int | None, path: str) -> Entry | None:
        """The relay will follow a link that it is told of, so its target must count by then."""
        entry = entry_in(folder, path if folder is None else os.path.basename(path))
        links = self.project.links
        if links and entry and entry.kind == "link" and self.project.top_of(path):
            links.add(path)
        return entry

    def _look(self, path: str) -> Entry | None:
        if not self.check(path):
            return None
        try:
            if not is_within(path, self.project.root):
                return self._entry(None, path)
            with self.project.open(os.path.dirname(path)) as folder:
                return self._entry(folder, path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _list(self, path: str, is_wanted: bool) -> dict[str, Entry]:
        if not self.check(path, is_listed=True, is_wanted=is_wanted):
            return {}
        try:
            with self.project.open(path) as folder:
                names = set(os.listdir(folder)) - {_BYTECODE}
                names = {name for name in names if not _is_shared_memory(f"{path}/{name}")}
                return {n: entry for n in names if (entry := self._entry(folder, f"{path}/{n}"))}
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def _hash(self, path: str, is_wanted: bool) -> tuple[Entry, str]:
        with self._open_file(path, is_wanted) as file:
            entry = _file_entry(os.fstat(file.fileno()))
            version, content = self._hashes.get(path, ("", ""))
            if version != entry.version or version.endswith(UNSETTLED):
                self._hashes[path] = entry.version, (content := hash_file(file, self._check_stop))
            return entry, content

    def _fetch(self, path: str, is_wanted: bool) -> tuple[Entry, str, str | None]:
        """Its entry and hash, and for a small file its content, in base64."""
        with self._open_file(path, is_wanted) as file:
            entry = _file_entry(os.fstat(file.fileno()))
            if entry.size <= _SMALL_BYTES and len(data := file.read(PIECE_BYTES)) == entry.size:
                return entry, hash_bytes(data), base64.b64encode(data).decode()
        return *self._hash(path, is_wanted), None

    def _read(self, path: str, offset: int) -> bytes:
        if offset:
            self._check_stop()
        with self._open_file(path) as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)

    def _check_stop(self) -> None:
        """A system call that waits for a large file cannot be interrupted, so it is failed."""
        if self.is_stopping():
            raise PathWithheld

    @contextmanager
    def _open_file(self, path: str, is_wanted: bool = True) -> Iterator[BinaryIO]:
        project = self.project
        stays_here = is_private(path, project.root) and not is_within(path, project.cells)
        if not self.check(path, is_wanted=is_wanted) or stays_here:
            self._withhold(path, is_wanted)
        try:
            with project.open(path) as descriptor:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    self._refuse(f"{project.name(path)} is a pipe or a device", is_wanted)
                with open(descriptor, "rb", closefd=False) as file:
                    yield file
        except OSError as error:
            self._refuse(f"{project.name(path)}: {error.strerror}", is_wanted)


def is_plain(path: str) -> bool:
    """Whether a path from a worker is absolute and means what it spells."""
    return path[:1] == os.sep != path[1:2] and os.path.normpath(path) == path and "\0" not in path


def entry_in(folder: int | None, name: str) -> Entry | None:
    try:
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISLNK(status.st_mode):
            return Entry("link", os.readlink(name, dir_fd=folder))
    except FileNotFoundError:
        return None
    return Entry("folder") if stat.S_ISDIR(status.st_mode) else _file_entry(status)


def hash_file(file: BinaryIO, after_full_piece: Callable[[], None] = lambda: None) -> str:
    """`after_full_piece` may raise, to give up on a large file."""

    def pieces() -> Iterator[bytes]:
        for piece in pieces_of(file, PIECE_BYTES):
            yield piece
            if len(piece) == PIECE_BYTES:
                after_full_piece()

    return hash_pieces(pieces())


def _is_shared_memory(path: str) -> bool:
    """That of a SQLite database, which the worker makes its own of."""
    return path.endswith("-shm") and os.path.lexists(path.removesuffix("-shm"))


def _file_entry(status: os.stat_result) -> Entry:
    version = " ".join(map(str, disk.signature_of(status)))
    version += "" if disk.is_settled(status.st_ctime_ns) else UNSETTLED
    return Entry("file", version, status.st_size, status.st_mtime_ns, status.st_mode & 0o777)
