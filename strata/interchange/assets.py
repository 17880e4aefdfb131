"""The browser code that outputs load, for an export that must work without a server."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from strata.environments.assets import ANY_VERSION, find_asset
from strata.environments.environment import Environment
from strata.kernels.comms import STATE_MIME
from strata_kernel.common.widget_views import VIEW_MIME

BUILT = Path(__file__).parents[1] / "static" / "assets"
_VEGA = [f"prebuilt/{name}.min.js" for name in ("vega", "vega-lite", "vega-embed")]
# What, in a display's JSON, makes a frame ask for these. See static/src/frame.
_PREBUILT_FOR = (
    (
        re.compile(r"vnd\.plotly\.v1|\bPlotly\.(newPlot|react)\(|cdn\.plot\.ly/plotly-"),
        ["prebuilt/plotly.min.js"],
    ),
    (re.compile(r"vnd\.vega(lite)?\.v\d|(jsdelivr\.net/npm|unpkg\.com)/+vega"), _VEGA),
    (re.compile(r"/font-awesome/4[\d.]+/css/font-awesome(\.min)?\.css"), ["prebuilt/icons.css"]),
)
_ON_A_CDN = re.compile(r"//(cdn\.(?:bokeh\.org/bokeh|holoviz\.org/panel)/[^\s\"'\\?#]+)")
_PLOT = re.compile(r"vnd\.(bokehjs|holoviews)_exec")
_BOKEH_VERSION = re.compile(r'\\"version\\":\s*\\"([\w.-]+)')
_MODULE = re.compile(r'"_(?:model|view)_module": "((?:@[\w.-]+/)?\w[\w.-]*)"')
_NOT_LOADED = (".map", ".txt", "third-party-licenses.json")


def assets_for(
    bundles: Iterable[Mapping[str, Any]], environments: Sequence[Environment], root: Path | None
) -> dict[str, Path]:
    """The files that frames will ask for to draw these MIME bundles, by their names as assets."""
    names: set[str] = set()
    modules: set[str] = set()
    for bundle in bundles:
        text = _as_text(bundle)
        names.update(_names_in(text))
        if VIEW_MIME in bundle:
            names.add("prebuilt/widgets.js")
        if STATE_MIME in bundle:
            modules.update(_MODULE.findall(text))
    for module in modules:
        if not module.startswith("@jupyter-widgets/"):
            names.update(_extension_files(module, environments, root))
    found = {
        name: BUILT / name if name.startswith("prebuilt/") else find_asset(environments, name, root)
        for name in sorted(names)
    }
    return {name: path for name, path in found.items() if path and path.is_file()}


def missing_from(bundle: Mapping[str, Any], found: Collection[str]) -> list[str]:
    """The widget modules and CDN scripts that a bundle needs, and that are not among `found`."""
    text = _as_text(bundle)
    folders = {name.removesuffix("/package.json").removesuffix("/index.js") for name in found}
    modules = [
        f"the Jupyter extension {module}"
        for module in (_MODULE.findall(text) if STATE_MIME in bundle else ())
        if not module.startswith("@jupyter-widgets/")
        and folders.isdisjoint(_extension_folders(module))
    ]
    scripts = [name for name in _ON_A_CDN.findall(text) if name.endswith(".min.js")]
    return sorted({*modules, *(name for name in scripts if name not in found)})


def is_asset(address: str) -> bool:
    """Whether a frame asks its page for what is at this address, before it tries the network."""
    return any(_names_in(address))


def _as_text(bundle: Mapping[str, Any]) -> str:
    return json.dumps({k: v if not k.startswith("image/") else "" for k, v in bundle.items()})


def _extension_folders(module: str) -> tuple[str, str]:
    return f"nbextensions/{module.rpartition('/')[2]}", f"labextensions/{module}"


def _names_in(text: str) -> Iterator[str]:
    yield from _ON_A_CDN.findall(text)
    for pattern, names in _PREBUILT_FOR:
        if pattern.search(text):
            yield from names
    if (plot := _PLOT.search(text)) and (version := _BOKEH_VERSION.search(text)):
        for part in ("", "-gl", "-widgets", "-tables"):
            yield f"cdn.bokeh.org/bokeh/release/bokeh{part}-{version[1]}.min.js"
        if plot[1] == "holoviews":
            yield f"cdn.holoviz.org/panel/{ANY_VERSION}/dist/panel.min.js"


def _extension_files(
    module: str, environments: Sequence[Environment], root: Path | None
) -> list[str]:
    """The files of the extension that the widget manager would load a module from."""
    classic, lab = _extension_folders(module)
    for folder, entry in ((classic, "index.js"), (lab, "package.json")):
        if path := find_asset(environments, f"{folder}/{entry}", root):
            files = (each for each in path.parent.rglob("*") if not each.name.endswith(_NOT_LOADED))
            return [f"{folder}/{each.relative_to(path.parent).as_posix()}" for each in files]
    return []
