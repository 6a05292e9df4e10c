"""What every routine of a step is built from."""

from __future__ import annotations

from dataclasses import dataclass

from whale.executor.devices import HOST_DEVICE
from whale.executor.meshes import Meshes, Value
from whale.executor.routine import RoutineBuilder
from whale.executor.shards import Shards
from whale.ir.instructions import Home
from whale.profiler.nodes import tensorflow_shape
from whale.profiler.trace import Trace


@dataclass(frozen=True)
class Context:
    trace: Trace
    meshes: Meshes
    shards: Shards
    xla: bool

    def builder(self, name: str) -> RoutineBuilder:
        return RoutineBuilder(name, self.meshes.network, self.xla)

    def source(self, builder: RoutineBuilder, tensor: int, home: Home) -> Value:
        """A variable's value, or that of a tensor on the host."""
        graph = self.trace.capture.graph
        if tensor in graph.variable_of:
            return self.shards.read(self.trace.variables[graph.variable_of[tensor]], home)
        like = graph.tensors[tensor]
        return [builder.take(("host", tensor), like.dtype, tensorflow_shape(like.shape), HOST_DEVICE)]
