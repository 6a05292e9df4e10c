"""The TensorFlow side of a captured graph: enough to make each op again, on other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from whale.ir.experts import Routed
from whale.ir.graph import UNKNOWN, Graph, Pin, Shape
from whale.profiler import tf_internals
from whale.profiler.tape import Tape

if TYPE_CHECKING:
    from whale.profiler.recurrence import Recurrence


class Origin(NamedTuple):
    layer: str
    in_batch_norm: bool = False
    pin: Pin | None = None


@dataclass(frozen=True)
class CustomBackward:
    """A `tf.custom_gradient`, traced: the ops that depend on the incoming gradients."""

    incoming: list[tf.Tensor]  # for each output
    ops: list[Node]
    reads: list[tf.Tensor]  # what the ops need besides, in the order of the node's last inputs
    gradients: list[tf.Tensor]  # for each of the node's inputs after the first `len(incoming)`

    def apply(self, incoming: Sequence[tf.Tensor], reads: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        known = zip([*self.incoming, *self.reads], [*incoming, *reads], strict=True)
        values = {original.ref(): tensor for original, tensor in known}
        for node in self.ops:
            made = node.copy([values[tensor.ref()] for tensor in node.source.inputs])
            values.update((a.ref(), b) for a, b in zip(node.source.outputs, made, strict=True))
        return [values[gradient.ref()] for gradient in self.gradients]


class Mixture(NamedTuple):
    """What an op of routed experts stands for: some ops of a capture that runs every expert on every token."""

    dense: Capture
    routed: Routed


@dataclass(eq=False)
class Node:
    source: tf.Operation
    type: str
    origin: Origin
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    custom: CustomBackward | None = None
    recurrence: Recurrence | None = None
    mixture: Mixture | None = None  # only the executor can run it

    @cached_property
    def attrs(self) -> dict[str, Any]:
        return {name: value for name, value in self.source.node_def.attr.items() if not name.startswith("_")}

    @cached_property
    def has_functions(self) -> bool:
        return any(attr.func.name or attr.list.func for attr in self.attrs.values())

    def copy(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        op = tf_internals.copy_op(self.source, self.attrs, inputs, self.has_functions)
        return list(op.outputs[: len(self.source.outputs)])

    def apply(self, inputs: Sequence[tf.Tensor], tape: Tape) -> list[tf.Tensor]:
        """Make the op in the default graph."""
        if self.custom:
            return self._with_custom_gradient(self.custom, inputs, tape)
        if self.recurrence:
            return self.recurrence.apply(inputs)
        if self.type == "SpaceToSamples":
            return [_swap_major(self.copy(inputs)[0], inner=inputs[0].shape[0])]
        if self.type == "SamplesToSpace":
            return self.copy([_swap_major(inputs[0], inner=prod(tf.get_static_value(inputs[1]))), *inputs[1:]])
        if self.type == "BatchMatMulV2" and inputs[1].shape.rank == 2 and not self.attrs["adj_x"].b:
            # As one product. The batched one's gradient would first make a copy of the weight's for every sample.
            left, right = inputs
            if left.shape.is_fully_defined() and not right.dtype.is_complex:
                product = tf.matmul(tf.reshape(left, [-1, left.shape[-1]]), right, transpose_b=self.attrs["adj_y"].b)
                return [tf.reshape(product, [*left.shape[:-1], -1])]
        if self.type in ("Conv2D", "Conv3D") and "GPU" not in inputs[0].device.upper():
            groups = inputs[0].shape[-1] // inputs[1].shape[-2]
            if groups > 1 and self.attrs["data_format"].s.endswith(b"C"):  # CPUs lack this gradient
                pairs = zip(tf.split(inputs[0], groups, -1), tf.split(inputs[1], groups, -1), strict=True)
                return [tf.concat([self.copy(pair)[0] for pair in pairs], -1)]
        return self.copy(inputs)

    @staticmethod
    def _with_custom_gradient(custom: CustomBackward, inputs: Sequence[tf.Tensor], tape: Tape) -> list[tf.Tensor]:
        count, arguments = len(custom.incoming), len(custom.gradients)
        outputs = [tf.stop_gradient(tensor) for tensor in inputs[:count]]

        def backward(incoming: list[tf.Tensor]) -> list[tf.Tensor]:
            with tf.device(outputs[0].device):
                return custom.apply(incoming, inputs[count + arguments :])

        tape.record(inputs[count : count + arguments], outputs, backward)
        return outputs


def _swap_major(tensor: tf.Tensor, inner: int) -> tf.Tensor:
    """Reorder dim 0 from (outer, inner) to (inner, outer)."""
    return tf.reshape(tf.transpose(tf.reshape(tensor, [tensor.shape[0] // inner, inner, -1]), [1, 0, 2]), tensor.shape)


@dataclass(frozen=True)
class Capture:
    """A graph, with a node for each op and the value of each constant (an eager tensor for a resource)."""

    graph: Graph
    nodes: list[Node]
    constants: dict[int, Any]

    def constant(self, tensor: int) -> tf.Tensor:
        value = self.constants[tensor]
        if tf.is_tensor(value):
            return tf.compat.v1.get_default_graph().capture(value)
        return tf.constant(value, self.graph.tensors[tensor].dtype)


def tensorflow_shape(shape: Shape) -> list[int | None] | None:
    """A lone unknown dim may stand for an unknown rank."""
    return None if shape == (UNKNOWN,) else [None if size == UNKNOWN else size for size in shape]
