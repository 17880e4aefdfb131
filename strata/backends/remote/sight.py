"""What cells saw on a worker: its packages, files and variables, under names of their own.

No such name is ever looked up on this machine, so a worker's trace cannot pass for a local one.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from strata.backends.remote.connection import WorkerConnection
from strata.cache.trace import AFAR, VARIABLE
from strata_kernel.common import disk
from strata_kernel.common.records import Report
from strata_kernel.remote import PACKAGES_VIEW

Sightings = dict[str, str | None]


class Sight:
    def __init__(self, worker: str) -> None:
        self._root = f"{AFAR}{worker}/"
        self.packages = self._root + PACKAGES_VIEW

    def among(self, views: Iterable[str]) -> set[str]:
        return {view for view in views if disk.path_of(view).startswith(self._root)}

    async def look(self, link: WorkerConnection, views: Collection[str], salt: str) -> Sightings:
        marker = self._root + VARIABLE
        variables = [view for view in views if view.startswith(marker)]
        files = [view for view in views if not view.startswith(marker)]
        names = [view.removeprefix(marker) for view in variables]
        found = await link.call("look", [self._as_there(view) for view in files], names, salt)
        return dict(zip([*files, *variables], found, strict=True))

    def translate(self, report: Report, packages: str, given: Collection[str]) -> list[str]:
        """Rename all in a report that is the worker's. Returns the variables still to look at.

        The variables that it was `given` are in the cell's key already.
        """
        read, written = report.get("files_read", {}), report.get("files_written", {})
        report["files_read"] = {self._as_here(view): each for view, each in read.items()}
        report["files_read"][self.packages] = packages
        report["files_written"] = {self._as_here(path): each for path, each in written.items()}
        report["extended"] = [self._as_here(path) for path in report.get("extended", ())]
        report["signatures"] = {}
        names = report.pop("variables_read", ())
        return [self._root + VARIABLE + name for name in names if name not in given]

    def _as_here(self, view: str) -> str:
        path = disk.path_of(view)
        plain = f"./{path}" if path.startswith((VARIABLE, PACKAGES_VIEW)) else path
        return view.removesuffix(path) + self._root + plain

    def _as_there(self, view: str) -> str:
        return view.replace(self._root, "", 1)
