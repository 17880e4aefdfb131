"""Takes snapshots, with a pickler that notes what it meets."""

from __future__ import annotations

import gc
import io
import math
import os
import pickle
import sys
import time
import types
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import cloudpickle

from strata_kernel.common.blobs import hash_bytes
from strata_kernel.common.code import code_facts
from strata_kernel.common.records import CLASS, TraitName, digest
from strata_kernel.tracing import arrays, definitions, kinds, logs, restore, trees
from strata_kernel.tracing.snapshot import GaveUpError, ImportedName, NotebookScope, Snapshot

_MOST_OPAQUE_OBJECTS = 2000  # Past this, a live object leads into a library's machinery.


class _UnstorableError(Exception):
    pass


def take(
    values: Mapping[str, object],
    scope: NotebookScope,
    seconds: float = math.inf,
    viewed: Collection[int] = (),
) -> Snapshot:
    """Snapshot values by name. `viewed` holds the ids of frames' memory that arrays also view."""
    if all(type(value) in kinds.ATOMS for value in values.values()):
        return _sealed(Snapshot(chunks=[pickle.dumps(dict(values), 5)]))
    if len(values) == 1:
        with suppress(trees.NotATreeError):
            return Snapshot.of_tree(values)
    deadline = time.thread_time() + seconds
    for pickler_class in (_Pickler, _Explorer):
        snapshot = Snapshot(deadline=deadline, storable=pickler_class is _Pickler)
        snapshot.plain = snapshot.storable
        snapshot.pickler = pickler = pickler_class(snapshot, snapshot, scope)
        pickler.owned = {name for name in values if name.startswith(CLASS)}
        pickler.viewed = set(viewed)
        snapshot.apparatus = [whole := dict(values), *gc.get_referents(pickler)]
        try:
            pickler.dump(whole)
            return _sealed(snapshot)
        except GaveUpError:
            break
        except Exception:  # Whatever a `__reduce__` raises means the same: explore it instead.
            snapshot.release()
    snapshot.storable = snapshot.complete = snapshot.plain = False
    snapshot.traits |= {"mutable", "hidden"}
    snapshot.release()
    return snapshot


def _sealed(snapshot: Snapshot) -> Snapshot:
    snapshot.pickle_hash = hash_bytes(*snapshot.chunks)
    snapshot.buffer_hashes = [hash_bytes(buffer) for buffer in snapshot.buffers]
    snapshot.digest = digest(snapshot.pickle_hash, snapshot.buffer_hashes)
    return snapshot


