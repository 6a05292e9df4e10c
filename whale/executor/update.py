"""Run the user's optimizer, or all that a step of the user's does with its gradients, on the shards."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf

from whale.executor import agreement
from whale.executor.collectives import each
from whale.executor.context import Context
from whale.executor.emitter import Emitter
from whale.executor.gradients import Arriving, PassGradients
from whale.executor.meshes import Value
from whale.executor.moves import send
from whale.executor.results import Results
from whale.executor.routine import RoutineBuilder
from whale.ir.graph import Graph
from whale.ir.instructions import HOST, Compute, Home, Move, on_host
from whale.ir.program import Program
from whale.ir.update import UpdateProgram
from whale.profiler import tf_internals
from whale.profiler.optimizer import UpdateTrace
from whale.profiler.step_parts import OwnStep

_WEIGHTS_AT_ONCE = 2
_LEAST_WAITING_BYTES = 1 << 18


class Updater:
    """Emits an update's graph on the shards, into whichever graph is the default one at the time."""

    def __init__(
        self,
        context: Context,
        program: Program,
        trace: UpdateTrace,
        inputs: Sequence[Arriving],
        forward_values: Mapping[int, Arriving] | None = None,
        in_turns: bool = True,
    ) -> None:
        """`forward_values` has, by its id, each weight to which the forward pass has given a value to start from."""
        agreement.check_same_graph(trace.capture, context.meshes.network)
        self._context, self.capture, self._graph = context, trace.capture, trace.capture.graph
        graph, self._forward_values = self._graph, forward_values or {}
        self._variable_of = {record.tensor: v for record, v in zip(graph.variables, trace.variables, strict=True)}
        indices = {id(variable): index for index, variable in enumerate(context.trace.variables)}
        of_model = {t: indices[id(v)] for t, v in self._variable_of.items() if id(v) in indices}
        self._holders = {tensor: list(program.holders(index).values()) for tensor, index in of_model.items()}
        # The optimizer's state follows the first weight that it meets, so the trained ones come first.
        weights = {t: self._holders[t][0].update for t, index in of_model.items() if _is_trained(program, index)}
        weights |= {t: storages[0].weight for t, storages in self._holders.items() if t not in weights}
        self._arriving = dict(zip(graph.inputs, inputs, strict=True))
        others = ((t, context.shards.homes(v)) for t, v in self._variable_of.items() if t not in weights)
        given = {t: homes[0] for t, homes in others if homes} | {t: found.home for t, found in self._arriving.items()}
        self._update = UpdateProgram(graph, program.meshes, weights, given)
        self._turns = _Turns(self._update, graph, in_turns)
        self._emitter = Emitter(trace.capture, context.meshes, self._fetch)
        self._emitted = 0  # instructions
        self._sent: dict[tuple[int, Home], Value] = {}
        self._reads: dict[int, Value] = {}  # by the variable's id

    def _fetch(self, tensor: int, home: Home) -> Value:
        if tensor in self._arriving:
            return self._turns.wait(tensor, self._arriving[tensor].value())
        variable, like = self._variable_of[tensor], self._graph.tensors[tensor]
        if made := self._forward_values.get(id(variable)):
            return send(self._context.meshes, self._turns.wait(tensor, made.value()), like, made.home, home)
        stored = self._holders[tensor][0].weight if tensor in self._holders else home
        read = self._reads[id(variable)] = self._context.read(variable, stored)
        return send(self._context.meshes, self._turns.wait(tensor, read), like, stored, home)

    def run(self, last_op: int | None = None) -> None:
        """Emit what has not been emitted yet, up to an op or else to the end."""
        waiting = self._update.instructions[self._emitted :]
        if last_op is not None:
            due = [at for at, step in enumerate(waiting, 1) if isinstance(step, Compute) and step.op <= last_op]
            waiting = waiting[: max(due, default=0)]
        self._emitter.run(waiting, lambda op: self._update.weight_of(self._graph.ops[op].outputs[0]))
        self._emitted += len(waiting)

    def value(self, tensor: int, home: Home) -> Value:
        """Bring a tensor that has been emitted to any home."""
        if (tensor, home) not in self._sent:
            made = self._update.home(tensor)
            value, like = self._emitter.value(tensor, made), self._graph.tensors[tensor]
            self._sent[tensor, home] = send(self._context.meshes, value, like, made, home)
        return self._sent[tensor, home]

    def finish(self, builder: RoutineBuilder, results: Results, reported: Sequence[int] = ()) -> None:
        """End a step: emit the rest, store all new values, and give the `reported` tensors to the host."""
        self.run()
        for number, tensor in enumerate(reported):
            builder.outputs["reported", number] = self.value(tensor, on_host(results.programs[0].axes))[0]
        builder.effects += self._assign()
        assigned = (record.tensor for record in self._graph.variables if record.assigned is not None)
        results.collect({id(self._variable_of[tensor]) for tensor in assigned}, self._reads)

    def _assign(self) -> list[tf.Operation]:
        effects = []
        for record in self._graph.variables:
            if record.assigned is None:
                continue
            variable, home = self._variable_of[record.tensor], self._update.homes[record.tensor]
            homes = [storage.weight for storage in self._holders.get(record.tensor, ())] or [home]
            if (record.assigned, homes[0]) in self._sent:  # a later round has used it there
                home = homes[0]
            value = self._sent.get((record.assigned, home)) or self._emitter.value(record.assigned, home)
            like, read = self._graph.tensors[record.tensor], self._reads.get(id(variable), {})
            assignments = self._context.assign(variable, like, value, home, homes, read)
            # A collective waits for all those before it, so no other weight's turn may wait for it.
            stays = all(other[:2] == home[:2] for other in homes)
            self._turns.end(record.tensor, assignments if stays else [tensor.op for tensor in value.values()])
            effects += assignments
        self._turns.connect()
        return effects


