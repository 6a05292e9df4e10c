"""Every use of Keras's private API. An upgrade that moves one breaks this module and its test alone."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.utils import tracking

from whale.errors import InputError


class _Unallocated:
    """Stands for a Keras variable's storage until something needs the values."""

    def __init__(self, variable: keras.Variable, initial_value: Callable[[], tf.Tensor]) -> None:
        self.variable, self.initial_value = variable, initial_value
        self.shape, self.dtype = tf.TensorShape(variable.shape), tf.as_dtype(storage_dtype(variable))

    def allocate(self) -> tf.Variable:
        if self.variable._value is self:
            with tf.init_scope():
                self.variable._initialize(self.initial_value())
        return self.variable._value

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        only_the_shape_matters = in_symbolic_scope() and not tf.executing_eagerly()
        return tf.convert_to_tensor(self.initial_value() if only_the_shape_matters else self.allocate(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name != "_unique_id" and (name.startswith("_") or not hasattr(tf.Variable, name)):
            raise AttributeError(name)
        return getattr(self.allocate(), name)


@contextmanager
def without_allocating() -> Iterator[None]:
    """Leave new variables unallocated when their initialiser gives the same values whenever it is called.

    `keras.StatelessScope` cannot do this for a user's builder: it refuses the variables of the optimizer.
    """

    def create(next_creator: Callable[..., tf.Variable], **kwargs: Any) -> Any:
        initial_value = kwargs.get("initial_value")
        closed_over = [cell.cell_contents for cell in getattr(initial_value, "__closure__", None) or ()]
        variables = [value for value in closed_over if isinstance(value, keras.Variable)]
        if variables and any(map(_is_repeatable, closed_over)):
            return _Unallocated(variables[0], initial_value)  # type: ignore[arg-type]
        return next_creator(**kwargs)

    with tf.variable_creator_scope(create):
        yield


def _is_repeatable(initializer: object) -> bool:
    built_in = type(initializer).__module__.startswith("keras.src.initializers")
    return built_in and isinstance(getattr(initializer, "seed", 0), int)


def is_allocated(variable: keras.Variable) -> bool:
    return not isinstance(variable._value, _Unallocated)


def allocate(variables: Iterable[keras.Variable]) -> list[tf.Variable]:
    """Return the TensorFlow variable of each, made now if need be."""
    return [v._value if is_allocated(v) else v._value.allocate() for v in variables]


def current_value(variable: keras.Variable) -> tf.Tensor:
    """The variable's values, without keeping them if it is unallocated."""
    return tf.convert_to_tensor(variable._value if is_allocated(variable) else variable._value.initial_value())


def store_value(variable: keras.Variable, value: tf.Tensor) -> None:
    if is_allocated(variable):
        variable.assign(value)
    else:
        variable._initialize(value)


def storage_dtype(variable: keras.Variable) -> str:
    """The dtype in which a variable is kept; `variable.dtype` is that of the running layer's computation."""
    return str(variable._dtype)


@contextmanager
def fresh_names() -> Iterator[None]:
    """Number automatic names from the start, so that a builder names its layers the same way each time."""
    earlier = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", defaultdict(int))
    try:
        yield
    finally:
        used = global_state.get_global_attribute("object_name_uids")
        for prefix, count in (earlier or {}).items():
            used[prefix] = max(used[prefix], count)


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False))


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def loss(model: keras.Model, x: Any, y: Any, predicted: Any, weights: Any, training: bool) -> tf.Tensor:
    return model._compute_loss(x=x, y=y, y_pred=predicted, sample_weight=weights, training=training)


def track_loss(model: keras.Model, value: tf.Tensor, samples: tf.Tensor) -> None:
    model._loss_tracker.update_state(value, sample_weight=samples)


def has_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None or type(model).compute_metrics is not keras.Model.compute_metrics


def refuse_own_step(model: keras.Model, name: str) -> None:
    if getattr(getattr(model, name), "__func__", None) is not getattr(keras.Model, name):
        raise InputError(
            f"{type(model).__name__} has its own {name}, which Whale would not run. "
            "Move its logic into call, compute_loss or compute_metrics."
        )


def mask_of(tensor: tf.Tensor | None) -> tf.Tensor | None:
    return None if tensor is None else masking.get_keras_mask(tensor)


def with_mask(tensor: tf.Tensor | None, mask: tf.Tensor | None) -> tf.Tensor | None:
    if mask is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


_LABEL_STRIDE = 10**9


@contextmanager
def labelling_calls(label: int) -> Iterator[None]:
    """Number the symbolic tensors made inside from a range of their own, by which their layers are known later."""
    names = global_state.get_global_attribute("object_name_uids", defaultdict(int), set_to_default=True)
    earlier, names["keras_tensor"] = names["keras_tensor"], (label + 1) * _LABEL_STRIDE
    try:
        yield
    finally:
        names["keras_tensor"] = earlier


def label_of_first_call(layer: keras.Layer) -> int | None:
    tensors = [tensor for node in layer._inbound_nodes[:1] for tensor in node.output_tensors]
    found = re.fullmatch(r"keras_tensor_(\d{10,})", tensors[0].name) if tensors else None
    return int(found[1]) // _LABEL_STRIDE - 1 if found else None


def forget_losses(model: keras.Model) -> None:
    model._clear_losses()


class _Stateless(TFOptimizer):
    """Keras's portable update, which records assignments in a `StatelessScope`, in place of TensorFlow's."""

    add_variable_from_reference = BaseOptimizer.add_variable_from_reference
    _apply_weight_decay = BaseOptimizer._apply_weight_decay
    _backend_update_step = BaseOptimizer._backend_update_step

    def _var_key(self, variable: keras.Variable) -> object:
        key = variable._value._unique_id if is_allocated(variable) else id(variable)
        return self.first_keys.setdefault(id(variable), key)  # stable once it is allocated

    def assign(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(tf.cast(tf.convert_to_tensor(value), variable.dtype))

    def assign_add(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(variable.value + tf.cast(tf.convert_to_tensor(value), variable.dtype))

    def assign_sub(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(variable.value - tf.cast(tf.convert_to_tensor(value), variable.dtype))


def traceable_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """A copy of the user's optimizer that can be traced. It shares the variables that exist, and adds its own."""
    kind = type(optimizer)
    clone: Any = object.__new__(type(kind.__name__, (kind, _Stateless), {}))
    for name, value in vars(optimizer).items():
        if isinstance(value, keras.Optimizer):
            value = traceable_copy(value)
        elif isinstance(value, list):
            value = list(value)
        elif isinstance(value, dict | set):
            value = copy.copy(value)
        vars(clone)[name] = value
    vars(clone)["first_keys"] = {}
    vars(clone)["_tracker"] = tracking.Tracker(
        {"variables": (lambda value: isinstance(value, keras.Variable), clone._variables)}
    )
    return clone
