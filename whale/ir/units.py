"""Units: the runs of ops that a plan decides about.

A unit is a run of one layer's ops with at most one product or lookup of weights. A unit with such an op is a *leader*
and chooses what each mesh axis splits. The cheap units after it follow: they split the same dimension of its output.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import Graph, Op, elements

BATCH = "batch"
NOTHING = "none"


@dataclass(frozen=True)
class Unit:
    name: str  # the layer's path; its later units add "#2", "#3", ...
    ops: range
    variables: tuple[int, ...]
    dimensions: Dimensions
    leader: int
    weight_splits: Mapping[str, Dim]  # of a leader: "kernel:1" and the like, each with its class
    source: int | None  # of a follower: the unit that it follows
    inherited: Mapping[Dim, Dim]  # of a follower: its class for each class of its source


def find_units(graph: Graph) -> tuple[Unit, ...]:
    units: list[Unit] = []
    unit_of_op: list[int] = []
    seen = Counter[str]()
    for ops in _runs(graph):
        layer = graph.ops[ops[-1]].layer or (units[-1].name.partition("#")[0] if units else "inputs")
        seen[layer] += 1
        name = layer if seen[layer] == 1 else f"{layer}#{seen[layer]}"
        tensors = dict.fromkeys(tensor for index in ops for tensor in graph.ops[index].inputs)
        variables = tuple(graph.variable_of[tensor] for tensor in tensors if tensor in graph.variable_of)
        dimensions = Dimensions(graph, ops)
        splits = _weight_splits(graph, ops, variables, dimensions)
        arriving = [t for t in tensors if t in graph.from_data and graph.producer.get(t, ops.start) < ops.start]
        if splits or not arriving:
            units.append(Unit(name, ops, variables, dimensions, len(units), splits, None, {}))
        else:
            main = max(arriving, key=lambda t: (t in graph.from_weights, elements(graph.tensors[t].shape), t))
            source = unit_of_op[graph.producer[main]]
            dims = [(main, position) for position in range(len(graph.tensors[main].shape))]
            inherited = {units[source].dimensions.of(dim): dimensions.of(dim) for dim in dims}
            units.append(Unit(name, ops, variables, dimensions, units[source].leader, {}, source, inherited))
        unit_of_op += [len(units) - 1] * len(ops)
    return tuple(units)


def _applies_weights(graph: Graph, op: Op) -> bool:
    weights = [tensor in graph.from_weights and tensor not in graph.from_data for tensor in op.inputs]
    return any(weights) and (op.rule.family == "product" or op.type == "GatherV2")


def _runs(graph: Graph) -> list[range]:
    starts, applied = [0], False
    for index, op in enumerate(graph.ops):
        applies = _applies_weights(graph, op) and op.outputs[0] in graph.from_data
        if index and op.layer != graph.ops[index - 1].layer:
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
        name
        for index in ops
        if _applies_weights(graph, graph.ops[index])
        for name in dimensions.classes[index].values()
    }
    splits: dict[str, Dim] = {}
    for variable in (graph.variables[index] for index in variables):
        for position in range(len(graph.tensors[variable.tensor].shape)):
            name = dimensions.of((variable.tensor, position))
            if name in heavy and name not in splits.values():
                splits.setdefault(f"{variable.name.rpartition('/')[2]}:{position}", name)
    return splits
