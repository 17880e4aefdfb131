"""The files, folders and local modules that cells have used, for whoever watches them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec import Struct

from strata.graph.trace import AFAR, VARIABLE, Trace
from strata.runtime.ledger import Ledger
from strata_kernel.common import disk
from strata_kernel.common.records import RAN_A_COMMAND


class FileUse(Struct, frozen=True):
    cell_id: str
    path: str  # Absolute. Of a pattern, the folder where it starts.
    is_deep: bool  # What lies in its subfolders counts too.
    is_written: bool
    view: str
    fingerprint: str | None  # When the cell used it.
    may_have_written_until: float  # Commands write unseen, so a change before then may be its own.


def file_uses(trace: Trace, ledger: Ledger) -> Iterator[FileUse]:
    for view, fingerprint in {**trace.files_read, **trace.files_written}.items():
        if disk.path_of(view).startswith((VARIABLE, AFAR)):
            continue
        path, is_deep = disk.path_of(view), view.startswith(disk.TREE)
        if view.startswith(disk.GLOB) and (wild := re.search(r"[^/]*[*?[].*", path, re.DOTALL)):
            path, is_deep = path[: wild.start()], "/" in wild[0] or "**" in wild[0]
        is_suspect = trace.volatile == RAN_A_COMMAND and not path.endswith(".py")
        yield FileUse(
            trace.cell,
            ledger.disk.absolute(path),
            is_deep,
            view in trace.files_written,
            view,
            fingerprint,
            trace.created if is_suspect else 0.0,
        )
