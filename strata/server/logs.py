"""Logs: one JSON object a line, or plain text on a terminal.

Call sites log names, ids and counts, never a header, query, body, source or output.
"""

from __future__ import annotations

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

from strata.server.settings import Settings

_STANDARD = {*vars(logging.makeLogRecord({})), "message"}


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote what a user sent, so only its type and place are kept.
            stack = "".join(traceback.format_tb(error.__traceback__))
            fields |= {"exception": type(error).__name__, "stack": stack}
        moment = datetime.fromtimestamp(record.created, UTC)
        if self._as_json:
            head = {"ts": moment.isoformat(), "level": record.levelname, "logger": record.name}
            return json.dumps(head | {"message": record.getMessage()} | fields, default=str)
        stack = fields.pop("stack", "")
        details = "".join(f" {key}={value}" for key, value in fields.items())
        line = f"{moment.astimezone():%X} {record.levelname:7} {record.getMessage()}{details}"
        return f"{line}\n{stack}".rstrip()


def configure_logging(settings: Settings) -> None:
    choice = settings.log_format
    handler = logging.StreamHandler()
    handler.setFormatter(
        Formatter(not sys.stderr.isatty() if choice == "auto" else choice == "json")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # Other libraries stay quiet: at DEBUG they print the messages that they carry.
    logging.getLogger("strata").setLevel(settings.log_level)
