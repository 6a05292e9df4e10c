"""Run several ops as one, many times over on parts of their operands: attention's blocks, and routed experts.

Each pass is a TensorFlow function with a loop. The gradient's runs the ops again, so nothing inside is kept.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from whale.executor.groups import step_graph
from whale.executor.kernels import KERNELS, Shard
from whale.ir.graph import Shape
from whale.profiler.nodes import Capture
from whale.profiler.recurrence import with_custom_gradient
from whale.profiler.tape import Tape

Tensors = list[tf.Tensor]


def run_op(capture: Capture, index: int, inputs: Tensors, shapes: Sequence[Shape]) -> Tensors:
    """Make an op on a part of its operands, whose kernel need not know where that part starts."""
    op, node = capture.graph.ops[index], capture.nodes[index]
    whole = [capture.graph.tensors[tensor].shape for tensor in op.operands]
    if op.type in KERNELS and list(shapes) != whole:
        return KERNELS[op.type](Shard(node, op, inputs, whole, shapes, lambda *_: tf.constant(0, tf.int64)))
    return with_custom_gradient(node, inputs) if node.custom else node.apply(inputs, Tape())


def gradients_of(result: tf.Tensor, sources: Tensors, incoming: tf.Tensor) -> Tensors:
    found = tf.gradients([result], sources, [incoming], unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient) for gradient in found]


class Body:
    """`backward` takes the inputs and the result's gradient, and gives the gradients of those at `trained`."""

    def __init__(
        self,
        forward: Callable[[Tensors], tf.Tensor],
        backward: Callable[[Tensors, tf.Tensor], Tensors],
        trained: Sequence[int],
        compiled: bool = False,
    ) -> None:
        self._trained = trained
        self._forward, self._backward = (
            tf.function(lambda *args, run=run: run(*args), jit_compile=compiled or None, autograph=False)
            for run in (forward, backward)
        )

    def __call__(self, inputs: Tensors, tape: Tape) -> tf.Tensor:
        with step_graph().between_segments():
            result = self._forward(inputs)

        def backward(incoming: Tensors) -> Tensors:
            with tf.device(result.device):
                own = [tf.identity(tensor) for tensor in inputs]  # they may have to be made again
                with step_graph().between_segments():
                    return self._backward(own, incoming[0])

        if self._trained:
            tape.record([inputs[position] for position in self._trained], [result], backward)
        return result
