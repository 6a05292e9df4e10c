"""A candidate is a plan without its cuts. Its pipeline gives the tables and the links of its stages."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from whale.costmodel import memory
from whale.costmodel.hardware import Site
from whale.costmodel.time import instruction_time
from whale.ir.instructions import Move
from whale.ir.layout import Mesh
from whale.ir.program import Assignment, Program
from whale.ir.schedule import DEFAULT_SCHEDULE, SCHEDULES, ScheduleName
from whale.ir.strategy import Savers, placing
from whale.planner.cache import SearchCache
from whale.planner.tables.cuts import Cuts
from whale.planner.tables.folding import Labels
from whale.planner.tables.pricing import VariablePrice, variable_price
from whale.planner.tables.ranges import Ranges
from whale.planner.tables.seats import Seat
from whale.planner.tables.unit_costs import UnitCosts


class Turns(NamedTuple):
    schedule: ScheduleName
    interleave: int

    @property
    def is_plain(self) -> bool:
        """Whether each stage waits for a whole micro-batch's passes on all those before it."""
        return self.interleave == 1 and not SCHEDULES[self.schedule].defers


@dataclass(frozen=True)
class Candidate:
    meshes: tuple[Mesh, ...]
    rows: int  # samples in a micro-batch, over all replicas
    labels: Labels
    savers: Savers
    schedule: ScheduleName = DEFAULT_SCHEDULE
    interleave: int = 1
    is_partial: bool = False  # its `recompute_blocks` is only the fewest, and rises until the plan fits
    margin: float = 0.0  # the part of each device's memory that it must leave free
    turns: tuple[Turns, ...] = field(default=(), compare=False)  # those that are still to be tried
    shifts: int = field(default=0, compare=False)  # how often its shares have given way to memory


@functools.cache
def _throughout(savers: Savers, recomputes: bool) -> Savers:
    """The savers of the blocks that `recompute_blocks` names, or of the others."""
    return replace(savers, recompute=savers.recompute if recomputes else "none", recompute_blocks=None)


