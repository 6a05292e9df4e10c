"""Lower a plan's decisions to instructions. The cost model prices, and the executor runs, this very list."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from whale.errors import InputError
from whale.ir.graph import Shape, elements
from whale.ir.instructions import HOST, Compute, Home, Instruction, Move, Split, bridge, on_host, place
from whale.ir.layout import PARTIAL, REPLICATED, Axis, Layout, Mesh, Placement, shard, summed
from whale.ir.schedule import DEFAULT_SCHEDULE, Schedule, ScheduleName, make_schedule
from whale.ir.storage import Storage, store
from whale.ir.strategy import Recompute, Savers
from whale.ir.structure import Choice, Structure
from whale.ir.subdivision import subdivide
from whale.ir.units import BATCH

Stored = Mapping[int, Mapping[int, Storage]]  # by variable, then by each stage that holds it
Segment = tuple[Instruction, ...]


@dataclass(frozen=True)
class Assignment:
    """A plan's decisions, bound to the units of one graph."""

    meshes: tuple[Mesh, ...]  # by stage; all have the same number of axes
    starts: tuple[int, ...]  # each stage's first unit
    splits: Mapping[int, tuple[str, ...]]  # for each leader, what each axis splits; with roles, dp's and tp's
    micro_batch_rows: int | None = None  # samples in one micro-batch, over all replicas
    schedule: ScheduleName = DEFAULT_SCHEDULE
    savers: Savers = field(default_factory=Savers)

    @property
    def interleave(self) -> int:
        """How many stages each mesh runs."""
        return len(self.meshes) // len(set(self.meshes))

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(device for mesh in dict.fromkeys(self.meshes) for device in mesh.devices)

    def micro_batches(self, batch_size: int) -> list[int]:
        rows = self.micro_batch_rows or batch_size
        return [min(rows, batch_size - start) for start in range(0, batch_size, rows)]


