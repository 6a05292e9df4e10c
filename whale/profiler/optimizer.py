"""Trace the user's own optimizer to plain ops, which the op rules can shard like any others."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.ir.graph import Update
from whale.ir.update import update_costs
from whale.profiler import keras_internals, tf_internals
from whale.profiler.annotate import finish
from whale.profiler.flatten import Flattener
from whale.profiler.nodes import Capture, Origin
from whale.profiler.scope import TracingScope
from whale.profiler.user_code import blaming

RowCounts = tuple[int | None, ...]  # of a sparse gradient: how many rows each lookup contributes, if that is fixed
_own_steps: WeakKeyDictionary[keras.Model, tuple[list[keras.Optimizer], list[keras.Variable]]] = WeakKeyDictionary()


class Gradient(NamedTuple):
    variable: keras.Variable
    row_counts: RowCounts = ()


@dataclass(frozen=True)
class UpdateTrace:
    """The graph's inputs are, for each gradient, its dense value or else the values and ids of each lookup."""

    capture: Capture
    variables: list[keras.Variable]

    def costs(self, weights: Sequence[keras.Variable], optimizers: Sequence[keras.Optimizer]) -> dict[int, Update]:
        """What it spends on each of the weights that it updates, by the weight's id."""
        graph = self.capture.graph
        tensors = {id(found): record.tensor for found, record in zip(self.variables, graph.variables, strict=True)}
        state = [tensors[id(v)] for optimizer in optimizers for v in optimizer.variables if id(v) in tensors]
        updated = {id(weight): tensors[id(weight)] for weight in weights if id(weight) in tensors}
        costs = update_costs(graph, updated.values(), state)
        return {key: costs[tensor] for key, tensor in updated.items()}


def note_step(model: keras.Model, applied: Sequence[keras.Optimizer], changed: Iterable[keras.Variable]) -> None:
    """Remember what a model's own `train_step` applies and assigns, since the model need not list either."""
    _own_steps[model] = list(applied), list(changed)


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """The optimizers that training applies. A model's own `train_step` must have been traced."""
    if keras_internals.has_own_step(model, "train"):
        return list(_own_steps[model][0]) if model in _own_steps else []
    return [] if getattr(model, "optimizer", None) is None else [model.optimizer]


def state_of(model: keras.Model) -> list[keras.Variable]:
    """Everything that training can change: weights, seeds, and the optimizers' variables, which are built for this."""
    optimizers = optimizers_of(model)
    for found in optimizers:
        _build(found, model.trainable_weights)
    changed = _own_steps[model][1] if model in _own_steps else []
    listed = (*model.variables, *(variable for found in optimizers for variable in found.variables), *changed)
    return list({id(variable): variable for variable in listed}.values())


