"""Carry each weight's gradient from the backward pass to where it is applied."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from whale.executor.context import Context
from whale.executor.groups import step_graph
from whale.executor.meshes import Value
from whale.executor.moves import send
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

    def _of(self, index: int) -> Iterator[tuple[int, tf.Variable, str]]:
        home = self._program.holders(index)[self._stage].gradient
        for rank, total in self._context.shards.gradients(self._context.trace.variables[index], home).items():
            yield rank, total, self._context.meshes.own(home)[rank]

    def clear(self) -> list[tf.Operation]:
        effects = []
        for _, total, device in (found for index in self.variables for found in self._of(index)):
            with tf.device(device):
                effects.append(total.assign(tf.zeros(total.shape, total.dtype), read_value=False))
        return effects

    def add(self, index: int, value: Value, replace: bool) -> dict[int, tf.Operation]:
        effects = {}
        for rank, total, device in self._of(index):
            with tf.device(device):
                effects[rank] = (total.assign if replace else total.assign_add)(value[rank], read_value=False)
        return effects

    def read(self, index: int, after: Mapping[int, tf.Operation]) -> Value:
        value = {}
        for rank, total, device in self._of(index):
            with tf.device(device), tf.control_dependencies([after[rank]] if after else []):
                value[rank] = total.read_value()
        return value


def scatter(context: Context, program: Program, index: int, value: Value, source: Home, target: Home) -> Value:
    """Reduce-scatter a gradient of which each replica has a part, if ZeRO spreads it between these homes.

    Between ZeRO's groups it stays a partial sum, which its bucket adds up once a step.
    """
    if source.layout == target.layout:
        return value
    like = program.graph.tensors[program.graph.variables[index].tensor]
    source, target = (home._replace(layout=gradient_layout(home.layout)) for home in (source, target))
    return send(context.meshes, value, like, source, target)


def _parts(program: Program, stage: int, bucket: Bucket) -> Iterator[Bucket]:
    part = Bucket(bucket.axes, (), 0)
    for index in bucket.variables:
        size = program.shard_bytes(program.graph.variables[index].tensor, program.holders(index)[stage].update)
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
        self.calls: set[tf.Operation] = set()  # its collectives

    def add(self, index: int, value: Value) -> None:
        _, gradient, update = self._program.holders(index)[self._stage]
        graph, first = step_graph(), len(step_graph().created)
        with graph.between_segments():  # a bucket ends anywhere, and equal blocks would no longer be equal segments
            self._values[index] = scatter(self._context, self._program, index, value, gradient, update)
            bucket = self._buckets.get(index)
            if bucket and all(member in self._values for member in bucket.variables):
                reduced = self._all_reduce([self._values[member] for member in bucket.variables], bucket.axes, gradient)
                self._values.update(zip(bucket.variables, reduced, strict=True))
        self.calls.update(op for op in graph.created[first:] if op in graph.calls)

    def _all_reduce(self, values: Sequence[Value], axes: tuple[int, ...], home: Home) -> list[Value]:
        """Sum several gradients in one collective."""
        meshes, flat = self._context.meshes, {}
        for rank, device in meshes.own(home._replace(offloaded=False)).items():
            with tf.device(device):
                flat[rank] = tf.concat([tf.reshape(value[rank], [-1]) for value in values], 0)
        results: list[Value] = [{} for _ in values]
        for rank, total in meshes.all_reduce(flat, self._stage, axes).items():
            with tf.device(meshes.own(home)[rank]):
                parts = tf.split(total, [value[rank].shape.num_elements() for value in values])
                for result, part, value in zip(results, parts, values, strict=True):
                    result[rank] = tf.reshape(part, value[rank].shape)
        return results

    def give(self, builder: RoutineBuilder, accumulators: Accumulators | None) -> None:
        """A reduced gradient takes the place of its accumulated one, so that the two never take room together."""
        for index, value in self._values.items():
            builder.outputs.update((("gradient", index, self._stage, rank), t) for rank, t in value.items())
            _, gradient, update = self._program.holders(index)[self._stage]
            if accumulators and index in self._buckets and gradient.layout == update.layout:
                with builder.graph.as_default():
                    builder.effects += accumulators.add(index, value, replace=True).values()
