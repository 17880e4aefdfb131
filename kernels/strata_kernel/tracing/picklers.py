"""The picklers behind a snapshot: how each kind of object is reduced, and what it reveals."""

from __future__ import annotations

import gc
import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from strata_kernel.common.code import analyse_code
from strata_kernel.common.records import Trait, digest
from strata_kernel.rules import objects
from strata_kernel.saved_modules import may_import_saved
from strata_kernel.tracing import (
    arrays,
    definitions,
    handles,
    hidden_functions,
    hidden_state,
    instances,
    object_types,
    records,
    reduction,
    restore,
    tensors,
)
from strata_kernel.tracing.snapshot import (
    PICKLED_NAN,
    Amendment,
    ImportedName,
    NotebookScope,
    Snapshot,
    SnapshotAbandoned,
)

_MOST_UNPICKLABLE = 2000  # Past this many, the walk has strayed into a library's internals.
_EACH_DIFFERS = (io.StringIO, object)  # One may be a log's buffer, or a library's sentinel.


class _UnstorableError(Exception):
    """An object cannot be pickled faithfully."""


class Amended:
    """Values and their amendments, which unpickle as the amended values."""

    def __init__(self, values: object, amendments: Sequence[Amendment]) -> None:
        self.reduced = restore.amended, (values, tuple(amendments))