class Pipeline:
    def __init__(self, cache: SearchCache, candidate: Candidate, is_rough: bool = False) -> None:
        """If it `is_rough`, its tables are `LeastCosts`, which serve only for bounds."""
        self.cache, self.candidate, self.is_rough = cache, candidate, is_rough
        self._source: Callable[..., Any] = (cache.least_tables if is_rough else cache.tables).table
        self.seats = cache.seating.of_pipeline(candidate.meshes)
        self.meshes = len(candidate.meshes)
        self.stages = self.meshes * candidate.interleave
        self.micro_batches = -(-cache.batch_size // candidate.rows)
        self.last_rows = cache.batch_size - (self.micro_batches - 1) * candidate.rows
        # A last micro-batch that leaves the fullest devices as much to do costs the same.
        seats = (seat for kind in self.seats.kinds for seat in kind)
        if all(seat.samples(self.last_rows) == seat.samples(candidate.rows) for seat in seats):
            self.last_rows = candidate.rows
        self._tables: dict[tuple[Seat, int, bool], UnitCosts] = {}

    def table(self, seat: Seat, last: bool = False) -> UnitCosts:
        """Under `recompute_blocks`, that of the blocks which are not recomputed."""
        return self._table(seat, last, not self.candidate.savers.recompute_blocks)

    def recomputed(self, seat: Seat, last: bool = False) -> UnitCosts:
        """That of the other blocks. Without `recompute_blocks` the two are the same."""
        return self._table(seat, last, True)

    def _table(self, seat: Seat, last: bool, recomputes: bool) -> UnitCosts:
        candidate, rows = self.candidate, self.last_rows if last else self.candidate.rows
        if (key := (seat, rows, recomputes)) not in self._tables:
            self._tables[key] = self._source(seat, rows, candidate.labels, _throughout(candidate.savers, recomputes))
        return self._tables[key]

    def room_bytes(self, seat: Seat) -> float:
        return seat.room_bytes(self.candidate.margin)

    def kept_bytes(self, seat: Seat, ranges: Ranges, blocks: int | np.ndarray | None = None) -> np.ndarray:
        """What each range keeps for a micro-batch. `blocks` takes the place of the candidate's `recompute_blocks`."""
        kept, blocks = self.table(seat).kept_bytes, self.candidate.savers.recompute_blocks if blocks is None else blocks
        if blocks is None:
            return ranges.sum(kept)
        least = self.recomputed(seat).kept_bytes  # both tables count the input of the first block that is kept
        return ranges.sum(kept) + ranges.sum_of_first(least - kept, blocks) - least.max()

    def assignment(self, starts: tuple[int, ...]) -> Assignment:
        candidate = self.candidate
        meshes, splits = candidate.meshes * candidate.interleave, self.cache.folding.splits(candidate.labels)
        rows = candidate.rows if self.micro_batches > 1 else None
        return Assignment(meshes, starts, splits, rows, candidate.schedule, candidate.savers)

    def _site(self, stage: int, seat: Seat) -> Site:
        """A seat's own site may be that of a like mesh, which lies nearer to other stages or farther from them."""
        meshes = self.candidate.meshes
        return Site(self.cache.cluster, meshes[stage % self.meshes], sum(len(m.devices) for m in meshes), seat.rank)

    def _two_stages(self, source: int, target: int, unit: int, seat: Seat, rows: int, savers: Savers) -> Program:
        """The model cut in two before `unit`, on the meshes of two stages."""
        meshes = tuple(self.candidate.meshes[stage % self.meshes] for stage in (source, target))
        assignment = Assignment(meshes, (0, unit), self.cache.folding.splits(self.candidate.labels), savers=savers)
        return Program(self.cache.structure, assignment, rows).on(1, seat.rank)

    def receives_ahead(self, stage: int, seat: Seat) -> bool:
        schedule = self.candidate.schedule
        if not SCHEDULES[schedule].receives_ahead:
            return False
        # A tensor from further back may come from another host, even if the stage before is on this one.
        site = self._site(stage, seat)
        return any(site.receives_ahead(mesh, schedule) for mesh in self.candidate.meshes)

    def transfers_s(self, stage: int, table: UnitCosts, cuts: Cuts) -> tuple[np.ndarray, np.ndarray]:
        """For each pass and each of `cuts.reads`, the time to receive it from the stage before."""
        structure, known, savers = self.cache.structure, self.cache.transfers_s, placing(table.savers, "ops")
        key = (
            self.seats.from_previous[stage % self.meshes],
            table.seat,
            table.rows,
            self.candidate.labels,
            savers,
            cuts,
        )
        if key not in known:
            forward_s, backward_s, again_s = known[key] = np.zeros((3, len(cuts.reads)))
            site = self._site(stage, table.seat)
            for number, (op, position) in enumerate(cuts.reads):
                program = self._two_stages(stage - 1, stage, structure.unit_of_op[op], table.seat, table.rows, savers)
                tensor = structure.graph.ops[op].inputs[position]
                move = Move(tensor, program.home(tensor, 1), program.compute(op).homes[position])
                forward_s[number], backward_s[number] = instruction_time(program, site, move)
                if memory.is_replayed(program, move):
                    again_s[number] = forward_s[number]
            self.cache.pricing.calls += 2 * len(cuts.reads)
        forward_s, backward_s, again_s = known[key]
        return forward_s, backward_s + again_s if table.savers.recompute == "full" else backward_s

    def tied_weights_s(self, cuts: Cuts, stages: int) -> float:
        """What the last stage must exchange with the first, for the weights that the model's two ends share."""
        seconds, seat = 0.0, self.seats.by_mesh[-1][0]
        for users, variables in self.cache.folding.shared.items() if stages > 1 else ():
            if cuts.is_in_first_stage(users[0]) and cuts.is_in_last_stage(users[-1], stages):
                seconds += self.second_holder(stages - 1, seat, users[-1], variables).update_s
        return seconds

    def second_holder(self, stage: int, seat: Seat, unit: int, variables: list[int]) -> VariablePrice:
        """What it costs a stage to hold variables that the first stage owns, for the sake of one of its units."""
        candidate, known, savers = self.candidate, self.cache.second_holder, placing(self.candidate.savers, "variables")
        link = self.seats.from_first[stage % self.meshes]
        if (key := (link, seat, self.micro_batches > 1, candidate.labels, savers, variables[0])) not in known:
            program = self._two_stages(0, stage, unit, seat, candidate.rows, savers)
            dense = (index for index in variables if index not in self.cache.structure.sparse_lookups)
            held = (index for index in dense if 1 in program.holders(index))
            prices = [variable_price(program, self._site(stage, seat), index, 1) for index in held]
            known[key] = VariablePrice(*map(sum, zip(*prices, strict=True)))
        return known[key]
