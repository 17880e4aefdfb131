"""Which files a notebook's results depend on, for those who watch them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from strata.cache.dependencies import decode_resource
from strata.cache.file_states import NOT_VISIBLE, FileStateCache, FileUse
from strata.cache.trace import Trace
from strata.scheduler.file_checker import FileChecker
from strata.scheduler.loads import ValueSource

_FEW_FILES = 20


class UsedFiles:
    """The files that cells used in their last runs, and whether they have changed since."""

    def __init__(
        self, files: FileStateCache, checker: FileChecker, others: ValueSource | None
    ) -> None:
        self._files, self._file_checker, self._others = files, checker, others

    def uses(self) -> list[FileUse]:
        """The files, folders and local modules that each cell's last run used."""
        traces = (
            each for each in self._file_checker.last_runs() if each.files_read or each.files_written
        )
        uses: list[FileUse] = []
        for trace in traces:
            uses += self._files.uses(trace)
            uses += self._uses_by_loading(trace)
        return uses

    def fingerprint_now(self, use: FileUse) -> str | None:
        """As of the last `Runner.update()`."""
        return self._files.fingerprint(use.file)

    def have_changed(self, files: Mapping[str, str | None]) -> bool:
        """Whether encoded paths have other fingerprints. For many, as of the last update."""
        look = self._files.read if len(files) <= _FEW_FILES else self._files.fingerprint
        return any(look(decode_resource(f)) not in (then, NOT_VISIBLE) for f, then in files.items())

    def _uses_by_loading(self, trace: Trace) -> Iterable[FileUse]:
        for wanted, then in trace.loads.items():
            for path, is_deep in self._others.paths(wanted) if self._others else ():
                yield FileUse(trace.cell, path, is_deep, False, wanted, then, 0.0)
