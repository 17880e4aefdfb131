"""Mounts, which give a cell of any kind a `Path` variable."""

from __future__ import annotations

import os
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from strata.languages.program import Given, Program
from strata.notebook.document import Cell, Notebook
from strata.notebook.models import MountSpec
from strata_kernel.common.disk import MIRRORS
from strata_kernel.common.records import MountUse, digest

_PROVIDER = "strata_kernel.mounts.access:path_of"
_OPTIONS_THAT_PLACE = ("endpoint_url", "client_kwargs", "account_name", "profile", "project")


class Mount(Struct, frozen=True, eq=False):
    spec: MountSpec
    path: str  # What its variable holds.
    home: str | None  # For a bucket, the folder of its mirror.

    @property
    def use(self) -> MountUse:
        return {
            "name": self.spec.name,
            "path": self.path,
            "index": self.home and os.path.join(self.home, "index.json"),
            "writable": self.spec.mode == "rw",
            "pinned": self.spec.pin is not None,
        }

    def by_path(self) -> Mount:
        """For a cell that only holds a path into it, which may have come from anywhere."""
        return self if self.home else replace(self, spec=self.spec.model_copy(update={"pin": None}))

    def holds(self, path: str) -> bool:
        return (path + os.sep).startswith(self.path.rstrip(os.sep) + os.sep)


def with_mounts(program: Program, cell: Cell, notebook: Notebook, given: Given) -> Program:
    if not (notebook.manifest.mounts or cell.entry.mounts or cell.annotations.mounts):
        return program
    mounts = [_located(spec, notebook, given) for spec in notebook.settings(cell).mounts]
    own = {spec.name for spec in (*cell.entry.mounts, *cell.annotations.mounts)}
    named = own.union(program.analysis.reads)
    places = sorted((m.spec.name, m.path, m.spec.mode, m.spec.pin) for m in mounts)
    return replace(
        program,
        mounts=mounts,
        context={**program.context, "mounts": digest(places)},
        provides={**program.provides, **{mount.spec.name: _PROVIDER for mount in mounts}},
        always_runs=program.always_runs
        or any(mount.spec.mode == "rw" and mount.spec.name in named for mount in mounts),
    )


def _located(spec: MountSpec, notebook: Notebook, given: Given) -> Mount:
    """By its text alone: whether a path exists is for the kernel to find out."""
    scheme, separator, rest = spec.uri.partition("://")
    if not separator or scheme.lower() == "file":
        path = unquote(rest.removeprefix("localhost")) if separator else spec.uri
        path = path if given.confined else os.path.expanduser(path)
        return Mount(spec, os.path.normpath(notebook.path / path), None)
    place = [spec.options.get(key) for key in _OPTIONS_THAT_PLACE]
    home = (
        notebook.path / MIRRORS / f"{spec.name}-{digest(spec.uri, place, spec.mode, spec.pin)[:12]}"
    )
    # The copy goes by the prefix's last part, so that a mounted object keeps its extension.
    last = rest.rstrip("/").rpartition("/")[2]
    name = last if last.strip(".") and last.isprintable() else "files"
    return Mount(spec, str(home / "copy" / name), str(home))
