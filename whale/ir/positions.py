"""Where the positions of a sequence lie in each tensor, and which ops can run on a part of them.

The factors of `dimensions.py` cannot say this alone. Dense layers flatten the batch and the sequence into one dim, in
which a part of the positions is a piece of every sample. And attention's scores have the sequence twice, as queries,
which can be split, and as keys, which cannot.

Whatever is chosen here gives the right result, since each op is split only as its rule allows, and bridges do the rest.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from whale.ir.attention import Attention, rearranging_ops
from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import WHOLE, Graph, Op, Shape, elements
from whale.ir.layout import PARTIAL, REPLICATED, Placement

_RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "StopGradient")
# With these families, the ops whose kernels need not know which rows they hold.
_ROW_BY_ROW = {"Softmax", "LogSoftmax", "TopKV2", "OneHot", "Transpose", "ConcatV2", "Split", "SplitV", "Pack"}
_ROW_BY_ROW |= {"Unpack", "StridedSlice", "Slice", "BroadcastTo", "Tile", "Fill", "Cumsum", "GatherV2"}

Placements = tuple[Placement, ...]  # on one axis, for each operand of an op


class Attending(NamedTuple):
    """How an attention is split by its queries."""

    attention: Attention
    key_side: frozenset[int]  # the ops that rearrange its keys and values, which run on all positions


class Heads(NamedTuple):
    """One way to split an attention by its heads."""

    groups: int  # tp splits those, unless there are too few
    number: int
    factors: dict[int, int]  # of the heads, in each op that is split


class Positions:
    """With `by_heads`, attention takes all positions, since it is to be split in another way."""

    def __init__(
        self, graph: Graph, dimensions: Dimensions, batch: Dim, attentions: list[Attention], by_heads: bool
    ) -> None:
        self._graph, self._dimensions, self._batch = graph, dimensions, batch
        self.of_op: dict[int, Placements] = {}
        self.attending: dict[int, Attending] = {}  # by each op of its chain and its key side
        self._heads: dict[int, list[Heads]] = {}
        self._known: dict[object, Placements | None] = {}  # repeated blocks ask the same
        shapes = {tensor: graph.tensors[tensor].shape for tensor in graph.inputs}
        self._lies = {t: Placement("sharded", 1, shape[1]) for t, shape in shapes.items() if shape[1:2] > (1,)}
        starting = {attention.scores: attention for attention in attentions}
        for index, op in enumerate(graph.ops):
            if index in starting:
                self._attend(starting[index])
            if index not in self.attending:
                self._follow(index, op)
        self.before_gathering: dict[int, Placements] = {}  # how a key side would be split if its keys stayed
        for index, found in self.attending.items():
            if (by_heads or index in found.key_side) and index in self.of_op:
                self.before_gathering[index] = self.of_op.pop(index)
        for index in reversed(range(len(graph.ops))):
            if graph.ops[index].outputs[0] not in graph.from_weights:
                self._serve_readers(index, graph.ops[index])

    def heads(self, attending: Attending) -> list[Heads]:
        """With its keys' side first, and then without."""
        attention, everywhere = attending.attention, self._dimensions
        if attention.scores not in self._heads:
            found = self._heads[attention.scores] = []
            classes, dims = everywhere.classes(attention.scores), self._graph.ops[attention.scores].rule.dims
            shared = sorted(set.intersection(*map(set, dims)) - {WHOLE})
            options = (sorted({*attention.chain, *attending.key_side}), attention.chain)
            within = [(ops, Dimensions(self._graph, ops)) for ops in options]
            for heads in (factor for factor in shared if classes[factor] != self._batch):
                for ops, local in within:
                    name = local.classes(attention.scores)[heads]
                    factors = {index: factor for index in ops if (factor := local.factor(index, name)) is not None}
                    found.append(Heads(everywhere.parts[classes[heads]], local.parts[name], factors))
        return self._heads[attention.scores]

    def _follow(self, index: int, op: Op) -> None:
        """Split an op as its largest input with positions lies."""
        graph = self._graph
        carrying = [position for position, tensor in enumerate(op.inputs) if tensor in self._lies]
        if not carrying:
            return
        main = carrying[0] if len(carrying) == 1 else max(carrying, key=lambda at: self._rank(op.inputs[at]))
        lies = self._lies[op.inputs[main]]
        if found := self._placements(op, main, lies):
            self._mark(op, found)
            if op.outputs[0] in graph.from_weights:
                self.of_op[index] = found
        elif not lies.run:  # an op along the sequence, such as a convolution, gives positions again
            alike = (t for t in op.outputs if graph.tensors[t].shape[lies.dim : lies.dim + 1] == (lies.parts,))
            self._lies.update(dict.fromkeys(alike, lies))

    def _rank(self, tensor: int) -> tuple[bool, int]:
        return tensor in self._graph.from_weights, self._graph.tensors[tensor].bytes

    def _mark(self, op: Op, found: Placements) -> None:
        for position, tensor in enumerate(op.outputs, len(op.inputs)):
            if found[position].parts:
                self._lies[tensor] = found[position]

    def _serve_readers(self, index: int, op: Op) -> None:
        """Masks, labels and tables of angles are made in parts, if all their readers want the same part."""
        graph, tensor = self._graph, op.outputs[0]
        wanted = {
            self.of_op[reader][position] if reader in self.of_op else REPLICATED
            for reader in graph.consumers.get(tensor, ())
            for position, read in enumerate(graph.ops[reader].inputs)
            if read == tensor
        }
        lies = wanted.pop() if len(op.outputs) == len(wanted) == 1 else REPLICATED
        if lies.parts and (found := self._placements(op, len(op.inputs), lies)):
            self.of_op[index] = found

    def _attend(self, attention: Attention) -> None:
        """The queries are that dim of one operand which passes through the softmax and the second product."""
        graph, first = self._graph, self._graph.ops[attention.scores]
        if len(first.inputs) != 2:
            return
        options = [
            (side, Placement("sharded", dim, graph.tensors[first.inputs[side]].shape[dim]))
            for side in range(2)
            for dim, factor in enumerate(first.rule.dims[side])
            if factor != WHOLE and factor not in first.rule.dims[1 - side]
        ]
        options.sort(key=lambda found: (self._lies.get(first.inputs[found[0]]) != found[1], -found[1].parts))
        for side, lies in options:
            if chain := self._along(attention.chain, first.inputs[side], lies):
                break
        else:
            return
        self.of_op.update(chain)
        self._mark(graph.ops[attention.mix], chain[attention.mix])
        whole = (
            tensor
            for index in (attention.scores, attention.mix)
            for tensor, at in zip(graph.ops[index].inputs, chain[index], strict=False)
            if at == REPLICATED
        )
        key_side = frozenset(index for tensor in whole for index in rearranging_ops(graph, tensor))
        self.attending.update(dict.fromkeys((*attention.chain, *key_side), Attending(attention, key_side)))

    def _along(self, chain: tuple[int, ...], tensor: int, lies: Placement) -> dict[int, Placements] | None:
        placed = {}
        for index in chain:
            op = self._graph.ops[index]
            found = self._placements(op, op.inputs.index(tensor), lies)
            if not found or not found[len(op.inputs)].parts:
                return None
            placed[index], tensor, lies = found, op.outputs[0], found[len(op.inputs)]
        return placed

    def _placements(self, op: Op, operand: int, lies: Placement) -> Placements | None:
        """Each operand's placement, given that of one. None if the op needs all positions."""
        if op.rule.family == "whole" or op.trait in ("host", "random") or op.loop or "Random" in op.type:
            return None
        tensors, operands = self._graph.tensors, op.operands
        shapes = [tensors[tensor].shape for tensor in operands]
        if (found := self._known.get(key := (op.type, op.rule, operand, lies, *shapes), ())) == ():
            found = _reshaped(shapes, operand, lies) if op.type in _RESHAPES else _by_factor(op, shapes, operand, lies)
            self._known[key] = found
        for position, at in enumerate(found or ()):
            if at.parts and not self._can_lie(operands[position], at):
                return None
        return found

    def _can_lie(self, tensor: int, at: Placement) -> bool:
        """Only the batch may share a dim with the positions, and then each sample has whole runs."""
        if self._dimensions.of((tensor, at.dim)) != self._batch or self._graph.batch_size == 1:
            return not at.run
        return bool(at.run) and self._graph.tensors[tensor].shape[at.dim] % (at.run * self._graph.batch_size) == 0


