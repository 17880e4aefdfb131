"""The functions that stored pickles call when they are loaded.

Their names and arguments are part of the store's format.
"""

from __future__ import annotations

import importlib
import io
import itertools
import linecache
import os
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LoadContext:
    """The notebook-specific data that a pickle needs while it is being loaded."""

    namespace: dict[str, Any]
    locations: Sequence[tuple[str, int]]  # The file and first line of each of its functions.
    find_class: Callable[[str], type]
    register_class: Callable[[str, type], None]


REGISTERED = "@registered"  # Among an abstract class's attributes: its virtual subclasses.
_MOST_INTERNED_BYTES = 1 << 18
_active: list[LoadContext] = []


@contextmanager
def loading(context: LoadContext, sources: dict[str, list[str]]) -> Iterator[None]:
    for name, lines in sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    _active.append(context)
    try:
        yield
    finally:
        _active.pop()


class Unpickler(pickle.Unpickler):
    """An unpickler for which a persistent id is "module.name", as for `numpy.nan`."""

    def persistent_load(self, name: str) -> object:
        return attribute(*name.split("."))


def attribute(module: str, name: str) -> object:
    """As `from module import name`."""
    found = importlib.import_module(module)
    if hasattr(found, name):
        return getattr(found, name)
    return importlib.import_module(f"{module}.{name}")


def module(name: str) -> types.ModuleType:
    return sys.modules.get(name) or importlib.import_module(name)


def shell() -> object:
    return attribute("IPython", "get_ipython")()  # type: ignore[operator]


def decimal_context() -> object:
    return module("decimal").getcontext()


def relocate(code: types.CodeType, file: str, shift: int) -> types.CodeType:
    constants = tuple(
        relocate(each, file, shift) if isinstance(each, types.CodeType) else each
        for each in code.co_consts
    )
    first_line = code.co_firstlineno + shift
    return code.replace(co_filename=file, co_firstlineno=first_line, co_consts=constants)


def function(code: types.CodeType, index: int, closure: Any) -> types.FunctionType:
    context = _active[-1]
    file, line = context.locations[index]
    code = relocate(code, file, line - code.co_firstlineno)
    return types.FunctionType(code, context.namespace, None, None, closure)


def cell() -> types.CellType:
    return types.CellType()


def set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def put_items(target: Any, state: tuple[Any, dict[str, object] | None]) -> None:
    """Fill a subclass of `dict` or `list`. With None for attributes, it is its own `__dict__`."""
    items, attributes = state
    base: Any = type(items)
    (base.update if base is dict else base.extend)(target, items)
    if attributes is None:
        object.__setattr__(target, "__dict__", target)
    else:
        put_attributes(target, attributes)


def interned(cls: Any, base: Any, *content: object) -> object:
    """The instance that a subclass of `base` has for this content, unless it would convert it."""
    with suppress(Exception):  # Its `__new__` may take other arguments.
        made = cls.__new__(cls, *content)
        if type(made) is cls and base.__getnewargs__(made) == content:
            return made
    return base.__new__(cls, *content)


def new_instance(cls: Any, *arguments: object) -> object:
    """As pickle makes one, but never of another class."""
    made = cls.__new__(cls, *arguments)
    if type(made) is not cls and arguments:
        raise pickle.UnpicklingError(f"a stored {cls.__name__} loads as another value")
    return made if type(made) is cls else object.__new__(cls)


def outline(value: object) -> object:
    """What to compare an attribute by. It may not pickle, and equal ones may differ in kind."""
    return value if type(value) in (int, str, bytes) else repr(value)


def check_instance(made: Any, expected: tuple[object, dict[str, object]]) -> None:
    """Raise unless it has the stored value's attributes, and its arguments if these are given."""
    arguments, attributes = expected
    is_same = all(outline(getattr(made, name, ...)) == value for name, value in attributes.items())
    with suppress(Exception):  # Arrays do not compare.
        is_same = is_same and (arguments is None or made.__reduce_ex__(5)[1] == arguments)
    if not is_same:
        raise pickle.UnpicklingError(f"a stored {type(made).__name__} loads as another value")


def harden(masked: Any, state: object) -> None:
    masked.__setstate__(state)
    masked.harden_mask()


