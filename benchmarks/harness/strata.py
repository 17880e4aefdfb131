"""Strata and the reference, which share a file format, a protocol and a command line."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from benchmarks.harness.installs import CHECKOUT, LIBRARIES, PYTHON, install, uv
from benchmarks.harness.system import HOST, Cells, Failed, System, answer_in

BASE = "/v1/notebooks"


def write_notebook(folder: Path, cells: Cells) -> None:
    """Write cells and a manifest, and remove all results. An environment stays."""
    for name in ("cells", ".strata"):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / "cells").mkdir(parents=True)
    lines = [f'notebook_id = "{uuid.uuid4()}"', 'name = "work"']
    lines += [f"{key} = 2020-01-01T00:00:00Z" for key in ("created_at", "updated_at")]
    for position, (cell, source) in enumerate(cells.items(), start=1):
        (folder / "cells" / f"{cell}.py").write_text(source)
        lines += ["", "[[cells]]", f'id = "{cell}"', f'file = "{cell}.py"', f"order = {position}00"]
    (folder / "notebook.toml").write_text("\n".join(lines) + "\n")


class Strata(System):
    name = "Strata"
    package = "strata-jupyter"
    follows_saves = keeps_results = reloads_modules = True
    editors = ".cell-source .cm-content"

    def install(self) -> None:
        options = ["--constraint=constraints.txt", f"--reinstall-package={self.package}"]
        self.bin = install("strata", [*options, str(CHECKOUT), "ipywidgets"], again=True)
        self._make_project()

    def _make_project(self) -> None:
        """The notebook has its own environment, as `strata new` makes it."""
        stamp, wanted = self.root / "installed", "\n".join([PYTHON, *LIBRARIES])
        if stamp.exists() and stamp.read_text() == wanted:
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        self.call("strata", "new", "work", "--parent", self.root, "--python", PYTHON, "--no-env")
        uv("add", "--compile-bytecode", *LIBRARIES, cwd=self.folder)
        self.write({"first": "import matplotlib.pyplot"})  # Which lists the fonts, once.
        self.run_headless()
        stamp.write_text(wanted)

    def write(self, cells: Cells) -> None:
        self.cells = dict(cells)
        write_notebook(self.folder, cells)

    def write_as(self, kind: str, cells: Cells) -> Path:
        """Write a "folder", an ".ipynb" or a "script", and return its path."""
        self.write(cells if kind == "folder" else {})
        self.cells = dict(cells)
        if kind == "folder":
            return self.folder
        if kind == "script":
            path, text = self.folder / "work.py", "\n".join(f"# %%\n{s}\n" for s in cells.values())
        else:
            blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
            listed = [blank | {"id": cell, "source": source} for cell, source in cells.items()]
            document = {"cells": listed, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
            path, text = self.folder / "work.ipynb", json.dumps(document, indent=1)
        path.write_text(text)
        return path

    def environment(self) -> dict[str, str]:
        port = {"STRATA_PORT": str(self.port)} if hasattr(self, "port") else {}
        return super().environment() | {"STRATA_HOST": HOST, **port}

    def server_command(self) -> list[object]:
        return [self.bin / "strata-notebook", "--notebook-dir", self.root]

    def page_url(self) -> str:
        return f"http://{HOST}:{self.port}/#/notebook?path={quote(str(self.folder))}"

    def open(self, folder: Path | None = None) -> None:
        opened = self.request("POST", f"{BASE}/open", {"path": str(folder or self.folder)})
        self.session = json.loads(opened)["session_id"]
        self.connect(f"{BASE}/ws/{self.session}")

    def send(self, kind: str, **payload: Any) -> None:
        frame = {"type": kind, "seq": 1, "ts": "2020-01-01T00:00:00Z", "payload": payload}
        self.socket.send(json.dumps(frame))

    def await_frame(self, kind: str) -> dict[str, Any]:
        """The payload of the next such frame. Others are not parsed, as some have megabytes."""
        while not (frame := self._read()).startswith(f'{{"type":"{kind}"'):
            if frame.startswith(('{"type":"error"', '{"type":"cell_error"')):
                raise Failed(frame[:1000])
        return json.loads(frame)["payload"]

    def cell_ids(self) -> list[str]:
        listing = json.loads(self.request("GET", f"{BASE}/{self.session}/cells"))
        return [cell["id"] for cell in listing["cells"]]

    def edit(self, cell: str, source: str) -> None:
        super().edit(cell, source)
        self.send("cell_source_update", cell_id=cell, source=source)

    def run(self, cells: Sequence[str]) -> str | None:
        kind = "notebook_run_all" if len(cells) == len(self.cells) else "cell_execute"
        last, output = cells[-1], None
        self.send(kind, cell_id=last)
        while True:
            frame = self.receive()
            match frame["type"], frame["payload"]:
                case "cascade_prompt", {"plan_id": plan}:
                    self.send("cell_execute_cascade", cell_id=last, plan_id=plan)
                case "error", {"code": "notebook_busy"}:
                    self.send(kind, cell_id=last)
                case "error" | "cell_error", payload:
                    raise Failed(payload["error"])
                case "cell_output", payload if payload["cell_id"] == last:
                    output = f"{payload['stdout']} {payload.get('displays')}"
                case "cell_status", {"status": "ready", "cell_id": cell} if output and cell == last:
                    return answer_in(output)

    def save(self, cell: str, source: str) -> None:
        (self.folder / "cells" / f"{cell}.py").write_text(source)

    def run_headless(self) -> str | None:
        return answer_in(self.call("strata", "run", self.folder, "--format", "json"))


class Reference(Strata):
    name = "Reference"
    package = "strata-notebook"
    follows_saves = reloads_modules = False

    def install(self) -> None:
        self.bin = install("reference", ["strata-notebook==0.11.0"])
        self._make_project()
