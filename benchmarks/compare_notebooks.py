"""Compare Strata with nbclient on any folder of Jupyter notebooks, cell by cell.

    python benchmarks/compare_notebooks.py FOLDER [-k TEXT]... [--answers DIR] [--no-alone]

Each notebook is imported and checked three ways: a cold run, a cached run after a restart, and
each cell rerun alone after a restart. A cell's success, its printed and displayed text, and its
pictures must be nbclient's. Whatever differs between two nbclient runs is ignored, and so are
memory addresses and stderr, which names the cell's file. Both run in this Python, each in a fresh
copy of the folder, so install what the notebooks import first.
"""

from __future__ import annotations

import argparse
import asyncio
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

from strata.environments.environment import own_environment
from strata.interchange.importing import import_notebook
from strata.notebook.document import load_notebook
from strata.scheduler.options import RunnerOptions
from strata.scheduler.runner import Runner
from strata.scheduler.statuses import CellResult

CELL_SECONDS = 300
GOAL = 1.6  # How many times faster than nbclient the cold runs are to be, summed.
ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")
Shown = dict[str, Any]  # What is compared of one cell.


@dataclass
class Report:
    cells: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)


def shown(outputs: Sequence[Mapping[str, Any]]) -> Shown:
    bundles = [output["data"] for output in outputs if "data" in output]
    images = (item for data in bundles for mime, item in data.items() if mime.startswith("image/"))
    printed = "".join(output["text"] for output in outputs if output.get("name") == "stdout")
    return {
        "error": next((output["ename"] for output in outputs if "ename" in output), None),
        "printed": ADDRESS.sub("0x", printed),
        "displayed": [ADDRESS.sub("0x", data.get("text/plain", "")) for data in bundles],
        "pictures": [hashlib.sha256(image.strip().encode()).hexdigest() for image in images],
    }


def fresh_copy(notebook: Path, scratch: Path) -> Path:
    """Always at the same path, which notebooks may print."""
    shutil.rmtree(scratch / "copy", ignore_errors=True)
    return shutil.copytree(notebook.parent, scratch / "copy") / notebook.name


def run_nbclient(notebook: Path, scratch: Path) -> tuple[list[Shown], float]:
    copy = fresh_copy(notebook, scratch)
    document = nbformat.read(copy, as_version=4)
    began = time.perf_counter()
    NotebookClient(
        document, timeout=CELL_SECONDS, kernel_name="python3", allow_errors=True
    ).execute(cwd=copy.parent, env=os.environ | {"PYTHONHASHSEED": "0"}, stderr=subprocess.DEVNULL)
    cells = [cell for cell in document.cells if cell.cell_type == "code" and cell.source.strip()]
    return [shown(cell.outputs) for cell in cells], time.perf_counter() - began


def expectations(notebook: Path, scratch: Path, kept: Path) -> tuple[list[Shown], float]:
    """What two nbclient runs agree on, and the time of the quicker one."""
    key = hashlib.sha256(notebook.read_bytes() + own_environment().fingerprint.encode())
    saved = kept / f"{key.hexdigest()}.json"
    if not saved.exists():
        (first, one), (second, other) = (run_nbclient(notebook, scratch) for _ in range(2))
        pairs = zip(first, second, strict=True)
        agreed = [{part: each for part, each in a.items() if b[part] == each} for a, b in pairs]
        saved.write_text(json.dumps([agreed, min(one, other)]))
    return tuple(json.loads(saved.read_text()))


@asynccontextmanager
async def opened(folder: Path) -> AsyncIterator[Runner]:
    options = RunnerOptions(pool_size=1, imports_on_demand=True, default_timeout=CELL_SECONDS)
    runner = Runner(load_notebook(folder), lambda event: None, options)
    runner.update(environment=own_environment())
    try:
        yield runner
    finally:
        await runner.close()


def differences(way: str, result: CellResult, expected: Shown) -> Iterator[str]:
    if result.outcome == "skipped":
        if not expected.get("error"):
            yield f"{way}: cell {result.cell_id} was skipped below a cell that failed"
        return
    got = shown(result.outputs)
    got["error"] = got["error"] or (result.failure and result.failure.message)
    for part, wanted in expected.items():
        if got[part] != wanted:
            yield f"{way}: cell {result.cell_id}, {part}: {got[part]!r:.300}, not {wanted!r:.300}"
            return


async def run_strata(
    notebook: Path, scratch: Path, answers: list[Shown], report: Report, alone: bool
) -> None:
    copy, folder = fresh_copy(notebook, scratch), scratch / "imported"
    shutil.rmtree(folder, ignore_errors=True)
    import_notebook(copy.read_bytes(), copy.name, folder, origin=copy.parent)
    (folder / "pyproject.toml").unlink()
    code = [c for c in load_notebook(folder).cells if c.language == "python" and c.source.strip()]
    expected = {cell.id: answer for cell, answer in zip(code, answers, strict=True)}
    report.cells = len(expected)
    for way in ("cold", "cached"):
        began = time.perf_counter()
        async with opened(folder) as runner:
            results = await runner.run_all()
        report.seconds[way] = time.perf_counter() - began
        for cell, result in results.items():
            report.differences += differences(way, result, expected[cell])
        ran = [c for c, r in results.items() if r.outcome == "ok" and not r.cache_hit]
        if way == "cached" and ran and not any(r.volatile or r.failure for r in results.values()):
            report.differences.append(f"cached: {', '.join(ran)} ran again")
    if not alone:
        return
    async with opened(folder) as runner:
        for cell, answer in expected.items():
            runner.kernels.restart()
            results = await runner.run(cell, "rerun")
            report.differences += differences("alone", results[cell], answer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", action="append", metavar="TEXT", help="only names that hold this")
    parser.add_argument("--answers", type=Path, metavar="DIR", help="keep nbclient's answers here")
    parser.add_argument("--no-alone", action="store_true", help="do not rerun each cell alone")
    arguments = parser.parse_args()
    notebooks = sorted(arguments.folder.resolve().rglob("*.ipynb"))
    notebooks = [path for path in notebooks if any(k in path.name for k in arguments.k or [""])]
    reports = []
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        kept = arguments.answers or scratch
        kept.mkdir(exist_ok=True)
        for notebook in notebooks:
            report = Report()
            answers, report.seconds["nbclient"] = expectations(notebook, scratch, kept)
            asyncio.run(run_strata(notebook, scratch, answers, report, not arguments.no_alone))
            times = ", ".join(f"{way} {seconds:.1f} s" for way, seconds in report.seconds.items())
            verdict = "DIFFERS" if report.differences else "same"
            print(f"{verdict:8}{notebook.name}: {report.cells} cells; {times}", flush=True)
            print(*(f"    {line}\n" for line in report.differences), sep="", end="", flush=True)
            reports.append(report)
    same = [report for report in reports if not report.differences]
    print(
        f"{len(same)} of {len(reports)} notebooks, {sum(r.cells for r in same)} cells, are the same"
    )
    total = {way: sum(r.seconds[way] for r in reports) for way in ("nbclient", "cold", "cached")}
    for way, seconds in total.items():
        print(f"{way}: {seconds:.1f} s in all")
    if reports:
        print(f"A cold run is {total['nbclient'] / total['cold']:.2f}x as fast (goal {GOAL}x)")
    return int(len(same) < len(reports))


if __name__ == "__main__":
    sys.exit(main())
