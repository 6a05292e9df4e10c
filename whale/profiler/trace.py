"""Trace a model's forward pass and loss for one shape of batch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.ir.graph import Graph
from whale.profiler import arrange, keras_internals, tf_internals
from whale.profiler.annotate import finish
from whale.profiler.batches import tensors_of
from whale.profiler.flatten import Flattener
from whale.profiler.keras_layers import restating_layers
from whale.profiler.metrics import MetricRun, MetricTrace, UntraceableMetricsError
from whale.profiler.nodes import Capture
from whale.profiler.origins import Origins
from whale.profiler.recurrent import marking_loops
from whale.profiler.scope import Role, TracingScope, refuse_lookups_in
from whale.profiler.step_parts import OwnStep, trace_own_step
from whale.profiler.user_code import blaming
from whale.profiler.varying import Example, FixedShapesError, Sizes

Mode = Literal["train", "evaluate", "predict"]


@dataclass(frozen=True)
class Trace:
    capture: Capture
    variables: list[keras.Variable]  # for each of the graph's
    loss_elements: int  # Keras trains on the sum of an unreduced loss, and reports its mean
    predictions: Any  # the model's outputs and their masks, with a position in the graph's outputs for each tensor
    metrics: MetricTrace | None = None  # with assertions; what they need follows the predictions in the outputs
    own: OwnStep | None = None  # the rest of a step that the user wrote
    varying: Mapping[int, int] | None = None  # with open dims: the elements in the example of each tensor that has one

    @property
    def predicted(self) -> tuple[int, ...]:
        """The graph's outputs that are predictions or their masks."""
        return self.capture.graph.outputs[: sum(at is not None for at in keras.tree.flatten(self.predictions))]

    @property
    def asserts(self) -> bool:
        return bool(self.metrics and self.metrics.assertions)

    def with_graph(self, graph: Graph) -> Trace:
        return replace(self, capture=replace(self.capture, graph=graph))


class _Run:
    """One symbolic run of the model."""

    def __init__(self, model: keras.Model, batch: Any, mode: Mode, with_metrics: bool = False) -> None:
        self.graph = tf_internals.tracing_graph("model")
        self.origins, self.loss = Origins(self.graph), None
        shapes = keras.tree.map_structure(lambda spec: spec and tuple(spec.shape), batch)
        failure = blaming(
            f"{model.name} cannot {mode} on a batch of shapes {shapes}", "Give it data that Keras accepts"
        )
        with (
            self.graph.as_default(),
            TracingScope(self.graph, model.variables, model.trainable_weights if mode == "train" else ()) as self.scope,
            self.origins.observing(model),
            marking_loops(model) as self.loops,
            restating_layers(model),
            failure,
        ):
            tensors = keras.tree.map_structure(lambda s: s and tf.compat.v1.placeholder(s.dtype, s.shape), batch)
            self.inputs = tensors_of(tensors)
            x, y, weights = keras.utils.unpack_x_y_sample_weight(tensors)
            try:
                self.predicted = keras_internals.forward(model, x, mode == "train")
                self.masks = keras.tree.map_structure(keras_internals.mask_of, self.predicted)
                self.origins.start_loss()
                if mode != "predict":
                    self.loss = keras_internals.loss(model, x, y, self.predicted, weights, mode == "train")
                    self.total = tf.reduce_sum(self.loss) if self.loss.shape.rank else self.loss
                self.metrics = MetricRun(model, self.scope)
                if with_metrics:
                    self.metrics.compute_metrics(x, y, self.predicted, weights)
            finally:
                keras_internals.forget_losses(model)


def trace_model(
    model: keras.Model, batch: Any, mode: Mode = "train", with_predictions: bool = False, example: Example | None = None
) -> Trace:
    """`batch` is what the dataset yields, with a `tf.TensorSpec` for each tensor. An `example` sizes open dims."""
    return _trace(model, batch, mode, with_predictions, False, example)


def trace_with_metrics(model: keras.Model, batch: Any, mode: Mode, example: Example | None = None) -> Trace:
    """A trace with the model's metrics, or else with the predictions that they need."""
    with suppress(UntraceableMetricsError):
        return _trace(model, batch, mode, False, True, example)
    return trace_model(model, batch, mode, True, example)


def _trace(
    model: keras.Model, batch: Any, mode: Mode, with_predictions: bool, with_metrics: bool, example: Example | None
) -> Trace:
    if keras_internals.has_own_step(model, mode):
        parts = trace_own_step(model, batch, mode, example)
        trace, sizes = (
            Trace(parts.capture, parts.variables, 1, parts.predictions, parts.metrics, parts.step),
            parts.sizes,
        )
    else:
        trace, sizes = _trace_stock_step(model, batch, mode, with_predictions, with_metrics, example)
    if sizes is None:
        return trace
    capture, metrics, varying = sizes.opened(trace.capture, trace.metrics)
    return replace(trace, capture=capture, metrics=metrics, varying=varying)


def _trace_stock_step(
    model: keras.Model, batch: Any, mode: Mode, with_predictions: bool, with_metrics: bool, example: Example | None
) -> tuple[Trace, Sizes | None]:
    with keras_internals.without_allocating():
        if not all(layer.built for layer in (model, *keras_internals.layers_of(model))):
            _Run(model, batch, mode)  # creates the variables and layers that wait for a first call
        run = _Run(model, batch, mode, with_metrics)
    scope = run.scope
    roles: dict[int, Role] = {id(variable): "frozen" for variable in model.weights}
    roles.update((id(variable), "trainable") for variable in model.trainable_weights)
    variables = {id(variable): variable for variable in (*model.weights, *model.variables)}
    for key, variable in variables.items():
        scope.placeholder(variable)
        if mode == "train" and roles.get(key) == "trainable" and key in scope.assigned:
            refuse_lookups_in(variable, scope.assigned[key])
    # Those that the model does not list, such as a metric's or the global seed, live on the host with the seeds.
    variables |= scope.variables
    flat = Flattener(run.loops)
    known = {tensor.ref(): flat.new_tensor(tensor) for tensor in run.inputs}
    scope.declare(flat, known, model.trainable_weights if mode == "train" else ())
    predictions = (run.predicted, run.masks) if with_predictions else ()
    outputs, losses = tensors_of(predictions), [] if run.loss is None else [run.total]
    numbers = flat.add_graph(run.graph, known, [*outputs, *losses, *scope.assigned.values()], run.origins.at)
    loss = numbers[len(outputs)] if losses else None
    if mode == "train" and loss not in flat.trained:
        raise InputError(
            f"The loss of {model.name} depends on no trainable weight, so there is nothing to train. "
            "Set trainable = True on some layer."
        )
    records = [scope.record(variable, roles.get(key, "seed"), known) for key, variable in variables.items()]
    inputs = [known[tensor.ref()] for tensor in run.inputs]
    observes = with_metrics or flat.assertions
    observed = run.metrics.flatten(flat, known, run.origins.at, inputs, numbers) if observes else []
    sizes = example and Sizes(flat, inputs, example)
    capture = finish(flat, inputs, records, loss, [*numbers[: len(outputs)], *observed], arrange.for_planning)
    metrics = run.metrics.finish(flat, known, [*inputs, *observed]) if observes else None
    positions = iter(range(len(outputs)))
    numbered = keras.tree.map_structure(lambda tensor: None if tensor is None else next(positions), predictions)
    loss_elements = 1 if run.loss is None else run.loss.shape.num_elements()
    if loss_elements is None and example:
        raise FixedShapesError("The loss is not reduced, and its size varies.")
    return Trace(capture, list(variables.values()), loss_elements, numbered, metrics), sizes
