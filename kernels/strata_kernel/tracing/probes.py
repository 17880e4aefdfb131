"""Process state that a cell can change and a later cell can notice.

Each probe reads one piece of it as its difference from the start-up state, and can put such a
difference back. What importing a library changes becomes part of the start-up state.
"""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from strata_kernel.common.records import LOCAL, STATE, is_third_party

Settings = dict[Any, Any]
_REMOVED = ("removed",)
_MATPLOTLIB_OWN = frozenset({"backend", "backend_fallback", "interactive"})  # Set on first use.


@dataclass(frozen=True)
class Usage:
    """What a cell touched, from which a probe judges whether the cell could have noticed it."""

    packages: Collection[str]
    used_outside: bool

    def any(self, *packages: str) -> bool:
        return any(each in packages or each.startswith(LOCAL) for each in self.packages)

    @property
    def third_party(self) -> bool:
        return self.any() or any(map(is_third_party, self.packages))

    @property
    def anything(self) -> bool:
        return bool(self.packages) or self.used_outside


class Probe:
    """Settings that `read` returns as a new dict and `write` changes one at a time."""

    depends_on_earlier_state = True  # When it changes; a generator can be seeded afresh.

    def __init__(
        self,
        name: str,
        module: str,
        read: Callable[[Any], Any],
        write: Callable[..., object],
        noticed: Callable[[Usage], bool] = lambda usage: usage.anything,
    ) -> None:
        self.name, self.module_name = STATE + name, module
        self._read, self._write, self._noticed = read, write, noticed
        self.module: Any = None  # Until the library is imported.
        self.applied: str | None = None  # The id of the group whose difference is in force.

    def start(self, module: Any) -> None:
        self.module = module
        self._baseline = self._read(module)
        self.mark()

    def mark(self) -> None:
        """Take the present state as the one that the cell begins with."""
        self._before = self._read(self.module)

    def changed(self) -> bool:
        return not _same(self._read(self.module), self._before)

    def noticed(self, usage: Usage) -> bool:
        return self._noticed(usage)

    def difference(self) -> Any:
        return _difference(self._baseline, self._read(self.module))

    def apply(self, difference: Any) -> None:
        merged = self._baseline | (difference or {})
        wanted = {key: value for key, value in merged.items() if not _same(value, _REMOVED)}
        for key, value in _difference(self._read(self.module), wanted).items():
            self._write(self.module, key, value[:] if type(value) is list else value)

    def absorber(self) -> Callable[[], None]:
        """Returns a function that makes whatever changes until it is called part of start-up."""
        earlier = self._read(self.module)

        def absorb() -> None:
            for key, value in _difference(earlier, self._read(self.module)).items():
                for settings in (self._baseline, self._before):
                    settings.pop(key, None) if value is _REMOVED else settings.update({key: value})

        return absorb


class ListProbe(Probe):
    """A search list, to whose ends cells and imports add entries."""

    def difference(self) -> Any:
        now = self._read(self.module)
        kept = [index for index, entry in enumerate(now) if entry in self._baseline]
        split = kept[0] if kept else len(now)
        # An entry moved to the front is in `front`, and once only in the list.
        while split < len(now) and now[split] in now[split + 1 :]:
            split += 1
        front, rest = now[:split], now[split:]
        added = [entry for entry in rest if entry not in self._baseline]
        if [e for e in rest if e in self._baseline] != [e for e in self._baseline if e in rest]:
            return {"front": now, "back": [], "removed": list(self._baseline)}
        removed = [entry for entry in self._baseline if entry not in rest]
        return {"front": front, "back": added, "removed": removed}

    def apply(self, difference: Any) -> None:
        parts = difference or {"front": [], "back": [], "removed": []}
        kept = [entry for entry in self._baseline if entry not in parts["removed"]]
        self._write(self.module, [*parts["front"], *kept, *parts["back"]])

    def absorber(self) -> Callable[[], None]:
        earlier = self._read(self.module)

        def absorb() -> None:
            now = self._read(self.module)
            if now != earlier:
                self._baseline = [e for e in now if e in self._baseline or e not in earlier] + [
                    e for e in self._baseline if e not in now and e not in earlier
                ]
                self._before = [e for e in now if e in self._before or e not in earlier] + [
                    e for e in self._before if e not in now and e not in earlier
                ]

        return absorb


