"""Faster forms of the two kinds of matrix product that TensorFlow's CPU kernel runs at half its rate or less.

Micro-batches and shards often have these shapes where the whole batch does not. The limits below are where the forms
began to gain on an x86 core.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from whale.inputs.local_cluster import allowed_cores

_COLLIDING_COLUMNS = 512  # rows of a multiple of 2 KiB fall into the same few sets of a cache
_PADDING = 16  # one line of the cache
# A smaller product does not repay the copies.
_LEAST_SWAPPED_COLUMNS = 256
_LEAST_PADDED_ROWS = 64
_LEAST_PADDED_INNER = 128
_MOST_COPIED = 8 << 20  # elements. No estimate of memory counts these copies, so they must stay small


class Product(NamedTuple):
    """A matrix of `rows` by `inner` times one of `inner` by `columns`. Either may be stored transposed."""

    rows: int
    inner: int
    columns: int
    transpose_a: bool
    transpose_b: bool

    @property
    def is_swapped(self) -> bool:
        """The kernel is slow to read a large, transposed right operand. A few rows are then cheaper to transpose."""
        if self.transpose_a or not self.transpose_b or self.rows * self.columns > _MOST_COPIED:
            return False
        return 2 * self.rows <= min(self.inner, self.columns) and self.columns >= _LEAST_SWAPPED_COLUMNS

    @property
    def is_padded(self) -> bool:
        """A result whose rows collide in the cache gets a few more columns. Several threads gain nothing by that."""
        if self.columns % _COLLIDING_COLUMNS or (self.rows + self.inner) * self.columns > _MOST_COPIED:
            return False
        return self.rows >= _LEAST_PADDED_ROWS and self.inner >= _LEAST_PADDED_INNER and _has_one_thread()


def slow_product(op: tf.Operation, device: str) -> Product | None:
    """The op's product, if it has a faster form on this device."""
    if op.type != "MatMul" or "CPU" not in device or op.outputs[0].dtype != tf.float32:
        return None
    if not all(tensor.shape.is_fully_defined() and tensor.shape.num_elements() for tensor in op.inputs):
        return None
    (rows, columns), transposes = op.outputs[0].shape, (op.get_attr("transpose_a"), op.get_attr("transpose_b"))
    product = Product(rows, op.inputs[0].shape.num_elements() // rows, columns, *transposes)
    return product if product.is_swapped or product.is_padded else None


def multiply(product: Product, operands: Sequence[tf.Tensor]) -> tf.Tensor:
    left, right = operands
    if product.is_swapped:
        swapped = product._replace(rows=product.columns, columns=product.rows)
        return tf.transpose(multiply(swapped, (right, left)))
    if not product.is_padded:
        return tf.matmul(left, right, product.transpose_a, product.transpose_b)
    with tf.control_dependencies([left]):  # or all weights would be copied when the step starts
        padded = tf.pad(right, [[0, _PADDING], [0, 0]] if product.transpose_b else [[0, 0], [0, _PADDING]])
    wide = tf.matmul(left, padded, product.transpose_a, product.transpose_b)
    return tf.slice(wide, [0, 0], [product.rows, product.columns])


def _has_one_thread() -> bool:
    """Whether TensorFlow gives a kernel no more than that."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
    return str(chosen or allowed_cores()) == "1"
