"""A stale cell names the edit or change that started it."""

import pytest

from strata.scheduler.statuses import CellChanged

LOAD = "# @name Load\nraw = open('train.csv').read()"
CELLS = {
    "load": LOAD,
    "clean": "# @name Clean up\nrows = raw.split()",
    "split": "part = rows[:5]",
    "fit": "model = len(part)",
    "show": "print(model)",
}
FAR = "Through 3 cells, from cell “Clean up” to cell fit, "
FAR += "that may change model, which this cell uses."


@pytest.fixture
def notebook(drive):
    notebook = drive(CELLS)
    (notebook.path / "train.csv").write_text("1")
    notebook.run()
    return notebook


def told(notebook, cell_id):
    """The causes that clients last heard of, which must be the current ones."""
    notebook.runner.update()
    events = [e for e in notebook.events if isinstance(e, CellChanged) and e.cell_id == cell_id]
    assert events[-1].causes == notebook.runner.state(cell_id).causes
    return [(cause.cell_id, cause.message) for cause in events[-1].causes]


def test_an_edit_is_named_all_the_way_down_even_after_it_has_run(notebook):
    notebook.edit("load", LOAD + " + ' 2'")
    assert told(notebook, "clean") == [
        ("load", "Cell Load was edited. That may change raw, which this cell uses.")
    ]
    assert told(notebook, "show") == [("load", f"Cell Load was edited. {FAR}")]
    assert notebook.runner.state("show").causes[0].reason == "upstream"
    notebook.run("clean")
    way = "Through cell “Clean up”, that changed rows, which this cell uses."
    assert told(notebook, "split") == [("load", f"Cell Load was edited. {way}")]
    assert told(notebook, "show") == [("load", f"Cell Load was edited. {FAR}")]
    notebook.restart()
    assert told(notebook, "show")[0][1].startswith("Cell “Clean up” has changed rows. Through")


def test_the_cells_below_follow_a_new_cause_and_a_new_name(notebook):
    (notebook.path / "train.csv").write_text("1 2")
    assert told(notebook, "show") == [("load", f"train.csv changed, which cell Load reads. {FAR}")]
    notebook.edit("load", LOAD.replace("Load", "Read"))
    assert told(notebook, "show") == [("load", f"train.csv changed, which cell Read reads. {FAR}")]
    notebook.edit("load", LOAD + " + 1")
    assert told(notebook, "show") == [("load", f"Cell Load was edited. {FAR}")]
    notebook.run()
    assert told(notebook, "show") == [("load", f"Cell Load failed. {FAR}")]


def test_two_edits_are_both_named_once(drive):
    cells = {"a": "x = 1", "b": "y = 1", "c": "z = x + y", "d": "print(x, z)"}
    notebook = drive(cells)
    notebook.run()
    notebook.edit("a", "x = 2")
    notebook.edit("b", "y = 2")
    assert sorted(told(notebook, "d")) == [
        ("a", "Cell a was edited. That may change x, which this cell uses."),
        ("b", "Cell b was edited. Through cell c, that may change z, which this cell uses."),
    ]


def test_further_edits_of_one_cell_tell_the_cells_below_nothing(notebook):
    notebook.edit("load", LOAD + " + '2'")
    notebook.events.clear()
    notebook.edit("load", LOAD + " + '23'")
    assert {event.cell_id for event in notebook.events} <= {"load"}


def test_a_reader_of_source_text_names_the_text(drive):
    notebook = drive({"f": "def f():\n    pass", "show": "import inspect\ninspect.getsource(f)"})
    notebook.run()
    notebook.edit("f", "def f():\n    pass  # Not yet.")
    assert told(notebook, "show") == [(None, "The text of cells/f.py changed.")]
