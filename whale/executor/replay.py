"""Full recomputation: run a segment's forward pass again once its gradient has arrived, and differentiate that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from whale.executor.collectives import copy_to
from whale.executor.context import Context
from whale.executor.emitter import Emitter, MicroBatch
from whale.executor.meshes import Value
from whale.ir.instructions import Home, Instruction, Move
from whale.profiler.tape import Gradients


def replay(
    context: Context,
    micro_batch: MicroBatch,
    segment: Sequence[Instruction],
    saved: Mapping[tuple[int, Home], Value],
    gradients: Gradients,
) -> Emitter:
    """`saved` has the values of the first run, which lack the scores of attention in blocks. Return the second run."""
    program = micro_batch.program
    own = (step for step in segment if not (isinstance(step, Move) and step.is_transfer))
    made = [key for step in own for key in program.written(step) if key in saved]
    arrived = {key: {rank: gradients.take(tensor) for rank, tensor in saved[key].items()} for key in made}
    triggers = [gradient for value in arrived.values() for gradient in value.values() if gradient is not None]
    copies: list[tuple[tf.Tensor, tf.Tensor]] = []

    def fetch(tensor: int, home: Home) -> Value:
        value = {}
        for rank, original in saved[tensor, home].items():
            with tf.control_dependencies([t for t in triggers if t.device == original.device] or triggers):
                value[rank] = copy_to(original, original.device)
            copies.append((original, value[rank]))
        return value

    emitter = Emitter(context.trace.capture, context.meshes, fetch, micro_batch)
    emitter.run(segment, program.structure.segment_of_op)
    for key in made:
        for rank, tensor in emitter.values[key].items():
            gradients.add(tensor, arrived[key][rank])
    emitter.tape.run(gradients)
    for original, copy in copies:
        gradients.add(original, gradients.take(copy))
    return emitter
