"""Split a backward pass in two: what the stage before waits for, and the weights' gradients, which can come later."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from whale.executor.routine import RoutineBuilder
from whale.executor.segments import attrs_of
from whale.profiler import tf_internals


def defer(early: RoutineBuilder, effects: Sequence[tf.Operation], late: RoutineBuilder) -> None:
    """Copy to `late` the ops that only `effects` need. `early` keeps all collectives, and hands on what they read."""
    graph = early.graph
    staying = tf_internals.ancestors([*(tensor.op for tensor in early.outputs.values()), *early.effects, *graph.calls])
    handles = {inner.op: outer for outer, inner in tf_internals.captures(graph)}
    needed = tf_internals.ancestors(effects)
    moving = [op for op in graph.get_operations() if op in needed and op not in staying and op.inputs]
    copies: dict[tf.Operation, tf.Operation] = {}

    def copy(op: tf.Operation) -> None:
        inputs = list(map(there, op.inputs))
        after = [copies[earlier] for earlier in op.control_inputs if earlier in copies]
        with tf.device(op.device), tf.control_dependencies(after):
            copies[op] = tf_internals.copy_op(op, attrs_of(op), inputs, bool(tf_internals.function_names(op)))
        if op in graph.segments:
            late.graph.segments[copies[op]] = graph.segments[op]

    def there(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.op.type == "Const" and tensor.op not in copies:
            copy(tensor.op)
        if tensor.op in copies:
            return copies[tensor.op].outputs[tensor.value_index]
        if tensor.op in handles:
            return late.graph.capture(handles[tensor.op])
        key = ("residual", graph.name, tensor.name)
        early.outputs[key], taken = tensor, late.take_like(key, tensor)
        tf_internals.copy_handle_data(tensor, taken)
        return taken

    with late.graph.as_default():
        for op in moving:
            copy(op)
    late.effects += [copies[op] for op in effects]
