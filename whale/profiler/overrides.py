"""Refuse, by name, the parts of Keras's own path that a model or an optimizer replaces and that Whale would not run."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.profiler import keras_internals, preprocessing, tf_internals
from whale.profiler.keras_internals import is_overridden
from whale.profiler.scope import TracingScope
from whale.profiler.trace import trace_model


def function_name(mode: str) -> str:
    """The attribute in which Keras keeps the function for a mode's steps."""
    return f"{keras_internals.STEP_PREFIXES[mode]}_function"


def refuse_own_step(model: keras.Model, mode: str) -> None:
    """Refuse a model that makes its own function of its steps, since Whale's runs in its place."""
    function = function_name(mode)
    methods = (f"make_{function}", "_make_function")
    own = [name for name in methods if is_overridden(model, name, keras.Model)]
    if vars(model).get(function) is not None and not keras_internals.is_stock_function(vars(model)[function]):
        own.append(function)
    if own:
        raise InputError(
            f"{model.__class__.__name__} has its own {own[0]}, which Whale would not run. "
            f"Move its logic into {keras_internals.STEP_PREFIXES[mode]}_step or a callback."
        )


def refuse_other_execution(model: keras.Model) -> None:
    if model.run_eagerly:
        raise InputError(
            f"{model.name} is compiled with run_eagerly, but Whale runs its Python code only once for each shape. "
            "Compile it without run_eagerly."
        )
    if model.distribute_strategy is not tf.distribute.get_strategy() or tf.distribute.has_strategy():
        raise InputError(
            f"{model.name} is under a {type(model.distribute_strategy).__name__}, whose work Whale does itself. "
            "Build and train it outside the strategy's scope."
        )


def refuse_untrainable(model: keras.Model, name: str) -> None:
    if not model.compiled or (model.optimizer is None and not keras_internals.has_own_step(model, "train")):
        raise InputError(
            f"The model from {name} is not compiled. Call model.compile(optimizer, loss) before you return or save it."
        )
    refuse_own_step(model, "train")


def refuse_own_loop(model: keras.Model) -> None:
    """`run` and `verify` have a loop of their own in place of `fit`."""
    refuse_other_execution(model)
    if is_overridden(model, "fit", keras.Model, *preprocessing.task_classes(model)):
        raise InputError(
            f"{model.__class__.__name__} has its own fit, which `whale run` and `whale verify` would not call. "
            "Train with whale.parallelize(model).fit, which does."
        )


def refuse_training_in_metrics(model: keras.Model, spec: Any) -> None:
    """`verify` computes no metrics, which is harmless unless those change a weight."""
    if keras_internals.has_own_step(model, "train") or not is_overridden(model, "compute_metrics", keras.Model):
        return
    trace_model(model, spec)  # builds it, and says so if it cannot take this data
    graph = tf_internals.tracing_graph("metrics")
    with graph.as_default(), TracingScope(graph, model.variables) as scope:
        batch = keras.tree.map_structure(lambda s: s and tf.compat.v1.placeholder(s.dtype, s.shape), spec)
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        predicted = keras_internals.forward(model, x, True)
        scope.assigned.clear()
        with suppress(Exception):  # metrics need not be traceable in this way
            model.compute_metrics(x, y, predicted, sample_weight=sample_weight)
    keras_internals.forget_losses(model)
    if assigned := [weight.path for weight in model.weights if id(weight) in scope.assigned]:
        raise InputError(
            f"The compute_metrics of {model.__class__.__name__} assigns to {assigned[0]}, and `whale verify` "
            "would not call it. Train with whale.parallelize(model).fit, which does."
        )
