"""Notebooks that are one file, written as other programs write them."""

from pathlib import Path

import nbformat

PYTHON3 = {"name": "python3", "display_name": "Python 3", "language": "python"}


def write_ipynb(path: Path, cells: dict[str, str], **tags: str) -> Path:
    """Each keyword gives the tag of the cell with that id."""
    made = [
        nbformat.v4.new_code_cell(
            source, id=name, metadata={"tags": [tags[name]]} if name in tags else {}
        )
        for name, source in cells.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": PYTHON3}), path)
    return path
