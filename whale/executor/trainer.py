"""Train, evaluate and predict with a Keras model under a plan, a batch at a time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.errors import WhaleError
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes
from whale.executor.results import LOSS
from whale.executor.shards import Shards
from whale.executor.step import Step
from whale.ir.graph import Graph
from whale.ir.program import Assignment, Program
from whale.ir.storage import Storage
from whale.ir.structure import Structure
from whale.profiler import keras_internals, optimizer
from whale.profiler.batches import spec_of, tensors_of
from whale.profiler.trace import Mode, Trace, trace_model

Bind = Callable[[Graph], tuple[Structure, Assignment]]
_KEPT_STEPS = 16  # shapes of batch whose routines stay compiled


class Outcome(NamedTuple):
    loss: tf.Tensor | None
    predictions: Any


class Trainer:
    """`bind` applies the plan to a graph. The model is traced at each real shape, so no batch size is assumed."""

    def __init__(self, model: keras.Model, bind: Bind, devices: Mapping[int, str]) -> None:
        self.model, self._bind, self._devices = model, bind, devices
        self._steps: OrderedDict[object, Step] = OrderedDict()
        self._stored: dict[int, Mapping[int, Storage]] = {}
        self._variables: dict[int, keras.Variable] = {}
        self._shards: Shards | None = None
        self._optimizer = optimizer.prepare(model.optimizer, model.trainable_variables)
        with tf.device(HOST_DEVICE):
            self._fixed_scale = tf.constant(model.optimizer.loss_scale_factor or 1.0, tf.float32)

    @property
    def shards(self) -> Shards:
        assert self._shards is not None
        return self._shards

    def is_compiled(self, batch: Any) -> bool:
        return _signature(batch, "train", False) in self._steps

    def step_for(self, batch: Any, mode: Mode = "train", with_predictions: bool = False) -> Step:
        key = _signature(batch, mode, with_predictions)
        if key not in self._steps:
            trace, program = self.place(trace_model(self.model, spec_of(batch), mode, with_predictions))
            context = Context(trace, Meshes(program.meshes, self._devices), self.shards, bool(self.model.jit_compile))
            self._steps[key] = Step(context, self._optimizer if mode == "train" else None, program)
            if len(self._steps) > _KEPT_STEPS:
                self._steps.popitem(last=False)
        self._steps.move_to_end(key)
        return self._steps[key]

    def place(self, trace: Trace) -> tuple[Trace, Program]:
        """Apply the plan to a trace. The first trace, which must be one of training, decides how weights are stored."""
        structure, assignment = self._bind(trace.capture.graph)
        rows = assignment.micro_batches(structure.graph.batch_size)[0]
        natural = Program(structure, assignment, rows)
        self._shards = self._shards or Shards(Meshes(natural.meshes, self._devices))
        stored = {}
        for index, variable in enumerate(trace.variables):
            stored[index] = self._stored.setdefault(id(variable), natural.holders(index))
            self._variables[id(variable)] = variable
            for storage in stored[index].values():
                self._shards.of(variable, storage.weight)
        return trace.with_graph(structure.graph), Program(structure, assignment, rows, stored)

    def train(self, batch: Any) -> float:
        return float(self.run(batch).loss)  # type: ignore[arg-type]

    def run(self, batch: Any, mode: Mode = "train", with_predictions: bool = False) -> Outcome:
        step = self.step_for(batch, mode, with_predictions)
        scales = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
        scale = self.shards.whole(self._optimizer.dynamic_scale) if scales else self._fixed_scale
        try:
            values = step(tensors_of(batch), scale)
        except tf.errors.OpError as error:
            raise _failure(error) from error
        if not with_predictions:
            return Outcome(values.get(LOSS), None)
        found = keras.tree.map_structure(lambda at: values.get(("output", at)), step.trace.predictions)
        return Outcome(values.get(LOSS), keras.tree.map_structure(keras_internals.with_mask, *found))

    def value_of(self, variable: keras.Variable) -> tf.Tensor:
        return self.shards.whole(variable)

    def held_bytes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """The bytes of weights, and of optimizer state, on each TensorFlow device."""
        slots = [variable for variable in self._optimizer.variables if len(variable.shape)]
        return self.shards.bytes_by_device(self.model.weights), self.shards.bytes_by_device(slots)

    def _pairs(self, with_optimizer: bool) -> list[tuple[keras.Variable, keras.Variable]]:
        """Each of the Keras model's variables, with the one whose shards stand for it."""
        pairs = [(variable, variable) for variable in self._variables.values()]
        if with_optimizer:
            if not self.model.optimizer.built:
                self.model.optimizer.build(self.model.trainable_variables)
            pairs += zip(self.model.optimizer.variables, self._optimizer.variables, strict=True)
        return pairs

    def write_back(self, with_optimizer: bool = True) -> keras.Model:
        """Gather the weights, and the optimizer's state, into the Keras model, on the host."""
        with tf.device(HOST_DEVICE):
            for step in dict.fromkeys((False, with_optimizer)):  # an optimizer is built on allocated weights
                for own, traced in self._pairs(step)[len(self._variables) * step :]:
                    keras_internals.store_value(own, self.value_of(traced))
        return self.model

    def reload(self, with_optimizer: bool) -> None:
        """Take over what was changed in the Keras model since `write_back`."""
        for own, traced in self._pairs(with_optimizer):
            self.shards.load(traced, keras_internals.current_value(own))


def _signature(batch: Any, mode: Mode, with_predictions: bool) -> object:
    leaves = keras.tree.flatten_with_path(batch)
    return mode, with_predictions, *((path, *t.shape, t.dtype) for path, t in leaves if t is not None)


def _failure(error: tf.errors.OpError) -> WhaleError:
    lines = [line.strip() for line in error.message.splitlines()]
    cause = next((line for line in reversed(lines) if line and not line.startswith("[[")), "no message")
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return WhaleError(f"A device ran out of memory: {cause}. Lower micro_batch_size, or add recompute=full.")
    return WhaleError(f"A training step failed: {cause.rstrip('.')}. Check the data's values, such as labels and ids.")
