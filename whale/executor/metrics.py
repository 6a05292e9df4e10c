"""Update the metrics: first on the devices that hold the predictions, and then on the host, with what those send."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from whale.executor.class_merges import MERGES
from whale.executor.context import Context
from whale.executor.devices import HOST_DEVICE
from whale.executor.emitter import Emitter, MicroBatch
from whale.executor.failures import as_assertion, failed_assertion
from whale.executor.kernels import KERNELS, Shard
from whale.executor.meshes import Value
from whale.executor.metric_cut import Cut, find_cuts
from whale.executor.moves import send
from whale.executor.results import LOSS, Results
from whale.executor.routine import Key, RoutineBuilder
from whale.ir.graph import Tensor
from whale.ir.instructions import Home, on_host
from whale.ir.layout import REPLICATED, extent
from whale.ir.program import Program
from whale.profiler import keras_internals, tf_hooks, tf_internals
from whale.profiler.metrics import MetricTrace
from whale.profiler.nodes import Capture, tensorflow_shape
from whale.profiler.tape import Tape


class Forward(Protocol):
    """A stage's forward pass, while it is being built."""

    program: Program
    index: int
    builder: RoutineBuilder
    emitter: Emitter
    micro_batch: MicroBatch


class Metrics:
    """The metrics of one step. `programs` has an entry for each micro-batch."""

    def __init__(self, context: Context, trace: MetricTrace, programs: Sequence[Program]) -> None:
        self._context, self._trace = context, trace
        self._cuts = find_cuts(trace, programs)
        self._cut = self._cuts[programs[0]]
        self._update: Callable[..., Any] | None = None

    def add_to(self, forward: Forward) -> None:
        """Give a stage's forward pass its part of the metrics' ops, and keep no predictions that nothing else needs."""
        cut, outputs = self._cuts[forward.program], forward.builder.outputs
        devices = _OnDevices(self._context, self._trace.capture, cut, forward)
        with forward.builder.graph.as_default():
            forward.builder.graph.enter_segment("metrics")
            for tensor in cut.leaving:
                if tensor not in cut.of_model and cut.homes[tensor].stage == forward.index:
                    value = devices.value(tensor, cut.homes[tensor])
                    outputs.update((("metric", tensor, rank), found) for rank, found in value.items())
            forward.builder.graph.enter_segment(None)
        trace, assigned = self._context.trace, (variable.assigned for variable in forward.program.graph.variables)
        needed = {*trace.predicted, *assigned, *(trace.own.read if trace.own else ())}
        spare = {tensor for own, tensor in cut.of_model.items() if own not in cut.leaving} - needed
        for key in [key for key in outputs if key[0] == "result" and key[1] in spare]:
            del outputs[key]

    def collect(self, results: Results) -> dict[Key, tf.Tensor]:
        """Bring what leaves the devices to every host."""
        found: dict[Key, tf.Tensor] = {}
        for tensor in self._cut.leaving:
            if tensor in self._cut.of_model:
                found["metric", tensor] = results.on_host(self._cut.of_model[tensor])
            else:
                homes = [self._cuts[program].homes[tensor] for program in results.programs]
                like, is_sum = self._cut.like(tensor), tensor in self._cut.summed
                found["metric", tensor] = results.gathered(("metric", tensor), like, homes, is_sum)
        return found

    def guard(self, builder: RoutineBuilder) -> None:
        """Make a step's assignments wait for its assertions, so that one that fails changes nothing.

        The builder's outputs have what `collect` gave. An assertion on the metrics' own state is left to `update`.
        """
        if not self._trace.assertions or not builder.effects:
            return
        capture, graph, program = self._trace.capture, self._cut.graph, self._cut.program
        batch = [self._context.source(builder, t, on_host(program.axes))[0] for t in program.graph.inputs]
        reported = [builder.outputs["reported", number] for number in range(self._trace.from_update)]
        of_state = graph.downstream(variable.tensor for variable in graph.variables)
        counts = zip(self._trace.assertions, graph.outputs[-len(self._trace.assertions) :], strict=True)
        messages = {count: message for message, count in counts if count not in of_state}
        with tf.device(HOST_DEVICE):
            values = dict(zip(graph.inputs, [*batch, *reported], strict=False))
            values |= {tensor: self._merged(tensor, builder.outputs["metric", tensor]) for tensor in self._cut.leaving}
            _evaluate(capture, sorted(graph.upstream(messages).intersection(self._cut.host_ops)), values)
            checks = [
                tf.raw_ops.Assert(condition=_value(capture, values, count) < 1, data=[as_assertion(message)])
                for count, message in messages.items()
            ]
        for assignment, check in itertools.product(builder.effects, checks):
            tf_internals.run_after(assignment, check)

    def update(self, batch: Sequence[tf.Tensor], values: Mapping[Key, tf.Tensor]) -> tuple[Any, tf.Tensor | None]:
        """Finish the metrics with a step's results. Return any logs, and the loss. Raise if an assertion has failed."""
        reported = [values["reported", number] for number in range(self._trace.from_update)]
        arrived = [values["metric", tensor] for tensor in self._cut.leaving]
        losses = [values[LOSS]] if LOSS in values else []
        if self._update is None:
            self._update = self._function(len(batch) + len(reported), losses)
        found = self._update([*batch, *reported, *arrived, *losses])
        count, logs = len(self._cut.graph.outputs) - len(self._trace.assertions), self._trace.logs
        for message, failures in zip(self._trace.assertions, found[count:], strict=False):
            if failures.numpy():
                with self._context.meshes.network.failing_together():
                    raise failed_assertion(message)
        if isinstance(logs, dict) and all(isinstance(position, int) for position in logs.values()):
            logs = {name: found[position] for name, position in logs.items()}  # the usual case, and far quicker
        elif logs is not None:
            logs = keras.tree.map_structure(lambda position: None if position is None else found[position], logs)
        return logs, found[-1] if self._trace.own_losses else values.get(LOSS)

    def _function(
        self, given: int, losses: Sequence[tf.Tensor]
    ) -> Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]]:
        """It takes the first `given` inputs of the metrics' graph, what leaves the devices, and any loss."""
        tensors = (*self._cut.graph.inputs[:given], *self._cut.leaving)
        specs = [tf.TensorSpec(tensorflow_shape(like.shape), like.dtype) for like in map(self._cut.like, tensors)]

        def on_host(*values: tf.Tensor) -> list[tf.Tensor]:
            with tf.device(HOST_DEVICE):
                if self._trace.logs is not None and self._trace.own_losses is None:
                    keras_internals.track_loss(self._trace.model, values[-1], values[0].shape[0])
                pairs = zip(tensors, values, strict=False)
                return self._on_host({tensor: self._merged(tensor, value) for tensor, value in pairs})

        with tf.device(HOST_DEVICE):
            function = tf.function(on_host, autograph=False)
            return tf_hooks.flat_call(function.get_concrete_function(*specs, *map(tf.TensorSpec.from_tensor, losses)))

    def _on_host(self, arrived: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
        """The graph's outputs, and then the loss of a step that the user wrote."""
        capture, graph = self._trace.capture, self._cut.graph
        variables = list(zip(graph.variables, self._trace.variables, strict=True))
        before = {**arrived, **{record.tensor: tf.convert_to_tensor(variable.value) for record, variable in variables}}
        values = dict(before)
        _evaluate(capture, self._cut.host_ops, values)
        for record, variable in variables:
            if record.assigned is not None:
                variable.assign(_value(capture, values, record.assigned))
        found = [tf.identity(_value(capture, values, tensor)) for tensor in graph.outputs]
        if losses := [graph.outputs[position] for position in self._trace.own_losses or ()]:
            # The logs are means over the epoch so far. After `reset_metrics` they would be this batch's alone.
            reset = {id(variable) for metric in self._trace.model.metrics for variable in metric.variables}
            before |= {at.tensor: tf.zeros_like(before[at.tensor]) for at, found in variables if id(found) in reset}
            _evaluate(capture, sorted(graph.upstream(losses).intersection(self._cut.host_ops)), before)
            found.append(tf.add_n([tf.reduce_mean(tf.cast(_value(capture, before, t), tf.float32)) for t in losses]))
        return found

    def _merged(self, tensor: int, offers: tf.Tensor) -> tf.Tensor:
        if tensor not in self._cut.offers:
            return offers
        graph, offer = self._cut.graph, self._cut.offers[tensor]
        by_device = tf.reshape(offers, (*offer.like.shape[:-1], offer.ways, -1))
        merged = MERGES[graph.ops[graph.producer[tensor]].type].merge(by_device, offer.k)
        return tf.cast(merged, graph.tensors[tensor].dtype)


def _value(capture: Capture, values: Mapping[int, tf.Tensor], tensor: int) -> tf.Tensor:
    return values[tensor] if tensor in values else capture.constant(tensor)


def _evaluate(capture: Capture, ops: Sequence[int], values: dict[int, tf.Tensor]) -> None:
    """Make ops whole, and add their outputs to `values`."""
    for index in ops:
        op = capture.graph.ops[index]
        made = capture.nodes[index].apply([_value(capture, values, tensor) for tensor in op.inputs], Tape())
        values.update(zip(op.outputs, made, strict=True))


class _OnDevices:
    """Makes the metrics' tensors on demand, in a stage's forward pass."""

    def __init__(self, context: Context, capture: Capture, cut: Cut, forward: Forward) -> None:
        self._context, self._capture, self._cut, self._forward = context, capture, cut, forward
        self._graph, self._host = capture.graph, on_host(forward.program.axes)
        self._of_batch = dict(zip(self._graph.inputs, forward.program.graph.inputs, strict=False))
        self._values: dict[tuple[int, Home], Value] = {}

    def value(self, tensor: int, home: Home) -> Value:
        if (tensor, home) not in self._values:
            self._values[tensor, home] = self._make(tensor, home)
        return self._values[tensor, home]

    def _make(self, tensor: int, home: Home) -> Value:
        cut, index = self._cut, self._graph.producer.get(tensor)
        if tensor in cut.of_model:
            return self._forward.emitter.value(cut.of_model[tensor], home)
        if tensor in cut.stand_ins:
            return self.value(cut.stand_ins[tensor], home)
        if index is None:
            return self._from_host(tensor, home)
        op = self._graph.ops[index]
        position = op.outputs.index(tensor)
        # What follows from the batch alone is made where it is needed, or else on the host.
        homes = cut.ops.get(index) or cut.homes_around(op, {len(op.inputs) + position: home})
        if homes is None:
            return self._from_host(tensor, home)
        inputs = [self.value(operand, at) for operand, at in zip(op.inputs, homes, strict=False)]
        made = {}
        for rank, device in self._context.meshes.own(home).items():
            with tf.device(device):
                made[rank] = self._run(self._shard(index, homes, [value[rank] for value in inputs], rank))[position]
        return made

    def _shard(self, index: int, homes: Sequence[Home], inputs: list[tf.Tensor], rank: int) -> Shard:
        op = self._graph.ops[index]
        operands = list(zip(op.operands, homes, strict=False))
        bounds = [self._context.meshes.box(self._cut.shape(tensor, home), home, rank) for tensor, home in operands]

        def start(operand: int, dim: int) -> tf.Tensor:
            return bounds[operand][dim][0] + self._offset(*operands[operand], dim)

        whole = [self._cut.like(tensor).shape for tensor, _ in operands]
        return Shard(self._capture.nodes[index], op, inputs, whole, list(map(extent, bounds)), start)

    def _offset(self, tensor: int, home: Home, dim: int) -> tf.Tensor:
        """Where this micro-batch starts in a dim."""
        if dim != home.row_dim:
            return tf.constant(0, tf.int64)
        each = self._graph.tensors[tensor].shape[dim] // self._forward.program.graph.batch_size
        return self._forward.micro_batch.first_row * each

    def _run(self, shard: Shard) -> list[tf.Tensor]:
        op = shard.op
        if shard.is_empty:  # many kernels refuse an empty batch
            shapes = zip(op.outputs, shard.shapes[len(op.inputs) :], strict=False)
            return [tf.zeros(shape, self._cut.like(tensor).dtype) for tensor, shape in shapes]
        if offer := self._cut.offers.get(op.outputs[0]):
            scores = tf.cast(shard.inputs[0], offer.like.dtype)
            return [tf.concat(MERGES[op.type].offer(shard, scores, offer.k), -1)]
        if op.type in KERNELS and shard.shapes != shard.whole_shapes:
            return KERNELS[op.type](shard)
        return shard.node.apply(shard.inputs, Tape())

    def _from_host(self, tensor: int, home: Home) -> Value:
        capture, meshes, builder = self._capture, self._context.meshes, self._forward.builder
        if sent := self._forward.emitter.values.get((self._of_batch.get(tensor, -1), home)):
            return sent
        if tensor in capture.constants and home.row_dim is None and set(home.layout) == {REPLICATED}:
            made = {}
            for rank, device in meshes.own(home).items():
                with tf.device(device):
                    made[rank] = capture.constant(tensor)
            return made
        shape = self._cut.shape(tensor, home)
        with builder.graph.between_segments(), tf.device(HOST_DEVICE):
            values = {own: self._context.source(builder, t, self._host)[0] for own, t in self._of_batch.items()}
            _evaluate(capture, sorted(self._graph.upstream([tensor])), values)
            rows = _value(capture, values, tensor)
            if home.row_dim is not None:
                rows = tf.slice(rows, [self._offset(tensor, home, dim) for dim in range(len(shape))], shape)
        return send(meshes, {0: rows}, Tensor(shape, self._graph.tensors[tensor].dtype), self._host, home)
