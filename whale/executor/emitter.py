"""Emit instructions as TensorFlow ops, one copy for each device of a mesh, and record how to differentiate them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from whale.executor import collectives
from whale.executor.cross_entropy import sharded_cross_entropy
from whale.executor.kernels import KERNELS, Shard
from whale.executor.meshes import Meshes, Value
from whale.ir.graph import Shape
from whale.ir.instructions import Compute, Home, Instruction, Move
from whale.ir.layout import PARTIAL, REPLICATED, axes_of, boxes, extent
from whale.ir.program import Program
from whale.ir.recomputation import is_dropped
from whale.profiler.nodes import Capture
from whale.profiler.tape import Tape

Fetch = Callable[[int, Home], Value]


@dataclass(frozen=True)
class MicroBatch:
    program: Program
    first_row: tf.Tensor  # int64


class Emitter:
    """`fetch` supplies each value that the instructions read and do not make."""

    def __init__(self, capture: Capture, meshes: Meshes, fetch: Fetch, micro_batch: MicroBatch | None = None) -> None:
        self._capture, self._graph, self._meshes = capture, capture.graph, meshes
        self._fetch, self._micro_batch = fetch, micro_batch
        self.values: dict[tuple[int, Home], Value] = {}
        self.tape = Tape()
        self._untaped = micro_batch.program.structure.row_gradient_ops if micro_batch else frozenset()
        self._latest: Value = []  # the last activation

    def run(self, instructions: Iterable[Instruction]) -> None:
        graph = tf.compat.v1.get_default_graph()
        for instruction in instructions:
            program = self._micro_batch and self._micro_batch.program
            for tensor, home in program.read(instruction) if program else ():
                self.value(tensor, home)
            first = len(graph.created)
            if isinstance(instruction, Move):
                self.values[instruction.tensor, instruction.target] = self._move(instruction)
            else:
                self._compute(instruction)
            made = graph.created[first:]
            if program and is_dropped(program, instruction):
                graph.dropped.update(op for op in made if op.inputs)
            elif isinstance(instruction, Compute) and self._graph.ops[instruction.op].rule.family == "product":
                # A flattened operand shares its memory, so keeping it would keep what was to be dropped.
                graph.dropped.update(op for op in made if op.type == "Reshape" and op.inputs[0].op in graph.dropped)

    def value(self, tensor: int, home: Home) -> Value:
        if (tensor, home) not in self.values:
            if tensor in self._capture.constants:
                made = []
                for device in self._meshes.devices(home):
                    with tf.device(device):
                        made.append(self._capture.constant(tensor))
            else:
                made = self._fetch(tensor, home)
            self.values[tensor, home] = made
        return self.values[tensor, home]

    def _shape(self, tensor: int, home: Home) -> Shape:
        return self._micro_batch.program.shape(tensor, home) if self._micro_batch else self._graph.tensors[tensor].shape

    def _row_offset(self, tensor: int, dim: int) -> tf.Tensor:
        assert self._micro_batch is not None
        return self._micro_batch.first_row * (self._graph.tensors[tensor].shape[dim] // self._graph.batch_size)

    def _move(self, move: Move) -> Value:
        tensor, source, target = move
        value = self.value(tensor, source)
        mesh, devices = self._meshes.by_stage[source.stage], self._meshes.devices(source)
        if move.is_all_reduce:
            axes = [axis for axis in axes_of(source.layout, PARTIAL, mesh.shape) if target.layout[axis] == REPLICATED]
            results = collectives.all_reduce_along(value, axes, mesh, devices)
            self.tape.record(
                value, results, lambda incoming: collectives.all_reduce_along(incoming, axes, mesh, devices)
            )
            return results
        shape, send = self._shape(tensor, target), self._meshes.send
        if source.row_dim != target.row_dim:
            assert target.row_dim is not None
            value = self._rows(tensor, value, target.row_dim, shape[target.row_dim])
        sent = value
        if tensor in self._graph.variable_of and self._micro_batch:
            # Nothing else would hold it back, and the devices would fetch all their weights at once.
            with tf.control_dependencies(self._latest):
                sent = [collectives.copy_to(shard, shard.device) for shard in value]
        results = send(sent, shape, source, target)
        if tensor in self._graph.differentiated:
            self.tape.record(value, results, lambda incoming: send(incoming, shape, source, target, backwards=True))
        return results

    def _rows(self, tensor: int, value: Value, dim: int, count: int) -> Value:
        """Take this micro-batch's rows of a tensor that holds the whole batch."""
        taken = []
        for whole in value:
            shape = [count if at == dim else size for at, size in enumerate(whole.shape)]
            with tf.device(whole.device), self.tape.watching([whole] if tensor in self._graph.differentiated else []):
                begin = tf.one_hot(dim, len(shape), dtype=tf.int64) * self._row_offset(tensor, dim)
                taken.append(tf.slice(whole, tf.cast(begin, tf.int32), shape))
        return taken

    def _compute(self, compute: Compute) -> None:
        op, stage = self._graph.ops[compute.op], compute.homes[-1].stage
        mesh, devices = self._meshes.by_stage[stage], self._meshes.devices(compute.homes[-1])
        inputs = [self.value(tensor, home) for tensor, home in zip(op.inputs, compute.homes, strict=False)]
        for position in self._micro_batch.program.timing.counted_once.get(compute.op, ()) if self._micro_batch else ():
            inputs[position] = self.counted_once(inputs[position])
        shards = [self._shard(compute, [value[rank] for value in inputs], rank) for rank in range(len(devices))]
        results: dict[int, list[tf.Tensor]] = {}
        shared = axes_of(compute.homes[len(inputs)].layout, PARTIAL, mesh.shape) if "CrossEntropy" in op.type else ()
        for ranks in mesh.groups(shared):
            group, where = [shards[rank] for rank in ranks], [devices[rank] for rank in ranks]
            if shared and not group[0].is_empty:
                made = sharded_cross_entropy(group, where, self.tape)
            else:
                made = [self._run(compute, shard, device) for shard, device in zip(group, where, strict=True)]
            results.update(zip(ranks, made, strict=True))
        for position, (tensor, home) in enumerate(zip(op.outputs, compute.homes[len(inputs) :], strict=True)):
            value = self.values[tensor, home] = [results[rank][position] for rank in range(len(devices))]
            for made_here, shard in zip(value, shards, strict=True):
                if min(shape := shard.shapes[len(inputs) + position], default=0) >= 0:
                    made_here.set_shape(shape)  # fails loudly if a rule is wrong
            # Grappler fuses a product with its bias even when the bias waits for the product, which makes a cycle.
            if tensor in self._graph.from_data and op.rule.family not in ("view", "product"):
                self._latest = value
        if op.backward and not op.backward.linear:
            self._with_whole_gradient(compute, op.outputs)

    def _run(self, compute: Compute, shard: Shard, device: str) -> list[tf.Tensor]:
        op = shard.op
        wanted = op.backward.gradients if op.backward and compute.op not in self._untaped else ()
        with tf.device(device), self.tape.watching(shard.inputs[position] for position in wanted):
            if shard.is_empty:  # many kernels refuse an empty batch
                shapes = zip(op.outputs, shard.shapes[len(op.inputs) :], strict=True)
                return [tf.zeros(shape, self._graph.tensors[tensor].dtype) for tensor, shape in shapes]
            if op.type in KERNELS and shard.shapes != shard.whole_shapes:
                return KERNELS[op.type](shard)
            return shard.node.apply(shard.inputs, self.tape)

    def _shard(self, compute: Compute, inputs: Sequence[tf.Tensor], rank: int) -> Shard:
        op, homes = self._graph.ops[compute.op], compute.homes
        mesh = self._meshes.by_stage[homes[-1].stage]
        bounds = [boxes(self._shape(t, h), h.layout, mesh)[rank] for t, h in zip(op.operands, homes, strict=True)]

        def start(operand: int, dim: int) -> tf.Tensor:
            within = tf.constant(bounds[operand][dim][0], tf.int64)
            return within + self._row_offset(op.operands[operand], dim) if homes[operand].row_dim == dim else within

        whole = [self._graph.tensors[tensor].shape for tensor in op.operands]
        return Shard(self._capture.nodes[compute.op], op, inputs, whole, list(map(extent, bounds)), start)

    def counted_once(self, value: Value) -> Value:
        """Keep a value in the first micro-batch, and give zeros in the others."""
        assert self._micro_batch is not None
        kept = []
        for tensor in value:
            with tf.device(tensor.device), self.tape.watching([tensor]):
                kept.append(tf.where(tf.equal(self._micro_batch.first_row, 0), tensor, tf.zeros((), tensor.dtype)))
        return kept

    def _with_whole_gradient(self, compute: Compute, outputs: Sequence[int]) -> None:
        """Replicas each hold a part of a gradient. For a nonlinear custom gradient, one of them gets the whole."""
        for tensor, home in zip(outputs, compute.homes[-len(outputs) :], strict=True):
            mesh, devices = self._meshes.by_stage[home.stage], self._meshes.devices(home)
            axes = axes_of(home.layout, REPLICATED, mesh.shape)
            replicas = self.values[tensor, home]
            leading = {rank: ranks[0] for ranks in mesh.groups(axes) for rank in ranks}
            copies = []
            for rank, device in enumerate(devices):
                with self.tape.watching([replicas[leading[rank]]]):
                    copies.append(collectives.copy_to(replicas[leading[rank]], device))
            self.values[tensor, home] = copies
