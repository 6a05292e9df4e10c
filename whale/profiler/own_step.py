"""Run a model's own `train_step`, `test_step` or `predict_step` symbolically."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.profiler import keras_internals, optimizer, tf_hooks, tf_internals
from whale.profiler.batches import tensors_of
from whale.profiler.keras_layers import restating_layers
from whale.profiler.origins import Origins
from whale.profiler.recurrent import marking_loops
from whale.profiler.scope import TracingScope, in_place_of
from whale.profiler.step_tapes import Hints, Tapes
from whale.profiler.user_code import blaming


class Version(NamedTuple):
    """One assignment. Later reads get a placeholder, so that each part of the step can take it in its own way."""

    variable: keras.Variable
    placeholder: tf.Tensor
    held: tf.Tensor  # the value, without a gradient
    trained: tf.Tensor  # the same, with its gradient passed to the variable
    ops: range  # the positions of those two's ops
    by_optimizer: bool


class StepScope(TracingScope):
    def __init__(self, graph: tf.Graph, listed: Iterable[keras.Variable], hints: Hints | None) -> None:
        super().__init__(graph, listed)
        self.tapes = Tapes(graph, self._current, self.aliases.owner, hints)
        self.versions: list[Version] = []
        self.optimizers: list[keras.Optimizer] = []  # that the step applied, without their inner ones
        self.has_built = False  # one of those
        self._is_applying = False

    def _current(self) -> Iterable[tuple[keras.Variable, tf.Tensor]]:
        return [(variable, self.assigned.get(key, self.placeholders[key])) for key, variable in self.variables.items()]

    def read(self, variable: keras.Variable) -> tf.Tensor:
        value = super().read(variable)
        self.tapes.notice_read(variable, value)
        return value

    def _as_read(self, variable: keras.Variable, value: tf.Tensor) -> tf.Tensor:
        start, is_weight = self._graph.version, keras_internals.is_watched_by_tapes(variable)
        held = trained = tf.stop_gradient(value)
        if is_weight and held.dtype.is_floating and not self._is_applying:
            trained = in_place_of(held, super().read(variable))
        placeholder = tf.compat.v1.placeholder(held.dtype, variable.shape)
        ops = range(start, self._graph.version)
        self.versions.append(Version(variable, placeholder, held, trained, ops, is_weight and self._is_applying))
        return placeholder

    def apply(
        self,
        original: Callable[..., None],
        applied: keras.Optimizer,
        grads: Sequence[Any],
        trainable_variables: Sequence[keras.Variable] | None = None,
    ) -> None:
        if self._is_applying:
            return original(applied, grads, trainable_variables)
        optimizer.refuse_own_scaling(applied, uses_scale=False)
        if not applied.built and trainable_variables and len(grads):
            with keras_internals.outside_trace():
                applied.build(list(trainable_variables))
            applied.built = self.has_built = True
        if applied not in self.optimizers:
            self.optimizers.append(applied)
        self.aliases.add(applied.variables)
        self._trained.update(id(self.aliases.owner(variable)) for variable in trainable_variables or ())
        self._is_applying = True
        try:
            return original(applied, grads, trainable_variables)
        finally:
            self._is_applying = False


class StepRun:
    """`results` are the tensors that the step returns, and `returned` is their structure."""

    def __init__(self, model: keras.Model, batch: Any, mode: str, hints: Hints) -> None:
        self.model, self.mode, self.graph = model, mode, tf_internals.tracing_graph("step")
        self.origins = Origins(self.graph)
        self.scope = StepScope(self.graph, model.variables, hints if mode == "train" else None)
        name, before = f"{keras_internals.STEP_PREFIXES[mode]}_step", _size(model)
        shapes = keras.tree.map_structure(lambda spec: spec and tuple(spec.shape), batch)

        def apply_scaled(scaling: keras.optimizers.LossScaleOptimizer, grads: Any, trainable_variables: Any) -> None:
            optimizer.apply_scaled(scaling, self.scope, grads, trainable_variables)

        with (
            self.graph.as_default(),
            self.scope,
            self.origins.observing(model),
            marking_loops(model) as self.loops,
            restating_layers(model),
            tf_hooks.following_tapes(self.scope.tapes),
            keras_internals.stateless_optimizers(apply_scaled),
            keras_internals.intercepting_updates(self.scope.apply),
            blaming(f"The {name} of {model.name} fails on a batch of shapes {shapes}", "Give it data that it accepts"),
        ):
            tensors = keras.tree.map_structure(lambda s: s and tf.compat.v1.placeholder(s.dtype, s.shape), batch)
            self.inputs = tensors_of(tensors)
            self.anchor = tf.stop_gradient(self.inputs[0])  # an op for a model's graph that would have none
            try:
                self.returned = getattr(model, name)(tensors)
                results = map(tf.convert_to_tensor, tensors_of(self.returned))
                self.results = [tf.stop_gradient(tensor) if mode == "predict" else tensor for tensor in results]
            finally:
                keras_internals.forget_losses(model)
            losses = [request.loss for request in self.scope.tapes.requests]
            self.total = tf.add_n([tf.cast(loss, tf.float32) for loss in losses]) if losses[1:] else None
        self.has_built = self.scope.has_built or _size(model) != before


def _size(model: keras.Model) -> tuple[int, int]:
    return len(model.variables), len(keras_internals.layers_of(model))