def _build(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> None:
    if not optimizer.built:
        with keras_internals.without_allocating():
            optimizer.build(list(variables))
        optimizer.built = True


def refuse_own_scaling(optimizer: keras.Optimizer, uses_scale: bool = True) -> None:
    """With `uses_scale`, Whale scales the loss itself, where a step of the user's would call `scale_loss`."""
    base, names = keras.Optimizer, ["scale_loss"] if uses_scale else []
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        base, names = keras.optimizers.LossScaleOptimizer, [*names, *keras_internals.SCALING_METHODS]
    for name in names:
        if keras_internals.is_overridden(optimizer, name, base):
            raise InputError(
                f"{type(optimizer).__name__} has its own {name}, which Whale would not run. Use loss_scale_factor or "
                "Keras's LossScaleOptimizer, or change the gradients in apply_gradients."
            )


def prepare(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> keras.Optimizer:
    """Return a copy of the optimizer, built for `variables` without allocating its state."""
    refuse_own_scaling(optimizer)
    clone = keras_internals.traceable_copy(optimizer)
    if not clone.built and variables:
        with keras_internals.without_allocating():
            clone.build(list(variables))
    return clone


def build(optimizer: keras.Optimizer, variables: Sequence[keras.Variable]) -> keras.Optimizer:
    """Build the user's own optimizer, as a first step would, and return a copy to trace that shares its variables."""
    _build(optimizer, variables)
    clone = prepare(optimizer, variables)
    vars(clone)["trained_variables"] = list(variables)
    return clone


def trace_update(optimizer: keras.Optimizer, gradients: Sequence[Gradient]) -> UpdateTrace:
    """Trace one step of an optimizer from `prepare`."""
    graph = tf_internals.tracing_graph("update")
    inputs: list[tf.Tensor] = []
    failure = blaming(f"Whale cannot trace the optimizer {type(optimizer).__name__}", "Write it with keras.ops")
    listed = [*optimizer.variables, *(gradient.variable for gradient in gradients)]
    with graph.as_default(), TracingScope(graph, listed) as scope, failure, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting sparse IndexedSlices")
        values = {id(gradient.variable): placeholders(gradient, inputs) for gradient in gradients}
        # As in Keras's train_step, a weight on which the loss does not depend is listed too, with None.
        variables = vars(optimizer).get("trained_variables") or [gradient.variable for gradient in gradients]
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            keras_internals.replace_scaling(optimizer, partial(apply_scaled, optimizer, scope))
        optimizer.apply_gradients(zip([values.get(id(variable)) for variable in variables], variables, strict=True))
    flat = Flattener()
    known = {tensor.ref(): flat.new_tensor(tensor) for tensor in inputs}
    scope.declare(flat, known)
    flat.add_graph(graph, known, list(scope.assigned.values()), lambda _: Origin(optimizer.name))
    if flat.assertions:
        raise InputError(
            f"The optimizer {type(optimizer).__name__}, or a constraint, has an assertion that Whale would not run. "
            "Remove it, or assert in the model's own train_step."
        )
    records = [scope.record(variable, "frozen", known) for variable in scope.variables.values()]
    capture = finish(flat, [known[tensor.ref()] for tensor in inputs], records)
    return UpdateTrace(capture, list(scope.variables.values()))


def placeholders(gradient: Gradient, inputs: list[tf.Tensor]) -> tf.Tensor | tf.IndexedSlices:
    shape, dtype = tuple(gradient.variable.shape), gradient.variable.dtype
    if not gradient.row_counts:
        inputs.append(tf.compat.v1.placeholder(dtype, shape))
        return inputs[-1]
    first = len(inputs)
    for rows in gradient.row_counts:
        inputs += [tf.compat.v1.placeholder(dtype, (rows, *shape[1:])), tf.compat.v1.placeholder(tf.int32, (rows,))]
    return tf.IndexedSlices(tf.concat(inputs[first::2], 0), tf.concat(inputs[first + 1 :: 2], 0), tf.constant(shape))


def apply_scaled(
    optimizer: keras.optimizers.LossScaleOptimizer,
    scope: TracingScope,
    gradients: Sequence[tf.Tensor | None],
    variables: Sequence[keras.Variable] | None,
) -> None:
    """Keras's dynamic loss scaling without its conditions, so that every device skips the same steps."""
    scale, count = scope.read(optimizer.dynamic_scale), scope.read(optimizer.step_counter)
    if keras_internals.is_overridden(optimizer, "check_finite", keras.optimizers.LossScaleOptimizer):
        finite = optimizer.check_finite(gradients)
    else:
        values = [g.values if isinstance(g, tf.IndexedSlices) else g for g in gradients if g is not None]
        finite = tf.add_n([tf.reduce_sum(tf.cast(~tf.math.is_finite(value), tf.float32)) for value in values]) < 1
    variables = variables or keras_internals.known_variables(optimizer)
    unscaled = [
        gradient if gradient is None or variable.overwrite_with_gradient else keras.ops.divide(gradient, scale)
        for gradient, variable in zip(gradients, variables, strict=True)
    ]
    apply = partial(optimizer.inner_optimizer.apply, unscaled, trainable_variables=variables)
    scope.choose(finite, apply, lambda: None)
    grows = tf.equal(count, optimizer.dynamic_growth_steps - 1)
    optimizer.step_counter.assign(tf.where(finite & ~grows, count + 1, tf.zeros_like(count)))
    optimizer.dynamic_scale.assign(scale * tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5))


def costs_of(optimizer: keras.Optimizer, gradients: Sequence[Gradient]) -> dict[int, Update]:
    """What the optimizer would spend on each of these variables, by its id. The optimizer stays as it is."""
    variables = [gradient.variable for gradient in gradients]
    clone = prepare(optimizer, variables)
    if keras_internals.inner_optimizers(clone)[1:]:  # a MultiOptimizer wants all that it knows
        vars(clone)["trained_variables"] = keras_internals.known_variables(clone)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Gradients do not exist")
        return trace_update(clone, gradients).costs(variables, [clone])
