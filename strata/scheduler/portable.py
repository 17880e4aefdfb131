"""Making a result of use in another checkout, and taking one from there."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from strata.backends.remote.project import Project, hash_file
from strata.backends.remote.write_back import WriteBack
from strata.cache.dependencies import File, LastExpression, Resource
from strata.cache.shared import SharedFiles
from strata.cache.symbols import Node
from strata.cache.trace import Trace
from strata_kernel.common import disk
from strata_kernel.common.blobs import PIECE_BYTES, Blobs, IncomingBlob
from strata_kernel.common.disk import Fingerprinter, PathView
from strata_kernel.common.project import Change, is_within

_R = TypeVar("_R", bound=Resource)
_OTHER_CONTENT = "other content"  # A fingerprint that no file has.


class Checkout:
    """This checkout's side of the files in a shared trace. Every method blocks."""

    def __init__(self, project: Project, files: Fingerprinter, blobs: Blobs) -> None:
        self._project, self._files, self._blobs = project, files, blobs

    def for_others(self, trace: Trace) -> tuple[Trace, SharedFiles]:
        """Its written files are put in blobs, unless they have changed since."""

        def relative(path: str) -> str:
            is_ours = os.path.isabs(path) and is_within(path, self._project.root)
            return self._project.name(path) if is_ours else path

        shared = SharedFiles({}, {})
        for file, then in trace.files_read.items():
            if isinstance(file, File) and self._is_large(file):
                shared.large[relative(file.path)] = self._content_if(file, then) or _OTHER_CONTENT
        for file, then in trace.files_written.items():
            if then and not file.worker and file not in trace.logs:
                with suppress(OSError):
                    shared.written[relative(file.path)] = self._store(file, then)
        return _respelled(trace, relative), shared

    def for_here(self, trace: Trace, shared: SharedFiles) -> tuple[Trace, dict[File, int]]:
        """Also the mode of each written file that can be had. A large file is compared in full."""

        def local(path: str) -> str:
            is_far = path.count(os.pardir + os.sep) > 2
            return self._files.relative(self._files.absolute(path)) if is_far else path

        trace = _respelled(trace, local)
        read = dict(trace.files_read)
        for path, content in shared.large.items():
            if (file := File(local(path))) in read:
                now = self._files.fingerprint(file.view)
                is_same = self._is_large(file) and self._content_if(file, now) == content
                read[file] = now if is_same else _OTHER_CONTENT
        modes = {File(local(path)): mode for path, mode in shared.written.items()}
        return replace(trace, files_read=read), modes

    def to_restore(
        self, trace: Trace, modes: Mapping[File, int], last: Trace | None
    ) -> list[Change]:
        """The writes that can be made without running the cell, and without losing anything.

        Such a file is absent, or as the cell found it there, or as its `last` run here left it.
        """
        changes = []
        for file, then in trace.files_written.items():
            now = self._files.fingerprint(file.view)
            expected = None, trace.files_read.get(file), last and last.files_written.get(file)
            if then and file in modes and now != then and now in expected:
                path = self._files.absolute(file.path)
                change = Change(path, "file", then, 0, modes[file], old_content=now or "")
                changes.append(Change(path, "folder") if then == disk.FOLDER else change)
        return changes

    def without(self, trace: Trace, changes: Collection[Change]) -> Trace:
        """The trace, had its cell not written those files."""
        paths, written = {change.path for change in changes}, trace.files_written.items()
        rest = {f: then for f, then in written if self._files.absolute(f.path) not in paths}
        return replace(trace, files_written=rest)

    def restore(self, changes: Collection[Change], now_ns: int) -> None:
        writer = WriteBack(self._project, self._blobs.read_piece)
        with suppress(OSError):  # The trace then does not hold, and its cell runs.
            for change in sorted(changes):
                writer.apply(change._replace(mtime_ns=now_ns))

    def _is_large(self, file: File) -> bool:
        path = self._files.checked(file.path) if file == File(file.path) else None
        found = path and disk.signature(path)
        return bool(found and found[0] > disk.LARGEST_HASHED)

    def _content_if(self, file: File, fingerprint: str | None) -> str | None:
        """Its hash, provided that it still has that fingerprint afterwards."""
        with suppress(OSError), open(self._files.checked(file.path) or "", "rb") as opened:
            content = hash_file(opened)
            return content if self._files.fingerprint(file.view) == fingerprint else None
        return None

    def _store(self, file: File, content: str) -> int:
        """Returns its mode. Hidden files, where secrets are kept, raise OSError like the rest."""
        project, path = self._project, self._files.absolute(file.path)
        if not is_within(path, project.root) or "/." in path[len(project.root) :]:
            raise PermissionError(path)
        with project.open(path) as descriptor:
            status = os.fstat(descriptor)
            if content == disk.FOLDER and stat.S_ISDIR(status.st_mode):
                return 0
            if not stat.S_ISREG(status.st_mode) or status.st_size > disk.LARGEST_HASHED:
                raise PermissionError(path)
            with IncomingBlob(self._blobs, content) as arrival:
                while piece := os.read(descriptor, PIECE_BYTES):
                    arrival.write(piece)
                arrival.finish()
        return status.st_mode & 0o777


def for_cell(trace: Trace, node: Node) -> Trace | None:
    """A trace as that of the same cell under another id. None if its values go by the old one.

    A file that gives its cells no ids gets them from its history, which checkouts do not share.
    """
    if trace.key == node.key:
        return trace
    if (trace.source, trace.context) != (node.source, node.context) or node.sweep:
        return None
    old, new, groups = LastExpression(trace.cell), LastExpression(node.id), []
    for group in trace.groups:
        if old in group.hashes and group.is_readable:
            return None
        hashes = {new if name == old else name: each for name, each in group.hashes.items()}
        groups.append(replace(group, hashes=hashes))
    return replace(trace, key=node.key, cell=node.id, groups=groups)


def _respelled(trace: Trace, respell: Callable[[str], str]) -> Trace:
    """Traces name a far file by its absolute path, even in the project."""

    def moved(file: _R) -> _R:
        if isinstance(file, File) and not file.worker and respell(file.path) != file.path:
            return File.of(PathView(respell(file.path), file.aspect))  # type: ignore[return-value]
        return file

    code = trace.local_code
    return replace(
        trace,
        files_read={moved(file): then for file, then in trace.files_read.items()},
        files_written={moved(file): then for file, then in trace.files_written.items()},
        logs=list(map(moved, trace.logs)),
        local_code=replace(code, modules=list(map(respell, code.modules))) if code else None,
    )
