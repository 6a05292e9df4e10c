"""Train, evaluate and predict with a Keras model under a plan, a batch at a time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes
from whale.executor.network import Network
from whale.executor.results import LOSS
from whale.executor.shards import Shards, slices
from whale.executor.step import Step, Timeline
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

    def __init__(self, model: keras.Model, bind: Bind, devices: Mapping[int, str], xla: bool) -> None:
        self.model, self._bind, self.devices, self._xla = model, bind, devices, xla
        self.network = Network.current
        self._steps: OrderedDict[object, Step] = OrderedDict()
        self._stored: dict[int, Mapping[int, Storage]] = {}
        self._variables: dict[int, keras.Variable] = {}
        self._shards: Shards | None = None
        self._trained = list(model.trainable_variables)
        self._own_optimizer, self._optimizer = model.optimizer, optimizer.prepare(model.optimizer, self._trained)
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
            context = Context(trace, Meshes(program.meshes, self.devices, self.network), self.shards, self._xla)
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
        self._shards = self._shards or Shards(Meshes(natural.meshes, self.devices, self.network))
        stored = {}
        for index, variable in enumerate(trace.variables):
            stored[index] = self._stored.setdefault(id(variable), natural.holders(index))
            self._variables[id(variable)] = variable
            for storage in stored[index].values():
                self._shards.of(variable, storage.weight)
        return trace.with_graph(structure.graph), Program(structure, assignment, rows, stored)

    def train(self, batch: Any, timeline: Timeline | None = None) -> float:
        return float(self.run(batch, timeline=timeline).loss)  # type: ignore[arg-type]

    def run(
        self, batch: Any, mode: Mode = "train", with_predictions: bool = False, timeline: Timeline | None = None
    ) -> Outcome:
        with self.network.failing_together():
            step = self.step_for(batch, mode, with_predictions)
            scales = isinstance(self._optimizer, keras.optimizers.LossScaleOptimizer)
            scale = self.shards.whole(self._optimizer.dynamic_scale) if scales else self._fixed_scale
            values = step(tensors_of(batch), scale, timeline)
        if not with_predictions:
            return Outcome(values.get(LOSS), None)
        found = keras.tree.map_structure(lambda at: values.get(("output", at)), step.trace.predictions)
        return Outcome(values.get(LOSS), keras.tree.map_structure(keras_internals.with_mask, *found))

    def value_of(self, variable: keras.Variable) -> tf.Tensor:
        return self.shards.whole(variable)

    @property
    def state(self) -> list[keras.Variable]:
        """Everything that a step can change: weights, seeds, and the optimizer's variables."""
        return [*self.model.variables, *self._optimizer.variables]

    def held_bytes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """The bytes of weights, and of optimizer state, on each TensorFlow device."""
        slots = [variable for variable in self._optimizer.variables if len(variable.shape)]
        return self.shards.bytes_by_device(self.model.weights), self.shards.bytes_by_device(slots)

    def _optimizer_pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        """Each variable of the user's optimizer, with that of the traced copy whose shards stand for it."""
        if not self._own_optimizer.built:
            self._own_optimizer.build(self._trained)
        return list(zip(self._own_optimizer.variables, self._optimizer.variables, strict=True))

    def write_back(self, with_optimizer: bool = True, keep: bool = True) -> keras.Model:
        """Gather the weights, and the optimizer's state, into the Keras model. Without `keep`, only help others to."""
        self.network.meet("gathering of the weights", with_optimizer)
        with tf.device(HOST_DEVICE):
            self._gather([(variable, variable) for variable in self._variables.values()], keep)
            if with_optimizer:
                self._gather(self._optimizer_pairs() if keep else [(v, v) for v in self._optimizer.variables], keep)
        return self.model

    def _gather(self, pairs: list[tuple[keras.Variable, keras.Variable]], keep: bool) -> None:
        for own, traced in pairs:
            value = self.value_of(traced)
            if keep:
                keras_internals.store_value(own, value)

    def reload(self, with_optimizer: bool) -> None:
        """Take over what was changed in the Keras model since `write_back`."""
        pairs = [(variable, variable) for variable in self._variables.values()]
        for own, traced in pairs + (self._optimizer_pairs() if with_optimizer else []):
            whole = self.network.same("next variable", np.asarray(keras_internals.current_value(own)))
            self.shards.load(traced, lambda bounds, whole=whole: np.array(whole[slices(bounds)]))  # type: ignore[misc]


def _signature(batch: Any, mode: Mode, with_predictions: bool) -> object:
    leaves = keras.tree.flatten_with_path(batch)
    return mode, with_predictions, *((path, *t.shape, t.dtype) for path, t in leaves if t is not None)
