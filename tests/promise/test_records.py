"""Long lists of small instances, and the reads of large values that need no second hash."""

import dataclasses
import io
import mmap
import random
import weakref

import numpy as np
import pytest

from strata.analysis.analyser import analyse
from strata_kernel.tracing import read_only, records, restore
from strata_kernel.tracing.cell import RunningCell
from strata_kernel.tracing.definitions import ClassRegistry
from strata_kernel.tracing.live_values import AliasGroup, LiveValue
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.snapshot import NotebookScope

SCOPE = NotebookScope({}, ClassRegistry())


@dataclasses.dataclass(order=True, unsafe_hash=True)
class Point:
    x: int
    name: str = ""

    @property
    def double(self):
        return 2 * self.x

    def get(self):
        return self.x


class Slotted:
    __slots__ = ("pop", "x")

    def __init__(self, x, pop=""):
        self.x, self.pop = x, pop

    def __repr__(self):
        return f"Slotted({self.x})"


class Counting(Point):
    def __bool__(self):
        self.x += 1
        return True


class Displayed(Point):
    def _repr_html_(self):
        self.x += 1


class Stream(Point):
    def write(self, text):
        self.name += text


@pytest.fixture(autouse=True)
def short_lists_count(monkeypatch):
    monkeypatch.setattr(records, "_FEWEST", 2)
    monkeypatch.setattr(records, "_BATCH", 3)


def loaded(snapshot):
    return restore.Unpickler(io.BytesIO(b"".join(snapshot.chunks))).load()


def state(item):
    return type(item), [
        (name, repr(getattr(item, name, "absent")))
        for name in (vars(item) if hasattr(item, "__dict__") else getattr(item, "__slots__", ()))
    ]


def reorder(items, at):
    x = items[at].x
    del items[at].x
    items[at].x = x if hasattr(items[at], "__dict__") else 0


CHANGES = {
    "value": lambda items, at: setattr(items[at], "x", -1),
    "type of value": lambda items, at: setattr(items[at], "x", float(items[at].x)),
    "mutable value": lambda items, at: setattr(items[at], "x", [1]),
    "deleted": lambda items, at: delattr(items[at], "x"),
    "reordered": reorder,
    "other item": lambda items, at: items.__setitem__(at, None),
    "repeated": lambda items, at: items.append(items[at]),
}


@pytest.mark.parametrize("cls", [Point, Slotted])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_any_instance_is_seen_and_stored(cls, change):
    for at in range(8):
        items = [cls(number + 1) for number in range(8)]
        before = take_snapshot({"items": items}, SCOPE)
        assert before.record_type
        assert list(map(state, loaded(before)["items"])) == list(map(state, items))
        CHANGES[change](items, at)
        after = take_snapshot({"items": items}, SCOPE)
        copy = loaded(after)["items"]
        assert after.digest != before.digest
        assert list(map(state, copy)) == list(map(state, items))
        assert (copy[-1] is copy[at]) == (items[-1] is items[at])


@pytest.mark.parametrize("seed", range(10))
def test_instances_that_other_values_hold_stay_shared(seed):
    items = [Point(number) for number in range(10)]
    alone = take_snapshot({"items": items}, SCOPE).digest
    places = random.Random(seed).sample(range(10), 3)
    few, weak = [items[at] for at in places[1:]], weakref.ref(items[places[0]])
    snapshot = take_snapshot({"items": items}, SCOPE)
    assert snapshot.digest == alone
    assert snapshot.mutables.keys() >= {id(items), id(weak()), *map(id, few)}
    both = loaded(take_snapshot({"items": items, "few": few}, SCOPE))
    assert [id(both["items"][at]) for at in places[1:]] == list(map(id, both["few"]))


def unchanged(source):
    """The names of the inputs that need no second hash after this source."""
    available = {
        "points": lambda: [Point(1), Point(2)],
        "slotted": lambda: [Slotted(1), Slotted(2)],
        "counting": lambda: [Counting(1), Counting(2)],
        "displayed": lambda: [Displayed(1), Displayed(2)],
        "streams": lambda: [Stream(1), Stream(2)],
        "big": lambda: np.zeros((2, 300_000)),
        "other": lambda: np.zeros(300_000),
        "shared": lambda: np.frombuffer(mmap.mmap(-1, 8_000_000)),
        "helper": lambda: len,
        "np": lambda: np,
    }
    analysis = analyse(source).facts
    hints = {"looks_at": list(analysis.looks_at), "takes": list(analysis.takes)}
    cell = RunningCell({"blobs": "", "hints": hints})
    for name in available.keys() & analysis.reads.keys():
        cell.before[name] = value = available[name]()
        cell.read[name] = live = LiveValue(AliasGroup(name, {name: name}), {name: value})
        live.refresh_fingerprint(SCOPE)
    exec(source, namespace := cell.before | {"__name__": "__main__"})
    written = {name: namespace[name] for name in analysis.binds}
    return {name for live in read_only.unchanged_inputs(cell, written) for name in live.values}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("total = sum(p.x for p in points)", {"points"}),
        ("text = str(max(points)) + str(len(set(points)))", {"points"}),
        ("text = repr(slotted[0]) + str(slotted[1].x)", {"slotted"}),
        ("top = big.max() + big.sum(axis=0)[3] + big.shape[0]", {"big"}),
        ("twice = big * 2", {"big"}),
        ("top = np.max(big) + np.sum(big, axis=0)[3]", {"big"}),
        ("def x_of(p):\n    return p.x\ntop = max(map(x_of, points))", {"points"}),
    ],
)
def test_a_plain_read_needs_no_hash(source, expected):
    assert unchanged(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "n = points[0].double",
        "n = points[0].get()",
        "n = slotted.pop().x",
        "text = '{0.double}'.format(points[0])",
        "first = points[0]",
        "n = helper(points)",
        "n = bool(counting[0])",
        "displayed[0]",
        "print(1, file=streams[0])",
        "big.max(0, other);",
        "big.max(0, out=other);",
        "big.max(*[0, other]);",
        "n = len(list(map(big.max, [0], [other])))",
        "big.sort()",
        "np.max(big, 0, other);",
        "np.sum(big, axis=0, out=other);",
        "np.negative(big, big);",
        "np.random.shuffle(big)",
        "n = np.any(counting)",
        "def clear(p):\n    p.x = 0\nclear(points[0])",
        "def twice(p):\n    return p.double\nn = twice(points[0])",
        "def first(held=points):\n    return held[0]",
        "def first(held: points):\n    return 1",
        "def keep(p):\n    return lambda: p\nget = keep(points[0])",
        "row = big[0]",
        "same = big",
        "total = shared.sum()",
    ],
)
def test_any_other_read_is_hashed(source):
    assert unchanged(source) == set()
