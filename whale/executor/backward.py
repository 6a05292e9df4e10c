"""Build a stage's backward routines from its forward pass."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from whale.executor import collectives
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter
from whale.executor.forward import Forward
from whale.executor.meshes import Value
from whale.executor.partition import Key
from whale.executor.reduction import Accumulators, Reduction, scatter
from whale.executor.routine import Routine
from whale.ir.instructions import Compute, Home
from whale.ir.layout import REPLICATED, axes_of, boxes, extent
from whale.ir.program import Program, Segment
from whale.profiler.tape import Gradients, or_zeros

LOSS_SCALE: Key = ("loss scale",)


def build_reduce(context: Context, program: Program, stage: int, accumulators: Accumulators) -> Routine:
    builder, reduction = context.builder(f"reduce_{stage}"), Reduction(context, program, stage)
    with builder.graph.as_default():
        for index in reversed(accumulators.variables):
            reduction.add(index, accumulators.read(index, []))
    reduction.give(builder, accumulators)
    return builder.build()


class Backward:
    """`returned` has the gradients that later stages give back. The first stage's last pass also reduces."""

    def __init__(
        self, context: Context, forward: Forward, accumulators: Accumulators, returned: Mapping[Key, tf.Tensor]
    ) -> None:
        self._context, self._forward, self._accumulators = context, forward, accumulators
        self._program, self._stage = forward.program, forward.index
        self._is_only = self._program.rows == self._program.graph.batch_size
        self.builder = context.builder(f"backward_{self._stage}")
        self._gradients = Gradients()
        self._reduction = Reduction(context, self._program, 0) if self._stage == 0 else None
        with self.builder.graph.as_default():
            self._seed(returned)
            self._run()
            for (_, *rest), tensor in forward.received.items():
                if (gradient := self._gradients.take(tensor)) is not None:
                    self.builder.outputs["returned", *rest] = collectives.copy_to(gradient, tensor.device)

    def build(self) -> tuple[Routine, Routine]:
        """Return the routine for any micro-batch but the last, and that for the last."""
        plain = None if self._reduction and self._is_only else self.builder.build(self._forward.builder)
        if plain and not self._reduction:
            return plain, plain
        assert self._reduction is not None
        self._reduction.give(self.builder, None if self._is_only else self._accumulators)
        last = self.builder.build(self._forward.builder)
        return plain or last, last

    def _seed(self, returned: Mapping[Key, tf.Tensor]) -> None:
        for term in self._forward.loss:
            scale = self.builder.take(LOSS_SCALE, tf.float32, (), HOST_DEVICE)
            with tf.device(term.device):
                if self._program.graph.loss not in self._program.timing.partial:  # the same in every micro-batch
                    scale *= tf.cast(tf.equal(self._forward.micro_batch.first_row, 0), tf.float32)
                self._gradients.add(term, tf.cast(scale, term.dtype))
        for (kind, *rest), sent in self._forward.builder.outputs.items():
            if kind == "sent" and (key := ("returned", *rest)) in returned:
                self._gradients.add(sent, self.builder.take_like(key, sent))

    def _run(self) -> None:
        """Go back through the stage, and hand over each weight's gradient as soon as its first use is passed."""
        segments, emitter = list(self._program.stages[self._stage]), self._forward.emitter
        waiting = set(self._accumulators.variables)
        for variable, position in [*reversed(self._forward.first_uses), (-1, 0)]:
            if self._program.assignment.savers.recompute != "full":
                emitter.tape.run(self._gradients, position)
            else:
                while len(segments) > position:
                    self._replay(segments.pop())
            if variable in waiting:
                waiting.remove(variable)
                self._give_weight_gradient(variable)
        for variable in waiting:  # stored here for another shape of batch
            self._give_weight_gradient(variable)
        for segment in segments:
            self._give_rows(segment, emitter)

    def _replay(self, segment: Segment) -> None:
        """Run a segment's forward pass again once its gradient has arrived, and differentiate that."""
        gradients, saved = self._gradients, self._forward.emitter.values
        made = [key for step in segment for key in self._program.written(step)]
        arrived = {key: [gradients.take(tensor) for tensor in saved[key]] for key in made}
        triggers = [gradient for value in arrived.values() for gradient in value if gradient is not None]
        if not triggers:
            return
        copies: list[tuple[tf.Tensor, tf.Tensor]] = []

        def fetch(tensor: int, home: Home) -> Value:
            for original in saved[tensor, home]:
                with tf.control_dependencies([t for t in triggers if t.device == original.device] or triggers):
                    copies.append((original, collectives.copy_to(original, original.device)))
            return [copy for _, copy in copies[-len(saved[tensor, home]) :]]

        emitter = Emitter(self._context.trace.capture, self._context.meshes, fetch, self._forward.micro_batch)
        emitter.run(segment)
        for key in made:
            for tensor, gradient in zip(emitter.values[key], arrived[key], strict=True):
                gradients.add(tensor, gradient)
        emitter.tape.run(gradients)
        self._give_rows(segment, emitter)
        for original, copy in copies:
            gradients.add(original, gradients.take(copy))

    def _give_rows(self, segment: Segment, emitter: Emitter) -> None:
        """Hand over each sparse lookup's gradient, with its ids."""
        for step in segment:
            if isinstance(step, Compute) and step.op in self._program.structure.row_gradient_ops:
                op, home = self._program.graph.ops[step.op], step.homes[-1]
                mesh, devices = self._program.meshes[self._stage], self._context.meshes.devices(home)
                rows = [or_zeros(self._gradients.take(found), found) for found in emitter.values[op.outputs[0], home]]
                rows = collectives.all_reduce_along(rows, axes_of(home.layout, REPLICATED, mesh.shape), mesh, devices)
                for rank, ids in enumerate(self._forward.emitter.values[op.inputs[1], step.homes[1]]):
                    self.builder.outputs["rows", step.op, rank] = collectives.copy_to(rows[rank], devices[rank])
                    self._forward.builder.outputs["ids", step.op, rank] = ids

    def _give_weight_gradient(self, index: int) -> None:
        tensor = self._program.graph.variables[index].tensor
        like, (home, target, _) = self._program.graph.tensors[tensor], self._program.holders(index)[self._stage]
        weights = self._forward.emitter.values.get((tensor, home))
        shapes = map(extent, boxes(like.shape, home.layout, self._program.meshes[self._stage]))
        value = []
        for rank, (shape, device) in enumerate(zip(shapes, self._context.meshes.devices(home), strict=True)):
            gradient = self._gradients.take(weights[rank]) if weights else None
            with tf.device(device):
                value.append(tf.zeros(shape, like.dtype) if gradient is None else tf.identity(gradient))
        value = scatter(self._context, self._program, index, value, home, target)
        if not (self._reduction and self._is_only):
            added = self._accumulators.add(index, value, self._is_only)
            self.builder.effects += added
            value = self._accumulators.read(index, added) if self._reduction else value
        if self._reduction:
            self._reduction.add(index, value)
