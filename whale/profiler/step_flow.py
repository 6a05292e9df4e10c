"""Which ops of a user's step belong to the model's graph, which to the update's and which to the metrics'.

The model's graph has what works on samples, and is planned like any other. The update has what follows from the
gradients, and what works on weights alone. An op that is cheap to repeat may be in more than one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import keras
import tensorflow as tf

from whale.profiler import arrange
from whale.profiler.flatten import Flattener
from whale.profiler.nodes import Node, Origin
from whale.profiler.own_step import StepRun
from whale.profiler.scope import refuse_lookups_in

GRADIENT = "gradient"  # stands for a layer, for the ops of a gradient that is part of the forward pass


class Assignment(NamedTuple):
    """A `Version`, with our numbers for its tensors."""

    variable: int  # the tensor of its value before the step
    held: int
    trained: int
    position: int
    in_layer: bool
    by_optimizer: bool


class FlatStep:
    """A step's ops as nodes. A variable is known by the tensor of its value before the step."""

    def __init__(self, run: StepRun, flat: Flattener) -> None:
        self.run, self.flat, scope, requests = run, flat, run.scope, run.scope.tapes.requests
        self.sources = {id(found.variable): found.variable for request in requests for found in request.gradients}
        for variable in (*run.model.weights, *run.model.variables):
            scope.placeholder(variable)
        given = [*run.inputs, *(t for request in requests for t in request.inputs)]
        known = {t.ref(): flat.new_tensor(t) for t in (*given, *(version.placeholder for version in scope.versions))}
        scope.declare(flat, known, self.sources.values())
        trained = [version for version in scope.versions if id(version.variable) in self.sources]
        flat.trained.update(known[version.placeholder.ref()] for version in trained)
        for version in (version for version in trained if run.origins.at(version.ops.start).layer):
            refuse_lookups_in(version.variable, version.placeholder)
        wanted = [run.anchor, *run.results, *(request.loss for request in requests), *(v.held for v in scope.versions)]
        wanted += [*(version.trained for version in trained), *([] if run.total is None else [run.total])]
        self.positions: dict[Node, int] = {}  # in the trace
        self._position = 0
        flat.add_graph(run.graph, known, wanted, self._reach)
        self._reach(run.graph.version)
        self._known = known
        self.inputs = self.numbers(run.inputs)
        self.variables = {self.number(scope.placeholders[key]): found for key, found in scope.variables.items()}
        self.tensor_of = {id(variable): tensor for tensor, variable in self.variables.items()}
        self.assignments = {
            self.number(version.placeholder): Assignment(
                self.tensor_of[id(version.variable)],
                self.number(version.held),
                self.number(version.trained if id(version.variable) in self.sources else version.held),
                version.ops.start,
                bool(run.origins.at(version.ops.start).layer),
                version.by_optimizer,
            )
            for version in scope.versions
        }
        self.last = {self.tensor_of[key]: self.number(placeholder) for key, placeholder in scope.assigned.items()}

    def _reach(self, position: int) -> Origin:
        """The flattener asks for each op's origin before it adds the op's nodes."""
        self.positions.update(dict.fromkeys(self.flat.nodes[len(self.positions) :], self._position))
        self._position = position
        origin = self.run.origins.at(position)
        is_gradient = not origin.layer and any(position in span for span in self.run.scope.tapes.inlined)
        return origin._replace(layer=GRADIENT) if is_gradient else origin

    def number(self, tensor: tf.Tensor) -> int:
        return self._known[tensor.ref()]

    def numbers(self, tensors: Iterable[tf.Tensor]) -> list[int]:
        return list(map(self.number, tensors))

    def has_shape(self, tensor: int) -> bool:
        return bool(self.flat.tensors[tensor].shape)


