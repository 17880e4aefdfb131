"""Notebook folders written by hand, byte for byte."""

from pathlib import Path


def write_folder(path: Path, cells: dict[str, str], top: str = "", entries: dict | None = None):
    """`top` is TOML for above the cells, and `entries` more TOML for some cells' tables."""
    (path / "cells").mkdir(parents=True)
    manifest = f'notebook_id = "test"\nupdated_at = 2020-01-01T00:00:00Z\n{top}'
    for number, (cell_id, source) in enumerate(cells.items(), 1):
        (path / "cells" / f"{cell_id}.py").write_bytes(source.encode())
        manifest += f'\n[[cells]]\nid = "{cell_id}"\nfile = "{cell_id}.py"\norder = {number}00\n'
        manifest += (entries or {}).get(cell_id, "")
    (path / "notebook.toml").write_bytes(manifest.encode())
    return path


def contents(path: Path) -> dict[str, bytes]:
    """Every file under `path`, to show that something changed nothing."""
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}