def fill_instance(target: object, attributes: dict[str, object]) -> None:
    vars(target).update(attributes)


def notebook_class(name: str) -> type:
    return _active[-1].find_class(name)


def new_class(name: str, metaclass: Any, class_name: str, bases: Any, body: dict[str, Any]) -> type:
    """Make an empty class, and register it at once so that its attributes can refer to it."""
    made = types.new_class(class_name, bases, {"metaclass": metaclass}, lambda ns: _fill(ns, body))
    _active[-1].register_class(name, made)
    return made


def _fill(namespace: dict[str, Any], body: dict[str, Any]) -> None:
    for key, value in body.items():  # An enum's namespace must see each assignment.
        namespace[key] = value


def fill_class(made: Any, attributes: dict[str, Any]) -> None:
    for subclass in attributes.pop(REGISTERED, ()):
        made.register(subclass)
    for name, value in attributes.items():
        type.__setattr__(made, name, value)


def array(buffer: Any, dtype: Any, shape: Any, order: Any, writeable: bool) -> object:
    import numpy

    made: Any = numpy.ndarray(shape, dtype, buffer, order=order)
    if isinstance(buffer, bytes | bytearray):
        made = made.copy(order)  # A small array owns its memory again, as the original did.
    if not writeable:
        made.flags.writeable = False
    return made


def view(
    root: Any, cls: type, dtype: Any, shape: Any, offset: int, strides: Any, writeable: bool
) -> object:
    import numpy

    made: Any = numpy.ndarray.__new__(cls, shape, dtype, root, offset, strides)
    if not writeable:
        made.flags.writeable = False
    return made


def apart(pickled: bytes, *buffers: Any) -> object:
    """Load a value that was pickled separately, so that it shares nothing with the rest."""
    unpickler = Unpickler(io.BytesIO(pickled), buffers=buffers)
    value = unpickler.load()
    if len(pickled) < _MOST_INTERNED_BYTES:
        for each in unpickler.memo.copy().values():
            _intern_attribute_names(each)
    return value


def _intern_attribute_names(obj: object) -> None:
    """As they were. Pickle goes by a string's identity, so an equal frame would hash otherwise."""
    if type(obj).__module__.startswith("pandas") and type(obj).__dictoffset__:
        attributes = vars(obj)
        refill(attributes, [(sys.intern(name), value) for name, value in attributes.items()])


def read_only(mapping: Any) -> object:
    return types.MappingProxyType(mapping)


def same(value: object) -> object:
    return value


def amended(values: object, amendments: Sequence[tuple[Any, object, object]]) -> object:
    """Put back what the values' own pickles left out, now that all of them are loaded."""
    for amend, target, argument in amendments:
        amend(target, argument)
    return values


