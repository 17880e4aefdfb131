"""Time Strata beside Jupyter, marimo and the reference, on the same work with checked answers.

Run from the repository's root: python -m benchmarks.peers
"""

from __future__ import annotations

import argparse
import json
import signal
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing

from benchmarks.harness import report
from benchmarks.harness.installs import CACHE
from benchmarks.harness.jupyter import Jupyter
from benchmarks.harness.marimo import Marimo
from benchmarks.harness.rows import BEST, ROWS, Row
from benchmarks.harness.strata import Reference, Strata
from benchmarks.harness.system import System

SYSTEMS = {system.name.lower(): system for system in (Strata, Jupyter, Marimo, Reference)}
NAMES = [system.name for system in SYSTEMS.values()]
LATEST = CACHE / "peers.json"
CHART = report.PAGE.parent / "images" / "performance.svg"

Samples = dict[str, list[float] | None]
"""Seconds by system: none if it lacks the feature, and None if it failed."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--repeats", type=int, help="turns per row; the reference takes a third")
    parser.add_argument(
        "--write", action="store_true", help="update the docs with each row's last written run"
    )
    args = parser.parse_args()
    if args.write and set(args.systems) != set(SYSTEMS):
        parser.error("--write needs all the systems")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    systems = [SYSTEMS[name]() for name in args.systems]
    for system in systems:
        system.install()
    versions = ", ".join(f"{system.package} {system.version()}" for system in systems)
    setting = f"{report.machine()} Versions: {versions}."
    results = {}
    for name in args.rows:
        began, row = time.monotonic(), ROWS[name]
        extras = [extra() for extra in row.extras if len(systems) == len(SYSTEMS)]
        for extra in extras:
            extra.install()
        results[name] = measure(row, [*systems, *extras], args.repeats or row.repeats)
        times = ", ".join(f"{system} {_cell(results[name], system)}" for system in results[name])
        print(f"{name}: {times} (took {time.monotonic() - began:.0f} s)", file=sys.stderr)
    if args.write and LATEST.exists():
        results = json.loads(LATEST.read_text()) | results
    text = f"{summary(results)}\n\n{setting}"
    print(text)
    chart = report.chart({ROWS[n].title: m for n in results if (m := medians(results[n]))})
    chart_file = CHART if args.write else CACHE / CHART.name
    chart_file.parent.mkdir(exist_ok=True)
    chart_file.write_text(chart)
    print(f"\nThe chart is in {chart_file}")
    if args.write:
        LATEST.write_text(json.dumps(results))
        report.publish("peers", text)
    return any(None in samples.values() for samples in results.values())


def measure(row: Row, systems: Sequence[System], repeats: int) -> Samples:
    """The systems take turns, each starting a round in its turn, so drift hits all alike."""
    samples: Samples = {system.name: [] for system in systems}
    with ExitStack() as stack:
        turns = {system: stack.enter_context(closing(row.turns(system))) for system in systems}
        for turn in range(repeats):
            first = turn % len(systems)
            for system in (*systems[first:], *systems[:first]):
                sits_out = isinstance(system, Reference) and turn % 3
                if sits_out or (so_far := samples[system.name]) is None:
                    continue
                try:
                    so_far += next(turns[system], [])
                    system.settle()
                except Exception as error:  # One failure should not cost the other figures.
                    print(f"{system.name} failed: {error!r}; see {system.log}", file=sys.stderr)
                    samples[system.name] = None
    return samples


def medians(samples: Samples) -> dict[str, float]:
    return {name: statistics.median(samples[name]) for name in NAMES if samples.get(name)}


def summary(results: Mapping[str, Samples]) -> str:
    rows, notes = [], []
    for name, row in ROWS.items():
        if samples := results.get(name):
            times = [_cell(samples, system) for system in NAMES]
            rows.append([row.title, *times, _against_goals(row, medians(samples))])
            if others := [
                f"{each}, {_cell(samples, each)}" for each in samples if each not in NAMES
            ]:
                notes.append(f"{row.title}, keeping no outputs: {'; '.join(others)}.")
    return "\n\n".join([report.table(["Work", *NAMES, "Strata's speed"], rows), *notes])


def _cell(samples: Samples, system: str) -> str:
    seconds = samples.get(system, [])
    if not seconds:
        return "failed" if seconds is None else "-"
    return report.duration(statistics.median(seconds))


def _against_goals(row: Row, times: dict[str, float]) -> str:
    ours = times.pop(Strata.name, None)
    verdicts = []
    for peer, goal in row.goals.items() if ours and times else ():
        peer = min(times, key=times.__getitem__) if peer == BEST else peer
        if peer in times:
            ratio = round(times[peer] / ours, 2)
            outcome = "" if ratio >= goal else ", **missed**" if ratio >= 1 else ", **slower**"
            verdicts.append(f"{ratio:.2f}x {peer} (goal {goal:g}x{outcome})")
    return "; ".join(verdicts) or "-"


if __name__ == "__main__":
    sys.exit(main())
