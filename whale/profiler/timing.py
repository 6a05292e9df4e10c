"""Time single ops, forwards and backwards, on a device of this machine."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from whale.ir.cluster import OpTime
from whale.ir.graph import UNKNOWN, traffic_bytes
from whale.profiler import cpu_products, tf_internals
from whale.profiler.nodes import Capture
from whale.profiler.tape import Gradients, Tape

_TIME_FOR_EACH_S = 0.01
_LEAST_CALLS = 2
_CACHE_BYTES = 64 << 20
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
    call: Callable[[], object],
    budget_s: float = _TIME_FOR_EACH_S,
    quantile: float = 0.25,
    before: Callable[[], object] = lambda: None,
) -> float:
    """Time some calls after a first. The quantile is low, since other work on the machine only ever adds time."""
    times: list[float] = []
    marks = _gpu_marks()
    while len(times) <= _LEAST_CALLS or sum(times[1:]) < budget_s:
        before()
        start = time.perf_counter()
        call()
        for mark in marks:  # a call returns before a GPU has finished, but a later kernel's result comes after that
            with tf.device(mark.device):
                tf.negative(mark).numpy()
        times.append(time.perf_counter() - start)
    return float(np.quantile(times[1:], quantile))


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


class OpTimers:
    """Some ops of a capture on one device. Each has the median of its rounds, so a slow spell spoils only one."""

    def __init__(self, capture: Capture, ops: Sequence[int], device: str, progress: Callable[[], None]) -> None:
        self._graph, self._device = capture.graph, device
        self._timers: dict[int, tuple[Timer, Timer]] = {}
        self._rounds_s: list[list[list[float]]] = []
        for index in ops:
            # An op with no kernel here, or that refuses made-up values, keeps its modelled time.
            with tf.device(device), suppress(tf.errors.OpError):
                self._timers[index] = _timers(capture, index, device)
            progress()

    def time_round(self) -> None:
        with tf.device(self._device):
            self._rounds_s.append([[timer() for timer in pair] for pair in self._timers.values()])

    def times(self, device_name: str) -> Iterator[OpTime]:
        graph = self._graph
        for index, (forward_s, backward_s) in zip(
            self._timers, np.median(self._rounds_s, axis=0).tolist(), strict=True
        ):
            op = graph.ops[index]
            size = traffic_bytes(op, [graph.tensors[tensor].bytes for tensor in op.operands])
            flops = op.flops if op.rule.family == "product" else 0
            gradients = len(op.backward.gradients) if op.backward else 0
            dtype = graph.tensors[op.outputs[0]].dtype
            yield OpTime(device_name, op.type, dtype, flops, size, forward_s, backward_s, gradients)


def _timers(capture: Capture, index: int, device: str) -> tuple[Timer, Timer]:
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
    cold = op.rule.family == "product" and "CPU" in device
    passes = [_as_executed(*made, device) if cold else made for made in ((forward, results), (backward, found))]
    there, back = (_timer(graph, made, copies, cold) for graph, made in passes)
    return there, back


def _as_executed(graph: Any, results: Sequence[tf.Tensor], device: str) -> tuple[Any, Sequence[tf.Tensor]]:
    """A pass with its products in the form in which the executor runs them."""
    products = {op: cpu_products.slow_product(op, device) for op in graph.get_operations()}
    if not any(products.values()):
        return graph, results
    faster, copies = tf_internals.FunctionGraph("faster"), dict[tf.Operation, tf.Operation]()
    with faster.as_default():
        for op, product in products.items():
            inputs = [copies[tensor.op].outputs[tensor.value_index] for tensor in op.inputs]
            with tf.control_dependencies([copies[earlier] for earlier in op.control_inputs]):
                if product:
                    copies[op] = cpu_products.multiply(product, inputs).op
                else:
                    copies[op] = tf_internals.copy_op(op, dict(op.node_def.attr), inputs, has_functions=False)
    return faster, [copies[tensor.op].outputs[tensor.value_index] for tensor in results]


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
        if cold:
            busy_s = seconds_for(lambda: busy(values), 0, 0.5, _cooling(busy, arguments if copies > 1 else ()))
        else:
            busy_s = seconds_for(lambda: busy(values), quantile=0.5)
        return max(0.0, busy_s - seconds_for(lambda: idle(values), 0)) / copies

    return seconds


def _cooling(busy: Callable[[Sequence[tf.Tensor]], object], arguments: Sequence[tf.Tensor]) -> Callable[[], None]:
    """Push all out of a CPU's caches. Then run on other operands, since a step has its code and buffers at hand."""
    ballast, others = np.zeros(_CACHE_BYTES, np.uint8), [_made_up(tensor) for tensor in arguments]

    def cool() -> None:
        np.add(ballast, 1, out=ballast)
        if others:
            busy(others)

    return cool


def _made_up(like: tf.Tensor) -> tf.Tensor:
    """Zero is a valid index, and these floats are valid for roots and logarithms."""
    if like.dtype.is_floating:
        return tf.cast(tf.random.stateless_uniform(like.shape, (0, 0), 0.1, 1), like.dtype)
    if like.dtype.is_bool:
        return tf.random.stateless_uniform(like.shape, (0, 0)) > 0.1
    return tf.zeros(like.shape, like.dtype)
