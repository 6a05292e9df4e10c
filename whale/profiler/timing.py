"""Time single ops, forwards and backwards, on a device of this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from whale.ir.cluster import OpTime
from whale.ir.graph import UNKNOWN, traffic_bytes
from whale.profiler import tf_internals
from whale.profiler.nodes import Capture
from whale.profiler.tape import Gradients, Tape

_TIME_FOR_EACH_S = 0.03
_LEAST_CALLS = 3


def count_devices(kind: str) -> int:
    return len(tf.config.list_logical_devices(kind.upper()))


def seconds_for(call: Callable[[], object], budget_s: float = _TIME_FOR_EACH_S, quantile: float = 0.25) -> float:
    """Time some calls after a first. The quantile is low, since other work on the machine only ever adds time."""
    times: list[float] = []
    waits = count_devices("gpu") > 0  # a call returns before a GPU has finished
    while len(times) <= _LEAST_CALLS or sum(times[1:]) < budget_s:
        start = time.perf_counter()
        call()
        if waits:
            tf.test.experimental.sync_devices()
        times.append(time.perf_counter() - start)
    return float(np.quantile(times[1:], quantile))


def distinct_ops(capture: Capture, most_bytes: int) -> list[int]:
    """One op of each type and shape, of those that run a kernel and whose operands fit."""
    graph, found = capture.graph, {}
    for index, op in enumerate(graph.ops):
        tensors = tuple(graph.tensors[tensor] for tensor in op.operands)
        plain = all(t.dtype not in ("variant", "resource", "string") and UNKNOWN not in t.shape for t in tensors)
        if plain and op.rule.family not in ("view", "whole") and sum(t.bytes for t in tensors) <= most_bytes:
            found[op.type, tensors, op.backward and op.backward.gradients] = index
    return list(found.values())


def time_ops(capture: Capture, ops: Sequence[int], device: str, name: str) -> Iterator[OpTime]:
    graph = capture.graph
    for index in ops:
        op = graph.ops[index]
        try:
            with tf.device(device):
                forward_s, backward_s = _time_op(capture, index)
        except tf.errors.OpError:  # it has no kernel here, or refuses made-up values, and so keeps its modelled time
            continue
        size = traffic_bytes(op, [graph.tensors[tensor].bytes for tensor in op.operands])
        flops, gradients = op.flops * (op.rule.family == "product"), len(op.backward.gradients) if op.backward else 0
        yield OpTime(name, op.type, graph.tensors[op.outputs[0]].dtype, flops, size, forward_s, backward_s, gradients)


def _time_op(capture: Capture, index: int) -> tuple[float, float]:
    op, tensors = capture.graph.ops[index], capture.graph.tensors
    tape, gradients = Tape(), Gradients()
    wanted = op.backward.gradients if op.backward else ()
    with tf_internals.FunctionGraph("forward").as_default() as forward:
        inputs = [
            capture.constant(t) if t in capture.constants else forward.placeholder(tensors[t].dtype, tensors[t].shape)
            for t in op.inputs
        ]
        with tape.watching(inputs[position] for position in wanted):
            outputs = capture.nodes[index].apply(inputs, tape)
    with tf_internals.FunctionGraph("backward").as_default() as backward:
        for tensor, number in zip(outputs, op.outputs, strict=True):
            if number in capture.graph.differentiated:
                gradients.add(tensor, backward.placeholder(tensor.dtype, tensors[number].shape))
        tape.run(gradients)
        found = [gradient for position in wanted if (gradient := gradients.take(inputs[position])) is not None]
    return _graph_s(forward, outputs), _graph_s(backward, found) if found else 0.0


def _graph_s(graph: Any, results: Sequence[tf.Tensor]) -> float:
    """The time of a function, less that of one with the same arguments which does nothing."""
    needed = tf_internals.ancestors(tensor.op for tensor in results)
    ops = [op for op in graph.get_operations() if op in needed]
    arguments = [op.outputs[0] for op in ops if op.type == "Placeholder"]
    if not arguments or len(arguments) == len(ops):
        return 0.0
    values = [_made_up(tensor) for tensor in arguments]
    busy = graph.function(ops, arguments, results, [])
    idle = graph.function([tensor.op for tensor in arguments], arguments, arguments[:1], [])
    return max(0.0, seconds_for(lambda: busy(values)) - seconds_for(lambda: idle(values), _TIME_FOR_EACH_S / 10))


def _made_up(like: tf.Tensor) -> tf.Tensor:
    """Zero is a valid index, and these floats are valid for roots and logarithms."""
    if like.dtype.is_floating:
        return tf.cast(tf.random.stateless_uniform(like.shape, (0, 0), 0.1, 1), like.dtype)
    if like.dtype.is_bool:
        return tf.random.stateless_uniform(like.shape, (0, 0)) > 0.1
    return tf.zeros(like.shape, like.dtype)
