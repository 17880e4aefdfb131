"""The R library that a notebook's `renv.lock` describes, and restoring it with renv.

Each lock has a library of its own, so a restore never changes one that a kernel is using.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from strata import system
from strata.environments.environment import SyncError
from strata.environments.sandbox import KERNEL_PACKAGE, R_CONFIG, Sandbox, files_of_program
from strata.notebook import decoding, files, locations, merge_conflicts
from strata.notebook.errors import NotebookError
from strata_kernel.common.disk import signature
from strata_kernel.common.records import digest

LOCK = "renv.lock"
COMMAND = "renv::restore()"
_LIBRARIES = "renv"  # In the state folder.
_STAMP = ".strata-r-version"  # In a library.
_NO_AUTOLOADER = {"RENV_CONFIG_AUTOLOADER_ENABLED": "FALSE"}  # It would hide IRkernel and renv.
_LONGEST_MESSAGE = 2000


class RenvLock(Struct, frozen=True):
    """A parsed `renv.lock`."""

    text: str = ""  # In one layout, whatever the file's.
    hash: str = ""
    r_version: str = ""
    packages: Mapping[str, str] = {}  # Name to version.


class RLibrary(Struct, frozen=True):
    """The library of one lock for one R, which may not have been restored yet."""

    notebook: Path
    lockfile: Path
    lock: RenvLock
    r: tuple[str, ...]  # The command that starts R.
    folder: Path
    is_restored: bool
    lock_problem: str | None = None

    @property
    def refusal(self) -> str | None:
        """Why R cells cannot run."""
        if self.is_restored or self.lock_problem:
            return self.lock_problem
        return f"{self.lockfile.name} has not been restored. A sync does that, or says why not."

    def kernelspec_env(
        self, env: Mapping[str, str], variables: Mapping[str, str]
    ) -> dict[str, str]:
        """A kernelspec's `env`, changed so that R looks here first. Its values are templates."""
        others = env.get("R_LIBS") or ("${R_LIBS}" if variables.get("R_LIBS") else "")
        paths = filter(None, [str(self.folder).replace("$", "$$"), others])
        return {**env, **_NO_AUTOLOADER, "R_LIBS": os.pathsep.join(paths)}

    def stamp(self) -> tuple[str | None, float]:
        """The version of the R that restored it, and when it did."""
        with suppress(OSError, NotebookError, UnicodeError):
            path = locations.inside(locations.folder_of(self.notebook), str(self.folder / _STAMP))
            return files.read_bytes(path, limit=100).decode().strip(), path.stat().st_mtime
        return None, 0.0

    async def restore(
        self,
        variables: Mapping[str, str],
        sandbox: Sandbox | None,
        on_output: Callable[[str, str], None],
    ) -> None:
        """Raises `SyncError`."""
        from strata.environments.uv import UvFailed, UvRunner

        if self.lock_problem:
            raise SyncError(self.lock_problem)
        defaults = {"RENV_PATHS_CELLAR": str(self.lockfile.parent / "renv" / "cellar")}
        ours = _NO_AUTOLOADER | {
            "STRATA_R_LIBRARY": str(self.folder),
            "STRATA_R_STAMP": _STAMP,
            "RENV_CONFIG_CACHE_SYMLINKS": "FALSE",  # Else clearing renv's cache would break it.
        }
        reads = [R_CONFIG, *files_of_program(self.r[0])]
        all_variables = {**defaults, **variables, **ours}
        runner = UvRunner(self.lockfile.parent, Path(), all_variables, sandbox, on_output, reads)
        script = f"--file={KERNEL_PACKAGE / 'restore_renv.R'}"
        try:
            locations.make_runtime_folder(self.notebook)
            await runner.run([*self.r, "--no-echo", "--no-restore", script], stdin=self.lock.text)
        except UvFailed as failure:
            raise SyncError(_reason(failure.message), self.lockfile) from None
        except (OSError, NotebookError) as error:
            raise SyncError(f"it could not be restored: {error}", self.lockfile) from None


def lockfile_of(folder: Path, setting: object) -> Path | None:
    """Where a notebook's lock would be. `setting` is `lockfile` under `[r]`."""
    if setting is False:
        return None
    name = setting if isinstance(setting, str) and setting.isprintable() else ""
    return Path(os.path.normpath(folder / (name or LOCK)))


def find_library(
    notebook: Path, setting: object, argv: Sequence[str], confined: bool
) -> RLibrary | None:
    """None if the notebook has no lock. `argv` is that of the R kernel."""
    folder = locations.folder_of(notebook)
    if (lockfile := lockfile_of(folder, setting)) is None:
        return None
    lock, problem = RenvLock(), None
    try:
        real = locations.inside(folder, str(lockfile)) if confined else lockfile
        raw = files.read_bytes(real, system.NO_FOLLOW if confined else 0)
        lock = _parse(decoding.decode(raw, lockfile), lockfile)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not isinstance(setting, str):
            return None
        problem = f"{lockfile}: {error.strerror}."
    except NotebookError as error:
        problem = f"{error}."
    last = next((n for n, word in enumerate(argv, 1) if os.path.basename(word) == "R"), 0)
    r = tuple(argv[:last]) or ("R",)
    # Packages are built for one R, and an upgrade rewrites its program.
    name = digest(lock.hash, r, signature(shutil.which(r[-1]) or r[-1]))[:16]
    library = locations.state_folder(notebook) / _LIBRARIES / name
    is_restored = not problem and os.path.lexists(library / _STAMP)
    return RLibrary(notebook, lockfile, lock, r, library, is_restored, problem)


@lru_cache(maxsize=8)
def _parse(text: str, path: Path) -> RenvLock:
    if line := merge_conflicts.merge_conflict_line(text):
        raise NotebookError("unresolved merge conflict", path, line)
    try:
        data = json.loads(text)
        packages = {name: str(each["Version"]) for name, each in data["Packages"].items()}
        r_version = str(data.get("R", {}).get("Version", ""))
    except json.JSONDecodeError as error:
        raise NotebookError(f"invalid JSON: {error.msg}", path, error.lineno) from None
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise NotebookError("it must have Packages, each with a Version", path) from None
    canonical = json.dumps(data, sort_keys=True)
    # The order of `data` is kept for renv, which tries repositories in it.
    return RenvLock(json.dumps(data, indent=2), digest(canonical), r_version, packages)


def _reason(stderr: str) -> str:
    """R's error, without the warnings before it and the calls after it."""
    found = re.search(
        r"^Error.*?(?=^(?:Traceback|Calls:|Execution halted)|\Z)", stderr, re.M | re.S
    )
    return (found[0] if found else stderr).strip()[-_LONGEST_MESSAGE:] or "R ended with an error."
