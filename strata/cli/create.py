"""`strata new`."""

from __future__ import annotations

import asyncio
import os
import re
import shlex
from argparse import Namespace
from pathlib import Path

from strata.cli.outcome import OK, SetupError, answer, shortest
from strata.cli.sessions import opened, prepare_to_run
from strata.notebook.discovery import is_notebook
from strata.notebook.models import IDENTIFIER
from strata.notebook.scaffold import create_notebook, folder_name


def new(args: Namespace) -> int:
    """A notebook that is there already is left as it is, so the command can be repeated."""
    parent = Path(os.path.realpath(args.parent))
    path = parent / folder_name(args.name)
    created = not is_notebook(path)
    if created:
        create_notebook(parent, args.name, args.python, settings=_mounts(args, parent))
        if args.no_git:
            (path / ".gitignore").unlink()
    if not args.no_env:
        sync_environment(path)
    document = {
        "notebook_dir": str(path),
        "name": args.name.strip(),
        "environment_initialized": not args.no_env,
        "created": created,
    }
    shown = shortest(path)
    first = f"Created {shown}." if created else f"{shown} is a notebook already; it is unchanged."
    hint = f"Add a cell with: strata cell add {shlex.quote(shown)} -c 'print(6 * 7)' --run"
    answer(args, document, lambda: [first, hint])
    return OK


def sync_environment(path: Path) -> None:
    async def sync() -> None:
        async with opened(path) as session:
            await prepare_to_run(session)

    asyncio.run(sync())


def _mounts(args: Namespace, parent: Path) -> dict[str, object]:
    if args.project_mount is None:
        return {}
    if not re.fullmatch(IDENTIFIER, args.project_mount):
        raise SetupError(f"a mount's name is a variable's, and {args.project_mount!r} cannot be")
    # Pinned, or the notebook's own files would change the mount that holds them.
    mount = {"name": args.project_mount, "uri": parent.as_uri(), "mode": "ro", "pin": "project"}
    return {"mounts": [mount]}
