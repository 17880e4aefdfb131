"""`strata cache`. It works on the store alone, so also while the manifest is broken."""

from __future__ import annotations

import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from strata.cli.outcome import OK, answer, counted, shortest
from strata.notebook.manifest import read_manifest_bytes
from strata.store.store import Store


def show(args: Namespace) -> int:
    with closing(_store(args)) as store:
        path, size, cells = store.index.path.parent, store.size(), len(store.shown())
    line = f"{shortest(path)}: {_size(size)}, with results for {counted(cells, 'cell')}."
    answer(args, {"path": str(path), "bytes": size, "cells": cells}, lambda: [line])
    return OK


def clear(args: Namespace) -> int:
    with closing(_store(args)) as store:
        before = store.size()
        store.evict(everything=True)
    freed = max(before - store.size(), 0)
    answer(args, {"freed_bytes": freed}, lambda: [f"Freed {_size(freed)}."])
    return OK


def _store(args: Namespace) -> Store:
    folder = Path(os.path.realpath(args.directory))
    read_manifest_bytes(folder)  # It raises for what is no notebook.
    return Store(folder)


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 100_000 else f"{size / 1e3:.0f} kB"
