"""Trace `compute_metrics` into a graph of its own, so that the model's graph is the same with metrics and without.

The model's assertions go there too. Like metrics they only look at a step, and must not limit how it is split.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from whale.errors import WhaleError
from whale.profiler import arrange
from whale.profiler.annotate import finish
from whale.profiler.flatten import Flattener, Known
from whale.profiler.nodes import Capture, Origin
from whale.profiler.scope import TracingScope

_ORIGIN = Origin("compute_metrics()")


class UntraceableMetricsError(WhaleError):
    """The metrics do something that a graph of plain ops cannot, so they need the predictions themselves."""


@dataclass(frozen=True)
class MetricTrace:
    """The graph's inputs are those of the model's graph, any from the update, and then the model's last outputs.

    Its outputs are the logs, and then a count of failures for each assertion.
    """

    model: keras.Model
    capture: Capture
    variables: list[keras.Variable]  # for each of the graph's
    logs: Any  # what `compute_metrics` returns, with a position in the graph's outputs for each value; or None
    assertions: list[str]  # what to say when each fails
    from_update: int = 0  # inputs
    own_losses: tuple[int, ...] | None = None  # of a step that the user wrote: the outputs that add up to its loss


def loss_names(logs: Iterable[str]) -> list[str]:
    """The logs that add up to a step's loss: "loss", or "total_loss", or else all that have "loss" in their name."""
    names = [name for name in logs if "loss" in str(name).lower()]
    return next(([name] for name in ("loss", "total_loss") if name in names), names)


class MetricRun:
    """One symbolic call of `compute_metrics`, after the model's own in the same graph.

    It has a scope of its own, because it sees each variable as the step has left it.
    """

    def __init__(self, model: keras.Model, model_scope: TracingScope) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._first = len(self._graph.get_operations())
        self._model, self._model_scope = model, model_scope
        self._scope = TracingScope(self._graph, [*model.variables, *model_scope.variables.values()])
        self._logs: Any = None
        self._values: list[tf.Tensor] = []

    def compute_metrics(self, x: Any, y: Any, predicted: Any, weights: Any) -> None:
        try:
            with self._scope:
                self._scope.losses = self._model_scope.losses
                self._logs = self._model.compute_metrics(x, y, predicted, sample_weight=weights)
                self._values = [tf.convert_to_tensor(value) for value in keras.tree.flatten(self._logs)]
        except Exception as error:  # if it is the user's own, Keras raises it again from the predictions
            raise UntraceableMetricsError(str(error)) from error
        if effect := next((op for op in self._graph.get_operations()[self._first :] if op.op_def.is_stateful), None):
            raise UntraceableMetricsError(f"The metrics run a {effect.type} op.")

    def flatten(
        self, flat: Flattener, known: Known, origin_at: Callable[[int], Origin], inputs: list[int], results: list[int]
    ) -> list[int]:
        """Add the metrics' ops, and return the tensors that they need of the model, whose own `results` are given.

        An op that only the metrics need, such as a final softmax, moves to their graph, unless it reads the model's
        variables or draws random numbers. They compute again what follows from the batch alone, such as a mask.
        """
        self._scope.declare(flat, known)
        wanted = [*self._values, *self._scope.assigned.values()]
        numbers = flat.add_graph(self._graph, known, wanted, lambda at: origin_at(at) if at < self._first else _ORIGIN)
        numbers = [*numbers[: len(self._values)], *flat.assertions, *numbers[len(self._values) :]]
        variables = {known[tensor.ref()] for tensor in self._model_scope.placeholders.values()}
        drawn = [tensor for node in flat.nodes if node.source.op_def.is_stateful for tensor in node.outputs]
        varying = arrange.downstream(flat.nodes, [*variables, *drawn])
        without_data = varying - arrange.downstream(flat.nodes, inputs)
        applying = [
            node.outputs[0]
            for node in flat.nodes
            if node.origin != _ORIGIN and (node.source.op_def.is_stateful or not without_data.isdisjoint(node.inputs))
        ]
        of_model = {tensor for node in arrange.live(flat.nodes, [*results, *applying]) for tensor in node.outputs}
        given = varying & of_model
        read = [*(tensor for node in arrange.live(flat.nodes, numbers, given) for tensor in node.inputs), *numbers]
        if not variables.isdisjoint(read):
            raise UntraceableMetricsError("The metrics read a variable as it was before the step.")
        self._outputs = numbers[: len(self._values) + len(flat.assertions)]
        return [tensor for tensor in dict.fromkeys(read) if tensor in given]

    def finish(self, flat: Flattener, known: Known, inputs: list[int]) -> MetricTrace:
        variables = list(self._scope.variables.values())
        records = [self._scope.record(variable, "seed", known) for variable in variables]
        capture = finish(flat, inputs, records, None, self._outputs)
        logs = self._logs and keras.tree.pack_sequence_as(self._logs, list(range(len(self._values))))
        return MetricTrace(self._model, capture, variables, logs, list(flat.assertions.values()))
