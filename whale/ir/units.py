"""Units: the runs of ops that a plan decides about.

A unit is a run of one layer's ops with at most one product or lookup of weights. A unit with such an op is a *leader*
and chooses what each mesh axis splits. The cheap units after it follow: they split the same dimension of its output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import WHOLE, Graph, Op, Pin, elements

BATCH = "batch"
NOTHING = "none"


def splits_weight(choice: str) -> bool:
    """Whether a leader's choice for an axis names a weight's dim, as "kernel:1" does."""
    return choice not in (BATCH, NOTHING)


@dataclass(eq=False)
class Unit:
    """Most units of a deep model are never lowered, so their dims are linked only when something asks."""

    graph: Graph = field(repr=False)
    name: str  # the layer's path; its other units add "#2", "#3", ..., or "#ops1", ... when they have no weights
    pin: Pin
    ops: range
    variables: tuple[int, ...]
    leader: int
    weight_splits: Mapping[str, Dim] = field(default_factory=dict)  # of a leader: "kernel:1" and the like, with classes
    source: int | None = None  # of a follower: the unit that it follows
    followed: tuple[Unit, int] | None = field(default=None, repr=False)  # that unit, and the tensor that it hands on
    has_loop: bool = False  # a recurrent layer's, which applies weights but cannot split them
    experts: Dim | None = None  # the class of its routed experts

    @property
    def is_weighted(self) -> bool:
        return bool(self.weight_splits) or self.has_loop

    @cached_property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.graph, self.ops)

    @cached_property
    def inherited(self) -> Mapping[Dim, Dim]:
        """Of a follower: its class for each class of its source."""
        if self.followed is None:
            return {}
        source, tensor = self.followed
        dims = [(tensor, position) for position in range(len(self.graph.tensors[tensor].shape))]
        return {source.dimensions.of(dim): self.dimensions.of(dim) for dim in dims}


def find_units(graph: Graph) -> tuple[Unit, ...]:
    units: list[Unit] = []
    unit_of_op: list[int] = []
    applying = {index for index, op in enumerate(graph.ops) if applies_weights(graph, op)}
    runs, unpinned = _runs(graph, applying), Pin()
    for ops, name in zip(runs, _names(graph, runs, applying), strict=True):
        own, pin = graph.ops[ops.start : ops.stop], unpinned
        if pins := [op.pin for op in own if op.pin]:
            pin = replace(own[-1].pin or unpinned, stage=pins[0].stage)
        tensors = dict.fromkeys([tensor for op in own for tensor in op.inputs])
        variables = tuple([graph.variable_of[tensor] for tensor in tensors if tensor in graph.variable_of])
        unit = Unit(graph, name, pin, ops, variables, len(units), has_loop=any(op.loop for op in own))
        if not applying.isdisjoint(ops):
            _find_splits(unit, [index for index in ops if index in applying])
        if not unit.is_weighted and not (units and _returns_from_experts(graph, ops.start, units[-1].ops.start)):
            arriving = [t for t in tensors if t in graph.from_data and graph.producer.get(t, ops.start) < ops.start]
            if len(arriving) > 1:
                # Attention follows its scores, even where a short sequence makes its values larger.
                mixes = any(op.rule.family == "product" for op in own)
                soft = [t for t in arriving if mixes and _has_softmax(graph, units[unit_of_op[graph.producer[t]]].ops)]
                sizes = [(t in graph.from_weights, elements(graph.tensors[t].shape), t) for t in soft or arriving]
                arriving = [max(sizes)[-1]]
            if arriving:
                unit.source = unit_of_op[graph.producer[arriving[0]]]
                unit.leader, unit.followed = units[unit.source].leader, (units[unit.source], arriving[0])
        unit_of_op += [len(units)] * len(ops)
        units.append(unit)
    return tuple(units)


def _has_softmax(graph: Graph, ops: range) -> bool:
    return any(graph.ops[index].type == "Softmax" for index in ops)


def _names(graph: Graph, runs: list[range], applying: set[int]) -> list[str]:
    """Units with weights are numbered apart, so that their names hold when dropout is off or Keras's ops change."""
    layers: list[str] = []
    for ops in runs:
        layers.append(graph.ops[ops[-1]].layer or (layers[-1] if layers else "inputs"))
    weighted = [not applying.isdisjoint(ops) for ops in runs]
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


def _runs(graph: Graph, applying: set[int]) -> list[range]:
    starts, applied, before = [0], False, graph.ops[0]
    for index, op in enumerate(graph.ops):
        applies = index in applying and op.outputs[0] in graph.from_data
        differs = op.layer != before.layer or (op.pin is not before.pin and _scope(op) != _scope(before))
        before = op
        if differs or (applied and _returns_from_experts(graph, index, starts[-1])):
            starts.append(index)
            applied = False
        elif applies and applied:
            start = index  # the casts and reshapes of the new weight go with it
            while graph.ops[start - 1].outputs[0] not in graph.from_data:
                start -= 1
            starts.append(start)
        applied |= applies
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(graph.ops)], strict=True)]


def _find_splits(unit: Unit, applying: list[int]) -> None:
    """Fill in what a unit can split, given its ops that apply weights."""
    graph, dimensions = unit.graph, unit.dimensions
    heavy = {name for index in applying for name in dimensions.classes(index).values()}
    splits: dict[str, Dim] = {}
    for variable in (graph.variables[index] for index in unit.variables):
        for position in range(len(graph.tensors[variable.tensor].shape)):
            name = dimensions.of((variable.tensor, position))
            if name in heavy and name not in splits.values():
                splits.setdefault(f"{variable.name.rpartition('/')[2]}:{position}", name)
    for index in (index for index in applying if graph.ops[index].routing):
        unit.experts = dimensions.classes(index).get(graph.ops[index].rule.sums[0])
        # Splitting each expert's width balances the devices whatever the tokens choose.
        splits = {name: dim for name, dim in splits.items() if dim != unit.experts} or splits
    unit.weight_splits = splits
