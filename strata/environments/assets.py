"""The browser code that packages install: Jupyter extensions, and copies of what CDNs serve.

An asset's name is `nbextensions/...` or `labextensions/...`, as under `share/jupyter`, or else the
address of a file on a CDN without its scheme and query.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from strata.environments.environment import Environment

_EXTENSION = re.compile(r"(nb|lab)extensions/.+")
# The address, the package that has the same file, and where it has it.
_ON_CDNS = (
    (
        re.compile(r"cdn\.bokeh\.org/bokeh/\w+/(?P<file>bokeh[a-z-]*)-(?P<version>\d.*)\.min\.js"),
        "bokeh",
        "bokeh/server/static/js/{file}.min.js",
    ),
    (
        re.compile(r"cdn\.holoviz\.org/panel/(?P<version>[^/]+)/dist/(?P<file>.+)"),
        "panel",
        "panel/dist/{file}",
    ),
)
ANY_VERSION = "0"


def find_asset(environments: Iterable[Environment], name: str, root: Path | None) -> Path | None:
    """An asset's real path, in the first environment that has it.

    A cell can write to an environment inside `root`, so no link there may lead out of `root`.
    """
    if "\0" in name or any(part.startswith(".") or not part for part in name.split("/")):
        return None
    for environment in environments:
        for path in _candidates(environment, name):
            real = Path(os.path.realpath(path))
            escapes = root and path.is_relative_to(root) and not real.is_relative_to(root)
            if not escapes and os.path.isfile(real):
                return real
    return None


def _candidates(environment: Environment, name: str) -> Iterator[Path]:
    sites = [Path(each) for each in environment.watched if not each.endswith(".pth")]
    if _EXTENSION.fullmatch(name):
        prefixes = [environment.python.parent.parent, *(s.parent.parent.parent for s in sites)]
        yield from (prefix / "share" / "jupyter" / name for prefix in dict.fromkeys(prefixes))
    for pattern, package, place in _ON_CDNS:
        match = pattern.fullmatch(name)
        if match and match["version"] in (environment.packages.get(package), ANY_VERSION):
            yield from (site / place.format(file=match["file"]) for site in sites)