def _is_trained(program: Program, index: int) -> bool:
    return program.graph.variables[index].tensor in program.graph.differentiated


class _Turns:
    """Update a few weights at a time. Left alone, TensorFlow starts them all and holds all their temporaries."""

    def __init__(self, update: UpdateProgram, graph: Graph, applies: bool) -> None:
        self._update, self._graph, self._applies = update, graph, applies and update.is_separable
        self._starts: dict[int | None, list[tf.Tensor]] = defaultdict(list)
        self._ends: dict[int | None, list[tf.Operation]] = defaultdict(list)
        moves = (step for step in update.instructions if isinstance(step, Move) and step.source.stage != HOST)
        self._exchanging = {update.weight_of(move.tensor) for move in moves if move.kind != "slice"}

    def wait(self, tensor: int, value: Value) -> Value:
        weight = self._update.weight_of(tensor)
        if not self._applies or weight is None or self._graph.tensors[weight].bytes < _LEAST_WAITING_BYTES:
            return value
        if weight in self._exchanging or not value:
            return value
        copies = each(tf.identity, value)
        self._starts[weight] += copies.values()
        return copies

    def end(self, tensor: int, ops: list[tf.Operation]) -> None:
        self._ends[self._update.weight_of(tensor)] += ops

    def connect(self) -> None:
        weights = list(self._starts)
        for earlier, later in zip(weights, weights[_WEIGHTS_AT_ONCE:], strict=False):
            for start, end in itertools.product(self._starts[later], self._ends[earlier]):
                if end.device.endswith(start.device):
                    tf_internals.run_after(start.op, end)


def own_update(
    context: Context, program: Program, passes: Sequence[PassGradients], read: Callable[[int], Arriving]
) -> tuple[OwnStep, Updater]:
    """The update of a step that the user wrote, given each pass's gradients and the model's tensors."""
    assert context.trace.own is not None
    step = context.trace.own.fitted([found.row_counts for found in passes])
    pairs = zip(passes, step.passes, strict=True)
    inputs = [
        *(found for gradients, own in pairs for found in gradients.arriving(own.row_counts)),
        *map(read, step.read),
    ]
    in_turns = not program.graph.has_rounds and not step.read and not (step.reported and context.trace.asserts)
    return step, Updater(context, program, step.update, inputs, in_turns=in_turns)
