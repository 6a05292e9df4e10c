"""Emit instructions as TensorFlow ops, a copy for each of this host's devices, and record how to differentiate them.

Which collectives are emitted, in either pass, follows from the instructions alone, so that all hosts emit the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from whale.costmodel import memory
from whale.executor.attention import Blocks, outer_reads
from whale.executor.collectives import copy_to, each
from whale.executor.cross_entropy import sharded_cross_entropy
from whale.executor.experts import run_experts
from whale.executor.groups import step_graph
from whale.executor.kernels import KERNELS, Shard
from whale.executor.meshes import Meshes, Value
from whale.executor.moves import run_move
from whale.ir.blockwise import Blocked, block_count, blocked
from whale.ir.graph import Shape, Tensor
from whale.ir.instructions import Compute, Home, Instruction, Move
from whale.ir.layout import PARTIAL, REPLICATED, axes_of, extent
from whale.ir.program import Program
from whale.ir.recomputation import is_dropped
from whale.profiler.nodes import Capture
from whale.profiler.tape import Gradients, Tape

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
        self._differentiated = micro_batch.program.structure.with_dense_gradient if micro_batch else frozenset()
        self._latest: Value = {}  # the last activation
        self._gathered: set[object] = set()  # the results of moves that the backward pass runs again

    def run(self, instructions: Sequence[Instruction], segment_of: Callable[[int], Hashable]) -> None:
        """`segment_of` names the XLA segment of an op. Transfers between stages are left to routines of their own."""
        graph, program = step_graph(), self._micro_batch and self._micro_batch.program
        steps = [step for step in instructions if not (program and isinstance(step, Move) and step.is_transfer)]
        repeated = _repeated_moves(program, instructions) if program else {}
        for step, segment in zip(steps, _segments(steps, segment_of), strict=True):
            graph.enter_segment(segment)
            if program and isinstance(step, Compute) and (found := blocked(program, step.op)):
                if step.op == found.mix:
                    self._attend_in_blocks(program, found)
                    again = [move for index in found.query_dims for move in repeated.get(index, [])]
                    self.tape.on_return(partial(self._return_to, segment, again))
                continue
            for tensor, home in program.read(step) if program else ():
                self.value(tensor, home)
            first = len(graph.created)
            if isinstance(step, Move):
                self.values[step.tensor, step.target] = self._move(step)
            else:
                self._compute(step)
            if program:
                graph.dropped.update(self._dropped(program, step, graph.created[first:]))
                again = repeated.get(step.op, []) if isinstance(step, Compute) else []
                self.tape.on_return(partial(self._return_to, segment, again))
        graph.enter_segment(None)

    def _attend_in_blocks(self, program: Program, found: Blocked) -> None:
        computes, mix = {index: program.compute(index) for index in found.query_dims}, self._graph.ops[found.mix]
        reads = outer_reads(self._graph, found)
        inputs = [self.value(self._graph.ops[index].inputs[at], computes[index].homes[at]) for index, at in reads]
        home, results = computes[found.mix].homes[-1], {}
        for rank, device in self._meshes.own(home).items():
            shapes = {index: self._shard(compute, (), rank).shapes for index, compute in computes.items()}
            with tf.device(device):
                if any(0 in shape for shape in shapes[found.mix]):
                    results[rank] = tf.zeros(shapes[found.mix][-1], self._graph.tensors[mix.outputs[0]].dtype)
                    continue
                body = Blocks(self._capture, found, shapes, block_count(program, found)).body(step_graph().xla)
                results[rank] = body([value[rank] for value in inputs], self.tape)
        self._latest = self.values[mix.outputs[0], home] = results

    def _dropped(self, program: Program, step: Instruction, made: list[tf.Operation]) -> list[tf.Operation]:
        """The ops that the backward pass makes again when it needs them. A collective cannot wait until then."""
        if is_dropped(program, step):
            if isinstance(step, Compute) or _is_local(program, step):
                return [op for op in made if op.inputs]
            self._gathered.update(tensor.ref() for tensor in self.values[step.tensor, step.target].values())
        if isinstance(step, Compute) and self._graph.ops[step.op].rule.family == "product":
            # A flattened operand shares its memory, so keeping it would keep what was to be dropped.
            return [op for op in made if op.type == "Reshape" and self._is_let_go(op.inputs[0])]
        return []

    def _is_let_go(self, tensor: tf.Tensor) -> bool:
        return tensor.op in tensor.graph.dropped or tensor.ref() in self._gathered

    def _return_to(self, segment: Hashable, moves: Sequence[Move], gradients: Gradients) -> None:
        """Before an op's gradient: enter its segment, and run again the moves whose results were let go."""
        graph = step_graph()
        graph.enter_segment(segment)
        for move in moves:
            paced = {}
            for rank, tensor in self.values[move.tensor, move.source].items():
                graph.triggers = [
                    found for found in [gradients.latest.get(self._device(move, rank))] if found is not None
                ]
                with tf.control_dependencies(graph.triggers):
                    paced[rank] = copy_to(tensor, tensor.device)
            again = run_move(self._meshes, self.own_rows(move, paced), self._like(move), move)
            graph.substitutes.update(
                (t.ref(), again[rank]) for rank, t in self.values[move.tensor, move.target].items()
            )

    def _device(self, move: Move, rank: int) -> str:
        return self._meshes.own(move.target)[rank]

    def value(self, tensor: int, home: Home) -> Value:
        if (tensor, home) not in self.values:
            if tensor in self._capture.constants:
                made = {}
                for rank, device in self._meshes.own(home).items():
                    with tf.device(device):
                        made[rank] = self._capture.constant(tensor)
            else:
                made = self._fetch(tensor, home)
            self.values[tensor, home] = made
        return self.values[tensor, home]

    def _like(self, move: Move) -> Tensor:
        return Tensor(self._shape(move.tensor, move.target), self._graph.tensors[move.tensor].dtype)

    def _shape(self, tensor: int, home: Home) -> Shape:
        return self._micro_batch.program.shape(tensor, home) if self._micro_batch else self._graph.tensors[tensor].shape

    def _row_offset(self, tensor: int, dim: int) -> tf.Tensor:
        assert self._micro_batch is not None
        return self._micro_batch.first_row * (self._graph.tensors[tensor].shape[dim] // self._graph.batch_size)

    def _move(self, move: Move) -> Value:
        value = sent = self.own_rows(move, self.value(move.tensor, move.source))
        if move.tensor in self._graph.variable_of and self._micro_batch:
            # Nothing else would hold it back, and the devices would fetch all their weights at once.
            sent = {}
            for rank, shard in value.items():
                with tf.control_dependencies([self._latest[rank]] if rank in self._latest else []):
                    sent[rank] = copy_to(shard, shard.device)
        run = partial(run_move, self._meshes, like=self._like(move), move=move)
        results = run(sent)
        if move.tensor in self._differentiated:
            self._record(value, results, partial(run, backwards=True))
        return results

    def _record(self, inputs: Value, outputs: Value, backward: Callable[[Value], Value]) -> None:
        def by_rank(incoming: list[tf.Tensor]) -> list[tf.Tensor | None]:
            found = backward(dict(zip(outputs, incoming, strict=True)))
            return [found.get(rank) for rank in inputs]

        self.tape.record(list(inputs.values()), list(outputs.values()), by_rank, always=True)

    def own_rows(self, move: Move, value: Value) -> Value:
        """Take this micro-batch's rows of a move's source, if that holds the whole batch."""
        tensor, dim = move.tensor, move.target.row_dim
        if move.source.row_dim == dim:
            return value
        assert dim is not None
        count = self._shape(tensor, move.target)[dim]

        def rows(whole: tf.Tensor) -> tf.Tensor:
            shape = [count if at == dim else -1 if size is None else size for at, size in enumerate(whole.shape)]
            with self.tape.watching([whole] if tensor in self._differentiated else []):
                begin = tf.one_hot(dim, len(shape), dtype=tf.int64) * self._row_offset(tensor, dim)
                return tf.slice(whole, tf.cast(begin, tf.int32), shape)

        with step_graph().between_segments():
            return each(rows, value)

    def _compute(self, compute: Compute) -> None:
        op, stage = self._graph.ops[compute.op], compute.homes[-1].stage
        mesh, devices = self._meshes.by_stage[stage], self._meshes.own(compute.homes[-1])
        inputs = [self.value(tensor, home) for tensor, home in zip(op.inputs, compute.homes, strict=False)]
        for position in self._micro_batch.program.timing.counted_once.get(compute.op, ()) if self._micro_batch else ():
            inputs[position] = self.counted_once(inputs[position])
        shards = {rank: self._shard(compute, [value[rank] for value in inputs], rank) for rank in devices}
        results: dict[int, list[tf.Tensor]] = {}
        if "CrossEntropy" in op.type and (shared := axes_of(compute.homes[len(inputs)].layout, PARTIAL, mesh.shape)):
            step_graph().exchanges += 1
            for ranks, group in self._meshes.groups(stage, shared):
                members = {position: shards[ranks[position]] for position in group.own}
                if next(iter(members.values())).shapes[0][0]:  # the group has rows
                    made = sharded_cross_entropy(members, group, self.tape)
                    results.update((ranks[position], outputs) for position, outputs in made.items())
        for rank in (rank for rank in devices if rank not in results):
            results[rank] = self._run(compute, shards[rank], devices[rank])
        for position, (tensor, home) in enumerate(zip(op.outputs, compute.homes[len(inputs) :], strict=True)):
            value = self.values[tensor, home] = {rank: results[rank][position] for rank in devices}
            for rank, shard in shards.items():
                if min(shape := shard.shapes[len(inputs) + position], default=0) >= 0:
                    value[rank].set_shape(shape)  # fails loudly if a rule is wrong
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
            if op.routing:
                return run_experts(shard, self.tape)
            if op.type in KERNELS and shard.shapes != shard.whole_shapes:
                return KERNELS[op.type](shard)
            return shard.node.apply(shard.inputs, self.tape)

    def _shard(self, compute: Compute, inputs: Sequence[tf.Tensor], rank: int) -> Shard:
        op, homes = self._graph.ops[compute.op], compute.homes
        bounds = [self._meshes.box(self._shape(t, h), h, rank) for t, h in zip(op.operands, homes, strict=True)]

        def start(operand: int, dim: int) -> tf.Tensor:
            within = tf.constant(bounds[operand][dim][0], tf.int64)
            return within + self._row_offset(op.operands[operand], dim) if homes[operand].row_dim == dim else within

        whole = [self._graph.tensors[tensor].shape for tensor in op.operands]
        return Shard(self._capture.nodes[compute.op], op, inputs, whole, list(map(extent, bounds)), start)

    def counted_once(self, value: Value) -> Value:
        """Keep a value in the first micro-batch, and give zeros in the others."""
        assert self._micro_batch is not None
        first_row = self._micro_batch.first_row

        def once(tensor: tf.Tensor) -> tf.Tensor:
            with self.tape.watching([tensor]):
                return tf.where(tf.equal(first_row, 0), tensor, tf.zeros((), tensor.dtype))

        return each(once, value)

    def _with_whole_gradient(self, compute: Compute, outputs: Sequence[int]) -> None:
        """Replicas each hold a part of a gradient. For a nonlinear custom gradient, one of them gets the whole."""
        for tensor, home in zip(outputs, compute.homes[-len(outputs) :], strict=True):
            axes = axes_of(home.layout, REPLICATED, self._meshes.by_stage[home.stage].shape)
            if axes and tensor in self._differentiated:
                replicas = self.values[tensor, home]
                self.values[tensor, home] = each(tf.identity, replicas)
                self._record(replicas, self.values[tensor, home], partial(self._on_first_replica, home.stage, axes))

    def _on_first_replica(self, stage: int, axes: tuple[int, ...], parts: Value) -> Value:
        sums = self._meshes.all_reduce(parts, stage, axes)
        return {rank: total for rank, total in sums.items() if self._meshes.leads(stage, axes, rank)}


def _segments(steps: Sequence[Instruction], segment_of: Callable[[int], Hashable]) -> list[Hashable]:
    """A move goes with the op that it feeds."""
    found: list[Hashable] = [None]
    for step in reversed(steps):
        found.append(segment_of(step.op) if isinstance(step, Compute) else found[-1])
    return found[:0:-1]


def _is_local(program: Program, move: Move) -> bool:
    """Whether a move surely needs no other device. With unequal shares, even a slice may."""
    return move.kind == "slice" and not (move.axes and program.meshes[move.source.stage].shares)


def _repeated_moves(program: Program, instructions: Sequence[Instruction]) -> Mapping[int, list[Move]]:
    """The collectives that the backward pass runs again, by the op whose gradient is the first to need each."""
    needing, found = memory.residuals(program, tuple(reversed(instructions))).replayed, defaultdict(list)
    for step in instructions:
        if isinstance(step, Move) and step in needing and not _is_local(program, step):
            found[needing[step]].append(step)
    return found
