"""Train, evaluate and predict with a Keras model under a plan, a batch at a time."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes
from whale.executor.network import Network
from whale.executor.results import LOSS
from whale.executor.rounds import RoundsStep
from whale.executor.shards import Shards
from whale.executor.step import Step, Timeline, micro_batch_programs
from whale.executor.step_cache import AnyStep, Opening, StepCache
from whale.executor.streams import Streams
from whale.executor.varying import Spread, check_program, with_varying_kernels
from whale.ir.graph import Graph
from whale.ir.instructions import HOST
from whale.ir.microbatches import CoupledError
from whale.ir.program import Assignment, Program
from whale.ir.storage import Storage
from whale.ir.structure import Structure
from whale.profiler import keras_internals, optimizer
from whale.profiler.batches import tensors_of
from whale.profiler.tf_views import Fixed
from whale.profiler.trace import Mode, Trace, trace_model, trace_with_metrics
from whale.profiler.varying import Example, FixedShapesError

Bind = Callable[[Graph], tuple[Structure, Assignment]]


class Outcome(NamedTuple):
    loss: tf.Tensor | None
    predictions: Any
    logs: Any = None  # in place of the predictions, where the step has updated the metrics itself


class Trainer:
    """`bind` applies the plan to a graph. The model is traced at each real size of batch, so none is assumed."""

    def __init__(self, model: keras.Model, bind: Bind, devices: Mapping[int, str], xla: bool) -> None:
        self.model, self._bind, self.devices, self._xla = model, bind, devices, xla
        self.network = Network.current
        self._caches: dict[tuple[Mode, bool], StepCache] = {}
        self._has_one_device = len(devices.keys() - {HOST}) == 1
        self._slices = False  # whether the plan has micro-batches
        self._stored: dict[int, Mapping[int, Storage]] = {}
        self._shards: Shards | None = None
        self._own_optimizer = getattr(model, "optimizer", None)
        self._has_own_training = keras_internals.has_own_step(model, "train")
        free_devices(model)

    @cached_property
    def _optimizer(self) -> keras.Optimizer:
        """A copy that can be traced, with the variables of the user's own. As in Keras, training builds them."""
        return optimizer.build(self._own_optimizer, self.model.trainable_weights)

    @cached_property
    def _fixed_scale(self) -> tf.Tensor:
        with tf.device(HOST_DEVICE):
            factor = None if self._has_own_training else getattr(self._own_optimizer, "loss_scale_factor", None)
            return tf.constant(factor or 1.0, tf.float32)

    @property
    def shards(self) -> Shards:
        assert self._shards is not None
        return self._shards

    def is_compiled(self, batch: Any, mode: Mode = "train", with_predictions: bool = False) -> bool:
        return self._cache(mode, with_predictions).find(batch) is not None

    def forget(self, mode: Mode) -> None:
        """Trace this mode's steps anew, so that they follow the Python attributes of the model and its optimizer."""
        self._caches = {key: cache for key, cache in self._caches.items() if key[0] != mode}
        if mode == "train":
            for name in ("_optimizer", "_fixed_scale"):
                vars(self).pop(name, None)

    def step_for(self, batch: Any, mode: Mode = "train", with_predictions: bool = False) -> AnyStep:
        return self._cache(mode, with_predictions).step_for(batch)

    def _cache(self, mode: Mode, with_predictions: bool) -> StepCache:
        if (mode, with_predictions) not in self._caches:
            build = partial(Trainer._build, weakref.proxy(self), mode, with_predictions, Streams())
            self._caches[mode, with_predictions] = StepCache(build, self._xla, has_limit=not self._has_one_device)
        return self._caches[mode, with_predictions]

    def _build(self, mode: Mode, with_predictions: bool, streams: Streams, shapes: Any) -> AnyStep:
        """`shapes` is a batch's spec, or an `Opening` for a step that takes all lengths."""
        spec, example = shapes, None
        if isinstance(shapes, Opening):
            spec, example = shapes.spec, Example(shapes.example, is_split=not self._has_one_device or self._slices)
        if with_predictions and mode != "predict":  # only the metrics need them
            trace = trace_with_metrics(self.model, spec, mode, example)
        else:
            trace = trace_model(self.model, spec, mode, with_predictions, example)
        trace, program = self.place(streams.shared_by(with_varying_kernels(trace) if example else trace), mode)
        if example:
            check_program(list(dict.fromkeys(micro_batch_programs(program))), self.devices)
            if example.is_split and not Spread.of(program).is_as_good_as(shapes.like):
                raise FixedShapesError("Some op is split only at fixed shapes.")
        meshes = Meshes(program.meshes, self.devices, self.network)
        context = Context(trace, meshes, self.shards, self._xla and not example)
        if program.graph.has_rounds:
            return RoundsStep(context, program)
        return Step(context, self._optimizer if mode == "train" and not trace.own else None, program)

    def place(self, trace: Trace, mode: Mode = "train") -> tuple[Trace, Program]:
        """Apply the plan to a trace. The first, which must be of the mode planned for, says how weights are stored."""
        structure, assignment = self._bind(trace.capture.graph)
        if mode != "train" and assignment.micro_batch_rows and not _takes_micro_batches(structure):
            assignment = replace(assignment, micro_batch_rows=None)  # without a backward pass it needs little memory
        self._slices |= assignment.micro_batch_rows is not None
        rows = assignment.micro_batches(structure.graph.batch_size)[0]
        natural = Program(structure, assignment, rows)
        self._shards = self._shards or Shards(Meshes(natural.meshes, self.devices, self.network))
        stored, graph = {}, structure.graph
        for index, variable in enumerate(trace.variables):
            stored[index] = self._stored.setdefault(id(variable), natural.holders(index))
            record = graph.variables[index]
            is_read = (
                graph.consumers.get(record.tensor) or record.tensor in graph.results or record.assigned is not None
            )
            if record.role == "frozen" and not is_read and keras_internals.is_pinned(variable):
                continue  # only a dataset or a SavedModel reads it, in its own storage
            for storage in stored[index].values():
                self._shards.of(variable, storage.weight)
        return trace.with_graph(structure.graph), Program(structure, assignment, rows, stored)

    def train(self, batch: Any, timeline: Timeline | None = None) -> float:
        """Return the loss, which is 0 for a step that the user wrote without one."""
        loss = self.run(batch, timeline=timeline).loss
        return 0.0 if loss is None else float(loss)

    def run(
        self, batch: Any, mode: Mode = "train", with_predictions: bool = False, timeline: Timeline | None = None
    ) -> Outcome:
        with self.network.failing_together():
            step, tensors = self.step_for(batch, mode, with_predictions), tensors_of(batch)
            self.shards.before_step(self._rate if mode == "train" else None)
            try:
                values = step(tensors, self._loss_scale(mode), timeline)
            finally:
                self.shards.after_step()
        logs, loss = step.metrics.update(tensors, values) if step.metrics else (None, values.get(LOSS))
        if logs is not None or not with_predictions:
            return Outcome(loss, None, logs)
        found = keras.tree.map_structure(lambda at: values.get(("output", at)), step.trace.predictions)
        return Outcome(loss, keras.tree.map_structure(keras_internals.with_mask, *found))

    def _rate(self) -> np.ndarray:
        with tf.device(HOST_DEVICE):
            found = itertools.chain(*map(keras_internals.inner_optimizers, optimizer.optimizers_of(self.model)))
            return np.array([(float(inner.learning_rate), float(inner.iterations)) for inner in found])

    def _loss_scale(self, mode: Mode) -> tf.Tensor:
        """A step that the user wrote scales its loss itself."""
        applied = self._own_optimizer if mode == "train" and not self._has_own_training else None
        if isinstance(applied, keras.optimizers.LossScaleOptimizer):
            return self.value_of(applied.dynamic_scale)
        return self._fixed_scale

    def value_of(self, variable: keras.Variable) -> tf.Tensor:
        with tf.device(HOST_DEVICE):
            return keras_internals.current_value(variable)

    @property
    def state(self) -> list[keras.Variable]:
        """Everything that a step can change: weights, seeds, and the optimizers' variables."""
        return optimizer.state_of(self.model)

    def held_bytes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """The bytes of weights, and of optimizer state, on each TensorFlow device."""
        return self.shards.bytes_by_device(self.model.weights), self.shards.bytes_by_device(_slots(self.model))

    def write_back(self, keep: bool = True) -> keras.Model:
        """With `keep`, move the weights and the optimizer's state to this host's memory, so that the shards can go.

        All hosts call this, and wait until none needs the others' shards.
        """
        held = self.shards.variables if keep else []
        sharded = (v for v in held if any(home.stage != HOST for home in self.shards.homes(v)))
        for view in keras_internals.views(sharded):
            view.follow(Fixed.of(view.on_host()))
        self.network.meet("gathering of the weights")
        return self.model


def free_devices(model: keras.Model) -> None:
    """Move the weights of a model that was built already, and its optimizer's state, to the host's memory."""
    keras_internals.views([*model.weights, *_slots(model)])


def _slots(model: keras.Model) -> list[keras.Variable]:
    return [slot for found in optimizer.optimizers_of(model) for slot in found.variables if len(slot.shape)]


def _takes_micro_batches(structure: Structure) -> bool:
    try:
        return bool(structure.micro_batched)
    except CoupledError:
        return False
