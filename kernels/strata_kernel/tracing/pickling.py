"""Taking snapshots of values, with a pickler that notes what it meets."""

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
from strata_kernel.common.code import analyse_code
from strata_kernel.common.records import NameKind, Trait, digest
from strata_kernel.tracing import arrays, definitions, object_types, restore, trees
from strata_kernel.tracing.snapshot import ImportedName, NotebookScope, Snapshot, SnapshotAbandoned

_MOST_UNPICKLABLE = 2000  # Past this many, the walk has strayed into a library's internals.


class _UnstorableError(Exception):
    """An object cannot be pickled faithfully."""


def take_snapshot(
    values: Mapping[str, object],
    scope: NotebookScope,
    seconds: float = math.inf,
    viewed: Collection[int] = (),
) -> Snapshot:
    """Snapshot values by name. `viewed` holds the ids of frames' memory that arrays also view."""
    if object_types.are_atoms(values):
        return _hashed(Snapshot(chunks=[pickle.dumps(dict(values), 5)]))
    if len(values) == 1:
        with suppress(trees.NotATreeError):
            return Snapshot.of_tree(values)
    deadline = time.thread_time() + seconds
    for pickler_class in (_FaithfulPickler, _ExploringPickler):
        snapshot = Snapshot(deadline=deadline, storable=pickler_class is _FaithfulPickler)
        snapshot.plain = snapshot.storable
        snapshot.pickler = pickler = pickler_class(snapshot, snapshot, scope)
        pickler.own_classes = set(filter(NameKind.CLASS.matches, values))
        pickler.viewed = set(viewed)
        snapshot.pickler_parts = [whole := dict(values), *gc.get_referents(pickler)]
        try:
            pickler.dump(whole)
            return _hashed(snapshot)
        except SnapshotAbandoned:
            break
        except Exception:  # A `__reduce__` may raise anything. Try the exploring pickler.
            snapshot.release()
    snapshot.storable = snapshot.complete = snapshot.plain = False
    snapshot.traits |= {Trait.MUTABLE, Trait.OPAQUE}
    snapshot.release()
    return snapshot


def _hashed(snapshot: Snapshot) -> Snapshot:
    snapshot.pickle_hash = hash_bytes(*snapshot.chunks)
    snapshot.buffer_hashes = [hash_bytes(buffer) for buffer in snapshot.buffers]
    snapshot.digest = digest(snapshot.pickle_hash, snapshot.buffer_hashes)
    return snapshot