class Flow:
    """Follows a step's tensors from the batch and the gradients, and finds the roots and the inputs of each graph."""

    def __init__(self, step: FlatStep) -> None:
        self._step, self._nodes, run = step, step.flat.nodes, step.run
        self.samples = self._find_samples()
        self._sampled = {*step.inputs, *self.samples}  # and all that follows from them
        self._gradients = {t: found.number for found in run.scope.tapes.requests for t in step.numbers(found.inputs)}
        self._graded = set(self._gradients)  # and what follows from them, up to an assignment
        self._updated = set(self._gradients)  # what follows from them or from new weights, with no samples
        self.updates: set[int] = set()  # the versions that only the update can make
        self._follow()
        as_held = {version: found.held for version, found in step.assignments.items()}
        in_model = {v: found.variable if v in self.updates else found.trained for v, found in step.assignments.items()}
        self.plain_nodes, self.model_nodes = _reading(self._nodes, as_held), _reading(self._nodes, in_model)
        self.original = dict(zip(self.model_nodes, self._nodes, strict=True))
        results = step.numbers(run.results)
        self.predictions = results if run.mode == "predict" else []
        self.logged = [as_held.get(t, t) for t in (*results[len(self.predictions) :], *step.flat.assertions)]
        self.losses = step.numbers([*(r.loss for r in run.scope.tapes.requests), *filter(tf.is_tensor, [run.total])])
        owned = [*run.model.variables, *run.model.weights, *step.sources.values(), *_state(run.scope.optimizers)]
        self.state = {step.tensor_of[id(variable)] for variable in owned if id(variable) in step.tensor_of}
        self.state |= {v for v, last in step.last.items() if last in self.updates and step.has_shape(v)}
        while self._settle():
            pass

    def _find_samples(self) -> list[int]:
        """What the step itself makes of random numbers or of the batch, and gives to a layer as a batch."""
        step, tensors = self._step, self._step.flat.tensors
        drawn = (node.outputs[0] for node in self._nodes if "Random" in node.type or "Truncated" in node.type)
        varying = arrange.downstream(self._nodes, [*step.inputs, *drawn])
        made = {tensor for node in self._nodes if not node.origin.layer for tensor in node.outputs} & varying
        given = (t for node in self._nodes if node.origin.layer not in ("", GRADIENT) for t in node.inputs if t in made)
        batch_size = tensors[step.inputs[0]].shape[0]
        return [t for t in dict.fromkeys(given) if tensors[t].shape[1:] and tensors[t].shape[0] % batch_size == 0]

    def _follow(self) -> None:
        waiting = dict(self._step.assignments)
        for node in self._nodes:
            for version in waiting.keys() & node.inputs:
                self._follow_assignment(version, waiting.pop(version))
            sampled = self._sampled.intersection(node.inputs)
            if sampled or node.source.op_def.is_stateful:
                self._sampled.update(node.outputs)
            if not self._graded.isdisjoint(node.inputs):
                self._graded.update(node.outputs)
                self._updated.update(node.outputs)
            elif not self._updated.isdisjoint(node.inputs) and not node.source.op_def.is_stateful:
                has_samples = any(map(self._step.has_shape, sampled - self._updated))
                self._updated.update(() if has_samples else set(node.outputs).difference(self.samples))
        for version, found in waiting.items():
            self._follow_assignment(version, found)

    def _follow_assignment(self, version: int, found: Assignment) -> None:
        if found.by_optimizer or found.held in self._graded or (found.held in self._updated and not found.in_layer):
            self.updates.add(version)
            self._updated.add(version)
        elif found.held in self._sampled:
            self._sampled.add(version)

    def _settle(self) -> bool:
        """Find each graph's roots. Return whether that has shown more variables to be state, and not metrics'."""
        step = self._step
        finals = {variable: (last, step.assignments[last]) for variable, last in step.last.items()}
        # The new values of the variables that each graph assigns.
        self.by_model = {v: at.held for v, (last, at) in finals.items() if v in self.state and self._is_models(last)}
        self.by_metrics = {v: at.held for v, (_, at) in finals.items() if v not in self.state}
        self.by_update = {v: at.held for v, (_, at) in finals.items() if v in self.state and v not in self.by_model}
        roots = [*self.losses, *self.predictions, *self.by_model.values()]
        needed = _outputs(arrange.live(self.model_nodes, roots))
        self._cut_metrics(roots)
        self.versions: list[int] = []  # those of the update's that the model's graph reads
        self.read: list[int] = []  # the model's tensors that the update reads
        of_model = self._models_tensors(needed)
        while True:
            self.live = arrange.live(self.model_nodes, [*roots, *self.observed, *self.read])
            versions = sorted({t for node in self.live for t in self.original[node].inputs if t in self.updates})
            results = [*self.by_update.values(), *self.reported, *(step.assignments[v].held for v in versions)]
            update_reads = _inputs(arrange.live(self.plain_nodes, results, of_model), results)
            read = [tensor for tensor in update_reads if tensor in of_model]
            if (versions, read) == (self.versions, self.read):
                break
            self.versions, self.read = versions, read
        self.model_reads = _inputs(self.live, [])
        self.update_reads = update_reads
        reached = step.variables.keys() & {*self.model_reads, *update_reads} - self.state
        self.state |= reached
        return bool(reached)

    def _is_models(self, version: int) -> bool:
        found = self._step.assignments[version]
        from_samples = found.held in self._sampled and self._step.has_shape(found.held)
        return version not in self.updates and (found.in_layer or from_samples)

    def _models_tensors(self, needed: set[int]) -> set[int]:
        """Those that the update does not compute itself. It takes over scalars, which micro-batches cannot finish."""
        step, found = self._step, self._sampled - self._updated
        for node in self._nodes:
            is_scalar = not any(
                step.has_shape(t) for t in (*node.inputs, *node.outputs) if t not in step.flat.constants
            )
            if is_scalar and needed.isdisjoint(node.outputs) and not node.source.op_def.is_stateful:
                found -= set(node.outputs)
        in_layers = (at.held for v, at in step.assignments.items() if at.in_layer and v not in self.updates)
        return found.union(in_layers) - step.flat.constants.keys()

    def _cut_metrics(self, model_roots: list[int]) -> None:
        """Find what the metrics get from the model's graph, which is `observed`, and from the update, `reported`."""
        step, nodes = self._step, self.plain_nodes
        drawn = (tensor for node in nodes if node.source.op_def.is_stateful for tensor in node.outputs)
        counted = arrange.downstream(nodes, step.variables.keys() - self.state)
        foreign = arrange.downstream(nodes, [*self.state, *self._gradients, *drawn])
        updated = {step.assignments[v].held for v in self.updates if step.assignments[v].variable in self.state}
        sampled = self._sampled - self._graded - updated
        of_update = foreign - sampled - counted
        results = [*self.logged, *self.by_metrics.values()]
        applying = [
            node.outputs[0]
            for node in arrange.live(nodes, results, of_update)
            if node.source.op_def.is_stateful or any(t in of_update and step.has_shape(t) for t in node.inputs)
            if node.outputs[0] in sampled and (node.outputs[0] not in counted or node.source.op_def.is_stateful)
        ]
        of_model = _outputs(arrange.live(self.model_nodes, [*model_roots, *applying])) & foreign & sampled
        read = _inputs(arrange.live(nodes, results, of_update | of_model), results)
        self.observed = [tensor for tensor in read if tensor in of_model]
        self.reported = [tensor for tensor in read if tensor in of_update]

    @property
    def gradients_in_model(self) -> set[int]:
        """The numbers of the gradients that the model's graph uses, and which it must therefore compute itself."""
        return {self._gradients[tensor] for tensor in self.model_reads if tensor in self._gradients}


def _state(optimizers: Iterable[keras.Optimizer]) -> list[keras.Variable]:
    return [variable for optimizer in optimizers for variable in optimizer.variables]


def _reading(nodes: list[Node], instead: Mapping[int, int]) -> list[Node]:
    return [
        node
        if instead.keys().isdisjoint(node.inputs)
        else replace(node, inputs=[instead.get(t, t) for t in node.inputs])
        for node in nodes
    ]


def _outputs(nodes: Iterable[Node]) -> set[int]:
    return {tensor for node in nodes for tensor in node.outputs}


def _inputs(nodes: Iterable[Node], results: Iterable[int]) -> list[int]:
    """All that some nodes and their results read, once each."""
    return list(dict.fromkeys((*(tensor for node in nodes for tensor in node.inputs), *results)))
