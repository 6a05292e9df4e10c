"""Graphs in which some dims of the inputs are open, as the length of a sequence is.

Such a graph is traced with those dims unknown, as Keras traces it. The op rules need sizes, so they see those of one
example. Then each dim that varies becomes negative: -n stands for n equal parts of a size that only the run knows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from whale.errors import InputError
from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import UNKNOWN, Tensor, elements
from whale.profiler import tf_internals
from whale.profiler.batches import tensors_of
from whale.profiler.flatten import Flattener
from whale.profiler.metrics import MetricTrace
from whale.profiler.nodes import Capture, Node, tensorflow_shape

_SMALL = 32  # elements, which is enough for any shape
# The ops that only rearrange the elements of some of their inputs.
_MOVING = {
    **dict.fromkeys(("StridedSlice", "Slice", "GatherV2", "Unpack", "Reshape", "Squeeze", "Cast"), slice(1)),
    "Pack": slice(None),
    "ConcatV2": slice(-1),
}


class Example(NamedTuple):
    spec: Any  # of a batch, with a size for every dim
    is_split: bool  # whether the plan splits anything, so that a dim which holds the batch must say so


class FixedShapesError(InputError):
    """This step needs to know its shapes."""


class Sizes:
    """Gives a flattener's tensors the sizes that they have for an example, and remembers which dims vary."""

    def __init__(self, flat: Flattener, inputs: Sequence[int], example: Example) -> None:
        self._flat, self._inputs, self._is_split = flat, inputs, example.is_split
        self._varying: dict[int, list[int]] = {}
        # Small integers, which shapes are made of: their values in the example, and which of those never change.
        self._values = {t: v for t, v in flat.constants.items() if isinstance(v, np.ndarray) and v.size <= _SMALL}
        self._fixed = {tensor: np.ones(value.shape, bool) for tensor, value in self._values.items()}
        self._stand_ins: dict[tuple[int, bool], tf.Tensor] = {}
        for tensor, spec in zip(inputs, tensors_of(example.spec), strict=True):
            self._settle(tensor, spec.shape, tf.TensorShape(None))
        with tf_internals.FunctionGraph("sizes").as_default() as self._scratch:
            for node in flat.nodes:
                self._follow(node)
        flat.nodes = [node for node in flat.nodes if node.outputs[0] not in flat.constants]

    def _settle(self, tensor: int, in_example: tf.TensorShape, always: tf.TensorShape) -> None:
        like = self._flat.tensors[tensor]
        if in_example.rank is None or UNKNOWN not in like.shape:
            return
        before = like.shape if len(like.shape) == in_example.rank else (UNKNOWN,) * in_example.rank
        after = tuple(
            old if old != UNKNOWN or new is None else new for old, new in zip(before, in_example, strict=True)
        )
        is_open = [True] * len(after) if always.rank is None else [size is None for size in always]
        self._varying[tensor] = [dim for dim, size in enumerate(before) if size != after[dim] and is_open[dim]]
        self._flat.tensors[tensor] = Tensor(after, like.dtype)

    def _follow(self, node: Node) -> None:
        """The trace leaves more dims open than do vary, such as a width that it has read from a shape."""
        tensors = self._flat.tensors
        inputs, outputs = ([tensors[tensor] for tensor in found] for found in (node.inputs, node.outputs))
        if node.custom:
            for tensor, given in zip(node.outputs, node.inputs, strict=False):
                self._settle(tensor, self._stand_in(given, True).shape, self._stand_in(given, False).shape)
            return
        is_opaque = node.has_functions or any(like.dtype in ("variant", "resource") for like in (*inputs, *outputs))
        if is_opaque or node.type != node.source.type:
            return
        if any(UNKNOWN in like.shape for like in outputs):
            made = (node.copy([self._stand_in(t, is_example) for t in node.inputs]) for is_example in (True, False))
            for tensor, in_example, always in zip(node.outputs, *made, strict=True):
                self._settle(tensor, in_example.shape, always.shape)
        if found := self._evaluate(node):
            self._values.update(zip(node.outputs, found[0], strict=True))
            self._fixed.update(zip(node.outputs, found[1], strict=True))
            if all(fixed.all() for fixed in found[1]) and not any(map(self._varying.get, node.outputs)):
                self._flat.constants.update(zip(node.outputs, found[0], strict=True))

    def _evaluate(self, node: Node) -> tuple[list[np.ndarray], list[np.ndarray]] | None:
        """The values of small outputs that follow from shapes, and which of them are fixed."""
        inputs, outputs = ([self._flat.tensors[t] for t in found] for found in (node.inputs, node.outputs))
        if any(UNKNOWN in like.shape for like in (*inputs, *outputs)) or node.source.op_def.is_stateful:
            return None
        if node.type in ("Shape", "ShapeN", "Size"):
            values = [np.array(like.shape, outputs[0].dtype) for like in inputs]
            fixed = [
                ~np.isin(range(len(v)), self._varying.get(t, ())) for t, v in zip(node.inputs, values, strict=True)
            ]
            if node.type == "Size":
                return [np.array(values[0].prod(), outputs[0].dtype)], [np.array(fixed[0].all())]
            return values, fixed
        if not all(t in self._values for t in node.inputs) or any(elements(like.shape) > _SMALL for like in outputs):
            return None
        given, flags = [self._values[t] for t in node.inputs], [self._fixed[t] for t in node.inputs]
        values = list(map(np.asarray, tf_internals.evaluate(node.source, given)))
        moved = range(len(given))[_MOVING.get(node.type, slice(0))]
        if moved and all(flag.all() for at, flag in enumerate(flags) if at not in moved):
            marks = [flags[at].astype(value.dtype) if at in moved else value for at, value in enumerate(given)]
            return values, [np.asarray(found, bool) for found in tf_internals.evaluate(node.source, marks)]
        return values, [np.full(value.shape, all(flag.all() for flag in flags)) for value in values]

    def _stand_in(self, tensor: int, is_example: bool) -> tf.Tensor:
        """A tensor as it is in the example, or else as far as it is the same in every batch."""
        if (tensor, is_example) not in self._stand_ins:
            like, varying = self._flat.tensors[tensor], () if is_example else self._varying.get(tensor, ())
            value, fixed = self._values.get(tensor), self._fixed.get(tensor, np.array(False))
            if value is not None and not varying and (is_example or fixed.all()):
                made = tf.constant(value, like.dtype)
            elif value is not None and not varying and fixed.ndim == 1:
                parts = zip(value, fixed, strict=True)
                made = tf.stack([part if known else self._scratch.placeholder(like.dtype, ()) for part, known in parts])
            else:
                shape = tensorflow_shape(like.shape)
                opened = shape and [None if dim in varying else size for dim, size in enumerate(shape)]
                made = self._scratch.placeholder(like.dtype, opened)
            self._stand_ins[tensor, is_example] = made
        return self._stand_ins[tensor, is_example]

    def refuse_in(self, capture: Capture) -> None:
        if self._dims_in(capture):
            raise FixedShapesError("The update works on a tensor whose size varies.")

    def _dims_in(self, capture: Capture, inputs: Sequence[int] = ()) -> dict[int, list[int]]:
        """The dims that vary, by the graph's own numbers. `inputs` has the flattener's for its first inputs."""
        numbers = dict(zip(inputs, capture.graph.inputs, strict=False))
        for node, op in zip(capture.nodes, capture.graph.ops, strict=True):
            if op.routing:
                raise FixedShapesError("Routed experts need to know how many tokens there are.")
            numbers.update(zip((*node.inputs, *node.outputs), op.operands, strict=True))
        return {number: self._varying[tensor] for tensor, number in numbers.items() if self._varying.get(tensor)}

    def opened(
        self, capture: Capture, metrics: MetricTrace | None
    ) -> tuple[Capture, MetricTrace | None, Mapping[int, int]]:
        """The graphs with their varying dims negative, and each such tensor's elements in the example."""
        graph, dims = capture.graph, self._dims_in(capture, self._inputs)
        model, batches = self._opened(capture, dims, [(tensor, 0) for tensor in (*graph.inputs, *graph.samples)])
        if metrics:
            inputs = metrics.capture.graph.inputs
            given = dict(
                zip(inputs[len(graph.inputs) + metrics.from_update :][::-1], graph.outputs[::-1], strict=False)
            )
            linked = [(tensor, 0) for tensor in inputs[: len(graph.inputs)]]
            linked += [(own, dim) for own, tensor in given.items() for other, dim in batches if other == tensor]
            own_dims = self._dims_in(metrics.capture, self._inputs) | {
                o: dims[t] for o, t in given.items() if t in dims
            }
            metrics = replace(metrics, capture=self._opened(metrics.capture, own_dims, linked)[0])
        return model, metrics, {tensor: elements(graph.tensors[tensor].shape) for tensor in dims}

    def _opened(
        self, capture: Capture, varying: Mapping[int, list[int]], linked: Iterable[Dim]
    ) -> tuple[Capture, list[Dim]]:
        """Also return the dims of its outputs that hold the batch."""
        graph = capture.graph
        dimensions = Dimensions(graph, range(len(graph.ops)), linked)
        batch, tensors = dimensions.of((graph.inputs[0], 0)), list(graph.tensors)
        for tensor, dims in varying.items():
            shape = list(tensors[tensor].shape)
            for dim in dims:
                has_batch = self._is_split and dimensions.of((tensor, dim)) == batch
                shape[dim] = -dimensions.parts[batch] if has_batch else UNKNOWN
            tensors[tensor] = Tensor(tuple(shape), tensors[tensor].dtype)
        outputs = ((tensor, dim) for tensor in graph.outputs for dim in range(len(tensors[tensor].shape)))
        opened = replace(capture, graph=replace(graph, tensors=tuple(tensors)))
        return opened, [dim for dim in outputs if dimensions.of(dim) == batch]
