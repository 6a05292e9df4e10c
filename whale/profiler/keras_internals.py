"""Every use of Keras's private API. An upgrade that moves one breaks this module and its test alone."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking
from keras.src.backend.common.variables import initialize_all_variables
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.utils import tracking

from whale.errors import InputError
from whale.profiler import tf_hooks, tf_views
from whale.profiler.tf_views import View

_HOST = "/device:CPU:0"


@contextmanager
def without_allocating() -> Iterator[None]:
    """Make new variables views, which take no device's memory.

    An initialiser that gives the same values whenever it is called is not run until they are needed.
    `keras.StatelessScope` cannot do this for a user's builder: it refuses the variables of the optimizer.
    """

    def create(next_creator: Callable[..., tf.Variable], **options: Any) -> Any:
        initial_value: Any = options.get("initial_value")
        closed_over = [cell.cell_contents for cell in getattr(initial_value, "__closure__", None) or ()]
        variable = next((value for value in closed_over if isinstance(value, keras.Variable)), None)
        is_repeatable = any(map(_is_repeatable, closed_over))
        if variable is None or not (is_repeatable or "float" in storage_dtype(variable)):  # such as a seed
            return next_creator(**options)

        def values() -> tf.Tensor:
            with tf.init_scope(), tf.device(_HOST):
                return tf.convert_to_tensor(initial_value(), storage_dtype(variable))

        view = View.of_initializer(values, variable.shape, options)
        if not is_repeatable:
            with tf.init_scope():
                view.assign(values())
        _take_values_on_host(variable)
        return view

    with tf.variable_creator_scope(create):
        yield


def _is_repeatable(initializer: object) -> bool:
    built_in = type(initializer).__module__.startswith("keras.src.initializers")
    return built_in and isinstance(getattr(initializer, "seed", 0), int)


def _take_values_on_host(variable: keras.Variable) -> None:
    """Keras's `assign` would send a whole array through the first GPU."""
    variable._convert_to_tensor = _converted_on_host


def _converted_on_host(value: Any, dtype: str | None = None) -> tf.Tensor:
    with tf.device(_HOST) if tf.executing_eagerly() else nullcontext():
        return keras.ops.convert_to_tensor(value, dtype)


def is_allocated(variable: keras.Variable) -> bool:
    return not isinstance(variable._value, View) or variable._value.holds_values


def views(variables: Iterable[keras.Variable]) -> list[View]:
    """Return the view behind each variable. One that had storage of its own moves to the host's memory."""
    found = []
    for variable in variables:
        _take_values_on_host(variable)
        found.append(variable._value)
    with tf.init_scope():
        tf_views.move_to_host(found)
    return found


def pinned_view(variable: keras.Variable) -> View:
    return tf_views.pinned_view(variable._value)


def is_pinned(variable: keras.Variable) -> bool:
    return isinstance(variable._value, View) and variable._value.is_pinned


def current_value(variable: keras.Variable) -> tf.Tensor:
    """The variable's values, without keeping them if it is a view."""
    return variable._value.on_host() if isinstance(variable._value, View) else tf.convert_to_tensor(variable._value)


def store_value(variable: keras.Variable, value: tf.Tensor) -> None:
    variable._value.assign(value)


def order_of_creation(variable: keras.Variable) -> int:
    return int(variable._value._unique_id.rpartition("_")[2])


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


def loss_tracker(model: keras.Model) -> keras.Metric | None:
    """Each `compile` makes a new one."""
    return getattr(model, "_loss_tracker", None)


def track_loss(model: keras.Model, value: tf.Tensor, samples: tf.Tensor) -> None:
    model._loss_tracker.update_state(value, sample_weight=samples)


def has_metrics(model: keras.Model) -> bool:
    return getattr(model, "_compile_metrics", None) is not None or is_overridden(model, "compute_metrics", keras.Model)


def is_overridden(instance: object, name: str, *bases: type) -> bool:
    """Whether a subclass, or an assignment to the instance, has replaced the method of each of the bases."""
    method = getattr(getattr(instance, name), "__func__", None)
    return all(method is not getattr(base, name) for base in bases)


STEP_PREFIXES = {"train": "train", "evaluate": "test", "predict": "predict"}


def has_own_step(model: keras.Model, mode: str) -> bool:
    return is_overridden(model, f"{STEP_PREFIXES[mode]}_step", keras.Model)


def trains_as_usual(model: keras.Model) -> bool:
    """Whether it is compiled for Keras's own steps, so that a batch to predict on shows what one to train on is."""
    is_compiled = model.compiled and model.optimizer is not None
    return bool(is_compiled and not any(has_own_step(model, mode) for mode in STEP_PREFIXES))


def is_stock_function(function: object) -> bool:
    """Whether `make_train_function`, or one of its kind, made it."""
    return getattr(function, "__module__", None) == keras.Model.make_train_function.__module__