class Program:
    """The instructions for one micro-batch of `rows` samples. Each part is derived when it is first asked for."""

    def __init__(self, structure: Structure, assignment: Assignment, rows: int, stored: Stored | None = None) -> None:
        self.structure, self.graph, self.assignment, self.rows = structure, structure.graph, assignment, rows
        self.is_sliced = rows != self.graph.batch_size
        self.timing = structure.micro_batched if self.is_sliced else structure.whole_batch
        self.axes = len(assignment.meshes[0].shape)
        self.meshes = {**dict(enumerate(assignment.meshes)), HOST: Mesh((HOST,), (1,) * self.axes)}
        self._first = (0,) * self.axes
        self._places: Mapping[int, tuple[int, ...]] = {}
        self._given = stored
        self._recomputed_until: dict[int, int] = {}
        self._replayed_segments: dict[int, int] = {}
        self._holders: dict[int, dict[int, Storage]] = {}
        self._computes: dict[int, Compute] = {}
        self._choices: dict[int, tuple[Choice, ...]] = {}

    def on(self, stage: int, rank: int) -> Program:
        """The same program, with the sizes of a stage's shards taken on this rank of its mesh, and not the first."""
        if not rank and not self._places:
            return self
        seen = copy.copy(self)
        seen._places = {stage: self.meshes[stage].coordinates[rank]}
        return seen

    def with_recompute(self, recompute: Recompute) -> Program:
        """Recomputation changes no placement, so the two programs share those."""
        assignment = replace(self.assignment, savers=replace(self.assignment.savers, recompute=recompute))
        other = Program(self.structure, assignment, self.rows, self._given)
        other._holders, other._computes, other._choices = self._holders, self._computes, self._choices
        return other

    def stage_of(self, op: int) -> int:
        if op in self.timing.host_ops:
            return HOST
        return bisect_right(self.assignment.starts, self.structure.unit_of_op[op]) - 1

    def shape(self, tensor: int, home: Home) -> Shape:
        """The tensor's shape over the whole mesh, in this micro-batch."""
        shape = self.graph.tensors[tensor].shape
        if home.row_dim is None:
            return shape
        dim = home.row_dim
        return (*shape[:dim], shape[dim] // self.graph.batch_size * self.rows, *shape[dim + 1 :])

    def shard_shape(self, tensor: int, home: Home) -> Shape:
        """What one device holds: the first, which has the most of an even split, unless `on` named another."""
        stage, layout, _, _ = home
        mesh = self.meshes[stage]
        return shard(self.shape(tensor, home), layout, mesh.shape, self._places.get(stage, self._first), mesh.shares)

    def shard_bytes(self, tensor: int, home: Home) -> int:
        return elements(self.shard_shape(tensor, home)) * self.graph.tensors[tensor].item_bytes

    def share(self, compute: Compute) -> float:
        """The part of an op's work that the same device does in one micro-batch."""
        share = self.rows / self.graph.batch_size if compute.op in self.timing.factors else 1.0
        for split in set(filter(None, compute.splits)):
            layout = tuple(Placement("sharded", 0, split.parts) if at == split else REPLICATED for at in compute.splits)
            share *= self._shard((split.parts,), layout, compute.homes[-1].stage)[0] / split.parts
        return share

    def _shard(self, shape: Shape, layout: Layout, stage: int) -> Shape:
        mesh = self.meshes[stage]
        return shard(shape, layout, mesh.shape, self._places.get(stage, self._first), mesh.shares)

    def compute(self, index: int) -> Compute:
        if (found := self._computes.get(index)) is None:
            found = self._computes[index] = self._place(index, self._choice(self.structure.unit_of_op[index]))
        return found

    def _place(self, index: int, choices: tuple[Choice, ...]) -> Compute:
        structure, stage, savers = self.structure, self.stage_of(index), self.assignment.savers
        mesh, row_factor = self.meshes[stage], self.timing.factors.get(index)
        splits = self._splits(index, choices, mesh.shape, row_factor)
        found = Compute(index, splits, place(self.graph.ops[index], stage, splits, row_factor))
        along_sequence = savers.sequence_parallel and mesh.shape[-1] > 1
        if along_sequence and choices[-1] is not None and structure.flattens_for_product(index):
            along_sequence = False  # it waits for the gather, which other layers can share
        if mesh.roles or along_sequence:
            return subdivide(structure, found, mesh, savers.cp_mode, along_sequence)
        return found

    def _choice(self, unit: int) -> tuple[Choice, ...]:
        """What a unit splits on each axis: the batch, one of its own classes of dims, or nothing."""
        if unit in self._choices:
            return self._choices[unit]
        units, chain = self.structure.units, []
        at: int | None = unit
        while at is not None and at not in self._choices:
            chain.append(at)
            at = units[at].source
        for index in reversed(chain):
            source = units[index].source
            asked = self._asked(index) if source is None else self._choices[source]
            known: Mapping[Any, Choice] = units[index].weight_splits or units[index].inherited
            self._choices[index] = tuple([name if name == BATCH else known.get(name) for name in asked])
        return self._choices[unit]

    def _asked(self, leader: int) -> tuple[str | None, ...]:
        asked, roles = self.assignment.splits[leader], self.assignment.meshes[0].roles
        return tuple({"dp": asked[Axis.DP], "tp": asked[Axis.TP]}.get(role.kind) for role in roles) or asked

    def _splits(
        self, index: int, choices: tuple[Choice, ...], mesh_shape: Shape, row_factor: int | None
    ) -> tuple[Split | None, ...]:
        structure = self.structure
        splits: list[Split | None] = []
        ways: dict[int, int] = {}
        for choice, size in zip(choices, mesh_shape, strict=True):
            splits.append(None)
            if size == 1 or choice is None or (found := structure.split_of(index, choice)) is None:
                continue
            split, is_batch = found
            factor, is_sliced = split.factor, row_factor in (None, split.factor)
            if is_batch and self.is_sliced:
                split = Split(factor, self.rows if is_sliced else 1)
            # Replicas beyond the number of samples stay idle, unless each needs samples for statistics of its own.
            may_idle = is_batch and is_sliced and not structure.local_statistics
            if may_idle or split.parts >= ways.get(factor, 1) * size:
                ways[factor] = ways.get(factor, 1) * size
                splits[-1] = split
        return tuple(splits)

    def holders(self, variable: int) -> Mapping[int, Storage]:
        """Each stage that uses a variable stores it as its first op needs it. The first such stage updates it."""
        if self._given is not None:
            return self._given[variable]
        if variable not in self._holders:
            record, whole = self.graph.variables[variable], on_host(self.axes)
            used: dict[int, Home] = {}
            for index in self.graph.consumers.get(record.tensor, []) if record.role != "seed" else ():
                home = self.compute(index).homes[self.graph.ops[index].inputs.index(record.tensor)]
                used.setdefault(home.stage, home if home.row_dim is None else whole._replace(stage=home.stage))
            homes = list(used.values()) or [whole if record.role == "seed" else whole._replace(stage=0)]
            savers = self.assignment.savers if record.role != "seed" and record.assigned is None else Savers()
            shape = self.graph.tensors[record.tensor].shape
            self._holders[variable] = {h.stage: store(shape, h, self.meshes[h.stage], savers) for h in homes}
        return self._holders[variable]

    @cached_property
    def stored(self) -> Stored:
        return {index: self.holders(index) for index in range(len(self.graph.variables))}

    def home(self, tensor: int, stage: int) -> Home:
        """Where a stage finds a tensor."""
        graph = self.graph
        if (index := graph.producer.get(tensor)) is not None:
            home = self.compute(index).homes[graph.ops[index].operands.index(tensor)]
            stays = home.stage == stage or PARTIAL not in home.layout
            return home if stays else home._replace(layout=summed(home.layout))
        if tensor not in graph.variable_of:
            return on_host(self.axes)
        holders = self.holders(graph.variable_of[tensor])
        if stage not in holders and HOST not in holders:
            name = graph.variables[graph.variable_of[tensor]].name
            raise InputError(f"For a batch of this shape, stage {stage} needs {name} too. Plan with one stage.")
        return holders[stage if stage in holders else HOST].weight

    def lower(self, ops: Iterable[int]) -> Segment:
        """Return the ops with the bridges that they need. Ops that read a tensor in the same form share one bridge."""
        instructions: list[Instruction] = []
        moved: set[tuple[int, Home]] = set()
        for index in ops:
            op, compute = self.graph.ops[index], self.compute(index)
            stage = compute.homes[-1].stage
            for move in self.arrivals(compute):
                if (move.tensor, move.target) not in moved:
                    moved.add((move.tensor, move.target))
                    instructions.append(move)
            instructions.append(compute)
            for tensor, home in zip(op.outputs, compute.homes[len(op.inputs) :], strict=True):
                if PARTIAL in home.layout and self._leaves(tensor, stage):
                    moved.add((tensor, self.home(tensor, HOST)))
                    instructions += bridge(tensor, home, self.home(tensor, HOST))
        return tuple(instructions)

    def arrivals(self, compute: Compute) -> list[Move]:
        moves = []
        for tensor, wanted in zip(self.graph.ops[compute.op].inputs, compute.homes, strict=False):
            if (source := self.home(tensor, wanted.stage)) != wanted:
                whole = wanted.row_dim is None and wanted.layout.count(REPLICATED) == self.axes
                if not (whole and self.graph.is_constant(tensor)):  # each device has its own copy of a whole constant
                    moves += bridge(tensor, source, wanted)
        return moves

    def read(self, step: Instruction) -> list[tuple[int, Home]]:
        if isinstance(step, Move):
            return [(step.tensor, step.source)]
        return list(zip(self.graph.ops[step.op].inputs, step.homes, strict=False))

    def written(self, step: Instruction) -> list[tuple[int, Home]]:
        if isinstance(step, Move):
            return [(step.tensor, step.target)]
        op = self.graph.ops[step.op]
        return list(zip(op.outputs, step.homes[len(op.inputs) :], strict=True))

    def _leaves(self, tensor: int, stage: int) -> bool:
        return tensor in self.graph.results or self.stage_of(self.graph.consumers.get(tensor, [0])[-1]) > stage

    def ops_of(self, units: range) -> list[int]:
        everything = (index for unit in units for index in self.structure.units[unit].ops)
        return [index for index in everything if index not in self.timing.host_ops]

    def units_of(self, stage: int) -> range:
        return range(*(*self.assignment.starts, len(self.structure.units))[stage : stage + 2])

    def recomputed_until(self, stage: int) -> int:
        """The unit from which on a stage recomputes nothing. It starts a segment, or ends the stage."""
        if stage not in self._recomputed_until:
            units, structure, savers = self.units_of(stage), self.structure, self.assignment.savers
            ends = (block.stop for block in structure.blocks if savers.recompute_blocks)
            blocks = [stop for stop in ends if units.start < stop <= units.stop]
            count = savers.recompute_blocks or len(blocks) + 1
            wanted = blocks[count - 1] if count <= len(blocks) else units.stop
            until = next((at for at in structure.segments if wanted <= at < units.stop), units.stop)
            self._recomputed_until[stage] = units.start if savers.recompute == "none" else until
        return self._recomputed_until[stage]

    def recompute_of(self, step: Instruction) -> Recompute:
        """A bridge goes with the last op that reads its tensor."""
        savers = self.assignment.savers
        if savers.recompute_blocks is None:
            return savers.recompute
        op = step.op if isinstance(step, Compute) else self.graph.consumers.get(step.tensor, [-1])[-1]
        stage = self.stage_of(op)
        is_early = stage != HOST and self.structure.unit_of_op[op] < self.recomputed_until(stage)
        return savers.recompute if is_early else "none"

    def _segment_bounds(self, stage: int) -> tuple[int, ...]:
        units, full = self.units_of(stage), self.assignment.savers.recompute == "full"
        last = min(self.recomputed_until(stage), units.stop - 1) if full else units.start
        return units.start, *(at for at in self.structure.segments if units.start < at <= last), units.stop

    def replayed_segments(self, stage: int) -> int:
        """How many of a stage's first segments the backward pass runs again."""
        if stage not in self._replayed_segments:
            stops = self._segment_bounds(stage)[1:] if self.assignment.savers.recompute == "full" else ()
            self._replayed_segments[stage] = sum(stop <= self.recomputed_until(stage) for stop in stops)
        return self._replayed_segments[stage]

    @cached_property
    def stages(self) -> tuple[tuple[Segment, ...], ...]:
        """Each stage's instructions: the segments that are replayed, and then the rest in one."""
        spans = (pairwise(self._segment_bounds(stage)) for stage in range(len(self.assignment.starts)))
        return tuple(tuple(self.lower(self.ops_of(range(*units))) for units in found) for found in spans)

    @cached_property
    def transfers(self) -> tuple[Move, ...]:
        """The moves from one stage to another."""
        moves = (step for stage in self.stages for segment in stage for step in segment if isinstance(step, Move))
        return tuple(dict.fromkeys(move for move in moves if move.is_transfer))

    def schedule(self) -> Schedule:
        sources = [
            sorted({move.source.stage for move in self.transfers if move.target.stage == stage})
            for stage in range(len(self.stages))
        ]
        count = len(self.assignment.micro_batches(self.graph.batch_size))
        return make_schedule(self.assignment.schedule, sources, len(set(self.assignment.meshes)), count)
