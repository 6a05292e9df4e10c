"""Build a stage's backward routines from its forward pass."""

from __future__ import annotations

import tensorflow as tf

from whale.executor import transfers
from whale.executor.collectives import copy_to
from whale.executor.context import Context
from whale.executor.deferral import defer
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter
from whale.executor.forward import Forward
from whale.executor.meshes import Value
from whale.executor.reduction import Accumulators, Reduction, scatter
from whale.executor.replay import replay
from whale.executor.routine import Key, Routine
from whale.ir.instructions import Compute
from whale.ir.layout import REPLICATED, axes_of, extent
from whale.ir.program import Program, Segment
from whale.ir.schedule import SCHEDULES
from whale.profiler.tape import Gradients, or_zeros

LOSS_SCALE: Key = ("loss scale",)


def build_reduce(context: Context, program: Program, stage: int, accumulators: Accumulators) -> Routine:
    builder, reduction = context.builder(f"reduce_{stage}"), Reduction(context, program, stage)
    with builder.graph.as_default():
        for index in reversed(accumulators.variables):
            reduction.add(index, accumulators.read(index, {}))
    reduction.give(builder, accumulators)
    return builder.build()


class Backward:
    """The first stage's last pass also reduces the gradients."""

    def __init__(self, context: Context, forward: Forward, accumulators: Accumulators) -> None:
        self._context, self._forward, self._accumulators = context, forward, accumulators
        self._program, self._stage = forward.program, forward.index
        self._is_only = self._program.rows == self._program.graph.batch_size
        self.builder = context.builder(f"backward_{self._stage}")
        self._gradients = Gradients()
        self._reduction = Reduction(context, self._program, 0) if self._stage == 0 else None
        with self.builder.graph.as_default():
            self._seed()
            forward.emitter.tape.run(self._gradients, forward.sending_from)
            self._run()
            for number, value in forward.received.items():
                if self._has_gradient(number):
                    transfers.give(self.builder, number, "returning", self._gradient_of(value))

    def _has_gradient(self, transfer: int) -> bool:
        return self._program.transfers[transfer].tensor in self._program.structure.with_dense_gradient

    def _gradient_of(self, value: Value) -> Value:
        return {rank: copy_to(or_zeros(self._gradients.take(t), t), t.device) for rank, t in value.items()}

    def build(self) -> tuple[Routine, ...]:
        """Return the routine for any micro-batch but the last, that for the last, and any for the weights' part."""
        lender = self._forward.builder
        if self._stage and SCHEDULES[self._program.assignment.schedule].defers:
            late, accumulations = self._context.builder(f"weights_{self._stage}"), self.builder.effects
            self.builder.effects = []
            defer(self.builder, accumulations, late)
            early = self.builder.build(lender)
            return early, early, late.build()
        if not self._reduction:
            plain = self.builder.build(lender)
            return plain, plain
        earlier = None if self._is_only else self.builder.build(lender, left_out=self._reduction.calls)
        self._reduction.give(self.builder, None if self._is_only else self._accumulators)
        last = self.builder.build(lender)
        return earlier or last, last

    def _seed(self) -> None:
        for term in self._forward.loss:
            scale = self.builder.take(LOSS_SCALE, tf.float32, (), HOST_DEVICE)
            with tf.device(term.device):
                if self._program.graph.loss not in self._program.timing.partial:  # the same in every micro-batch
                    scale *= tf.cast(tf.equal(self._forward.micro_batch.first_row, 0), tf.float32)
                self._gradients.add(term, tf.cast(scale, term.dtype))
        for number, value in self._forward.sent.items():
            for rank, sent in value.items() if self._has_gradient(number) else ():
                self._gradients.add(sent, self.builder.take_like(("returned", number, rank), sent))

    def _run(self) -> None:
        """Go back through the stage, and hand over each weight's gradient as soon as its first use is passed."""
        count, emitter = self._program.replayed_segments(self._stage), self._forward.emitter
        replayed, kept = list(self._program.stages[self._stage][:count]), self._program.stages[self._stage][count:]
        waiting = set(self._accumulators.variables)
        for variable, number, position in [*reversed(self._forward.first_uses), (-1, 0, 0)]:
            emitter.tape.run(self._gradients, max(position, self._forward.kept_from))
            while len(replayed) > number:
                self._replay(replayed.pop())
            if variable in waiting:
                waiting.remove(variable)
                self._give_weight_gradient(variable)
        for variable in sorted(waiting):  # stored here for another shape of batch
            self._give_weight_gradient(variable)
        for segment in kept:
            self._give_rows(segment, emitter)

    def _replay(self, segment: Segment) -> None:
        forward = self._forward
        again = replay(self._context, forward.micro_batch, segment, forward.emitter.values, self._gradients)
        self._give_rows(segment, again)

    def _give_rows(self, segment: Segment, emitter: Emitter) -> None:
        """Hand over each sparse lookup's gradient, with its ids."""
        for step in segment:
            if isinstance(step, Compute) and step.op in self._program.structure.row_gradient_ops:
                op, home = self._program.graph.ops[step.op], step.homes[-1]
                replicas = axes_of(home.layout, REPLICATED, self._program.meshes[self._stage].shape)
                parts = self._gradient_of(emitter.values[op.outputs[0], home])
                rows = self._context.meshes.all_reduce(parts, self._stage, replicas)
                for rank, ids in self._forward.emitter.values[op.inputs[1], step.homes[1]].items():
                    self.builder.outputs["rows", step.op, rank] = rows[rank]
                    self._forward.builder.outputs["ids", step.op, rank] = ids

    def _give_weight_gradient(self, index: int) -> None:
        tensor = self._program.graph.variables[index].tensor
        like, (home, target, _) = self._program.graph.tensors[tensor], self._program.holders(index)[self._stage]
        weights = self._forward.emitter.values.get((tensor, home))
        value = {}
        for rank, device in self._context.meshes.own(home).items():
            gradient = self._gradients.take(weights[rank]) if weights else None
            shape = extent(self._context.meshes.box(like.shape, home, rank))
            with tf.device(device):
                value[rank] = tf.zeros(shape, like.dtype) if gradient is None else tf.identity(gradient)
        value = scatter(self._context, self._program, index, value, home, target)
        if not (self._reduction and self._is_only):
            added = self._accumulators.add(index, value, self._is_only)
            self.builder.effects += added.values()
            value = self._accumulators.read(index, added) if self._reduction else value
        if self._reduction:
            self._reduction.add(index, value)
