"""Build the host's routine, and each stage's forward routine for one size of micro-batch."""

from __future__ import annotations

from functools import partial

import tensorflow as tf

from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter, MicroBatch
from whale.executor.meshes import Value
from whale.executor.partition import Key
from whale.executor.reduction import Accumulators
from whale.executor.routine import Routine, RoutineBuilder
from whale.ir.instructions import HOST, Home
from whale.ir.layout import REPLICATED, axes_of
from whale.ir.program import Program

FIRST_ROW: Key = ("first row",)


def build_start(context: Context, program: Program, accumulators: list[Accumulators]) -> Routine:
    """What runs once a step, before any stage: seeds, sums over the whole batch's data, and fresh accumulators."""
    builder, graph = RoutineBuilder("start", context.meshes.network), program.graph
    with builder.graph.as_default():
        emitter = Emitter(context.trace.capture, context.meshes, partial(context.source, builder))
        emitter.run(program.compute(index) for index in sorted(program.timing.host_ops))
        builder.effects += [effect for found in accumulators for effect in found.clear()]
    for (tensor, _), (value,) in emitter.values.items():
        leaves = tensor in graph.results or not program.timing.host_ops.issuperset(graph.consumers.get(tensor, ()))
        if leaves and tensor in graph.producer:
            builder.outputs["host", tensor] = value
    return builder.build()


class Forward:
    """A stage's forward pass. Later stages and its backward pass add to its outputs, so it is built last."""

    def __init__(self, context: Context, program: Program, index: int, earlier: list[Forward]) -> None:
        self._context, self.program, self.index, self._earlier = context, program, index, earlier
        self.builder = context.builder(f"forward_{index}")
        self.received: dict[Key, tf.Tensor] = {}
        self.first_uses: list[tuple[int, int]] = []  # each variable, with the tape's length or the segment before it
        with self.builder.graph.as_default():
            self.micro_batch = MicroBatch(program, self.builder.take(FIRST_ROW, tf.int64, (), HOST_DEVICE))
            self.emitter = Emitter(context.trace.capture, context.meshes, self._fetch, self.micro_batch)
            for number, segment in enumerate(program.stages[index]):
                self._segment = number
                self.emitter.run(segment)
            self.loss = self._give_loss()
            for tensor in filter(self._makes, program.graph.results):
                value = self.emitter.value(tensor, program.home(tensor, HOST))
                self.builder.outputs.update((("result", tensor, rank), found) for rank, found in enumerate(value))

    def _fetch(self, tensor: int, home: Home) -> Value:
        variable = self.program.graph.variable_of.get(tensor)
        if variable is not None:
            replays = self.program.assignment.savers.recompute == "full"
            self.first_uses.append((variable, self._segment if replays else len(self.emitter.tape)))
        if variable is not None or home.stage == HOST:
            return self._context.source(self.builder, tensor, home)
        source, value = self._earlier[home.stage], []
        for rank, sent in enumerate(source.emitter.values[tensor, home]):
            key = ("sent", tensor, self.index, rank)
            source.builder.outputs[key] = sent
            value.append(self.received.setdefault(key, self.builder.take_like(key, sent)))
        return value

    def _makes(self, tensor: int | None) -> bool:
        producer = self.program.graph.producer
        return tensor in producer and self.program.stage_of(producer[tensor]) == self.index

    def _give_loss(self) -> Value:
        """Return the tensors, one from each set of replicas, whose sum over the micro-batches is the loss."""
        loss = self.program.graph.loss
        if loss is None or not self._makes(loss):
            return []
        home, mesh = self.program.home(loss, self.index), self.program.meshes[self.index]
        value = self.emitter.value(loss, home)
        terms = [value[ranks[0]] for ranks in mesh.groups(axes_of(home.layout, REPLICATED, mesh.shape))]
        self.builder.outputs.update((("loss", number), term) for number, term in enumerate(terms))
        return terms