class _Pickler(cloudpickle.Pickler):
    """Pickles faithfully or not at all, and notes what it meets on the way."""

    def __init__(
        self, file: Any, snapshot: Snapshot, scope: NotebookScope, buffers: Any = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers or snapshot.keep_in_band)
        self.snapshot, self.scope = snapshot, scope
        self.owned: set[str] = set()
        self.viewed: set[int] = set()
        self.keeps_views = True
        self.root: object = None
        self._plain: set[type] = set()

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind in self._plain or thing is self.root:
            return NotImplemented
        self.snapshot.plain = False  # Pickle does not ask about those.
        if isinstance(thing, type) and issubclass(kind, type):
            return self._class(thing)
        if kind is types.FunctionType:
            return self._function(thing)
        if kind is types.CellType:
            return definitions.reduce_cell(thing)
        if kind is ImportedName:
            return self._refer(thing, thing.module, restore.attribute, thing.module, thing.name)
        if issubclass(kind, types.ModuleType):
            name = thing.__name__
            if sys.modules.get(name) is not thing:
                return self.refuse(thing)
            if name == "__main__":
                self.snapshot.traits.add("dynamic")
            return self._refer(thing, name, restore.module, name)
        return self._instance(thing, kind)

    def refuse(self, thing: object) -> Any:
        raise _UnstorableError

    def _refer(self, thing: object, module: str, load: Any, *arguments: str) -> Any:
        self.snapshot.packages.add(module.partition(".")[0])
        self.snapshot.by_reference.add(id(thing))
        return load, arguments

    def _class(self, kind: type) -> Any:
        package = kinds.package_of(kind)
        is_dataclass_by_call = package == "types" and not hasattr(types, kind.__name__)
        if package != "__main__" and not is_dataclass_by_call:
            self.snapshot.packages.add(package)
            return super().reducer_override(kind)
        name = self.scope.classes.name_of(kind)
        self.snapshot.traits.add("code")
        if name not in self.owned:
            self.snapshot.needs.add(name)
            return restore.notebook_class, (name,)
        # Pickle and `typing` look a class up in `__main__` by its own name.
        self.snapshot.needs.add(kind.__qualname__.partition(".")[0])
        if not definitions.can_rebuild(kind):
            return self.refuse(kind)
        return definitions.reduce_class(kind, name)

    def _function(self, function: types.FunctionType) -> Any:
        snapshot = self.snapshot
        if function.__globals__ is not self.scope.namespace:
            snapshot.packages.add(kinds.package_of(function))
            reduced = super().reducer_override(function)
            if reduced is NotImplemented:
                snapshot.by_reference.add(id(function))
            return reduced
        self.note_code(function.__code__)
        snapshot.places.append((function.__code__.co_filename, function.__code__.co_firstlineno))
        return definitions.reduce_function(function, len(snapshot.places) - 1)

    def note_code(self, code: types.CodeType) -> None:
        facts, snapshot = code_facts(code), self.snapshot
        snapshot.needs |= facts.reads
        snapshot.assigns |= facts.assigns
        snapshot.effects |= facts.effects
        snapshot.paths |= facts.paths
        snapshot.packages.update(name.partition(".")[0] for name in facts.imports)
        flags: dict[TraitName, bool] = {
            "code": True,
            "dynamic": facts.dynamic,
            "volatile": facts.volatile,
            "random": facts.random,
            "mutator": facts.mutator,
        }
        snapshot.traits |= facts.outward
        snapshot.traits.update(trait for trait, holds in flags.items() if holds)

    def _instance(self, thing: Any, kind: type) -> Any:
        snapshot, names = self.snapshot, kinds.ancestry(kind)
        if kind is types.BuiltinFunctionType:
            snapshot.packages.add(kinds.package_of(thing))
            return NotImplemented
        if kinds.misleads_pickle(kind) or logs.is_buffer(thing):
            for stream in ("stdout", "stderr", "stdin"):
                if thing is getattr(sys, stream):
                    return self._refer(thing, "sys", restore.attribute, "sys", stream)
            return self.refuse(thing)
        if kind is types.MappingProxyType:  # Cloudpickle would give it a copy to look at.
            return restore.read_only, tuple(gc.get_referents(thing))
        if issubclass(kind, BaseException):
            snapshot.packages.add(kinds.package_of(kind))
            return _reduce_exception(thing)
        if "numpy.ndarray" in names:
            return self._array(thing)
        if "pandas.Index" in names or arrays.is_copy_on_write(thing):
            return self._frame(thing)
        if "IPython.InteractiveShell" in names:
            return self._refer(thing, "IPython", restore.shell)
        if "decimal.Context" in names and thing is restore.decimal_context():
            return self._refer(thing, "decimal", restore.decimal_context)
        if "IPython.ExitAutocall" in names:  # Found only in the namespace: this is `globals()`.
            snapshot.traits.add("dynamic")
            raise GaveUpError
        if "torch.Tensor" in names and not thing.is_sparse:
            snapshot.foreign_memory.add(-thing.untyped_storage().data_ptr())
        elif isinstance(thing, os.PathLike) and "pathlib.PurePath" in names:
            snapshot.paths.add(str(thing))
        elif found := kinds.singletons(kind).get(id(thing)):
            return self._refer(thing, found[0], restore.attribute, *found[:2])
        elif self._is_pickled_by_name(thing, kind):
            return self.refuse(thing)
        elif not (kinds.singletons(kind) or callable(thing) or kind is io.StringIO):
            self.note_plain(kind)
        snapshot.packages.add(kinds.package_of(kind))
        if kinds.is_touchy(kind) or kinds.package_of(kind) == "__main__":
            snapshot.traits.add("touchy")
        return NotImplemented

    def note_plain(self, kind: type) -> None:
        self._plain.add(kind)

    @staticmethod
    def _is_pickled_by_name(thing: Any, kind: type) -> bool:
        """A wrapper such as `lru_cache`'s pickles as a reference to a notebook variable."""
        if not callable(thing) or kinds.package_of(thing) != "__main__":
            return False
        return kind not in cloudpickle.Pickler.dispatch_table and isinstance(
            thing.__reduce_ex__(5), str
        )

    def _array(self, array: Any) -> Any:
        self.snapshot.packages.add("numpy")
        root = arrays.root_of(array)
        if self.keeps_views:
            if root is not array and (reduced := arrays.reduce_view(array, root)):
                return reduced
            if root is not array:
                self.snapshot.foreign_memory.add(id(root))
            elif "torch.Tensor" in kinds.ancestry(type(root.base)):
                self.snapshot.foreign_memory.add(-root.base.untyped_storage().data_ptr())
            elif isinstance(root.base, memoryview) and isinstance(root.base.obj, bytearray):
                self.snapshot.foreign_memory.add(id(root.base.obj))
        return arrays.reduce_array(array) or NotImplemented

    def _frame(self, frame: Any) -> Any:
        """Frames that share memory now must not after a load, which forgets who must copy."""
        snapshot = self.snapshot
        snapshot.packages.add("pandas")
        if not self.keeps_views:
            return NotImplemented
        attributes: tuple[object, ...] = ()
        if hasattr(frame, "_mgr"):
            if own := arrays.own_attributes(frame):
                attributes = (own, None, None, restore.fill_instance)
            roots = arrays.roots_of(frame)
            snapshot.frame_roots |= roots
            if not self.viewed.isdisjoint(roots):
                self.viewed -= roots.keys()
                return NotImplemented
            if arrays.holds_objects(frame):
                self.root = frame.copy(deep=True)  # New arrays around the same objects.
                return restore.same, (self.root,), *attributes
        else:
            snapshot.indexes.add(id(frame))
        pickled = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        inner = type(self)(pickled, snapshot, self.scope, buffers.append)
        inner.keeps_views = False
        inner.dump(frame)
        return restore.apart, (pickled.getvalue(), *buffers), *attributes


