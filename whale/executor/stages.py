"""Build each stage's forward and backward routines for one size of micro-batch."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from whale.executor import collectives
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter, Meshes, MicroBatch, Value
from whale.executor.routine import Key, Routine, RoutineBuilder
from whale.executor.shards import Shards
from whale.ir.gradients import has_dense_gradient
from whale.ir.instructions import HOST, Compute, Home, Move
from whale.ir.layout import REPLICATED, axes_of
from whale.ir.program import Program, Segment
from whale.profiler.nodes import tensorflow_shape
from whale.profiler.tape import Gradients, or_zeros
from whale.profiler.trace import Trace

FIRST_ROW: Key = ("first row",)
LOSS_SCALE: Key = ("loss scale",)


@dataclass(frozen=True)
class Context:
    trace: Trace
    meshes: Meshes
    shards: Shards


@dataclass(frozen=True)
class StageRoutines:
    forward: Routine
    backward: Routine


def host_value(builder: RoutineBuilder, context: Context, tensor: int) -> Value:
    like = context.trace.capture.graph.tensors[tensor]
    return [builder.take(("host", tensor), like.dtype, tensorflow_shape(like.shape), HOST_DEVICE)]


def build_host_routine(context: Context, program: Program) -> Routine:
    """What runs once a step, before any stage: seeds, and sums over the whole batch's data."""
    builder, graph = RoutineBuilder("host"), program.graph

    def fetch(tensor: int, home: Home) -> Value:
        if tensor in graph.variable_of:
            return context.shards.read(context.trace.variables[graph.variable_of[tensor]], home)
        return host_value(builder, context, tensor)

    assigned = {variable.assigned for variable in graph.variables}
    with builder.graph.as_default():
        emitter = Emitter(context.trace.capture, context.meshes, fetch)
        emitter.run(program.compute(index) for index in sorted(program.timing.host_ops))
    for (tensor, _), (value,) in emitter.values.items():
        leaves = tensor in assigned or not program.timing.host_ops.issuperset(graph.consumers.get(tensor, ()))
        if leaves and tensor in graph.producer:
            builder.outputs["host", tensor] = value
    return builder.build()


def build_stages(context: Context, program: Program) -> list[StageRoutines]:
    stages: list[_Stage] = []
    for index in range(len(program.stages)):
        stages.append(_Stage(context, program, index, stages))
    backwards = [stage.build_backward() for stage in reversed(stages)][::-1]
    return [StageRoutines(stage.forward.build(), routine) for stage, routine in zip(stages, backwards, strict=True)]


