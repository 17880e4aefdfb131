"""Notebooks that are one file, written as other programs write them."""

from pathlib import Path

import jupytext
import nbformat

FORMATS = ("folder", "ipynb", "script")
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


def write_script(path: Path, cells: dict[str, str]) -> Path:
    """As jupytext writes it, so the cells have no ids."""
    made = [nbformat.v4.new_code_cell(source) for source in cells.values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    document = nbformat.v4.new_notebook(cells=made, metadata={"kernelspec": PYTHON3})
    jupytext.write(document, path, fmt="py:percent")
    return path


def add_saved_output(path: Path, index: int = 0, text: str = "from Jupyter\n") -> Path:
    document = nbformat.read(path, 4)
    document.cells[index].outputs = [nbformat.v4.new_output("stream", text=text)]
    document.cells[index].execution_count = 7
    nbformat.write(document, path)
    return path
