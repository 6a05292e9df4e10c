"""Trace a model's forward pass and loss for one shape of batch."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.ir.graph import Graph
from whale.profiler import arrange, keras_internals, tf_internals
from whale.profiler.annotate import finish
from whale.profiler.flatten import Flattener, Origin
from whale.profiler.nodes import Capture
from whale.profiler.scope import Role, TracingScope
from whale.profiler.user_code import blaming

_LONGEST_UNROLLED = 256  # steps of a recurrent layer


@dataclass(frozen=True)
class Trace:
    capture: Capture
    variables: list[keras.Variable]  # for each of the graph's
    loss_elements: int  # Keras trains on the sum of an unreduced loss, and reports its mean

    def with_graph(self, graph: Graph) -> Trace:
        return replace(self, capture=replace(self.capture, graph=graph))


def trace_model(model: keras.Model, batch: Any) -> Trace:
    """`batch` is what the dataset yields, with a `tf.TensorSpec` for each tensor."""
    with keras_internals.without_allocating():
        if not all(layer.built for layer in (model, *keras_internals.layers_of(model))):
            _run(model, batch)  # creates the variables and layers that wait for a first call
        graph, scope, inputs, loss, origins = _run(model, batch)
    roles: dict[int, Role] = {id(variable): "frozen" for variable in model.weights}
    roles.update((id(variable), "trainable") for variable in model.trainable_weights)
    variables = {id(variable): variable for variable in (*model.weights, *model.variables)}
    for key, variable in variables.items():
        scope.placeholder(variable)
        if roles.get(key) == "trainable" and key in scope.assigned:
            raise InputError(
                f"The model assigns to its trainable weight {variable.path} in the forward pass, which Whale cannot "
                "train correctly. Use a constraint, or compute the new value without assigning it."
            )
    flat = Flattener()
    known = {tensor.ref(): flat.new_tensor(tensor) for tensor in inputs}
    scope.declare(flat, known, model.trainable_weights)
    with graph.as_default():
        total = tf.reduce_sum(loss) if loss.shape.rank else loss
    outputs = flat.add_graph(graph, known, [total, *scope.assigned.values()], origins.at)
    # A variable that the model does not track matters only if the loss reads it; a metric's does not.
    read = {tensor for node in arrange.live(flat.nodes, outputs[:1]) for tensor in node.inputs}
    variables.update((key, v) for key, v in scope.variables.items() if known[scope.placeholders[key].ref()] in read)
    records = [scope.record(variable, roles.get(key, "seed"), known) for key, variable in variables.items()]
    if outputs[0] not in flat.trained:
        raise InputError(
            f"The loss of {model.name} depends on no trainable weight, so there is nothing to train. "
            "Set trainable = True on some layer."
        )
    capture = finish(flat, [known[tensor.ref()] for tensor in inputs], records, outputs[0])
    return Trace(capture, list(variables.values()), loss.shape.num_elements())


class _Origins:
    """Which layer was running when each op was made."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._stack = [Origin("")]
        self._starts, self._origins = [0], [Origin("")]

    def enter(self, name: str, in_batch_norm: bool = False) -> None:
        self._stack.append(Origin(f"{self._stack[-1].layer}/{name}".lstrip("/"), in_batch_norm))
        self._mark()

    def leave(self) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._starts.append(self._graph.version)
        self._origins.append(self._stack[-1])

    def at(self, position: int) -> Origin:
        return self._origins[bisect_right(self._starts, position) - 1]


def _run(model: keras.Model, batch: Any) -> tuple[tf.Graph, TracingScope, list[tf.Tensor], tf.Tensor, _Origins]:
    graph = tf_internals.tracing_graph("model")
    origins = _Origins(graph)
    shapes = keras.tree.map_structure(lambda spec: spec and tuple(spec.shape), batch)
    with graph.as_default(), TracingScope(graph) as scope, _observing(model, origins):
        tensors = keras.tree.map_structure(
            lambda spec: spec and tf.compat.v1.placeholder(spec.dtype, spec.shape), batch
        )
        with blaming(f"{model.name} cannot train on a batch of shapes {shapes}", "Give it data that `fit` accepts"):
            x, y, weights = keras.utils.unpack_x_y_sample_weight(tensors)
            try:
                loss = keras_internals.training_loss(model, x, y, weights, lambda: origins.enter(arrange.LOSS))
            finally:
                keras_internals.forget_losses(model)
    return graph, scope, [tensor for tensor in keras.tree.flatten(tensors) if tensor is not None], loss, origins


@contextmanager
def _observing(model: keras.Model, origins: _Origins) -> Iterator[None]:
    """Note each layer's calls while tracing. Only these instances change, and only for that long."""
    layers = keras_internals.layers_of(model)
    own_calls = [vars(layer).get("call") for layer in layers]
    for layer in layers:
        vars(layer)["call"] = _observed(layer, layer.call, origins)
    try:
        yield
    finally:
        for layer, own in zip(layers, own_calls, strict=True):
            del vars(layer)["call"]
            if own:
                vars(layer)["call"] = own


def _observed(layer: keras.Layer, call: Callable[..., Any], origins: _Origins) -> Callable[..., Any]:
    @functools.wraps(call)
    def observed(*args: Any, **kwargs: Any) -> Any:
        # Unrolled, a recurrent layer is plain ops, which split by batch; a loop would stay whole.
        unroll = isinstance(layer, keras.layers.RNN) and not layer.unroll
        unroll = unroll and 1 < keras.tree.flatten([args, kwargs.get("sequences")])[0].shape[1] <= _LONGEST_UNROLLED
        origins.enter(layer.name, isinstance(layer, keras.layers.BatchNormalization))
        if unroll:
            layer.unroll = True
        try:
            return call(*args, **kwargs)
        finally:
            origins.leave()
            if unroll:
                layer.unroll = False

    return observed
