"""Run a graph whose lengths vary, in which a dim of -n is n equal parts of a size that only the run knows.

The graph works out the shapes of whole tensors as it runs. An op that takes a shape then scales it to its shard.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import tensorflow as tf

from whale.executor.kernels import KERNELS, Shard
from whale.executor.network import host_of
from whale.ir.graph import UNKNOWN, Shape
from whale.ir.instructions import HOST, Compute, Home, Move
from whale.ir.layout import PARTIAL, REPLICATED, axes_of, boxes, extent
from whale.ir.program import Program
from whale.profiler.nodes import Capture
from whale.profiler.trace import Trace
from whale.profiler.varying import FixedShapesError

_VARYING = "Varying"  # the type of an op whose usual kernel needs fixed shapes; its node keeps the real one
_VALUES_PER_COUNT = 4  # that the Philox generator yields
_AS_USUAL = ("Mean", "GatherV2", "Shape", "Size")  # these kernels need only ratios of sizes


def _sizes(held: Shape, whole: Shape, of_whole: tf.Tensor) -> list[tf.Tensor | int]:
    """A shard's shape, given that of the whole as the graph has it, where -1 stands for what is left."""
    sizes: list[tf.Tensor | int] = []
    for dim, (part, total) in enumerate(zip(held, whole, strict=True)):
        size = part if part >= 0 else of_whole[dim]
        sizes.append(size if part >= 0 or part == total else tf.maximum(size * -part // -total, -1))
    return sizes


def _with_shape(position: int) -> Callable[[Shard], list[tf.Tensor]]:
    def kernel(shard: Shard) -> list[tf.Tensor]:
        given = shard.inputs[position]
        sizes = _sizes(shard.output_shape, shard.whole_shapes[len(shard.inputs)], given)
        return shard.with_input(position, tf.stack([tf.cast(size, given.dtype) for size in sizes]))

    return kernel


def _tile(shard: Shard) -> list[tf.Tensor]:
    """Only a dim that is tiled from one element has fewer copies in a shard."""
    dims = list(zip(shard.shapes[0], shard.whole_shapes[0], shard.output_shape, shard.whole_shapes[2], strict=True))
    parts = [abs(after * before_whole) for _, before_whole, after, _ in dims]
    totals = [abs(before * after_whole) for before, _, _, after_whole in dims]
    return shard.with_input(1, shard.inputs[1] * parts // totals)


def _random(shard: Shard) -> list[tf.Tensor]:
    """Advance the counter to the shard's first value, so that it draws just what one device would have there."""
    shape, key, counter, algorithm = shard.inputs
    whole, count = shard.whole_shapes[4], tf.reduce_prod(tf.cast(shape, tf.int64))
    skipped = tf.abs(shard.start(4, 0)) * (count // abs(whole[0]))
    size = count // abs(whole[0]) * abs(shard.output_shape[0])
    counts = tf.stack([skipped // _VALUES_PER_COUNT, tf.zeros((), tf.int64)])
    counter = tf.bitcast(tf.bitcast(counter, tf.int64) + counts, counter.dtype)
    drawn = shard.node.copy([tf.cast([size + _VALUES_PER_COUNT], shape.dtype), key, counter, algorithm])[0]
    wanted = tf.slice(drawn, [skipped % _VALUES_PER_COUNT], [size])
    return [tf.reshape(wanted, _sizes(shard.output_shape, whole, shape))]


def _shape(shard: Shard) -> list[tf.Tensor]:
    dtype = shard.node.source.outputs[0].dtype
    own = tf.shape(shard.inputs[0], dtype)
    sizes = _sizes(shard.whole_shapes[0], shard.shapes[0], own)
    shape = tf.stack([tf.cast(size, dtype) for size in sizes])
    return [tf.reduce_prod(shape) if shard.node.type == "Size" else shape]


def _squeeze(shard: Shard) -> list[tf.Tensor]:
    if not shard.node.source.get_attr("squeeze_dims"):
        raise FixedShapesError("A squeeze without an axis would remove a shard's dim of one sample.")
    return shard.node.copy(shard.inputs)


_KERNELS: dict[str, Callable[[Shard], list[tf.Tensor]]] = {
    **dict.fromkeys(("Fill", "Conv2DBackpropInput", "Conv3DBackpropInputV2", "StridedSliceGrad"), _with_shape(0)),
    **dict.fromkeys(("Reshape", "BroadcastTo"), _with_shape(1)),
    **dict.fromkeys(("Slice", "ScatterNd"), _with_shape(2)),
    **dict.fromkeys(("StatelessRandomUniformV2", "StatelessRandomNormalV2"), _random),
    "ExpandDims": lambda shard: shard.node.copy(shard.inputs),
    "Squeeze": _squeeze,
    "Tile": _tile,
}


def _kernel(shard: Shard) -> list[tf.Tensor]:
    if shard.node.type not in _KERNELS:
        raise FixedShapesError(f"A {shard.node.type} op is split only at fixed shapes.")
    return _KERNELS[shard.node.type](shard)


KERNELS.update({_VARYING: _kernel, "Shape": _shape, "Size": _shape})


def with_varying_kernels(trace: Trace) -> Trace:
    def marked(capture: Capture) -> Capture:
        graph = capture.graph
        ops = (
            replace(op, type=_VARYING)
            if op.type in KERNELS
            and op.type not in _AS_USUAL
            and any(_varies(graph.tensors[t].shape) for t in op.operands)
            else op
            for op in graph.ops
        )
        return replace(capture, graph=replace(graph, ops=tuple(ops)))

    metrics = trace.metrics and replace(trace.metrics, capture=marked(trace.metrics.capture))
    return replace(trace, capture=marked(trace.capture), metrics=metrics)


def _varies(shape: Shape) -> bool:
    return min(shape, default=0) < 0


class Spread(NamedTuple):
    """How well a program shares out its work."""

    share: float  # of the products' FLOPs that one device does in a micro-batch
    whole_ops: int  # that work on activations or weights

    @classmethod
    def of(cls, program: Program) -> Spread:
        graph = program.graph
        products = [(at, op.flops) for at, op in enumerate(graph.ops) if op.rule.family == "product"]
        done = sum(flops * program.share(program.compute(at)) for at, flops in products)
        whole = (op for op in graph.ops if op.rule.family == "whole")
        floats = {tensor for tensor in graph.from_weights if "float" in graph.tensors[tensor].dtype}
        return cls(
            done / max(sum(flops for _, flops in products), 1), sum(not floats.isdisjoint(op.inputs) for op in whole)
        )

    def is_as_good_as(self, other: Spread) -> bool:
        """Another length shifts the share a little."""
        return self.share <= 1.25 * other.share and self.whole_ops <= other.whole_ops


def check_program(programs: Sequence[Program], devices: Mapping[int, str]) -> None:
    """Refuse a plan that moves what has no fixed shape in a way that needs one. All hosts come to the same answer."""
    assignment = programs[0].assignment
    savers, meshes = assignment.savers, assignment.meshes
    if savers.sequence_parallel or savers.attention_blocks or any(mesh.roles for mesh in meshes):
        raise FixedShapesError("The plan splits the sequence, or routes experts.")
    names = [devices[device] for device in assignment.devices]
    on_hosts, on_gpus = host_of(names[0]) is not None, "GPU" in names[0]
    for program in programs:
        graph = program.graph
        if any(min(graph.tensors[tensor].shape, default=0) < UNKNOWN for tensor in _from_host(program)):
            raise FixedShapesError("The host's rows mix the batch with a dim that varies.")
        for step in (step for stage in program.stages for segment in stage for step in segment):
            tensor, home = program.written(step)[0]
            shape = program.shape(tensor, home)
            if isinstance(step, Compute):
                _check_shards(program, step)
            if not _varies(shape):
                continue
            if isinstance(step, Move) and step.kind != "all_reduce" and min(shape) < UNKNOWN:
                raise FixedShapesError("A tensor is moved whose rows mix the batch with a dim that varies.")
            if isinstance(step, Move) and step.is_transfer and (on_hosts or len({mesh.shape for mesh in meshes}) > 1):
                raise FixedShapesError("Stages on other hosts, or with other meshes, need to know what arrives.")
            if _is_collective(program, step, home) and (on_hosts or (on_gpus and isinstance(step, Move))):
                raise FixedShapesError("A collective is bound to one shape.")


def _from_host(program: Program) -> list[int]:
    graph, on_host = program.graph, program.timing.host_ops
    made = (tensor for index in on_host for tensor in graph.ops[index].outputs)
    return [
        tensor for tensor in made if tensor in graph.results or not on_host.issuperset(graph.consumers.get(tensor, ()))
    ]


def _check_shards(program: Program, compute: Compute) -> None:
    """An empty shard would not show how long the others are."""
    for tensor, home in zip(program.graph.ops[compute.op].operands, compute.homes, strict=True):
        shape = program.shape(tensor, home)
        shards = boxes(shape, home.layout, program.meshes[home.stage]) if _varies(shape) else []
        if any(prod(extent(box)) == 0 for box in shards):
            raise FixedShapesError("The batch has fewer samples than there are replicas.")


def _is_collective(program: Program, step: Compute | Move, home: Home) -> bool:
    if isinstance(step, Move):
        return step.source.stage != HOST and step.kind not in ("slice", "send")
    mesh_shape = program.meshes[home.stage].shape
    if step.op in program.structure.row_gradient_ops:  # replicas add up the gradients of its rows
        return bool(axes_of(home.layout, REPLICATED, mesh_shape))
    return "CrossEntropy" in program.graph.ops[step.op].type and bool(axes_of(home.layout, PARTIAL, mesh_shape))
