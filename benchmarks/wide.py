"""Time Strata on long notebooks, awkward values, many sessions, and all that it can be asked.

Run from the repository's root: python -m benchmarks.wide
"""

from __future__ import annotations

import argparse
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from functools import partial

from benchmarks.harness import features, report, scale, setups, surface, values
from benchmarks.harness.jupyter import Jupyter
from benchmarks.harness.strata import Strata


def _values(strata: Strata, names: Sequence[str] = tuple(values.ROWS), repeats: int = 3) -> str:
    jupyter = Jupyter()
    jupyter.install()
    return values.measure(strata, jupyter, names, repeats)


PARTS = {
    "cells": scale.long_notebooks,
    "rearranging": scale.rearranging,
    "features": features.measure,
    "setups": setups.measure,
    "values": _values,
    "sessions": scale.many_sessions,
    "routes": surface.routes,
    "commands": surface.commands,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--write", action="store_true", help="update these parts of the docs")
    parser.add_argument("--values", nargs="+", choices=values.ROWS, help="only these of its rows")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each of those rows")
    args = parser.parse_args()
    parts = PARTS | {
        "values": partial(_values, names=args.values or list(values.ROWS), repeats=args.repeats)
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    strata, failed = Strata(), False
    strata.install()
    texts = {"wide": report.machine()}
    for part in ["values"] if args.values else args.parts:
        began = time.monotonic()
        try:
            texts[part] = parts[part](strata)
        except Exception:  # One failure should not cost the other figures.
            traceback.print_exc()
            failed = True
        print(f"{part} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    for section, text in texts.items():
        print(text, end="\n\n")
        if args.write:
            report.publish(section, values.with_other_rows(text) if section == "values" else text)
    return failed


if __name__ == "__main__":
    sys.exit(main())