class _FaithfulPickler(cloudpickle.Pickler):
    """A pickler that fails rather than lose anything, and notes what it meets in its snapshot."""

    def __init__(
        self, file: Any, snapshot: Snapshot, scope: NotebookScope, buffers: Any = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers or snapshot.keep_in_band)
        self.snapshot, self.scope = snapshot, scope
        self.own_classes: set[str] = set()  # Pickled by value. Other notebook classes go by name.
        self.viewed: set[int] = set()
        self.keeps_views = True  # False inside a frame, which is pickled separately.
        self._frame_copy: object = None  # Left to pandas to pickle.
        self._ordinary: set[type] = set()  # Types that need no further look.

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._ordinary or obj is self._frame_copy:
            return NotImplemented
        self.snapshot.plain = False  # Pickle never calls this for the plain built-in types.
        if isinstance(obj, type) and issubclass(cls, type):
            return self._class(obj)
        if cls is types.FunctionType:
            return self._function(obj)
        if cls is types.CellType:
            return definitions.reduce_cell(obj)
        if cls is ImportedName:
            return self._by_reference(obj, obj.module, restore.attribute, obj.module, obj.name)
        if issubclass(cls, types.ModuleType):
            name = obj.__name__
            if sys.modules.get(name) is not obj:
                return self.on_unpicklable(obj)
            if name == "__main__":
                self.snapshot.traits.add(Trait.READS_ANY_GLOBAL)
            return self._by_reference(obj, name, restore.module, name)
        return self._instance(obj, cls)

    def on_unpicklable(self, obj: object) -> Any:
        raise _UnstorableError

    def _by_reference(self, obj: object, module: str, load: Any, *arguments: str) -> Any:
        self.snapshot.packages.add(module.partition(".")[0])
        self.snapshot.by_reference.add(id(obj))
        return load, arguments

    def _class(self, cls: type) -> Any:
        package = object_types.package_of(cls)
        is_made_dataclass = package == "types" and not hasattr(types, cls.__name__)
        if package != "__main__" and not is_made_dataclass:
            self.snapshot.packages.add(package)
            return super().reducer_override(cls)
        name = self.scope.classes.ensure_registered(cls)
        self.snapshot.traits.add(Trait.CODE)
        if name not in self.own_classes:
            self.snapshot.needs.add(name)
            return restore.notebook_class, (name,)
        # Pickle and `typing` look a class up in `__main__` by its own name.
        self.snapshot.needs.add(cls.__qualname__.partition(".")[0])
        if not definitions.can_rebuild(cls):
            return self.on_unpicklable(cls)
        return definitions.reduce_class(cls, name)

    def _function(self, function: types.FunctionType) -> Any:
        snapshot = self.snapshot
        if function.__globals__ is not self.scope.namespace:
            snapshot.packages.add(object_types.package_of(function))
            reduced = super().reducer_override(function)
            if reduced is NotImplemented:
                snapshot.by_reference.add(id(function))
            return reduced
        self.note_code(function.__code__)
        snapshot.locations.append((function.__code__.co_filename, function.__code__.co_firstlineno))
        return definitions.reduce_function(function, len(snapshot.locations) - 1)

    def note_code(self, code: types.CodeType) -> None:
        analysis, snapshot = analyse_code(code), self.snapshot
        snapshot.needs |= analysis.reads
        snapshot.assigns |= analysis.assigns
        snapshot.effects |= analysis.effects
        snapshot.paths |= analysis.paths
        snapshot.packages.update(name.partition(".")[0] for name in analysis.imports)
        snapshot.traits |= analysis.traits | {Trait.CODE}

    def _instance(self, obj: Any, cls: type) -> Any:
        snapshot, names = self.snapshot, object_types.ancestry(cls)
        if cls is types.BuiltinFunctionType:
            snapshot.packages.add(object_types.package_of(obj))
            return NotImplemented
        if object_types.pickles_unfaithfully(cls) or object_types.is_log_buffer(obj):
            for stream in ("stdout", "stderr", "stdin"):
                if obj is getattr(sys, stream) and cls is not io.StringIO:
                    return self._by_reference(obj, "sys", restore.attribute, "sys", stream)
            return self.on_unpicklable(obj)
        if cls is types.MappingProxyType:  # Cloudpickle would give it a copy to look at.
            return restore.read_only, tuple(gc.get_referents(obj))
        if issubclass(cls, BaseException):
            snapshot.packages.add(object_types.package_of(cls))
            return _reduce_exception(obj)
        if "numpy.ndarray" in names:
            return self._array(obj)
        if "pandas.Index" in names or arrays.is_copy_on_write(obj):
            return self._frame(obj)
        if "IPython.InteractiveShell" in names:
            return self._by_reference(obj, "IPython", restore.shell)
        if "decimal.Context" in names and obj is restore.decimal_context():
            return self._by_reference(obj, "decimal", restore.decimal_context)
        if "IPython.ExitAutocall" in names:  # Found only in the namespace: this is `globals()`.
            snapshot.traits.add(Trait.READS_ANY_GLOBAL)
            raise SnapshotAbandoned
        if "torch.Tensor" in names and not obj.is_sparse:
            # An address is negated so that it cannot be taken for an object's id.
            snapshot.foreign_memory.add(-obj.untyped_storage().data_ptr())
        elif isinstance(obj, os.PathLike) and "pathlib.PurePath" in names:
            snapshot.paths.add(str(obj))
        elif found := object_types.singletons(cls).get(id(obj)):
            return self._by_reference(obj, found[0], restore.attribute, *found[:2])
        elif self._is_pickled_by_name(obj, cls):
            return self.on_unpicklable(obj)
        elif not (object_types.singletons(cls) or callable(obj) or cls is io.StringIO):
            self.note_ordinary(cls)
        snapshot.packages.add(object_types.package_of(cls))
        if object_types.mutates_on_read(cls) or object_types.package_of(cls) == "__main__":
            snapshot.traits.add(Trait.MUTATES_ON_READ)
        return NotImplemented

    def note_ordinary(self, cls: type) -> None:
        self._ordinary.add(cls)

    @staticmethod
    def _is_pickled_by_name(obj: Any, cls: type) -> bool:
        """A wrapper such as `lru_cache`'s pickles as a reference to a notebook variable."""
        if not callable(obj) or object_types.package_of(obj) != "__main__":
            return False
        return cls not in cloudpickle.Pickler.dispatch_table and isinstance(
            obj.__reduce_ex__(5), str
        )

    def _array(self, array: Any) -> Any:
        self.snapshot.packages.add("numpy")
        root = arrays.root_of(array)
        if self.keeps_views:
            if root is not array and (reduced := arrays.reduce_view(array, root)):
                return reduced
            if root is not array:
                self.snapshot.foreign_memory.add(id(root))
            elif "torch.Tensor" in object_types.ancestry(type(root.base)):
                self.snapshot.foreign_memory.add(-root.base.untyped_storage().data_ptr())
            elif isinstance(root.base, memoryview) and isinstance(root.base.obj, bytearray):
                self.snapshot.foreign_memory.add(id(root.base.obj))
        return arrays.reduce_array(array) or NotImplemented

    def _frame(self, frame: Any) -> Any:
        """Pickle a frame or index separately, since loading loses copy-on-write's bookkeeping."""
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
                self._frame_copy = frame.copy(deep=True)  # New arrays around the same objects.
                return restore.same, (self._frame_copy,), *attributes
        else:
            snapshot.indexes.add(id(frame))
        pickled = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        inner = type(self)(pickled, snapshot, self.scope, buffers.append)
        inner.keeps_views = False
        inner.dump(frame)
        return restore.apart, (pickled.getvalue(), *buffers), *attributes


