"""Carry each weight's gradient from the backward pass to where it is applied."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from whale.executor import collectives
from whale.executor.context import Context
from whale.executor.meshes import Value
from whale.executor.network import host_of
from whale.executor.routine import RoutineBuilder
from whale.ir.gradients import Bucket, buckets, has_dense_gradient
from whale.ir.instructions import Home
from whale.ir.layout import gradient_layout
from whale.ir.program import Program

_TCP_BUCKET_BYTES = 2 << 20  # TCP needs no large messages, and small ones leave earlier in the backward pass


class Accumulators:
    """Where a stage's micro-batches add up their gradients."""

    def __init__(self, context: Context, program: Program, stage: int) -> None:
        self._context, self._program, self._stage = context, program, stage
        self.variables = [i for i, held in program.stored.items() if stage in held and has_dense_gradient(program, i)]

    def _of(self, index: int) -> list[tuple[tf.Variable, str]]:
        home = self._program.holders(index)[self._stage].gradient
        totals = self._context.shards.gradients(self._context.trace.variables[index], home)
        return list(zip(totals, self._context.meshes.devices(home), strict=True))

    def clear(self) -> list[tf.Operation]:
        effects = []
        for total, device in (found for index in self.variables for found in self._of(index)):
            with tf.device(device):
                effects.append(total.assign(tf.zeros(total.shape, total.dtype), read_value=False))
        return effects

    def add(self, index: int, value: Value, replace: bool) -> list[tf.Operation]:
        effects = []
        for (total, device), gradient in zip(self._of(index), value, strict=True):
            with tf.device(device):
                effects.append((total.assign if replace else total.assign_add)(gradient, read_value=False))
        return effects

    def read(self, index: int, after: list[tf.Operation]) -> Value:
        value = []
        for rank, (total, device) in enumerate(self._of(index)):
            with tf.device(device), tf.control_dependencies(after[rank : rank + 1]):
                value.append(total.read_value())
        return value


def scatter(context: Context, program: Program, index: int, value: Value, source: Home, target: Home) -> Value:
    """Reduce-scatter a gradient of which each replica has a part, if ZeRO spreads it between these homes."""
    if source.layout == target.layout:
        return value
    shape = program.graph.tensors[program.graph.variables[index].tensor].shape
    return context.meshes.send(value, shape, source._replace(layout=gradient_layout(source.layout)), target)


def _parts(program: Program, stage: int, bucket: Bucket) -> Iterator[Bucket]:
    part = Bucket(bucket.axes, (), 0)
    for index in bucket.variables:
        size = program.shard_bytes(program.graph.variables[index].tensor, program.holders(index)[stage].gradient)
        part = Bucket(part.axes, (*part.variables, index), part.bytes + size)
        if part.bytes >= _TCP_BUCKET_BYTES or index == bucket.variables[-1]:
            yield part
            part = Bucket(bucket.axes, (), 0)


class Reduction:
    """Sums a stage's gradients over its replicas. A bucket leaves as soon as its last gradient arrives."""

    def __init__(self, context: Context, program: Program, stage: int) -> None:
        self._context, self._program, self._stage = context, program, stage
        found = buckets(program, stage)
        devices = [context.meshes.names[device] for device in program.meshes[stage].devices]
        if len(set(map(host_of, devices))) > 1 and "GPU" not in devices[0]:
            found = [part for bucket in found for part in _parts(program, stage, bucket)]
        self._buckets = {index: bucket for bucket in found for index in bucket.variables}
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

    def give(self, builder: RoutineBuilder, accumulators: Accumulators | None) -> None:
        """A reduced gradient takes the place of its accumulated one, so that the two never take room together."""
        for index, value in self._values.items():
            builder.outputs.update((("gradient", index, self._stage, rank), t) for rank, t in enumerate(value))
            if accumulators and index in self._buckets:
                with builder.graph.as_default():
                    builder.effects += accumulators.add(index, value, replace=True)
