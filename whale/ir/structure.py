"""Everything that follows from a graph alone, whatever the plan."""

from __future__ import annotations

from bisect import bisect_right
from functools import cached_property

import numpy as np

from whale.errors import InputError
from whale.ir.attention import Attention, find_attention, rearranges
from whale.ir.blocks import Repeat, crossing_bytes, find_blocks, find_repeats, find_segments, named_blocks
from whale.ir.dimensions import Dim, Dimensions
from whale.ir.graph import Graph
from whale.ir.instructions import Split
from whale.ir.microbatches import CoupledError, Timing, split_in_time, whole_in_time
from whale.ir.positions import Positions
from whale.ir.units import applies_weights, find_units

Choice = Dim | str | None  # what a unit splits on one axis: one of its own classes of dims, the batch, or nothing
_ROUNDS = "the model's train_step takes several gradients, or uses its weights again after their update"


class Structure:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        batches = [(tensor, 0) for tensor in (*graph.inputs, *graph.samples)]
        self.dimensions = Dimensions(graph, range(len(graph.ops)), batches)
        self.batch = self.dimensions.of((graph.inputs[0], 0))
        first = graph.inputs[0]
        self.sequence = self.dimensions.of((first, 1)) if len(graph.tensors[first].shape) > 1 else None
        self.units = find_units(graph)
        self.unit_of_op = [index for index, unit in enumerate(self.units) for _ in unit.ops]
        self.leaders = [index for index, unit in enumerate(self.units) if unit.leader == index]
        self._positions: dict[bool, Positions] = {}
        self._splits: dict[tuple[int, Choice], tuple[Split, bool] | None] = {}

    def split_of(self, op: int, choice: Dim | str) -> tuple[Split, bool] | None:
        """The factor of an op that its unit's choice splits, if any, and whether that is the batch."""
        if (key := (op, choice)) not in self._splits:
            factor, dimensions = self._factor(op, choice), self.dimensions
            if factor is None:
                self._splits[key] = None
            else:
                name = dimensions.classes(op)[factor]
                self._splits[key] = Split(factor, dimensions.parts[name]), name == self.batch
        return self._splits[key]

    def _factor(self, index: int, choice: Dim | str) -> int | None:
        if isinstance(choice, str):
            return self.dimensions.factor(index, self.batch)
        op, unit = self.graph.ops[index], self.units[self.unit_of_op[index]]
        factor = unit.dimensions.factor(index, choice)
        # It may rearrange something beside its unit's main input, as values are repeated beside the keys.
        passes = rearranges(op) and op.type != "BroadcastTo" and op.outputs[0] in self.graph.from_data
        if factor is None and passes and unit.source is not None:
            return self.dimensions.factor(index, self.dimensions.of(choice))
        return factor

    def flattens_for_product(self, index: int) -> bool:
        """Whether an op only flattens the input of its layer's product with weights."""
        graph, op = self.graph, self.graph.ops[index]
        return op.rule.family == "view" and all(
            self.unit_of_op[at] == self.unit_of_op[index]
            and applies_weights(graph, graph.ops[at])
            and not graph.ops[at].routing
            for at in graph.consumers.get(op.outputs[0], ())
        )

    @cached_property
    def crossing_bytes(self) -> np.ndarray:
        return crossing_bytes(self.graph, self.units, self.unit_of_op)

    @cached_property
    def repeats(self) -> tuple[Repeat, ...]:
        return find_repeats(self.graph, self.units, self.crossing_bytes, self._named_blocks)

    @cached_property
    def blocks(self) -> tuple[range, ...]:
        return self._named_blocks or find_blocks(self.graph, self.units, self.repeats, self._attending)

    @cached_property
    def block_of_unit(self) -> list[int]:
        """-1 outside the blocks."""
        found = [-1] * len(self.units)
        for number, block in enumerate(self.blocks):
            found[block.start : block.stop] = [number] * len(block)
        return found

    @cached_property
    def _named_blocks(self) -> tuple[range, ...]:
        return named_blocks(self.units, self._attending)

    @cached_property
    def _attending(self) -> list[int]:
        return [self.unit_of_op[found.softmax] for found in self.attentions]

    @cached_property
    def segments(self) -> tuple[int, ...]:
        return find_segments(self.units, self.blocks, self.crossing_bytes)

    @cached_property
    def attentions(self) -> list[Attention]:
        return list(find_attention(self.graph, range(len(self.graph.ops))))

    @cached_property
    def attention_of(self) -> dict[int, Attention]:
        """By each op of its chain and its masks."""
        return {index: found for found in self.attentions for index in (*found.chain, *found.masks)}

    def positions(self, by_heads: bool) -> Positions:
        if by_heads not in self._positions:
            self._positions[by_heads] = Positions(self.graph, self.dimensions, self.batch, self.attentions, by_heads)
        return self._positions[by_heads]

    @cached_property
    def sequence_length(self) -> int:
        """The most queries of any attention; 0 without one."""
        scores = (self.graph.tensors[self.graph.ops[found.softmax].outputs[0]] for found in self.attentions)
        return max((tensor.shape[-2] for tensor in scores if len(tensor.shape) > 1), default=0)

    @cached_property
    def fewest_experts(self) -> int:
        """In any routed op; 0 without one."""
        return min((op.routing.experts for op in self.graph.ops if op.routing), default=0)

    def has_batch(self, tensor: int) -> bool:
        dims = range(len(self.graph.tensors[tensor].shape))
        return any(self.dimensions.of((tensor, dim)) == self.batch for dim in dims)

    def segment_of_op(self, op: int) -> int:
        return bisect_right(self.segments, self.unit_of_op[op]) - 1

    @cached_property
    def weighted_units(self) -> int:
        return sum(unit.is_weighted for unit in self.units)

    @cached_property
    def local_statistics(self) -> list[int]:
        """The BatchNorm means that cover only the samples at hand."""
        return [index for index, op in enumerate(self.graph.ops) if op.trait == "statistic" and not op.rule.sums]

    @cached_property
    def whole_batch(self) -> Timing:
        return whole_in_time(self.graph)

    @cached_property
    def micro_batched(self) -> Timing:
        """How the graph runs in micro-batches. Raises `InputError`, naming the layer, when it cannot."""
        if self.graph.has_rounds:
            raise CoupledError(_ROUNDS)
        return split_in_time(self.graph, self.dimensions, self.batch, self.whole_batch)

    def check_stages(self, count: int) -> None:
        if count > 1 and self.graph.has_rounds:
            raise InputError(f"A pipeline needs one loss and one update, but {_ROUNDS}. Use dp, tp or zero instead.")

    @cached_property
    def sparse_lookups(self) -> dict[int, tuple[int, ...]]:
        """The lookup ops of each variable that is trained through lookups alone.

        Keras hands such a gradient to the optimizer row by row, with repeated ids not yet summed. Adam squares those
        rows, so a dense gradient would train other weights.
        """
        graph = self.graph
        found = {}
        for index, variable in enumerate(graph.variables):
            lookups = self._lookups(variable.tensor) if variable.tensor in graph.differentiated else None
            if lookups:
                found[index] = tuple(lookups)
        return found

    @cached_property
    def row_gradient_ops(self) -> frozenset[int]:
        return frozenset(index for lookups in self.sparse_lookups.values() for index in lookups)

    @cached_property
    def with_dense_gradient(self) -> frozenset[int]:
        """The tensors that receive a gradient of their own shape: not the tables of sparse lookups, nor their casts."""
        graph = self.graph
        tables = {graph.variables[index].tensor for index in self.sparse_lookups}
        for op in graph.ops:
            if op.type == "Cast" and op.inputs[0] in tables:
                tables.add(op.outputs[0])
        return graph.differentiated - tables

    def _lookups(self, tensor: int) -> list[int] | None:
        found = []
        for index in self.graph.consumers[tensor]:
            op = self.graph.ops[index]
            if not op.backward or all(op.inputs[position] != tensor for position in op.backward.gradients):
                continue
            if op.type == "GatherV2" and op.rule.sums and self.dimensions.of((tensor, 0)) != self.batch:
                found.append(index)
            elif op.type == "Cast" and (further := self._lookups(op.outputs[0])):
                found += further
            else:
                return None
        return found
