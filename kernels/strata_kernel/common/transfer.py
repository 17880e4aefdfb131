"""Blobs on their way between machines, a piece at a time."""

from __future__ import annotations

import os
import stat
import tempfile
from pathlib import Path
from typing import BinaryIO

import xxhash

from strata_kernel.common.blobs import Blobs, DamagedBlobError

PIECE_BYTES = 4 << 20


def open_blob(blobs: Blobs, name: str) -> BinaryIO:
    """Open a regular file only: a cell could have put a link or a pipe in the folder."""
    file = os.fdopen(os.open(blobs.path(name), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise FileNotFoundError(f"no blob {name!r}")
    return file


def read_piece(blobs: Blobs, name: str, offset: int) -> bytes:
    """A piece that is shorter than `PIECE_BYTES` is the last."""
    with open_blob(blobs, name) as file:
        file.seek(offset)
        return file.read(PIECE_BYTES)


def missing_blobs(blobs: Blobs, names: list[str]) -> list[str]:
    """The blobs that are absent. The rest are touched, so that eviction spares them for now."""
    absent = []
    for name in names:
        try:
            os.utime(blobs.path(name), follow_symlinks=False)
        except OSError:
            absent.append(name)
    return absent


class IncomingBlob:
    """A blob that is being received in pieces. It is stored only if its hash matches its name."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self._target, self._hasher = blobs.path(name), xxhash.xxh3_128()
        blobs.folder.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=blobs.folder, prefix=f"{name}.")
        self._file, self._draft = os.fdopen(descriptor, "wb"), Path(draft)
        os.fchmod(descriptor, 0o644)  # Kernels may run as another user.

    def __enter__(self) -> IncomingBlob:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def write(self, piece: bytes) -> None:
        self._hasher.update(piece)
        self._file.write(piece)

    def finish(self) -> None:
        self._file.close()
        if self._hasher.hexdigest() != self._target.name:
            raise DamagedBlobError(f"blob {self._target.name} arrived damaged")
        self._draft.replace(self._target)

    def close(self) -> None:
        self._draft.unlink(missing_ok=True)
        self._file.close()
