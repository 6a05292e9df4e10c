"""Cut a step that the user wrote into the model's graph, an update and the metrics."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from whale.errors import InputError
from whale.ir.dimensions import Dimensions
from whale.ir.graph import Backward, Graph, Variable
from whale.profiler import arrange, keras_internals
from whale.profiler.annotate import finish
from whale.profiler.flatten import Flattener
from whale.profiler.metrics import MetricTrace, loss_names
from whale.profiler.nodes import Capture, Node
from whale.profiler.optimizer import RowCounts, UpdateTrace, note_step
from whale.profiler.own_step import StepRun
from whale.profiler.routing import with_routed_experts
from whale.profiler.scope import Role
from whale.profiler.step_flow import FlatStep, Flow
from whale.profiler.step_tapes import Hints, Request
from whale.profiler.tape import is_differentiable
from whale.profiler.varying import Example, Sizes
from whale.profiler.windows import with_windows


class Pass(NamedTuple):
    """One gradient of weights that the step takes."""

    loss: int
    backwards: tuple[Backward | None, ...]  # for each op of the model's graph
    row_counts: Mapping[int, RowCounts]  # for each variable that has a gradient, in the order of the update's inputs

    def within(self, graph: Graph) -> Graph:
        """The model's graph, as if this were its only gradient."""
        ops = (replace(op, backward=backward) for op, backward in zip(graph.ops, self.backwards, strict=True))
        return replace(graph, ops=tuple(ops), loss=self.loss)


class Round(NamedTuple):
    """The model's ops from `start` up to the next round's, which see some variables as the update has left them."""

    start: int
    values: Mapping[int, int]  # for each of those variables, a tensor of the update's graph


@dataclass(frozen=True)
class OwnStep:
    """The update's inputs are the gradients of each pass, and then `read`. Its first outputs are for the metrics."""

    passes: tuple[Pass, ...]
    rounds: tuple[Round, ...]
    update: UpdateTrace
    read: tuple[int, ...]  # tensors of the model's graph
    reported: tuple[int, ...]  # tensors of the update's graph, which are the metrics' inputs after the batch
    optimizers: tuple[keras.Optimizer, ...]
    retrace: Callable[[Sequence[Mapping[int, RowCounts]]], OwnStep]

    def fitted(self, row_counts: Sequence[Mapping[int, RowCounts]]) -> OwnStep:
        """The step for the gradients that a plan gives each pass. Only the plan knows a sparse one's rows."""
        return self if list(row_counts) == [found.row_counts for found in self.passes] else self.retrace(row_counts)


class Parts(NamedTuple):
    capture: Capture
    variables: list[keras.Variable]
    predictions: Any
    metrics: MetricTrace | None
    step: OwnStep
    sizes: Sizes | None = None


def trace_own_step(
    model: keras.Model, batch: Any, mode: str, example: Example | None, hints: Hints | None = None
) -> Parts:
    """`batch` is what the dataset yields, with a `tf.TensorSpec` for each tensor."""
    hints = hints or Hints()
    with keras_internals.without_allocating():
        run = StepRun(model, batch, mode, hints)
        if run.has_built:  # as in a tf.function, the trace that creates variables is not the one that runs
            run = StepRun(model, batch, mode, hints)
    step = FlatStep(run, Flattener(run.loops))
    sizes = example and Sizes(step.flat, step.inputs, example)
    flow = Flow(step)
    if inlined := flow.gradients_in_model:
        return trace_own_step(model, batch, mode, example, hints._replace(inlined={*hints.inlined, *inlined}))
    if mode == "train":
        changed = (step.variables[tensor] for tensor in (*flow.by_model, *flow.by_update))
        note_step(model, run.scope.optimizers, changed)
    cutter, numbers = _Cutter(step, flow), [request.number for request in run.scope.tapes.requests]
    variables = [step.variables[tensor] for tensor in cutter.variables]

    def retrace(row_counts: Sequence[Mapping[int, RowCounts]]) -> OwnStep:
        by_id = [{id(variables[index]): rows for index, rows in found.items()} for found in row_counts]
        known = hints._replace(row_counts=dict(zip(numbers, by_id, strict=True)))
        return trace_own_step(model, batch, mode, example, known).step

    parts = cutter.finish(variables, retrace)
    if sizes:
        sizes.refuse_in(parts.step.update.capture)
    return parts._replace(sizes=sizes)


