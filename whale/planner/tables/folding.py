"""Repeated blocks are priced and solved once."""

from __future__ import annotations

from collections import Counter
from functools import cache, cached_property
from itertools import pairwise

import numpy as np

from whale.costmodel.fusion import charge_of
from whale.ir.blocks import Repeat
from whale.ir.graph import Tensor
from whale.ir.layout import by_axis
from whale.ir.structure import Structure
from whale.ir.units import BATCH, NOTHING

Labels = tuple[int, ...]  # for each decision, the position of its choice in `Folding.options`
WHOLE_LABEL, BATCH_LABEL = 0, 1  # the labels after these split a weight
_NEARLY_ALL = 0.98
_FEW_LEADERS = 12  # up to here, equal blocks decide for themselves


class Folding:
    """The model with its repeated blocks folded onto one. Tables have one position for each unit that is left.

    A repeat's first block has other neighbours than the rest, so it stays, and the second stands in for the later ones.
    Leaders at the same place in each block share one *decision* of what to split.
    """

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        graph, units = structure.graph, structure.units
        self.users: dict[int, list[int]] = {}  # for each weight, the units that use it
        for index, user in enumerate(units):
            for variable in user.variables:
                if graph.variables[variable].role != "seed":
                    self.users.setdefault(variable, []).append(index)

        repeats = structure.repeats if len(structure.leaders) > _FEW_LEADERS else ()
        tied = np.arange(len(units))  # the same place in each block takes one decision
        for repeat in repeats:
            tied[repeat.start : repeat.stop] = np.tile(tied[repeat.start : repeat.start + repeat.length], repeat.count)
        leaders, self._decision_of_unit = np.unique(tied[[unit.leader for unit in units]], return_inverse=True)
        self.leaders: list[int] = leaders.tolist()  # by decision
        self.options = [[NOTHING, BATCH, *units[leader].weight_splits] for leader in self.leaders]
        self.is_repeated = np.bincount(self._decision_of_unit[structure.leaders]) > 1
        self._decision_of_op: list[int] = self._decision_of_unit[structure.unit_of_op].tolist()

        self._segment_ends = dict(pairwise(structure.segments))
        self.stand_in = np.arange(len(units))
        for repeat in repeats:
            self._fold(repeat)
        folded, self.position = np.unique(self.stand_in, return_inverse=True)  # of each unit's stand-in, in `folded`
        self.copies = np.bincount(self.position)  # how many units each position stands for
        self.ops = [index for unit in folded for index in units[unit].ops]
        self.position_of_op: list[int] = self.position[structure.unit_of_op].tolist()
        self.variables = [variable for variable, found in self.users.items() if self.stand_in[found[0]] == found[0]]
        self.shared: dict[tuple[int, ...], list[int]] = {}  # the weights that several units use, by those units
        for variable in (variable for variable, found in self.users.items() if len(found) > 1):
            self.shared.setdefault(tuple(self.users[variable]), []).append(variable)
        self.splits = cache(self._splits)

    @cached_property
    def large_variables(self) -> list[int]:
        """Those of the few shapes that have nearly all the bytes."""
        graph, sizes = self.structure.graph, Counter[Tensor]()
        tensors = {index: graph.tensors[graph.variables[index].tensor] for index in self.variables}
        for index, tensor in tensors.items():
            sizes[tensor] += tensor.bytes * int(self.copies[self.position[self.users[index][0]]])
        left, large = _NEARLY_ALL * sizes.total(), set()
        for tensor, size in sizes.most_common():
            if left > 0:
                large.add(tensor)
            left -= size
        return [index for index, tensor in tensors.items() if tensor in large]

    @cached_property
    def block_counts(self) -> np.ndarray:
        """For each sort of block, how many of its units each position stands for."""
        spans = {self.position[block.start : block.stop].tobytes(): block for block in self.structure.blocks}.values()
        counts = [np.bincount(self.position[span.start : span.stop], minlength=len(self.copies)) for span in spans]
        return np.array(counts, dtype=float).reshape(-1, len(self.copies))

    @cached_property
    def recomputed_until(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each block stops, and the start of the segment that follows; after those, the model's end."""
        end = len(self.structure.units)
        stops, segments = np.array([*(b.stop for b in self.structure.blocks), end]), [*self.structure.segments, end]
        return stops, np.array(segments)[np.searchsorted(segments, stops)]

    def decision(self, op: int) -> int:
        return self._decision_of_op[op]

    def weight_labels(self, decision: int, ways: int) -> tuple[int, ...]:
        """The labels that split a weight into at least so many parts."""
        dimensions, splits = self.structure.dimensions, self.structure.units[self.leaders[decision]].weight_splits
        parts = (dimensions.parts[dimensions.of(dim)] for dim in splits.values())
        return tuple(label for label, count in enumerate(parts, BATCH_LABEL + 1) if count >= ways)

    def twin(self, op: int) -> int:
        """The op that is priced in this one's place."""
        units, unit = self.structure.units, self.structure.unit_of_op[op]
        return op - units[unit].ops.start + units[self.stand_in[unit]].ops.start

    def _splits(self, labels: Labels) -> dict[int, tuple[str, ...]]:
        """For each leader: the dp axis splits the batch, and the tp axis what the labels say."""
        chosen = [by_axis(dp=BATCH, tp=options[label]) for options, label in zip(self.options, labels, strict=True)]
        decisions = self._decision_of_unit[self.structure.leaders].tolist()
        return {leader: chosen[at] for leader, at in zip(self.structure.leaders, decisions, strict=True)}

    def _fold(self, repeat: Repeat) -> None:
        second = repeat.start + repeat.length
        like = self._inputs(second, repeat.length)
        for start in range(second + repeat.length, repeat.stop, repeat.length):
            pairs = zip(like, self._inputs(start, repeat.length), strict=True)
            is_wired_alike = all(
                tensor == other or origin == its_origin for (tensor, origin), (other, its_origin) in pairs
            )
            if is_wired_alike and self._is_fused_alike(second, start, repeat.length):
                self.stand_in[start : start + repeat.length] = range(second, second + repeat.length)
        graph, units = self.structure.graph, self.structure.units
        for unit in range(repeat.stop - repeat.length, repeat.stop):  # what the last block hands on has other readers
            made = (tensor for index in units[unit].ops for tensor in graph.ops[index].outputs)
            is_read = any(graph.consumers.get(tensor, [0])[-1] >= units[repeat.stop - 1].ops.stop for tensor in made)
            if is_read or not self._are_charged_alike(int(self.stand_in[unit]), unit, 1):
                self.stand_in[unit] = unit

    def _is_fused_alike(self, first: int, second: int, length: int) -> bool:
        """Ops are fused within a segment, so blocks that are one each need no closer look."""
        are_segments = all(self._segment_ends.get(start) == start + length for start in (first, second))
        return are_segments or self._are_charged_alike(first, second, length)

    def _are_charged_alike(self, first: int, second: int, length: int) -> bool:
        structure, units = self.structure, self.structure.units
        ours, theirs = (range(units[at].ops.start, units[at + length - 1].ops.stop) for at in (first, second))
        return all(charge_of(structure, a) == charge_of(structure, b) for a, b in zip(ours, theirs, strict=True))

    def _inputs(self, start: int, length: int) -> list[tuple[int, object]]:
        """What a block reads: each tensor, with where it comes from as seen from the block."""
        graph, units = self.structure.graph, self.structure.units
        first = units[start].ops.start
        found: list[tuple[int, object]] = []
        for op in graph.ops[first : units[start + length - 1].ops.stop]:
            for tensor in op.inputs:
                origin: object = None
                if tensor in graph.variable_of:
                    origin = tensor if self.users.get(graph.variable_of[tensor], [start])[0] < start else None
                elif tensor in graph.from_weights:
                    origin = graph.producer[tensor] - first, self._decision_of_op[graph.producer[tensor]]
                found.append((tensor, origin))
        return found
