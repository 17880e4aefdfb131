"""The pieces of process state that are tracked, and how each is read and written."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

from strata_kernel.common.disk import Fingerprinter
from strata_kernel.common.project import is_within
from strata_kernel.installed import is_installed
from strata_kernel.rules import libraries
from strata_kernel.tracing.probes import (
    REMOVED,
    CachedReader,
    CellUsage,
    GeneratorProbe,
    ListProbe,
    PrintOptionsProbe,
    Settings,
    StateProbe,
    StyleProbe,
    same,
)

_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_decimal_settings = attrgetter(*_DECIMAL)


class ProcessProbes:
    """All the probes, each of which starts when its library is imported."""

    def __init__(self) -> None:
        self._waiting = _all_probes()
        self._active: list[StateProbe] = []
        self._wanted: dict[str, tuple[str, Any]] = {}
        self.start_imported()

    def restore(self, wanted: dict[str, tuple[str, Any]]) -> None:
        """Put in force these differences, each given with its group's id, and no others."""
        self._wanted = wanted
        for probe in self._active:
            self._apply(probe)
        self.start_imported()
        warnings._filters_mutated()  # type: ignore[attr-defined]  # Forget what was shown once.

    def begin_cell(self) -> None:
        for probe in self._active:
            probe.begin_cell()

    def changed(self) -> list[StateProbe]:
        return [probe for probe in self._active if probe.changed()]

    def read_all(self) -> list[tuple[StateProbe, Any]]:
        return [(probe, probe.read()) for probe in self._active]

    def changed_since(self, states: list[tuple[StateProbe, Any]]) -> list[StateProbe]:
        return [probe for probe, state in states if not same(probe.read(), state)]

    def drew_unseeded(self, observed: list[str]) -> bool:
        """It takes what `observed` gave, since a generator's state is slow to read."""
        used = (probe for probe in self._active if probe.name in observed)
        return any(isinstance(each, GeneratorProbe) and not each.is_seeded for each in used)

    def observed(self, usage: CellUsage) -> list[str]:
        return [probe.name for probe in self._active if probe.observed(usage)]

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """Changes made inside this block count as start-up state, not as the cell's."""
        ends = [probe.begin_untraced() for probe in self._active]
        try:
            yield
        finally:
            for end in ends:
                end()
            self.start_imported()

    @contextmanager
    def environ_as(self, difference: Any) -> Iterator[None]:
        """Give `os.environ` another difference from the start-up state, for a while."""
        probe = next(each for each in self._active if each.name.endswith(":environ"))
        present = probe.difference()
        probe.apply(difference)
        try:
            yield
        finally:
            probe.apply(present)

    def _apply(self, probe: StateProbe) -> None:
        group_id, difference = self._wanted.get(probe.name, (None, None))
        if probe.applied != group_id:
            probe.apply(difference)
            probe.applied = group_id

    def start_imported(self) -> None:
        """Begin to follow the libraries whose import has ended."""
        for probe in [each for each in self._waiting if each.module_name in sys.modules]:
            names = probe.module_name, probe.module_name.partition(".")[0]
            if any(getattr(sys.modules[name].__spec__, "_initializing", False) for name in names):
                continue
            self._waiting.remove(probe)
            probe.start(sys.modules[probe.module_name])
            self._apply(probe)
            probe.begin_cell()
            self._active.append(probe)


def _umask_reader() -> Callable[[object], dict[str, int]]:
    """Reading the mask sets it. Setting the last known one leaves other threads undisturbed."""
    known = 0o077

    def read(_: object) -> dict[str, int]:
        nonlocal known
        if (mask := os.umask(known)) != known:
            os.umask(known := mask)
        return {"mask": mask}

    return read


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
    """`legacy` is here, and not among the print options, because it affects scalars too."""
    errors = {f"err.{key}": value for key, value in numpy.geterr().items()}
    return {"legacy": numpy.get_printoptions()["legacy"], **errors}


def _read_print_options(numpy: Any) -> Settings:
    return {key: value for key, value in numpy.get_printoptions().items() if key != "legacy"}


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


@CachedReader
def _read_pandas_options(options: Settings) -> Settings:
    return _flatten(options, {})


@CachedReader
def _read_rc_params(params: Settings) -> Settings:
    items, automatic = dict.items(params), libraries.AUTOMATIC_RC_PARAMS
    return {k: v[:] if type(v) is list else v for k, v in items if k not in automatic}


def _read_style(matplotlib: Any) -> Settings:
    style = _read_rc_params(matplotlib.rcParams)
    colours = matplotlib.colors.colorConverter.colors  # Seaborn's themes change these too.
    return style | {("colour", code): colours[code] for code in "bgrmyck"}


def _write_style(matplotlib: Any, key: Any, value: Any) -> None:
    if isinstance(key, tuple):
        matplotlib.colors.colorConverter.colors[key[1]] = value
    elif not same(value, REMOVED):
        dict.__setitem__(matplotlib.rcParams, key, value)


def _all_probes() -> list[StateProbe]:
    getcwd = os.getcwd  # Before `clocks` wraps it.
    home = getcwd()

    files = Fingerprinter(home)

    @cache
    def portable(path: str) -> str:
        """A NUL stands for the working folder, so that the notebook can be moved.

        Two come before a path from there to a folder nearby, such as the repository's root.
        """
        if is_within(path, home):
            return "\0" + path[len(home) :]
        is_plain = os.path.isabs(path) and os.path.normpath(path) == path
        if is_plain and not is_installed(path + os.sep):
            return path if os.path.isabs(near := files.relative(path)) else f"\0\0{near}"
        return path

    def placed(entry: str) -> str:
        is_near = entry.startswith("\0\0")
        return files.absolute(entry[2:]) if is_near else entry.replace("\0", home, 1)

    def read_path(_: Any) -> list[Any]:
        return [portable(path) if type(path) is str else path for path in sys.path]

    def write_path(_: Any, entries: list[Any]) -> None:
        sys.path[:] = [placed(entry) if type(entry) is str else entry for entry in entries]

    def read_folder(_: Any) -> Settings:
        try:
            now = getcwd()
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
            "umask", "os", _umask_reader(), lambda _, __, mask: os.umask(mask), lambda u: u.did_io
        ),
        StateProbe(
            "decimal",
            "decimal",
            _read_decimal,
            lambda decimal, key, value: setattr(decimal.getcontext(), key, value),
            lambda usage: usage.uses(libraries.USE_DECIMAL),
        ),
        StateProbe("numpy", "numpy", _read_numpy, _write_numpy, CellUsage.uses_third_party),
        PrintOptionsProbe("numpy.print", "numpy", _read_print_options, _write_numpy),
        StateProbe(
            "pandas",
            "pandas",
            lambda pandas: _read_pandas_options(pandas.options.d),
            _write_pandas,
            lambda usage: usage.uses(libraries.USE_PANDAS),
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
