"""Lower a plan's decisions to instructions. The cost model prices, and the executor runs, this very list."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

from whale.errors import InputError
from whale.ir.dimensions import Dim
from whale.ir.graph import Shape, elements
from whale.ir.instructions import HOST, Compute, Home, Instruction, Move, Split, bridge, on_host, place
from whale.ir.layout import PARTIAL, REPLICATED, Axis, Layout, Mesh, Placement, shard, summed
from whale.ir.schedule import DEFAULT_SCHEDULE, Schedule, ScheduleName, make_schedule
from whale.ir.storage import Storage, store
from whale.ir.strategy import Recompute, Savers
from whale.ir.structure import Structure
from whale.ir.subdivision import subdivide
from whale.ir.units import BATCH, applies_weights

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
        self._holders: dict[int, dict[int, Storage]] = {}
        self._computes: dict[int, Compute] = {}
        self._choices: dict[int, tuple[Dim | str | None, ...]] = {}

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
        return self._shard(self.shape(tensor, home), home.layout, home.stage)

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
        if index not in self._computes:
            stage, savers = self.stage_of(index), self.assignment.savers
            mesh = self.meshes[stage]
            splits = self._splits(index, mesh.shape)
            found = Compute(index, splits, place(self.graph.ops[index], stage, splits, self.timing.factors.get(index)))
            if savers.sequence_parallel and self._feeds_split_product(index):
                savers = savers.without("sequence_parallel")
            is_divided = mesh.roles or (savers.sequence_parallel and mesh.shape[-1] > 1)
            self._computes[index] = subdivide(self.structure, found, mesh, savers) if is_divided else found
        return self._computes[index]

    def _feeds_split_product(self, index: int) -> bool:
        """Whether an op only flattens a layer's input. It then waits for the gather, which other layers can share."""
        graph, op, unit = self.graph, self.graph.ops[index], self.structure.unit_of_op[index]
        readers = graph.consumers.get(op.outputs[0], ())
        is_before = all(applies_weights(graph, graph.ops[at]) and not graph.ops[at].routing for at in readers)
        is_own = all(self.structure.unit_of_op[at] == unit for at in readers)
        return op.rule.family == "view" and is_before and is_own and self._choice(unit)[-1] is not None

    def _choice(self, unit: int) -> tuple[Dim | str | None, ...]:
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
            asked = self.assignment.splits[index] if source is None else self._choices[source]
            known: Mapping[Dim, Dim] | Mapping[str, Dim] = units[index].weight_splits or units[index].inherited
            lookup: dict[object, Dim | str] = {BATCH: BATCH, **known}  # type: ignore[dict-item]
            self._choices[index] = tuple(lookup.get(name) for name in asked)
        return self._choices[unit]

    def _splits(self, index: int, mesh_shape: Shape) -> tuple[Split | None, ...]:
        structure = self.structure
        unit = structure.unit_of_op[index]
        splits: list[Split | None] = []
        ways: dict[int, int] = {}
        choices = self._choice(unit)
        if roles := self.assignment.meshes[0].roles:
            choices = tuple({"dp": choices[Axis.DP], "tp": choices[Axis.TP]}.get(role.kind) for role in roles)
        for choice, size in zip(choices, mesh_shape, strict=True):
            splits.append(None)
            if size == 1 or choice is None:
                continue
            if isinstance(choice, str):
                factor = structure.dimensions.factor(index, structure.batch)
            else:
                factor = structure.units[unit].dimensions.factor(index, choice)
                if factor is None and self._passes_through(index):
                    factor = structure.dimensions.factor(index, structure.dimensions.of(choice))
            if factor is None:
                continue
            name = structure.dimensions.classes(index)[factor]
            parts = structure.dimensions.parts[name]
            is_sliced = self.timing.factors.get(index, factor) == factor
            if name == structure.batch and self.is_sliced:
                parts = self.rows if is_sliced else 1
            # Replicas beyond the number of samples stay idle, unless each needs samples for statistics of its own.
            may_idle = name == structure.batch and is_sliced and not structure.local_statistics
            if may_idle or parts >= ways.get(factor, 1) * size:
                ways[factor] = ways.get(factor, 1) * size
                splits[-1] = Split(factor, parts)
        return tuple(splits)

    def _passes_through(self, index: int) -> bool:
        """Whether an op rearranges something beside its unit's main input, as values are repeated beside the keys."""
        op, unit = self.graph.ops[index], self.structure.units[self.structure.unit_of_op[index]]
        rearranges = op.rule.family == "view" or op.type in ("Tile", "Transpose")
        return rearranges and unit.source is not None and op.outputs[0] in self.graph.from_data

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
        if tensor in self.graph.variable_of:
            holders = self.holders(self.graph.variable_of[tensor])
            if stage not in holders and HOST not in holders:
                name = self.graph.variables[self.graph.variable_of[tensor]].name
                raise InputError(f"For a batch of this shape, stage {stage} needs {name} too. Plan with one stage.")
            return holders[stage if stage in holders else HOST].weight
        if tensor not in self.graph.producer:
            return on_host(self.axes)
        index = self.graph.producer[tensor]
        op = self.graph.ops[index]
        home = self.compute(index).homes[len(op.inputs) + op.outputs.index(tensor)]
        return home if home.stage == stage else home._replace(layout=summed(home.layout))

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
            whole = wanted.row_dim is None and wanted.layout.count(REPLICATED) == self.axes
            if whole and self.graph.is_constant(tensor):  # each device has its own copy of a whole constant
                continue
            if (source := self.home(tensor, wanted.stage)) != wanted:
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
        full = self.assignment.savers.recompute == "full"
        return sum(full and stop <= self.recomputed_until(stage) for stop in self._segment_bounds(stage)[1:])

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
