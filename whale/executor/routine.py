"""A TensorFlow function whose inputs and outputs are named by keys, so that routines can hand values to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from whale.executor.collectives import group_of
from whale.executor.network import Network
from whale.executor.partition import Call, Key, Partition
from whale.profiler import tf_internals

_READ_BY_ONE_STAGE = ("sent", "arrived", "returned", "residual")


@dataclass(frozen=True)
class Routine:
    inputs: tuple[Key, ...]
    outputs: tuple[Key, ...]
    results: Sequence[tf.Tensor]  # the symbolic tensor of each output
    ops: Sequence[tf.Operation]
    call: Call  # runs this host's part, and gives the outputs that this host holds
    arrivals: Call | None = None  # must run first: it moves the inputs that come from other hosts

    @cached_property
    def consumed(self) -> frozenset[Key]:
        """The inputs that no other stage reads."""
        return frozenset(key for key in self.inputs if key[0] in _READ_BY_ONE_STAGE)


class RoutineBuilder:
    def __init__(self, name: str, network: Network, xla: bool = False) -> None:
        self._network = network
        self.graph = tf_internals.FunctionGraph(name, xla)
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
        results = []
        for tensor in self.outputs.values():  # an output stays on the device of the op that makes it
            with self.graph.as_default(), tf.device(tensor.device):
                results.append(tf.identity(tensor))
        effects = self.effects + self._collectives([*(tensor.op for tensor in results), *self.effects])
        needed = tf_internals.ancestors([*(tensor.op for tensor in results), *effects])
        inputs = [(key, tensor) for key, tensor in self._inputs.items() if tensor.op in needed]
        for reference, tensor in self.graph.borrowed.items():
            if lender and tensor.op in needed:
                inputs.append((lender._lend(reference.deref()), tensor))
        ops = [op for op in self.graph.get_operations() if op in needed]
        keys, outputs = tuple(key for key, _ in inputs), tuple(self.outputs)
        if self._network.size > 1:
            part = Partition(self._network, self.graph, ops, inputs, dict(zip(outputs, results, strict=True)), effects)
            return Routine((*keys, *part.arriving), outputs, results, ops, part.call, part.arrivals)
        function = self.graph.function(ops, [tensor for _, tensor in inputs], results, effects)

        def call(values: Mapping[Key, tf.Tensor]) -> dict[Key, tf.Tensor]:
            return dict(zip(outputs, function([values[key] for key in keys]) if ops else (), strict=True))

        return Routine(keys, outputs, results, ops, call)

    def _collectives(self, targets: list[tf.Operation]) -> list[tf.Operation]:
        """NCCL's rules: every member of a group takes part, and each device issues its collectives in one order."""
        every = {op: group for op in self.graph.created if (group := group_of(op)) is not None}
        members: list[tf.Operation] = []
        while every:
            needed = tf_internals.ancestors(targets + members)
            groups = {group for op, group in every.items() if op in needed}
            found = [op for op, group in every.items() if group in groups]
            if len(found) == len(members):
                break
            members = found
        previous: dict[str, tf.Operation] = {}
        for op in members:
            if op.device in previous:
                tf_internals.run_after(op, previous[op.device])
            previous[op.device] = op
        return members
