"""Where the metrics' graph leaves the devices.

An op runs beside the predictions for as long as it needs nothing from another device or micro-batch. That ends at the
sums that make up a metric's state. The host adds those up and runs the rest of the graph, so every metric has one
device's value, and one that cannot be merged only costs more traffic.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from whale.executor.class_merges import MERGES, MOST_CLASSES
from whale.ir.graph import WHOLE, Op, Shape, Tensor
from whale.ir.instructions import HOST, Home, Split, place
from whale.ir.layout import PARTIAL, REPLICATED
from whale.ir.program import Program
from whale.profiler.metrics import MetricTrace


class Offer(NamedTuple):
    """What the devices make in place of an op over split classes."""

    like: Tensor
    ways: int
    k: int


class Cut:
    """The cut under one program. Only the `allowed` ops may run on the devices."""

    def __init__(self, trace: MetricTrace, program: Program, allowed: Collection[int]) -> None:
        self._constants, self.graph, self.program = trace.capture.constants, trace.capture.graph, program
        graph, later = self.graph, self.graph.inputs[len(program.graph.inputs) :]
        self.of_model = dict(zip(later[trace.from_update :][::-1], program.graph.outputs[::-1], strict=False))
        self.homes = {
            own: home
            for own, tensor in self.of_model.items()
            if (home := program.home(tensor, HOST)).stage != HOST and tensor not in program.timing.partial
        }
        self.summed: set[int] = set()  # over the micro-batches
        self.ops: dict[int, tuple[Home, ...]] = {}  # those that can run on the devices, with a home for each operand
        self.offers: dict[int, Offer] = {}  # by the op's output
        self.stand_ins: dict[int, int] = {}  # for a softmax over split classes, a tensor that has the same order
        self._unnormalised: set[int] = set()  # those, and what the devices compute from them
        self._late = graph.downstream([*later, *(variable.tensor for variable in graph.variables)])
        for index, op in enumerate(graph.ops):
            if index in allowed and not op.trait and op.outputs[0] in self._late:
                self._add(index, op)
        self.leaving, self.host_ops = self._walk_back()

    def shape(self, tensor: int, home: Home) -> Shape:
        """A tensor's shape over the whole mesh, in this micro-batch."""
        batch, rows = self.program.graph.batch_size, self.program.rows
        return tuple(
            size // batch * rows if dim == home.row_dim else size for dim, size in enumerate(self.like(tensor).shape)
        )

    def like(self, tensor: int) -> Tensor:
        return self.offers[tensor].like if tensor in self.offers else self.graph.tensors[tensor]

    def homes_around(self, op: Op, known: Mapping[int, Home]) -> tuple[Home, ...] | None:
        """Homes for all operands, under which the op takes those at some positions as they are. None if it cannot."""
        if op.trait or op.rule.family == "whole":
            return None
        splits: list[Split | None] = [None] * self.program.axes
        row_factor, stage = None, next(iter(known.values())).stage
        for position, home in known.items():
            factors = op.rule.dims[position]
            row_factor = row_factor if home.row_dim is None else factors[home.row_dim]
            for axis, at in enumerate(home.layout):
                splits[axis] = Split(factors[at.dim], at.parts) if at.kind == "sharded" else splits[axis]
        used = {row_factor, *(split.factor for split in splits if split)}
        if WHOLE in used or ("CrossEntropy" in op.type and not used.isdisjoint(op.rule.sums)):
            return None
        homes = place(op, stage, splits, row_factor)
        fits = all(self._divides(tensor, home) for tensor, home in zip(op.operands, homes, strict=True))
        return homes if fits and all(homes[position] == home for position, home in known.items()) else None

    def _divides(self, tensor: int, home: Home) -> bool:
        if home.row_dim is not None and self.like(tensor).shape[home.row_dim] % self.program.graph.batch_size:
            return False
        return all(self.shape(tensor, home)[at.dim] % at.parts == 0 for at in home.layout if at.kind == "sharded")

    def _add(self, index: int, op: Op) -> None:
        if (source := self._keeps_order(op)) is not None:
            self.stand_ins[op.outputs[0]] = source
            self.homes[op.outputs[0]] = self.homes[source]
            self._unnormalised.add(op.outputs[0])
            return
        late = {position: tensor for position, tensor in enumerate(op.inputs) if tensor in self._late}
        if not all(map(self._is_usable, late.values())):
            return
        known = {position: self.homes[tensor] for position, tensor in late.items()}
        unnormalised = not self._unnormalised.isdisjoint(op.inputs)
        if op.type in MERGES and list(known) == [0] and self._class_axes(op.inputs[0]):
            homes = self._offer(op) if MERGES[op.type].ranks or not unnormalised else None
        elif not unnormalised or self._only_rearranges_rows(op):
            homes = self.homes_around(op, known)
            self._unnormalised.update(op.outputs if unnormalised else ())
        else:
            homes = None
        if homes:
            self.ops[index] = homes
            self.homes.update(zip(op.outputs, homes[len(op.inputs) :], strict=False))
            is_sliced = any(home.row_dim is not None for home in known.values()) and op.type not in ("Shape", "Size")
            self.summed.update(t for t in op.outputs if is_sliced and t in self.homes and self.homes[t].row_dim is None)

    def _is_usable(self, tensor: int) -> bool:
        is_finished = tensor in self.summed or tensor in self.offers
        return tensor in self.homes and not is_finished and PARTIAL not in self.homes[tensor].layout

    def _class_axes(self, tensor: int) -> list[int]:
        """The axes that split a tensor's last dim, unless the micro-batches split it too."""
        home, last = self.homes[tensor], len(self.graph.tensors[tensor].shape) - 1
        return [axis for axis, at in enumerate(home.layout) if at.dim == last > 0 and home.row_dim != last]

    def _keeps_order(self, op: Op) -> int | None:
        """The input that can stand in for the output, where a row's best classes are all that matters."""
        if op.type == "Softmax" and self._is_usable(op.inputs[0]) and self._class_axes(op.inputs[0]):
            return op.inputs[0]
        if op.type != "SelectV2" or op.inputs[2] not in self._unnormalised or op.inputs[2] not in self.homes:
            return None
        # Keras's argmax first lowers some of the zeros, and a softmax's best is never zero.
        condition, lowered, chances = op.inputs
        both = self._producer(condition, "LogicalAnd")
        equal = both and self._producer(both.inputs[0], "Equal")
        if equal and equal.inputs[0] == chances and self._scalar(equal.inputs[1]) == 0 and self._scalar(lowered) <= 0:
            return chances
        return None

    def _producer(self, tensor: int, op_type: str) -> Op | None:
        op = self.graph.ops[self.graph.producer[tensor]] if tensor in self.graph.producer else None
        return op if op and op.type == op_type else None

    def _scalar(self, tensor: int) -> float:
        value = self._constants.get(tensor)
        return float(value) if isinstance(value, np.ndarray) and not value.shape else np.nan

    def _only_rearranges_rows(self, op: Op) -> bool:
        before, after = self.graph.tensors[op.inputs[0]], self.graph.tensors[op.outputs[0]]
        widens = op.type == "Cast" and after.dtype in ("float32", "float64")
        return widens or (op.type == "Reshape" and before.shape[-1:] == after.shape[-1:])

    def _offer(self, op: Op) -> tuple[Home, ...] | None:
        scores, home, axes = self.graph.tensors[op.inputs[0]], self.homes[op.inputs[0]], self._class_axes(op.inputs[0])
        last, rank = self._scalar(op.inputs[-1]), len(scores.shape)
        is_known = {"ArgMax": last in (-1, rank - 1), "InTopKV2": last >= 1}.get(op.type, True)
        other_outputs = not self.graph.consumers.keys().isdisjoint(op.outputs[1:])
        is_known &= min(scores.shape) > 0
        if not is_known or other_outputs or "float" not in scores.dtype or scores.shape[-1] > MOST_CLASSES:
            return None
        ways, k = prod(self.program.meshes[home.stage].shape[axis] for axis in axes), int(np.nan_to_num(last))
        dtype = "float64" if scores.dtype == "float64" else "float32"
        self.offers[op.outputs[0]] = Offer(
            Tensor((*scores.shape[:-1], ways * MERGES[op.type].width(k)), dtype), ways, k
        )
        by_rows = home._replace(layout=tuple(REPLICATED if a in axes else at for a, at in enumerate(home.layout)))
        offered = home._replace(
            layout=tuple(at._replace(parts=ways) if a in axes else at for a, at in enumerate(home.layout))
        )
        by_rank = {rank: home, rank - 1: by_rows, 0: Home(home.stage, (REPLICATED,) * self.program.axes)}
        return (*(by_rank[len(self.graph.tensors[tensor].shape)] for tensor in op.inputs), offered)

    def _walk_back(self) -> tuple[list[int], list[int]]:
        """The tensors that the host needs from the devices, and the ops that it runs itself."""
        graph, leaving, ops = self.graph, set(), set()
        pending = list(graph.results)
        while pending:
            tensor = pending.pop()
            if tensor in self.of_model or (tensor in self.homes and tensor not in self._unnormalised):
                leaving.add(tensor)
            elif tensor in graph.producer and graph.producer[tensor] not in ops:
                ops.add(graph.producer[tensor])
                pending += graph.ops[graph.producer[tensor]].inputs
        return sorted(leaving), sorted(ops)


def find_cuts(trace: MetricTrace, programs: Sequence[Program]) -> dict[Program, Cut]:
    """One cut for all sizes of micro-batch. If it would send more than the predictions themselves, those are sent."""
    ops = trace.capture.graph.ops
    allowed = set(range(len(ops)))
    while True:
        cuts = {program: Cut(trace, program, allowed) for program in dict.fromkeys(programs)}
        first, last = cuts[programs[0]], cuts[programs[-1]]
        differing = {
            index for index, op in enumerate(ops) if len({_treatment(cut, index, op) for cut in (first, last)}) > 1
        }
        if differing:
            allowed -= differing
        elif sum(first.like(t).bytes for t in first.leaving) > sum(first.like(t).bytes for t in first.of_model):
            allowed = set()
        else:
            return cuts


def _treatment(cut: Cut, index: int, op: Op) -> object:
    return index in cut.ops, op.outputs[0] in cut.stand_ins, cut.offers.get(op.outputs[0])
