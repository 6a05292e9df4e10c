"""Shard the optimizer's update with the same op rules as the model, so a norm covers its whole variable or model.

An op runs on the mesh of the variable that its tensors belong to and splits as its largest sharded input does.
Scalars, such as the learning rate and a global norm, live on the host.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

from whale.ir.dimensions import UnionFind
from whale.ir.graph import WHOLE, Graph, Op, Update, elements, traffic_bytes
from whale.ir.instructions import HOST, Compute, Home, Instruction, Split, bridge, on_host, place
from whale.ir.layout import REPLICATED, Layout, Mesh


def _families(graph: Graph) -> UnionFind[int]:
    """Tensors that meet in an op belong together, unless only scalars connect them."""
    families = UnionFind[int]()
    stores = ((variable.tensor, variable.assigned) for variable in graph.variables if variable.assigned is not None)
    for tensors in (*(op.operands for op in graph.ops), *stores):
        shaped = [t for t in tensors if graph.tensors[t].shape and not graph.is_constant(t)]
        for tensor in shaped[1:]:
            families.join(shaped[0], tensor)
    return families


def update_costs(graph: Graph, weights: Collection[int], state: Collection[int]) -> dict[int, Update]:
    """What an update spends on each of these weights, given the tensors of the optimizers' `state`.

    Weights that meet in an op share their costs by size. Ops on scalars are left out.
    """
    families, tensors = _families(graph), graph.tensors
    ops: dict[int, list[Op]] = defaultdict(list)
    for op in (op for op in graph.ops if op.rule.family != "view"):
        shaped = (t for t in op.operands if tensors[t].shape and not graph.is_constant(t))
        ops[families.find(next(shaped, -1))].append(op)
    weight_bytes, state_bytes = defaultdict[int, int](int), defaultdict[int, int](int)
    for totals, counted in ((weight_bytes, weights), (state_bytes, state)):
        for tensor in counted:
            totals[families.find(tensor)] += tensors[tensor].bytes
    costs = {}
    for weight in weights:
        family = families.find(weight)
        share = tensors[weight].bytes / max(weight_bytes[family], 1)
        traffic = sum(traffic_bytes(op, [tensors[tensor].bytes for tensor in op.operands]) for op in ops[family])
        costs[weight] = Update(
            state_bytes=round(state_bytes[family] * share),
            kernels=round(len(ops[family]) * share),
            traffic_bytes=round(traffic * share),
            densifications=round(sum(op.type == "UnsortedSegmentSum" for op in ops[family]) * share),
        )
    return costs


class UpdateProgram:
    def __init__(
        self, graph: Graph, meshes: Mapping[int, Mesh], weights: Mapping[int, Home], gradients: Mapping[int, Home]
    ) -> None:
        """`weights` and `gradients` give the homes of those tensors. The optimizer's own variables follow them."""
        self._graph, self._meshes = graph, meshes
        self._host = on_host(len(meshes[HOST].shape))
        self._families = _families(graph)
        self._weight_of = {self._families.find(tensor): tensor for tensor in reversed(list(weights))}
        self._one_weight_each = len(self._weight_of) == len(weights)
        self.homes: dict[int, Home] = {**weights, **gradients}
        for variable in graph.variables:
            self.homes.setdefault(variable.tensor, self._preferred(variable.tensor))
        self.instructions: list[Instruction] = []
        self._moved: set[tuple[int, Home]] = set()
        for index, op in enumerate(graph.ops):
            self._lower(index, op)
        for variable in graph.variables:
            if variable.assigned is not None:
                self._bring(variable.assigned, self.homes[variable.tensor])

    def home(self, tensor: int) -> Home:
        """Where a tensor is made. A constant is on the host."""
        return self.homes.get(tensor, self._host)

    def weight_of(self, tensor: int) -> int | None:
        """The weight that a gradient, or a variable of the optimizer, belongs to."""
        return self._weight_of.get(self._families.find(tensor))

    @property
    def is_separable(self) -> bool:
        """Whether each weight's update is independent of the others', which no norm leaves it."""
        tensors = self._graph.tensors
        ops = (op for op in self._graph.ops if not tensors[op.outputs[0]].shape)
        return self._one_weight_each and not any(tensors[tensor].shape for op in ops for tensor in op.inputs)

    def _preferred(self, tensor: int) -> Home:
        """A tensor of its weight's shape is laid out like the weight; another is replicated beside it."""
        weight = self.weight_of(tensor)
        if weight is None:
            return self._host
        if self._graph.tensors[weight].shape == self._graph.tensors[tensor].shape:
            return self.homes[weight]
        return self.homes[weight]._replace(layout=self._host.layout)

    def _bring(self, tensor: int, wanted: Home) -> None:
        whole = all(placement == REPLICATED for placement in wanted.layout)
        if whole and self._graph.is_constant(tensor):
            return
        for move in bridge(tensor, self.homes.get(tensor, self._host), wanted):
            if (tensor, move.target) not in self._moved:
                self._moved.add((tensor, move.target))
                self.instructions.append(move)

    def _lower(self, index: int, op: Op) -> None:
        tensors = self._graph.tensors
        beside = (self._preferred(tensor) for tensor in op.operands if tensors[tensor].shape)
        stage, _, _, offloaded = next((home for home in beside if home.stage != HOST), self._host)
        hints = [(position, self.homes.get(tensor, self._host)) for position, tensor in enumerate(op.inputs)]
        hints.sort(key=lambda hint: -elements(tensors[op.inputs[hint[0]]].shape))
        hints.append((len(op.inputs), self._preferred(op.outputs[0])))
        layouts = [(position, home.layout) for position, home in hints if home.stage == stage]
        splits: list[Split | None] = []
        for size in self._meshes[stage].shape:
            splits.append(self._split(op, layouts, splits, stage) if size > 1 else None)
        homes = tuple(home._replace(offloaded=offloaded) for home in place(op, stage, splits))
        for tensor, wanted in zip(op.inputs, homes, strict=False):
            self._bring(tensor, wanted)
        self.instructions.append(Compute(index, tuple(splits), homes))
        self.homes.update(zip(op.outputs, homes[len(op.inputs) :], strict=True))

    def _split(
        self, op: Op, layouts: list[tuple[int, Layout]], earlier: list[Split | None], stage: int
    ) -> Split | None:
        """Choose the next axis's split: that of the first hint which the op's rule allows."""
        axis, mesh_shape = len(earlier), self._meshes[stage].shape
        for position, layout in layouts:
            placement = layout[axis]
            if placement.kind != "sharded" or (factor := op.rule.dims[position][placement.dim]) == WHOLE:
                continue
            split = Split(factor, placement.parts)
            sharing = {
                other: found for other, found in enumerate([*earlier, split]) if found and found.factor == factor
            }
            sizes = [
                self._graph.tensors[tensor].shape[factors.index(factor)]
                for tensor, factors in zip(op.operands, op.rule.dims, strict=True)
                if factor in factors
            ]
            nests = set(sharing.values()) == {split} and split.parts >= elements(mesh_shape[a] for a in sharing)
            if nests and all(size % split.parts == 0 for size in sizes):
                return split
        return None
