"""Carry each weight's gradient from the backward pass to where it is applied."""

from __future__ import annotations

import tensorflow as tf

from whale.executor import collectives
from whale.executor.context import Context
from whale.executor.meshes import Value
from whale.executor.routine import RoutineBuilder
from whale.ir.gradients import buckets, has_dense_gradient
from whale.ir.instructions import Home
from whale.ir.layout import boxes, extent, gradient_layout
from whale.ir.program import Program


class Accumulators:
    """Where a stage's micro-batches add up their gradients. They are empty between steps."""

    def __init__(self, context: Context, program: Program, stage: int) -> None:
        self._context, self._program, self._stage = context, program, stage
        self.variables = [i for i, held in program.stored.items() if stage in held and has_dense_gradient(program, i)]
        self._held: dict[int, list[tf.Variable]] = {}

    def _of(self, index: int) -> list[tuple[tf.Variable, str, tuple[int, ...]]]:
        tensor = self._program.graph.tensors[self._program.graph.variables[index].tensor]
        home = self._program.holders(index)[self._stage].gradient
        devices = self._context.meshes.devices(home)
        if index not in self._held:
            self._held[index] = []
            for device in devices:
                with tf.init_scope(), tf.device(device):
                    self._held[index].append(tf.Variable(tf.zeros(0, tensor.dtype), shape=tf.TensorShape(None)))
        shapes = map(extent, boxes(tensor.shape, home.layout, self._program.meshes[self._stage]))
        return list(zip(self._held[index], devices, shapes, strict=True))

    def clear(self) -> list[tf.Operation]:
        effects = []
        for total, device, shape in (found for index in self.variables for found in self._of(index)):
            with tf.device(device):
                effects.append(total.assign(tf.zeros(shape, total.dtype), read_value=False))
        return effects

    def add(self, index: int, value: Value, is_only: bool) -> list[tf.Operation]:
        effects = []
        for (total, device, _), gradient in zip(self._of(index), value, strict=True):
            with tf.device(device):
                effects.append((total.assign if is_only else total.assign_add)(gradient, read_value=False))
        return effects

    def take(self, index: int, after: list[tf.Operation], effects: list[tf.Operation]) -> Value:
        """Read the sums and let go of them, so that their memory is free once they are reduced."""
        value = []
        for rank, (total, device, shape) in enumerate(self._of(index)):
            with tf.device(device), tf.control_dependencies(after[rank : rank + 1]):
                value.append(tf.ensure_shape(total.read_value(), shape))
                with tf.control_dependencies(value[-1:]):
                    effects.append(total.assign(tf.zeros(0, total.dtype), read_value=False))
        return value


def scatter(context: Context, program: Program, index: int, value: Value, source: Home, target: Home) -> Value:
    """Reduce-scatter a gradient of which each replica has a part, if ZeRO spreads it between these homes."""
    if source.layout == target.layout:
        return value
    shape = program.graph.tensors[program.graph.variables[index].tensor].shape
    return context.meshes.send(value, shape, source._replace(layout=gradient_layout(source.layout)), target)


class Reduction:
    """Sums a stage's gradients over its replicas. A bucket leaves as soon as its last gradient arrives."""

    def __init__(self, context: Context, program: Program, stage: int) -> None:
        self._context, self._program, self._stage = context, program, stage
        self._buckets = {index: bucket for bucket in buckets(program, stage) for index in bucket.variables}
        self._values: dict[int, Value] = {}

    def add(self, index: int, value: Value) -> None:
        _, gradient, update = self._program.holders(index)[self._stage]
        self._values[index] = scatter(self._context, self._program, index, value, gradient, update)
        bucket = self._buckets.get(index)
        if bucket and all(member in self._values for member in bucket.variables):
            mesh, devices = self._program.meshes[self._stage], self._context.meshes.devices(gradient)
            values = [self._values[member] for member in bucket.variables]
            reduced = collectives.all_reduce_fused(values, bucket.axes, mesh, devices)
            self._values.update(zip(bucket.variables, reduced, strict=True))

    def give(self, builder: RoutineBuilder) -> None:
        for index, value in self._values.items():
            builder.outputs.update((("gradient", index, self._stage, rank), t) for rank, t in enumerate(value))