class Trainability:
    """Which layers and variables of a model are trainable now."""

    def __init__(self, model: keras.Model) -> None:
        self._flags = [(found, found._trainable) for found in (*model._flatten_layers(), *model.variables)]

    def is_like(self, other: Trainability) -> bool:
        return other is self or self._by_id() == other._by_id()

    def _by_id(self) -> dict[int, bool]:
        return {id(found): flag for found, flag in self._flags}

    @contextmanager
    def restored(self) -> Iterator[None]:
        later = [(found, found._trainable) for found, _ in self._flags]
        try:
            for found, flag in self._flags:
                found._trainable = flag
            yield
        finally:
            for found, flag in later:
                found._trainable = flag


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

    def _apply_weight_decay(self, variables: list[keras.Variable]) -> None:
        BaseOptimizer._apply_weight_decay(self, list(map(_as_in_tensorflow, variables)))

    def _backend_update_step(self, gradients: list[Any], variables: list[keras.Variable], learning_rate: Any) -> None:
        BaseOptimizer._backend_update_step(self, gradients, list(map(_as_in_tensorflow, variables)), learning_rate)

    def _backend_increment_gradient_accumulators(self, gradients: list[Any], sums: list[keras.Variable]) -> None:
        for gradient, total in zip(gradients, sums, strict=True):
            total.assign(total + gradient)

    _overwrite_model_variables_with_average_value = BaseOptimizer._overwrite_model_variables_with_average_value

    def _var_key(self, variable: keras.Variable) -> object:
        return _as_in_tensorflow(variable)._unique_id

    def assign(self, variable: keras.Variable, value: Any) -> None:
        if isinstance(value, tf.IndexedSlices):  # Keras would keep the other rows, and any one of a repeated id's
            raise InputError(
                f"{type(self).__name__} assigns the sparse rows of an embedding's gradient to {variable.name}, which "
                "has no one result for a repeated id. Make them dense with tf.convert_to_tensor, or use assign_add."
            )
        variable.assign(tf.cast(tf.convert_to_tensor(value), variable.dtype))

    def assign_add(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(tf.convert_to_tensor(variable) + tf.cast(tf.convert_to_tensor(value), variable.dtype))

    def assign_sub(self, variable: keras.Variable, value: Any) -> None:
        variable.assign(tf.convert_to_tensor(variable) - tf.cast(tf.convert_to_tensor(value), variable.dtype))


@contextmanager
def stateless_optimizers(apply_scaled: Callable[..., None]) -> Iterator[None]:
    """Make every optimizer traceable as it is. `apply_scaled` stands in for a `LossScaleOptimizer`'s conditions."""
    with ExitStack() as stack:
        for name, method in vars(_Stateless).items():
            if callable(method):
                stack.enter_context(tf_hooks.replacing(TFOptimizer, name, method))
        stack.enter_context(tf_hooks.replacing(keras.optimizers.LossScaleOptimizer, "_tf_apply", apply_scaled))
        yield


@contextmanager
def intercepting_updates(handle: Callable[..., None]) -> Iterator[None]:
    """`handle` gets each optimizer's `apply`, and then its arguments."""
    with ExitStack() as stack:
        for kind in (BaseOptimizer, keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer):
            stack.enter_context(tf_hooks.intercepting(kind, "apply", handle))
        yield


@contextmanager
def outside_trace() -> Iterator[None]:
    """Leave the graph and the stateless scope for a while. Variables that were made in the scope become real."""
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with tf.init_scope():
            initialize_all_variables()
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def is_watched_by_tapes(variable: keras.Variable) -> bool:
    """A tape goes by TensorFlow's variable, which stays trainable when Keras freezes it."""
    return bool(variable.trainable or getattr(variable._value, "trainable", False))


def _as_in_tensorflow(variable: keras.Variable | tf.Variable) -> tf.Variable:
    """Stock Keras gives `update_step` and `exclude_from_weight_decay` the inner variable, named as dense/kernel:0."""
    return variable.value if isinstance(variable, keras.Variable) else variable


# What a LossScaleOptimizer runs between `apply` and its inner optimizer.
SCALING_METHODS = ("_tf_apply", "_common_apply", "_stateful_handle_finite_grads", "_stateful_handle_non_finite_grads")


def replace_scaling(optimizer: keras.optimizers.LossScaleOptimizer, apply: Callable[..., None]) -> None:
    vars(optimizer)["_tf_apply"] = apply


def known_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def inner_optimizers(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Those that do its work, which for most is the optimizer itself."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return inner_optimizers(optimizer.inner_optimizer)
    return list(optimizer.optimizers) if isinstance(optimizer, keras.optimizers.MultiOptimizer) else [optimizer]


def optimizer_for(optimizer: keras.Optimizer, variable: keras.Variable) -> keras.Optimizer:
    """The inner optimizer that updates a variable."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return optimizer_for(optimizer.inner_optimizer, variable)
    if not isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return optimizer
    if optimizer.built:
        return optimizer.optimizers[optimizer._var_to_optimizer_idx[variable._value._unique_id]]
    return optimizer._optimizer_map(variable)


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
    vars(clone)["_tracker"] = tracking.Tracker(
        {"variables": (lambda value: isinstance(value, keras.Variable), clone._variables)}
    )
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        copy_of = cache(traceable_copy)
        vars(clone)["_inner_optimizers"] = list(map(copy_of, optimizer.optimizers))
        vars(clone)["_optimizer_map"] = lambda variable: copy_of(optimizer._optimizer_map(variable))
    return clone