class GeneratorProbe(Probe):
    """A global random generator. Until a cell seeds it, its state is the one value "unseeded"."""

    depends_on_earlier_state = False

    def __init__(
        self, name: str, module: str, get: Callable[[Any], Any], setter: str, *seeders: str
    ) -> None:
        super().__init__(name, module, get, lambda *_: None)
        self._setter, self._seeders = setter, seeders
        self._seeded = self._reseeded = self._drew_first = False

    def start(self, module: Any) -> None:
        self._originals = {name: getattr(module, name) for name in (self._setter, *self._seeders)}
        for name, original in self._originals.items():
            wrapper = self._noting(original)
            wrapper.__module__, wrapper.__qualname__ = module.__name__, name
            for holder in (module, sys.modules[module.__name__.partition(".")[0]]):
                if vars(holder).get(name) is original:
                    setattr(holder, name, wrapper)
        super().start(module)

    def _noting(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def seed(*arguments: Any, **options: Any) -> Any:
            if not self._reseeded:
                self._drew_first = Probe.changed(self)
            self._reseeded = self._seeded = True
            return original(*arguments, **options)

        return seed

    def mark(self) -> None:
        super().mark()
        self._reseeded = self._drew_first = False

    def changed(self) -> bool:
        return self._reseeded or (self._seeded and super().changed())

    def noticed(self, usage: Usage) -> bool:
        return self._drew_first if self._reseeded else super().changed()

    def difference(self) -> Any:
        state = self._read(self.module)
        return state.numpy().tobytes() if self.module_name == "torch.random" else state

    def apply(self, difference: Any) -> None:
        if difference is None:
            self._originals[self._seeders[0]]()
        elif self.module_name == "torch.random":
            torch = sys.modules["torch"]
            self._originals[self._setter](torch.ByteTensor(list(difference)))
        else:
            self._originals[self._setter](difference)
        self._seeded = difference is not None

    def absorber(self) -> Callable[[], None]:
        state, flags = self._read(self.module), (self._seeded, self._reseeded, self._drew_first)

        def undo() -> None:  # The import may as well have happened before this kernel began.
            if not _same(self._read(self.module), state):
                self._originals[self._setter](state)
            self._seeded, self._reseeded, self._drew_first = flags

        return undo


class StyleProbe(Probe):
    """Matplotlib's settings, which only a cell that looks one up can notice."""

    def start(self, module: Any) -> None:
        self._lookup = module.RcParams.__getitem__
        self._looked_up = True
        super().start(module)

    def mark(self) -> None:
        super().mark()
        if not self._looked_up:
            return

        def first_lookup(settings: Any, key: str) -> Any:  # Then it steps out of the way.
            self._looked_up = True
            self.module.RcParams.__getitem__ = self._lookup
            return self._lookup(settings, key)

        self._looked_up = False
        self.module.RcParams.__getitem__ = first_lookup

    def noticed(self, usage: Usage) -> bool:
        return self._looked_up or usage.any("matplotlib", "seaborn", "pylab")


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    try:
        return type(one) is type(other) and bool(one == other)
    except (ValueError, RuntimeError):  # Arrays, whose comparison is an array.
        if isinstance(one, dict):
            return not _difference(one, other)
        if isinstance(one, list | tuple):
            return len(one) == len(other) and all(map(_same, one, other))
        return one.shape == other.shape and bool((one == other).all())


def _difference(before: Settings, after: Settings) -> Settings:
    changed = {k: v for k, v in after.items() if k not in before or not _same(before[k], v)}
    return changed | dict.fromkeys(before.keys() - after.keys(), _REMOVED)


def _write_environ(os_module: Any, key: Any, value: Any) -> None:
    if _same(value, _REMOVED):
        del os.environ[os.fsdecode(key)]
    else:
        os.environ[os.fsdecode(key)] = os.fsdecode(value)


def _write_filters(module: Any, filters: list[Any]) -> None:
    module.filters[:] = filters


def _read_decimal(decimal: Any) -> Settings:
    context = decimal.getcontext()
    names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {name: getattr(context, name) for name in names} | {"traps": dict(context.traps)}


def _read_numpy(numpy: Any) -> Settings:
    return numpy.get_printoptions() | {f"err.{k}": v for k, v in numpy.geterr().items()}


def _write_numpy(numpy: Any, key: str, value: Any) -> None:
    if key.startswith("err."):
        numpy.seterr(**{key.removeprefix("err."): value})
    else:  # Each call clears the formatter unless it names one.
        options = {"formatter": numpy.get_printoptions()["formatter"], key: value}
        numpy.set_printoptions(**options)


def _flatten(tree: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if type(value) is dict:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _write_pandas(pandas: Any, key: str, value: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pandas.set_option(key, value)


def _read_style(matplotlib: Any) -> Settings:
    items = dict.items(matplotlib.rcParams)
    style = {k: v[:] if type(v) is list else v for k, v in items if k not in _MATPLOTLIB_OWN}
    colours = matplotlib.colors.colorConverter.colors  # Seaborn's themes change these too.
    return style | {("colour", code): colours[code] for code in "bgrmyck"}


def _write_style(matplotlib: Any, key: Any, value: Any) -> None:
    if isinstance(key, tuple):
        matplotlib.colors.colorConverter.colors[key[1]] = value
    elif not _same(value, _REMOVED):
        dict.__setitem__(matplotlib.rcParams, key, value)


def _all_probes() -> list[Probe]:
    home = os.getcwd()

    def portable(path: Any) -> Any:
        return (
            path.replace(home, "\0", 1)
            if str(path).startswith(home) and type(path) is str
            else path
        )

    def actual(path: Any) -> Any:
        return path.replace("\0", home, 1) if type(path) is str else path

    def write_path(_: Any, entries: list[Any]) -> None:
        sys.path[:] = map(actual, entries)

    def read_folder(_: Any) -> Settings:
        try:
            return {"cwd": os.path.relpath(os.getcwd(), home)}
        except FileNotFoundError:
            return {"cwd": None}

    return [
        Probe("environ", "os", lambda _: dict(os.environ._data), _write_environ),  # type: ignore[attr-defined]
        Probe("cwd", "os", read_folder, lambda _, __, path: os.chdir(os.path.join(home, path))),
        ListProbe("sys.path", "sys", lambda _: list(map(portable, sys.path)), write_path),
        ListProbe("warnings", "warnings", lambda module: list(module.filters), _write_filters),
        Probe(
            "recursion",
            "sys",
            lambda _: {"limit": sys.getrecursionlimit()},
            lambda _, __, limit: sys.setrecursionlimit(limit),
            lambda usage: True,
        ),
        Probe(
            "decimal",
            "decimal",
            _read_decimal,
            lambda decimal, key, value: setattr(decimal.getcontext(), key, value),
            lambda usage: usage.any("decimal", "_decimal"),
        ),
        Probe("numpy", "numpy", _read_numpy, _write_numpy, lambda usage: usage.third_party),
        Probe(
            "pandas",
            "pandas",
            lambda pandas: dict(_flatten(pandas.options.d)),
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


class ProcessState:
    """All the probes, each of which starts when its library is imported."""

    def __init__(self) -> None:
        self._waiting = _all_probes()
        self._active: list[Probe] = []
        self._wanted: dict[str, tuple[str, Any]] = {}
        self._start_imported()

    def arrange(self, wanted: dict[str, tuple[str, Any]]) -> None:
        """Put in force these differences, each given with its group's id, and no others."""
        self._wanted = wanted
        for probe in self._active:
            self._apply(probe)
        self._start_imported()
        warnings._filters_mutated()  # type: ignore[attr-defined]  # Forget what was shown once.

    def mark(self) -> None:
        for probe in self._active:
            probe.mark()

    def changed(self) -> list[Probe]:
        return [probe for probe in self._active if probe.changed()]

    def noticed(self, usage: Usage) -> list[str]:
        return [probe.name for probe in self._active if probe.noticed(usage)]

    @contextmanager
    def absorbing(self) -> Iterator[None]:
        """What changes inside is no cell's doing."""
        absorbers = [probe.absorber() for probe in self._active]
        try:
            yield
        finally:
            for absorb in absorbers:
                absorb()
            self._start_imported()

    def _apply(self, probe: Probe) -> None:
        group_id, difference = self._wanted.get(probe.name, (None, None))
        if probe.applied != group_id:
            probe.apply(difference)
            probe.applied = group_id

    def _start_imported(self) -> None:
        for probe in [each for each in self._waiting if each.module_name in sys.modules]:
            package = sys.modules[probe.module_name.partition(".")[0]]
            if getattr(package.__spec__, "_initializing", False) and "." in probe.module_name:
                continue
            self._waiting.remove(probe)
            probe.start(sys.modules[probe.module_name])
            self._apply(probe)
            probe.mark()
            self._active.append(probe)
