"""The things that a cell can read or write, as typed values.

A variable is its name, a plain `str`. Everything else has a class here. Kernels and stored traces
spell them all as strings, and only `encode` and `decode` know how.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import ClassVar, TypeVar, cast

from msgspec import Struct

from strata_kernel.common import records
from strata_kernel.common.disk import Aspect, PathView
from strata_kernel.remote import PACKAGES_VIEW

_V = TypeVar("_V")
RULES = "rules"  # The part of a cell's context that says which kinds of these a run records.
_AFTER, _ENV, _WORKER, _NOTEBOOK = "@after:", "env:", "worker://", "notebook:"
_NAMED = 'named:["'
_TABLE = "iceberg://"  # No normalised path has two slashes in a row.


class _Dependency(Struct, frozen=True, gc=False):
    """The base of these values: hashable, and equal only within one class."""


class NotebookClass(_Dependency, frozen=True):
    """A class that a cell defined. It outlives its variable, since instances refer to it."""

    id: str  # Its qualified name, a colon, and where it was defined.


class LastExpression(_Dependency, frozen=True):
    """The value of a cell's last expression, which `_` and `Out` give."""

    cell: str


class ProcessState(_Dependency, frozen=True):
    """Global state that a kernel can save and restore, such as `os.environ` or a generator."""

    part: str


class LibraryConfig(_Dependency, frozen=True):
    """What cells have changed inside a package. Only a replay restores it."""

    subject: str  # See `records.observes_setup`.

    @property
    def package(self) -> str:
        return self.subject.rpartition(":")[2]


class VariantValue(_Dependency, frozen=True):
    """One variant's own value of a variable, in a sweep."""

    cell: str
    variant: str
    variable: str


class KernelState(_Dependency, frozen=True):
    """The whole state of a kernel that Strata cannot look into, such as R's."""

    kernel: str


class After(_Dependency, frozen=True):
    """The run of the cell that an `@after` annotation names."""

    cell: str


class File(_Dependency, frozen=True):
    """A file's content (a local module's too), or its size and time, a listing or a glob."""

    path: str
    aspect: Aspect = "content"
    worker: str = ""  # Set for a path on a worker, which is never looked up on this machine.

    @classmethod
    def of(cls, view: PathView) -> File:
        is_ambiguous = view.path.startswith((_ENV, _WORKER, _NOTEBOOK, _NAMED, PACKAGES_VIEW))
        return cls(f"./{view.path}" if is_ambiguous else view.path, view.aspect)

    @property
    def view(self) -> PathView:
        return PathView(self.path, self.aspect)

    @property
    def content(self) -> File:
        return File(self.path, "content", self.worker)

    def child(self, name: str) -> File:
        """The content of a file below this folder."""
        return File(name if self.path == "." else f"{self.path}/{name}", "content", self.worker)


class EnvVariable(_Dependency, frozen=True):
    """An environment variable that the kernel inherited."""

    name: str
    worker: str = ""


class WorkerPackages(_Dependency, frozen=True):
    """All the packages that are installed on a worker."""

    worker: str


class NotebookValue(_Dependency, frozen=True):
    """A variable at the end of another notebook, which `strata.load` gives."""

    path: str  # From the working folder.
    name: str
    parameters: str  # A dict, as a Python literal.
    worker: ClassVar[str] = ""  # The server looks it up, wherever its reader runs.


class NamedValue(_Dependency, frozen=True):
    """A named result, which `strata.load` gives. An alias may come to mean another value."""

    reference: str
    worker: ClassVar[str] = ""


class TableSnapshot(_Dependency, frozen=True):
    """The current snapshot of an Iceberg table, which `@table` gives."""

    uri: str
    worker: ClassVar[str] = ""


class Import(_Dependency, frozen=True):
    """An import that may extend other modules, as `import hvplot.pandas` does."""

    module: str


class Package(_Dependency, frozen=True):
    """An installed distribution. Traces keep these apart, in `Trace.distributions`."""

    name: str


class Aggregate(_Dependency, frozen=True):
    """A dependency that stands for many others at once. The instances are below."""

    code: str
    description: str