class _Stage:
    def __init__(self, context: Context, program: Program, index: int, stages: list[_Stage]) -> None:
        self._context, self._program, self._graph = context, program, program.graph
        self._index, self._stages = index, stages
        self.forward, self.backward = RoutineBuilder(f"forward_{index}"), RoutineBuilder(f"backward_{index}")
        self._received: dict[Key, tf.Tensor] = {}
        with self.forward.graph.as_default():
            self._micro_batch = MicroBatch(program, self.forward.take(FIRST_ROW, tf.int64, (), HOST_DEVICE))
            self.emitter = Emitter(context.trace.capture, context.meshes, self._fetch, self._micro_batch)
            for segment in program.stages[index]:
                self.emitter.run(segment)
            self._loss = self._give_loss()
            self._give_state()

    def _fetch(self, tensor: int, home: Home) -> Value:
        if tensor in self._graph.variable_of:
            return self._context.shards.read(self._context.trace.variables[self._graph.variable_of[tensor]], home)
        if home.stage == HOST:
            return host_value(self.forward, self._context, tensor)
        source, value = self._stages[home.stage], []
        for rank, sent in enumerate(source.emitter.values[tensor, home]):
            key = ("sent", tensor, self._index, rank)
            source.forward.outputs[key] = sent
            value.append(self._received.setdefault(key, self.forward.take_like(key, sent)))
        return value

    def _own(self, tensor: int | None) -> bool:
        return tensor in self._graph.producer and self._program.stage_of(self._graph.producer[tensor]) == self._index

    def _give_loss(self) -> Value:
        """Return the tensors, one from each set of replicas, whose sum over the micro-batches is the loss."""
        loss = self._graph.loss
        if loss is None or not self._own(loss):
            return []
        home, mesh = self._program.home(loss, self._index), self._program.meshes[self._index]
        value = self.emitter.value(loss, home)
        terms = [value[ranks[0]] for ranks in mesh.groups(axes_of(home.layout, REPLICATED, mesh.shape))]
        self.forward.outputs.update((("loss", number), term) for number, term in enumerate(terms))
        return terms

    def _give_state(self) -> None:
        for index, variable in enumerate(self._graph.variables):
            if variable.assigned is not None and self._own(variable.assigned):
                value = self.emitter.value(variable.assigned, self._program.home(variable.assigned, HOST))
                self.forward.outputs.update((("state", index, rank), tensor) for rank, tensor in enumerate(value))

    def build_backward(self) -> Routine:
        gradients = Gradients()
        with self.backward.graph.as_default():
            self._seed(gradients)
            for segment in reversed(self._program.stages[self._index]):
                if self._program.assignment.recompute:
                    self._replay(segment, gradients)
                else:
                    self.emitter.tape.run(gradients)
                    self._give_rows(segment, self.emitter, gradients)
            for (_, *rest), tensor in self._received.items():
                if (gradient := gradients.take(tensor)) is not None:
                    self.backward.outputs["returned", *rest] = collectives.copy_to(gradient, tensor.device)
            self._give_weight_gradients(gradients)
        return self.backward.build(self.forward)

    def _seed(self, gradients: Gradients) -> None:
        for term in self._loss:
            scale = self.backward.take(LOSS_SCALE, tf.float32, (), HOST_DEVICE)
            with tf.device(term.device):
                if self._graph.loss not in self._program.timing.partial:  # the same in every micro-batch
                    scale *= tf.cast(tf.equal(self._micro_batch.first_row, 0), tf.float32)
                gradients.add(term, tf.cast(scale, term.dtype))
        for (kind, *rest), sent in self.forward.outputs.items():
            key = ("returned", *rest)
            if kind == "sent" and key in self._stages[rest[1]].backward.outputs:  # type: ignore[call-overload]
                gradients.add(sent, self.backward.take_like(key, sent))

    def _replay(self, segment: Segment, gradients: Gradients) -> None:
        """Run a segment's forward pass again once its gradient has arrived, and differentiate that."""
        made: list[tuple[int, Home]] = []
        for step in segment:
            if isinstance(step, Move):
                made.append((step.tensor, step.target))
            else:
                op = self._graph.ops[step.op]
                made += zip(op.outputs, step.homes[len(op.inputs) :], strict=True)
        arrived = {key: [gradients.take(tensor) for tensor in self.emitter.values[key]] for key in made}
        triggers = [gradient for value in arrived.values() for gradient in value if gradient is not None]
        copies: list[tuple[tf.Tensor, tf.Tensor]] = []

        def fetch(tensor: int, home: Home) -> Value:
            for saved in self.emitter.values[tensor, home]:
                with tf.control_dependencies([t for t in triggers if t.device == saved.device] or triggers):
                    copies.append((saved, collectives.copy_to(saved, saved.device)))
            return [copy for _, copy in copies[-len(self.emitter.values[tensor, home]) :]]

        emitter = Emitter(self._context.trace.capture, self._context.meshes, fetch, self._micro_batch)
        emitter.run(segment if triggers else ())
        for key in made if triggers else ():
            for tensor, gradient in zip(emitter.values[key], arrived[key], strict=True):
                gradients.add(tensor, gradient)
        emitter.tape.run(gradients)
        self._give_rows(segment if triggers else (), emitter, gradients)
        for saved, copy in copies:
            gradients.add(saved, gradients.take(copy))

    def _give_rows(self, segment: Segment, emitter: Emitter, gradients: Gradients) -> None:
        """Hand over each sparse lookup's gradient, with its ids."""
        lookups = self._program.structure.row_gradient_ops
        mesh, devices = self._program.meshes[self._index], self._context.meshes.devices(self._index)
        for step in segment:
            if isinstance(step, Compute) and step.op in lookups:
                op, home = self._graph.ops[step.op], step.homes[-1]
                rows = [or_zeros(gradients.take(tensor), tensor) for tensor in emitter.values[op.outputs[0], home]]
                rows = collectives.all_reduce_along(rows, axes_of(home.layout, REPLICATED, mesh.shape), mesh, devices)
                for rank, ids in enumerate(self.emitter.values[op.inputs[1], step.homes[1]]):
                    self.backward.outputs["rows", step.op, rank] = collectives.copy_to(rows[rank], devices[rank])
                    self.forward.outputs["ids", step.op, rank] = ids

    def _give_weight_gradients(self, gradients: Gradients) -> None:
        accumulates = self._program.rows < self._graph.batch_size
        for index, holders in self._program.stored.items():
            if self._index not in holders or not has_dense_gradient(self._program, index):
                continue
            home, variable = Home(self._index, holders[self._index]), self._context.trace.variables[index]
            devices = self._context.meshes.devices(self._index)
            weights = self.emitter.values.get((self._graph.variables[index].tensor, home), [None] * len(devices))
            for rank, (weight, shard) in enumerate(zip(weights, self._context.shards.of(variable, home), strict=True)):
                gradient = None if weight is None else gradients.take(weight)
                with tf.device(devices[rank]):
                    if not accumulates:
                        found = tf.zeros(shard.shape, shard.dtype) if gradient is None else tf.identity(gradient)
                        self.backward.outputs["gradient", index, self._index, rank] = found
                    elif gradient is not None:
                        total = self._context.shards.accumulators(variable, home)[rank]
                        self.backward.effects.append(total.assign_add(gradient, read_value=False))
