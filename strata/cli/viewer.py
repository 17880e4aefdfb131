"""`strata watch`: the terminal viewer."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from importlib.util import find_spec

from strata.cli.outcome import OK, SetupError, is_terminal
from strata.cli.remote import client_of
from strata.client import Client, ServerError
from strata.notebook.protocol.state import Opened


def watch(args: Namespace) -> int:
    if not find_spec("textual"):
        raise SetupError("the viewer needs Textual. Install Strata with its `terminal` extra.")
    url = args.server or f"http://127.0.0.1:{os.environ.get('STRATA_PORT') or 8765}"
    with client_of(url) as client:
        try:
            session_id, path = _find(client, args)
        except ServerError as error:
            if error.status is None:
                raise SetupError(f"{error}; start a server, or name one with --server") from None
            raise
        if not (is_terminal() and sys.stdin.isatty()):
            raise SetupError("the viewer needs a terminal; `strata run --watch` prints plain text")
        from strata.viewer.app import Viewer
        from strata.viewer.link import Link

        viewer = Viewer(Link(client.session(session_id, args.author), path))
        viewer.run()
    return viewer.return_code or OK


def _find(client: Client, args: Namespace) -> tuple[str, str | None]:
    """A session's id, and the path by which to open its notebook again, if that is known."""
    path = args.directory or "."
    if os.path.isdir(path):  # Otherwise it is a path in the server's storage.
        path = os.path.realpath(path)
    if not args.session:
        opened = client.open(path)
        return opened.session_id, opened.path
    client.session(args.session).dag()
    try:
        return args.session, client.call(Opened, "GET", f"/sessions/{args.session}").path
    except ServerError:  # A service does not say.
        return args.session, path if args.directory else None
