"""What `import strata` gives in a cell, whether or not the notebook's environment has Strata."""

from __future__ import annotations

import base64
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, ParamSpec, TypeVar

from strata_kernel.common import parameters as parameter_values
from strata_kernel.common.blobs import PIECE_BYTES, Blobs
from strata_kernel.common.pieces import pieces_by_offset
from strata_kernel.common.records import LOAD, LOAD_BLOB, LOAD_NAMED, StoredValue, blobs_of
from strata_kernel.errors import EnvironmentDiffers, StrataError
from strata_kernel.fallback_packages import using_fallbacks
from strata_kernel.installed import is_installed
from strata_kernel.saved_modules import SavedModules

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _without_own_frames(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have a `StrataError`'s traceback end at the cell's call: the message says all there is."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except StrataError as error:
            error.__traceback__ = None
            raise  # From Python 3.11, this adds no frame.

    return call


@_without_own_frames
def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
) -> Any:
    """A variable at the end of another notebook, or a named result. This cell depends on it."""
    from strata_kernel import cell_api, tracer

    state = tracer.current
    if state is None or (cell := state.cell) is None:
        raise StrataError("Here, strata.load works only while a cell is running")
    try:
        with state.io.recording(None):
            from strata_kernel.loading import load_stored, reference_of

            if name is None:
                service, wanted = LOAD_NAMED, [reference_of(path, parameters)]
            else:
                place = os.path.expanduser(os.fspath(path))
                if not os.path.isabs(place):  # The cell may have changed folder, or be on a worker.
                    place = os.path.relpath(place, state.io.fingerprinter.root)
                values = dict(sorted(parameter_values.checked(parameters or {}).items()))
                service, wanted = LOAD, [place, str(name), parameter_values.literal(values)]
            value: StoredValue = cell_api.ask(service, wanted)
            loaded = load_stored(value, _blobs_for(value, cell.blobs))
    except (cell_api.CellError, StrataError, ValueError, OSError) as error:
        # A cell that goes on without the value must try again next time.
        cell.activity.volatile = "it could not load a value from outside the notebook"
        raise StrataError(str(error)) from None
    if (saved := value.get("saved")) and saved["modules"]:
        # Read again with tracing on, as these files decide which modules the value uses.
        SavedModules(saved["modules"], saved["reference"], value["folder"]).compare()
    cell.loaded.append([*wanted, value["fingerprint"]])
    cell.packages.update(p for group in value["groups"].values() for p in group.get("packages", ()))
    return loaded


@_without_own_frames
def scan(table: str, snapshot: int | None, **options: Any) -> Any:
    """A table of this cell's `@table` lines, in Arrow. `options` are for pyiceberg's `scan`."""
    from strata_kernel import cell_api, iceberg

    try:
        borrowed = cell_api.arguments().get("borrowed", ())
        with cell_api.io_tracer().suspended(), using_fallbacks(borrowed):
            return iceberg.scan(table, snapshot, **options)
    except cell_api.CellError as error:
        raise StrataError(str(error)) from None


@_without_own_frames
def run(*_: Any, **__: Any) -> NoReturn:
    raise StrataError("In a cell, use strata.load, by which Strata can follow the other notebook")


@_without_own_frames
def _manage_named_results(*_: Any, **__: Any) -> NoReturn:
    """A stored result stands in for a cell's run, so a cell could not say when this happens."""
    raise StrataError(
        "A cell can only load named results. Manage them in the Named results panel, with "
        "`strata results`, or from a script"
    )


_FOR_NAMED_RESULTS = (
    "save set_alias remove_alias delete_result named_results result_details result_log"
)
NAMES: dict[str, object] = {
    **{each.__name__: each for each in (EnvironmentDiffers, StrataError, load, run, scan)},
    **dict.fromkeys(_FOR_NAMED_RESULTS.split(), _manage_named_results),
}


def _blobs_for(value: StoredValue, own: Blobs) -> Blobs:
    """The other notebook's store if this machine has it. Otherwise the server sends copies."""
    from strata_kernel import cell_api

    def read(name: str, offset: int) -> bytes:
        return base64.b64decode(cell_api.ask(LOAD_BLOB, [name, offset]))

    names = sorted({name for group in value["groups"].values() for name in blobs_of(group)})
    theirs = Blobs(Path(value["blobs"]))
    if all(os.access(theirs.written(name), os.R_OK) for name in names):
        return theirs
    for name in own.missing(names):
        own.receive(name, pieces_by_offset(partial(read, name), PIECE_BYTES))
    return own


class _Importer:
    """An import hook for `strata`. An installed package of that name keeps all that it has."""

    def __init__(self, real: ModuleSpec | None = None) -> None:
        self._loader = real.loader if real else None

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "strata":
            return None
        others = (finder for finder in sys.meta_path if finder is not cls)
        specs = (finder.find_spec(name, path, target) for finder in others)
        real = next((spec for spec in specs if spec and spec.origin), None)
        if real is None:
            folder = PathFinder.find_spec(name)  # One with no __init__.py.
            spec = ModuleSpec(name, cls())  # type: ignore[arg-type]
            if folder:
                spec.submodule_search_locations = list(folder.submodule_search_locations or ())
            return spec
        if is_installed(real.origin or ""):
            real.loader = cls(real)  # type: ignore[assignment]
        return real  # Else it is the user's own module, or a checkout of Strata.

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if self._loader and module.__spec__:
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        for name, value in NAMES.items():
            vars(module).setdefault(name, value)


def install() -> None:
    sys.meta_path.insert(0, _Importer)
