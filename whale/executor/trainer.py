"""Train a Keras model under a plan, a batch at a time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from whale.errors import WhaleError
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Meshes
from whale.executor.shards import Shards
from whale.executor.stages import Context
from whale.executor.step import Step
from whale.ir.graph import Graph
from whale.ir.instructions import Home
from whale.ir.program import Assignment, Program, Stored
from whale.ir.structure import Structure
from whale.profiler import keras_internals, optimizer
from whale.profiler.batches import spec_of, tensors_of
from whale.profiler.trace import trace_model

Bind = Callable[[Graph], tuple[Structure, Assignment]]
_KEPT_STEPS = 16  # shapes of batch whose routines stay compiled


class Trainer:
    """`bind` applies the plan to a graph. The model is traced at each real shape, so no batch size is assumed."""

    def __init__(self, model: keras.Model, bind: Bind, devices: Mapping[int, str]) -> None:
        self.model, self._bind, self._devices = model, bind, devices
        self._steps: OrderedDict[object, Step] = OrderedDict()
        self._stored: dict[int, Mapping[int, Any]] = {}
        self._variables: dict[int, keras.Variable] = {}
        self._shards: Shards | None = None
        self._optimizer: keras.Optimizer | None = None

    def is_compiled(self, batch: Any) -> bool:
        return _signature(batch) in self._steps

    def step_for(self, batch: Any) -> Step:
        key = _signature(batch)
        if key not in self._steps:
            self._steps[key] = self._compile(spec_of(batch))
            if len(self._steps) > _KEPT_STEPS:
                self._steps.popitem(last=False)
        self._steps.move_to_end(key)
        return self._steps[key]

    def train(self, batch: Any) -> float:
        step = self.step_for(batch)
        try:
            return float(step(tensors_of(batch), self._loss_scale()))
        except tf.errors.OpError as error:
            raise _failure(error) from error

    def _compile(self, spec: Any) -> Step:
        trace = trace_model(self.model, spec)
        structure, assignment = self._bind(trace.capture.graph)
        rows = assignment.micro_batches(structure.graph.batch_size)[0]
        # The first shape decides how each variable is stored; later ones keep to that.
        natural = Program(structure, assignment, rows)
        stored: Stored = {
            index: self._stored.setdefault(id(variable), natural.holders(index))
            for index, variable in enumerate(trace.variables)
        }
        meshes = Meshes(natural.meshes, self._devices)
        self._shards = self._shards or Shards(meshes)
        self._optimizer = self._optimizer or optimizer.prepare(self.model.optimizer, self.model.trainable_variables)
        for index, variable in enumerate(trace.variables):
            self._variables[id(variable)] = variable
            for stage, layout in stored[index].items():
                self._shards.of(variable, Home(stage, layout))
        context = Context(trace.with_graph(structure.graph), meshes, self._shards)
        return Step(context, self._optimizer, Program(structure, assignment, rows, stored))

    def _loss_scale(self) -> tf.Tensor:
        assert self._optimizer is not None and self._shards is not None
        if isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer):
            return self._shards.whole(self._optimizer.dynamic_scale)
        with tf.device(HOST_DEVICE):
            return tf.constant(self._optimizer.loss_scale_factor or 1.0, tf.float32)

    def value_of(self, variable: keras.Variable) -> tf.Tensor:
        assert self._shards is not None
        return self._shards.whole(variable)

    def held_bytes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """The bytes of weights, and of optimizer state, on each TensorFlow device."""
        assert self._optimizer is not None and self._shards is not None
        slots = [variable for variable in self._optimizer.variables if len(variable.shape)]
        return self._shards.bytes_by_device(self.model.weights), self._shards.bytes_by_device(slots)

    def write_back(self) -> keras.Model:
        """Gather the weights, the seeds and the optimizer's state into the Keras model, on the host."""
        assert self._optimizer is not None
        with tf.device(HOST_DEVICE):
            for variable in self._variables.values():
                keras_internals.store_value(variable, self.value_of(variable))
            if not self.model.optimizer.built:
                self.model.optimizer.build(self.model.trainable_variables)
            for own, traced in zip(self.model.optimizer.variables, self._optimizer.variables, strict=True):
                keras_internals.store_value(own, self.value_of(traced))
        return self.model


def _signature(batch: Any) -> object:
    return tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors_of(batch))


def _failure(error: tf.errors.OpError) -> WhaleError:
    lines = [line.strip() for line in error.message.splitlines()]
    cause = next((line for line in reversed(lines) if line and not line.startswith("[[")), "no message")
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return WhaleError(f"A device ran out of memory: {cause}. Lower micro_batch_size, or add recompute=full.")
    return WhaleError(f"A training step failed: {cause.rstrip('.')}. Check the data's values, such as labels and ids.")
