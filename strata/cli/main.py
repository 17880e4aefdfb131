"""The `strata` command. A command's module is imported only when it is used."""

from __future__ import annotations

import gc
import io
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module

from strata.cli.arguments import parse
from strata.cli.outcome import (
    FAILED,
    INTERRUPTED,
    SETUP,
    CommandFailed,
    SetupError,
    describe,
    discard_output,
    print_json,
)
from strata.notebook.errors import NotebookError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["serve"]:
        from strata.server.main import main as serve

        return serve(arguments[1:])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # A cell may print what the terminal cannot.
    try:
        status = _dispatch(parse(arguments))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        discard_output()
        return FAILED
    return status


def _dispatch(args: Namespace) -> int:
    try:
        return _handler(args.handler)(args)
    except BrokenPipeError:
        raise
    except CommandFailed as error:
        if getattr(args, "format", None) == "json":
            print_json({"error": str(error)})
        else:
            print(f"error: {error}", file=sys.stderr)
        return FAILED
    except (SetupError, NotebookError, OSError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        return SETUP


def _handler(name: str) -> Callable[[Namespace], int]:
    """Import a command's function. Pausing the garbage collector saves a tenth of the time."""
    module, _, function = name.partition(".")
    gc.disable()
    try:
        return getattr(import_module(f"strata.cli.{module}"), function)
    finally:
        gc.freeze()
        gc.enable()