class FaithfulPickler(cloudpickle.Pickler):
    """A pickler that fails rather than lose anything, and notes what it meets in its snapshot."""

    def __init__(
        self, file: Any, snapshot: Snapshot, scope: NotebookScope, buffers: Any = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers or snapshot.keep_in_band)
        self.snapshot, self.scope = snapshot, scope
        self.own_classes: set[str] = set()  # Pickled by value. Other notebook classes go by name.
        self.viewed: set[int] = set()
        self.amended: set[int] = set()  # The values hold these, so weak references to them last.
        self.filled: Collection[tuple[int, str]] | None = None
        self.keeps_views = True  # False inside a frame, which is pickled separately.
        self._frame_copy: object = None  # Left to pandas to pickle.
        self._ordinary: set[type] = set()  # Types that need no further look.
        self._laid_out: set[type] = set()  # The same, but they go by their layout.

    def finish(self) -> Snapshot:
        """Hash the pickle, and look at what the objects hold that it does not."""
        snapshot = self.snapshot.hashed()
        if snapshot.suspects:
            state = hidden_state.HiddenState(snapshot.suspects, set(map(id, snapshot.objects())))
            snapshot.fingerprint = digest(snapshot.digest, state.digest)
            for key, obj in state.objects.items():
                if type(obj) is types.FunctionType:
                    self.note_code(obj.__code__)
                elif not object_types.is_immutable(type(obj)):
                    snapshot.hidden[key] = obj
        if snapshot.memory.has_views and snapshot.shares_addresses_with(snapshot):
            snapshot.loses_sharing = True
        return snapshot

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in self._ordinary or obj is self._frame_copy:
            return NotImplemented
        if cls in self._laid_out:
            return instances.reduce_by_layout(obj, cls)
        self.snapshot.plain = False  # Pickle never calls this for the plain built-in types.
        if issubclass(cls, type):
            return self._class(obj)
        if cls is types.FunctionType:
            return self._function(obj)
        if cls is types.CellType:
            return definitions.reduce_cell(obj)
        if cls is Amended:
            return obj.reduced
        if cls is records.Candidate:
            return self._records(obj)
        if cls is ImportedName:
            load = restore.result_of if obj.is_called else restore.attribute
            return self._by_reference(obj, obj.module, load, obj.module, obj.name)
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
            reduced = super().reducer_override(cls)
            is_anonymous = package in objects.MAKE_ANONYMOUS_TUPLES and issubclass(cls, tuple)
            if is_anonymous and reduced is not NotImplemented:
                # Cloudpickle gives it a random id, and so a new hash at each definition.
                make, (*arguments, _, extra), *rest = reduced
                return make, (*arguments, None, extra), *rest
            return reduced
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
            if may_import_saved(function):
                return self.on_unpicklable(function)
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
        has_memory = snapshot.memory.add_if_exporter(obj)
        if "pandas.Grouping" in names:
            snapshot.memory.add_grouping(obj)
            has_memory = True
        if reduced := handles.reduce_handle(obj):
            snapshot.packages.add(object_types.package_of(cls))
            if reduced[0] in (restore.sqlite_connection, restore.sqlite_engine):
                snapshot.paths.add(reduced[1][0])
                snapshot.traits.add(Trait.REOPENS)
            return reduced
        if reduction.pickles_unfaithfully(cls) or object_types.is_log_buffer(obj):
            for stream in ("stdout", "stderr", "stdin"):
                if obj is getattr(sys, stream) and cls is not io.StringIO:
                    return self._by_reference(obj, "sys", restore.attribute, "sys", stream)
            return self.on_unpicklable(obj)
        if cls is weakref.ref and obj.__callback__ is None and id(obj()) in self.amended:
            return weakref.ref, (obj(),)
        if cls is types.MappingProxyType:  # Cloudpickle would give it a copy to look at.
            return restore.read_only, tuple(gc.get_referents(obj))
        if issubclass(cls, BaseException):
            snapshot.packages.add(object_types.package_of(cls))
            snapshot.doubtful |= obj.__traceback__ is not None
            return instances.reduce_exception(obj)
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
        find = object_types.sentinel(obj) if cls is object else None
        if found := find or object_types.singletons(cls).get(id(obj)):
            return self._by_reference(obj, found[0], restore.attribute, *found[:2])
        if self._is_pickled_by_name(obj, cls):
            return self.on_unpicklable(obj)
        snapshot.packages.add(object_types.package_of(cls))
        if object_types.mutates_on_read(cls) or object_types.package_of(cls) == "__main__":
            snapshot.traits.add(Trait.MUTATES_ON_READ)
        snapshot.has_own_hashes |= object_types.hashes_by_own_code(cls)
        if "torch.Tensor" in names or "torch.UntypedStorage" in names:
            return self._tensor(obj, names)
        each_differs = (
            has_memory or object_types.singletons(cls) or callable(obj) or cls in _EACH_DIFFERS
        )
        if "pathlib.PurePath" in names:
            snapshot.paths.add(str(obj))
        elif self.keeps_views and instances.must_go_by_layout(cls):
            if (reduced := instances.reduce_by_layout(obj, cls)) and not each_differs:
                self._laid_out.add(cls)
            return reduced or self.on_unpicklable(obj)
        elif self.keeps_views and instances.needs_a_look(cls):
            return self._reduce(obj, cls)
        elif not each_differs:
            self.note_ordinary(cls)
        return NotImplemented

    def _records(self, candidate: records.Candidate) -> Any:
        items, cls, met = candidate.items, candidate.type.cls, self.memo.copy()
        with suppress(records.NotRecordsError):
            if cls not in self._ordinary:
                self._instance(items[0], cls)
            if cls in self._ordinary and id(items) not in met:
                pickles, held = records.pickle_columns(candidate)
                self.snapshot.record_type = candidate.type
                self.snapshot.in_columns = {id(each): each for each in (items, *held.values())}
                shared = {index: each for index, each in held.items() if id(each) in met}
                return restore.records, (cls, candidate.type.fields, pickles, shared)
        return restore.same, (items,)

    def _reduce(self, obj: Any, cls: type) -> Any:
        """Reduce an object as pickle would, and see whether that covers all that it holds."""
        snapshot = self.snapshot
        reduced = self._default_reduction(obj)
        if isinstance(reduced, str):
            return NotImplemented
        if reduction.reduces_itself(cls):
            is_native = object_types.is_extension(cls)
            if is_native or not instances.shows_all_attributes(obj, reduced):
                snapshot.suspects.append(obj)
                snapshot.memory.add_serialised(obj, reduced)
                snapshot.memory.add_copied_arrays(obj, reduced)
                for function in hidden_functions.serialised_in(reduced, self.scope.namespace):
                    self.note_code(function.__code__)
                    snapshot.storable = False  # The copy would have globals of its own.
            snapshot.doubtful |= reduction.has_unseen_state(cls)
        return self._without_new_caches(obj, instances.with_checked_new(obj, reduced))

    def _default_reduction(self, obj: Any) -> Any:
        cls: Any = type(obj)
        reducer = self.dispatch_table.get(cls)
        return reducer(obj) if reducer else cls.__reduce_ex__(obj, 5)

    def _without_new_caches(self, obj: object, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
        """Filling a `cached_property` is no change."""
        cached = object_types.cached_properties(type(obj))
        if not cached or len(reduced) < 3 or type(state := reduced[2]) is not dict:
            return reduced
        filled = {(id(obj), name) for name in cached & state.keys()}
        self.snapshot.filled |= filled
        if self.filled is None or not (new := filled.difference(self.filled)):
            return reduced
        state = {name: value for name, value in state.items() if (id(obj), name) not in new}
        return *reduced[:2], state or None, *reduced[3:]

    def _tensor(self, obj: Any, names: Collection[str]) -> Any:
        if "torch.UntypedStorage" in names:
            if not obj.resizable():  # It was made from an array, or one was made from it.
                self.snapshot.memory.add_span(obj, tensors.span_of(obj))
            return tensors.reduce_storage(obj)
        if tensors.has_hooks(obj) or tensors.leaves_of(obj):
            return self.on_unpicklable(obj)
        if tensors.is_ordinary(obj):
            return tensors.reduce_tensor(obj)
        with suppress(RuntimeError):  # A sparse tensor has no storage.
            self.snapshot.foreign_memory.add(id(obj.untyped_storage()))
        return NotImplemented

    def note_ordinary(self, cls: type) -> None:
        self._ordinary.add(cls)

    @staticmethod
    def _is_pickled_by_name(obj: Any, cls: type) -> bool:
        """A wrapper such as `lru_cache`'s pickles as a reference to a notebook variable."""
        is_wrapper = callable(obj) and not object_types.is_proxy(cls)
        if not is_wrapper or object_types.package_of(obj) != "__main__":
            return False
        return cls not in cloudpickle.Pickler.dispatch_table and isinstance(
            obj.__reduce_ex__(5), str
        )

    def _array(self, array: Any) -> Any:
        self.snapshot.packages.add("numpy")
        root = arrays.root_of(array)
        if not self.keeps_views:
            self.snapshot.memory.add_apart(root)
        else:
            self.snapshot.memory.add_array(array, root)
            if root is not array and (reduced := arrays.reduce_view(array, root)):
                return reduced
            if root is not array:
                self.snapshot.foreign_memory.add(id(root))
            if reduction.reduces_itself(type(array)):  # NumPy leaves out its attributes.
                self.snapshot.suspects.append(array)
        if not (reduced := arrays.reduce_array(array)):
            return arrays.reduce_hard_masked(array) or NotImplemented
        if id(array) in self.snapshot.blocks and array.ndim == 2 and not array.flags.fnc:
            buffer = reduced[1][0]
            self.snapshot.column_bytes[id(buffer)] = buffer, array.nbytes // len(array)
        return reduced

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
            snapshot.memory.add_frame(frame)
            snapshot.blocks.update(map(id, arrays.columns_of(frame)))
            if not self.viewed.isdisjoint(roots):
                self.viewed -= roots.keys()
                return NotImplemented
            if arrays.holds_objects(frame):
                self._frame_copy = frame.copy(deep=True)  # New arrays around the same objects.
                snapshot.blocks.update(map(id, arrays.columns_of(self._frame_copy)))
                return restore.same, (self._frame_copy,), *attributes
        else:
            snapshot.indexes.add(id(frame))
        pickled = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []
        inner = type(self)(pickled, snapshot, self.scope, buffers.append)
        inner.keeps_views = False
        inner.dump(frame)
        if not arrays.has_object_dtype(frame):
            snapshot.dtype_nans += pickled.getvalue().count(PICKLED_NAN)
        return restore.apart, (pickled.getvalue(), *buffers), *attributes


class NanPickler(FaithfulPickler):
    """A pickler that refers to the NaNs that libraries define by name, so that `is` holds."""

    def persistent_id(self, obj: object) -> str | None:
        if type(obj) is not float or obj == obj:
            return None
        modules = (m for m in ("math", "numpy") if getattr(sys.modules.get(m), "nan", 0) is obj)
        return next((f"{module}.nan" for module in modules), None)


class ExploringPickler(FaithfulPickler):
    """A pickler that walks on past what cannot be pickled. Its output is only ever hashed."""

    _unpicklable = 0

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.CodeType and obj.co_filename and not self._is_library(obj):
            self.note_code(obj)
        try:
            cls = type(obj)
            is_engine = "sqlalchemy.Engine" in object_types.ancestry(cls)
            if object_types.is_remote_client(obj) or is_engine:
                return self.on_unpicklable(obj)
            if (state := handles.visible_state(obj)) is not None:
                self.snapshot.packages.add(object_types.package_of(cls))
                return list, (), None, iter(state)
            reduced = super().reducer_override(obj)
            if reduced is not NotImplemented or issubclass(cls, type | types.FunctionType):
                return reduced
            reduced = self._default_reduction(obj)
        except (SnapshotAbandoned, RecursionError, MemoryError):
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
        cls = type(obj)
        if issubclass(cls, type):
            parts = [cls, obj.__bases__, definitions.own_attributes(obj)]
            parts += definitions.member_attributes(obj)
        else:
            snapshot.packages.add(object_types.package_of(cls))
            parts = self._contents(obj, cls)
        return list, (), None, iter(parts)

    def _contents(self, obj: Any, cls: type) -> list[Any]:
        snapshot, names = self.snapshot, object_types.ancestry(cls)
        if "torch.Tensor" in names and not tensors.has_hooks(obj):
            return [obj.detach(), *tensors.leaves_of(obj)]
        if issubclass(cls, (weakref.ref, *weakref.ProxyTypes)):
            snapshot.weak_references.add(id(obj))
        if "numpy.ndarray" in names:
            snapshot.memory.add_array(obj, arrays.root_of(obj))
        if handles.is_opaque(obj):
            snapshot.traits |= {Trait.OPAQUE, Trait.MUTATES_ON_READ}
            if (
                object_types.is_extension(cls)
                or "sqlite3.Connection" in names
                or not gc.is_tracked(obj)
            ):
                snapshot.has_native_state = True
                snapshot.pointers.update(hidden_state.words_of(obj))
        if object_types.is_remote_client(obj):
            snapshot.traits.add(Trait.VOLATILE)
        if object_types.is_widget(obj):
            snapshot.widgets.append(obj)
        found = [] if issubclass(cls, types.ModuleType) else object_types.contents(obj)
        return [part for part in found if not _is_a_namespace(part)]


def _is_a_namespace(obj: object) -> bool:
    return type(obj) is dict and ("__builtins__" in obj or "__build_class__" in obj)
