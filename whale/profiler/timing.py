"""Time single ops, forwards and backwards, on a device of this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from whale.ir.cluster import OpTime
from whale.ir.graph import UNKNOWN, traffic_bytes
from whale.profiler import tf_internals
from whale.profiler.nodes import Capture
from whale.profiler.tape import Gradients, Tape

_TIME_FOR_EACH_S = 0.01
_LEAST_CALLS = 2
_CACHE_BYTES = 64 << 20
_ROUNDS = 3  # through all ops, so that a burst of other work on the machine spoils only one of an op's timings
_CHAIN_BYTES, _LONGEST_CHAIN = 16 << 20, 6  # a small op runs several times in one call, or the call's noise drowns it

Timer = Callable[[], float]


def count_devices(kind: str) -> int:
    return len(tf.config.list_logical_devices(kind.upper()))


@cache
def _gpu_marks() -> list[tf.Tensor]:
    """A scalar on each local GPU, read to wait for that GPU. TensorFlow's own way fails once hosts have joined."""
    marks = []
    for index in range(len(tf.config.get_visible_devices("GPU"))):
        with tf.device(f"/device:GPU:{index}"):
            marks.append(tf.identity(0.0))
    return marks


def seconds_for(
    call: Callable[[], object], budget_s: float = _TIME_FOR_EACH_S, quantile: float = 0.25, cold: bool = False
) -> float:
    """Time some calls after a first. The quantile is low, since other work on the machine only ever adds time."""
    times: list[float] = []
    marks = _gpu_marks()
    ballast = np.zeros(_CACHE_BYTES if cold and not marks else 0, np.uint8)
    while len(times) <= _LEAST_CALLS or sum(times[1:]) < budget_s:
        ballast += 1  # pushes all else out of a CPU's caches
        start = time.perf_counter()
        call()
        for mark in marks:  # a call returns before a GPU has finished, but a later kernel's result comes after that
            with tf.device(mark.device):
                tf.negative(mark).numpy()
        times.append(time.perf_counter() - start)
    return float(np.quantile(times[1:], quantile))


def in_rounds(timers: Sequence[Timer], rounds: int = _ROUNDS) -> list[float]:
    """Let the timers take turns, and return the median of each."""
    seconds = [[timer() for timer in timers] for _ in range(rounds)]
    return np.median(seconds, axis=0).tolist()


def distinct_ops(capture: Capture, most_bytes: int) -> list[int]:
    """One op of each type and shape, of those that run a kernel and whose operands fit."""
    graph, found = capture.graph, {}
    for index, op in enumerate(graph.ops):
        tensors = tuple(graph.tensors[tensor] for tensor in op.operands)
        plain = all(t.dtype not in ("variant", "resource", "string") and UNKNOWN not in t.shape for t in tensors)
        is_kernel = op.rule.family not in ("view", "whole") and not (op.loop or op.routing)
        if plain and is_kernel and sum(t.bytes for t in tensors) <= most_bytes:
            found[op.type, tensors, op.backward and op.backward.gradients] = index
    return list(found.values())


def time_ops(
    capture: Capture, ops: Sequence[int], device: str, name: str, progress: Callable[[], None]
) -> list[OpTime]:
    graph, timers, times = capture.graph, {}, []
    with tf.device(device):
        for index in ops:
            # An op with no kernel here, or that refuses made-up values, keeps its modelled time.
            with suppress(tf.errors.OpError):
                timers[index] = _timers(capture, index)
            progress()
        seconds = iter(in_rounds([timer for pair in timers.values() for timer in pair]))
    for index, forward_s, backward_s in zip(timers, seconds, seconds, strict=False):
        op = graph.ops[index]
        size = traffic_bytes(op, [graph.tensors[tensor].bytes for tensor in op.operands])
        flops = op.flops if op.rule.family == "product" else 0
        gradients = len(op.backward.gradients) if op.backward else 0
        dtype = graph.tensors[op.outputs[0]].dtype
        times.append(OpTime(name, op.type, dtype, flops, size, forward_s, backward_s, gradients))
    return times


def _timers(capture: Capture, index: int) -> tuple[Timer, Timer]:
    """Timers of an op's forward and backward pass. Each runs a chain of copies, which have operands of their own."""
    op, tensors = capture.graph.ops[index], capture.graph.tensors
    wanted = op.backward.gradients if op.backward else ()
    copies = min(_LONGEST_CHAIN, 1 + _CHAIN_BYTES // (1 + sum(tensors[tensor].bytes for tensor in op.operands)))
    forward, backward = tf_internals.FunctionGraph("forward"), tf_internals.FunctionGraph("backward")
    results: list[tf.Tensor] = []
    found: list[tf.Tensor] = []
    for _ in range(copies):
        tape, gradients = Tape(), Gradients()
        with forward.as_default(), tf.control_dependencies(results[-1:]):
            inputs = [
                capture.constant(t)
                if t in capture.constants
                else forward.placeholder(tensors[t].dtype, tensors[t].shape)
                for t in op.inputs
            ]
            with tape.watching(inputs[position] for position in wanted):
                outputs = capture.nodes[index].apply(inputs, tape)
        with backward.as_default(), tf.control_dependencies(found[-len(wanted) :]):
            for tensor, number in zip(outputs, op.outputs, strict=True):
                if number in capture.graph.differentiated:
                    gradients.add(tensor, backward.placeholder(tensor.dtype, tensors[number].shape))
            tape.run(gradients)
            found += [gradient for position in wanted if (gradient := gradients.take(inputs[position])) is not None]
        results += outputs
    # A step finds a product's weights and residuals in memory, and other ops' operands in a cache.
    cold = op.rule.family == "product"
    return _timer(forward, results, copies, cold), _timer(backward, found, copies, cold)


def _timer(graph: Any, results: Sequence[tf.Tensor], copies: int, cold: bool) -> Timer:
    """Time one copy of an op, less the cost of calling an empty function. The timer holds no tensor between calls."""
    needed = tf_internals.ancestors(tensor.op for tensor in results)
    ops = [op for op in graph.get_operations() if op in needed]
    arguments = [op.outputs[0] for op in ops if op.type == "Placeholder"]
    if not arguments or len(arguments) == len(ops):
        return lambda: 0.0
    busy = graph.function(ops, arguments, results, [])
    idle = graph.function([tensor.op for tensor in arguments], arguments, arguments[:1], [])
    busy([_made_up(tensor) for tensor in arguments])

    def seconds() -> float:
        values = [_made_up(tensor) for tensor in arguments]
        busy_s = seconds_for(lambda: busy(values), 0 if cold else _TIME_FOR_EACH_S, quantile=0.5, cold=cold)
        return max(0.0, busy_s - seconds_for(lambda: idle(values), 0, cold=cold)) / copies

    return seconds


def _made_up(like: tf.Tensor) -> tf.Tensor:
    """Zero is a valid index, and these floats are valid for roots and logarithms."""
    if like.dtype.is_floating:
        return tf.cast(tf.random.stateless_uniform(like.shape, (0, 0), 0.1, 1), like.dtype)
    if like.dtype.is_bool:
        return tf.random.stateless_uniform(like.shape, (0, 0)) > 0.1
    return tf.zeros(like.shape, like.dtype)
