"""Notebooks and what happens to them. A file in cases/ or libraries/ has a table for each:

    [append-in-its-own-cell]
    packages = ["numpy"]            # optional: what must be installed
    files."data.txt" = "1 2 3"      # optional
    varies = ["grow"]               # optional: output not compared (timings)
    displays_vary = ["make"]        # optional: only what it prints is compared
    cells.make = "xs = [3, 1]"      # in notebook order
    cells.grow = "xs.append(2)"
    cells.show = "print(xs)"
    steps = [{ run = "show" }, "restart", { run = "*", cached = ["*"] }]

Steps:

    { run = CELL }                           run one cell; "*" is Run All
    { rerun = CELL }                         run one cell, bypassing its cache
        cached = [CELL, ...]                 these must not execute ("*": none may)
        raises = CELL                        the oracle's run first fails at this cell
        anyway = true                        it must run though a cell above failed
        effects = { MARK = COUNT }           so far, an effect happened at most this often. A mark
                                             is a file (its lines) or "SQLITE_FILE:TABLE" (its rows)
        during = { write = PATH, ... }       a write, remove or script step, made while a cell
                                             waits at its line "# gate". No cell has to end ready
    { edit = CELL, to = SOURCE }             replace a source
    { edit = CELL, old = TEXT, new = TEXT }  replace part of it
    { insert = CELL, after = CELL, source = SOURCE }
    { move = CELL, after = CELL }            without "after": to the top
    { delete = CELL }
    { write = PATH, text = TEXT }            a data file or a local module
    { remove = PATH }
    { script = PYTHON }                      another program works in the folder
    "reopen"                                 close the session and open it again
    "restart"                                stop the server and start it again
"""

import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

EVERY_CELL = "*"
RUNS = {"run", "rerun"}
CELL_CHANGES = {"edit", "insert", "move", "delete"}
FILE_CHANGES = {"write", "remove", "script"}
GATE = re.compile(r"# gate$", re.MULTILINE)

_OPTIONS = {
    **{action: {"cached", "raises", "anyway", "effects", "during"} for action in RUNS},
    "edit": {"to", "old", "new"},
    "insert": {"after", "source"},
    "move": {"after"},
    "write": {"text"},
    **{action: set() for action in ("delete", "remove", "script", "reopen", "restart")},
}


@dataclass(frozen=True)
class Step:
    """One thing that the user, or another program, does."""

    action: str
    target: str = ""
    options: dict = field(default_factory=dict)

    @classmethod
    def parse(cls, raw):
        (action, target), *options = [(raw, "")] if isinstance(raw, str) else raw.items()
        assert dict(options).keys() <= _OPTIONS[action], f"unknown step {raw!r}"
        return cls(action, target, dict(options))

    @property
    def during(self):
        """The change to files that is made in the middle of this run, if any."""
        return Step.parse(self.options["during"]) if "during" in self.options else None

    def change_cells(self, sources):
        """The sources, by name and in order, after this step."""
        name, options = self.target, self.options
        assert (name in sources) != (self.action == "insert"), f"cannot {self.action} {name!r}"
        if self.action == "edit":
            if "to" in options:
                return sources | {name: options["to"]}
            assert sources[name].count(options["old"]) == 1, f"{options['old']!r} in {name!r}"
            return sources | {name: sources[name].replace(options["old"], options["new"])}
        cells = [cell for cell in sources.items() if cell[0] != name]
        if self.action != "delete":
            place = [None, *dict(cells)].index(options.get("after"))
            cells.insert(place, (name, options.get("source", sources.get(name))))
        return dict(cells)

    def change_files(self, folder):
        path = folder / self.target
        if self.action == "script":
            subprocess.run([sys.executable, "-c", self.target], cwd=folder, check=True)
        elif self.action == "remove":
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self.options["text"], "utf-8")


@dataclass(frozen=True)
class Scenario:
    """A notebook, its files, and the steps to play on it."""

    name: str
    cells: dict
    steps: list
    packages: list = field(default_factory=list)
    files: dict = field(default_factory=dict)
    varies: list = field(default_factory=list)
    displays_vary: list = field(default_factory=list)

    @property
    def is_about_files(self):
        changes = any(step.action in FILE_CHANGES for step in self.steps)
        return bool(self.files or changes or re.search("file|disk|accumulating|effects", self.name))

    def write_files(self, folder):
        folder.mkdir(exist_ok=True)
        for path, text in self.files.items():
            Step("write", path, {"text": text}).change_files(folder)


def load_scenarios(folder: Path):
    return [
        Scenario(
            f"{file.relative_to(folder).with_suffix('').as_posix()}/{title}",
            **raw | {"steps": list(map(Step.parse, raw["steps"]))},
        )
        for file in sorted(folder.rglob("*.toml"))
        for title, raw in tomllib.loads(file.read_text("utf-8")).items()
    ]