class _ExploringPickler(_FaithfulPickler):
    """A pickler that walks on past what cannot be pickled. Its output is only ever hashed."""

    _unpicklable = 0

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType and obj.co_filename and not self._is_library(obj):
            self.note_code(obj)
        try:
            reduced = super().reducer_override(obj)
            if reduced is not NotImplemented or isinstance(obj, type | types.FunctionType):
                return reduced
            if object_types.is_remote_client(obj) or "sqlalchemy.Engine" in object_types.ancestry(
                type(obj)
            ):
                return self.on_unpicklable(obj)
            reducer = self.dispatch_table.get(type(obj))
            reduced = reducer(obj) if reducer else obj.__reduce_ex__(5)
        except (SnapshotAbandoned, RecursionError):
            raise
        except Exception:
            return self.on_unpicklable(obj)
        if isinstance(reduced, str):
            self.snapshot.by_reference.add(id(obj))
            return str, (reduced,)
        return reduced

    @staticmethod
    def _is_library(code: types.CodeType) -> bool:
        return os.path.isabs(code.co_filename) or code.co_filename.startswith("<frozen")

    def note_ordinary(self, cls: type) -> None:
        """Skip no type: any one of its instances may be unpicklable."""

    def on_unpicklable(self, obj: Any) -> Any:
        self._unpicklable += 1
        if self._unpicklable > _MOST_UNPICKLABLE:
            raise SnapshotAbandoned
        snapshot = self.snapshot
        if isinstance(obj, type):
            parts = [type(obj), obj.__bases__, definitions.own_attributes(obj)]
        else:
            snapshot.packages.add(object_types.package_of(type(obj)))
            if object_types.is_opaque(obj):
                snapshot.traits |= {Trait.OPAQUE, Trait.MUTATES_ON_READ}
            if object_types.is_remote_client(obj):
                snapshot.traits.add(Trait.VOLATILE)
            is_module = isinstance(obj, types.ModuleType)
            found = [] if is_module else object_types.contents(obj)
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


def _is_a_namespace(obj: object) -> bool:
    return type(obj) is dict and ("__builtins__" in obj or "__build_class__" in obj)
