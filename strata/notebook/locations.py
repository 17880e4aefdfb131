"""Where a notebook's files and its state are, and checks that a path stays there."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from strata.notebook.errors import NotebookError
from strata_kernel.common.project import is_within

MANIFEST = "notebook.toml"
CELLS = "cells"
RUNTIME = ".strata"
SCRIPT_LANGUAGES = {".py": "python", ".r": "r", ".jl": "julia", ".sh": "bash"}
_FILE_SUFFIXES = (".ipynb", *SCRIPT_LANGUAGES)


def is_single_file(notebook: Path) -> bool:
    """Whether a notebook's path names an .ipynb or a script, and not a folder."""
    return notebook.name.lower().endswith(_FILE_SUFFIXES) and not os.path.isdir(notebook)


def real_notebook_path(path: Path | str) -> Path:
    """Absolute and with no link, except that a linked file stays in its folder, as in Jupyter."""
    folder, name = os.path.split(path)
    if name.lower().endswith(_FILE_SUFFIXES) and os.path.islink(path):
        link, target = Path(os.path.realpath(folder), name), Path(os.path.realpath(path))
        return target if target.is_dir() else link
    return Path(os.path.realpath(path))


def file_behind(notebook: Path, root: Path | None = None) -> Path:
    """The file that holds a notebook which may be a link. It must lie in `root`, if that is set."""
    file = Path(os.path.realpath(notebook)) if os.path.islink(notebook) else notebook
    if root and not file.is_relative_to(root):
        raise NotebookError("this leads outside the permitted folder", notebook)
    return file


def folder_of(notebook: Path) -> Path:
    """The notebook's own folder, or the one that its file is in."""
    return notebook.parent if is_single_file(notebook) else notebook


def state_folder(notebook: Path) -> Path:
    """Where a notebook's results and history go. It may not exist yet."""
    if is_single_file(notebook):
        return notebook.parent / RUNTIME / notebook.name
    return notebook / RUNTIME


def inside(folder: Path, relative: str) -> Path:
    """The real path of `folder / relative`. Raises if `..` or a symlink leads out of `folder`.

    `folder` must itself be a real path.
    """
    real = os.path.realpath(os.path.join(folder, relative))  # pathlib would slow an edit by 10%.
    if not is_within(real, str(folder)):
        raise NotebookError("this path leads outside the notebook's folder", folder / relative)
    return Path(real)


def structural_path(folder: Path, relative: str) -> Path:
    """The real path for writing a user's file: in the notebook, and never in .strata/."""
    real = inside(folder, relative)
    if is_within(str(real), os.path.join(folder, RUNTIME)):
        raise NotebookError(f"this path leads into {RUNTIME}/", folder / relative)
    return real


def runtime_path(notebook: Path, relative: str) -> Path:
    """The real path of `relative` in the state folder. Raises if it leads anywhere else."""
    state = state_folder(notebook)
    real = os.path.realpath(os.path.join(state, relative))
    if not is_within(real, str(state)):
        raise NotebookError(f"this path leads outside {RUNTIME}/", state / relative)
    return Path(real)


def make_runtime_folder(notebook: Path, relative: str = "") -> Path:
    """Make a folder in the state folder, but not for a notebook that was moved or deleted."""
    path = runtime_path(notebook, relative)
    os.stat(notebook)
    (top := folder_of(notebook) / RUNTIME).mkdir(exist_ok=True)
    with suppress(FileExistsError), open(top / ".gitignore", "xb") as file:
        file.write(b"*\n")
    path.mkdir(parents=True, exist_ok=True)
    return path


def delete_notebook(notebook: Path) -> None:
    if not is_single_file(notebook):
        shutil.rmtree(notebook)
        return
    state = runtime_path(notebook, "")
    notebook.unlink()
    with suppress(FileNotFoundError):
        shutil.rmtree(state)
        if os.listdir(state.parent) == [".gitignore"]:
            shutil.rmtree(state.parent)
