"""Where on this machine each mount is, or has its copy."""

from __future__ import annotations

import os
from pathlib import Path
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from strata.notebook import locations
from strata.notebook.models import MountSpec
from strata_kernel.common.project import is_within
from strata_kernel.common.records import MountUse, digest

_LOCATION_OPTIONS = ("endpoint_url", "client_kwargs", "account_name", "profile", "project")


class Mount(Struct, frozen=True, eq=False):
    """A mount, resolved to the local path that a cell of any kind gets as a variable."""

    spec: MountSpec
    path: str  # The local path that the mount's variable holds.
    home: str | None  # For a bucket, the folder with its local copy and index. None if local.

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
        """This mount, for a cell that only reads a path inside it. A local pin does not apply."""
        return self if self.home else replace(self, spec=self.spec.model_copy(update={"pin": None}))

    def holds(self, path: str) -> bool:
        return is_within(path, self.path)


def locate_mount(spec: MountSpec, notebook_path: Path, confined: bool) -> Mount:
    """Resolve a mount from its text alone. Whether the path exists is for the kernel to check."""
    scheme, separator, rest = spec.uri.partition("://")
    if not separator or scheme.lower() == "file":
        path = unquote(rest.removeprefix("localhost")) if separator else spec.uri
        path = path if confined else os.path.expanduser(path)
        return Mount(spec, os.path.normpath(locations.folder_of(notebook_path) / path), None)
    location = [spec.options.get(key) for key in _LOCATION_OPTIONS]
    key = digest(spec.uri, location, spec.mode, spec.pin)[:12]
    home = locations.state_folder(notebook_path) / "mounts" / f"{spec.name}-{key}"
    # The copy is named after the URI's last part, so that a mounted object keeps its extension.
    last = rest.rstrip("/").rpartition("/")[2]
    name = last if last.strip(".") and last.isprintable() else "files"
    return Mount(spec, str(home / "copy" / name), str(home))
