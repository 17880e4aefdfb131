"""`strata apikey`."""

from __future__ import annotations

import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from msgspec.structs import asdict

from strata.cli.outcome import OK, Failed, SetupError, answer, columns
from strata.server.apikeys import KeyRecord, KeyStore


def create(args: Namespace) -> int:
    with closing(_store(args)) as store:
        try:
            details = (args.tenant, args.scope, args.description, args.expires_in_days)
            print(store.create(args.principal, *details))
        except ValueError as error:
            raise SetupError(str(error)) from None
    return OK


def list_(args: Namespace) -> int:
    with closing(_store(args)) as store:
        keys = store.list(args.principal)
    heading = ("KEY", "PRINCIPAL", "TENANT", "STATE", "LAST USED", "SCOPES", "DESCRIPTION")
    answer(args, list(map(asdict, keys)), lambda: columns([heading, *map(_row, keys)]))
    return OK


def revoke(args: Namespace) -> int:
    with closing(_store(args)) as store:
        if not store.revoke(args.key_id):
            raise Failed("no live key has that id")  # Not repeated, in case it was a whole key.
    print(f"Revoked {args.key_id}.")
    return OK


def _store(args: Namespace) -> KeyStore:
    if args.artifact_dir:
        return KeyStore(Path(args.artifact_dir))
    from strata.server.settings import Settings

    try:
        folder = Settings().artifact_dir
    except ValueError as error:
        raise SetupError(f"cannot read the settings, so give --artifact-dir: {error}") from None
    return KeyStore(folder or Path.home() / ".strata" / "artifacts")


def _row(key: KeyRecord) -> tuple[str, ...]:
    state = "active" if key.active else "revoked" if key.revoked_at else "expired"
    used = time.strftime("%F %R", time.localtime(key.last_used_at)) if key.last_used_at else "never"
    scopes = " ".join(key.scopes) or "-"
    return (
        key.key_id,
        key.principal_id,
        key.tenant or "-",
        state,
        used,
        scopes,
        key.description or "",
    )
