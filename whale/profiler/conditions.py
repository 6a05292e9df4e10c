"""A condition that only chooses between cheap results is a selection, which splits like any elementwise op."""

from __future__ import annotations

import tensorflow as tf

from whale.profiler import tf_internals

BRANCHES = ("then_branch", "else_branch")
# These cannot fail on any values, so it is harmless to run the branch that is not taken.
_HARMLESS = {"Placeholder", "Const", "Identity", "NoOp", "Abs", "AddV2", "Maximum", "Minimum", "Mul", "Neg", "Sub"}


def is_selection(condition: tf.Operation) -> bool:
    predicate, *operands = condition.inputs
    bodies = (tf_internals.function_body(condition.graph, condition.get_attr(attr).name) for attr in BRANCHES)
    tensors = (*operands, *condition.outputs)
    return (
        (predicate.dtype, predicate.shape.rank) == (tf.bool, 0)
        and all(tensor.shape.is_fully_defined() and tensor.dtype.is_numeric for tensor in tensors)
        and all(op.type in _HARMLESS for body in bodies for op in body.get_operations())
    )


def selections(condition: tf.Operation) -> list[tf.Operation]:
    """For each of the condition's outputs, an op that chooses between two tensors like it."""
    with condition.graph.as_default():
        return [tf.raw_ops.SelectV2(condition=condition.inputs[0], t=like, e=like).op for like in condition.outputs]
