"""Names on which a file's writer and its reader meet before either has run.

Either may join the path from parts, use a pattern, or leave the suffix to a library.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from strata_kernel.common.records import FILE

ANY_FOLDER = f"{FILE}**/"


def written(paths: Iterable[str]) -> Iterator[str]:
    for name in filter(None, map(os.path.basename, paths)):
        suffix = os.path.splitext(name)[1]
        if suffix:
            yield _for_patterns(suffix)
        yield f"{ANY_FOLDER}*{suffix}" if "*" in name else ANY_FOLDER + name


def read(path: str) -> Iterator[str]:
    name = os.path.basename(path)
    stem, suffix = os.path.splitext(name)
    if suffix:
        yield f"{ANY_FOLDER}*{suffix}"
        yield from (
            [_for_patterns(suffix)] if "*" in name else (ANY_FOLDER + name, ANY_FOLDER + stem)
        )


def _for_patterns(suffix: str) -> str:
    """Every writer of such a file names this, and only a reader with a pattern does."""
    return f"{ANY_FOLDER}?*{suffix}"