class _Explorer(_Pickler):
    """Walks on past what cannot be pickled. Its output is only ever hashed."""

    _opaque = 0

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is types.CodeType and thing.co_filename and not self._is_library(thing):
            self.note_code(thing)
        try:
            reduced = super().reducer_override(thing)
            if reduced is not NotImplemented or isinstance(thing, type | types.FunctionType):
                return reduced
            if kinds.is_remote_client(thing) or "sqlalchemy.Engine" in kinds.ancestry(type(thing)):
                return self.refuse(thing)
            reducer = self.dispatch_table.get(type(thing))
            reduced = reducer(thing) if reducer else thing.__reduce_ex__(5)
        except (GaveUpError, RecursionError):
            raise
        except Exception:
            return self.refuse(thing)
        if isinstance(reduced, str):
            self.snapshot.by_reference.add(id(thing))
            return str, (reduced,)
        return reduced

    @staticmethod
    def _is_library(code: types.CodeType) -> bool:
        return os.path.isabs(code.co_filename) or code.co_filename.startswith("<frozen")

    def note_plain(self, kind: type) -> None:
        """Any one instance may be the one that cannot be pickled."""

    def refuse(self, thing: Any) -> Any:
        self._opaque += 1
        if self._opaque > _MOST_OPAQUE_OBJECTS:
            raise GaveUpError
        snapshot = self.snapshot
        if isinstance(thing, type):
            parts = [type(thing), thing.__bases__, definitions.own_attributes(thing)]
        else:
            snapshot.packages.add(kinds.package_of(type(thing)))
            if kinds.hides_state(thing):
                snapshot.traits |= {"hidden", "touchy"}
            if kinds.is_remote_client(thing):
                snapshot.traits.add("volatile")
            is_module = isinstance(thing, types.ModuleType)
            found = [] if is_module else kinds.contents(thing)
            parts = [part for part in found if not _is_a_namespace(part)]
        return list, (), None, iter(parts)


def _reduce_exception(error: BaseException) -> Any:
    """As pickle does, but with the exceptions that led to it."""
    reduced: Any = error.__reduce_ex__(5)
    make, arguments, *state = reduced
    if not (error.__cause__ or error.__context__) or state not in ([], [vars(error)]):
        return NotImplemented
    chain = ("__cause__", "__context__", "__suppress_context__")
    attributes = vars(error) | {name: getattr(error, name) for name in chain}
    return make, arguments, attributes, None, None, restore.set_attributes


def _is_a_namespace(thing: object) -> bool:
    return type(thing) is dict and ("__builtins__" in thing or "__build_class__" in thing)
