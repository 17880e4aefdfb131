"""Values of very many objects, which are hashed and stored without pickle's memo."""

import copy
import pickle
import random

import pytest

from strata.environments.environment import installed_pythons
from strata.environments.jobs import EnvironmentJobs
from strata_kernel.tracing import trees
from tests.support.packages import query, write_project

ROWS = "rows = [{{'id': i, 'name': f'n{{i}}', 'more': {}}} for i in range(80_000)]"


@pytest.mark.parametrize("more", ["(1, 2)", "range(i)"], ids=["tree", "other types"])
def test_taking_from_a_large_value_neither_changes_it_nor_joins_it(drive, more):
    take = "names = sorted(row['name'] for row in rows)\nbest = rows[5].get('more')\nnew = [[]]"
    notebook = drive({"make": ROWS.format(more), "take": take, "show": "print(len(rows))"})
    assert notebook.run()["take"].mutated == []
    notebook.edit("take", take + "\nnew.append(1)")
    assert notebook.statuses() == "ready idle ready"


def test_an_objects_own_dict_in_a_large_value_on_python_3_13(drive):
    """Its first releases hide from the collector what such a dict holds."""
    if "3.13" not in installed_pythons():
        pytest.skip("Python 3.13 is not installed")
    rows = "[[str(i)] for i in range(110_000)]"
    make = f"import config\nreport = [vars(config.options), {rows}]"
    notebook = drive({"make": make, "show": "print(report[0])"})
    config = "class Options: pass\noptions = Options()\noptions.span = range(3)"
    (notebook.path / "config.py").write_text(config)
    write_project(notebook.path, python="==3.13.*")
    notebook.runner.update(
        environment=notebook.loop.run(EnvironmentJobs(query(notebook.path)).sync())
    )
    notebook.run()
    assert notebook.shown("show") == "{'span': range(0, 3)}"


def tree(rng, depth=0):
    kind = rng.choice([list, dict, tuple, None] if depth < 4 else [None])
    if kind is None:
        return rng.choice([None, True, 1, 1.0, "1", b"1", "é\ud800", ()])
    items = [tree(rng, depth + 1) for _ in range(rng.randint(0, 4))]
    return {f"k{i}": item for i, item in enumerate(items)} if kind is dict else kind(items)


def parts(value):
    """Each container, as often as it occurs."""
    if isinstance(value, list | dict | tuple):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts(item)


def mutable_ids(value):
    return [id(part) for part in parts(value) if not isinstance(part, tuple)]


@pytest.mark.parametrize("seed", range(60))
def test_random_trees(seed, monkeypatch):
    monkeypatch.setattr(trees, "_FEWEST_OBJECTS", 0)
    monkeypatch.setattr(trees, "_BATCH", 3)
    rng = random.Random(seed)
    value = [tree(rng) for _ in range(6)]
    alone, held = trees.hash_tree(value)
    assert list(held) == [id(value)]
    assert repr(pickle.loads(b"".join(trees.pickled({"v": value})))["v"]) == repr(value)

    del held
    taken = rng.choice(list(parts(value))[1:])
    same, held = trees.hash_tree(value)
    assert same == alone == trees.hash_tree(copy.deepcopy(value))[0]
    assert held.keys().isdisjoint(mutable_ids(taken)) == (not mutable_ids(taken))

    value.append(taken)
    if mutable_ids(taken):
        with pytest.raises(trees.NotATreeError):
            trees.hash_tree(value)
