"""`strata cache` and `strata apikey`. They open no session, so they work with a broken manifest."""

from __future__ import annotations

import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from msgspec.structs import asdict

from strata.cli.outcome import (
    OK,
    CommandFailed,
    SetupError,
    columns,
    finish,
    megabytes,
    short_path,
)
from strata.cli.user_files import notebook_path
from strata.server.apikeys import KeyRecord, KeyStore
from strata.wording import plural


def show_cache(args: Namespace) -> int:
    from strata.cache.store import Store  # Slow to import, and `apikey` does not need it.

    with closing(Store(notebook_path(args.directory))) as store:
        path, size, cells = store.index.path.parent, store.size(), len(store.shown())
    line = f"{short_path(path)}: {megabytes(size)}, with results for {plural(cells, 'cell')}."
    return finish(args, {"path": str(path), "bytes": size, "cells": cells}, [line])


def clear_cache(args: Namespace) -> int:
    from strata.cache.store import Store

    with closing(Store(notebook_path(args.directory))) as store:
        before = store.size()
        store.clear()
    freed = max(before - store.size(), 0)  # Once it is closed, as that shrinks the index's files.
    return finish(args, {"freed_bytes": freed}, [f"Freed {megabytes(freed)}."])


def create_key(args: Namespace) -> int:
    with closing(_key_store(args)) as store:
        try:
            details = (args.tenant, args.scope, args.description, args.expires_in_days)
            print(store.create(args.principal, *details))
        except ValueError as error:
            raise SetupError(str(error)) from None
    return OK


def list_keys(args: Namespace) -> int:
    with closing(_key_store(args)) as store:
        keys = store.list(args.principal)
    heading = ("KEY", "PRINCIPAL", "TENANT", "STATE", "LAST USED", "SCOPES", "DESCRIPTION")
    return finish(args, list(map(asdict, keys)), columns([heading, *map(_key_row, keys)]))


def revoke_key(args: Namespace) -> int:
    with closing(_key_store(args)) as store:
        if not store.revoke(args.key_id):
            raise CommandFailed("no live key has that id")  # Not echoed: it may be a whole key.
    print(f"Revoked {args.key_id}.")
    return OK


def _key_store(args: Namespace) -> KeyStore:
    if args.artifact_dir:
        return KeyStore(Path(args.artifact_dir))
    from strata.server.settings import Settings

    try:
        folder = Settings().artifact_dir
    except ValueError as error:
        raise SetupError(f"cannot read the settings, so give --artifact-dir: {error}") from None
    return KeyStore(folder or Path.home() / ".strata" / "artifacts")


def _key_row(key: KeyRecord) -> tuple[str, ...]:
    state = "active"
    if not key.active:
        state = "revoked" if key.revoked_at else "expired"
    used = time.strftime("%F %R", time.localtime(key.last_used_at)) if key.last_used_at else "never"
    scopes, tenant = " ".join(key.scopes) or "-", key.tenant or "-"
    return key.key_id, key.principal_id, tenant, state, used, scopes, key.description or ""