class _Cutter:
    def __init__(self, step: FlatStep, flow: Flow) -> None:
        self._step, self._flow, self._requests = step, flow, step.run.scope.tapes.requests
        model = step.run.model
        listed = [step.tensor_of[id(variable)] for variable in (*model.weights, *model.variables)]
        others = (t for t in (*flow.model_reads, *flow.by_model) if t in step.variables)
        self.variables = list(dict.fromkeys((*listed, *others)))
        self._roles: dict[int, Role] = {id(variable): "frozen" for variable in model.weights}
        self._roles.update(
            (id(variable), "trainable") for variable in (*model.trainable_weights, *step.sources.values())
        )
        self._has_rounds = bool(self._requests[1:] or flow.versions)

    def finish(self, variables: list[keras.Variable], retrace: Callable[..., OwnStep]) -> Parts:
        step, flow = self._step, self._flow
        capture, passes = self._model()
        if not self._has_rounds and not capture.graph.samples:  # these number the tensors and the ops anew
            capture = with_windows(with_routed_experts(capture))
            backwards = tuple(op.backward for op in capture.graph.ops)
            passes = tuple(found._replace(loss=capture.graph.loss or 0, backwards=backwards) for found in passes)
        update = self._update()
        graph, count = update.capture.graph, len(flow.reported)
        read = capture.graph.outputs[len(flow.predictions) :][: len(flow.read)]
        rounds = self._rounds(
            capture.nodes if self._has_rounds else [], dict(zip(flow.versions, graph.outputs[count:], strict=True))
        )
        own = OwnStep(passes, rounds, update, read, graph.outputs[:count], tuple(step.run.scope.optimizers), retrace)
        predictions: Any = ()
        if step.run.mode == "predict":
            predictions = _numbered(step.run.returned), keras.tree.map_structure(lambda _: None, step.run.returned)
        return Parts(capture, variables, predictions, self._metrics(), own)

    def _with(self, nodes: list[Node], trained: set[int] | None = None) -> Flattener:
        flat = copy.copy(self._step.flat)
        flat.nodes, flat.trained = nodes, trained or set()
        return flat

    def _record(self, tensor: int, role: Role, assigned: Mapping[int, int]) -> Variable:
        return Variable(self._step.variables[tensor].path, tensor, role, assigned.get(tensor))

    def _model(self) -> tuple[Capture, tuple[Pass, ...]]:
        step, flow = self._step, self._flow
        roles = [self._roles.get(id(step.variables[tensor]), "seed") for tensor in self.variables]
        records = [self._record(t, role, flow.by_model) for t, role in zip(self.variables, roles, strict=True)]
        weights = [record.tensor for record in records if record.role != "seed"]
        nodes, outputs = flow.live, [*flow.predictions, *flow.read, *flow.observed]
        if not any(t in step.inputs or t in weights for node in nodes for t in node.inputs):
            anchor = step.number(step.run.anchor)
            nodes = [*arrange.live(flow.model_nodes, [anchor]), *nodes]
            outputs.insert(len(outputs) - len(flow.observed), anchor)
        if self._has_rounds:  # a weight's penalty must stay in its round
            nodes = arrange.sink_constants(nodes, [*step.inputs, *weights])
            arrange.keep_samples_together(nodes)
        else:
            _name_loss(nodes, flow.losses)
            nodes = arrange.for_planning(nodes, step.inputs, weights)
        loss = flow.losses[-1] if flow.losses else None

        def captured(request: Request | None) -> Capture:
            flat = self._with(nodes, self._trained(request, nodes) if request else None)
            trains = [step.number(request.loss)] if request else []
            return finish(flat, step.inputs, records, loss, outputs, trains=trains)

        captures = list(map(captured, self._requests)) or [captured(None)]
        capture, numbers = captures[0], _numbers(captures[0])
        index_of = {id(step.variables[tensor]): index for index, tensor in enumerate(self.variables)}
        passes = tuple(
            Pass(
                numbers[step.number(request.loss)],
                tuple(op.backward for op in found.graph.ops),
                {index_of[id(variable)]: rows for variable, rows in request.gradients if id(variable) in index_of},
            )
            for request, found in zip(self._requests, captures, strict=False)
        )
        ops = (replace(op, backward=_together(passes, at)) for at, op in enumerate(capture.graph.ops))
        graph = replace(capture.graph, ops=tuple(ops), has_rounds=self._has_rounds)
        samples = _batches(graph, [numbers[tensor] for tensor in flow.samples if tensor in numbers])
        return replace(capture, graph=replace(graph, samples=samples)), passes

    def _trained(self, request: Request, nodes: list[Node]) -> set[int]:
        """The tensors that follow from a gradient's weights through ops that its tape saw."""
        step = self._step
        found = {step.tensor_of[id(gradient.variable)] for gradient in request.gradients}
        spans = [*request.recorded, *(version.ops for version in step.run.scope.versions if not version.by_optimizer)]
        seen = {position for span in spans for position in span}
        for node in nodes:
            is_seen = step.positions[self._flow.original[node]] in seen
            if is_seen and node.type != "StopGradient" and not found.isdisjoint(node.inputs):
                found.update(t for t in node.outputs if is_differentiable(tf.as_dtype(step.flat.tensors[t].dtype)))
        return found

    def _rounds(self, nodes: list[Node], made: Mapping[int, int]) -> tuple[Round, ...]:
        """A round starts where an op reads a variable in another state. `made` has each version's tensor."""
        step, flow = self._step, self._flow
        indices = {tensor: index for index, tensor in enumerate(self.variables)}
        rounds = [Round(0, {})]
        for start, node in enumerate(nodes):
            original = flow.original[node]
            pairs = zip(node.inputs, original.inputs, strict=True)
            wanted = {(indices[variable], made.get(version)) for variable, version in pairs if variable in indices}
            if len(dict(wanted)) < len(wanted):
                raise InputError(
                    f"The step gives the {node.type} op in {node.origin.layer or 'the model'} a weight both before and "
                    "after its update. Compute that from the weights alone, before it meets the batch."
                )
            if any(rounds[-1].values.get(index) != tensor for index, tensor in wanted):
                earlier = (v for v in made if step.assignments[v].position < step.positions[original])
                latest = {indices[step.assignments[version].variable]: made[version] for version in earlier}
                rounds.append(Round(start, {i: t for i, t in (latest | dict(wanted)).items() if t is not None}))
        return tuple(rounds)

    def _update(self) -> UpdateTrace:
        step, flow = self._step, self._flow
        tensors = list(dict.fromkeys(t for t in (*flow.update_reads, *flow.by_update) if t in step.variables))
        records = [self._record(tensor, "frozen", flow.by_update) for tensor in tensors]
        inputs = [*(tensor for request in self._requests for tensor in step.numbers(request.inputs)), *flow.read]
        outputs = [*flow.reported, *(step.assignments[version].held for version in flow.versions)]
        capture = finish(self._with(flow.plain_nodes), inputs, records, None, outputs)
        return UpdateTrace(capture, [step.variables[tensor] for tensor in tensors])

    def _metrics(self) -> MetricTrace | None:
        step, flow, run = self._step, self._flow, self._step.run
        if run.mode == "predict" and not flow.logged and not flow.by_metrics:
            return None
        tensors = [tensor for tensor in step.variables if tensor not in flow.state]
        records = [self._record(tensor, "seed", flow.by_metrics) for tensor in tensors]
        inputs = [*step.inputs, *flow.reported, *flow.observed]
        capture = finish(self._with(flow.plain_nodes), inputs, records, None, flow.logged)
        logs = None if run.mode == "predict" else _numbered(run.returned or {})
        losses = tuple(logs[name] for name in loss_names(logs)) if isinstance(logs, dict) else ()
        variables, assertions = [step.variables[tensor] for tensor in tensors], list(step.flat.assertions.values())
        return MetricTrace(run.model, capture, variables, logs, assertions, len(flow.reported), losses)


