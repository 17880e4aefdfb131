"""What `logging` keeps between cells: its loggers' settings, and the places that they write to."""

from __future__ import annotations

import io
import logging
import sys
from typing import Any


def settings() -> object:
    root = logging.root
    # A logger named after a module is that module's to set up, as it is imported.
    own: list[Any] = [
        logger
        for name, logger in list(root.manager.loggerDict.items())
        if (getattr(logger, "level", 0) or getattr(logger, "handlers", ()))
        and (name.startswith("__main__") or name.partition(".")[0] not in sys.modules)
    ]
    return root.manager.disable, [
        (each.name, each.level, each.propagate, [*map(_handler_settings, each.handlers)])
        for each in (root, *own)
        if each.level or not all(isinstance(h, logging.NullHandler) for h in each.handlers)
    ]


def _handler_settings(handler: Any) -> object:
    return id(handler), handler.level, id(handler.formatter)


def _handlers() -> list[Any]:
    return [handler for each in list(logging._handlerList) if (handler := each())]  # type: ignore[attr-defined]


def open_files() -> list[str]:
    return [each.baseFilename for each in _handlers() if isinstance(each, logging.FileHandler)]


def is_buffer(thing: object) -> bool:
    """Whether a handler writes to it, which it would not to a loaded copy."""
    return type(thing) is io.StringIO and any(
        getattr(handler, "stream", None) is thing for handler in _handlers()
    )


def holds_buffer(thing: Any) -> bool:
    return is_buffer(thing.stream if issubclass(type(thing), logging.StreamHandler) else thing)
