"""The pieces of process state that are tracked, and how each is read and written."""

from __future__ import annotations

import os
import sys
import warnings
from operator import attrgetter
from typing import Any

from strata_kernel.tracing.probes import (
    MATPLOTLIB_OWN,
    REMOVED,
    GeneratorProbe,
    ListProbe,
    Settings,
    StateProbe,
    StyleProbe,
    same,
)

_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_decimal_settings = attrgetter(*_DECIMAL)


def _write_environ(os_module: Any, key: Any, value: Any) -> None:
    if same(value, REMOVED):
        del os.environ[os.fsdecode(key)]
    else:
        os.environ[os.fsdecode(key)] = os.fsdecode(value)


def _write_filters(module: Any, filters: list[Any]) -> None:
    module.filters[:] = filters


def _read_decimal(decimal: Any) -> Settings:
    context = decimal.getcontext()
    return dict(zip(_DECIMAL, _decimal_settings(context), strict=True), traps=context.traps.copy())


def _read_numpy(numpy: Any) -> Settings:
    return numpy.get_printoptions() | {f"err.{k}": v for k, v in numpy.geterr().items()}


def _write_numpy(numpy: Any, key: str, value: Any) -> None:
    if key.startswith("err."):
        numpy.seterr(**{key.removeprefix("err."): value})
    else:  # Each call clears the formatter unless it names one.
        options = {"formatter": numpy.get_printoptions()["formatter"], key: value}
        numpy.set_printoptions(**options)


def _flatten(tree: Settings, into: Settings, prefix: str = "") -> Settings:
    for key, value in tree.items():
        if type(value) is dict:
            _flatten(value, into, f"{prefix}{key}.")
        else:
            into[prefix + key] = value
    return into


def _write_pandas(pandas: Any, key: str, value: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pandas.set_option(key, value)


def _read_style(matplotlib: Any) -> Settings:
    items = dict.items(matplotlib.rcParams)
    style = {k: v[:] if type(v) is list else v for k, v in items if k not in MATPLOTLIB_OWN}
    colours = matplotlib.colors.colorConverter.colors  # Seaborn's themes change these too.
    return style | {("colour", code): colours[code] for code in "bgrmyck"}


def _write_style(matplotlib: Any, key: Any, value: Any) -> None:
    if isinstance(key, tuple):
        matplotlib.colors.colorConverter.colors[key[1]] = value
    elif not same(value, REMOVED):
        dict.__setitem__(matplotlib.rcParams, key, value)


def all_probes() -> list[StateProbe]:
    home = os.getcwd()

    def read_path(_: Any) -> list[Any]:
        return [
            "\0" + path[len(home) :] if type(path) is str and path.startswith(home) else path
            for path in sys.path
        ]

    def actual(path: Any) -> Any:
        return path.replace("\0", home, 1) if type(path) is str else path

    def write_path(_: Any, entries: list[Any]) -> None:
        sys.path[:] = map(actual, entries)

    def read_folder(_: Any) -> Settings:
        try:
            now = os.getcwd()
            return {"cwd": os.curdir if now == home else os.path.relpath(now, home)}
        except FileNotFoundError:
            return {"cwd": None}

    return [
        StateProbe("environ", "os", lambda _: os.environ._data.copy(), _write_environ),  # type: ignore[attr-defined]
        StateProbe(
            "cwd", "os", read_folder, lambda _, __, path: os.chdir(os.path.join(home, path))
        ),
        ListProbe("sys.path", "sys", read_path, write_path),
        ListProbe("warnings", "warnings", lambda module: list(module.filters), _write_filters),
        StateProbe(
            "recursion",
            "sys",
            lambda _: {"limit": sys.getrecursionlimit()},
            lambda _, __, limit: sys.setrecursionlimit(limit),
            lambda usage: True,
        ),
        StateProbe(
            "decimal",
            "decimal",
            _read_decimal,
            lambda decimal, key, value: setattr(decimal.getcontext(), key, value),
            lambda usage: usage.any("decimal", "_decimal"),
        ),
        StateProbe("numpy", "numpy", _read_numpy, _write_numpy, lambda usage: usage.third_party),
        StateProbe(
            "pandas",
            "pandas",
            lambda pandas: _flatten(pandas.options.d, {}),
            _write_pandas,
            lambda usage: usage.any("pandas", "geopandas", "seaborn", "statsmodels", "duckdb"),
        ),
        StyleProbe("matplotlib", "matplotlib", _read_style, _write_style),
        GeneratorProbe("random", "random", lambda module: module.getstate(), "setstate", "seed"),
        GeneratorProbe(
            "numpy.random", "numpy.random", lambda module: module.get_state(), "set_state", "seed"
        ),
        GeneratorProbe(
            "torch.random",
            "torch.random",
            lambda module: module.get_rng_state(),
            "set_rng_state",
            "seed",
            "manual_seed",
        ),
    ]