def _by_factor(op: Op, shapes: list[Shape], operand: int, lies: Placement) -> Placements | None:
    factor, size = op.rule.dims[operand][lies.dim], shapes[operand][lies.dim]
    is_summed = factor in op.rule.sums
    if factor == WHOLE or (is_summed and (op.type == "GatherV2" or "CrossEntropy" in op.type)):
        return None
    if (
        lies.run
        and op.rule.family not in ("elementwise", "view", "product", "reduction")
        and op.type not in _ROW_BY_ROW
    ):
        return None
    found = []
    for position, (factors, shape) in enumerate(zip(op.rule.dims, shapes, strict=True)):
        is_output = position >= len(op.inputs)
        if factor not in factors:
            if is_output and not is_summed:
                return None
            found.append(PARTIAL if is_output else REPLICATED)
        elif factors.count(factor) > 1 or shape[factors.index(factor)] != size:
            return None
        else:
            found.append(lies._replace(dim=factors.index(factor)))
    return tuple(found)


def _reshaped(shapes: list[Shape], operand: int, lies: Placement) -> Placements | None:
    """A reshape keeps the order in memory, so the positions are found again by how far apart they lie."""
    known, other = shapes[operand], shapes[0 if operand else -1]
    span = (lies.run or known[lies.dim]) * prod(known[lies.dim + 1 :])  # the elements of one sequence
    for dim, size in enumerate(other):
        stride = prod(other[dim + 1 :])
        if elements(other) and span // lies.parts % stride == 0 and stride * size % span == 0:
            there = Placement("sharded", dim, lies.parts, 0 if span == stride * size else span // stride)
            first, last = (there, lies) if operand else (lies, there)
            return first, *[REPLICATED] * (len(shapes) - 2), last
    return None
