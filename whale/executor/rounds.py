"""A step that takes several gradients, or uses its weights again after their update, as a GAN's does.

It has one stage and no micro-batches. The forward pass is emitted once, in chunks, and each gradient goes back through
the chunks that its tape saw. New weights pass from the update to later rounds as tensors, and are stored at the end.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import tensorflow as tf

from whale.errors import InputError
from whale.executor import agreement
from whale.executor.collectives import each
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter, MicroBatch
from whale.executor.forward import FIRST_ROW, build_start
from whale.executor.gradients import Arriving, PassGradients
from whale.executor.linking import Values, link
from whale.executor.meshes import Value
from whale.executor.metrics import Metrics
from whale.executor.reduction import Reduction, scatter
from whale.executor.replay import replay
from whale.executor.results import Results
from whale.executor.routine import Key, Routine, RoutineBuilder
from whale.executor.segments import Compiler
from whale.executor.step import Timeline
from whale.executor.update import own_update
from whale.ir.gradients import has_dense_gradient
from whale.ir.instructions import HOST, Home
from whale.ir.layout import REPLICATED, axes_of, extent
from whale.ir.program import Program, Segment
from whale.ir.structure import Structure
from whale.profiler.step_parts import Round
from whale.profiler.tape import Gradients, or_zeros

_STAGE = 0


class RoundsStep:
    """What `Step` is to other steps. It is one function, so it adds nothing to a timeline."""

    def __init__(self, context: Context, program: Program) -> None:
        self.program, self.programs, self.trace, network = program, [program], context.trace, context.meshes.network
        agreement.check_same_graph(self.trace.capture, network)
        self.metrics = Metrics(context, self.trace.metrics, self.programs) if self.trace.metrics else None
        self.update = self.trace.own.update.capture if self.trace.own else None
        routines = [build_start(context, program, []), *_Rounds(context, program).build(self.metrics)]
        agreement.check_one_order(enumerate(routines), network)
        self.compiler = Compiler()
        self._function = link(routines, network, self.compiler)
        with tf.device(HOST_DEVICE):
            self._first_row = tf.constant(0, tf.int64)

    def __call__(
        self, tensors: Sequence[tf.Tensor], loss_scale: tf.Tensor | None, timeline: Timeline | None = None
    ) -> Values:
        given: Values = {("host", number): t for number, t in zip(self.program.graph.inputs, tensors, strict=True)}
        return self._function({**given, FIRST_ROW: self._first_row})


@dataclass
class _Chunk:
    """Neighbouring ops that the same gradients go through."""

    ops: list[int]
    passes: frozenset[int]
    instructions: Segment = ()
    emitter: Emitter = field(init=False)
    imported: list[tuple[tf.Tensor, tf.Tensor]] = field(default_factory=list)  # an earlier round's, with their copies


@dataclass
class _LastForward:
    """Where the results and the metrics take the model's tensors from."""

    program: Program
    index: int
    builder: RoutineBuilder
    emitter: Emitter
    micro_batch: MicroBatch


class _Lenders(RoutineBuilder):
    """All routines of the step, any of which may lend a tensor to a later one."""

    def __init__(self, builders: Sequence[RoutineBuilder]) -> None:
        self._of_graph = {builder.graph: builder for builder in builders}

    def _lend(self, tensor: tf.Tensor) -> Key:
        return self._of_graph[tensor.graph]._lend(tensor)


