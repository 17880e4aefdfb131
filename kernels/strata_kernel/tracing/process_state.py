"""Arranges and observes all the probes together."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from strata_kernel.tracing.probe_table import all_probes
from strata_kernel.tracing.probes import CellUsage, StateProbe


class ProcessState:
    """All the probes, each of which starts when its library is imported."""

    def __init__(self) -> None:
        self._waiting = all_probes()
        self._active: list[StateProbe] = []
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

    def changed(self) -> list[StateProbe]:
        return [probe for probe in self._active if probe.changed()]

    def noticed(self, usage: CellUsage) -> list[str]:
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

    def _apply(self, probe: StateProbe) -> None:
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
