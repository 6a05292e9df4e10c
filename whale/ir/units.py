"""Units: the runs of ops that a plan decides about.

A unit is a run of one layer's ops with at most one product or lookup of weights. A unit with such an op is a *leader*
and chooses what each mesh axis splits. The cheap units after it follow: they split the same dimension of its output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import WHOLE, Graph, Op, Pin, elements

BATCH = "batch"
NOTHING = "none"


def splits_weight(choice: str) -> bool:
    """Whether a leader's choice for an axis names a weight's dim, as "kernel:1" does."""
    return choice not in (BATCH, NOTHING)


@dataclass(frozen=True)
class Unit:
    name: str  # the layer's path; its other units add "#2", "#3", ..., or "#ops1", ... when they have no weights
    pin: Pin
    ops: range
    variables: tuple[int, ...]
    dimensions: Dimensions
    leader: int
    weight_splits: Mapping[str, Dim]  # of a leader: "kernel:1" and the like, each with its class
    source: int | None  # of a follower: the unit that it follows
    inherited: Mapping[Dim, Dim]  # of a follower: its class for each class of its source
    has_loop: bool = False  # a recurrent layer's, which applies weights but cannot split them
    experts: Dim | None = None  # the class of its routed experts

    @property
    def is_weighted(self) -> bool:
        return bool(self.weight_splits) or self.has_loop


def find_units(graph: Graph) -> tuple[Unit, ...]:
    units: list[Unit] = []
    unit_of_op: list[int] = []
    runs = _runs(graph)
    for ops, name in zip(runs, _names(graph, runs), strict=True):
        pin = graph.ops[ops[-1]].pin or Pin()
        pin = replace(pin, stage=next((op.pin.stage for op in graph.ops[ops.start : ops.stop] if op.pin), None))
        tensors = dict.fromkeys(tensor for index in ops for tensor in graph.ops[index].inputs)
        variables = tuple(graph.variable_of[tensor] for tensor in tensors if tensor in graph.variable_of)
        dimensions = Dimensions(graph, ops)
        splits, experts = _weight_splits(graph, ops, variables, dimensions), None
        for index in (index for index in ops if graph.ops[index].routing):
            experts = dimensions.classes(index).get(graph.ops[index].rule.sums[0])
            # Splitting each expert's width balances the devices whatever the tokens choose.
            splits = {name: dim for name, dim in splits.items() if dim != experts} or splits
        arriving = [t for t in tensors if t in graph.from_data and graph.producer.get(t, ops.start) < ops.start]
        returns = bool(units) and _returns_from_experts(graph, ops.start, units[-1].ops.start)
        has_loop = any(graph.ops[index].loop for index in ops)
        if splits or not arriving or returns or has_loop:
            units.append(Unit(name, pin, ops, variables, dimensions, len(units), splits, None, {}, has_loop, experts))
        else:
            # Attention follows its scores, even where a short sequence makes its values larger.
            mixes = any(graph.ops[index].rule.family == "product" for index in ops)
            softened = [t for t in arriving if mixes and _has_softmax(graph, units[unit_of_op[graph.producer[t]]].ops)]
            candidates = softened or arriving
            main = max(candidates, key=lambda t: (t in graph.from_weights, elements(graph.tensors[t].shape), t))
            source = unit_of_op[graph.producer[main]]
            dims = [(main, position) for position in range(len(graph.tensors[main].shape))]
            inherited = {units[source].dimensions.of(dim): dimensions.of(dim) for dim in dims}
            units.append(Unit(name, pin, ops, variables, dimensions, units[source].leader, {}, source, inherited))
        unit_of_op += [len(units) - 1] * len(ops)
    return tuple(units)


def _has_softmax(graph: Graph, ops: range) -> bool:
    return any(graph.ops[index].type == "Softmax" for index in ops)


def _names(graph: Graph, runs: list[range]) -> list[str]:
    """Units with weights are numbered apart, so that their names hold when dropout is off or Keras's ops change."""
    layers: list[str] = []
    for ops in runs:
        layers.append(graph.ops[ops[-1]].layer or (layers[-1] if layers else "inputs"))
    weighted = [any(applies_weights(graph, graph.ops[index]) for index in ops) for ops in runs]
    taken = {layer for layer, has_weights in zip(layers, weighted, strict=True) if has_weights}
    seen = Counter[tuple[str, bool]]()
    names = []
    for layer, has_weights in zip(layers, weighted, strict=True):
        seen[layer, has_weights] += 1
        number = seen[layer, has_weights]
        first = number == 1 and (has_weights or layer not in taken)
        names.append(layer if first else f"{layer}#{'' if has_weights else 'ops'}{number}")
    return names


def applies_weights(graph: Graph, op: Op) -> bool:
    can = op.rule.family == "product" or op.type == "GatherV2"
    return can and any(tensor in graph.from_weights and tensor not in graph.from_data for tensor in op.inputs)


def _scope(op: Op) -> object:
    """A stage that is pinned by layer name marks only its first op, with a number below one."""
    return (op.pin.replicate, op.pin.split, max(op.pin.stage or 0, 0)) if op.pin else (None, None, 0)


def _returns_from_experts(graph: Graph, index: int, start: int) -> bool:
    """Whether an op sums over a dim for which the op before it, in the run from `start`, has separate weights.

    Such a product brings tokens back from their experts. It decides for itself, so that it can split the batch again.
    """
    op = graph.ops[index]
    if op.rule.family != "product" or not graph.from_data.issuperset(op.inputs):
        return False
    for tensor, factors in zip(op.inputs, op.rule.dims, strict=False):
        if graph.producer.get(tensor, -1) >= start and applies_weights(
            graph, before := graph.ops[graph.producer[tensor]]
        ):
            shared = set.intersection(*map(set, before.rule.dims)) - {WHOLE}
            if any(
                own in shared and factor in op.rule.sums
                for own, factor in zip(before.rule.dims[-1], factors, strict=True)
            ):
                return True
    return False


def _runs(graph: Graph) -> list[range]:
    starts, applied = [0], False
    for index, op in enumerate(graph.ops):
        applies = applies_weights(graph, op) and op.outputs[0] in graph.from_data
        if (index and (op.layer != graph.ops[index - 1].layer or _scope(op) != _scope(graph.ops[index - 1]))) or (
            applied and _returns_from_experts(graph, index, starts[-1])
        ):
            starts.append(index)
            applied = False
        elif applies and applied:
            start = index  # the casts and reshapes of the new weight go with it
            while graph.ops[start - 1].outputs[0] not in graph.from_data:
                start -= 1
            starts.append(start)
        applied |= applies
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(graph.ops)], strict=True)]


def _weight_splits(graph: Graph, ops: range, variables: tuple[int, ...], dimensions: Dimensions) -> dict[str, Dim]:
    heavy = {
        name for index in ops if applies_weights(graph, graph.ops[index]) for name in dimensions.classes(index).values()
    }
    splits: dict[str, Dim] = {}
    for variable in (graph.variables[index] for index in variables):
        for position in range(len(graph.tensors[variable.tensor].shape)):
            name = dimensions.of((variable.tensor, position))
            if name in heavy and name not in splits.values():
                splits.setdefault(f"{variable.name.rpartition('/')[2]}:{position}", name)
    return splits