VARIABLE_NAMES = Aggregate("@names", "the set of variables")
HISTORY = Aggregate("@history", "the history of results")
VISIBLE_CONFIGS = Aggregate("@setups", "a library's configuration")
LOCATION = Aggregate("@location", "the place of the notebook's folder")
# These four are never stored. The validator uses them to tell which cells a change concerns.
ANY_VARIABLE = Aggregate("*", "any variable")
ANY_STATE = Aggregate("@settings", "process state")
ANY_FILE = Aggregate("@disk", "any file")
ANY_WRITTEN_FILE = Aggregate("@written", "any file that a cell writes")

Resource = File | EnvVariable | WorkerPackages | NotebookValue | NamedValue | TableSnapshot
"""Something outside the kernel, which is compared by its fingerprint."""

Name = (
    str
    | NotebookClass
    | LastExpression
    | ProcessState
    | LibraryConfig
    | VariantValue
    | KernelState
    | After
    | Import
    | Package
    | Aggregate
    | Resource
)
"""Any dependency."""

Fingerprints = Mapping[Resource, str | None]
"""None means that the resource did not exist."""

_AGGREGATES = {each.code: each for each in (VARIABLE_NAMES, HISTORY, VISIBLE_CONFIGS, LOCATION)}
_PREFIXES: dict[type, str] = {
    NotebookClass: records.CLASS,
    LastExpression: records.RESULT,
    ProcessState: records.STATE,
    LibraryConfig: records.SETUP,
    KernelState: records.KERNEL,
    After: _AFTER,
    Import: "import:",
}
_KINDS = {prefix: kind for kind, prefix in _PREFIXES.items()}


def encode(name: Name) -> str:
    if isinstance(name, str):
        return name
    if prefix := _PREFIXES.get(type(name)):
        return prefix + getattr(name, name.__struct_fields__[0])
    match name:
        case Aggregate(code):
            return code
        case VariantValue(cell, variant, variable):
            return records.variant_name(cell, variant, variable)
    return records.FILE + encode_resource(cast(Resource, name))


def decode(text: str) -> Name:
    if ":" not in text:
        return _AGGREGATES.get(text, text)
    label, colon, rest = text.partition(":")
    prefix = label + colon
    if prefix == records.FILE:
        return decode_resource(rest)
    if prefix == records.VARIANT:
        return VariantValue(*rest.rsplit(":", 2))
    return _KINDS[prefix](rest) if prefix in _KINDS else text


def encode_resource(resource: Resource) -> str:
    if isinstance(resource, NotebookValue):
        return _NOTEBOOK + json.dumps([resource.path, resource.name, resource.parameters])
    if isinstance(resource, NamedValue):
        return f"named:{json.dumps([resource.reference])}"
    if isinstance(resource, TableSnapshot):
        return _TABLE + resource.uri
    where = f"{_WORKER}{resource.worker}/" if resource.worker else ""
    if isinstance(resource, File):
        return PathView(where + resource.path, resource.aspect).encode()
    return where + (_ENV + resource.name if isinstance(resource, EnvVariable) else PACKAGES_VIEW)


def decode_resource(text: str) -> Resource:
    if text.startswith(f'{_NOTEBOOK}["'):
        return NotebookValue(*json.loads(text.removeprefix(_NOTEBOOK)))
    if text.startswith(_NAMED):
        return NamedValue(*json.loads(text.partition(":")[2]))
    if text.startswith(_TABLE):
        return TableSnapshot(text.removeprefix(_TABLE))
    (path, aspect), worker = PathView.decode(text), ""
    if path.startswith(_WORKER):
        worker, _, path = path.removeprefix(_WORKER).partition("/")
    if worker and path == PACKAGES_VIEW:
        return WorkerPackages(worker)
    if aspect == "content" and path.startswith(_ENV):
        return EnvVariable(path.removeprefix(_ENV), worker)
    return File(path, aspect, worker)


def encode_names(table: Mapping[Name, _V]) -> dict[str, _V]:
    return {encode(name): value for name, value in table.items()}


def encode_resources(table: Fingerprints | Mapping[File, str | None]) -> dict[str, str | None]:
    return {encode_resource(resource): value for resource, value in table.items()}
