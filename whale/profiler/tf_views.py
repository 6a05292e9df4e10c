"""A TensorFlow variable whose values are kept elsewhere until something uses them. It rests on private calls."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from tensorflow.core.function import trace_type
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops

_HOST = "/device:CPU:0"
_DATASET_GRAPH = "Dataset_"  # how the name of a function given to `map` or `filter` starts
_SHAPES_GRAPH = "scratch_graph"  # the same for the graph in which Keras infers shapes, and which never runs


class Source(Protocol):
    def read(self) -> tf.Tensor:
        """The variable's values, in the host's memory."""

    def notice_use(self) -> None:
        """Called when the view may come to differ from `read`, or takes another source."""


@dataclass(frozen=True)
class Fixed:
    """A source whose values never change."""

    read: Callable[[], tf.Tensor]

    @classmethod
    def of(cls, values: tf.Tensor) -> Fixed:
        return cls(lambda: values)

    def notice_use(self) -> None:
        pass


class View(resource_variable_ops.ResourceVariable):
    """Every op reaches a variable through its handle, so a view fills its storage when the handle is asked for.

    A `tf.function` keeps the handle, and fills the storage whenever it is called. `numpy` and `assign` need no storage.
    A dataset runs where no call is seen, so a view that one reads is pinned: its storage is always filled.
    """

    source: Source
    is_pinned = False
    _storage: tf.Tensor | None = None
    _is_filled = False
    _is_captured = False  # a function holds the storage's handle, which must therefore stay
    _assigned: tf.Tensor | None = None  # while the storage is not filled
    _as_read: tf.Tensor | None = None  # what the source gave when the storage was filled

    @classmethod
    def of_initializer(
        cls, initial_value: Callable[[], tf.Tensor], shape: Iterable[int], options: dict[str, Any]
    ) -> View:
        """`options` are those of `tf.Variable`."""
        with tf.init_scope(), ops.name_scope(options["name"], "Variable", [], skip_on_eager=False) as scope:
            name = ops.name_from_scope_name(scope)
        view: View = object.__new__(cls)
        kept = {key: options[key] for key in ("trainable", "dtype", "synchronization", "aggregation")}
        resource_variable_ops.BaseResourceVariable.__init__(
            view, shape=tuple(shape), handle_name=name, unique_id=f"{name}_{ops.uid()}", **kept
        )
        view.source = Fixed(initial_value)
        return view

    def follow(self, source: Source) -> None:
        """Give up the view's own values, and show those of `source` from now on."""
        if self.source is not source:
            self.source.notice_use()
        was_filled = self._is_filled
        self.source, self._assigned, self._as_read, self._is_filled = source, None, None, False
        if self.is_pinned:
            self._fill()
        elif not self._is_captured:
            self._storage = None
        elif was_filled:
            with context.eager_mode(), tf.device(_HOST):
                self._store(tf.zeros([0], self.dtype))

    def pin(self) -> None:
        """Keep the storage filled and in its place, so that any graph may hold its handle."""
        self._fill()
        self.is_pinned = self._is_captured = True

    @property
    def holds_values(self) -> bool:
        return self._is_filled or self._assigned is not None

    def is_changed(self) -> bool:
        """Whether something has written to the view since it last followed a source."""
        if not self.holds_values or self._as_read is None:
            return self.holds_values
        return bool(np.asarray(self.numpy()).tobytes() != np.asarray(self._as_read).tobytes())

    def on_host(self) -> tf.Tensor:
        """The current values. Reading them leaves nothing behind."""
        with context.eager_mode(), record.stop_recording():
            if self._is_filled:
                values = tf.raw_ops.ReadVariableOp(resource=self._storage, dtype=self.dtype)
                with tf.device(_HOST):
                    return tf.identity(values)
            with tf.device(_HOST):
                return self._assigned if self._assigned is not None else self.source.read()

    def numpy(self) -> Any:
        return self.on_host().numpy() if tf.executing_eagerly() else super().numpy()

    def assign(self, value: Any, use_locking: Any = None, name: str | None = None, read_value: bool = True) -> Any:
        if self._is_filled or not tf.executing_eagerly():
            return super().assign(value, use_locking, name, read_value)
        with tf.device(_HOST), record.stop_recording():
            values = tf.identity(tf.convert_to_tensor(value, self.dtype))
        self.shape.assert_is_compatible_with(values.shape)
        self._assigned = values
        self.source.notice_use()
        return self if read_value else None

    @property
    def device(self) -> str:
        return _HOST if self._storage is None else self._storage.device

    def _distributed_container(self) -> View:
        """Keras's optimizers ask for this first, and otherwise for the handle, only to tell variables apart."""
        return self

    @property
    def _handle(self) -> tf.Tensor:
        if self.is_pinned:
            return self._storage
        graph = _function_being_traced()
        if graph is not None and graph.name.startswith(_SHAPES_GRAPH):
            return self._new_storage()
        self._before_use()
        return self._storage

    @_handle.setter
    def _handle(self, handle: tf.Tensor | None) -> None:
        self._storage = handle

    def _before_use(self) -> tuple[()]:
        """Fill the storage now or, inside a function, before each call of it. Returns no input for that function."""
        graph = _function_being_traced()
        if graph is None:
            self._fill()
        elif graph.name.startswith(_DATASET_GRAPH):
            self.pin()
        elif not graph.name.startswith(_SHAPES_GRAPH):
            self._keep_for_functions()
            # TensorFlow calls this for an input that is captured by reference. Here that input has no tensors.
            graph.function_captures.by_ref_external[id(self)] = self._before_use
            graph.function_captures.by_ref_tracetype[id(self)] = trace_type.from_value(())
        return ()

    def _keep_for_functions(self) -> None:
        """XLA reads only variables of its own device, so functions get storage where TensorFlow would put it."""
        if not self._is_captured:
            storage, self._is_captured = self._new_storage(), True
            if storage.device != self.device or not self._is_filled:
                values = self.on_host() if self._is_filled else None
                self._storage = storage
                if values is not None:
                    self._store(values)

    def _fill(self) -> None:
        if self._is_filled:
            return
        values = self.on_host()
        if self._storage is None and record.could_possibly_record():
            self._keep_for_functions()  # a gradient tape knows a variable by its handle
        elif self._storage is None:
            with context.eager_mode(), tf.device(_HOST):
                self._storage = self._new_storage()
        self._store(values)
        # Only a source that must learn of changes needs the values to compare with.
        is_compared = self._assigned is None and not isinstance(self.source, Fixed)
        self._as_read, self._assigned, self._is_filled = values if is_compared else None, None, True
        self.source.notice_use()

    def _new_storage(self) -> tf.Tensor:
        with context.eager_mode():
            return resource_variable_ops.UninitializedVariable(shape=self.shape, dtype=self.dtype).handle

    def _store(self, values: tf.Tensor) -> None:
        with context.eager_mode(), record.stop_recording():
            tf.raw_ops.AssignVariableOp(resource=self._storage, value=values)


