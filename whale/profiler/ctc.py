"""The CTC loss as one op. TensorFlow builds it of loops and of indices into the batch, which no rule could split."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from whale.profiler import tf_internals
from whale.profiler.nodes import Node
from whale.profiler.tape import Tape

_loss_and_gradient = tf.function(tf_internals.ctc_loss_and_gradient, autograph=False)


class CtcNode(Node):
    """Gives each sample's loss, and that loss's gradient by the sample's scores."""

    def apply(self, inputs: Sequence[tf.Tensor], tape: Tape) -> list[tf.Tensor]:
        scores = inputs[0]
        # TensorFlow names the loops' bodies alike whatever their shapes, so one function must serve all shapes.
        specs = (tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype) for tensor in inputs)
        losses, gradient = _loss_and_gradient.get_concrete_function(*specs)(*inputs)
        losses.set_shape(scores.shape[1:2])
        gradient.set_shape(scores.shape)

        def backward(incoming: list[tf.Tensor]) -> list[tf.Tensor]:
            with tf.device(losses.device):
                return [tf.reshape(incoming[0], [1, -1, 1]) * gradient]

        tape.record([scores], [losses], backward)
        return [losses, gradient]
