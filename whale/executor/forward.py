"""Build the host's routine, and each stage's forward routine for one size of micro-batch."""

from __future__ import annotations

from functools import partial

import tensorflow as tf

from whale.executor import transfers
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter, MicroBatch
from whale.executor.meshes import Value
from whale.executor.reduction import Accumulators
from whale.executor.routine import Key, Routine, RoutineBuilder
from whale.ir.instructions import HOST, Home
from whale.ir.layout import REPLICATED, axes_of
from whale.ir.program import Program

FIRST_ROW: Key = ("first row",)


def build_start(context: Context, program: Program, accumulators: list[Accumulators]) -> Routine:
    """What runs once a step, before any stage: seeds, sums over the whole batch's data, and fresh accumulators."""
    builder, graph = RoutineBuilder("start"), program.graph
    with builder.graph.as_default():
        emitter = Emitter(context.trace.capture, context.meshes, partial(context.source, builder))
        emitter.run([program.compute(index) for index in sorted(program.timing.host_ops)], lambda _: None)
        builder.effects += [effect for found in accumulators for effect in found.clear()]
    for (tensor, _), value in emitter.values.items():
        leaves = tensor in graph.results or not program.timing.host_ops.issuperset(graph.consumers.get(tensor, ()))
        if leaves and tensor in graph.producer:
            builder.outputs["host", tensor] = value[0]
    return builder.build()


class Forward:
    """A stage's forward pass. Its backward pass adds to its outputs, so it is built after that."""

    def __init__(self, context: Context, program: Program, index: int) -> None:
        self._context, self.program, self.index = context, program, index
        self.builder = context.builder(f"forward_{index}")
        self.first_uses: list[tuple[int, int, int]] = []  # each variable, with its segment and the tape's length
        self.received: dict[int, Value] = {}  # by the number of the program's transfer
        self.sent: dict[int, Value] = {}
        with self.builder.graph.as_default():
            self.micro_batch = MicroBatch(program, self.builder.take(FIRST_ROW, tf.int64, (), HOST_DEVICE))
            self.emitter = Emitter(context.trace.capture, context.meshes, self._fetch, self.micro_batch)
            self._receive()
            self.kept_from = 0  # the tape's length after the segments that are replayed
            for number, segment in enumerate(program.stages[index]):
                self._segment = number
                self.emitter.run(segment, program.structure.segment_of_op)
                if number < program.replayed_segments(index):
                    self.kept_from = len(self.emitter.tape)
            self.loss = self._give_loss()
            for tensor in filter(self._makes, program.graph.results):
                value = self.emitter.value(tensor, program.home(tensor, HOST))
                self.builder.outputs.update((("result", tensor, rank), found) for rank, found in value.items())
            self.sending_from = len(self.emitter.tape)
            self._send()

    def _receive(self) -> None:
        for number, move in enumerate(self.program.transfers):
            if move.target.stage == self.index:
                value = transfers.take(self._context, self.builder, self.program, number, "arrived", move.target)
                self.received[number] = self.emitter.values[move.tensor, move.target] = value

    def _send(self) -> None:
        for number, move in enumerate(self.program.transfers):
            if move.source.stage == self.index:
                self.sent[number] = self.emitter.own_rows(move, self.emitter.values[move.tensor, move.source])
                transfers.give(self.builder, number, "sent", self.sent[number])

    def _fetch(self, tensor: int, home: Home) -> Value:
        variable = self.program.graph.variable_of.get(tensor)
        if variable is not None:
            self.first_uses.append((variable, self._segment, len(self.emitter.tape)))
        return self._context.source(self.builder, tensor, home)

    def _makes(self, tensor: int | None) -> bool:
        producer = self.program.graph.producer
        return tensor in producer and self.program.stage_of(producer[tensor]) == self.index

    def _give_loss(self) -> list[tf.Tensor]:
        """Return this host's tensors, one from each set of replicas, whose sum over the micro-batches is the loss."""
        loss, meshes = self.program.graph.loss, self._context.meshes
        if loss is None or not self._makes(loss):
            return []
        home = self.program.home(loss, self.index)
        value = self.emitter.value(loss, home)
        self.builder.outputs.update((("loss", rank), term) for rank, term in value.items())
        replicas = axes_of(home.layout, REPLICATED, self.program.meshes[self.index].shape)
        return [term for rank, term in value.items() if meshes.leads(self.index, replicas, rank)]