def _function_being_traced() -> Any:
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph if graph.building_function else None


def is_tracing_to_run() -> bool:
    """Whether ops go into a function's graph, and not into the one in which Keras only infers shapes."""
    graph = _function_being_traced()
    return graph is not None and not graph.name.startswith(_SHAPES_GRAPH)


def storage_of(variable: tf.Variable) -> tf.Tensor | None:
    """The handle that functions hold. Asking for it here fills no view."""
    return variable._storage if isinstance(variable, View) else variable._handle


def pinned_view(variable: tf.Variable) -> View:
    """Make a variable a view in place, with the storage that it has."""
    view = variable if isinstance(variable, View) else _converted(variable)
    view.pin()
    return view


def pin_views_of(graph: tf.Graph) -> None:
    """Pin the views that a graph reads. Its ops are copied into other graphs, so no call of it would fill them."""
    for before_use in graph.deferred_external_captures:
        if isinstance(view := getattr(before_use, "__self__", None), View):
            view.pin()


def move_to_host(variables: Iterable[tf.Variable]) -> None:
    """Make each variable a view in place, so that every reference to it stays good, and free its device's memory."""
    captured: dict[int, View] = {}
    for variable in variables:
        if not isinstance(variable, View):
            view = _converted(variable)
            handle = weakref.ref(view._storage)
            view.follow(Fixed.of(view.on_host()))
            if handle() is not None:
                view._storage = handle()
                captured[id(view._storage)] = view
        elif variable.holds_values and isinstance(variable.source, Fixed) and not variable.is_pinned:
            variable.follow(Fixed.of(variable.on_host()))
    if captured:
        _tell_earlier_functions(captured)


def _converted(variable: Any) -> View:
    storage = vars(variable).pop("_handle")
    variable.__class__ = View
    variable._storage, variable._is_filled, variable.source = storage, True, Fixed(variable.on_host)
    return variable


def _tell_earlier_functions(views: dict[int, View]) -> None:
    """Functions that were traced before their variables became views must fill them too. `views` is by handle."""
    for view in views.values():
        view._is_captured = True
        with context.eager_mode(), tf.device(_HOST):
            empty = tf.zeros([0], view.dtype)
        view._store(empty)
    for function in gc.get_objects():
        if type(function) is ConcreteFunction:
            for view in [views[id(held)] for held in function._captured_inputs if id(held) in views]:
                if function.graph.name.startswith(_DATASET_GRAPH):
                    view.pin()
                else:
                    function._captured_inputs = [*function._captured_inputs, view._before_use]
