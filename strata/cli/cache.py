"""`strata cache`. It works on the store alone, so also while the manifest is broken."""

from __future__ import annotations

from argparse import Namespace
from contextlib import closing

from strata.cache.store import Store
from strata.cli.outcome import OK, answer, counted, shortest
from strata.cli.user_files import notebook_folder


def show(args: Namespace) -> int:
    with closing(Store(notebook_folder(args.directory))) as store:
        path, size, cells = store.index.path.parent, store.size(), len(store.shown())
    line = f"{shortest(path)}: {_size(size)}, with results for {counted(cells, 'cell')}."
    answer(args, {"path": str(path), "bytes": size, "cells": cells}, lambda: [line])
    return OK


def clear(args: Namespace) -> int:
    with closing(Store(notebook_folder(args.directory))) as store:
        before = store.size()
        store.evict(everything=True)
    freed = max(before - store.size(), 0)
    answer(args, {"freed_bytes": freed}, lambda: [f"Freed {_size(freed)}."])
    return OK


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.0f} kB"
