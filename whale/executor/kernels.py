"""How an op runs on a shard. Most run unchanged; these need a shape or an index rewritten."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import tensorflow as tf

from whale.ir.graph import Op, Shape
from whale.profiler.nodes import Node

_VALUES_PER_COUNT = 4  # that the Philox generator yields


@dataclass(frozen=True)
class Shard:
    """One device's share of an op, in one micro-batch."""

    node: Node
    op: Op
    inputs: Sequence[tf.Tensor]
    whole_shapes: Sequence[Shape]  # by operand
    shapes: Sequence[Shape]
    start: Callable[[int, int], tf.Tensor]  # where the shard of an operand starts in a dim of the whole

    @property
    def output_shape(self) -> Shape:
        return self.shapes[len(self.inputs)]

    @property
    def is_empty(self) -> bool:
        return any(0 in held and 0 not in whole for held, whole in zip(self.shapes, self.whole_shapes, strict=True))

    def with_input(self, position: int, value: Sequence[int] | tf.Tensor) -> list[tf.Tensor]:
        inputs = list(self.inputs)
        inputs[position] = tf.convert_to_tensor(value, inputs[position].dtype)
        return self.node.copy(inputs)

    def is_whole(self, operand: int, dim: int) -> bool:
        return self.shapes[operand][dim] == self.whole_shapes[operand][dim]


def local_ids(ids: tf.Tensor, start: tf.Tensor, held: int, total: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Number ids from a shard's start, and say which it holds. An id beyond the whole table stays invalid."""
    ids = tf.cast(ids, tf.int64)
    shifted = ids - start
    mine = (shifted >= 0) & (shifted < held)
    return tf.where(mine, shifted, -tf.cast((ids < 0) | (ids >= total), tf.int64)), mine


def _mean(shard: Shard) -> list[tf.Tensor]:
    sizes = zip(shard.op.rule.dims[0], shard.shapes[0], shard.whole_shapes[0], strict=True)
    share = prod(held / total for factor, held, total in sizes if factor in shard.op.rule.sums)
    mean = shard.node.copy(shard.inputs)[0]
    return [mean if share == 1 else mean * share]


def _gather(shard: Shard) -> list[tf.Tensor]:
    if not shard.op.rule.sums or shard.is_whole(0, 0):
        return shard.node.copy(shard.inputs)
    ids, mine = local_ids(shard.inputs[1], shard.start(0, 0), shard.shapes[0][0], shard.whole_shapes[0][0])
    rows = tf.gather(shard.inputs[0], ids)
    mask = tf.reshape(mine, (*shard.shapes[1], *[1] * (len(shard.shapes[0]) - 1)))
    return [tf.where(mask, rows, tf.zeros((), rows.dtype))]


def _segment_sum(shard: Shard) -> list[tf.Tensor]:
    held = shard.output_shape[0]
    ids = tf.cast(shard.inputs[1], tf.int64) - shard.start(len(shard.inputs), 0)
    return [tf.math.unsorted_segment_sum(shard.inputs[0], tf.where(ids < held, ids, -1), held)]  # it drops negatives


def _random(shard: Shard) -> list[tf.Tensor]:
    """Advance the counter to the shard's first value, so that it draws just what one device would have there."""
    _, key, counter, algorithm = shard.inputs
    skipped = shard.start(len(shard.inputs), 0) * prod(shard.output_shape[1:])
    counts = tf.stack([skipped // _VALUES_PER_COUNT, tf.zeros((), tf.int64)])
    counter = tf.bitcast(tf.bitcast(counter, tf.int64) + counts, counter.dtype)
    shape_dtype, size = shard.inputs[0].dtype, prod(shard.output_shape)
    if prod(shard.output_shape[1:]) % _VALUES_PER_COUNT == 0:
        return shard.node.copy([tf.constant(shard.output_shape, shape_dtype), key, counter, algorithm])
    drawn = shard.node.copy([tf.constant([size + _VALUES_PER_COUNT], shape_dtype), key, counter, algorithm])[0]
    wanted = tf.slice(drawn, tf.stack([skipped % _VALUES_PER_COUNT]), tf.constant([size], tf.int64))
    return [tf.reshape(wanted, shard.output_shape)]


def _recurrence(shard: Shard) -> list[tf.Tensor]:
    """Run each op of the cell on this device's rows."""
    recurrence = shard.node.recurrence
    assert recurrence is not None
    step, row_dims = recurrence.step, recurrence.graph.row_dims or {}
    rows, total = shard.shapes[0][0], shard.whole_shapes[0][0]

    def shape(tensor: int) -> Shape:
        sizes = enumerate(step.graph.tensors[tensor].shape)
        return tuple(size // total * rows if dim == row_dims.get(tensor) else size for dim, size in sizes)

    def run(index: int, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        op = step.graph.ops[index]
        whole, shapes = [step.graph.tensors[tensor].shape for tensor in op.operands], list(map(shape, op.operands))
        if op.type in KERNELS and shapes != whole:
            # No op here needs to know where its rows start, and its other dims are whole.
            part = Shard(step.nodes[index], op, inputs, whole, shapes, lambda *_: tf.constant(0, tf.int64))
            return KERNELS[op.type](part)
        return recurrence.run_whole(index, inputs)

    return recurrence.emit(shard.inputs, shard.start(0, 0), run)


def _with_output_shape(position: int) -> Callable[[Shard], list[tf.Tensor]]:
    return lambda shard: shard.with_input(position, shard.output_shape)


KERNELS: dict[str, Callable[[Shard], list[tf.Tensor]]] = {
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze"), lambda s: [tf.reshape(s.inputs[0], s.output_shape)]),
    **dict.fromkeys(("Fill", "Conv2DBackpropInput", "Conv3DBackpropInputV2"), _with_output_shape(0)),
    **dict.fromkeys(("AvgPoolGrad", "DepthwiseConv2dNativeBackpropInput", "StridedSliceGrad"), _with_output_shape(0)),
    **dict.fromkeys(("StatelessRandomUniformV2", "StatelessRandomNormalV2"), _random),
    "BroadcastTo": _with_output_shape(1),
    **dict.fromkeys(("Slice", "ScatterNd"), _with_output_shape(2)),
    "Tile": lambda s: s.with_input(1, [a // b for a, b in zip(s.output_shape, s.shapes[0], strict=True)]),
    "Mean": _mean,
    "GatherV2": _gather,
    "UnsortedSegmentSum": _segment_sum,
    "Recurrence": _recurrence,
}