def put_attributes(target: object, attributes: dict[str, object]) -> None:
    """Set attributes without running any of the class's code."""
    for name, value in attributes.items():
        slot = getattr(type(target), name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(target, value)
        else:
            object.__getattribute__(target, "__dict__")[name] = value


def records(
    cls: Any, fields: Sequence[str], pickles: list[bytes], shared: dict[int, object]
) -> list[object]:
    """Instances from batches of columns. `shared` has those that other values hold, by position."""
    # A later cell may have given the class a property, which loading must not run.
    members = [type(vars(base).get(name)) for base in cls.__mro__ for name in fields]
    is_plain = all(m is types.MemberDescriptorType or not hasattr(m, "__set__") for m in members)
    put: Any = object.__setattr__ if is_plain else lambda obj, k, v: put_attributes(obj, {k: v})
    items: list[object] = []
    for columns in map(pickle.loads, pickles):
        batch = list(map(object.__new__, [cls] * len(columns[0])))
        for name, column in zip(fields, columns, strict=True):
            list(map(put, batch, itertools.repeat(sys.intern(name)), column))
        items += batch
    for index, item in shared.items():
        items[index] = item
    return items


def refill(container: Any, items: list[Any]) -> None:
    base: Any = set if isinstance(container, set) else dict  # A subclass may convert them.
    base.clear(container)
    base.update(container, items)


class _Filler(int):
    """A set member that takes the slot with its number, and equals nothing else."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


def lay_out_set(members: set[Any], layout: tuple[int, list[Any], list[int], list[int]]) -> None:
    """Give each item its old slot: fill every used slot, then swap the items in one by one."""
    size, items, slots, vacated = layout
    fillers = {slot: _Filler(slot) for slot in (*slots, *vacated)}
    refill(members, list(fillers.values()))
    if _table_size(members) != size:  # Adding a dict sizes the table for twice its length.
        spare = (slot for slot in range(size) if slot not in fillers)
        while len(fillers) < (count := max(size // 4, 5)):
            slot = next(spare)
            fillers[slot] = _Filler(slot)
        members.clear()
        members.update(dict.fromkeys(list(fillers.values())[:count]), list(fillers.values()))
    for item, slot in zip(items, slots, strict=True):
        members.remove(fillers.pop(slot))
        members.add(item)
    for filler in fillers.values():
        members.remove(filler)


def _table_size(members: set[Any]) -> int:
    return (members.__sizeof__() - set.__basicsize__) // (2 * tuple.__itemsize__) or 8


def tensor_storage(buffer: Any, device: str) -> object:
    torch: Any = module("torch")
    if not len(buffer):
        return torch.UntypedStorage(0, device=device)
    memory = bytearray(buffer) if memoryview(buffer).readonly else buffer
    return torch.frombuffer(memory, dtype=torch.uint8).to(device, copy=True).untyped_storage()


def tensor(
    cls: Any, storage: Any, dtype: Any, layout: Any, requires_grad: bool, made_by: str | None
) -> object:
    torch: Any = module("torch")
    made = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)
    if made_by is None:
        return (
            made.requires_grad_(requires_grad) if cls is torch.Tensor else cls(made, requires_grad)
        )

    class Spent(torch.autograd.Function):
        """A stand-in for a graph that `backward` has already freed."""

        @staticmethod
        def forward(context: Any, _: object) -> object:
            return made

        @staticmethod
        def backward(context: Any, _: object) -> object:
            raise RuntimeError("Trying to backward through the graph a second time")

    Spent._backward_cls.__name__ = made_by
    with torch.enable_grad():
        result = Spent.apply(torch.empty(0, requires_grad=True))
    made = None
    return result


def closed_file(name: str, mode: str, encoding: str | None) -> object:
    with open(os.devnull, mode.replace("x", "w"), encoding=encoding) as file:
        made: Any = file
        (made.buffer if encoding else made).raw.name = name
    return file


def sqlite_connection(
    path: str, read_only: bool, detect_types: int, pragmas: dict[str, int]
) -> object:
    uri = f"{pathlib.Path(path).as_uri()}?mode={'ro' if read_only else 'rw'}"
    connection = module("sqlite3").connect(
        uri, detect_types=detect_types, check_same_thread=False, uri=True
    )
    for name, value in pragmas.items():
        connection.execute(f"pragma {name} = {value}").fetchall()
    return connection


def sqlite_engine(path: str, url: str) -> object:
    sqlalchemy = module("sqlalchemy")
    parsed = sqlalchemy.make_url(url)
    if os.path.abspath(parsed.database) != path:  # It was made in another working folder.
        parsed = parsed.set(database=path)
    return sqlalchemy.create_engine(parsed)


def sqlite_cursor(
    connection: Any, columns: list[str] | None, last_row: int | None, changed: int
) -> object:
    """A cursor's attributes cannot be set, so it runs statements that leave them as they were."""
    cursor = connection.cursor()
    if last_row or changed >= 0:
        connection.execute("attach ':memory:' as strata_scratch")
        connection.execute("create table strata_scratch.t (a)")
        cursor.execute("insert into strata_scratch.t (rowid) values (?)", [last_row or 0])
        if changed >= 0:
            cursor.executemany("update strata_scratch.t set a = 1", [()] * changed)
        connection.commit()
        connection.execute("detach strata_scratch")
    if changed < 0 and last_row is not None:
        names = ", ".join('0 as "{}"'.format(name.replace('"', '""')) for name in columns or ())
        cursor.execute(f"select {names} where 0" if names else "")
    return cursor


def result_of(module_name: str, getter: str) -> Any:
    function: Any = attribute(module_name, getter)
    return function()