def _numbered(structure: Any) -> Any:
    """The structure with each tensor's position among them."""
    positions = iter(range(len(keras.tree.flatten(structure))))
    numbers = [None if leaf is None else next(positions) for leaf in keras.tree.flatten(structure)]
    return keras.tree.pack_sequence_as(structure, numbers)


def _numbers(capture: Capture) -> dict[int, int]:
    """The graph's number for each tensor that a node makes."""
    pairs = zip(capture.nodes, capture.graph.ops, strict=True)
    return {tensor: number for node, op in pairs for tensor, number in zip(node.outputs, op.outputs, strict=True)}


def _name_loss(nodes: list[Node], losses: list[int]) -> None:
    """Call what follows the loss's last layer the loss, as in Keras's own step."""
    for node in reversed(arrange.live(nodes, losses)):
        if node.origin.layer:
            return
        node.origin = node.origin._replace(layer=arrange.LOSS)


def _together(passes: Sequence[Pass], op: int) -> Backward | None:
    """The cost of all gradients that go through an op. An input is listed once for each that it gets."""
    found = [backward for each in passes if (backward := each.backwards[op])]
    if not found[1:]:
        return next(iter(found), None)
    return replace(
        found[0],
        gradients=tuple(position for backward in found for position in backward.gradients),
        saves=tuple(sorted({position for backward in found for position in backward.saves})),
        kernels=sum(backward.kernels for backward in found),
        flops_ratio=sum(backward.flops_ratio for backward in found),
        passes=tuple(map(sum, zip(*(backward.passes for backward in found), strict=True))),
    )


def _batches(graph: Graph, candidates: list[int]) -> tuple[int, ...]:
    """Leave out those that have the batch in another dim than their first."""
    dimensions = Dimensions(graph, range(len(graph.ops)), [(tensor, 0) for tensor in graph.inputs])
    batch = dimensions.of((graph.inputs[0], 0))
    return tuple(
        tensor
        for tensor in candidates
        if all(dimensions.of((tensor, dim)) != batch for dim in range(1, len(graph.tensors[tensor].shape)))
    )
