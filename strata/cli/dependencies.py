"""`strata dep`."""

from __future__ import annotations

from argparse import Namespace
from typing import Literal

from strata.cli.outcome import FAILED, OK, Failed, answer
from strata.cli.targets import target


def add(args: Namespace) -> int:
    return _change(args, "add", "Added")


def remove(args: Namespace) -> int:
    return _change(args, "remove", "Removed")


def _change(args: Namespace, action: Literal["add", "remove"], done: str) -> int:
    changed, error = False, None
    try:
        with target(args) as notebook:
            changed = notebook.change_dependency(action, args.package)
    except Failed as failure:
        if args.format == "human":
            raise
        error = str(failure)
    document = {"package": args.package, "action": action, "success": error is None}
    document |= {"lockfile_changed": changed, "error": error}
    answer(args, document, lambda: [f"{done} {args.package}."])
    return OK if error is None else FAILED
