"""A TensorFlow function whose inputs and outputs are named by keys, so that routines can hand values to each other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from whale.profiler import tf_internals

Key = tuple[Hashable, ...]


@dataclass(frozen=True)
class Routine:
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    graph: tf.Graph
    function: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]

    def __call__(self, values: Mapping[Key, tf.Tensor]) -> dict[Key, tf.Tensor]:
        return dict(zip(self.outputs, self.function([values[key] for key in self.inputs]), strict=True))


class RoutineBuilder:
    def __init__(self, name: str) -> None:
        self.graph = tf_internals.FunctionGraph(name)
        self.outputs: dict[Key, tf.Tensor] = {}
        self.effects: list[tf.Operation] = []
        self._inputs: dict[Key, tf.Tensor] = {}
        self._input_keys: dict[Any, Key] = {}

    def take(self, key: Key, dtype: tf.DType | str, shape: Any, device: str) -> tf.Tensor:
        if key not in self._inputs:
            with self.graph.as_default(), tf.device(device):
                self._inputs[key] = self.graph.placeholder(dtype, shape)
            self._input_keys[self._inputs[key].ref()] = key
        return self._inputs[key]

    def take_like(self, key: Key, tensor: tf.Tensor) -> tf.Tensor:
        return self.take(key, tensor.dtype, tensor.shape, tensor.device)

    def _lend(self, tensor: tf.Tensor) -> Key:
        """Make a tensor available to a later routine: an input as it is, any other as a residual."""
        if tensor.ref() in self._input_keys:
            return self._input_keys[tensor.ref()]
        key = ("residual", self.graph.name, tensor.name)
        self.outputs[key] = tensor
        return key

    def build(self, lender: RoutineBuilder | None = None) -> Routine:
        """`lender` is the forward pass whose tensors this routine uses. Build that one afterwards."""
        # Every member of a NCCL group must take part, even one whose result is unused.
        effects = self.effects + [op for op in self.graph.created if op.type == "NcclAllReduce"]
        needed = tf_internals.ancestors([*(tensor.op for tensor in self.outputs.values()), *effects])
        inputs = [(key, tensor) for key, tensor in self._inputs.items() if tensor.op in needed]
        for reference, tensor in self.graph.borrowed.items():
            if lender and tensor.op in needed:
                inputs.append((lender._lend(reference.deref()), tensor))
        function = self.graph.function([tensor for _, tensor in inputs], list(self.outputs.values()), effects)
        return Routine(tuple(key for key, _ in inputs), tuple(self.outputs), self.graph, function)
