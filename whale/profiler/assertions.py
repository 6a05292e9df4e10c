"""The assertions in a traced graph. No result depends on them, so they are looked for."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from whale.profiler import tf_internals


def _asserts_in(op: tf.Operation) -> Iterator[tf.Operation]:
    if op.type == "Assert":
        yield op
    for name in tf_internals.function_names(op) if op.op_def.is_stateful else ():
        for inner in tf_internals.function_body(op.graph, name).get_operations():
            yield from _asserts_in(inner)


def holds_assertion(op: tf.Operation) -> bool:
    return any(True for _ in _asserts_in(op))


def is_assertion(op: tf.Operation) -> bool:
    """TensorFlow guards an assertion that prints tensors with a condition of its own."""
    return op.type == "Assert" or (op.type == "If" and "AssertGuard" in op.name.rpartition("/")[2])


def is_unused_check(op: tf.Operation) -> bool:
    """A `check_numerics` whose result is used runs as any other op does."""
    return op.type == "CheckNumerics" and not op.outputs[0].consumers()


def count_of_failures(assertion: tf.Operation) -> tf.Tensor:
    """Add ops that count the elements that fail. Unlike the assertion's own condition, a count is a sum over shards."""
    condition = assertion.inputs[0]
    with assertion.graph.as_default():
        if assertion.type == "CheckNumerics":
            return tf.reduce_sum(tf.cast(tf.logical_not(tf.math.is_finite(condition)), tf.float32))
        passed = condition.op.inputs[0] if condition.op.type == "All" else condition
        return tf.reduce_sum(tf.cast(tf.logical_not(passed), tf.float32))


def message_of(assertion: tf.Operation) -> str:
    """The first words that the assertion would print, which are the user's if there are any."""
    if assertion.type == "CheckNumerics":
        return f"{assertion.get_attr('message').decode(errors='replace').strip(' :.')}: a value is not finite"
    printed = (tensor for op in (*_asserts_in(assertion), assertion) for tensor in op.inputs[1:])
    constants = (tensor.op.get_attr("value") for tensor in printed if tensor.op.type == "Const")
    values = (value for constant in constants for value in constant.string_val)
    texts = (value.decode(errors="replace").strip(" :.") for value in values)
    return next((text for text in texts if text), "its condition is false")
