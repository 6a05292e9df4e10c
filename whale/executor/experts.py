"""Routed experts: each of a device's experts runs once, on just the tokens that chose it. No token is dropped."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from whale.executor.bodies import Body, Tensors, gradients_of, run_op
from whale.executor.devices import HOST_DEVICE
from whale.executor.kernels import Shard
from whale.ir.experts import Dims
from whale.ir.graph import Shape
from whale.profiler.tape import Tape


def run_experts(shard: Shard, tape: Tape) -> Tensors:
    experts = _Experts(shard)
    first = tf.cast(shard.start(*experts.where), tf.int32)
    result = Body(experts.forward, experts.backward, experts.trained)([*shard.inputs, first], tape)
    return [result, *(tf.zeros(shape, result.dtype) for shape in shard.shapes[-2:])]


class _Pairs(NamedTuple):
    """Each choice of one of a device's experts by a token, in the order of the experts."""

    experts: tf.Tensor
    tokens: tf.Tensor
    starts: tf.Tensor  # of each expert's choices, and then their end

    def tokens_of(self, expert: tf.Tensor) -> tf.Tensor:
        return self.tokens[self.starts[expert] : self.starts[expert + 1]]


class _Experts:
    """The inputs are the op's, and then the number of the device's first expert."""

    def __init__(self, shard: Shard) -> None:
        assert shard.node.mixture is not None
        self._dense, self._routed = dense, routed = shard.node.mixture
        self.trained = sorted(set(shard.op.backward.gradients)) if shard.op.backward else []
        self._tensors = routed.inputs(dense.graph)
        self._dims = [routed.dims[tensor] for tensor in self._tensors]
        self._result = dense.graph.ops[routed.ops[-1]].outputs[0]
        self._result_shape = shard.output_shape
        # An operand and a dim in which the experts lie.
        self.where = next((at, dims[0]) for at, dims in enumerate(self._dims, 1) if dims[0] is not None)
        self._count = shard.shapes[self.where[0]][self.where[1]]
        self._tokens = prod(shard.shapes[0][dim] for dim in routed.token_dims)
        self._width = shard.shapes[-1][-1]

    def forward(self, inputs: Tensors) -> tf.Tensor:
        pairs, tables = self._pairs(inputs), self._tables(inputs)

        def one(expert: tf.Tensor) -> tf.Tensor:
            return self._apply(self._parts(tables, expert, pairs.tokens_of(expert)))

        dtype = self._dense.graph.tensors[self._result].dtype
        rows = self._for_each(lambda expert: [one(expert)], [dtype])[0].concat()
        totals = _add_rows(rows, pairs.tokens, self._tokens)
        return _from_table(totals[None], self._routed.dims[self._result], self._result_shape)

    def backward(self, inputs: Tensors, incoming: tf.Tensor) -> Tensors:
        pairs, tables = self._pairs(inputs), self._tables(inputs)
        arrived = _as_table(incoming, self._routed.dims[self._result])[0]

        def one(expert: tf.Tensor) -> Tensors:
            tokens = pairs.tokens_of(expert)
            parts = self._parts(tables, expert, tokens)
            found = gradients_of(self._apply(parts), [parts[at - 1] for at in self.trained], tf.gather(arrived, tokens))
            return [gradient[0] for gradient in found]

        gradients = []
        for at, array in zip(self.trained, self._for_each(one, [inputs[at].dtype for at in self.trained]), strict=True):
            dims, table = self._dims[at - 1], tables[at - 1]
            by_expert, by_token, rows = dims[0] is not None, dims[1] is not None, array.concat()
            if by_token:
                ids = pairs.experts * self._tokens + pairs.tokens if by_expert else pairs.tokens
                rows = _add_rows(rows, ids, table.shape[0] * self._tokens)
            elif not by_expert:
                rows = tf.reduce_sum(rows, 0)
            gradients.append(_from_table(tf.reshape(rows, table.shape), dims, tuple(inputs[at].shape)))
        return gradients

    def _for_each(self, one: Callable[[tf.Tensor], Tensors], dtypes: list[tf.DType | str]) -> list[tf.TensorArray]:
        def step(expert: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[object, ...]:
            return expert + 1, [array.write(expert, found) for array, found in zip(arrays, one(expert), strict=True)]

        first = [tf.TensorArray(dtype, self._count, infer_shape=False) for dtype in dtypes]
        return tf.while_loop(lambda expert, _: expert < self._count, step, (0, first))[1]

    def _pairs(self, inputs: Tensors) -> _Pairs:
        """The host needs each expert's count to start its kernels. It waits for the ids once, and sorts them itself."""
        with tf.device(HOST_DEVICE):
            ids = tf.reshape(_as_table(inputs[0], (None, *self._routed.token_dims)), [1, self._tokens, -1])
            own = inputs[-1] + tf.range(self._count)
            chooses = tf.reduce_any(tf.equal(ids, tf.cast(own, ids.dtype)[:, None, None]), 2)
            experts, tokens = tf.unstack(tf.where(chooses), 2, axis=1)
            starts = tf.pad(tf.cumsum(tf.math.count_nonzero(chooses, 1, dtype=tf.int32)), [(1, 0)])
        return _Pairs(experts, tf.identity(tokens), tf.identity(starts))

    def _tables(self, inputs: Tensors) -> Tensors:
        return [_as_table(tensor, dims) for tensor, dims in zip(inputs[1:], self._dims, strict=False)]

    def _parts(self, tables: Tensors, expert: tf.Tensor, tokens: tf.Tensor) -> Tensors:
        parts = []
        for table, dims in zip(tables, self._dims, strict=True):
            own = tf.identity(table) if dims[0] is None else table[expert][None]
            parts.append(own if dims[1] is None else tf.gather(own[0], tokens)[None])
        return parts

    def _apply(self, parts: Tensors) -> tf.Tensor:
        """The model's own ops, for one expert. They give a row for each of its tokens."""
        dense, routed = self._dense, self._routed
        values = {
            t: _from_table(part, routed.dims[t], self._shape(t)) for t, part in zip(self._tensors, parts, strict=True)
        }
        for index in routed.ops:
            op = dense.graph.ops[index]
            inputs = [values[tensor] if tensor in values else dense.constant(tensor) for tensor in op.inputs]
            if op.type == "Sum" and index == routed.ops[-1]:  # of one term, so its gradient needs no shapes from a GPU
                made = [tf.reshape(inputs[0], self._shape(self._result))]
            else:
                made = run_op(dense, index, inputs, list(map(self._shape, op.operands)))
            values.update(zip(op.outputs, made, strict=True))
        return _as_table(values[self._result], routed.dims[self._result])[0]

    def _shape(self, tensor: int) -> Shape:
        """For one expert, with its tokens, whose number is open, in the last of their dims."""
        dims = self._routed.dims[tensor]
        sizes = dict.fromkeys(dims, 1) | {dims[-1]: -1, self._routed.width_dims.get(tensor): self._width}
        return tuple(sizes.get(dim, size) for dim, size in enumerate(self._dense.graph.tensors[tensor].shape))


def _add_rows(rows: tf.Tensor, ids: tf.Tensor, count: int) -> tf.Tensor:
    wide = tf.cast(rows, tf.float32) if rows.dtype.size < 4 else rows
    return tf.cast(tf.math.unsorted_segment_sum(wide, ids, count), rows.dtype)


def _order(dims: Dims, rank: int) -> tuple[list[int], int]:
    """The dims of the experts and the tokens and then the others, and how many the former are."""
    front = [dim for dim in dims if dim is not None]
    return front + [dim for dim in range(rank) if dim not in front], len(front)


def _as_table(tensor: tf.Tensor, dims: Dims) -> tf.Tensor:
    """With a dim for the experts, one for all tokens, and then its others. It has size one where it lacks either."""
    order, count = _order(dims, tensor.shape.rank)
    experts = 1 if dims[0] is None else tensor.shape[dims[0]]
    sizes = [1 if dim is None else tensor.shape[dim] for dim in dims[1:]]
    shape = [experts, -1 if None in sizes else prod(sizes), *(tensor.shape[dim] for dim in order[count:])]
    return tf.reshape(tensor if order == sorted(order) else tf.transpose(tensor, order), shape)


def _from_table(table: tf.Tensor, dims: Dims, shape: Shape) -> tf.Tensor:
    order, _ = _order(dims, len(shape))
    ordered = tf.reshape(table, [shape[dim] for dim in order])
    return ordered if order == sorted(order) else tf.transpose(ordered, np.argsort(order))
