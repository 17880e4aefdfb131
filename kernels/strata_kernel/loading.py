"""Loading a notebook's stored value in another process: a script, or another notebook's kernel."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from strata_kernel.common.blobs import Blobs
from strata_kernel.common.records import LOCAL, StoredValue, Trait, is_local, is_variable
from strata_kernel.errors import StrataError
from strata_kernel.rules import libraries
from strata_kernel.tracing.definitions import ClassRegistry
from strata_kernel.tracing.live_values import AliasGroup, GroupLoader
from strata_kernel.tracing.snapshot import NotebookScope


def load_stored(value: StoredValue, blobs: Blobs) -> Any:
    """A new copy. Its functions get globals of their own, as the notebook's end leaves them."""
    groups = {name: AliasGroup.decode(group) for name, group in value["groups"].items()}
    subject = f"{value['name']} of {value['notebook']}"
    if problem := _incompatibility(value, groups):
        raise StrataError(f"{subject} {problem}")
    namespace: dict[str, Any] = {"__name__": "__main__", "__builtins__": builtins}
    loader = GroupLoader(NotebookScope(namespace, ClassRegistry()), blobs, groups, {})
    local = {p.removeprefix(LOCAL) for g in groups.values() for p in g.packages if is_local(p)}
    try:
        with _importable(local, value["folder"]):
            # The variable itself comes last, as loading it may call code that needs the others.
            for name in sorted(groups, key=value["name"].__eq__):
                loaded = loader.load(name).values[name]
                if is_variable(name):
                    namespace[name] = loaded
    except ModuleNotFoundError as error:
        message = f"{subject} needs the module {error.name}, which {sys.executable} lacks"
        raise StrataError(message) from error
    except Exception as error:  # A value's own loading code may raise anything.
        raise StrataError(f"{subject} cannot be loaded: {type(error).__name__}: {error}") from error
    return namespace[value["name"]]


def _incompatibility(value: StoredValue, groups: dict[str, AliasGroup]) -> str | None:
    """Why loading it here could give a wrong value and no error."""
    theirs, ours = value["python"].split(".")[:2], list(map(str, sys.version_info[:2]))
    if theirs != ours and any(Trait.CODE in group.traits for group in groups.values()):
        return (
            f"holds code that the notebook defines, for Python {'.'.join(theirs)}, and this is "
            f"Python {'.'.join(ours)}. Only data passes between versions"
        )
    for name, then in value["versions"].items():
        if name not in libraries.PORTABLE_PICKLES and (now := _version(name)) not in (None, then):
            return (
                f"was made with {name} {then}, and {sys.executable} has {now}. "
                "Install the same version, or load plain data"
            )
    return None


def _version(distribution: str) -> str | None:
    from importlib import metadata

    with suppress(metadata.PackageNotFoundError):
        return metadata.version(distribution)
    return None


@contextmanager
def _importable(packages: set[str], folder: str) -> Iterator[None]:
    """Let the notebook's own modules be imported, and never others of the same names."""
    beside = []
    for name in sorted(packages):
        spec = importlib.machinery.PathFinder.find_spec(name, [folder])
        here = importlib.machinery.PathFinder.find_spec(name)
        ours = getattr(sys.modules.get(name), "__file__", here and here.origin)
        if spec and spec.origin and ours and not os.path.samefile(ours, spec.origin):
            raise ImportError(f"it needs {spec.origin}, and here {name} is {ours}")
        if spec and name not in sys.modules:
            beside.append(name)
    if not beside:
        yield
        return
    sys.path.insert(0, folder)
    try:
        for name in beside:  # A function may import it only when it is called.
            importlib.import_module(name)
        yield
    finally:
        sys.path.remove(folder)
