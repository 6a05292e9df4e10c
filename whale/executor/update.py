"""Build the routine that ends a step: it reduces the gradients, runs the optimizer on the shards, and stores state."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import tensorflow as tf

from whale.executor import collectives
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter, Value
from whale.executor.routine import Key, Routine, RoutineBuilder
from whale.executor.stages import Context, StageRoutines, host_value
from whale.ir.gradients import buckets, has_dense_gradient, sparse_rows
from whale.ir.graph import Shape
from whale.ir.instructions import HOST, Home, on_host
from whale.ir.layout import REPLICATED, axes_of, boxes, route
from whale.ir.program import Program
from whale.ir.update import UpdateProgram
from whale.profiler.optimizer import Gradient, trace_update

LOSS: Key = ("loss",)


class UpdateBuilder:
    """`programs` and `routines` have an entry for each micro-batch. A key of one gains its number at the front."""

    def __init__(
        self, context: Context, optimizer: keras.Optimizer, programs: list[Program], routines: list[list[StageRoutines]]
    ) -> None:
        self._context, self._optimizer, self._programs = context, optimizer, programs
        self._program, self._graph = programs[0], programs[0].graph
        self._builder = RoutineBuilder("update")
        self._offered = [_outputs(stages) for stages in routines]

    def build(self) -> Routine:
        with self._builder.graph.as_default():
            self._apply_optimizer(self._dense_gradients())
            self._store_state()
            counted = self._graph.loss in self._program.timing.partial
            terms = [
                self._take(number, key)
                for number, offered in enumerate(self._offered if counted else self._offered[:1])
                for key in offered
                if key[0] == "loss"
            ]
            with tf.device(HOST_DEVICE):
                self._builder.outputs[LOSS] = tf.add_n(terms) / self._context.trace.loss_elements
        return self._builder.build()

    def _take(self, micro_batch: int, key: Key) -> tf.Tensor:
        return self._builder.take_like((micro_batch, *key), self._offered[micro_batch][key])

    def _homes(self, variable: int) -> list[Home]:
        return [Home(stage, layout) for stage, layout in self._program.stored[variable].items()]

    def _send(self, value: Value, shape: Shape, source: Home, target: Home) -> Value:
        if source == target:
            return value
        here, there = self._program.meshes[source.stage], self._program.meshes[target.stage]
        pieces = route(shape, source.layout, here, target.layout, there)
        held, wanted = boxes(shape, source.layout, here), boxes(shape, target.layout, there)
        return collectives.deliver(pieces, value, held, wanted, self._context.meshes.devices(target.stage))

    def _dense_gradients(self) -> dict[int, Value]:
        """Return each dense gradient, summed over replicas and holders, where its variable is updated."""
        dense = [index for index in self._program.stored if has_dense_gradient(self._program, index)]
        local = {
            (index, home.stage): self._local_gradient(index, home) for index in dense for home in self._homes(index)
        }
        for stage in range(len(self._program.stages)):
            for bucket in buckets(self._program, stage):
                reduced = self._all_reduce_fused(
                    [local[index, stage] for index in bucket.variables], bucket.axes, stage
                )
                local.update(((index, stage), value) for index, value in zip(bucket.variables, reduced, strict=True))
        totals = {}
        for index in dense:
            homes, shape = self._homes(index), tuple(self._context.trace.variables[index].shape)
            terms = [self._send(local[index, home.stage], shape, home, homes[0]) for home in homes]
            totals[index] = self._add(terms)
        return totals

    @staticmethod
    def _add(terms: Sequence[Value], scale: float = 1.0) -> Value:
        totals = []
        for found in zip(*terms, strict=True):
            with tf.device(found[0].device):
                total = tf.add_n(found) if len(found) > 1 else found[0]
                totals.append(total if scale == 1 else total * scale)
        return totals

    def _local_gradient(self, index: int, home: Home) -> Value:
        devices = self._context.meshes.devices(home.stage)
        if len(self._programs) == 1:
            return [self._take(0, ("gradient", index, home.stage, rank)) for rank in range(len(devices))]
        value = []
        totals = self._context.shards.accumulators(self._context.trace.variables[index], home)
        for total, device in zip(totals, devices, strict=True):
            with tf.device(device):
                value.append(total.read_value())
                with tf.control_dependencies(value[-1:]):
                    self._builder.effects.append(total.assign(tf.zeros(total.shape, total.dtype), read_value=False))
        return value

    def _all_reduce_fused(self, values: list[Value], axes: tuple[int, ...], stage: int) -> list[Value]:
        mesh, devices = self._program.meshes[stage], self._context.meshes.devices(stage)
        by_rank = list(zip(*values, strict=True))
        flat = []
        for tensors, device in zip(by_rank, devices, strict=True):
            with tf.device(device):
                flat.append(tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0))
        results = []
        for tensors, total in zip(by_rank, collectives.all_reduce_along(flat, axes, mesh, devices), strict=True):
            with tf.device(total.device):
                parts = tf.split(total, [tensor.shape.num_elements() for tensor in tensors])
                results.append([tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])
        return [list(value) for value in zip(*results, strict=True)]

    def _sparse_gradient(self, lookup: int, variable: keras.Variable) -> tuple[int, list[tuple[Home, Value]]]:
        """Return how many rows a lookup's gradient has, and where its values and its ids are."""
        rows = sparse_rows(self._programs, lookup)
        count = len(self._programs)
        sliced = self._program.compute(lookup).homes[-1].row_dim is not None
        values, ids = [], []
        for rank, device in enumerate(self._context.meshes.devices(rows.stage)):
            with tf.device(device):
                found = [tf.cast(self._take(n, ("rows", lookup, rank)), variable.dtype) for n in range(count)]
                found = found if sliced else [tf.add_n(found)]
                tail = found[0].shape[len(found[0].shape) - len(variable.shape) + 1 :]
                listed = tf.concat([tf.reshape(tensor, [-1, *tail]) for tensor in found], 0)
                numbers = tf.concat(
                    [tf.reshape(self._take(n, ("ids", lookup, rank)), [-1]) for n in range(len(found))], 0
                )
                padding = [(0, rows.length - listed.shape[0])]
                values.append(tf.pad(listed, padding + [(0, 0)] * len(tail)))
                ids.append(tf.pad(tf.cast(numbers, tf.int32), padding))
        total = rows.length * rows.ways
        homes = [
            Home(rows.stage, rows.layout),
            Home(rows.stage, tuple(p if p.dim == 0 else REPLICATED for p in rows.layout)),
        ]
        parts = list(zip(homes, (values, ids), strict=True))
        if not rows.travels_as_rows(variable.shape[0]):
            return total, parts
        gathered = []
        for (home, value), shape in zip(parts, ((total, *variable.shape[1:]), (total,)), strict=True):
            target = home._replace(layout=tuple(REPLICATED if p.dim == 0 else p for p in home.layout))
            gathered.append((target, self._send(value, shape, home, target)))
        return total, gathered

    def _apply_optimizer(self, dense: dict[int, Value]) -> None:
        variables, shards = self._context.trace.variables, self._context.shards
        gradients, inputs = [], []
        for index, variable in enumerate(variables):
            if index in dense:
                gradients.append(Gradient(variable))
                inputs.append((self._homes(index)[0], dense[index]))
            elif lookups := self._program.structure.sparse_lookups.get(index):
                found = [self._sparse_gradient(lookup, variable) for lookup in lookups]
                gradients.append(Gradient(variable, tuple(count for count, _ in found)))
                inputs += [part for _, parts in found for part in parts]
        with tf.init_scope():
            trace = trace_update(self._optimizer, gradients)
        graph, index_of = trace.capture.graph, {id(variable): index for index, variable in enumerate(variables)}
        variable_of = {
            record.tensor: variable for record, variable in zip(graph.variables, trace.variables, strict=True)
        }
        weights = {t: self._homes(index_of[id(v)])[0] for t, v in variable_of.items() if id(v) in index_of}
        arriving = dict(zip(graph.inputs, inputs, strict=True))
        settled = {t: homes[0] for t, v in variable_of.items() if t not in weights and (homes := shards.homes(v))}
        given = settled | {tensor: home for tensor, (home, _) in arriving.items()}
        program = UpdateProgram(graph, self._program.meshes, weights, given)
        reads: dict[int, Value] = {}

        def fetch(tensor: int, home: Home) -> Value:
            if tensor in arriving:
                return arriving[tensor][1]
            return reads.setdefault(tensor, shards.read(variable_of[tensor], home))

        emitter = Emitter(trace.capture, self._context.meshes, fetch)
        emitter.run(program.instructions)
        for record, variable in zip(graph.variables, trace.variables, strict=True):
            if record.assigned is not None:
                home = program.homes[record.tensor]
                homes = self._homes(index_of[id(variable)]) if id(variable) in index_of else [home]
                with tf.control_dependencies(None):
                    self._assign(variable, emitter.value(record.assigned, home), home, homes, reads.get(record.tensor))

    def _assign(
        self, variable: keras.Variable, value: Value, source: Home, homes: list[Home], read: Value | None = None
    ) -> None:
        for home in homes:
            sent = self._send(value, tuple(variable.shape), source, home)
            for rank, (shard, new) in enumerate(zip(self._context.shards.of(variable, home), sent, strict=True)):
                earlier = [read[rank]] if read and home == source else []
                with tf.device(shard.device), tf.control_dependencies(earlier):
                    self._builder.effects.append(shard.assign(new, read_value=False))

    def _store_state(self) -> None:
        """Store what the forward pass assigned: moving statistics, seeds and counters."""
        graph, capture = self._graph, self._context.trace.capture
        local = graph.downstream(graph.ops[index].outputs[0] for index in self._program.structure.local_statistics)
        for index, record in enumerate(graph.variables):
            if record.assigned is None:
                continue
            variable, home = self._context.trace.variables[index], self._program.home(record.assigned, HOST)
            if record.assigned in capture.constants:
                with tf.device(HOST_DEVICE):
                    value = [capture.constant(record.assigned)]
            elif home.stage == HOST:
                value = host_value(self._builder, self._context, record.assigned)
            else:
                value = self._new_state(index, home, record.assigned in local and "float" in variable.dtype)
            self._assign(
                variable, value, on_host(self._program.axes) if home.stage == HOST else home, self._homes(index)
            )

    def _new_state(self, index: int, home: Home, is_local: bool) -> Value:
        mesh, devices = self._program.meshes[home.stage], self._context.meshes.devices(home.stage)
        is_partial = self._graph.variables[index].assigned in self._program.timing.partial
        count = len(self._programs) if is_partial or is_local else 1
        terms = [
            [self._take(number, ("state", index, rank)) for rank in range(len(devices))] for number in range(count)
        ]
        if not is_local:
            return self._add(terms)
        # Local statistics differ between replicas and micro-batches, so their mean is kept.
        axes = axes_of(home.layout, REPLICATED, mesh.shape)
        share = 1 / (len(mesh.groups(axes)[0]) * (1 if is_partial else count))
        return collectives.all_reduce_along(self._add(terms, share), axes, mesh, devices)


def _outputs(stages: list[StageRoutines]) -> dict[Key, tf.Tensor]:
    routines = [routine for stage in stages for routine in (stage.forward, stage.backward)]
    return {key: tensor for r in routines for key, tensor in zip(r.outputs, r.graph.outputs, strict=True)}
