"""Attention on one block of queries at a time. Each block sees all keys, so its softmax is the model's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from whale.executor.bodies import Body, Tensors, gradients_of, run_op
from whale.ir.blockwise import Blocked
from whale.ir.graph import WHOLE, Graph, Shape
from whale.profiler.nodes import Capture

Read = tuple[int, int]  # an op, and the position of one of its inputs
# From a block's first query, its length and the totals so far, to its pieces and the new totals.
_Block = Callable[[tf.Tensor, int, Tensors], tuple[Tensors, Tensors]]


def outer_reads(graph: Graph, blocked: Blocked) -> list[Read]:
    """What the ops read from outside, apart from constants that no device splits."""
    made = {graph.ops[index].outputs[0] for index in blocked.query_dims}
    reads = []
    for index in blocked.query_dims:
        op = graph.ops[index]
        for position, (tensor, factors) in enumerate(zip(op.inputs, op.rule.dims, strict=False)):
            if tensor not in made and not (graph.is_constant(tensor) and set(factors) <= {WHOLE}):
                reads.append((index, position))
    return reads


class Blocks:
    """One device's attention. `shapes` has those of each op's operands there."""

    def __init__(self, capture: Capture, blocked: Blocked, shapes: Mapping[int, Sequence[Shape]], count: int) -> None:
        self._capture, self._blocked, self._shapes = capture, blocked, shapes
        ops, self._reads = capture.graph.ops, outer_reads(capture.graph, blocked)
        self._dims = [blocked.query_dims[index][position] for index, position in self._reads]
        self._result_dim = blocked.query_dims[blocked.mix][-1]
        queries = shapes[blocked.mix][-1][self._result_dim]
        self._rows = -(-queries // count)
        self._full, self._rest = divmod(queries, self._rows)
        backwards = ((ops[index].backward, position) for index, position in self._reads)
        self._trained = [at for at, (found, position) in enumerate(backwards) if found and position in found.gradients]

    def body(self, compiled: bool) -> Body:
        return Body(self._forward, self._backward, self._trained, compiled)

    def _forward(self, inputs: Tensors) -> tf.Tensor:
        def one(start: tf.Tensor, rows: int, _: Tensors) -> tuple[Tensors, Tensors]:
            return [self._attend(self._parts(inputs, start, rows), rows)], []

        dtype = self._capture.graph.tensors[self._capture.graph.ops[self._blocked.mix].outputs[0]].dtype
        return self._loop(one, [(dtype, self._result_dim)], [])[0][0]

    def _backward(self, inputs: Tensors, incoming: tf.Tensor) -> Tensors:
        """The gradients of what has the queries are joined. Those of the keys and values are added up, in float32."""
        joined = [at for at in self._trained if self._dims[at] >= 0]
        summed = [at for at in self._trained if self._dims[at] < 0]

        def one(start: tf.Tensor, rows: int, totals: Tensors) -> tuple[Tensors, Tensors]:
            parts = self._parts(inputs, start, rows)
            arrived = _rows_of(incoming, self._result_dim, start, rows)
            found = gradients_of(self._attend(parts, rows), [parts[at] for at in (*joined, *summed)], arrived)
            terms = zip(totals, found[len(joined) :], strict=True)
            return found[: len(joined)], [total + tf.cast(term, total.dtype) for total, term in terms]

        zeros = [tf.zeros(inputs[at].shape, tf.float64 if inputs[at].dtype.size > 4 else tf.float32) for at in summed]
        pieces, totals = self._loop(one, [(inputs[at].dtype, self._dims[at]) for at in joined], zeros)
        by_input = dict(zip((*joined, *summed), (*pieces, *totals), strict=True))
        return [tf.cast(by_input[at], inputs[at].dtype) for at in self._trained]

    def _loop(self, one: _Block, kinds: list[tuple[tf.DType | str, int]], totals: Tensors) -> tuple[Tensors, Tensors]:
        """Run all blocks. `kinds` has the dtype, and the dim of the queries, of each result that is joined."""

        def step(number: tf.Tensor, arrays: list[tf.TensorArray], totals: Tensors) -> tuple[object, ...]:
            pieces, totals = one(number * self._rows, self._rows, totals)
            return number + 1, [array.write(number, piece) for array, piece in zip(arrays, pieces, strict=True)], totals

        first = (0, [tf.TensorArray(dtype, self._full) for dtype, _ in kinds], totals)
        _, arrays, totals = tf.while_loop(lambda number, *_: number < self._full, step, first, parallel_iterations=1)
        joined = [_joined(array.stack(), dim, self._full) for array, (_, dim) in zip(arrays, kinds, strict=True)]
        if not self._rest:
            return joined, totals
        with tf.control_dependencies([*joined, *totals]):  # or its scores would lie beside another block's
            start = tf.identity(self._full * self._rows)
        pieces, totals = one(start, self._rest, totals)
        return [tf.concat([a, b], dim) for a, b, (_, dim) in zip(joined, pieces, kinds, strict=True)], totals

    def _parts(self, inputs: Tensors, start: tf.Tensor, rows: int) -> Tensors:
        pairs = zip(inputs, self._dims, strict=True)
        return [_rows_of(tensor, dim, start, rows) if dim >= 0 else tf.identity(tensor) for tensor, dim in pairs]

    def _attend(self, parts: Tensors, rows: int) -> tf.Tensor:
        capture, read, made = self._capture, dict(zip(self._reads, parts, strict=True)), dict[int, tf.Tensor]()
        for index, dims in self._blocked.query_dims.items():
            op = capture.graph.ops[index]
            inputs = [
                read[index, at] if (index, at) in read else made[t] if t in made else capture.constant(t)
                for at, t in enumerate(op.inputs)
            ]
            queries = self._full * self._rows + self._rest
            shapes = [
                tuple(size // queries * rows if at == dim else size for at, size in enumerate(shape))
                for shape, dim in zip(self._shapes[index], dims, strict=True)
            ]
            result = made[op.outputs[0]] = run_op(capture, index, inputs, shapes)[0]
        return result


def _rows_of(tensor: tf.Tensor, dim: int, start: tf.Tensor, rows: int) -> tf.Tensor:
    sizes = [rows if at == dim else size for at, size in enumerate(tensor.shape)]
    return tf.slice(tensor, tf.one_hot(dim, len(sizes), dtype=tf.int32) * start, sizes)


def _joined(blocks: tf.Tensor, dim: int, count: int) -> tf.Tensor:
    shape = blocks.shape[1:].as_list()
    beside = tf.transpose(blocks, [*range(1, dim + 1), 0, *range(dim + 1, len(shape) + 1)])
    return tf.reshape(beside, [size * count if at == dim else size for at, size in enumerate(shape)])