class _Rounds:
    def __init__(self, context: Context, program: Program) -> None:
        assert context.trace.own is not None
        self._context, self._program, self._graph = context, program, program.graph
        # Each pass reduces its own gradients, as if they were the only ones.
        self._programs = [
            Program(Structure(found.within(self._graph)), program.assignment, program.rows, program.stored)
            for found in context.trace.own.passes
        ]
        self._given: list[dict[Key, tf.Tensor] | None] = [None] * len(self._programs)  # once a pass has run
        gradients = [
            PassGradients(context, [found], partial(self._take, at)) for at, found in enumerate(self._programs)
        ]
        self._own, self._updater = own_update(context, program, gradients, self._for_update)
        self._builders: list[RoutineBuilder] = []
        self._chunks: list[_Chunk] = []
        self._made: dict[tuple[int, Home], Value] = {}
        self._weights: dict[tuple[int, Home], list[Value]] = defaultdict(list)  # as each round has read them

    def build(self, metrics: Metrics | None) -> list[Routine]:
        stops = [*(found.start for found in self._own.rounds[1:]), len(self._graph.ops)]
        for found, stop in zip(self._own.rounds, stops, strict=True):
            self._round(found, range(found.start, stop))
        for number in range(len(self._programs)):
            self._backward(number)
        last = self._last_forward()
        if metrics:
            metrics.add_to(last)
        builder = self._builder("end")
        with builder.graph.as_default():
            results = Results(self._context, builder, [self._program], [last.builder.outputs])
            self._updater.finish(builder, results, self._own.reported)
            if metrics:
                builder.outputs.update(metrics.collect(results))
                metrics.guard(builder)
        lenders = _Lenders(self._builders)
        return [found.build(lenders) for found in reversed(self._builders)][::-1]

    def _builder(self, name: str) -> RoutineBuilder:
        self._builders.append(self._context.builder(f"{name}_{len(self._builders)}"))
        return self._builders[-1]

    def _micro_batch(self) -> MicroBatch:
        return MicroBatch(self._program, self._builders[-1].take(FIRST_ROW, tf.int64, (), HOST_DEVICE))

    def _take(self, number: int, micro_batch: int, key: Key) -> tf.Tensor:
        given = self._given[number]
        assert given is not None
        return given[key]

    def _for_update(self, tensor: int) -> Arriving:
        home = self._program.home(tensor, HOST)
        if home.stage == HOST:
            return Arriving(home, lambda: self._context.source(self._builders[-1], tensor, home))
        return Arriving(home, lambda: self._made[tensor, home])

    def _round(self, found: Round, ops: range) -> None:
        """Take the gradients that the round's new weights need, update, and go on with the forward pass."""
        graph, update = self._graph, self._own.update.capture.graph
        on_host = (tensor for op in ops if op in self._program.timing.host_ops for tensor in graph.ops[op].inputs)
        for tensor in (tensor for tensor in on_host if graph.variable_of.get(tensor) in found.values):
            raise InputError(
                f"The step draws random numbers that depend on {graph.variables[graph.variable_of[tensor]].name} "
                "after its update. Draw them before the update, or scale numbers that do not depend on it."
            )
        last_op = max((update.producer.get(tensor, -1) for tensor in found.values.values()), default=-1)
        read, inputs = {tensor for op in update.ops[: last_op + 1] for tensor in op.inputs}, iter(update.inputs)
        for number, own in enumerate(self._own.passes):
            of_pass = [next(inputs) for rows in own.row_counts.values() for _ in range(2 * len(rows) or 1)]
            if not read.isdisjoint(of_pass):
                self._backward(number)
        with self._builder("forward").graph.as_default():
            self._updater.run(last_op)
            values: dict[tuple[int, Home], Value] = {}
            for chunk in self._cut(ops):
                chunk.instructions = self._program.lower(chunk.ops)
                chunk.emitter = self._emitter(chunk, found.values, values)
                chunk.emitter.run(chunk.instructions, self._program.structure.segment_of_op)
                made = chunk.emitter.values.items()
                self._made.update((key, value) for key, value in made if key[0] in graph.producer)
                self._chunks.append(chunk)

    def _cut(self, ops: range) -> Iterator[_Chunk]:
        """A sparse lookup is a chunk by itself, and under full recomputation a chunk ends with its segment."""
        program = self._program
        chunk: _Chunk | None = None
        place: object = None
        for op in (op for op in ops if op not in program.timing.host_ops):
            passes = frozenset(at for at, found in enumerate(self._own.passes) if found.backwards[op])
            is_lookup = any(op in found.structure.row_gradient_ops for found in self._programs)
            earlier, place = (
                place,
                (op if is_lookup else None, program.structure.segment_of_op(op) if self._is_replayed(op) else None),
            )
            if chunk and place == earlier and (not passes or not chunk.passes or passes == chunk.passes):
                chunk.ops.append(op)
                chunk.passes |= passes
                continue
            if chunk:
                yield chunk
            chunk = _Chunk([op], passes)
        if chunk:
            yield chunk

    def _is_replayed(self, op: int) -> bool:
        return self._program.recompute_of(self._program.compute(op)) == "full"

    def _emitter(self, chunk: _Chunk, updated: Mapping[int, int], weights: dict[tuple[int, Home], Value]) -> Emitter:
        """`weights` has those that the round has read so far."""
        context, builder = self._context, self._builders[-1]

        def fetch(tensor: int, home: Home) -> Value:
            index = self._graph.variable_of.get(tensor)
            if index is not None:
                if (tensor, home) not in weights:
                    is_new = index in updated
                    value = (
                        self._updater.value(updated[index], home) if is_new else context.source(builder, tensor, home)
                    )
                    weights[tensor, home] = each(tf.identity, value) if is_new else value
                    self._weights[tensor, home].append(weights[tensor, home])
                return weights[tensor, home]
            if home.stage == HOST:
                return context.source(builder, tensor, home)
            value = self._made[tensor, home]
            if all(found.graph is builder.graph for found in value.values()):
                return value
            copies = each(tf.identity, value)
            chunk.imported += zip(value.values(), copies.values(), strict=True)
            return copies

        return Emitter(context.trace.capture, context.meshes, fetch, self._micro_batch())

    def _backward(self, number: int) -> None:
        if self._given[number] is not None:
            return
        program, meshes, builder = self._programs[number], self._context.meshes, self._builder("backward")
        gradients, loss = Gradients(), self._own.passes[number].loss
        home = program.home(loss, _STAGE)
        with builder.graph.as_default():
            for rank, term in self._made[loss, home].items():
                if meshes.leads(_STAGE, axes_of(home.layout, REPLICATED, program.meshes[_STAGE].shape), rank):
                    with tf.device(term.device):
                        gradients.add(term, tf.ones((), term.dtype))
            for chunk in reversed(self._chunks):
                if number in chunk.passes and chunk.ops[0] in program.structure.row_gradient_ops:
                    self._give_rows(chunk, gradients)
                elif number in chunk.passes and self._is_replayed(chunk.ops[0]):
                    self._replay(chunk, gradients)
                elif number in chunk.passes:
                    chunk.emitter.tape.copy().run(gradients)
                for original, copy in chunk.imported:
                    gradients.add(original, gradients.take(copy))
            builder.graph.enter_segment(None)
            reduction = Reduction(self._context, program, _STAGE)
            for index in reversed(range(len(self._graph.variables))):
                if has_dense_gradient(program, index):
                    reduction.add(index, self._weight_gradient(program, index, gradients))
            reduction.give(builder, None)
        self._given[number] = dict(builder.outputs)

    def _replay(self, chunk: _Chunk, gradients: Gradients) -> None:
        replay(self._context, self._micro_batch(), chunk.instructions, chunk.emitter.values, gradients)

    def _give_rows(self, chunk: _Chunk, gradients: Gradients) -> None:
        """Hand over a sparse lookup's gradient, with its ids."""
        (lookup,), values, outputs = chunk.ops, chunk.emitter.values, self._builders[-1].outputs
        op, homes = self._graph.ops[lookup], self._program.compute(lookup).homes
        replicas = axes_of(homes[-1].layout, REPLICATED, self._program.meshes[_STAGE].shape)
        parts = each(lambda made: tf.identity(or_zeros(gradients.take(made), made)), values[op.outputs[0], homes[-1]])
        rows = self._context.meshes.all_reduce(parts, _STAGE, replicas)
        for rank, ids in each(tf.identity, values[op.inputs[1], homes[1]]).items():
            outputs["rows", lookup, rank], outputs["ids", lookup, rank] = rows[rank], ids

    def _weight_gradient(self, program: Program, index: int, gradients: Gradients) -> Value:
        tensor, meshes = self._graph.variables[index].tensor, self._context.meshes
        like, (home, target, _) = self._graph.tensors[tensor], program.holders(index)[_STAGE]
        value = {}
        for rank, device in meshes.own(home).items():
            taken = (gradients.take(weights[rank]) for weights in self._weights[tensor, home])
            terms = [term for term in taken if term is not None]
            with tf.device(device):
                value[rank] = (
                    tf.add_n(terms) if terms else tf.zeros(extent(meshes.box(like.shape, home, rank)), like.dtype)
                )
        return scatter(self._context, program, index, value, home, target)

    def _last_forward(self) -> _LastForward:
        builder, program, graph = self._builder("results"), self._program, self._graph
        with builder.graph.as_default():
            emitter = self._emitter(_Chunk([], frozenset()), {}, {})
            names: dict[Key, tuple[int, Home]] = {
                ("result", t): (t, program.home(t, HOST)) for t in sorted(graph.results)
            }
            if graph.loss is not None:
                names["loss",] = graph.loss, program.home(graph.loss, _STAGE)
            for name, (tensor, home) in names.items():
                if home.stage != HOST:
                    builder.outputs.update(
                        ((*name, rank), found) for rank, found in emitter.value(tensor, home).items()
                    )
        return _LastForward(program, _STAGE, builder, emitter, self._micro_batch())
