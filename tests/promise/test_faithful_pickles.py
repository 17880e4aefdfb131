"""The parts of storing a value that rest on the interpreter's or PyTorch's own layout."""

import collections
import random
import sqlite3

import pytest

from strata_kernel.common.blobs import Blobs
from strata_kernel.tracing import faithfulness, object_types
from strata_kernel.tracing.definitions import ClassRegistry
from strata_kernel.tracing.pickling import take_snapshot
from strata_kernel.tracing.snapshot import NotebookScope, load_values


@pytest.fixture
def reload(tmp_path):
    """Store values and load them again. Gives None for values that would be replayed."""

    def reload(**values):
        scope, blobs = NotebookScope({}, ClassRegistry()), Blobs(tmp_path / "blobs")
        snapshot = faithfulness.verified(values, take_snapshot(values, scope), scope)
        if snapshot.doubtful or not snapshot.storable:
            return None
        return load_values(snapshot.save(blobs), blobs, scope, scope.classes.by_name.__getitem__)

    return reload


def test_a_set_keeps_its_order_whatever_its_history(reload):
    draw = random.Random(0)
    for _ in range(100):
        members = {draw.choice([int, str])(draw.randrange(999)) for _ in range(draw.randrange(300))}
        for each in draw.sample(list(members), draw.randrange(len(members) + 1)):
            members.remove(each)
        members = draw.choice([members, set(members), members | {-5}])
        assert list(reload(members=members)["members"]) == list(members)


@pytest.mark.parametrize(
    ("bases", "body", "native"),
    [
        ((), {}, None),
        ((), {"__slots__": ("a", "b")}, None),
        ((), {"__slots__": ("a", "__dict__", "__weakref__")}, None),
        ((dict,), {}, dict),
        ((int,), {}, int),
        ((tuple,), {}, tuple),
        ((collections.deque,), {}, collections.deque),
    ],
)
def test_native_state_is_told_from_attributes(bases, body, native):
    assert object_types.native_base(type("Made", bases, body)) is native


def test_a_cursor_is_reopened_unless_it_has_rows_left(reload, tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db", detect_types=sqlite3.PARSE_COLNAMES)
    connection.execute("create table t (a)")
    cursor = connection.execute("insert into t values (1), (2), (3)")
    assert reload(cursor=cursor) is None  # In a transaction.
    connection.commit()
    copy = reload(cursor=cursor)["cursor"]
    assert (copy.lastrowid, copy.rowcount) == (3, 3)
    assert copy.execute('select 1 as "b [x]"').description[0][0] == "b"
    cursor.execute("select a from t").fetchone()
    assert reload(cursor=cursor) is None
    assert cursor.fetchall() == [(2,), (3,)]
    again = reload(cursor=cursor)["cursor"]
    assert (again.description, again.lastrowid) == (cursor.description, cursor.lastrowid)
    for each in (connection, copy.connection, again.connection):
        each.close()


def test_a_model_goes_on_training_after_a_load(reload):
    torch = pytest.importorskip("torch")

    def step(net, optimizer, scheduler, **_):
        loss = net(torch.ones(2)).pow(2).sum()
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss

    net = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(net.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    values = {"net": net, "optimizer": optimizer, "scheduler": scheduler, "row": net.weight.data[0]}
    loss = step(**values)
    copies = reload(**values, loss=loss)
    assert repr(copies["loss"]) == repr(loss)
    assert step(**copies) == step(**values)
    assert torch.equal(copies["row"], values["row"])
    assert torch.equal(copies["net"].weight.grad, net.weight.grad)
    assert reload(output=net(torch.ones(2))) is None  # `backward` would reach the model.
    tensor = torch.ones(2)
    assert reload(tensor=tensor, array=tensor.numpy()) is None
